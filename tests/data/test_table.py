import gzip
import math
import random
from datetime import date
from pathlib import Path

import pytest
import torch

from lightning_ensemble import LightningEnsembleWarning
from lightning_ensemble.cli.new_inputs import read_new_rows
from lightning_ensemble.data.sources import Table
from lightning_ensemble.data.sources.table.parsed_table import ReadOptions
from lightning_ensemble.utilities.errors import UnsupportedSetupError

HEADER = ["Patient ID", "weight", "city", "visits", "seen", "Outcome"]


def make_rows(count=60):
    rng = random.Random(0)
    return [
        [
            f"{100 + 7 * row}",
            f"{50 + 20 * (row % 2) + rng.random() * 20:.2f}",
            rng.choice(["Oslo", "Lima", "São Paulo"]),
            str(rng.randrange(5)) if row % 9 else "",
            f"2024-03-{1 + row % 28:02}",
            ["ill", "well"][row % 2],
        ]
        for row in range(count)
    ]


def make_csv(table=None, separator=",", ending="\n"):
    return "".join(separator.join(row) + ending for row in table or [HEADER, *make_rows()])


def modify_column(column, change):
    return [
        HEADER,
        *(
            [change(cell, number) if column_index == column else cell for column_index, cell in enumerate(row)]
            for number, row in enumerate(make_rows())
        ),
    ]


def load_table(content, name="table.csv", **settings):
    Path(name).parent.mkdir(exist_ok=True)
    if content is not None:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    data = Table(name, **settings)
    data.setup("fit")
    return data


def assert_same_data(data, clean):
    torch.testing.assert_close(data.train.inputs, clean.train.inputs, equal_nan=True, rtol=0, atol=0)
    assert data.labels.tolist() == clean.labels.tolist() and data.parts.tolist() == clean.parts.tolist()
    assert data.classes == ["ill", "well"]


def make_decimal_comma_csv(separator):
    return make_csv(separator=separator).replace(".", ",")


VARIANTS = {
    "semicolons and decimal commas": make_decimal_comma_csv(";"),
    "tabs and decimal commas": make_decimal_comma_csv("\t"),
    "pipes and decimal commas": make_decimal_comma_csv("|"),
    "a line that names the separator": "sep=;\n" + make_csv(separator=";"),
    "byte-order mark and CRLF": "\ufeff" + make_csv(ending="\r\n"),
    "cp1252": make_csv().encode("cp1252"),
    "UTF-16": make_csv(separator="\t").encode("utf-16"),
    "blank rows": "\n" + make_csv().replace("well\n", "well\n\n,,,,,\n"),
    "padded cells": make_csv(separator=" , "),
    "title": "Patients, spring\n\n" + make_csv(),
    "padded title and details": "Patients,,,,,\nExported,2024-05-01,,,,\n,,,,,\n" + make_csv(),
    "group names and units": make_csv(
        [["Who", "Body", "", "", "", ""], HEADER, ["", "kg", "", "-", "", ""], *make_rows()]
    ),
    "totals and a footnote": make_csv() + "Total,4200.5,,90,,\nSource: the clinic\n",
    "a comment with as many cells": "# a,b,c,d,e,f\n" + make_csv(),
    "a survey's rows of wording": make_csv(
        [HEADER, [f"Your {name}?" for name in HEADER], [f"Q{name}" for name in HEADER], *make_rows()]
    ),
    "laboratory flags": make_csv(modify_column(1, lambda cell, number: cell + {3: " H", 8: " L"}.get(number, ""))),
    "trailing separator": make_csv(ending=",\n"),
    "quoted": make_csv([[f'"{cell}"' for cell in row] for row in [HEADER, *make_rows()]], ", "),
    "R's row names": make_csv([HEADER, *([f'"{number}"', *row] for number, row in enumerate(make_rows(), 1))]),
    "letter case": make_csv(modify_column(2, lambda cell, number: cell.upper() if number % 2 else cell)).replace(
        "ill\n", "ILL\n", 3
    ),
    "a period after a label": make_csv().replace("well\n", "well.\n", 10),
    "day first": make_csv(modify_column(4, lambda cell, _: f"{cell[8:]}/03/2024")),
    "month names": make_csv(modify_column(4, lambda cell, _: f"{cell[8:]}-Mar-24")),
    "other missing values": make_csv(modify_column(3, lambda cell, _: cell or "n.d.")),
    "units": make_csv(modify_column(1, lambda cell, _: f"{cell} kg")),
    "rupees": make_csv(modify_column(1, lambda cell, _: f"₹{cell}")),
    "identifiers as floats": make_csv(modify_column(0, lambda cell, _: f"{cell}.0")),
    "a repeated header": make_csv([HEADER, *make_rows()[:20], HEADER, *make_rows()[20:]]),
    "stray quotes": make_csv(modify_column(0, lambda cell, number: '"' * (number in (10, 50)) + cell)),
    "a long cell": make_csv(modify_column(0, lambda cell, number: "x" * 200_000 if number == 3 else cell)),
    "a cell of several lines": make_csv(
        modify_column(0, lambda cell, number: f'"{cell}\nsee, below"' if number == 3 else cell)
    ),
}


