"""Creation of a verified `ModelAdapter` for a model and a loader."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor, nn

from lightning_ensemble.adapters import load_adapter
from lightning_ensemble.adapters.base import ModelAdapter
from lightning_ensemble.adapters.explicit_setup import create_explicit_adapter
from lightning_ensemble.adapters.runtime import Runtime, TrainerRuntime, is_sharded
from lightning_ensemble.adapters.spec import ModelSpec
from lightning_ensemble.adapters.tensor_parallel import (
    check_gathered_model,
    check_replicated_output,
    check_unsharded_head,
)
from lightning_ensemble.adapters.tracing.adapter import trace_model
from lightning_ensemble.data.batches import Batch, ReadBatch, clone_batch
from lightning_ensemble.data.sequential import (
    SequentialIndexLoader,
    SequentialLoader,
    broadcast_batches,
    make_sequential_loader,
    to_loader_list,
)
from lightning_ensemble.tasks import TaskType, create_task, get_task_class
from lightning_ensemble.tasks.multilabel import is_multilabel_target
from lightning_ensemble.utilities.distributed import DistributedContext
from lightning_ensemble.utilities.layers import gather_full_model
from lightning_ensemble.utilities.seeding import make_generator, preserve_rng_state

# A stream may be infinite.
_MAX_STREAM_BATCHES = 1000


@dataclass(frozen=True)
class AdapterOptions:
    """What the user has stated about a model. The rest is inferred from a trace. With all three, nothing is traced."""

    head: str | None = None
    read_batch: ReadBatch | None = None
    task: TaskType | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.head, str | None):
            raise TypeError(f"Expected `head` to be the name of a module, but got a {type(self.head).__name__}.")
        if self.task is not None:
            get_task_class(self.task)


def get_declared_multilabel(model: nn.Module) -> bool | None:
    """Return the model's `multi_label` attribute if it is a bool, otherwise None."""
    declared = getattr(model, "multi_label", None)
    return declared if isinstance(declared, bool) else None


def _iterate_search_batches(loader: SequentialLoader, ranks: DistributedContext) -> Iterable[Batch]:
    """Return the same batches on every rank, shuffled if the loader is indexable, since the data may be sorted."""
    if not isinstance(loader, SequentialIndexLoader):
        return islice(broadcast_batches(loader, ranks), _MAX_STREAM_BATCHES)
    order = torch.randperm(len(loader.indices), generator=make_generator(0))
    return loader.select_subset(order).iterate_batches(DistributedContext())


def has_multilabel_targets(
    runtime: Runtime, loader: SequentialLoader, read_target: Callable[[Batch], Tensor], may_be_soft: bool
) -> bool:
    """Return whether the `(rows, outputs)` targets of `loader` are multi-label, and not one-hot.

    Batches are read until one is conclusive. `may_be_soft` is as in `is_multilabel_target`.
    """
    batch_count = 0
    with runtime.use_eval_mode(), preserve_rng_state(loader.dataset, loader.loader), runtime.autocast():
        for batch in _iterate_search_batches(loader, runtime.ranks):
            local_result = is_multilabel_target(read_target(runtime.prepare_batch(batch)), may_be_soft)
            # A collate function may be random, and then gives each rank different targets.
            if (is_multilabel := runtime.ranks.gather(local_result)[0]) is not None:
                return is_multilabel
            batch_count += 1
    # With a sigmoid loss, multi-label is the interpretation that no later row of the stream can contradict.
    return may_be_soft and not isinstance(loader, SequentialIndexLoader) and batch_count == _MAX_STREAM_BATCHES


def _trace_batches(
    runtime: Runtime, loader: SequentialLoader, trace: Callable[..., ModelAdapter], task: TaskType | None
) -> ModelAdapter:
    """Call `trace`, and give its adapter `task` or else the task that the model and its targets imply."""
    if task is not None:
        adapter = trace(may_be_multilabel=not get_task_class(task).has_exclusive_classes)
        return adapter.with_spec(replace(adapter.spec, task=create_task(task, adapter.spec.num_outputs)))
    declared_multilabel = get_declared_multilabel(runtime.model)
    adapter = trace(may_be_multilabel=declared_multilabel is not False)
    if declared_multilabel is not None or adapter.spec.task.has_exclusive_classes:
        return adapter
    is_multilabel = has_multilabel_targets(runtime, loader, adapter.read_target, adapter.spec.transform.is_one_vs_rest)
    return adapter if is_multilabel else trace()


