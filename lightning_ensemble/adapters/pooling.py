"""Pooling of an inner layer's output, of any size, to one feature vector per sample."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence
from torch.utils.hooks import RemovableHandle

from lightning_ensemble.data.batches import KeyPath, find_tensors
from lightning_ensemble.serialization.schemas import define_schema
from lightning_ensemble.utilities.layers import check_layer_name, get_named_layers, to_full_tensor

# With 50,000 samples, a layer of this width takes 0.4 GB in half precision.
MAX_FEATURES = 4096

# A "flat" output is already one vector per sample. A "map" has fixed positions, such as pixels; a "sequence" does not.
LayerKind = Literal["flat", "map", "sequence"]

_AVERAGE_POOLS = {1: F.adaptive_avg_pool1d, 2: F.adaptive_avg_pool2d, 3: F.adaptive_avg_pool3d}


def get_parameter_names(module: nn.Module) -> list[str]:
    """Return the parameter names of `module.forward`."""
    try:
        return list(inspect.signature(module.forward).parameters)
    except ValueError:
        # A built-in function, such as `torch.relu` used as `forward`, has no signature.
        return []


def get_named_tensors(
    names: Sequence[str], args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[KeyPath, Tensor]:
    """Return every tensor argument of a call by its path: the parameter name, followed by any nested keys."""
    return find_tensors({**dict(zip(names, args, strict=False)), **kwargs})


def _make_length_mask(lengths: Tensor, length: int) -> Tensor:
    return torch.arange(length, device=lengths.device) < lengths[:, None]


@define_schema("module", "argument", "value", "is_time_first", encoding="marks")
@dataclass(frozen=True)
class Padding:
    """The `argument` of `module` that identifies the padding, such as an attention mask or the token IDs.

    It holds `value` at the tokens (`encoding="real"`), `value` at the padding ("padded"), or the sequences' "lengths".
    """

    module: str
    argument: KeyPath
    encoding: Literal["real", "padded", "lengths"]
    value: int = 0
    is_time_first: bool = False

    def get_token_mask(self, argument: Tensor, length: int) -> Tensor:
        """Return the `(batch, length)` mask of non-padding tokens, including prepended ones such as a class token."""
        if self.encoding == "lengths":
            return _make_length_mask(argument, length)
        argument = argument.T if self.is_time_first else argument
        is_token = argument == self.value if self.encoding == "real" else argument != self.value
        return torch.cat([is_token.new_ones(is_token.shape[0], length - is_token.shape[1]), is_token], 1)


def get_activations(output: object) -> tuple[Tensor | None, Tensor | None]:
    """Return a module's main output and, for a packed or a nested sequence, its `(batch,)` lengths."""
    if isinstance(output, Tensor) and output.is_floating_point() and not output.is_nested:
        return output, None
    if isinstance(output, tuple) and output and isinstance(output[0], PackedSequence):
        output = output[0]
    if isinstance(output, PackedSequence):
        return pad_packed_sequence(output, batch_first=True)
    tensor = next((tensor for tensor in find_tensors(output).values() if tensor.is_floating_point()), None)
    if tensor is not None and tensor.is_nested:
        return torch.nested.to_padded_tensor(tensor, 0), torch.tensor([len(row) for row in tensor.unbind()])
    return tensor, None


def _pool_mean_and_max(values: Tensor, is_token: Tensor) -> Tensor:
    """Concatenate the mean and maximum of `(batch, channels, length)` values over the tokens. Padding may be NaN."""
    is_token = is_token.to(values.device)[:, None]
    counts = is_token.sum(2)
    mean = torch.where(is_token, values, 0).sum(2) / counts.clamp_min(1)
    maximum = torch.where(is_token, values, -torch.inf).amax(2)
    return torch.cat([mean, torch.where(counts > 0, maximum, 0)], 1)


