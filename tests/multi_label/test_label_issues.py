import pandas as pd
import pytest
import torch

from lightning_ensemble import BoundarySetCallback, UnsupportedSetupError, audit, audit_features
from lightning_ensemble.auditing.sample_table import TagColumns
from lightning_ensemble.functional import spectral_partition
from lightning_ensemble.functional.evaluation import compute_f1
from lightning_ensemble.functional.multilabel import flip_random_labels, pack_bits, unpack_bit
from lightning_ensemble.tasks.multilabel_scorer import compute_label_histogram, fit_multilabel_noise
from lightning_ensemble.utilities.seeding import make_generator
from tests.helpers import make_loader, make_trainer
from tests.multilabel_helpers import LABEL_COUNT, MultilabelNet, make_multilabel_samples

INPUTS, TRUE_LABELS = make_multilabel_samples(1500, noise=0)
NOISY_LABELS = flip_random_labels(TRUE_LABELS, 0.1, make_generator(0))
IS_MISLABELED = (NOISY_LABELS != TRUE_LABELS).any(1)
NAMES = list("abcde")


def assert_finds_flipped_labels(table, min_f1=0.7):
    assert len(table) == len(NOISY_LABELS) and compute_f1(table.suspect, IS_MISLABELED) > min_f1
    assert isinstance(table, TagColumns)
    assert list(vars(table))[-2:] == ["tag", "tag_is_missing"]
    is_detected = table.suspect & IS_MISLABELED
    assert (table.suggested[is_detected] == TRUE_LABELS[is_detected]).all(1).float().mean() > 0.9
    assert torch.equal(table.tag_is_missing, NOISY_LABELS.gather(1, table.tag[:, None])[:, 0] == 0)


def test_callback_and_audit_identify_the_incorrect_label(tmp_path):
    torch.manual_seed(0)
    model, boundary, data = (
        MultilabelNet(),
        BoundarySetCallback(),
        make_loader(INPUTS, NOISY_LABELS, batch_size=100, shuffle=True),
    )
    make_trainer(boundary, max_epochs=7).fit(model, data, make_loader(*make_multilabel_samples(200, seed=1, noise=0)))
    restored = BoundarySetCallback()
    restored.load_state_dict(boundary.state_dict())
    assert_finds_flipped_labels(restored.samples)
    assert boundary.val_samples.suspect.sum() < 6
    result = audit(model, data, classes=NAMES, show_progress=False)
    assert_finds_flipped_labels(result.train)
    result.to_csv(tmp_path / "samples.csv")
    row = int(result.train.score.argmin())
    csv_row = pd.read_csv(tmp_path / "samples.csv", keep_default_na=False).loc[row]
    assert csv_row.suggested == "|".join(
        name for name, is_present in zip(NAMES, TRUE_LABELS[row], strict=True) if is_present
    )
    assert csv_row.tag == NAMES[int((NOISY_LABELS != TRUE_LABELS)[row].nonzero())]
    result.report(tmp_path / "report.html")
    assert "<td>missing</td>" in (tmp_path / "report.html").read_text()


def test_audit_features_accepts_a_matrix_or_label_lists():
    matrix_table = audit_features((INPUTS, NOISY_LABELS)).train
    assert_finds_flipped_labels(matrix_table)
    lists = [[name for name, is_present in zip(NAMES, row, strict=True) if is_present] for row in NOISY_LABELS]
    assert torch.equal(audit_features((INPUTS, lists)).train.score, matrix_table.score)
    with pytest.raises(UnsupportedSetupError, match="1 for positive"):
        audit_features((INPUTS, INPUTS))


def test_correct_and_unknown_labels_are_not_flagged():
    known = TRUE_LABELS.masked_fill(NOISY_LABELS != TRUE_LABELS, torch.nan)
    known[0] = torch.nan
    table = audit_features((INPUTS, known)).train
    assert table.suspect.sum() < 8 and (table.suggested[known.isnan()] == -100).all()


def test_final_votes_are_partitioned_per_label():
    torch.manual_seed(0)
    model, boundary = MultilabelNet(), BoundarySetCallback(votes="final")
    make_trainer(boundary, max_epochs=5).fit(model, make_loader(INPUTS, NOISY_LABELS, batch_size=100))
    votes = (model(INPUTS) > 0).long()
    label_subsets = torch.stack(
        [spectral_partition(votes[:, i, None], NOISY_LABELS[:, i]) for i in range(LABEL_COUNT)], 1
    )
    assert torch.equal(boundary.samples.suspect, (label_subsets == 1).any(1))


def test_unpack_bit_inverts_pack_bits():
    votes = torch.rand(7, 3, 19) > 0.5
    assert torch.equal(torch.stack([unpack_bit(pack_bits(votes), index) for index in range(19)], 2).bool(), votes)


def test_noise_model_recovers_the_error_rates():
    torch.manual_seed(0)
    logits = 12 * torch.randn(30_000, 4) - 8
    true_labels = torch.bernoulli(logits.sigmoid())
    noisy_labels = torch.bernoulli(0.02 * (1 - true_labels) + 0.9 * true_labels).to(torch.int8)
    noise = fit_multilabel_noise(compute_label_histogram(logits, noisy_labels))
    assert noise.fp_logit.sigmoid().tolist() == pytest.approx([0.02] * 4, rel=0.25)
    assert noise.fn_logit.sigmoid().tolist() == pytest.approx([0.1] * 4, rel=0.25)
