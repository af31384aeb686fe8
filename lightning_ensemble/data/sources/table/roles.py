"""Detection of the columns that are not valid features: identifiers, free text, and columns that leak the label."""

import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_ensemble.data.sources.splits import Keys, Labels, hash_bytes, mix_keys, normalize_identifier
from lightning_ensemble.data.sources.table import cells
from lightning_ensemble.data.sources.table.cells import Cells, Floats, fold_text
from lightning_ensemble.data.sources.table.columns import Kind, infer_kind
from lightning_ensemble.data.sources.table.labels import NO_LABEL
from lightning_ensemble.data.sources.table.parsed_table import ParsedTable

Role = Literal["input", "label", "identifier", "group", "time", "ignored", "unused"]
NameKind = Literal["individual", "identifier", "other"]
Codes = NDArray[np.integer]

# Names of people and companies have fewer words.
_MIN_FREE_TEXT_WORDS = 4
# Enough rows to detect an identifier in a table of any length.
_MAX_SAMPLE_ROWS = 200_000
# With more unique pairs than this, each is too rare to be a useful category.
_MAX_PAIR_CATEGORIES = 50
_DITTO_MARKS = frozenset({'"', "\u201d", "\u3003", "ditto"})

_ID_WORDS = frozenset({"id", "uuid", "guid", "key", "identifier"})
_NUMBER_WORDS = frozenset({"no", "nr", "nbr", "num", "number", "nummer", "code", "name", "#"})
_INDIVIDUAL_NAMES = """patient subject participant person user customer client student employee member respondent
account household family donor animal speaker author player driver applicant mrn usubjid subjid pid
pat patienten pt pers cust kunden hh case fall chart dossier mouse nhs seqn eid ipp"""
_INDIVIDUALS = frozenset(_INDIVIDUAL_NAMES.split())
_ROW_NAMES = re.compile(r"index( level \d+)?|unnamed.*|row( no| number)?|(full )?name|#|no|nr|s no|sl no")
# With fewer unique values than this, a column such as `store_id` is categorical.
_MIN_GROUPS: dict[NameKind, int] = {"individual": 10, "identifier": 21, "other": 21}
# An identifier column may have a few duplicate rows.
_MIN_UNIQUE_FRACTION = 0.9
# Values with at least this many expected ties, and almost no observed ties, are serial numbers.
_MIN_EXPECTED_TIES = 8
# A postal code has five digits, and is a valid feature.
_MIN_CODE_DIGITS = 6
# The within-value label agreement that indicates an identifier. A real category, such as a town, can reach 0.5.
_MIN_TEXT_AGREEMENT, _MIN_INTEGER_AGREEMENT = 0.9, 0.4

# The target leakage check sorts every column, and more rows do not change its result.
_MAX_LEAKAGE_ROWS = 20_000
# In fewer rows, a column can separate the classes by chance.
_MIN_LEAKAGE_ROWS = 30
# The balanced accuracy from which a column counts as target leakage.
_MIN_LEAKAGE_RECALL = 0.95
# Enough for every category that is encoded.
_MAX_BINS = 255


@dataclass
class ColumnRoles:
    """Each column's role, its type and the reason for its role, by column index."""

    roles: dict[int, Role] = field(default_factory=dict)
    kinds: dict[int, Kind] = field(default_factory=dict)
    reasons: dict[int, str] = field(default_factory=dict)

    def get_indices(self, *roles: Role) -> list[int]:
        return [index for index, role in sorted(self.roles.items()) if role in roles]


