"""Fitting of each task's decision rule to a `Criterion`, on validation probabilities."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_ensemble.functional.conformal import get_min_sample_count
from lightning_ensemble.functional.decisions import (
    Metric,
    compute_recall_threshold,
    fit_class_bias,
    lower_recall_threshold,
    reweight_classes,
    tune_class_scores,
    tune_thresholds,
)
from lightning_ensemble.functional.multilabel import apply_thresholds
from lightning_ensemble.tasks.base import Task
from lightning_ensemble.tasks.criterion import Criterion
from lightning_ensemble.tasks.decision_rules import CostRule, DecisionRule, ScoreRule, ThresholdRule
from lightning_ensemble.utilities.errors import UnsupportedSetupError

# Log-odds are clamped to this magnitude, since a probability may have been rounded to 0 or 1.
_MAX_LOG_ODDS = 30.0
# A threshold that every probability exceeds.
_ALWAYS = -1.0


def check_recall_support(recall: float, count: int, class_description: str, name: str = "min_recall") -> None:
    """Raise `UnsupportedSetupError` if `count` validation samples of a class cannot guarantee `recall`."""
    if count < (minimum := get_min_sample_count(1 - recall)):
        achievable = math.floor(100 * count / (count + 1)) / 100
        advice = f"ask for at most {achievable} for that class" if count else "name only the other classes"
        raise UnsupportedSetupError(
            f"`{name}={recall}` needs at least {minimum:,} validation samples of {class_description}, "
            f"and there are {count:,}. Fit the filters with more, or {advice}."
        )


@dataclass(frozen=True)
class DecisionData:
    """The validation data on which a rule is fitted, on the CPU.

    Attributes:
        estimates: `(estimates, rows, classes)` probabilities. The last estimate is out of fold.
        labels: The labels of those rows.
        class_weights: The `(classes,)` weights that the probabilities include, which are 1 for an unweighted model.
        true_classes: The class of each true label of all validation samples, of which the rows may be a subset.
        true_probability: The lowest estimate of each such label's probability.
        active_classes: The classes that may occur, which excludes merged absent classes.
        class_names: The names for error messages, or None.
        positive_class: Of two classes, the one whose F1 is maximized.
    """

    estimates: Tensor
    labels: Tensor
    class_weights: Tensor
    true_classes: Tensor
    true_probability: Tensor
    active_classes: Sequence[int]
    class_names: Sequence[str] | None
    positive_class: int = 1

    @property
    def probabilities(self) -> Tensor:
        return self.estimates[-1].float()

    def describe_class(self, index: int) -> str:
        return f"class {index}" if self.class_names is None else f"class {self.class_names[index]!r}"

    def get_true_probabilities(self, index: int) -> Tensor:
        return self.true_probability[self.true_classes == index]

    def fit_recall_threshold(self, index: int, recall: float, scores: Tensor) -> float:
        """Return the threshold for the `scores` of the samples of class `index`. Raise if there are too few."""
        check_recall_support(recall, len(scores), self.describe_class(index))
        return compute_recall_threshold(scores, recall)


@dataclass(frozen=True)
class DecisionFitter(ABC):
    """Fits the decision rule of `task`. Each `fit_` method returns a copy of the task with the rule."""

    task: Task

    def fit(self, criterion: Criterion, data: DecisionData) -> Task:
        """Return the task whose `predict_labels` follows `criterion`."""
        if criterion.costs is not None:
            self.validate_costs(criterion.costs)
            task = self.fit_costs(criterion.costs, data)
        elif isinstance(criterion.min_recall, tuple):
            task = self.fit_recalls(dict(criterion.min_recall), data)
        elif criterion.min_recall is not None:
            task = self.fit_recalls(dict.fromkeys(self.get_positive_classes(data), criterion.min_recall), data)
        else:
            assert criterion.optimize is not None
            task = self.fit_metric(criterion.optimize, data)
        task = replace(task, criterion=criterion)
        if not torch.equal(task.predict_labels(data.probabilities), self.apply_rule(task, data.probabilities)):
            raise UnsupportedSetupError(
                f"The task {task.name!r} overrides `predict_labels` and ignores the rule that was fitted for "
                f"`{next(iter(criterion.to_arguments()))}`. Call `super().predict_labels` if `self.criterion` is set."
            )
        return task

    def get_positive_classes(self, data: DecisionData) -> Sequence[int]:
        """Return the classes to which a single `min_recall` applies."""
        return data.active_classes

    def get_cost_classes(self, classes: Sequence[str]) -> Sequence[str]:
        """Return the names of the rows and columns of a cost matrix, given the names of the task's `classes`."""
        return classes

    @abstractmethod
    def apply_rule(self, task: Task, probabilities: Tensor) -> Tensor:
        """Return the labels that the rule of a fitted `task` gives, without calling its `predict_labels`."""

    @abstractmethod
    def validate_costs(self, costs: Tensor) -> None:
        """Raise `ValueError` if the task cannot use `costs`."""

    @abstractmethod
    def fit_costs(self, costs: Tensor, data: DecisionData) -> Task:
        """Minimize the expected cost under the unweighted probabilities."""

    @abstractmethod
    def fit_metric(self, metric: Metric, data: DecisionData) -> Task:
        """Maximize the expected `metric`."""

    @abstractmethod
    def fit_recalls(self, recalls: dict[int, float], data: DecisionData) -> Task:
        """Guarantee the expected recall of each class in `recalls`."""


