"""The graph of operations after a head, its replay on other values, and finite-difference probing by such replays."""

import math
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_ensemble.adapters.base import find_masked_logits
from lightning_ensemble.adapters.spec import flatten_rows
from lightning_ensemble.adapters.tracing import operations as ops
from lightning_ensemble.data.batches import iterate_leaves, map_leaves

_NORMALIZING = ops.SOFTMAXES | ops.SIGMOIDS | ops.LOGIT_LOSSES
# An additive mask lowers a logit by 100 or more. A margin or a log-prior is much smaller.
_MASK_GAP = 90.0
# The synthetic head outputs are small and positive, so that they are valid cosines, distances and ReLU inputs.
_BASELINE, _PERTURBATION = 0.1, 0.05


@dataclass(eq=False)
class Node:
    """A floating-point tensor that derives from a head's output, and the operation that produced it.

    Attributes:
        name: The name of the operation or the head.
        function: The operation, or None for a head. In `args` and `kwargs`, a `Node` replaces each derived tensor.
        item: The index of this result, if the operation returns several.
        key: An identifier that is equal in every run of the same code, for any batch.
        order: The number of nodes created before this one.
        output: For a head, its output.
        features: For a head, the `(rows, ...)` input of its feature layer.
        layers: For a head, the features of the inner layers in the same call, by name.
    """

    name: str
    function: Callable[..., Any] | None = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    item: int | None = None
    shape: tuple[int, ...] = ()
    key: int = 0
    order: int = 0
    output: Tensor | None = None
    features: Tensor | None = None
    layers: dict[str, Tensor] = field(default_factory=dict)

    @cached_property
    def parents(self) -> list["Node"]:
        return [value for value in iterate_leaves((self.args, self.kwargs)) if isinstance(value, Node)]

    @property
    def constants(self) -> list[Tensor]:
        """The tensor arguments that do not derive from a head, such as a prior, a mask or the labels."""
        return [value for value in iterate_leaves((self.args, self.kwargs)) if isinstance(value, Tensor)]

    @cached_property
    def heads(self) -> list["Node"]:
        """The head nodes that this node derives from, in order."""
        heads = {head for parent in self.parents for head in parent.heads}
        return sorted(heads, key=lambda head: head.order) or [self]

    @property
    def head_output(self) -> Tensor:
        """The output of the first of `heads`."""
        output = self.heads[0].output
        assert output is not None
        return output

    @cached_property
    def history(self) -> frozenset[str]:
        """The names of all operations between the heads and this node, including its own."""
        return frozenset([self.name] if self.parents else []).union(*(parent.history for parent in self.parents))

    @property
    def is_normalized(self) -> bool:
        """Whether the node is downstream of a softmax, a sigmoid or a loss, and therefore of the logits."""
        return not self.history.isdisjoint(_NORMALIZING)

    @property
    def is_full_size(self) -> bool:
        """Whether the node has the row count and the element count of its head's output."""
        head = self.heads[0]
        return self.shape[:1] == head.shape[:1] and math.prod(self.shape) == math.prod(head.shape)

    @property
    def is_alias(self) -> bool:
        """Whether the node holds the same logits as its parent."""
        if self.name == "__getitem__" and self.function is not None:
            indices = (self.args[1], *iterate_leaves(self.args[1:]))
            is_basic = not any(isinstance(index, Tensor | list) for index in indices)
            return is_basic and math.prod(self.shape) == math.prod(self.parents[0].shape)
        return self.function is not None and (self.name in ops.VALUE_PRESERVING or self.name == "log_softmax")

    @property
    def origin(self) -> "Node":
        """The earliest node that holds the same logits."""
        return self.parents[0].origin if self.is_alias else self

    def get_ancestors(self, stop_at: Container["Node"] = ()) -> list["Node"]:
        """Return this node and its ancestors in creation order, without traversing beyond the nodes in `stop_at`."""
        visited, stack = {self}, [self]
        while stack:
            node = stack.pop()
            unseen = set() if node in stop_at else set(node.parents) - visited
            visited |= unseen
            stack += unseen
        return sorted(visited, key=lambda node: node.order)

    def list_operations(self) -> tuple[str, ...]:
        """Return the names of the heads and operations that determine the node, which identify it across steps."""
        return tuple(node.name for node in self.get_ancestors() if not node.is_alias)

    def find_single_logit(self) -> "Node | None":
        """Return the logit behind both columns of a `(rows, 2)` node, such as `z` in `stack([-z, z], 1)`, if any."""
        head = self.heads[0]
        if math.prod(head.shape[1:]) != 1 or tuple(self.shape) != (head.shape[0], 2):
            return None
        for candidate in reversed(self.get_ancestors()):
            if candidate.is_full_size and not candidate.is_normalized:
                bypassing_nodes = set(self.get_ancestors(stop_at={candidate})) - {candidate}
                if bypassing_nodes.isdisjoint([*self.heads, *candidate.get_ancestors()]):
                    return candidate.origin
        return None

    def find_full_size_ancestors(self) -> list["Node"]:
        """Return the node's origin or, if that is a slice or a reduction of the logits, its full-size ancestors."""
        origin = self.origin
        if logits := origin if origin.is_full_size else origin.find_single_logit():
            return [logits]
        return list(dict.fromkeys(node for parent in origin.parents for node in parent.find_full_size_ancestors()))


