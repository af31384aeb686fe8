"""`predictor.predict`, and the logs, reports and exports that contain its results."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import onnxruntime
import pytest
import torch
from torch import nn

from lightning_ensemble import (
    Ensemble,
    FilterSettings,
    FilterTrainingCallback,
    LightningEnsembleWarning,
    MissingFiltersError,
    UnsupportedSetupError,
    export,
)
from lightning_ensemble.cli.main import main
from lightning_ensemble.filters.predictor import FilterPredictor
from lightning_ensemble.filters.stacker import BASE_MODEL, Stacker
from tests import marks
from tests.cli.helpers import TABLE, capture_error, read_metrics, run_predict
from tests.data.test_table import make_csv
from tests.helpers import (
    FAST_SETTINGS,
    FEATURE_COUNT,
    Net,
    make_blobs,
    make_fast_filters,
    make_loader,
    make_mlp,
    make_trainer,
)
from tests.image_helpers import SMALL_SETTINGS, ImageClassifier, make_band_images, make_band_loaders

TRAIN, VALIDATION, TEST = (make_blobs(count, seed=seed, spread=1.3) for seed, count in enumerate((600, 1500, 4000)))


def fit_filters(model, validation=VALIDATION, settings=FAST_SETTINGS, train=TRAIN):
    loaders = [make_loader(*split, batch_size=500) for split in (train, validation) if split is not None]
    return FilterTrainingCallback(settings).fit(model, *loaders, show_progress=False)


def fit_predictor(model, *arguments, **keywords):
    return fit_filters(model, *arguments, **keywords).predictor(model)


def take_validation_rows(count):
    return [tensor[:count] for tensor in VALIDATION]


def is_covered(prediction, labels):
    return prediction.label_set[torch.arange(len(labels)), labels].float()


MODELS = {
    "one model": lambda: fit_predictor(Net()),
    "an ensemble": lambda: fit_predictor(Ensemble(make_mlp, 2)),
    "the paper's": lambda: fit_predictor(
        make_mlp(), settings=FilterSettings.paper(versions=2, steps=150, filter_steps=50, lr=0.02)
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_guarantees_hold_at_any_level_without_refitting(name):
    predictor, (inputs, labels) = MODELS[name](), TEST
    for coverage, risk in ((0.8, 0.02), (0.98, 0.05)):
        prediction = predictor.predict(inputs, coverage=coverage, risk=risk)
        accuracy = float((prediction.label == labels).float().mean())
        assert is_covered(prediction, labels).mean() == pytest.approx(max(coverage, accuracy), abs=0.03)
        assert is_covered(prediction, prediction.label).all()
        assert (prediction.label != labels)[prediction.accepted].float().mean() < risk + 0.015
        assert prediction.accepted.float().mean() > 0.4
    assert torch.equal(prediction.probabilities, predictor(inputs))
    quartiles = prediction.familiarity.quantile(torch.tensor([0.25, 0.5, 0.75]))
    assert quartiles.tolist() == pytest.approx([0.25, 0.5, 0.75], abs=0.05)


@marks.unattainable_risk
def test_coverage_holds_for_one_logit_and_for_many_classes():
    binary = [(inputs, (labels == 0).long()) for inputs, labels in (TRAIN, VALIDATION, TEST)]
    wide = [make_blobs(count, 300, seed, 0.2) for seed, count in enumerate((3000, 600, 2000))]
    for model, (train, validation, (inputs, labels)) in ((make_mlp(1), binary), (nn.Linear(FEATURE_COUNT, 300), wide)):
        prediction = fit_predictor(model, validation, train=train).predict(inputs, coverage=0.9)
        assert prediction.label_set.shape == prediction.probabilities.shape
        accuracy = float((prediction.label == labels).float().mean())
        assert is_covered(prediction, labels).mean() == pytest.approx(max(0.9, accuracy), abs=0.04)


@marks.small_validation_set
def test_each_class_is_covered_on_request_even_one_that_validation_lacks():
    is_kept = (VALIDATION[1] != 2) & ((VALIDATION[1] != 1) | (torch.arange(1500) < 450))
    predictor, (inputs, labels) = fit_predictor(Net(), [tensor[is_kept] for tensor in VALIDATION]), TEST
    prediction = predictor.predict(inputs, coverage=0.9, per_class=True)
    by_class = [float(is_covered(prediction, labels)[labels == label].mean()) for label in range(3)]
    assert by_class == pytest.approx([0.9, 0.9, 1], abs=0.06) and prediction.label_set[:, 2].all()


def make_clusters(count, seed, center_seed=0):
    """Sample three tight clusters, whose centers depend on `center_seed`."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % 3
    centers = torch.randn(3, 32, generator=torch.Generator().manual_seed(100 + center_seed))
    return centers[labels] + 0.3 * torch.randn(count, 32, generator=generator), labels


