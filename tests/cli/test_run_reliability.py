"""A run reports correct metrics, resumes safely, and does not interfere with other runs."""

import csv
import json
import os
import signal
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from sklearn import metrics as reference

from lightning_ensemble import LightningEnsembleWarning
from lightning_ensemble.cli.building import ResumeCheckpoint
from lightning_ensemble.cli.classify import ClassificationRun
from lightning_ensemble.cli.main import main
from lightning_ensemble.filters.fitting import EnsembleFitter
from lightning_ensemble.filters.validation import ValidationLogits
from tests import marks
from tests.cli.helpers import NO_LABEL_CHECK, SHORT, TABLE, capture_error, read_metrics, run_predict
from tests.data.test_images import write_random_images
from tests.data.test_table import make_csv
from tests.data.test_table_splits import make_random_rows, make_visits

RUN = ["run", "table", "data.folds=1", "filters.sources=[]", "data.path=table.csv", *SHORT, NO_LABEL_CHECK]


def write_table(rows):
    Path("table.csv").write_text(make_csv([["id", *(f"x{column}" for column in range(len(rows[0]) - 2)), "y"], *rows]))


def add_row_ids(rows):
    return [[str(number), *row] for number, row in enumerate(rows)]


LEAKAGE_PRONE_TABLES = {
    "grouped": lambda: [
        [*row[:-1], f"{hash((int(row[0][1:]), 1)) % 997}.5", row[-1]]
        for row in make_visits(lambda patient: f"P{patient}", 250)
    ],
    "copied": lambda: add_row_ids(make_random_rows(400, width=20) * 2),
    "numbered": lambda: [
        [str(max(number, 1)), *row[:-1], "ab"[number < 400]] for number, row in enumerate(make_random_rows(800))
    ],
}


@pytest.mark.parametrize("name", LEAKAGE_PRONE_TABLES)
@pytest.mark.slow
def test_random_labels_score_at_chance_level(name):
    write_table(LEAKAGE_PRONE_TABLES[name]())
    main([*RUN, "trainer.max_epochs=40", "filters.width=128", "filters.steps=200"])
    assert 0.35 < read_metrics("runs/table")["ensemble/test_accuracy"] < 0.65
    assert "not clearly above" in Path("runs/table/report.html").read_text()


@pytest.mark.parametrize("overrides", [[], ["filters.enabled=false"]])
@marks.no_calibration
@marks.small_validation_set
def test_metrics_match_scikit_learn_and_report_shows_majority_baseline(overrides, capsys):
    rows = add_row_ids(
        [[*row[:-1], "rare" if number % 25 == 0 else "usual"] for number, row in enumerate(make_random_rows(1000))]
    )
    write_table(rows)
    main([*RUN, *overrides])
    stdout = capsys.readouterr().out
    report_html = Path("runs/table/report.html").read_text()
    saved_metrics = read_metrics("runs/table")
    with open("runs/table/splits.csv") as file:
        test_indices = [int(row["sample"]) for row in csv.DictReader(file) if row["split"] == "test"]
    predicted = run_predict(capsys, "runs/table", "table.csv")
    is_rare = np.array([rows[index][-1] == "rare" for index in test_indices])
    probabilities = np.array([float(predicted[index]["probability_rare"]) for index in test_indices])
    expected = {
        "balanced_accuracy": reference.balanced_accuracy_score(is_rare, probabilities > 0.5),
        "auroc": reference.roc_auc_score(is_rare, probabilities),
        "average_precision": reference.average_precision_score(is_rare, probabilities),
        "majority_accuracy": 1 - is_rare.mean(),
        "recall/rare": 0,
        "precision/usual": 1 - is_rare.mean(),
    }
    assert {name: saved_metrics[f"ensemble/test_{name}"] for name in expected} == pytest.approx(expected, abs=1e-3)
    for expected_text in (
        "Read 1,000 rows",
        "identifier",
        "scores 0% on",
        f"{1 - is_rare.mean():.1%} of always predicting",
    ):
        assert expected_text in stdout and expected_text in report_html
    assert f'<tr><td>rare</td><td class="correct">0</td><td>{is_rare.sum()}</td></tr>' in report_html