@pytest.fixture(scope="module")
def clean_tables(tmp_path_factory):
    """The reference table, loaded with the default target and with a named one."""
    path = tmp_path_factory.mktemp("clean") / "table.csv"
    return load_table(make_csv(), path), load_table(make_csv(), path, target="outcome")


@pytest.mark.parametrize("name", VARIANTS)
def test_file_variants_load_identically(name, clean_tables):
    clean, clean_with_target = clean_tables
    assert_same_data(load_table(VARIANTS[name], target="OUTCOME"), clean_with_target)
    assert_same_data(load_table(VARIANTS[name]), clean)


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.filterwarnings("ignore:Skipped .* the (header|data)", "ignore:Line 12 opens a quote")
def test_predict_reads_file_variants(name, clean_tables):
    clean, _ = clean_tables
    Path("new.csv").write_bytes(VARIANTS[name].encode() if isinstance(VARIANTS[name], str) else VARIANTS[name])
    values = read_new_rows(Path("new.csv"), clean.schema, ReadOptions()).inputs
    torch.testing.assert_close(values, clean.train.inputs, equal_nan=True)


def test_other_formats_load_identically():
    import duckdb
    import openpyxl

    clean, workbook = load_table(make_csv()), openpyxl.Workbook()
    workbook.active.append(["Read me"])
    sheet = workbook.create_sheet("Patients")
    typed = [[int(a), float(b), c, int(d) if d else None, date.fromisoformat(e), f] for a, b, c, d, e, f in make_rows()]
    for row in (["Spring"], [], HEADER, *typed):
        sheet.append([None, *row])
    workbook.save("table.xlsx")
    Path("weight=40").mkdir()
    duckdb.sql("COPY (FROM 'table.csv') TO 'weight=40/table[1].parquet'")
    for name in ("table.xlsx", "weight=40/table[1].parquet"):
        assert_same_data(load_table(None, name), clean)
    assert load_table(None, "table.xlsx").all_names() == clean.all_names()
    assert_same_data(load_table(gzip.compress(make_csv().encode()), "table.csv.gz"), clean)
    torch.testing.assert_close(load_table(make_csv(make_rows())).train.inputs, clean.train.inputs, equal_nan=True)
    reordered = load_table(make_csv([row[::-1] for row in [HEADER, *make_rows()]]), target="outcome")
    assert torch.equal(reordered.train[0][0], clean.train[0][0])
    assert reordered.model_arguments() == clean.model_arguments()
    aligned = "".join(f"{row[1]:>9}  {row[5]}\n" for row in [HEADER, *make_rows()])
    assert torch.equal(load_table(aligned).train.inputs, clean.train.inputs[:, :1])


def read_second_column(cells, separator=";", **settings):
    data = load_table(make_csv(modify_column(1, lambda _, number: cells[number % len(cells)]), separator), **settings)
    return data.schema.columns[0], data.train.inputs[: len(cells), 0].tolist()


NUMBERS = [f"{number}.5" for number in range(12)]


