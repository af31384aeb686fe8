"""Inspecting and rebuilding a user's DataLoader: its settings, its sampler's draws, and the indices of its batches."""

import copy
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, Protocol, Self, TypeGuard

import torch
from torch import Tensor, nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)

from lightning_ensemble.data.batches import Batch, Collate
from lightning_ensemble.utilities import internals
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.internals import is_instance_by_name
from lightning_ensemble.utilities.seeding import iterate_reachable, preserve_rng_state, seed_globals

_WORKER_SETTINGS = ("num_workers", "persistent_workers", "worker_init_fn", "multiprocessing_context", "generator")
_PREFETCH_SETTINGS = ("pin_memory", "prefetch_factor", "timeout")

# Sampling stops after this many draws per known index yield no new index. About 1 in 20,000 is then still missing.
_MAX_REPEATED_DRAWS = 10
# An epoch is assumed to be infinite, and is truncated, at this multiple of the dataset size.
_MAX_EPOCH_FACTOR = 20
# Exact weights are converted to this many draws per sample, so that any difference between classes is significant.
_DRAWS_FOR_EXACT_WEIGHTS = 10_000


class MapDataset(Protocol):
    """A map-style dataset with `__len__`, which PyTorch's `Dataset` does not guarantee."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Any: ...


def collate_identity(batch: Batch) -> Batch:
    """Return `batch` unchanged, for a dataset that returns collated batches."""
    return batch


def is_indexable(loader: object) -> TypeGuard[DataLoader[Batch]]:
    """Return whether `loader` draws batches of indices from a map-style dataset."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    sampler = internals.unwrap_distributed_sampler(loader.sampler)
    return loader.batch_sampler is not None or isinstance(sampler, BatchSampler)


def is_plain_dataset(dataset: Dataset | MapDataset, collate: Collate) -> bool:
    """Return whether batches are rows of a `TensorDataset` with default collation, so that no user code runs."""
    if type(dataset) is Subset:
        return is_plain_dataset(dataset.dataset, collate)
    return type(dataset) is TensorDataset and collate is default_collate


def fetch_batch(dataset: Any, indices: Sequence[int], collate: Collate) -> Batch:
    """Return the collated batch at `indices`. A plain `TensorDataset` is indexed once per tensor."""
    while type(dataset) is Subset:
        dataset, indices = dataset.dataset, [int(dataset.indices[index]) for index in indices]
    if is_plain_dataset(dataset, collate):
        index_tensor = torch.as_tensor(indices)
        return [tensor.index_select(0, index_tensor.to(tensor.device)) for tensor in dataset.tensors]
    get_items = getattr(dataset, "__getitems__", None)
    return collate(get_items(list(indices)) if get_items else [dataset[index] for index in indices])


def get_worker_settings(loader: DataLoader[Batch]) -> dict[str, Any]:
    """Return the DataLoader arguments that reproduce the worker configuration of `loader`."""
    return {name: getattr(loader, name) for name in _WORKER_SETTINGS + _PREFETCH_SETTINGS}


def get_sampling_settings(loader: DataLoader[Batch]) -> dict[str, Any]:
    """Return the DataLoader arguments that reproduce the sampling of `loader`."""
    is_default_batch_sampler = type(loader.batch_sampler) is BatchSampler and loader.batch_size is not None
    if loader.batch_sampler is not None and not is_default_batch_sampler:
        return {"batch_sampler": loader.batch_sampler}
    return {"sampler": loader.sampler, "batch_size": loader.batch_size, "drop_last": loader.drop_last}


class Draws(NamedTuple):
    """The sorted `indices` that can be drawn, and their `counts` over several epochs, or None if uniform."""

    indices: Sequence[int]
    counts: Tensor | None = None

    @classmethod
    def from_counts(cls, counts: Counter[int]) -> Self:
        indices = sorted(counts)
        is_uniform = len(set(counts.values())) <= 1
        return cls(indices, None if is_uniform else torch.tensor([float(counts[index]) for index in indices]))

    def to_counter(self) -> Counter[int]:
        """Return the draw count of each index, rounded to an integer of at least 1."""
        counts = [1] * len(self.indices) if self.counts is None else self.counts.round().long().clamp_min(1).tolist()
        return Counter(dict(zip(self.indices, counts, strict=True)))


def _copy_sampler[AnySampler](sampler: AnySampler) -> AnySampler:
    """Copy `sampler`, so that shuffling its lists and advancing its generators does not affect the original."""
    shared = {
        id(item): item
        for item in iterate_reachable(sampler)
        if isinstance(item, Dataset | nn.Module | Iterator)
        or is_instance_by_name(item, "Trainer", "LightningDataModule")
    }
    shared.pop(id(sampler), None)
    try:
        return copy.deepcopy(sampler, shared)
    except (TypeError, RuntimeError):
        # The sampler holds an object that cannot be deep-copied, such as an open file or a process group.
        return copy.copy(sampler)


def _draw_epoch(sampler: Iterable[int | Sequence[int] | Tensor], epoch: int, size: int) -> list[int]:
    for owner in (sampler, getattr(sampler, "sampler", None)):
        if owner is not None and hasattr(owner, "set_epoch"):
            owner.set_epoch(epoch)
    indices = (index for item in sampler for index in _to_index_list(item))
    return [int(index) for index in islice(indices, _MAX_EPOCH_FACTOR * size)]


