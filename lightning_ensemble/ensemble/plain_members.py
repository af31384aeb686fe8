"""Members that are plain modules, for which the Ensemble supplies the loss and the optimizer."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lightning_ensemble.adapters.base import Run
from lightning_ensemble.adapters.tracing.targets import find_target_mask, is_unknown_mask_name
from lightning_ensemble.data.batches import (
    Batch,
    ReadBatch,
    call_model,
    find_logits,
    find_tensors,
    get_fields,
    read_by_convention,
)
from lightning_ensemble.ensemble import vectorization
from lightning_ensemble.ensemble.members import (
    MemberPredictions,
    Members,
    MultilabelCandidate,
    RunningStep,
    get_dummy_rows,
    zero_out_loss,
)
from lightning_ensemble.ensemble.optimizers import (
    CompositeOptimizer,
    OptimizerConfiguration,
    SchedulerSettings,
    compose_optimizers,
    unpack_configuration,
    wrap_for_clipping,
)
from lightning_ensemble.ensemble.task_check import calls_softmax
from lightning_ensemble.tasks import IGNORED, Task
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.layers import has_lazy_weights
from lightning_ensemble.utilities.lightning_compat import Trainer

if TYPE_CHECKING:
    from lightning_ensemble.ensemble.training import MemberGroup

Loss = Callable[[Tensor, Tensor], Tensor]
MakeOptimizer = Callable[[Iterable[Tensor]], OptimizerConfiguration]

_TRAIN_LOSS = "ensemble/train_loss"
_DEFAULT_OPTIMIZER = partial(torch.optim.Adam, lr=1e-3, fused=True)


def _compute_task_loss(task: Task, logits: Tensor, target: Tensor, counts: Tensor | None) -> Tensor:
    """Return the sum of the members' mean losses, from `(members, rows, logits)` logits."""
    labels = task.encode_targets(target)
    # The mean is over the known labels, of which a multi-label row has several.
    known_counts = (labels != IGNORED).view(len(labels), -1).sum(1)
    weights = known_counts.sign()[None] if counts is None else known_counts.sign() * counts.T.to(labels.device)
    # With classes in dimension 1, the softmax vectorizes over rows, which is much faster than over a few classes.
    losses = task.compute_losses(task.to_logits(logits).mT, labels.expand(len(logits), *labels.shape))
    return (losses * (weights / (weights * known_counts).sum(1, keepdim=True).clamp_min(1))).sum()


def _select_trainable(weights: Iterable[Tensor]) -> list[Tensor]:
    return [weight for weight in weights if weight.requires_grad]


def _is_loss_consumed(trainer: Trainer, batch_idx: int) -> bool:
    """Return whether a logger, the end of the epoch, or a monitor will read this step's loss."""
    consumers = (*trainer.callbacks, *trainer.lr_scheduler_configs)
    return (
        batch_idx in (0, trainer.num_training_batches - 1)
        or trainer.is_last_batch
        or trainer.global_step + 1 == trainer.max_steps
        or (trainer.global_step + 1) % max(1, trainer.log_every_n_steps) == 0  # type: ignore[attr-defined]
        or any(getattr(consumer, "monitor", None) == _TRAIN_LOSS for consumer in consumers)
    )


