"""The saved schema of a training table, which is used to read test and prediction files."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_ensemble.data.sources.summary import format_count
from lightning_ensemble.data.sources.table import cells
from lightning_ensemble.data.sources.table.cells import is_value, make_category_key
from lightning_ensemble.data.sources.table.columns import Column, ColumnReader
from lightning_ensemble.data.sources.table.formats import read_table
from lightning_ensemble.data.sources.table.parsed_table import LayoutHints, ParsedTable, ReadOptions, Row
from lightning_ensemble.serialization.schemas import define_schema, serialize
from lightning_ensemble.utilities.errors import UnsupportedSetupError


@define_schema(
    "columns",
    "identifiers",
    "target",
    "width",
    "has_header",
    "separator",
    "encoding",
    "more_targets",
    "is_double",
    "encoder",
)
@dataclass
class Schema:
    """The input columns and the layout of the training file.

    Attributes:
        identifiers: The names of the columns that are copied to the predictions, by index.
        target: The index of the label column.
        width: The file's column count.
        more_targets: The indices of any further label columns.
        is_double: Whether the values need float64, as closely spaced timestamps do.
        encoder: The state of the `TableEncoder`.
    """

    columns: list[Column]
    identifiers: dict[int, str]
    target: int
    width: int
    has_header: bool
    separator: str | None
    encoding: str | None
    more_targets: list[int] = field(default_factory=list)
    is_double: bool = False
    encoder: dict[str, Tensor] = field(default_factory=dict)

    @property
    def _targets(self) -> list[int]:
        return [self.target, *self.more_targets]

    @property
    def is_text(self) -> bool:
        return any(column.kind == "text" for column in self.columns)

    def state_dict(self) -> dict[str, Any]:
        return {"kind": "table", **serialize(self)}

    def _map_indices(self, width: int) -> list[int]:
        """Map the training column indices to those of a headerless file, which may omit the labels."""
        omitted = sorted(self._targets) if width < self.width else []
        return [index - bisect_left(omitted, index) for index in range(self.width)]

    def _is_header(self, row: Row) -> bool:
        """Return whether `row` has no value in a numeric, date or time column, and no known category."""
        if self.is_text:
            # A column name is indistinguishable from other text.
            return self.has_header
        if len(row) < self.width - len(self._targets):
            return not any(map(is_value, row))
        indices = self._map_indices(len(row))
        pairs = [(column, row[indices[column.index]]) for column in self.columns]
        pairs = [(column, cell) for column, cell in pairs if not cells.is_missing(cell) and cell not in column.markers]
        matches = [
            make_category_key(cell) in column.categories if column.kind == "category" else is_value(cell)
            for column, cell in pairs
        ]
        return bool(matches) and not any(matches)

    def read_table(self, path: Path, options: ReadOptions) -> ParsedTable:
        names = [column.name for column in self.columns] if self.has_header else []
        # Unicode encodings are detected, and would garble a file that has another encoding.
        encoding = None if (self.encoding or "utf").lower().startswith("utf") else self.encoding
        hints = LayoutHints(names, self.separator, encoding, has_text=self.is_text, is_header=self._is_header)
        return read_table(path, options, hints)

    def find_column(self, table: ParsedTable, name: str, index: int) -> int | None:
        """Return the index in `table` of the training column with this `name` and `index`, or None."""
        if self.has_header and table.has_header:
            return table.get_index(name)
        width = len(table.columns)
        has_extra = any(cells.sample_cells(column) for column in table.columns[self.width :])
        if (width < self.width and width != self.width - len(self._targets)) or has_extra:
            raise UnsupportedSetupError(
                f"{table.path} has {format_count(width, 'column')}. Without a header in both files, it needs the "
                f"{self.width} columns of the training file in their order, with or without the label. If they were "
                "split wrongly, set `data.separator`."
            )
        return None if index in self._targets and width < self.width else self._map_indices(width)[index]

    def find_inputs(self, table: ParsedTable, ignored: Sequence[str] = ()) -> list[int | None]:
        """Return each input column's index in `table`, or None for a column in `ignored`."""
        skipped, indices = set(map(cells.normalize_name, ignored)), []
        for column in self.columns:
            is_skipped = cells.normalize_name(column.name) in skipped
            indices.append(None if is_skipped else self.find_column(table, column.name, column.index))
            if indices[-1] is None and not is_skipped:
                advice = f"Add it, or set `data.ignore=[{column.name}]` to do without."
                if self.is_text and len(self.columns) == 1:
                    advice = "Rename the column, or set `data.header=false` if the file has no header."
                raise UnsupportedSetupError(
                    f"{table.path} has no column {column.name!r}, which the model learned from. Its columns are "
                    f"{', '.join(name[:40] for name in table.names[:20])}. {advice}"
                )
        if all(index is None for index in indices):
            raise UnsupportedSetupError("`data.ignore` leaves no column to predict from.")
        return indices

    def make_reader(self, table: ParsedTable, options: ReadOptions, indices: Sequence[int | None]) -> ColumnReader:
        pairs = zip(self.columns, indices, strict=True)
        numeric = [index for column, index in pairs if column.kind == "number" and index is not None]
        return ColumnReader(table, options, numeric, is_training=False, training_separator=self.separator)
