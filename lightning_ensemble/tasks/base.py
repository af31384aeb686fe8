"""The `Task` interface, and the registry through which a task is saved by name."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor

from lightning_ensemble.serialization.schemas import define_codec
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.registry import register_class

if TYPE_CHECKING:
    from lightning_ensemble.tasks.calibrators import Calibrator
    from lightning_ensemble.tasks.class_weighting import ClassWeighting
    from lightning_ensemble.tasks.criterion import Criterion
    from lightning_ensemble.tasks.decision_fitters import DecisionFitter
    from lightning_ensemble.tasks.decision_rules import DecisionRule
    from lightning_ensemble.tasks.label_scorers import LabelScorer
    from lightning_ensemble.tasks.metrics import TaskMetrics

# The label of an ignored sample, as in PyTorch's losses.
IGNORED = -100

_REGISTRY: dict[str, type["Task"]] = {}


@dataclass(frozen=True)
class Task(ABC):
    """Defines a prediction problem: the label encoding, the link function, the loss and the decision rule.

    A model returns `(batch, outputs)`. `to_logits` converts that to `(batch, classes)` logits, which all other code
    uses, and `to_outputs` converts back. A subclass that sets `name` is registered, and is saved under that name.

    Attributes:
        num_outputs: The width of the model's output.
        thresholds: The `(classes,)` decision thresholds, for a task that has fitted some.
        rule: The fitted rule that chooses one class, or None for the task's default rule. It is not saved.
        criterion: The `optimize`, `min_recall` or `costs` that `thresholds` or `rule` were fitted for, if any.
        name: The value of the `task` argument that selects this class.
        has_exclusive_classes: Whether each sample has exactly one class. Methods that compare classes need this.
        outputs_log_odds: Whether each output is a log-odds, whatever function the user's code applies to it.
    """

    num_outputs: int
    thresholds: Tensor | None = field(default=None, compare=False)
    rule: "DecisionRule | None" = field(default=None, compare=False, kw_only=True)
    criterion: "Criterion | None" = field(default=None, compare=False, kw_only=True)

    name: ClassVar[str]
    has_exclusive_classes: ClassVar[bool]
    outputs_log_odds: ClassVar[bool]

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            register_class(_REGISTRY, cls.name, cls)

    @classmethod
    def from_num_outputs(cls, num_outputs: int) -> "Task":
        """Create the task for a model with `num_outputs` outputs."""
        return cls(num_outputs)

    @property
    def num_classes(self) -> int:
        """The number of columns of the logits and the probabilities."""
        return self.num_outputs

    @property
    @abstractmethod
    def calibrator(self) -> "Calibrator":
        """The task-specific steps of stacking and calibration."""

    @property
    @abstractmethod
    def class_weighting(self) -> "ClassWeighting":
        """The estimators of the class weights in the user's training."""

    @property
    @abstractmethod
    def label_scorer(self) -> "LabelScorer":
        """The task-specific steps of label quality scoring."""

    @property
    @abstractmethod
    def metrics(self) -> "TaskMetrics":
        """The evaluation metrics."""

    @property
    def decision_fitter(self) -> "DecisionFitter":
        """The fitter of the rules for `optimize`, `min_recall` and `costs`. A task need not have one."""
        raise UnsupportedSetupError(
            f"The task {self.name!r} has no `decision_fitter`, which `optimize`, `min_recall` and `costs` need."
        )

    @abstractmethod
    def encode_targets(self, target: Tensor, ignore_index: int = IGNORED) -> Tensor:
        """Convert a batch's `target`, as the user's loss receives it, to labels with `IGNORED` for a missing label."""

    def encode_test_targets(self, target: Tensor, ignore_index: int = IGNORED) -> Tensor:
        """Return `encode_targets(target)`, with `IGNORED` for each value that is not a class of the model."""
        return self.mask_unknown_classes(self.encode_targets(target, ignore_index))

    def mask_unknown_classes(self, labels: Tensor) -> Tensor:
        """Return `labels` with `IGNORED` for each class that the model does not have."""
        return labels

    def mask_labels(self, labels: Tensor, masked: Tensor | None) -> Tensor:
        """Return `labels` without those that have no prediction, given the `(batch, outputs)` mask of the step."""
        return labels

    @abstractmethod
    def validate_labels(self, labels: Tensor) -> None:
        """Raise `UnsupportedSetupError` if `labels` are invalid. This synchronizes with the device."""

    @abstractmethod
    def is_labeled(self, labels: Tensor) -> Tensor:
        """Return a `(samples,)` mask of the samples that have a label."""

    @abstractmethod
    def get_strata(self, labels: Tensor) -> Tensor:
        """Return each sample's `(samples,)` stratum for splitting and aggregation, or `IGNORED` if it is unlabeled."""

    @abstractmethod
    def to_indicators(self, labels: Tensor) -> Tensor:
        """Convert labels or predicted labels to a `(batch, classes)` mask of the classes that they name."""

    @abstractmethod
    def count_classes(self, labels: Tensor) -> Tensor:
        """Return the `(classes,)` number of samples of each class."""

    @abstractmethod
    def add_label_noise(self, labels: Tensor, fraction: float, generator: torch.Generator) -> Tensor:
        """Return `labels` with a random error in `fraction` of the samples."""

    def get_model_arguments(self, labels: Tensor) -> dict[str, Any]:
        """Return the arguments that configure one of `lightning_ensemble.models` for the training `labels`."""
        return {"num_classes": self.num_classes}

    def to_logits(self, outputs: Tensor) -> Tensor:
        """Return `(..., classes)` logits in float32 or float64, from `(..., outputs)` or from such logits."""
        return outputs if outputs.dtype == torch.float64 else outputs.float()

    def to_outputs(self, normalized_logits: Tensor) -> Tensor:
        """Return `(batch, outputs)` values that replace the model's, from a result of `normalize_logits`."""
        return normalized_logits

    @abstractmethod
    def to_probabilities(self, outputs: Tensor, class_dim: int = -1) -> Tensor:
        """Return `(..., classes)` probabilities, from any argument of `to_logits`. Another `class_dim` needs logits."""

    def normalize_logits(self, outputs: Tensor) -> Tensor:
        """Return `to_logits(outputs)` without any offset that leaves the probabilities unchanged."""
        return self.to_logits(outputs)

    def to_single_label_rows(self, probabilities: Tensor) -> Tensor:
        """Convert `(batch, ..., classes)` probabilities to one distribution for each entry of `labels.flatten()`."""
        return probabilities

    def from_single_label_rows(self, probabilities: Tensor) -> Tensor:
        """Invert `to_single_label_rows`."""
        return probabilities

    @abstractmethod
    def invert_link(self, probabilities: Tensor) -> Tensor:
        """Return the logits of `probabilities`, which may be the `(..., outputs)` of a model that ends in its link."""

    def get_class_mask(self, masked: Tensor | None) -> Tensor | None:
        """Return the `(batch, classes)` mask of the classes that must get no probability, or None if there is none."""
        return None

    @abstractmethod
    def restore_masks(self, logits: Tensor, outputs: Tensor, masked: Tensor | None) -> Tensor:
        """Normalize the ensemble's `logits`, and reapply the mask `masked` of the base model's `outputs`."""

    @abstractmethod
    def average_filters(self, log_odds: Tensor) -> Tensor:
        """Reduce the filters' `(probes, classes, batch)` log-odds to `(1, classes, batch)` logits. May be in place."""

    def to_log_responses(self, filter_logits: Tensor) -> Tensor:
        """Convert a result of `average_filters` to the logarithm of each filter's response."""
        return filter_logits

    @abstractmethod
    def compute_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return `(batch, ...)` losses from `(batch, classes, ...)` `logits` and the labels of `(batch, ...)` rows."""

    def with_thresholds(self, thresholds: Tensor | None) -> Self:
        """Return a copy with other decision thresholds and no other fitted rule. None gives the default rule."""
        return replace(self, thresholds=thresholds, rule=None, criterion=None)

    def get_thresholds(self) -> Tensor | None:
        """Return the `(classes,)` thresholds that `predict_labels` applies, or None if it uses none."""
        return None

    def describe_decision_rule(self) -> dict[str, Any]:
        """Return the JSON entries from which other programs can apply `predict_labels`. An argmax needs none."""
        description = {} if self.criterion is None else {"decision": self.criterion.to_arguments()}
        return description if self.rule is None else description | {"rule": self.rule.describe_parameters()}

    @abstractmethod
    def predict_labels(self, probabilities: Tensor) -> Tensor:
        """Return the predicted labels for `(batch, classes)` `probabilities`."""

    @abstractmethod
    def is_incorrect(self, predictions: Tensor, labels: Tensor) -> Tensor:
        """Return a `(batch,)` mask of the `predictions`, from `predict_labels`, that contradict `labels`."""

    def is_correct(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return a `(batch,)` mask of the rows whose `(batch, classes)` `logits` predict `labels`."""
        return ~self.is_incorrect(self.predict_labels(self.to_probabilities(logits)), labels)

    @abstractmethod
    def compute_error_scores(self, probabilities: Tensor) -> Tensor:
        """Return the `(batch,)` expected number of errors of `predict_labels`, by which predictions are accepted."""

    def compute_entropy(self, probabilities: Tensor) -> Tensor:
        """Return the `(batch,)` mean entropy of each sample's distributions, normalized to at most 1."""
        rows = self.to_single_label_rows(probabilities)
        return torch.special.entr(rows).sum(1).view(len(probabilities), -1).mean(1) / math.log(rows.shape[1])

    @abstractmethod
    def compute_confidence(self, logits: Tensor) -> Tensor:
        """Return a `(batch,)` probability that is low for the samples that need test-time augmentation."""

    def compute_conformal_scores(self, true_probabilities: Tensor, is_incorrect: Tensor) -> Tensor:
        """Return the conformity score of each true class, which a label set's threshold must not exceed."""
        return true_probabilities


