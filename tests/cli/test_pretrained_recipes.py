"""End-to-end tests of `audit`, `run`, `predict` and `export` with pretrained backbones."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from huggingface_hub.errors import LocalEntryNotFoundError

from lightning_ensemble.cli.main import main
from lightning_ensemble.data.sources import Table, Text
from lightning_ensemble.data.sources.images import decoding
from lightning_ensemble.data.sources.table.features import read_texts
from tests import marks
from tests.cli.helpers import HEAD_PROBES_ONLY, NO_LABEL_CHECK, SHORT, capture_error, read_metrics, run_predict
from tests.data.test_images import write_images
from tests.models.hub import (
    TEXT_MODEL,
    require_hub_model,
    save_tiny_image_model,
    save_tiny_text_model,
    write_sentence_config,
)
from tests.models.test_pretrained import TICKETS


@pytest.fixture
def tickets():
    rows = [(f"T-{number}", text, "web", ["billing", "shipping"][team]) for number, (text, team) in enumerate(TICKETS)]
    frame = pd.DataFrame(rows, columns=["ticket_id", "message", "channel", "team"])
    frame.to_csv("tickets.csv", sep=";", index=False)
    return frame


def export_and_run_onnx(run, **namespace):
    main(["export", run, "model.onnx"])
    exec("\n".join(json.loads(Path("model.onnx.json").read_text())["inputs"]["python"]), namespace)
    return onnxruntime.InferenceSession("model.onnx").run(None, {"inputs": namespace["inputs"]})[0]


def disable_hub_downloads(monkeypatch):
    def raise_connection_error(*_, **__):
        raise LocalEntryNotFoundError("There is no connection.")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", raise_connection_error)


@marks.small_validation_set
def test_text_audit_run_predict_and_export_agree(tickets, capsys, monkeypatch):
    require_hub_model(TEXT_MODEL)
    tickets.loc[0, "team"] = "shipping"
    tickets.to_excel("tickets.xlsx", index=False)
    main(["audit", "tickets.xlsx", "data.text=message"])
    audit_samples = pd.read_csv("runs/audit/samples.csv")
    assert (
        audit_samples.text[audit_samples.score.argmin()] == tickets.message[0]
        and "charged twice" in Path("runs/audit/report.html").read_text()
    )
    audit_samples.assign(label=audit_samples.suggested).to_csv("corrected.csv", index=False)
    main(["run", "text", "data.path=tickets.xlsx", "data.corrections=corrected.csv", "data.folds=2", *SHORT])
    stdout = capsys.readouterr().out
    assert (
        "relabels 1 sample" in stdout
        and TEXT_MODEL in stdout
        and read_metrics("runs/text")["ensemble/test_accuracy"] == 1
    )
    assert len(torch.load("runs/text/model.pt")["backbone"]["revision"]) == 40

    disable_hub_downloads(monkeypatch)
    shutil.move("runs/text", "moved")
    texts = ["I want my money back", "no box came, and nobody answers " * 99, "=1+1"]
    pd.DataFrame({"Message": texts, "ticket_id": list("abc")}).to_csv("new.csv", index=False)
    predicted = run_predict(capsys, "moved", "new.csv")
    assert [row["prediction"] for row in predicted[:2]] == ["billing", "shipping"] and predicted[2]["text"] == "'=1+1"
    expected = [float(row["probability_billing"]) for row in predicted]
    np.testing.assert_allclose(export_and_run_onnx("moved", texts=texts)[:, 0], expected, atol=1e-4)


@marks.small_validation_set
@pytest.mark.slow
def test_the_export_applies_the_models_prompt_and_pooling(tickets, capsys):
    directory = save_tiny_text_model("tiny", do_lower_case=False)
    prompts = {"prompts": {"classification": "topic: "}}
    write_sentence_config(directory, {"pooling_mode": "max"}, {"max_seq_length": 24, "do_lower_case": True}, prompts)
    tickets.assign(message=tickets.message.str.replace(r"\d", "x", regex=True)).to_csv("tickets.csv", index=False)
    main(
        [
            "run",
            "text",
            "data.path=tickets.csv",
            "data.text=message",
            f"model.name={directory}",
            *SHORT,
            *HEAD_PROBES_ONLY,
            NO_LABEL_CHECK,
        ]
    )
    texts = ["The Bill", "where is my delivery " * 9]
    pd.DataFrame({"message": texts}).to_csv("new.csv", index=False)
    expected = [float(row["probability_billing"]) for row in run_predict(capsys, "runs/text", "new.csv")]
    np.testing.assert_allclose(export_and_run_onnx("runs/text", texts=texts)[:, 0], expected, atol=1e-4)


@pytest.mark.parametrize("settings", [[], ["model.frozen=false"]], ids=["frozen", "fine-tuned"])
@marks.small_validation_set
@pytest.mark.filterwarnings("ignore:Skipped files that are not images")
def test_image_run_on_local_backbone_is_self_contained(settings, tmp_path, capsys, monkeypatch, render_figures):
    disable_hub_downloads(monkeypatch)
    monkeypatch.setattr(decoding, "_MAX_BYTES_IN_MEMORY", 1000)
    write_images(tmp_path / "photos")
    main(["run", "images", "data.path=photos", f"model.name={save_tiny_image_model('tiny')}", *SHORT, *settings])
    shutil.rmtree("tiny")
    assert "data:image" in Path("runs/images/report.html").read_text() and not list(Path().rglob("features.pt"))
    predicted = {row["file"]: row for row in run_predict(capsys, "runs/images", "photos")}
    splits = pd.read_csv("runs/images/splits.csv")
    test_files = [f"photos/{name}" for name in splits["sample"][splits.split == "test"]]
    true_class_probabilities = [float(predicted[name][f"probability_{name.split('/')[1]}"]) for name in test_files]
    assert -np.log(true_class_probabilities).mean() == pytest.approx(
        read_metrics("runs/images")["ensemble/test_nll"], abs=1e-4
    )
    exported = export_and_run_onnx("runs/images", path="photos/dark/0.jpg")
    assert exported[0, 0] == pytest.approx(float(predicted["photos/dark/0.jpg"]["probability_dark"]), abs=1e-4)


def test_offline_error_lists_the_alternatives(tickets, tmp_path, capsys, monkeypatch):
    disable_hub_downloads(monkeypatch)
    write_images(tmp_path / "photos")
    assert "`model.name=resnet18` to train from scratch" in capture_error(capsys, "run", "images", "data.path=photos")
    assert "--backbone pixels" in capture_error(capsys, "audit", "photos")
    assert "model.name=./DIRECTORY" in capture_error(capsys, "run", "text", "data.path=tickets.csv")
    image_model = f"model.name={save_tiny_image_model('tiny')}"
    with pytest.raises(ValueError, match="is for images, and this data is text"):
        main(["--debug", "run", "text", "data.path=tickets.csv", image_model])
    assert not list(Path().rglob("config.yaml"))


def test_text_column_is_inferred_or_raises_if_ambiguous(tickets):
    data, table = Text("tickets.csv"), Table("tickets.csv")
    for source in (data, table):
        source.setup("fit")
    assert [column.role for column in data.summary.columns] == ["identifier", "input", "unused", "label"]
    assert "data.text=message" in table.summary.columns[1].message
    tickets.insert(0, "subject", tickets.message.str.upper())
    tickets.to_csv("two.csv", index=False)
    with pytest.raises(ValueError, match="may be the text: 'subject', 'message'"):
        Text("two.csv").setup("fit")
    pd.concat([tickets, tickets.assign(message=tickets.message.str.title())]).to_csv("two.csv", index=False)
    two_column_data = Text("two.csv", ["subject", "message"], group=[])
    two_column_data.setup("fit")
    assert two_column_data.inputs.texts[0] == f"{tickets.subject[0]}\n{tickets.message[0]}"
    assert (two_column_data.parts[:60] == two_column_data.parts[60:]).all()


@pytest.mark.parametrize("template", ["message\n{}\n", "message;team\n{};\n", "message;\n{};\n"])
def test_new_texts_are_not_parsed_as_footnotes_or_split_at_commas(template, tickets):
    tickets.to_csv("tickets.csv", index=False)
    data, texts = Text("tickets.csv"), [f"well, parcel {number}" for number in range(9)]
    data.setup("fit")
    header, row = template.splitlines()
    Path("new.csv").write_text("\n".join([header, *map(row.format, texts)]))
    sheet = data.schema.read_table(Path("new.csv"), data.options)
    assert read_texts(sheet, data.schema.find_inputs(sheet)) == texts


def test_texts_preserve_newlines_and_quotes(tickets):
    texts = ['Hello,\nhe said, "no"', "one\ntwo", *tickets.message[2:]]
    tickets.assign(message=texts)[["message", "team"]].to_csv("tickets.csv", index=False)
    data = Text("tickets.csv")
    data.setup("fit")
    pd.DataFrame({"message": [*texts[:2], "", "last"]}).to_csv("new.csv", index=False)
    sheet = data.schema.read_table(Path("new.csv"), data.options)
    assert data.inputs.texts == texts and read_texts(sheet, [0]) == [*texts[:2], "last"]
    assert sheet.row_indices.tolist() == [0, 1, 3]
    with pytest.raises(ValueError, match="no column to predict from"):
        data.schema.find_inputs(sheet, ["message"])
