"""Parsing of cells as text, numbers, dates and times. A column is an Arrow array: text, or typed if from Parquet."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser
from numpy.typing import NDArray

type Cells = pa.ChunkedArray
Mask = NDArray[np.bool_]
Floats = NDArray[np.float64]

_SPREADSHEET_ERRORS = "#n/a #div/0! #value! #ref! #name? #num! #null! #nv #wert! #zahl! #valeur! #¡valor! #n/d"
# Missing-value markers in any column.
BLANK = frozenset({"", "?", "na", "n/a", "nan", "null", "<na>", *_SPREADSHEET_ERRORS.split()})
# Markers in numeric and date columns only. Elsewhere, "none" or "unknown" is an ordinary category.
_NUMERIC_MISSING = (
    "- -- --- . \u2013 \u2014 none missing unknown nat n.a. n.a n.d. n.d nd k.a. tbd inf -inf infinity -infinity"
)
MISSING = BLANK | frozenset(_NUMERIC_MISSING.split())
# Spreadsheets export Boolean values in their locale's language.
_TRUE_VALUES = "x y t yes 1 1.0 true + wahr ja vrai oui verdadero sí vero waar \u2713"
_FALSE_VALUES = "n f no 0 0.0 false - falsch nein faux non falso onwaar nee"
TRUE_VALUES, FALSE_VALUES = frozenset(_TRUE_VALUES.split()), frozenset(_FALSE_VALUES.split())

# The sample size for type inference. Every cell is validated when the column is parsed.
_SAMPLE_SIZE = 2000
# A few megabytes of Python strings.
_CELLS_PER_CHUNK = 2**16

_SYMBOLS = "$¢£¤¥֏৳฿៛\u20a0-\u20c0"
_CURRENCY = rf"[A-Z]{{0,2}}[{_SYMBOLS}]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN|BRL|Rs\.?|kr\.?"
_NUMBER_PATTERN = re.compile(
    rf"""(?P<bound>[<>≤≥~≈]=?)?\s*
    (?P<before>[+-]?)\s*(?P<currency>{_CURRENCY})?\s*(?P<after>[+-]?)
    (?P<digits>(?:\d{{1,3}}(?:[\ '\u2019]\d{{3}})+(?:[.,]\d+)?|[\d.,]*\d\.?)(?:[eE][+-]?\d+)?)
    \s*(?P<unit>(?:[^\W\d_]|[%‰°/{_SYMBOLS}])(?:[^\W\d_]|[/.{_SYMBOLS}]){{0,11}}[23]?)?(?P<trailing>-?)""",
    re.VERBOSE,
)
_DIGITS = {
    ".": re.compile(r"((\d+|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?|\.\d+)([eE][+-]?\d+)?"),
    ",": re.compile(r"((\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?|,\d+)([eE][+-]?\d+)?"),
}
# Longer than any float literal, and short enough to bound the pattern's run time.
_MAX_NUMBER_LENGTH = 400

# The serial number of 1970-01-01 in a spreadsheet.
SPREADSHEET_1970 = 25_569
# India, Ireland and Israel use IST. China, Cuba and North America use CST.
AMBIGUOUS_ZONES = ("ist", "cst")

_UTC_OFFSETS = {"z": 0, "utc": 0, "gmt": 0, "bst": 1, "cet": 1, "cest": 2, "eet": 2, "eest": 3, "jst": 9}
_UTC_OFFSETS |= {"est": -5, "edt": -4, "cdt": -5, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7}
_TIME = re.compile(
    r"(?:(?P<days>\d+) days?,? )?"
    r"(?P<hour>\d{1,2})(?::(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:[.,]\d+)?))?|(?=\s*[ap]\.?m))"
    rf"\s*(?:(?P<half>[ap])\.?m\.?)?\s*(?P<zone>{'|'.join([*_UTC_OFFSETS, *AMBIGUOUS_ZONES])})?"
    r"\s*(?:(?P<sign>[+-])(?P<offset_hours>\d{1,2}):?(?P<offset_minutes>\d\d)?)?"
)
_DAY, _MONTH = r"\d\d?(?:st|nd|rd|th|\.)?", r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
# dateutil also accepts fragments such as "12" or "3-5", so it only gets cells with a month and a year.
_DATE = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    r"(?P<date>\d{4}[-/.]\d\d?[-/.]\d\d?|(?:19|20)\d\d[-/]\d\d|"
    r"(?:(?P<first>\d\d?)(?P<mark>[-/.])(?P<second>\d\d?)(?P=mark)|"
    rf"{_DAY}[- ]?{_MONTH}[- ,]*|{_MONTH}(?: {_DAY},? |[- ]))(?P<year>\d{{4}}|\d\d))"
    r"(?:(?:t|,? +)(?P<time>\d.*))?"
)
_EPOCH = datetime(1970, 1, 1)
# Two-digit years fall in the latest hundred years that start no later than this.
_MAX_FIRST_YEAR = 1990


def fold_text(cell: str) -> str:
    """Normalize the letter case, whitespace and Unicode form of `cell`."""
    return " ".join(unicodedata.normalize("NFKC", cell).casefold().split())


def normalize_name(name: str) -> str:
    """Normalize a column name, so that `patient_id` equals `Patient ID`."""
    return re.sub(r"[\s_.]", "", fold_text(name))


def is_missing(cell: str) -> bool:
    return fold_text(cell) in MISSING


def is_value(cell: str) -> bool:
    return is_number(cell) or is_date(cell) or is_time(cell)


def is_text(cells: Cells) -> bool:
    return pa.types.is_string(cells.type)


def as_text(cells: Cells) -> Cells:
    return (cells if is_text(cells) else cells.cast(pa.string())).fill_null("")


def strip_cells(cells: Cells) -> Cells:
    """Strip padding, and the single quotes that some programs put around every value."""
    cells = pc.utf8_trim(cells, " \t\r\n\0\u00a0\u200b\u3000")
    if pc.any(pc.starts_with(cells, "'")).as_py():
        return pc.replace_substring_regex(cells, r"^'(.*)'$", r"\1")
    return cells


def sample_cells(cells: Cells) -> list[str]:
    """Return a sample of evenly spaced, nonempty cells."""
    text = as_text(cells)
    nonempty = text.filter(pc.not_equal(text, ""))
    return nonempty.take(np.arange(0, len(nonempty), len(nonempty) // _SAMPLE_SIZE + 1)).to_pylist()


def iter_cells(cells: Cells | pa.Array) -> Iterator[str]:
    """Yield the cells as Python strings, converting one chunk at a time to limit memory use."""
    for start in range(0, len(cells), _CELLS_PER_CHUNK):
        yield from cells.slice(start, _CELLS_PER_CHUNK).to_pylist()


def factorize(cells: Cells) -> tuple[pa.Array, NDArray[np.int32]]:
    """Return the unique cells as text, and each row's index into them."""
    text = as_text(cells)
    spellings = pc.unique(text)
    return spellings, pc.index_in(text, spellings).to_numpy()


def count_cells(cells: Cells) -> dict[str, int]:
    """Return the count of each unique cell, in the order of first occurrence."""
    spellings, indices = factorize(cells)
    return dict(zip(iter_cells(spellings), np.bincount(indices).tolist(), strict=True))


def map_cells(cells: Cells, convert: Callable[[str], object], dtype: type = np.float64) -> NDArray[Any]:
    """Apply `convert` to each cell, with one call per unique value. With a float `dtype`, None becomes NaN."""
    spellings, indices = factorize(cells)
    return np.fromiter(map(convert, iter_cells(spellings)), dtype, len(spellings))[indices]


def match_cells(cells: Cells, pattern: str) -> Mask:
    """Return which cells contain the regular expression `pattern`. A typed column has no such cell."""
    return pc.match_substring_regex(cells, pattern).to_numpy() if is_text(cells) else np.zeros(len(cells), bool)


def are_two_letter_codes(spellings: pa.Array) -> bool:
    """Return whether the nonempty cells are several two-letter codes, among which NA is Namibia or North America."""
    codes = spellings.filter(pc.not_equal(spellings, ""))
    return len(codes) > 1 and pc.all(pc.match_substring_regex(codes, "^[A-Z]{2}$")).as_py()


class ParsedNumber(NamedTuple):
    """The components of a number. `bound` is the "<" of "<1.5". `unit` may also be a currency or a percent sign."""

    digits: str
    is_negative: bool
    bound: str
    unit: str

    def to_float(self, decimal: str) -> float | None:
        if not _DIGITS[decimal].fullmatch(self.digits):
            return None
        digits = self.digits.replace(",", "") if decimal == "." else self.digits.replace(".", "").replace(",", ".")
        return -float(digits) if self.is_negative else float(digits)


def parse_number(cell: str) -> ParsedNumber | None:
    if len(cell) > _MAX_NUMBER_LENGTH:
        return None
    text = unicodedata.normalize("NFKC", cell).replace("\u2212", "-")
    # Accounting formats write a negative number as (12) or as 12-.
    is_bracketed = text.startswith("(") and text.endswith(")")
    match = _NUMBER_PATTERN.fullmatch(text[1:-1].strip() if is_bracketed else text)
    if match is None:
        return None
    is_negative = is_bracketed or "-" in (match["before"], match["after"], match["trailing"])
    unit = (match["currency"] or "") + (match["unit"] or "")
    # Bank statements mark credits and debits.
    if unit in ("CR", "DR"):
        is_negative, unit = unit == "DR", ""
    return ParsedNumber(re.sub("[ '\u2019]", "", match["digits"]), is_negative, match["bound"] or "", unit)


def is_number(cell: str) -> bool:
    number = parse_number(cell)
    return number is not None and any(pattern.fullmatch(number.digits) for pattern in _DIGITS.values())


def match_plain_numbers(cells: Cells, decimal: str) -> Cells:
    """Return a mask of the cells that have only digits, a sign, the separator `decimal` and an exponent."""
    return pc.match_substring_regex(cells, rf"^[+-]?\d+([{decimal}]\d+)?([eE][+-]?\d+)?$")


def detect_decimal(cells: Iterable[str]) -> tuple[str | None, str | None]:
    """Return the decimal separator if a cell determines it, and any ambiguous cell such as "1,234"."""
    ambiguous_cell = None
    for cell in cells:
        if ("," in cell or "." in cell) and (number := parse_number(cell)):
            with_point, with_comma = number.to_float("."), number.to_float(",")
            if (with_point is None) != (with_comma is None):
                return "," if with_point is None else ".", ambiguous_cell
            if with_point != with_comma and (ambiguous_cell is None or ("," in cell and "," not in ambiguous_cell)):
                ambiguous_cell = cell
    return None, ambiguous_cell


def read_numbers(cells: Cells, decimal: str) -> tuple[Floats, dict[str, str]]:
    """Return the values, with NaN for nonnumeric cells, and an example cell for each unit."""
    plain = match_plain_numbers(cells, decimal)
    units = {"": cells[pc.index(plain, True).as_py()].as_py()} if pc.any(plain).as_py() else {}

    def convert(cell: str) -> float | None:
        number = parse_number(cell)
        value = None if number is None else number.to_float(decimal)
        if number is not None and value is not None:
            units.setdefault(number.unit.casefold(), cell)
        return value

    values, is_plain_row = np.empty(len(cells)), plain.to_numpy()
    digits = cells if is_plain_row.all() else cells.filter(plain)
    digits = digits if decimal == "." else pc.replace_substring(digits, ",", ".")
    values[is_plain_row] = digits.cast(pa.float64()).to_numpy()
    values[~is_plain_row] = map_cells(cells.filter(pc.invert(plain)), convert)
    return values, units


def make_category_key(cell: str, decimal: str = ".") -> str:
    """Return a key that ignores letter case, whitespace and number formatting. Saved runs store these keys."""
    # A longer number would lose digits.
    if len(cell) < 16 and cell[-1:].isdigit():
        number = parse_number(cell)
        is_bare = number is not None and not number.bound and number.unit in ("", "$", "€", "£", "¥")
        if number is not None and is_bare and (value := number.to_float(decimal)) is not None:
            return f"{value:.15g}"
    return fold_text(cell)


@lru_cache(2**17)
def parse_hours(cell: str, ambiguous_offset: float = 0) -> float | None:
    """Return a time of day in UTC, or a duration. `ambiguous_offset` is the UTC offset of `AMBIGUOUS_ZONES`."""
    if (match := _TIME.fullmatch(cell.lower())) is None:
        return None
    hour = int(match["hour"]) % 12 + 12 * (match["half"] == "p") if match["half"] else int(match["hour"])
    seconds = 3600 * hour + 60 * int(match["minute"] or 0) + float((match["second"] or "0").replace(",", "."))
    offset = _UTC_OFFSETS.get(match["zone"] or "utc", ambiguous_offset)
    if match["sign"]:
        offset = int(f"{match['sign']}1") * (int(match["offset_hours"]) + int(match["offset_minutes"] or 0) / 60)
    return (seconds - 3600 * offset) / 3600 + 24 * int(match["days"] or 0)


@lru_cache(2**17)
def _parse_date(date: str | tuple[int, int, int]) -> int | None:
    """Return the days since 1970 of a text or a (year, month, day), or None if there is no such date."""
    try:
        return ((parser.parse(date, default=_EPOCH) if isinstance(date, str) else datetime(*date)) - _EPOCH).days
    except ValueError:
        return None


def parse_days(cell: str, day_first: bool, first_year: int = 2000, ambiguous_offset: float = 0) -> float | None:
    """Return the days since 1970 in UTC. A two-digit year falls in the hundred years from `first_year`."""
    if (match := _DATE.fullmatch(cell.lower())) is None:
        # A spreadsheet shows a date as its five-digit serial number once the cell has lost its format.
        is_serial = re.fullmatch(r"\d{5}([.,]\d*)?", cell)
        return float(cell.replace(",", ".")) - SPREADSHEET_1970 if is_serial else None
    text = match["date"]
    if len(match["year"] or "") == 2:
        text = f"{text[:-2]}{first_year + (int(match['year']) - first_year) % 100:04}"
    # dateutil would swap the day and the month where the requested order is invalid.
    day, month = match.group("first", "second") if day_first else match.group("second", "first")
    days = _parse_date((int(text[-4:]), int(month), int(day)) if day else text)
    hours = parse_hours(match["time"], ambiguous_offset) if match["time"] else 0
    return None if days is None or hours is None else days + hours / 24


def is_time(cell: str) -> bool:
    return _TIME.fullmatch(cell.lower()) is not None


def is_date(cell: str) -> bool:
    return bool(_DATE.fullmatch(cell.lower())) and any(parse_days(cell, order) is not None for order in (True, False))


def inspect_dates(cells: Iterable[str]) -> tuple[bool | None, str | None, int | None]:
    """Return the `day_first` that `cells` prove, a cell that depends on it, and any two-digit years' `first_year`."""
    orders, years = set(), set()
    ambiguous_cell, has_dots = None, False
    for cell in cells:
        if (match := _DATE.fullmatch(cell.lower())) is None:
            continue
        if len(match["year"] or "") == 2:
            years.add(int(match["year"]))
        if match["first"] and (first := int(match["first"])) != (second := int(match["second"])):
            ambiguous_cell, has_dots = ambiguous_cell or cell, match["mark"] == "."
            if max(first, second) > 12:
                orders.add(first > 12)
    # Every country that writes dates with dots puts the day first.
    if has_dots and not orders:
        orders.add(True)
    day_first = orders.pop() if len(orders) == 1 else None
    return day_first, ambiguous_cell, _find_first_year(sorted(years)) if years else None


def _find_first_year(years: list[int]) -> int:
    """Start the century in the middle of the largest gap between the two-digit `years`, which keeps them in order."""
    gap, year = max((end - start, start) for start, end in zip(years, [*years[1:], years[0] + 100], strict=True))
    return _MAX_FIRST_YEAR - (_MAX_FIRST_YEAR - year - (gap + 1) // 2) % 100
