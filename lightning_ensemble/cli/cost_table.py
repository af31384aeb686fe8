"""Reads a cost matrix from a text table or a workbook, with or without class names around it."""

import reprlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from lightning_ensemble.cli.console import print_note
from lightning_ensemble.data.sources.table import formats
from lightning_ensemble.data.sources.table.cells import detect_decimal, is_number, make_category_key, parse_number
from lightning_ensemble.data.sources.table.delimited import read_delimited
from lightning_ensemble.data.sources.table.parsed_table import LayoutHints, ParsedTable, ReadOptions
from lightning_ensemble.utilities.errors import UnsupportedSetupError

# The cost of a correct prediction is often omitted. An accounting format shows 0 as a dash.
_ZERO_MARKERS = ("", "-", "\u2013", "\u2014")


class _Row(NamedTuple):
    line: int
    cells: list[str]


def find_class_index(name: str, classes: Sequence[str]) -> int | None:
    """Return the index of the class `name`, ignoring letter case and number formatting if that is unambiguous."""
    if name in classes:
        return classes.index(name)
    matches = [index for index, known in enumerate(classes) if make_category_key(known) == make_category_key(name)]
    return matches[0] if len(matches) == 1 else None


def _read_cells(path: Path) -> ParsedTable:
    """Read every cell. `read_table` would drop a last class named "average" as a row of totals."""
    if not path.is_file():
        raise FileNotFoundError(f"Expected `costs` to be a CSV file or a workbook, but there is no file {path}.")
    if path.suffix.lower() in formats.WORKBOOK_SUFFIXES:
        return formats.read_workbook(path, None)
    try:
        return read_delimited(path, ReadOptions(), LayoutHints())
    except UnsupportedSetupError as error:
        cause = str(error).replace("Set `data.separator`.", "Add the class names as a header.")
        raise ValueError(f"`costs` cannot be read. {cause}") from error


def _get_rows(table: ParsedTable, classes: Sequence[str]) -> list[_Row]:
    """Return the rows without empty rows and columns, titles, footnotes and remarks, with any class names first."""
    rows = [_Row(int(line), table.get_row(index)) for index, line in enumerate(table.lines)]
    rows = [row for row in rows if sum(map(bool, row.cells)) > 1 or any(map(is_number, row.cells))]
    columns = [index for index in range(len(table.columns)) if any(row.cells[index] for row in rows)]
    while len(columns) > len(classes):
        last_cells = [row.cells[columns[-1]] for row in rows]
        if any(map(is_number, last_cells)):
            break
        last_column = columns.pop()
        if all(find_class_index(cell, classes) is not None for cell in last_cells[-len(classes) :]):
            columns.insert(0, last_column)
            break
    return [_Row(row.line, [row.cells[index] for index in columns]) for row in rows]


def _match_classes(names: Sequence[str], classes: Sequence[str], location: str) -> list[int]:
    """Return the class index of each of `names`, which must list every class once."""
    indices = []
    for name in names:
        if (index := find_class_index(name, classes)) is None:
            raise ValueError(f"Expected {location} to name the classes {reprlib.repr(classes)}, but got {name!r}.")
        indices.append(index)
    if sorted(indices) != list(range(len(classes))):
        raise ValueError(f"Expected {location} to name each of {reprlib.repr(classes)} once, but got {list(names)}.")
    return indices


def _split_header(rows: list[_Row], class_count: int) -> tuple[list[str] | None, list[_Row]]:
    """Return the last `class_count` nonempty cells of any header, and the rows below it."""
    has_text = bool(rows) and not any(is_number(cell) for cell in rows[0].cells[-2:])
    if len(rows) <= class_count and not has_text:
        return None, rows
    # Text above the header, such as "Predicted" over the columns, has fewer cells than the header.
    index = max(range(max(1, len(rows) - class_count)), key=lambda index: sum(map(bool, rows[index].cells)))
    return [cell for cell in rows[index].cells if cell][-class_count:], rows[index + 1 :]


def _choose_decimal(cells: list[str], table: ParsedTable) -> str:
    decimal, ambiguous_cell = detect_decimal(cells)
    if decimal is None and ambiguous_cell is not None and table.separator not in (",", None):
        raise ValueError(
            f"The cost {ambiguous_cell!r} in {table.path} may have a decimal or a thousands separator. Write it "
            "without a thousands separator, and with another number of decimals than three."
        )
    return decimal or "."


def _parse_costs(rows: list[_Row], is_diagonal: list[list[bool]], table: ParsedTable) -> list[list[float]]:
    decimal = _choose_decimal([cell for row in rows for cell in row.cells], table)
    units: set[str] = set()

    def parse_cost(cell: str, line: int, may_be_omitted: bool) -> float:
        if may_be_omitted and cell in _ZERO_MARKERS:
            return 0.0
        number = parse_number(cell)
        if number is None or number.bound or (cost := number.to_float(decimal)) is None:
            raise ValueError(f"Expected `costs` to be numbers, but line {line} of {table.path} has {cell!r}.")
        units.update([number.unit] if cost else [])
        if len(units) > 1:
            raise ValueError(f"Expected `costs` in one unit, but line {line} of {table.path} has {cell!r}.")
        return cost

    return [
        [parse_cost(cell, row.line, flag) for cell, flag in zip(row.cells, flags, strict=True)]
        for row, flags in zip(rows, is_diagonal, strict=True)
    ]


def read_cost_table(path: Path, classes: Sequence[str]) -> list[list[float]]:
    """Return `costs[true_class][predicted_class]` in the order of `classes`.

    The table has a row for each true class. A header and a first column may name the classes, in any order. If only one
    of them does, the other has the same order.
    """
    table, class_count = _read_cells(path), len(classes)
    all_rows = _get_rows(table, classes)
    header, rows = _split_header(all_rows, class_count)
    column_count = len(rows[0].cells) if rows else 0
    has_row_names = column_count > class_count
    if len(rows) != class_count or column_count < class_count or (header is None and column_count > class_count + 1):
        raise ValueError(
            f"Expected `costs` to have {class_count} rows and {class_count} columns of numbers, for the classes "
            f"{reprlib.repr(classes)}, but {path} has {len(all_rows)} rows and {column_count} columns, with any names."
        )
    row_order = column_order = None
    if header is not None:
        column_order = _match_classes(header, classes, f"the header of `costs` in {path}")
    if has_row_names:
        row_names = [row.cells[-class_count - 1] for row in rows]
        row_order = _match_classes(row_names, classes, f"the first column of `costs` in {path}")
    row_order = row_order or column_order or list(range(class_count))
    column_order = column_order or row_order
    is_diagonal = [[true == predicted for predicted in column_order] for true in row_order]
    costs = _parse_costs([_Row(row.line, row.cells[-class_count:]) for row in rows], is_diagonal, table)
    if header is None and not has_row_names:
        print_note(f"{path} names no classes, so its rows and columns are read as {reprlib.repr(classes)}.")
    rows_by_class, columns_by_class = (
        sorted(range(class_count), key=order.__getitem__) for order in (row_order, column_order)
    )
    return [[costs[row][column] for column in columns_by_class] for row in rows_by_class]
