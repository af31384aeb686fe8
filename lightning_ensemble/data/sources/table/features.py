"""Conversion of the input columns to a matrix of numbers and category codes, and of that matrix to features."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lightning_ensemble.data.sources.splits import Keys, RowHasher, hash_bytes, quantize_values
from lightning_ensemble.data.sources.summary import format_count
from lightning_ensemble.data.sources.table import cells
from lightning_ensemble.data.sources.table.cells import Floats, Mask, is_value, make_category_key
from lightning_ensemble.data.sources.table.columns import Column, ColumnReader
from lightning_ensemble.data.sources.table.parsed_table import ParsedTable
from lightning_ensemble.utilities.errors import UnsupportedSetupError, emit_warning

# A reader, and the index of each input column in its table.
TableFile = tuple[ColumnReader, Sequence[int]]

UNKNOWN_CATEGORY = -1

_MAX_CATEGORIES = 200
_BOOLEAN_PAIRS = [pair.split("/") for pair in ("true/false", "yes/no", "1/0", "y/n", "t/f", "wahr/falsch", "vrai/faux")]
# A column with this many unknown values is expected to contain a known category too.
_MIN_UNKNOWN_ROWS = 20
# The maximum float32 rounding error, as a fraction of the column's spread.
_MAX_ROUNDING_ERROR = 1e-4
# The encoder multiplies by the inverse of a column's spread, which must also fit in float32.
_FLOAT32_RANGE = (1e-25, 1e25)
_MILLISECONDS_PER_DAY = 86_400_000
# More bins let a network split a column more precisely, until each bin has too few training rows.
_MAX_BINS, _MIN_ROWS_PER_BIN = 40, 4
# The squared distance between the encodings of a column's minimum and maximum, for any bin count.
_BIN_ENCODING_WEIGHT = 16
# A wide table gets fewer bins per column, so that the first layer stays small.
_MAX_ENCODED_FEATURES = 2048
# More rows than this do not change the quantile estimates.
_MAX_QUANTILE_ROWS = 100_000
# Z-scores are clamped, so that one outlier does not dominate a row's other features.
_MAX_Z_SCORE = 5.0


def read_texts(table: ParsedTable, indices: Sequence[int | None]) -> list[str]:
    """Return each row's cells in the columns at `indices`, joined by newlines."""
    columns = [cells.as_text(table.columns[index]).to_pylist() for index in indices if index is not None]
    return ["\n".join(filter(None, row)) for row in zip(*columns, strict=True)]


def _read_category_keys(
    reader: ColumnReader, index: int, column: Column | None = None
) -> tuple[list[str], NDArray[np.int32]]:
    """Return the category key of each unique cell ("" if missing), and each row's index into the keys."""
    spellings, rows = cells.factorize(reader.table.columns[index])
    decimal = reader.decimal or (column and column.decimal) or "."
    keys = [make_category_key(cell, decimal) for cell in cells.iter_cells(spellings)]
    markers = [*reader.options.missing, *(column.markers if column else ())]
    blank_keys = cells.BLANK | set(map(make_category_key, markers))
    if (column and "na" in column.categories) or cells.are_two_letter_codes(spellings):
        blank_keys -= {"na"}
    # A trailing period does not create a new category.
    known_keys = set(column.categories if column else keys)
    aliases = {f"{key}.": key for key in known_keys if key and not (column and f"{key}." in known_keys)}
    return ["" if key in blank_keys else aliases.get(key, key) for key in keys], rows


def _select_top_categories(keys: Sequence[str], rows: NDArray[np.int32]) -> list[str]:
    counts: Counter[str] = Counter()
    for key, count in zip(keys, np.bincount(rows, minlength=len(keys)).tolist(), strict=True):
        counts[key] += count
    common = sorted((key for key in counts if key and counts[key]), key=lambda key: (-counts[key], key))
    return sorted(common[:_MAX_CATEGORIES])


def _encode_categories(keys: Sequence[str], rows: NDArray[np.int32], categories: Sequence[str]) -> NDArray[np.float32]:
    codes = {key: code for code, key in enumerate(categories)}
    return np.array([codes.get(key, UNKNOWN_CATEGORY) for key in keys], np.float32)[rows]


def _align_boolean_keys(keys: list[str], column: Column) -> list[str]:
    """Map Boolean `keys`, such as 1 and 0 or true and false, to the pair that the training column has."""
    training_keys = next((pair for pair in _BOOLEAN_PAIRS if set(column.categories) == set(pair)), None)
    new_keys = next((pair for pair in _BOOLEAN_PAIRS if set(keys) <= {*pair, ""}), None)
    renamed = dict(zip(new_keys, training_keys, strict=True)) if training_keys and new_keys else {}
    return [renamed.get(key, key) for key in keys]


