"""The self-contained HTML report of a run."""

import base64
import io
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_ensemble.auditing.display import Pixels
from lightning_ensemble.auditing.findings import AuditFindings, LabelFindings, collect_confident_errors
from lightning_ensemble.data.sources.summary import DataSummary
from lightning_ensemble.functional.significance import SIGNIFICANCE_LEVEL
from lightning_ensemble.metrics import plots
from lightning_ensemble.metrics.comparison import Comparison
from lightning_ensemble.reporting.summaries import get_round_metric
from lightning_ensemble.serialization import files
from lightning_ensemble.tasks.metrics import ClassScores
from lightning_ensemble.utilities.errors import import_optional
from lightning_ensemble.utilities.text import get_class_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _to_data_url(write_png: Callable[[io.BytesIO], object]) -> str:
    write_png(buffer := io.BytesIO())
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _encode_image(pixels: Pixels) -> str:
    return _to_data_url(partial(import_optional("PIL.Image", "recipes").fromarray(pixels).save, format="png"))


def format_signed_points(change: float) -> str:
    """Format `change` in percentage points, with as many decimals as it takes to show that it is not zero."""
    points = round(100 * change, 10)
    decimals = next((count for count in range(1, 11) if round(points, count)), 1)
    return f"{points:+z.{decimals}f}"


def format_p_value(p_value: float) -> str:
    """Format `p_value` with its relation sign, so that rounding never moves it to the significance level."""
    if p_value < SIGNIFICANCE_LEVEL <= round(p_value, 3):
        return f"< {SIGNIFICANCE_LEVEL}"
    return "< 0.001" if p_value < 0.001 else f"= {p_value:.3f}"


def _build_confusion_matrix(counts: Mapping[tuple[int, int], int], classes: Sequence[ClassScores]) -> list[list[int]]:
    """Return the confusion matrix of `classes`, with a last column for the predictions of any other class."""
    matrix = [[counts.get((row.label, column.label), 0) for column in classes] for row in classes]
    return [[*cells, row.samples - sum(cells)] for row, cells in zip(classes, matrix, strict=True)]


def _build_comparison_context(comparison: Comparison, classes: Sequence[str] | None) -> dict[str, object]:
    """Return the variables of `comparison.html`, and of the task's template that extends it."""
    task, labels, is_weighted = comparison.task, comparison.labels, comparison.class_weights is not None
    base_scores = task.with_thresholds(None).metrics.compute_class_scores(comparison.base, labels, classes)
    # A rule that the user chose trades accuracy deliberately, so the models are compared without it.
    headline = comparison.without_rule()
    return {
        "task_metrics": task.metrics,
        "headline_task": headline.task,
        "scores": headline.scores,
        "confusions": task.metrics.count_confusions(comparison.ensemble, labels),
        "errors": collect_confident_errors(comparison, classes),
        "is_weighted": is_weighted,
        "class_rows": list(zip(comparison.compute_per_class_scores(classes), base_scores, strict=True)),
        "comparison_plots": plots.get_comparison_plots(comparison, classes),
        **headline.task.metrics.build_report_context(
            comparison.base, comparison.ensemble, comparison.members, labels, is_weighted
        ),
    }


@dataclass
class Report:
    """The content of one HTML report. Every section is optional. Text from the user's data is escaped."""

    title: str = "lightning_ensemble report"
    comparison: Comparison | None = None
    labels: Sequence[LabelFindings] = ()
    audit: AuditFindings | None = None
    rounds: Sequence[Mapping[str, float]] = ()
    kept_round: int | None = None
    messages: Sequence[str] = ()
    classes: Sequence[str] | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    figures: Mapping[str, "Figure"] = field(default_factory=dict)
    data: DataSummary | None = None

    def get_warnings(self) -> list[str]:
        """Return `messages`, and the warnings about the data and the comparison."""
        warnings = [*self.messages, *([] if self.data is None else self.data.warnings)]
        if (comparison := self.comparison) is not None:
            is_weighted = comparison.class_weights is not None or comparison.rule_description is not None
            warnings += comparison.task.metrics.get_warnings(
                comparison.ensemble, comparison.labels, self.classes, is_weighted
            )
        return warnings

    def write(self, path: files.StrPath) -> None:
        """Render the report with embedded figures and images, and write it to `path`."""
        jinja = import_optional("jinja2", "recipes")
        environment = jinja.Environment(
            loader=jinja.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
        )
        environment.filters |= {
            "figure": lambda figure: _to_data_url(partial(figure.savefig, format="png", dpi=130)),
            "pixels": _encode_image,
            "percent": lambda value: "none" if math.isnan(value) else f"{value:.1%}",
            "points": lambda value: f"{100 * value:+.1f}",
            "signed_points": format_signed_points,
            "p_value": format_p_value,
        }
        environment.globals |= {
            "plots": plots,
            "get_class_name": get_class_name,
            "get_round_metric": get_round_metric,
            "build_confusion_matrix": _build_confusion_matrix,
        }
        context = vars(self) | {"warnings": self.get_warnings()}
        if self.comparison is not None:
            context |= _build_comparison_context(self.comparison, self.classes)
        files.write_text(path, environment.get_template("report.html").render(context))
