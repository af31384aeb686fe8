"""The label-shuffled training sets of the filter paper, for any labeled dataset."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Sampler, SequentialSampler, Subset, TensorDataset

from lightning_ensemble.data.batches import LABEL_NAMES, Batch
from lightning_ensemble.data.datamodules import DataModuleWrapper
from lightning_ensemble.data.loaders import MapDataset, get_worker_settings
from lightning_ensemble.data.sequential import SequentialIndexLoader, make_sequential_loader
from lightning_ensemble.functional.labels import (
    enlarge_labels,
    make_stratified_partitions,
    rank_in_class,
    shuffle_other_labels,
)
from lightning_ensemble.utilities import internals
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.lightning_compat import AnyDataModule
from lightning_ensemble.utilities.seeding import make_generator, preserve_rng_state

# A dataset's stored labels are checked against this many evenly spaced samples, each of which must be decoded.
_CHECKED_SAMPLES = 8

# One item of a user's dataset before collation, usually a tuple or a dict.
type Sample = Any

Preparation = Literal[1, 2, "enlarged"]
_PREPARATIONS = (None, *get_args(Preparation))


def _get_stored_labels(dataset: Any, key: int | str) -> Tensor | None:
    """Return the labels that `dataset` stores, without decoding any sample, or None if they are unavailable."""
    if isinstance(dataset, Subset):
        inner = _get_stored_labels(dataset.dataset, key)
        return None if inner is None else inner[torch.as_tensor(dataset.indices)]
    if isinstance(dataset, ConcatDataset):
        parts = [_get_stored_labels(part, key) for part in dataset.datasets]
        return None if any(part is None for part in parts) else torch.cat(parts)  # type: ignore[arg-type]
    if type(dataset) is TensorDataset:
        return dataset.tensors[int(key)]
    stored_labels = next((getattr(dataset, name) for name in ("targets", "labels") if hasattr(dataset, name)), None)
    if stored_labels is None or callable(stored_labels) or len(stored_labels) != len(dataset):
        return None
    if isinstance(next(iter(stored_labels), ""), str):
        return None
    labels, transform = torch.as_tensor(stored_labels), getattr(dataset, "target_transform", None)
    return labels if transform is None else torch.as_tensor([transform(label) for label in labels.tolist()])


def _get_sample_labels(dataset: MapDataset, indices: Sequence[int], key: int | str) -> Tensor:
    """Return the `(len(indices),)` labels at `indices`. `key` is the index or key of the label in a sample."""

    def decode_labels(selected: Sequence[int]) -> Tensor:
        labels = torch.stack([torch.as_tensor(dataset[index][key]) for index in selected])
        if labels[0].numel() != 1 or (labels != labels.long()).any():
            raise UnsupportedSetupError(
                f"Expected `sample[{key!r}]` to be a class index. Name the label with `label_key=`. Multi-label "
                "targets cannot be shuffled."
            )
        return labels.flatten().long()

    stored_labels, step = _get_stored_labels(dataset, key), -(-len(indices) // _CHECKED_SAMPLES)
    decoded_labels = decode_labels(indices[::step])
    # A dataset may remap its stored labels in `__getitem__`.
    if stored_labels is not None:
        labels = stored_labels[torch.as_tensor(indices)].flatten().long()
        if torch.equal(labels[::step], decoded_labels):
            return labels
    return decode_labels(indices)


def _find_label_key(sample: Sample) -> int | str:
    """Return the key of the label in `sample`: 1 for a tuple or list, or a dict's only key in `LABEL_NAMES`."""
    if isinstance(sample, tuple | list):
        return 1
    names = [name for name in sample if str(name).lower() in LABEL_NAMES] if isinstance(sample, Mapping) else []
    if len(names) != 1:
        raise UnsupportedSetupError("Expected each sample to be a tuple, or a dict with one label. Pass `label_key=`.")
    return names[0]


def _replace_label(sample: Sample, key: int | str, label: int) -> Sample:
    """Return a copy of `sample` with `label` at `key`, converted to the type of the original label."""
    fields = list(sample) if isinstance(sample, tuple) else copy.copy(sample)
    fields[key] = torch.full_like(sample[key], label) if isinstance(sample[key], Tensor) else type(sample[key])(label)  # type: ignore[index,call-overload]
    if not isinstance(sample, tuple):
        return fields
    return type(sample)(*fields) if hasattr(sample, "_fields") else tuple(fields)


