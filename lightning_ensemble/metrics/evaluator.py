"""A torchmetrics Metric for an ensemble's accuracy, calibration and diversity."""

import hashlib
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from lightning_ensemble.functional.evaluation import NUM_BINS
from lightning_ensemble.metrics.plots import get_accuracies_by_size, plot_accuracy_by_size
from lightning_ensemble.tasks import IGNORED, create_task
from lightning_ensemble.utilities.errors import import_optional
from lightning_ensemble.utilities.isolation import keep_freed_blocks

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class EnsembleEvaluator(Metric):
    """Accuracy, calibration and diversity of an ensemble, with a state that does not grow with the data.

    The exception is a multi-label ensemble's average precision, which requires storing its probabilities.

    `compute()` returns a flat dict of scalars, which `docs/evaluator.md` defines.

    Args:
        num_members: The number of ensemble members.
        num_classes: The number of classes or, with `multi_label`, of labels. At least 2.
        num_bins: The number of equal-width confidence bins for the calibration error.
        ignore_index: The target value that marks a sample, or one label of a sample, as ignored.
        validate_args: Whether to validate values as well as shapes, which synchronizes with the device.
        multi_label: Whether each class is an independent binary label, with its own probability and target.
        **kwargs: Passed to `torchmetrics.Metric`.

    Example:
        >>> evaluator = EnsembleEvaluator(num_members=2, num_classes=2)
        >>> probabilities = torch.tensor([[[0.9, 0.1], [0.4, 0.6]], [[0.2, 0.8], [0.3, 0.7]]])
        >>> evaluator.update(probabilities, torch.tensor([0, 1]))
        >>> evaluator.compute()["disagreement"]
        tensor(0.5000)
    """

    is_differentiable = False
    full_state_update = False

    kept_probabilities: list[Tensor]
    kept_targets: list[Tensor]

    def __init__(
        self,
        num_members: int,
        num_classes: int,
        num_bins: int = NUM_BINS,
        ignore_index: int = -100,
        validate_args: bool = True,
        multi_label: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        keep_freed_blocks()
        sizes = ("num_members", num_members, 1), ("num_classes", num_classes, 2), ("num_bins", num_bins, 1)
        for name, value, minimum in sizes:
            if not isinstance(value, int) or value < minimum:
                raise ValueError(f"Expected `{name}` to be an integer of at least {minimum}, but got {value!r}.")
        self.num_members = num_members
        self.num_classes = num_classes
        self.num_bins = num_bins
        self.ignore_index = ignore_index
        self.validate_args = validate_args
        self.multi_label = multi_label
        self.task = create_task("multilabel" if multi_label else "multiclass", num_classes)
        # The sums over an empty batch are zeros of the right shapes.
        empty = torch.empty(0, num_members, num_classes)
        labels = self.task.predict_labels(empty[:, 0]).long()
        sums = self.task.metrics.compute_sums(empty, labels, None, self.task.is_labeled(labels), num_bins)
        self._sum_names = list(sums)
        for name, zeros in sums.items():
            self.add_state(name, zeros, dist_reduce_fx="sum")
        if self.task.metrics.stores_predictions:
            self.add_state("kept_probabilities", [], dist_reduce_fx="cat")
            self.add_state("kept_targets", [], dist_reduce_fx="cat")
        # MetricCollection merges metrics whose states are equal after one batch, so the settings are a state too.
        settings = repr((num_members, num_classes, num_bins, ignore_index, validate_args))
        digest = hashlib.sha256(settings.encode()).digest()
        self.add_state("settings_digest", torch.tensor(list(digest)), dist_reduce_fx="max")

    def update(self, probabilities: Tensor, target: Tensor, combined: Tensor | None = None) -> None:
        """Update the state with a batch.

        Args:
            probabilities: `(batch, members, classes)`. With `validate_args`, logits raise a `ValueError`.
            target: `(batch,)` class indices or, with `multi_label`, `(batch, classes)` zeros and ones.
            combined: `(batch, classes)`, the ensemble's probabilities. The default is the members' mean.
        """
        metrics = self.task.metrics
        self._validate_shapes(probabilities, target, combined)
        if self.validate_args and len(values := target[target != self.ignore_index]):
            metrics.validate_values(probabilities, values, self.ignore_index)
        labels = self.task.encode_targets(target).masked_fill(target == self.ignore_index, IGNORED)
        if metrics.stores_predictions:
            self.kept_probabilities.append((probabilities.mean(1) if combined is None else combined).detach().float())
            self.kept_targets.append(labels)
        sums = metrics.compute_sums(probabilities, labels, combined, self.task.is_labeled(labels), self.num_bins)
        for name, value in sums.items():
            # Not in place: a state that was reset in inference mode cannot be changed outside it.
            setattr(self, name, getattr(self, name) + value)

    def compute(self) -> dict[str, Tensor]:
        """Compute the metrics of all the batches since the last `reset`, on all ranks.

        Returns:
            A scalar tensor for each metric, under the names that `docs/evaluator.md` defines.
        """
        metrics = self.task.metrics
        values = metrics.compute_from_sums({name: getattr(self, name) for name in self._sum_names})
        if not metrics.stores_predictions:
            return values
        probabilities, labels = dim_zero_cat(self.kept_probabilities), dim_zero_cat(self.kept_targets)
        return metrics.compute_stored_metrics(probabilities, labels) | values

    def plot(self, val: dict[str, Tensor] | None = None, ax: "Axes | None" = None) -> tuple["Figure", "Axes"]:
        """Plot accuracy against ensemble size. This requires matplotlib.

        Args:
            val: A result of `compute`. By default, it is computed now.
            ax: The axes to draw on. By default, a new figure is created.

        Returns:
            The figure and the axes.
        """
        values = self.compute() if val is None else val
        ax = ax or import_optional("matplotlib.pyplot", "recipes").subplots()[1]
        baseline = "Mean member", float(values["member_accuracy"])
        return plot_accuracy_by_size(get_accuracies_by_size(values), baseline, "Members", ax), ax

    def _validate_shapes(self, probabilities: Tensor, target: Tensor, combined: Tensor | None) -> None:
        self.task.metrics.validate_target(target)
        expected_shape = (len(target), self.num_members, self.num_classes)
        if probabilities.shape != expected_shape:
            raise ValueError(
                f"Expected `probabilities` of shape (batch, members, classes) = {expected_shape}, "
                f"but got {tuple(probabilities.shape)}."
            )
        if combined is not None and combined.shape != expected_shape[::2]:
            raise ValueError(f"Expected `combined` of shape {expected_shape[::2]}, but got {tuple(combined.shape)}.")