def assign_roles(
    table: ParsedTable, labels: Labels, user_roles: dict[int, Role], user_kinds: dict[int, Kind], missing: list[str]
) -> ColumnRoles:
    """Infer each column's role and type, except where `user_roles` or `user_kinds` sets them."""
    result = ColumnRoles(dict(user_roles))
    rows = _find_unique_rows(table, labels, result.get_indices("label"))
    for index, (name, column) in enumerate(zip(table.names, table.columns, strict=True)):
        kind = result.kinds[index] = user_kinds.get(index) or infer_kind(column, missing)
        if index in user_roles:
            continue
        role: Role = "input"
        if index in user_kinds:
            pass
        elif all(fold_text(cell) in cells.BLANK for cell in set(cells.sample_cells(column))):
            role, result.reasons[index] = "unused", "it is empty"
        elif kind == "category" and is_free_text(column):
            role = "unused"
            result.reasons[index] = f"free text; `run text` and `audit` read it with `data.text={name}`"
        elif kind == "category" and _has_number_pairs(column):
            role, result.reasons[index] = "unused", "two numbers in a cell; give each a column to learn from them"
        elif reason := _detect_identifier(name, column.take(rows), kind, labels[rows]):
            key = "data.numeric" if kind == "number" else "data.categorical"
            role, result.reasons[index] = "identifier", f"{reason}; list it in `{key}` to learn from it"
        elif classify_name(name) == "identifier" and kind == "number" and _parse_integers(column) is not None:
            # The few values of a column such as `store_id` are unordered.
            result.kinds[index] = "category"
        result.roles[index] = role
    return result


def _find_unique_rows(table: ParsedTable, labels: Labels, targets: list[int]) -> NDArray[np.intp]:
    """Return the indices of the labeled rows, with one index per set of exact duplicates."""
    keys = np.zeros(min(len(table), _MAX_SAMPLE_ROWS), np.uint64)
    for index, column in enumerate(table.columns):
        if index not in targets:
            keys = mix_keys(keys + cells.factorize(column[: len(keys)])[1].astype(np.uint64))
    rows = np.sort(np.unique(keys, return_index=True)[1])
    return rows[labels[rows] != NO_LABEL]


def is_free_text(column: Cells) -> bool:
    sample = cells.sample_cells(column)
    is_long = statistics.median(len(cell.split()) for cell in sample) >= _MIN_FREE_TEXT_WORDS
    return is_long and 2 * len(set(sample)) > len(sample)


def _has_number_pairs(column: Cells) -> bool:
    """Return whether the column holds many unique pairs of numbers, such as the blood pressure 120/80."""
    unique_cells = {cell for cell in cells.sample_cells(column) if not cells.is_missing(cell)}
    return len(unique_cells) > _MAX_PAIR_CATEGORIES and all(
        re.fullmatch(r"\d{2,3} ?/ ?\d{2,3}", cell) for cell in unique_cells
    )


def _normalize_cell(cell: str) -> str:
    return normalize_identifier(fold_text(cell).removesuffix(".0").removesuffix(",0"))


def hash_identifiers(column: Cells, markers: Sequence[str] = ()) -> Keys:
    """Hash identifiers, equally for "7", "007" and "7.0". An empty cell or one of `markers` hashes to 0."""
    missing = cells.MISSING | _DITTO_MARKS | set(map(_normalize_cell, markers))
    return cells.map_cells(
        column, lambda cell: 0 if (text := _normalize_cell(cell)) in missing else hash_bytes(text.encode()), np.uint64
    )


def _parse_integers(column: Cells) -> Floats | None:
    """Return the values, with NaN for missing cells, or None if the column does not hold plain integers."""
    text = cells.as_text(column)
    for cell in set(cells.sample_cells(text)):
        if not cells.is_missing(cell) and not cell.removesuffix(".0").removesuffix(",0").lstrip("-").isdecimal():
            return None
    return cells.read_numbers(text, "," if pc.any(pc.ends_with(text, ",0")).as_py() else ".")[0]


