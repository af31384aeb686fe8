"""Text output: class names, spreadsheet cells and progress bars."""

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from tqdm.auto import tqdm

if TYPE_CHECKING:
    from torch import Tensor

# Joins the labels of a multi-label sample in one cell.
LABEL_SEPARATOR = "|"

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def escape_formula(value: object) -> str:
    """Return `value` as text, prefixed with an apostrophe if a spreadsheet would evaluate it as a formula."""
    text = str(value)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text)
    return f"'{text}" if is_formula or text.startswith(("\t", "\r")) else text


def get_class_name(label: int, classes: Sequence[str] | None) -> str:
    """Return the name of `label` in `classes`, or its index as text."""
    return str(classes[label] if classes is not None and label < len(classes) else label)


def format_labels(labels: "Tensor", classes: Sequence[str] | None) -> list[str]:
    """Return the names of `(samples,)` or `(samples, num_labels)` labels, joined per sample. No label gives ""."""
    if labels.ndim == 1:
        return [get_class_name(label, classes) if label >= 0 else "" for label in labels.tolist()]
    names: list[list[str]] = [[] for _ in range(len(labels))]
    for row, label in (labels == 1).nonzero().tolist():
        names[row].append(get_class_name(label, classes))
    return list(map(LABEL_SEPARATOR.join, names))


def make_progress_bar[Item](
    items: Iterable[Item] | None, description: str, total: int | None = None, enabled: bool = True
) -> "tqdm[Item]":
    """Return a bar that overwrites any enclosing bar and is erased when it closes. A log file or pipe gets no bar."""
    return tqdm(items, description, total, leave=False, position=0, disable=None if enabled else True)
