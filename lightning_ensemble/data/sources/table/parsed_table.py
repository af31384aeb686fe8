"""A table in memory, its size limits, and the options for reading one."""

import difflib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_ensemble.data.sources.summary import format_count
from lightning_ensemble.data.sources.table.cells import Cells, Mask, as_text, fold_text, normalize_name
from lightning_ensemble.utilities.errors import UnsupportedSetupError

Row = Sequence[str]
# A column's name, or its zero-based index.
ColumnName = str | int

_CHOICES: dict[str, tuple[object, ...]] = {"decimal": (".", ","), "percent": ("fraction", "points")}
_CHOICES |= dict.fromkeys(("header", "day_first", "multiline"), (True, False))
_RANGES = {"below_limit": (0, 1), "utc_offset": (-12, 14)}

# Reading takes up to ten times a file's size, so a table at these limits should fit into 16 GB.
MAX_BYTES = 2**30
MAX_CELLS = 2**28
MAX_COLUMNS = 10_000
# The maximum number of title and metadata rows above the header.
MAX_TITLE_ROWS = 20


def as_list(value: ColumnName | Sequence[ColumnName] | None) -> list[str]:
    if value is None:
        return []
    return [str(value)] if isinstance(value, str | int) else list(map(str, value))


@dataclass(frozen=True)
class ReadOptions:
    """The `data.` keys that both `run` and `predict` accept, as documented in `Table`. None means inferred."""

    header: bool | None = None
    separator: str | None = None
    decimal: str | None = None
    day_first: bool | None = None
    encoding: str | None = None
    multiline: bool | None = None
    sheet: str | None = None
    missing: Sequence[str] = ()
    ignore: Sequence[str] = ()
    percent: str | None = None
    below_limit: float | None = None
    utc_offset: float | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in (None, *choices):
                expected = " or ".join(map(str, choices)).lower()
                raise ValueError(f"Expected `data.{name}` to be {expected}, but got {value!r}.")
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not (type(value) in (int, float) and low <= value <= high):
                raise ValueError(f"Expected `data.{name}` to be a number from {low} to {high}, but got {value!r}.")
        if self.separator is not None and (len(self.separator) != 1 or not self.separator.isascii()):
            raise ValueError(f"Expected `data.separator` to be one ASCII character, but got {self.separator!r}.")
        for name in ("missing", "ignore"):
            object.__setattr__(self, name, as_list(getattr(self, name)))


@dataclass(frozen=True)
class LayoutHints:
    """Prior knowledge of a file's layout, which guides format and header detection.

    Attributes:
        names: The expected column names.
        separator: The training file's delimiter, if this is another file.
        encoding: The encoding to try if the file is not UTF-8.
        has_text: Whether to expect free text, and therefore multiline cells.
        label_column: The probable index of the label column.
        is_header: Whether a row that has none of `names` is still a header. By default, the data rows decide.
    """

    names: Sequence[str] = ()
    separator: str | None = None
    encoding: str | None = None
    has_text: bool = False
    label_column: int = -1
    is_header: Callable[[Row], bool] | None = None


@dataclass
class ParsedTable:
    """The rows of a file. Until `extract_header` has run, these include the header, and a short row ends in nulls.

    Attributes:
        lines: The one-based line or row number at which each row starts.
        description: The format, for the data summary.
        separator: The field delimiter of a text file.
        names: The column names or, without a header, the column indices.
        last_name: In a Parquet file, the name of the last column that is not a pandas index.
        messages: Messages about content that was skipped or reinterpreted.
        row_indices: Each row's offset from the row below the header, which also counts skipped rows.
    """

    path: Path
    columns: list[Cells]
    lines: NDArray[np.int64]
    description: str
    separator: str | None = None
    encoding: str | None = None
    has_header: bool = False
    names: list[str] = field(default_factory=list)
    last_name: str | None = None
    messages: list[str] = field(default_factory=list)
    row_indices: NDArray[np.int64] = field(init=False)

    def __post_init__(self) -> None:
        self.row_indices = np.arange(len(self))

    def __len__(self) -> int:
        return len(self.lines)

    def get_row(self, index: int) -> list[str]:
        return [as_text(column.slice(index, 1))[0].as_py() for column in self.columns]

    def describe_cell(self, index: int, selection: str | Mask) -> str:
        """Name the line, value and column of the first cell that equals `selection`, or is in that mask."""
        text = as_text(self.columns[index])
        row = pc.index(text, selection).as_py() if isinstance(selection, str) else int(selection.argmax())
        cell = text[row].as_py()[:80]
        return f"Line {self.lines[row]} of {self.path} has {cell!r} in the column {self.names[index]!r}"

    def filter_rows(self, is_kept: Mask, reason: str | None = None) -> None:
        """Keep only the rows in the mask `is_kept`. With a `reason`, add a note about the dropped rows."""
        if is_kept.all():
            return
        if reason is not None:
            dropped = self.lines[~is_kept]
            location = f"line {dropped[0]}" if len(dropped) == 1 else f"the first is line {dropped[0]}"
            self.messages.append(f"Skipped {format_count(len(dropped), 'row')} {reason} ({location}).")
        self.lines, self.row_indices = self.lines[is_kept], self.row_indices[is_kept]
        mask = pa.array(is_kept)
        # In place, so that only one column is in memory twice.
        for index, column in enumerate(self.columns):
            self.columns[index] = column.filter(mask)

    def get_index(self, name: str) -> int | None:
        for key in (str, fold_text, normalize_name):
            if len(matches := [index for index, known in enumerate(self.names) if key(known) == key(name)]) == 1:
                return matches[0]
        return None

    def find_column(self, requested: str) -> int:
        """Return the index of the column given by a case-insensitive name or a zero-based index, or raise."""
        if (index := self.get_index(requested)) is not None:
            return index
        if re.fullmatch(r"0|-?[1-9]\d*", requested) and -len(self.names) <= int(requested) < len(self.names):
            return int(requested) % len(self.names)
        keys = list(map(fold_text, self.names))
        close = [self.names[keys.index(match)] for match in difflib.get_close_matches(fold_text(requested), keys, 1)]
        listed = ", ".join(name[:40] for name in self.names[:20])
        hint = f"Did you mean {close[0]!r}?" if close else f"Its columns are {listed}."
        raise UnsupportedSetupError(f"{self.path} has no column {requested!r}. {' '.join([hint, *self.messages])}")


def check_size(path: Path, byte_count: int = 0, row_count: int = 0, column_count: int = 0) -> None:
    for amount, limit, unit in (
        (byte_count, MAX_BYTES, "bytes, unpacked"),
        (column_count, MAX_COLUMNS, "columns"),
        (row_count * column_count, MAX_CELLS, "cells"),
    ):
        if amount > limit:
            raise UnsupportedSetupError(f"{path} is too large. The limit for a table is {limit:,} {unit}.")
