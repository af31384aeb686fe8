import pytest
import torch

from lightning_ensemble.functional.prior_shift import fit_multilabel_prior_correction, fit_prior_correction

LOG_WEIGHTS = torch.tensor([1.0, 5.0, 40.0]).log()


def make_calibrated_logits():
    torch.manual_seed(0)
    return 2 * torch.randn(20_000, 3) - LOG_WEIGHTS


@pytest.mark.parametrize("scale", [0.5, 1.0, 2.0])
def test_class_weights_are_recovered_at_any_confidence(scale):
    logits = make_calibrated_logits()
    classes = (torch.multinomial(logits.softmax(1), 1) + torch.arange(3)) % 3
    assert fit_prior_correction(logits.gather(1, classes), classes, 3) is None
    correction = fit_prior_correction(scale * (logits + LOG_WEIGHTS).gather(1, classes), classes, 3)
    assert correction.scale == pytest.approx(min(1, 1 / scale), abs=0.03)
    torch.testing.assert_close(correction.bias[0] - correction.bias, min(scale, 1) * LOG_WEIGHTS, atol=0.15, rtol=0)


def test_pos_weight_is_recovered_without_the_unknown_labels():
    logits = make_calibrated_logits()
    labels = torch.bernoulli(logits.sigmoid()).to(torch.int8)
    labels[:5000, 1] = -100
    assert fit_multilabel_prior_correction(logits, labels) is None
    correction = fit_multilabel_prior_correction(logits + LOG_WEIGHTS, labels)
    torch.testing.assert_close(-correction.bias, LOG_WEIGHTS, atol=0.15, rtol=0)
