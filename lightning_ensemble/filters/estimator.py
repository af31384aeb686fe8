"""The estimator, from a model and its data to fitted filters: adapters, feature extraction, fitting and checks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import nn

from lightning_ensemble.adapters.buffers import describe_changed_buffers
from lightning_ensemble.adapters.factory import AdapterOptions
from lightning_ensemble.adapters.runtime import Runtime, has_transfer_hooks
from lightning_ensemble.data.datamodules import ProjectData
from lightning_ensemble.ensemble.classifiers import get_classifiers, is_ensemble
from lightning_ensemble.filters.calibration import (
    ValidationOutputs,
    calibrate_ensembles,
    collect_outputs,
    fit_ood_scorer,
)
from lightning_ensemble.filters.classifier_fit import ClassifierFit
from lightning_ensemble.filters.fitting import EnsembleFitter
from lightning_ensemble.filters.results import FitResults
from lightning_ensemble.filters.settings import FilterSettings
from lightning_ensemble.filters.sources import LogitSource
from lightning_ensemble.filters.stacked_ensemble import StackedEnsemble, get_head_source_class
from lightning_ensemble.filters.store import FilterStore, FittedModel
from lightning_ensemble.filters.validation import MIN_SAMPLES_FOR_SELECTION, ValidationSet
from lightning_ensemble.tasks import create_task
from lightning_ensemble.tasks.class_weighting import ClassWeight
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.isolation import enable_float32_gradients


@dataclass(frozen=True)
class FilterEstimator:
    """Fits filters for a model, or for each member of an Ensemble.

    The attributes are the callback's arguments. Without `compares_settings`, saved filters may have any settings.
    """

    settings: FilterSettings
    options: AdapterOptions
    class_weight: ClassWeight | None = None
    sources: Sequence[type[LogitSource]] = ()
    cache_dir: str | None = None
    compares_settings: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.sources, Sequence):
            raise TypeError(f"Expected `sources` to be a list of classes, but got {self.sources!r}.")
        for source in self.sources:
            if not (isinstance(source, type) and issubclass(source, LogitSource) and "kind" in vars(source)):
                raise ValueError(f"Expected subclasses of `LogitSource` that set `kind` in `sources`, got {source!r}.")
        if self.sources and not self.settings.blend:
            raise ValueError("`sources` are combined by stacking, so they need `blend=True`.")

    def describe_arguments(self) -> dict[str, Any]:
        """Return `class_weight` and `sources` as plain values, if they are set."""
        arguments: dict[str, Any] = {"sources": [source.kind for source in self.sources]} if self.sources else {}
        if isinstance(self.class_weight, Mapping):
            arguments["class_weight"] = {int(index): float(weight) for index, weight in self.class_weight.items()}
        elif isinstance(self.class_weight, str):
            arguments["class_weight"] = self.class_weight
        elif self.class_weight is not None:
            arguments["class_weight"] = torch.as_tensor(self.class_weight).float().flatten().tolist()
        return arguments

    def shorten_training(self) -> Self:
        """Return a copy that trains for a single step."""
        return replace(self, settings=replace(self.settings, steps=1, filter_steps=1))

    def describe_mismatch(self, runtime: Runtime, fitted: FittedModel) -> str | None:
        """Describe why `fitted` does not suit the model's buffers or the user's arguments, or return None."""
        if cause := runtime.ranks.gather(describe_changed_buffers(runtime.model, fitted.buffer_signatures))[0]:
            return cause
        ensemble, head, task = fitted.ensembles[0], self.options.head, self.options.task
        saved, requested = ensemble.settings.plain(), self.settings.plain()
        differences: dict[str, object] = {}
        if head and not f"{ensemble.spec.head}.".startswith(f"{head}."):
            differences["head"] = ensemble.spec.head
        if task is not None and create_task(task, ensemble.spec.num_outputs) != ensemble.spec.task:
            differences["task"] = ensemble.spec.task.name
        for name, value in self.describe_arguments().items():
            if ensemble.results.arguments.get(name) != value:
                differences[name] = ensemble.results.arguments.get(name)
        if self.compares_settings and saved != self.shorten_training().settings.plain():
            differences |= {name: value for name, value in vars(saved).items() if value != getattr(requested, name)}
        description = ", ".join(f"{name}={value!r}" for name, value in differences.items())
        return f"The saved filters have other settings than this callback ({description})" if differences else None

    def find_filters(self, runtime: Runtime, store: FilterStore, fingerprint: str) -> FittedModel | None:
        """Return the matching filters for the weights with `fingerprint`, and make them the store's latest entry."""
        fitted = store.fitted.get(fingerprint)
        if fitted is None or self.describe_mismatch(runtime, fitted):
            return None
        if self.compares_settings:
            for ensemble in fitted.ensembles:
                # A file stores only the names of user-defined TTA transforms, so restore the functions.
                ensemble.settings = replace(ensemble.settings, views=self.settings.views)
        store.add(fingerprint, fitted)
        return fitted

    def check_setup(self, runtime: Runtime, data: ProjectData) -> None:
        """Raise before training if the model, the data or the settings are unsupported."""
        with runtime.ranks.synchronize_errors():
            classifier, classifier_data = self._group_classifiers(runtime.model, data)[0][0]
            ClassifierFit(self, runtime, classifier, classifier_data).check_setup()

    def _group_classifiers(self, model: nn.Module, data: ProjectData) -> list[list[tuple[nn.Module, ProjectData]]]:
        """Return the classifiers with their data. Those of one cross-validation are a group, and any other is alone."""
        classifiers = get_classifiers(model)
        if not is_ensemble(model) or model.folds is None:
            return [[(classifier, data)] for classifier in classifiers]
        if self.settings.views not in ("auto", ()):
            raise UnsupportedSetupError("`views` cannot be combined with cross-validation. Set `data.folds=1`.")
        return [list(zip(classifiers, data.split_folds(model.folds), strict=True))]

    def fit(self, runtime: Runtime, data: ProjectData) -> FittedModel:
        """Fit and calibrate the filters of `runtime.model`. Every rank gets the same result or the same error."""
        fitted, outputs = FittedModel([], {}), []
        with runtime.ranks.synchronize_errors():
            groups = self._group_classifiers(runtime.model, data)
            for group in groups:
                fits = [ClassifierFit(self, runtime, *classifier_and_data) for classifier_and_data in group]
                ensembles, group_outputs = _fit_group(fits)
                fitted.ensembles.extend(ensemble.release_model() for ensemble in ensembles)
                for fit in fits:
                    fitted.buffer_signatures.update(fit.compute_buffer_signatures())
                outputs += [] if group_outputs is None else [group_outputs]
            if len(outputs) == len(groups):
                with enable_float32_gradients(runtime.device):
                    calibrate_ensembles(runtime.model, fitted.ensembles, outputs, runtime.ranks)
        return fitted