@pytest.mark.parametrize(
    ("cells", "settings", "kind", "expected"),
    [
        (["5-", "(6)", "\u22127"], {}, "number", [-5, -6, -7]),
        (["1.005", "2.000"], {"decimal": ","}, "number", [1005, 2000]),
        (["1.005", "2.000"], {"decimal": "."}, "number", [1.005, 2]),
        (["1 005,5 €", "7 €"], {}, "number", [1005.5, 7]),
        (["<1.5", ">20", *NUMBERS], {"below_limit": 0.5}, "number", [0.75, 20]),
        (["refused", *NUMBERS], {}, "number", [math.nan, 0.5]),
        (["-999", "3"], {"missing": [-999]}, "number", [math.nan, 3]),
        (["1.5e40", "2e-50"], {}, "number", [1.5e40, 2e-50]),
        (["06:30", "11:15:36 PM"], {}, "time", [6.5, 23.26]),
        (["1970-01-02T06:00:00+06:00", "1970-01-01 16:00 PST"], {}, "date", [1, 1]),
        (["12/31/69", "1/2/70", "1/1/00"], {}, "date", [-1, 1, 10_957]),
        (["02JAN1970", "Feb-1970", "1970-03"], {}, "date", [1, 31, 59]),
        (["1 days 01:30:00", "0:15:00"], {}, "time", [25.5, 0.25]),
        (["5.5 CR", "6.5 DR"], {}, "number", [5.5, -6.5]),
        (["02.01.1970"], {}, "date", [1]),
        (["1", "2", "3+"], {}, "category", [0, 1, 2]),
        (["00501", "02134"], {}, "category", [1, 0]),
        (["DE", "NA", ""], {}, "category", [0, 1, -1]),
        (["1.2.3", "1.10.1"], {}, "category", [1, 0]),
    ],
)
def test_formatted_cells_are_parsed(cells, settings, kind, expected):
    column, values = read_second_column(cells, **settings)
    assert column.kind == kind and values[: len(expected)] == pytest.approx(expected, nan_ok=True, abs=0, rel=1e-6)


def test_close_timestamps_stay_distinct():
    data = load_table("when,y\n" + "".join(f"2024-03-01 10:00:{second:02},{second % 2}\n" for second in range(60)))
    assert data.encoder(data.train.inputs)[:, 0].diff().tolist() == pytest.approx([0.058] * 59, abs=0.01)


def test_summary_lists_roles_and_skipped_rows():
    table = [[*row, f"seen again on day {number}"] for number, row in enumerate(make_rows())]
    table[4][5] = ""
    data = load_table("Title\n" + make_csv([[*HEADER, "note"], *table]), target="outcome")
    assert [column[:3] for column in data.summary.columns] == [
        ("Patient ID", "identifier", "number"),
        ("weight", "input", "number"),
        ("city", "input", "category"),
        ("visits", "input", "number"),
        ("seen", "input", "date"),
        ("Outcome", "label", "class"),
        ("note", "unused", "text"),
    ]
    assert [(counts.name, sum(counts[1:])) for counts in data.summary.classes] == [("ill", 29), ("well", 30)]
    for expected_text in (
        "Read 60 rows",
        "1 row above the header (line 1)",
        "1 row with no label (line 7)",
        "free text",
    ):
        assert expected_text in str(data.summary)
    assert data.encoder(data.train.inputs[data.train.rows])[:, 0].mean() == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize(
    ("labels", "settings", "classes"),
    [
        (["1.1", "1.10", "010", "10"], {}, ["1.1", "1.10", "010", "10"]),
        (["1", "1", "1.0", "0"], {}, ["0", "1"]),
        ([">50K", ">50K.", "<=50K"], {}, ["<=50K", ">50K"]),
        (["Na", "K", "#VALUE!", "-"], {}, ["K", "Na"]),
        (["+", "-"], {}, ["+", "-"]),
        (["AA", "Aa", "aa"], {"exact_labels": True}, ["AA", "Aa", "aa"]),
    ],
)
def test_label_spellings_map_to_classes(labels, settings, classes):
    assert (
        load_table(make_csv(modify_column(5, lambda _, number: labels[number % len(labels)])), **settings).classes
        == classes
    )


def read_prediction_rows(training, new, encoding="utf-8", **options):
    schema = load_table(training).schema
    Path("new.csv").write_bytes(new.encode(encoding))
    values, copied_columns, _ = read_new_rows(Path("new.csv"), schema, ReadOptions(**options))
    return values.nan_to_num(99).tolist(), copied_columns


def test_predict_accepts_reordered_columns_and_unknown_categories():
    new = "CITY;seen;visits;patient_id;weight\nlima;1970-01-03;2;a;61,5\nRome;25569;;b;70\n"
    with pytest.warns(LightningEnsembleWarning, match="Line 3 .* 'Rome'"):
        assert read_prediction_rows(make_csv(), new) == ([[61.5, 0, 2, 2], [70, -1, 99, 0]], {"Patient ID": ["a", "b"]})


