"""Decision rules on exact posterior probabilities, compared with scikit-learn, brute force and their guarantees."""

import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score, balanced_accuracy_score, f1_score, precision_recall_curve, recall_score

from lightning_ensemble import LightningEnsembleWarning, UnsupportedSetupError
from lightning_ensemble.tasks import Multiclass
from tests.decisions.helpers import calibrate, fit_rule, fit_task, sample_classes, sample_labels

SCORERS = {"f1": f1_score, "balanced_accuracy": balanced_accuracy_score, "accuracy": accuracy_score}
THREE_CLASSES = [0.8, 0.15, 0.05]


def distort(probabilities, weights):
    weighted = probabilities * torch.as_tensor(weights)
    return weighted / weighted.sum(1, keepdim=True)


def compute_best_score(metric, scores, labels):
    """Return the best `metric` of any threshold on `scores`."""
    positives = labels[scores.argsort(descending=True)].double()
    hits, false_alarms = positives.cumsum(0), (1 - positives).cumsum(0)
    if metric == "f1":
        return float((2 * hits / (hits + false_alarms + hits[-1])).max())
    if metric == "accuracy":
        return float((hits + false_alarms[-1] - false_alarms).max() / len(labels))
    return float((hits / hits[-1] + 1 - false_alarms / false_alarms[-1]).max() / 2)


@pytest.mark.parametrize("metric", SCORERS)
@pytest.mark.parametrize("miscalibration", [1.0, 6.0])
def test_binary_threshold_is_near_the_best_on_test_data(metric, miscalibration):
    (validation, validation_labels), (test, labels) = (sample_classes(20_000, [0.9, 0.1]) for _ in range(2))
    task = fit_task(distort(validation, [1, miscalibration]), validation_labels, optimize=metric)
    score = SCORERS[metric](labels, task.predict_labels(distort(test, [1, miscalibration])))
    assert score > compute_best_score(metric, test[:, 1], labels) - 0.007


def test_shrinkage_beats_the_empirical_threshold_with_few_positives():
    (test, labels), gains = sample_classes(5000, [0.95, 0.05]), []
    for _ in range(20):
        validation, validation_labels = sample_classes(200, [0.95, 0.05])
        precision, recall, thresholds = precision_recall_curve(validation_labels, validation[:, 1])
        empirical = thresholds[(precision * recall / (precision + recall + 1e-12))[:-1].argmax()]
        predicted = fit_task(validation, validation_labels, optimize="f1").predict_labels(test)
        gains.append(f1_score(labels, predicted) - f1_score(labels, test[:, 1] >= float(empirical)))
    assert np.mean(gains) > 0.01


def test_multiclass_rules_are_near_the_best_class_weights():
    (validation, validation_labels), (test, labels) = (sample_classes(5000, THREE_CLASSES) for _ in range(2))
    balanced = fit_task(validation, validation_labels, optimize="balanced_accuracy").predict_labels(test)
    bayes = (test / torch.tensor(THREE_CLASSES)).argmax(1)
    assert balanced_accuracy_score(labels, balanced) > balanced_accuracy_score(labels, bayes) - 0.01
    grid = torch.cartesian_prod(torch.ones(1), *[torch.tensor([1, 1.5, 2.2, 3.3])] * 2)
    scores = [f1_score(labels, (test * weights).argmax(1), average="macro") for weights in grid]
    predicted = fit_task(validation, validation_labels, optimize="f1").predict_labels(test)
    assert f1_score(labels, predicted, average="macro") > max(max(scores) - 0.01, scores[0])


def test_rules_help_with_many_classes_of_few_samples():
    prior = 1 / torch.arange(1.0, 201)
    validation, (test, labels) = (sample_classes(count, (prior / prior.sum()).tolist(), 3.0) for count in (400, 8000))
    for metric, score, min_gain in (("balanced_accuracy", recall_score, 0.04), ("f1", f1_score, 0.0)):
        predictions = fit_task(*validation, optimize=metric).predict_labels(test), test.argmax(1)
        tuned, default = (score(labels, each, average="macro", zero_division=0) for each in predictions)
        assert tuned > default + min_gain


@pytest.mark.parametrize("metric", SCORERS)
def test_class_without_samples_is_not_predicted(metric):
    probabilities, labels = sample_classes(300, THREE_CLASSES)
    probabilities = torch.cat([0.99 * probabilities, torch.full((300, 1), 0.01)], 1)
    assert fit_task(probabilities, labels, optimize=metric).predict_labels(probabilities).max() == 2


