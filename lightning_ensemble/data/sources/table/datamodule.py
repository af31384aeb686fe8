"""The DataModules for a table with a label column."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch
from torch import Tensor

from lightning_ensemble.data.sources import splits
from lightning_ensemble.data.sources.corrections import CorrectedLabels, Corrections, compute_sample_keys
from lightning_ensemble.data.sources.cross_validation import SampleRelations
from lightning_ensemble.data.sources.in_memory import InMemoryData
from lightning_ensemble.data.sources.splits import Keys, Labels, Part, Parts
from lightning_ensemble.data.sources.summary import ColumnRole, format_count
from lightning_ensemble.data.sources.table import cells
from lightning_ensemble.data.sources.table.columns import Column, ColumnReader, Kind
from lightning_ensemble.data.sources.table.features import InputReader, TableEncoder, TableFile, read_texts
from lightning_ensemble.data.sources.table.formats import read_table
from lightning_ensemble.data.sources.table.labels import LabelNormalizer, TargetReader, drop_unlabeled_rows
from lightning_ensemble.data.sources.table.parsed_table import ColumnName, ParsedTable, ReadOptions, as_list
from lightning_ensemble.data.sources.table.roles import (
    ColumnRoles,
    Role,
    assign_roles,
    find_leaking_columns,
    is_free_text,
)
from lightning_ensemble.data.sources.table.schema import Schema
from lightning_ensemble.data.sources.table.splitting import TableSplitter, hash_identifier_columns, read_times
from lightning_ensemble.utilities.errors import UnsupportedSetupError

ColumnNames = ColumnName | Sequence[ColumnName]

_MULTI_LABEL_HINT = "If a cell may hold several labels, name what joins them with `data.tag_separator`."


class Table(InMemoryData):
    """A CSV, Excel or Parquet file. Columns are specified by case-insensitive name or by zero-based index.

    Args:
        path: The file.
        target: The label column, which may hold delimited labels, or one binary column per label. `*` in a
            name is a wildcard. Rows without a label are skipped.
        id: A column that is copied to the results and is not a feature. By default, such columns are detected.
        ignore: Columns to exclude from the features.
        categorical: Columns to treat as categorical features, such as numeric codes.
        header: Whether the first row holds column names. This and the next four are inferred by default.
        separator: The field delimiter.
        decimal: The decimal separator, "." or ",".
        day_first: Whether 01/02/2024 is in February.
        encoding: The text encoding.
        numeric: Columns to treat as numeric features, even if they look like identifiers or codes.
        missing: Missing-value markers, in addition to the defaults.
        exact_labels: Whether each spelling of a label is a separate class.
        multiline: Whether a quoted cell may contain lines that look like complete rows.
        sheet: The sheet of a workbook. The default is the largest.
        group: Rows that share a value in these columns stay in one split. The default is any identifier that repeats.
        time: A date or numeric column for a chronological split, in which the latest rows are the test data.
        test_path: A file of test data, with the same columns.
        corrections: An audit's `samples.csv`, edited to change labels or to mark samples to drop.
        multi_label: Whether the label column holds delimited labels. This and the next are inferred by default.
        tag_separator: The delimiter between labels.
        percent: "fraction" if a number without a percent sign writes 37% as 0.37, or "points" if as 37.
        below_limit: The factor by which `<x` is converted to a value, such as 0.5 for half of x.
        utc_offset: The UTC offset of the time zone IST or CST, in hours.
        splits: The arguments of `InMemoryData`.
    """

    schema: Schema
    _has_text = False

    def __init__(
        self,
        path: str,
        target: ColumnNames = -1,
        id: ColumnName | None = None,
        ignore: ColumnNames = (),
        categorical: ColumnNames = (),
        header: bool | None = None,
        separator: str | None = None,
        decimal: str | None = None,
        day_first: bool | None = None,
        encoding: str | None = None,
        numeric: ColumnNames = (),
        missing: str | Sequence[str] = (),
        exact_labels: bool = False,
        multiline: bool | None = None,
        sheet: str | None = None,
        group: ColumnNames | None = None,
        time: ColumnName | None = None,
        test_path: str | None = None,
        corrections: str | None = None,
        multi_label: bool | None = None,
        tag_separator: str | None = None,
        percent: str | None = None,
        below_limit: float | None = None,
        utc_offset: float | None = None,
        **splits: Any,
    ) -> None:
        super().__init__(**splits)
        self.corrections = corrections
        self.path = Path(path).expanduser()
        self.test_path = None if test_path is None else Path(test_path).expanduser()
        options = ReadOptions(header, separator, decimal, day_first, encoding, multiline, sheet, as_list(missing))
        self.options = replace(options, percent=percent, below_limit=below_limit, utc_offset=utc_offset)
        normalizer = LabelNormalizer(exact_labels, frozenset(self.options.missing))
        self.targets = TargetReader(as_list(target), normalizer, multi_label, tag_separator)
        self.infers_groups = group is None
        self.user_roles: dict[Role, list[str]] = {
            "ignored": as_list(ignore),
            "identifier": as_list(id),
            "group": as_list(group),
            "time": as_list(time),
        }
        self.user_kinds: dict[Kind, list[str]] = {"category": as_list(categorical), "number": as_list(numeric)}

    def load(self) -> None:
        table = read_table(self.path, self.options, replace(self.targets.get_layout_hints(), has_text=self._has_text))
        targets = self.targets.find_columns(table)
        labels = self.targets.read_training_labels(table, targets)
        roles = self._assign_roles(table, targets, splits.compute_strata(labels))
        self.summary.source = f"Read {format_count(len(table), 'row')} from {self.path}: {table.description}."
        corrections = None if self.corrections is None else Corrections(self.corrections)
        corrected = self._select_classes(table, self._apply_corrections(table, labels, corrections))
        self.schema = _make_schema(table, roles, targets)

        numeric_indices = [index for index in roles.get_indices("input", "time") if roles.kinds[index] == "number"]
        reader = ColumnReader(table, self.options, numeric_indices, is_training=True)
        table_files: list[TableFile] = [(reader, roles.get_indices("input"))]
        self._tables = [table]
        if self.test_path is not None:
            test_file, test_labels = self._read_test_file(self.test_path, targets, corrections)
            table_files.append(test_file)
            corrected = CorrectedLabels(*map(np.concatenate, zip(corrected, test_labels, strict=True)))
        if corrections is not None:
            corrections.update_summary(self.summary)
            self.dropped_keys = corrections.dropped_keys

        inputs = InputReader(self.schema.columns, table_files)
        relations, row_splits = self._split_rows(inputs, roles, corrected.get_strata())
        row_splits = self.assign_folds(self.drop_samples(row_splits, *corrected), corrected.labels, relations)
        self._store_inputs(inputs, corrected.labels, relations.group_keys, row_splits)
        self._update_summary(roles, reader.messages)

    def _assign_roles(self, table: ParsedTable, targets: list[int], labels: Labels) -> ColumnRoles:
        user_roles = {table.find_column(name): role for role, names in self.user_roles.items() for name in names}
        user_kinds = {table.find_column(name): kind for kind, names in self.user_kinds.items() for name in names}
        for target in targets:
            if user_roles.get(target, "ignored") != "ignored":
                raise UnsupportedSetupError(
                    f"The column {table.names[target]!r} cannot be both the label and the {user_roles[target]}. "
                    "Name the label column with `data.target`."
                )
            user_roles[target] = "label"
        roles = assign_roles(table, labels, user_roles, user_kinds, list(self.options.missing))
        return self._select_inputs(table, roles)

    def _select_inputs(self, table: ParsedTable, roles: ColumnRoles) -> ColumnRoles:
        if not roles.get_indices("input"):
            reasons = "".join(
                f"{table.names[index]!r} is not used: {reason}. " for index, reason in list(roles.reasons.items())[:3]
            )
            advice = reasons or "If it was split wrongly, set `data.separator`."
            raise UnsupportedSetupError(f"{self.path} has no column to learn from. {advice}")
        return roles

    def _apply_corrections(
        self, table: ParsedTable, labels: Labels, corrections: Corrections | None
    ) -> CorrectedLabels:
        """Drop unlabeled rows and apply `corrections`. An audit removes dropped rows now, a run after splitting."""
        labels = drop_unlabeled_rows(table, labels)
        corrected = CorrectedLabels.from_labels(labels)
        if corrections is None and not self.is_audited:
            return corrected
        origin = "" if table.path == self.path else "test"
        rows = zip(*(cells.iter_cells(_normalize_decimals(column)) for column in table.columns), strict=True)
        keys = compute_sample_keys("\t".join([origin, *row]) for row in rows)
        if corrections is not None:
            corrected = corrections.apply_to_labels(keys, labels, list(self.targets.classes.values()))
        if not self.is_audited:
            return corrected
        table.filter_rows(corrected.is_kept)
        self.keys += compress(keys, corrected.is_kept)
        return corrected.select_kept()

    def _select_classes(self, table: ParsedTable, corrected: CorrectedLabels) -> CorrectedLabels:
        """Set `classes` to those that have samples after the corrections, and check that they can be split."""
        corrected, class_indices = corrected.drop_empty_classes()
        class_items = list(self.targets.classes.items())
        self.targets.classes = dict(class_items[index] for index in class_indices)
        self.classes = list(self.targets.classes.values())
        self.check_classes(self.classes)
        if not self.is_audited:
            labels, lines = corrected.select_kept().labels, table.lines[corrected.is_kept]
            advice = f"or list the label in `data.missing`. {_MULTI_LABEL_HINT}"
            splits.check_class_sizes(labels, self.classes, lambda row: f"Correct line {lines[row]}, {advice}")
        return corrected

    def _read_test_file(
        self, path: Path, targets: list[int], corrections: Corrections | None
    ) -> tuple[TableFile, CorrectedLabels]:
        """Read the test file and its labels. `targets` are the label column indices in the training file."""
        table, test_targets = self.schema.read_table(path, self.options), []
        self._tables.append(table)
        for index in targets:
            name = self._tables[0].names[index]
            if (test_index := self.schema.find_column(table, name, index)) is None:
                raise UnsupportedSetupError(f"{path} has no label column {name!r}. To predict on it, use `predict`.")
            test_targets.append(test_index)
        self.summary.source += f" Read {format_count(len(table), 'test row')} from {path}."
        labels = self._apply_corrections(table, self.targets.read_test_labels(table, test_targets), corrections)
        indices = [index for index in self.schema.find_inputs(table) if index is not None]
        return (self.schema.make_reader(table, self.options, indices), indices), labels

    def _split_rows(self, inputs: InputReader, roles: ColumnRoles, strata: Labels) -> tuple[SampleRelations, Parts]:
        """Return the rows' relations, and each row's split. An audit holds out only the test file."""
        table, is_explicit = self._tables[0], not self.infers_groups
        indices = roles.get_indices("group" if is_explicit else "identifier")
        identifiers = hash_identifier_columns(self._tables, self.schema, indices, is_explicit, self.options.missing)
        times = None
        for index in roles.get_indices("time"):
            times = read_times(inputs.training_reader, Column(table.names[index], index, roles.kinds[index]))
        row_keys = inputs.row_hasher.compute_row_keys(strata)
        row_splits = np.where(np.arange(len(strata)) < len(table), Part.TRAIN, Part.TEST).astype(np.int8)
        if self.is_audited:
            return SampleRelations(row_keys, row_keys), row_splits
        if count := int(inputs.row_hasher.is_common_pattern().sum()):
            self.summary.messages.append(
                f"{format_count(count, 'row')} repeat a combination of common values. They are equal by chance, "
                "so they are split like different rows."
            )
        splitter = TableSplitter(row_keys, identifiers, is_explicit, times, self.summary)
        return splitter.split_rows(row_splits, strata, self.test_fraction, self.val_fraction, self.seed)

    def _store_inputs(self, inputs: InputReader, labels: Labels, keys: Keys, row_splits: Parts) -> None:
        columns, train_rows = inputs.columns, np.flatnonzero(row_splits == Part.TRAIN)
        values = inputs.build_matrix(train_rows)
        counts = {i: len(columns[i].categories) if columns[i].kind == "category" else None for i in inputs.order}
        self.encoder = TableEncoder.fit(torch.from_numpy(values), torch.from_numpy(train_rows), counts)
        self.input_columns = np.argsort(inputs.order)[self.encoder.columns].tolist()
        self.schema.is_double, self.schema.encoder = inputs.is_double, dict(self.encoder.state_dict())
        self.hold_parts(torch.from_numpy(values), labels, self.classes, row_splits, self.encoder)
        for index in find_leaking_columns(values, splits.compute_strata(labels), keys, train_rows):
            name = columns[index].name
            self.summary.warnings.append(
                f"The column {name!r} alone predicts the label (target leakage). If it is unknown at "
                f"prediction time, set `data.ignore=[{name}]`."
            )

    def _update_summary(self, roles: ColumnRoles, messages: dict[str, list[str]]) -> None:
        table = self._tables[0]
        for index, name in enumerate(table.names):
            role = roles.roles[index]
            kind: str = roles.kinds[index]
            if role == "label":
                kind = "multi-label" if self.labels.ndim == 2 else "class"
            elif role != "input" and kind == "category":
                kind = "text"
            remark = ", ".join(messages[name]) if role == "input" else roles.reasons.get(index, "")
            self.summary.columns.append(ColumnRole(name, role, kind, remark))
        self.summary.messages += table.messages
        self.summary.messages += [f"In {other.path}: {note}" for other in self._tables[1:] for note in other.messages]

    def model_arguments(self) -> dict[str, Any]:
        feature_arguments = {"in_features": len(self.input_columns), "input_columns": self.input_columns}
        fold_count = 1 if self.fold_masks is None else self.fold_masks.fold_count
        table_arguments = {"numeric_features": len(self.encoder.sources), "fold_count": fold_count}
        return super().model_arguments() | feature_arguments | table_arguments

    def preprocessing(self) -> dict[str, Any]:
        return self.schema.state_dict()

    def all_names(self) -> list[str]:
        """Return each row's identifier if a column is nearly unique, and otherwise its line number."""
        first, names = self._tables[0], []
        counts = ((index, len(cells.factorize(first.columns[index])[0])) for index in self.schema.identifiers)
        index = next((index for index, count in counts if count >= 0.9 * len(first)), None)
        for table in self._tables:
            table_index = None if index is None else self.schema.find_column(table, first.names[index], index)
            identifiers = (
                [""] * len(table) if table_index is None else cells.as_text(table.columns[table_index]).to_pylist()
            )
            origin = "line" if table is first else "test line"
            names += [name or f"{origin} {line}" for name, line in zip(identifiers, table.lines, strict=True)]
        return names

    def cells_of(self, row: int) -> dict[str, str] | None:
        table, names = self._tables[0], self._tables[0].names
        if row >= len(table):
            row -= len(table)
            table = self._tables[1]
        # A test file's columns may be in another order.
        values = table.get_row(row)
        indices = (self.schema.find_column(table, name, index) for index, name in enumerate(names))
        return {name: "" if index is None else values[index] for name, index in zip(names, indices, strict=True)}