def _tune_weighted_thresholds(log_odds: Tensor, labels: Tensor, weights: Tensor, metric: Metric) -> Tensor:
    """Return `(columns,)` probability thresholds, for `log_odds` that include the log of the positive `weights`."""
    log_odds = (log_odds - weights.log()).clamp(-_MAX_LOG_ODDS, _MAX_LOG_ODDS)
    return (tune_thresholds(log_odds, labels, metric) + weights.log()).sigmoid()


class MulticlassDecisionFitter(DecisionFitter):
    """Fits a `DecisionRule`."""

    def _with_rule(self, rule: DecisionRule) -> Task:
        return replace(self.task, rule=rule)

    def _with_binary_threshold(self, positive_class: int, threshold: float) -> Task:
        classes = torch.tensor([positive_class, 1 - positive_class])
        return self._with_rule(ThresholdRule(classes, torch.tensor([threshold, _ALWAYS], dtype=torch.float32)))

    def get_positive_classes(self, data: DecisionData) -> Sequence[int]:
        return [1] if self.task.num_classes == 2 else data.active_classes

    def apply_rule(self, task: Task, probabilities: Tensor) -> Tensor:
        assert task.rule is not None
        return task.rule(probabilities)

    def validate_costs(self, costs: Tensor) -> None:
        if costs.shape != (expected_shape := (self.task.num_classes,) * 2):
            raise ValueError(
                f"Expected `costs` to have the shape {expected_shape}, with a row for each true class and a column for "
                f"each predicted class, but got {tuple(costs.shape)}."
            )
        if (costs == costs[:, :1]).all():
            raise ValueError("Expected `costs` to depend on the predicted class, but each of its rows is constant.")

    def fit_costs(self, costs: Tensor, data: DecisionData) -> Task:
        # A row's offset and a common factor do not change the decision. Removing them preserves float32 precision.
        regrets = (costs - costs.amin(1, keepdim=True)) / data.class_weights[:, None]
        return self._with_rule(CostRule((regrets / regrets.max()).float()))

    def fit_metric(self, metric: Metric, data: DecisionData) -> Task:
        probabilities, weights = data.probabilities, data.class_weights
        if self.task.num_classes == 2:
            order = [1 - data.positive_class, data.positive_class]
            log_odds, targets = probabilities[:, order].log().diff(dim=1), (data.labels == order[1]).long()[:, None]
            threshold = _tune_weighted_thresholds(log_odds, targets, weights[order[1:]] / weights[order[0]], metric)
            return self._with_binary_threshold(data.positive_class, float(threshold))
        targets = self.task.to_indicators(data.labels).float()
        factors = fit_class_bias(reweight_classes(probabilities, 1 / weights), targets).exp() / weights
        scale, offset = tune_class_scores(reweight_classes(probabilities, factors), targets, metric)
        return self._with_rule(ScoreRule(factors, scale, offset))

    def fit_recalls(self, recalls: dict[int, float], data: DecisionData) -> Task:
        """Give each class, from the rarest, a threshold for the samples that the classes before it have left.

        Those classes' thresholds do not depend on this class's samples, so its scores remain exchangeable.
        """
        counts = data.true_classes.bincount(minlength=self.task.num_classes).tolist()
        first, *others = sorted(recalls, key=counts.__getitem__)
        thresholds = {first: data.fit_recall_threshold(first, recalls[first], data.get_true_probabilities(first))}
        if self.task.num_classes == 2 and not others:
            scores, is_positive = data.probabilities[:, first], (data.labels == first).long()
            return self._with_binary_threshold(
                first, lower_recall_threshold(thresholds[first], 0.5, scores, is_positive)
            )
        for index in others:
            estimates = data.estimates[:, data.labels == index]
            is_taken = (estimates[:, :, list(thresholds)] > torch.tensor([*thresholds.values()])).any(2).any(0)
            scores = estimates[:, :, index].amin(0).masked_fill(is_taken, -torch.inf)
            thresholds[index] = data.fit_recall_threshold(index, recalls[index], scores)
            if thresholds[index] == -math.inf:
                raise UnsupportedSetupError(
                    f"`min_recall={recalls[index]}` cannot be guaranteed for {data.describe_class(index)} together "
                    f"with the recalls of the rarer classes, which leave it {int((~is_taken).sum()):,} of its "
                    f"{len(scores):,} validation samples. Ask for lower recalls, or name fewer classes."
                )
        values = torch.tensor([*thresholds.values()], dtype=torch.float32)
        return self._with_rule(ThresholdRule(torch.tensor(list(thresholds)), values))


