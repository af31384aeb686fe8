"""Execution of batches as the user's Trainer would run them, or directly if there is no Trainer."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from lightning_ensemble.adapters.base import invoke_directly
from lightning_ensemble.data.batches import Batch
from lightning_ensemble.data.datamodules import TRANSFER_HOOKS, DataModuleWrapper
from lightning_ensemble.data.sequential import (
    SequentialLoader,
    get_first_non_null,
    make_sequential_loader,
    to_loader_list,
)
from lightning_ensemble.utilities.distributed import DistributedContext
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.internals import is_instance_by_name, is_lightning_module, is_overridden
from lightning_ensemble.utilities.isolation import evaluate_in_isolation
from lightning_ensemble.utilities.layers import compute_fingerprint, get_rank_zero_state_dict
from lightning_ensemble.utilities.lightning_compat import AnyDataModule, Trainer, is_datamodule
from lightning_ensemble.utilities.seeding import preserve_rng_state, seed_globals
from lightning_ensemble.utilities.text import make_progress_bar

_EVALUATING_TRAINER = SimpleNamespace(
    training=False, validating=True, evaluating=True, testing=False, predicting=False, sanity_checking=False
)
_SHARDED_STRATEGIES = ("FSDPStrategy", "ModelParallelStrategy")


def is_sharded(trainer: Trainer) -> bool:
    """Return whether the Trainer's strategy shards the model's weights across the ranks."""
    return is_instance_by_name(trainer.strategy, *_SHARDED_STRATEGIES)


def check_strategy(trainer: Trainer) -> None:
    """Raise `UnsupportedSetupError` if feature extraction does not support the Trainer's strategy."""
    strategy = trainer.strategy
    is_supported = is_instance_by_name(strategy, "SingleDeviceStrategy", "DDPStrategy", *_SHARDED_STRATEGIES)
    if not is_supported or is_instance_by_name(strategy, "DeepSpeedStrategy", "XLAStrategy", "SingleDeviceXLAStrategy"):
        raise UnsupportedSetupError(
            f"{type(strategy).__name__} is not supported. Use one device, or `strategy=` 'ddp', 'ddp_spawn', "
            "'ddp_notebook', 'fsdp' or a ModelParallelStrategy."
        )


def _is_missing_trainer(owner: object) -> bool:
    has_hooks = any(is_overridden(owner, hook) for hook in TRANSFER_HOOKS)
    return has_hooks and vars(owner).get("_trainer", vars(owner).get("trainer")) is None


def get_distributed_context(trainer: Trainer) -> DistributedContext:
    """Return this process's rank and device, and the Trainer's world size and tensor-parallel size."""
    strategy: Any = trainer.strategy
    has_mesh = is_instance_by_name(strategy, "ModelParallelStrategy")
    tensor_parallel_size = strategy.device_mesh["tensor_parallel"].size() if has_mesh else 1
    return DistributedContext(trainer.global_rank, trainer.world_size, strategy.root_device, tensor_parallel_size)


def has_transfer_hooks(datamodule: object) -> bool:
    """Return whether the user's DataModule, inside any wrappers, overrides a batch-transfer hook."""
    while isinstance(datamodule, DataModuleWrapper):
        datamodule = datamodule.wrapped
    return any(is_overridden(datamodule, hook) for hook in TRANSFER_HOOKS)


def fetch_first_batch(loader: SequentialLoader, ranks: DistributedContext) -> Batch:
    """Return this rank's first batch, or another rank's if a stream yields none on this rank."""
    batch = loader.get_first_batch()
    if any(ranks.gather(batch is None)):
        batch = get_first_non_null([batch, *ranks.gather(batch)])
    if batch is None:
        raise UnsupportedSetupError("The loader has no samples.")
    return batch


