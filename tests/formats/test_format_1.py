"""Files of format 1, which release 0.1.0 wrote, load and give the same predictions."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from lightning_ensemble import (
    BoundarySetCallback,
    Ensemble,
    FilterTrainingCallback,
    IndexedDataModule,
    MissingFiltersError,
)
from lightning_ensemble.cli.main import main
from tests import marks
from tests.helpers import Net, make_blobs, make_loader, make_mlp, make_noisy_blobs, make_trainer


@pytest.fixture(autouse=True)
def _copy_fixtures(tmp_path):
    shutil.copytree(Path(__file__).with_name("format_1"), tmp_path, dirs_exist_ok=True)


def test_filters_and_label_scores_are_unchanged():
    model, (inputs, labels), expected = (
        Net.load_from_checkpoint("finished.ckpt"),
        make_blobs(8, seed=2),
        torch.load("expected.pt"),
    )
    for name, path in (("filters", "finished.ckpt"), ("paper", "paper.pt")):
        assert torch.allclose(FilterTrainingCallback.load(path).predictor(model)(inputs), expected[name], atol=1e-6)
    boundary = BoundarySetCallback()
    outputs = make_trainer(FilterTrainingCallback(), boundary).predict(
        Net(), make_loader(inputs, labels), ckpt_path="finished.ckpt"
    )
    assert torch.allclose(outputs[0].exp(), expected["filters"], atol=1e-6)
    assert torch.equal(boundary.samples.score, expected["score"])


def test_uncalibrated_filters_raise_with_advice(capsys):
    predictor = FilterTrainingCallback.load("finished.ckpt").predictor(Net.load_from_checkpoint("finished.ckpt"))
    with pytest.raises(MissingFiltersError, match="Fit them again"):
        predictor.predict(make_blobs(8)[0])
    with pytest.raises(SystemExit):
        main(["predict", "table", "table.csv", "--coverage", "0.9"])
    assert "Make a new run, with validation data" in capsys.readouterr().err


def test_unfinished_rounds_resume():
    boundary = BoundarySetCallback()
    trainer = make_trainer(boundary, max_epochs=4)
    data = IndexedDataModule(make_loader(*make_noisy_blobs(60, 6)[:2]), make_loader(*make_blobs(20, seed=1)))
    trainer.fit(Ensemble(make_mlp, 2), data, ckpt_path="rounds.ckpt")
    assert len(boundary.history) == 2 and trainer.global_step == 8


@pytest.mark.parametrize(("run", "inputs"), [("table", "table.csv"), ("images", "photos")])
@marks.no_calibration
def test_runs_predict_unchanged_and_export(run, inputs):
    main(["predict", run, inputs, "--output", "predictions.csv"])
    expected = pd.read_csv(f"{run}-predictions.csv")
    pd.testing.assert_frame_equal(pd.read_csv("predictions.csv")[expected.columns], expected, atol=1e-5)
    main(["export", run, "model.pt2"])
