"""Reading of a table's labels: one class per row, delimited labels in one column, or one binary column per label."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import numpy as np
from numpy.typing import NDArray

from lightning_ensemble.data.sources.splits import Labels
from lightning_ensemble.data.sources.summary import format_count
from lightning_ensemble.data.sources.table import cells
from lightning_ensemble.data.sources.table.cells import Mask
from lightning_ensemble.data.sources.table.parsed_table import MAX_CELLS, MAX_COLUMNS, LayoutHints, ParsedTable
from lightning_ensemble.tasks import IGNORED
from lightning_ensemble.utilities.errors import UnsupportedSetupError

NO_LABEL = -1

_SEPARATORS = ("|", ";", "\n", ",")
# Case-sensitive, since "Na" is sodium.
_BLANK_SPELLINGS = frozenset({"", "?", "NA", "na", "N/A", "n/a", "NaN", "nan", "NULL", "null", "Null", "<NA>", "--"})
_WHOLE_NUMBER = re.compile(r"\+?(-?\d+)[.,]0+|\+(\d+)")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?")
_DECIMAL = re.compile(r"-?\d+(,\d+)?")
# A list as pandas or JSON writes it.
_LIST = re.compile(r"\[(.*)\]|\{(.*)\}", re.DOTALL)
# With more unique labels than this, each needs several rows. Otherwise the column holds measurements or names.
_MAX_SMALL_TABLE_CLASSES = 20
# With more empty cells per explicit negative than this, the empty cells may be negatives too.
_MAX_EMPTY_PER_NEGATIVE = 20


def _strip_zero_fraction(text: str) -> str:
    """Convert 1.0 to 1, since pandas writes nullable integers as floats. 1.10 and 010 are unchanged."""
    return (whole[1] or whole[2]) if (whole := _WHOLE_NUMBER.fullmatch(text)) else text


@dataclass(frozen=True)
class LabelNormalizer:
    """Maps cells to class keys, and detects missing labels. With `is_exact`, each spelling is a separate class."""

    is_exact: bool
    missing: frozenset[str]

    def make_key(self, cell: str, has_plus: bool) -> str:
        """Return the class key of `cell`, or "" for a missing label. "-" is a class only if the column has "+"."""
        if _strip_zero_fraction(cell) in map(_strip_zero_fraction, self.missing):
            return ""
        if self.is_exact:
            return unicodedata.normalize("NFC", cell)
        is_error = cell.startswith("#") and cells.fold_text(cell) in cells.BLANK
        if cell in _BLANK_SPELLINGS or is_error or (cell == "-" and not has_plus):
            return ""
        text = _strip_zero_fraction(cells.fold_text(cell))
        return text.removesuffix(".") or text

    def make_keys(self, spellings: list[str]) -> list[str]:
        has_plus = "+" in spellings
        return [self.make_key(cell, has_plus) for cell in spellings]


def _make_class_sort_key(key: str) -> tuple[bool, float, str]:
    is_number = bool(_NUMBER.fullmatch(key))
    return not is_number, float(key.replace(",", ".")) if is_number else 0, key


def split_labels(cell: str, separators: Sequence[str]) -> list[str]:
    """Return the labels in `cell`, without brackets or quotes. A separator in parentheses is part of a name."""
    if listed := _LIST.fullmatch(cell):
        content = listed[1] or listed[2] or ""
        if quoted := re.findall(r"'([^']*)'|\"([^\"]*)\"", content):
            return [single or double for single, double in quoted]
        cell = content
    pieces = re.split(rf"(?:{'|'.join(map(re.escape, separators))})(?![^()]{{0,200}}\))", cell)
    return [label for piece in pieces if (label := piece.strip())]


def _is_label_separator(spellings: Sequence[str], separator: str) -> bool:
    """Return whether the cells combine labels in varying ways. "Shoes, men" and "Home|Knives" are single classes."""
    sets = [frozenset(map(cells.fold_text, split_labels(cell, [separator]))) for cell in spellings]
    unique_sets = set(sets) - {frozenset()}
    label_counts = Counter(label for labels in unique_sets for label in labels)
    joined = [labels for labels in unique_sets if len(labels) > 1]
    recombined = sum(all(label_counts[label] > 1 for label in labels) for labels in joined)
    return len({len(labels) for labels in unique_sets}) > 1 and 2 * recombined > len(joined)


def _detect_separators(spellings: Sequence[str], is_multilabel: bool) -> list[str]:
    """Return the label separators of a column with these unique `spellings`, or none if each cell is one class."""
    if not is_multilabel and all(_DECIMAL.fullmatch(cell) for cell in spellings if not cells.is_missing(cell)):
        return []
    present = [separator for separator in _SEPARATORS if any(separator in cell for cell in spellings)]
    are_lists = all(_LIST.fullmatch(cell) for cell in spellings if cell)
    candidates = [",", *present] if are_lists else present
    primary = next((separator for separator in candidates if _is_label_separator(spellings, separator)), None)
    if primary is None:
        if not is_multilabel:
            return []
        primary = (present or [" " if _is_label_separator(spellings, " ") else "|"])[0]
    names = {cells.fold_text(label): label for cell in spellings for label in split_labels(cell, [primary])}

    def joins_known_labels(separator: str) -> bool:
        joined = [labels for name in names.values() if len(labels := split_labels(name, [separator])) > 1]
        return 2 * sum(all(cells.fold_text(label) in names for label in labels) for labels in joined) > len(joined)

    return [primary, *filter(joins_known_labels, _SEPARATORS)]


def _check_class_count(name: str, counts: dict[str, Counter[str]]) -> None:
    row_count = sum(spelling_counts.total() for spelling_counts in counts.values())
    fractions = [key for key in counts if (match := _NUMBER.fullmatch(key)) and match[1]]
    are_measurements = len(fractions) > max(_MAX_SMALL_TABLE_CLASSES, row_count / 20)
    if are_measurements or len(counts) > max(_MAX_SMALL_TABLE_CLASSES, row_count / 3):
        raise UnsupportedSetupError(
            f"The column {name!r} has {len(counts)} different values in {row_count} rows, so it does not hold classes. "
            "Name the label column with `data.target`."
        )


def _make_unknown_label_error(table: ParsedTable, has_label: Mask, label: str) -> UnsupportedSetupError:
    return UnsupportedSetupError(
        f"Line {table.lines[has_label.argmax()]} of {table.path} has the label {label!r}, which no training row has. "
        "Correct it, or list it in `data.missing`."
    )


@dataclass
class TargetReader:
    """Reads the labels of a training file, and then those of any test file in the same way.

    Attributes:
        requested: The names or indices of the label columns. `*` in a name is a wildcard.
        multi_label: Whether one column holds delimited labels. None means inferred.
        separator: The delimiter between labels. None means inferred.
        classes: The name of each class, which is its most frequent spelling, by key.
    """

    requested: Sequence[str]
    normalizer: LabelNormalizer
    multi_label: bool | None = None
    separator: str | None = None
    classes: dict[str, str] = field(default_factory=dict)
    _separators: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not self.requested:
            raise ValueError("Expected `data.target` to name at least one column.")
        if self.multi_label not in (None, True, False):
            raise ValueError(f"Expected `data.multi_label` to be true or false, but got {self.multi_label!r}.")
        if self.separator is not None and not (isinstance(self.separator, str) and self.separator):
            raise ValueError(f"Expected `data.tag_separator` to be a character, but got {self.separator!r}.")

    def get_layout_hints(self) -> LayoutHints:
        """Return the layout hints that `requested` implies."""
        if self.requested[0].lstrip("-").isdecimal():
            return LayoutHints(label_column=int(self.requested[0]))
        return LayoutHints([name for name in self.requested if "*" not in name])

    def _match_columns(self, table: ParsedTable, requested: str) -> list[int]:
        if "*" in requested and table.get_index(requested) is None:
            pattern = cells.fold_text(requested).replace("[", "[[]")
            if matches := [i for i, name in enumerate(table.names) if fnmatchcase(cells.fold_text(name), pattern)]:
                return matches
        index = table.find_column((table.last_name or requested) if requested == "-1" else requested)
        # The default target is the last nonempty column, since lines may have trailing separators.
        while requested == "-1" and not table.has_header and index > 0 and not cells.sample_cells(table.columns[index]):
            index -= 1
        return [index]

    def find_columns(self, table: ParsedTable) -> list[int]:
        """Return the indices of the label columns."""
        return list(dict.fromkeys(index for name in self.requested for index in self._match_columns(table, name)))

    def read_training_labels(self, table: ParsedTable, indices: Sequence[int]) -> Labels:
        """Infer the label format, set `classes`, and return the labels as `read_test_labels` does."""
        if len(indices) > 1:
            if self.multi_label is False:
                raise ValueError("Several label columns imply a multi-label task. Omit `data.multi_label=false`.")
            self.classes = {table.names[index]: table.names[index] for index in indices}
            return self.read_test_labels(table, indices)
        (index,) = indices
        cell_counts = cells.count_cells(table.columns[index])
        if self.multi_label is not False and self.separator is not None:
            self._separators = [self.separator]
        elif self.multi_label is not False:
            self._separators = _detect_separators(list(cell_counts), bool(self.multi_label))
        if not self._separators:
            self.classes = self._collect_classes(table, index, cell_counts)
            return self._read_class_indices(table, index)
        self.classes = self._collect_delimited_classes(table, index, cell_counts)
        labels = self._read_delimited_labels(table, index)
        table.messages.append(
            f"The column {table.names[index]!r} holds {len(self.classes):,} labels, joined by {self._separators[0]!r}. "
            "`data.multi_label=false` makes each cell one class."
        )
        if empty_count := int(np.sum(labels.max(1) == 0)):
            table.messages.append(
                f"These have no positive label: {format_count(empty_count, 'row')}. `data.missing=['']` skips them."
            )
        return labels

    def read_test_labels(self, table: ParsedTable, indices: Sequence[int]) -> Labels:
        """Return `(rows,)` indices into `classes` or `NO_LABEL`, or `(rows, num_labels)` of 1, 0 and `IGNORED`."""
        if len(indices) == 1:
            read_labels = self._read_delimited_labels if self._separators else self._read_class_indices
            return read_labels(table, indices[0])
        labels = np.stack([self._read_binary_column(table, index) for index in indices], 1)
        unknown_counts = zip(indices, (labels < 0).sum(0).tolist(), strict=True)
        entries = [f"{count:,} of {table.names[index]!r}" for index, count in unknown_counts if count]
        if listed := ", ".join(entries[:10]):
            table.messages.append(f"These labels are unknown, and are neither learned nor scored: {listed}.")
        return labels

    def _collect_classes(self, table: ParsedTable, index: int, cell_counts: dict[str, int]) -> dict[str, str]:
        is_na_blank = "NA" in cell_counts and not self.normalizer.is_exact and "NA" not in self.normalizer.missing
        if is_na_blank and cells.are_two_letter_codes(cells.factorize(table.columns[index])[0]):
            raise UnsupportedSetupError(
                f"{table.describe_cell(index, 'NA')}, which may be a class like {min(set(cell_counts) - {'', 'NA'})!r} "
                "or no label. Set `data.exact_labels=true` or `data.missing=[NA]`."
            )
        counts = defaultdict[str, Counter[str]](Counter)
        for key, (cell, count) in zip(self.normalizer.make_keys(list(cell_counts)), cell_counts.items(), strict=True):
            counts[key][unicodedata.normalize("NFC", cell)] += count
        counts.pop("", None)
        if not counts:
            raise UnsupportedSetupError(f"The column {table.names[index]!r} of {table.path} holds no labels.")
        _check_class_count(table.names[index], counts)
        classes = {
            key: min(counts[key], key=lambda cell: (-counts[key][cell], len(cell), cell))
            for key in sorted(counts, key=_make_class_sort_key)
        }
        for key in [key for key in counts if len(counts[key]) > 1]:
            spellings = ", ".join(map(repr, sorted(counts[key])[:6]))
            merged = f"The labels {spellings} are read as one class, {classes[key]!r}."
            if len(counts) == 1:
                raise UnsupportedSetupError(f"{merged} There is no other. Set `data.exact_labels=true` if they differ.")
            table.messages.append(f"{merged} `data.exact_labels=true` keeps them apart.")
        return classes

    def _collect_delimited_classes(self, table: ParsedTable, index: int, cell_counts: dict[str, int]) -> dict[str, str]:
        name, counts = table.names[index], defaultdict[str, Counter[str]](Counter)
        for cell, count in cell_counts.items():
            for label in split_labels(cell, self._separators):
                counts[self.normalizer.make_key(label, has_plus=False)][label] += count
        counts.pop("", None)
        if len(counts) < 2:
            raise UnsupportedSetupError(f"The column {name!r} of {table.path} has fewer than two different labels.")
        if len(counts) > MAX_COLUMNS or len(counts) * len(table) > 4 * MAX_CELLS:
            raise UnsupportedSetupError(
                f"The column {name!r} has {len(counts):,} labels in {len(table):,} rows. The limits are "
                f"{MAX_COLUMNS:,} labels, and {4 * MAX_CELLS:,} for the labels times the rows."
            )
        return {
            key: min(counts[key], key=lambda label: (-counts[key][label], label))
            for key in sorted(counts, key=_make_class_sort_key)
        }

    def _read_class_indices(self, table: ParsedTable, index: int) -> Labels:
        spellings, rows = cells.factorize(table.columns[index])
        class_indices = {key: class_index for class_index, key in enumerate(self.classes)} | {"": NO_LABEL}
        keys = self.normalizer.make_keys(spellings.to_pylist())
        for cell_index, key in enumerate(keys):
            if key not in class_indices:
                raise _make_unknown_label_error(table, rows == cell_index, spellings[cell_index].as_py())
        return np.array([class_indices[key] for key in keys])[rows]

    def _read_delimited_labels(self, table: ParsedTable, index: int) -> Labels:
        """Parse delimited labels. An empty cell has none of `classes`, and "?" or "NA" makes them all unknown."""
        spellings, rows = cells.factorize(table.columns[index])
        class_indices = {key: class_index for class_index, key in enumerate(self.classes)}
        multi_hot = np.zeros((len(spellings), len(self.classes)), np.int8)
        for cell_index, cell in enumerate(cells.iter_cells(spellings)):
            is_blank = cell not in ("", "-") and not self.normalizer.make_key(cell, has_plus=False)
            if is_blank or cell in self.normalizer.missing:
                multi_hot[cell_index] = IGNORED
            for label in split_labels(cell, self._separators):
                if (key := self.normalizer.make_key(label, has_plus=False)) in class_indices:
                    multi_hot[cell_index, class_indices[key]] = 1
                elif key:
                    raise _make_unknown_label_error(table, rows == cell_index, label)
        labels = multi_hot[rows]
        # A row of dashes below the header is a unit row, and not a sample without labels.
        if all(map(cells.is_missing, table.get_row(0))):
            labels[0] = IGNORED
        return labels

    def _read_binary_column(self, table: ParsedTable, index: int) -> NDArray[np.int8]:
        """Parse one label's column. An empty cell is unknown, unless the column has no explicit negative."""
        unique_cells, rows = cells.factorize(table.columns[index])
        keys = [cells.fold_text(self.normalizer.make_key(cell, has_plus=True)) for cell in unique_cells.to_pylist()]
        values = dict.fromkeys(cells.TRUE_VALUES, 1) | dict.fromkeys(cells.FALSE_VALUES, 0)
        # If the column has no other negative value, -1 is negative.
        values |= {"": IGNORED, "-100": IGNORED, "-1": 0 if cells.FALSE_VALUES.isdisjoint(keys) else IGNORED}
        labels = np.array([values.get(key, IGNORED) for key in keys], np.int8)[rows]
        if "" not in self.normalizer.missing:
            is_empty = np.array([not cell for cell in unique_cells.to_pylist()])[rows]
            if not (negative_count := (labels == 0).sum()):
                labels[is_empty] = 0
            elif is_empty.sum() > _MAX_EMPTY_PER_NEGATIVE * negative_count:
                raise UnsupportedSetupError(
                    f"The column {table.names[index]!r} of {table.path} has {negative_count:,} negatives and "
                    f"{is_empty.sum():,} empty cells, which may be negative or unknown. Fill them in or, if they are "
                    "unknown, set `data.missing=['']`."
                )
        if (is_invalid := np.array([key not in values for key in keys])[rows]).any():
            problem = "Each of several label columns must hold yes or no, such as 1 and 0."
            raise UnsupportedSetupError(f"{table.describe_cell(index, is_invalid)}. {problem}")
        return labels


def drop_unlabeled_rows(table: ParsedTable, labels: Labels) -> Labels:
    """Remove the rows without a label from `table`, and return the remaining labels."""
    is_kept = labels.reshape(len(labels), -1).max(1) >= 0
    table.filter_rows(is_kept, "with no label")
    return labels[is_kept]
