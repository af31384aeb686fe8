"""Cross-validation in the recipes: the folds, the pooled calibration, and the saved run."""

import csv
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

from lightning_ensemble.cli.classify import ClassificationRun
from lightning_ensemble.cli.config import load_config
from lightning_ensemble.cli.folds import resolve_folds
from lightning_ensemble.cli.main import main
from lightning_ensemble.cli.saved_run import SavedRun
from lightning_ensemble.data.sources import Table
from lightning_ensemble.data.sources.cross_validation import SampleRelations, needs_folds
from tests.cli.helpers import NO_LABEL_CHECK, TABLE, capture_error, read_metrics, run_predict


def write_table(row_count=400, is_learnable=True, **columns):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.normal(size=(row_count, 3)).round(4), columns=["a", "b", "c"]).assign(**columns)
    signal = frame.a * frame.b if is_learnable else generator.normal(size=row_count)
    frame["outcome"] = np.where(signal > 0, "ill", "well")
    frame.to_csv("table.csv", index=False)
    return frame


def load_table(**arguments):
    data = Table("table.csv", **arguments)
    data.setup("fit")
    return data


def iterate_fold_rows(data):
    for masks in zip(*(mask.T for mask in data.fold_masks), strict=True):
        yield [data.train.rows[mask].numpy() for mask in masks]


@pytest.mark.parametrize("seed", range(20))
def test_folds_separate_groups_duplicates_and_times(seed):
    generator = np.random.default_rng(seed)
    count = int(generator.integers(80, 300))
    groups, duplicates = (generator.integers(size, size=count).astype(np.uint64) for size in (count, 5 * count))
    times = generator.integers(40, size=count).astype(float) if seed % 2 else None
    folds = SampleRelations(groups, duplicates, times).make_folds(generator.integers(3, size=count), 4, seed)
    assert folds.is_validation.sum(1).max() == 1
    for is_training, is_validation in zip(*(mask.T.numpy() for mask in folds), strict=True):
        for keys in (groups, duplicates):
            assert set(keys[is_training]).isdisjoint(keys[is_validation])
        assert times is None or times[is_training].max() < times[is_validation].min()


def test_folds_are_stratified():
    strata, keys = np.repeat([0, 1, 2], [83, 12, 5]), np.arange(100, dtype=np.uint64)
    counts = np.eye(3)[strata].T @ SampleRelations(keys, keys).make_folds(strata, 5, 0).is_validation.numpy()
    assert np.ptp(counts, 1).max() == 1 and counts.sum() == 100


def test_default_depends_on_the_size_and_the_imbalance():
    sizes = [(900, 100), (15_000, 5000), (19_700, 300), (500_000, 300)]
    assert [needs_folds(np.repeat([0, 1], counts), 0.1) for counts in sizes] == [True, False, True, False]


def test_folds_keep_the_test_split_and_the_groups():
    frame = write_table(patient_id=[f"P{index // 4}" for index in range(400)])
    data, unfolded = load_table(folds="auto"), load_table()
    assert torch.equal(data.test.rows, unfolded.test.rows)
    assert len(data.train) == len(unfolded.train) + len(unfolded.val) == data.fold_masks.is_validation.sum()
    for training, validation in iterate_fold_rows(data):
        assert set(frame.patient_id[training]).isdisjoint(frame.patient_id[validation])
    assert load_table(folds="auto", val_fraction=0.2).fold_masks is None


def test_folds_follow_the_time_column():
    frame = write_table(day=np.random.default_rng(1).integers(100, size=400))
    data = load_table(folds=3, time="day")
    for training, validation in iterate_fold_rows(data):
        assert frame.day[training].max() < frame.day[validation].min() < frame.day[data.test.rows.numpy()].min()


@pytest.mark.parametrize(
    ("recipe", "overrides", "expected"),
    [
        ("table", [], "auto"),
        ("table", ["boundary.rounds=2"], None),
        ("table", ["model._target_=lightning_ensemble.models.MLP"], None),
        ("images", [], "auto"),
        ("images", ["model.name=resnet18"], None),
        ("text", ["model.frozen=false"], None),
        ("text", ["model.frozen=false", "data.folds=3"], 3),
    ],
)
def test_only_cheap_models_get_folds_by_default(recipe, overrides, expected):
    assert resolve_folds(load_config(recipe, ["data.path=any", *overrides]))["data"]["folds"] == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.folds=2.5"], "`data.folds` to be from 2 to 20, auto, or 1 for a validation split, but got 2.5"),
        (["data.folds=3", "ensemble.members=4"], "`data.folds=3` cannot be combined with `ensemble.members=4`"),
        (["data.folds=10", "data.group=site"], "cannot be divided into `data.folds=10`"),
        (["filters.sources=[forest]"], "`filters.sources` to be auto or a list from"),
    ],
)
def test_invalid_settings_raise(capsys, overrides, message):
    write_table(site=np.arange(400) % 8)
    assert message in capture_error(capsys, *TABLE, *overrides)


