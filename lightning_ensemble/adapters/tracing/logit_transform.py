"""A serializable transform from a model's head outputs to its logits, which runs without the user's step."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_ensemble.adapters.spec import LogitTransform, Step, flatten_rows
from lightning_ensemble.adapters.tracing import operations as ops
from lightning_ensemble.adapters.tracing.nodes import (
    AffineProbe,
    Node,
    measure_two_column_gain,
    probe_node,
    replay_node,
)
from lightning_ensemble.adapters.tracing.tape import Tape
from lightning_ensemble.adapters.tracing.tracer import Tracer
from lightning_ensemble.data.batches import KeyPath, map_leaves
from lightning_ensemble.utilities.error_handling import raise_resource_error
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.seeding import make_generator

_NAMESPACES = {"Tensor": Tensor, "torch": torch, "functional": F, "linalg": torch.linalg}
# A saved transform refers to its operations by name. Only arithmetic is allowed, so that a file cannot call any other
# function.
_ARITHMETIC_NAMES = """
    add sub subtract rsub mul multiply div divide true_divide truediv neg negative pow square sqrt rsqrt reciprocal
    abs exp log log1p cos sin acos arccos tanh sigmoid relu softplus gelu silu elu leaky_relu hardtanh clamp clamp_min
    clamp_max clip maximum minimum logaddexp lerp nan_to_num softmax log_softmax logsumexp sum mean std var norm
    vector_norm amax amin max min cumsum normalize layer_norm rms_norm batch_norm matmul mm linear stack cat chunk split
    unbind flip squeeze unsqueeze flatten view reshape getitem setitem index_select index_fill masked_fill where
    rdiv rpow rmul radd einsum erf mish asinh atan softsign log_sigmoid logit expm1 transpose permute t
