import pytest
import torch
from torchmetrics.functional import classification as reference

from lightning_ensemble import BoundarySetCallback, Ensemble, EnsembleEvaluator, IndexedDataModule, functional
from tests.helpers import make_fast_filters, make_loader, make_mlp, make_trainer
from tests.multilabel_helpers import BCE, LABEL_COUNT, MultilabelNet, make_multilabel_loaders, make_multilabel_samples


def make_plain_member():
    return make_mlp(LABEL_COUNT)


@pytest.mark.parametrize(
    ("make_member", "combiner"),
    [(make_plain_member, "spectral"), pytest.param(MultilabelNet, "majority", marks=pytest.mark.slow)],
)
def test_rounds_and_filters_support_a_multilabel_ensemble(make_member, combiner, tmp_path):
    torch.manual_seed(0)
    ensemble, boundary, filters = (
        Ensemble(make_member, 3, combiner=combiner),
        BoundarySetCallback(),
        make_fast_filters(),
    )
    trainer, (inputs, labels) = make_trainer(boundary, filters, max_epochs=4), make_multilabel_samples(200, seed=5)
    trainer.fit(ensemble, IndexedDataModule(*make_multilabel_loaders()[:2]))
    scores = [values["val_average_precision"] for values in boundary.history]
    assert len(scores) == 2 and boundary.kept_round == 1 + (scores[1] > scores[0])
    logged = trainer.test(ensemble, make_loader(inputs, labels), verbose=False)[0]
    for name, probabilities in (("test", filters.predictor(ensemble)(inputs)), ("test_base", ensemble(inputs))):
        expected = reference.multilabel_average_precision(probabilities, labels.long(), LABEL_COUNT).item()
        assert logged[f"ensemble/{name}_average_precision"] == pytest.approx(expected, abs=1e-4)
    loaded = Ensemble(make_member, 3, combiner=combiner)
    loaded.load_state_dict(ensemble.state_dict())
    torch.testing.assert_close(loaded(inputs), ensemble(inputs))
    boundary.report(tmp_path / "report.html", ensemble, make_loader(inputs, labels))
    assert "Validation average precision" in (tmp_path / "report.html").read_text()


def test_default_loss_averages_known_labels_when_the_first_batch_is_one_hot():
    torch.manual_seed(0)
    inputs, labels = make_multilabel_samples(64)
    is_known = torch.ones_like(labels, dtype=torch.bool)
    labels[:32], labels[40:, 0], is_known[50:, 1] = torch.eye(LABEL_COUNT)[torch.arange(32) % LABEL_COUNT], -1, False
    ensemble = Ensemble(make_plain_member, 2, optimizer=lambda weights: torch.optim.SGD(weights, 0.5))
    standalone = make_plain_member()
    standalone.load_state_dict(ensemble.members[1].state_dict())
    make_trainer(max_epochs=1).fit(ensemble, make_loader(inputs, labels, is_known))
    optimizer = torch.optim.SGD(standalone.parameters(), 0.5)
    for rows, target in make_loader(inputs, labels.where(is_known, -1)):
        optimizer.zero_grad()
        BCE(standalone(rows)[target >= 0], target[target >= 0]).backward()
        optimizer.step()
    torch.testing.assert_close(ensemble.member_probabilities(inputs)[:, 1], standalone(inputs).sigmoid())


@pytest.mark.parametrize("combiner", ["majority", "spectral"])
def test_combiners_treat_each_known_label_as_a_binary_sample(combiner):
    inputs, labels = make_multilabel_samples(64)
    labels[:10], labels[20:40, 1] = -1, -1
    ensemble = Ensemble(make_plain_member, 3, combiner=combiner, multi_label=True)
    ensemble.fit_combiner(make_loader(inputs, labels))
    positive = ensemble.member_probabilities(inputs).detach().mT.flatten(0, 1)
    binary, is_known = torch.stack([1 - positive, positive], 2), labels.flatten() >= 0
    expected = functional.majority(binary)
    if combiner == "spectral":
        known_labels = labels.flatten()[is_known].long()
        weights = functional.spectral_weights(binary[is_known].argmax(2), known_labels)
        bias = functional.spectral_bias(binary[is_known], known_labels, weights)
        expected = functional.spectral_combination(binary, weights, bias)
    torch.testing.assert_close(ensemble(inputs), expected[:, 1].view(64, LABEL_COUNT), atol=1e-4, rtol=0)


def test_batched_evaluator_matches_torchmetrics():
    torch.manual_seed(0)
    members = torch.rand(300, 3, LABEL_COUNT)
    target = torch.bernoulli(members.mean(1) ** 2).long()
    target[:, -1], target[torch.rand(target.shape) < 0.2] = 0, -100
    evaluator, mean = EnsembleEvaluator(3, LABEL_COUNT, multi_label=True), members.mean(1)
    for rows in torch.arange(300).split(70):
        evaluator(members[rows], target[rows])
    values, settings = evaluator.compute(), {"num_labels": LABEL_COUNT, "ignore_index": -100}
    expected = {
        "average_precision": reference.multilabel_average_precision(mean, target, **settings),
        "micro_f1": reference.multilabel_f1_score(mean, target, average="micro", **settings),
        "macro_f1": reference.multilabel_f1_score(mean, target, **settings),
        "accuracy": reference.multilabel_accuracy(mean, target, average="micro", **settings),
        "exact_match": ((mean > 0.5) == target).logical_or(target < 0).all(1)[target.amax(1) >= 0].float().mean(),
    }
    torch.testing.assert_close({name: values[name] for name in expected}, expected)
    with pytest.raises(ValueError, match="sigmoid"):
        evaluator.update(members.logit(), target)
