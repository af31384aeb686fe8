"""The interfaces for the steps of label quality scoring that depend on the task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from lightning_ensemble.functional.feature_space import FeatureSpace
from lightning_ensemble.functional.out_of_fold import FoldTraining, Predict, train_fold_networks
from lightning_ensemble.functional.prior_shift import PriorCorrection
from lightning_ensemble.tasks.base import Task
from lightning_ensemble.utilities.distributed import DistributedContext

# A fold network's hidden width is limited to this many units per class.
WIDTH_PER_CLASS = 64
# More training steps do not change which labels are flagged.
MAX_STEPS = 4000
# More equal rows than this are usually independent samples of discrete features, and every fold must train on some.
_MAX_GROUP_SIZE = 16


class LabelScores(NamedTuple):
    """A split's result columns, and whether the predictions were too low-signal to flag most label issues.

    `columns` has the CPU tensors "label", "suggested", "score" and "suspect", and any that the task adds.
    """

    columns: dict[str, Tensor]
    is_low_signal: bool = False


def _find_representatives(duplicate_groups: Tensor, mask: Tensor) -> Tensor:
    """Return for each sample in `mask` the lowest index in `mask` with the same group, and its own index otherwise."""
    indices = (mask.cpu() & (duplicate_groups >= 0)).nonzero()[:, 0]
    _, groups, sizes = duplicate_groups[indices].unique(return_inverse=True, return_counts=True)
    first_indices = torch.full_like(sizes, len(mask)).scatter_reduce_(0, groups, indices, "amin")
    representatives = torch.arange(len(mask))
    representatives[indices] = torch.where(sizes[groups] <= _MAX_GROUP_SIZE, first_indices[groups], indices)
    return representatives.to(mask.device)


class LabelCheck(ABC):
    """Scores the `labels` of all splits by out-of-fold prediction. `rows` arguments are indices into `labels`.

    Samples that share a non-negative number in the `(samples,)` CPU tensor `duplicate_groups` are held out together.
    Otherwise a network would predict each from its duplicate, and overlapping classes would seem separable.
    """

    # Whether `select_trusted` uses its margins, which an audit then computes with preliminary networks.
    uses_margins: ClassVar[bool]

    def __init__(self, task: Task, labels: Tensor, duplicate_groups: Tensor, ranks: DistributedContext) -> None:
        self.task, self.ranks = task, ranks
        self.labels = labels.to(ranks.device)
        self.is_labeled = task.is_labeled(self.labels)
        self.representatives = _find_representatives(duplicate_groups, self.is_labeled)

    @abstractmethod
    def select_trusted(self, rows: Tensor, margins: Tensor) -> Tensor:
        """Return a `(samples,)` mask of the `rows` to train on, selected by their `(rows,)` label `margins`."""

    @abstractmethod
    def train_networks(self, space: FeatureSpace, trusted: Tensor, is_preliminary: bool = False) -> Predict:
        """Train one network per fold on the `trusted` samples. `space` may omit trailing samples."""

    @abstractmethod
    def compute_margins(self, predictors: Sequence[Predict], rows: Tensor) -> Tensor:
        """Return the `(rows,)` out-of-fold margins, which are positive where the prediction matches the label."""

    @abstractmethod
    def score_labels(
        self, predictors: Sequence[Predict], spaces: Sequence[FeatureSpace], rows: Tensor, support: Tensor | None = None
    ) -> LabelScores:
        """Score one split by the log-odds that each sample's label is correct.

        Neighbors are searched in `spaces`. `support` is the `(rows,)` probability of each label during training, which
        refines the ranking.
        """

    def _train_folds(
        self, space: FeatureSpace, strata: Tensor, trusted: Tensor, output_count: int, training: FoldTraining
    ) -> Predict:
        features = space.features.to(self.ranks.device, torch.float32)
        strata, trusted, representatives = (mask[: len(features)] for mask in (strata, trusted, self.representatives))
        networks = train_fold_networks(features, strata, trusted, output_count, training, self.ranks, representatives)
        return networks.predict_logits


@dataclass(frozen=True)
class LabelScorer(ABC):
    """Compares the labels of `task` with predictions.

    Votes are the members' predicted labels, `(rows, members, ...)`, in an encoding of the scorer's choice. Candidates
    are the part of the predictions that is stored until a prior correction is fitted: `(rows, members, candidates)`
    logits, and `(rows, candidates)` targets that relate them to the labels.
    """

    task: Task

    @abstractmethod
    def create_check(self, labels: Tensor, duplicate_groups: Tensor, ranks: DistributedContext) -> LabelCheck:
        """Create the out-of-fold check of `labels`."""

    @abstractmethod
    def compute_support(self, probabilities: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the label's probability and its margin over the most likely alternative, each `(batch,)`."""

    @abstractmethod
    def compute_votes(self, probabilities: Tensor) -> Tensor:
        """Return the votes for `(rows, members, classes)` `probabilities`."""

    @abstractmethod
    def split_votes(self, votes: Tensor, labels: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
        """Return `(samples, members)` predicted classes and `(samples,)` labels for each single-label subproblem."""

    @abstractmethod
    def suggest_labels(
        self, votes: Tensor, labels: Tensor, is_suspect: Tensor, subproblems: Tensor
    ) -> dict[str, Tensor]:
        """Return the columns of `LabelScores` except "score". `subproblems` is each sample's lowest-scoring one."""

    @abstractmethod
    def select_candidates(self, probabilities: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the candidates' float16 logits and targets for `(rows, members, classes)` `probabilities`."""

    @abstractmethod
    def average_members(self, logits: Tensor) -> Tensor:
        """Return the `(rows, candidates)` logits of the members' mean probabilities."""

    @abstractmethod
    def fit_prior_correction(self, mean_logits: Tensor, targets: Tensor) -> PriorCorrection | None:
        """Fit a correction to the label frequencies on a result of `average_members`, or return None if unshifted."""

    @abstractmethod
    def correct_candidates(self, correction: PriorCorrection, logits: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
        """Return the votes, the support and the margins after `correction`."""

    @abstractmethod
    def list_confusions(
        self, suspects: Mapping[str, Tensor], get_names: Callable[[Tensor], list[str]]
    ) -> Iterable[tuple[str, str]]:
        """Describe each row of the columns `suspects` by a pair of names, which a report counts."""

    def find_unchecked_classes(self, labels: Tensor) -> list[int]:
        """Return the classes that have too few samples in `labels` to be checked."""
        return []
