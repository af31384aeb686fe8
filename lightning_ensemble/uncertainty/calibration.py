"""Per-sample validation statistics, from which conformal thresholds are computed for any coverage and risk."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from lightning_ensemble.functional.conformal import (
    DEFAULT_COVERAGE,
    DEFAULT_RISK,
    compute_acceptance_threshold,
    compute_coverage_thresholds,
    get_min_sample_count,
    lower_undercovered_thresholds,
)
from lightning_ensemble.serialization.schemas import define_schema
from lightning_ensemble.tasks import Task
from lightning_ensemble.uncertainty.prediction import MIN_FAMILIARITY, ConformalThresholds, SmoothCDF
from lightning_ensemble.uncertainty.samples import StoredSamples
from lightning_ensemble.utilities.errors import UnsupportedSetupError, emit_warning

# The statistics of this many samples take about 1 MB, and can guarantee a rate of 0.002%.
MAX_SAMPLES = 50_000
# Relative tolerance, so that a sample at the threshold passes even if another batch size rounds it differently.
_ROUNDING = 1e-5
# A small error probability is the exponential of a large logit, so it is more sensitive to a machine's rounding.
_ERROR_SCORE_ROUNDING = 1e-3


def _round_up(rate: float) -> float:
    """Round `rate` up to two significant digits."""
    digits = 1 - math.floor(math.log10(rate))
    return math.ceil(round(rate * 10**digits, 6)) / 10**digits


@define_schema(
    "task",
    "labels",
    "true_probability",
    "samples",
    inlier_score="typicality",
    error_score="doubt",
    is_incorrect="is_wrong",
)
@dataclass(frozen=True)
class Calibration:
    """The ensemble's results on the validation samples. Each tensor is `(samples,)`, on the CPU.

    For a multi-label model, `labels` and `true_probability` have an entry for each positive label of each sample.

    Attributes:
        task: The task, with the fitted decision thresholds.
        labels: The true classes.
        true_probability: The probability of the true class.
        error_score: The prediction's expected number of errors.
        inlier_score: The in-distribution score, which is low for an OOD sample.
        samples: The probabilities on which decision rules are fitted. A file from an earlier release may have none.
    """

    task: Task
    labels: Tensor
    true_probability: Tensor
    error_score: Tensor
    is_incorrect: Tensor
    inlier_score: Tensor
    samples: StoredSamples | None

    @classmethod
    def from_probabilities(
        cls,
        task: Task,
        probabilities: Tensor,
        labels: Tensor,
        inlier_score: Tensor,
        class_weights: Tensor | None = None,
    ) -> Self:
        """Create a calibration from `(estimates, samples, classes)` `probabilities`, with each sample's worst estimate.

        One estimate uses stacking weights fitted without the sample, since in-sample estimates are optimistic. The
        other uses the final stacking weights. Without it, samples with equal inputs would lie on both sides of a
        threshold. The out-of-fold estimate comes last, and the samples are in random order. `class_weights` are the
        `(classes,)` weights of the model's training.
        """
        rows, classes = task.to_indicators(labels).nonzero().T
        true_probability = probabilities[:, rows, classes].amin(0)
        errors = [task.is_incorrect(task.predict_labels(estimate), labels) for estimate in probabilities]
        is_incorrect = torch.stack(errors).any(0)
        error_scores = torch.stack([task.compute_error_scores(estimate) for estimate in probabilities])
        error_score = torch.where(is_incorrect, error_scores.amin(0), error_scores.amax(0))
        samples = StoredSamples.from_probabilities(probabilities, labels, class_weights)
        return cls(task, classes.clone(), true_probability, error_score, is_incorrect, inlier_score.clone(), samples)

    def restore_absent_classes(self, task: Task, kept_classes: Tensor) -> Self:
        """Convert a calibration on merged classes to the model's `task`, given the `(kept,)` classes that occur."""
        assert self.samples is not None
        samples = replace(self.samples, labels=kept_classes[self.samples.labels], kept_classes=kept_classes)
        return replace(self, task=task, labels=kept_classes[self.labels], samples=samples)

    def can_guarantee_coverage(self, coverage: float) -> bool:
        """Return whether there are enough true labels to guarantee `coverage`."""
        return len(self.labels) >= get_min_sample_count(1 - coverage)

    def can_guarantee_risk(self, risk: float) -> bool:
        """Return whether there are enough samples to guarantee `risk`."""
        return len(self.error_score) >= get_min_sample_count(risk)

    def compute_unchecked_thresholds(
        self, coverage: float, risk: float, per_class: bool = False
    ) -> ConformalThresholds:
        """Return the thresholds without validation. Too few samples give sets of all classes, and accept nothing."""
        labels, class_count = self.labels, self.task.num_classes
        scores = self.task.compute_conformal_scores(self.true_probability, self.is_incorrect)
        if per_class:
            thresholds = compute_coverage_thresholds(scores, labels, class_count, coverage)
        else:
            marginal = compute_coverage_thresholds(scores, torch.zeros_like(labels), 1, coverage)
            thresholds = lower_undercovered_thresholds(marginal, scores, labels, class_count, coverage)
        cdf = SmoothCDF.from_scores(self.inlier_score)
        is_inlier = cdf(self.inlier_score) >= MIN_FAMILIARITY
        max_score = compute_acceptance_threshold(self.error_score[is_inlier], self.is_incorrect[is_inlier], risk)
        max_score *= 1 + _ERROR_SCORE_ROUNDING
        return ConformalThresholds(thresholds * (1 - _ROUNDING), max_score, cdf, self.task)

    def compute_thresholds(
        self, coverage: float | None, risk: float | None, per_class: bool = False
    ) -> ConformalThresholds:
        """Return the conformal thresholds for `coverage` and `risk`.

        Too few samples raise `UnsupportedSetupError`. None selects the default level, for which they cause a warning.
        """
        for name, value, example in (("coverage", coverage, DEFAULT_COVERAGE), ("risk", risk, DEFAULT_RISK)):
            if value is not None and not 0 < value < 1:
                raise ValueError(f"Expected `{name}` to be above 0 and below 1, as in {example}, but got {value!r}.")
        coverage_shortfall = self._describe_coverage_shortfall(coverage or DEFAULT_COVERAGE, per_class)
        risk_shortfall = self._describe_risk_shortfall(risk or DEFAULT_RISK)
        for requested, shortfall in ((coverage, coverage_shortfall), (risk, risk_shortfall)):
            if requested and shortfall:
                raise UnsupportedSetupError(shortfall)
        coverage, risk = coverage or DEFAULT_COVERAGE, risk or DEFAULT_RISK
        thresholds = self.compute_unchecked_thresholds(coverage, risk, per_class)
        if coverage_shortfall:
            emit_warning(f"Every class is in every set. {coverage_shortfall}")
        if risk_shortfall:
            emit_warning(f"No prediction is accepted. {risk_shortfall}")
        elif thresholds.max_error_score < 0:
            emit_warning(
                "No prediction is accepted, since even the most confident validation samples are incorrect too often "
                f"for a risk of {risk}. Ask for a larger `risk`."
            )
        if 0 < (count := int(thresholds.min_probability.isinf().sum())) < self.task.num_classes:
            emit_warning(
                f"Classes with under {get_min_sample_count(1 - coverage)} validation samples are in every set: "
                f"{count} of {self.task.num_classes}."
            )
        return thresholds

    def _describe_coverage_shortfall(self, coverage: float, per_class: bool) -> str | None:
        count = int(self.labels.bincount(minlength=1).max()) if per_class else len(self.labels)
        if count >= (minimum := get_min_sample_count(1 - coverage)):
            return None
        scope, subject = (" of a class", "the largest class has") if per_class else ("", "the filters have")
        return (
            f"A coverage of {coverage} needs at least {minimum:,} validation samples{scope}, and {subject} {count:,}. "
            f"Fit them with more, or ask for `coverage={1 - _round_up(1 / (count + 1)):.8g}` or less."
        )

    def _describe_risk_shortfall(self, risk: float) -> str | None:
        if self.can_guarantee_risk(risk):
            return None
        count = len(self.error_score)
        return (
            f"A risk of {risk} needs at least {get_min_sample_count(risk):,} validation samples, and the filters have "
            f"{count:,}. Fit them with more, or ask for `risk={_round_up(1 / (count + 1)):.8g}` or more."
        )
