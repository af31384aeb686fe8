"""The interface through which an Ensemble trains and runs its members."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from lightning_ensemble.adapters.base import Run
from lightning_ensemble.adapters.tracing.tracer import is_probability_output
from lightning_ensemble.data.batches import Batch, ReadBatch, call_model, copy_containers, find_logits, take_rows
from lightning_ensemble.ensemble.optimizers import CompositeOptimizer, SchedulerSettings
from lightning_ensemble.tasks import Task
from lightning_ensemble.utilities.errors import emit_warning
from lightning_ensemble.utilities.layers import BATCH_NORMS

if TYPE_CHECKING:
    from lightning_ensemble.ensemble.training import MemberGroup

EvaluationStep = Literal["validation_step", "test_step"]
# The step that Lightning is running, with its `batch_idx` and `dataloader_idx`.
RunningStep = tuple[EvaluationStep, int, int]


class MemberPredictions(NamedTuple):
    """The members' `(rows, members, classes)` probabilities for a batch, with its labels and their task."""

    probabilities: Tensor
    labels: Tensor
    task: Task


class MultilabelCandidate(NamedTuple):
    """A target with one value per output. The fields are arguments of `has_multilabel_targets`."""

    read_target: Callable[[Batch], Tensor]
    may_be_soft: bool


class Members(ABC):
    """Trains and runs an Ensemble's members. `counts` is `(rows, members)`: how often each member uses each row."""

    def __init__(self, group: "MemberGroup", read_batch: ReadBatch | None) -> None:
        self.group = group
        self.modules: Sequence[nn.Module] = list(group.members)
        self.read_batch = read_batch
        self.returns_probabilities: dict[int, bool] = {}

    @abstractmethod
    def configure_optimizers(self) -> tuple[CompositeOptimizer, list[SchedulerSettings]]:
        """Build new optimizers and schedulers for all members."""

    @abstractmethod
    def compute_loss(self, batch: Batch, batch_idx: int, counts: Tensor | None) -> Tensor:
        """Return the sum of the members' losses, so that each gets the gradient that it would get alone."""

    @abstractmethod
    def clip_gradients(self, optimizer: CompositeOptimizer, value: float | None, algorithm: str | None) -> None:
        """Clip each member's gradient by its own norm."""

    @abstractmethod
    def predict_batch(self, batch: Batch, step: RunningStep | None = None) -> MemberPredictions:
        """Run every member on a labeled batch. `step` is the running evaluation step."""

    @abstractmethod
    def release(self) -> None:
        """Restore the members to standalone modules when a Trainer's run ends."""

    @abstractmethod
    def read_labels_and_task(self, batch: Batch) -> tuple[Tensor, Task]:
        """Return the labels of `batch` and the first member's task. Call in `evaluate_in_isolation`."""

    @abstractmethod
    def find_multilabel_candidate(self, batch: Batch) -> MultilabelCandidate | None:
        """Return None unless `batch` has a target for each output. Call in `evaluate_in_isolation`."""

    @abstractmethod
    def dry_run_loss(self, batch: Batch) -> None:
        """Compute and discard the first member's training loss. Call in `evaluate_in_isolation`."""

    def get_member_loss(self) -> Run | None:
        """Return a function that computes a member's training loss, unless the member defines its own."""
        return None

    def call_hook(self, name: str, *args: object) -> None:  # noqa: B027
        """Forward the Lightning hook `name` to the members."""

    def step_scheduler(self, index: int, scheduler: LRScheduler, metric: Tensor | None) -> None:
        """Step a scheduler of the member at `index`. Only a plateau scheduler receives a `metric`."""
        scheduler.step(*(() if metric is None else (metric,)))

    def override_logits(
        self, index: int, batch: Batch, run: Callable[[Batch], object]
    ) -> AbstractContextManager[Callable[[], Tensor] | None]:
        """Wrap a member's `run(batch)`. Active filters replace this, and yield a getter of their logits."""
        return nullcontext()

    def convert_to_logits(self, outputs: Tensor, index: int, inputs: object) -> Tensor:
        """Return the `(..., outputs)` of the member at `index` as logits, even if the member returns probabilities."""
        if index not in self.returns_probabilities:
            is_probability = is_probability_output(self.modules[index], lambda model: call_model(model, inputs))
            self.returns_probabilities[index] = is_probability
            if is_probability and self.group.multi_label is None and _is_unnormalized(outputs):
                emit_warning(
                    "The members' probabilities do not sum to one, and are normalized. If the task is multi-label, "
                    "give the Ensemble `multi_label=True`."
                )
        if not self.returns_probabilities[index]:
            return outputs
        return self.group.get_task(outputs.shape[-1]).invert_link(outputs)

    def predict_probabilities(self, inputs: object) -> Tensor:
        """Run every member on `inputs`, and return `(batch, members, classes)` probabilities."""
        columns = []
        for index, member in enumerate(self.modules):
            with self.override_logits(index, inputs, partial(call_model, member)) as get_logits:
                outputs = find_logits(call_model(member, inputs))
            outputs = outputs.reshape(outputs.shape[0], -1)
            logits = get_logits() if get_logits else self.convert_to_logits(outputs, index, inputs)
            columns.append(self.group.get_task(logits.shape[1]).to_probabilities(logits))
        return torch.stack(columns, 1)

    def sum_member_losses(
        self, step: Callable[[int, Batch], Tensor | None], batch: Batch, counts: Tensor | None
    ) -> Tensor:
        """Return the sum of `step(index, rows of that member)` over the members. One with too few rows adds zero."""
        losses = []
        for index, member in enumerate(self.modules):
            loss = None
            if counts is None or (counts[:, index] == 1).all():
                loss = step(index, copy_containers(batch))
            elif not _has_too_few_rows(rows := torch.repeat_interleave(counts[:, index].long()), member):
                loss = step(index, take_rows(batch, rows, len(counts)))
            elif self.group.trainer.world_size > 1:
                # The other ranks wait for this one at every collective in the member's forward and backward passes.
                with _preserve_buffers(member):
                    loss = step(index, take_rows(batch, get_dummy_rows(len(counts)), len(counts)))
                loss = None if loss is None else zero_out_loss(loss)
            losses.append(_make_zero_loss(member) if loss is None else loss)
        return torch.stack(losses).sum()


