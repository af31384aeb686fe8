"""Running a user's model without side effects on its training."""

import copy
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode

from lightning_ensemble.utilities import internals
from lightning_ensemble.utilities.internals import is_instance_by_name, is_lightning_module, is_metric
from lightning_ensemble.utilities.seeding import (
    MAX_SEARCHED_LENGTH,
    MODULE_INTERNALS,
    iterate_reachable,
    preserve_rng_state,
)

_IN_PLACE_OPERATORS = frozenset(
    f"__{name}__"
    for name in "setitem iadd isub imul idiv itruediv ifloordiv imod ipow iand ior ixor ilshift irshift".split()  # noqa: SIM905
)

# A larger tensor attribute is copied only when it is written to.
_MAX_COPIED_ELEMENTS = 2**20
# NumPy has no hook for writes. A larger array is assumed to be a dataset, and is shared.
_MAX_COPIED_ARRAY_BYTES = 2**27

# Just under 32 MiB, above which a freed block no longer raises glibc's limit.
_MAX_ADAPTIVE_BLOCK_BYTES = 31 * 2**20


def is_plain_tensor(value: object) -> TypeGuard[Tensor]:
    """Return whether `value` is a strided tensor of no subclass, which has a storage to restore."""
    return type(value) is Tensor and value.layout == torch.strided and not value.is_nested and not value.is_meta


