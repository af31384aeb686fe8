"""A model's layers and weights, independent of compilation and sharding wrappers.

Every rank must call a function that reads or writes sharded weights.
"""

import difflib
import hashlib
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ensemble.utilities import internals
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.internals import is_instance_by_name, is_metric

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_WRAPPER_NAME = re.compile(r"(^|\.)(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)(?=\.|$)")


def strip_wrapper_names(name: str) -> str:
    """Return `name` without the components that `torch.compile`, FSDP or activation checkpointing insert."""
    return _WRAPPER_NAME.sub("", name).lstrip(".")


def get_named_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Return every submodule by its name without wrappers. A wrapped module replaces its wrapper."""
    return {strip_wrapper_names(name): module for name, module in model.named_modules()}


def check_layer_name(model: nn.Module, name: str, argument: str) -> None:
    """Raise unless `name` is a layer of `model`. The message names `argument` and suggests similar layer names."""
    layers = get_named_layers(model)
    if name not in layers:
        matches = difflib.get_close_matches(name, layers, n=3, cutoff=0.3)
        raise UnsupportedSetupError(f"`{argument}={name!r}` names no layer of the model. The closest are {matches}.")


def has_weight_matrix(module: nn.Module) -> bool:
    """Return whether `module` is a linear layer, a convolution, or a leaf with a multidimensional weight."""
    if isinstance(module, (nn.Linear, *CONVOLUTIONS)):
        return True
    return not any(module.children()) and any(weight.ndim > 1 for weight in module.parameters(recurse=False))


def has_lazy_weights(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, model.parameters()))


def compute_fingerprint(model: nn.Module, state: Mapping[str, object] | None = None) -> str:
    """Return a SHA-256 of the state dict that does not depend on the device, wrappers or upcasting."""
    metrics = tuple(f"{name}." for name, module in get_named_layers(model).items() if is_metric(module))
    state = model.state_dict() if state is None else state
    tensors = {strip_wrapper_names(name): value for name, value in state.items() if isinstance(value, Tensor)}
    digest = hashlib.sha256()
    for name in sorted(tensors):
        if not name.startswith(metrics):
            full_tensor = to_full_tensor(tensors[name].detach())
            digest.update(f"{name}{tuple(full_tensor.shape)}".encode())
            digest.update(full_tensor.to_dense().to("cpu", torch.float32).contiguous().numpy())
    return digest.hexdigest()


def _is_fsdp_wrapper(module: nn.Module) -> bool:
    return is_instance_by_name(module, "FullyShardedDataParallel")


def get_rank_zero_state_dict(model: nn.Module) -> Mapping[str, object]:
    """Return the state dict on rank 0, without the full model on any device. The caller gathers DTensors."""
    if not _is_fsdp_wrapper(model):
        return model.state_dict()
    from torch.distributed.fsdp import FullStateDictConfig, FullyShardedDataParallel, StateDictType

    is_on_cpu = next(model.parameters()).is_cpu
    settings = FullStateDictConfig(offload_to_cpu=not is_on_cpu, rank0_only=True)
    with FullyShardedDataParallel.state_dict_type(model, StateDictType.FULL_STATE_DICT, settings):
        return model.state_dict()


def is_dtensor(tensor: Tensor) -> bool:
    """Return whether `tensor` is a DTensor, which not every build of PyTorch can import."""
    return hasattr(tensor, "full_tensor")


def to_full_tensor(tensor: Any) -> Tensor:
    """Return a plain tensor: gather a DTensor, and wait for the result of an asynchronous collective."""
    tensor = tensor.full_tensor() if is_dtensor(tensor) else tensor
    return tensor.wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor


def _gather_to_cpu(tensor: Tensor) -> Tensor:
    return to_full_tensor(tensor).detach().to("cpu", copy=True)


def _copy_unsharded(module: nn.Module, copies: dict[int, Any]) -> nn.Module:
    """Copy `module` with full weights. `copies` is a memo by id, which preserves shared layers and weights."""
    if id(module) in copies:
        return copies[id(module)]
    if _is_fsdp_wrapper(module):
        wrapper: Any = module
        with wrapper.summon_full_params(module, recurse=False, writeback=False):
            return _copy_unsharded(wrapper.module, copies)
    duplicate = copies[id(module)] = internals.copy_without_fsdp(module)
    for name, weight in list(duplicate.named_parameters(recurse=False, remove_duplicate=False)):
        if id(weight) not in copies:
            # The original is kept too, so that its id is not used again.
            copies[id(weight)] = nn.Parameter(_gather_to_cpu(weight), weight.requires_grad), weight
        setattr(duplicate, name, copies[id(weight)][0])
    for name, buffer in list(duplicate.named_buffers(recurse=False)):
        setattr(duplicate, name, _gather_to_cpu(buffer))
    for name, child in internals.get_children(duplicate).items():
        setattr(duplicate, name, _copy_unsharded(child, copies))
    return duplicate


def gather_full_model(model: nn.Module) -> nn.Module:
    """Return an unsharded CPU copy of the model, gathered one FSDP unit at a time."""
    with torch.inference_mode(False), torch.no_grad():
        return _copy_unsharded(model, {}).cpu()


@contextmanager
def preserve_shards(model: nn.Module) -> Iterator[None]:
    """Restore this rank's shards of the weights after the block."""
    shards = [tensor.detach().clone() for tensor in chain(model.parameters(), model.buffers())]
    try:
        yield
    finally:
        for tensor, shard in zip(chain(model.parameters(), model.buffers()), shards, strict=True):
            tensor.detach().copy_(shard)


def load_full_state_dict(model: nn.Module, state: dict[str, Tensor]) -> None:
    """Load a full state dict, which is broadcast from rank 0."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True, strict=False)
    set_model_state_dict(model, dict(state), options=options)


def load_shards(model: nn.Module, directory: str) -> None:
    """Load a sharded checkpoint from `directory`."""
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
    from torch.distributed.checkpoint.state_dict_loader import load

    state = get_model_state_dict(model)
    load({"model" if _is_fsdp_wrapper(model) else "state_dict": state}, checkpoint_id=directory)
    set_model_state_dict(model, state)
