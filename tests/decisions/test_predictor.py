"""Decision rules and class names in the predictor, in saved filters and in exported files."""

import json
from functools import cache
from pathlib import Path

import onnxruntime
import pytest
import torch
from sklearn.metrics import f1_score
from torch import nn

from lightning_ensemble import FilterSettings, FilterTrainingCallback, MissingFiltersError, export
from tests import marks
from tests.formats.scenarios import SCENARIOS
from tests.helpers import make_blobs, make_loader, make_loaders, make_mlp

pytestmark = marks.unattainable_risk

FORMATS = Path(__file__).parents[1] / "formats"
TINY_SETTINGS = FilterSettings(2, width=4, steps=5, layers=(), views=())
LEVELS = {"coverage": 0.8, "risk": 0.3}
NAMES = ["cat", "dog", "émeu"]


@cache
def load_scenario(name, version=4, **arguments):
    """Return the filters and the trained model of a saved-format fixture."""
    path, model = FORMATS / f"format_{version}/{name}.ckpt", SCENARIOS[name].make_model()
    model.load_state_dict(torch.load(path)["state_dict"])
    return FilterTrainingCallback.load(path, **arguments), model


def load_predictor(name, version=4, **arguments):
    filters, model = load_scenario(name, version, **arguments)
    return filters.predictor(model)


@pytest.mark.parametrize("name", ["binary", "class_weights", "absent_classes", "ensemble_rounds", "multi_label"])
def test_rules_change_only_the_decisions(name):
    predictor, (inputs, labels) = load_predictor(name), SCENARIOS[name].make_samples(600, seed=2)
    default = predictor.predict(inputs, **LEVELS)
    prediction = predictor.predict(inputs, min_recall={1: 0.95}, **LEVELS)
    is_predicted, is_true = (predictor.task.to_indicators(values) for values in (prediction.label, labels))
    assert is_predicted[is_true[:, 1], 1].float().mean() > 0.88
    assert (prediction.label_set >= is_predicted).all()
    tuned = predictor.predict(inputs, optimize="f1", **LEVELS)
    assert all(torch.equal(each.probabilities, default.probabilities) for each in (prediction, tuned))
    scores = [f1_score(labels, each.label, average="macro", zero_division=0) for each in (default, tuned)]
    assert scores[1] > scores[0] - 0.03
    assert torch.equal(predictor.predict(inputs, **LEVELS).label, default.label)


@pytest.mark.parametrize("version", [3, 4])
@pytest.mark.parametrize("name", ["class_weights", "absent_classes"])
def test_costs_undo_the_class_weights(name, version):
    predictor, inputs = load_predictor(name, version), make_blobs(200, spread=2.0)[0]
    weights = predictor.ensembles[0].class_weights
    probabilities = predictor(inputs) / (1 if weights is None else weights)
    costs = 1 + torch.rand(2 * probabilities.shape[1:])
    for _ in range(2):
        costs.fill_diagonal_(0)
        assert torch.equal(predictor.predict(inputs, costs=costs, **LEVELS).label, (probabilities @ costs).argmin(1))
        # The cache must notice a change in place.
        costs[1] *= 20


@pytest.mark.parametrize(("name", "version"), [("binary", 2), ("multi_label", 3)])
def test_earlier_files_without_validation_probabilities_raise(name, version):
    with pytest.raises(MissingFiltersError, match="`optimize` needs validation probabilities"):
        load_predictor(name, version).predict(make_blobs(4)[0], optimize="f1")


def test_default_rule_applies_until_a_call_gives_another():
    (filters, model), inputs = load_scenario("multi_label"), make_blobs(200)[0]
    plain, predictor = filters.predictor(model), filters.predictor(model, min_recall=0.8)
    prediction = predictor.predict(inputs, **LEVELS)
    torch.testing.assert_close(prediction, plain.predict(inputs, min_recall=0.8, **LEVELS))
    assert torch.equal(prediction.label, prediction.probabilities > predictor.thresholds)
    assert not torch.equal(predictor.thresholds, plain.thresholds)
    torch.testing.assert_close(*(each.predict(inputs, min_recall={0: 0.9}, **LEVELS) for each in (plain, predictor)))


