"""`lightning-ensemble audit`, and passing its edited `samples.csv` to a run."""

import shutil
from contextlib import chdir
from pathlib import Path

import pandas as pd
import pytest

from lightning_ensemble import UnsupportedSetupError
from lightning_ensemble.cli.main import main
from lightning_ensemble.data.sources import Images, Table
from lightning_ensemble.data.sources.splits import Part
from tests import marks
from tests.cli.helpers import NO_LABEL_CHECK, TABLE, capture_error, read_metrics, run_predict
from tests.data.test_images import write_images
from tests.data.test_table import HEADER, make_csv, make_rows
from tests.models.hub import IMAGE_MODEL, require_hub_model


@pytest.fixture(scope="module")
def _audit_directory(tmp_path_factory):
    """The first four labels are flipped, the fifth is misspelled, and the last row duplicates the previous one."""
    table = make_rows(200)
    for row in table[:4]:
        row[-1] = "ill" if row[-1] == "well" else "well"
    table[4][-1] = "il"
    directory = tmp_path_factory.mktemp("audit")
    with chdir(directory):
        Path("table.csv").write_text(make_csv([HEADER, *table, table[-1]]))
        main(["audit", "table.csv", "data.target=outcome"])
    return directory


@pytest.fixture
def audit_samples(_audit_directory):
    """Copy `table.csv` and its audit to the working directory, and return the audit's sample table."""
    shutil.copytree(_audit_directory, ".", dirs_exist_ok=True)
    return pd.read_csv("runs/audit/samples.csv", dtype=str, keep_default_na=False)


def load_corrected_table(name):
    data = Table("table.csv", "outcome", corrections=name)
    data.setup("fit")
    return data


WRITERS = {
    "plain.csv": lambda frame, name: frame.to_csv(name, index=False),
    "excel.csv": lambda frame, name: frame.sort_values("score").to_csv(
        name, sep=";", index=False, encoding="utf-8-sig"
    ),
    "book.xlsx": lambda frame, name: frame.rename(columns=str.title).to_excel(name, index=False, startrow=2),
    "few.csv": lambda frame, name: frame.iloc[[*range(5), 200]][["key", "drop", "label"]].to_csv(name, index=False),
}


def test_edited_audit_file_is_applied_as_corrections(audit_samples, capsys):
    original_bytes = Path("table.csv").read_bytes()
    assert (audit_samples.suspect[:4] == "True").sum() >= 3 and (audit_samples.suspect[5:] == "True").sum() <= 2
    assert audit_samples.duplicate_group[199] == audit_samples.duplicate_group[200] != "-1"
    audit_samples.loc[:4, "label"], audit_samples.loc[200, "drop"] = ["ILL", "well", "ill", "Well", "ill"], "X"
    for name, write_file in WRITERS.items():
        write_file(audit_samples, name)
        data = load_corrected_table(name)
        assert data.classes == ["ill", "well"] and data.labels[data.parts != Part.LEFT_OUT].tolist() == [0, 1] * 100
    main([*TABLE, "data.corrections=excel.csv", NO_LABEL_CHECK])
    assert (
        "relabels 5 samples, and drops 1" in capsys.readouterr().out
        and Path("table.csv").read_bytes() == original_bytes
    )
    main(["audit", "table.csv", "data.corrections=excel.csv"])
    assert load_corrected_table("runs/audit-2/samples.csv").labels[:200].tolist() == [0, 1] * 100
    capsys.readouterr()
    assert "never overwrites" in capture_error(capsys, "audit", "table.csv", "output_dir=runs/audit")


def test_invalid_corrections_raise(audit_samples):
    audit_samples.loc[4, "label"] = "ill"
    for column, value, message in (
        ("label", "wel", "Line 9 .* 'wel', which is no class. Did you mean 'well'"),
        ("label", "", "Line 9 .* no label"),
        ("drop", "maybe", "Line 9 .* 'maybe'"),
        ("key", audit_samples.key[6], "Line 9 .* same sample as line 8"),
    ):
        changed = audit_samples.copy()
        changed.loc[7, column] = value
        changed.to_csv("edited.csv", index=False)
        with pytest.raises(UnsupportedSetupError, match=message):
            load_corrected_table("edited.csv")
    audit_samples.to_csv("edited.csv", index=False)
    lines = Path("table.csv").read_text().splitlines()
    Path("table.csv").write_text("\n".join([lines[0], *lines[:10:-1]]))
    assert "10 lines of edited.csv" in load_corrected_table("edited.csv").summary.warnings[0]