def clone_if_tensor(value: object) -> object:
    return value.clone() if isinstance(value, Tensor) else value


def replay_node(node: Node, overrides: Mapping[Node, Tensor] | None = None, use_float32: bool = False) -> Tensor:
    """Recompute `node`. `overrides` sets the values of nodes, and all other heads use their recorded outputs."""
    values = dict(overrides or {})

    def resolve_argument(value: object) -> Any:
        value = values[value] if isinstance(value, Node) else value
        return value.float() if use_float32 and isinstance(value, Tensor) and value.is_floating_point() else value

    for step in node.get_ancestors(stop_at=values):
        if step in values:
            continue
        if step.function is None:
            values[step] = step.head_output
        else:
            args, kwargs = map_leaves(resolve_argument, (list(step.args), step.kwargs))
            # The operation may be in-place.
            args[:1] = map(clone_if_tensor, args[:1])
            result = step.function(*args, **kwargs)
            result = args[0] if result is None else result
            values[step] = result if step.item is None else result[step.item]
    return resolve_argument(node)


def make_uniform_logits(like: Tensor) -> Tensor:
    """Return float32 head outputs with the shape of `like` that are equal for all classes."""
    return torch.full_like(like, _BASELINE if like.shape[1:].numel() > 1 else 0.0, dtype=torch.float32)


def _make_perturbed_logits(like: Tensor) -> Tensor:
    """Return the uniform logits plus an offset per class. The offsets are quadratic, so centering zeroes none."""
    offsets = torch.linspace(0.3, 1, like.shape[1:].numel(), device=like.device).square()
    return make_uniform_logits(like) + _PERTURBATION * offsets.view(like.shape[1:])


def center_logits(values: Tensor, masked: Tensor, has_exclusive_classes: bool = True) -> Tensor:
    """Zero the `masked` entries. For exclusive classes, subtract the others' row mean, which a softmax ignores."""
    values = values.masked_fill(masked, 0).nan_to_num(0, 0, 0)
    if values.shape[1] == 1 or not has_exclusive_classes:
        return values
    mean = values.sum(1, keepdim=True) / (~masked).sum(1, keepdim=True).clamp_min(1)
    return (values - mean).masked_fill(masked, 0)


def _divide_or_one(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Return the quotient, or 1 where it is zero or not finite."""
    ratio = (numerator / denominator).nan_to_num(1, 1, 1)
    return torch.where(ratio == 0, 1.0, ratio)


class AffineProbe(NamedTuple):
    """A node's `(rows, logits)` values for uniform and for perturbed inputs."""

    baseline: Tensor
    perturbed: Tensor

    def find_masked(self, logits: Tensor) -> Tensor:
        """Return a mask of the node's actual `logits` that are independent of the heads or far below the others."""
        if logits.shape[1] == 1:
            return find_masked_logits(logits)
        is_constant = (self.baseline == self.perturbed) & (self.baseline == logits.float())
        is_lowered = self.baseline < self.baseline.amax(1, keepdim=True) - _MASK_GAP
        return is_constant | is_lowered | find_masked_logits(logits)

    def compute_slope(self, other: "AffineProbe", masked: Tensor) -> Tensor:
        """Return the least-squares slope of this probe's change against that of `other`, or 1 if either is zero."""
        change, other_change = (center_logits(probe.perturbed - probe.baseline, masked) for probe in (self, other))
        return _divide_or_one((change * other_change).sum(), other_change.square().sum())


def probe_node(node: Node, inputs: Mapping[Node, Tensor] | None = None) -> AffineProbe:
    """Replay `node` with synthetic values for its heads, or for `inputs`, a map from nodes to example tensors."""
    inputs = inputs or {head: head.head_output for head in node.heads}
    results, device = [], next(iter(inputs.values())).device
    for make_logits in (make_uniform_logits, _make_perturbed_logits):
        overrides = {source: make_logits(like) for source, like in inputs.items()}
        with torch.autocast(device.type, enabled=False):
            results.append(flatten_rows(replay_node(node, overrides, use_float32=True)).to(device))
    return AffineProbe(*results)


def measure_two_column_gain(columns: Node, logit: Node, device: torch.device) -> Tensor:
    """Return the slope of the difference of the `(rows, 2)` `columns` with respect to the single `logit`."""
    probe = probe_node(columns, {logit: torch.empty(logit.shape, device=device)})
    change = (probe.perturbed - probe.baseline).diff(dim=1).mean()
    return _divide_or_one(change, _make_perturbed_logits(torch.empty(1, 1, device=device)).squeeze())
