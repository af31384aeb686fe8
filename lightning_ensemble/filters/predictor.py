"""A module that combines a model with its filters."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from lightning_ensemble.adapters import load_adapter
from lightning_ensemble.adapters.base import ModelOutput, Runner
from lightning_ensemble.data.batches import Batch
from lightning_ensemble.ensemble.classifiers import combine_member_logits, get_classifiers
from lightning_ensemble.filters.stacked_ensemble import StackedEnsemble
from lightning_ensemble.filters.tta import TTARunner
from lightning_ensemble.tasks.criterion import Costs, Criterion, MinRecall
from lightning_ensemble.uncertainty.calibration import Calibration
from lightning_ensemble.uncertainty.decisions import fit_decision_rule
from lightning_ensemble.uncertainty.ood import average_inlier_scores
from lightning_ensemble.uncertainty.prediction import ConformalThresholds, Prediction
from lightning_ensemble.utilities.errors import MissingFiltersError
from lightning_ensemble.utilities.isolation import make_frozen_copy

# Bounds the caches of rules and conformal thresholds, since a server may receive any number of distinct targets.
_MAX_CACHE_SIZE = 32


def _get_cached[Value](cache: dict[Hashable, Value], key: Hashable, compute: Callable[[], Value]) -> Value:
    """Return `cache[key]`, or else the result of `compute`, which is added unless the cache is full."""
    if (value := cache.get(key)) is None:
        value = compute()
        if len(cache) < _MAX_CACHE_SIZE:
            cache[key] = value
    return value


def _rerun(runner: Runner, arguments: Batch, key: int | None) -> ModelOutput:
    """Run on `(args, kwargs)`, which a `TTARunner` holds as one batch."""
    return runner(*arguments)


class FilterPredictor(nn.Module):
    """Maps a model's inputs to the ensemble's `(batch, classes)` probabilities.

    For a multi-label model, the classes are its labels, each with an independent probability.

    Get an instance from `FilterTrainingCallback.predictor`. It holds a copy of the model and is always in evaluation
    mode. It takes the arguments of the model's `forward`. If `forward` is missing or does not reach the head, a step is
    run instead, and the inputs are a batch, or the fields of a tuple batch without the labels.

    Args:
        model: The trained classifier or `Ensemble`.
        fitted: The filters for its weights, with one entry per member of an Ensemble.

    Attributes:
        classes: The class names, or None if they are unknown.
        task: The task, with the default decision rule.
    """

    def __init__(self, model: nn.Module, fitted: Sequence[StackedEnsemble]) -> None:
        super().__init__()
        self.model = make_frozen_copy(model)
        pairs = list(zip(get_classifiers(self.model), fitted, strict=True))
        device = next(self.model.parameters()).device
        self.ensembles = nn.ModuleList(ensemble.bind_model(classifier, device) for classifier, ensemble in pairs)
        self._runners = [load_adapter(classifier, ensemble.spec).create_runner() for classifier, ensemble in pairs]
        self.calibration, self._had_validation = fitted[0].results.calibration, fitted[0].results.validation is not None
        self.task = fitted[0].spec.task if self.calibration is None else self.calibration.task
        self.classes = fitted[0].results.classes and list(fitted[0].results.classes)
        self._model_parameters = set(inspect.signature(pairs[0][0].forward).parameters)
        self._cached_rules: dict[Hashable, Calibration] = {}
        self._cached_thresholds: dict[Hashable, ConformalThresholds] = {}
        self.train(False)

    def parse_criterion(self, **arguments: Any) -> Criterion | None:
        """Validate the `optimize`, `min_recall` and `costs` in `arguments`. Return None if none is set."""
        return Criterion.from_arguments(self.task.num_classes, self.classes, **arguments)

    def set_default_rule(self, **arguments: Any) -> Self:
        """Make any `optimize`, `min_recall` or `costs` in `arguments` the default of `predict`, and return `self`."""
        if (criterion := self.parse_criterion(**arguments)) is not None:
            self.task = self._fit_rule(criterion).task
        return self

    def _fit_rule(self, criterion: Criterion) -> Calibration:
        fit = partial(fit_decision_rule, self.calibration, criterion, self.classes)
        return _get_cached(self._cached_rules, criterion.cache_key, fit)

    @property
    def thresholds(self) -> Tensor | None:
        """The `(labels,)` probabilities above which a multi-label model's labels are predicted, otherwise None."""
        return self.task.get_thresholds()

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode regardless of `mode`, since the filters were fitted in evaluation mode."""
        return super().train(False)

    def _map_classifiers[Result](
        self,
        compute: Callable[[StackedEnsemble, ModelOutput, TTARunner | None], Result],
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> list[Result]:
        """Call `compute` for each classifier, with its ensemble, its output and any `TTARunner`."""
        results = []
        for runner, ensemble in zip(self._runners, cast("Iterable[StackedEnsemble]", self.ensembles), strict=True):
            tta_runner = (
                TTARunner((args, kwargs), partial(_rerun, runner), ensemble.transforms) if ensemble.transforms else None
            )
            results.append(compute(ensemble, runner(args, kwargs), tta_runner))
        return results

    def _concatenate_probes(
        self,
        compute: Callable[[StackedEnsemble, ModelOutput], Tensor],
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> Tensor:
        return torch.cat(self._map_classifiers(lambda ensemble, output, _: compute(ensemble, output), args, kwargs), 1)

    def forward(self, *args: object, **kwargs: object) -> Tensor:
        """Predict with the full ensemble.

        Args:
            *args: The model's positional inputs, with the batch dimension first.
            **kwargs: The model's keyword inputs.

        Returns:
            `(batch, classes)` probabilities.
        """
        return combine_member_logits(
            self.model, self.task, self._map_classifiers(StackedEnsemble.forward, args, kwargs)
        )

    def get_conformal_thresholds(
        self, coverage: float | None, risk: float | None, per_class: bool, criterion: Criterion | None = None
    ) -> ConformalThresholds:
        """Return the conformal thresholds for the arguments of `predict`, under `criterion` or the default rule."""
        criterion = criterion or self.task.criterion
        if (calibration := self.calibration if criterion is None else self._fit_rule(criterion)) is None:
            cause = (
                "were saved by an earlier release that made none"
                if self._had_validation
                else "were fitted with no validation data"
            )
            raise MissingFiltersError(
                f"Label sets and acceptance need a calibration on validation data, and these filters have none: they "
                f"{cause}. Fit them again with `filters.fit(model, train_loader, val_loader)`."
            )
        cache_key = (coverage, risk, per_class, criterion and criterion.cache_key)
        compute = partial(calibration.compute_thresholds, coverage, risk, per_class)
        return _get_cached(self._cached_thresholds, cache_key, compute)

    def predict(
        self,
        *args: object,
        coverage: float | None = None,
        risk: float | None = None,
        per_class: bool = False,
        optimize: str | None = None,
        min_recall: MinRecall | None = None,
        costs: Costs | None = None,
        **kwargs: object,
    ) -> Prediction:
        """Predict with label sets, acceptance decisions and OOD scores.

        The guarantees hold on average, for new data from the same distribution as the validation data.

        One of `optimize`, `min_recall` and `costs` replaces the default decision rule. It changes the labels, to which
        the label sets and the risk then refer, and never the probabilities. If the model's `forward` has a parameter of
        the same name, the argument goes to the model. Pass that rule to `FilterTrainingCallback.predictor` instead.

        Args:
            *args: The model's positional inputs, with the batch dimension first.
            coverage: The fraction of samples whose label set must contain the true class or, for a multi-label model,
                the fraction of positive labels that the sets must contain. The default is 0.95.
            risk: The allowed error rate among the accepted predictions. The default is 0.01.
            per_class: Whether `coverage` must hold for each class as well as overall. A class with too few validation
                samples is then included in every set.
            optimize: The metric to maximize: "f1", "balanced_accuracy" or "accuracy". F1 is that of the positive one
                of two classes, the macro average of more, or each label's. Of two unnamed classes, 1 is positive.
            min_recall: The recall to guarantee for class 1 of two classes, for each of more classes, or for each label.
                A dict gives the recalls of some classes, by index or by name.
            costs: The `(classes, classes)` matrix `costs[true_class, predicted_class]`, whose expected value is
                minimized. For a multi-label model, it is `(2, 2)` or `(labels, 2, 2)`.
            **kwargs: The model's keyword inputs.

        Returns:
            The probabilities, labels, label sets, acceptance decisions and familiarity (low for OOD inputs).

        Raises:
            UnsupportedSetupError: There were too few validation samples for an explicit `coverage` or `risk`. For a
                default value, a warning is emitted instead, and the sets contain all classes or nothing is accepted.
                It is also raised if the validation samples cannot guarantee `min_recall`.
            ValueError: An argument is invalid, or several decision rules are given.
            MissingFiltersError: The filters were fitted without validation data, or a release saved too little of it.
        """
        arguments = {"optimize": optimize, "min_recall": min_recall, "costs": costs}
        rule = {name: value for name, value in arguments.items() if value is not None}
        kwargs |= {name: rule.pop(name) for name in rule.keys() & self._model_parameters}
        thresholds = self.get_conformal_thresholds(coverage, risk, per_class, self.parse_criterion(**rule))
        return self.predict_with_thresholds(thresholds, args, kwargs)

    def predict_with_thresholds(
        self, thresholds: ConformalThresholds, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Prediction:
        """Run `predict` with the precomputed conformal thresholds `thresholds`."""
        outputs, inlier_scores_by_member = zip(
            *self._map_classifiers(StackedEnsemble.predict_with_inlier_score, args, kwargs), strict=True
        )
        return thresholds(
            combine_member_logits(self.model, self.task, outputs), average_inlier_scores(inlier_scores_by_member)
        )

    def responses(self, *args: object, **kwargs: object) -> Tensor:
        """Compute each filter's softmax, before any decision rule.

        Args:
            *args: The model's positional inputs, with the batch dimension first.
            **kwargs: The model's keyword inputs.

        Returns:
            `(batch, probes, filters, classes)` probabilities, with one filter per class. The probes of an Ensemble's
            members are concatenated.
        """
        return self._concatenate_probes(StackedEnsemble.compute_responses, args, kwargs)

    def member_probabilities(self, *args: object, **kwargs: object) -> Tensor:
        """Predict with each probe separately, without its filters.

        Args:
            *args: The model's positional inputs, with the batch dimension first.
            **kwargs: The model's keyword inputs.

        Returns:
            `(batch, probes, classes)` probabilities.
        """
        return self._concatenate_probes(StackedEnsemble.compute_probe_probabilities, args, kwargs)

    def scores(self, *args: object, **kwargs: object) -> Tensor:
        """Score the classes with each probe's filters, using the decision rule in the settings.

        Args:
            *args: The model's positional inputs, with the batch dimension first.
            **kwargs: The model's keyword inputs.

        Returns:
            `(batch, probes, classes)` scores, which need not sum to one.
        """
        return self._concatenate_probes(StackedEnsemble.compute_scores, args, kwargs)


class PredictionModule(nn.Module):
    """Wraps a predictor's `predict` as a module for export. It returns the fields of a `Prediction` as a dict."""

    def __init__(
        self,
        predictor: FilterPredictor,
        coverage: float | None,
        risk: float | None,
        per_class: bool,
        criterion: Criterion | None = None,
    ) -> None:
        super().__init__()
        self.predictor = predictor
        self.thresholds = predictor.get_conformal_thresholds(coverage, risk, per_class, criterion)

    def forward(self, *args: object, **kwargs: object) -> dict[str, Tensor]:
        return self.predictor.predict_with_thresholds(self.thresholds, args, kwargs)._asdict()
