"""One exact iteration over a dataset, and the extraction of a `FeatureSet` with it."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from lightning_ensemble.adapters.base import ModelAdapter
from lightning_ensemble.adapters.runtime import Runtime, fetch_first_batch
from lightning_ensemble.adapters.tensor_parallel import check_replicated_output
from lightning_ensemble.data.batches import Batch, clone_batch
from lightning_ensemble.data.sequential import SequentialIndexLoader, SequentialLoader, SequentialStreamLoader
from lightning_ensemble.features.feature_set import ROWS_PER_CHUNK, FeatureSet
from lightning_ensemble.features.store import FeatureStore, all_gather_shard, get_device_budget, make_shards
from lightning_ensemble.tasks import Task
from lightning_ensemble.utilities.distributed import DistributedContext, Shard
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.layers import to_full_tensor
from lightning_ensemble.utilities.seeding import make_generator, preserve_rng_state, seed_globals

# 64 MiB, the most that is ever read of a training set's logits.
_MAX_LOGITS = 2**24

# Maps a batch to tensors with one row per sample.
ReadColumns = Callable[[Batch], tuple[Tensor, ...]]


def select_fastest_batch_size(runtime: Runtime, adapter: ModelAdapter, loader: SequentialLoader) -> SequentialLoader:
    """Return `loader`, with larger batches if they are faster and give the same logits on every rank."""
    if runtime.is_sharded or (larger_loader := loader.optimize_batch_size(adapter.model)) is loader:
        return loader
    with runtime.use_eval_mode(), runtime.autocast():
        expected = adapter.forward_batch(runtime.prepare_batch(loader.get_first_batch())).output.logits.float()
        try:
            logits = adapter.forward_batch(runtime.prepare_batch(larger_loader.get_first_batch())).output.logits
            is_same = torch.allclose(logits[: len(expected)].float(), expected, rtol=1e-2, atol=1e-3)
        except Exception:
            # The model requires the loader's batch size or is out of memory. `loader` reads the same samples.
            is_same = False
    return larger_loader if all(runtime.ranks.gather(is_same)) else loader


def _iterate_in_lockstep(
    batches: Iterable[Batch], loader: SequentialLoader, runtime: Runtime
) -> Iterator[tuple[Batch, bool]]:
    """Yield `(batch, is_real)` equally often on all ranks. An exhausted rank repeats a batch.

    With sharded weights, each forward pass is a collective.
    """
    padding_batch = fetch_first_batch(loader, runtime.ranks)
    remaining = iter(batches)
    while True:
        batch = next(remaining, None)
        prepared = runtime.prepare_batch(clone_batch(padding_batch) if batch is None else batch)
        if all(runtime.ranks.gather(batch is None)):
            return
        yield prepared, batch is not None


def map_batches_sharded(
    runtime: Runtime,
    loader: SequentialLoader,
    read: ReadColumns,
    description: str,
    seed: int = 0,
    create_store: Callable[[int], FeatureStore] = lambda column_index: FeatureStore(),
) -> list[Shard]:
    """Run `read` on each batch, and return one `Shard` per column, in order, on the rank that read it."""
    ranks = runtime.ranks
    stores: list[FeatureStore] = []
    with runtime.run_evaluation(), preserve_rng_state(loader.dataset, loader.loader):
        # Hooks and steps may draw random numbers too, on any device.
        seed_globals(seed)
        batches = runtime.track_progress(loader.iterate_batches(ranks, seed), description, loader.count_batches(ranks))
        if runtime.is_sharded:
            prepared = _iterate_in_lockstep(batches, loader, runtime)
        else:
            prepared = ((runtime.prepare_batch(batch), True) for batch in batches)
        for batch, is_real in prepared:
            results = read(batch)
            stores = stores or list(map(create_store, range(len(results))))
            for store, rows in zip(stores, results, strict=True):
                store.append(to_full_tensor(rows if is_real and ranks.is_group_leader else rows[:0]))
        columns = [store.to_tensor() for store in stores]
    return make_shards(columns, ranks, drop_repeats=isinstance(loader, SequentialStreamLoader))


def map_batches_gathered(
    runtime: Runtime, loader: SequentialLoader, read: ReadColumns, description: str
) -> list[Tensor]:
    """Run `read` on each batch, and return each column for all samples, in order, on the CPU of every rank."""
    return [all_gather_shard(shard, runtime.ranks) for shard in map_batches_sharded(runtime, loader, read, description)]


@dataclass(frozen=True)
class SampleOrigins:
    """Identifies the sample behind each row of an evaluation.

    Attributes:
        indices: The `(rows,)` indices into `loader.dataset` or, without a loader, into the sequence of evaluated rows.
        loader: None for a stream, and for a collate function that changes the number of rows.
        owners: The DataModule and the model, which may hold the samples' names, raw cells or tokenizer.
    """

    indices: Tensor
    loader: SequentialIndexLoader | None
    owners: tuple[object, ...]

    def select_rows(self, rows: Tensor) -> Self:
        """Return the origins of `rows`, which is a mask or indices."""
        return replace(self, indices=self.indices[rows])


def map_labeled_batches(
    runtime: Runtime, task: Task, loader: SequentialLoader, read: ReadColumns
) -> tuple[list[Tensor], SampleOrigins]:
    """Return the columns of `map_batches_gathered` for the labeled samples, and the origins of those samples.

    The last column must be the labels.
    """
    columns = map_batches_gathered(runtime, loader, read, "Evaluating")
    is_labeled = task.is_labeled(columns[-1])
    if not is_labeled.any():
        raise UnsupportedSetupError("Expected at least one sample whose label is a class of the model, but found none.")
    origins = SampleOrigins(torch.arange(len(is_labeled)), None, (runtime.datamodule, runtime.model))
    if isinstance(loader, SequentialIndexLoader) and len(loader.indices) == len(is_labeled):
        origins = replace(origins, indices=loader.to_tensor(), loader=loader)
    return [column[is_labeled] for column in columns], origins.select_rows(is_labeled)


def check_finite(tensor: Tensor, masked: Tensor | None = None) -> None:
    """Raise `ValueError` if `tensor` contains NaN or infinity outside `masked`."""
    for start in range(0, len(tensor), ROWS_PER_CHUNK):
        rows = slice(start, start + ROWS_PER_CHUNK)
        chunk = tensor[rows] if masked is None else tensor[rows].masked_fill(masked[rows], 0)
        # A sum is finite only if every term is.
        if not chunk.float().sum().isfinite():
            raise ValueError(
                "The model gives non-finite features or logits. Look for NaN in the data, or a run that diverged."
            )


class _LogitSampler:
    """Randomly selects the samples whose logits are stored, independently of the rank count. A stream stores all."""

    def __init__(self, loader: SequentialLoader, ranks: DistributedContext, max_rows: float) -> None:
        self.is_selected: Tensor | None = None
        if isinstance(loader, SequentialIndexLoader) and (sample_count := len(loader.indices)) > max_rows:
            self.is_selected = torch.randperm(sample_count, generator=make_generator(0)) < max_rows
            batch_starts = ranks.data_parallel.select_local_items(range(0, sample_count, loader.batch_size))
            self.next_index = next(iter(batch_starts), 0)

    def select_next_rows(self, logits: Tensor, masked: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the selected rows of `logits` and `masked` for this rank's next batch, and a `(batch,)` mask."""
        if self.is_selected is None:
            return logits, masked, torch.ones(len(logits), dtype=torch.bool)
        # A collate function may return more rows than it receives samples.
        is_selected = self.is_selected[(self.next_index + torch.arange(len(logits))) % len(self.is_selected)]
        self.next_index += len(logits)
        rows = is_selected.nonzero()[:, 0].to(logits.device)
        return logits.index_select(0, rows), masked.index_select(0, rows), is_selected


