"""Splitting of a table's rows into training, validation and test data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from lightning_ensemble.data.sources import splits
from lightning_ensemble.data.sources.cross_validation import SampleRelations
from lightning_ensemble.data.sources.splits import Keys, Labels, Part, Parts, is_duplicate_key, merge_keys
from lightning_ensemble.data.sources.summary import DataSummary, format_count
from lightning_ensemble.data.sources.table import cells
from lightning_ensemble.data.sources.table.cells import Floats
from lightning_ensemble.data.sources.table.columns import Column, ColumnReader
from lightning_ensemble.data.sources.table.parsed_table import ParsedTable
from lightning_ensemble.data.sources.table.roles import classify_name, hash_identifiers
from lightning_ensemble.data.sources.table.schema import Schema
from lightning_ensemble.utilities.errors import UnsupportedSetupError

# An identifier that is empty in this fraction of rows, and never repeats, is on each group's first row only.
_MIN_FILL_FRACTION = 0.25
# An identifier that repeats in this fraction of rows defines groups. Fewer repeats are data entry errors.
_MIN_GROUPED_FRACTION = 0.1
# A group with a larger fraction of the rows would distort the split sizes.
_MAX_LINKED_FRACTION = 0.1


def _get_max_group_size(keys: Keys) -> int:
    return int(np.unique(keys, return_counts=True)[1].max())


def _has_groups(identifiers: Keys) -> bool:
    return bool((is_duplicate_key(identifiers) & (identifiers != 0)).mean() >= _MIN_GROUPED_FRACTION)


def _forward_fill(keys: Keys) -> Keys:
    nonempty = keys[keys != 0]
    is_continued = keys[0] != 0 and len(np.unique(nonempty)) == len(nonempty) <= (1 - _MIN_FILL_FRACTION) * len(keys)
    return nonempty[np.cumsum(keys != 0) - 1] if is_continued else keys


def hash_identifier_columns(
    tables: Sequence[ParsedTable], schema: Schema, indices: Sequence[int], is_explicit: bool, markers: Sequence[str]
) -> dict[str, Keys]:
    """Return each column's hashes over the training file and any test file, with person identifiers first."""
    training, hashes = tables[0], {}
    for index in sorted(indices, key=lambda index: classify_name(training.names[index]) != "individual"):
        name = training.names[index]
        is_individual = classify_name(name) == "individual"
        keys = hash_identifiers(training.columns[index], markers)
        if empty_count := int((keys == 0).sum()):
            keys = _forward_fill(keys) if is_explicit or is_individual else keys
            outcome = "belong to no group by it" if 0 in keys else "belong with the row above them"
            training.messages.append(f"The rows in which {name!r} is empty {outcome}: {empty_count:,}.")
        for table in tables[1:]:
            test_keys = np.zeros(len(table), np.uint64)
            # Two files often both number their rows from 1, so equal row numbers do not link them.
            is_linked = is_explicit or (is_individual and cells.normalize_name(name) != "id") or _has_groups(keys)
            if is_linked and (test_index := schema.find_column(table, name, index)) is not None:
                test_keys = hash_identifiers(table.columns[test_index], markers)
            keys = np.concatenate([keys, test_keys])
        hashes[name] = keys
    return hashes


def read_times(reader: ColumnReader, column: Column) -> Floats:
    table = reader.table
    if column.kind == "category":
        cell = table.describe_cell(column.index, table.get_row(0)[column.index])
        raise UnsupportedSetupError(f"{cell}. `data.time` needs numbers, or dates such as 2024-01-31.")
    text = cells.as_text(table.columns[column.index])
    # As numbers, 2023.10 would be 2023.1, and come before 2023.9.
    is_month = pc.match_substring_regex(text, r"^(19|20)\d\d\.([1-9]|1[0-2])$")
    if pc.all(is_month).as_py() and pc.any(pc.match_substring_regex(text, r"\.1\d$")).as_py():
        return cells.map_cells(text, lambda cell: 12 * int(cell[:4]) + int(cell[5:])).astype(float)
    times = reader.read_values(column, column.index)
    if np.isnan(times).any():
        raise UnsupportedSetupError(
            f"Line {table.lines[np.isnan(times).argmax()]} of {table.path} has no {column.name!r}, which `data.time` "
            "needs. Fill it in, or remove the row."
        )
    return times


