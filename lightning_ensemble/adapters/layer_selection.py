"""Selection of inner layers at several depths of a network, and of the pooling for each."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_ensemble.adapters.pooling import (
    MAX_FEATURES,
    LayerSpec,
    Padding,
    get_activations,
    get_named_tensors,
    get_parameter_names,
)
from lightning_ensemble.data.batches import KeyPath
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.layers import BATCH_NORMS, CONVOLUTIONS, get_named_layers, has_weight_matrix

# The target depths of the layers, as fractions of the head's depth.
_DEPTHS = (0.35, 0.58, 0.78)
# Unlike pixels, tokens are informative at depth 0. On CLINC150, their embeddings added more than any later layer.
_DEPTHS_AFTER_EMBEDDING = (0.0, 0.4, 0.7)
# A module that spans more than this fraction of the depth is searched recursively. For a smaller one, only the output
# is a candidate, since the activations inside a residual block are only a correction to its skip connection.
_MAX_BLOCK_FRACTION = 0.25
# A feature map uses the finest grid that fits `MAX_FEATURES`. On CIFAR-10, 4 x 4 was much better than 2 x 2.
_GRIDS = (4, 2)


class _Argument(NamedTuple):
    """A tensor argument of a module call."""

    name: str
    module: nn.Module
    path: KeyPath
    tensor: Tensor


def _detect_mask(argument: _Argument, row_count: int) -> Padding | None:
    key, mask = str(argument.path[-1]).lower(), argument.tensor
    if "mask" not in key or mask.ndim != 2 or len(mask) != row_count or len(mask.unique()) > 2:
        return None
    # PyTorch's `mask` and `src_mask` have shape (length, length), which may equal (batch, length).
    if isinstance(argument.module, nn.TransformerEncoder | nn.TransformerEncoderLayer | nn.MultiheadAttention):
        return Padding(argument.name, argument.path, "real", 0) if "padding" in key else None
    is_zero_real = key != "attention_mask" and bool((mask[:, 0] == 0).float().mean() > 0.5)
    return Padding(argument.name, argument.path, "real" if is_zero_real else "padded", 0)


def _detect_lengths(argument: _Argument, row_count: int) -> Padding | None:
    is_lengths = "len" in str(argument.path[-1]).lower() and argument.tensor.shape == (row_count,)
    return Padding(argument.name, argument.path, "lengths") if is_lengths else None


def _find_padding_id(ids: Tensor) -> int | None:
    """Return the ID that occurs only as a suffix, or only as a prefix, of rows of the `(batch, length)` `ids`."""
    for rows in (ids, ids.flip(1)):
        for candidate in rows[:, -1].unique().tolist():
            is_padding = rows == candidate
            is_only_at_end = bool((is_padding[:, 1:] >= is_padding[:, :-1]).all())
            if is_only_at_end and is_padding.sum(1).max() > 1 and not is_padding.all():
                return int(candidate)
    return None


def _detect_token_ids(argument: _Argument, row_count: int) -> Padding | None:
    ids = argument.tensor
    if not isinstance(argument.module, nn.Embedding) or ids.ndim != 2 or row_count not in ids.shape:
        return None
    is_time_first, value = len(ids) != row_count, argument.module.padding_idx
    if value is None:
        value = _find_padding_id(ids.T if is_time_first else ids)
    return None if value is None else Padding(argument.name, argument.path, "padded", value, is_time_first)


def _find_padding(arguments: Sequence[_Argument], row_count: int) -> tuple[Padding, int | None] | None:
    """Return the `Padding` of a batch and the padded length, if known, or None without padding."""
    # A step may bypass the `forward` of the root module, whose name is empty, so submodules take precedence.
    ordered = sorted(arguments, key=lambda argument: not argument.name)
    for detect_padding in (_detect_mask, _detect_token_ids, _detect_lengths):
        for argument in ordered:
            if padding := detect_padding(argument, row_count):
                is_lengths = padding.encoding == "lengths"
                return padding, None if is_lengths else argument.tensor.shape[not padding.is_time_first]
    return None


@dataclass(eq=False)
class ModuleCall:
    """One call of a module. Depth is the number of completed calls of layers that have weights.

    Attributes:
        start: The depth at which the call began.
        end: The depth at which it returned.
        shape: The output shape. It is empty if there was no floating-point output before the head ran.
        has_lengths: Whether the output is a packed or a nested sequence.
        last_layer: The last layer with weights that ran before the call returned.
    """

    name: str
    module: nn.Module
    start: int
    end: int = 0
    shape: tuple[int, ...] = ()
    has_lengths: bool = False
    last_layer: nn.Module | None = None
    children: list["ModuleCall"] = field(default_factory=list)

    @property
    def has_positions(self) -> bool:
        return sum(size > 1 for size in self.shape[1:]) > 1

    @property
    def channel_dim(self) -> int:
        """The output dimension that matches the output width of `last_layer`, or else the conventional channel axis."""
        width = getattr(self.last_layer, "out_channels", None) or getattr(self.last_layer, "out_features", None)
        last = len(self.shape) - 1
        for dim in (1, last) if isinstance(self.last_layer, CONVOLUTIONS) else (last, 1):
            if self.shape[dim] == width:
                return dim
        return last if len(self.shape) == 3 else 1


class ModuleCallTrace:
    """The module calls before the first call of `head`, when `run` runs a batch and returns its logits.

    Attributes:
        calls: The calls of each module, by module name.
        arguments: The tensor arguments that may identify the padding.
        depth: The depth of the head.
    """

    def __init__(self, model: nn.Module, head: str, run: Callable[[], Tensor]) -> None:
        self.top_level_calls: list[ModuleCall] = []
        self.calls: dict[str, list[ModuleCall]] = {}
        self.arguments: list[_Argument] = []
        self.depth = 0
        self._head, self._has_reached_head = head, False
        self._stack: list[ModuleCall] = []
        self._last_layer: nn.Module | None = None
        with ExitStack() as hooks:
            for name, module in get_named_layers(model).items():
                if not isinstance(module, torch.jit.ScriptModule):
                    pre_hook = partial(self._on_enter, name)
                    hooks.enter_context(module.register_forward_pre_hook(pre_hook, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(self._on_exit))
            self.row_count = len(run())

    def _on_enter(self, name: str, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        if name == self._head and not self._has_reached_head:
            self._has_reached_head = True
            for unfinished in self._stack:
                unfinished.end = self.depth
        if self._has_reached_head:
            return
        call = ModuleCall(name, module, self.depth)
        (self._stack[-1].children if self._stack else self.top_level_calls).append(call)
        self._stack.append(call)
        self.calls.setdefault(name, []).append(call)
        tensors = get_named_tensors(get_parameter_names(module), args, kwargs)
        self.arguments += [_Argument(name, module, path, tensor) for path, tensor in tensors.items() if tensor.ndim < 3]

    def _on_exit(self, module: nn.Module, args: object, output: object) -> None:
        if self._has_reached_head:
            return
        # Also check the type, since a sharded weight is flattened outside its module's call.
        if has_weight_matrix(module) or isinstance(module, nn.Embedding | nn.RNNBase | nn.MultiheadAttention):
            self.depth, self._last_layer = self.depth + 1, module
        call, (tensor, lengths) = self._stack.pop(), get_activations(output)
        call.end, call.last_layer, call.has_lengths = self.depth, self._last_layer, lengths is not None
        call.shape = () if tensor is None else tuple(tensor.shape)


def _iterate_block_outputs(calls: Sequence[ModuleCall], depth: int) -> Iterator[ModuleCall]:
    for call in calls:
        # A call that contains the head has no output before the head runs.
        if not call.shape or call.end - call.start > max(1, _MAX_BLOCK_FRACTION * depth):
            yield from _iterate_block_outputs(call.children, depth)
        yield call


def _describe_layer(name: str, trace: ModuleCallTrace, other: ModuleCallTrace) -> LayerSpec | None:
    """Return the `LayerSpec` of a module, or None unless it runs once before the head and has per-sample output."""
    calls, other_calls = trace.calls.get(name, []), other.calls.get(name, [])
    if len(calls) != 1 or len(other_calls) != 1 or not 2 <= len(calls[0].shape) <= 5:
        return None
    call, row_counts = calls[0], (trace.row_count, other.row_count)
    if row_counts not in (sizes := list(zip(call.shape[:2], other_calls[0].shape, strict=False))):
        return None
    batch_dim = sizes.index(row_counts)
    channel_dim = call.channel_dim if batch_dim == 0 else len(call.shape) - 1
    if channel_dim == batch_dim:
        return None
    is_preactivation = isinstance(call.module, (nn.Linear, *CONVOLUTIONS, *BATCH_NORMS))
    layer = LayerSpec(name, "flat", batch_dim, channel_dim, is_rectified=is_preactivation)
    positions = [size for dim, size in enumerate(call.shape) if dim not in (batch_dim, channel_dim)]
    if not positions:
        return layer
    if len(positions) == 1 and (padding_info := _find_padding(trace.arguments, trace.row_count)):
        padding, length = padding_info
        # After a strided layer, the mask is no longer aligned with the sequence positions.
        is_aligned = length is None or length <= positions[0] or call.has_lengths
        return replace(layer, kind="sequence", padding=padding) if is_aligned else None
    if len(positions) == 1 and channel_dim != 1:
        return replace(layer, kind="sequence")
    max_cells = MAX_FEATURES / call.shape[channel_dim]
    valid_grids = (grid for grid in _GRIDS if grid <= min(positions) and grid ** len(positions) <= max_cells)
    return replace(layer, kind="map", grid=next(valid_grids, 1))


def select_layers_by_depth(trace: ModuleCallTrace, other: ModuleCallTrace) -> list[LayerSpec]:
    """Return up to one layer per target depth, in order. The traces' different row counts identify the batch axis."""
    by_depth: dict[int, LayerSpec] = {}
    for call in _iterate_block_outputs(trace.top_level_calls, trace.depth):
        if call.end and (layer := _describe_layer(call.name, trace, other)):
            previous = by_depth.get(call.end)
            # Prefer the last call at a depth, which follows the activation, unless it pools over all positions.
            if previous is None or call.has_positions or not trace.calls[previous.name][0].has_positions:
                by_depth[call.end] = layer
    has_token_input = any(isinstance(call.module, nn.Embedding) and not call.start for call, *_ in trace.calls.values())
    depths: list[int] = []
    for fraction in (_DEPTHS_AFTER_EMBEDDING if has_token_input else _DEPTHS)[: len(by_depth)]:
        depths.append(min(sorted(by_depth.keys() - depths), key=lambda depth: abs(depth / trace.depth - fraction)))
    return [by_depth[depth] for depth in sorted(depths)]


def describe_named_layer(name: str, trace: ModuleCallTrace, other: ModuleCallTrace) -> LayerSpec:
    """Return the layer `name`, or raise `UnsupportedSetupError` if it has no usable output."""
    if layer := _describe_layer(name, trace, other):
        return layer
    if len(calls := trace.calls.get(name, [])) == 1:
        cause = f"gives {calls[0].shape or 'nothing before the head runs'}, for {trace.row_count} samples"
    else:
        cause = f"is called {len(calls)} times before the head" if calls else "is not called before the head"
    raise UnsupportedSetupError(
        f"Expected each of `layers` to run once before the head and to give features for each sample, but {name!r} "
        f"{cause}. These can be read: {[layer.name for layer in select_layers_by_depth(trace, other)]}."
    )