def test_ood_samples_are_rejected_even_if_stacking_keeps_only_the_base_model():
    model = nn.Linear(32, 3)
    model.weight.detach().copy_(20 * make_clusters(3, 0)[0])
    (fitted,) = fit_filters(model, make_clusters(300, 1), train=make_clusters(600, 0)).fitted(model)
    fitted.stacker = Stacker({BASE_MODEL: torch.ones(1)})
    predictor = FilterPredictor(model, [fitted])
    inliers, outliers = (predictor.predict(make_clusters(200, 2, center_seed)[0], risk=0.05) for center_seed in (0, 1))
    assert outliers.probabilities.amax(1).median() > 0.99 and not outliers.accepted.any()
    assert inliers.accepted.float().mean() > 0.9 and outliers.familiarity.max() < 0.01
    assert len(outliers.familiarity.unique()) == 200
    assert not predictor.predict(10 * make_clusters(200, 2)[0], risk=0.05).accepted.any()
    nan_prediction = predictor.predict(torch.full((1, 32), torch.nan))
    assert not nan_prediction.accepted and nan_prediction.familiarity == 0
    assert predictor.predict(torch.zeros(0, 32)).label_set.shape == (0, 3)


def test_the_saved_filters_predict_the_same_and_do_not_grow_with_the_training_set():
    model, sizes = Net(), []
    for count in (10_000, 40_000):
        filters = fit_filters(model, train=make_blobs(count), settings=replace(FAST_SETTINGS, layers=()))
        filters.save("filters.pt")
        sizes.append(Path("filters.pt").stat().st_size)
    loaded = FilterTrainingCallback.load("filters.pt").predictor(model)
    torch.testing.assert_close(loaded.predict(TEST[0]), filters.predictor(model).predict(TEST[0]), atol=0, rtol=0)
    assert sizes[1] < 1.1 * sizes[0]


@marks.unattainable_risk
def test_an_unattainable_level_reports_the_required_sample_count():
    predictor, inputs = fit_predictor(Net(), take_validation_rows(60)), TEST[0]
    for conformal_targets, message in (
        ({"risk": 0.01}, r"at least 99 validation samples, and the filters have 60.*`risk=0.017` or more"),
        ({"coverage": 0.99}, r"at least 99 validation samples.*`coverage=0.983` or less"),
        ({"coverage": 0.98, "per_class": True}, "at least 49 validation samples of a class"),
    ):
        with pytest.raises(UnsupportedSetupError, match=message):
            predictor.predict(inputs, **conformal_targets)
    predictor.predict(inputs, coverage=0.983, risk=0.017)
    with pytest.warns(LightningEnsembleWarning, match="No prediction is accepted. A risk of 0.01 needs"):
        assert not predictor.predict(inputs, coverage=0.9).accepted.any()
    with pytest.raises(ValueError, match=r"below 1, as in 0\.95, but got 95"):
        predictor.predict(inputs, coverage=95)
    with pytest.raises(MissingFiltersError, match="fitted with no validation data"):
        fit_predictor(Net(), None).predict(inputs)
    with pytest.warns(LightningEnsembleWarning, match="Every class is in every set|No prediction"):
        assert fit_predictor(Net(), take_validation_rows(1)).predict(inputs).label_set.all()