def _is_unnormalized(probabilities: Tensor) -> bool:
    return probabilities.shape[-1] > 1 and bool(((probabilities.float().sum(-1) - 1).abs() > 0.05).any())


def _has_too_few_rows(rows: Tensor, member: nn.Module) -> bool:
    return len(rows) == 0 or (len(rows) == 1 and any(isinstance(layer, BATCH_NORMS) for layer in member.modules()))


def get_dummy_rows(row_count: int) -> Tensor:
    """Return rows on which a member with no data takes part in collectives. Batch norm requires two."""
    return torch.arange(2) % row_count


def zero_out_loss(loss: Tensor) -> Tensor:
    """Return zero, with a backward pass that still traverses the graph of `loss`."""
    return loss.nan_to_num(0.0, 0.0, 0.0) * 0


@contextmanager
def _preserve_buffers(member: nn.Module) -> Iterator[None]:
    """Make a forward pass update copies of the buffers, except SyncBatchNorm's, which must match across ranks."""
    with ExitStack() as restore:
        for module in member.modules():
            if not isinstance(module, nn.SyncBatchNorm):
                for name, buffer in list(module.named_buffers(recurse=False)):
                    restore.callback(setattr, module, name, buffer)
                    setattr(module, name, buffer.clone())
        yield


def _make_zero_loss(member: nn.Module) -> Tensor:
    """Return a loss with a zero gradient for every parameter, since DDP waits for all gradients."""
    return torch.stack([weight.flatten()[:0].sum() for weight in member.parameters() if weight.requires_grad]).sum()