def test_calibrated_base_model_is_not_reported_as_an_ensemble(monkeypatch):
    def fit_temperature_only(inputs, objective, default_weights, *_):
        logits = objective.combine_logits(inputs, default_weights / 2)
        return default_weights / 2, ValidationLogits(logits, logits)

    monkeypatch.setattr("lightning_ensemble.filters.fitting.fit_stacking_weights", fit_temperature_only)
    write_table(add_row_ids(make_random_rows(2000)))
    main(RUN)
    report_html = Path("runs/table/report.html").read_text()
    assert (
        "only calibrated" in report_html
        and "<td>Calibrated model</td>" in report_html
        and "<td>Ensemble</td>" not in report_html
    )


def run_until_interrupted(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(ClassificationRun, "save_model", lambda *_: exit(9))
        main(RUN)


def test_a_run_does_not_resume_on_changed_data(monkeypatch, capsys):
    rows = add_row_ids(make_random_rows(100))
    write_table(rows)
    run_until_interrupted(monkeypatch)
    write_table(rows[::-1])
    capsys.readouterr()
    assert "data has changed" in capture_error(capsys, *RUN, "output_dir=runs/table")
    main(RUN)
    assert read_metrics("runs/table-2") and not Path("runs/table/metrics.json").exists()
    write_table(rows)
    main(RUN)
    assert read_metrics("runs/table")


@pytest.mark.slow
def test_run_without_a_data_fingerprint_is_not_resumed(monkeypatch, capsys):
    command = ["run", "quickstart", "output_dir=run", *SHORT]
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(ClassificationRun, "save_model", lambda *_: exit(9))
        main(command)
    Path("run/data-fingerprint").unlink()
    capsys.readouterr()
    assert "no data fingerprint" in capture_error(capsys, *command)


def test_corrupt_checkpoint_error_names_the_file(monkeypatch, capsys):
    write_table(add_row_ids(make_random_rows(100)))
    run_until_interrupted(monkeypatch)
    os.truncate("runs/table/checkpoints/last.ckpt", 5000)
    capsys.readouterr()
    assert "last.ckpt is damaged" in capture_error(capsys, *RUN)


@pytest.mark.slow
def test_concurrent_runs_use_separate_directories(monkeypatch, capsys):
    write_table(add_row_ids(make_random_rows(100)))
    save_model = ClassificationRun.save_model

    def start_concurrent_run(*arguments):
        monkeypatch.setattr(ClassificationRun, "save_model", save_model)
        capsys.readouterr()
        assert "run in progress" in capture_error(capsys, *RUN, "output_dir=runs/table")
        main(RUN)
        save_model(*arguments)

    monkeypatch.setattr(ClassificationRun, "save_model", start_concurrent_run)
    main(RUN)
    assert read_metrics("runs/table") == read_metrics("runs/table-2") and not list(Path("runs").glob("*/.lock"))


@pytest.mark.parametrize("method", ["on_train_epoch_start", "on_train_end"])
def test_sigterm_exits_with_143_and_run_resumes(method, monkeypatch, capsys):
    Path("table.csv").write_text(make_csv())
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as exit_info:
        patch.setattr(ResumeCheckpoint, method, lambda *_: signal.raise_signal(signal.SIGTERM))
        main(TABLE)
    assert exit_info.value.code == 143 and "again to resume" in capsys.readouterr().err
    main(TABLE)
    assert read_metrics("runs/table")


def test_filter_failure_prints_cli_advice(monkeypatch, capsys):
    write_table(add_row_ids(make_random_rows(100)))
    monkeypatch.setattr(EnsembleFitter, "fit", lambda *_: 1 / 0)
    with pytest.raises(SystemExit), pytest.warns(LightningEnsembleWarning):
        main(RUN)
    line = capsys.readouterr().err.splitlines()[-1]
    assert "ZeroDivisionError" in line and "filters.enabled=false" in line and "filters.fit" not in line


@marks.small_validation_set
def test_predict_accepts_the_keys_that_its_errors_suggest(capsys):
    write_table(add_row_ids(make_random_rows(100)))
    main(RUN)
    Path("new.csv").write_text("x0;x1;x2\n1,250;lots;2\n")
    capsys.readouterr()
    assert "data.decimal" in capture_error(capsys, "predict", "runs/table", "new.csv")
    assert "data.missing" in capture_error(capsys, "predict", "runs/table", "new.csv", "data.decimal=,")
    assert len(run_predict(capsys, "runs/table", "new.csv", "data.decimal=,", "data.missing=lots")) == 1


@marks.small_validation_set
@pytest.mark.slow
def test_timestamps_keep_their_precision_in_predict_and_export(capsys):
    write_table(
        [
            [str(second), f"2024-03-01 10:{second // 60:02}:{second % 60:02}", "ab"[second // 50 % 2]]
            for second in range(200)
        ]
    )
    main([*RUN, "trainer.max_epochs=30"])
    assert read_metrics("runs/table")["ensemble/test_accuracy"] > 0.85
    main(["export", "runs/table"])
    dtype = json.loads(Path("runs/table/model.onnx.json").read_text())["inputs"]["dtype"]
    days = (19_783 + (36_000 + np.arange(200)[:, None]) / 86_400).astype(dtype)
    exported = onnxruntime.InferenceSession("runs/table/model.onnx").run(None, {"inputs": days})[0]
    assert exported[:, 0] == pytest.approx(
        [float(row["probability_a"]) for row in run_predict(capsys, "runs/table", "table.csv")], abs=1e-4
    )


IMAGES = [
    "run",
    "images",
    "data.path=photos",
    "data.image_size=32",
    "model.name=resnet18",
    *SHORT,
    "trainer.max_epochs=1",
    NO_LABEL_CHECK,
]


@marks.small_validation_set
def test_exported_preprocessing_matches_predict(capsys):
    write_random_images("cat", "dog")
    os.rename("photos/dog/0.png", b"photos/dog/caf\xe9.png")
    Image.effect_mandelbrot((1500, 1100), (-2, -1, 1, 1), 50).save("large.jpg")
    main([*IMAGES[:4], *SHORT, NO_LABEL_CHECK, "model._target_=lightning_ensemble.models.PaperCNN"])
    main(["export", "runs/images", "model.pt2"])
    namespace = {"path": "large.jpg"}
    exec("\n".join(json.loads(Path("model.pt2.json").read_text())["inputs"]["python"]), namespace)
    exported = torch.export.load("model.pt2").module()(torch.from_numpy(namespace["inputs"]))
    predicted = run_predict(capsys, "runs/images", "large.jpg", "photos")
    assert len(predicted) == 21 and float(predicted[0]["probability_cat"]) == pytest.approx(
        exported[0, 0].item(), abs=2e-6
    )


def test_local_weights_are_loaded_or_error_names_the_file(capsys):
    import torchvision

    write_random_images("cat", "dog")
    torch.save((state := torchvision.models.squeezenet1_1().state_dict()), "weights.pth")
    assert "no file absent.pth" in capture_error(capsys, *IMAGES, "model.weights=absent.pth")
    assert "does not hold the weights of a resnet18" in capture_error(capsys, *IMAGES, "model.weights=weights.pth")
    main([*IMAGES, "model.name=squeezenet1_1", "model.weights=weights.pth", "model.lr=0", "filters.enabled=false"])
    assert torch.equal(
        torch.load("runs/images/model.pt")["weights"]["net.1.features.0.weight"], state["features.0.weight"]
    )
