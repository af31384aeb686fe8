"""Operations on class labels: shuffling, noise, stratification, and merging of absent classes.

Negative labels are ignored.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

# Merging saves too little time below this count of absent classes, or below this fraction of all classes.
_MIN_ABSENT, _MIN_ABSENT_FRACTION = 32, 0.2
# The fraction of samples in singleton classes estimates the probability that a new sample is of an absent class
# (Good-Turing). Above this limit, one merged class cannot represent the absent classes' probability mass.
_MAX_UNSEEN_FRACTION = 0.01
# Masked or very unlikely logits are clamped to this distance below the maximum, which avoids denormal exponentials.
_LOGIT_RANGE = 80.0


def shuffle_other_labels(labels: Tensor, keep_class: int, generator: torch.Generator) -> Tensor:
    """Randomly permute the `labels` of the samples that are not in `keep_class`.

    Example:
        >>> shuffle_other_labels(torch.tensor([0, 0, 1, 2, 3]), 0, torch.Generator())[:2]
        tensor([0, 0])
    """
    other_indices = ((labels != keep_class) & (labels >= 0)).nonzero()[:, 0]
    order = torch.randperm(len(other_indices), generator=generator).to(labels.device)
    return labels.index_copy(0, other_indices, labels[other_indices][order])


def enlarge_labels(labels: Tensor, keep_class: int, num_classes: int) -> Tensor:
    """Return `(samples, classes - 1)` labels: `keep_class` repeated for its samples, and all others for the rest."""
    other_classes = torch.tensor([label for label in range(num_classes) if label != keep_class], device=labels.device)
    return torch.where(((labels == keep_class) | (labels < 0))[:, None], labels[:, None], other_classes)


def add_label_noise(
    labels: Tensor, num_classes: int, fraction: float, generator: torch.Generator, to_next: bool = False
) -> Tensor:
    """Change a random `fraction` of `labels` to a random other class or, with `to_next`, to the next class."""
    rows = torch.randperm(len(labels), generator=generator)[: round(fraction * len(labels))]
    shifts = 1 if to_next else torch.randint(1, num_classes, rows.shape, generator=generator)
    return labels.index_copy(0, rows, (labels[rows] + shifts) % num_classes)


def rank_in_class(labels: Tensor) -> Tensor:
    """Return, for each sample, the number of earlier samples with the same label."""
    sorted_labels, order = labels.sort(stable=True)
    ranks = torch.arange(len(labels), device=labels.device) - torch.searchsorted(sorted_labels, sorted_labels)
    return torch.empty_like(ranks).index_copy_(0, order, ranks)


def make_stratified_partitions(labels: Tensor, count: int, generator: torch.Generator) -> list[Tensor]:
    """Partition the indices of the labeled samples into `count` disjoint sets, stratified by class."""
    shuffled = torch.randperm(len(labels), generator=generator).to(labels.device)
    indices_by_class = shuffled[labels[shuffled].argsort(stable=True)]
    indices_by_class = indices_by_class[labels[indices_by_class] >= 0]
    return [indices_by_class[partition::count].sort().values for partition in range(count)]


class ClassMerger(NamedTuple):
    """A class mapping that preserves the order of the `kept` classes and appends one class for all `absent` ones.

    The cost of training then scales with the number of classes that have samples.

    Attributes:
        kept: `(kept,)` class indices.
        absent: `(absent,)` class indices.
        places: `(classes,)`: each class's index among the merged classes. State dicts store this name.
    """

    kept: Tensor
    absent: Tensor
    places: Tensor

    @classmethod
    def from_kept_classes(cls, kept: Tensor, num_classes: int) -> Self:
        """Create a merger from the sorted class indices `kept`."""
        places = kept.new_full((num_classes,), len(kept))
        places[kept] = torch.arange(len(kept), device=kept.device)
        return cls(kept, (places == len(kept)).nonzero()[:, 0], places)

    @classmethod
    def create_if_beneficial(cls, labels: Tensor, num_classes: int) -> Self | None:
        """Return a merger that keeps the classes in the `(samples,)` `labels`, or None unless it is faster and safe."""
        present_classes, counts = labels[labels >= 0].unique(return_counts=True)
        has_many_absent = num_classes - len(present_classes) >= max(_MIN_ABSENT, _MIN_ABSENT_FRACTION * num_classes)
        are_unlikely = (counts == 1).sum() <= _MAX_UNSEEN_FRACTION * counts.sum()
        return cls.from_kept_classes(present_classes, num_classes) if has_many_absent and are_unlikely else None

    def merge_labels(self, labels: Tensor) -> Tensor:
        """Map `labels` to merged class indices. Negative labels are unchanged."""
        return torch.where(labels >= 0, self.places[labels.clamp_min(0)], labels)

    def merge_weights(self, class_weights: Tensor) -> Tensor:
        """Map `(classes,)` `class_weights` to `(kept + 1,)`. The merged class has weight 1."""
        return torch.cat([class_weights[self.kept], class_weights.new_ones(1)])

    def _compute_absent_logits(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the absent classes' `(batch, 1)` joint logit and their `(batch, absent)` log fractions of it."""
        absent = logits.index_select(1, self.absent).float()
        absent = absent.maximum(logits.amax(1, keepdim=True) - 2 * _LOGIT_RANGE)
        joint = absent.maximum(absent.amax(1, keepdim=True) - _LOGIT_RANGE).logsumexp(1, keepdim=True)
        return joint, absent - joint

    def merge_logits(self, logits: Tensor) -> Tensor:
        """Map `(batch, classes)` `logits` to `(batch, kept + 1)`, preserving the probability of each kept class."""
        joint, _ = self._compute_absent_logits(logits)
        return torch.cat([logits.index_select(1, self.kept), joint.to(logits.dtype)], 1)

    def merge_masks(self, masked: Tensor) -> Tensor:
        """Map the `(batch, classes)` mask to `(batch, kept + 1)`. The merged class is masked if all its classes are."""
        return torch.cat([masked.index_select(1, self.kept), masked.index_select(1, self.absent).all(1, True)], 1)

    def split_merged_class(self, merged: Tensor, logits: Tensor) -> Tensor:
        """Expand `merged` to `(batch, ..., classes)` logits, dividing the merged class as the full `logits` do."""
        _, absent_fractions = self._compute_absent_logits(logits)
        offsets = torch.zeros_like(logits, dtype=merged.dtype).index_copy(1, self.absent, absent_fractions.to(merged))
        return merged.index_select(-1, self.places) + (offsets if merged.ndim == 2 else offsets[:, None])
