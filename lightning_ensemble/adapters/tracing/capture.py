"""Capture of one call's features and logits from a tape, and the runner that does so for inference."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ensemble.adapters.base import MASKED_BELOW, Finished, ModelOutput, exit_step, find_masked_logits
from lightning_ensemble.adapters.explicit import HeadHooks, HeadRecorder
from lightning_ensemble.adapters.spec import HEAD_INPUT, ModelSpec, flatten_rows
from lightning_ensemble.adapters.steps import get_step_arguments
from lightning_ensemble.adapters.tracing.logit_transform import attach_to_heads, is_transform_output
from lightning_ensemble.adapters.tracing.nodes import Node, center_logits, probe_node, replay_node
from lightning_ensemble.adapters.tracing.tape import Tape, TapeHooks
from lightning_ensemble.data.batches import Batch, copy_containers, find_logits, find_tensors
from lightning_ensemble.utilities import internals
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.internals import is_instance_by_name, is_overridden
from lightning_ensemble.utilities.isolation import evaluate_in_isolation
from lightning_ensemble.utilities.layers import get_named_layers

_STEPS = ("predict_step", "validation_step", "test_step", "training_step")


def _make_output(
    spec: ModelSpec, heads: Sequence[Node], key: int, logits: Tensor, masked: Tensor, **affine: Any
) -> ModelOutput:
    """Return a `ModelOutput` with the features of the first call of each of `heads`."""
    features = {head.name: head.features for head in reversed(heads) if head.features is not None}
    # The input of an embedding holds indices, not features.
    others = [features[branch.head] for branch in spec.branches if branch.pooling != "none"]
    layers = {HEAD_INPUT: torch.cat([features[spec.head], *others], 1) if others else features[spec.head]}
    layers |= next(head.layers for head in heads if head.name == spec.head)
    return ModelOutput(layers, logits, masked, key=key, is_first_call=heads[0].order == 0, **affine)


def _replay_logits(node: Node, use_float32: bool) -> tuple[Tensor, Tensor]:
    """Return the `(rows, outputs)` value of `node`, and its mask of excluded classes."""
    logits = flatten_rows(replay_node(node, use_float32=use_float32 and node.function is not None))
    logits = logits.to(node.head_output.device)
    return logits, find_masked_logits(logits) if node.function is None else probe_node(node).find_masked(logits)


def read_heads(heads: Sequence[Node], spec: ModelSpec) -> ModelOutput:
    """Return the output that `spec.transform` computes from `heads`, for code that does not compute the logits."""
    logits, masked = _replay_logits(attach_to_heads(spec.transform.steps, heads), use_float32=True)
    return _make_output(spec, heads, heads[-1].key, logits, masked)


def read_logits_node(node: Node, spec: ModelSpec, keeps_saved_masks: bool = False) -> ModelOutput:
    """Return the output of `spec.transform`, with the shift and the slope of the logits `node` relative to it.

    With `keeps_saved_masks`, a class that the transform always masks stays masked, even if `node` does not mask it.
    """
    step_logits, masked = _replay_logits(node, use_float32=False)
    if is_transform_output(spec.transform, node):
        return _make_output(spec, node.heads, node.key, step_logits, masked)
    saved_node = attach_to_heads(spec.transform.steps, node.heads)
    logits, saved_masked = _replay_logits(saved_node, use_float32=True)
    probe, saved_probe, any_masked = probe_node(node), probe_node(saved_node), masked | saved_masked
    slope, shift = probe.compute_slope(saved_probe, any_masked), None
    # A margin at the label would be measured as a shift, and would leak the label into the prediction.
    if not spec.transform.uses_labels:
        shift = center_logits(
            probe.baseline / slope - saved_probe.baseline, any_masked, spec.task.has_exclusive_classes
        )
    if keeps_saved_masks:
        masked = any_masked
    else:
        logits = torch.where(saved_masked, step_logits / slope, logits)
    return _make_output(spec, node.heads, node.key, logits, masked, shift=shift, slope=slope)


# Returns whether a new node on a tape is the logits.
IsLogits = Callable[[Node, Tape], bool]
OnLogits = Callable[[], None]


def _record_call(
    tape: Tape, call: Callable[[], object], is_logits: IsLogits | None, on_logits: OnLogits | None
) -> Node | None:
    """Record `call` on `tape`, and return the first node that `is_logits` accepts, or else the likeliest logits."""
    matches: list[Node] = []

    def check_node(node: Node, _: Tensor) -> None:
        if is_logits is not None and not matches and is_logits(node, tape):
            matches.append(node)
            if on_logits is not None:
                on_logits()

    tape.on_node = check_node
    with suppress(Finished), tape.record_operations():
        # The return value must stay referenced during `find_logits_node`.
        _returned = call()
    return matches[0] if matches else tape.find_logits_node()


def capture_call(
    hooks: TapeHooks, call: Callable[[], object], is_logits: IsLogits | None = None, on_logits: OnLogits | None = None
) -> ModelOutput | None:
    """Run `call`, and return the model's output. `on_logits` is called as soon as `is_logits` accepts a node.

    Returns None if `call` skips a head, or does not reach logits that the saved transform cannot recompute. To run the
    model on other inputs during `call`, use `suspend_recording()`.
    """
    tape, transform = Tape(hooks), hooks.spec.transform
    node = _record_call(tape, call, is_logits, on_logits)
    if hooks.head_names - {head.name for head in tape.heads}:
        return None
    if not transform.is_replayable and (node is None or not is_transform_output(transform, node)):
        return None
    if node is None or node.function is None:
        return read_heads(tape.heads, hooks.spec)
    return read_logits_node(node, hooks.spec, keeps_saved_masks=True)


def capture_at_key(
    hooks: TapeHooks, call: Callable[[], object], key: int, on_logits: OnLogits, is_head: bool = False
) -> ModelOutput | None:
    """Run `call`, and return the model's output at the logits node with `key`, or None if it is not reached."""
    tape = Tape(hooks, records_operations=not is_head)
    node = _record_call(tape, call, lambda node, _: node.key == key, on_logits)
    if node is None or node.key != key:
        return None
    return read_logits_node(node, hooks.spec) if tape.has_all_heads(node) else read_heads(tape.heads, hooks.spec)


