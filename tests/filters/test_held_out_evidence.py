"""The default ensemble departs from the base model only as far as held-out evidence supports."""

import csv
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger
from sklearn.metrics import average_precision_score, balanced_accuracy_score
from torch import nn

from lightning_ensemble import Ensemble, FilterTrainingCallback
from lightning_ensemble.adapters.runtime import Runtime
from lightning_ensemble.data.sequential import make_sequential_loader
from lightning_ensemble.filters.comparison import compare_filters
from lightning_ensemble.filters.stacker import fit_stacking_weights
from lightning_ensemble.filters.validation import ValidationObjective
from lightning_ensemble.tasks import create_task
from tests.helpers import Net, make_blobs, make_fast_filters, make_loader, make_trainer

BASE_WEIGHTS, PRIOR = torch.eye(6)[0], torch.full((6,), 0.2)


def make_logistic_samples(count):
    inputs = torch.randn(count, 20)
    return inputs, torch.bernoulli((1.5 * inputs[:, 0]).sigmoid()).long()


def make_linear_model(*coefficients):
    """Return a linear model. With `coefficients=(1.5,)` it is Bayes optimal for `make_logistic_samples`."""
    model = nn.Linear(20, 2, bias=False).requires_grad_(False)
    model.weight.zero_()[1, : len(coefficients)] = torch.tensor(coefficients)
    return model


def fit_predictor(model, train, validation=None):
    validation_loader = validation and make_loader(*validation, batch_size=500)
    return (
        make_fast_filters().fit(model, make_loader(*train, batch_size=500), validation_loader, False).predictor(model)
    )


def measure_excess_loss(base_scale, row_count):
    """Return the NLL of the stacked and the base logits, minus that of the true logits. Other inputs are noisy."""
    true_logits = 2 * torch.randn(row_count + 2000, 3)
    labels = true_logits.softmax(1).multinomial(1)[:, 0]
    inputs = torch.cat(
        [base_scale * true_logits[:, None], true_logits[:, None] + 3 * torch.randn(len(labels), 5, 3)], 1
    )
    objective = ValidationObjective(create_task("multiclass", 3), labels[:row_count], torch.ones(row_count), None)
    weights = fit_stacking_weights(inputs[:row_count], objective, BASE_WEIGHTS, PRIOR)[0]
    candidates = (inputs * weights[:, None]).sum(1), inputs[:, 0], true_logits
    losses = torch.stack([F.cross_entropy(logits[row_count:], labels[row_count:]) for logits in candidates])
    return losses[:2] - losses[2]


@pytest.mark.parametrize("row_count", [1, 10, 50, 200])
def test_stacking_keeps_an_optimal_base_model(row_count):
    assert torch.stack([measure_excess_loss(1, row_count)[0] for _ in range(10)]).mean() < 0.01


def test_a_large_validation_set_corrects_overconfidence():
    stacked, base = measure_excess_loss(4, 2000)
    assert stacked < 0.01 and base > 0.5


@pytest.mark.parametrize("repeat_count", [1, 5])
def test_optimal_model_is_kept_without_validation_data_despite_repeated_rows(repeat_count):
    model, (inputs, labels), test_inputs = make_linear_model(1.5), make_logistic_samples(100), torch.randn(50, 20)
    predictor = fit_predictor(model, (inputs.repeat(repeat_count, 1), labels.repeat(repeat_count)))
    torch.testing.assert_close(predictor(test_inputs), model(test_inputs).softmax(1))


def test_cross_validation_on_the_training_set_improves_an_underfitted_model():
    predictor = fit_predictor(make_linear_model(0.0, 0.1), make_logistic_samples(600))
    inputs, labels = make_logistic_samples(2000)
    # The best possible log loss is 0.53, and the base model's is 0.69.
    assert F.nll_loss(predictor(inputs).log(), labels) < 0.63


def test_validation_set_without_the_upweighted_class_keeps_the_base_model():
    class WeightedNet(Net):
        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self(batch[0]), batch[1], torch.tensor([1.0, 5.0]))

    model, (inputs, labels) = WeightedNet(make_linear_model(1.5).requires_grad_()), make_logistic_samples(600)
    is_selected = (labels == 0) & (inputs[:, 0] < 0)
    predictor = fit_predictor(model, make_logistic_samples(100), (inputs[is_selected], labels[is_selected]))
    torch.testing.assert_close(predictor(inputs), model(inputs).softmax(1))


