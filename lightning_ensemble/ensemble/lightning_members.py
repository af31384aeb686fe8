"""Members that are LightningModules: their steps and hooks, and the Trainer proxy and the logger that they see."""

import inspect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchmetrics import Metric

from lightning_ensemble.adapters.steps import get_step_arguments
from lightning_ensemble.adapters.tracing.adapter import TracedAdapter, trace_model
from lightning_ensemble.data.batches import Batch, ReadBatch, copy_containers
from lightning_ensemble.ensemble.members import MemberPredictions, Members, MultilabelCandidate, RunningStep
from lightning_ensemble.ensemble.optimizers import (
    CompositeOptimizer,
    SchedulerSettings,
    compose_optimizers,
    wrap_for_clipping,
)
from lightning_ensemble.tasks import Task
from lightning_ensemble.utilities import internals
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.internals import is_overridden
from lightning_ensemble.utilities.isolation import disable_compilation, evaluate_in_isolation
from lightning_ensemble.utilities.layers import has_lazy_weights
from lightning_ensemble.utilities.lightning_compat import AnyModule, LightningModule, Trainer

if TYPE_CHECKING:
    from lightning_ensemble.ensemble.training import MemberGroup, RoundPlan

_LOG_ARGUMENTS = list(inspect.signature(LightningModule.log).parameters)[3:]
_LOG_DICT_ARGUMENTS = list(inspect.signature(LightningModule.log_dict).parameters)[2:]


def _check_trainable(member: AnyModule) -> None:
    overridden = [hook for hook in ("optimizer_step", "backward", "optimizer_zero_grad") if is_overridden(member, hook)]
    if not member.automatic_optimization or overridden:
        cause = f"overrides `{overridden[0]}`" if overridden else "uses manual optimization"
        raise UnsupportedSetupError(
            f"{type(member).__name__} {cause}, so it cannot share a step with other members. "
            "Use automatic optimization, or train the members separately and call `Ensemble.from_members`."
        )


