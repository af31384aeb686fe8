"""The steps of a filter fit that run one classifier: checks, feature extraction and class weights."""

import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from lightning_ensemble.adapters.base import ModelAdapter, ModelOutput
from lightning_ensemble.adapters.buffers import BufferSignature, compute_buffer_signatures
from lightning_ensemble.adapters.factory import bind_loader, create_adapter
from lightning_ensemble.adapters.pooling import LayerSpec
from lightning_ensemble.adapters.runtime import Runtime
from lightning_ensemble.data.datamodules import ProjectData
from lightning_ensemble.data.sequential import SequentialIndexLoader, SequentialLoader, is_augmented
from lightning_ensemble.ensemble.classifiers import get_member_loss
from lightning_ensemble.features import feature_cache
from lightning_ensemble.features.class_weights import ClassWeightEstimate, estimate_class_weights
from lightning_ensemble.features.extraction import extract_features
from lightning_ensemble.features.feature_set import FeatureSet
from lightning_ensemble.features.layer_search import find_layers
from lightning_ensemble.filters.paper_probes import resolve_paper_spec
from lightning_ensemble.filters.sources import FitContext
from lightning_ensemble.filters.stacked_ensemble import StackedEnsemble
from lightning_ensemble.filters.tta_fitting import TTAFitter, warn_omitted
from lightning_ensemble.filters.validation import ValidationSet
from lightning_ensemble.functional.labels import ClassMerger
from lightning_ensemble.tasks import Task
from lightning_ensemble.utilities.errors import UnsupportedSetupError

if TYPE_CHECKING:
    from lightning_ensemble.filters.estimator import FilterEstimator

# An augmented training set is extracted repeatedly, within a limit on the total row count. With 4,000 images, each of
# four extractions lowered the log loss further.
_MAX_EXTRACTIONS, _MAX_EXTRACTED_ROWS = 4, 40_000


def _roll_classes(task: Task, output: ModelOutput) -> Tensor:
    """Return the normalized logits rolled by one class, which changes every prediction, for checks before fitting."""
    return task.normalize_logits(task.to_logits(output.logits.masked_fill(output.masks, 0)).roll(1, 1))


