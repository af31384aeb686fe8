"""Header detection, and removal of the titles, unit rows, totals and footnotes around a table's data rows."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import takewhile

import numpy as np
import pyarrow.compute as pc

from lightning_ensemble.data.sources.table.cells import (
    Cells,
    Mask,
    as_text,
    fold_text,
    is_missing,
    is_value,
    normalize_name,
)
from lightning_ensemble.data.sources.table.parsed_table import MAX_TITLE_ROWS, LayoutHints, ParsedTable, Row
from lightning_ensemble.utilities.errors import UnsupportedSetupError

_TOTAL = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt(ergebnis)?|totale|totaal|suma|somme|average|mean):?")
# Enough rows for a column's frequent values to repeat.
_SAMPLE_ROW_COUNT = 300
# Totals and a few footnotes.
_MAX_FOOTER_ROWS = 5
# A survey export has rows with each question's wording and code below the header.
_MAX_UNIT_ROWS = 3


def _count_nonempty(row: Row) -> int:
    return sum(map(bool, row))


def _differs_from(column: Cells, cell: str) -> Mask:
    return pc.not_equal(column, cell).fill_null(False).to_numpy()


class RowStatistics:
    """Classifies a row by comparing it with the data rows among `rows`.

    Attributes:
        value_columns: The indices of the numeric, date and time columns.
        value_counts: The value counts of each low-cardinality column.
        starts_with_text: Whether the first column holds sentences, or is the only nonempty cell of most rows.
    """

    def __init__(self, rows: Sequence[Row]) -> None:
        self.value_columns: set[int] = set()
        self.value_counts: dict[int, Counter[str]] = {}
        data_rows = rows[min(MAX_TITLE_ROWS, len(rows) // 2) :][:30]
        for index in range(len(rows[0])):
            cells = [row[index] for row in data_rows if not is_missing(row[index])]
            if 2 * sum(map(is_value, cells)) > len(cells):
                self.value_columns.add(index)
            counts = Counter(row[index].casefold() for row in rows if row[index])
            if counts and 2 * len(counts) <= counts.total():
                self.value_counts[index] = counts
        text_count = sum(len(row[0].split()) > 3 or (bool(row[0]) and _count_nonempty(row) == 1) for row in data_rows)
        self.starts_with_text = 0 not in self.value_columns and 2 * text_count > len(data_rows)

    def count_words_and_values(self, row: Row) -> tuple[int, int]:
        """Return the counts of words and of values among the cells of `row` in `value_columns`."""
        are_values = [is_value(row[index]) for index in self.value_columns if not is_missing(row[index])]
        return are_values.count(False), are_values.count(True)

    def is_header(self, row: Row, repeats: int, label_column: int) -> bool:
        """Return whether `row` looks like a header. Concatenated files have their header `repeats` times."""
        words, values = self.count_words_and_values(row)
        is_repeated = {
            index: counts[row[index].casefold()] > repeats for index, counts in self.value_counts.items() if row[index]
        }
        in_text = [is_known for index, is_known in is_repeated.items() if index not in self.value_columns]
        if words > values or list(row) == list(map(str, range(len(row)))):
            return True
        # The names may be numbers themselves, such as years or wavelengths.
        has_new_label = is_repeated.get(label_column) is False and not is_value(row[label_column])
        if self.value_columns:
            return has_new_label and not any(in_text)
        return not any(in_text) and (bool(in_text) or not self.value_counts)

    def _is_category(self, index: int, cell: str) -> bool:
        return index in self.value_counts and self.value_counts[index][cell.casefold()] > 1

    def is_unit_row(self, row: Row) -> bool:
        """Return whether `row` has only words in `value_columns`, and no category of the data."""
        words, values = self.count_words_and_values(row)
        has_category = any(self._is_category(*cell) for cell in enumerate(row) if not is_missing(cell[1]))
        return words > 0 and values == 0 and not has_category

    def is_annotation(self, row: Row) -> bool:
        """Return whether `row` is a title or a footnote: text in the first cell only, unlike that of the data."""
        text = row[0]
        if self.starts_with_text or not _count_nonempty(row) == 1 < len(row):
            return False
        if is_missing(text) or is_value(text) or self._is_category(0, text):
            return False
        # In a column of identifiers, one word alone is a row whose other cells are empty.
        return 0 in self.value_columns or 0 in self.value_counts or " " in text or not text[0].isalnum()

    def is_total(self, row: Row) -> bool:
        words = [(index, cell) for index, cell in enumerate(row) if cell and not is_value(cell)]
        return len(words) == 1 and bool(_TOTAL.fullmatch(fold_text(words[0][1]))) and not self._is_category(*words[0])


def extract_header(table: ParsedTable, has_header: bool | None, hints: LayoutHints) -> list[str] | None:
    """Remove every row that is not data, and return the column names, or None if there is no header."""
    table.filter_rows(reduce(np.logical_or, (_differs_from(column, "") for column in table.columns)))
    if not len(table):
        raise UnsupportedSetupError(f"{table.path} is empty.")
    top_columns = (as_text(column[:_SAMPLE_ROW_COUNT]).to_pylist() for column in table.columns)
    top = list(map(list, zip(*top_columns, strict=True)))
    stats = RowStatistics(top)
    header = None if has_header is False else _find_header_row(top, stats, hints, is_certain=bool(has_header))
    if header is None:
        names, header_line = None, 0
        title_count = next((index for index, row in enumerate(top) if not stats.is_annotation(row)), 0)
        table.filter_rows(np.arange(len(table)) >= min(title_count, MAX_TITLE_ROWS), "above the data")
        table.row_indices -= table.row_indices[0] if title_count else 0
    else:
        names = top[header][: sum(column[header].is_valid for column in table.columns)]
        header_line = table.lines[header]
        table.filter_rows(table.lines >= header_line, "above the header")
        table.row_indices -= table.row_indices[0] + 1
        below = top[header + 1 : min(header + 1 + _MAX_UNIT_ROWS, len(top) - 1)]
        unit_row_count = len(list(takewhile(stats.is_unit_row, below)))
        is_kept = np.isin(np.arange(len(table)), range(1, 1 + unit_row_count), invert=True)
        table.filter_rows(is_kept, "of units or wording below the header")
        # Concatenated files repeat their header.
        table.filter_rows(reduce(np.logical_or, map(_differs_from, table.columns, top[header])))
    _drop_footer(table, stats)
    return _normalize_width(table, names, header_line)


def _find_header_row(top: Sequence[Row], stats: RowStatistics, hints: LayoutHints, is_certain: bool) -> int | None:
    named_row = _find_row_with_names(top, hints.names)
    if named_row is not None and (len(hints.names) > 1 or not _is_also_data(hints.names[0], top, named_row)):
        return named_row
    label_column = hints.label_column % len(top[0])
    header = _select_header_row(
        top, hints.is_header or (lambda row: stats.is_header(row, top.count(row), label_column))
    )
    if header is None and is_certain:
        return next((index for index, row in enumerate(top) if _count_nonempty(row) > 1), 0)
    return header


def _find_row_with_names(rows: Sequence[Row], names: Sequence[str]) -> int | None:
    """Return the index of the top row that contains the most `names`, or None if none contains half of them."""
    requested = set(map(normalize_name, names))
    scores = [(len(requested & set(map(normalize_name, row))), len(set(row) - {""})) for row in rows[:MAX_TITLE_ROWS]]
    best = max(range(len(scores)), key=scores.__getitem__)
    return best if requested and 2 * scores[best][0] >= len(requested) else None


def _is_also_data(name: str, top: Sequence[Row], header: int) -> bool:
    """Return whether `name` also occurs as a value in its column, as the label "y" may in a headerless file."""
    index = list(map(normalize_name, top[header])).index(normalize_name(name))
    return any(row[index] == top[header][index] for row in top if row != top[header])


def _select_header_row(rows: Sequence[Row], is_header: Callable[[Row], bool]) -> int | None:
    """Return the index of the header candidate with the most unique cells. Title and unit rows have fewer."""
    typical_width = sorted(map(_count_nonempty, rows))[len(rows) // 2]
    best, max_count = None, float(typical_width // 2)
    for index, row in enumerate(rows[:MAX_TITLE_ROWS]):
        if is_header(row):
            # A comment may have as many cells as the header, so it loses ties.
            if (count := len(set(map(fold_text, row)) - {""}) - row[0].startswith("#") / 2) > max_count:
                best, max_count = index, count
        elif _count_nonempty(row) >= typical_width:
            break
    return best


def _drop_footer(table: ParsedTable, stats: RowStatistics) -> None:
    end = len(table)
    while end > max(1, len(table) - _MAX_FOOTER_ROWS):
        row = table.get_row(end - 1)
        if not (stats.is_total(row) or stats.is_annotation(row)):
            break
        end -= 1
    table.filter_rows(np.arange(len(table)) < end, "of totals or notes below the data")


def _normalize_width(table: ParsedTable, names: list[str] | None, header_line: int) -> list[str] | None:
    """Raise for a row whose cells would be misaligned, drop trailing empty columns, and return the names."""
    if not len(table):
        return names
    lengths = sum((column.is_valid().to_numpy() for column in table.columns), np.zeros(len(table), np.int16))
    width = int(np.bincount(lengths).argmax())
    used_indices = [index for index, column in enumerate(table.columns) if _differs_from(column, "").any()]
    max_width = max(used_indices, default=-1) + 1
    if names is not None:
        if len(names) + 1 == width == max_width and len(pc.unique(table.columns[0])) == len(table):
            # R writes row names in a first column that has no header.
            names = ["", *names]
        width = len(names)
    is_misaligned = lengths < min(max_width, width)
    for column in table.columns[width:]:
        is_misaligned |= _differs_from(column, "")
    if is_misaligned.any():
        row = int(is_misaligned.argmax())
        reference = "most lines have" if names is None else f"line {header_line} names"
        raise UnsupportedSetupError(
            f"Line {table.lines[row]} of {table.path} has {lengths[row]} cells, but {reference} {width}. "
            "Correct that line, or set `data.separator` if the columns were split wrongly."
        )
    if names is not None:
        width = max(max_width, *(index + 1 for index, name in enumerate(names) if name))
    table.columns[:] = [column.fill_null("") if column.null_count else column for column in table.columns[:width]]
    return names and names[:width]
