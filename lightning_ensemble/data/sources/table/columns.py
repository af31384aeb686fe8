"""Column type inference, and conversion of numeric, date and time columns to floats."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_ensemble.data.sources.summary import format_count
from lightning_ensemble.data.sources.table import cells
from lightning_ensemble.data.sources.table.cells import Cells, Floats, Mask, match_cells
from lightning_ensemble.data.sources.table.parsed_table import ParsedTable, ReadOptions
from lightning_ensemble.serialization.schemas import define_schema
from lightning_ensemble.utilities.errors import UnsupportedSetupError, emit_warning

Kind = Literal["number", "date", "time", "category", "text"]

# A column with at most this many unique numbers and some other values, such as 1, 2 and "3+", is categorical.
_MAX_CODES = 10
# The maximum fraction of invalid cells in a numeric, date or time column. An error then names the first.
_MAX_INVALID_FRACTION = 0.1
# A word such as "refused" is a missing-value marker if it repeats, and the column has only a few such words.
_MIN_MARKER_COUNT, _MAX_MARKERS = 3, 5
# More unique suffixes than this indicate codes, such as seats 12A to 12F, and not measurements.
_MAX_UNITS = 3
_MAGNITUDES = frozenset({"k", "m", "b", "bn", "mn", "mio", "mio."})
# Laboratory flags for high and low values.
_FLAGS = frozenset({"h", "l", "hh", "ll"})
_MATCHERS: dict[Kind, Callable[[str], bool]] = {"date": cells.is_date, "time": cells.is_time, "number": cells.is_number}
_SAVED_OPTIONS = ("missing", "percent", "below_limit", "utc_offset")
_SENTINELS = (99, 999, 9999, 99999)
_MICROSECONDS_PER_HOUR = 3600e6


@define_schema(
    "name",
    "kind",
    "categories",
    "decimal",
    "unit",
    "markers",
    "day_first",
    "first_year",
    "extent",
    "options",
    index="position",
)
@dataclass
class Column:
    """An input column and its format in the training file. It is saved with the model.

    Attributes:
        categories: The category keys. A key's index is its code.
        unit: The unit or currency of its numbers, if they have one.
        markers: The column's missing-value markers, in addition to the defaults.
        first_year: The start of the 100-year range of two-digit years.
        extent: The minimum and maximum training values.
        options: The training run's `ReadOptions` that are named in `_SAVED_OPTIONS`.
    """

    name: str
    index: int
    kind: Kind
    categories: list[str] = field(default_factory=list)
    decimal: str | None = None
    unit: str = ""
    markers: list[str] = field(default_factory=list)
    day_first: bool | None = None
    first_year: int | None = None
    extent: tuple[float, float] | None = None
    options: dict[str, Any] = field(default_factory=dict)


def infer_kind(column: Cells, missing: Sequence[str] = ()) -> Kind:
    """Infer a column's type by majority, so that its invalid cells are reported instead of making it categorical."""
    if not cells.is_text(column):
        if pa.types.is_temporal(column.type):
            return "time" if pa.types.is_time(column.type) else "date"
        return "category" if pa.types.is_boolean(column.type) else "number"
    sample = cells.sample_cells(column)
    if _has_padded_codes(sample):
        return "category"
    if sample and pc.all(cells.match_plain_numbers(pa.array(sample), ".,")).as_py():
        return "number"
    counts = _drop_missing(Counter(sample), missing)
    for kind, matches in _MATCHERS.items():
        invalid_cells = {cell for cell in counts if not matches(cell)}
        values = counts.keys() - invalid_cells
        invalid_count = sum(counts[cell] for cell in invalid_cells - _select_marker_candidates(invalid_cells))
        is_majority = len(values) > _MAX_CODES and invalid_count <= _MAX_INVALID_FRACTION * sum(counts.values())
        if values and (not invalid_cells or is_majority) and (kind != "number" or _is_quantity(values)):
            return kind
    return "category"


def _drop_missing(counts: dict[str, int], markers: Sequence[str]) -> dict[str, int]:
    keys = cells.MISSING | set(map(cells.make_category_key, markers))
    get_key = cells.make_category_key if markers else cells.fold_text
    return {cell: count for cell, count in counts.items() if get_key(cell) not in keys}


def _has_padded_codes(sample: Sequence[str]) -> bool:
    """Return whether `sample` has fixed-width codes with leading zeros, such as postal codes."""
    has_one_length = len(set(map(len, sample))) == 1 and all(map(str.isdecimal, sample))
    return has_one_length and any(cell[0] == "0" and len(cell) > 2 for cell in sample)


