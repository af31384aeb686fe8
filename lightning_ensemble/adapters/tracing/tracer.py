"""Data-flow tracing of one batch through a model: the module calls and their dependencies."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from lightning_ensemble.adapters.tracing import operations as ops
from lightning_ensemble.data.batches import Batch, KeyPath, find_first_tensor, find_logits, find_tensors
from lightning_ensemble.tasks import IGNORED
from lightning_ensemble.utilities.error_handling import raise_resource_error
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.isolation import evaluate_in_isolation
from lightning_ensemble.utilities.layers import get_named_layers, has_weight_matrix

_DECISIONS = ops.MAXIMA | {"softmax"}
_MATMULS = ("linear", "matmul", "__matmul__", "mm", "einsum", "cdist", "cosine_similarity")
_LINKS = ("softmax", "sigmoid", "exp")
_PROBABILITY_PRESERVING = ops.VALUE_PRESERVING | {"__getitem__", "clamp", "clamp_min", "clip", "mean", "nan_to_num"}
# These use only the shape or the type of their second tensor.
_SHAPE_ONLY = ("type_as", "to", "view_as", "reshape_as", "expand_as")

# A tensor's origins are the nearest layer calls and batch fields upstream of it.
type Origins = frozenset[Call | KeyPath]


@dataclass(eq=False)
class Call:
    """One call of a module. A layer is a module with a weight matrix, and its call is the origin of its output."""

    name: str
    module: nn.Module
    is_layer: bool
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    input_origins: Origins
    output_origins: Origins
    has_integer_input: bool
    is_followed_by_relu: bool = False
    returns_probabilities: bool = False


@dataclass
class Loss:
    """One call of a classification loss."""

    input_shape: tuple[int, ...]
    input_origins: Origins
    # With `input_origins`, this identifies the columns that the loss receives.
    input_offset: object
    # Whether the input is computed from one value per sample, as in `stack([1 - p, p], 1)`.
    has_single_logit: bool
    target: Tensor
    target_origins: Origins
    ignore_index: int


def get_batch_paths(origins: Iterable[Call | KeyPath]) -> frozenset[KeyPath]:
    """Return the batch fields among `origins`."""
    return frozenset(origin for origin in origins if isinstance(origin, tuple))


def _get_storage_pointer(tensor: Tensor) -> int | None:
    is_plain_tensor = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return (tensor.untyped_storage().data_ptr() or None) if is_plain_tensor else None


class Tracer(TorchFunctionMode):
    """Traces one run of `model` on `batch`, and holds the result.

    With `protects_weights`, an in-place write to a parameter raises `UnsupportedSetupError` or, with `skips_writes`, is
    skipped.

    Attributes:
        operand_origins: The origins of the operands of each operation.
        decision_origins: The origins of the input of each operation in `_DECISIONS`.
        decision_widths: The origins and the column count of each such input that is 2-D.
        matmul_widths: The origins and the column count of each product of operands with different origins.
        returned_origins: The origins of the logits in the return value.
        output_origins: The origins of every tensor that the run returned, stored, or converted to Python or NumPy.
    """

    def __init__(
        self, model: nn.Module, batch: Batch, protects_weights: bool = False, skips_writes: bool = False
    ) -> None:
        super().__init__()
        self.model, self.batch, self.skips_writes = model, batch, skips_writes
        self.batch_tensors = find_tensors(batch)
        self.calls: list[Call] = []
        self.losses: list[Loss] = []
        self.operand_origins: set[Origins] = set()
        self.decision_origins: set[Origins] = set()
        self.decision_widths: list[tuple[Origins, int]] = []
        self.matmul_widths: list[tuple[Origins, int]] = []
        self.returned_origins: Origins = frozenset()
        self.output_origins: Origins = frozenset()
        self.returns_probabilities = False
        self.first_layer_input: Tensor | None = None
        self._protected = set(map(_get_storage_pointer, model.parameters())) - {None} if protects_weights else set()
        self._single_column_origins: set[Origins] = set()
        self._origins = WeakTensorKeyDictionary()
        self._producers = WeakTensorKeyDictionary()
        self._is_probability = WeakTensorKeyDictionary()
        for path, tensor in self.batch_tensors.items():
            self._origins[tensor] = frozenset({path})

    @property
    def input_origins(self) -> set[Call | KeyPath]:
        """The origins of the inputs of all layers."""
        return {origin for call in self.calls if call.is_layer for origin in call.input_origins}

    @property
    def loss_origins(self) -> set[Call | KeyPath]:
        """The origins of the inputs of all losses."""
        return {origin for loss in self.losses for origin in loss.input_origins}

    def find_co_operands(self, layer: Call) -> set[Call | KeyPath]:
        """Return the origins of the operands of every operation that has an operand derived from `layer`."""
        return {origin for origins in self.operand_origins if layer in origins for origin in origins}

    def find_origins(self, *values: object) -> Origins:
        """Return the nearest layer calls and batch fields upstream of any tensor in `values`."""
        return frozenset().union(*(self._origins.get(tensor, ()) for tensor in find_tensors(values).values()))

    def _set_origins(self, tensor: Tensor, origins: Origins) -> None:
        self._origins[tensor] = origins
        if not tensor.is_nested and tensor.ndim > 0 and tensor.shape[1:].numel() == 1:
            self._single_column_origins.add(origins)

    def _record_loss(self, scores: Tensor, target: Tensor, ignore_index: int) -> None:
        origins, target_origins = self.find_origins(scores), self.find_origins(target)
        offset, has_single_logit = scores.storage_offset(), origins in self._single_column_origins
        self.losses.append(Loss(scores.shape, origins, offset, has_single_logit, target, target_origins, ignore_index))

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        name, operand, kwargs = getattr(func, "__name__", ""), find_first_tensor(args), kwargs or {}
        sets_data = name == "__set__" and func.__self__.__name__ == "data"
        is_in_place = sets_data or ops.is_in_place(name)
        if is_in_place and operand is not None and _get_storage_pointer(operand) in self._protected:
            if self.skips_writes:
                return None if sets_data else operand
            raise UnsupportedSetupError("it writes to the model's weights")
        origins = self.find_origins(operand) if name in _SHAPE_ONLY else self.find_origins(args, kwargs)
        if name in ops.LABEL_LOSSES:
            self._record_loss(*ops.get_loss_arguments(args, kwargs), kwargs.get("ignore_index", IGNORED))
            args, kwargs = ops.ignore_unknown_targets(name, args, kwargs)
        elif name in ops.ESCAPES:
            self.output_origins |= origins
        elif name in _DECISIONS:
            self.decision_origins.add(origins)
            if operand is not None and operand.ndim == 2:
                self.decision_widths.append((origins, operand.shape[1]))
        elif name in ("relu", "relu_") and operand in self._producers:
            self._producers[operand].is_followed_by_relu = True
        self.operand_origins.add(origins)
        result = func(*args, **kwargs)
        is_matmul = name in _MATMULS and isinstance(result, Tensor) and result.ndim == 2
        if is_matmul and len(set(map(self.find_origins, find_tensors(args).values()))) > 1:
            self.matmul_widths.append((origins, result.shape[1]))
        is_preserved = name in _PROBABILITY_PRESERVING and operand is not None and self._is_probability.get(operand)
        for tensor in find_tensors(operand if is_in_place else result).values():
            self._set_origins(tensor, origins)
            self._is_probability[tensor] = name in _LINKS or is_preserved
        return result

    def _record_call(
        self, name: str, is_layer: bool, module: nn.Module, args: object, kwargs: object, output: object
    ) -> None:
        inputs = find_first_tensor(args, kwargs)
        if inputs is None or not isinstance(output, Tensor):
            return
        shapes = tuple(inputs.shape), tuple(output.shape)
        origins = self.find_origins(inputs), self.find_origins(output)
        call = Call(name, module, is_layer, *shapes, *origins, has_integer_input=not inputs.is_floating_point())
        call.returns_probabilities = bool(self._is_probability.get(output))
        self.calls.append(call)
        if is_layer:
            call.output_origins = frozenset({call})
            self._set_origins(output, call.output_origins)
            self._producers[output] = call
            if self.first_layer_input is None:
                self.first_layer_input = inputs.clone()

    def trace_run(self, run: Callable[[Batch], object]) -> Self:
        """Record `run(batch)`. An error after a classification loss is suppressed, unless it is a resource error."""
        with ExitStack() as hooks:
            for name, module in get_named_layers(self.model).items():
                if not isinstance(module, torch.jit.ScriptModule):
                    hook = partial(self._record_call, name, has_weight_matrix(module))
                    hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
            try:
                with self:
                    output = run(self.batch)
                if any(tensor.ndim for tensor in find_tensors(output).values()):
                    self.returns_probabilities = bool(self._is_probability.get(find_logits(output)))
                    self.returned_origins = self.find_origins(find_logits(output))
            except Exception as error:
                raise_resource_error(error)
                if not self.losses:
                    raise
        self.output_origins = self.output_origins.union(*self._origins.values())
        return self


def is_probability_output(model: nn.Module, run: Callable[[nn.Module], object]) -> bool:
    """Return whether the last operation of `run(model)` is a softmax or a sigmoid, without inspecting values."""
    with evaluate_in_isolation(model):
        return Tracer(model, None).trace_run(lambda _: run(model)).returns_probabilities