class MultilabelDecisionFitter(DecisionFitter):
    """Fits one threshold per label."""

    def get_cost_classes(self, classes: Sequence[str]) -> Sequence[str]:
        return ["absent", "present"]

    def apply_rule(self, task: Task, probabilities: Tensor) -> Tensor:
        return apply_thresholds(probabilities, task.thresholds)

    def validate_costs(self, costs: Tensor) -> None:
        if costs.shape not in ((2, 2), (self.task.num_classes, 2, 2)):
            raise ValueError(
                "Expected `costs` for a multi-label model to have the shape (2, 2), with index 0 for absent and 1 for "
                f"present, or ({self.task.num_classes}, 2, 2) for each label, but got {tuple(costs.shape)}."
            )
        regrets = self._compute_regrets(costs)
        if (is_invalid := (regrets < 0).any(1) | (regrets == 0).all(1)).any():
            raise ValueError(
                "Expected an error in `costs` to cost more than a correct prediction, but got "
                f"{costs.expand(len(regrets), 2, 2)[is_invalid][0].tolist()}."
            )

    def _compute_regrets(self, costs: Tensor) -> Tensor:
        """Return the `(labels, 2)` additional costs of a false positive and of a false negative."""
        costs = costs.expand(self.task.num_classes, 2, 2)
        return torch.stack([costs[:, 0, 1] - costs[:, 0, 0], costs[:, 1, 0] - costs[:, 1, 1]], 1)

    def fit_costs(self, costs: Tensor, data: DecisionData) -> Task:
        false_positive, false_negative = self._compute_regrets(costs).T
        thresholds = false_positive / (false_positive + false_negative / data.class_weights)
        return self.task.with_thresholds(thresholds.float())

    def fit_metric(self, metric: Metric, data: DecisionData) -> Task:
        log_odds = data.probabilities.clamp(0, 1).logit()
        return self.task.with_thresholds(_tune_weighted_thresholds(log_odds, data.labels, data.class_weights, metric))

    def fit_recalls(self, recalls: dict[int, float], data: DecisionData) -> Task:
        """Keep the default threshold of each label that is not in `recalls`."""
        thresholds, probabilities = self.task.get_thresholds(), data.probabilities
        assert thresholds is not None
        for index, recall in recalls.items():
            threshold = data.fit_recall_threshold(index, recall, data.get_true_probabilities(index))
            default = float(thresholds[index])
            thresholds[index] = lower_recall_threshold(
                threshold, default, probabilities[:, index], data.labels[:, index]
            )
        return self.task.with_thresholds(thresholds)