"""
_ARITHMETIC = frozenset(_ARITHMETIC_NAMES.split())
_OMITTED = ops.CASTS | ops.COPIES | {"dropout"}
_AFFINE_TOLERANCE = 5e-3
# No PyTorch operation has this name, so no tensor of a step is mistaken for the scaled logits.
_SCALE_OPERATION = "<scale>"


class _UnsavableError(Exception):
    """An operation or an argument cannot be serialized."""


def _resolve_function(namespace: str, name: str) -> Callable[..., Any]:
    if name.strip("_") not in _ARITHMETIC or not hasattr(_NAMESPACES.get(namespace), name):
        raise ValueError(f"The saved filters name an operation that is not allowed, {namespace}.{name}.")
    return getattr(_NAMESPACES[namespace], name)


def _locate_function(node: Node) -> tuple[str, str]:
    name = node.name.removeprefix("linalg_")
    if name.strip("_") in _ARITHMETIC:
        for namespace, owner in _NAMESPACES.items():
            if getattr(owner, name, None) is node.function:
                return namespace, name
    raise _UnsavableError


def _encode_argument(value: object, step_indices: dict[Node, int]) -> object:
    if isinstance(value, Node):
        return {"step": step_indices[value]}
    if isinstance(value, slice):
        return {"slice": [value.start, value.stop, value.step]}
    if value is Ellipsis:
        return {"ellipsis": None}
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, torch.Size):
        return tuple(value)
    for scalar_type in (bool, int, float, str):
        if isinstance(value, scalar_type):
            return scalar_type(value)
    if value is None or isinstance(value, torch.dtype):
        return value
    raise _UnsavableError


def _decode_argument(value: Any, nodes: Sequence[Node], device: torch.device) -> Any:
    if isinstance(value, tuple | list):
        return type(value)(_decode_argument(item, nodes, device) for item in value)
    if isinstance(value, dict):
        if "step" in value:
            return nodes[value["step"]]
        return slice(*value["slice"]) if "slice" in value else Ellipsis
    return value.to(device) if isinstance(value, Tensor) else value


def _collect_steps(logits: Node, is_batch_dependent: Callable[[Tensor], bool]) -> list[Step]:
    """Serialize the operations up to `logits`, except casts, copies and those with a batch-dependent operand."""
    steps: list[Step] = []
    step_indices: dict[Node, int] = {}
    for node in logits.get_ancestors():
        if node.function is None:
            steps.append({"head": node.name})
        elif node.name in _OMITTED or any(map(is_batch_dependent, node.constants)):
            step_indices[node] = step_indices[node.parents[0]]
            continue
        else:
            # The batch size must not be saved.
            args = (node.args[0], (-1, *node.shape[1:])) if node.name in ("view", "reshape") else node.args
            args, kwargs = map_leaves(lambda value: _encode_argument(value, step_indices), (args, node.kwargs))
            steps.append({"function": _locate_function(node), "args": args, "kwargs": kwargs, "item": node.item})
        step_indices[node] = len(steps) - 1
    return steps[: step_indices[logits] + 1]


def _append_step(steps: list[Step], name: str, operand: Tensor | float) -> list[Step]:
    args = ({"step": len(steps) - 1}, operand)
    return [*steps, {"function": ("torch", name), "args": args, "kwargs": {}, "item": None}]


def _find_affine_steps(logits: Node, probe: AffineProbe, masked: Tensor) -> list[Step] | None:
    """Return a shift and a scale of the only head that reproduce `logits` on actual and random outputs, or None."""
    head, *other_heads = logits.heads
    outputs = head.head_output.float()
    if other_heads or outputs.numel() != masked.numel():
        return None
    slope = float(probe.compute_slope(probe_node(head), masked))
    noise = torch.randn(outputs.shape, generator=make_generator(0)).to(outputs)
    residuals = []
    for sample in (outputs, noise, 10 * noise):
        with torch.autocast(outputs.device.type, enabled=False):
            values = flatten_rows(replay_node(logits, {head: sample}, use_float32=True)).to(outputs)
        residuals.append(values / slope - flatten_rows(sample))
    shifts = torch.stack(residuals)
    shift = shifts.masked_fill(masked, torch.nan).nanmean((0, 1)).nan_to_num(0)
    if not (shifts.isclose(shift, atol=_AFFINE_TOLERANCE) | masked).all():
        return None
    return _append_step(_append_step([{"head": head.name}], "add", shift.view(head.shape[1:]).cpu()), "mul", slope)


def _record_steps(logits: Node, is_batch_dependent: Callable[[Tensor], bool]) -> list[Step]:
    if logits.function is None:
        return []
    heads, probe = logits.heads, probe_node(logits)
    masked = probe.find_masked(flatten_rows(replay_node(logits)).to(probe.baseline.device))
    try:
        steps = _collect_steps(logits, is_batch_dependent)
        slope = float(probe.compute_slope(probe_node(attach_to_heads(steps, heads)), masked))
        # Replay a doubled batch, so that a hard-coded batch size fails here and not in a predictor.
        doubled = [Node(head.name, output=torch.cat([head.head_output] * 2)) for head in heads]
        flatten_rows(replay_node(attach_to_heads(steps, doubled), use_float32=True)).view(2, *masked.shape)
    except (_UnsavableError, RuntimeError, IndexError, TypeError) as error:
        raise_resource_error(error)
        # An unserializable transform still identifies the logits wherever the user's code computes them.
        unsavable: list[Step] = [*({"head": head.name} for head in heads), {"unsavable": sorted(logits.history)}]
        return _find_affine_steps(logits, probe, masked) or unsavable
    # The omitted operations may have contributed to the scale.
    return steps if abs(slope - 1) < 1e-3 else _append_step(steps, "mul", slope)


def _measure_log_odds_scale(tape: Tape, logits: Node) -> float:
    """Return the log-odds of class 1 per unit of a single logit that the step expands to two columns, or else 1.

    It is 2 for `stack([-z, z], 1)`, and -1 for `stack([p, 1 - p], 1).log()`.
    """
    for names in (ops.SOFTMAX_LOSSES, ops.SOFTMAXES, ops.MAXIMA):
        for columns in tape.find_operands(names):
            if columns.find_single_logit() is logits:
                gain = measure_two_column_gain(columns, logits, logits.head_output.device)
                return float(gain.sign() if columns.history & ops.SIGMOIDS else gain)
    return 1.0


def _is_one_vs_rest(tape: Tape) -> bool:
    """Return whether the loss applies a separate sigmoid to each class instead of a softmax."""
    operands = tape.find_operands(ops.SIGMOID_LOSSES | {"binary_cross_entropy", "log_sigmoid"})
    has_softmax = tape.find_operands(ops.SOFTMAX_LOSSES) or any(node.history & ops.SOFTMAXES for node in operands)
    return bool(operands) and not has_softmax


def record_transform(tape: Tape, tracer: Tracer, logits: Node, label_paths: frozenset[KeyPath]) -> LogitTransform:
    """Return the transform from the heads to `logits`. The labels derive from the batch fields in `label_paths`."""

    def is_batch_dependent(operand: Tensor) -> bool:
        is_per_sample = operand.ndim > 1 and len(operand) == logits.shape[0] > 1
        return is_per_sample or bool(tracer.find_origins(operand))

    uses_labels = any(tracer.find_origins(node.constants) & label_paths for node in logits.get_ancestors())
    steps, operations = _record_steps(logits, is_batch_dependent), logits.list_operations()
    if abs((scale := _measure_log_odds_scale(tape, logits)) - 1) >= 1e-3:
        steps = _append_step(steps or [{"head": logits.name}], "mul", scale)
        operations += (_SCALE_OPERATION,)
    return LogitTransform(steps, operations, uses_labels, _is_one_vs_rest(tape))


def is_transform_output(transform: LogitTransform, node: Node) -> bool:
    """Return whether exactly `transform` computes `node`, so that `node` holds the logits unchanged."""
    if not transform.steps:
        return node.function is None
    return not transform.uses_labels and node.list_operations() == transform.operations


def is_transform_prefix(transform: LogitTransform, node: Node) -> bool:
    """Return whether the operations of `node` are a prefix of `transform`'s operations."""
    operations = node.list_operations()
    return operations == transform.operations[: len(operations)]