def classify_name(name: str) -> NameKind:
    words = re.findall(r"[^\W_]+|#", fold_text(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))
    stem = re.sub("(id|no|nr|nbr|nummer)$", "", "".join(words))
    # These also name measurements and seasons, unless a word such as "id" follows.
    is_ambiguous = "".join(words) in ("pt", "pat", "hh", "fall", "case")
    is_individual = bool({stem, "".join(words)} & _INDIVIDUALS) and not is_ambiguous
    has_id_suffix = len(words) > 1 and words[-1] in _ID_WORDS | _NUMBER_WORDS
    if words == ["id"] or is_individual or (has_id_suffix and words[-2] in _INDIVIDUALS):
        return "individual"
    is_named = words and (words[-1] in _ID_WORDS or words[0] == "id" or _ROW_NAMES.fullmatch(" ".join(words)))
    return "identifier" if is_named else "other"


def _is_timestamp(name: str, values: Floats) -> bool:
    """Return whether the column holds Unix timestamps, which would otherwise look like serial numbers."""
    return bool(re.search("time|epoch|stamp|date", name.casefold()) and np.nanmin(values) > 1e8)


def _is_serial_number(values: Floats) -> bool:
    """Return whether integers cover their range too evenly to be measurements, regardless of the row order."""
    unique_values = np.unique(values)
    if len(unique_values) < 4 or np.abs(unique_values).max() > 2**53:
        return False
    steps = np.diff(unique_values).astype(np.int64)
    lower, upper = np.quantile(unique_values, [0.25, 0.75])
    expected_ties = len(values) ** 2 / (4 * (upper - lower) / np.gcd.reduce(steps))
    ties = len(values) - len(unique_values)
    has_few_ties = ties <= min(expected_ties / _MIN_EXPECTED_TIES, (1 - _MIN_UNIQUE_FRACTION) * len(values))
    return bool(has_few_ties and (expected_ties >= _MIN_EXPECTED_TIES or (steps == 1).all()))


