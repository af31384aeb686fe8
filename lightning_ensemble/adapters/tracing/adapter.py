"""The adapter that runs a user's own step, and follows its operations from the head to the logits."""

from collections.abc import Callable, Hashable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import cast

from torch import Tensor, nn

from lightning_ensemble.adapters.base import (
    ComputeLogits,
    Finished,
    Invoke,
    LogitOverride,
    MeasureGradient,
    ModelAdapter,
    ModelOutput,
    Run,
    Runner,
    exit_step,
    invoke_directly,
    make_logits_handler,
    suspend_recording,
)
from lightning_ensemble.adapters.steps import make_step_runner, make_training_loss_runner
from lightning_ensemble.adapters.tracing.capture import TracedRunner, capture_at_key, capture_call
from lightning_ensemble.adapters.tracing.discovery import StepFinder, TracedStep, get_row_counts
from lightning_ensemble.adapters.tracing.heads import find_head
from lightning_ensemble.adapters.tracing.logit_override import TracedOverride
from lightning_ensemble.adapters.tracing.nodes import Node
from lightning_ensemble.adapters.tracing.step_trace import compute_loss_gradient
from lightning_ensemble.adapters.tracing.tape import Tape, TapeHooks
from lightning_ensemble.adapters.tracing.targets import TargetRecorder, mask_unknown
from lightning_ensemble.adapters.tracing.tracer import Tracer
from lightning_ensemble.data.batches import Batch, ReadBatch, clone_batch
from lightning_ensemble.utilities.error_handling import raise_resource_error
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.internals import is_lightning_module, is_overridden
from lightning_ensemble.utilities.isolation import evaluate_in_isolation