class _EpochIndex(int):
    """An index that carries its epoch, since a persistent worker receives no other state from the main process."""

    epoch = 0


@dataclass(eq=False)
class _EpochSampler(Sampler[int]):
    size: int
    shuffle: bool
    seed: int
    epoch: int

    def __len__(self) -> int:
        return self.size

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        epoch = self.epoch
        order: Sequence[int] = range(self.size)
        if self.shuffle:
            order = torch.randperm(self.size, generator=make_generator(self.seed, epoch, 0)).tolist()
        for row in map(_EpochIndex, order):
            row.epoch = epoch
            yield row


@dataclass(eq=False)
class _RelabeledDataset(Dataset[Sample]):
    """Item `r` is sample `indices[r]` with label `targets[r]`. `reshuffle` is the kept class and the seed, or None."""

    dataset: MapDataset
    indices: Tensor
    targets: Tensor
    key: int | str
    reshuffle: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        self._cached_epoch, self._cached_targets = 0, self.targets

    def __len__(self) -> int:
        return len(self.indices)

    def _get_epoch_targets(self, epoch: int) -> Tensor:
        if self.reshuffle is None or epoch == 0:
            return self.targets
        if self._cached_epoch != epoch:
            keep_class, seed = self.reshuffle
            self._cached_targets = shuffle_other_labels(self.targets, keep_class, make_generator(seed, epoch, 1))
            self._cached_epoch = epoch
        return self._cached_targets

    def __getitem__(self, row: int) -> Sample:
        label = int(self._get_epoch_targets(getattr(row, "epoch", 0))[int(row)])
        return _replace_label(self.dataset[int(self.indices[int(row)])], self.key, label)