def _is_quantity(values: set[str]) -> bool:
    spellings = list(filter(None, map(cells.parse_number, values)))
    units = {spelling.unit.casefold() for spelling in spellings} - {""}
    has_few_values = len(values) <= _MAX_CODES
    if has_few_values and (len(units) > 1 or any(spelling.bound for spelling in spellings)):
        return False
    return len(units) <= _MAX_UNITS


def _select_marker_candidates(invalid_cells: Iterable[str]) -> set[str]:
    """Return the cells that have no digit, unless they are too many to be missing-value markers."""
    words = {cell for cell in invalid_cells if not any(map(str.isdigit, cell))}
    return words if len(words) <= _MAX_MARKERS else set()


class ColumnReader:
    """Parses the columns of one table. An ambiguous decimal separator is inferred from the other columns.

    Args:
        numeric_indices: The indices of the numeric columns.
        is_training: Whether this is the training file. If so, each `Column` records its format.
        training_separator: The separator of the training file, if this is another file.
    """

    def __init__(
        self,
        table: ParsedTable,
        options: ReadOptions,
        numeric_indices: Sequence[int],
        is_training: bool,
        training_separator: str | None = None,
    ) -> None:
        self.table, self.options, self.is_training = table, options, is_training
        self.has_training_separator = training_separator in (None, table.separator)
        self.detected_decimals = {index: _detect_column_decimal(table.columns[index]) for index in numeric_indices}
        decimals = {detected for detected, _ in self.detected_decimals.values()} - {None}
        self.decimal = options.decimal or (decimals.pop() if len(decimals) == 1 else None)
        # Messages for the data summary, by column name.
        self.messages: dict[str, list[str]] = defaultdict(list)

    def read_values(self, column: Column, index: int) -> Floats:
        """Parse the cells at `index` as numbers, days since 1970 or hours, with NaN for a missing value."""
        if self.is_training:
            column.options = {name: getattr(self.options, name) for name in _SAVED_OPTIONS}
        text = self.table.columns[index]
        if not cells.is_text(text) and infer_kind(text) == column.kind:
            values = _convert_typed_values(text)
        else:
            text = cells.as_text(text)
            if markers := [*self.options.missing, *column.markers]:
                text = pc.if_else(pc.is_in(text, pa.array(markers)), "", text)
            parse_cells = self._parse_numbers if column.kind == "number" else self._parse_dates
            values = parse_cells(column, index, text)
            values[np.isinf(values)] = np.nan
            self._check_invalid_cells(column, index, text.filter(pa.array(np.isnan(values))))
        is_bound = match_cells(text, "^[<>≤≥\uff1c\uff1e]")
        tolerance = 1e-7 if text.type == pa.float32() else 1e-15
        for marker in {*self.options.missing, *column.options.get("missing", ())}:
            if (value := _parse_marker(marker, column)) is not None:
                values[np.isclose(values, value, rtol=tolerance, atol=0) & ~is_bound] = np.nan
        if column.kind != "number" or np.isnan(values).all():
            return values
        if bound_count := int((is_bound & ~np.isnan(values)).sum()):
            self._convert_bounds(column, index, values, bound_count)
        if column.unit == "%" or not self.is_training:
            self._convert_percentages(column, index, values)
        self._check_extent(column, values)
        return values

    def _make_error(self, index: int, selection: str | Mask, problem: str) -> UnsupportedSetupError:
        return UnsupportedSetupError(f"{self.table.describe_cell(index, selection)}, {problem}")

    def _require_option(self, name: str, column: Column, index: int, is_ambiguous: Mask, problem: str) -> Any:
        """Return `data.NAME` of this command or of the training run. If neither set it, raise for the first cell."""
        for value in (getattr(self.options, name), column.options.get(name)):
            if value is not None:
                return value
        raise self._make_error(index, is_ambiguous, problem)

    def _convert_bounds(self, column: Column, index: int, values: Floats, bound_count: int) -> None:
        factor = 1
        if (is_below := match_cells(self.table.columns[index], "^[<≤\uff1c]") & (values > 0)).any():
            problem = "which is a limit. Set `data.below_limit` to 0.5 for half of it, 1 for the limit, or 0."
            factor = self._require_option("below_limit", column, index, is_below, problem)
            values[is_below] *= factor
        message = f"{format_count(bound_count, 'limit')}: <x is read as {factor:g} times x, and >x as x"
        self.messages[column.name].append(message)

    def _convert_percentages(self, column: Column, index: int, values: Floats) -> None:
        """Convert the cells that have a percent sign where the training column has none, or the reverse."""
        has_sign = match_cells(self.table.columns[index], "[%\uff05]")
        if not (is_other := (has_sign != (column.unit == "%")) & (np.abs(values) > 0)).any():
            return
        problem = (
            "which has numbers with and without a percent sign, here or in the training file. Set "
            "`data.percent=fraction` if 37% is written as 0.37, as in a workbook, or `data.percent=points` if as 37."
        )
        scale = self._require_option("percent", column, index, is_other, problem)
        if scale == "by_range":
            # Only runs of format 2 have this value, which keeps their predictions.
            is_varied = self.table.separator is None or len(np.unique(values[~np.isnan(values)])) > _MAX_CODES
            scale = "fraction" if is_varied and np.nanmax(np.abs(values)) <= 2 and not has_sign.any() else "points"
        if scale == "fraction":
            values[is_other] = values[is_other] * 100 if column.unit == "%" else values[is_other] / 100

    def _check_extent(self, column: Column, values: Floats) -> None:
        for extreme in (np.nanmin(values), np.nanmax(values)):
            others = values[(values != extreme) & ~np.isnan(values)] if abs(extreme) in _SENTINELS else values[:0]
            if len(others) and np.abs(others - extreme).min() > 2 * np.ptp(others) > 0:
                advice = f"If it means no value, set `data.missing=[{extreme:g}]`."
                self.table.messages.append(f"The column {column.name!r} has {extreme:g}, far from its others. {advice}")
        if self.is_training:
            column.extent = float(np.nanmin(values)), float(np.nanmax(values))
        elif column.extent is not None:
            (low, high), median = column.extent, float(np.nanmedian(values))
            if high > low and not low - (high - low) <= median <= high + (high - low):
                emit_warning(
                    f"The column {column.name!r} of {self.table.path} is around {median:g}, but the model learned from "
                    f"{low:g} to {high:g}. Check its unit."
                )

    def _parse_numbers(self, column: Column, index: int, text: Cells) -> Floats:
        detected, ambiguous_cell = self.detected_decimals.get(index) or _detect_column_decimal(text)
        decimal = detected or self.decimal or (column.decimal if self.has_training_separator else None)
        # In comma-separated files and typed formats, a period is the decimal separator.
        if decimal is None and ambiguous_cell and ("," in ambiguous_cell or self.table.separator not in (",", None)):
            problem = "which may have a decimal or a thousands separator. Set `data.decimal` to , or ."
            raise self._make_error(index, ambiguous_cell, problem)
        values, units = cells.read_numbers(text, decimal or ".")
        flags = _FLAGS if "" in units or not (self.is_training or column.unit) else set()
        unit_names = sorted(units.keys() - {"", *flags})
        if self.is_training:
            column.decimal = decimal or ("." if ambiguous_cell else None)
            column.unit = unit_names[0] if unit_names else ""
        other = [unit for unit in unit_names if column.unit not in ("", unit) or ("" in units and unit in _MAGNITUDES)]
        if other:
            example = repr(units.get(column.unit) or column.unit) if column.unit != other[0] else repr(units[""])
            problem = f"which is not in the unit of {example}. Use one unit, or set `data.ignore=[{column.name}]`."
            raise self._make_error(index, units[other[0]], problem)
        if ambiguous_cell and not detected and (decimal or ".") not in ambiguous_cell:
            self.messages[column.name].append(f"{ambiguous_cell} is read with a thousands separator")
        if unit_names:
            self.messages[column.name].append(f"in {unit_names[0]}")
        return values

    def _get_utc_offsets(self, column: Column, index: int, text: Cells) -> dict[str, float]:
        """Return the offset of each ambiguous time zone in `text`."""
        offsets: dict[str, float] = {}
        for zone in cells.AMBIGUOUS_ZONES:
            if (has_zone := match_cells(text, rf"(?i)\d[ .apm]*{zone}$")).any():
                problem = "whose time zone is ambiguous. Set `data.utc_offset` to its hours, such as 5.5 or -6."
                offset = self._require_option("utc_offset", column, index, has_zone, problem)
                # Runs of formats 1 and 2 have an offset for each zone.
                if offsets and not isinstance(offset, dict):
                    raise self._make_error(index, has_zone, "which also has IST. Write UTC offsets, such as -06:00.")
                offsets[zone] = offset[zone] if isinstance(offset, dict) else offset
        return offsets

    def _parse_dates(self, column: Column, index: int, text: Cells) -> Floats:
        """Parse a date column as days, or a time column as hours."""
        # Arrow parses ISO dates much faster, and raises if any cell has another format.
        for zone in (None, "UTC") if column.kind == "date" else ():
            with suppress(pa.ArrowInvalid):
                return _convert_typed_values(pc.if_else(pc.equal(text, ""), None, text).cast(pa.timestamp("us", zone)))
        offsets = self._get_utc_offsets(column, index, text)
        if column.kind == "time":
            return cells.map_cells(text, lambda cell: cells.parse_hours(cell, offsets.get(cell[-3:].lower(), 0)))
        proven_order, ambiguous_cell, inferred_first_year = cells.inspect_dates(cells.iter_cells(pc.unique(text)))
        orders = (self.options.day_first, proven_order, column.day_first)
        day_first = next((order for order in orders if order is not None), None)
        if day_first is None and ambiguous_cell:
            problem = "which may have the day or the month first. Set `data.day_first` to true or false."
            raise self._make_error(index, ambiguous_cell, problem)
        first_year = column.first_year or inferred_first_year
        if self.is_training:
            # Periods imply day-first order, which does not carry over to a later file with slashes.
            has_dots = "." in (ambiguous_cell or "")[:3] and self.options.day_first is None
            column.day_first = None if has_dots and day_first else day_first
            column.first_year = first_year
        if ambiguous_cell:
            self.messages[column.name].append("day first" if day_first else "month first")
        if inferred_first_year and first_year:
            self.messages[column.name].append(f"years from {first_year} to {first_year + 99}")
        settings = bool(day_first), first_year or 0
        return cells.map_cells(text, lambda cell: cells.parse_days(cell, *settings, offsets.get(cell[-3:].lower(), 0)))

    def _check_invalid_cells(self, column: Column, index: int, unparsed_cells: Cells) -> None:
        """Raise for a cell that is no missing-value marker. In the training file, repeated words become markers."""
        counts = _drop_missing(cells.count_cells(unparsed_cells), [*self.options.missing, *column.markers])
        if self.is_training:
            words = [word for word in sorted(_select_marker_candidates(counts)) if counts[word] >= _MIN_MARKER_COUNT]
            column.markers = [*self.options.missing, *words]
            for word in words:
                message = f"{word!r} is read as missing ({format_count(counts.pop(word), 'cell')})"
                self.messages[column.name].append(message)
        if counts:
            keys = "`data.categorical` or `data.ignore`" if self.is_training else "`data.ignore`"
            advice = f"Correct that cell, list it in `data.missing`, or list the column in {keys}."
            raise self._make_error(index, next(iter(counts)), f"which holds {column.kind}s. {advice}")


