"""Single-label classification, with one output per class or a single output for two classes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_ensemble.functional.conformal import compute_error_probability
from lightning_ensemble.functional.labels import add_label_noise
from lightning_ensemble.functional.stacking import apply_class_mask, to_one_vs_rest_log_odds
from lightning_ensemble.tasks.base import IGNORED, Task
from lightning_ensemble.tasks.calibrators import Calibrator, MulticlassCalibrator
from lightning_ensemble.tasks.class_weighting import ClassWeighting, MulticlassWeighting
from lightning_ensemble.tasks.decision_fitters import DecisionFitter, MulticlassDecisionFitter
from lightning_ensemble.tasks.label_scorers import LabelScorer
from lightning_ensemble.tasks.metrics import TaskMetrics
from lightning_ensemble.tasks.multiclass_metrics import MulticlassMetrics
from lightning_ensemble.tasks.multiclass_scorer import MulticlassLabelScorer
from lightning_ensemble.utilities.errors import UnsupportedSetupError, UnsupportedTaskError

# The tolerance on the row sums of probabilities and label-smoothed targets in half precision.
SUM_TOLERANCE = 0.02
# float32 cannot distinguish a probability from 1 if it is any closer than this.
PROBABILITY_MARGIN = 1e-7
# The lower bound of a filter's score, so that a single filter cannot assign zero probability to a class.
MIN_FILTER_SCORE = 1e-20
_MIN_FILTER_LOG_ODDS = math.log(MIN_FILTER_SCORE)
# Probabilities are clamped to this minimum, so that their logarithms are finite.
_MIN_PROBABILITY = 1e-30


def _make_task_error(kind: str, evidence: str, error: type[UnsupportedSetupError] = UnsupportedTaskError) -> Exception:
    return error(
        f"The targets look like {kind} ({evidence}), and only classification of whole samples is supported. "
        "If the labels are elsewhere in the batch, pass `read_batch=lambda batch: (inputs, labels)`."
    )


def has_hard_values(target: Tensor) -> bool:
    """Return whether every value of `target` is 0, 1, or an unknown marker: NaN, 255 or a negative integer."""
    return bool((target.isnan() | (target == 255) | ((target <= 1) & (target == target.round()))).all())


def _decode_one_hot(target: Tensor) -> Tensor:
    target = target.float()
    if ((target < 0) | (target > 1)).any():
        raise _make_task_error("regression", "several values per sample, outside 0 to 1")
    if ((target.sum(1) - 1).abs() > SUM_TOLERANCE).any():
        if has_hard_values(target):
            raise UnsupportedTaskError(
                "The targets look like multi-label targets (rows that do not sum to one), but the model treats its "
                "outputs as one choice among classes. Train it with a sigmoid loss, such as `BCEWithLogitsLoss`."
            )
        raise _make_task_error("regression", "several fractions per sample, which do not sum to one")
    # Label smoothing gives all other classes the same value. Mixup does not.
    if (target.topk(2).values[:, 1] != target.amin(1)).any():
        evidence = "as mixup in a collate function makes; mix inside the step instead"
        raise _make_task_error("mixed or soft labels", evidence, UnsupportedSetupError)
    return target.argmax(1)


class Multiclass(Task):
    """One output per class, a softmax link and the cross-entropy loss. Labels are `(batch,)` class indices."""

    name = "multiclass"
    has_exclusive_classes = True
    outputs_log_odds = False

    @classmethod
    def from_num_outputs(cls, num_outputs: int) -> Task:
        return Binary(1) if cls is Multiclass and num_outputs == 1 else cls(num_outputs)

    @property
    def calibrator(self) -> Calibrator:
        return MulticlassCalibrator(self)

    @property
    def class_weighting(self) -> ClassWeighting:
        return MulticlassWeighting(self)

    @property
    def label_scorer(self) -> LabelScorer:
        return MulticlassLabelScorer(self)

    @property
    def metrics(self) -> TaskMetrics:
        return MulticlassMetrics(self)

    @property
    def decision_fitter(self) -> DecisionFitter:
        return MulticlassDecisionFitter(self)

    def encode_targets(self, target: Tensor, ignore_index: int = IGNORED) -> Tensor:
        """Accept integers, floats with integer values, and one-hot rows."""
        if target.ndim > 1 and target.shape[1:].numel() == 1:
            target = target.flatten()
        if target.ndim == 2 and target.shape[1] == self.num_classes:
            return _decode_one_hot(target)
        if target.ndim != 1:
            raise _make_task_error("per-pixel or per-token targets", f"shape {tuple(target.shape)}")
        indices = target.long()
        if target.is_floating_point() and not torch.equal(indices.to(target.dtype), target):
            raise _make_task_error("regression", "they are not integers")
        return indices if ignore_index == IGNORED else indices.masked_fill(indices == ignore_index, IGNORED)

    def encode_test_targets(self, target: Tensor, ignore_index: int = IGNORED) -> Tensor:
        """Also ignore NaN, and a one-hot row that has no class."""
        target = target.nan_to_num(IGNORED) if target.is_floating_point() else target
        if target.ndim == 2 and target.shape[1] == self.num_classes:
            has_no_class = (target <= 0).all(1)
            uniform_rows = torch.where(has_no_class[:, None], 1 / self.num_classes, target.float())
            return self.encode_targets(uniform_rows).masked_fill(has_no_class, IGNORED)
        return super().encode_test_targets(target, ignore_index)

    def mask_unknown_classes(self, labels: Tensor) -> Tensor:
        return labels.masked_fill((labels < 0) | (labels >= self.num_classes), IGNORED)

    def validate_labels(self, labels: Tensor) -> None:
        invalid_labels = labels[self.mask_unknown_classes(labels) != labels]
        if len(invalid_labels):
            raise self._make_label_error(int(invalid_labels[0]))

    def _make_label_error(self, label: int) -> Exception:
        return UnsupportedSetupError(
            f"Expected labels from 0 to {self.num_classes - 1}, or {IGNORED} to ignore a sample, but got {label}. "
            "If the head or the labels were misread, pass `head=` or `read_batch=`."
        )

    def is_labeled(self, labels: Tensor) -> Tensor:
        return labels != IGNORED

    def get_strata(self, labels: Tensor) -> Tensor:
        return labels

    def to_indicators(self, labels: Tensor) -> Tensor:
        return labels[:, None] == torch.arange(self.num_classes, device=labels.device)

    def count_classes(self, labels: Tensor) -> Tensor:
        return labels[labels >= 0].bincount(minlength=self.num_classes)

    def add_label_noise(self, labels: Tensor, fraction: float, generator: torch.Generator) -> Tensor:
        return add_label_noise(labels, self.num_classes, fraction, generator)

    def to_probabilities(self, outputs: Tensor, class_dim: int = -1) -> Tensor:
        return (self.to_logits(outputs) if class_dim == -1 else outputs).softmax(class_dim)

    def normalize_logits(self, outputs: Tensor) -> Tensor:
        return self.to_logits(outputs).log_softmax(-1)

    def invert_link(self, probabilities: Tensor) -> Tensor:
        return probabilities.float().clamp_min(_MIN_PROBABILITY).log()

    def get_class_mask(self, masked: Tensor | None) -> Tensor | None:
        # An output can mask a class only if it is that class's logit.
        return masked if self.num_outputs == self.num_classes else None

    def restore_masks(self, logits: Tensor, outputs: Tensor, masked: Tensor | None) -> Tensor:
        masked = self.get_class_mask(masked)
        normalized = self.normalize_logits(apply_class_mask(logits, masked))
        # Add the masked logit back, so that the class stays at least as improbable as the user's mask made it.
        return normalized if masked is None else torch.where(masked, normalized + outputs.clamp_max(0), normalized)

    def average_filters(self, log_odds: Tensor) -> Tensor:
        log_odds = log_odds.clamp_min_(_MIN_FILTER_LOG_ODDS)
        # Export the sigmoid as elementary operations, since ONNX Runtime's is only accurate to 1e-7.
        scores = 1 / (1 + (-log_odds).exp()) if torch.compiler.is_compiling() else log_odds.sigmoid_()
        return (scores if scores.shape[0] == 1 else scores.mean(0, keepdim=True)).log()

    def compute_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels, reduction="none")

    def predict_labels(self, probabilities: Tensor) -> Tensor:
        return probabilities.argmax(1) if self.rule is None else self.rule(probabilities)

    def is_incorrect(self, predictions: Tensor, labels: Tensor) -> Tensor:
        return predictions != labels

    def is_correct(self, logits: Tensor, labels: Tensor) -> Tensor:
        return logits.argmax(1) == labels if self.rule is None else super().is_correct(logits, labels)

    def compute_error_scores(self, probabilities: Tensor) -> Tensor:
        return compute_error_probability(probabilities, self.predict_labels(probabilities))

    def compute_confidence(self, logits: Tensor) -> Tensor:
        return self.to_probabilities(logits).amax(1)

    def compute_conformal_scores(self, true_probabilities: Tensor, is_incorrect: Tensor) -> Tensor:
        # The predicted class is in the set at any threshold.
        return true_probabilities.masked_fill(~is_incorrect, 1)


class Binary(Multiclass):
    """Two classes and one output, the log-odds of class 1. The logit of class 0 is zero."""

    name = "binary"
    outputs_log_odds = True

    @classmethod
    def from_num_outputs(cls, num_outputs: int) -> Task:
        if num_outputs > 2:
            raise UnsupportedSetupError(f"Expected 1 or 2 outputs for `task={cls.name!r}`, but got {num_outputs}.")
        return cls(1) if num_outputs == 1 else Multiclass(2)

    @property
    def num_classes(self) -> int:
        return 2

    def _make_label_error(self, label: int) -> Exception:
        return _make_task_error("regression", f"a single output with the target {label}")

    def to_logits(self, outputs: Tensor) -> Tensor:
        outputs = super().to_logits(outputs)
        return F.pad(outputs, (1, 0)) if outputs.shape[-1] == 1 else outputs

    def to_outputs(self, normalized_logits: Tensor) -> Tensor:
        return to_one_vs_rest_log_odds(normalized_logits)[:, 1:]

    def invert_link(self, probabilities: Tensor) -> Tensor:
        return probabilities.float().logit(PROBABILITY_MARGIN)
