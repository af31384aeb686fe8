"""Reading of a table that lists image files and their labels."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from lightning_ensemble.data.sources.images.scanning import ImageFile, ImageScanner, LabeledImages
from lightning_ensemble.data.sources.splits import Labels, Part
from lightning_ensemble.data.sources.summary import format_path
from lightning_ensemble.data.sources.table import cells
from lightning_ensemble.data.sources.table.formats import read_table
from lightning_ensemble.data.sources.table.labels import TargetReader, drop_unlabeled_rows
from lightning_ensemble.data.sources.table.parsed_table import LayoutHints, ParsedTable, ReadOptions
from lightning_ensemble.utilities.errors import UnsupportedSetupError

# The number of cells that are sampled to detect a column of file names.
_SAMPLE_SIZE = 20


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


@dataclass
class _PathResolver:
    """Resolves a table's cells to image paths under `directory`."""

    directory: Path

    @cached_property
    def _paths_by_name(self) -> dict[str, list[Path]]:
        candidates = defaultdict(list)
        for path in ImageScanner(self.directory).scan_images(self.directory):
            for name in {path.name, path.stem}:
                candidates[_normalize_name(name)].append(path)
        return candidates

    def match_paths(self, cell: str) -> list[Path]:
        """Return the files that match `cell`, a path that may be partial, lack its suffix or be from another host."""
        if cell and os.path.isfile(self.directory / cell):
            return [self.directory / cell]
        components = list(map(_normalize_name, PureWindowsPath(cell).parts))
        candidates = self._paths_by_name.get(components[-1], []) if components else []
        # Among files with the same name, keep those that share the most parent directories with the cell.
        for depth in range(2, len(components) + 1):
            deep_paths = [path for path in candidates if len(path.parts) >= depth]
            agreeing = [path for path in deep_paths if _normalize_name(path.parts[-depth]) == components[-depth]]
            if not agreeing:
                break
            candidates = agreeing
        return candidates

    def find_file_column(self, table: ParsedTable, name: str | None) -> int:
        """Return the index of the column `name` or, if it is None, of the column whose cells name images."""
        if name is not None:
            return table.find_column(name)
        samples = [cells.sample_cells(column)[-_SAMPLE_SIZE:] for column in table.columns]
        match_counts = [sum(map(bool, map(self.match_paths, sample))) for sample in samples]
        candidates = [index for index, sample in enumerate(samples) if 2 * match_counts[index] > len(sample)]
        if not candidates:
            raise UnsupportedSetupError(
                f"No column of {table.path} names images in {format_path(self.directory)}. Set `data.folder` to "
                "where they are."
            )
        # Row numbers may match files such as 1.jpg, so prefer a nonnumeric column.
        return min(candidates, key=lambda index: all(map(str.isdecimal, samples[index])))

    def resolve_paths(self, table: ParsedTable, index: int, allow_empty: bool = False) -> list[Any]:
        """Return the path that each row names in the column at `index`, or None for an allowed empty cell."""
        rows = zip(cells.iter_cells(cells.as_text(table.columns[index])), table.lines.tolist(), strict=True)
        return [None if allow_empty and not cell else self._find_path(cell, table, line) for cell, line in rows]

    def _find_path(self, cell: str, table: ParsedTable, line: int) -> Path:
        if len(candidates := self.match_paths(cell)) == 1:
            return candidates[0]
        location = f"Line {line} of {table.path} has {cell[:200]!r}"
        if candidates:
            raise UnsupportedSetupError(
                f"{location}, which may be {format_path(candidates[0])} or {format_path(candidates[1])}. "
                "Write more of its path, or set `data.folder`."
            )
        advice = "Correct the line, or set `data.folder`."
        raise UnsupportedSetupError(f"{location}, which is not an image in {format_path(self.directory)}. {advice}")


@dataclass
class ImageTableReader:
    """Reads a table of training images, and any table of test images."""

    # None is each table's own directory.
    directory: Path | None
    # None is the first column that names images.
    file_column: str | None
    targets: TargetReader
    options: ReadOptions

    def _find_label_columns(self, table: ParsedTable, file_index: int, names: Sequence[str] | None) -> list[int]:
        if names is not None and table.has_header:
            return list(map(table.find_column, names))
        indices = self.targets.find_columns(table)
        if indices == [file_index] and list(self.targets.requested) == ["-1"] and len(table.columns) == 2:
            return [0]
        if file_index in indices:
            raise UnsupportedSetupError(
                f"The column {table.names[file_index]!r} of {table.path} names the images. Name the labels with "
                "`data.target`."
            )
        return indices

    def read(self, path: Path, test_path: Path | None) -> LabeledImages:
        files, labels, messages = [], [], []
        names = None
        for table_path, split in ((path, Part.TRAIN), (test_path, Part.TEST)):
            if table_path is None:
                continue
            table = read_table(table_path, self.options, self.targets.get_layout_hints())
            resolver = _PathResolver(self.directory or table_path.parent)
            if not resolver.directory.is_dir():
                raise UnsupportedSetupError(f"There is no directory {resolver.directory}.")
            file_index = resolver.find_file_column(table, self.file_column)
            indices = self._find_label_columns(table, file_index, names)
            read = self.targets.read_training_labels if split == Part.TRAIN else self.targets.read_test_labels
            labels.append(drop_unlabeled_rows(table, read(table, indices)))
            paths = resolver.resolve_paths(table, file_index)
            _check_consistent_labels(paths, labels[-1], table)
            files += [ImageFile(file, split) for file in paths]
            names = [table.names[index] for index in indices] if table.has_header else None
            label_names = ", ".join(repr(table.names[index]) for index in indices[:10])
            messages += [f"The labels in {table_path} are in {label_names}.", *table.messages]
        return LabeledImages(files, np.concatenate(labels), list(self.targets.classes.values()), messages)


def read_image_table(
    path: Path, folder: str | None = None, file: str | None = None, header: bool | None = None
) -> tuple[ParsedTable, list[Path | None]]:
    """Return a table to predict on, and each row's image or None. The other arguments are those of `Images`."""
    resolver = _PathResolver(Path(folder).expanduser() if folder else path.parent)
    hints = LayoutHints(is_header=lambda row: not any(map(resolver.match_paths, row)))
    table = read_table(path, ReadOptions(header), hints)
    return table, resolver.resolve_paths(table, resolver.find_file_column(table, file), allow_empty=True)


def _check_consistent_labels(paths: Sequence[Path], labels: Labels, table: ParsedTable) -> None:
    """Raise if an image has rows with different labels, which would otherwise be read as conflicting duplicates."""
    first_rows: dict[Path, int] = {}
    for row, path in enumerate(paths):
        if not np.array_equal(labels[first := first_rows.setdefault(path, row)], labels[row]):
            raise UnsupportedSetupError(
                f"Lines {table.lines[first]} and {table.lines[row]} of {table.path} give {format_path(path.name)} "
                "different labels. Keep one line for each image, with multiple labels joined by '|'."
            )
