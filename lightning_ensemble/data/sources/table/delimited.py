"""Parsing of delimited text. `csv.Sniffer` detects the separator in a sample of lines, and Arrow reads the cells."""

import codecs
import csv
import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from statistics import mode

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv as arrow_csv

from lightning_ensemble.data.sources.table.cells import Cells, is_number, normalize_name, strip_cells
from lightning_ensemble.data.sources.table.parsed_table import (
    MAX_BYTES,
    MAX_TITLE_ROWS,
    LayoutHints,
    ParsedTable,
    ReadOptions,
    check_size,
)
from lightning_ensemble.utilities.errors import UnsupportedSetupError, import_optional

_SEPARATOR_NAMES = {"\t": "tabs", ";": "semicolons", "|": "pipes", ",": "commas", " ": "spaces"}
# A row must fit into one of Arrow's blocks.
_BLOCK_BYTES = 2**24
_SEPARATORS = "\t;|,"
_MAX_SAMPLE_LINES, _SAMPLE_BYTES = 200, 2**18
_QUOTED_CELL = re.compile(rb'(?<![^\t;|, \n])"([^"]*(?:""[^"]*)*)"')


def _read_utf8(path: Path, options: ReadOptions, hints: LayoutHints) -> tuple[bytes, str]:
    """Return the file's content as UTF-8, and its original encoding."""
    requested = [codecs.lookup(options.encoding).name] if options.encoding else []
    with pa.input_stream(path, compression="gzip" if path.suffix.lower() == ".gz" else "detect") as stream:
        raw = stream.read(MAX_BYTES + 1 if isinstance(stream, pa.CompressedInputStream) else None)
    check_size(path, byte_count=len(raw))
    candidates = ["utf-8", hints.encoding or "cp1252"]
    decoded = import_optional("bs4", "recipes").UnicodeDammit(raw, requested, user_encodings=candidates)
    return decoded.unicode_markup.removeprefix("\ufeff").encode(), decoded.original_encoding or "utf-8"


def sample_lines(text: bytes) -> list[str]:
    """Return the first lines that are not blank, without the separators and line breaks inside quoted cells."""
    sample = text[: text.find(b"\n", _SAMPLE_BYTES) + 1 or None]
    sample = _QUOTED_CELL.sub(lambda cell: cell[1].translate(bytes.maketrans(b"\t;|, \n", b"______")), sample)
    return [line for line in sample.decode().split("\n") if line.strip()][:_MAX_SAMPLE_LINES]


