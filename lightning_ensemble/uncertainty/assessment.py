"""Evaluation of the conformal guarantees on labeled samples."""

import torch
from torch import Tensor

from lightning_ensemble.functional.conformal import DEFAULT_COVERAGE, DEFAULT_RISK
from lightning_ensemble.functional.evaluation import Sums
from lightning_ensemble.metrics.accumulator import LoaderAccumulator
from lightning_ensemble.metrics.comparison import ConformalResults
from lightning_ensemble.tasks import Task
from lightning_ensemble.uncertainty.calibration import Calibration
from lightning_ensemble.uncertainty.prediction import Prediction

# The pairs of coverage and risk that a report shows.
_LEVELS = ((0.9, 0.1), (DEFAULT_COVERAGE, 0.05), (0.98, 0.02), (0.99, DEFAULT_RISK))
_MAX_FOLD_COUNT = 10


def _compute_sums(task: Task, prediction: Prediction, labels: Tensor, counted: Tensor) -> Sums:
    is_true = task.to_indicators(labels)
    values = {
        "samples": torch.ones_like(counted),
        "true": is_true.sum(1),
        "covered": (prediction.label_set & is_true).sum(1),
        "set_size": prediction.label_set.sum(1),
        "accepted": prediction.accepted,
        "accepted_errors": prediction.accepted & task.is_incorrect(prediction.label, labels),
    }
    return {name: (value * counted).sum() for name, value in values.items()}


def _compute_ratios(sums: Sums, **ratios: tuple[str, str]) -> dict[str, float]:
    """Divide each (numerator, denominator) pair of `sums`. The result is 0 if the denominator is."""
    return {name: int(sums[top]) / max(1, int(sums[bottom])) for name, (top, bottom) in ratios.items()}


def _compute_set_metrics(sums: Sums) -> dict[str, float]:
    return _compute_ratios(sums, coverage=("covered", "true"), set_size=("set_size", "samples"))


def _compute_acceptance_metrics(sums: Sums) -> dict[str, float]:
    return _compute_ratios(sums, accepted=("accepted", "samples"), accepted_error=("accepted_errors", "accepted"))


def _predict_cross_fitted(
    task: Task, probabilities: Tensor, inlier_score: Tensor, labels: Tensor, coverage: float, risk: float
) -> Prediction:
    """Predict each validation sample under conformal thresholds from the other folds."""
    fold_count = min(_MAX_FOLD_COUNT, len(labels))
    folds, predictions = torch.arange(len(labels)) * fold_count // len(labels), []
    for is_seen in folds != torch.arange(fold_count)[:, None]:
        other_folds = probabilities[None, is_seen], labels[is_seen], inlier_score[is_seen]
        thresholds = Calibration.from_probabilities(task, *other_folds).compute_unchecked_thresholds(coverage, risk)
        predictions.append(thresholds(probabilities[~is_seen], inlier_score[~is_seen]))
    return Prediction(*map(torch.cat, zip(*predictions, strict=True)))


def assess_uncertainty(
    calibration: Calibration,
    probabilities: Tensor,
    inlier_score: Tensor,
    labels: Tensor,
    is_validation_set: bool = False,
) -> ConformalResults:
    """Evaluate `(samples, classes)` `probabilities` at each of `_LEVELS` that `calibration` can guarantee.

    With `is_validation_set`, these are the calibration's own samples in random order, and the results are cross-fitted.
    """
    task, results = calibration.task, ConformalResults(len(calibration.error_score))
    for coverage, risk in _LEVELS:
        if not (calibration.can_guarantee_coverage(coverage) or calibration.can_guarantee_risk(risk)):
            continue
        if is_validation_set and len(labels) > 1:
            prediction = _predict_cross_fitted(task, probabilities, inlier_score, labels, coverage, risk)
        else:
            prediction = calibration.compute_unchecked_thresholds(coverage, risk)(probabilities, inlier_score)
        sums = _compute_sums(task, prediction, labels, task.is_labeled(labels))
        if calibration.can_guarantee_coverage(coverage):
            results.by_coverage[coverage] = _compute_set_metrics(sums)
            results.set_sizes[coverage] = prediction.label_set.sum(1)
        if calibration.can_guarantee_risk(risk):
            results.by_risk[risk] = _compute_acceptance_metrics(sums)
    return results


class ConformalMetrics(LoaderAccumulator):
    """Accumulates the metrics at the default coverage and risk, for each level that `calibration` can guarantee."""

    def __init__(self, loaders: object, calibration: Calibration) -> None:
        super().__init__(loaders, calibration.task)
        self.calibration = calibration
        self.thresholds = calibration.compute_unchecked_thresholds(DEFAULT_COVERAGE, DEFAULT_RISK)

    def add(self, loader: int, probabilities: Tensor, inlier_score: Tensor, labels: Tensor) -> None:
        prediction, counted = self.thresholds(probabilities, inlier_score), self.count_rows(loader, labels)
        self._add_sums(loader, _compute_sums(self.task, prediction, labels, counted), counted)

    def _compute_metrics(self, task: Task, sums: Sums, columns: list[Tensor]) -> dict[str, float]:
        metrics = _compute_set_metrics(sums) if self.calibration.can_guarantee_coverage(DEFAULT_COVERAGE) else {}
        if self.calibration.can_guarantee_risk(DEFAULT_RISK):
            metrics |= _compute_acceptance_metrics(sums)
        return metrics