@pytest.mark.parametrize("seed", [1, 2], ids=["validation", "test"])
def test_report_follows_the_rule(seed, monkeypatch):
    reports, (filters, model) = [], load_scenario("class_weights", classes=tuple(NAMES))
    monkeypatch.setattr("lightning_ensemble.reporting.report.Report.write", lambda report, _: reports.append(report))
    loader = make_loader(*SCENARIOS["class_weights"].make_samples(120, seed=seed))
    filters.report("report.html", model, loader, costs=[[1, 0, 1]] * 3)
    comparison = reports[0].comparison
    assert reports[0].classes == NAMES and comparison.is_cross_fitted == (seed == 1)
    assert (comparison.task.predict_labels(comparison.ensemble) == 1).all()
    label_sets = (
        filters.predictor(model)
        .predict(loader.dataset.tensors[0], costs=[[1, 0, 1]] * 3, coverage=0.9, risk=0.3)
        .label_set
    )
    assert comparison.conformal.by_coverage[0.9]["set_size"] == pytest.approx(float(label_sets.sum() / 120), abs=0.15)


def test_a_parameter_of_the_model_keeps_its_name():
    class Router(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = make_mlp()

        def forward(self, inputs, costs=0.0):
            return self.net(inputs + costs)

    model, inputs = Router(), make_blobs(20)[0]
    filters = FilterTrainingCallback(TINY_SETTINGS).fit(model, *make_loaders()[:2], show_progress=False)
    prediction = filters.predictor(model, costs=[[1, 1, 0]] * 3).predict(inputs, costs=2.0, **LEVELS)
    assert torch.equal(prediction.probabilities, filters.predictor(model)(inputs + 2)) and (prediction.label == 2).all()


@pytest.mark.parametrize(
    ("dataset_names", "classes", "expected"), [(NAMES, None, NAMES), (NAMES[:2], None, None), (NAMES, "xyz", "xyz")]
)
def test_class_names_are_found_and_saved(dataset_names, classes, expected):
    model, train = make_mlp(), make_loader(*make_blobs(40))
    train.dataset.classes = dataset_names
    filters = FilterTrainingCallback(TINY_SETTINGS, classes=classes and list(classes))
    filters.fit(model, train, show_progress=False).save("filters.pt")
    assert FilterTrainingCallback.load("filters.pt").predictor(model).classes == (expected and list(expected))


@pytest.mark.parametrize("classes", ["abc", ("a", "a", "b"), ("a", "b")])
def test_invalid_class_names_are_rejected(classes):
    with pytest.raises(ValueError, match="Expected `classes` to"):
        load_predictor("class_weights", classes=classes)


@pytest.mark.parametrize(
    ("arguments", "suffix"),
    [
        ({"min_recall": {"dog": 0.7}}, "onnx"),
        pytest.param({"costs": [[0, 1, 1], [30, 0, 30], [1, 1, 0]]}, "pt2", marks=pytest.mark.slow),
        pytest.param({"costs": [[0, 1, 1], [30, 0, 30], [1, 1, 0]]}, "onnx", marks=pytest.mark.slow),
        pytest.param({"optimize": "f1"}, "onnx", marks=pytest.mark.slow),
    ],
)
def test_exported_files_carry_the_rule_and_the_class_names(arguments, suffix):
    predictor, inputs = load_predictor("class_weights", classes=tuple(NAMES)), make_blobs(200, spread=2.0)[0]
    export(predictor, inputs[:1], f"model.{suffix}", **arguments, **LEVELS)
    if suffix == "onnx":
        session = onnxruntime.InferenceSession("model.onnx")
        metadata = session.get_modelmeta().custom_metadata_map
        labels = torch.from_numpy(session.run(["label"], {"inputs": inputs.numpy()})[0])
    else:
        metadata = {"classes": "", "decision_rule": ""}
        labels = torch.export.load("model.pt2", extra_files=metadata).module()(inputs)["label"]
    assert torch.equal(labels, predictor.predict(inputs, **arguments, **LEVELS).label)
    assert not torch.equal(labels, predictor(inputs).argmax(1))
    assert json.loads(metadata["classes"]) == NAMES
    assert json.loads(metadata["decision_rule"])["decision"].keys() == arguments.keys()


def test_export_of_a_rule_needs_a_predictor():
    with pytest.raises(ValueError, match=r"`optimize` needs `filters.predictor\(model\)`"):
        export(make_mlp(), make_blobs(1)[0], "model.pt2", optimize="f1")
