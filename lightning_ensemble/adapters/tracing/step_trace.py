"""A step's trace and tape together, and from them the gradient of a user's training loss at uniform logits."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_ensemble.adapters.base import Run, find_masked_logits
from lightning_ensemble.adapters.spec import ModelSpec, flatten_rows
from lightning_ensemble.adapters.tracing import operations as ops
from lightning_ensemble.adapters.tracing.logit_transform import attach_to_heads
from lightning_ensemble.adapters.tracing.nodes import Node, center_logits, make_uniform_logits, probe_node, replay_node
from lightning_ensemble.adapters.tracing.tape import Tape, TapeHooks
from lightning_ensemble.adapters.tracing.tracer import Tracer, get_batch_paths
from lightning_ensemble.data.batches import Batch, clone_batch
from lightning_ensemble.functional.class_weights import to_two_class_gradient
from lightning_ensemble.tasks import IGNORED, Task
from lightning_ensemble.utilities.error_handling import raise_resource_error
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.isolation import enable_float32_gradients


class StepTrace(NamedTuple):
    """One run of a step, with the nodes of its logits and of the loss that it returned, if it has them."""

    tracer: Tracer
    tape: Tape
    logits: Node | None
    loss: Node | None


def record_step(tracer: Tracer, spec: ModelSpec, run: Run) -> StepTrace:
    """Record `run` on the model and the batch of `tracer`. Call it inside `evaluate_in_isolation`."""
    tape, result = Tape(TapeHooks(tracer.model, spec)), None

    def run_on_tape(batch: Batch) -> None:
        nonlocal result
        with tape.record_operations():
            result = run(tracer.model, batch)

    tracer.trace_run(run_on_tape)
    loss = result.get("loss") if isinstance(result, dict) else result
    loss_node = tape.tensor_nodes.get(loss) if isinstance(loss, Tensor) and loss.numel() == 1 else None
    return StepTrace(tracer, tape, tape.find_logits_node(), loss_node)


@contextmanager
def _enable_temporary_gradients(model: nn.Module) -> Iterator[None]:
    """Enable autograd for the block, and then restore each parameter's `grad`."""
    original_gradients = {parameter: parameter.grad for parameter in model.parameters()}
    model.zero_grad()
    try:
        with torch.enable_grad():
            yield
    finally:
        for parameter, gradient in original_gradients.items():
            parameter.grad = gradient


def _record_training_step(model: nn.Module, spec: ModelSpec, run: Run, batch: Batch, is_sharded: bool) -> StepTrace:
    """Record `run`, which may fail only after its loss. Writes to the weights are skipped, unless `is_sharded`."""
    errors: list[Exception] = []

    def run_until_error(model: nn.Module, batch: Batch) -> object:
        try:
            return run(model, batch)
        except Exception as error:
            errors.append(error)
            return None

    # Adversarial training and gradient penalties need autograd. FSDP allows no backward pass outside training.
    for uses_autograd in (False,) if is_sharded else (False, True):
        with _enable_temporary_gradients(model) if uses_autograd else nullcontext():
            errors.clear()
            tracer = Tracer(model, clone_batch(batch), protects_weights=not is_sharded, skips_writes=True)
            step = record_step(tracer, spec, run_until_error)
        if not errors:
            return step
        raise_resource_error(errors[0])
    # The loss is the last scalar that depends on both normalized logits and a field of the batch.
    for node in reversed(step.tape.nodes):
        is_candidate = node.shape == () and node.is_normalized
        if is_candidate and get_batch_paths(tracer.find_origins([other.constants for other in node.get_ancestors()])):
            return step._replace(loss=node)
    raise UnsupportedSetupError(
        f"The class weights cannot be measured, since `training_step` raises {errors[0]!r} before it computes its "
        "loss. Create whatever the step needs before the filters are fitted, or pass its DataModule to `fit`."
    ) from errors[0]


def _make_uniform_inputs(loss: Node, spec: ModelSpec) -> tuple[dict[Node, Tensor], float]:
    """Return values for ancestors of `loss` that make the logits uniform, and the sign of their effect on them."""
    operations = spec.transform.operations
    if nodes := [node for node in loss.get_ancestors() if not node.is_alias and node.list_operations() == operations]:
        return {node: torch.zeros(node.shape, device=node.head_output.device) for node in nodes}, 1.0
    # The logit transform differs in training, so the head outputs compensate for the offset that evaluation adds.
    logits = attach_to_heads(spec.transform.steps, loss.heads)
    probe = probe_node(logits)
    masked = find_masked_logits(probe.baseline)
    slope = probe.compute_slope(probe_node(logits.heads[0]), masked)
    offset = center_logits(probe.baseline, masked, spec.task.has_exclusive_classes)[0] / slope
    inputs = {head: make_uniform_logits(head.head_output) - offset.view(head.shape[1:]) for head in loss.heads}
    return inputs, float(slope.sign())