@pytest.mark.parametrize("backbone", ["pixels", IMAGE_MODEL])
def test_image_corrections_apply_after_moving_the_directory(backbone, tmp_path, capsys):
    write_images(tmp_path / "photos")
    first, *_, last = sorted(Path("photos").glob("*/[0-9]*"))
    shutil.copy(first, last.with_name(f"copy{first.suffix}"))
    main(
        [
            "audit",
            "photos",
            "--backbone",
            backbone if backbone == "pixels" else require_hub_model(backbone),
            "data.test_path=null",
        ]
    )
    samples = pd.read_csv("runs/audit/samples.csv", dtype=str, keep_default_na=False).set_index("sample")
    original, copy = (path.relative_to("photos").as_posix() for path in (first, last.with_name(f"copy{first.suffix}")))
    assert samples.duplicate_group[original] == samples.duplicate_group[copy] != "-1"
    assert "with different labels" in Path("runs/audit/report.html").read_text()
    samples.loc[copy, "drop"], samples.loc[original, "label"] = "x", last.parent.name
    samples.to_csv("edited.csv")
    data = Images(Path("photos").rename("moved"), corrections="edited.csv")
    data.setup("fit")
    assert data.parts[data.names.index(copy)] == Part.LEFT_OUT
    assert data.classes[data.labels[data.names.index(original)]] == last.parent.name


def test_corrections_are_independent_of_decimal_separator_and_have_a_bom():
    frame = pd.DataFrame({"size": [number / 4 for number in range(40)], "kind": ["gutartig", "bösartig"] * 20})
    frame.to_csv("table.csv", sep=";", decimal=",", float_format="%.2f", index=False)
    frame.to_excel("table.xlsx", index=False)
    main(["audit", "table.csv"])
    assert Path("runs/audit/samples.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    data = Table("table.xlsx", corrections="runs/audit/samples.csv")
    data.setup("fit")
    assert not any("Not applied" in warning for warning in data.summary.warnings)


@marks.small_validation_set
def test_run_scores_the_uncorrected_test_set(audit_samples, capsys):
    audit_samples.loc[4, "label"] = "ill"
    audit_samples.to_csv("edited.csv", index=False)
    test_rows = load_corrected_table("edited.csv").test.rows.tolist()
    original_labels = audit_samples.label.mask(audit_samples.index == 4, "il")[test_rows]
    audit_samples.loc[test_rows[-5:], "drop"] = "x"
    audit_samples.loc[test_rows[-8:-5], "label"] = audit_samples.label[test_rows[-8:-5]].map(
        {"ill": "well", "well": "ill"}
    )
    audit_samples.to_csv("edited.csv", index=False)
    main([*TABLE, "data.corrections=edited.csv", NO_LABEL_CHECK])
    assert f"drops 5 of its {len(test_rows)} samples" in capsys.readouterr().out
    predicted = pd.DataFrame(run_predict(capsys, "runs/table", "table.csv")).prediction[test_rows]
    expected = (predicted == original_labels).mean()
    assert read_metrics("runs/table")["ensemble/test_uncorrected_accuracy"] == pytest.approx(expected)


def test_correction_between_numerically_equal_labels_is_applied_or_raises():
    pd.DataFrame({"size": range(0, 400, 10), "outcome": ["1.1", "1.10"] * 20}).to_csv("table.csv", index=False)
    data = Table("table.csv", numeric="size")
    data.is_audited = True
    data.setup("fit")

    def read_labels(keys, labels):
        pd.DataFrame({"key": keys, "label": labels}).to_csv("edited.csv", index=False)
        data = Table("table.csv", numeric="size", corrections="edited.csv")
        data.setup("fit")
        return [data.classes[label] for label in data.labels[:2]]

    assert read_labels(data.keys[:2], ["1.10", "1.1"]) == ["1.10", "1.1"]
    assert read_labels(data.keys[1:2], ["'1.1"]) == ["1.1", "1.1"]
    with pytest.raises(UnsupportedSetupError, match=r"Line 3 .* a spreadsheet may have made"):
        read_labels(data.keys, ["1.1"] * 40)
