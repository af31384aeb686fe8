"""The interface of a logit source, which is anything that predicts from a model's features for the `Stacker`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from lightning_ensemble.adapters.base import ModelOutput
from lightning_ensemble.adapters.spec import ModelSpec
from lightning_ensemble.features.feature_set import FeatureSet
from lightning_ensemble.filters.settings import FilterSettings
from lightning_ensemble.functional.labels import rank_in_class
from lightning_ensemble.functional.probes import Progress
from lightning_ensemble.functional.projection import Projection, compress_features
from lightning_ensemble.tasks import Task
from lightning_ensemble.utilities import internals
from lightning_ensemble.utilities.distributed import DistributedContext, Shard
from lightning_ensemble.utilities.errors import MissingFiltersError, UnsupportedSetupError
from lightning_ensemble.utilities.registry import register_class
from lightning_ensemble.utilities.seeding import make_generator

# The projection has one dimension per class, at least the default probe width, and is capped for speed.
_MIN_RANK, _MAX_RANK = 384, 1024
_CHECKED_ROW_COUNT = 256

_REGISTRY: dict[str, type["LogitSource"]] = {}


class ProjectedFeatures(NamedTuple):
    """A projection, the `(samples, rank)` projected features, and the typical distance between neighboring samples."""

    projection: Projection
    features: Tensor
    spacing: float


@dataclass
class FitContext:
    """The data from which logit sources are fitted. Every rank has one, and must make the same calls on it.

    Attributes:
        extractions: The training features. Any entries after the first have other random augmentations.
        extract_augmented: Extracts the training features again, under the random augmentation with the given index.
        class_weights: The `(classes,)` weights of the user's training, or None. Sources are fitted without them.
    """

    model: nn.Module
    spec: ModelSpec
    settings: FilterSettings
    extractions: Sequence[FeatureSet]
    extract_augmented: Callable[[int], FeatureSet]
    class_weights: Tensor | None
    ranks: DistributedContext
    progress: Progress
    cache_dir: str | None = None

    @property
    def train(self) -> FeatureSet:
        """The training features."""
        return self.extractions[0]

    @property
    def task(self) -> Task:
        """The task of the features, in which any absent classes are merged."""
        return self.train.task

    @property
    def device(self) -> torch.device:
        """The device on which sources are fitted."""
        return self.ranks.device

    def sample_training_rows(self, count: int) -> Tensor:
        """Return the indices of up to `count` random labeled samples. One of each class comes first."""
        rows = self.train.shuffle_labeled_rows(make_generator(self.settings.seed, -7))
        is_repeated = rank_in_class(self.task.get_strata(self.train.labels[rows])) > 0
        return rows[is_repeated.argsort(stable=True)][:count]

    def project_features(self, features: Shard, stream: int) -> ProjectedFeatures:
        """Fit a projection to `features`, with the random stream at index `stream`."""
        rank = min(max(self.task.num_classes, _MIN_RANK), _MAX_RANK)
        return ProjectedFeatures(*compress_features(features, rank, make_generator(self.settings.seed, stream)))

    @cached_property
    def projected_head_input(self) -> ProjectedFeatures:
        """The projection of the head's features."""
        return self.project_features(self.train.head_input, -2)


class SourceOutput(NamedTuple):
    """The output of a logit source for a batch.

    Attributes:
        logits: `(batch, columns, classes)` logits for the unweighted class prior. Each column gets a stacking weight.
        projected: The `(batch, rank)` features from which OOD scores are computed, if the source has any.
    """

    logits: Tensor
    projected: Tensor | None = None