def _make_schema(table: ParsedTable, roles: ColumnRoles, targets: list[int]) -> Schema:
    columns = [Column(table.names[index], index, roles.kinds[index]) for index in roles.get_indices("input")]
    # The user's identifiers precede the detected ones, which have a reason.
    identifier_indices = sorted(roles.get_indices("identifier", "group"), key=lambda index: index in roles.reasons)
    identifiers = {index: table.names[index] for index in identifier_indices}
    layout = len(table.names), table.has_header, table.separator, table.encoding
    return Schema(columns, identifiers, targets[0], *layout, more_targets=targets[1:])


def _normalize_decimals(column: cells.Cells) -> cells.Cells:
    """Normalize 1,50 and 1.5 to the same text, so that corrections still match after the table is re-exported."""
    with_points = pc.replace_substring(cells.as_text(column), ",", ".")
    return pc.replace_substring_regex(with_points, r"^(-?\d+)(?:\.0*|(\.\d*[1-9])0*)$", r"\1\2")


@dataclass
class Texts:
    """Text inputs. Indexing with a tensor returns a list."""

    texts: list[str]

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self.texts)])

    def __getitem__(self, rows: Tensor) -> list[str]:
        return [self.texts[row] for row in rows.tolist()]


class Text(Table):
    """A CSV, Excel or Parquet file with a column of text. A batch is a list of texts, and their labels.

    Args:
        path: The file.
        text: The column to read, or several, which are joined. The default is the file's only free-text column.
        table: The arguments of `Table`.
    """

    _has_text = True

    def __init__(self, path: str, text: ColumnNames | None = None, **table: Any) -> None:
        super().__init__(path, **table)
        self.user_roles["input"] = as_list(text)

    def _find_text_column(self, table: ParsedTable, roles: ColumnRoles) -> int:
        unnamed = set(roles.roles) - {table.find_column(name) for names in self.user_roles.values() for name in names}
        label_indices = roles.get_indices("label")
        categorical = [index for index in sorted(unnamed - set(label_indices)) if roles.kinds[index] == "category"]
        text_indices = [index for index in categorical if cells.sample_cells(table.columns[index])]
        candidates = [index for index in text_indices if is_free_text(table.columns[index])] or text_indices
        if len(candidates) != 1:
            names = ", ".join(repr(table.names[index]) for index in candidates[:10])
            problem = f"These columns of {self.path} may be the text: {names}" if names else f"{self.path} has no text"
            raise UnsupportedSetupError(f"{problem}. Name it with `data.text`, and the label with `data.target`.")
        return candidates[0]

    def _select_inputs(self, table: ParsedTable, roles: ColumnRoles) -> ColumnRoles:
        texts = [table.find_column(name) for name in self.user_roles["input"]] or [self._find_text_column(table, roles)]
        for index in roles.get_indices("input", "unused"):
            roles.roles[index], roles.reasons[index] = "unused", "only `data.text` is learned from"
        for index in texts:
            roles.roles[index], roles.kinds[index] = "input", "text"
            roles.reasons.pop(index, None)
        return roles

    def _store_inputs(self, inputs: InputReader, labels: Labels, keys: Keys, row_splits: Parts) -> None:
        texts = [text for reader, indices in inputs.table_files for text in read_texts(reader.table, indices)]
        if empty_count := texts.count(""):
            self.summary.warnings.append(f"The text is empty in {format_count(empty_count, 'row')}.")
        self.hold_parts(Texts(texts), labels, self.classes, row_splits)

    def model_arguments(self) -> dict[str, Any]:
        return self.task_arguments()

    def preprocessing(self) -> dict[str, Any]:
        return super().preprocessing() | {"kind": "text"}
