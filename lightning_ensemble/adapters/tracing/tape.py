"""Recording of the operations that a user's code applies to a head's output, and the search for the logits in them."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from lightning_ensemble.adapters.base import recording_state
from lightning_ensemble.adapters.pooling import LayerHooks, LayerRecorder
from lightning_ensemble.adapters.spec import Branch, ModelSpec, pool_features
from lightning_ensemble.adapters.tracing import operations as ops
from lightning_ensemble.adapters.tracing.nodes import Node, clone_if_tensor
from lightning_ensemble.data.batches import find_first_tensor, iterate_leaves, map_leaves
from lightning_ensemble.utilities.layers import check_layer_name, get_named_layers, to_full_tensor

# These operations use only the shape and type of a tensor, not its values.
_FACTORIES = ("zeros_like", "ones_like", "full_like", "empty_like", "rand_like", "randn_like", "new")


def _is_float(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and torch.is_floating_point(value)


class TapeHooks:
    """The modules that a `Tape` hooks: the feature layer and the head of each branch, and the inner layers."""

    def __init__(self, model: nn.Module, spec: ModelSpec) -> None:
        check_layer_name(model, spec.head, "head")
        modules = get_named_layers(model)
        self.spec, self.head_names = spec, set(spec.head_names)
        self.branches = [(branch, modules[branch.feature_layer], modules[branch.head]) for branch in spec.all_branches]
        self.layers = LayerHooks(model, spec.layers)


class Tape(TorchFunctionMode):
    """Records the operations on a model's head outputs during one run of the user's code.

    Args:
        on_node: Called with each new node and its tensor. A result other than None replaces the tensor.
        on_operation: Called before each operation with its name, its first tensor, and that tensor's node or None. A
            result other than None is passed to the operation instead of that tensor.
        records_operations: If False, only the head outputs are recorded.
    """

    def __init__(
        self,
        hooks: TapeHooks,
        on_node: Callable[[Node, Tensor], Tensor | None] | None = None,
        on_operation: Callable[[str, Tensor, Node | None], Tensor | None] | None = None,
        records_operations: bool = True,
    ) -> None:
        super().__init__()
        self.hooks, self.spec, self.records_operations = hooks, hooks.spec, records_operations
        self.on_node, self.on_operation = on_node, on_operation
        self.heads: list[Node] = []
        self.nodes: list[Node] = []
        self.tensor_nodes = WeakTensorKeyDictionary()
        # Maps scores that were recomputed from a resized head's module with other values, and the tensors derived from
        # them, to that head and those scores.
        self.untracked_logits = WeakTensorKeyDictionary()
        # Maps each tensor between a resized head's module and its logits to the head's node.
        self._embeddings = WeakTensorKeyDictionary()
        # The name and the first operand of each operation whose first tensor derives from a head.
        self._operands: list[tuple[str, Node]] = []
        self._key_counts: Counter[int] = Counter()
        self._is_paused, self._depth = False, recording_state.depth

    def has_all_heads(self, node: Node) -> bool:
        """Return whether `node` depends on every head. The output of one branch alone is not the model's logits."""
        return {head.name for head in node.heads} == self.hooks.head_names

    def find_operands(self, names: frozenset[str]) -> list[Node]:
        """Return the first operand of each operation in `names`, in call order, if it depends on every head."""
        return [node for name, node in self._operands if name in names and self.has_all_heads(node)]

    def get_live_tensors(self) -> list[tuple[Node, Tensor]]:
        """Return the nodes whose tensors are still referenced. After a step, it has returned or stored these."""
        return sorted(((node, tensor) for tensor, node in self.tensor_nodes.items()), key=lambda pair: pair[0].order)

    def find_logits_node(self) -> Node | None:
        """Return the input of the loss or, without a loss, of the likeliest consumer of logits."""
        consumed = map(self.find_operands, (ops.SOFTMAXES, ops.SIGMOIDS, ops.RANKINGS, ops.ESCAPES))
        live_nodes = [node for node, _ in self.get_live_tensors()]
        fallbacks = (node for node in chain(*consumed, live_nodes, self.heads) if node.shape and not node.is_normalized)
        for node in chain(self.find_operands(ops.LOGIT_LOSSES), fallbacks):
            if logits := next(filter(self.has_all_heads, node.find_full_size_ancestors()), None):
                return logits
        return None

    @contextmanager
    def record_operations(self) -> Iterator[None]:
        """Record this thread's operations on the head outputs in the block. The hooks are removed on exit."""
        thread, layer_recorder = threading.get_ident(), LayerRecorder()
        feature_inputs: dict[str, Tensor] = {}
        is_intercepting = False

        def call_unrecorded(function: Callable[..., Any], *arguments: object) -> Any:
            # A server may call one predictor from several threads, each with separate hooks.
            if threading.get_ident() != thread or self._is_paused or recording_state.depth != self._depth:
                return None
            self._is_paused = True
            try:
                return function(*arguments)
            finally:
                self._is_paused = False

        def record_features(branch: Branch, _: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
            inputs: Any = args[0] if args and isinstance(args[0], Tensor) else find_first_tensor(args, kwargs)
            feature_inputs[branch.head] = inputs.clone() if branch.pooling == "whole" else inputs

        def record_head(branch: Branch, _: nn.Module, args: object, output: Tensor) -> Tensor | None:
            nonlocal is_intercepting
            if branch.head not in feature_inputs:
                return None
            features = pool_features(to_full_tensor(feature_inputs.pop(branch.head)), branch.pooling)
            layers = layer_recorder.collect_layers(features.shape[0]) if branch.head == self.spec.head else {}
            head = Node(branch.head, features=features, layers=layers)
            if self.spec.is_resized:
                head.shape, self._embeddings[output] = (features.shape[0], self.spec.num_outputs), head
            else:
                head.output = output.clone()
                output = self._add_node(head, output)
            # Intercept operations only from here on, so that the network before the head has no tracing overhead.
            if (self.records_operations or self.spec.is_resized) and not is_intercepting:
                stack.enter_context(self)
                is_intercepting = True
            return output

        make_hook = partial(partial, call_unrecorded)
        with ExitStack() as stack:
            for handle in self.hooks.layers.register(lambda method, *args: make_hook(method, layer_recorder, *args)):
                stack.enter_context(handle)
            for branch, layer, head in self.hooks.branches:
                pre_hook = make_hook(record_features, branch)
                stack.enter_context(layer.register_forward_pre_hook(pre_hook, with_kwargs=True))
                stack.enter_context(head.register_forward_hook(make_hook(record_head, branch)))
            yield

    def _add_node(self, node: Node, tensor: Tensor, in_place: bool = False) -> Tensor:
        ancestry = hash((node.name, node.item, *(parent.key for parent in node.parents)))
        node.key, node.order, node.shape = hash((ancestry, self._key_counts[ancestry])), len(self.nodes), tensor.shape
        self._key_counts[ancestry] += 1
        self.nodes.append(node)
        if node.function is None:
            self.heads.append(node)
        if self.on_node and (replacement := self.on_node(node, tensor)) is not None:
            replacement = replacement.reshape(tensor.shape).to(tensor)
            tensor = tensor.copy_(replacement) if in_place else replacement
        if self.records_operations:
            self.tensor_nodes[tensor] = node
        return tensor

    def _resolve_head_output(self, head: Node, result: object) -> object:
        """Record `result` as the output of the resized `head` if it has the shape of the logits."""
        if _is_float(result) and result.shape == head.shape:
            head.output = result.clone()
            return self._add_node(head, result)
        for tensor in filter(_is_float, iterate_leaves(result)):
            self._embeddings[tensor] = head
        return result

    def _track_recomputed_logits(self, tensors: list[Tensor], result: object) -> object:
        """Handle an operation on `tensors` without nodes, which may compute a resized head's output a second time."""
        untracked = next(filter(None, map(self.untracked_logits.get, tensors)), None)
        head = next(filter(None, map(self._embeddings.get, tensors)), None)
        if untracked is None and head is not None and _is_float(result) and result.shape == head.shape:
            if torch.equal(result, head.output):
                duplicate = Node(head.name, output=head.output, features=head.features, layers=head.layers)
                return self._add_node(duplicate, result)
            untracked = head, result.clone()
        for tensor in filter(_is_float, iterate_leaves(result)):
            if untracked is not None:
                self.untracked_logits[tensor] = untracked
            elif head is not None:
                self._embeddings[tensor] = head
        return result

    def _to_node(self, value: object) -> object:
        return (self.tensor_nodes.get(value) or value) if isinstance(value, Tensor) else value

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        if self._is_paused or recording_state.depth != self._depth:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        tensors = [value for value in iterate_leaves((args, kwargs)) if isinstance(value, Tensor)]
        if not tensors or name in _FACTORIES or name.startswith("new_"):
            return func(*args, **kwargs)
        for head in map(self._embeddings.get, tensors) if self._embeddings else ():
            if head is not None and head.output is None:
                return self._resolve_head_output(head, func(*args, **kwargs))
        operand = tensors[0]
        is_comparison = name in ops.COMPARISONS and len(args) > 1 and isinstance(args[1], Tensor)
        if is_comparison and operand not in self.tensor_nodes:
            # The threshold may be the first operand.
            operand = args[1]
        operand_node = self.tensor_nodes.get(operand)
        substitute = self.on_operation(name, operand, operand_node) if self.on_operation else None
        if operand_node is not None:
            self._operands.append((name, operand_node))
        if name in ops.VALUE_PRESERVING or name == "expand_as":
            # A second tensor provides only its shape or type.
            recorded = (*map(self._to_node, args[:1]), *args[1:]), kwargs
        else:
            recorded = map_leaves(self._to_node, (args, kwargs))
        if not any(isinstance(value, Node) for value in iterate_leaves(recorded)):
            result = func(*args, **kwargs)
            # Only a tape that replaces the logits needs their other uses.
            may_recompute = self.on_operation is not None and bool(self._embeddings or self.untracked_logits)
            return self._track_recomputed_logits(tensors, result) if may_recompute else result
        # Clone the operands, since the step may modify them later, and FSDP frees a weight after its layer has run.
        recorded_args, recorded_kwargs = map_leaves(clone_if_tensor, recorded)
        make_node = partial(Node, name, func, recorded_args, recorded_kwargs)
        if substitute is not None and ops.is_in_place(name):
            operand.copy_(substitute)
        elif substitute is not None:
            args, kwargs = map_leaves(lambda value: substitute if value is operand else value, (args, kwargs))
        result = func(*args, **kwargs)
        if isinstance(result, tuple):
            for item, tensor in enumerate(result):
                if _is_float(tensor):
                    self._add_node(make_node(item), tensor, in_place=True)
        elif name == "__setitem__" and _is_float(operand):
            self._add_node(make_node(), operand, in_place=True)
        elif _is_float(result):
            return self._add_node(make_node(), result, in_place=result is operand)
        return result
