"""Vectorized execution of plain members, as one batched network with stacked weights."""

from collections.abc import Sequence
from itertools import chain, pairwise

import torch
from torch import Tensor, nn

from lightning_ensemble.data.batches import call_model, find_logits
from lightning_ensemble.utilities.layers import BATCH_NORMS, CONVOLUTIONS, has_lazy_weights

# These optimizers update each weight independently, so stacking the members does not change the result.
ELEMENTWISE_OPTIMIZERS = tuple(
    getattr(torch.optim, name)
    for name in ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta")
)

# Above this size, one member's matmuls saturate the device, and batching them gives no speedup.
_MAX_STACKED_WEIGHTS = 2_000_000
_UNSTACKABLE = (nn.RNNBase, *BATCH_NORMS)

Weights = dict[str, Tensor]


def _get_signature(member: nn.Module) -> tuple[Sequence[object], Sequence[object]]:
    """Return the settings and parameter shapes that must be equal for members to share the first one's `forward`."""
    settings = [
        (type(module), [item for item in vars(module).items() if isinstance(item[1], int | float | str | tuple)])
        for module in member.modules()
    ]
    shapes = [(name, weight.shape, weight.dtype, weight.requires_grad) for name, weight in member.named_parameters()]
    return settings, shapes


def _is_self_contained(member: nn.Module) -> bool:
    """Return whether `member` has no state other than parameters and scalar or tuple attributes."""
    base_attributes = vars(nn.Module())
    for module in member.modules():
        attributes = [value for name, value in vars(module).items() if name not in base_attributes]
        if isinstance(module, _UNSTACKABLE) or any(isinstance(item, Tensor | list | dict) for item in attributes):
            return False
    return next(member.buffers(), None) is None


def can_stack(members: Sequence[nn.Module]) -> bool:
    """Return whether the members differ only in their parameters' values, and are small enough to gain by stacking."""
    first = members[0]
    if len(members) < 2 or has_lazy_weights(first):
        return False
    if not _is_self_contained(first) or not 0 < sum(map(torch.numel, first.parameters())) <= _MAX_STACKED_WEIGHTS:
        return False
    parameter_count = len(set(chain.from_iterable(member.parameters() for member in members)))
    signature = _get_signature(first)
    shares_parameters = parameter_count != len(members) * len(signature[1])
    return not shares_parameters and all(_get_signature(member) == signature for member in members[1:])


def is_faster_stacked(member: nn.Module) -> bool:
    """Return False for convolutions on a CPU, where a grouped convolution is slower than a loop over its groups."""
    is_cpu = next(member.parameters()).is_cpu
    return not (is_cpu and any(isinstance(module, CONVOLUTIONS) for module in member.modules()))


def stack_weights(members: Sequence[nn.Module]) -> Weights:
    """Return each parameter of all the members as one `(members, ...)` tensor, through which gradients flow."""
    names = [name for name, _ in members[0].named_parameters()]
    columns = zip(*(member.parameters() for member in members), strict=True)
    return {name: torch.stack(column) for name, column in zip(names, columns, strict=True)}


def share_stacked_weights(members: Sequence[nn.Module]) -> Weights:
    """Make each member's parameters views of stacked leaf tensors, so that one optimizer step updates all members."""
    with torch.no_grad():
        stack = stack_weights(members)
    for index, member in enumerate(members):
        for stacked, weight in zip(stack.values(), member.parameters(), strict=True):
            weight.data = stacked[index]
    return {name: stack[name].requires_grad_(weight.requires_grad) for name, weight in members[0].named_parameters()}


def _is_mlp(member: nn.Module) -> bool:
    layer_types = (nn.Linear, nn.ReLU, nn.Tanh, nn.Sigmoid, nn.GELU, nn.SiLU, nn.LeakyReLU, nn.Dropout, nn.Identity)
    if type(member) is not nn.Sequential:
        return False
    layers = list(member)[1:] if type(member[0]) is nn.Flatten and member[0].start_dim == 1 else list(member)
    linear = [layer for layer in layers if type(layer) is nn.Linear]
    return (
        bool(layers)
        and type(layers[0]) is nn.Linear
        and len(set(linear)) == len(linear)
        and all(type(layer) in layer_types for layer in layers)
        and 2 * len(linear) == len(list(member.parameters()))
    )


def _make_dropout_mask(like: Tensor, probability: float) -> Tensor:
    """Return a scaled dropout mask. Each random int64 gives four draws, as the CPU RNG takes 25% of a small step."""
    words = like.new_empty(-(-like.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    draws = words.view(torch.int16)[: like.numel()].view(like.shape)
    dropped = min(round(probability * 2**16), 2**16 - 1)
    return draws.float().ge_(dropped - 2**15).mul_(2**16 / (2**16 - dropped)).to(like.dtype)


class StackedModule:
    """Runs `template` with every member's weights, and returns `(members, batch, logits)` outputs."""

    def __init__(self, template: nn.Module) -> None:
        self.template = template
        self.is_mlp = _is_mlp(template)
        self.flattens = type(next(template.children(), None)) is nn.Flatten
        self.supports_vmap = True

    def __call__(self, weights: Weights, inputs: object) -> Tensor:
        if self.is_mlp and isinstance(inputs, tuple) and len(inputs) == 1 and (inputs[0].ndim == 2 or self.flattens):
            return self._run_mlp(list(weights.values()), inputs[0])

        def run_member(member_weights: Weights) -> Tensor:
            def forward(*args: object, **kwargs: object) -> object:
                return torch.func.functional_call(self.template, member_weights, args, kwargs)

            return find_logits(call_model(forward, inputs))

        if self.supports_vmap:
            try:
                return torch.vmap(run_member, randomness="different")(weights)
            except RuntimeError:
                # Data-dependent control flow and some operators have no batching rule. Other errors recur below.
                self.supports_vmap = False
        slices = zip(*(stacked.unbind() for stacked in weights.values()), strict=True)
        return torch.stack([run_member(dict(zip(weights, tensors, strict=True))) for tensors in slices])

    def _run_mlp(self, weights: list[Tensor], inputs: Tensor) -> Tensor:
        """Run an MLP with samples in columns, so that no weight is transposed and the first layer is one matmul."""
        layers = list(self.template)  # type: ignore[call-overload]
        if self.flattens:
            inputs = layers.pop(0)(inputs)
        weight, bias, *rest = weights
        hidden = torch.addmm(bias.view(-1, 1), weight.flatten(0, 1), inputs.T)
        if len(layers) > 1 and type(layers[1]) is nn.ReLU:
            # Before the reshape: autograd would copy the whole tensor for an in-place change to a view.
            hidden, layers = hidden.relu_(), layers[1:]
        hidden = hidden.unflatten(0, weight.shape[:2])
        for previous, layer in pairwise(layers):
            if type(layer) is nn.Linear:
                weight, bias, *rest = rest
                hidden = torch.baddbmm(bias[:, :, None], weight, hidden)
            elif type(layer) is nn.ReLU and type(previous) is nn.Linear:
                hidden = hidden.relu_()
            elif type(layer) is nn.Dropout and layer.training and 0 < layer.p < 1 and hidden.is_cpu:
                hidden = hidden * _make_dropout_mask(hidden, layer.p)
            else:
                hidden = layer(hidden)
        return hidden.mT
