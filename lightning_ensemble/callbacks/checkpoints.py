"""Temporary loading of a checkpoint's weights into the Trainer's model."""

import copy
import sys
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from lightning_ensemble.adapters.runtime import TrainerRuntime
from lightning_ensemble.serialization import files
from lightning_ensemble.utilities.internals import is_overridden
from lightning_ensemble.utilities.isolation import preserve_module_state
from lightning_ensemble.utilities.layers import load_full_state_dict, load_shards, preserve_shards
from lightning_ensemble.utilities.lightning_compat import AnyModule, Trainer

# Lightning writes a sharded checkpoint's entries, other than the weights and optimizer states, to this file.
_METADATA_FILE = "meta.pt"


class _Skipped:
    """A placeholder for an object that `weights_only=True` rejects. It discards its arguments and state."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _SkippedMapping:
    """A placeholder for a dict subclass. It returns an `OrderedDict`, since PyTorch sets items only on plain dicts."""

    def __new__(cls, *_: object, **__: object) -> Any:
        return OrderedDict()


def _get_placeholder_class(name: str) -> type:
    module, _, attribute = name.rpartition(".")
    original_class = getattr(sys.modules.get(module), attribute, None)
    return _SkippedMapping if isinstance(original_class, type) and issubclass(original_class, dict) else _Skipped


def read_checkpoint(path: str) -> dict[str, Any]:
    """Load a checkpoint without its optimizer states. Objects that `weights_only=True` rejects become placeholders."""
    with files.open_file(path) as file:
        unsafe_names = get_unsafe_globals_in_checkpoint(file)
    with files.open_file(path) as file, safe_globals([(_get_placeholder_class(name), name) for name in unsafe_names]):
        return torch.load(file, "cpu", weights_only=True) | {"optimizer_states": []}


def get_best_model_paths(trainer: Trainer) -> list[str]:
    """Return the distinct `best_model_path` values of the Trainer's checkpoint callbacks."""
    paths = (getattr(callback, "best_model_path", "") for callback in trainer.checkpoint_callbacks)
    return [str(path) for path in dict.fromkeys(paths) if path]


@contextmanager
def use_checkpoint_weights(path: str, runtime: TrainerRuntime) -> Iterator[None]:
    """Load the checkpoint at `path` into the model, through its `on_load_checkpoint`, within the context.

    The current weights and attributes are restored afterwards, also after an error. Every rank must enter the block.
    """
    model, ranks, wrapped_model = runtime.trainer.lightning_module, runtime.ranks, runtime.trainer.strategy.model
    is_directory, has_hook = ranks.gather(files.is_directory(path))[0], is_overridden(model, "on_load_checkpoint")
    # Nodes may not share a file system, so rank 0 reads and broadcasts.
    checkpoint: dict[str, Any] = {}
    if ranks.rank == 0 and (has_hook or not is_directory):
        checkpoint = read_checkpoint(files.join_path(path, _METADATA_FILE) if is_directory else path)
    if not has_hook:
        checkpoint = {"state_dict": checkpoint.get("state_dict", {})}
    checkpoint = _broadcast_checkpoint(checkpoint, runtime)
    with ExitStack() as stack:
        stack.enter_context(preserve_shards(wrapped_model) if runtime.is_sharded else _restore_state_dict(model))
        if has_hook:
            stack.enter_context(preserve_module_state(model))
            model.on_load_checkpoint(checkpoint)
        ranks.raise_if_any_rank_failed()
        if is_directory:
            load_shards(wrapped_model, path)
        elif runtime.is_sharded:
            load_full_state_dict(wrapped_model, checkpoint["state_dict"] if ranks.rank == 0 else {})
        else:
            _load_state_dict(model, checkpoint["state_dict"])
        del checkpoint
        yield


def _broadcast_checkpoint(checkpoint: dict[str, Any], runtime: TrainerRuntime) -> dict[str, Any]:
    """Return rank 0's `checkpoint`. With a sharded model, the other ranks get meta tensors for the weights."""
    if not runtime.is_sharded or "state_dict" not in checkpoint:
        return runtime.ranks.broadcast_object(checkpoint)
    state = checkpoint["state_dict"]
    meta_state = {name: value.to("meta") if isinstance(value, Tensor) else value for name, value in state.items()}
    received = runtime.ranks.broadcast_object(checkpoint | {"state_dict": meta_state})
    return checkpoint if runtime.ranks.rank == 0 else received


@contextmanager
def _restore_state_dict(model: nn.Module) -> Iterator[None]:
    state = model.state_dict()
    for name, value in state.items():
        state[name] = value.to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
    try:
        yield
    finally:
        model.load_state_dict(state, strict=False)


def _load_state_dict(model: AnyModule, state: dict[str, Any]) -> None:
    """Load `state` into `model`. Missing keys alone are allowed: `on_save_checkpoint` often drops frozen weights."""
    keys = model.load_state_dict(state, strict=False)
    if keys is not None and keys.missing_keys and keys.unexpected_keys and model.strict_loading:
        raise RuntimeError(
            f"The checkpoint has the unexpected keys {keys.unexpected_keys[:3]} and lacks {keys.missing_keys[:3]}. "
            "Expected `on_load_checkpoint` to undo the renaming of keys in `on_save_checkpoint`"
        )