@pytest.mark.parametrize("prior", [[0.9, 0.1], THREE_CLASSES])
def test_class_weights_do_not_change_the_decisions(prior):
    (probabilities, labels), weights = sample_classes(400, prior), 1 / torch.tensor(prior)
    weighted, costs = distort(probabilities, weights), torch.rand(len(prior), len(prior)).fill_diagonal_(0)
    for arguments in (*({"optimize": metric} for metric in SCORERS), {"costs": costs}):
        expected = fit_task(probabilities, labels, **arguments).predict_labels(probabilities)
        assert torch.equal(fit_task(weighted, labels, weights, **arguments).predict_labels(weighted), expected)


def test_costs_minimize_the_expected_cost():
    (probabilities, labels), costs = sample_classes(300, THREE_CLASSES), [[0, 1, 2], [9, -1, 3], [40, 5, 0]]
    expected = [
        min(range(3), key=lambda predicted: sum(row[true] * costs[true][predicted] for true in range(3)))
        for row in probabilities.tolist()
    ]
    task = fit_task(probabilities, labels, costs=costs)
    with torch.autocast("cpu"):
        assert task.predict_labels(probabilities).tolist() == expected
    torch.testing.assert_close(task.compute_error_scores(probabilities), 1 - probabilities[range(300), expected])
    assert torch.equal(task.with_thresholds(None).predict_labels(probabilities), probabilities.argmax(1))


def test_multilabel_rules_equal_each_label_as_a_binary_task():
    probabilities, labels = sample_labels(600, [0.4, 0.1])
    labels[::3, 1], weights = -100, torch.tensor([2.0, 9.0])
    weighted = (probabilities.logit() + weights.log()).sigmoid()
    for arguments in (*({"optimize": metric} for metric in SCORERS), {"costs": [[0, 1], [7, 0]]}, {"min_recall": 0.9}):
        predicted = fit_task(weighted, labels, weights, **arguments).predict_labels(weighted)
        for index, is_known in enumerate((labels >= 0).T):
            rows = torch.stack([1 - probabilities[:, index], probabilities[:, index]], 1)
            binary_task = fit_task(rows[is_known], labels[is_known, index].long(), **arguments)
            assert torch.equal(predicted[:, index].long(), binary_task.predict_labels(rows))


@pytest.mark.parametrize(
    ("prior", "min_recall", "recalls"),
    [
        ([0.9, 0.1], 0.9, {1: 0.9}),
        ([0.1, 0.9], {0: 0.8}, {0: 0.8}),
        ([0.6, 0.25, 0.15], {1: 0.7, 2: 0.8}, {1: 0.7, 2: 0.8}),
    ],
)
def test_recall_coverage_and_risk_hold_on_average(prior, min_recall, recalls):
    (test, labels), results = sample_classes(8000, prior, 2.0), []
    for _ in range(100):
        calibration = fit_rule(calibrate(*sample_classes(400, prior, 2.0)), min_recall=min_recall)
        thresholds = calibration.compute_unchecked_thresholds(0.97, 0.03)
        prediction = thresholds._replace(inlier_cdf=torch.ones_like)(test, torch.zeros(len(test)))
        is_correct = prediction.label == labels
        assert prediction.label_set.gather(1, prediction.label[:, None]).all()
        coverage = prediction.label_set.gather(1, labels[:, None]).float().mean()
        risk = (~is_correct)[prediction.accepted].float().mean().nan_to_num()
        results.append([coverage, risk, *(is_correct[labels == index].float().mean() for index in recalls)])
    coverage, risk, *actual_recalls = torch.tensor(results).mean(0).tolist()
    assert coverage > 0.966 and 0.01 < risk < 0.033
    for actual, expected in zip(actual_recalls, recalls.values(), strict=True):
        # With more than two classes, a class also keeps the samples for which it is the most likely.
        assert expected - 0.02 < actual < (expected + 0.04 if len(prior) == 2 else 0.9)