class LightningMembers(Members):
    """Runs each member's steps and hooks sequentially, under a `MemberTrainer`, and averages the logged values."""

    modules: Sequence[AnyModule]

    def __init__(self, group: "MemberGroup", read_batch: ReadBatch | None) -> None:
        super().__init__(group, read_batch)
        self.logs = MemberLogs(group)
        self.adapters: dict[tuple[object, ...], TracedAdapter] = {}
        self.step_outputs: list[object] = []
        self.overriding_indices: dict[str, list[int]] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"adapters": {}, "step_outputs": []}

    def _attach_members(self) -> None:
        for index, member in enumerate(self.modules):
            member.trainer = MemberTrainer(self.group.trainer, self.group.round_plan)  # type: ignore[assignment]
            member.log = partial(self.logs.log, index)  # type: ignore[method-assign]
            member.log_dict = partial(self.logs.log_dict, index)  # type: ignore[method-assign]

    def release(self) -> None:
        for member in self.modules:
            member.trainer = None
            vars(member).pop("log", None)
            vars(member).pop("log_dict", None)

    def call_hook(self, name: str, *args: object) -> None:
        if name == "setup":
            self._attach_members()
        if name not in self.overriding_indices:
            indices = [index for index, member in enumerate(self.modules) if is_overridden(member, name)]
            self.overriding_indices[name] = indices
        for index in self.overriding_indices[name]:
            member = self.modules[index]
            arguments = args
            if name.endswith("batch_end"):
                arguments = (self.step_outputs[index], *args[1:])
            elif name == "on_before_optimizer_step":
                arguments = (member.trainer.optimizers[0],)
            getattr(member, name)(*arguments)
        self.logs.flush(name)

    def configure_optimizers(self) -> tuple[CompositeOptimizer, list[SchedulerSettings]]:
        for member in self.modules:
            _check_trainable(member)
        optimizer, schedulers = compose_optimizers([member.configure_optimizers() for member in self.modules])
        for member, member_optimizer in zip(self.modules, optimizer.optimizers, strict=True):
            trainer = cast(MemberTrainer, member.trainer)
            trainer.optimizers, trainer.lr_scheduler_configs = [member_optimizer], []
        for settings in schedulers:
            scheduler, monitor = settings["scheduler"], settings["monitor"]
            self.modules[scheduler.index].trainer.lr_scheduler_configs.append(LRSchedulerConfig(scheduler.scheduler))
            if monitor is not None and not monitor.startswith("ensemble/"):
                self.logs.monitored_names.add(monitor)
                settings["monitor"] = _get_member_key(monitor, scheduler.index)
        return optimizer, schedulers

    def step_scheduler(self, index: int, scheduler: LRScheduler, metric: Tensor | None) -> None:
        self.modules[index].lr_scheduler_step(scheduler, metric)

    def compute_loss(self, batch: Batch, batch_idx: int, counts: Tensor | None) -> Tensor:
        arguments = get_step_arguments(self.modules[0].training_step, batch_idx)
        self.step_outputs = [None] * len(self.modules)

        def run_step(index: int, member_batch: Batch) -> Tensor | None:
            result = self.modules[index].training_step(member_batch, *arguments)
            if result is None:
                return None
            outputs = {"loss": result} if isinstance(result, Tensor) else result
            self.step_outputs[index] = {**outputs, "loss": outputs["loss"].detach()}
            return outputs["loss"].reshape(())

        total = self.sum_member_losses(run_step, batch, counts)
        self.logs.flush("training_step")
        return total

    def _trace_member(self, member: AnyModule, batch: Batch, step_name: str | None = None) -> TracedAdapter:
        return trace_model(
            member,
            batch,
            read_batch=self.read_batch,
            first_step=step_name,
            may_be_multilabel=not self.group.task_class.has_exclusive_classes,
            allows_unknown_classes=step_name == "test_step",
        )

    def find_multilabel_candidate(self, batch: Batch) -> MultilabelCandidate | None:
        if has_lazy_weights(self.modules[0]):
            return None
        adapter = trace_model(self.modules[0], batch, read_batch=self.read_batch, may_be_multilabel=True)
        if adapter.spec.task.has_exclusive_classes:
            return None
        return MultilabelCandidate(adapter.read_target, adapter.spec.transform.is_one_vs_rest)

    def read_labels_and_task(self, batch: Batch) -> tuple[Tensor, Task]:
        adapter = self._trace_member(self.modules[0], batch)
        return adapter.forward_batch(copy_containers(batch)).labels, adapter.spec.task

    def dry_run_loss(self, batch: Batch) -> None:
        step = self.modules[0].training_step
        step(batch, *get_step_arguments(step, batch_idx=1))

    def clip_gradients(self, optimizer: CompositeOptimizer, value: float | None, algorithm: str | None) -> None:
        for member, member_optimizer in zip(self.modules, optimizer.optimizers, strict=True):
            if not is_overridden(member, "configure_gradient_clipping"):
                member_optimizer = wrap_for_clipping(member_optimizer)
            member.configure_gradient_clipping(member_optimizer, value, algorithm)

    def _get_adapter(self, index: int, batch: Batch, step: RunningStep | None) -> TracedAdapter:
        """Return the member's adapter for `step`. Batches may differ between loaders, so each loader has its own."""
        member = self.modules[index]
        key = (index, step and (step[0], step[2]), self.group.task_class)
        if key not in self.adapters:
            with evaluate_in_isolation(member):
                self.adapters[key] = self._trace_member(member, batch, step and step[0])
        if step is None or not is_overridden(member, step[0]):
            return self.adapters[key]
        member_step = getattr(member, step[0])
        arguments = get_step_arguments(member_step, *step[1:])

        def run(_: object, batch: Batch) -> None:
            self.step_outputs[index] = member_step(batch, *arguments)

        return replace(self.adapters[key], bound_step=self.adapters[key].step._replace(run=run), stops_early=False)

    def predict_batch(self, batch: Batch, step: RunningStep | None = None) -> MemberPredictions:
        columns = []
        if step is not None:
            self.step_outputs = [None] * len(self.modules)
        for index, member in enumerate(self.modules):
            adapter = self._get_adapter(index, batch, step)
            run = partial(adapter.step.run, member)
            with disable_compilation(), self.override_logits(index, batch, run) as get_logits:
                output, labels = adapter.forward_batch(copy_containers(batch))
            columns.append(adapter.spec.task.to_probabilities(get_logits() if get_logits else output.logits))
        if step is not None:
            self.logs.flush(step[0])
        return MemberPredictions(torch.stack(columns, 1), labels, adapter.spec.task)