@dataclass
class TableSplitter:
    """Splits the rows of a training file, followed by those of any test file, and logs the method in `summary`.

    Attributes:
        row_keys: Keys that are equal for duplicate rows.
        identifiers: The hashes of the columns that define groups, by name, with 0 for an empty cell.
        is_explicit: Whether the user named those columns. If so, they are used regardless of the group sizes.
        times: The training file's time column, for a chronological split.
    """

    row_keys: Keys
    identifiers: Mapping[str, Keys]
    is_explicit: bool
    times: Floats | None
    summary: DataSummary

    def split_rows(
        self, row_splits: Parts, labels: Labels, test_fraction: float, val_fraction: float, seed: int
    ) -> tuple[SampleRelations, Parts]:
        """Return the rows' relations, and each row's split. In `row_splits`, only a test file's rows are held out."""
        keys, group_messages = self._compute_group_keys()
        # With a chronological split or a test file, the same people may intentionally be in several splits.
        exclusive_keys = keys if self.is_explicit else self.row_keys
        if has_test_file := Part.TEST in row_splits:
            row_splits = splits.exclude_overlapping_samples(exclusive_keys, row_splits)
            self.summary.split.append("The test rows are those of `data.test_path`.")
        relations = SampleRelations(keys, self.row_keys)
        if self.times is not None:
            times = np.pad(self.times, (0, len(keys) - len(self.times)))
            relations = SampleRelations(exclusive_keys, self.row_keys, times)
            row_splits = splits.split_by_time(times, row_splits, test_fraction, val_fraction)
            row_splits = splits.exclude_overlapping_samples(exclusive_keys, row_splits)
            self.summary.split.append("The latest rows are held out.")
        else:
            row_splits = splits.split_by_key(keys, labels, row_splits, test_fraction, val_fraction, seed)
            subject = "Each other row's" if has_test_file else "Each row's"
            self.summary.split.append(f"{subject} split is a hash of its content and the seed.")
        final_splits = splits.exclude_leaked_samples(self.row_keys, row_splits)
        if Part.TEST not in final_splits or Part.TRAIN not in final_splits:
            raise UnsupportedSetupError(
                "The rows cannot be divided into training and test data: too many are duplicates, or share a group "
                "or a time. Choose another `data.group` or `data.time`, or set `data.group=[]` for no groups."
            )
        self._describe_groups(keys, row_splits, group_messages)
        self._describe_duplicates(row_splits[row_splits != final_splits])
        return relations, final_splits

    def _compute_group_keys(self) -> tuple[Keys, list[str]]:
        """Return a key per row, shared by equal identifiers and if possible by duplicates, and summary messages."""
        keys, messages = None, []
        for name, values in self.identifiers.items():
            shared_count = int((is_duplicate_key(values) & (values != 0)).sum())
            if not shared_count and not self.is_explicit:
                continue
            if keys is None and (self.is_explicit or _has_groups(values)):
                # The key is the identifier's hash, so that a group keeps its split when it gains a row.
                candidate = np.where(values != 0, values, self.row_keys)
            else:
                candidate = merge_keys(self.row_keys if keys is None else keys, values)
            if self.is_explicit or 2 * _get_max_group_size(candidate) <= len(candidate):
                keys = candidate
                subject = format_count(shared_count, "row")
                messages.append(f"{subject} share {name!r} with another. Such rows stay in one split.")
            else:
                self.summary.warnings.append(
                    f"Rows that share {name!r} may be in different splits, since they would make most of the table one "
                    "group. `data.group` chooses the column to split by."
                )
        if keys is None:
            return self.row_keys, messages
        merged_keys = merge_keys(keys, self.row_keys)
        # Duplicates may link most of the groups. `split_rows` then excludes the held-out duplicates.
        max_size = max(2 * _get_max_group_size(keys), _MAX_LINKED_FRACTION * len(keys))
        return keys if _get_max_group_size(merged_keys) > max_size else merged_keys, messages

    def _describe_groups(self, keys: Keys, row_splits: Parts, messages: list[str]) -> None:
        if count := int((row_splits == Part.LEFT_OUT).sum()):
            cause = "a duplicate or a row of the same group" if self.is_explicit else "a duplicate"
            message = f"Excluded from training, since {cause} is held out: {format_count(count, 'row')}."
            self.summary.split.append(message)
        if overlap_count := int(np.isin(keys[row_splits == Part.TEST], keys[row_splits == Part.TRAIN]).sum()):
            self.summary.warnings.append(
                f"Training rows share an identifier with {format_count(overlap_count, 'test row')}, so the metrics do "
                "not apply to new identifiers. Set `data.group` to exclude those training rows."
            )
        else:
            self.summary.split += messages

    def _describe_duplicates(self, excluded_splits: Parts) -> None:
        if count := int(is_duplicate_key(self.row_keys).sum()):
            self.summary.split.append(f"{count:,} rows are duplicates or near duplicates, kept in one split.")
        if len(excluded_splits):
            test_count, val_count = (int((excluded_splits == split).sum()) for split in (Part.TEST, Part.VAL))
            self.summary.warnings.append(
                f"Duplicates link too many groups to keep together, so {format_count(test_count, 'test row')} and "
                f"{format_count(val_count, 'validation row')} with a duplicate in another split are not scored."
            )
