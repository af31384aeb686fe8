"""Execution of a LightningModule's steps outside the Trainer's loops, also when no Trainer is attached."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_ensemble.adapters.base import Finished, Invoke, Run
from lightning_ensemble.data.batches import Batch, iterate_leaves
from lightning_ensemble.utilities.internals import is_lightning_module
from lightning_ensemble.utilities.layers import BATCH_NORMS

# Large enough for any learning-rate schedule to be constructed.
_SCHEDULE_LENGTH = 1000


class DetachedTrainer:
    """A Trainer stub for one process validating at epoch 0, the epoch that Lightning reports without a Trainer.

    The logger discards its input, and the optimizers are new instances. Any other attribute raises `AttributeError`.
    """

    validating = evaluating = is_global_zero = True
    training = testing = predicting = sanity_checking = is_last_batch = fast_dev_run = False
    global_rank = local_rank = node_rank = 0
    world_size = num_devices = num_nodes = accumulate_grad_batches = log_every_n_steps = 1
    max_epochs = max_steps = num_training_batches = estimated_stepping_batches = _SCHEDULE_LENGTH

    def __init__(self, model: Any, datamodule: object) -> None:
        self.lightning_module, self.datamodule = model, datamodule
        self.callback_metrics: dict[str, object] = {}
        self.loggers: list[object] = []
        self.was_progress_read = False

    @property
    def current_epoch(self) -> int:
        self.was_progress_read = True
        return 0

    @property
    def global_step(self) -> int:
        return self.current_epoch

    @cached_property
    def logger(self) -> object:
        # A process that only predicts must not import Lightning.
        from lightning.pytorch.loggers.logger import DummyLogger

        return DummyLogger()

    @cached_property
    def _optimizer_configuration(self) -> list[object]:
        return list(iterate_leaves(self.lightning_module.configure_optimizers()))

    @property
    def optimizers(self) -> list[Optimizer]:
        return [item for item in self._optimizer_configuration if isinstance(item, Optimizer)]

    @property
    def lr_scheduler_configs(self) -> list[SimpleNamespace]:
        schedulers = (item for item in self._optimizer_configuration if isinstance(item, LRScheduler))
        return [SimpleNamespace(scheduler=scheduler) for scheduler in schedulers]

    def get_optimizers(self, use_pl_optimizer: bool = True) -> Optimizer | list[Optimizer]:
        """Return the only optimizer or the list of optimizers, like `LightningModule.optimizers`."""
        return self.optimizers[0] if len(self.optimizers) == 1 else self.optimizers


@contextmanager
def ensure_trainer(model: Any, datamodule: object = None) -> Iterator[DetachedTrainer | None]:
    """Attach and yield a `DetachedTrainer`, if `model` is a LightningModule that has no Trainer."""
    if not is_lightning_module(model) or vars(model).get("_trainer") is not None:
        yield None
        return
    model.trainer = trainer = DetachedTrainer(model, datamodule)
    vars(model)["optimizers"] = trainer.get_optimizers
    try:
        yield trainer
    finally:
        model.trainer = None
        vars(model).pop("optimizers", None)


def get_step_arguments(step: Callable[..., object], batch_idx: int, dataloader_idx: int = 0) -> tuple[int, ...]:
    """Return the positional arguments that `step` takes after the batch."""
    return (batch_idx, dataloader_idx)[: len(inspect.signature(step).parameters) - 1]


def make_step_runner(model: nn.Module, name: str, invoke: Invoke) -> Run:
    """Return a function that runs the step method `name`, such as "validation_step", on a batch."""
    # Avoid `batch_idx=0`, at which many steps save example images.
    arguments = get_step_arguments(getattr(model, name), batch_idx=1)

    def run_step(model: nn.Module, batch: Batch) -> object:
        with ensure_trainer(model):
            return invoke(model, name, batch, *arguments)

    return run_step


def make_training_loss_runner(model: nn.Module, invoke: Invoke) -> Run:
    """Return a function that runs `training_step` up to its loss, also with manual optimization.

    Call that function inside `evaluate_in_isolation(model)`, since it overrides attributes of the model.
    """
    step = make_step_runner(model, "training_step", invoke)

    def run_to_loss(model: nn.Module, batch: Batch) -> object:
        losses = []

        def record_loss(loss: Tensor, *_: object, **__: object) -> None:
            losses.append(loss)
            raise Finished

        vars(model).update(manual_backward=record_loss, toggle_optimizer=lambda *_, **__: None)
        with suppress(Finished):
            return step(model, batch)
        return losses[0]

    return run_to_loss


def enter_training_mode(model: nn.Module) -> None:
    """Set training mode on all modules except batch norm, since a loss may weight classes only `if self.training`.

    Batch norm does not affect the class weights, and could block on other ranks.
    """
    for module in model.modules():
        module.training = not isinstance(module, BATCH_NORMS)