class Runtime:
    """Runs a model in one process, on the device of its weights or, if they are on the CPU, on any given `device`."""

    is_sharded = False

    def __init__(
        self,
        model: nn.Module,
        show_progress: bool = True,
        datamodule: AnyDataModule | None = None,
        device: torch.device | None = None,
    ) -> None:
        self.model, self.show_progress, self.datamodule = model, show_progress, datamodule
        model_device = self._get_model_device()
        if device is None or model_device.type != "cpu":
            device = model_device
        self.ranks = DistributedContext(device=device)

    def _get_model_device(self) -> torch.device:
        weights = next(chain(self.model.parameters(), self.model.buffers()), None)
        return torch.device("cpu") if weights is None else weights.device

    @property
    def device(self) -> torch.device:
        return self.ranks.device

    def track_progress[Item](self, items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]:
        """Iterate over `items`, with a progress bar if `show_progress` is set."""
        return make_progress_bar(items, description, total) if self.show_progress else items

    def prepare_batch(self, batch: Batch) -> Batch:
        """Move a batch to the device, through the user's batch-transfer hooks."""
        with ExitStack() as stack:
            owners: tuple[Any, ...] = (self.datamodule, self.model)
            for owner in filter(_is_missing_trainer, owners):
                # Hooks commonly read `self.trainer.training`.
                stack.callback(setattr, owner, "trainer", None)
                owner.trainer = _EVALUATING_TRAINER
            batch = self._convert_precision(batch)
            if hook := self._find_hook("on_before_batch_transfer"):
                batch = hook(batch, 0)
            if hook := self._find_hook("transfer_batch_to_device"):
                batch = hook(batch, self.device, 0)
            elif self.device.type != "cpu":
                batch = move_data_to_device(batch, self.device)
            hook = self._find_hook("on_after_batch_transfer")
            return hook(batch, 0) if hook else batch

    def _convert_precision(self, batch: Batch) -> Batch:
        """Cast floating-point tensors to the model's dtype, which a true half or double precision fit sets."""
        dtype = getattr(self.model, "dtype", None) if is_lightning_module(self.model) else None
        if dtype in (None, torch.float32):
            return batch
        return apply_to_collection(batch, Tensor, lambda item: item.to(dtype) if item.is_floating_point() else item)

    def _find_hook(self, name: str) -> Callable[..., Batch] | None:
        owners = (self.datamodule, self.model)
        return next((getattr(owner, name) for owner in owners if is_overridden(owner, name)), None)

    def autocast(self) -> AbstractContextManager[object]:
        """Return the context in which a forward pass uses the run's precision."""
        return nullcontext()

    def invoke(self, model: nn.Module, method: str, *args: object, **kwargs: object) -> Any:
        """Call the model's `method`, through the strategy's wrapper where the weights are sharded."""
        return invoke_directly(model, method, *args, **kwargs)

    @contextmanager
    def use_eval_mode(self) -> Iterator[None]:
        """Keep the model on `device` and in evaluation mode for the block, and then restore its state."""
        with ExitStack() as stack:
            # After a fit, Lightning has already moved the model to the CPU.
            if not self.is_sharded and (model_device := self._get_model_device()) != self.device:
                stack.callback(self.model.to, model_device)
                self.model.to(self.device)
            stack.enter_context(evaluate_in_isolation(self.model))
            yield

    @contextmanager
    def run_evaluation(self) -> Iterator[None]:
        """Run the block in evaluation mode and in the run's precision. If it raises on any rank, it raises on all."""
        with self.use_eval_mode(), self.autocast(), self.ranks.synchronize_errors():
            yield

    def get_example_batch(self, loader: SequentialLoader) -> Batch:
        """Return the first batch of `loader`, prepared as a step would receive it."""
        with self.use_eval_mode(), preserve_rng_state(loader.dataset, loader.loader), self.ranks.synchronize_errors():
            loader.synchronize_ranks(self.ranks)
            if self.ranks.tensor_parallel_size > 1:
                # Random batch-transfer hooks must give all ranks of a group the same batch.
                seed_globals(0)
            return self.prepare_batch(fetch_first_batch(loader, self.ranks))

    def compute_fingerprint(self) -> str:
        """Return a digest of the model's current weights. Every rank must call this method."""
        return compute_fingerprint(self.model)


