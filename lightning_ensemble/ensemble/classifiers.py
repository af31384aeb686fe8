"""Helpers that treat a single model and an Ensemble alike, as a list of classifiers."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, TypeGuard

import torch
from torch import Tensor, nn

from lightning_ensemble.adapters.base import Run
from lightning_ensemble.tasks import Task
from lightning_ensemble.utilities.internals import is_instance_by_name

if TYPE_CHECKING:
    from lightning_ensemble.ensemble.module import Ensemble


class MemberList(nn.Module):
    """The members of an Ensemble that averages their probabilities, for a predictor that does not import Lightning."""

    def __init__(self, members: Sequence[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)


def is_ensemble(model: object) -> TypeGuard["Ensemble"]:
    """Return whether `model` is an Ensemble. The check is by class name, to avoid importing Lightning for inference."""
    return is_instance_by_name(model, "Ensemble", package="lightning_ensemble.")


def get_classifiers(model: nn.Module) -> list[nn.Module]:
    """Return an Ensemble's members, or `[model]` for any other model."""
    return list(model.members) if is_ensemble(model) or isinstance(model, MemberList) else [model]


def get_member_loss(model: nn.Module) -> Run | None:
    """Return the function with which an Ensemble computes a plain member's training loss, if there is one."""
    return model.engine.get_member_loss() if is_ensemble(model) else None


@contextmanager
def disable_stacking(model: nn.Module) -> Iterator[None]:
    """Make an Ensemble call its members sequentially, so that hooks on the members fire."""
    with ExitStack() as stack:
        if is_ensemble(model):
            stack.callback(setattr, model, "runs_sequentially", model.runs_sequentially)
            model.runs_sequentially = True
        yield


def combine_member_logits(model: nn.Module, task: Task, outputs: Sequence[Tensor]) -> Tensor:
    """Return the `(batch, classes)` probabilities of `model`, from each classifier's logits in `outputs`."""
    probabilities = [task.to_probabilities(logits) for logits in outputs]
    # Every combiner is the identity for a single member.
    if len(probabilities) == 1:
        return probabilities[0]
    stacked = torch.stack(probabilities, 1)
    return model.combine(stacked, task) if is_ensemble(model) else stacked.mean(1)
