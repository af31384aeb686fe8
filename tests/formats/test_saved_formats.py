"""Files of format 2 and later load completely and give the same predictions. `make.py` wrote the fixtures."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from lightning_ensemble import BoundarySetCallback, FilterTrainingCallback
from lightning_ensemble.cli.main import main
from lightning_ensemble.functional.conformal import compute_coverage_thresholds
from lightning_ensemble.serialization.migrations import FORMAT_VERSION
from tests import marks
from tests.formats.scenarios import PREDICT_ARGUMENTS, SCENARIOS
from tests.helpers import make_loader, make_trainer

RUNS = ("table", "table-multi-label", "table-rounds", "text", "images", "images-fine-tuned")
RUN_INPUTS = {"table": "table.csv", "text": "text.csv", "images": "photos"}


@pytest.fixture(autouse=True, params=range(2, FORMAT_VERSION + 1))
def format_version(request, tmp_path):
    """Copy that format's fixtures into the working directory."""
    shutil.copytree(Path(__file__).with_name(f"format_{request.param}"), tmp_path, dirs_exist_ok=True)
    return request.param


def compute_format_2_label_sets(calibration, probabilities, per_class):
    """Release 0.2.0 used plain split conformal sets. Matching them shows that the saved scores were loaded."""
    groups = calibration.labels if per_class else torch.zeros_like(calibration.labels)
    group_count, coverage = calibration.task.num_classes if per_class else 1, PREDICT_ARGUMENTS["coverage"]
    return probabilities >= compute_coverage_thresholds(calibration.true_probability, groups, group_count, coverage) * (
        1 - 1e-5
    )


def load_predictor(name):
    scenario, model = SCENARIOS[name], SCENARIOS[name].make_model()
    model.load_state_dict(torch.load(f"{name}.ckpt")["state_dict"])
    # A file stores only the name of a custom transform.
    arguments = {"settings": scenario.settings} if name == "custom_tta" else {}
    return FilterTrainingCallback.load(f"{name}.ckpt", **arguments).predictor(model)


@marks.small_validation_set
@marks.unattainable_risk
@pytest.mark.parametrize("name", SCENARIOS)
def test_predictions_are_unchanged(name, format_version):
    expected, predictor = torch.load("expected.pt")[name], load_predictor(name)
    prediction = predictor.predict(expected["inputs"], **PREDICT_ARGUMENTS)
    per_class_label_set = predictor.predict(expected["inputs"], **PREDICT_ARGUMENTS, per_class=True).label_set
    if format_version == 2:
        label_set, per_class_label_set = (
            compute_format_2_label_sets(predictor.calibration, prediction.probabilities, per_class)
            for per_class in (False, True)
        )
        prediction = prediction._replace(label_set=label_set)
    torch.testing.assert_close(prediction._asdict(), expected["prediction"], atol=1e-4, rtol=0)
    assert torch.equal(per_class_label_set, expected["per_class_label_set"])


def test_fixtures_contain_the_optional_state():
    image_ensemble = load_predictor("inner_layers_and_tta").ensembles[0]
    assert image_ensemble.spec.layers and image_ensemble.transforms
    assert load_predictor("class_weights").ensembles[0].class_weights is not None
    assert load_predictor("multi_label").ensembles[0].stacker.scaling is not None
    assert load_predictor("absent_classes").ensembles[0].merges_classes


@pytest.mark.parametrize("name", SCENARIOS)
def test_trainer_restores_both_callbacks(name):
    scenario, expected = SCENARIOS[name], torch.load("expected.pt")[name]
    model, filters, boundary = scenario.make_model(), FilterTrainingCallback(scenario.settings), BoundarySetCallback()
    make_trainer(filters, boundary).predict(
        model, make_loader(*scenario.make_samples(16, seed=2)), ckpt_path=f"{name}.ckpt"
    )
    probabilities = filters.predictor(model)(expected["inputs"])
    torch.testing.assert_close(probabilities, expected["prediction"]["probabilities"], atol=1e-4, rtol=0)
    for table_name in ("samples", "val_samples"):
        columns = {column: getattr(getattr(boundary, table_name), column) for column in expected[table_name]}
        torch.testing.assert_close(columns, expected[table_name], atol=0, rtol=0)
    assert boundary.history == expected["history"]


def test_unfinished_rounds_resume():
    scenario, boundary = SCENARIOS["ensemble_rounds"], BoundarySetCallback()
    trainer = make_trainer(boundary, max_epochs=4)
    trainer.fit(scenario.make_model(), scenario.make_data(), ckpt_path="rounds.ckpt")
    assert trainer.global_step == 16 and len(boundary.history) == 2 and boundary.history[1]["left_out"] > 0


@marks.unattainable_risk
@pytest.mark.parametrize("run", RUNS)
def test_run_predictions_are_unchanged(run, format_version):
    options = ["--output", "predictions.csv", "--coverage", "0.8", "--risk", "0.3"]
    main(["predict", run, RUN_INPUTS[run.partition("-")[0]], *options])
    actual, expected = pd.read_csv("predictions.csv"), pd.read_csv(f"{run}-predictions.csv")
    if format_version == 2:
        # The input holds the validation sample that defines the threshold, which 0.2.0 could reject by rounding.
        assert (actual.accepted >= expected.accepted).all() and actual.accepted.sum() <= expected.accepted.sum() + 1
        expected = expected.drop(columns=["label_set", "accepted"])
    pd.testing.assert_frame_equal(actual[expected.columns], expected, atol=1e-4)


@marks.unattainable_risk
@pytest.mark.parametrize("format_version", range(4, FORMAT_VERSION + 1), indirect=True)
@pytest.mark.parametrize("run", ["table-folds", "text-folds"])
def test_runs_with_folds_sources_and_a_rule_are_unchanged(run, format_version):
    test_run_predictions_are_unchanged(run, format_version)


@marks.unattainable_risk
@pytest.mark.parametrize("format_version", [2], indirect=True)
def test_a_run_loads_after_transformers_renamed_its_parameters(format_version):
    """Release 0.2.0 wrote this run with transformers 5.17, whose DINOv2 has other keys."""
    test_run_predictions_are_unchanged("images-transformers-5.17", format_version)
