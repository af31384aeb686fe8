"""Matplotlib figures, created without pyplot so that no window opens and no global state changes."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, SupportsFloat, cast

import torch
from torch import Tensor

from lightning_ensemble.functional.conformal import accumulate_errors
from lightning_ensemble.metrics.comparison import Comparison
from lightning_ensemble.tasks.metrics import ClassNames
from lightning_ensemble.utilities.errors import import_optional
from lightning_ensemble.utilities.text import get_class_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

COLORS = ("#1f6fb2", "#d1662b", "#3a9a5c", "#8a5fb0", "#6b7280")
# Conformal sets of at least this size share the last bar. A large median set size raises the limit.
_MAX_SET_SIZE = 5
_MAX_LEGEND_NAME_LENGTH = 24


def create_figure(
    rows: int = 1, columns: int = 1, size: tuple[float, float] = (4.6, 3.3)
) -> tuple["Figure", list[Any]]:
    """Create a grid of plots, each of `size` inches, and return the figure and its axes in row-major order."""
    figure = import_optional("matplotlib.figure", "recipes").Figure(
        (size[0] * columns, size[1] * rows), layout="constrained"
    )
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for ax in axes:
        ax.set_prop_cycle(color=COLORS)
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _create_axes() -> "Axes":
    """Create one plot with fixed margins, since an automatic layout doubles the time to render it."""
    figure, (ax,) = create_figure()
    figure.set_layout_engine(None)
    figure.subplots_adjust(left=0.19, right=0.97, bottom=0.15, top=0.97)
    return ax


def _annotate_axes(ax: "Axes", **labels: object) -> "Figure":
    """Set the axis `labels`, add a legend and return the figure."""
    ax.set(**labels)
    ax.legend(frameon=False)
    return cast("Figure", ax.figure)


def draw_lines(
    ax: "Axes",
    x: Sequence[float],
    series: Mapping[str, Sequence[float]],
    baseline: tuple[str, float] | None = None,
    **labels: object,
) -> "Figure":
    """Draw a line for each of `series`, and a dashed horizontal line for the `(name, value)` pair `baseline`."""
    for name, values in series.items():
        ax.plot(x, values, marker="o" if len(x) <= 25 else None, markersize=4, label=name)
    if baseline is not None:
        ax.axhline(baseline[1], color=COLORS[-1], linestyle="--", label=baseline[0])
    if all(isinstance(value, int) for value in x):
        ax.locator_params(axis="x", integer=True)
    return _annotate_axes(ax, **labels)


def get_accuracies_by_size(metrics: Mapping[str, SupportsFloat]) -> list[float]:
    """Return the evaluator's `accuracy_at_` values."""
    return [float(value) for name, value in metrics.items() if name.startswith("accuracy_at_")]


def plot_accuracy_by_size(
    accuracies: Sequence[float], baseline: tuple[str, float], xlabel: str, ax: "Axes | None" = None
) -> "Figure":
    """Plot the accuracy of the first member, of the first two members, and so on."""
    ax, sizes = ax or _create_axes(), range(1, len(accuracies) + 1)
    return draw_lines(ax, sizes, {"Mean prediction": accuracies}, baseline, xlabel=xlabel, ylabel="Accuracy")


def plot_risk_coverage(curves: Mapping[str, tuple[Tensor, Tensor]]) -> "Figure":
    """Plot risk-coverage curves, each from `(samples,)` error scores and a mask of the incorrect predictions."""
    ax = _create_axes()
    for name, (error_scores, is_incorrect) in curves.items():
        _, accepted, errors = accumulate_errors(error_scores, is_incorrect)
        # Omit coverage below 10%, where a single error would cause a spike.
        is_shown = accepted >= len(error_scores) / 10
        coverage, risk = 100 * accepted / len(error_scores), 100 * errors / accepted
        ax.plot(coverage[is_shown].numpy(), risk[is_shown].numpy(), label=name)
    return _annotate_axes(ax, xlabel="Accepted samples, %", ylabel="Error rate of accepted samples, %")


def plot_label_scores(score: Tensor, suspect: Tensor) -> "Figure":
    """Plot a histogram of the `(samples,)` label quality scores, with the label issues in a separate color."""
    ax = _create_axes()
    groups = [score[~suspect].numpy(), score[suspect].numpy()]
    ax.hist(groups, 40, stacked=True, log=True, label=["Other samples", "Label issues"])
    return _annotate_axes(ax, xlabel="Label quality score", ylabel="Samples")


