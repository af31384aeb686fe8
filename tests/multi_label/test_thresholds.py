"""Calibration must not make a multilabel model's decisions worse."""

import pytest
import torch
from sklearn.metrics import f1_score
from torch import nn

from lightning_ensemble import Ensemble
from lightning_ensemble.functional.multilabel import match_thresholds
from tests import marks
from tests.helpers import FEATURE_COUNT, make_fast_filters, make_loader, make_trainer
from tests.multilabel_helpers import LABEL_COUNT, MultilabelNet

COEFFICIENTS = 0.6 * torch.randn(FEATURE_COUNT, LABEL_COUNT, generator=torch.Generator().manual_seed(0))


def make_rare_labels(count):
    inputs = torch.randn(count, FEATURE_COUNT)
    return inputs, torch.bernoulli((inputs @ COEFFICIENTS - 3).sigmoid())


def make_overconfident_model():
    """Return a model that ranks perfectly, and predicts a label from a true probability of 0.2."""
    model = MultilabelNet()
    model.net = nn.Linear(FEATURE_COUNT, LABEL_COUNT)
    model.net.load_state_dict({"weight": 3 * COEFFICIENTS.T, "bias": torch.full((LABEL_COUNT,), -4.84)})
    return model


@marks.unattainable_risk
@pytest.mark.parametrize("is_ensemble", [False, True])
def test_calibration_keeps_the_f1_of_an_overconfident_model(is_ensemble):
    model = make_overconfident_model()
    if is_ensemble:
        model = Ensemble.from_members([model, make_overconfident_model()], multi_label=True)
    loaders = [make_loader(*make_rare_labels(count), batch_size=500) for count in (500, 1500, 5000)]
    filters, (inputs, labels) = (
        make_fast_filters().fit(model, *loaders[:2], show_progress=False),
        loaders[2].dataset.tensors,
    )
    prediction = filters.predictor(model).predict(inputs)
    base_f1, ensemble_f1, f1_at_half = (
        f1_score(labels, decisions, average="micro")
        for decisions in (inputs @ COEFFICIENTS > 4.84 / 3, prediction.label, prediction.probabilities > 0.5)
    )
    assert ensemble_f1 > base_f1 - 0.01 > f1_at_half
    logged = make_trainer(filters).test(model, loaders[2], verbose=False)[0]
    assert logged["ensemble/test_micro_f1"] == pytest.approx(ensemble_f1, abs=1e-3)
    assert logged["ensemble/test_base_micro_f1"] == pytest.approx(base_f1, abs=1e-3)
    assert logged["ensemble/test_nll"] < logged["ensemble/test_base_nll"]


@pytest.mark.parametrize("row_count", [2, 10, 1000])
def test_an_affine_recalibration_keeps_every_decision(row_count):
    logits, scale, bias = torch.randn(row_count, 20) - 1, torch.rand(20) + 0.3, -2 * torch.rand(20)
    thresholds = match_thresholds((logits * scale + bias).sigmoid(), logits.sigmoid())
    torch.testing.assert_close(thresholds, bias.sigmoid(), atol=1e-3, rtol=0)


def test_a_threshold_is_at_most_a_calibrated_half():
    logits = torch.randn(500, 2)
    thresholds = match_thresholds((logits + 2).sigmoid(), logits.sigmoid(), pos_weight=torch.tensor([1.0, 3.0]))
    assert thresholds.tolist() == pytest.approx([0.5, 0.75])
