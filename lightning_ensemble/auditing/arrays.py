"""Conversion of feature and label arrays to the `Split` objects of an audit."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_ensemble.adapters.spec import HEAD_INPUT
from lightning_ensemble.auditing.splits import Split, SplitName
from lightning_ensemble.tasks import IGNORED, Multiclass, Multilabel, Task
from lightning_ensemble.tasks.multilabel import is_multilabel_target
from lightning_ensemble.utilities.distributed import Shard
from lightning_ensemble.utilities.errors import UnsupportedSetupError

_ROWS_PER_CHUNK = 65_536
# The strings of the values that mark an unlabeled sample.
_MISSING_NAMES = {"", "nan", "<NA>"}
# An integer label of at least this value is treated as a label name, such as a code, and not as a column index.
_MAX_LABEL_INDEX = 10_000

# The task, each split's labels, and the class names, or None for numeric labels.
type _EncodedLabels = tuple[Task, dict[SplitName, Tensor], list[str] | None]


def _validate_features(name: str, values: Any) -> Tensor:
    features = values.detach() if isinstance(values, Tensor) else np.asarray(values)
    if isinstance(features, np.ndarray):
        if features.dtype.kind not in "fiub":
            actual = f"a {type(values).__name__} of {features.dtype}"
            raise UnsupportedSetupError(f"Expected the {name} features to be a dense numeric array, but got {actual}.")
        with warnings.catch_warnings():
            # A memory-mapped file may be read-only, and is never written to.
            warnings.filterwarnings("ignore", "The values NumPy array is not writable")
            features = torch.from_numpy(np.ascontiguousarray(features))
    if features.ndim < 2 or not features.numel():
        shape = tuple(features.shape)
        raise UnsupportedSetupError(f"Expected {name} features of shape (samples, width), but got {shape}.")
    features = features.flatten(1).cpu()
    for chunk_index, chunk in enumerate(features.split(_ROWS_PER_CHUNK)):
        if len(non_finite_rows := (~chunk.float().isfinite().all(1)).nonzero()):
            row = chunk_index * _ROWS_PER_CHUNK + int(non_finite_rows[0])
            raise UnsupportedSetupError(f"Row {row} of the {name} features has NaN or infinity. Impute or drop it.")
    return features


def _to_label_array(values: Any) -> np.ndarray:
    """Convert `values` to an array with one label, one binary row or one collection of labels per sample."""
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    if hasattr(values, "toarray"):
        return values.toarray()
    rows = values if isinstance(values, list | tuple) else ()
    if rows and all(isinstance(row, list | tuple | set | frozenset) for row in rows):
        is_matrix = len({len(row) for row in rows}) == 1 and not any(isinstance(row, set | frozenset) for row in rows)
        has_names = (isinstance(label, str) or (isinstance(label, int) and label > 1) for row in rows for label in row)
        if not is_matrix or (len(rows[0]) > 1 and any(has_names)):
            return np.fromiter(rows, object, len(rows))
    return np.asarray(values)


def _are_collections(labels: np.ndarray) -> bool:
    collection_types = list | tuple | set | frozenset | np.ndarray
    return labels.ndim == 1 and labels.dtype == object and all(isinstance(row, collection_types) for row in labels)


def _encode_label_matrices(labels: Mapping[SplitName, np.ndarray]) -> _EncodedLabels:
    widths = {name: matrix.shape[1] for name, matrix in labels.items()}
    if len(set(widths.values())) > 1:
        raise UnsupportedSetupError(f"Expected the same number of label columns in every split, but got {widths}.")
    for name, matrix in labels.items():
        if matrix.dtype.kind not in "fiub" or is_multilabel_target(torch.tensor(matrix), may_be_soft=False) is False:
            raise UnsupportedSetupError(
                f"Expected the {name} labels to be 1 for positive, 0 for negative, and NaN or -1 for unknown."
            )
    task = Multilabel(widths["train"])
    targets = {name: task.encode_targets(torch.tensor(matrix)) for name, matrix in labels.items()}
    task.validate_labels(targets["train"])
    return task, targets, None


def _encode_label_collections(labels: Mapping[SplitName, np.ndarray]) -> _EncodedLabels:
    unique_labels = {label for rows in labels.values() for row in rows for label in row}
    are_indices = all(isinstance(label, int | np.integer) and 0 <= label < _MAX_LABEL_INDEX for label in unique_labels)
    if are_indices:
        names = list(map(str, range(max(unique_labels, default=0) + 1)))
    else:
        names = sorted(set(map(str, unique_labels)))
    name_to_index = {label: index for index, label in enumerate(names)}
    targets = {name: torch.zeros(len(rows), len(names), dtype=torch.int8) for name, rows in labels.items()}
    for name, rows in labels.items():
        row_indices = [index for index, row in enumerate(rows) for _ in row]
        targets[name][row_indices, [name_to_index[str(label)] for row in rows for label in row]] = 1
    return Multilabel(len(names)), targets, None if are_indices else names


def _to_class_indices(name: str, labels: np.ndarray) -> Tensor:
    is_missing = np.isnan(labels) if labels.dtype.kind == "f" else np.zeros(len(labels), bool)
    indices = np.where(is_missing, IGNORED, labels).astype(np.int64)
    is_invalid = ~is_missing & ((indices != labels) | ((indices < 0) & (indices != IGNORED)))
    if is_invalid.any():
        raise UnsupportedSetupError(
            f"Expected the {name} labels to be names, or whole numbers from 0, but got {labels[is_invalid][0]}. "
            f"Use {IGNORED} for a sample with no label."
        )
    return torch.from_numpy(indices)


def _encode_classes(labels: Mapping[SplitName, np.ndarray]) -> _EncodedLabels:
    classes = None
    are_names = {name: values.dtype.kind not in "fiub" for name, values in labels.items()}
    if any(are_names.values()):
        strings = {name: ["" if label is None else str(label) for label in values] for name, values in labels.items()}
        names = {name: set(values) - _MISSING_NAMES for name, values in strings.items()}
        for name in labels:
            if are_names[name] != are_names["train"] and names[name].isdisjoint(names["train"]):
                raise UnsupportedSetupError(f"Expected the train and {name} labels to be both names or both numbers.")
        classes = sorted(set().union(*names.values()))
        class_to_index = {label: index for index, label in enumerate(classes)}
        labels = {name: np.array([class_to_index.get(label, IGNORED) for label in strings[name]]) for name in strings}
    indices = {name: _to_class_indices(name, values) for name, values in labels.items()}
    return Multiclass(max(2, *(int(values.max()) + 1 for values in indices.values()))), indices, classes


def _encode_labels(labels: Mapping[SplitName, np.ndarray]) -> _EncodedLabels:
    if all(values.ndim == 2 for values in labels.values()):
        return _encode_label_matrices(labels)
    if all(map(_are_collections, labels.values())):
        return _encode_label_collections(labels)
    if any(values.ndim == 2 or _are_collections(values) for values in labels.values()):
        raise UnsupportedSetupError("Expected the labels of every split in the same form.")
    return _encode_classes(labels)


def make_splits_from_arrays(
    pairs: Mapping[SplitName, tuple[Any, Any]],
) -> tuple[dict[SplitName, Split], list[str] | None]:
    """Build splits from `(features, labels)` pairs. Also return the class names, or None for numeric labels."""
    features, labels = {}, {}
    for name, pair in pairs.items():
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise UnsupportedSetupError(f"Expected `{name}=(features, labels)`, but got a {type(pair).__name__}.")
        features[name] = _validate_features(name, pair[0])
        targets = _to_label_array(pair[1])
        labels[name] = targets[:, 0] if targets.shape[1:] == (1,) else targets
        if labels[name].shape[:1] != features[name].shape[:1] or labels[name].ndim > 2:
            raise UnsupportedSetupError(
                f"Expected one label for each of the {len(features[name]):,} {name} samples, but got {targets.shape}."
            )
    widths = {name: split_features.shape[1] for name, split_features in features.items()}
    if len(set(widths.values())) > 1:
        raise UnsupportedSetupError(f"Expected the splits' features to have equal widths, but got {widths}.")
    task, encoded, classes = _encode_labels(labels)
    splits = {
        name: Split(task, {HEAD_INPUT: Shard.from_tensor(values)}, encoded[name], torch.arange(len(values)))
        for name, values in features.items()
    }
    return splits, classes
