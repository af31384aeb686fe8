"""Independent training of several classifiers in one fit, and the division of that fit into rounds."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from lightning_ensemble.adapters.factory import get_declared_multilabel
from lightning_ensemble.adapters.runtime import Runtime, check_strategy, is_sharded
from lightning_ensemble.data.batches import Batch, ReadBatch
from lightning_ensemble.data.datamodules import TRANSFER_HOOKS, IndexedDataModule
from lightning_ensemble.data.folds import Folds
from lightning_ensemble.data.sequential import SequentialLoader, make_sequential_loader, to_loader_list
from lightning_ensemble.ensemble.factory import MemberFactory, RandomTensors, check_replacement, find_unsaved_tensors
from lightning_ensemble.ensemble.lightning_members import LightningMembers
from lightning_ensemble.ensemble.members import Members
from lightning_ensemble.ensemble.optimizers import CompositeOptimizer, MemberScheduler, OptimizerConfiguration
from lightning_ensemble.ensemble.plain_members import Loss, MakeOptimizer, PlainMembers
from lightning_ensemble.ensemble.task_check import check_task, is_multilabel_data
from lightning_ensemble.tasks import Multiclass, Multilabel, Task
from lightning_ensemble.utilities.distributed import DistributedContext
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.internals import is_instance_by_name, is_lightning_module, is_overridden
from lightning_ensemble.utilities.isolation import keep_freed_blocks
from lightning_ensemble.utilities.layers import has_lazy_weights
from lightning_ensemble.utilities.lightning_compat import AnyModule, Callback, LightningModule, Trainer
from lightning_ensemble.utilities.seeding import preserve_rng_state


@dataclass
class RoundPlan:
    """The `index` of the running round, of `count`. Lengths are in epochs, or in steps if `max_steps` ends the fit."""

    count: int = 1
    index: int = 0

    @staticmethod
    def counts_steps(trainer: Trainer) -> bool:
        """Return whether `max_steps` ends the fit, so that lengths are in steps and not in epochs."""
        return trainer.max_steps > 0 and trainer.estimated_stepping_batches == trainer.max_steps

    def get_length(self, trainer: Trainer) -> int:
        """Return the length of the whole fit."""
        # Lightning sets a default `max_epochs` before a fit starts.
        return trainer.max_steps if self.counts_steps(trainer) else cast(int, trainer.max_epochs)

    def get_bounds(self, trainer: Trainer) -> tuple[int, int]:
        """Return this round's start (inclusive) and end (exclusive), in steps or epochs."""
        length = self.get_length(trainer)
        return length * self.index // self.count, length * (self.index + 1) // self.count

    def estimate_batch_count(self, trainer: Trainer) -> float:
        """Estimate this round's batch count, which is infinite if the fit has no known end."""
        start, end = self.get_bounds(trainer)
        if self.counts_steps(trainer):
            return (end - start) * trainer.accumulate_grad_batches
        return (end - start) * trainer.num_training_batches if self.get_length(trainer) > 0 else math.inf

    def is_round_finished(self, trainer: Trainer, batches_done: int) -> bool:
        """Return whether this round ends after `batches_done` batches of the current epoch."""
        epochs = trainer.current_epoch + (batches_done >= trainer.num_training_batches)
        return (trainer.global_step if self.counts_steps(trainer) else epochs) >= self.get_bounds(trainer)[1]


class _ReleaseOnFailure(Callback):
    """Releases the members after an exception, when Lightning skips `teardown` and notifies only the callbacks."""

    def on_exception(self, trainer: Trainer, pl_module: AnyModule, exception: BaseException) -> None:
        if isinstance(pl_module, MemberGroup):
            pl_module.engine.release()


