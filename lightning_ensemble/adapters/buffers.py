"""Detection of a change in non-persistent buffers, which neither a checkpoint nor the fingerprint includes.

Each process computes such buffers itself, so a signature is compared with a tolerance for rounding, and allows for
caches that grow.
"""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_ensemble.adapters.base import ModelAdapter
from lightning_ensemble.data.batches import Batch, iterate_leaves
from lightning_ensemble.utilities import internals
from lightning_ensemble.utilities.layers import get_named_layers, to_full_tensor

if TYPE_CHECKING:
    from lightning_ensemble.adapters.runtime import Runtime

# A buffer of at most this many elements is compared element by element.
_CHUNK_COUNT = 256
_MAX_ELEMENTS_PER_BLOCK = 2**22
_MAX_PREFIX_LENGTH = 16
# The tolerance of float32 tables, such as cosines of large angles, that two machines compute.
_MIN_RELATIVE_TOLERANCE = 1e-3
_ABSOLUTE_TOLERANCE = 1e-5
_MAX_MAGNITUDE = 1e30


class BufferSignature(TypedDict):
    """A fixed-size summary of a buffer.

    Attributes:
        epsilon: The machine epsilon of the dtype, or 0 for integers.
        prefix: The leading entries of each dimension, which a growing cache keeps.
        checksums: `(chunks, 2)`: the weighted sum and the norm of each chunk of the flattened buffer.
    """

    shape: list[int]
    epsilon: float
    prefix: Tensor
    checksums: Tensor


def get_non_persistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return the buffers that `model.state_dict()` omits, by their names without wrappers."""
    return {
        f"{module_name}.{name}".lstrip("."): buffer
        for module_name, module in get_named_layers(model).items()
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        if internals.is_non_persistent(module, name) and not buffer.is_meta
    }


def _to_float64(values: Tensor) -> Tensor:
    return values.cpu().double().nan_to_num().clamp(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)


def _compute_checksums(values: Tensor) -> Tensor:
    chunk_size = max(1, math.ceil(len(values) / _CHUNK_COUNT))
    # Pseudo-random weights of magnitude 0.5 to 1 make a sum depend on the order, and are exact for integers.
    hashes = (torch.arange(chunk_size, device="cpu") + 1) * 0x9E3779B1 % 2**32 // 2**21
    weights = (1024 + hashes // 2).double() / 2048 * (1 - hashes % 2 * 2)
    checksums = []
    for block in values.split(chunk_size * max(1, _MAX_ELEMENTS_PER_BLOCK // chunk_size)):
        chunks = F.pad(_to_float64(block), (0, -len(block) % chunk_size)).view(-1, chunk_size)
        checksums.append(torch.stack([chunks @ weights, chunks.norm(dim=1)], 1))
    return torch.cat(checksums)


def compute_signature(buffer: Tensor) -> BufferSignature:
    """Return the signature of `buffer`, on the CPU."""
    values = to_full_tensor(buffer.detach())
    if values.layout != torch.strided:
        values = values.to_sparse_coo().coalesce().values()
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    prefix_length = _MAX_PREFIX_LENGTH if sum(size > 2 for size in values.shape) <= 2 else 4
    return {
        "shape": list(values.shape),
        "epsilon": torch.finfo(values.dtype).eps if values.is_floating_point() else 0.0,
        "prefix": _to_float64(values[(slice(prefix_length),) * values.ndim]),
        "checksums": _compute_checksums(values.flatten()),
    }


def _is_unchanged(name: str, buffer: Tensor, saved: BufferSignature) -> bool:
    current, is_cache = compute_signature(buffer), "cache" in name.rpartition(".")[2].lower()
    epsilon = max(saved["epsilon"], current["epsilon"])
    tolerance = max(4 * epsilon, _MIN_RELATIVE_TOLERANCE) if epsilon else 0.0
    if saved["shape"] == current["shape"] and not is_cache:
        (saved_sums, norms), current_sums = saved["checksums"].T, current["checksums"][:, 0]
        floor = _ABSOLUTE_TOLERANCE * min(1.0, float(norms.max())) if epsilon and len(norms) else 0.0
        return bool(((saved_sums - current_sums).abs() <= tolerance * norms + floor).all())
    # A cache that is not filled yet is a placeholder or zeros, and its scalars hold its length.
    if len(saved["shape"]) != len(current["shape"]) or math.prod(current["shape"]) <= 1:
        return True
    overlap = tuple(slice(min(sizes)) for sizes in zip(saved["prefix"].shape, current["prefix"].shape, strict=True))
    saved_values, current_values = saved["prefix"][overlap], current["prefix"][overlap]
    is_unfilled = (current_values == 0) | ((saved_values == 0) & is_cache)
    return bool((is_unfilled | torch.isclose(saved_values, current_values, tolerance, tolerance)).all())


def find_changed_buffers(model: nn.Module, signatures: Mapping[str, BufferSignature]) -> list[str]:
    """Return the names of the non-persistent buffers of `model` that differ from their `signatures`.

    A buffer is treated as a cache if its shape has changed or its name contains "cache". Only the leading entries that
    both versions have filled are then compared. An absent buffer is a cache that the first call creates.
    """
    buffers = get_non_persistent_buffers(model) if signatures else {}
    return [name for name in signatures if name in buffers and not _is_unchanged(name, buffers[name], signatures[name])]


def describe_changed_buffers(model: nn.Module, signatures: Mapping[str, BufferSignature]) -> str | None:
    """Return why the non-persistent buffers of `model` do not match `signatures`, or None if they do."""
    names = find_changed_buffers(model, signatures)
    return f"The non-persistent buffers {names} have changed since the filters were fitted" if names else None


class _ReadRecorder(TorchFunctionMode):
    """Collects the ids of the `buffers` that are arguments of PyTorch operations."""

    def __init__(self, buffers: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.buffer_ids = {id(buffer) for buffer in buffers.values()}
        self.read_ids: set[int] = set()

    def stop_recording(self) -> None:
        self.buffer_ids.clear()

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        self.read_ids |= self.buffer_ids.intersection(map(id, iterate_leaves((args, kwargs))))
        return func(*args, **(kwargs or {}))


def compute_buffer_signatures(runtime: "Runtime", adapter: ModelAdapter, batch: Batch) -> dict[str, BufferSignature]:
    """Return the signatures of the non-persistent buffers that the model reads, and does not write, up to its logits.

    This excludes counters, metric states and a loss's class weights, which may differ in a process that only predicts.
    The names are relative to `runtime.model`.
    """
    if not get_non_persistent_buffers(adapter.model):
        return {}
    with runtime.run_evaluation():
        buffers = get_non_persistent_buffers(runtime.model)
        version_counters = {name: internals.get_version(buffer) for name, buffer in buffers.items()}
        recorder = _ReadRecorder(buffers)
        with recorder:
            adapter.run_batch(batch, recorder.stop_recording)
        signatures = {
            name: compute_signature(buffer)
            for name, buffer in get_non_persistent_buffers(runtime.model).items()
            if buffer is buffers.get(name)
            and id(buffer) in recorder.read_ids
            and internals.get_version(buffer) == version_counters[name]
        }
    return runtime.ranks.gather(signatures)[0]
