"""Creation, validation and reinitialization of an Ensemble's members."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Self

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_ensemble.utilities.errors import UnsupportedSetupError, emit_warning
from lightning_ensemble.utilities.internals import is_lightning_module
from lightning_ensemble.utilities.layers import has_lazy_weights

Tensors = dict[str, Tensor]

_STATE_KEY = "random_tensors"


class MemberFactory:
    """Holds `make_member`, and drops it on pickling if it is unpicklable, as a lambda is. Only rounds require it."""

    def __init__(self, make_member: Callable[[], nn.Module] | None) -> None:
        self.make_member = make_member

    def create_members(self, count: int) -> list[nn.Module]:
        assert self.make_member is not None
        return [self.make_member() for _ in range(count)]

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        try:
            pickle.dumps(self.make_member)
        except (pickle.PicklingError, AttributeError, TypeError):
            return MemberFactory, (None,)
        return MemberFactory, (self.make_member,)


class ModelIterator:
    """A factory that returns existing models, one per call."""

    def __init__(self, members: list[nn.Module]) -> None:
        self.remaining = iter(members)

    def __call__(self) -> nn.Module:
        return next(self.remaining)


def check_member_types(members: list[nn.Module]) -> None:
    """Raise unless the members are all LightningModules or all plain modules."""
    for member in members:
        if not isinstance(member, nn.Module):
            raise TypeError(f"Expected each member to be an nn.Module, but got {type(member).__name__}.")
    if len({is_lightning_module(member) for member in members}) > 1:
        raise ValueError("Expected the members to be all LightningModules or all plain modules, but got both.")


def check_distinct(members: list[nn.Module]) -> None:
    """Raise if the first two members share a trainable parameter, and warn if their weights are equal."""
    weights = [[weight for weight in member.parameters() if weight.requires_grad] for member in members[:2]]
    if len(weights) < 2 or not weights[0] or any(map(nn.parameter.is_lazy, weights[0])):
        return
    if set(weights[0]) & set(weights[1]):
        raise ValueError("The members share trainable parameters. `make_member` must build a new module each time.")
    # A linear head may start at zero, whatever the seed.
    is_random = any(weight.ndim > 1 and weight.any() for weight in weights[0])
    if is_random and len(weights[0]) == len(weights[1]) and all(map(torch.equal, *weights)):
        emit_warning("The members have equal weights. `make_member` should not set a seed or copy one model.")


def check_replacement(member: nn.Module, replacement: nn.Module) -> None:
    """Raise unless `replacement` has the same layers as `member`, so that `member` can load its state dict."""
    check_member_types([member, replacement])
    if has_lazy_weights(replacement):
        raise UnsupportedSetupError(
            "Rounds need initialized weights, but `make_member` returned lazy layers. Run a batch through each member "
            "in `make_member`, or give the layers their sizes."
        )
    # Buffer shapes are not compared: some modules resize their buffers during training and on loading.
    old_shapes, new_shapes = (
        dict.fromkeys(module.state_dict()) | {name: weight.shape for name, weight in module.named_parameters()}
        for module in (member, replacement)
    )
    if mismatched_keys := sorted({name for name, _ in old_shapes.items() ^ new_shapes.items()}):
        raise UnsupportedSetupError(
            f"Expected `make_member` to build the same layers for each round, but {mismatched_keys[0]!r} differs."
        )


def find_unsaved_tensors(member: nn.Module) -> Tensors:
    """Return non-persistent buffers and plain tensor attributes, except Metric states and tensors that require grad."""
    tensors = {}
    for prefix, module in member.named_modules():
        if isinstance(module, Metric):
            continue
        for name, value in (*module.named_buffers(recurse=False), *vars(module).items()):
            if isinstance(value, Tensor) and not value.requires_grad and not value.is_meta:
                tensors[f"{prefix}.{name}" if prefix else name] = value
    saved = member.state_dict() if tensors else {}
    return {name: value for name, value in tensors.items() if name not in saved}


def _are_equal(first: Tensor, second: Tensor) -> bool:
    if first is second:
        return True
    if (first.shape, first.dtype, first.layout) != (second.shape, second.dtype, second.layout):
        return False
    if first.layout != torch.strided:
        first, second = first.to_sparse_coo().coalesce(), second.to_sparse_coo().coalesce()
        return _are_equal(first.indices(), second.indices()) and _are_equal(first.values(), second.values())
    return torch.allclose(first, second.to(first.device), rtol=0, atol=0, equal_nan=True)


def _assign_tensor(member: nn.Module, name: str, value: Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    owner = member.get_submodule(path)
    current = getattr(owner, attribute, None)
    with torch.inference_mode(False), torch.no_grad():
        if not isinstance(current, Tensor):
            setattr(owner, attribute, value.clone())
        elif current.shape == value.shape and current.layout == torch.strided and current.is_contiguous():
            # In place, since the member may hold other references to this tensor.
            current.copy_(value)
        else:
            setattr(owner, attribute, value.to(current, copy=True))


class RandomTensors:
    """Tracks the tensors that a factory samples and a member's state dict omits, such as a non-persistent projection.

    Each round resamples them with the weights, so from then on the Ensemble's state dict must include them.
    Values are passed as a dict with keys "index.name", where `name` is the tensor's path in the member at `index`.
    """

    def __init__(self, members: Sequence[nn.Module]) -> None:
        self.members = list(members)
        self.names: set[str] = set()
        self.overwritten_names: set[str] = set()
        # The values from before a round or a checkpoint changed them, or None while the state dict omits them.
        self.originals: Tensors | None = None

    def register_differences(self, new_members: Sequence[nn.Module]) -> None:
        """Record as random the unsaved tensors that differ between `new_members`."""
        first_seen: Tensors = {}
        for member in new_members:
            for name, value in find_unsaved_tensors(member).items():
                if not _are_equal(first_seen.setdefault(name, value), value):
                    self.names.add(name)

    def get_values(self, members: Sequence[nn.Module]) -> Tensors:
        """Return the random tensors of `members`, without copying them."""
        names = self.names - self.overwritten_names
        return {
            f"{index}.{name}": value
            for index, member in enumerate(members if names else ())
            for name, value in find_unsaved_tensors(member).items()
            if name in names
        }

    def _copy_values(self) -> Tensors:
        return {key: value.to("cpu", copy=True) for key, value in self.get_values(self.members).items()}

    @contextmanager
    def exclude_overwritten(self) -> Iterator[None]:
        """Stop treating as random the tensors that the block overwrites, such as class weights set in `setup`."""
        before = self._copy_values()
        yield
        after = self.get_values(self.members)
        changed = (key for key in before if key not in after or not _are_equal(before[key], after[key]))
        self.overwritten_names |= {key.partition(".")[2] for key in changed}

    def start_saving(self) -> None:
        """Include the random tensors in the Ensemble's state dict from now on, and record their current values."""
        if self.originals is None:
            self.originals = self._copy_values()

    def assign(self, values: Tensors) -> None:
        """Assign `values` to the members, and start saving them."""
        self.names |= {key.partition(".")[2] for key in values}
        self.start_saving()
        for key, value in values.items():
            index, _, name = key.partition(".")
            _assign_tensor(self.members[int(index)], name, value)

    def add_to_state_dict(self, state: Tensors, prefix: str) -> None:
        """Add the random tensors to the Ensemble's `state`, if `start_saving` has been called."""
        if self.originals is not None:
            state.update({f"{prefix}{_STATE_KEY}.{key}": value for key, value in self.get_values(self.members).items()})

    def pop_from_state_dict(self, state: Tensors, prefix: str) -> None:
        """Move the random tensors from the Ensemble's `state` into the members, before the rest is loaded."""
        start = f"{prefix}{_STATE_KEY}."
        keys = [key for key in state if key.startswith(start)]
        # Keys of nonexistent members remain in `state`, so that strict loading reports them.
        keys = [key for key in keys if int(key.removeprefix(start).partition(".")[0]) < len(self.members)]
        if keys:
            self.assign({key.removeprefix(start): state.pop(key) for key in keys})
        elif self.originals is not None and any(key.startswith(f"{prefix}members.") for key in state):
            # These weights were saved before any resampling, so they belong with the original values.
            self.assign(self.originals)
            self.originals = None