def _to_index_list(indices: int | Sequence[int] | Tensor) -> Sequence[int]:
    if isinstance(indices, list | tuple):
        return indices
    if isinstance(indices, int):
        return [indices]
    return torch.as_tensor(indices).flatten().tolist()


def _count_draws(sampler: Iterable[int | Sequence[int] | Tensor], size: int) -> Counter[int]:
    """Count draws over many epochs, since one epoch with replacement misses over a third of the samples."""
    counts = Counter(_draw_epoch(sampler, 0, size))
    if Counter(_draw_epoch(sampler, 1, size)) == counts:
        return counts
    epoch, repeated_draws = 2, 0
    while repeated_draws < _MAX_REPEATED_DRAWS * len(counts) and (indices := _draw_epoch(sampler, epoch, size)):
        known_count = len(counts)
        counts.update(indices)
        epoch += 1
        repeated_draws = repeated_draws + len(indices) if len(counts) == known_count else 0
    return counts


def measure_draws(sampler: Any, size: int) -> Draws:
    """Return the indices that `sampler` can draw from a dataset of `size` samples, and their frequencies.

    Indices that training cannot draw are omitted. They may be validation or test samples of the same dataset.
    """
    sampler = internals.unwrap_distributed_sampler(sampler)
    if type(sampler) is BatchSampler:
        return measure_draws(sampler.sampler, size)
    if type(sampler).__iter__ is DistributedSampler.__iter__:
        return Draws(range(min(size, len(sampler.dataset))))
    if type(sampler) in (RandomSampler, SequentialSampler):
        return Draws(range(len(sampler.data_source)))
    if type(sampler).__iter__ is WeightedRandomSampler.__iter__:
        indices = sampler.weights.nonzero().flatten()
        if sampler.replacement:
            weights = sampler.weights[indices].cpu()
            return Draws(indices.tolist(), (weights / weights.mean() * _DRAWS_FOR_EXACT_WEIGHTS).float())
    with preserve_rng_state(sampler):
        seed_globals(0)
        return Draws.from_counts(_count_draws(_copy_sampler(sampler), size))


def get_batch_size(sampler: Any) -> int:
    """Return the number of indices per batch of a batch sampler."""
    if size := getattr(sampler, "batch_size", None):
        return size
    with preserve_rng_state(sampler):
        seed_globals(0)
        return max(1, len(next(iter(_copy_sampler(sampler)), ())))


class IndexedBatch(NamedTuple):
    """A user's batch, with the `(batch,)` dataset indices of its samples."""

    batch: Batch
    indices: Tensor


class IndexedDataset(Dataset[IndexedBatch]):
    """Collates samples with the user's collate function, and returns each batch with its sample indices."""

    def __init__(self, dataset: MapDataset, collate: Collate) -> None:
        self.dataset = dataset
        self.collate = collate

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, indices: Sequence[int]) -> IndexedBatch:
        return IndexedBatch(fetch_batch(self.dataset, indices, self.collate), torch.as_tensor(indices))

    def __getitem__(self, indices: Sequence[int]) -> IndexedBatch:
        """Return one batch, for a loader whose sampler yields lists of indices."""
        return IndexedBatch(self.collate(self.dataset[indices]), torch.as_tensor(indices))


class _RecordingSampler:
    """A sampler wrapper that appends each list of indices that it yields to `recorded`."""

    def __init__(self, sampler: Any, recorded: deque[Sequence[int]]) -> None:
        self.original, self.recorded = sampler, recorded

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self).get("original"), name)

    def __len__(self) -> int:
        return len(self.original)

    def __iter__(self) -> Iterator[Sequence[int]]:
        for indices in self.original:
            self.recorded.append(indices)
            yield indices


class IndexedLoader(DataLoader[Batch]):
    """Wraps a DataLoader subclass whose `__iter__` needs the original batches, and adds the indices afterward."""

    def __init__(self, dataset: Dataset, original: DataLoader[Batch], **settings: Any) -> None:
        super().__init__(dataset, **settings)
        self.original = original

    def __len__(self) -> int:
        return len(self._copy_sampling(deque(), num_workers=0, timeout=0))

    def _copy_sampling(self, recorded: deque[Sequence[int]], **settings: object) -> DataLoader[Batch]:
        """Copy the original loader with this loader's sampler, which Lightning may have made distributed."""
        name = "sampler" if self.batch_sampler is None else "batch_sampler"
        return internals.copy_loader(
            self.original, **{name: _RecordingSampler(getattr(self, name), recorded)}, **settings
        )

    def __iter__(self) -> Iterator[IndexedBatch]:  # type: ignore[override]
        recorded: deque[Sequence[int]] = deque()
        for batch in self._copy_sampling(recorded):
            if not recorded:
                raise UnsupportedSetupError(
                    f"{type(self.original).__name__} does not take each batch from its batch sampler, so the samples "
                    "have no indices. Build the batches in the dataset or a collate function."
                )
            yield IndexedBatch(batch, torch.as_tensor(recorded.popleft()))
