"""A human-readable summary of the data that a run read, and of its splits."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

# These limits fit the console summary on a screen. The report is complete.
_MAX_PRINTED_ROWS = 30
_MAX_CELL_WIDTH = 40


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_path(name: str | Path) -> str:
    """Return a file name that can be printed and saved, with non-UTF-8 bytes escaped."""
    return os.fsencode(name).decode("utf-8", "backslashreplace")


class ClassCount(NamedTuple):
    name: str
    training: int
    validation: int
    test: int


class ColumnRole(NamedTuple):
    """A column's entry in the summary. `role` is "input" for a feature."""

    name: str
    role: str
    kind: str
    message: str


@dataclass
class DataSummary:
    """The summary of a dataset. Each message is a sentence.

    Attributes:
        source: The data, and its size.
        messages: What was skipped or merged, and why.
        split: How the samples were split.
        warnings: Problems that may make the run's metrics unreliable.
        is_brief: Whether the console shows only `source` and the warnings. The report always shows everything.
    """

    source: str = ""
    classes: list[ClassCount] = field(default_factory=list)
    columns: list[ColumnRole] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)
    split: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    is_brief: bool = False

    def __str__(self) -> str:
        warnings = [f"Warning: {warning}" for warning in self.warnings]
        details = [] if self.is_brief else self._format_details()
        return "\n".join(map(_sanitize_text, [self.source, *details, *warnings]))

    def _format_details(self) -> list[str]:
        # Only input columns are truncated. Every other column is shown.
        inputs = [column for column in self.columns if column.role == "input"]
        hidden = set(inputs[_MAX_PRINTED_ROWS:])
        visible = [column for column in self.columns if column not in hidden]
        lines = _format_table(("Column", "Role", "Type", ""), visible, len(hidden))
        return [*lines, *self.format_class_counts(), *self.messages, *self.split]

    def format_class_counts(self) -> list[str]:
        """Return the lines of a table with each class's sample count in each split."""
        rows = self.classes[:_MAX_PRINTED_ROWS]
        hidden_count = len(self.classes) - len(rows)
        return list(map(_sanitize_text, _format_table(("Class", "Training", "Validation", "Test"), rows, hidden_count)))


def _sanitize_text(text: str) -> str:
    """Replace unprintable characters with spaces, so that a cell cannot inject terminal escape sequences."""
    return "".join(character if character.isprintable() else " " for character in text)


def _format_table(heading: Sequence[str], rows: Sequence[Sequence[object]], hidden_count: int) -> list[str]:
    if not rows:
        return []
    table = [list(map(str, row)) for row in (heading, *rows)]
    widths = [min(_MAX_CELL_WIDTH, max(map(len, column))) for column in zip(*table, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    return [*lines, f"  and {hidden_count:,} more"] if hidden_count else lines
