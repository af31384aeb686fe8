"""Table splits do not leak: duplicates and groups stay in one split."""

import itertools
import random

import numpy as np
import pytest

from lightning_ensemble.data.sources.splits import Part, merge_keys, split_by_key
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from tests.data.test_table import load_table, make_csv


def make_random_rows(count, seed=0, width=3):
    rng = random.Random(seed)
    return [[f"{rng.gauss(0, 1):.3f}" for _ in range(width)] + [rng.choice("ab")] for _ in range(count)]


def make_visits(make_name, patients=100):
    """Return four rows per patient, all with the same label."""
    labels = random.Random(1).choices("ab", k=patients)
    return [
        [make_name(row // 4), *features[:-1], labels[row // 4]]
        for row, features in enumerate(make_random_rows(4 * patients))
    ]


def load_rows(first_name, rows, **settings):
    return load_table(
        make_csv([[first_name, *(f"x{column}" for column in range(len(rows[0]) - 2)), "y"], *rows]), **settings
    )


def is_each_group_in_one_split(data, groups):
    return len(set(zip(groups, data.parts.tolist(), strict=True))) == len(set(groups))


@pytest.mark.parametrize(
    ("name", "make_name"),
    [
        ("patient_id", lambda number: f"P{number}"),
        ("SubjectNo", lambda number: f"{number}.0"),
        ("who", lambda number: f"Ms {number}x"),
        ("patient_nbr", str),
        ("PatNr", str),
        ("pnr", lambda number: str(number * 7919 % 10_007)),
    ],
)
def test_rows_that_share_an_identifier_stay_together(name, make_name):
    rows = make_visits(make_name)
    data = load_rows(name, rows)
    assert data.summary.columns[0].role == "identifier" and is_each_group_in_one_split(data, [row[0] for row in rows])


@pytest.mark.parametrize(
    ("name", "make_cell", "role"),
    [
        ("id", lambda row: max(row, 1), "identifier"),
        ("id", lambda row: f"{row}.0", "identifier"),
        ("x", lambda row: row + 1, "identifier"),
        ("x", lambda row: row * 7 % 400 * 3, "identifier"),
        ("x", lambda row: 2 * row + row % 2 * (row % 3 == 0), "identifier"),
        ("ACID", lambda row: random.Random(row).randrange(10**6), "input"),
        ("age", lambda row: 10 + row // 5, "input"),
        ("store_id", lambda row: row % 6, "input"),
        ("timestamp", lambda row: 1_709_287_200 + 2 * row, "input"),
    ],
)
def test_identifiers_are_distinguished_from_features(name, make_cell, role):
    rows = [
        [str(make_cell(row)), *features[:-1], "" if row == 7 else "ab"[row < 200]]
        for row, features in enumerate(make_random_rows(400))
    ]
    assert load_rows(name, rows).summary.columns[0].role == role
    assert load_rows(name, rows, numeric=name).summary.columns[0].role == "input"


@pytest.mark.parametrize("digits", [4, 7])
def test_unnamed_identifier_is_detected_despite_mixed_labels(digits):
    numbers = random.Random(2).sample(range(10 ** (digits - 1), 10**digits), 100)
    rows = [
        [*row[:-1], "ba"[row[-1] == "b"]] if index % 10 == 0 else row
        for index, row in enumerate(make_visits(lambda patient: str(numbers[patient])))
    ]
    assert is_each_group_in_one_split(load_rows("code", rows), [row[0] for row in rows])


def test_sparse_identifier_is_forward_filled():
    import pandas as pd

    rows = make_visits(lambda patient: f"P{patient}")
    patients = [row[0] for row in rows]
    frame = pd.DataFrame(rows, columns=["patient", "a", "b", "c", "y"]).set_index(["patient", "a"])
    frame.to_excel("merged.xlsx", startrow=2, startcol=1)
    merged = load_table(None, "merged.xlsx")
    assert merged.cells_of(int(merged.train.rows[-1]))["patient"] and is_each_group_in_one_split(merged, patients)
    blanked = [["" if index % 4 else row[0], *row[1:]] for index, row in enumerate(rows)]
    assert is_each_group_in_one_split(load_rows("patient", blanked), patients)


def test_year_dot_month_values_sort_chronologically():
    data = load_rows(
        "when", [[f"2023.{1 + index % 12}", *row] for index, row in enumerate(make_random_rows(120))], time="when"
    )
    assert set((data.test.rows % 12 + 1).tolist()) == {11, 12}


def test_duplicates_share_a_split_regardless_of_label_and_row_number():
    rows = [[str(number), *row[:-1], "ab"[number % 3 == 0]] for number, row in enumerate(make_random_rows(150) * 2)]
    assert is_each_group_in_one_split(load_rows("id", rows), [row[1] for row in rows])


def test_rows_that_are_equal_by_chance_are_not_duplicates():
    rng = random.Random(0)
    rows = [[rng.choice("uv"), rng.choice("uv"), rng.choice("ab")] for _ in range(400)]
    data = load_rows("color", rows)
    assert (
        len({tuple(rows[row][:2]) for row in data.train.rows})
        == 4
        == len({tuple(rows[row][:2]) for row in data.test.rows})
    )


def test_explicit_group_column_need_not_be_an_identifier():
    rows = [[f"site {number % 8}", *row] for number, row in enumerate(make_random_rows(200))]
    assert is_each_group_in_one_split(load_rows("site", rows, group="site"), [row[0] for row in rows])
    assert not is_each_group_in_one_split(
        load_rows("patient", make_visits(str), group=[]), [row[0] for row in make_visits(str)]
    )
    with pytest.raises(UnsupportedSetupError, match="cannot be divided"):
        load_rows("site", [["one", *row] for row in make_random_rows(50)], group="site")


@pytest.mark.parametrize(
    "rows", [[[str(number), *row] for number, row in enumerate(make_random_rows(400))], make_visits(str)]
)
def test_splits_are_stable_under_relabeling_appending_and_sorting(rows):
    def get_splits_by_row(rows):
        return dict(zip((tuple(row[1:-1]) for row in rows), load_rows("patient", rows).parts.tolist(), strict=True))

    corrected = [[*row[:-1], "ba"[row[-1] == "b"]] if number % 40 == 0 else row for number, row in enumerate(rows)]
    added = [[str(1000 + number), *row] for number, row in enumerate(make_random_rows(30, seed=5))]
    assert (
        get_splits_by_row(sorted(corrected + added, key=lambda row: row[2])).items() >= get_splits_by_row(rows).items()
    )


def test_chronological_split_holds_out_the_latest_rows():
    days = [number * 37 % 100 for number in range(200)]
    rows = [
        [f"{1 + day % 25}/{1 + day // 25}/2024", *row] for day, row in zip(days, make_random_rows(200), strict=True)
    ]
    data = load_rows("date", rows, time="date")
    assert data.parts.tolist() == [Part.TEST if day >= 80 else Part.VAL if day >= 72 else Part.TRAIN for day in days]


def test_test_file_uses_the_schema_and_its_duplicates_are_excluded_from_training():
    rows, later = (
        make_visits(str),
        [[f"{95 + number}", *row] for number, row in enumerate(make_random_rows(20, seed=3))],
    )
    other_spelling = [["Y", "x2", "x1", "x0", "Patient"], *([f"{row[-1]}.", *row[-2::-1]] for row in [*later, rows[0]])]
    with open("later.csv", "w") as file:
        file.write(make_csv(other_spelling, ";"))
    data = load_rows("patient", rows, test_path="later.csv")
    assert data.train.inputs[data.test.rows[0]].tolist() == pytest.approx([float(cell) for cell in later[0][1:-1]])
    assert len(data.test) == 21 and np.flatnonzero(data.parts == Part.LEFT_OUT).tolist() == [0]
    assert "share an identifier" in data.summary.warnings[0]
    assert (load_rows("patient", rows, test_path="later.csv", group="patient").parts == Part.LEFT_OUT).sum() == 24


@pytest.mark.parametrize(
    "make_cell",
    [{"a": "0", "b": "1"}.get, {"a": "", "b": "closed"}.get, lambda label: f"{ord(label) + random.random()}"],
)
def test_target_leakage_is_reported(make_cell):
    (warning,) = load_rows("status", [[make_cell(row[-1]), *row] for row in make_random_rows(200)]).summary.warnings
    assert "'status' alone predicts the label" in warning


@pytest.mark.parametrize("seed", range(20))
def test_splits_have_every_class_and_the_requested_fractions(seed):
    generator = np.random.default_rng(seed)
    labels = np.repeat(np.arange(6), [3, 3, 4, 5, 8, 5000])
    keys = generator.integers(1, 2**63, len(labels)).astype(np.uint64)
    parts = split_by_key(keys, labels, np.zeros(len(labels), np.int8), 0.2, 0.1, seed)
    assert len(set(zip(labels, parts, strict=True))) == 18
    assert np.bincount(parts) / len(parts) == pytest.approx([0.72, 0.08, 0.2], abs=0.025)


@pytest.mark.parametrize("seed", range(5))
def test_merged_keys_are_the_connected_components(seed):
    keys, links = np.random.default_rng(seed).integers(0, 60, (2, 50)).astype(np.uint64)
    related = (keys[:, None] == keys) | ((links[:, None] == links) & (links != 0))
    result = merge_keys(keys, links)
    assert np.array_equal(result[:, None] == result, np.linalg.matrix_power(related.astype(float), 50) > 0)


def test_leading_zeros_do_not_divide_a_group():
    rows = [[f"{int(row[0]):0{1 + 3 * (index % 2)}}", *row[1:]] for index, row in enumerate(make_visits(str))]
    assert is_each_group_in_one_split(load_rows("patient", rows, group="patient"), [int(row[0]) for row in rows])


@pytest.mark.parametrize(
    "spellings",
    [("{:,}", "{}"), ("P-{:06}", "p{}"), ("{:_}", "{:_}.0"), ("P{}", '"', '"', '"')],
    ids=["thousands", "prefix", "decimals", "ditto"],
)
def test_spellings_of_an_identifier_do_not_divide_a_group(spellings):
    rows = [
        [spellings[index % len(spellings)].format(12_000 + index // 4), *row]
        for index, row in enumerate(make_random_rows(400))
    ]
    quoted_rows = [['"' + row[0].replace('"', '""') + '"', *row[1:]] for row in rows]
    assert is_each_group_in_one_split(load_rows("patient_id", quoted_rows), np.arange(400) // 4)


@pytest.mark.parametrize(("name", "group_count"), [("patient_id", 8), ("Name", 80)])
def test_few_patients_and_plain_names_are_groups(name, group_count):
    groups = np.arange(320) % group_count
    data = load_rows(name, [[f"Smith {group}", *row] for group, row in zip(groups, make_random_rows(320), strict=True)])
    assert data.summary.columns[0].role == "identifier" and is_each_group_in_one_split(data, groups)


@pytest.mark.parametrize(("digit_count", "second_date"), [(15, "2024-03-14"), (7, "2024-03-14"), (17, "2024-05-20")])
def test_near_duplicate_rows_stay_together(digit_count, second_date):
    values = np.random.default_rng(0).normal(size=(200, 6))
    rows = [
        [date, *(f"{value:.{digits}g}" for value in row), "ab"[index % 2]]
        for date, digits in (("2024-03-14", 17), (second_date, digit_count))
        for index, row in enumerate(values)
    ]
    assert is_each_group_in_one_split(load_rows("exported", rows), np.arange(400) % 200)


def test_rows_that_are_similar_by_design_are_not_linked():
    factorial_rows = [[*map(str, levels), "ab"[sum(levels) % 2]] for levels in itertools.product(range(4), repeat=5)]
    sensor_rows = [
        [*(f"{(index + column) // 6}.{column + 1}" for column in range(6)), "ab"[index % 2]] for index in range(900)
    ]
    for rows in (factorial_rows, sensor_rows):
        assert "duplicates" not in " ".join(load_rows("first", rows).summary.split)


def test_missing_value_marker_is_not_a_group():
    rows = make_visits(str)
    unknown_rows = [["-999.0", *row] for row in make_random_rows(2 * len(rows))]
    data = load_rows("patient", rows + unknown_rows, missing="-999")
    patients = [row[0] for row in rows]
    assert len(set(zip(patients, data.parts[: len(rows)], strict=True))) == len(set(patients))
    assert {Part.TRAIN, Part.TEST} <= set(data.parts[len(rows) :])


def test_duplicates_that_link_groups_are_not_scored():
    sources = random.Random(0).choices(make_random_rows(400), k=800)
    data = load_rows("patient", [[f"P{index // 4}", *row] for index, row in enumerate(sources)])
    is_used = data.parts != Part.LEFT_OUT
    for groups in ([row[0] for row in sources], np.arange(800) // 4):
        used_groups = np.asarray(groups)[is_used]
        assert len(set(zip(used_groups, data.parts[is_used], strict=True))) == len(set(used_groups))
    assert len(data.train) > 500 and "are not scored" in data.summary.warnings[0]


@pytest.mark.parametrize("seed", range(4))
def test_outsized_duplicate_group_stays_in_training(seed):
    rows = make_random_rows(600, width=4)
    data = load_rows("first", rows[:1] * 300 + rows, seed=seed)
    assert (data.parts[:301] == Part.TRAIN).all() and "301 rows are duplicates" in " ".join(data.summary.split)


def test_target_leakage_is_reported_at_98_percent_accuracy():
    rng, rows = random.Random(0), make_random_rows(1300)
    boats = [f"boat {rng.randrange(27)}" if (row[-1] == "a") != (rng.random() < 0.02) else "" for row in rows]
    (warning,) = load_rows("boat", [[boat, *row] for boat, row in zip(boats, rows, strict=True)]).summary.warnings
    assert "'boat' alone predicts the label" in warning


def test_small_class_stays_mostly_in_training():
    generator, labels = np.random.default_rng(0), np.repeat(np.arange(200), 8)
    keys = generator.integers(1, 2**63, len(labels)).astype(np.uint64)
    parts = split_by_key(keys, labels, np.zeros(len(labels), np.int8), 0.2, 0.1, 0)
    assert np.bincount(labels[parts == Part.TRAIN]).min() == 5