class PlainMembers(Members):
    """Trains plain modules with the Ensemble's loss and optimizer, as one batched network if that is faster."""

    def __init__(
        self, group: "MemberGroup", read_batch: ReadBatch | None, loss: Loss | None, optimizer: MakeOptimizer | None
    ) -> None:
        super().__init__(group, read_batch)
        self.custom_loss = loss
        self.batch_readers: dict[tuple[object, ...], ReadBatch] = {}
        self.make_optimizer = optimizer or _DEFAULT_OPTIMIZER
        # False for members from `from_members`, which may have been trained with another loss.
        self.has_trained = False
        self.stack = vectorization.StackedModule(self.modules[0]) if vectorization.can_stack(self.modules) else None
        # In a single-device fit, the optimizer updates these leaf tensors, of which the members' parameters are views.
        self.leaf_weights: vectorization.Weights | None = None

    @property
    def is_stacked(self) -> bool:
        """Whether the members currently run as one batched network, and not sequentially."""
        is_sequential = self.group.runs_sequentially
        return self.stack is not None and not is_sequential and vectorization.is_faster_stacked(self.modules[0])

    def split_batch(self, batch: Batch) -> tuple[object, Tensor]:
        """Return a batch's inputs and its target, by `read_batch` or else by convention."""
        if self.read_batch is not None:
            return self.read_batch(batch)
        if (fields := tuple(get_fields(batch))) not in self.batch_readers:
            self.batch_readers[fields] = read_by_convention(self.modules[0], batch)
        inputs, target = self.batch_readers[fields](batch)
        return inputs, self._mask_unknown_labels(batch, inputs, target)

    def _mask_unknown_labels(self, batch: Batch, inputs: object, target: Tensor) -> Tensor:
        """Return `target` with -1 where a mask in `batch` marks a label unknown. A custom loss gets it unchanged."""
        if self.custom_loss is not None or self.group.task_class.has_exclusive_classes:
            return target
        used_tensors = [target, *find_tensors(inputs).values()]
        candidates = {
            path: tensor
            for path, tensor in find_tensors(batch).items()
            if tensor.shape == target.shape and not any(tensor is other for other in used_tensors)
        }
        if (mask := find_target_mask(candidates, by_type=True)) is None:
            return target
        return target.float().masked_fill((candidates[mask] != 0) == is_unknown_mask_name(mask), -1)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"batch_readers": {}, "leaf_weights": None}

    def release(self) -> None:
        self.leaf_weights = None

    def configure_optimizers(self) -> tuple[CompositeOptimizer, list[SchedulerSettings]]:
        self.has_trained = True
        first = self.make_optimizer(_select_trainable(self.modules[0].parameters()))
        optimizer, _ = unpack_configuration(first)
        is_elementwise = type(optimizer) in vectorization.ELEMENTWISE_OPTIMIZERS and len(optimizer.param_groups) == 1
        # DDP synchronizes the gradients of the members' own parameters, so under DDP they are stacked at each step.
        if self.is_stacked and is_elementwise and not self.group.is_distributed:
            self.leaf_weights = vectorization.share_stacked_weights(self.modules)
            return compose_optimizers([self.make_optimizer(_select_trainable(self.leaf_weights.values()))])
        others = [self.make_optimizer(_select_trainable(member.parameters())) for member in self.modules[1:]]
        return compose_optimizers([first, *others])

    def _run_stacked(self, inputs: object) -> Tensor:
        assert self.stack is not None
        return self.stack(self.leaf_weights or vectorization.stack_weights(self.modules), inputs)

    def _run_member(self, index: int, inputs: object) -> Tensor:
        return find_logits(call_model(self.modules[index], inputs))

    def _flatten_to_logits(self, outputs: Tensor, index: int, inputs: object) -> Tensor:
        outputs = outputs if outputs.ndim == 3 else outputs.reshape(*outputs.shape[:2], -1)
        return self.convert_to_logits(outputs, index, inputs)

    def _sum_losses(
        self, outputs: Tensor, index: int, inputs: object, target: Tensor, counts: Tensor | None = None
    ) -> Tensor:
        if self.custom_loss is None:
            logits = self._flatten_to_logits(outputs, index, inputs)
            return _compute_task_loss(self.group.get_task(logits.shape[2]), logits, target, counts)
        losses = []
        for column, member_outputs in enumerate(outputs.unbind()):
            rows: slice | Tensor = slice(None) if counts is None else torch.repeat_interleave(counts[:, column].long())
            selected_outputs = member_outputs[rows]
            if len(selected_outputs):
                losses.append(self.custom_loss(selected_outputs, target[rows]))
            elif self.group.trainer.world_size > 1:
                # The loss may contain a collective, at which the other ranks wait.
                rows = get_dummy_rows(len(member_outputs))
                losses.append(zero_out_loss(self.custom_loss(member_outputs[rows], target[rows])))
            else:
                losses.append(selected_outputs.sum())
        return torch.stack(losses).sum()

    def compute_member_loss(self, index: int, batch: Batch) -> Tensor:
        inputs, target = self.split_batch(batch)
        return self._sum_losses(self._run_member(index, inputs)[None], index, inputs, target)

    def compute_loss(self, batch: Batch, batch_idx: int, counts: Tensor | None) -> Tensor:
        is_stacked = self.leaf_weights or self.is_stacked
        if is_stacked:
            inputs, target = self.split_batch(batch)
            total = self._sum_losses(self._run_stacked(inputs), 0, inputs, target, counts)
        else:
            total = self.sum_member_losses(self.compute_member_loss, batch, counts)
        # Logging takes a tenth of the time of a small stacked step.
        if not is_stacked or _is_loss_consumed(self.group.trainer, batch_idx):
            self.group.log(_TRAIN_LOSS, total.detach() / len(self.modules), prog_bar=True)
        return total

    def read_labels_and_task(self, batch: Batch) -> tuple[Tensor, Task]:
        inputs, target = self.split_batch(batch)
        if not isinstance(target, Tensor):
            raise UnsupportedSetupError(f"Expected the target to be a tensor, but got {type(target).__name__}.")
        task = self.group.get_task(self._run_member(0, inputs).shape[1:].numel())
        return task.encode_targets(target), task

    def find_multilabel_candidate(self, batch: Batch) -> MultilabelCandidate | None:
        inputs, target = self.split_batch(batch)
        if not isinstance(target, Tensor) or target.ndim != 2 or target.shape[1] == 1:
            return None
        # A lazy layer must initialize its weights in the first real step.
        if not has_lazy_weights(self.modules[0]):
            outputs = self._run_member(0, inputs)
            loss = self.custom_loss
            if outputs.shape != target.shape or (loss is not None and calls_softmax(lambda: loss(outputs, target))):
                return None
        return MultilabelCandidate(lambda batch: self.split_batch(batch)[1], may_be_soft=False)

    def get_member_loss(self) -> Run | None:
        if not self.has_trained and self.custom_loss is None:
            return None
        return lambda member, batch: self.compute_member_loss(self.modules.index(member), batch)

    def dry_run_loss(self, batch: Batch) -> None:
        inputs, target = self.split_batch(batch)
        # The default loss raises for anything but class labels, so running it gives no information.
        if self.custom_loss is not None:
            self.custom_loss(self._run_member(0, inputs), target)

    def clip_gradients(self, optimizer: CompositeOptimizer, value: float | None, algorithm: str | None) -> None:
        if not value:
            return
        if self.leaf_weights is None or algorithm == "value":
            for member_optimizer in optimizer.optimizers:
                self.group.clip_gradients(wrap_for_clipping(member_optimizer), value, algorithm)
            return
        gradients = [weight.grad for weight in self.leaf_weights.values() if weight.grad is not None]
        norms = torch.stack([gradient.reshape(len(gradient), -1).norm(dim=1) for gradient in gradients]).norm(dim=0)
        # The formula, with its 1e-6, is that of `torch.nn.utils.clip_grad_norm_`.
        factors = (value / (norms + 1e-6)).clamp_max(1)
        for gradient in gradients:
            gradient.mul_(factors.view(-1, *[1] * (gradient.ndim - 1)))

    def predict_probabilities(self, inputs: object) -> Tensor:
        if not self.is_stacked:
            return super().predict_probabilities(inputs)
        outputs = self._flatten_to_logits(self._run_stacked(inputs), 0, inputs)
        task = self.group.get_task(outputs.shape[2])
        return task.to_probabilities(task.to_logits(outputs).mT, class_dim=1).permute(2, 0, 1)

    def predict_batch(self, batch: Batch, step: RunningStep | None = None) -> MemberPredictions:
        inputs, target = self.split_batch(batch)
        probabilities = self.predict_probabilities(inputs)
        task = self.group.get_task(probabilities.shape[2])
        return MemberPredictions(probabilities, task.encode_targets(target), task)
