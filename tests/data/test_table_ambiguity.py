"""Missing-value markers, Parquet types, separators, and cells that have more than one meaning."""

import math
from datetime import date
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lightning_ensemble import LightningEnsembleWarning
from lightning_ensemble.cli.new_inputs import read_new_rows
from lightning_ensemble.data.sources.table import delimited
from lightning_ensemble.data.sources.table.cells import parse_days
from lightning_ensemble.data.sources.table.delimited import detect_separator, sample_lines
from lightning_ensemble.data.sources.table.parsed_table import ReadOptions
from lightning_ensemble.data.sources.table.schema import Schema
from lightning_ensemble.serialization.migrations import migrate_state
from lightning_ensemble.serialization.schemas import deserialize
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from tests.data.test_table import NUMBERS, load_table, read_second_column

pytestmark = pytest.mark.filterwarnings("ignore:The column .* Check its unit")

LABELS = ["a", "b"] * 20
PERCENTAGES, FRACTIONS = [f"{index}%" for index in range(40)], [index / 100 for index in range(40)]


def read_column(cells, **settings):
    lines = (f"{cells[index % len(cells)]};{label}\n" for index, label in enumerate(LABELS))
    return load_table("x;y\n" + "".join(lines), **settings)


def read_new_values(state, cells, **options):
    Path("new.csv").write_text("".join(f"{cell}\n" for cell in ["x", *cells]))
    rows = read_new_rows(Path("new.csv"), deserialize(Schema, state), ReadOptions(**options))
    values = iter(rows.inputs[:, 0].tolist())
    return pytest.approx([next(values) if has_input else None for has_input in rows.has_input])


def reload_as_format_2(state):
    columns = [{name: value for name, value in column.items() if name != "options"} for column in state["columns"]]
    return migrate_state("run", {"format_version": 2, "preprocessing": state | {"columns": columns}})["preprocessing"]


@pytest.mark.parametrize(
    ("cells", "marker", "expected"),
    [
        (["-999.0", "3.5"], -999, 3.5),
        (["-999,00", "3,5"], -999, 3.5),
        (["-9,99E+02", "3,5"], -999.0, 3.5),
        (["-999 kg", "3 kg"], -999, 3),
        (["-999.0", "3%"], -999, 3),
        (["99.0", ">99", *NUMBERS], 99, 99),
        (["<0.1", *NUMBERS], "<0.1", 0.5),
        (["-999.0", "1970-01-03"], -999, 2),
        (["1900-01-01 00:00:00", "1970-01-03 00:00:00"], "1900-01-01", 2),
    ],
)
def test_markers_match_by_value(cells, marker, expected):
    assert read_second_column(cells, missing=[marker])[1][:2] == pytest.approx([math.nan, expected], nan_ok=True)


@pytest.mark.parametrize(
    ("values", "dtype", "marker"),
    [
        ([-999, 2], pa.int16(), -999),
        ([-999.9, 2], pa.float32(), -999.9),
        ([date(1900, 1, 1), date(1970, 1, 3)], pa.date32(), "1900-01-01"),
    ],
)
def test_markers_match_typed_columns(values, dtype, marker):
    pq.write_table(pa.table({"x": pa.array(values * 20, dtype), "y": LABELS}), "table.parquet")
    data = load_table(None, "table.parquet", missing=[marker])
    assert data.inputs[:2, 0].tolist() == pytest.approx([math.nan, 2], nan_ok=True)


def test_markers_apply_to_labels_and_are_saved():
    data = load_table(
        "x,y\n" + "".join(f"{index}.5,{[0, 1, -999][index % 3]}.0\n" for index in range(60)), missing=[-999]
    )
    assert data.classes == ["0.0", "1.0"]
    assert read_new_values(data.preprocessing(), ["-999.0", "-999", "1.5"]) == [None, None, 1.5]
    categories = read_column(["red", "blue", "-999"], missing=[-999]).preprocessing()
    assert read_new_values(categories, ["-999.0", "red", "blue."]) == [None, 1, 0]


@pytest.mark.parametrize("index_name", [None, "patient_id"])
def test_pandas_index_is_not_the_default_target(index_name):
    index = pd.Index([3 * number + number % 2 for number in range(40)], name=index_name)
    pd.DataFrame({"x": FRACTIONS, "y": LABELS}, index).to_parquet("table.parquet")
    data = load_table(None, "table.parquet")
    assert data.classes == ["a", "b"] and [column.name for column in data.schema.columns] == ["x"]


def test_last_parquet_column_is_the_default_target():
    pq.write_table(pa.table({"x": FRACTIONS, "y": pa.array(LABELS, pa.string_view())}), "table.parquet")
    assert load_table(None, "table.parquet").classes == ["a", "b"]
    pq.write_table(pa.table({"x": FRACTIONS, "ward": LABELS, "y": [b"\xff"] * 40}), "table.parquet")
    with pytest.raises(UnsupportedSetupError, match="'y' has the type binary"):
        load_table(None, "table.parquet")


@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_merged_cells_fill_their_rows():
    import openpyxl

    workbook = openpyxl.Workbook()
    for row in [("x", "y"), *zip(FRACTIONS, LABELS, strict=True)]:
        workbook.active.append(row)
    workbook.active.merge_cells("B2:B4")
    workbook.save("table.xlsx")
    assert load_table(None, "table.xlsx").labels[:4].tolist() == [0, 0, 0, 1]


def test_formulas_without_results_are_rejected_unless_they_are_totals():
    import openpyxl

    workbook = openpyxl.Workbook()
    for row in [("x", "y"), *zip(FRACTIONS, LABELS, strict=True), ("=SUM(A2:A9)", "Total")]:
        workbook.active.append(row)
    workbook.save("table.xlsx")
    assert len(load_table(None, "table.xlsx").labels) == len(LABELS)
    for index in range(2, 6):
        workbook.active[f"A{index}"] = "=1/4"
    workbook.save("table.xlsx")
    with pytest.raises(UnsupportedSetupError, match="formulas without their results"):
        load_table(None, "table.xlsx")