def encode_new_categories(reader: ColumnReader, column: Column, index: int) -> tuple[NDArray[np.float32], Mask]:
    """Return the codes, and a mask of the rows with a value. Raise if the whole column has another format."""
    keys, rows = _read_category_keys(reader, index, column)
    codes = _encode_categories(_align_boolean_keys(keys, column), rows, column.categories)
    has_value = np.array([bool(key) for key in keys])[rows]
    is_new = has_value & (codes == UNKNOWN_CATEGORY)
    if not is_new.any():
        return codes, has_value
    location = reader.table.describe_cell(index, is_new)
    new_keys = set(keys) - {""}
    has_other_form = set(map(is_value, new_keys)).isdisjoint(map(is_value, column.categories))
    is_long = is_new.sum() >= _MIN_UNKNOWN_ROWS and len(new_keys) > 1 and len(column.categories) <= 10
    if (is_new == has_value).all() and column.categories and (has_other_form or is_long):
        raise UnsupportedSetupError(
            f"{location}, and none of its values is among the training file's, such as {column.categories[0]!r}. "
            f"Write them in the same way, or set `data.ignore=[{column.name}]` to do without the column."
        )
    emit_warning(f"{location}. The model does not know the category of {format_count(int(is_new.sum()), 'row')} there.")
    return codes, has_value


def _fits_float32(values: Floats) -> bool:
    known = values[~np.isnan(values)]
    largest = np.abs(known).max(initial=0)
    if largest == 0:
        return True
    if not _FLOAT32_RANGE[0] < largest < _FLOAT32_RANGE[1]:
        return False
    spread = np.subtract(*np.quantile(known, [0.75, 0.25])) or known.std() or largest
    return bool(np.abs(known - known.astype(np.float32)).max() <= _MAX_ROUNDING_ERROR * spread)