def _parse_marker(marker: str, column: Column) -> float | None:
    """Return the value that an entry of `data.missing` has in `column`. One with a unit or a bound has none."""
    if column.kind != "number":
        return cells.parse_hours(marker) if column.kind == "time" else cells.parse_days(marker, bool(column.day_first))
    if (spelling := cells.parse_number(marker)) is None or spelling.bound or spelling.unit:
        return None
    return spelling.to_float((column.decimal or ",") if "," in marker else ".")


def _detect_column_decimal(column: Cells) -> tuple[str | None, str | None]:
    if not cells.is_text(column):
        return None, None
    # The first cells nearly always determine the decimal separator.
    detected, ambiguous_cell = cells.detect_decimal(column[:200].to_pylist())
    if detected is not None:
        return detected, ambiguous_cell
    has_mark = pc.or_(pc.match_substring(column, "."), pc.match_substring(column, ","))
    return cells.detect_decimal(cells.iter_cells(pc.unique(column.filter(has_mark))))


def _convert_typed_values(stored: Cells) -> Floats:
    divisor = 1.0
    if pa.types.is_time(stored.type):
        stored = stored.cast(pa.time64("us"), safe=False).cast(pa.int64())
        divisor = _MICROSECONDS_PER_HOUR
    elif pa.types.is_temporal(stored.type):
        stored = stored.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
        divisor = 24 * _MICROSECONDS_PER_HOUR
    elif pa.types.is_decimal(stored.type):
        # Arrow's own cast of a decimal does not give the nearest float.
        stored = stored.cast(pa.string())
    values = stored.cast(pa.float64(), safe=False).to_numpy() / divisor
    return np.where(np.isinf(values), np.nan, values)