@dataclass(frozen=True, eq=False)
class TracedAdapter(ModelAdapter):
    """Runs batches through `bound_step`, which `trace_model` and `bind_batches` set."""

    bound_step: TracedStep | None = None

    @property
    def step(self) -> TracedStep:
        assert self.bound_step is not None
        return self.bound_step

    @cached_property
    def hooks(self) -> TapeHooks:
        return TapeHooks(self.model, self.spec)

    def bind_batches(self, batch: Batch, head: str | None, read_batch: ReadBatch | None) -> "TracedAdapter":
        finder = StepFinder(self.model, batch, head, read_batch, self.invoke, self.allows_unknown_classes)
        step = finder.find_step(may_be_multilabel=not self.spec.task.has_exclusive_classes)
        return replace(self, bound_step=step, first_layer=step.first_layer)

    @property
    def batch_format(self) -> Hashable:
        return self.step.target, self.step.name, self.step.logits_key

    @property
    def ignore_index(self) -> int:
        return self.step.target.ignore_index

    def run_batch(self, batch: Batch, on_logits: Callable[[], None] | None = None) -> tuple[ModelOutput, Tensor]:
        step = self.step
        recorder = TargetRecorder(self.spec.num_outputs, self.stops_early) if step.target.is_derived else None
        # The target is read first, since steps often pop it from the batch.
        target = None if recorder else step.target.get_target(batch)
        is_unknown = step.target.get_unknown_mask(batch)
        handle_logits = make_logits_handler(on_logits, self.stops_early and not recorder)
        call, is_head = partial(step.run, self.model, batch), not step.spec.transform.steps
        with recorder or nullcontext():
            output = capture_at_key(self.hooks, call, step.logits_key, handle_logits, is_head)
        target = recorder.target if recorder else target
        if output is None or target is None:
            raise UnsupportedSetupError(
                f"A batch did not reach the head, {self.spec.head!r}, or its loss, or it got there by other operations "
                "than the first batch did. Compute the logits in the same way for every batch."
            )
        if recorder and len(target) < len(output.logits):
            target = cast(Tensor, recorder.expand_target(self.ignore_index))
        return output, mask_unknown(target, is_unknown)

    def read_target(self, batch: Batch) -> Tensor:
        if not (target := self.step.target).is_derived:
            return mask_unknown(target.get_target(batch), target.get_unknown_mask(batch))
        with evaluate_in_isolation(self.model):
            return replace(self, stops_early=False).run_batch(clone_batch(batch))[1]

    def read_test_labels(self, batch: Batch) -> Tensor | None:
        if not self.step.target.is_derived:
            return super().read_test_labels(batch)
        recorder = TargetRecorder(self.spec.num_outputs, self.stops_early)
        with evaluate_in_isolation(self.model), suppress(Finished), recorder:
            self.step.run(self.model, clone_batch(batch))
        if (target := recorder.expand_target(self.ignore_index)) is None:
            return None
        return self._encode_targets(mask_unknown(target, self.step.target.get_unknown_mask(batch)))

    def create_runner(self) -> Runner:
        return TracedRunner(self.model, self.spec)

    def capture_output(self, call: Callable[[], object], key: int | None) -> ModelOutput | None:
        return capture_call(self.hooks, call) if key is None else capture_at_key(self.hooks, call, key, exit_step)

    def create_override(self, compute_logits: ComputeLogits, is_checked: bool) -> LogitOverride:
        return TracedOverride(self.hooks, compute_logits, is_checked)

    def check_override(self, batch: Batch, compute_logits: ComputeLogits) -> None:
        if self.step.name == "training_step":
            # The filters never run in `training_step`, which may also modify the weights after its loss.
            return
        for compute in (None, compute_logits):
            override = TracedOverride(self.hooks, compute, is_checked=True)
            with evaluate_in_isolation(self.model), override.activate():
                try:
                    _returned = self.step.run(self.model, clone_batch(batch))
                except UnsupportedSetupError:
                    raise
                except Exception as error:
                    raise_resource_error(error)
                    # Without a Trainer, a step may fail after its logits. It must then also fail without the filters.
                    if not override.has_called_head or not self._has_same_failure(batch, error):
                        raise

    def _has_same_failure(self, batch: Batch, error: Exception) -> bool:
        """Return whether the step raises the same `error` when nothing records or replaces its logits."""
        try:
            with suspend_recording():
                self.step.run(self.model, clone_batch(batch))
        except Exception as plain_error:
            return type(plain_error) is type(error) and str(plain_error) == str(error)
        return False

    def check_test_step(self, batch: Batch) -> None:
        model, head = self.model, self.spec.head
        if not (self.stops_early and is_lightning_module(model) and is_overridden(model, "test_step")):
            return

        def exit_at_head(node: Node, _: Tensor) -> None:
            if node.name == head:
                exit_step()

        run = partial(make_step_runner(model, "test_step", self.invoke), model)
        try:
            with Tape(self.hooks, exit_at_head, records_operations=False).record_operations():
                trace = Tracer(model, clone_batch(batch), protects_weights=True).trace_run(run)
                other_head = find_head(trace, get_row_counts(batch), None, is_forward=False)[0].head
        except Finished:
            return
        except Exception as error:
            # Test batches may have another format. The override repeats this check on the first test batch.
            raise_resource_error(error)
            return
        raise UnsupportedSetupError(
            f"`{self.step.name}` takes its logits from {head!r}, but `test_step` takes them from {other_head!r}, and "
            f"filters serve one head. Choose it with `head={other_head!r}` or `head={head!r}`."
        )

    def create_gradient_probe(self, member_loss: Run | None) -> MeasureGradient | None:
        model, run = self.model, member_loss
        if is_lightning_module(model) and is_overridden(model, "training_step"):
            # With manual optimization the step must be interrupted, which FSDP does not allow.
            can_trace = model.automatic_optimization or self.stops_early
            run = make_training_loss_runner(model, self.invoke) if can_trace else None
        return run and partial(compute_loss_gradient, model, self.spec, run, is_sharded=not self.stops_early)


def trace_model(
    model: nn.Module,
    batch: Batch,
    head: str | None = None,
    read_batch: ReadBatch | None = None,
    invoke: Invoke = invoke_directly,
    first_step: str | None = None,
    may_be_multilabel: bool = False,
    allows_unknown_classes: bool = False,
) -> TracedAdapter:
    """Return an adapter for batches with the format of `batch`. Call it inside `evaluate_in_isolation(model)`.

    Args:
        batch: One batch, as a step receives it. It is not modified.
        head: The name of the module that outputs the logits. By default, it is inferred from a trace.
        read_batch: Returns a batch's inputs and labels. By default, they are inferred from the same trace.
        first_step: The name of the step to try first.
        may_be_multilabel: Whether a target with one value per logit is multi-label, unless a softmax is applied to the
            logits. One batch cannot determine this, so the caller must.
    """
    finder = StepFinder(model, batch, head, read_batch, invoke, allows_unknown_classes)
    step = finder.find_step(may_be_multilabel, first_step)
    return TracedAdapter(model, step.spec, invoke, True, allows_unknown_classes, step.first_layer, step)
