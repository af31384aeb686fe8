"""The result of feature extraction over a dataset. All later stages use it instead of the model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from lightning_ensemble.adapters.base import ModelOutput
from lightning_ensemble.adapters.spec import HEAD_INPUT
from lightning_ensemble.functional.labels import ClassMerger
from lightning_ensemble.tasks import Task
from lightning_ensemble.utilities.distributed import Shard

# Large enough for an efficient matmul, and small enough that a memory-mapped cache is never copied in full.
ROWS_PER_CHUNK = 1024


@dataclass(frozen=True)
class FeatureSet:
    """The extracted features, with one row per sample in dataset order.

    Attributes:
        layers: Each captured layer's `(samples, ...)` features by name, always including `HEAD_INPUT`. They are large,
            so each rank holds only the rows that it extracted, in a `FeatureStore`'s memory.
        logits: `(rows, outputs)`. This and the following fields are on the CPU of every rank.
        masked: `(rows, outputs)` mask of the classes that the user's step excludes.
        labels: `(samples, ...)`, as `task` encodes them.
        sample_ids: `(samples,)` indices into the dataset. None for a stream, or a loader that drops rows.
        is_correct: `(samples,)` mask of the model's correct predictions.
        logit_rows: `(rows,)` sorted indices of the samples whose logits are stored.
    """

    layers: dict[str, Shard]
    logits: Tensor
    masked: Tensor
    labels: Tensor
    sample_ids: Tensor | None
    task: Task
    is_correct: Tensor
    logit_rows: Tensor

    @classmethod
    def concatenate(cls, feature_sets: Sequence[Self]) -> Self:
        """Join the labels and logits of `feature_sets`, which store all logits. The result of several has no layers."""
        if len(feature_sets) == 1:
            return feature_sets[0]
        logits, masked, labels, is_correct = (
            torch.cat([getattr(features, name) for features in feature_sets])
            for name in ("logits", "masked", "labels", "is_correct")
        )
        return cls({}, logits, masked, labels, None, feature_sets[0].task, is_correct, torch.arange(len(labels)))

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def head_input(self) -> Shard:
        """The `(samples, features)` input of the model's last layers."""
        return self.layers[HEAD_INPUT]

    @property
    def is_labeled(self) -> Tensor:
        """The `(samples,)` mask of the labeled samples."""
        return self.task.is_labeled(self.labels)

    def shuffle_labeled_rows(self, generator: torch.Generator) -> Tensor:
        """Return the indices of the labeled samples in random order."""
        rows = self.is_labeled.nonzero()[:, 0]
        return rows[torch.randperm(len(rows), generator=generator)]

    def get_logits(self, rows: Tensor) -> Tensor:
        """Return the model's `(rows, outputs)` logits for the sample indices `rows`, which must be in `logit_rows`."""
        return self.logits[torch.searchsorted(self.logit_rows, rows)]

    def gather_output(self, rows: Tensor) -> ModelOutput:
        """Gather the model's output for `rows` from all ranks. Every rank must pass the same `rows`."""
        layers = {name: features.gather_rows(rows) for name, features in self.layers.items()}
        return ModelOutput(layers, self.get_logits(rows), self.masked[torch.searchsorted(self.logit_rows, rows)])

    def map_in_chunks(self, compute: Callable[[ModelOutput], Tensor], rows: Tensor, device: torch.device) -> Tensor:
        """Apply `compute` to `gather_output(rows)` on `device`, in chunks. Every rank must call this method."""
        return torch.cat([compute(self.gather_output(chunk).to(device)) for chunk in rows.split(ROWS_PER_CHUNK)])

    def select_layers(self, names: Sequence[str]) -> Self:
        """Return a copy with only the features of the layers in `names`."""
        return replace(self, layers={name: self.layers[name] for name in names})

    def merge_classes(self, merger: ClassMerger | None) -> Self:
        """Return a copy with `merger` applied to the logits, masks and labels, or `self` if `merger` is None."""
        if merger is None:
            return self
        logits = torch.cat([merger.merge_logits(chunk) for chunk in self.logits.split(ROWS_PER_CHUNK // 4)])
        task = self.task.from_num_outputs(logits.shape[1])
        return replace(
            self,
            logits=logits,
            masked=merger.merge_masks(self.masked),
            labels=merger.merge_labels(self.labels),
            task=task,
        )