class TrainerRuntime(Runtime):
    """Runs the Trainer's module with the Trainer's precision, device, hooks and ranks."""

    def __init__(self, trainer: Trainer) -> None:
        bar = trainer.progress_bar_callback
        show_progress = bar is not None and getattr(bar, "is_enabled", True) and trainer.is_global_zero
        super().__init__(trainer.lightning_module, show_progress, trainer.datamodule)
        self.trainer = trainer
        self.is_sharded = is_sharded(trainer)
        self.ranks = get_distributed_context(trainer)

    def _convert_precision(self, batch: Batch) -> Batch:
        return self.trainer.precision_plugin.convert_input(batch)

    def autocast(self) -> AbstractContextManager[object]:
        return self.trainer.precision_plugin.forward_context()

    def invoke(self, model: nn.Module, method: str, *args: object, **kwargs: object) -> Any:
        wrapper = self.trainer.strategy.model
        if not self.is_sharded or wrapper is model:
            return super().invoke(model, method, *args, **kwargs)
        if method == "forward":
            return wrapper(*args, **kwargs)
        # FSDP gathers the weights only inside its wrapper's call, so `forward` is redirected to the step.
        step = getattr(model, method)

        def call_step(*args: object, **kwargs: object) -> object:
            del model.forward
            return step(*args, **kwargs)

        model.forward = call_step
        return wrapper(*args, **kwargs)

    @contextmanager
    def use_eval_mode(self) -> Iterator[None]:
        state = self.trainer.state
        with ExitStack() as stack:
            # Hooks that augment only `if self.trainer.training` must see the validation stage.
            stack.callback(setattr, state, "stage", state.stage)
            self.trainer.validating = True
            stack.enter_context(super().use_eval_mode())
            if not self.is_sharded and self.ranks.count > 1:
                # Each rank's batch norm statistics have diverged since DDP's last broadcast.
                for buffer in self.model.buffers():
                    buffer.copy_(self.ranks.broadcast(buffer))
            yield

    def compute_fingerprint(self) -> str:
        self.ranks.raise_if_any_rank_failed()
        state = get_rank_zero_state_dict(self.trainer.strategy.model) if self.is_sharded else None
        return self.ranks.gather(compute_fingerprint(self.model, state))[0]


@dataclass(frozen=True)
class TrainerContext:
    """The device and DataModule of a callback's last run. Both are None in a process that only loaded its results."""

    device: torch.device | None = None
    datamodule: AnyDataModule | None = None

    def create_runtime(self, model: nn.Module, show_progress: bool = True) -> Runtime:
        """Create a `Runtime` for `model` with this device and DataModule."""
        return Runtime(model, show_progress, self.datamodule, self.device)

    def prepare_evaluation(
        self, model: nn.Module, data: Any, needs_datamodule: bool
    ) -> tuple[Runtime, SequentialLoader]:
        """Return the runtime and the loader for `data`: a loader, or a DataModule's test or else validation split."""
        runtime = self.create_runtime(model)
        if is_datamodule(data):
            runtime.datamodule, data = data, _get_held_out_loader(data)
        if needs_datamodule and runtime.datamodule is None:
            raise UnsupportedSetupError(
                "The model was trained through a DataModule's batch-transfer hooks, which are unavailable. "
                "Pass the DataModule instead of the loader."
            )
        return runtime, make_sequential_loader(data)


def _get_held_out_loader(datamodule: AnyDataModule) -> Iterable[Batch]:
    for stage, hook in (("test", "test_dataloader"), ("validate", "val_dataloader")):
        if is_overridden(datamodule, hook):
            with preserve_rng_state():
                datamodule.setup(stage)
                return to_loader_list(getattr(datamodule, hook)())[0]
    raise UnsupportedSetupError("Expected the DataModule to have a `test_dataloader` or a `val_dataloader`.")