def detect_separator(lines: Sequence[str], path: Path, names: Sequence[str], training_separator: str | None) -> str:
    """Return the separator of `lines`. `names` are the expected columns, and `training_separator` breaks ties."""
    candidates = list(dict.fromkeys((training_separator or "").strip(" ") + _SEPARATORS))
    body = lines[min(MAX_TITLE_ROWS, len(lines) // 2) :]
    counts = {line: sum(map(line.count, candidates)) for line in body}
    rows = sorted(filter(counts.get, body), key=counts.__getitem__)
    has_one_name = len(names) == 1 and normalize_name(names[0]) in map(normalize_name, lines[:MAX_TITLE_ROWS])
    is_one_column = training_separator and (has_one_name or (candidates[0] != "," and all(map(is_number, body))))
    if not is_one_column:
        if 2 * len(rows) >= len(body):
            return _sniff_separator(lines, rows, candidates, path, training_separator)
        widths = [len(line.split()) for line in body]
        if mode(widths) > 1 and widths.count(mode(widths)) > 0.9 * len(body):
            return " "
    return min(candidates, key=lambda mark: sum(mark in line for line in lines))


def _sniff_separator(
    lines: Sequence[str], rows: Sequence[str], candidates: list[str], path: Path, training_separator: str | None
) -> str:
    """Select one of `candidates`, or raise. `rows` are the data lines that contain any, sorted by that count."""
    row = rows[len(rows) // 2]
    candidates = sorted(filter(row.count, candidates), key=lambda mark: (mark != "\t", -row.count(mark)))
    error = UnsupportedSetupError(
        f"The separator of {path} may be any of {candidates}, as in the line {row[:80]!r}. Set `data.separator`."
    )
    for mark in [mark for mark in candidates if mark != "," and re.search(r"\d,\d", row)]:
        is_regular = _has_constant_count(mark, [line for line in rows if mark in line or re.search(r"\d,\d", line)])
        if "," in candidates and is_regular and all(is_number(cell.strip()) for cell in row.split(mark) if "," in cell):
            # The commas are decimal separators, unless a first line such as "id,labels" also has them.
            if _has_constant_count(",", lines) and not _has_constant_count(mark, lines):
                raise error
            candidates.remove(",")
    # The sniffer needs lines with equal field counts, so titles and footnotes are excluded.
    table = [line for line in lines if any(line.count(mark) == row.count(mark) for mark in candidates)]
    sniffer, marks = csv.Sniffer(), "".join(candidates)
    sniffer.preferred = candidates
    try:
        separator = sniffer.sniff(re.sub(f"[^\n{re.escape(marks)}]+", "x", "\n".join(table)), marks).delimiter
    except csv.Error as cause:
        raise error from cause
    if separator not in ("\t", training_separator) and sum(_has_constant_count(mark, table) for mark in candidates) > 1:
        raise error
    return separator


def _has_constant_count(mark: str, lines: Sequence[str]) -> bool:
    return len({line.count(mark) for line in lines}) == 1


def _parse_csv(text: bytes, separator: str, width: int, quotes: bool) -> tuple[pa.Table, list[arrow_csv.InvalidRow]]:
    """Return the rows of `width` cells as text, and the other rows."""
    names, other_rows = list(map(str, range(width))), []

    def skip_row(row: arrow_csv.InvalidRow) -> str:
        other_rows.append(row)
        return "skip"

    read_options = arrow_csv.ReadOptions(use_threads=False, block_size=_BLOCK_BYTES, column_names=names)
    parse_options = arrow_csv.ParseOptions(
        delimiter=separator,
        quote_char=quotes and '"',
        newlines_in_values=True,
        ignore_empty_lines=False,
        invalid_row_handler=skip_row,
    )
    convert_options = arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
    return arrow_csv.read_csv(pa.BufferReader(text), read_options, parse_options, convert_options), other_rows


def _parse_ragged_rows(text: bytes, separator: str, width: int, quotes: bool, path: Path) -> list[Cells]:
    """Parse rows of any length into columns, preserving the row order."""
    try:
        table, other_rows = _parse_csv(text, separator, width, quotes)
    except pa.ArrowInvalid as error:
        if "straddl" not in str(error):
            raise
        lengths = np.diff(np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n")), prepend=-1)
        cause = f"Shorten line {lengths.argmax() + 1}" if lengths.max() > _BLOCK_BYTES else "Close any open quote"
        raise UnsupportedSetupError(f"A row of {path} exceeds the limit of 16 MiB. {cause}.") from error
    if not other_rows:
        return table.columns
    other_rows.sort(key=lambda row: row.actual_columns)
    indices = np.array([row.number - 1 for row in other_rows])
    check_size(path, row_count=len(table) + len(indices), column_count=max(width, other_rows[-1].actual_columns))
    other_tables = [
        _parse_csv("".join(f"{row.text}\n" for row in rows).encode(), separator, length, quotes)[0]
        for length, rows in groupby(other_rows, lambda row: row.actual_columns)
    ]
    order = np.concatenate([np.delete(np.arange(len(table) + len(indices)), indices), indices]).argsort()
    return [
        column.take(order) for column in pa.concat_tables([table, *other_tables], promote_options="default").columns
    ]


def _count_line_breaks(columns: Sequence[Cells]) -> NDArray[np.int64]:
    counts = (pc.count_substring(column, "\n").fill_null(0).to_numpy() for column in columns)
    return sum(counts, np.zeros(len(columns[0]), np.int64))


def _find_unmatched_quote(text: bytes, breaks: NDArray[np.int64], separator: str, width: int) -> int | None:
    """Return the first line with an unmatched quote, which merges complete rows into one cell, or None."""
    counts = np.array([line.count(separator.encode()) + 1 if line else width for line in text.split(b"\n")[:-1]])
    starts = np.arange(len(breaks)) + breaks.cumsum() - breaks
    is_unmatched = breaks > 0
    if not np.logical_and.reduceat(counts >= width, starts)[is_unmatched].all():
        # If the file has real multiline cells, require a long run of full-width rows to rule out coincidence.
        is_unmatched = (breaks >= 9) & np.logical_and.reduceat(counts == width, starts)
    return int(starts[is_unmatched.argmax()]) + 1 if is_unmatched.any() else None


def _is_well_quoted(text: bytes, separator: str) -> bool:
    """Return whether every quote belongs to a fully quoted cell, as spreadsheets write them."""
    edge = re.escape(separator.encode()) + b"\n"
    quoted_cell = b"(?<![^" + edge + b'])"[^"]*(?:""[^"]*)*"(?![^' + edge + b"])"
    return b'"' not in re.sub(quoted_cell, b"", text)


def read_delimited(path: Path, options: ReadOptions, hints: LayoutHints) -> ParsedTable:
    text, encoding = _read_utf8(path, options, hints)
    text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n").rstrip(b"\n") + b"\n"
    if not (lines := sample_lines(text)):
        raise UnsupportedSetupError(f"{path} is empty.")
    separator = options.separator or detect_separator(lines, path, hints.names, hints.separator)
    if separator == " ":
        text = re.sub(rb"(?m)^ +| +$|(?<= ) +", b"", text)
    elif f'{separator} "'.encode() in text and not _is_well_quoted(text, separator):
        # Arrow recognizes an opening quote only directly after the separator.
        text = re.sub(b"(" + re.escape(separator.encode()) + b') +"', rb'\1"', text)
    width = mode([line.count(separator) + 1 for line in sample_lines(text) if separator in line] or [1])
    check_size(path, row_count=text.count(b"\n"), column_count=width)
    columns, messages = _parse_ragged_rows(text, separator, width, True, path), []
    breaks = _count_line_breaks(columns)
    multiline = options.multiline
    if multiline is None and hints.has_text and breaks.any():
        multiline = _is_well_quoted(text, separator)
    if breaks.any() and not multiline and (line := _find_unmatched_quote(text, breaks, separator, width)):
        columns = _parse_ragged_rows(text, separator, width, False, path)
        if len(columns) > width:
            raise UnsupportedSetupError(
                f"Line {line} of {path} opens a quote that joins the rows below it into one cell. Remove or close "
                "that quote, or set `data.multiline=true` if the cell really holds those lines."
            )
        columns = [pc.replace_substring_regex(column, '^"(.*)"$', r"\1") for column in columns]
        breaks = _count_line_breaks(columns)
        messages.append(f"Line {line} opens a quote that would merge whole rows, so quotes are read as plain text.")
    for index, column in enumerate(columns):
        columns[index] = strip_cells(column)
    description = f"{encoding} text with {_SEPARATOR_NAMES.get(separator, repr(separator))} between cells"
    line_numbers = np.arange(1, len(breaks) + 1) + breaks.cumsum() - breaks
    return ParsedTable(path, columns, line_numbers, description, separator, encoding, messages=messages)
