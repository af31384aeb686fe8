"""A run's per-class metrics, and the columns that `predict` writes."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import repeat
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lightning_ensemble.tasks import Task
from lightning_ensemble.utilities.text import LABEL_SEPARATOR, escape_formula, format_labels

if TYPE_CHECKING:
    from lightning_ensemble.metrics.comparison import Comparison

CONFORMAL_COLUMNS = ("label_set", "accepted", "familiarity")

# Each class adds two metrics, so with many classes they would dominate `metrics.json` and the logger.
_MAX_LOGGED_CLASSES = 50


def get_per_class_metrics(comparison: "Comparison", prefix: str, classes: list[str] | None) -> dict[str, float]:
    rows = comparison.compute_per_class_scores(classes)
    if len(rows) > _MAX_LOGGED_CLASSES:
        return {}
    return {f"{prefix}{name}/{row.name}": getattr(row, name) for name in ("precision", "recall") for row in rows}


def get_prediction_columns(class_names: Sequence[str]) -> list[str]:
    return ["prediction", *(f"probability_{name}" for name in class_names), "uncertainty", *CONFORMAL_COLUMNS]


def format_prediction_cells(
    task: Task, fields: Mapping[str, Tensor], class_names: Sequence[str]
) -> Iterator[list[str]]:
    """Yield each sample's cells."""
    probabilities = fields["probabilities"]
    uncertainty = task.compute_entropy(probabilities)[:, None]
    empty_cells = repeat([""] * len(CONFORMAL_COLUMNS))
    conformal_cells = _format_conformal_cells(fields, class_names) if "label_set" in fields else empty_cells
    decisions = fields["label"] if "label" in fields else task.predict_labels(probabilities)
    predicted_labels = format_labels(decisions, class_names)
    for label, values in zip(predicted_labels, torch.cat([probabilities, uncertainty], 1).tolist(), strict=True):
        yield [escape_formula(label), *(f"{value:.6g}" for value in values), *next(conformal_cells)]


def _format_conformal_cells(fields: Mapping[str, Tensor], class_names: Sequence[str]) -> Iterator[list[str]]:
    """Yield each sample's `CONFORMAL_COLUMNS`. A label set is ordered by descending probability."""
    sizes = fields["label_set"].sum(1)
    ranked_classes = fields["probabilities"].masked_fill(~fields["label_set"], -1).topk(int(sizes.max())).indices
    columns = (ranked_classes, sizes, fields["accepted"], fields["familiarity"])
    for labels, size, accepted, familiarity in zip(*(column.tolist() for column in columns), strict=True):
        label_set = LABEL_SEPARATOR.join(class_names[label] for label in labels[:size])
        yield [escape_formula(label_set), str(accepted), f"{familiarity:.6g}"]