def has_probabilities_at(transform: LogitTransform, node: Node) -> bool:
    """Return whether the logits are the logarithm of `node`, optionally after an addition or a clamp."""
    remaining = transform.operations[len(node.list_operations()) :]
    guards = ((), ("add",), ("clamp",), ("clamp_min",))
    return remaining[-1:] == ("log",) and remaining[:-1] in guards and is_transform_prefix(transform, node)


def attach_to_heads(steps: list[Step], heads: Sequence[Node]) -> Node:
    """Return the node that `steps` compute from the calls in `heads`. A missing call reuses that head's last call."""
    nodes: list[Node] = []
    pending_calls = {head.name: [call for call in heads if call.name == head.name] for head in heads}
    device, first_order = heads[0].head_output.device, max(head.order for head in heads) + 1
    for step in steps:
        if "unsavable" in step:
            raise UnsupportedSetupError(
                f"The logits are computed from {heads[0].name!r} by the operations {step['unsavable']}, which "
                "cannot be replayed, and this code reads the head's output without them. Compute the logits in "
                'one module, and name it with `head="name.of.module"`.'
            )
        if "head" in step:
            calls = pending_calls[step["head"]]
            nodes.append(calls.pop(0) if len(calls) > 1 else calls[0])
            continue
        kwargs = {name: _decode_argument(value, nodes, device) for name, value in step["kwargs"].items()}
        function, args = _resolve_function(*step["function"]), _decode_argument(step["args"], nodes, device)
        nodes.append(Node(step["function"][1], function, args, kwargs, step["item"], order=first_order + len(nodes)))
    return nodes[-1] if nodes else heads[0]