def extract_features(
    runtime: Runtime,
    adapter: ModelAdapter,
    loader: SequentialLoader,
    description: str,
    seed: int = 0,
    cache_dir: str | None = None,
    is_compact: bool = False,
    exact_layers: Collection[str] = (),
) -> FeatureSet:
    """Run each sample of `loader` through the model once, and return the features, logits and labels.

    Args:
        runtime: The execution context.
        adapter: Runs `runtime.model` or one of its members. Its spec names the layers to capture.
        loader: The samples.
        description: The label of the progress bar.
        seed: The seed of any random augmentation.
        cache_dir: The directory in which a large cache is memory-mapped.
        is_compact: Whether to store the inner layers in bfloat16, whose rounding error is far below the probes' noise.
            With many samples and classes, only a random subset of the logits is then stored.
        exact_layers: The names of the inner layers that keep their precision even with `is_compact`.
    """
    task, names, ranks = adapter.spec.task, adapter.spec.layer_names, runtime.ranks
    loader = select_fastest_batch_size(runtime, adapter, loader)
    sampler = _LogitSampler(
        loader, ranks, max(_MAX_LOGITS // task.num_outputs, ROWS_PER_CHUNK) if is_compact else math.inf
    )
    compact_names = set(names) - set(exact_layers) if is_compact else set()
    is_first_batch = True

    def read(batch: Batch) -> tuple[Tensor, ...]:
        nonlocal is_first_batch
        output, labels = adapter.forward_batch(batch)
        if missing := [name for name in names if name not in output.layers]:
            raise UnsupportedSetupError(f"For some batches, the layers {missing} do not run once before the head.")
        if is_first_batch:
            check_replicated_output(output, ranks)
            is_first_batch = False
        inner = (output.layers[name].bfloat16() if name in compact_names else output.layers[name] for name in names[1:])
        is_correct = task.is_correct(task.to_logits(output.logits), labels)
        return output.head_input, *inner, labels, is_correct, *sampler.select_next_rows(output.logits, output.masks)

    def create_store(column_index: int) -> FeatureStore:
        is_layer = column_index < len(names)
        return FeatureStore(cache_dir, get_device_budget(runtime.device) // len(names) if is_layer else 0)

    shards = map_batches_sharded(runtime, loader, read, description, seed, create_store)
    layers = dict(zip(names, shards, strict=False))
    labels, is_correct, logits, masked, has_logits = (
        all_gather_shard(shard, ranks, cache_dir) for shard in shards[len(names) :]
    )
    task.validate_labels(labels)
    with ranks.synchronize_errors():
        check_finite(logits, masked)
        for features in layers.values():
            check_finite(features.local)
    sample_ids = None
    if isinstance(loader, SequentialIndexLoader) and len(loader.indices) == len(labels):
        sample_ids = loader.to_tensor()
    return FeatureSet(layers, logits, masked, labels, sample_ids, task, is_correct, has_logits.nonzero()[:, 0])
