"""Label corrections from an edited copy of an audit's `samples.csv`: the samples to relabel and to drop."""

import difflib
import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import compress
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from lightning_ensemble.data.sources.splits import Labels, compute_strata
from lightning_ensemble.data.sources.summary import DataSummary, format_count
from lightning_ensemble.data.sources.table import cells
from lightning_ensemble.data.sources.table.formats import read_table
from lightning_ensemble.data.sources.table.labels import split_labels
from lightning_ensemble.data.sources.table.parsed_table import LayoutHints, ReadOptions
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.text import LABEL_SEPARATOR, escape_formula

KEY_COLUMN, DROP_COLUMN = "key", "drop"

_DROP_VALUES = cells.TRUE_VALUES | {"drop"}
_KEEP_VALUES = cells.FALSE_VALUES | {"", "keep"}


def compute_sample_keys(contents: Iterable[str]) -> list[str]:
    """Return a content hash per sample. It starts with a letter, so spreadsheets do not reformat it."""
    seen, keys = Counter[str](), []
    for content in contents:
        digest = hashlib.blake2b(os.fsencode(content), digest_size=7).hexdigest()
        seen[digest] += 1
        # Duplicates get a suffix, so that each can be dropped separately.
        keys.append(f"k{digest}" if seen[digest] == 1 else f"k{digest}x{seen[digest]}")
    return keys


def _parse_float(text: str) -> float | None:
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return None


class _Row(NamedTuple):
    line: int
    label: str
    is_dropped: bool


class CorrectedLabels(NamedTuple):
    """Each sample's corrected and original label, and whether the sample is kept."""

    labels: Labels
    original: Labels
    is_kept: NDArray[np.bool_]

    @classmethod
    def from_labels(cls, labels: Labels) -> Self:
        """Wrap labels that have no corrections."""
        return cls(labels, labels, np.ones(len(labels), bool))

    def drop_empty_classes(self) -> tuple["CorrectedLabels", list[int]]:
        """Reindex the classes that have kept samples, and also return their old indices.

        Corrections may empty a misspelled class. It becomes -1 in `original`, and 0 for a dropped sample in `labels`.
        """
        if self.labels.ndim == 2:
            return self, list(range(self.labels.shape[1]))
        kept_classes = np.unique(self.labels[self.is_kept])
        new_indices = np.full(max(self.labels.max(), self.original.max()) + 1, -1)
        new_indices[kept_classes] = np.arange(len(kept_classes))
        labels, original = new_indices[self.labels].clip(0), new_indices[self.original]
        return CorrectedLabels(labels, original, self.is_kept), kept_classes.tolist()

    def select_kept(self) -> "CorrectedLabels":
        """Return only the kept samples."""
        return CorrectedLabels(*(column[self.is_kept] for column in self))

    def get_strata(self) -> NDArray[np.int64]:
        """Return the `(samples,)` classes by which to split, with -1 for a dropped sample."""
        return np.where(self.is_kept, compute_strata(self.labels), -1)