def test_members_that_are_calibrated_only_together_are_kept():
    members = [make_linear_model(2.0, sign * 1.5) for sign in (1, -1)]
    ensemble, inputs = Ensemble.from_members(members), torch.randn(3000, 20)
    expected = ensemble(inputs)
    labels = expected.multinomial(1)[:, 0]
    predictor = fit_predictor(ensemble, (inputs[:40], labels[:40]), (inputs[40:], labels[40:]))
    torch.testing.assert_close(predictor(inputs), expected)


@pytest.mark.parametrize("make_model", [Net, lambda: Ensemble(Net, 2)])
def test_a_fit_logs_cross_fitted_validation_metrics(make_model):
    model, filters, (inputs, labels) = make_model(), make_fast_filters(), make_blobs(150, seed=1, spread=1.5)
    trainer = make_trainer(filters, logger=CSVLogger("logs"), max_epochs=1)
    trainer.fit(model, make_loader(*make_blobs(200, spread=1.5)), make_loader(inputs, labels))
    results = filters.fitted(model)[0].results.cross_fitted
    out_of_fold = results.probabilities[results.sample_indices.argsort()]
    expected = {
        "ensemble/val_nll": F.nll_loss(out_of_fold.log(), labels).item(),
        "ensemble/val_balanced_accuracy": balanced_accuracy_score(labels, out_of_fold.argmax(1)),
        "ensemble/val_average_precision": average_precision_score(F.one_hot(labels), out_of_fold),
    }
    assert expected["ensemble/val_nll"] > F.nll_loss(filters.predictor(model)(inputs).log(), labels)
    assert {name: trainer.callback_metrics[name].item() for name in expected} == pytest.approx(expected, abs=1e-5)
    rows = list(csv.DictReader(Path(trainer.logger.log_dir, "metrics.csv").read_text().splitlines()))
    logged = {name: float(next(row[name] for row in reversed(rows) if row[name])) for name in expected}
    assert logged == pytest.approx(expected, abs=1e-5)


def test_only_a_report_on_the_validation_set_is_cross_fitted():
    model, (inputs, labels) = Net(), make_blobs(150, seed=1, spread=1.5)
    labels[::7] = -100
    make_fast_filters().fit(model, make_loader(*make_blobs(200, spread=1.5)), make_loader(inputs, labels), False).save(
        "filters.pt"
    )
    filters = FilterTrainingCallback.load("filters.pt")
    fitted = filters.fitted(model)
    on_validation, on_other = (
        compare_filters(
            Runtime(model, False),
            fitted,
            make_sequential_loader(make_loader(report_inputs, labels, batch_size=40)),
            None,
        )
        for report_inputs in (inputs, torch.randn_like(inputs))
    )
    assert on_validation.scores == pytest.approx(fitted[0].results.cross_fitted.metrics, abs=1e-5)
    assert on_validation.is_cross_fitted and not on_other.is_cross_fitted
    filters.report("report.html", model, make_loader(inputs, labels))
    assert "figures are cross-fitted" in Path("report.html").read_text()


def test_an_unchanged_model_logs_the_base_models_validation_metrics():
    model, unchanged_count = make_linear_model(1.5), 0
    for _ in range(8):
        loaders = make_loader(*make_logistic_samples(8)), make_loader(*make_logistic_samples(40))
        (fitted,) = make_fast_filters().fit(model, *loaders, show_progress=False).fitted(model)
        if fitted.is_base_model:
            unchanged_count += 1
            assert fitted.results.cross_fitted.metrics["nll"] == pytest.approx(
                fitted.results.cross_fitted.metrics["base_nll"], abs=1e-6
            )
    assert unchanged_count >= 6


@pytest.mark.parametrize("unknown_rows", [slice(0, 40), slice(-3, None)])
def test_report_skips_out_of_range_labels(unknown_rows):
    model, (inputs, labels) = Net(), make_blobs(100, seed=2)
    filters, is_known = (
        make_fast_filters().fit(model, make_loader(*make_blobs(100)), show_progress=False),
        torch.ones(100, dtype=torch.bool),
    )
    labels[unknown_rows], is_known[unknown_rows] = 3, False
    comparison = compare_filters(
        Runtime(model, False), filters.fitted(model), make_sequential_loader(make_loader(inputs, labels)), None
    )
    torch.testing.assert_close(comparison.ensemble, filters.predictor(model)(inputs[is_known]))
