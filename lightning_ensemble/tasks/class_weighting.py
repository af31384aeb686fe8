"""The meaning of class weights in each task, and their estimation from gradients, draws and predictions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_ensemble.functional import class_weights
from lightning_ensemble.functional.multilabel import count_labels, to_two_classes
from lightning_ensemble.tasks.base import Task
from lightning_ensemble.utilities.errors import UnsupportedSetupError

# One weight per class, the weights of some classes by index, or "balanced". A number is a `pos_weight`.
type ClassWeight = Tensor | Sequence[float] | Mapping[int, float] | float | Literal["balanced"]

# The maximum number of positive samples per label from which the measurement batches are drawn.
_MAX_SAMPLES_PER_LABEL = 256


@dataclass(frozen=True)
class ClassWeighting(ABC):
    """Estimates the `(classes,)` weights that a user's training gives the classes of `task`."""

    task: Task

    def parse_weights(self, class_weight: ClassWeight, labels: Tensor) -> Tensor:
        """Convert the user's `class_weight` to `(classes,)` weights. "balanced" uses the training `labels`."""
        class_count = self.task.num_classes
        if isinstance(class_weight, str) and class_weight == "balanced":
            return self._compute_balanced_weights(labels)
        if isinstance(class_weight, Mapping) and set(class_weight) <= set(range(class_count)):
            weights = torch.tensor([float(class_weight.get(index, 1)) for index in range(class_count)])
        elif isinstance(class_weight, Mapping | str):
            weights = torch.empty(0)
        else:
            weights = self._expand_weights(torch.as_tensor(class_weight).detach().to("cpu", torch.float32).flatten())
        if len(weights) != class_count or not (weights.isfinite() & (weights > 0)).all():
            raise UnsupportedSetupError(
                f"Expected `class_weight` to be {class_count} positive numbers, a dict from class indices below "
                f"{class_count} to such numbers, or 'balanced', but got {class_weight!r}."
            )
        return weights

    def scale_for_loss(self, weights: Tensor, labels: Tensor) -> Tensor:
        """Return equivalent `weights` that change the scale of the loss on the training `labels` least."""
        return weights

    @abstractmethod
    def _expand_weights(self, weights: Tensor) -> Tensor:
        """Convert a single `pos_weight` to one weight per class. Return any other `weights` unchanged."""

    @abstractmethod
    def _compute_balanced_weights(self, labels: Tensor) -> Tensor:
        """Return the inverse frequency weights of `labels`."""

    @abstractmethod
    def group_samples(self, labels: Tensor) -> dict[int, Tensor]:
        """Return the indices of samples of each class that occurs in `labels`."""

    @abstractmethod
    def find_measurable_classes(self, labels: Tensor) -> tuple[int, Tensor]:
        """Return the reference class, and a `(classes,)` mask of the classes whose weight can be measured."""

    @abstractmethod
    def compute_ratios(self, gradient: Tensor, labels: Tensor, reference: int) -> tuple[Tensor, Tensor]:
        """Return the weight ratios in one batch's loss `gradient` at uniform logits, and the class of each."""

    @abstractmethod
    def estimate_from_draws(self, draws: Tensor, labels: Tensor) -> Tensor:
        """Estimate the weights from the number of times that a sampler draws each sample."""

    @abstractmethod
    def estimate_from_predictions(self, probabilities: Tensor, labels: Tensor) -> Tensor:
        """Estimate the weights from the model's `probabilities` for labeled training samples."""

    @abstractmethod
    def normalize_weights(self, weights: Tensor, labels: Tensor) -> Tensor | None:
        """Return `weights` in their canonical scale, or None if they are nearly uniform."""