def _has_repeated_codes(values: Floats) -> bool:
    """Return whether long integers of similar length repeat, which unrounded measurements would not."""
    unique_values = np.unique(values)
    digits = np.log10(np.maximum(unique_values[[0, -1]], 1)).astype(int) + 1
    are_dates = digits[0] in (6, 8) and np.isin(unique_values[[0, -1]] // 10 ** (digits[0] - 2), (19, 20)).all()
    is_rounded = np.bincount((unique_values % 10).astype(int)).max() > len(unique_values) / 3
    is_long = digits[0] >= _MIN_CODE_DIGITS and digits[1] - digits[0] <= 1
    return bool(is_long and 2 * len(unique_values) <= len(values) and not are_dates and not is_rounded)


def _compute_label_agreement(codes: Codes, labels: Codes) -> float:
    """Return Cohen's kappa for the labels of rows that share a code: 1 if they always agree, and 0 at chance."""
    sizes = np.bincount(codes)
    joint = np.unique(codes.astype(np.int64) * (labels.max() + 1) + labels, return_counts=True)[1]
    pairs = float((sizes * (sizes - 1.0)).sum())
    chance = float(np.square(np.bincount(labels) / len(labels)).sum())
    # The estimate is significant only if enough pairs with different labels are expected.
    if pairs * (1 - chance) < 40:
        return 0.0
    return (float((joint * (joint - 1.0)).sum()) / pairs - chance) / (1 - chance)


def _is_ordinal(codes: Codes, labels: Codes) -> bool:
    """Return whether adjacent values also share their label, as when it depends on age. `codes` are ranks."""
    return _compute_label_agreement(codes // 3, labels) > _compute_label_agreement(codes, labels) / 2


def _detect_identifier(name: str, column: Cells, kind: Kind, labels: Labels) -> str | None:
    """Return the reason why a column is an identifier, or None. Its rows must be labeled, and not duplicates."""
    name_kind = classify_name(name)
    integers = _parse_integers(column) if kind == "number" else None
    if integers is not None:
        has_value, codes = ~np.isnan(integers), np.unique(integers, return_inverse=True)[1]
        integers = integers[has_value]
    elif kind == "category" or (kind == "number" and name_kind == "individual"):
        keys = hash_identifiers(column)
        has_value, codes = keys != 0, np.unique(keys, return_inverse=True)[1]
    else:
        return None
    codes, labels = codes[has_value], labels[has_value]
    if not (unique_count := len(np.unique(codes))):
        return None
    is_unique = unique_count >= _MIN_UNIQUE_FRACTION * len(codes) and unique_count > 3
    is_unambiguous = name_kind == "individual" and re.search("(?i)patient|participant|.id$", name)
    has_groups = unique_count >= (2 if is_unambiguous else _MIN_GROUPS[name_kind])
    if name_kind != "other" and (is_unique or has_groups):
        return "by its name"
    if integers is None and (is_unique or (has_groups and 2 * unique_count >= len(codes))):
        return "most of its values differ"
    if integers is not None and not _is_timestamp(name, integers):
        if _is_serial_number(integers):
            return "it numbers the rows"
        if has_groups and _has_repeated_codes(integers):
            return "its long numbers recur"
    # A low-cardinality category may legitimately determine the label. Only small groups indicate an identifier.
    has_small_groups = has_groups and 20 * unique_count >= len(codes)
    min_agreement = _MIN_TEXT_AGREEMENT if integers is None else _MIN_INTEGER_AGREEMENT
    if has_small_groups and _compute_label_agreement(codes, labels) > min_agreement:
        is_measurement = integers is not None and _is_ordinal(codes, labels)
        return None if is_measurement else "rows that share a value share their label"
    return None


def _count_neighbor_hits(column: NDArray[np.floating], labels: NDArray[np.int64]) -> NDArray[np.intp]:
    """For each class, count the rows whose neighbor in the column's order has their label."""
    ordered = labels[column.argsort(kind="stable")]
    # Each class has one first row, whose neighbor belongs to another class.
    return np.bincount(ordered[1:][ordered[1:] == ordered[:-1]], minlength=labels.max() + 1) + 1


def _count_bin_hits(column: NDArray[np.floating], labels: NDArray[np.int64]) -> NDArray[np.intp]:
    """For each class, count the rows whose label wins the class-balanced vote of the other rows in their bin."""
    unique_values, bins, sizes = np.unique(column, return_inverse=True, return_counts=True)
    if len(unique_values) > (bin_count := min(_MAX_BINS, len(column) // 5)):
        bins = (sizes.cumsum() * bin_count // len(column))[bins]
    class_counts = np.maximum(np.bincount(labels), 1)
    votes = np.zeros((bins.max() + 1, len(class_counts)))
    np.add.at(votes, (bins, labels), 1 / class_counts[labels])
    second, first = np.sort(votes, 1)[bins, -2:].T
    own_votes = votes[bins, labels]
    is_hit = (own_votes == first) & (own_votes - 1 / class_counts[labels] > second + 1e-9)
    return np.bincount(labels[is_hit], minlength=len(class_counts))


def find_leaking_columns(values: NDArray[np.floating], labels: Labels, keys: Keys, rows: NDArray[np.intp]) -> list[int]:
    """Return the indices of the columns that alone predict nearly all labels, by leave-one-out balanced accuracy.

    Only one of `rows` per group key is used, so that duplicates do not inflate the accuracy.
    """
    sample = rows[np.unique(keys[rows], return_index=True)[1]][:_MAX_LEAKAGE_ROWS]
    labels = labels[sample]
    counts = np.bincount(labels)
    if len(sample) < _MIN_LEAKAGE_ROWS or (is_scored := counts >= 5).sum() < 2:
        return []

    def predicts_labels(column: NDArray[np.floating]) -> bool:
        hit_counts = (count_hits(column, labels) for count_hits in (_count_neighbor_hits, _count_bin_hits))
        return any((hits[is_scored] / counts[is_scored]).mean() >= _MIN_LEAKAGE_RECALL for hits in hit_counts)

    return [index for index in range(values.shape[1]) if predicts_labels(values[sample, index])]
