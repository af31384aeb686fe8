"""Seeding, saving and restoring random number generators."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import get_worker_info

from lightning_ensemble.utilities import internals
from lightning_ensemble.utilities.internals import is_instance_by_name

MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training", "_buffers"}
# Longer containers hold data, not transforms or metrics.
MAX_SEARCHED_LENGTH = 64
# Deep enough to reach a transform's generator inside nested datasets, without walking the whole program.
_SEARCH_DEPTH = 8

# The getter and the setter of a generator's state.
Accessors = tuple[Callable[[], object], Callable[[Any], object]]


def iterate_reachable(*roots: object) -> Iterator[object]:
    """Yield `roots`, and the objects that they reference through attributes and short containers."""
    seen: set[int] = set()
    level = list(roots)
    for _ in range(_SEARCH_DEPTH):
        children: list[object] = []
        for item in level:
            if id(item) in seen or isinstance(item, Tensor | str | int | float | type | ModuleType):
                continue
            seen.add(id(item))
            yield item
            if isinstance(item, list | tuple | dict):
                if len(item) <= MAX_SEARCHED_LENGTH:
                    children += item.values() if isinstance(item, dict) else item
            elif not callable(item) or not hasattr(item, "__code__"):
                attributes = {} if is_instance_by_name(item, "Trainer") else getattr(item, "__dict__", {})
                children += [value for name, value in attributes.items() if name not in MODULE_INTERNALS]
        level = children


def _get_generator_accessors(item: object) -> Accessors | None:
    if isinstance(item, torch.Generator | np.random.RandomState):
        return item.get_state, item.set_state
    if isinstance(item, np.random.Generator):
        return lambda: item.bit_generator.state, lambda state: setattr(item.bit_generator, "state", state)
    if type(item) is random.Random:
        return item.getstate, item.setstate
    return None


def _is_initialized(device_module: ModuleType) -> bool:
    return device_module.is_initialized() if hasattr(device_module, "is_initialized") else device_module.is_available()


def _get_active_accelerators() -> list[ModuleType]:
    """Return the initialized device modules, such as `torch.cuda`. A DataLoader worker must not use any."""
    if get_worker_info() is not None:
        return []
    modules = (getattr(torch, name, None) for name in ("cuda", "xpu", "mps", internals.get_custom_device_type()))
    return [
        module
        for module in modules
        if module is not None and hasattr(module, "get_rng_state") and _is_initialized(module)
    ]


def _iterate_global_accessors() -> Iterator[Accessors]:
    yield torch.get_rng_state, torch.set_rng_state
    yield np.random.get_state, np.random.set_state
    yield random.getstate, random.setstate
    for module in _get_active_accelerators():
        if hasattr(module, "get_rng_state_all"):
            yield module.get_rng_state_all, module.set_rng_state_all
        else:
            yield module.get_rng_state, module.set_rng_state


@contextmanager
def preserve_rng_state(*owners: object) -> Iterator[None]:
    """Restore the global generators, and any that `owners` reference, after the block."""
    owned = filter(None, map(_get_generator_accessors, iterate_reachable(*owners)))
    with ExitStack() as stack:
        for get_state, set_state in (*_iterate_global_accessors(), *owned):
            stack.callback(set_state, get_state())
        yield


def make_generator(*keys: int) -> torch.Generator:
    """Return a generator whose seed depends only on `keys`, and is independent of the seed for any other keys."""
    entropy = [len(keys), *(key % 2**64 for key in keys)]
    return torch.Generator().manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))


def seed_globals(seed: int) -> None:
    """Seed the global generators. Unlike `seed_everything`, this is fast and sets no environment variables."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
    for module in _get_active_accelerators():
        (module.manual_seed_all if hasattr(module, "manual_seed_all") else module.manual_seed)(seed)


def _to_comparable(state: object) -> object:
    if isinstance(state, Tensor | np.ndarray):
        return np.asarray(state).tobytes()
    if isinstance(state, list | tuple) and any(isinstance(item, Tensor | np.ndarray) for item in state[:2]):
        return [_to_comparable(item) for item in state]
    return state


def get_global_rng_state() -> list[object]:
    """Return a comparable snapshot of the global generators of all devices."""
    return [_to_comparable(get_state()) for get_state, _ in _iterate_global_accessors()]