# A registered name, or a subclass of `Task`.
type TaskType = str | type[Task]


def get_task_class(task: TaskType) -> type[Task]:
    """Return the registered class that `task` names or is. Raise `UnsupportedSetupError` if there is none."""
    if isinstance(task, str) and task in _REGISTRY:
        return _REGISTRY[task]
    if isinstance(task, type) and task in _REGISTRY.values():
        return task
    raise UnsupportedSetupError(
        f"Expected `task` to be one of {sorted(_REGISTRY)}, or a subclass of `Task` that sets its own `name`, but got "
        f"{task!r}. Before you load filters for a custom task, import the module that defines it."
    )


def create_task(task: TaskType, num_outputs: int) -> Task:
    """Create the task for a model with `num_outputs` outputs.

    Example:
        >>> create_task("multiclass", 1).to_probabilities(torch.zeros(1, 1))
        tensor([[0.5000, 0.5000]])
        >>> create_task("multilabel", 3).to_probabilities(torch.zeros(1, 3))
        tensor([[0.5000, 0.5000, 0.5000]])
    """
    return get_task_class(task).from_num_outputs(num_outputs)


def _serialize_task(task: Task) -> dict[str, Any]:
    return {"name": task.name, "num_outputs": task.num_outputs, "thresholds": task.thresholds}


def _deserialize_task(state: dict[str, Any], _: type) -> Task:
    return create_task(state["name"], state["num_outputs"]).with_thresholds(state["thresholds"])


define_codec(Task, _serialize_task, _deserialize_task)