def _make_sort_key(name: str) -> str:
    """Return a natural sort key, so that x2 precedes x10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), cells.normalize_name(name))


def _hash_values(values: Floats, column: Column) -> Keys:
    # Hash dates by their spreadsheet serial number, so that a file which shows those numbers has the same split.
    shifted = values + (cells.SPREADSHEET_1970 if column.kind == "date" else 0.0)
    if column.kind != "number":
        # Each format of a timestamp has a different rounding error.
        shifted = (shifted * _MILLISECONDS_PER_DAY).round() / _MILLISECONDS_PER_DAY
    return np.where(np.isnan(shifted), np.nan, shifted).view(np.uint64)


class InputReader:
    """Reads and hashes the input columns of the training file, followed by those of any test file."""

    def __init__(self, columns: Sequence[Column], table_files: Sequence[TableFile]) -> None:
        self.columns, self.table_files = columns, table_files
        self.training_reader = table_files[0][0]
        self.row_hasher = RowHasher(sum(len(reader.table) for reader, _ in table_files), columns[0].kind == "text")
        self._numbers: dict[int, NDArray[np.floating]] = {}
        # Sort the columns by name, so that their order in the file changes neither the split nor the model.
        self.order = sorted(range(len(columns)), key=lambda index: _make_sort_key(columns[index].name))
        read_methods = {"category": self._read_categories, "text": self._read_texts}
        for index in self.order:
            read_methods.get(columns[index].kind, self._read_values)(index, columns[index])
        self.is_double = any(values.dtype == np.float64 for values in self._numbers.values())

    def _read_values(self, index: int, column: Column) -> None:
        values = np.concatenate([reader.read_values(column, indices[index]) for reader, indices in self.table_files])
        if missing_count := int(np.isnan(values).sum()):
            self.training_reader.messages[column.name].insert(0, f"{missing_count:,} missing")
        self._numbers[index] = values.astype(np.float32) if _fits_float32(values) else values
        self.row_hasher.add_column(_hash_values(values, column), quantize_values(values))

    def _read_texts(self, index: int, column: Column) -> None:
        """Hash a text column for duplicate detection, ignoring letter case and whitespace."""
        keys = [
            cells.map_cells(reader.table.columns[indices[index]], _hash_text, np.uint64)
            for reader, indices in self.table_files
        ]
        self.row_hasher.add_column(np.concatenate(keys))

    def _read_categories(self, index: int, column: Column) -> None:
        file_hashes = []
        for reader, indices in self.table_files:
            keys, rows = _read_category_keys(reader, indices[index])
            if reader.is_training:
                column.decimal = reader.decimal
                column.categories = _select_top_categories(keys, rows)
                column.markers = list(reader.options.missing)
                reader.messages[column.name].append(format_count(len(set(keys) - {""}), "value"))
            hashes = [hash_bytes(key.encode()) for key in _align_boolean_keys(keys, column)]
            file_hashes.append(np.array(hashes, np.uint64)[rows])
        self.row_hasher.add_column(np.concatenate(file_hashes))

    def build_matrix(self, train_rows: NDArray[np.intp]) -> NDArray[np.floating]:
        """Return `(rows, columns)` values: numbers or NaN, days, hours, and codes of the categories in `train_rows`."""
        values = np.empty((len(self.row_hasher.keys), len(self.columns)), np.float64 if self.is_double else np.float32)
        (_, train_indices), *test_files = self.table_files
        for index, column in enumerate(self.columns):
            if column.kind != "category":
                values[:, index] = self._numbers.pop(index)
                continue
            keys, rows = _read_category_keys(self.training_reader, train_indices[index])
            column.categories = _select_top_categories(keys, rows[train_rows])
            test_codes = [encode_new_categories(reader, column, indices[index])[0] for reader, indices in test_files]
            values[:, index] = np.concatenate([_encode_categories(keys, rows, column.categories), *test_codes])
        return values


def _hash_text(text: str) -> int:
    return hash_bytes(cells.fold_text(text).encode())


def _compute_bin_edges(values: Tensor, bins: int) -> list[float]:
    """Return quantile bin edges. Edges lost to ties, as in a sparse column, are reassigned to the other values."""

    def compute_quantiles(sample: Tensor, count: int) -> Tensor:
        return sample.quantile(torch.linspace(0, 1, count + 1).double(), interpolation="nearest").unique()

    if bins <= 1:
        return []
    edges = compute_quantiles(values, bins)
    others = values[~torch.isin(values, edges)]
    if (spare_count := min(bins + 1 - len(edges), len(others) // _MIN_ROWS_PER_BIN)) > 1:
        edges = torch.cat([edges, compute_quantiles(others, spare_count - 1)]).unique()
    return edges.tolist()


class TableEncoder(nn.Module):
    """Encodes each number as a z-score and as piecewise linear quantile bins, which let a network split a column
    as a tree does. Missing numbers get the median and an indicator. Categories are one-hot, and unknown ones zero.

    Every output is `clamp((values[source] - offset) * slope, low, high)` or a comparison, so the module exports.
    """

    fill: Tensor
    # The input column of each linear function in `lines`. The buffer names are state dict keys.
    sources: Tensor
    lines: Tensor
    coded: Tensor
    codes: Tensor
    flagged: Tensor

    def __init__(self, state: dict[str, Tensor]) -> None:
        super().__init__()
        for name, tensor in state.items():
            self.register_buffer(name, tensor)

    @classmethod
    def fit(cls, values: Tensor, train_rows: Tensor, category_counts: Mapping[int, int | None]) -> Self:
        """Fit on the training rows, in the precision of `values`.

        `category_counts` has each column in the order of the outputs, with None for a numeric one.
        """
        values = values[train_rows[:: len(train_rows) // _MAX_QUANTILE_ROWS + 1]]
        # Per column, since `nanmedian` copies its input.
        fill = torch.stack([column_values.nanmedian() for column_values in values.unbind(1)]).nan_to_num()
        numeric = [column for column, count in category_counts.items() if count is None]
        bins = min(_MAX_BINS, _MAX_ENCODED_FEATURES // max(1, len(numeric)), len(values) // _MIN_ROWS_PER_BIN)
        bound = min(1.0, _BIN_ENCODING_WEIGHT / max(1, bins)) ** 0.5 / 2
        sources: list[int] = []
        lines = []
        for column in numeric:
            filled = values[:, column].double().nan_to_num(float(fill[column]))
            edges = _compute_bin_edges(filled, bins)
            std = float(filled.std(correction=0))
            lines.append((float(filled.mean()), 1 / std if std else 0.0, -_MAX_Z_SCORE, _MAX_Z_SCORE))
            lines += [((low + high) / 2, 2 * bound / (high - low), -bound, bound) for low, high in pairwise(edges)]
            sources += [column] * (len(lines) - len(sources))
        pairs = [(column, code) for column, count in category_counts.items() for code in range(count or 0)]
        coded, codes = torch.tensor(pairs, dtype=torch.long).view(-1, 2).T.contiguous()
        flagged = [column for column in numeric if values[:, column].isnan().any()]
        state = {
            "fill": fill,
            "sources": torch.tensor(sources, dtype=torch.long),
            "lines": torch.tensor(lines, dtype=values.dtype).view(-1, 4).T.contiguous(),
            "coded": coded,
            "codes": codes.to(values.dtype),
            "flagged": torch.tensor(flagged, dtype=torch.long),
        }
        return cls(state)

    @property
    def columns(self) -> list[int]:
        """The input column index of each output feature."""
        return torch.cat([self.sources, self.coded, self.flagged]).tolist()

    def forward(self, values: Tensor) -> Tensor:
        is_missing = values.isnan()
        offset, slope, low, high = self.lines.unbind()
        imputed = torch.where(is_missing, self.fill, values).index_select(1, self.sources)
        blocks = [
            ((imputed - offset) * slope).clamp(low, high),
            (values.index_select(1, self.coded) == self.codes).to(values.dtype),
            is_missing.to(values.dtype).index_select(1, self.flagged),
        ]
        return torch.cat([block for block in blocks if block.shape[1]], 1).float()