def _compute_gradient(loss: Node, spec: ModelSpec, row_count: int) -> Tensor | None:
    for node in loss.get_ancestors():
        # With class weights, label smoothing can reverse the gradient's sign at uniform logits. It does not change
        # which class is favored.
        if node.name == "cross_entropy":
            node.kwargs["label_smoothing"] = 0.0
    with enable_float32_gradients(loss.head_output.device):
        inputs, sign = _make_uniform_inputs(loss, spec)
        value = replay_node(loss, {node: tensor.requires_grad_() for node, tensor in inputs.items()}, use_float32=True)
        if not value.requires_grad:
            return None
        gradients = torch.autograd.grad(value.sum(), list(inputs.values()), allow_unused=True)
    terms = [flatten_rows(gradient) for gradient in gradients if gradient is not None and len(gradient) == row_count]
    return to_two_class_gradient(sign * sum(terms[1:], terms[0])) if terms else None


def _is_builtin_loss(node: Node) -> bool:
    """Return whether `node` is a call of one of PyTorch's classification losses on all the logits."""
    is_loss = node.name in ops.LOGIT_LOSSES and len(node.args) > 1 and isinstance(node.args[0], Node)
    return is_loss and (node.args[0].is_full_size or node.args[0].find_single_logit() is not None)


def _get_loss_target(loss: Node) -> Tensor:
    target = loss.args[1]
    return (replay_node(target) if isinstance(target, Node) else target).float()


def _match_labels_to_rows(loss: Node, labels: Tensor, task: Task) -> Tensor:
    """Return a label per row of the built-in `loss`, which may cover augmented copies or a subset of the batch."""
    if (row_count := loss.args[0].shape[0]) == len(labels):
        return labels
    target = _get_loss_target(loss)
    if task.has_exclusive_classes and target.shape == (row_count,) and torch.equal(target, target.round()):
        return target.long().masked_fill(target == loss.kwargs.get("ignore_index", IGNORED), IGNORED)
    return labels[torch.arange(row_count, device=labels.device) % len(labels)]


def _replace_target(loss: Node, labels: Tensor, task: Task) -> Node:
    scores, target, *other_args = loss.args
    if loss.name in ops.SOFTMAX_LOSSES:
        target = labels.masked_fill(labels == IGNORED, 0)
    else:
        # A single output is the last class's.
        target = task.to_indicators(labels)[:, -target.shape[1:].numel() :].to(target).reshape(target.shape)
    return replace(loss, args=(scores, target, *other_args))


def compute_loss_gradient(
    model: nn.Module, spec: ModelSpec, run: Run, batch: Batch, labels: Tensor, is_sharded: bool
) -> tuple[Tensor, Tensor] | None:
    """Return the `(rows, classes)` gradient of the loss that `run` returns and each row's label, both on the CPU.

    Returns None if that loss is not a differentiable function of the head's output.
    """
    first, second = (_record_training_step(model, spec, run, batch, is_sharded) for _ in range(2))
    losses = list(filter(_is_builtin_loss, first.tape.nodes))
    labels = _match_labels_to_rows(losses[0], labels, spec.task) if losses else labels
    has_one_target = all(torch.equal(_get_loss_target(loss), _get_loss_target(losses[0])) for loss in losses[1:])
    if first.loss is not None and second.loss is not None and has_one_target:
        gradient, repeated = (_compute_gradient(loss, spec, len(labels)) for loss in (first.loss, second.loss))
        # An unknown label may give NaN, which invalidates the other columns only if the classes are exclusive.
        allows_nan = not spec.task.has_exclusive_classes
        if gradient is not None and repeated is not None and gradient.allclose(repeated, 1e-3, equal_nan=allows_nan):
            return gradient.cpu(), labels.cpu()
    # The step mixes samples or draws random targets, so evaluate its loss function on the true labels.
    gradient = _compute_gradient(_replace_target(losses[0], labels, spec.task), spec, len(labels)) if losses else None
    return None if gradient is None else (gradient.cpu(), labels.cpu())