def test_recall_threshold_has_the_best_precision_that_the_guarantee_allows():
    probabilities, labels = sample_classes(1000, [0.9, 0.1])
    predicted = fit_task(probabilities, labels, min_recall=0.9).predict_labels(probabilities)
    positive_scores = probabilities[labels == 1, 1].sort().values
    assert torch.equal(predicted == 1, probabilities[:, 1] >= positive_scores[(len(positive_scores) + 1) // 10 - 1])


@pytest.mark.parametrize("score", [0.0, 0.3, 1.0])
def test_tied_samples_reach_the_recall_threshold(score):
    probabilities, labels = torch.tensor([[1 - score, score]]).repeat(40, 1), torch.arange(40) % 2
    assert fit_task(probabilities, labels, min_recall=0.9).predict_labels(probabilities).all()


def test_separable_classes_lose_no_recall():
    probabilities, labels = sample_classes(400, [0.7, 0.3], separation=6.0)
    assert torch.equal(fit_task(probabilities, labels, min_recall=0.6).predict_labels(probabilities), labels)


def test_one_recall_applies_to_each_of_three_classes():
    probabilities, labels = sample_classes(2000, THREE_CLASSES)
    predicted = fit_task(probabilities, labels, min_recall=0.7).predict_labels(probabilities)
    assert all((predicted[labels == index] == index).float().mean() >= 0.7 for index in range(3))
    with pytest.raises(UnsupportedSetupError, match=r"`min_recall=0.95` cannot be guaranteed for class 1 together"):
        fit_task(probabilities, labels, min_recall=0.95)


def test_recall_uses_the_samples_beyond_the_stored_rows(monkeypatch):
    monkeypatch.setattr("lightning_ensemble.uncertainty.samples.MAX_STORED_PROBABILITIES", 30)
    probabilities, labels = sample_classes(1000, THREE_CLASSES)
    predicted = fit_task(probabilities, labels, min_recall={2: 0.9}).predict_labels(probabilities)
    assert 0.9 <= (predicted[labels == 2] == 2).float().mean() < 0.95


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"optimize": "F2"}, "`optimize` to be one of .* got 'F2'"),
        ({"optimize": "f1", "min_recall": 0.9}, "one decision rule, but got `optimize='f1'` and `min_recall=0.9`"),
        ({"min_recall": 90}, "`min_recall` to be above 0 and below 1.* got 90"),
        ({"min_recall": True}, "`min_recall` to be above 0 and below 1.* got True"),
        ({"min_recall": {1: float("nan")}}, "`min_recall` to be above 0 and below 1.* got {1: nan}"),
        ({"min_recall": {}}, "`min_recall` to name at least one class"),
        ({"min_recall": {2: 0.9}}, "`min_recall` to be indices from 0 to 1 or names from .* got 2"),
        ({"min_recall": {"spam": 0.9}}, r"names from \['ok', 'fraud'\], but got 'spam'"),
        ({"min_recall": 0.99}, "`min_recall=0.99` needs at least 99 .* class 'fraud', and there are 10.* 0.9 "),
        ({"costs": torch.ones(2, 3)}, r"`costs` to have the shape \(2, 2\).* got \(2, 3\)"),
        ({"costs": [[0, 1], [float("nan"), 0]]}, r"`costs` to be finite, but got nan at the index \[1, 0\]"),
        ({"costs": [[0, 1], [2]]}, "`costs` to be a matrix of numbers"),
        ({"costs": torch.zeros(2, 2)}, "`costs` to depend on the predicted class"),
    ],
)
def test_invalid_arguments_are_named(arguments, message):
    calibration = calibrate(torch.full((50, 2), 0.5), (torch.arange(50) < 10).long())
    with pytest.raises(ValueError, match=message):
        fit_rule(calibration, ["ok", "fraud"], **arguments)


@pytest.mark.parametrize(("costs", "message"), [(torch.ones(3, 3), r"got \(3, 3\)"), (torch.eye(2), "to cost more")])
def test_invalid_multilabel_costs_are_named(costs, message):
    with pytest.raises(ValueError, match=message):
        fit_task(*sample_labels(50, [0.5] * 3), costs=costs)


def test_a_rare_first_class_causes_a_warning_unless_the_second_is_named_positive():
    calibration = calibrate(*sample_classes(200, [0.2, 0.8]))
    assert fit_rule(calibration, ["no", "yes"], min_recall=0.9).task.rule.classes[0] == 1
    with pytest.warns(LightningEnsembleWarning, match=r"class 1, 'ok', .* `min_recall=\{'fraud': 0.9\}`"):
        fit_rule(calibration, ["fraud", "ok"], min_recall=0.9)


def test_a_task_that_ignores_the_rule_is_rejected():
    class Median(Multiclass):
        def predict_labels(self, probabilities):
            return (probabilities.cumsum(1) < 0.5).sum(1)

    with pytest.raises(UnsupportedSetupError, match="overrides `predict_labels`"):
        fit_rule(calibrate(*sample_classes(200, THREE_CLASSES), task=Median(3)), optimize="balanced_accuracy")