def _verify_adapter(runtime: Runtime, adapter: ModelAdapter, batch: Batch) -> None:
    output, labels = adapter.forward_batch(clone_batch(batch))
    check_replicated_output(output, runtime.ranks)
    adapter.spec.task.validate_labels(labels)


def create_adapter(
    runtime: Runtime,
    model: nn.Module,
    loader: SequentialLoader,
    options: AdapterOptions,
    allows_unknown_classes: bool = False,
) -> ModelAdapter:
    """Return an adapter for `model`, which is `runtime.model` or one of its members, and the batches of `loader`."""
    batch = runtime.get_example_batch(loader)
    head, read_batch, task = options.head, options.read_batch, options.task

    def build_adapter() -> ModelAdapter:
        if head is not None and read_batch is not None and task is not None:
            return create_explicit_adapter(model, batch, head, read_batch, task, runtime.invoke)
        trace = partial(
            trace_model, model, batch, head, read_batch, runtime.invoke, allows_unknown_classes=allows_unknown_classes
        )
        return _trace_batches(runtime, loader, trace, task)

    with runtime.run_evaluation():
        adapter = check_unsharded_head(model, runtime.ranks, build_adapter)
        adapter = replace(adapter, stops_early=not runtime.is_sharded, allows_unknown_classes=allows_unknown_classes)
        _verify_adapter(runtime, adapter, batch)
    return adapter


def restore_adapter(
    runtime: Runtime, model: nn.Module, spec: ModelSpec, allows_unknown_classes: bool = False
) -> ModelAdapter:
    """Return the adapter for a known `spec`, under `runtime`. It can read batches only after `bind_batches`."""
    return replace(
        load_adapter(model, spec),
        invoke=runtime.invoke,
        stops_early=not runtime.is_sharded,
        allows_unknown_classes=allows_unknown_classes,
    )


def bind_loader(
    runtime: Runtime, adapter: ModelAdapter, loader: SequentialLoader, options: AdapterOptions
) -> ModelAdapter:
    """Return a copy of `adapter` that reads the batches of `loader`, whose format may differ from its own."""
    batch = runtime.get_example_batch(loader)
    with runtime.run_evaluation():
        adapter = adapter.bind_batches(batch, options.head, options.read_batch)
        _verify_adapter(runtime, adapter, batch)
    return adapter


def get_unsharded_model(model: nn.Module, options: AdapterOptions) -> nn.Module:
    """Return `model` or, if its Trainer has sharded it, a gathered copy. Every rank must then call this function.

    The copy of a tensor-parallel model is checked on one of the Trainer's batches.
    """
    trainer = vars(model).get("_trainer")
    if trainer is None or not is_sharded(trainer) or trainer.lightning_module is not model:
        return model
    runtime, gathered_model = TrainerRuntime(trainer), gather_full_model(trainer.strategy.model)
    if runtime.ranks.tensor_parallel_size == 1:
        return gathered_model
    groups = (trainer.val_dataloaders, trainer.train_dataloader, trainer.test_dataloaders, trainer.predict_dataloaders)
    loader = make_sequential_loader(next(loader for group in groups for loader in to_loader_list(group)))
    adapter, batch = create_adapter(runtime, model, loader, options), runtime.get_example_batch(loader)
    with runtime.run_evaluation():
        expected = adapter.forward_batch(clone_batch(batch)).output
    with runtime.ranks.synchronize_errors():
        gathered_adapter = load_adapter(gathered_model, adapter.spec)
        check_gathered_model(gathered_adapter, move_data_to_device(batch, "cpu"), options.read_batch, expected)
    return gathered_model