def _plot_set_sizes(by_coverage: Mapping[float, Tensor]) -> "Figure":
    ax = _create_axes()
    width = 0.8 / len(by_coverage)
    median_size = max(int(sizes.median()) for sizes in by_coverage.values())
    max_size = min(max(_MAX_SET_SIZE, median_size + 2), 3 * _MAX_SET_SIZE)
    for index, (coverage, sizes) in enumerate(by_coverage.items()):
        percentages = 100 * sizes.clamp_max(max_size).bincount(minlength=max_size + 1) / len(sizes)
        bar_positions = torch.arange(len(percentages)) + (index + 0.5) * width - 0.4
        ax.bar(bar_positions.numpy(), percentages.numpy(), width, label=f"{coverage:.0%} coverage")
    ax.set_xticks(range(max_size + 1), [*map(str, range(max_size)), f"{max_size}+"])
    return _annotate_axes(ax, xlabel="Conformal set size", ylabel="Samples, %")


def _format_curve_name(label: int | None, classes: ClassNames) -> str:
    """Return the legend entry of a class: its name as literal text, or its index if the font lacks a character."""
    if label is None:
        return "All labels"
    name, fonts = get_class_name(label, classes), import_optional("matplotlib.font_manager", "recipes")
    font = fonts.get_font(fonts.findfont(fonts.FontProperties()))
    if not all(font.get_char_index(ord(character)) for character in name):
        return f"Class {label}"
    name = name if len(name) <= _MAX_LEGEND_NAME_LENGTH else f"{name[: _MAX_LEGEND_NAME_LENGTH - 1]}…"
    # Matplotlib parses text between dollar signs as mathematics, and hides an entry that starts with an underscore.
    return '"{}"'.format(name.replace("$", r"\$"))


def _plot_precision_recall(comparison: Comparison, classes: ClassNames) -> "Figure":
    """Plot the ensemble's curves and operating points. A single curve is compared with the base model's."""
    ax = _create_axes()
    entries = [(_format_curve_name(label, classes), curve) for label, curve in comparison.curves.items()]
    if len(entries) == 1 and comparison.kind != "model":
        base_metrics = comparison.task.with_thresholds(None).metrics
        (base_curve,) = base_metrics.compute_precision_recall(comparison.base, comparison.labels).values()
        name, curve = entries[0]
        entries = [(f"{comparison.kind.capitalize()}, {name}", curve), (comparison.base_title, base_curve)]
    for index, (name, curve) in enumerate(entries):
        style: dict[str, Any] = {"color": COLORS[index % len(COLORS)], "zorder": 3 - index / len(entries)}
        recall, precision = [0, *curve.recall.tolist()], [float(curve.precision[0]), *curve.precision.tolist()]
        ax.plot(recall, precision, drawstyle="steps-pre", linewidth=1.3, label=name, **style)
        style["zorder"] += 1
        ax.plot(curve.operating_recall, curve.operating_precision, "o", markersize=8, markeredgecolor="white", **style)
    ax.plot([], [], "o", color=COLORS[-1], label="Operating point")
    ax.set(xlabel="Recall", ylabel="Precision", xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
    ax.legend(frameon=False, fontsize="small")
    return cast("Figure", ax.figure)


def get_comparison_plots(comparison: Comparison, classes: ClassNames) -> dict[str, Callable[[], "Figure"]]:
    """Return a function that draws each figure of `comparison`, by its logged name."""
    labels = comparison.labels
    models = (
        (comparison.kind.capitalize(), comparison.task, comparison.ensemble),
        (comparison.base_title, comparison.task.with_thresholds(None), comparison.base),
    )
    # An unchanged model is its own base model, and gets one curve.
    distinct_models = models[:1] if comparison.kind == "model" else models
    by_title = {title: (task, probabilities) for title, task, probabilities in distinct_models}

    def plot_reliability() -> "Figure":
        ax = _create_axes()
        for title, (task, probabilities) in by_title.items():
            points = task.metrics.compute_reliability(probabilities, labels)
            ax.plot(*zip(*points, strict=True), marker="o", markersize=4, label=title)
        ax.axline((1, 1), slope=1, color=COLORS[-1], linestyle="--", label="Perfectly calibrated")
        xlabel, ylabel = comparison.task.metrics.reliability_axes
        return _annotate_axes(ax, xlabel=xlabel, ylabel=ylabel)

    def plot_errors() -> "Figure":
        curves = {}
        for title, (task, outputs) in by_title.items():
            curves[title] = task.compute_error_scores(outputs), task.is_incorrect(task.predict_labels(outputs), labels)
        return plot_risk_coverage(curves)

    plots: dict[str, Callable[[], Figure]] = {"reliability": plot_reliability}
    if comparison.curves:
        plots["precision_recall"] = partial(_plot_precision_recall, comparison, classes)
    if comparison.conformal is not None:
        plots["error_by_share"] = plot_errors
        if comparison.conformal.set_sizes:
            plots["set_sizes"] = partial(_plot_set_sizes, comparison.conformal.set_sizes)
    return plots
