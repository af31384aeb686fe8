"""The interface through which a task is evaluated and reported."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from lightning_ensemble.functional.evaluation import NUM_BINS, Sums
from lightning_ensemble.functional.precision_recall import PrecisionRecallCurve
from lightning_ensemble.tasks.base import Task

type ClassNames = Sequence[str] | None
# A metric's name, heading and format specification.
type Column = tuple[str, str, str]

# The curves by class index. The key None is the micro-average over all labels.
type Curves = dict[int | None, PrecisionRecallCurve]

_MAX_LISTED_CLASSES = 10
_MAX_CURVE_CLASSES = 3
# A precision-recall curve of fewer positive samples is mostly noise.
_MIN_CURVE_SAMPLES = 5


@dataclass
class ClassScores:
    """The metrics of one class. `precision` is NaN for a class that is never predicted."""

    label: int
    name: str
    samples: int
    precision: float
    recall: float


def format_zero_recall_classes(class_scores: Sequence[ClassScores]) -> str:
    """List the classes that have zero recall. The result is empty if there is none."""
    entries = [f"{scores.name!r} (0 of {scores.samples})" for scores in class_scores if scores.recall == 0]
    omitted_count = len(entries) - _MAX_LISTED_CLASSES
    return ", ".join(entries[:_MAX_LISTED_CLASSES]) + (f" and {omitted_count} more" if omitted_count > 0 else "")


def select_rarest_classes(counts: Tensor) -> list[int]:
    """Return the rarest classes that have enough samples for a curve, or else the most frequent that occur."""
    sizes, order = counts.sort(stable=True)
    rarest = order[sizes >= _MIN_CURVE_SAMPLES][:_MAX_CURVE_CLASSES].tolist()
    return rarest or order[sizes > 0][-_MAX_CURVE_CLASSES:].tolist()


@dataclass(frozen=True)
class TaskMetrics(ABC):
    """Evaluates predictions for `task`.

    `members` are `(samples, members, classes)` probabilities. All other probabilities are `(samples, classes)`.

    Attributes:
        primary_metric: The metric by which models are compared.
        loss_metrics: The metrics that `Trainer.test` logs from the logits that the step's loss receives.
        decision_metrics: The metrics that it logs from the logits on which the step decides.
        secondary_metrics: The metrics that follow `primary_metric` in a run's results.
        summary_columns: The columns of the console summary, from `compute_metrics`.
        report_columns: The columns of the report's main table, which may also be ranking metrics.
        report_template: The report's comparison section: `comparison.html`, or a template that extends it.
        reliability_axes: The x and y labels of the reliability diagram.
        stores_predictions: Whether an accumulator must store every prediction, for `compute_stored_metrics`.
    """

    task: Task

    primary_metric: ClassVar[str]
    loss_metrics: ClassVar[tuple[str, ...]]
    decision_metrics: ClassVar[tuple[str, ...]] = ()
    secondary_metrics: ClassVar[tuple[str, ...]]
    summary_columns: ClassVar[tuple[Column, ...]]
    report_columns: ClassVar[tuple[Column, ...]]
    report_template: ClassVar[str] = "comparison.html"
    reliability_axes: ClassVar[tuple[str, str]]
    stores_predictions: ClassVar[bool] = False

    @abstractmethod
    def validate_target(self, target: Tensor) -> None:
        """Raise `ValueError` if the `target` of `EnsembleEvaluator.update` has the wrong shape or dtype."""

    @abstractmethod
    def validate_values(self, members: Tensor, values: Tensor, ignore_index: int) -> None:
        """Raise `ValueError` for invalid `members`, or invalid target `values`, which exclude `ignore_index`."""

    @abstractmethod
    def compute_sums(
        self, members: Tensor, labels: Tensor, combined: Tensor | None, counted: Tensor, num_bins: int = NUM_BINS
    ) -> Sums:
        """Return sums over the rows in the `(samples,)` mask `counted`, which may be empty, without a host sync.

        `combined` holds the ensemble's probabilities. None stands for the members' mean.
        """

    @abstractmethod
    def compute_from_sums(self, sums: Sums) -> dict[str, Tensor]:
        """Return scalar metrics from the total of the results of `compute_sums`."""

    def compute_stored_metrics(self, probabilities: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Return the evaluator's metrics that no sum determines."""
        return {}

    def compute_ensemble_metrics(
        self, members: Tensor, labels: Tensor, combined: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Return `compute_from_sums` for one batch."""
        return self.compute_from_sums(self.compute_sums(members, labels, combined, self.task.is_labeled(labels)))

    @abstractmethod
    def compute_metrics(self, probabilities: Tensor, labels: Tensor) -> dict[str, float]:
        """Return the metrics of one model, beginning with `primary_metric`."""

    def compute_ranking_metrics(self, probabilities: Tensor, labels: Tensor) -> dict[str, float]:
        """Return the metrics that need a sort of the samples, and that `compute_metrics` omits."""
        return {}

    def compute_baselines(self, labels: Tensor) -> dict[str, float]:
        """Return the metrics of a constant prediction that a run's results include."""
        return {}

    def compute_primary_metric(self, probabilities: Tensor, labels: Tensor) -> float:
        """Return the value of `primary_metric`."""
        return self.compute_metrics(probabilities, labels)[self.primary_metric]

    def compute_class_scores(self, probabilities: Tensor, labels: Tensor, classes: ClassNames) -> Sequence[ClassScores]:
        """Return the scores of each class that occurs in `labels`."""
        return []

    def count_confusions(self, probabilities: Tensor, labels: Tensor) -> dict[tuple[int, int], int]:
        """Return the nonzero cells of the confusion matrix by (true, predicted) class, if the task has one."""
        return {}

    def compute_precision_recall(self, probabilities: Tensor, labels: Tensor) -> Curves:
        """Return the few precision-recall curves that a report shows, at the operating point of `predict_labels`."""
        return {}

    def compute_error_confidence(self, probabilities: Tensor, labels: Tensor) -> Tensor | None:
        """Return the `(samples,)` probability of each incorrect decision, or None if the task has no such value.

        The value of a correctly predicted sample is arbitrary.
        """
        return None

    @abstractmethod
    def compute_reliability(self, probabilities: Tensor, labels: Tensor) -> list[tuple[float, float]]:
        """Return the (predicted, observed) points of a reliability diagram."""

    def get_warnings(self, probabilities: Tensor, labels: Tensor, classes: ClassNames, is_weighted: bool) -> list[str]:
        """Describe the problems that `primary_metric` does not show.

        `is_weighted` means that class weights or a decision rule trade plain accuracy for another objective.
        """
        return []

    @abstractmethod
    def describe_class_weights(self, weights: Tensor, classes: ClassNames = None) -> str:
        """Describe the most extreme ratio in the `(classes,)` `weights`."""

    def build_report_context(
        self, base: Tensor, ensemble: Tensor, members: Tensor, labels: Tensor, is_weighted: bool
    ) -> dict[str, object]:
        """Return the variables that only `report_template` uses. `task` has the decision rule of the headline."""
        return {}
