import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler
from torchmetrics.functional import classification as reference

from lightning_ensemble import FilterSettings, FilterTrainingCallback, export
from lightning_ensemble.functional import probes
from lightning_ensemble.functional.multilabel import fit_label_scaling
from lightning_ensemble.functional.stacking import MultilabelLogLoss, fit_weights
from lightning_ensemble.tasks import Multilabel
from tests.helpers import make_loader, make_trainer
from tests.multilabel_helpers import BCE, LABEL_COUNT, MultilabelNet, make_multilabel_loaders, make_multilabel_samples

SETTINGS = FilterSettings(width=32, steps=150)


@pytest.fixture(scope="module")
def fitted():
    torch.manual_seed(0)
    model, filters, (train, val, _) = (
        MultilabelNet(lr=0.003),
        FilterTrainingCallback(SETTINGS),
        make_multilabel_loaders((600, 1500, 1)),
    )
    trainer = make_trainer(filters)
    trainer.fit(model, train, val)
    return model, filters, trainer


def test_steps_receive_log_odds_and_metrics_match_torchmetrics(fitted):
    (model, filters, trainer), (inputs, labels) = fitted, make_multilabel_samples(501, seed=5)
    probabilities, logged = (
        filters.predictor(model)(inputs),
        trainer.test(model, make_loader(inputs, labels), verbose=False)[0],
    )
    torch.testing.assert_close(torch.cat(trainer.predict(model, make_loader(inputs, labels))).sigmoid(), probabilities)
    models = (
        ("test", probabilities, filters.predictor(model).thresholds),
        ("test_base", model(inputs).sigmoid().detach(), 0.5),
    )
    for prefix, scores, thresholds in models:
        decisions = (scores > thresholds).long()
        expected = {
            "average_precision": reference.multilabel_average_precision(scores, labels.long(), LABEL_COUNT),
            "micro_f1": reference.multilabel_f1_score(decisions, labels, LABEL_COUNT, average="micro"),
            "macro_f1": reference.multilabel_f1_score(decisions, labels, LABEL_COUNT),
            "accuracy": reference.multilabel_accuracy(decisions, labels, LABEL_COUNT),
            "nll": torch.nn.functional.binary_cross_entropy(scores, labels),
        }
        for name, value in expected.items():
            assert logged[f"ensemble/{prefix}_{name}"] == pytest.approx(value.item(), abs=1e-5)
    assert logged["test_loss"] == pytest.approx(logged["ensemble/test_nll"], abs=1e-5)
    assert logged["ensemble/test_average_precision"] > logged["ensemble/test_base_average_precision"] + 0.05


def test_coverage_and_risk_guarantees_hold_after_saving_and_export(fitted, tmp_path):
    (model, filters, _), (inputs, labels) = fitted, make_multilabel_samples(8000, seed=6)
    filters.save(tmp_path / "filters.pt")
    predictor = FilterTrainingCallback.load(tmp_path / "filters.pt").predictor(model)
    prediction = predictor.predict(inputs, coverage=0.9, risk=0.15)
    assert torch.equal(prediction.probabilities, filters.predictor(model)(inputs))
    assert torch.equal(prediction.label, prediction.probabilities > predictor.thresholds)
    assert (prediction.probabilities.mean(0) - labels.mean(0)).abs().max() < 0.02
    assert prediction.label_set[labels == 1].float().mean() == pytest.approx(0.9, abs=0.025)
    is_incorrect = (prediction.label != labels).any(1)
    assert (
        prediction.accepted.sum() > 400
        and is_incorrect[prediction.accepted].float().mean() < 0.18 < is_incorrect.float().mean()
    )
    per_label_sets = predictor.predict(inputs, coverage=0.9, risk=0.15, per_class=True).label_set
    assert ((per_label_sets * labels).sum(0) / labels.sum(0)).min() > 0.85
    assert predictor.predict(inputs + 8, risk=0.15).familiarity.median() < 0.01
    export(predictor, inputs[:2], tmp_path / "model.pt2")
    torch.testing.assert_close(torch.export.load(tmp_path / "model.pt2").module()(inputs), prediction.probabilities)


def test_report_shows_per_label_metrics(fitted, tmp_path):
    model, filters, _ = fitted
    filters.report(
        tmp_path / "report.html", model, make_loader(*make_multilabel_samples(300, seed=7)), ["<a>", *"bcde"]
    )
    page = (tmp_path / "report.html").read_text()
    assert all(text in page for text in ("mean average precision", "Micro F1", "Macro F1", "<td>&lt;a&gt;</td>"))