class _NoOpMetric:
    def update(self, *_: object, **__: object) -> None:
        pass

    __call__ = update


class _InterruptibleStep:
    """Runs a step of `model` until `request_exit` is called, so that it neither logs nor updates a metric."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.names = ["log", "log_dict", *dict(model.named_children())]

    def request_exit(self) -> None:
        if not torch.compiler.is_compiling():
            exit_step()
        # The exporter's tracer cannot be interrupted inside a layer, so the step exits at the next layer that it calls.
        vars(self.model).update(dict.fromkeys(self.names, exit_step), forward=lambda *_, **__: None)

    @contextmanager
    def intercept_exit(self) -> Iterator[None]:
        if not torch.compiler.is_compiling():
            with evaluate_in_isolation(self.model):
                yield
            return
        attributes = vars(self.model)
        # A step may already hold a reference to a metric, as in `self.accuracy(self.logits(batch), labels)`.
        metrics = [
            name
            for name, child in self.model.named_children()
            if is_instance_by_name(child, "Metric", "MetricCollection", package="torchmetrics.")
        ]
        attributes.update(dict.fromkeys(metrics, _NoOpMetric()))
        try:
            yield
        finally:
            for name in (*self.names, "forward"):
                attributes.pop(name, None)

    def __call__(self, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        batch: Batch = kwargs or args[0]
        if isinstance(batch, Tensor):
            batch = (*args, batch.new_zeros(batch.shape[0], dtype=torch.long))
        # If `forward` exists and did not reach the head, `predict_step` is the step least likely to reach it.
        names = (*_STEPS[1:], _STEPS[0]) if is_overridden(self.model, "forward") else _STEPS
        step = getattr(self.model, next(name for name in names if is_overridden(self.model, name)))
        try:
            return step(copy_containers(batch), *get_step_arguments(step, 0))
        except Exception:
            # After `request_exit`, a step that is being exported may raise any exception.
            if vars(self.model).get("log") is not exit_step:
                raise
        return None


def _has_plain_head(model: nn.Module, spec: ModelSpec) -> bool:
    """Return whether the logits were the output of one linear layer that masks no class, at fit time."""
    head = get_named_layers(model)[spec.head]
    is_derived = spec.transform.steps or spec.branches or spec.is_resized
    if is_derived or spec.pooling == "whole" or type(head) is not nn.Linear:
        return False
    return head.bias is None or bool(head.bias.min() > MASKED_BELOW / 2)


def _is_possibly_modified(logits: Tensor, has_options: bool) -> bool:
    """Return whether `logits` may have been modified in place.

    Inference mode does not track in-place operations. One that did not occur at fit time requires an additional
    argument, which `has_options` indicates.
    """
    if torch.compiler.is_compiling() or logits.is_inference():
        return has_options and not torch.compiler.is_compiling()
    return internals.was_changed_in_place(logits)


class TracedRunner:
    """Runs `model` by the fastest method that reaches its logits. A method that has failed is not retried."""

    def __init__(self, model: nn.Module, spec: ModelSpec) -> None:
        self.model, self.hooks = model, TapeHooks(model, spec)
        self.uses_forward = is_overridden(model, "forward")
        # A model that returns its head's output unchanged needs no tape.
        self.is_direct = self.uses_forward and _has_plain_head(model, spec)
        if self.is_direct:
            HeadHooks(model, spec).register()

    def _run_directly(self, args: tuple[object, ...], kwargs: dict[str, object]) -> ModelOutput | None:
        """Return the model's output, or None if the model changed its logits after the head, such as by masking."""
        recorder = HeadRecorder(self.hooks.spec)
        result = recorder.run(lambda: self.model(*args, **kwargs))
        if len(recorder.feature_inputs) != 1 or len(recorder.head_outputs) != 1:
            return None
        (logits,) = recorder.head_outputs
        is_returned = result is logits or (bool(find_tensors(result)) and find_logits(result) is logits)
        if not is_returned or logits.ndim != 2 or _is_possibly_modified(logits, len(args) + len(kwargs) > 1):
            return None
        return ModelOutput(recorder.collect_features(), logits, None)

    def _is_logits(self, node: Node, tape: Tape) -> bool:
        transform = self.hooks.spec.transform
        # Logits that depend on the label must be computed without it, by the transform.
        if transform.uses_labels:
            return len(tape.heads) == transform.head_call_count
        return is_transform_output(transform, node)

    def __call__(self, args: tuple[object, ...], kwargs: dict[str, object]) -> ModelOutput:
        if self.is_direct:
            if (output := self._run_directly(args, kwargs)) is not None:
                return output
            self.is_direct = False
        output = capture_call(self.hooks, lambda: self.model(*args, **kwargs)) if self.uses_forward else None
        # `forward` often returns an embedding, and only the steps call the head.
        if output is None and any(is_overridden(self.model, name) for name in _STEPS):
            step = _InterruptibleStep(self.model)
            with step.intercept_exit():
                output = capture_call(self.hooks, lambda: step(args, kwargs), self._is_logits, step.request_exit)
            self.uses_forward = self.uses_forward and output is None
        if output is None:
            raise UnsupportedSetupError(
                f"These inputs did not reach the head, {self.hooks.spec.head!r}, or the logits computed from it."
            )
        return output