@pytest.mark.parametrize("make_model", [Net, lambda: Ensemble(Net, 2)])
def test_a_test_run_logs_what_predict_gives(make_model):
    model, filters, (inputs, labels) = make_model(), make_fast_filters(), TEST
    run = make_trainer(filters, max_epochs=1)
    run.fit(model, make_loader(*TRAIN), make_loader(*VALIDATION, batch_size=500))
    logged = run.test(model, make_loader(*TEST, batch_size=999), verbose=False)[0]
    prediction = filters.predictor(model).predict(inputs)
    expected = {
        "coverage": is_covered(prediction, labels).double().mean(),
        "set_size": prediction.label_set.sum() / len(labels),
        "accepted": prediction.accepted.float().mean(),
        "accepted_error": (prediction.label != labels)[prediction.accepted].float().mean().nan_to_num(),
    }
    for name, value in expected.items():
        assert logged[f"ensemble/test_{name}"] == pytest.approx(float(value), abs=1e-3)
    filters.report("report.html", model, make_loader(*TEST, batch_size=999))
    assert f"<td>95.0%</td><td>{expected['coverage']:.1%}</td>" in Path("report.html").read_text()


@pytest.mark.slow
def test_exports_have_the_extra_outputs_with_inner_layers_and_tta():
    model, (images, labels) = ImageClassifier(), make_band_images(1000, seed=2)
    predictor = (
        FilterTrainingCallback(SMALL_SETTINGS).fit(model, *make_band_loaders(), show_progress=False).predictor(model)
    )
    conformal_targets = {"coverage": 0.9, "risk": 0.1, "per_class": True}
    assert is_covered(predictor.predict(images, **conformal_targets), labels).mean() == pytest.approx(0.91, abs=0.05)
    expected = predictor.predict(images[:50], **conformal_targets)._asdict()
    for suffix in ("onnx", "pt2"):
        export(predictor, images[:2], f"model.{suffix}", **conformal_targets)
    program = torch.export.load("model.pt2").module()
    torch.testing.assert_close(program(images[:50]), expected)
    assert torch.equal(program(images[:2])["label_set"], expected["label_set"][:2])
    session = onnxruntime.InferenceSession("model.onnx")
    outputs = map(torch.from_numpy, session.run(list(expected), {"inputs": images[:50].numpy()}))
    torch.testing.assert_close(dict(zip(expected, outputs, strict=True)), expected, atol=1e-3, rtol=1e-3)


def test_cli_outputs_label_sets_acceptance_and_familiarity(capsys):
    Path("table.csv").write_text(make_csv())
    main([*TABLE, "output_dir=run", "data.val_fraction=0.4"])
    assert 0 < read_metrics("run")["ensemble/test_coverage"] <= 1 and "ensemble/test_accepted" not in read_metrics(
        "run"
    )
    rows = run_predict(capsys, "run", "table.csv", "--coverage", "0.9", "--risk", "0.2")
    assert list(rows[0])[-4:] == ["uncertainty", "label_set", "accepted", "familiarity"]
    assert all(row["label_set"].split("|")[0] == row["prediction"] for row in rows)
    assert "True" in {row["accepted"] for row in rows}
    message = capture_error(capsys, "predict", "run", "table.csv", "--risk", "0.001")
    assert "999 validation samples" in message and "`data.val_fraction`, or ask for `--risk 0." in message
    command = [sys.executable, "-m", "lightning_ensemble", "predict", "run", "table.csv"]
    stderr = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "warning: No prediction is accepted" in stderr and "`--risk 0." in stderr
    main(["export", "run", "model.pt2", "--coverage", "0.9", "--risk", "0.2"])
    assert json.loads(Path("model.pt2.json").read_text())["outputs"][2:] == ["label_set", "accepted", "familiarity"]