@pytest.mark.parametrize(("max_value", "has_note"), [(30, True), (3000, False)])
def test_summary_reports_a_likely_missing_value_marker(max_value, has_note):
    cells = [-999 if index % 9 == 0 else index * max_value / 60 for index in range(60)]
    data = load_table("x,y\n" + "".join(f"{cell},{'ab'[index % 2]}\n" for index, cell in enumerate(cells)))
    assert ("`data.missing=[-999]`" in str(data.summary)) == has_note


def test_long_row_error_names_the_line(monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 1024)
    with pytest.raises(UnsupportedSetupError, match=r"limit of 16 MiB\. Shorten line 3"):
        load_table(f"a,b,y\n1,2,a\n1,{'x' * 4000},b\n1,2,b\n")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("1,5;2,5;a\n3,5;4,25;b\n" * 9, ";"),
        ("Export, spring\nBy us, today\nx\ty\n" + "1,5\ta\n" * 30 + "Source: us\n", "\t"),
        ("Export, spring\nBy us\nx;y\n1;a\n", ";"),
        ("weight, kg;y\n" + "1,5;a\n" * 30, ";"),
        ("x,path\n" + "1.5,Home|Knives|Large\n" * 30, ","),
        ("id,tags\n" + "17,3|4\n18,3\n19,1|2|5\n" * 9, ","),
        ('text,y\n"a; b; c",1\nit\'s;\'odd\';,0\n"d\n;e",1\n', ","),
        ("  x   y\n" + "1.5   a\n" * 30, " "),
    ],
    ids=range(8),
)
def test_separator_is_detected(content, expected):
    assert detect_separator(sample_lines(content.encode()), Path("table.csv"), [], None) == expected


@pytest.mark.parametrize(("header", "line"), [("", "Smith, J;a"), ("id,tags\n", "17,3;4")])
def test_ambiguous_separator_raises(header, line):
    with pytest.raises(UnsupportedSetupError, match=rf"'{line}'.*data\.separator"):
        load_table(header + f"{line}\n" * 30)


@pytest.mark.parametrize(
    "cell", ["2/1/1970", "02.01.70", "2 jan. 70", "Fri, 2nd January 1970", "Jan 2, 70", "02JAN70", "1970/1/2 12 am"]
)
def test_date_formats_are_parsed(cell):
    assert parse_days(cell, True, 1950) == 1


@pytest.mark.parametrize("cell", ["1/13/1970", "31/2/1970", "3-5", "12", "May", "marble-12", "1970-13-01"])
def test_invalid_dates_have_no_value(cell):
    assert parse_days(cell, True) is None


@pytest.mark.parametrize(
    ("cells", "settings", "expected"),
    [
        (["7.5", "<1.5", *NUMBERS], {"below_limit": 0}, 0),
        (["7%", "0.37"], {"percent": "fraction"}, 37),
        (["7%", "0.37"], {"percent": "points"}, 0.37),
        (["06:30", "10:00 CST"], {"utc_offset": 8}, 2),
        (["1970-01-01", "1970-01-02 05:30 IST"], {"utc_offset": 5.5}, 1),
    ],
)
def test_ambiguous_cell_requires_an_option(cells, settings, expected):
    with pytest.raises(UnsupportedSetupError, match=rf"Line 3 .* '{cells[1]}' .*data\.{min(settings)}"):
        read_column(cells)
    data = read_column(cells, **settings)
    assert data.inputs[1, 0].item() == pytest.approx(expected)
    assert read_new_values(data.preprocessing(), cells[1:2]) == [expected]


def test_one_offset_does_not_cover_two_zones():
    with pytest.raises(UnsupportedSetupError, match=r"Line 3 .* also has IST"):
        read_column(["10:00 IST", "10:00 CST"], utc_offset=5.5)
    assert read_column(["10:00 CST-0600", "10:00 IST +05:30"]).inputs[:2, 0].tolist() == [16, 4.5]


@pytest.mark.parametrize(("cells", "new_cell", "expected"), [(PERCENTAGES, 0.37, 37), (FRACTIONS, "37%", 0.37)])
def test_percent_sign_must_match_the_training_file(cells, new_cell, expected):
    state = read_column(cells).preprocessing()
    with pytest.raises(UnsupportedSetupError, match=r"Line 2 .*data\.percent"):
        read_new_values(state, [new_cell])
    assert read_new_values(state, [new_cell], percent="fraction") == [expected]


@pytest.mark.parametrize(
    ("cells", "new_cells", "expected"),
    [
        (PERCENTAGES, FRACTIONS, range(40)),
        (PERCENTAGES, [37, 1], [37, 1]),
        (FRACTIONS, ["37%"], [0.37]),
        (NUMBERS, ["7%"], [7]),
        (NUMBERS, ["<1,5", ">20"], [0.75, 20]),
        (NUMBERS, ["-999.0"], [-999]),
        (["06:30", "07:30"], ["10:00 IST", "10:00 CST"], [4.5, 16]),
    ],
)
def test_format_2_keeps_its_conventions(cells, new_cells, expected):
    state = reload_as_format_2(read_column(cells, missing=[-999]).preprocessing())
    assert read_new_values(state, new_cells) == list(expected)


@pytest.mark.filterwarnings("default:The column .* Check its unit")
def test_value_outside_the_training_range_warns():
    with pytest.warns(LightningEnsembleWarning, match="Check its unit"):
        read_new_values(read_column(FRACTIONS).preprocessing(), [37])