def test_pos_weight_offsets_the_calibrated_log_odds():
    torch.manual_seed(0)
    weights, filters, (inputs, labels) = (
        torch.tensor([1, 0.5, 3, 8, 20]),
        FilterTrainingCallback(SETTINGS),
        make_multilabel_samples(5000, 5),
    )
    model = MultilabelNet()
    model.loss = lambda logits, batch: BCE(logits, batch[1], pos_weight=weights)
    make_trainer(filters, max_epochs=4).fit(model, *make_multilabel_loaders((600, 1500)))
    torch.testing.assert_close(filters.fitted(model)[0].class_weights, weights, rtol=1e-3, atol=0)
    prediction = filters.predictor(model).predict(inputs, coverage=0.9, risk=0.3)
    unweighted_probabilities = (prediction.probabilities.logit() - weights.log()).sigmoid()
    assert (unweighted_probabilities.mean(0) - labels.mean(0)).abs().max() < 0.02
    assert prediction.label[labels[:, -1] == 1, -1].float().mean() > 0.85
    assert 0.875 < prediction.label_set[labels == 1].float().mean() < 0.95


def test_oversampling_a_label_is_estimated_as_its_weight():
    inputs, labels = make_multilabel_samples(600)
    data = DataLoader(TensorDataset(inputs, labels), 32, sampler=WeightedRandomSampler(1 + 5 * labels[:, -1], 600))
    model, filters = MultilabelNet(), FilterTrainingCallback(FilterSettings(width=8, steps=5))
    make_trainer(filters, max_epochs=1).fit(model, data)
    assert filters.fitted(model)[0].class_weights[-1] == pytest.approx(6, rel=0.1)


def test_label_frequencies_are_preserved_without_validation_data():
    torch.manual_seed(0)
    model, filters, (inputs, labels) = (
        MultilabelNet(),
        FilterTrainingCallback(SETTINGS),
        make_multilabel_samples(3000, seed=5),
    )
    make_trainer(filters, max_epochs=10).fit(model, make_multilabel_loaders((600,))[0])
    assert (filters.predictor(model)(inputs).mean(0) - labels.mean(0)).abs().max() < 0.04


def test_stacking_matches_logistic_regression_on_known_labels():
    torch.manual_seed(0)
    inputs = torch.randn(4000, 3, 4)
    labels = torch.bernoulli((inputs * torch.tensor([1.5, 0.7, 0.3])[:, None]).sum(1).sigmoid()).to(torch.int8)
    labels[torch.rand(labels.shape) < 0.3] = -100
    regression = LogisticRegression(C=1e6, fit_intercept=False).fit(inputs.mT[labels >= 0], labels[labels >= 0])
    weights = fit_weights(inputs, labels, torch.ones(3), loss_class=MultilabelLogLoss)
    assert weights.tolist() == pytest.approx(regression.coef_[0], abs=0.01)


def test_frequent_label_gets_platt_scaling_and_rare_label_shrinks_to_the_mean():
    torch.manual_seed(0)
    logits = 2 * torch.randn(20_000, 12)
    labels = torch.bernoulli((logits * torch.linspace(0.4, 0.6, 12) - 1).sigmoid()).to(torch.int8)
    labels[:, -1] = -100
    labels[:3, -1] = 0
    scaling, platt = fit_label_scaling(logits, labels), LogisticRegression(C=1e6).fit(logits[:, :1], labels[:, 0])
    assert (scaling.scale[0], scaling.bias[0]) == pytest.approx((platt.coef_[0, 0], platt.intercept_[0]), abs=0.02)
    assert (scaling.scale[-1], scaling.bias[-1]) == pytest.approx((0.5, -1), abs=0.25)


def test_probe_loss_has_the_logistic_gradient():
    torch.manual_seed(0)
    output = probes.Layer(torch.randn(2, LABEL_COUNT, 4, requires_grad=True), torch.randn(2, LABEL_COUNT, 1))
    units, labels = torch.rand(2, 4, 30), torch.randint(-1, 2, (2, 30, LABEL_COUNT), dtype=torch.int8)
    expected = BCE(output(units).mT[labels >= 0], labels[labels >= 0].float(), reduction="sum")
    gradients = (
        torch.autograd.grad(loss, output.weight)
        for loss in (Multilabel(2).calibrator.probe_losses.compute_probe_loss(output, units, labels), expected)
    )
    torch.testing.assert_close(*gradients)