class MulticlassWeighting(ClassWeighting):
    """A weight applies to each sample of a class, and is defined up to a common factor."""

    def scale_for_loss(self, weights: Tensor, labels: Tensor) -> Tensor:
        return weights / weights[labels[labels >= 0]].mean()

    def _expand_weights(self, weights: Tensor) -> Tensor:
        return F.pad(weights, (1, 0), value=1) if len(weights) == self.task.num_outputs == 1 else weights

    def _compute_balanced_weights(self, labels: Tensor) -> Tensor:
        return 1 / self.task.count_classes(labels).clamp_min(1)

    def group_samples(self, labels: Tensor) -> dict[int, Tensor]:
        labeled = (labels >= 0).nonzero()[:, 0]
        classes, counts = labels[labeled].unique(return_counts=True)
        return dict(zip(classes.tolist(), labeled[labels[labeled].argsort()].split(counts.tolist()), strict=True))

    def find_measurable_classes(self, labels: Tensor) -> tuple[int, Tensor]:
        counts = self.task.count_classes(labels)
        return int(counts.argmax()), (counts > 0).index_fill(0, counts.argmax(), False)

    def compute_ratios(self, gradient: Tensor, labels: Tensor, reference: int) -> tuple[Tensor, Tensor]:
        is_usable = (labels >= 0) & (labels != reference) & (labels == reference).any()
        return class_weights.compute_gradient_ratios(gradient, labels, reference)[is_usable], labels[is_usable]

    def estimate_from_draws(self, draws: Tensor, labels: Tensor) -> Tensor:
        return class_weights.estimate_from_draws(draws[labels >= 0], labels[labels >= 0], self.task.num_classes)

    def estimate_from_predictions(self, probabilities: Tensor, labels: Tensor) -> Tensor:
        return class_weights.estimate_from_predictions(probabilities, labels)

    def normalize_weights(self, weights: Tensor, labels: Tensor) -> Tensor | None:
        return class_weights.normalize_weights(weights, labels[labels >= 0])


def _map_label_columns(estimate: Callable[[int, Tensor, Tensor], Tensor], labels: Tensor) -> Tensor:
    """Return each label's ratio of positive to negative weight.

    `estimate` takes the label index, the mask of rows where the label is known, and those rows' binary values. It
    returns the negative and the positive weight.
    """
    weights = torch.ones(labels.shape[1])
    for label_index, column in enumerate(labels.T):
        negative_weight, positive_weight = estimate(label_index, column >= 0, column[column >= 0].long())
        weights[label_index] = positive_weight / negative_weight
    return weights.nan_to_num(1, 1, 1).masked_fill(weights == 0, 1)


class MultilabelWeighting(ClassWeighting):
    """A weight is the ratio of a label's positive to its negative weight, like a loss's `pos_weight`."""

    def _expand_weights(self, weights: Tensor) -> Tensor:
        return weights.repeat(self.task.num_classes) if len(weights) == 1 else weights

    def _compute_balanced_weights(self, labels: Tensor) -> Tensor:
        positive_counts, negative_counts = count_labels(labels)
        return negative_counts.clamp_min(1) / positive_counts.clamp_min(1)

    def group_samples(self, labels: Tensor) -> dict[int, Tensor]:
        rows_by_label = ((column == 1).nonzero()[:_MAX_SAMPLES_PER_LABEL, 0].clone() for column in labels.T)
        return {label_index: rows for label_index, rows in enumerate(rows_by_label) if len(rows)}

    def find_measurable_classes(self, labels: Tensor) -> tuple[int, Tensor]:
        positive_counts, negative_counts = count_labels(labels)
        return int(positive_counts.argmax()), (positive_counts > 0) & (negative_counts > 0)

    def compute_ratios(self, gradient: Tensor, labels: Tensor, reference: int) -> tuple[Tensor, Tensor]:
        return class_weights.compute_multilabel_ratios(gradient, labels)

    def estimate_from_draws(self, draws: Tensor, labels: Tensor) -> Tensor:
        return _map_label_columns(
            lambda _, is_known, values: class_weights.estimate_from_draws(draws[is_known], values, 2), labels
        )

    def estimate_from_predictions(self, probabilities: Tensor, labels: Tensor) -> Tensor:
        def estimate_column(index: int, is_known: Tensor, values: Tensor) -> Tensor:
            return class_weights.estimate_from_predictions(to_two_classes(probabilities[is_known, index, None]), values)

        return _map_label_columns(estimate_column, labels)

    def normalize_weights(self, weights: Tensor, labels: Tensor) -> Tensor | None:
        return class_weights.drop_uniform_weights(weights)
