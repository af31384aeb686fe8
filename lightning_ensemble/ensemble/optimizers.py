"""Adapters that present the members' optimizers and schedulers to Lightning as one optimizer."""

import inspect
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lightning_ensemble.utilities import internals
from lightning_ensemble.utilities.errors import UnsupportedSetupError

# Any return value of `configure_optimizers`: an optimizer, or a dict, list or tuple with one and its schedulers.
type OptimizerConfiguration = Any
# Lightning's dict for one scheduler, with "scheduler", "monitor", "interval" and so on.
type SchedulerSettings = dict[str, Any]


class _CompositeState(ChainMap[Tensor, object]):
    """A writable view of the members' optimizer states. Lightning moves state between devices by assigning to it."""

    def __iter__(self) -> Iterator[Tensor]:
        return (key for member_state in self.maps for key in member_state)

    def __getitem__(self, key: Tensor) -> object:
        return next((member_state[key] for member_state in self.maps if key in member_state), {})

    def __setitem__(self, key: Tensor, value: object) -> None:
        next(member_state for member_state in self.maps if key in member_state)[key] = value


class CompositeOptimizer(Optimizer):
    """Steps several optimizers after one closure, so that a batch is one global step."""

    # The base constructor would build parameter groups and state of its own.
    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.optimizers = list(optimizers)
        self.defaults = self.optimizers[0].defaults

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def state(self) -> _CompositeState:  # type: ignore[override]
        return _CompositeState(*(optimizer.state for optimizer in self.optimizers))

    def __reduce__(self) -> tuple[object, ...]:
        return CompositeOptimizer, (self.optimizers,)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for optimizer in self.optimizers:
            optimizer.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        return {"members": [optimizer.state_dict() for optimizer in self.optimizers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, state_dict["members"], strict=True):
            optimizer.load_state_dict(state)


def wrap_for_clipping(optimizer: Optimizer) -> Optimizer:
    """Wrap a member's `optimizer` so that Lightning clips its gradients under mixed precision.

    Lightning rejects a fused optimizer, since that unscales its own gradients after clipping. A member's never does:
    the gradient scaler sees only the composite, and has already unscaled every gradient.
    """
    return CompositeOptimizer([optimizer])


class MemberScheduler:
    """Wraps a member's scheduler, and exposes the composite as its `optimizer`, as Lightning requires."""

    def __init__(self, scheduler: LRScheduler, index: int, optimizer: CompositeOptimizer) -> None:
        self.scheduler = scheduler
        self.index = index
        self.optimizer = optimizer

    def state_dict(self) -> dict[str, Any]:
        return self.scheduler.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.scheduler.load_state_dict(state_dict)


def _to_list(value: object) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def unpack_configuration(configuration: OptimizerConfiguration) -> tuple[Optimizer, list[SchedulerSettings]]:
    """Return the optimizer and the scheduler settings in any return value of `configure_optimizers`."""
    if isinstance(configuration, list | tuple) and len(configuration) == 2 and isinstance(configuration[0], list):
        entries = [{"optimizer": optimizer, "lr_scheduler": configuration[1]} for optimizer in configuration[0]]
    else:
        entries = [entry if isinstance(entry, dict) else {"optimizer": entry} for entry in _to_list(configuration)]
    if len(entries) != 1:
        raise UnsupportedSetupError(f"Expected each member to have one optimizer, but got {len(entries)}.")
    optimizer = entries[0]["optimizer"]
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise UnsupportedSetupError(
            f"{type(optimizer).__name__} needs a closure, which members that share a step cannot have. "
            "Use another optimizer, or train the members separately and call `Ensemble.from_members`."
        )
    schedulers = []
    for entry in _to_list(entries[0].get("lr_scheduler")):
        settings = entry if isinstance(entry, dict) else {"scheduler": entry}
        on_plateau = isinstance(settings["scheduler"], ReduceLROnPlateau)
        schedulers.append({"reduce_on_plateau": on_plateau, "monitor": entries[0].get("monitor"), **settings})
    return optimizer, schedulers


def compose_optimizers(
    configurations: Sequence[OptimizerConfiguration],
) -> tuple[CompositeOptimizer, list[SchedulerSettings]]:
    """Return one composite optimizer and all the schedulers, from the members' `configurations`."""
    unpacked = [unpack_configuration(configuration) for configuration in configurations]
    composite = CompositeOptimizer([optimizer for optimizer, _ in unpacked])
    for optimizer in composite.optimizers:
        internals.skip_capture_check(optimizer)
    all_schedulers = []
    for index, (_, schedulers) in enumerate(unpacked):
        for settings in schedulers:
            scheduler = MemberScheduler(settings["scheduler"], index, composite)
            all_schedulers.append(settings | {"scheduler": scheduler})
    return composite, all_schedulers