class LabelShuffleDataModule(DataModuleWrapper):
    """Shuffles the training labels of every class except one. Validation and test data are unchanged.

    The labels depend only on `seed` and the epoch. Outside a Trainer, call `loader.sampler.set_epoch(epoch)`. Each
    selected sample is drawn once per epoch, so the weights of a weighted sampler are not preserved.

    Args:
        source: A DataModule, or a training loader.
        keep_class: The class whose labels are never changed. If None, labels are not shuffled.
        preparation: 1 shuffles once. 2 shuffles at every epoch. "enlarged" repeats each sample of another class with
            every label except `keep_class`, and repeats the samples of `keep_class` equally often. None does not
            shuffle.
        val_loader: A validation loader, if `source` is a loader.
        permute: Whether to first apply a random permutation to the class indices, except `keep_class`.
        classes: Use only the samples of these classes.
        per_class: Use only the first `per_class` samples of each class.
        partition: `(i, n)` uses the i-th of n disjoint, stratified partitions.
        seed: The seed of all random operations.
        label_key: The index or key of the label in a sample. The default is index 1, or a key such as "label".

    Attributes:
        permutation: A `(classes,)` tensor, where `permutation[old]` is the new label. None until the training loader is
            created.
    """

    def __init__(
        self,
        source: AnyDataModule | Iterable[Batch],
        keep_class: int | None = None,
        preparation: Preparation | None = 1,
        *,
        val_loader: Iterable[Batch] | None = None,
        permute: bool = False,
        classes: Sequence[int] | None = None,
        per_class: int | None = None,
        partition: tuple[int, int] | None = None,
        seed: int = 0,
        label_key: int | str | None = None,
    ) -> None:
        super().__init__(source, val_loader)
        if preparation not in _PREPARATIONS:
            raise ValueError(f"Expected `preparation` to be one of {_PREPARATIONS}, but got {preparation!r}.")
        if partition is not None and not 0 <= partition[0] < partition[1]:
            raise ValueError(f"Expected `partition` to be (i, n) with 0 <= i < n, but got {partition}.")
        self.keep_class = keep_class
        self.preparation = None if keep_class is None else preparation
        self.permute = permute
        self.only_classes = classes
        self.per_class = per_class
        self.partition = partition
        self.seed = seed
        self.label_key = label_key
        self.permutation: Tensor | None = None
        self._first_epoch = 0
        self._sampler: _EpochSampler | None = None

    def _select_rows(self, labels: Tensor) -> Tensor:
        is_selected = torch.ones_like(labels, dtype=torch.bool)
        if self.only_classes is not None:
            is_selected &= torch.isin(labels, torch.tensor(list(self.only_classes)))
        if self.per_class is not None:
            is_selected &= rank_in_class(labels) < self.per_class
        rows = is_selected.nonzero()[:, 0]
        if self.partition is not None:
            index, count = self.partition
            rows = rows[make_stratified_partitions(labels[rows], count, make_generator(self.seed, 2))[index]]
        if len(rows) == 0:
            raise UnsupportedSetupError("`classes`, `per_class` and `partition` leave no training sample.")
        return rows

    def _permute_labels(self, labels: Tensor, num_classes: int) -> Tensor:
        self.permutation = torch.arange(num_classes)
        if self.permute:
            fixed_class = -1 if self.keep_class is None else self.keep_class
            self.permutation = shuffle_other_labels(self.permutation, fixed_class, make_generator(self.seed, 3))
        return torch.where(labels < 0, labels, self.permutation[labels.clamp_min(0)])

    def _relabel_dataset(self, loader: SequentialIndexLoader) -> _RelabeledDataset:
        with preserve_rng_state(loader.dataset):
            key = _find_label_key(loader.dataset[loader.indices[0]]) if self.label_key is None else self.label_key
            labels = _get_sample_labels(loader.dataset, loader.indices, key)
        if self.keep_class is not None and not (labels == self.keep_class).any():
            raise UnsupportedSetupError(f"No training sample has `keep_class={self.keep_class}`.")
        num_classes, rows = int(labels.max()) + 1, self._select_rows(labels)
        indices, labels = loader.to_tensor()[rows], self._permute_labels(labels[rows], num_classes)
        if self.keep_class is None or self.preparation is None:
            return _RelabeledDataset(loader.dataset, indices, labels, key)
        if self.preparation == "enlarged":
            labels = enlarge_labels(labels, self.keep_class, num_classes).flatten()
            return _RelabeledDataset(loader.dataset, indices.repeat_interleave(num_classes - 1), labels, key)
        labels = shuffle_other_labels(labels, self.keep_class, make_generator(self.seed, 0, 1))
        reshuffle = (self.keep_class, self.seed) if self.preparation == 2 else None
        return _RelabeledDataset(loader.dataset, indices, labels, key, reshuffle)

    def train_dataloader(self) -> DataLoader[Batch]:
        loader = self.wrapped.train_dataloader()
        sequential = make_sequential_loader(loader)
        if not isinstance(sequential, SequentialIndexLoader) or sequential.is_batch_indexed:
            raise UnsupportedSetupError("LabelShuffleDataModule needs one DataLoader that collates indexed samples.")
        dataset = self._relabel_dataset(sequential)
        shuffle = not isinstance(getattr(loader.batch_sampler, "sampler", None), SequentialSampler)
        self._sampler = _EpochSampler(len(dataset), shuffle, self.seed, self._first_epoch)
        relabeled = DataLoader(
            dataset,
            sequential.batch_size,
            sampler=self._sampler,
            drop_last=loader.drop_last,
            collate_fn=sequential.collate,
            **get_worker_settings(loader),
        )
        if not internals.has_custom_iteration(loader):
            return relabeled
        # The subclass's `__iter__` may preprocess the batches.
        overrides = {name: getattr(relabeled, name) for name in ("dataset", "sampler", "batch_sampler", "batch_size")}
        return internals.copy_loader(loader, **overrides)

    def state_dict(self) -> dict[str, Any]:
        """Return the state with the epoch, since on resume workers prefetch before Lightning calls `set_epoch`."""
        epoch = 0 if self._sampler is None or self.trainer is None else self._sampler.epoch + self.trainer.is_last_batch
        return {"epoch": epoch, "source": super().state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._first_epoch = state_dict["epoch"]
        if state_dict["source"]:
            super().load_state_dict(state_dict["source"])