class MemberGroup(LightningModule):
    """The training half of `Ensemble`, which documents the arguments. It passes Lightning's hooks to `engine`."""

    seed: Tensor

    def __init__(
        self,
        factory: MemberFactory,
        members: list[nn.Module],
        loss: Loss | None,
        optimizer: MakeOptimizer | None,
        bootstrap: bool,
        read_batch: ReadBatch | None,
        multi_label: bool | None,
    ) -> None:
        super().__init__()
        self.factory = factory
        self.members = nn.ModuleList(members)
        self.random_tensors = RandomTensors(members)
        if factory.make_member is not None:
            self.random_tensors.register_differences(members)
        self.register_buffer("seed", torch.randint(2**31, ()))
        self.register_state_dict_post_hook(_save_extra_state)
        self.register_load_state_dict_pre_hook(_load_extra_state)
        self.multi_label = get_declared_multilabel(members[0]) if multi_label is None else multi_label
        self.bootstrap = bootstrap
        self.round_plan = RoundPlan()
        # Disables vectorization. Hooks on individual members fire only when the members run sequentially.
        self.runs_sequentially = False
        # A `(dataset size, members)` mask of the samples that each member trains on. None selects all samples.
        self.sample_mask: Tensor | None = None
        # With cross-validation, each member trains on one fold's training samples, and its filters do too.
        self.folds: Folds | None = None
        self._bootstrap_counts: Tensor | None = None
        self._is_first_batch = True
        self._unchecked_batch: Batch = None
        self.engine: Members
        if not is_lightning_module(members[0]):
            self.engine = PlainMembers(self, read_batch, loss, optimizer)
        elif loss is not None or optimizer is not None:
            raise ValueError("Expected no `loss` or `optimizer`, since a LightningModule member defines its own.")
        else:
            self.engine = LightningMembers(self, read_batch)
            for hook_name in TRANSFER_HOOKS:
                if is_overridden(members[0], hook_name):
                    setattr(self, hook_name, getattr(members[0], hook_name))

    @property
    def task_class(self) -> type[Task]:
        """The task that `multi_label` selects."""
        return Multilabel if self.multi_label else Multiclass

    def get_task(self, num_outputs: int) -> Task:
        """Return the task of members with `num_outputs` outputs. A single output resets `multi_label` to False."""
        if num_outputs == 1 and self.multi_label:
            # One label is a binary task, whose two probability columns must not be treated as two labels.
            self.multi_label = False
        return self.task_class.from_num_outputs(num_outputs)

    def _infer_multi_label(self, runtime: Runtime, batch: Batch, get_loader: Callable[[], SequentialLoader]) -> None:
        if self.multi_label is None and is_multilabel_data(self.engine, runtime, batch, get_loader):
            self.multi_label = True

    def _inspect_step_batch(self, batch: Batch, loaders: object, loader_index: int = 0) -> None:
        """Infer `multi_label` from the Trainer's current batch, with no collective: another rank may have no batch."""
        runtime = Runtime(self, False, self.trainer.datamodule)
        with self.trainer.precision_plugin.forward_context():
            self._infer_multi_label(
                runtime, batch, lambda: make_sequential_loader(to_loader_list(loaders)[loader_index])
            )

    def restart(self, ranks: DistributedContext) -> None:
        """Reinitialize all members' weights and random tensors, identically on all `ranks`."""
        # No member changes until all replacements are built, so a failing factory leaves the ensemble intact.
        with ranks.synchronize_errors():
            new_members = self.factory.create_members(len(self.members))
            for member, replacement in zip(self.members, new_members, strict=True):
                check_replacement(member, replacement)
            self.random_tensors.register_differences(new_members)
            states = [replacement.state_dict() for replacement in new_members]
            random_values = {key: value.cpu() for key, value in self.random_tensors.get_values(new_members).items()}
        for state in states:
            state.update({name: ranks.broadcast(value) for name, value in state.items() if isinstance(value, Tensor)})
        # Gathered as objects, since a random tensor's shape may be random too.
        random_values = ranks.gather(random_values)[0]
        for member, state in zip(self.members, states, strict=True):
            member.load_state_dict(state)
        self.random_tensors.assign(random_values)

    @property
    def is_distributed(self) -> bool:
        return is_instance_by_name(self.trainer.strategy, "ParallelStrategy")

    def get_indexed_data(self, feature: str) -> IndexedDataModule:
        """Return the Trainer's `IndexedDataModule`, or raise an error that names the `feature` that requires it."""
        datamodule = self.trainer.datamodule
        if not isinstance(datamodule, IndexedDataModule):
            raise UnsupportedSetupError(
                f"{feature} need each batch's sample indices. Pass `IndexedDataModule(datamodule)` or "
                "`IndexedDataModule(train_loader, val_loader)` to `fit`."
            )
        return datamodule

    def get_batch_counts(self) -> Tensor | None:
        """Return the `(rows, members)` usage count of each row of this batch, or None if all are 1."""
        sample_mask = self.sample_mask if self.folds is None else self.folds.is_training
        if sample_mask is None and not self.bootstrap:
            return None
        indices = self.get_indexed_data("Per-member sample masks").batch_indices
        mask = None if sample_mask is None else sample_mask[indices]
        if not self.bootstrap:
            return mask
        if self._bootstrap_counts is None:
            size = len(self.trainer.train_dataloader.dataset)  # type: ignore[union-attr]
            generator = torch.Generator().manual_seed(int(self.seed))
            samples = (torch.randint(size, (size,), generator=generator) for _ in self.members)
            self._bootstrap_counts = torch.stack([sample.bincount(minlength=size).byte() for sample in samples], 1)
        counts = self._bootstrap_counts[indices]
        return counts if mask is None else counts * mask

    def setup(self, stage: str) -> None:
        check_strategy(self.trainer)
        keep_freed_blocks()
        if is_sharded(self.trainer):
            raise UnsupportedSetupError("An Ensemble cannot be sharded. Use `strategy='ddp'`.")
        if stage == "fit":
            self._bootstrap_counts = self._unchecked_batch = None
            self._is_first_batch = True
            if self.bootstrap:
                self.get_indexed_data("Bootstrap samples")
            if self.round_plan.count > 1 and len(self.members) == 1 and find_unsaved_tensors(self.members[0]):
                # A single member has no other to be compared with.
                with preserve_rng_state():
                    self.random_tensors.register_differences(self.factory.create_members(2))
        with self.random_tensors.exclude_overwritten():
            self.engine.call_hook("setup", stage)

    def on_fit_start(self) -> None:
        with self.random_tensors.exclude_overwritten():
            self.engine.call_hook("on_fit_start")
        if self.round_plan.count > 1:
            self.random_tensors.start_saving()

    def configure_callbacks(self) -> list[Callback]:
        is_present = any(isinstance(callback, _ReleaseOnFailure) for callback in self.trainer.callbacks)
        return [] if is_present else [_ReleaseOnFailure()]

    def teardown(self, stage: str) -> None:
        self.engine.call_hook("teardown", stage)
        self.engine.release()

    def configure_optimizers(self) -> OptimizerConfiguration:
        optimizer, schedulers = self.engine.configure_optimizers()
        return [optimizer], schedulers

    def lr_scheduler_step(self, scheduler: MemberScheduler, metric: Tensor | None) -> None:
        self.engine.step_scheduler(scheduler.index, scheduler.scheduler, metric)

    def configure_gradient_clipping(
        self,
        optimizer: CompositeOptimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        self.engine.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        self.engine.call_hook("on_train_batch_start", batch, batch_idx)
        if not self._is_first_batch:
            return
        self._is_first_batch = False
        self._inspect_step_batch(batch, self.trainer.train_dataloader)
        # Lazy layers must initialize in the real step, so for them the check runs in `on_before_backward`.
        if has_lazy_weights(self.members[0]):
            self._unchecked_batch = batch
        else:
            check_task(self.engine, self.trainer, batch)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        return self.engine.compute_loss(batch, batch_idx, self.get_batch_counts())

    def on_before_backward(self, loss: Tensor) -> None:
        if (batch := self._unchecked_batch) is not None:
            self._unchecked_batch = None
            self._inspect_step_batch(batch, self.trainer.train_dataloader)
            check_task(self.engine, self.trainer, batch)


def _save_extra_state(group: MemberGroup, state: dict[str, Tensor], prefix: str, _: object) -> None:
    group.random_tensors.add_to_state_dict(state, prefix)
    if group.multi_label:
        state[f"{prefix}multi_label"] = torch.tensor(True)


def _load_extra_state(group: MemberGroup, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    group.random_tensors.pop_from_state_dict(state, prefix)
    if state.pop(f"{prefix}multi_label", None) is not None:
        group.multi_label = True


def _make_forwarding_hook(name: str) -> Callable[..., None]:
    def forward_hook(self: MemberGroup, *args: object, **kwargs: object) -> None:
        self.engine.call_hook(name, *args, *kwargs.values())

    forward_hook.__name__ = name
    return forward_hook


_FORWARDED_HOOKS = ["on_fit_end", "on_after_backward", "on_before_optimizer_step"] + [
    f"on_{stage}_{event}"
    for stage in ("train", "validation", "test")
    for event in ("start", "epoch_start", "batch_start", "batch_end", "epoch_end", "end")
]
for _name in _FORWARDED_HOOKS:
    if _name not in vars(MemberGroup):
        setattr(MemberGroup, _name, _make_forwarding_hook(_name))
