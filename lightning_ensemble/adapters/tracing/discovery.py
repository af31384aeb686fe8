"""Inference of a model's entry point, head and labels from one batch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import NamedTuple

import torch
from torch import nn

from lightning_ensemble.adapters.base import Invoke, Run
from lightning_ensemble.adapters.spec import ModelSpec
from lightning_ensemble.adapters.steps import make_step_runner
from lightning_ensemble.adapters.tracing import operations as ops
from lightning_ensemble.adapters.tracing.heads import find_head
from lightning_ensemble.adapters.tracing.logit_transform import record_transform
from lightning_ensemble.adapters.tracing.step_trace import record_step
from lightning_ensemble.adapters.tracing.tape import Tape
from lightning_ensemble.adapters.tracing.targets import TargetSpec, find_labels, find_multilabel_target
from lightning_ensemble.adapters.tracing.tracer import Tracer, get_batch_paths
from lightning_ensemble.data.batches import (
    Batch,
    ReadBatch,
    SelectInputs,
    call_model,
    clone_batch,
    copy_containers,
    find_tensors,
    list_input_selectors,
)
from lightning_ensemble.tasks import Multilabel
from lightning_ensemble.utilities.error_handling import raise_resource_error
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.internals import is_lightning_module, is_overridden
from lightning_ensemble.utilities.layers import check_layer_name
from lightning_ensemble.utilities.seeding import get_global_rng_state


class TracedStep(NamedTuple):
    """How to run one model on one batch format.

    Attributes:
        run: Runs the model on a batch, through the method `name`.
        spec: The description of the model that this step's trace gives.
        logits_key: The key of the logits node on a tape of `run`.
    """

    run: Run
    name: str
    spec: ModelSpec
    target: TargetSpec
    logits_key: int
    first_layer: str


def get_row_counts(batch: Batch) -> set[int]:
    """Return the lengths of the tensors in `batch`."""
    return {len(tensor) for tensor in find_tensors(batch).values() if tensor.ndim > 0}


def _run_forward(invoke: Invoke, select: SelectInputs, model: nn.Module, batch: Batch) -> object:
    return call_model(partial(invoke, model, "forward"), select(batch))


def _uses_softmax(tape: Tape) -> bool:
    """Return whether a softmax, and no sigmoid, is applied to the logits."""
    softmaxes = tape.find_operands(ops.SOFTMAX_LOSSES | {"softmax", "log_softmax"})
    return bool(softmaxes) and not tape.find_operands(ops.SIGMOID_LOSSES | ops.SIGMOIDS)


def _has_mixed_targets(trace: Tracer) -> bool:
    """Return whether two losses compare the same input with different targets, as in mixup."""
    return any(
        (first.input_origins, first.input_offset) == (second.input_origins, second.input_offset)
        and not torch.equal(first.target, second.target)
        for first, second in combinations(trace.losses, 2)
    )


def _check_same_inputs(forward: Tracer, failed_steps: list[Tracer]) -> None:
    """Raise unless `forward` gives the first layer the same input as each step did before it failed."""
    for step in failed_steps:
        expected, actual = step.first_layer_input, forward.first_layer_input
        if expected is not None and actual is not None and not torch.equal(expected.flatten(), actual.flatten()):
            raise UnsupportedSetupError("the steps preprocess the inputs, and it would get them unprocessed")


@dataclass(frozen=True)
class StepFinder:
    """Finds the `TracedStep` for batches with the format of `batch`. The fields are arguments of `trace_model`."""

    model: nn.Module
    batch: Batch
    head: str | None
    read_batch: ReadBatch | None
    invoke: Invoke
    allows_unknown_classes: bool

    def _iterate_entry_points(self, first_step: str | None) -> Iterator[tuple[str, Run]]:
        """Yield the steps before `forward`, since a step may preprocess inputs, call layers or postprocess logits."""
        model, read_batch = self.model, self.read_batch
        if is_lightning_module(model):
            names = ["validation_step", "test_step", *(["training_step"] if model.automatic_optimization else [])]
            for name in sorted(names, key=lambda name: name != first_step):
                if is_overridden(model, name):
                    yield name, make_step_runner(model, name, self.invoke)
        if is_overridden(model, "forward"):
            selectors = [lambda batch: read_batch(batch)[0]] if read_batch else list_input_selectors(model, self.batch)
            yield from (("forward", partial(_run_forward, self.invoke, select)) for select in selectors)

    def _create_tracer(self, name: str) -> Tracer:
        return Tracer(self.model, clone_batch(self.batch), protects_weights=name == "training_step")

    def _trace_entry_point(self, name: str, run: Run, failed_steps: list[Tracer]) -> Tracer:
        """Trace `run`, and raise if it is unusable. A deterministic step that fails is added to `failed_steps`."""
        rng_state, trace = get_global_rng_state(), self._create_tracer(name)
        try:
            trace.trace_run(lambda batch: run(self.model, copy_containers(batch)))
        except Exception as error:
            is_unexpected = not isinstance(error, UnsupportedSetupError) and get_global_rng_state() == rng_state
            if name != "forward" and is_unexpected:
                failed_steps.append(trace)
            raise
        if name == "training_step" and (get_global_rng_state() != rng_state or _has_mixed_targets(trace)):
            raise UnsupportedSetupError("it changes the batch at random or mixes samples")
        if name == "forward" and self.read_batch is None:
            _check_same_inputs(trace, failed_steps)
        if name != "forward" and not any(self.head in (None, call.name) for call in trace.calls):
            raise UnsupportedSetupError(f"it does not call {'any layer' if self.head is None else repr(self.head)}")
        return trace

    def _analyze_trace(self, trace: Tracer, name: str, run: Run, may_be_multilabel: bool) -> TracedStep:
        read_batch = self.read_batch
        label_source = self.batch if read_batch is None else read_batch(copy_containers(self.batch))[1]
        spec, layer, row_count = find_head(trace, get_row_counts(label_source), self.head, name == "forward")
        step = record_step(self._create_tracer(name), spec, run)
        is_multilabel = may_be_multilabel and spec.num_outputs > 1 and not _uses_softmax(step.tape)
        if read_batch is None:
            target = find_multilabel_target(trace, layer, step, row_count) if is_multilabel else None
            is_multilabel = target is not None
            target = target or find_labels(trace, layer, row_count, spec.task, self.allows_unknown_classes)
        else:
            is_multilabel &= getattr(label_source, "shape", None) == (row_count, spec.num_outputs)
            label_trace = Tracer(self.model, self.batch).trace_run(lambda batch: read_batch(copy_containers(batch))[1])
            target = TargetSpec(None, get_batch_paths(label_trace.returned_origins), read_batch=read_batch)
        if step.logits is None:
            raise UnsupportedSetupError(
                f"Could not follow the outputs of {spec.head_names} to the logits in `{name}`. Compute the logits in "
                'one module, and name it with `head="name.of.module"`.'
            )
        transform = record_transform(step.tape, step.tracer, step.logits, target.source_paths)
        spec = replace(spec, task=Multilabel(spec.num_outputs) if is_multilabel else spec.task, transform=transform)
        first_layer = next((call for call in trace.calls if call.is_layer), layer).name
        return TracedStep(run, name, spec, target, step.logits.key, first_layer)

    def _reconcile_with_training(self, step: TracedStep) -> TracedStep | None:
        """Return the multi-label `step`, or None if `training_step` shows that its target is, say, a class mask.

        A `step` without a target mask gets that of `training_step`, since only training data may have unknown labels.
        """
        model, name = self.model, "training_step"
        can_train = is_lightning_module(model) and model.automatic_optimization and is_overridden(model, name)
        if not can_train or step.name == name or self.read_batch is not None:
            return step
        try:
            finder, run = replace(self, allows_unknown_classes=False), make_step_runner(model, name, self.invoke)
            training = finder._analyze_trace(self._trace_entry_point(name, run, []), name, run, may_be_multilabel=True)
        except Exception as error:
            # Training batches may have another format.
            raise_resource_error(error)
            return step
        if training.spec.task.has_exclusive_classes:
            return None
        source = step.target if step.target.mask else training.target
        return step._replace(target=replace(step.target, mask=source.mask, is_mask_inverted=source.is_mask_inverted))

    def find_step(self, may_be_multilabel: bool, first_step: str | None = None) -> TracedStep:
        """Return the first entry point that can be traced. Call it inside `evaluate_in_isolation(model)`."""
        if self.head is not None:
            check_layer_name(self.model, self.head, "head")
        failures: dict[str, Exception] = {}
        failed_steps: list[Tracer] = []
        for name, run in self._iterate_entry_points(first_step):
            try:
                trace = self._trace_entry_point(name, run, failed_steps)
            except Exception as error:
                raise_resource_error(error)
                failures.setdefault(name, error)
                continue
            try:
                step = self._analyze_trace(trace, name, run, may_be_multilabel)
                if step.spec.task.has_exclusive_classes:
                    return step
                return self._reconcile_with_training(step) or self._analyze_trace(trace, name, run, False)
            except UnsupportedSetupError as error:
                # With `read_batch`, `forward` can replace an unsupported step, such as one that scores several crops.
                if self.read_batch is None or name == "forward" or not is_overridden(self.model, "forward"):
                    raise
                failures.setdefault(name, error)
        causes = " ".join(f"`{name}` cannot be used: {error}." for name, error in failures.items())
        raise UnsupportedSetupError(
            f"Could not run {type(self.model).__name__} on a batch. {causes} Give the model a `validation_step`, or a "
            "`forward` and `read_batch=lambda batch: (inputs, labels)`."
        ) from next(iter(failures.values()), None)