def _find_written_tensors(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    is_in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    if is_in_place or kwargs.get("inplace"):
        target = args[0] if args else next(iter(kwargs.values()), None)
    else:
        target = kwargs.get("out")
    return list(filter(is_plain_tensor, target if isinstance(target, list | tuple) else [target]))


class _SnapshotBeforeWrite(TorchFunctionMode):
    """Copies the storage of each of `tensors` before the first write to it, through any view."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        # PyTorch keeps one Python object for each storage, so its id identifies the storage.
        self.storages = {id(storage): storage for storage in (tensor.untyped_storage() for tensor in tensors)}
        self.snapshots: dict[int, UntypedStorage] = {}

    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        kwargs = kwargs or {}
        for tensor in _find_written_tensors(getattr(func, "__name__", ""), args, kwargs):
            key = None if internals.is_functorch_wrapper(tensor) else id(tensor.untyped_storage())
            if key in self.storages and key not in self.snapshots:
                self.snapshots[key] = self.storages[key].clone()
        return func(*args, **kwargs)


@contextmanager
def _restore_written_tensors(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Undo the block's in-place PyTorch operations on `tensors`. A tensor that is only read is never copied."""
    mode = _SnapshotBeforeWrite(tensors)
    try:
        with mode if tensors else nullcontext():
            yield
    finally:
        for key, snapshot in mode.snapshots.items():
            mode.storages[key].copy_(snapshot)


def disable_compilation() -> AbstractContextManager[object]:
    """Disable `torch.compile` in the block, since compiled code ignores hooks added after its first call."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


@contextmanager
def enable_float32_gradients(device: torch.device) -> Iterator[None]:
    """Enable autograd and float32 in the block, regardless of the caller's inference mode, autocast or dtype."""
    keep_freed_blocks()
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
            yield
    finally:
        torch.set_default_dtype(default)


def _copy_attribute(module: nn.Module, name: str, value: Any, shared_tensors: list[Tensor]) -> object:
    if name == "_buffers":
        return {key: None if buffer is None else buffer.clone() for key, buffer in value.items()}
    return value.clone() if isinstance(value, Tensor) and is_metric(module) else _copy_state(value, shared_tensors)


def _copy_state(value: object, shared_tensors: list[Tensor], depth: int = 3) -> object:
    """Copy the state that steps accumulate in: tensors, arrays, containers, and records of numbers.

    Large tensors and views are not copied, but appended to `shared_tensors`.
    """
    if isinstance(value, Tensor):
        if value.ndim == 0:
            return value.clone()
        if type(value) is not Tensor or value.requires_grad:
            return value
        if value._base is None and value.numel() <= _MAX_COPIED_ELEMENTS:
            return value.clone()
        if is_plain_tensor(value) and not isinstance(value._base, nn.Parameter):
            shared_tensors.append(value)
        return value
    if isinstance(value, np.ndarray):
        is_copied = value.nbytes <= _MAX_COPIED_ARRAY_BYTES and not isinstance(value, np.memmap)
        return value.copy() if is_copied else value
    if not isinstance(value, list | dict | set | deque):
        fields = getattr(value, "__dict__", None)
        is_record = isinstance(fields, dict) and hasattr(value, "update") and all(map(_is_scalar, fields.values()))
        return copy.deepcopy(value) if is_record and not callable(value) else value
    duplicate = copy.copy(value)
    if depth and type(value) in (list, dict, defaultdict) and len(value) <= MAX_SEARCHED_LENGTH:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            duplicate[key] = _copy_state(item, shared_tensors, depth - 1)  # type: ignore[index]
    return duplicate


def _is_scalar(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.is_leaf and value.ndim == 0
    return isinstance(value, int | float | str | None)


@contextmanager
def _use_attribute_copies(module: nn.Module, shared_tensors: list[Tensor]) -> Iterator[None]:
    attributes = vars(module)
    originals = {name: value for name, value in attributes.items() if name not in MODULE_INTERNALS}
    attributes.update({name: _copy_attribute(module, name, value, shared_tensors) for name, value in originals.items()})
    if is_lightning_module(module):
        attributes["log"] = attributes["log_dict"] = lambda *_, **__: None
    try:
        yield
    finally:
        for added in attributes.keys() - originals.keys() - MODULE_INTERNALS:
            del attributes[added]
        attributes.update(originals)


@contextmanager
def preserve_module_state(model: nn.Module) -> Iterator[None]:
    """Mute the logging of `model`, and restore its modes, buffers, metrics and other attributes after the block."""
    modules = {id(item): item for item in iterate_reachable(*model.modules()) if isinstance(item, nn.Module)}
    shared_tensors: list[Tensor] = []
    with ExitStack() as stack:
        for module in modules.values():
            # FSDP's wrapper keeps its runtime state in attributes, which must not be rolled back.
            if is_instance_by_name(module, "FullyShardedDataParallel"):
                stack.callback(setattr, module, "training", module.training)
            else:
                stack.enter_context(_use_attribute_copies(module, shared_tensors))
        stack.enter_context(_restore_written_tensors(shared_tensors))
        yield


@contextmanager
def evaluate_in_isolation(model: nn.Module) -> Iterator[None]:
    """Evaluate `model` with logging disabled, and restore its module state and all RNG states after the block."""
    with (
        preserve_rng_state(*model.modules()),
        torch.inference_mode(False),
        torch.no_grad(),
        disable_compilation(),
        preserve_module_state(model),
    ):
        model.eval()
        yield


class _DetachOnCopy(TorchFunctionMode):
    """Detaches non-leaf tensors in `deepcopy`, which would raise on a stored loss or activation."""

    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def make_frozen_copy(model: nn.Module) -> nn.Module:
    """Return an uncompiled deep copy of `model` in evaluation mode, with gradients disabled."""
    model = getattr(model, "_orig_mod", model)
    trainers = {id(item): None for item in vars(model).values() if is_instance_by_name(item, "Trainer")}
    with torch.inference_mode(False), _DetachOnCopy():
        duplicate = copy.deepcopy(model, trainers)
    for module in list(duplicate.modules()):
        for name, value in list(vars(module).items()):
            # A compiled method stays bound to the original module.
            if hasattr(type(module), name) and hasattr(value, "_torchdynamo_orig_callable"):
                del vars(module)[name]
        for name, child in module.named_children():
            setattr(module, name, getattr(child, "_orig_mod", child))
    return duplicate.eval().requires_grad_(False)


@cache
def keep_freed_blocks() -> None:
    """Raise glibc's trim threshold, which is twice the largest freed block of up to 32 MiB.

    Under a low threshold, a step that allocates many megabyte tensors spends up to a third of its time on page faults.
    Allocating and freeing one large block, without touching it, raises the threshold.
    """
    torch.empty(_MAX_ADAPTIVE_BLOCK_BYTES, dtype=torch.uint8, device="cpu")