class LogitSource(nn.Module, ABC):
    """Predicts from the features that a `ModelAdapter` captures. A subclass that sets `kind` is saved under that name.

    Args:
        name: The name of the source in the ensemble. It is the captured layer's name for the built-in sources.
        task: The task of the logits.
        tensors: The whole fitted state. They become buffers, so they move and are exported with the module.
    """

    kind: ClassVar[str]
    # Whether the last column is the logits of filters, whose responses indicate OOD inputs.
    has_filters: ClassVar[bool] = False
    # The name of a module of the model whose output the source reads. It is captured, and gets no probes.
    layer: ClassVar[str | None] = None

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            register_class(_REGISTRY, cls.kind, cls)

    def __init__(self, name: str, task: Task, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.name, self.task = name, task
        # A buffer's name cannot contain a dot.
        self._buffer_names = {key: key.replace(".", "__") for key in tensors}
        for key, tensor in tensors.items():
            self.register_buffer(self._buffer_names[key], tensor)

    @classmethod
    @abstractmethod
    def fit(cls, context: FitContext) -> Sequence["LogitSource"]:
        """Return the fitted sources of this method, which must be the same on every rank."""

    @abstractmethod
    def forward(self, output: ModelOutput) -> SourceOutput:
        """Compute the logits for one batch. A row must not depend on the other rows."""

    @property
    def prior_fractions(self) -> tuple[float, ...]:
        """Each column's multiple of one source's prior stacking weight. A sum above 1 favors this source."""
        return (1.0,)

    def attach_model(self, model: nn.Module, spec: ModelSpec, settings: FilterSettings) -> None:
        """Prepare for inference with `model`. Only a source that runs copies of the model's layers needs this."""

    def get_tensors(self, *keys: str) -> list[Tensor]:
        """Return the tensors that the constructor received under `keys`, on the module's current device."""
        return internals.get_buffers(self, [self._buffer_names[key] for key in keys])

    def get_group(self, prefix: str = "") -> dict[str, Tensor]:
        """Return the tensors whose keys start with `prefix`, by their keys without it."""
        keys = [key for key in self._buffer_names if key.startswith(prefix)]
        return {key.removeprefix(prefix): tensor for key, tensor in zip(keys, self.get_tensors(*keys), strict=True)}

    def serialize(self) -> dict[str, Any]:
        """Return the state from which `deserialize_source` rebuilds the source."""
        return {"kind": self.kind, "name": self.name, "tensors": self.get_group()}


def fit_custom_sources(source_class: type[LogitSource], context: FitContext) -> Sequence[LogitSource]:
    """Call `source_class.fit`, and raise unless each source gives valid logits for the first training rows."""
    sources, class_name = source_class.fit(context), source_class.__name__
    if not (isinstance(sources, Sequence) and all(isinstance(source, LogitSource) for source in sources)):
        raise UnsupportedSetupError(f"Expected `{class_name}.fit` to return a list of sources, but got {sources!r}.")
    rows = context.train.logit_rows[:_CHECKED_ROW_COUNT]
    output = context.train.gather_output(rows).to(context.device)
    for source in sources:
        source.attach_model(context.model, context.spec, context.settings)
        with torch.no_grad():
            result = source.to(context.device).forward(output)
        prefix = f"Expected `{class_name}.forward` to return"
        if not isinstance(result, SourceOutput):
            raise UnsupportedSetupError(f"{prefix} a `SourceOutput`, but got {type(result).__name__}.")
        if result.logits.shape != (expected := (len(rows), len(source.prior_fractions), context.task.num_classes)):
            raise UnsupportedSetupError(
                f"{prefix} (batch, columns, classes) logits of shape {expected}, with a column for each of "
                f"`prior_fractions`, but got {tuple(result.logits.shape)}."
            )
        if not result.logits.isfinite().all():
            raise UnsupportedSetupError(f"{prefix} finite logits, but the source {source.name!r} gave NaN or infinity.")
    return sources


def deserialize_source(state: Mapping[str, Any], task: Task) -> LogitSource:
    """Rebuild a source from a result of `LogitSource.serialize`."""
    if state["kind"] not in _REGISTRY:
        raise MissingFiltersError(
            f"These filters have a logit source of the kind {state['kind']!r}, which is not defined. Import the module "
            "that defines it before you load them."
        )
    return _REGISTRY[state["kind"]](state["name"], task, state["tensors"])
