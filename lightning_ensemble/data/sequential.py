"""Sequential loaders, which read each sample of a user's loader exactly once without modifying that loader."""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from lightning_ensemble.data.batches import Batch, find_tensors
from lightning_ensemble.data.loaders import (
    Draws,
    IndexedDataset,
    IndexedLoader,
    collate_identity,
    fetch_batch,
    get_batch_size,
    get_worker_settings,
    is_indexable,
    is_plain_dataset,
    measure_draws,
)
from lightning_ensemble.utilities import internals
from lightning_ensemble.utilities.distributed import SINGLE_PROCESS, DistributedContext
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.layers import has_weight_matrix
from lightning_ensemble.utilities.seeding import get_global_rng_state, preserve_rng_state, seed_globals

# A sample's seed is `seed * _SEED_STRIDE + index`. This prime, near 2**32 divided by the golden ratio, keeps the seed
# ranges of successive passes far apart.
_SEED_STRIDE = 0x9E3779B1
# The parameter limit of a small model, its maximum batch size in feature extraction, and the minimum batch count.
_MAX_SMALL_MODEL_WEIGHTS, _MAX_SMALL_MODEL_BATCH_SIZE, _MIN_BATCHES = 2**22, 512, 16

# The attribute names under which datasets store their transforms.
_TRANSFORM_ATTRIBUTES = ("transform", "transforms", "augment")


class _SeededBatches(Dataset[Batch]):
    """Batches of the indices in `chunks`, in which random augmentation depends only on `seed` and the sample index."""

    def __init__(self, loader: "SequentialIndexLoader", chunks: Sequence[Sequence[int]], seed: int) -> None:
        self.dataset, self.collate, self.is_batch_indexed = loader.dataset, loader.collate, loader.is_batch_indexed
        self.chunks = chunks
        self.offset = seed * _SEED_STRIDE
        self.is_random = False

    def __len__(self) -> int:
        return len(self.chunks)

    def __getitem__(self, batch_index: int) -> Batch:
        indices = self.chunks[batch_index]
        if self.is_batch_indexed:
            seed_globals(self.offset + indices[0])
            return self.collate(self.dataset[list(indices)])
        if is_plain_dataset(self.dataset, self.collate):
            return fetch_batch(self.dataset, indices, self.collate)
        # Seeding costs more than loading a small sample, so it starts only after the dataset has used an RNG.
        if not self.is_random:
            rng_state = get_global_rng_state()
            batch = fetch_batch(self.dataset, indices, self.collate)
            if get_global_rng_state() == rng_state:
                return batch
            self.is_random = True
        samples = []
        for index in indices:
            seed_globals(self.offset + index)
            samples.append(self.dataset[index])
        return self.collate(samples)


class _ListSampler:
    """A sampler that yields `items`, and records in `was_read` whether the loader iterated over it."""

    def __init__(self, items: Sequence[int | list[int]]) -> None:
        self.items, self.was_read = items, False
        # Loaders that repeat their batch sampler indefinitely take their length from this attribute.
        self.sampler = items

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[int | list[int]]:
        self.was_read = True
        return iter(self.items)


