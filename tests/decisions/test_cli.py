"""Decision rules on the command line, and cost tables as spreadsheets save them."""

import io
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from lightning_ensemble.cli.decisions import parse_decision, resolve_positive_class
from lightning_ensemble.cli.main import main
from tests import marks
from tests.decisions.helpers import calibrate, sample_classes

pytestmark = marks.unattainable_risk

FIXTURES = Path(__file__).parents[1] / "formats/format_4"
LEVELS = ["--coverage", "0.8", "--risk", "0.3"]
CLASSES, COSTS = ["average", "good", "poor"], [[0, 1, 2.5], [3, 0, 4], [50, 6, 0]]


def predict_table(capsys, run, *options):
    main(["predict", str(run), str(FIXTURES / "table.csv"), *LEVELS, *options])
    output = capsys.readouterr()
    return pd.read_csv(io.StringIO(output.out)), output.err


def read_costs(text, classes=CLASSES):
    Path("costs.csv").write_text(text, "utf-8", newline="")
    return parse_decision({"costs": "costs.csv"}, classes)["costs"]


@pytest.mark.parametrize(
    "text",
    [
        "0,1,2.5\n3,0,4\n50,6,0\n",
        "0;1;2,5\n3;0;4\n50;6;0\n",
        "\ufefftrue \\ predicted;POOR;Good;average\r\n;;;\r\ngood;4;0;3\r\nPoor;0;6;50\r\nAverage;2,5;1;0\r\n;;;\r\n",
        "poor,good,average\n0,6,50\n4,0,3\n2.5,1,0\n",
        "poor,0,6,50\ngood,4,0,3\naverage,2.5,1,0\n",
        "average,good,poor,true,remarks\n50,6,0,poor,urgent\n3,0,4,good,\n0,1,2.5,average,\n",
        "average,good,poor\naverage,0,1,2.5\ngood,3,0,4\npoor,50,6,0\n",
        "Costs,,,,\n,,Predicted,,\n,,average,good,poor\nTrue,average,,$1,$2.50\n,good,$3,-,$4\n,poor,$50,$6,\n",
    ],
)
def test_cost_table_layouts(text):
    assert read_costs(text) == COSTS


def test_cost_table_with_numeric_class_names():
    assert read_costs("0,1\n5,0\n", ["0", "1"]) == read_costs(",1,0\n0,1,0\n1,0,5\n", ["0", "1"]) == [[0, 1], [5, 0]]


def test_cost_workbook():
    pd.DataFrame(COSTS, CLASSES, CLASSES).iloc[::-1].to_excel("costs.xlsx", startrow=2, startcol=1)
    assert parse_decision({"costs": "costs.xlsx"}, CLASSES) == {"costs": COSTS}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,1\n5,0\n", "3 rows and 3 columns .* has 2 rows and 2 columns"),
        ("average,good,bad\n0,1,1\n1,0,1\n1,1,0\n", "header of `decision.costs` .* but got 'bad'"),
        ("good,0,1,1\ngood,1,0,1\npoor,1,1,0\n", "first column of `decision.costs` .* once"),
        ("0,1,1\n1,0,\n1,1,0\n", "line 2 of costs.csv has ''"),
        ("0,1,1\n1,0,1\n5k,1,0\n", "one unit, but line 3"),
        ("0;1;1\n1;0;1\n1.000;1;0\n", "'1.000' .* decimal or a thousands separator"),
    ],
)
def test_invalid_cost_tables(text, message):
    with pytest.raises(ValueError, match=message):
        read_costs(text)


@pytest.mark.parametrize(
    ("min_recall", "expected"),
    [(0.9, 0.9), (["90%"], 0.9), ("POOR=0,8", {2: 0.8}), (["poor=0.8", "good=0.5"], {1: 0.5, 2: 0.8})],
)
def test_recall_spellings(min_recall, expected):
    assert parse_decision({"optimize": None, "min_recall": min_recall}, CLASSES) == {"min_recall": expected}


@pytest.mark.parametrize(
    ("classes", "prior", "expected"),
    [(["fraud", "ok"], [0.1, 0.9], 0), (["ham", "spam"], [0.9, 0.1], 1), (["No", "Yes"], [0.1, 0.9], 1)],
)
def test_one_recall_applies_to_the_positive_class(classes, prior, expected, capsys):
    calibration = calibrate(*sample_classes(100, prior))
    assert resolve_positive_class({"min_recall": 0.9}, calibration, classes) == {"min_recall": {expected: 0.9}}
    assert f"is for the class {classes[expected]!r}" in capsys.readouterr().err


def test_options_replace_the_stored_rule(capsys):
    run = shutil.copytree(FIXTURES / "table", Path("run"))
    torch.save(torch.load(run / "model.pt") | {"decision": {"costs": [[1, 0], [1, 0]]}}, run / "model.pt")
    stored = predict_table(capsys, run)[0]
    assert (stored.prediction == "b").all()
    Path("costs.csv").write_text(";B;A\nb;0;1\na;9;0\n")
    table = predict_table(capsys, run, "--costs", "costs.csv")[0]
    assert table.probability_b.equals(stored.probability_b)
    assert (table.prediction == "b").equals(table.probability_b > 0.9)
    table, messages = predict_table(capsys, run, "--min-recall", "0.8")
    assert "is for the class 'a'" in messages and (table.prediction[::2] == "a").mean() > 0.7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--optimize", "f1", "--costs", "c.csv"], "one decision rule, but got `--optimize f1` and `--costs c.csv`"),
        (["--min-recall", "c=0.9"], "`--min-recall` to name one of ['a', 'b'], but got 'c'"),
        (["--min-recall", "a=0.99"], "`--min-recall 0.99` needs at least 99 validation samples of class 'a'"),
    ],
)
def test_errors_name_the_option(options, message, capsys):
    with pytest.raises(SystemExit):
        predict_table(capsys, FIXTURES / "table", *options)
    assert message in capsys.readouterr().err


def test_export_describes_the_rule_in_both_files():
    main(["export", str(FIXTURES / "table-multi-label"), "model.pt2", "--optimize", "f1", *LEVELS])
    description, metadata = json.loads(Path("model.pt2.json").read_text()), {"classes": "", "decision_rule": ""}
    torch.export.load("model.pt2", extra_files=metadata)
    assert json.loads(metadata["classes"]) == description["classes"] == ["garden", "lift", "pool"]
    assert json.loads(metadata["decision_rule"]).items() <= description.items()
    assert description["decision"] == {"optimize": "f1"} and "label" in description["outputs"]