class MemberTrainer:
    """A member's `self.trainer`: a proxy of the Trainer, with the member's optimizer and a fit of one round."""

    def __init__(self, trainer: Trainer, plan: "RoundPlan") -> None:
        self.wrapped = trainer
        self.plan = plan
        self.optimizers: list[Optimizer] = []
        self.lr_scheduler_configs: list[LRSchedulerConfig] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("wrapped"), name)

    def _get_bounds(self, in_steps: bool) -> tuple[int, int]:
        start, end = self.plan.get_bounds(self.wrapped)
        if self.plan.counts_steps(self.wrapped) == in_steps:
            return start, end
        epoch_steps = -(-int(self.wrapped.num_training_batches) // self.wrapped.accumulate_grad_batches)
        return (start * epoch_steps, end * epoch_steps) if in_steps else (start // epoch_steps, -(-end // epoch_steps))

    def _get_round_value(self, name: str, in_steps: bool, is_length: bool) -> int:
        """Return the Trainer's attribute `name`, as the length of this round or as an offset from its start."""
        value = getattr(self.wrapped, name)
        if self.plan.count == 1 or value in (-1, None):
            return value
        start, end = self._get_bounds(in_steps)
        return end - start if is_length else value - start

    max_steps = property(partial(_get_round_value, name="max_steps", in_steps=True, is_length=True))
    max_epochs = property(partial(_get_round_value, name="max_epochs", in_steps=False, is_length=True))
    global_step = property(partial(_get_round_value, name="global_step", in_steps=True, is_length=False))
    current_epoch = property(partial(_get_round_value, name="current_epoch", in_steps=False, is_length=False))
    estimated_stepping_batches = property(
        partial(_get_round_value, name="estimated_stepping_batches", in_steps=True, is_length=True)
    )


def _get_member_key(name: str, index: int) -> str:
    return f"member_{index}/{name}"


def _average_values(values: Mapping[int, Any]) -> Tensor | float:
    if not any(isinstance(value, Tensor) for value in values.values()):
        return sum(values.values()) / len(values)
    with torch.no_grad():
        return torch.stack([torch.as_tensor(value).reshape(()) for value in values.values()]).float().mean()


class MemberLogs:
    """Collects the members' `log` and `log_dict` calls, and logs the averages through `owner`."""

    def __init__(self, owner: AnyModule) -> None:
        self.owner = owner
        # A plateau scheduler monitors its own member's value, and not the average.
        self.monitored_names: set[str] = set()
        self.values: dict[str, dict[int, Any]] = defaultdict(dict)
        self.settings: dict[str, dict[str, Any]] = {}
        # By stage and key: each member's Metric, and the settings with which to log it at the end of the epoch.
        self.metrics: dict[str, dict[str, tuple[dict[int, Metric], dict[str, Any] | None]]] = defaultdict(dict)

    def log(self, index: int, name: str, value: object, *args: object, **settings: object) -> None:
        self.values[name][index] = value
        self.settings[name] = dict(zip(_LOG_ARGUMENTS, args, strict=False)) | settings

    def log_dict(self, index: int, dictionary: Mapping[str, object], *args: object, **settings: object) -> None:
        for name, value in dictionary.items():
            self.log(index, name, value, **dict(zip(_LOG_DICT_ARGUMENTS, args, strict=False)), **settings)

    def _log_average(self, name: str, values: Mapping[int, Any], settings: dict[str, Any]) -> None:
        self.owner.log(name, _average_values(values), **settings)
        if self.monitored_names & {name, f"{name}_epoch"}:
            member_settings: dict[str, Any] = settings | {"logger": False, "prog_bar": False}
            for index, value in values.items():
                self.owner.log(_get_member_key(name, index), value, **member_settings)

    def flush(self, hook: str) -> None:
        """Log the average of what the members logged in `hook`, which has just run."""
        stage = next((stage for stage in ("validation", "test") if stage in hook), "train")
        in_training_batch = stage == "train" and "epoch" not in hook
        for name, values in self.values.items():
            settings = self.settings[name]
            if not any(isinstance(value, Metric) for value in values.values()):
                self._log_average(name, values, settings)
                continue
            on_step = in_training_batch if settings.get("on_step") is None else settings["on_step"]
            on_epoch = not in_training_batch if settings.get("on_epoch") is None else settings["on_epoch"]
            display: dict[str, Any] = {key: settings[key] for key in ("prog_bar", "logger") if key in settings}
            if on_step:
                latest = {index: internals.get_last_batch_value(metric) for index, metric in values.items()}
                step_settings = display | {"on_step": True, "on_epoch": False}
                self._log_average(f"{name}_step" if on_epoch else name, latest, step_settings)
            # Every logged Metric is reset at the end of the epoch, but only those with `on_epoch` are reported then.
            key = f"{name}_epoch" if on_step else name
            self.metrics[stage].setdefault(key, ({}, display if on_epoch else None))[0].update(values)
        self.values.clear()
        if hook.endswith("epoch_end"):
            self._log_epoch_metrics(stage)

    def _log_epoch_metrics(self, stage: str) -> None:
        """Compute and reset the Metric objects that were logged, as Lightning does for its own module."""
        logged = self.metrics.pop(stage, {})
        for name, (metrics, settings) in logged.items():
            if settings is not None:
                values = {index: metric.compute() for index, metric in metrics.items()}
                self._log_average(name, values, settings | {"sync_dist": True})
        for metrics, _ in logged.values():
            for metric in metrics.values():
                metric.reset()