class SequentialIndexLoader:
    """Reads a map-style dataset in index order."""

    def __init__(self, loader: DataLoader[Batch]) -> None:
        self.loader = loader
        # The user's loader, if `IndexedDataModule` has wrapped it.
        self.original = loader.original if isinstance(loader, IndexedLoader) else loader
        self.dataset: Any = self.original.dataset
        self.collate = self.original.collate_fn
        if isinstance(self.dataset, IndexedDataset):
            self.dataset, self.collate = self.dataset.dataset, self.dataset.collate
        # Whether `sampler` yields lists of indices, which the dataset accepts.
        self.is_batch_indexed = loader.batch_sampler is None
        sampler = (
            internals.unwrap_distributed_sampler(loader.sampler) if self.is_batch_indexed else loader.batch_sampler
        )
        self.draws = measure_draws(sampler, len(self.dataset))
        self.batch_size = get_batch_size(sampler)

    @property
    def indices(self) -> Sequence[int]:
        """The sorted dataset indices that the loader can draw."""
        return self.draws.indices

    def end_stream_after(self, batches: float) -> None:
        """Do nothing: a map-style dataset is read in full, even if one epoch draws only a subset."""

    def limit_batches(self, batches: int) -> None:
        """Keep only the samples of the first `batches` batches."""
        self.draws = Draws(self.indices[: batches * self.batch_size])

    def select_subset(self, rows: Tensor) -> Self:
        """Return a copy that reads only the samples at `rows`, which index `self.indices`."""
        subset = copy.copy(self)
        subset.draws = Draws(self.to_tensor()[rows].tolist())
        return subset

    def optimize_batch_size(self, model: nn.Module) -> Self:
        """Return a copy with a larger batch size for a small dense model on 2-D tensor data, or else this loader.

        In that case Python overhead dominates the time per batch, and the activations are always small.
        """
        is_small = sum(weight.numel() for weight in model.parameters()) <= _MAX_SMALL_MODEL_WEIGHTS
        if not (is_small and self.indices and is_plain_dataset(self.dataset, self.collate)) or self.is_batch_indexed:
            return self
        inputs = fetch_batch(self.dataset, self.indices[:1], self.collate)[0]
        is_dense = all(isinstance(layer, nn.Linear) or not has_weight_matrix(layer) for layer in model.modules())
        if not (is_dense and inputs.ndim == 2) or internals.has_custom_iteration(self.original):
            return self
        enlarged = copy.copy(self)
        enlarged.batch_size = min(_MAX_SMALL_MODEL_BATCH_SIZE, len(self.indices) // _MIN_BATCHES)
        return enlarged if enlarged.batch_size >= 2 * self.batch_size else self

    def synchronize_ranks(self, ranks: DistributedContext) -> None:
        """Merge the draws of all ranks, since a custom sampler may give each rank a shard. Use rank 0's batch size."""
        rank_draws = ranks.gather(self.draws)
        if any(draws.indices != self.indices for draws in rank_draws):
            self.draws = Draws.from_counts(sum((draws.to_counter() for draws in rank_draws), Counter()))
        else:
            self.draws = rank_draws[0]
        self.batch_size = ranks.gather(self.batch_size)[0]

    def get_batch_indices(self, ranks: DistributedContext) -> list[Sequence[int]]:
        """Return the dataset indices of each batch that this rank reads."""
        starts = ranks.data_parallel.select_local_items(range(0, len(self.indices), self.batch_size))
        return [self.indices[start : start + self.batch_size] for start in starts]

    def count_batches(self, ranks: DistributedContext) -> int | None:
        """Return the number of batches that this rank reads."""
        return len(self.get_batch_indices(ranks))

    def iterate_batches(self, ranks: DistributedContext, seed: int = 0) -> Iterable[Batch]:
        """Return this rank's batches in index order. `seed` determines any random augmentation."""
        return self._load_batches(self.get_batch_indices(ranks), seed)

    def collate_indices(self, indices: Sequence[int], seed: int = 0) -> Batch:
        """Return one collated batch of the samples at the dataset `indices`."""
        return next(iter(self._load_batches([indices], seed)))

    def _load_batches(self, chunks: Sequence[Sequence[int]], seed: int) -> Iterable[Batch]:
        if internals.has_custom_iteration(self.original):
            seed_globals(seed)
            return islice(_make_index_loader(self.original, chunks), len(chunks))
        batches = _SeededBatches(self, chunks, seed)
        if self.loader.num_workers == 0 or len(batches) <= 1:
            return map(batches.__getitem__, range(len(batches)))
        settings = get_worker_settings(self.loader)
        settings.update(generator=_make_loader_generator(), persistent_workers=False)
        return DataLoader(batches, None, collate_fn=collate_identity, **settings)

    def to_tensor(self) -> Tensor:
        """Return `indices` as a `(samples,)` tensor."""
        return torch.as_tensor(self.indices, dtype=torch.long)

    def get_first_batch(self) -> Batch | None:
        """Return the first batch, or None if there are no samples."""
        return self.collate_indices(self.indices[: self.batch_size]) if self.indices else None


class SequentialStreamLoader:
    """Reads an iterable dataset, or any other collection of batches, in its iteration order."""

    def __init__(self, loader: Iterable[Batch]) -> None:
        self.loader = loader
        self.dataset = getattr(loader, "dataset", loader)
        self.max_batches: int | None = None
        if isinstance(loader, Iterator):
            raise UnsupportedSetupError("The data can be read only once. Pass a DataLoader, not an iterator.")

    def end_stream_after(self, batches: float) -> None:
        """Limit reading to `batches` batches. Infinity means no limit."""
        self.max_batches = int(batches) if math.isfinite(batches) else None

    limit_batches = end_stream_after

    def optimize_batch_size(self, model: nn.Module) -> Self:
        """Return this loader unchanged, since a stream determines its batch size."""
        return self

    def synchronize_ranks(self, ranks: DistributedContext) -> None:
        """Do nothing, since a stream is responsible for its own sharding across ranks."""

    def count_batches(self, ranks: DistributedContext) -> int | None:
        """Return the maximum number of batches, or None if there is no limit."""
        return self.max_batches

    def iterate_batches(self, ranks: DistributedContext, seed: int = 0) -> Iterable[Batch]:
        """Read the stream from the start, including an incomplete last batch. This seeds the global RNGs."""
        loader = self.loader
        seed_globals(seed)
        if isinstance(loader, DataLoader):
            settings: dict[str, Any] = {"dataset": copy.copy(loader.dataset), "generator": _make_loader_generator()}
            if isinstance(loader.dataset, IterableDataset):
                settings["drop_last"] = False
            elif loader.batch_sampler is None:
                settings["sampler"] = measure_draws(loader.sampler, len(settings["dataset"])).indices
            loader = internals.copy_loader(loader, **settings)
        return islice(loader, self.max_batches)

    def get_first_batch(self) -> Batch | None:
        """Return the first batch, or None if this rank has no batches."""
        return next(iter(self.iterate_batches(SINGLE_PROCESS)), None)


SequentialLoader = SequentialIndexLoader | SequentialStreamLoader


def _make_loader_generator() -> torch.Generator:
    """Return a generator for a copy of a loader, which must not advance the user's generator or the global one."""
    return torch.Generator().manual_seed(0)


def _make_index_loader(loader: DataLoader[Batch], chunks: Sequence[Sequence[int]]) -> DataLoader[Batch]:
    """Return a copy of `loader`, of the same class, that reads the batches of indices in `chunks`."""
    batch_sampler = _ListSampler([list(chunk) for chunk in chunks])
    settings: dict[str, object] = {"sampler": batch_sampler, "generator": _make_loader_generator()}
    if loader.batch_sampler is not None:
        settings.update(
            batch_sampler=batch_sampler, sampler=_ListSampler([index for chunk in chunks for index in chunk])
        )
    if len(chunks) <= 1:
        settings.update(num_workers=0, timeout=0)
    return internals.copy_loader(loader, drop_last=False, **settings)


def _uses_sampler(loader: DataLoader[Batch]) -> bool:
    """Return False for a subclass that ignores its sampler, and can therefore be read only as a stream."""
    if isinstance(loader, IndexedLoader) or not internals.has_custom_iteration(loader) or not len(loader.dataset):  # type: ignore[arg-type]
        return True
    with preserve_rng_state(loader.dataset, loader):
        probe = _make_index_loader(loader, [[0] * (loader.batch_size or 1)])
        next(iter(probe), None)
    return any(getattr(sampler, "was_read", False) for sampler in (probe.sampler, probe.batch_sampler))


def make_sequential_loader(loader: Iterable[Batch]) -> SequentialLoader:
    """Wrap `loader` in a `SequentialIndexLoader` if it supports indexing, or else a `SequentialStreamLoader`."""
    if is_indexable(loader) and _uses_sampler(loader):
        return SequentialIndexLoader(loader)
    return SequentialStreamLoader(loader)


def get_first_non_null(batches: Iterable[Batch]) -> Batch:
    """Return the first of `batches` that is not None, or None."""
    return next((batch for batch in batches if batch is not None), None)


def broadcast_batches(loader: SequentialLoader, ranks: DistributedContext) -> Iterator[Batch]:
    """Yield the same batches on every rank, each from the lowest rank whose loader is not exhausted."""
    remaining = iter(loader.iterate_batches(SINGLE_PROCESS))
    while (batch := get_first_non_null(ranks.gather(next(remaining, None)))) is not None:
        yield batch


def to_loader_list(loaders: Any) -> list[Iterable[Batch]]:
    """Convert one or several loaders, in any Lightning format, to a list. A list of batches is one loader."""
    if loaders is None:
        return []
    items = getattr(loaders, "flattened", loaders)
    items = list(items.values()) if isinstance(items, dict) else items
    is_loader_list = isinstance(items, list | tuple) and all(isinstance(item, DataLoader) for item in items)
    return list(items) if is_loader_list else [loaders]


def is_augmented(loader: SequentialLoader) -> bool:
    """Return whether the first batch differs between two seeds. This cannot be tested for a stream, which is False."""
    if not isinstance(loader, SequentialIndexLoader):
        return False
    with preserve_rng_state(loader.dataset, loader.loader):
        batches = [find_tensors(loader.collate_indices(loader.indices[: loader.batch_size], seed)) for seed in (0, 1)]
    pairs = zip(batches[0].values(), batches[1].values(), strict=False)
    return not all(old.shape == new.shape and torch.allclose(old, new, equal_nan=True) for old, new in pairs)


def _copy_with_transforms(dataset: Any, source: Any) -> Any:
    duplicate = copy.copy(dataset)
    if isinstance(dataset, Subset):
        duplicate.dataset = _copy_with_transforms(dataset.dataset, source)
        return duplicate
    while isinstance(source, Subset):
        source = source.dataset
    if type(source) is type(dataset) and hasattr(source, "__dict__"):
        vars(duplicate).update({name: vars(source)[name] for name in _TRANSFORM_ATTRIBUTES if name in vars(source)})
    return duplicate


def remove_augmentation(train: SequentialLoader, held_out: SequentialLoader | None) -> SequentialLoader:
    """Return a copy of `train` with the transforms of `held_out`, if `train` is augmented and the dataset types match.

    The user's dataset is not modified.
    """
    if held_out is None or not isinstance(train, SequentialIndexLoader) or not is_augmented(train):
        return train
    unaugmented = copy.copy(train)
    unaugmented.dataset = _copy_with_transforms(train.dataset, held_out.dataset)
    return unaugmented
