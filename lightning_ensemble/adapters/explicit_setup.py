"""Creation of an `ExplicitAdapter`: checks of `head` and `read_batch`, and selection of the feature layer."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_ensemble.adapters.base import Invoke
from lightning_ensemble.adapters.explicit import ExplicitAdapter, make_unreached_error
from lightning_ensemble.adapters.spec import ModelSpec, flatten_rows
from lightning_ensemble.data.batches import Batch, ReadBatch, call_model, clone_batch, copy_containers
from lightning_ensemble.tasks import TaskType, create_task
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.internals import is_overridden
from lightning_ensemble.utilities.layers import CONVOLUTIONS, check_layer_name, get_named_layers, has_weight_matrix


class _ForwardPass(NamedTuple):
    """The record of one call of `forward`.

    Attributes:
        logits: The head's first output.
        calls: The name and input of each layer with weights that ran up to then.
        consumers: The names of the layers with weights whose input was that output.
        result: The return value of `forward`.
    """

    logits: Any
    calls: list[tuple[str, Tensor]]
    consumers: list[str]
    result: object


def _record_forward(model: nn.Module, head: str, run: Callable[[], object]) -> _ForwardPass:
    outputs: list[object] = []
    calls: list[tuple[str, Tensor]] = []
    consumers: list[str] = []

    def record_call(name: str, _: nn.Module, args: tuple[object, ...]) -> None:
        if args and isinstance(args[0], Tensor):
            if not outputs:
                calls.append((name, args[0]))
            elif args[0] is outputs[0]:
                consumers.append(name)

    def record_output(_: nn.Module, args: object, output: object) -> None:
        # `forward` may go on to modify the output in place.
        outputs.extend((output, output.clone() if isinstance(output, Tensor) else output))

    modules = get_named_layers(model)
    with ExitStack() as hooks:
        for name, module in modules.items():
            if has_weight_matrix(module) and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(partial(record_call, name)))
        hooks.enter_context(modules[head].register_forward_hook(record_output))
        result = run()
    if not outputs:
        raise make_unreached_error(head)
    return _ForwardPass(outputs[1], calls, consumers, result)


def _determines_logits(model: nn.Module, name: str, head: str, run: Callable[[], object]) -> bool:
    """Return whether the logits depend on a sample only through the input of the layer `name`."""
    layer = get_named_layers(model)[name]
    with layer.register_forward_pre_hook(lambda _, args: (torch.zeros_like(args[0]), *args[1:])):
        logits = _record_forward(model, head, run).logits.float()
    return torch.allclose(logits, logits[:1], 1e-2, 1e-4, equal_nan=True)


def _is_bounded(model: nn.Module, name: str, head: str, run: Callable[[], object]) -> bool:
    """Return whether the head's outputs span [0, 1] when those of the layer `name` span [-100, 100]."""

    def replace_output(_: nn.Module, args: object, output: object) -> Tensor | None:
        if not isinstance(output, Tensor):
            return None
        values = 100 * torch.arange(output.numel()).cos()
        return values.view(output.shape).to(output)

    with get_named_layers(model)[name].register_forward_hook(replace_output):
        outputs = _record_forward(model, head, run).logits
    return bool(0 <= outputs.min() < 0.1 and 0.9 < outputs.max() <= 1)


def _find_scale(logits: Tensor, result: object) -> float | None:
    """Return the factor by which `result` is a multiple of `logits`, or None if it is not one, or if it is 1."""
    if not (isinstance(result, Tensor) and result.is_floating_point() and result.numel() == logits.numel() > 1):
        return None
    source, target = logits.flatten().float(), result.flatten().float()
    scale = float(source @ target / (source @ source))
    return scale if abs(scale - 1) > 0.02 and torch.allclose(source * scale, target, 1e-2, 1e-4) else None


def _check_logits(model: nn.Module, head: str, forward: _ForwardPass, run: Callable[[], object]) -> None:
    """Raise if the head's output is evidently not the model's logits."""
    logits, prefix = forward.logits, f"Expected `head={head!r}` to give"
    if not isinstance(logits, Tensor) or logits.ndim == 0 or sum(size > 1 for size in logits.shape[1:]) > 1:
        description = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise UnsupportedSetupError(
            f"{prefix} (batch, classes) logits, but got {description}. Name a module that includes any pooling."
        )
    if forward.consumers and isinstance(forward.result, Tensor):
        raise UnsupportedSetupError(f"{prefix} the logits, but its output is the input of {forward.consumers[0]!r}.")
    if (scale := _find_scale(logits, forward.result)) is not None:
        raise UnsupportedSetupError(
            f"{prefix} the logits, but `forward` multiplies its output by {scale:.3g}. Name a module that includes "
            "the scale, or omit `task` to have the model's steps traced."
        )
    if forward.calls and (layer := forward.calls[-1][0]) != head and _is_bounded(model, layer, head, run):
        raise UnsupportedSetupError(f"{prefix} logits, but it gives probabilities. Try `head={layer!r}`.")


def _read_inputs(read_batch: ReadBatch, batch: Batch) -> Any:
    """Return the inputs of a copy of `batch`. Raise unless `read_batch` returns inputs and a tensor of labels."""
    fields: object = read_batch(copy_containers(clone_batch(batch)))
    if not (isinstance(fields, tuple | list) and len(fields) == 2 and isinstance(fields[1], Tensor)):
        types = [type(item).__name__ for item in fields] if isinstance(fields, tuple | list) else type(fields).__name__
        raise UnsupportedSetupError(f"Expected `read_batch` to return (inputs, a tensor of labels), but got {types}.")
    return fields[0]


def create_explicit_adapter(
    model: nn.Module, batch: Batch, head: str, read_batch: ReadBatch, task: TaskType, invoke: Invoke
) -> ExplicitAdapter:
    """Run `forward` on `batch` to find the head's width and the feature layer. Call it inside `evaluate_in_isolation`.

    The feature layer is the head's last layer or, if both are linear, the layer before it, whose input is wider.
    """
    check_layer_name(model, head, "head")
    if not is_overridden(model, "forward"):
        raise make_unreached_error(head)

    def run_forward() -> object:
        return call_model(partial(invoke, model, "forward"), _read_inputs(read_batch, batch))

    forward = _record_forward(model, head, run_forward)
    _check_logits(model, head, forward, run_forward)
    logits, calls = forward.logits, forward.calls
    modules, names = get_named_layers(model), [name for name, _ in calls]
    feature_layer = head
    for name, features in reversed(calls[-2:]):
        is_linear = isinstance(modules[name], nn.Linear) and features.ndim == 2
        is_supported = is_linear or (name == names[-1] and isinstance(modules[name], CONVOLUTIONS))
        has_rows = names.count(name) == 1 and len(features) == len(logits)
        if not (is_supported and has_rows and _determines_logits(model, name, head, run_forward)):
            break
        feature_layer = name
    is_convolution = isinstance(modules[feature_layer], CONVOLUTIONS)
    spec = ModelSpec(
        head,
        feature_layer,
        create_task(task, flatten_rows(logits).shape[1]),
        "pooled" if is_convolution else "flat",
        is_traced=False,
    )
    return ExplicitAdapter(model, spec, invoke, first_layer=next(iter(names), head), read_batch=read_batch)