class Corrections:
    """The rows of the corrections file at `path`, by key. A sample without a row is unchanged."""

    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser()
        table = read_table(self.path, ReadOptions(header=True), LayoutHints([KEY_COLUMN, "label"]))
        indices = [table.get_index(name) for name in (KEY_COLUMN, "label", DROP_COLUMN)]
        if None in indices[:2]:
            raise UnsupportedSetupError(
                f"Expected {self.path} to have the columns {KEY_COLUMN!r} and 'label', as the samples.csv of "
                "`lightning-ensemble audit` has."
            )
        columns = (
            [""] * len(table) if index is None else cells.iter_cells(cells.as_text(table.columns[index]))
            for index in indices
        )
        self.rows: dict[str, _Row] = {}
        for line, key, label, drop in zip(table.lines.tolist(), *columns, strict=True):
            self._add_row(line, key, label, drop)
        self.labels = {row.label for row in self.rows.values()}
        self.matched_count = self.relabeled_count = 0
        self.dropped_keys: list[str] = []

    def _add_row(self, line: int, key: str, label: str, drop: str) -> None:
        if cells.fold_text(drop) not in _DROP_VALUES | _KEEP_VALUES:
            raise self._make_error(
                line, f"{drop!r} in the column {DROP_COLUMN!r}. Write x to drop a sample, or nothing"
            )
        if not key:
            raise self._make_error(line, f"no {KEY_COLUMN!r}. Put it back, or delete the line")
        row = _Row(line, label, is_dropped=cells.fold_text(drop) in _DROP_VALUES)
        first = self.rows.setdefault(key.lower(), row)
        if (first.label, first.is_dropped) != (row.label, row.is_dropped):
            raise self._make_error(line, f"the same sample as line {first.line}, with another decision. Delete one")

    def _make_error(self, line: int, problem: str) -> Exception:
        return UnsupportedSetupError(f"Line {line} of {self.path} has {problem}.")

    def _resolve_multilabel(self, row: _Row, current: Labels, classes: Sequence[str]) -> Labels:
        """Return the multi-label target that `row` lists. An unknown label stays unknown unless it is listed."""
        as_exported = escape_formula(LABEL_SEPARATOR.join(compress(classes, current == 1)))
        if row.label.removeprefix("'") == as_exported.removeprefix("'"):
            return current
        corrected = np.minimum(current, 0)
        for entry in split_labels(row.label, [LABEL_SEPARATOR]):
            # Users also append labels after a comma or a semicolon.
            for label in [entry] if entry in classes else re.split(r"\s*[,;]\s*", entry):
                corrected[self._find_class(row._replace(label=label), classes)] = 1
        return corrected

    def _resolve_label(self, row: _Row, current: int, classes: Sequence[str]) -> int:
        number = _parse_float(row.label)
        equal_classes = [name for name in classes if _parse_float(name) == number] if number is not None else []
        # A spreadsheet saves 007 as 7 and 1.10 as 1.1, which is not a correction.
        if row.label == classes[current] or equal_classes == [classes[current]]:
            return current
        # If the file still has a longer spelling of the number, no spreadsheet has shortened its labels.
        if len(equal_classes) > 1 and self.labels.isdisjoint(sorted(equal_classes, key=len)[1:]):
            raise self._make_error(
                row.line,
                f"the label {row.label!r}, which a spreadsheet may have made of any of the classes {equal_classes}. "
                f"Import the column as text, or start the label with an apostrophe, as in '{equal_classes[0]}",
            )
        return self._find_class(row, classes)

    def _find_class(self, row: _Row, classes: Sequence[str]) -> int:
        label = row.label
        if label not in classes and label.removeprefix("'") in classes:
            return classes.index(label.removeprefix("'"))
        for normalize in (str, escape_formula, cells.fold_text, _parse_float):
            matches = [index for index, name in enumerate(classes) if normalize(name) == normalize(label) is not None]
            if len(matches) == 1:
                return matches[0]
        if not label:
            raise self._make_error(row.line, f"no label. Write a class, or x in the column {DROP_COLUMN!r}")
        close = difflib.get_close_matches(label, classes, 1)
        hint = f"Did you mean {close[0]!r}?" if close else "If a spreadsheet changed it, import that column as text."
        raise UnsupportedSetupError(
            f"Line {row.line} of {self.path} has the label {label!r}, which is no class. {hint}"
        )

    def apply_to_labels(self, keys: Sequence[str], labels: Labels, classes: Sequence[str]) -> CorrectedLabels:
        """Return `labels` with the corrections applied to the samples with these `keys`."""
        corrected = labels.copy()
        is_kept = np.ones(len(labels), bool)
        resolve_label = self._resolve_label if labels.ndim == 1 else self._resolve_multilabel
        for index, key in enumerate(keys):
            if (row := self.rows.get(key)) is not None:
                self.matched_count += 1
                is_kept[index] = not row.is_dropped
                if not row.is_dropped:
                    corrected[index] = resolve_label(row, labels[index], classes)
        self.relabeled_count += int((corrected != labels).reshape(len(labels), -1).any(1).sum())
        self.dropped_keys += compress(keys, ~is_kept)
        if not is_kept.any():
            raise UnsupportedSetupError(f"{self.path} drops every sample.")
        return CorrectedLabels(corrected, labels, is_kept)

    def update_summary(self, summary: DataSummary) -> None:
        """Add the correction counts to `summary`. Call this after `apply_to_labels` has seen every sample."""
        if not self.matched_count:
            raise UnsupportedSetupError(
                f"No line of {self.path} is about a sample of this data. It is from other data, or every sample "
                "has changed since the audit. Audit again."
            )
        summary.messages.append(
            f"{self.path} relabels {format_count(self.relabeled_count, 'sample')}, "
            f"and drops {len(self.dropped_keys):,}."
        )
        if unmatched_count := len(self.rows) - self.matched_count:
            summary.warnings.append(
                f"Not applied, since their samples have changed or gone since the audit: "
                f"{format_count(unmatched_count, 'line')} of {self.path}."
            )
