"""The features and labels of a dataset's splits, and their extraction with a model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor, nn

from lightning_ensemble.adapters.factory import AdapterOptions, bind_loader, create_adapter
from lightning_ensemble.adapters.pooling import LayerSpec
from lightning_ensemble.adapters.runtime import Runtime
from lightning_ensemble.adapters.spec import HEAD_INPUT
from lightning_ensemble.data.sequential import SequentialLoader
from lightning_ensemble.features.extraction import extract_features
from lightning_ensemble.features.feature_set import FeatureSet
from lightning_ensemble.features.layer_search import find_layers
from lightning_ensemble.tasks import Task
from lightning_ensemble.utilities.distributed import Shard

SplitName = Literal["train", "val", "test"]


@dataclass(frozen=True)
class Split:
    """The features and labels of one split.

    Attributes:
        layers: The `(samples, width)` features of `HEAD_INPUT`, and of each inner layer in order of depth.
        index: The `(samples,)` dataset indices or, for an iterable-style dataset, the iteration order.
        is_correct: `(samples,)`: whether the user's model predicts the label. None without a model.
    """

    task: Task
    layers: dict[str, Shard]
    labels: Tensor
    index: Tensor
    is_correct: Tensor | None = None

    @classmethod
    def from_features(cls, features: FeatureSet) -> Self:
        index = torch.arange(len(features)) if features.sample_ids is None else features.sample_ids
        return cls(features.task, features.layers, features.labels, index, features.is_correct)

    @property
    def inner_layer_names(self) -> list[str]:
        return [name for name in self.layers if name != HEAD_INPUT]


class SplitExtractor:
    """Extracts the features of each split in `loaders` with `model`, which is `runtime.model` or one of its members."""

    def __init__(
        self,
        runtime: Runtime,
        model: nn.Module,
        loaders: Mapping[SplitName, SequentialLoader],
        options: AdapterOptions,
        cache_dir: str | None = None,
    ) -> None:
        self.runtime, self.model, self.loaders, self.cache_dir = runtime, model, loaders, cache_dir
        # The head and the task that are inferred from the first split apply to every split.
        (first_name, first_loader), *others = loaders.items()
        adapter = create_adapter(runtime, model, first_loader, options)
        self.adapters = {first_name: adapter}
        self.adapters |= {name: bind_loader(runtime, adapter, loader, options) for name, loader in others}

    def find_inner_layers(self) -> tuple[LayerSpec, ...]:
        """Select a few inner layers that are distributed over the model's depth."""
        name = list(self.loaders)[-1]
        with self.runtime.ranks.synchronize_errors():
            return find_layers(self.runtime, self.adapters[name], self.loaders[name], None)

    def extract_split(self, name: SplitName, layers: tuple[LayerSpec, ...], is_compact: bool = True) -> FeatureSet:
        """Extract the head's input and the inner `layers` for the split `name`."""
        adapter, description = self.adapters[name].with_layers(layers), f"Extracting {name} features"
        return extract_features(self.runtime, adapter, self.loaders[name], description, 0, self.cache_dir, is_compact)

    @property
    def has_trained_features(self) -> bool:
        """Whether any parameter outside the last layers is trainable. A frozen backbone has not learned the labels."""
        branches = self.adapters["train"].spec.all_branches
        last_layers = {name for branch in branches for name in (branch.head, branch.feature_layer)}
        trainable = [name for name, weight in self.model.named_parameters() if weight.requires_grad]
        # If nothing is trainable, assume that the whole model was frozen after training.
        return not trainable or any(name.rpartition(".")[0] not in last_layers for name in trainable)