@pytest.mark.filterwarnings("ignore:The column .* Check its unit")
def test_predict_reuses_the_training_format():
    day_first = (
        make_csv(modify_column(4, lambda cell, _: f"{cell[8:]}/03/2024"), ";").replace(".", ",").encode("cp1252")
    )
    new = "weight;city;visits;seen\n1,250;São Paulo;1;02/01/1970\n"
    for encoding in ("utf-8", "cp1252"):
        assert read_prediction_rows(day_first, new, encoding)[0] == [[1.25, 2, 1, 1]]
    assert read_prediction_rows(day_first, "weight,city,visits,seen\n1.250,Oslo,1,02/01/1970\n")[0] == [[1.25, 1, 1, 1]]
    spectra = "400,410,y\n" + "".join(f"{row[1]},{row[1]}1,{row[5]}\n" for row in make_rows())
    assert read_prediction_rows(spectra, "410,400\n1,2\n")[0] == [[2, 1]]
    assert read_prediction_rows("a;y\n" + "".join(f"{row[1]};{row[5]}\n" for row in make_rows()), "a\n1,5\n2,5\n")[
        0
    ] == [
        [1.5],
        [2.5],
    ]


@pytest.mark.filterwarnings("ignore:The column .* Check its unit")
def test_dotted_dates_do_not_set_day_first_for_slashed_dates():
    with pytest.raises(UnsupportedSetupError, match="day_first"):
        read_prediction_rows(
            make_csv(modify_column(4, lambda cell, _: f"{cell[8:]}.03.2024")),
            "weight,city,visits,seen\n1,Oslo,1,02/01/1970",
        )


@pytest.mark.filterwarnings("ignore:The column .* Check its unit")
def test_reformatted_category_column_is_mapped_or_raises():
    smokers = make_csv(modify_column(2, lambda _, number: ["no", "yes", "yes"][number % 3]))
    new = "weight,city,visits,seen\n1,0,1,1970-01-01\n1,1,1,1970-01-01\n"
    assert [row[1] for row in read_prediction_rows(smokers, new)[0]] == [0, 1]
    with pytest.raises(UnsupportedSetupError, match=r"Line 2 .* '0' in the column 'city'.*data\.ignore"):
        read_prediction_rows(make_csv(), new)
    assert [row[1] for row in read_prediction_rows(make_csv(), new, ignore=["city"])[0]] == [-1, -1]


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("", {}, "is empty"),
        (make_csv([HEADER]), {"target": "outcome"}, "no rows"),
        (make_csv(), {"target": "outcom"}, "Did you mean 'Outcome'"),
        (make_csv(), {"target": "weight"}, "does not hold classes"),
        (make_csv().replace("well", "ill"), {}, "only one class"),
        (make_csv().replace("well", "rare", 2), {}, "'rare' has too few.*line 3.*data.missing"),
        (make_csv().replace("well", "NA").replace("ill", "EU"), {}, "data.exact_labels"),
        (
            make_csv(modify_column(1, lambda cell, number: "heavy" if number == 4 else cell)),
            {},
            "Line 6 .* 'heavy'.*data.missing",
        ),
        (
            make_csv(modify_column(1, lambda cell, number: cell + (" lb" if number == 4 else " kg"))),
            {},
            "Line 6 .* unit",
        ),
        (make_csv(modify_column(1, lambda cell, number: cell + "k" * (number == 4))), {}, "Line 6 .* unit"),
        (make_csv(modify_column(1, lambda cell, number: cell + ",1" * (number == 4))), {}, "Line 6 .* 7 cells"),
        (make_csv().replace(",Oslo", "", 1), {}, "has 5 cells"),
        (make_csv(modify_column(1, lambda _, number: f"1,{200 + number}"), ";"), {}, "Line 2 .*data.decimal"),
        (make_csv(modify_column(1, lambda _, number: f"1.{200 + number}"), ";"), {}, "data.decimal"),
        (make_csv(modify_column(4, lambda _, number: f"0{1 + number % 9}/02/2024")), {}, "data.day_first"),
        (
            make_csv(modify_column(0, lambda cell, number: {3: '"a,b"', 10: '"c', 50: '"d'}.get(number, cell))),
            {},
            "Line 12 .*quote",
        ),
        (bytes(range(256)) * 9, {}, "table.csv"),
        ("," * 10_001 + "\n", {}, "limit"),
    ],
    ids=range(18),
)
def test_invalid_table_raises_a_specific_error(content, settings, message):
    with pytest.raises(UnsupportedSetupError, match=message):
        load_table(content, **settings)
