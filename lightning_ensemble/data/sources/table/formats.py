"""`read_table`, which reads any supported format, and its readers for Parquet files and workbooks."""

import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_ensemble.data.sources.table.cells import Cells, fold_text, strip_cells
from lightning_ensemble.data.sources.table.delimited import read_delimited
from lightning_ensemble.data.sources.table.layout import extract_header
from lightning_ensemble.data.sources.table.parsed_table import (
    MAX_COLUMNS,
    LayoutHints,
    ParsedTable,
    ReadOptions,
    check_size,
)
from lightning_ensemble.utilities.errors import UnsupportedSetupError, import_optional
from lightning_ensemble.utilities.text import LABEL_SEPARATOR

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
# A few megabytes of Python objects.
_CELLS_PER_CHUNK = 2**18
_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view(), pa.null())


def read_table(path: Path, options: ReadOptions, hints: LayoutHints) -> ParsedTable:
    """Return the data rows and the column names of a file of delimited text, a Parquet file or a workbook."""
    if not path.is_file():
        raise UnsupportedSetupError(f"There is no file {path}.")
    check_size(path, byte_count=path.stat().st_size)
    try:
        if path.suffix.lower() in (".parquet", ".pq"):
            table = _read_parquet(path, hints.names)
        elif path.suffix.lower() in WORKBOOK_SUFFIXES:
            table = read_workbook(path, options.sheet)
        else:
            table = read_delimited(path, options, hints)
    except (pa.ArrowException, OSError, zipfile.BadZipFile, LookupError) as error:
        raise UnsupportedSetupError(f"{path} cannot be read as a table: {str(error).splitlines()[0]}") from error
    check_size(path, column_count=len(table.columns))
    names = table.names if table.last_name is not None else extract_header(table, options.header, hints)
    if not len(table) or not table.columns:
        raise UnsupportedSetupError(f"{path} has a header but no rows.")
    table.has_header = names is not None
    table.names = _deduplicate_names(names or list(map(str, range(len(table.columns)))))
    return table


def _deduplicate_names(names: Sequence[str]) -> list[str]:
    counts, unique_names = Counter[str](), []
    for index, name in enumerate(names):
        counts[name] += 1
        suffix = f" ({counts[name]})" if counts[name] > 1 else ""
        unique_names.append(name + suffix if name else f"unnamed {index}")
    return unique_names


def _flatten_column(name: str, cells: Cells) -> Iterator[tuple[str, Cells | None]]:
    """Yield one column per struct field or fixed-length list element. The cells are None for an unsupported type."""
    kind = cells.type
    if pa.types.is_struct(kind):
        for field, field_cells in zip(kind, cells.flatten(), strict=True):
            yield from _flatten_column(f"{name}.{field.name}", field_cells)
    elif isinstance(kind, _LIST_TYPES):
        shortest, longest = pc.min_max(pc.list_value_length(cells)).as_py().values()
        if not shortest or shortest != longest or longest > MAX_COLUMNS:
            yield name, None
            return
        for index in range(longest):
            yield from _flatten_column(f"{name}[{index}]", pc.list_element(cells, index))
    elif pa.types.is_dictionary(kind):
        yield from _flatten_column(name, cells.cast(kind.value_type))
    elif pa.types.is_duration(kind):
        yield name, cells.cast(pa.duration("us"), safe=False).cast(pa.int64()).cast(pa.float64(), safe=False)
    elif kind in _TEXT_TYPES:
        yield name, strip_cells(cells.cast(pa.string()).fill_null(""))
    elif kind == pa.uuid():
        yield name, pa.chunked_array([pa.array([str(value or "") for value in cells.to_pylist()])])
    else:
        yield name, cells if pa.types.is_decimal(kind) or pa.types.is_primitive(kind) else None


def _join_label_lists(cells: Cells) -> Cells:
    """Convert a column of lists of class names or indices to delimited labels. Return any other column as is."""
    if not isinstance(cells.type, _LIST_TYPES[:2]):
        return cells
    item_type, lengths = cells.type.value_type, pc.min_max(pc.list_value_length(cells)).as_py()
    is_code = pa.types.is_primitive(item_type) and not pa.types.is_floating(item_type)
    if "string" in str(item_type) or (is_code and lengths["min"] != lengths["max"]):
        return pc.binary_join(cells.cast(pa.list_(pa.string())), LABEL_SEPARATOR).fill_null("?")
    return cells


