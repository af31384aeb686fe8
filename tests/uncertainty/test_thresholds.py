"""The conformal thresholds and OOD distances, compared with NumPy, SciPy and plain loops."""

import math

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from scipy.stats import rankdata

from lightning_ensemble.filters.stacker import fit_stacking_weights
from lightning_ensemble.filters.validation import ValidationObjective
from lightning_ensemble.functional.conformal import (
    compute_acceptance_threshold,
    compute_coverage_thresholds,
    compute_error_probability,
)
from lightning_ensemble.tasks import create_task
from lightning_ensemble.uncertainty.calibration import Calibration
from lightning_ensemble.uncertainty.ood import fit_gaussians
from lightning_ensemble.uncertainty.prediction import SmoothCDF
from tests import marks


@pytest.mark.parametrize("percent", [50, 90, 95, 99])
def test_each_groups_threshold_is_numpys_quantile(percent):
    sizes = [0, 1, 9, 18, 19, 99, 100, 537, 0]
    groups = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))[torch.randperm(sum(sizes))]
    scores = torch.rand(len(groups)).round(decimals=2)
    for group, threshold in enumerate(compute_coverage_thresholds(scores, groups, len(sizes), percent / 100)):
        # The usual form: the new sample counts as one more, and as the least conforming.
        nonconformity = np.concatenate([-scores[groups == group].numpy(), [np.inf]])
        assert threshold == -np.quantile(nonconformity, percent / 100 - 1e-12, method="inverted_cdf")


@pytest.mark.parametrize("risk", [0.01, 0.05, 0.2])
def test_the_acceptance_threshold_is_the_largest_that_passes(risk):
    error_scores = torch.rand(300).round(decimals=2)
    is_incorrect = torch.rand(300) < error_scores**3
    passing = [
        limit
        for limit in error_scores.tolist()
        if (is_incorrect[error_scores <= limit].sum() + 1) / ((error_scores <= limit).sum() + 1) <= risk
    ]
    assert compute_acceptance_threshold(error_scores, is_incorrect, risk) == max(passing, default=-math.inf)
    assert compute_acceptance_threshold(error_scores[:0], is_incorrect[:0], risk) == -math.inf


def test_the_error_probability_ranks_predictions_that_all_round_to_one():
    assert compute_error_probability(torch.tensor([[0.0, 30], [40, 0]]).softmax(1)).log().tolist() == pytest.approx(
        [-30, -40]
    )


@pytest.mark.parametrize("count", [1, 30, 5000])
def test_the_smooth_cdf_matches_ranks_and_has_no_ties(count):
    reference = torch.randn(count).round(decimals=2)
    cdf = SmoothCDF.from_scores(reference)
    assert cdf(reference).numpy() == pytest.approx(rankdata(reference) / (count + 1), abs=0.01)
    quantiles = cdf(torch.tensor([-1e6, -1e3, *torch.linspace(-9, 9, 200)]))
    assert (quantiles.diff() > 0).all() and 0 < quantiles[0] < 1e-5 and quantiles[-1] < 1


def test_the_distances_are_scipys_mahalanobis_distances():
    labels = torch.randint(3, (500,)) * 2
    features, new = torch.randn(500, 5) @ torch.randn(5, 5) + 3 * torch.randn(6, 5)[labels], 3 * torch.randn(20, 5)
    gaussians = fit_gaussians(zip(features.split(128), labels.split(128), strict=True), 6)
    means = torch.stack([features[labels == label].mean(0) for label in (0, 2, 4)])
    within, total = (np.cov(rows.T, bias=True) for rows in (features - means[labels // 2], features))
    ridge = 0.03 * within.diagonal().mean() * np.eye(5)
    for distances, centers, covariance in zip(
        gaussians.compute_squared_distances(new), (means, features.mean(0)[None]), (within, total), strict=True
    ):
        assert distances.sqrt().numpy() == pytest.approx(
            cdist(new, centers, "mahalanobis", VI=np.linalg.inv(covariance + ridge)).min(1), rel=1e-3
        )


def sample_stacking_inputs(count, values=None):
    """Sample ten columns of logits, of which only the first is informative, and labels. `values` limits the inputs."""
    inputs = torch.randn(count, 10, 4) if values is None else values[torch.randint(len(values), (count,))]
    inputs[:, 0] *= 3
    return inputs, inputs[:, 0].softmax(1).multinomial(1)[:, 0]


@pytest.mark.parametrize("is_discrete", [False, True])
@marks.unattainable_risk
def test_guarantees_hold_when_stacking_uses_the_same_samples(is_discrete):
    default, prior = torch.full((2, 10), 0.3)
    results = []
    for _ in range(60):
        values = torch.randn(6, 10, 4) if is_discrete else None
        (inputs, labels), (new, new_labels) = sample_stacking_inputs(40, values), sample_stacking_inputs(500, values)
        objective = ValidationObjective(create_task("multiclass", 4), labels, torch.ones(40), None)
        weights, logits = fit_stacking_weights(inputs, objective, default, prior)
        both = torch.stack(logits).softmax(2)
        row = []
        for estimates in (both, both[:1]):
            calibration = Calibration.from_probabilities(objective.task, estimates, labels, torch.zeros(40))
            thresholds = calibration.compute_thresholds(0.9, 0.15)
            prediction = thresholds(objective.combine_logits(new, weights).softmax(1), torch.zeros(500))
            errors = (prediction.label != new_labels)[prediction.accepted]
            row += [prediction.label_set[range(500), new_labels].float().mean(), errors.sum() / max(1, len(errors))]
        results.append(row)
    coverage, error, in_sample_coverage, _ = torch.tensor(results).mean(0)
    assert 0.89 < coverage < 0.96 and 0.05 < error < 0.155
    assert in_sample_coverage < coverage


def sample_calibrated_probabilities(count, log_prior):
    """Return exact posterior probabilities for unit Gaussian classes, and the labels."""
    labels = log_prior.softmax(0).multinomial(count, replacement=True)
    inputs = torch.randn(count, len(log_prior)) + 2 * torch.eye(len(log_prior))[labels]
    return (2 * inputs + log_prior).softmax(1), labels


def predict_label_sets(log_prior, validation_count):
    validation, validation_labels = sample_calibrated_probabilities(validation_count, log_prior)
    probabilities, labels = sample_calibrated_probabilities(5000, log_prior)
    task, ood_scores = create_task("multiclass", len(log_prior)), torch.zeros(validation_count)
    calibration = Calibration.from_probabilities(task, validation[None], validation_labels, ood_scores)
    prediction = calibration.compute_unchecked_thresholds(0.95, 0.01)(probabilities, torch.zeros(5000))
    return prediction.label_set, probabilities, labels


def test_default_label_sets_are_nonempty_and_cover_a_rare_class():
    rare_coverages = []
    for _ in range(30):
        label_set, _, labels = predict_label_sets(torch.tensor([0.98, 0.02]).log(), 1000)
        assert label_set.any(1).all()
        rare_coverages.append(label_set[labels == 1, 1].float().mean())
    assert 0.88 < torch.stack(rare_coverages).mean() < 0.95


@pytest.mark.parametrize("class_count", [10, 100])
def test_balanced_label_sets_are_near_the_smallest_possible(class_count):
    label_set, probabilities, labels = predict_label_sets(torch.zeros(class_count), 2000)
    oracle_threshold = np.quantile(probabilities[range(5000), labels].numpy(), 0.05)
    assert label_set[range(5000), labels].float().mean() == pytest.approx(0.95, abs=0.015)
    assert label_set.sum() < 1.1 * (probabilities >= oracle_threshold).sum()
