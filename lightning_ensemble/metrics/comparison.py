"""A base model's and an ensemble's predictions on the same samples."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from torch import Tensor

from lightning_ensemble.features.extraction import SampleOrigins
from lightning_ensemble.functional.conformal import DEFAULT_COVERAGE, DEFAULT_RISK
from lightning_ensemble.tasks import Task
from lightning_ensemble.tasks.metrics import ClassNames, ClassScores, Curves


def compute_paired_metrics(task: Task, base: Tensor, ensemble: Tensor, labels: Tensor) -> dict[str, float]:
    """Return each metric as `NAME` for `ensemble`, and as `base_NAME` for `base` at the default decision thresholds."""
    base_scores, ensemble_scores = (
        metrics.compute_metrics(probabilities, labels) | metrics.compute_ranking_metrics(probabilities, labels)
        for metrics, probabilities in ((task.with_thresholds(None).metrics, base), (task.metrics, ensemble))
    )
    values: dict[str, float] = {}
    for name, value in ensemble_scores.items():
        values |= {name: value, f"base_{name}": base_scores[name]}
    return values


@dataclass
class ConformalResults:
    """The results at each coverage and risk that a calibration on `validation_samples` samples can guarantee.

    Attributes:
        by_coverage: The observed `coverage` and the mean `set_size`.
        by_risk: The fraction of `accepted` samples, and their `accepted_error` rate.
        set_sizes: For each coverage, the `(samples,)` sizes of the conformal sets.
    """

    validation_samples: int
    by_coverage: dict[float, dict[str, float]] = field(default_factory=dict)
    by_risk: dict[float, dict[str, float]] = field(default_factory=dict)
    set_sizes: dict[float, Tensor] = field(default_factory=dict)


@dataclass
class Comparison:
    """The predictions for the labeled samples of one dataset.

    Attributes:
        task: The task, with the ensemble's decision thresholds.
        base: The base model's `(samples, classes)` probabilities.
        ensemble: The ensemble's `(samples, classes)` probabilities.
        members: The `(samples, members, classes)` probabilities of its members or probes.
        base_name: The display name of the base model in sentences.
        member_name: The display name of the members in headings.
        class_weights: `(classes,)` weights of the user's training, which the filters preserve. None if uniform.
        kind: What produced `ensemble`: an ensemble, the calibrated base model, or the unchanged base model.
        is_cross_fitted: Whether this is the filters' validation set, so that `ensemble` holds out-of-fold predictions.
        origins: The sample behind each row, so that a report can display it.
        rule_description: The decision rule that the user chose, which `task` applies, as a phrase such as "a recall of
            at least 90% for fraud". The report's headline then compares both models under the default rule.
    """

    task: Task
    base: Tensor
    ensemble: Tensor
    members: Tensor
    labels: Tensor
    base_name: str
    member_name: str
    class_weights: Tensor | None = None
    kind: Literal["ensemble", "calibrated model", "model"] = "ensemble"
    conformal: ConformalResults | None = None
    is_cross_fitted: bool = False
    origins: SampleOrigins | None = None
    rule_description: str | None = None

    @property
    def base_title(self) -> str:
        """The display name of the base model in tables and legends."""
        return self.base_name.removeprefix("the ").removeprefix("its ").capitalize()

    @cached_property
    def scores(self) -> dict[str, float]:
        """The result of `compute_paired_metrics`."""
        return compute_paired_metrics(self.task, self.base, self.ensemble, self.labels)

    @cached_property
    def curves(self) -> Curves:
        """The ensemble's precision-recall curves."""
        return self.task.metrics.compute_precision_recall(self.ensemble, self.labels)

    def without_rule(self) -> "Comparison":
        """Return the comparison under the default decision rule if the user chose another, and otherwise itself."""
        if self.rule_description is None:
            return self
        return replace(self, task=self.task.with_thresholds(None), rule_description=None)

    def get_summary_metrics(self, prefix: str) -> dict[str, float]:
        """Return the metrics of a run's results, with the most important first."""
        metrics = self.task.metrics
        values: dict[str, float] = {}
        for name in (metrics.primary_metric, *metrics.secondary_metrics):
            values |= {key: self.scores[key] for key in (name, f"base_{name}")}
            if name == metrics.primary_metric:
                values |= metrics.compute_baselines(self.labels)
        if (conformal := self.conformal) is not None:
            values |= conformal.by_coverage.get(DEFAULT_COVERAGE, {}) | conformal.by_risk.get(DEFAULT_RISK, {})
        return {prefix + name: value for name, value in values.items()}

    def compute_per_class_scores(self, classes: ClassNames) -> Sequence[ClassScores]:
        """Compute the ensemble's scores for each class that occurs."""
        return self.task.metrics.compute_class_scores(self.ensemble, self.labels, classes)
