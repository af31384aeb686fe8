"""Hash-based training, validation and test splits, which keep duplicates together and are stable as data changes."""

import hashlib
import math
import re
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_ensemble.tasks import infer_task
from lightning_ensemble.utilities.errors import UnsupportedSetupError, import_optional

# A sample's key determines its split. Samples of one group have the same key.
Keys = NDArray[np.uint64]
# `(samples,)` class indices, or `(samples, num_labels)` zeros and ones.
Labels = NDArray[Any]
# A `Part` value per sample.
Parts = NDArray[np.int8]
# A 16-bit hash per cell of a table column.
CellCodes = NDArray[np.uint16]

# One for each split.
_MIN_SAMPLES_PER_CLASS = 3
# Beyond its own fraction, a held-out split takes at most this fraction of the rest of a class.
_MAX_EXCESS_FRACTION = 0.2
# A group is outsized if it exceeds both this fraction of the samples and this multiple of the median group size.
_MAX_GROUP_FRACTION, _MAX_GROUP_SIZE_RATIO = 0.1, 10
# Thousands separators, a separator between letters and a number, and leading zeros.
_IDENTIFIER_FORMATTING = re.compile(
    r"(?<=\d)[,.' ](?=\d{3}(?:[,.' ]\d{3})*$)|(?<=[^\W\d_])[-_ ](?=\d)|(?<!\d)(?<!\d[,.' ])0+(?=\d)"
)
# A row is rarely entered more often than this by mistake.
_MAX_DUPLICATES = 10
# Rows are near duplicates only if fewer rows than this are expected to match one of them by chance.
_MAX_CHANCE_MATCHES = 1e-3
# Numbers are compared at about this fraction of their column's spread.
_RESOLUTION = 1e-3
_MIN_SHARED_VALUE_RATIO = 1.1


class Part(IntEnum):
    """The split of a sample."""

    TRAIN = 0
    VAL = 1
    TEST = 2
    LEFT_OUT = 3


def compute_strata(labels: Labels) -> NDArray[np.int64]:
    """Return each sample's stratum: its class or its rarest label, or -1 if it is unlabeled."""
    tensor = torch.from_numpy(labels)
    return infer_task(tensor, labels.shape[-1]).get_strata(tensor).clamp_min(-1).numpy()


def mix_keys(keys: Keys) -> Keys:
    """Apply the SplitMix64 step, which decorrelates similar keys."""
    keys = keys + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys = (keys ^ (keys >> np.uint64(shift))) * np.uint64(factor)
    return keys ^ (keys >> np.uint64(31))


def hash_bytes(content: bytes | memoryview) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


def normalize_identifier(identifier: str) -> str:
    """Return the same text for "0042" and "42", for "12,001" and "12001", and for "P-007" and "P7"."""
    return _IDENTIFIER_FORMATTING.sub("", identifier)


def is_duplicate_key(keys: Keys) -> NDArray[np.bool_]:
    _, codes, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return counts[codes] > 1


def merge_keys(keys: Keys, links: Keys) -> Keys:
    """Merge the keys of samples that share a key or a link, transitively. A link of 0 is ignored."""
    linked = np.flatnonzero((links != 0) & is_duplicate_key(links))
    if not len(linked):
        return keys
    unique_keys, codes = np.unique(keys, return_inverse=True)
    link_codes = len(unique_keys) + np.unique(links[linked], return_inverse=True)[1]
    size = int(link_codes.max()) + 1
    edges = np.ones(len(linked), bool), (codes[linked], link_codes)
    graph = import_optional("scipy.sparse", "recipes").coo_array(edges, (size, size))
    _, groups = import_optional("scipy.sparse.csgraph", "recipes").connected_components(graph, directed=False)
    groups = groups[: len(unique_keys)]
    # Each group takes its smallest key, so a group usually keeps its split when it gains a sample.
    return unique_keys[np.unique(groups, return_index=True)[1]][groups][codes]