def _prepare_fitter(fits: Sequence[ClassifierFit]) -> EnsembleFitter:
    """Extract the features, and train the head's probes."""
    # In time order, the last fold has the most training data.
    last = fits[-1]
    runtime, estimator = last.runtime, last.estimator
    can_select_layers = sum(fit.validation_size for fit in fits) >= MIN_SAMPLES_FOR_SELECTION
    train_sets, extracted_sets = zip(*(fit.extract_initial_features(can_select_layers) for fit in fits), strict=True)
    validation_sets = [features for features in extracted_sets if features is not None]
    class_weights, weight_origins = last.get_class_weights(train_sets[-1])
    merger = last.create_class_merger([*train_sets, *validation_sets])
    merged_weights = class_weights if merger is None or class_weights is None else merger.merge_weights(class_weights)
    merged_sets = [features.merge_classes(merger) for features in train_sets]
    del train_sets
    validation = None
    if validation_sets:
        with enable_float32_gradients(runtime.device):
            folds, labels = [features.merge_classes(merger) for features in validation_sets], merged_sets[-1].labels
            validation = ValidationSet.from_features(folds, labels, merged_weights, last.settings, runtime.device)
    contexts, ensembles = [], []
    for fit, train in zip(fits, merged_sets, strict=True):
        fit.drop_unverifiable_layers(validation)
        contexts.append(fit.create_context(train, merged_weights, merger))
    needs_datamodule = has_transfer_hooks(runtime.datamodule)
    results = FitResults(weight_origins, needs_datamodule, last.messages, estimator.describe_arguments())
    with enable_float32_gradients(runtime.device):
        for context in contexts:
            sources = get_head_source_class(context.settings).fit(context)
            ensemble = StackedEnsemble(context.spec, context.settings, sources, class_weights, merger and merger.kept)
            ensemble.results = results
            ensembles.append(ensemble.bind_model(context.model, runtime.device))
    return EnsembleFitter(ensembles, contexts, validation)


def _fit_group(fits: Sequence[ClassifierFit]) -> tuple[Sequence[StackedEnsemble], ValidationOutputs | None]:
    """Return each classifier's ensemble on the device and, with validation data, the outputs to calibrate on."""
    first, fitter = fits[0], _prepare_fitter(fits)
    runtime, ensembles, validation = first.runtime, fitter.ensembles, fitter.validation
    with enable_float32_gradients(runtime.device):
        fitter.fit(first.estimator.sources)
    first.check_override(fitter.ensemble)
    first.tta_fitter.fit(fitter)
    if validation is None or fitter.logits is None:
        return ensembles, None
    with enable_float32_gradients(runtime.device):
        train_sets = [context.train for context in fitter.contexts]
        inlier_score = fit_ood_scorer(ensembles, train_sets, validation, runtime.ranks)
        return ensembles, collect_outputs(ensembles, validation, fitter.logits, inlier_score)
