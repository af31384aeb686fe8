"""Multi-label classification, and its detection from the targets."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_ensemble.functional.multilabel import (
    apply_thresholds,
    compute_multilabel_losses,
    compute_prior_log_odds,
    count_labels,
    find_rarest_labels,
    flip_random_labels,
    to_two_classes,
)
from lightning_ensemble.tasks.base import IGNORED, Task, create_task
from lightning_ensemble.tasks.calibrators import Calibrator, MultilabelCalibrator
from lightning_ensemble.tasks.class_weighting import ClassWeighting, MultilabelWeighting
from lightning_ensemble.tasks.decision_fitters import DecisionFitter, MultilabelDecisionFitter
from lightning_ensemble.tasks.label_scorers import LabelScorer
from lightning_ensemble.tasks.metrics import TaskMetrics
from lightning_ensemble.tasks.multiclass import PROBABILITY_MARGIN, SUM_TOLERANCE, Binary, Multiclass, has_hard_values
from lightning_ensemble.tasks.multilabel_metrics import MultilabelMetrics
from lightning_ensemble.tasks.multilabel_scorer import MultilabelLabelScorer
from lightning_ensemble.utilities.errors import UnsupportedTaskError

# A target with at least this many entries is expected to contain a 0.
_MIN_ENTRIES_WITH_NEGATIVE = 64


class Multilabel(Task):
    """One output per label, which is its log-odds. Each label counts as a class.

    Labels are `(batch, num_labels)`: 1, 0, or `IGNORED` for unknown. A label is predicted if its probability is above
    its entry in `thresholds`, which default to 0.5.
    """

    name = "multilabel"
    has_exclusive_classes = False
    outputs_log_odds = True

    @classmethod
    def from_num_outputs(cls, num_outputs: int) -> Task:
        # One label is two exclusive classes.
        return Binary(1) if cls is Multilabel and num_outputs == 1 else cls(num_outputs)

    @property
    def calibrator(self) -> Calibrator:
        return MultilabelCalibrator(self)

    @property
    def class_weighting(self) -> ClassWeighting:
        return MultilabelWeighting(self)

    @property
    def label_scorer(self) -> LabelScorer:
        return MultilabelLabelScorer(self)

    @property
    def metrics(self) -> TaskMetrics:
        return MultilabelMetrics(self)

    @property
    def decision_fitter(self) -> DecisionFitter:
        return MultilabelDecisionFitter(self)

    def encode_targets(self, target: Tensor, ignore_index: int = IGNORED) -> Tensor:
        """Return int8 labels. Soft targets are rounded. NaN and values outside [0, 1] become `IGNORED`."""
        if target.ndim != 2 or target.shape[1] != self.num_outputs:
            raise UnsupportedTaskError(
                f"Expected multi-label targets of shape (batch, {self.num_outputs}), but got {tuple(target.shape)}."
            )
        return (target > 0.5).to(torch.int8).masked_fill_(~((target >= 0) & (target <= 1)), IGNORED)

    def mask_labels(self, labels: Tensor, masked: Tensor | None) -> Tensor:
        return labels if masked is None else labels.masked_fill(masked, IGNORED)

    def validate_labels(self, labels: Tensor) -> None:
        """Raise if `labels` contains only 1 and unknown markers, since the markers must then encode negatives."""
        is_large = labels.numel() >= _MIN_ENTRIES_WITH_NEGATIVE
        if is_large and labels.max() == 1 and labels.min() < 0 and not (labels == 0).any():
            raise UnsupportedTaskError(
                f"Expected the multi-label target of shape {tuple(labels.shape)} to contain 0 for negative labels, but "
                "it contains only 1 and ignored values (negative or NaN). Encode negative labels as 0."
            )

    def is_labeled(self, labels: Tensor) -> Tensor:
        return labels.amax(1) >= 0

    def get_strata(self, labels: Tensor) -> Tensor:
        return find_rarest_labels(labels).masked_fill(~self.is_labeled(labels), IGNORED)

    def to_indicators(self, labels: Tensor) -> Tensor:
        return labels if labels.dtype == torch.bool else labels == 1

    def count_classes(self, labels: Tensor) -> Tensor:
        return count_labels(labels)[0]

    def add_label_noise(self, labels: Tensor, fraction: float, generator: torch.Generator) -> Tensor:
        return flip_random_labels(labels, fraction, generator)

    def get_model_arguments(self, labels: Tensor) -> dict[str, Any]:
        frequencies = compute_prior_log_odds(labels).sigmoid().tolist()
        return super().get_model_arguments(labels) | {"multi_label": True, "tag_shares": frequencies}

    def to_probabilities(self, outputs: Tensor, class_dim: int = -1) -> Tensor:
        return self.to_logits(outputs).sigmoid()

    def to_single_label_rows(self, probabilities: Tensor) -> Tensor:
        return to_two_classes(probabilities)

    def from_single_label_rows(self, probabilities: Tensor) -> Tensor:
        return probabilities[..., 1].unflatten(0, (-1, self.num_classes)).movedim(1, -1)

    def invert_link(self, probabilities: Tensor) -> Tensor:
        return probabilities.float().logit(PROBABILITY_MARGIN)

    def restore_masks(self, logits: Tensor, outputs: Tensor, masked: Tensor | None) -> Tensor:
        return logits if masked is None else torch.where(masked, outputs.to(logits), logits)

    def average_filters(self, log_odds: Tensor) -> Tensor:
        return log_odds.mean(0, keepdim=True)

    def to_log_responses(self, filter_logits: Tensor) -> Tensor:
        return -F.softplus(-filter_logits)

    def compute_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Sum over the known labels, which are `(batch, ..., num_labels)`."""
        return compute_multilabel_losses(logits, labels.movedim(-1, 1)).sum(1)

    def get_thresholds(self) -> Tensor:
        return torch.full((self.num_classes,), 0.5) if self.thresholds is None else self.thresholds.clone()

    def describe_decision_rule(self) -> dict[str, Any]:
        return super().describe_decision_rule() | {"multi_label": True, "thresholds": self.get_thresholds().tolist()}

    def predict_labels(self, probabilities: Tensor) -> Tensor:
        return apply_thresholds(probabilities, self.thresholds)

    def is_incorrect(self, predictions: Tensor, labels: Tensor) -> Tensor:
        return ((predictions != labels) & (labels >= 0)).any(1)

    def compute_error_scores(self, probabilities: Tensor) -> Tensor:
        return torch.where(self.predict_labels(probabilities), 1 - probabilities, probabilities).sum(1)

    def compute_confidence(self, logits: Tensor) -> Tensor:
        """Use each sample's least confident label."""
        return self.to_logits(logits).abs().amin(1).sigmoid()


def is_multilabel_target(target: Tensor, may_be_soft: bool) -> bool | None:
    """Return whether a `(batch, outputs)` `target` is multi-label, or None if every row is a distribution (ambiguous).

    `may_be_soft` allows values between 0 and 1, which only a sigmoid loss distinguishes from regression targets.
    """
    target = target.float()
    if (target >= 0).all() and ((target.sum(1) - 1).abs() <= SUM_TOLERANCE).all():
        return None
    is_soft = (target > 0) & (target < 1)
    return has_hard_values(target.masked_fill(is_soft, 0) if may_be_soft else target)


def infer_task(labels: Tensor, num_classes: int) -> Task:
    """Return the task of encoded `labels` that a user passes without a model: class indices or a label matrix."""
    return create_task(Multiclass if labels.ndim == 1 else Multilabel, num_classes)