def test_out_of_fold_predictions_do_not_see_their_labels(monkeypatch):
    """With random labels, any training on a held-out row would lift the accuracy above chance."""
    write_table(300, is_learnable=False)
    monkeypatch.setattr(ClassificationRun, "_write_report", lambda *_: None)
    memorizing = ["trainer.max_epochs=25", "model.lr=0.03", "model.mixup=0", "model.input_dropout=0"]
    main([*TABLE, *memorizing, "model.column_dropout=0", "data.folds=2", NO_LABEL_CHECK, "output_dir=run"])
    metrics, data, run = read_metrics("run"), load_table(folds=2), SavedRun("run")
    assert max(metrics["ensemble/val_accuracy"], metrics["ensemble/val_base_accuracy"]) < 0.6
    for member, rows in zip(run.model.model.members, iterate_fold_rows(data), strict=True):
        training, validation = (
            (member(run.encoder(data.inputs[each])).argmax(1) == data.labels[each]).float().mean() for each in rows
        )
        assert training > 0.75 > 0.65 > validation


def test_run_with_folds_is_calibrated_on_every_row_and_predicts_as_it_tested(capsys):
    frame = write_table()
    main([*TABLE, "data.folds=2", "output_dir=run"])
    splits, metrics, predictor = pd.read_csv("run/splits.csv").split, read_metrics("run"), SavedRun("run").model
    assert set(splits) == {"train", "test"} and metrics["ensemble/test_accuracy"] > 0.85
    with open("run/samples.csv") as file:
        assert len(predictor.calibration.error_score) == (splits == "train").sum() == len(list(csv.DictReader(file)))
    first, *others = (ensemble.stacker.weights for ensemble in predictor.ensembles)
    assert len(others) == 1 and all(torch.equal(first, weights) for weights in others)

    rows = pd.DataFrame(run_predict(capsys, "run", "table.csv", "--risk", "0.1"))[splits == "test"]
    true_probabilities = [float(row[f"probability_{frame.outcome[index]}"]) for index, row in rows.iterrows()]
    assert -np.log(true_probabilities).mean() == pytest.approx(metrics["ensemble/test_nll"], abs=1e-4)
    assert (rows.accepted == "True").mean() > 0.5

    main(["export", "run"])
    exported = onnxruntime.InferenceSession("run/model.onnx").run(None, {"inputs": np.float32(frame[["a", "b", "c"]])})
    np.testing.assert_allclose(exported[0][splits == "test", 0], rows.probability_ill.astype(float), atol=1e-4)


@pytest.mark.slow
def test_run_with_folds_predicts_without_lightning_or_scikit_learn():
    write_table()
    main([*TABLE, "data.folds=auto", NO_LABEL_CHECK, "output_dir=run"])
    script = (
        "import sys; from lightning_ensemble.cli.main import main; main(['predict', 'run', 'table.csv']); "
        "assert not {'lightning', 'sklearn'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_run_applies_its_decision_rule_to_metrics_and_predictions(capsys):
    frame = write_table(is_learnable=False)
    settings = ["data.folds=2", "filters.sources=[]", NO_LABEL_CHECK, "output_dir=run"]
    assert "999 validation samples of class 'ill'" in capture_error(capsys, *TABLE, "decision.min_recall.ill=0.999")
    main([*TABLE, *settings, "decision.min_recall={ill: 0.95}"])
    is_test, metrics = pd.read_csv("run/splits.csv").split == "test", read_metrics("run")
    predictions = pd.DataFrame(run_predict(capsys, "run", "table.csv", "--risk", "0.7")).prediction
    assert (predictions == frame.outcome)[is_test].mean() == pytest.approx(metrics["ensemble/test_accuracy"])
    assert metrics["ensemble/test_recall/ill"] > 0.85
    assert "a recall of at least 95% for ill" in Path("run/report.html").read_text()


def test_f1_is_maximized_for_the_rare_class_whatever_its_index(capsys):
    frame = write_table(600)
    frame["outcome"] = np.where(frame.a + np.random.default_rng(1).normal(size=600) > 1.7, "fraud", "ok")
    frame.to_csv("table.csv", index=False)
    main([*TABLE, "data.folds=2", "filters.sources=[]", "decision.optimize=f1", NO_LABEL_CHECK, "output_dir=run"])
    assert "that of the class 'fraud'" in capsys.readouterr().err
    assert read_metrics("run")["ensemble/test_recall/fraud"] > 0.4


def test_sources_do_not_raise_the_total_weight_without_enough_validation_data():
    write_table(200)
    main([*TABLE, NO_LABEL_CHECK, "data.val_fraction=0", "output_dir=run"])
    (ensemble,) = SavedRun("run").model.ensembles
    assert "extra_trees" in ensemble.stacker.source_names and ensemble.stacker.weights.sum() <= 1.5
