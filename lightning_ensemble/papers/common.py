"""What the papers' studies share: their inputs from the command line, metrics, and plots of the plane."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_ensemble.data.batches import Batch
from lightning_ensemble.data.sources.in_memory import InMemoryData
from lightning_ensemble.functional.stacking import fit_weights
from lightning_ensemble.utilities.lightning_compat import AnyModule, Trainer

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CLASS_COLORS = ("#d1495b", "#3a9a5c", "#1f6fb2")
# The grid resolution per axis: enough for smooth decision boundaries, with only 10,000 points to classify.
_GRID_SIZE = 100


@dataclass(frozen=True)
class StudySetup:
    """The argument of a study's `prepare`, which validates it and returns a function that produces the `Report`.

    Attributes:
        config: The recipe's configuration, with one seed.
        data: The dataset, after `setup`.
        build_model: Builds an untrained model from the `model` section.
        build_trainer: Builds a Trainer from settings, the model to train, and keyword overrides.
    """

    config: Mapping[str, Any]
    data: InMemoryData
    build_model: Callable[[], AnyModule]
    build_trainer: Callable[..., Trainer]


@torch.no_grad()
def compute_outputs(function: Callable[[Tensor], Tensor], loader: Iterable[Batch]) -> Tensor:
    """Apply `function` to the inputs of every batch, and concatenate the results to `(samples, ...)`."""
    return torch.cat([function(batch[0]) for batch in loader])


def compute_accuracy(scores: Tensor, labels: Tensor) -> float:
    """Return the top-1 accuracy of `(samples, classes)` `scores` against `(samples,)` `labels`."""
    return float((scores.argmax(-1) == labels).float().mean())


def compute_temperature_scaled_nll(model: nn.Module, data: InMemoryData) -> float:
    """Return the test NLL after temperature scaling, with the temperature fitted on the validation data."""
    validation, test = (compute_outputs(model.eval(), data.loader(samples)) for samples in (data.val, data.test))
    inverse_temperature = fit_weights(validation[:, None], data.val.targets, torch.ones(1))
    return float(F.cross_entropy(test * inverse_temperature, data.test.targets))


class Plane:
    """Plots a two-dimensional training set, and predictions on a `(cells, 2)` `grid` over it."""

    def __init__(self, data: InMemoryData) -> None:
        self.points = data.train.inputs[data.train.rows]
        self.labels = data.train.targets
        axes = self.points.T.tolist()
        self.x, self.y = (torch.linspace(min(axis) - 0.5, max(axis) + 0.5, _GRID_SIZE) for axis in axes)
        self.grid = torch.cartesian_prod(self.y, self.x).flip(1)

    def draw_points(self, ax: "Axes", title: str) -> None:
        x, y = self.points.T.numpy()
        ax.scatter(x, y, c=[_CLASS_COLORS[label] for label in self.labels.tolist()], s=7)
        ax.set(aspect="equal", title=title)

    def draw_regions(self, ax: "Axes", predicted: Tensor, title: str) -> None:
        """Shade the plane by the `(cells,)` classes predicted for `grid`, and draw the points on top."""
        levels = [label - 0.5 for label in range(len(_CLASS_COLORS) + 1)]
        ax.contourf(self.x, self.y, predicted.view(_GRID_SIZE, _GRID_SIZE), levels, colors=_CLASS_COLORS, alpha=0.2)
        self.draw_points(ax, title)

    def draw_boundary(self, ax: "Axes", probability: Tensor, color: str, label: str | None = None) -> None:
        """Draw the decision boundary, where the `(cells,)` `probability` on `grid` equals 0.5."""
        ax.contour(self.x, self.y, probability.view(_GRID_SIZE, _GRID_SIZE), [0.5], colors=color, linewidths=1.3)
        ax.plot([], [], color=color, label=label)