class ClassifierFit:
    """The fit for `model`, which is `runtime.model` or one of its members.

    Attributes:
        adapter: Reads the training batches.
        check_adapter: Reads `check_loader`, which is the validation data if there is any.
        layers: The inner layers that are captured.
    """

    def __init__(self, estimator: "FilterEstimator", runtime: Runtime, model: nn.Module, data: ProjectData) -> None:
        self.estimator, self.settings, self.runtime, self.data = estimator, estimator.settings, runtime, data
        adapter = create_adapter(runtime, model, data.train, estimator.options)
        if self.settings.is_paper_variant:
            adapter = adapter.with_spec(resolve_paper_spec(adapter, self.settings))
        self.adapter = self.check_adapter = adapter
        self.check_loader = data.validation or data.train
        if data.validation is not None:
            self.check_adapter = bind_loader(runtime, adapter, data.validation, estimator.options)
        self.tta_fitter = TTAFitter(runtime, self.check_adapter, self.check_loader, self.settings)
        self.tta_fitter.check_transforms()
        self.source_layer_names = [source.layer for source in estimator.sources if source.layer is not None]
        self.layers: tuple[LayerSpec, ...] = ()
        self.messages: list[str] = []

    def check_setup(self) -> None:
        runtime, adapter, task = self.runtime, self.check_adapter, self.adapter.spec.task
        self._find_requested_layers()
        batch = runtime.get_example_batch(self.check_loader)
        with runtime.run_evaluation():
            if self.estimator.class_weight is not None:
                task.class_weighting.parse_weights(self.estimator.class_weight, adapter.read_labels(batch).cpu())
            adapter.check_override(batch, partial(_roll_classes, task))
            if self.estimator.options.head is None:
                adapter.check_test_step(batch)

    def compute_buffer_signatures(self) -> dict[str, BufferSignature]:
        batch = self.runtime.get_example_batch(self.check_loader)
        return compute_buffer_signatures(self.runtime, self.check_adapter, batch)

    def create_context(self, train: FeatureSet, class_weights: Tensor | None, merger: ClassMerger | None) -> FitContext:
        def extract_augmented(index: int) -> FeatureSet:
            return self._extract_features(self.adapter, self.data.train, index).merge_classes(merger)

        return FitContext(
            model=self.adapter.model,
            spec=self.adapter.with_layers(self.layers).spec,
            settings=self.settings,
            extractions=[train, *map(extract_augmented, range(1, self._count_extractions(train)))],
            extract_augmented=extract_augmented,
            class_weights=class_weights,
            ranks=self.runtime.ranks,
            progress=self.runtime.track_progress,
            cache_dir=self.estimator.cache_dir,
        )

    def check_override(self, ensemble: StackedEnsemble) -> None:
        """Raise if the output of `ensemble` cannot replace the logits in the model's steps."""
        batch = self.runtime.get_example_batch(self.check_loader)
        with self.runtime.run_evaluation():
            self.check_adapter.with_spec(ensemble.spec).check_override(batch, ensemble)

    def get_class_weights(self, train: FeatureSet) -> ClassWeightEstimate:
        if (class_weight := self.estimator.class_weight) is None:
            member_loss = get_member_loss(self.runtime.model)
            return estimate_class_weights(self.runtime, self.adapter, member_loss, self.data.train, train)
        weighting = train.task.class_weighting
        weights = weighting.normalize_weights(weighting.parse_weights(class_weight, train.labels).float(), train.labels)
        return ClassWeightEstimate(weights, () if weights is None else ("class_weight",))

    def create_class_merger(self, feature_sets: Sequence[FeatureSet]) -> ClassMerger | None:
        """Return a merger of absent classes, if that is faster and the task and the probes allow it."""
        task, settings = feature_sets[0].task, self.settings
        has_class_outputs = task.has_exclusive_classes and task.num_outputs == task.num_classes
        if not has_class_outputs or settings.start != "fresh" or settings.needs_response_matrix:
            return None
        labels = torch.cat([features.labels for features in feature_sets])
        return ClassMerger.create_if_beneficial(labels, task.num_classes)

    def _find_requested_layers(self) -> tuple[LayerSpec, ...]:
        """Return the layers named in `settings.layers` or by a source. Raise if one cannot be captured."""
        names = [*(() if self.settings.layers == "auto" else self.settings.layers), *self.source_layer_names]
        names = list(dict.fromkeys(names))
        return find_layers(self.runtime, self.check_adapter, self.check_loader, names) if names else ()

    def _extract_features(
        self, adapter: ModelAdapter, loader: SequentialLoader, augmentation_index: int = 0
    ) -> FeatureSet:
        adapter, seed = adapter.with_layers(self.layers), self.settings.seed + augmentation_index
        if (cached_features := feature_cache.pop_features(self.runtime, adapter, loader, seed)) is not None:
            return cached_features
        is_training = loader is self.data.train
        description = f"Extracting {'train' if is_training else 'val'} features"
        cache_dir, exact_layers = self.estimator.cache_dir, self.source_layer_names
        return extract_features(self.runtime, adapter, loader, description, seed, cache_dir, is_training, exact_layers)

    def _extract_both_splits(self) -> tuple[FeatureSet, FeatureSet | None]:
        loader = self.data.validation
        validation = None if loader is None else self._extract_features(self.check_adapter, loader)
        train = self._extract_features(self.adapter, self.data.train)
        if not train.is_labeled.any():
            raise UnsupportedSetupError("The training data has too few labeled samples to fit filters on.")
        return train, validation

    @property
    def _selects_layers(self) -> bool:
        return self.settings.layers == "auto" and self.settings.is_extensible

    @property
    def validation_size(self) -> float:
        """The number of validation samples, which is infinite for a stream."""
        loader = self.data.validation
        return len(loader.indices) if isinstance(loader, SequentialIndexLoader) else 0 if loader is None else math.inf

    def extract_initial_features(self, can_select_layers: bool) -> tuple[FeatureSet, FeatureSet | None]:
        """Extract the training and any validation features, with the "auto" layers if they are supported."""
        loader, requested_layers = self.data.validation, self._find_requested_layers()
        if self._selects_layers and loader is not None and can_select_layers:
            try:
                with self.runtime.ranks.synchronize_errors():
                    layers = find_layers(self.runtime, self.check_adapter, loader, None)
                    self.layers = tuple(dict.fromkeys((*layers, *requested_layers)))
                    if layers:
                        return self._extract_both_splits()
            except UnsupportedSetupError as error:
                # An explicit check failed. If it is unrelated to the inner layers, it fails again without them.
                self.layers = requested_layers
                feature_sets = self._extract_both_splits()
                self.messages.append(warn_omitted("No inner layer is used", error))
                return feature_sets
        self.layers = requested_layers
        return self._extract_both_splits()

    def drop_unverifiable_layers(self, validation: ValidationSet | None) -> None:
        if self._selects_layers and not (validation is not None and validation.is_large):
            self.layers = tuple(layer for layer in self.layers if layer.name in self.source_layer_names)
            if self.data.validation is not None:
                self.messages.append("There are too few validation samples to try inner layers or TTA by default.")

    def _count_extractions(self, train: FeatureSet) -> int:
        """Return the number of extractions of the training set. Only inner layers use more than one augmentation."""
        count = min(_MAX_EXTRACTIONS, _MAX_EXTRACTED_ROWS // len(train))
        is_repeated = self.layers and count > 1 and self.runtime.ranks.gather(is_augmented(self.data.train))[0]
        return count if is_repeated else 1
