"""Each output row of `predict` corresponds to the input row with the same offset from the header."""

from functools import cache
from pathlib import Path

import pytest

from lightning_ensemble.cli.saved_run import ConformalTargets, SavedRun
from tests import marks

FIXTURES = Path(__file__).parents[1] / "formats" / "format_2"

pytestmark = [marks.unattainable_risk, pytest.mark.filterwarnings("ignore:Skipped ")]


@cache
def load_run(name):
    return SavedRun(FIXTURES / name)


def predict_rows(run_name, lines, **options):
    Path("new.csv").write_text("\n".join(lines) + "\n", "utf-8")
    return list(load_run(run_name).predict_rows([Path("new.csv")], options, ConformalTargets(0.8, 0.3)))[1:]


def test_table_rows_are_aligned():
    header, *lines = (FIXTURES / "table.csv").read_text("utf-8").splitlines()[:31]
    expected, separators = predict_rows("table", [header, *lines]), ";" * 9
    blank = [""] * len(expected[0])
    content = ["Title", "", header, separators, lines[0], "", header, f"P99{separators}", *lines[1:], "", "Source: us"]
    assert predict_rows("table", content) == [blank, expected[0], blank, blank, ["P99", *blank[1:]], *expected[1:]]


@pytest.mark.parametrize("suffix", ["", ",billing"])
def test_text_rows_are_aligned(suffix):
    header, first, second = "message,team" if suffix else "message", f"late card{suffix}", f"box{suffix}"
    expected = predict_rows("text", [header, first, second])
    blank = [""] * len(expected[0])
    rows = predict_rows("text", [header, "", first, f'""{suffix}', second, ""])
    assert rows == [blank, expected[0], blank, expected[1]]


@pytest.mark.parametrize(("header", "suffix"), [([], ""), (["file"], ""), (["Title", "file,note"], ",x")])
def test_listed_images_are_aligned(header, suffix):
    first, second, directory = f"dark/0.png{suffix}", f"light/1.png{suffix}", str(FIXTURES / "photos")
    expected = predict_rows("images", [*header, first, second], folder=directory)
    blank = [""] * len(expected[0])
    rows = predict_rows("images", [*header, first, "", suffix, second], folder=directory)
    assert rows == [expected[0], blank, blank, expected[1]]