@define_schema("name", "kind", "batch_dim", "channel_dim", "grid", "is_rectified", "padding")
@dataclass(frozen=True)
class LayerSpec:
    """A module that runs before the head, and the pooling of its output.

    Attributes:
        kind: A "map" is average-pooled to a grid. A "sequence" is pooled to each channel's mean and maximum.
        channel_dim: The output's channel dimension. All others but `batch_dim` are positions, such as pixels or tokens.
        grid: The number of grid cells along each spatial dimension of a map.
        is_rectified: Whether a ReLU precedes the pooling. Without it, a convolution's mean is linear in its input.
        padding: The source of the padding mask, for a padded sequence.
    """

    name: str
    kind: LayerKind = "flat"
    batch_dim: int = 0
    channel_dim: int = 1
    grid: int = 1
    is_rectified: bool = False
    padding: Padding | None = None

    def pool_output(self, tensor: Tensor, lengths: Tensor | None = None, argument: Tensor | None = None) -> Tensor:
        """Pool to float32 `(batch, features)`, given the `lengths` or the `argument` that `padding` names."""
        values = tensor.movedim((self.batch_dim, self.channel_dim), (0, 1)).float()
        values = values.relu() if self.is_rectified else values
        if self.kind == "map":
            values = _AVERAGE_POOLS[values.ndim - 2](values, self.grid).flatten(1)
        elif self.kind == "flat":
            # Clone, since the next activation may be in-place.
            values = values.flatten(1).clone()
        elif lengths is not None:
            values = _pool_mean_and_max(values, _make_length_mask(lengths, values.shape[2]))
        elif argument is not None and self.padding is not None:
            values = _pool_mean_and_max(values, self.padding.get_token_mask(argument, values.shape[2]))
        else:
            values = torch.cat([values.mean(2), values.amax(2)], 1)
        if values.shape[1] > MAX_FEATURES:
            values = F.avg_pool1d(values[:, None], -(-values.shape[1] // MAX_FEATURES))[:, 0]
        return values


class LayerRecorder:
    """The inner-layer features captured during one run of the user's code."""

    def __init__(self) -> None:
        self._arguments: dict[Padding | None, Tensor | None] = {}
        self._pending: dict[str, Callable[[], Tensor]] = {}
        self._features: dict[str, Tensor] = {}
        self._is_ambiguous = False

    def record_padding(
        self, padding: Padding, names: list[str], _: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> None:
        self._arguments[padding] = get_named_tensors(names, args, kwargs).get(padding.argument)

    def record_layer(self, layer: LayerSpec, _: nn.Module, args: object, output: object) -> None:
        # If a layer is called twice, it is unknown which call produces the head's next input.
        self._is_ambiguous |= layer.name in self._pending
        tensor, lengths = get_activations(output)
        if tensor is None:
            return
        tensor = to_full_tensor(tensor)
        if layer.padding is None:
            features = layer.pool_output(tensor, lengths)
            self._pending[layer.name] = lambda: features
        else:
            # Defer pooling, since an embedding runs before the module that receives the mask.
            self._pending[layer.name] = lambda: layer.pool_output(tensor, lengths, self._arguments.get(layer.padding))

    def collect_layers(self, row_count: int) -> dict[str, Tensor]:
        """Return each layer's `(rows, features)` by name, omitting layers that cannot be matched to this head call."""
        if self._is_ambiguous:
            return {}
        self._features |= {name: pool() for name, pool in self._pending.items()}
        self._pending.clear()
        return {name: features for name, features in self._features.items() if features.shape[0] == row_count}


# Creates a module hook from a `LayerRecorder` method and its leading arguments. The hook determines on which instance
# the method is called, and when.
MakeHook = Callable[..., Callable[..., None]]


class LayerHooks:
    """The modules of `layers`, and the modules whose arguments identify the padding."""

    def __init__(self, model: nn.Module, layers: Sequence[LayerSpec]) -> None:
        for layer in layers:
            check_layer_name(model, layer.name, "layers")
        modules = get_named_layers(model)
        self.layers = [(layer, modules[layer.name]) for layer in layers]
        self.paddings = [
            (padding, modules[padding.module], get_parameter_names(modules[padding.module]))
            for padding in {layer.padding for layer in layers}
            if padding is not None
        ]

    def register(self, make_hook: MakeHook) -> list[RemovableHandle]:
        """Register a hook on each module, and return the handles."""
        handles = [
            module.register_forward_hook(make_hook(LayerRecorder.record_layer, layer)) for layer, module in self.layers
        ]
        for padding, module, names in self.paddings:
            hook = make_hook(LayerRecorder.record_padding, padding, names)
            handles.append(module.register_forward_pre_hook(hook, with_kwargs=True))
        return handles
