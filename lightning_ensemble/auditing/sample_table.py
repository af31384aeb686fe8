"""Tables of per-sample results, and their CSV export."""

import csv
import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from torch import Tensor

from lightning_ensemble.serialization import files
from lightning_ensemble.serialization.schemas import define_codec
from lightning_ensemble.utilities.text import escape_formula, format_labels

SUBSET_NAMES = ("consistent", "suspect", "boundary")
# The columns whose values are written as class names.
_CLASS_COLUMNS = ("label", "suggested", "tag")


def write_columns(
    path: files.StrPath, blocks: Iterable[Mapping[str, Sequence[object]]], encoding: str = "utf-8"
) -> None:
    """Write a CSV file with one header row, then the rows of each of `blocks`, which must have the same columns."""
    with files.atomic_write(path) as temporary_path, temporary_path.open("w", newline="", encoding=encoding) as file:
        writer = csv.writer(file)
        for block_index, columns in enumerate(blocks):
            if block_index == 0:
                writer.writerow(columns)
            writer.writerows(zip(*columns.values(), strict=True))


@dataclass(frozen=True, init=False, eq=False, repr=False)
class LabelTable:
    """A column store with one row per sample, in dataset order. `vars(table)` holds the columns.

    The columns that the class annotates are required and come first. A task may add others, such as `TagColumns`.
    """

    index: Tensor
    label: Tensor
    suggested: Tensor
    score: Tensor
    suspect: Tensor

    def __init__(self, **columns: Tensor) -> None:
        vars(self).update({name: columns[name] for name in inspect.get_annotations(type(self))} | columns)

    def __len__(self) -> int:
        return len(self.index)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={values!r}' for name, values in vars(self).items())})"

    def most_suspect(self, count: int) -> list[int]:
        """Return the suspects (probable label errors) in ascending order of `score`.

        Args:
            count: The maximum number of rows to return.

        Returns:
            Row indices into this table. `index[row]` is the sample's dataset index.
        """
        order = self.score.argsort(stable=True)
        return order[self.suspect[order]][:count].tolist()

    def to_csv(
        self, path: files.StrPath, names: Sequence[str] | None = None, classes: Sequence[str] | None = None
    ) -> None:
        """Write the table as CSV, with a header row and one row per sample.

        Args:
            path: The output file.
            names: A name for each dataset index, written as a first column, "sample".
            classes: A name for each class, written instead of the class index.
        """
        write_columns(path, [self.format_columns(names, classes)])

    def format_columns(self, names: Sequence[str] | None, classes: Sequence[str] | None) -> dict[str, Sequence[object]]:
        """Return the columns as `to_csv` writes them."""
        columns: dict[str, Sequence[object]] = {}
        if names is not None:
            columns["sample"] = [escape_formula(names[index]) for index in self.index.tolist()]
        for name, values in vars(self).items():
            if values.is_floating_point():
                columns[name] = [float(f"{value:.6g}") for value in values.tolist()]
            # A cell cannot hold a row of numbers, so several values per sample are always joined as names.
            elif name in _CLASS_COLUMNS and (classes is not None or values.ndim > 1):
                columns[name] = list(map(escape_formula, format_labels(values, classes)))
            else:
                columns[name] = values.tolist()
        return columns


# The stored keys are the public column names.
define_codec(LabelTable, lambda table: dict(vars(table)), lambda columns, table_class: table_class(**columns))


@dataclass(frozen=True, init=False, eq=False, repr=False)
class SampleTable(LabelTable):
    """The results for each training sample, in dataset order. Each column is a `(samples,)` tensor.

    Attributes:
        index: The sample's dataset index.
        label: Its label in the dataset, or -100 if that is ignored.
        suggested: The most probable other class for a suspect, and otherwise the label.
        subset: Its spectral subset: 0 consistent, 1 suspect, 2 boundary.
        score: The log-odds that the label is correct, so a low score indicates a label error. With `votes="final"` it
            is the spectral paper's score h, as returned by `spectral_scores`.
        confidence: The fraction of runs in which it was in the boundary subset.
        suspect: Whether its label is probably incorrect.
    """

    index: Tensor
    label: Tensor
    suggested: Tensor
    subset: Tensor
    score: Tensor
    confidence: Tensor
    suspect: Tensor


@dataclass(frozen=True, init=False, eq=False, repr=False)
class AuditTable(LabelTable):
    """The audit results for each sample of one split, in dataset order. Each column is a `(samples,)` tensor.

    Attributes:
        index: The sample's dataset index.
        label: Its label in the dataset, or -100 if that is ignored.
        suggested: The most probable other class for a suspect, and otherwise the label.
        score: The log-odds that the label is correct.
        suspect: Whether the label is more likely incorrect than correct.
        outlier: Whether the sample is far from all others.
        outlier_score: Its distance from the others, in robust standard deviations.
        duplicate_group: The index of its group of duplicates and near-duplicates across all splits, or -1 for none.
        leaked: Whether a validation or test sample has a duplicate in the training set.
        copy_distance: The distance to the nearest other training sample, divided by the distance to the 20th nearest
            neighbor. It is 0 for an exact duplicate, and at most 1.
    """

    index: Tensor
    label: Tensor
    suggested: Tensor
    score: Tensor
    suspect: Tensor
    outlier: Tensor
    outlier_score: Tensor
    duplicate_group: Tensor
    leaked: Tensor
    copy_distance: Tensor


@runtime_checkable
class TagColumns(Protocol):
    """The additional columns for multi-label data, where `label` and `suggested` are `(samples, num_labels)`.

    Attributes:
        tag: `(samples,)`: the index of the label that is most likely incorrect.
        tag_is_missing: `(samples,)`: True if that label is 0 and may be missing, False if it may be spurious.
    """

    tag: Tensor
    tag_is_missing: Tensor
