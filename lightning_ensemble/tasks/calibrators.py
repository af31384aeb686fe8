"""The steps of stacking and calibration that depend on the task."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from lightning_ensemble.functional.multilabel import (
    LabelScaling,
    compute_prior_log_odds,
    fit_label_scaling,
    match_thresholds,
)
from lightning_ensemble.functional.probes import MultilabelProbeLosses, ProbeLosses
from lightning_ensemble.functional.stacking import LogLoss, MultilabelLogLoss, scale_to_effective_size
from lightning_ensemble.tasks.base import Task


class LogitOffsets(NamedTuple):
    """The `(classes,)` log class weights, by the point at which they are added. The other field is None.

    The probes learn the unweighted class prior, so Bayes' rule adds the weights to their logits.

    Attributes:
        probes: Added to each probe's logits before stacking.
        output: Subtracted from the base model's logits before stacking, and added to the calibrated result.
    """

    probes: Tensor | None = None
    output: Tensor | None = None


@dataclass(frozen=True)
class Calibrator(ABC):
    """Supplies the loss, the sample weights and the per-class adjustments with which `task` is stacked.

    Attributes:
        log_loss: The stacking loss, with its derivatives.
        has_scaling: Whether `fit_scaling` adds a stage after stacking.
    """

    task: Task

    log_loss: ClassVar[type[LogLoss]]
    has_scaling: ClassVar[bool] = False

    @property
    def probe_losses(self) -> ProbeLosses:
        """The training losses of the probes and their filters."""
        return ProbeLosses(self.task.compute_losses)

    @abstractmethod
    def get_logit_offsets(self, class_weights: Tensor | None) -> LogitOffsets:
        """Return the offsets that give the ensemble the `(classes,)` `class_weights` of the base model."""

    @abstractmethod
    def compute_prior_logits(self, labels: Tensor, is_weighted: bool) -> Tensor | None:
        """Return a probe's `(classes,)` initial logits for the training `labels`, or None for zeros."""

    def normalize_prior(self, weights: Tensor) -> Tensor:
        """Return the prior stacking `weights` in the scale that the task's logits need."""
        return weights

    def is_fittable(self, labels: Tensor, masked: Tensor) -> Tensor:
        """Return a `(samples,)` mask of the samples whose loss depends on the stacking weights."""
        return torch.ones(len(labels), dtype=torch.bool)

    def compute_sample_weights(
        self, labels: Tensor, train_labels: Tensor, class_weights: Tensor
    ) -> tuple[Tensor, float]:
        """Return the `(samples,)` weights of the validation `labels`, and the norm of the absent classes' weights."""
        return torch.ones(len(labels)), 0.0

    def is_accuracy_preserved(self, logits: Tensor, baseline: Tensor, labels: Tensor, sample_weights: Tensor) -> bool:
        """Return whether the decisions of `logits` are not significantly worse than those of `baseline`."""
        return True

    def fit_scaling(self, logits: Tensor, labels: Tensor) -> LabelScaling:
        """Fit a scale and a bias for each column of the stacked `logits`."""
        return fit_label_scaling(logits, labels)

    def fit_thresholds(self, probabilities: Tensor, base_probabilities: Tensor, class_weights: Tensor | None) -> Task:
        """Return the task with decision thresholds for the ensemble's `probabilities`, if it uses any."""
        return self.task


class MulticlassCalibrator(Calibrator):
    """Stacks class-weighted logits, under the class weights of the training objective."""

    log_loss = LogLoss

    def get_logit_offsets(self, class_weights: Tensor | None) -> LogitOffsets:
        return LogitOffsets(probes=None if class_weights is None else class_weights.log())

    def compute_prior_logits(self, labels: Tensor, is_weighted: bool) -> Tensor | None:
        counts = self.task.count_classes(labels).clamp_min(1)
        return (counts / counts.sum()).log() if is_weighted else None

    def is_fittable(self, labels: Tensor, masked: Tensor) -> Tensor:
        return ~masked.gather(1, labels.clamp_max(masked.shape[1] - 1)[:, None])[:, 0]

    def compute_sample_weights(
        self, labels: Tensor, train_labels: Tensor, class_weights: Tensor
    ) -> tuple[Tensor, float]:
        totals = class_weights * self.task.count_classes(train_labels).clamp_min(1)
        counts = self.task.count_classes(labels)
        sample_weights = scale_to_effective_size((totals / counts)[labels])
        return sample_weights, float(totals[counts == 0].norm() / totals[counts > 0].sum() * sample_weights.sum())

    def is_accuracy_preserved(self, logits: Tensor, baseline: Tensor, labels: Tensor, sample_weights: Tensor) -> bool:
        """Require that neither accuracy nor balanced accuracy falls by more than one standard error."""
        is_correct, was_correct = (self.task.is_correct(values, labels).float() for values in (logits, baseline))
        is_counted = sample_weights > 0
        balanced_weights = is_counted / self.task.count_classes(labels[is_counted]).clamp_min(1)[labels]
        changes = (is_correct - was_correct) * torch.stack([sample_weights, balanced_weights])
        return bool((changes.sum(1) >= -1.001 * changes.norm(dim=1)).all())


class MultilabelCalibrator(Calibrator):
    """Stacks unweighted log-odds, scales each label, and then fits its decision threshold."""

    log_loss = MultilabelLogLoss
    has_scaling = True

    @property
    def probe_losses(self) -> ProbeLosses:
        return MultilabelProbeLosses(self.task.compute_losses)

    def get_logit_offsets(self, class_weights: Tensor | None) -> LogitOffsets:
        return LogitOffsets(output=None if class_weights is None else class_weights.log())

    def compute_prior_logits(self, labels: Tensor, is_weighted: bool) -> Tensor:
        # Most labels are rare, so a probe always needs the prior.
        return compute_prior_log_odds(labels)

    def normalize_prior(self, weights: Tensor) -> Tensor:
        # The log-odds are mostly far below zero, and keep their offset only if the weights sum to 1.
        return weights / weights.sum()

    def fit_thresholds(self, probabilities: Tensor, base_probabilities: Tensor, class_weights: Tensor | None) -> Task:
        return self.task.with_thresholds(match_thresholds(probabilities, base_probabilities, class_weights))
