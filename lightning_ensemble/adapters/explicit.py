"""The adapter for a model whose head, batch format and task are given. It uses forward hooks, and traces nothing."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_ensemble.adapters.base import (
    ComputeLogits,
    Finished,
    LogitOverride,
    ModelAdapter,
    ModelOutput,
    Runner,
    exit_step,
    find_masked_logits,
    make_logits_handler,
)
from lightning_ensemble.adapters.pooling import LayerHooks, LayerRecorder
from lightning_ensemble.adapters.spec import HEAD_INPUT, ModelSpec, flatten_rows, pool_features
from lightning_ensemble.data.batches import (
    Batch,
    ReadBatch,
    call_model,
    find_first_tensor,
)
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.layers import (
    check_layer_name,
    get_named_layers,
    to_full_tensor,
)

# A server may call one predictor from several threads.
_thread = threading.local()


class HeadRecorder(LayerRecorder):
    """The tensors that `HeadHooks` record during one run. A result of `on_output` replaces the head's output."""

    def __init__(self, spec: ModelSpec, on_output: Callable[[ModelOutput], Tensor | None] | None = None) -> None:
        super().__init__()
        self.spec, self.on_output = spec, on_output
        self.feature_inputs: list[Tensor] = []
        self.head_outputs: list[Tensor] = []

    def record_features(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, object]) -> None:
        features: Any = args[0] if args and isinstance(args[0], Tensor) else find_first_tensor(args, kwargs)
        # The layers that follow may modify unpooled features in place.
        self.feature_inputs.append(features.clone() if self.spec.pooling == "whole" else features)

    def record_logits(self, _: nn.Module, args: object, output: Tensor) -> Tensor | None:
        self.head_outputs.append(output)
        if self.on_output is None:
            return None
        logits = flatten_rows(output).clone()
        call_count, masked = len(self.head_outputs), find_masked_logits(logits)
        replacement = self.on_output(
            ModelOutput(self.collect_features(), logits, masked, key=call_count, is_first_call=call_count == 1)
        )
        return None if replacement is None else replacement.reshape(output.shape).to(output)

    def collect_features(self) -> dict[str, Tensor]:
        """Return the features of the latest call of the head, by layer name."""
        features = pool_features(to_full_tensor(self.feature_inputs[-1]), self.spec.pooling)
        return {HEAD_INPUT: features} | self.collect_layers(features.shape[0])

    def run[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function` with this as the thread's only active recorder."""
        outer_recorder, _thread.recorder = getattr(_thread, "recorder", None), self
        try:
            return function()
        finally:
            _thread.recorder = outer_recorder


def _dispatch(owner: HeadRecorder | None, method: Callable[..., Any], *arguments: object) -> Any:
    recorder = getattr(_thread, "recorder", None)
    return method(recorder, *arguments) if recorder is not None and owner in (None, recorder) else None


class HeadHooks:
    """The feature layer, the head and the inner layers of a model with one branch."""

    def __init__(self, model: nn.Module, spec: ModelSpec) -> None:
        check_layer_name(model, spec.head, "head")
        modules = get_named_layers(model)
        self.feature_layer, self.head = modules[spec.feature_layer], modules[spec.head]
        self.layers = LayerHooks(model, spec.layers)

    def register(self, owner: HeadRecorder | None = None) -> list[RemovableHandle]:
        """Register hooks that report to the thread's active recorder, if it is `owner` or `owner` is None."""
        make_hook = partial(partial, _dispatch, owner)
        return [
            *self.layers.register(make_hook),
            self.feature_layer.register_forward_pre_hook(make_hook(HeadRecorder.record_features), with_kwargs=True),
            self.head.register_forward_hook(make_hook(HeadRecorder.record_logits)),
        ]

    @contextmanager
    def record(self, recorder: HeadRecorder) -> Iterator[None]:
        """Report to `recorder` within the block."""
        with ExitStack() as stack:
            for handle in self.register(recorder):
                stack.enter_context(handle)
            stack.callback(setattr, _thread, "recorder", getattr(_thread, "recorder", None))
            _thread.recorder = recorder
            yield


def make_unreached_error(head: str) -> UnsupportedSetupError:
    """Return the error for a `forward` that does not call `head`."""
    return UnsupportedSetupError(
        f"Expected `forward` to call `head={head!r}`, but it did not. With `head`, `read_batch` and `task`, only "
        "`forward` is run. Omit `task` to have the model's steps traced."
    )


class _HookRunner:
    """Runs a private copy of a model, which has permanent hooks."""

    def __init__(self, adapter: "ExplicitAdapter") -> None:
        self.model, self.spec = adapter.model, adapter.spec
        adapter.hooks.register()

    def __call__(self, args: tuple[object, ...], kwargs: dict[str, object]) -> ModelOutput:
        outputs: list[ModelOutput] = []
        HeadRecorder(self.spec, outputs.append).run(lambda: self.model(*args, **kwargs))
        if not outputs:
            raise make_unreached_error(self.spec.head)
        return outputs[0]


class _HookOverride(LogitOverride):
    """Replaces each output of the head."""

    def __init__(self, adapter: "ExplicitAdapter", compute_logits: ComputeLogits) -> None:
        self.adapter, self.compute_logits = adapter, compute_logits
        self.outputs: list[tuple[ModelOutput, Tensor]] = []

    def _replace_output(self, output: ModelOutput) -> Tensor:
        with torch.autocast(output.logits.device.type, enabled=False):
            self.outputs.append((output, self.compute_logits(output)))
            # Clone, since the step may modify its logits in place.
            return self.adapter.spec.task.to_outputs(self.outputs[-1][1]).clone()

    @contextmanager
    def activate(self) -> Iterator[None]:
        with self.adapter.hooks.record(HeadRecorder(self.adapter.spec, self._replace_output)):
            yield

    @property
    def has_called_head(self) -> bool:
        return bool(self.outputs)

    def get_outputs(self) -> tuple[ModelOutput, Tensor]:
        return self.outputs[0]


@dataclass(frozen=True, eq=False)
class ExplicitAdapter(ModelAdapter):
    """Calls `forward` on the inputs that `read_batch` returns. The head's output is the logits."""

    read_batch: ReadBatch | None = None

    @cached_property
    def hooks(self) -> HeadHooks:
        return HeadHooks(self.model, self.spec)

    def bind_batches(self, batch: Batch, head: str | None, read_batch: ReadBatch | None) -> Self:
        if read_batch is None:
            raise UnsupportedSetupError(
                "These filters were fitted with `read_batch`, and a file cannot hold a function. Pass it again, as in "
                "`FilterTrainingCallback.load(path, read_batch=read_batch)`."
            )
        return replace(self, read_batch=read_batch)

    @property
    def batch_format(self) -> Hashable:
        return self.read_batch

    def _capture(
        self, call: Callable[[], object], key: int, on_logits: Callable[[], None] | None
    ) -> ModelOutput | None:
        """Return the output of the head's call number `key`, counted from 1."""
        outputs: list[ModelOutput] = []

        def store_output(output: ModelOutput) -> None:
            if output.key == key:
                outputs.append(output)
                if on_logits is not None:
                    on_logits()

        with suppress(Finished), self.hooks.record(HeadRecorder(self.spec, store_output)):
            call()
        return next(iter(outputs), None)

    def capture_output(self, call: Callable[[], object], key: int | None) -> ModelOutput | None:
        return self._capture(call, key or 1, None if key is None else exit_step)

    def run_batch(self, batch: Batch, on_logits: Callable[[], None] | None = None) -> tuple[ModelOutput, Tensor]:
        assert self.read_batch is not None
        inputs, target = self.read_batch(batch)
        forward = partial(call_model, partial(self.invoke, self.model, "forward"), inputs)
        if (output := self._capture(forward, 1, make_logits_handler(on_logits, self.stops_early))) is None:
            raise make_unreached_error(self.spec.head)
        return output, target

    def read_target(self, batch: Batch) -> Tensor:
        assert self.read_batch is not None
        return self.read_batch(batch)[1]

    def create_runner(self) -> Runner:
        return _HookRunner(self)

    def create_override(self, compute_logits: ComputeLogits, is_checked: bool) -> LogitOverride:
        return _HookOverride(self, compute_logits)