def _read_parquet(path: Path, label_names: Sequence[str]) -> ParsedTable:
    # Pass a file object, so that directories such as `age=40` are not read as partition columns.
    with path.open("rb") as file:
        parquet = import_optional("pyarrow.parquet", "recipes").ParquetFile(file)
        groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
        cell_count = sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
        check_size(path, row_count=cell_count, column_count=1)
        stored = parquet.read()
    # pandas stores a DataFrame's index after its columns.
    index_names = (stored.schema.pandas_metadata or {}).get("index_columns", [])
    data_names = [name for name in stored.column_names if name not in index_names]
    table = ParsedTable(path, [], np.arange(1, len(stored) + 1), "Parquet")
    for name, column in zip(stored.column_names, stored.columns, strict=True):
        may_be_labels = name in (*label_names, *data_names[-1:])
        for flat_name, cells in _flatten_column(name, _join_label_lists(column) if may_be_labels else column):
            if name not in index_names:
                table.last_name = flat_name
            if cells is None:
                table.messages.append(f"The column {flat_name!r} has the type {column.type}, which is not read.")
            else:
                table.names.append(flat_name)
                table.columns.append(cells)
    return table


def _format_cell(value: object) -> str:
    """Format a workbook's cell as it is displayed: 7.0 as 7, with at most 15 digits."""
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def _select_sheet(book: Any, requested: str | None, path: Path) -> tuple[Any, list[str]]:
    """Return the named sheet, or else the largest visible one and the names of the other nonempty sheets."""
    # calamine raises if the merged cells of an OpenDocument file are requested.
    load_sheet = partial(book.get_sheet_by_name, load_merged_cells=path.suffix.lower() != ".ods")
    names = [sheet.name for sheet in book.sheets_metadata if requested or str(sheet.visible).endswith(".Visible")]
    if requested is not None:
        if not (matches := [name for name in names if fold_text(name) == fold_text(requested)]):
            raise UnsupportedSetupError(f"{path} has no sheet {requested!r}. Set `data.sheet` to one of {names}.")
        return load_sheet(matches[0]), []
    sheets = sorted(map(load_sheet, names), key=lambda sheet: -sheet.height * sheet.width)
    return sheets[0], [sheet.name for sheet in sheets[1:] if sheet.height]


def _fill_merged_cells(columns: list[Cells], sheet: Any) -> list[Cells]:
    """Copy each vertically merged cell to all of its rows. Only the first row stores the value."""
    origins: dict[int, NDArray[np.int64]] = {}
    for (top, column), (bottom, _) in sheet.merged_cell_ranges:
        # The rows start at the sheet's first row, but the columns at the first that is used.
        index = column - sheet.start[1]
        if bottom > top and 0 <= index < len(columns):
            origins.setdefault(index, np.arange(len(columns[0])))[top : bottom + 1] = top
    return [cells.take(origins[index]) if index in origins else cells for index, cells in enumerate(columns)]


def _count_uncalculated_formulas(path: Path, sheet_index: int) -> int:
    """Count formulas saved without results, as by openpyxl and XlsxWriter. calamine reads them as empty or 0."""
    with zipfile.ZipFile(path) as archive:
        is_uncalculated = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
        member = f"xl/worksheets/sheet{sheet_index + 1}.xml"
        return archive.read(member).count(b"</f>") if is_uncalculated and member in archive.namelist() else 0


def read_workbook(path: Path, sheet_name: str | None) -> ParsedTable:
    calamine = import_optional("python_calamine", "recipes")
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            check_size(path, byte_count=sum(entry.file_size for entry in archive.infolist()))
    try:
        with path.open("rb") as file:
            sheet, others = _select_sheet(book := calamine.CalamineWorkbook.from_filelike(file), sheet_name, path)
    except calamine.CalamineError as error:
        raise UnsupportedSetupError(f"{path} cannot be read as a workbook: {error}. Save it again.") from error
    if not sheet.height:
        raise UnsupportedSetupError(f"{path} is empty.")
    check_size(path, row_count=sheet.height, column_count=sheet.width)
    # One row of formulas is a row of totals, which is not read.
    is_xlsx = path.suffix.lower() in (".xlsx", ".xlsm") and zipfile.is_zipfile(path)
    if is_xlsx and _count_uncalculated_formulas(path, book.sheet_names.index(sheet.name)) > sheet.width:
        raise UnsupportedSetupError(f"{path} has formulas without their results. Open it in Excel, and save it.")
    rows, chunks = sheet.iter_rows(), []
    while chunk := list(islice(rows, _CELLS_PER_CHUNK // sheet.width + 1)):
        chunks.append([pa.array(map(_format_cell, column), pa.string()) for column in zip(*chunk, strict=True)])
    columns = [strip_cells(pa.chunked_array(arrays)) for arrays in zip(*chunks, strict=True)]
    columns = columns if path.suffix.lower() == ".ods" else _fill_merged_cells(columns, sheet)
    messages = [f"The sheet {name!r} is not read. `data.sheet` chooses the sheet." for name in others]
    lines = np.arange(1, len(columns[0]) + 1)
    return ParsedTable(path, columns, lines, f"a workbook, sheet {sheet.name!r}", messages=messages)
