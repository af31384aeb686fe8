"""`Criterion`: the validated `optimize`, `min_recall` or `costs` argument, from which a decision rule is fitted."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Self, cast, get_args

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lightning_ensemble.functional.decisions import Metric
from lightning_ensemble.utilities.text import get_class_name

# A recall for the positive class or for every class, or the recalls of some classes by index or name.
type MinRecall = float | Mapping[int, float] | Mapping[str, float] | Mapping[int | str, float]
# A matrix `costs[true_class, predicted_class]`.
type Costs = Tensor | ArrayLike

METRICS: tuple[Metric, ...] = get_args(Metric.__value__)


def _parse_recall(recall: object, min_recall: object) -> float:
    recall = recall.item() if isinstance(recall, Tensor) and recall.numel() == 1 else recall
    if not (isinstance(recall, Real) and 0 < float(recall) < 1):
        raise ValueError(
            "Expected `min_recall` to be above 0 and below 1, as in 0.9, or to map classes to such numbers, but got "
            f"{min_recall!r}."
        )
    # A float32 such as 0.9 is slightly inexact, which would change the number of allowed misses.
    return round(float(recall), 7)


def _find_class(key: object, class_count: int, classes: Sequence[str] | None) -> int:
    if isinstance(key, Integral) and 0 <= int(key) < class_count:
        return int(key)
    if isinstance(key, str) and classes is not None and classes.count(key) == 1:
        return classes.index(key)
    names = "(the class names are unknown)" if classes is None else f"or names from {reprlib.repr(list(classes))}"
    raise ValueError(
        f"Expected the classes in `min_recall` to be indices from 0 to {class_count - 1} {names}, but got {key!r}."
    )


def _parse_min_recall(
    min_recall: MinRecall, class_count: int, classes: Sequence[str] | None
) -> float | tuple[tuple[int, float], ...]:
    if not isinstance(min_recall, Mapping):
        return _parse_recall(min_recall, min_recall)
    recalls = {
        _find_class(key, class_count, classes): _parse_recall(recall, min_recall) for key, recall in min_recall.items()
    }
    if not recalls or len(recalls) < len(min_recall):
        raise ValueError(f"Expected `min_recall` to name at least one class, and each once, but got {min_recall!r}.")
    return tuple(sorted(recalls.items()))


def _parse_costs(costs: Costs) -> Tensor:
    try:
        array = costs.detach().cpu().double().numpy() if isinstance(costs, Tensor) else np.asarray(costs, np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"Expected `costs` to be a matrix of numbers, but got {reprlib.repr(costs)}.") from error
    if not np.isfinite(array).all():
        index = np.argwhere(~np.isfinite(array))[0].tolist()
        raise ValueError(f"Expected `costs` to be finite, but got {array[tuple(index)]} at the index {index}.")
    return torch.from_numpy(array.copy())


@dataclass(frozen=True, eq=False)
class Criterion:
    """What a decision rule must achieve. Exactly one attribute is set.

    Attributes:
        optimize: The metric to maximize.
        min_recall: One recall, or pairs of a class index and its recall.
        costs: `costs[true_class, predicted_class]` in float64, on the CPU. The task checks its shape.
    """

    optimize: Metric | None = None
    min_recall: float | tuple[tuple[int, float], ...] | None = None
    costs: Tensor | None = None

    @classmethod
    def from_arguments(
        cls,
        class_count: int,
        classes: Sequence[str] | None,
        optimize: str | None = None,
        min_recall: MinRecall | None = None,
        costs: Costs | None = None,
    ) -> Self | None:
        """Validate the user's arguments, and replace the names in `classes` with indices. No argument gives None."""
        arguments = {"optimize": optimize, "min_recall": min_recall, "costs": costs}
        values = [f"`{name}={reprlib.repr(value)}`" for name, value in arguments.items() if value is not None]
        if len(values) > 1:
            raise ValueError(f"Expected one decision rule, but got {' and '.join(values)}.")
        if optimize is not None:
            if optimize not in METRICS:
                raise ValueError(f"Expected `optimize` to be one of {list(METRICS)}, but got {optimize!r}.")
            return cls(optimize=cast(Metric, optimize))
        if min_recall is not None:
            return cls(min_recall=_parse_min_recall(min_recall, class_count, classes))
        return None if costs is None else cls(costs=_parse_costs(costs))

    @property
    def cache_key(self) -> tuple[object, ...]:
        """A hashable value that is equal for equal criteria."""
        costs = () if self.costs is None else (self.costs.shape, self.costs.numpy().tobytes())
        return self.optimize, self.min_recall, *costs

    def describe_rule(self, classes: Sequence[str] | None) -> str:
        """Return a phrase for a report, such as "a recall of at least 90% for fraud"."""
        if self.optimize is not None:
            return f"the highest {self.optimize.replace('_', ' ').replace('f1', 'F1')}"
        if isinstance(self.min_recall, tuple):
            recalls = (f"{100 * recall:g}% for {get_class_name(index, classes)}" for index, recall in self.min_recall)
            return f"a recall of at least {', '.join(recalls)}"
        if self.min_recall is not None:
            return f"a recall of at least {100 * self.min_recall:g}%"
        return "the lowest expected cost"

    def to_arguments(self) -> dict[str, Any]:
        """Return the argument that gives this criterion, as plain values."""
        if self.costs is not None:
            return {"costs": self.costs.tolist()}
        if self.min_recall is not None:
            return {"min_recall": dict(self.min_recall) if isinstance(self.min_recall, tuple) else self.min_recall}
        return {"optimize": self.optimize}