def quantize_values(values: NDArray[np.floating]) -> Keys:
    """Return equal keys for most `values` that differ only in the digits that a spreadsheet drops."""
    distinct = np.unique(values[:: len(values) // 2**14 + 1])
    distinct = distinct[~np.isnan(distinct)]
    spread = np.subtract(*np.quantile(distinct, [0.75, 0.25])) if len(distinct) > 1 else 1.0
    step = 2.0 ** np.floor(np.log2(_RESOLUTION * spread))
    # Adding zero turns -0.0 into 0.0.
    return np.where(np.isnan(values), np.nan, np.round(values / step) + 0.0).view(np.uint64)


def _hash_codes(codes: CellCodes, column_index: int) -> Keys:
    return mix_keys(codes + np.uint64(column_index << 16))


def _compute_log_frequencies(codes: CellCodes) -> NDArray[np.float64]:
    return np.log(np.bincount(codes).clip(1) / len(codes))


def _link_near_duplicates(keys: Keys, columns: Sequence[CellCodes]) -> Keys:
    """Merge the `keys` of rows that are equal in all `columns` but one, where chance does not explain that."""
    half_hashes = np.zeros((2, len(keys)), np.uint64)
    log_matches = np.full(len(keys), np.log(len(keys) / _MAX_CHANCE_MATCHES))
    for index, codes in enumerate(columns):
        half_hashes[index % 2] += _hash_codes(codes, index)
        log_matches += _compute_log_frequencies(codes)[codes]
    hashes = half_hashes.sum(0)
    linked_keys = merge_keys(keys, np.where(log_matches < 0, hashes, 0))
    rows = np.unique(hashes, return_index=True)[1]
    # Rows that differ in one column are equal in either the even or the odd columns.
    shares_half = is_duplicate_key(half_hashes[0, rows]) | is_duplicate_key(half_hashes[1, rows])
    rows = rows[(log_matches[rows] < 0) & shares_half]
    for index, codes in enumerate(columns):
        rare_rows = rows[log_matches[rows] < _compute_log_frequencies(codes)[codes[rows]]]
        if is_duplicate_key(links := hashes[rare_rows] - _hash_codes(codes[rare_rows], index)).any():
            row_links = np.zeros_like(keys)
            row_links[rare_rows] = links
            linked_keys = merge_keys(linked_keys, row_links)
    # A long chain of similar rows is a series of measurements, such as a sensor's.
    _, groups = np.unique(linked_keys, return_inverse=True)
    distinct_row_counts = np.bincount(groups[np.unique(keys, return_index=True)[1]])
    return np.where(distinct_row_counts[groups] <= _MAX_DUPLICATES, linked_keys, keys)


class RowHasher:
    """Builds a content hash per row, one column at a time. A row's hash does not depend on the other rows."""

    def __init__(self, rows: int, is_text: bool) -> None:
        self.keys: Keys = np.zeros(rows, np.uint64)
        self.log_chance = np.zeros(rows, np.float32)
        self.rarest_cell_counts = np.full(rows, rows)
        self.columns: list[CellCodes] = []
        self.is_text = is_text

    def add_column(self, cell_keys: Keys, quantized_keys: Keys | None = None) -> None:
        """Add a column. Near duplicates are compared by its `quantized_keys`, if it has any."""
        self.columns.append(mix_keys(cell_keys if quantized_keys is None else quantized_keys).astype(np.uint16))
        self.keys += mix_keys(cell_keys + np.uint64(len(self.columns)))
        _, codes, counts = np.unique(cell_keys, return_inverse=True, return_counts=True)
        self.log_chance += np.log(counts / len(codes), dtype=np.float32)[codes]
        np.minimum(self.rarest_cell_counts, counts[codes], out=self.rarest_cell_counts)

    def is_common_pattern(self) -> NDArray[np.bool_]:
        """Return a mask of the rows that are equal by chance, as with a few categories. Equal texts never are."""
        _, codes, counts = np.unique(self.keys, return_inverse=True, return_counts=True)
        has_few_patterns = len(self.columns) == 1 or len(counts) <= _MAX_DUPLICATES
        row_count = len(codes)
        counts = counts[codes]
        # A value that hardly occurs outside a set of equal rows is frequent only because they are.
        has_shared_values = has_few_patterns | (self.rarest_cell_counts > _MIN_SHARED_VALUE_RATIO * counts)
        is_expected = has_shared_values & (self.log_chance + np.log(row_count) >= 0) & (not self.is_text)
        return is_expected & (counts > min(_MAX_DUPLICATES, row_count / 20))

    def compute_row_keys(self, labels: NDArray[np.int64]) -> Keys:
        """Return keys that are equal for duplicates and near duplicates, and unique for all other rows."""
        common = np.flatnonzero(self.is_common_pattern())
        order = common[np.lexsort((labels[common], self.keys[common]))]
        keys = self.keys.copy()
        sorted_keys = keys[order]
        keys[order] += mix_keys((np.arange(len(order)) - np.searchsorted(sorted_keys, sorted_keys)).astype(np.uint64))
        return _link_near_duplicates(keys, self.columns)


def check_class_sizes(labels: Labels, classes: Sequence[str], advice: Callable[[int], str]) -> None:
    """Raise if a single-label class is too small to split. `advice` maps a sample's index to a suggested fix."""
    if labels.ndim == 2:
        return
    counts = np.bincount(labels, minlength=len(classes))
    if counts.min() < _MIN_SAMPLES_PER_CLASS:
        raise UnsupportedSetupError(
            f"The class {classes[int(counts.argmin())]!r} has too few samples ({counts.min()}) to split into training, "
            f"validation and test data. Each class needs {_MIN_SAMPLES_PER_CLASS} or more. "
            f"{advice(int(np.argmax(labels == counts.argmin())))}"
        )


def _draw_groups(keys: Keys, salt: int) -> NDArray[np.floating]:
    """Return a number from 0 to 1 for each sample's group, or above 1 for a group that would dominate a split."""
    _, codes, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    is_outsized = sizes > max(_MAX_GROUP_FRACTION * len(keys), _MAX_GROUP_SIZE_RATIO * np.median(sizes))
    return mix_keys(keys ^ mix_keys(np.array([salt], np.uint64))) / 2.0**64 + is_outsized[codes]


def _select_held_out(
    keys: Keys, labels: Labels, fraction: float, salt: int, min_remaining_groups: int
) -> NDArray[np.bool_]:
    """Return the held-out mask. Groups are drawn independently, then moved if a small class has none or too many.

    A sample whose label is negative belongs to no class.
    """
    draws = _draw_groups(keys, salt)
    is_held_out = draws < fraction
    by_class = np.split(np.argsort(labels, kind="stable"), np.bincount(labels + 1).cumsum()[:-1])[1:]
    for rows in by_class:
        class_draws = np.unique(draws[rows])
        max_count = max(1, math.ceil(len(class_draws) * (fraction + _MAX_EXCESS_FRACTION * (1 - fraction))) - 1)
        if len(excess_draws := class_draws[class_draws < fraction][max_count:]):
            is_held_out &= ~np.isin(draws, excess_draws)
    for rows in by_class:
        if len(class_draws := np.unique(draws[rows])) > min_remaining_groups and not is_held_out[rows].any():
            is_held_out |= draws == class_draws[0]
    for rows in by_class:
        # Return to training any held-out group among the last `min_remaining_groups`.
        for draw in np.unique(draws[rows])[-min_remaining_groups:]:
            if draw < fraction or len(np.unique(draws[rows][~is_held_out[rows]])) < min_remaining_groups:
                is_held_out &= draws != draw
    return is_held_out


def split_by_key(
    keys: Keys, labels: Labels, splits: Parts, test_fraction: float, val_fraction: float, seed: int
) -> Parts:
    """Hold out test and validation data from the training samples in `splits`, unless those splits exist."""
    splits = splits.copy()
    fractions = {Part.TEST: test_fraction, Part.VAL: val_fraction}
    requested = [(split, fraction) for split, fraction in fractions.items() if fraction and split not in splits]
    for index, (split, fraction) in enumerate(requested):
        if not len(rows := np.flatnonzero(splits == Part.TRAIN)):
            break
        is_held_out = _select_held_out(keys[rows], labels[rows], fraction, 4 * seed + split, len(requested) - index)
        splits[rows[is_held_out]] = split
    return splits


def split_by_time(times: NDArray[np.floating], splits: Parts, test_fraction: float, val_fraction: float) -> Parts:
    """Hold out the latest samples for testing, and the preceding ones for validation. Equal times share a split."""
    splits = splits.copy()
    for split, fraction in ((Part.TEST, test_fraction), (Part.VAL, val_fraction)):
        rows = np.flatnonzero(splits == Part.TRAIN)
        unique_times, counts = np.unique(times[rows], return_counts=True)
        if fraction and split not in splits and len(unique_times) > 1:
            tail_fractions = counts[::-1].cumsum()[::-1] / len(rows)
            splits[rows[times[rows] >= unique_times[1 + np.abs(tail_fractions[1:] - fraction).argmin()]]] = split
    return splits


def exclude_overlapping_samples(keys: Keys, splits: Parts) -> Parts:
    """Exclude each sample whose key is also in a later user-defined split. Test samples are always kept."""
    splits = splits.copy()
    for split in (Part.TEST, Part.VAL):
        splits[(splits < split) & np.isin(keys, keys[splits == split])] = Part.LEFT_OUT
    return splits


def exclude_leaked_samples(keys: Keys, splits: Parts) -> Parts:
    """Exclude each validation or test sample whose key is also in an earlier split. Training samples are kept."""
    splits = splits.copy()
    for split in (Part.VAL, Part.TEST):
        splits[(splits == split) & np.isin(keys, keys[splits < split])] = Part.LEFT_OUT
    return splits
