"""`model.class_weight` in recipes."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning import LightningDataModule
from torch import nn

from lightning_ensemble import FilterTrainingCallback
from lightning_ensemble.cli.class_weights import resolve_class_weights
from lightning_ensemble.cli.config import format_yaml, load_config
from lightning_ensemble.cli.main import main
from lightning_ensemble.models import MLP, Classifier, TableEnsemble, TableMLP
from tests import marks
from tests.cli.helpers import HEAD_PROBES_ONLY, NO_LABEL_CHECK, TABLE, capture_error, read_metrics, run_predict
from tests.helpers import make_loader


class LabelData(LightningDataModule):
    def __init__(self, classes, labels=None):
        super().__init__()
        self.classes = classes
        self.labels = torch.arange(len(classes)) if labels is None else labels

    def train_dataloader(self):
        return make_loader(torch.zeros(len(self.labels), 1), self.labels)


class ForwardingModel(MLP):
    def __init__(self, **settings):
        super().__init__(**settings)


class ModelWithOwnParameter(Classifier):
    def __init__(self, class_weight=None, **training):
        super().__init__(nn.Linear(1, 2), **training)
        self.class_weight = class_weight


def resolve_overrides(data, *overrides):
    config = load_config("table", overrides)
    Path("saved.yaml").write_text(format_yaml(config))
    assert load_config("saved.yaml", [])["model"] == config["model"]
    return resolve_class_weights(config["model"], data)


@pytest.mark.parametrize(
    ("classes", "override", "expected"),
    [
        (["no", "yes"], "={yes: 5}", [1, 5]),
        (["No", "Yes"], ".yes=5", [1, 5]),
        (["on", "true", "yes"], "={on: 2, yes: 1e1}", [2, 1, 10]),
        (["1", "2"], "={1: 5}", [5, 1]),
        (["1", "2"], ".2.0=5", [1, 5]),
        (["010", "8"], "={010: 5}", [5, 1]),
        (["<=0.5", ">0.5"], ".<=0.5=3", [3, 1]),
        (["a", "A"], "={A: 2}", [1, 2]),
        (["a", "b"], "=[1,3]", [1, 3]),
    ],
)
def test_keys_are_class_names(classes, override, expected):
    weights = torch.tensor(resolve_overrides(LabelData(classes), f"model.class_weight{override}"))
    torch.testing.assert_close(weights, torch.tensor(expected) / torch.tensor(expected).float().mean())


def test_a_recipe_file_keeps_the_spelling_of_class_names():
    Path("own.yaml").write_text("extends: table\nmodel:\n  class_weight:\n    no: 2\n    010: 3\n")
    config = load_config("own.yaml", ["model.class_weight.yes=4"])
    assert config["model"]["class_weight"] == {"no": 2, "010": 3, "yes": 4}


def test_balanced_weights_match_scikit_learn():
    from sklearn.utils.class_weight import compute_class_weight

    labels = torch.tensor([0] * 7 + [1] * 2 + [2])
    expected = compute_class_weight("balanced", classes=labels.unique().numpy(), y=labels.numpy())
    assert resolve_overrides(LabelData("abc", labels), "model.class_weight=balanced") == pytest.approx(expected)
    indicators = torch.tensor([[1, 1], [0, 1], [0, 0], [0, -1]])
    assert resolve_overrides(LabelData("ab", indicators), "model.class_weight=balanced") == [3, 0.5]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("{0: 5}", "'0' is not a class"),
        ("{1: 0}", "weight 0 is not"),
        ("{1: yes}", "weight True is not"),
        ("{1: .nan}", "weight nan is not"),
        ("{1: 2, 1.0: 3}", "two weights"),
        ("balance", "not `balanced`"),
        ("[1,2,3]", "one weight per class"),
    ],
)
def test_an_invalid_setting_names_the_key_and_the_classes(value, cause):
    with pytest.raises(ValueError, match=rf"`model.class_weight=.*{cause}.* The classes are '1', '2'\.$"):
        resolve_class_weights(load_config("table", [f"model.class_weight={value}"])["model"], LabelData("12"))


@pytest.mark.parametrize("recipe", ["paper-toy", "gaussians"])
def test_a_study_rejects_class_weights(capsys, recipe):
    assert "needs `experiment=classify`" in capture_error(capsys, "run", recipe, "model.class_weight=balanced")


def test_a_constructor_with_its_own_parameter_gets_the_setting_unchanged():
    overrides = [f"model._target_={__name__}.ModelWithOwnParameter", "model.class_weight={1: 3}"]
    assert resolve_overrides(LabelData("01"), *overrides) is None
    assert load_config("table", overrides)["model"]["class_weight"] == {1: 3}
    assert ModelWithOwnParameter({1: 3}).class_weight == {1: 3}
    assert resolve_overrides(LabelData("01"), f"model._target_={__name__}.ForwardingModel", overrides[1]) == [0.5, 1.5]


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("model_class", [MLP, TableMLP, TableEnsemble])
def test_the_weighted_optimum_has_no_gradient(model_class, multi_label, monkeypatch):
    """With constant logits, the weighted loss is minimal at the weighted class frequencies, under mixup too."""
    labels = (torch.arange(4000) % 10 == 0).long()
    labels = torch.stack([labels, labels], 1) if multi_label else labels
    model = model_class(1, 2, multi_label=multi_label, class_weight=[9, 9] if multi_label else [1, 9])
    assert model.state_dict().keys() == model_class(1, 2).state_dict().keys()
    monkeypatch.setattr(model, "log", lambda *_: None)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    loss = model.training_step([torch.zeros(4000, 1), labels], 0)
    loss.backward()
    # Without weights, the gradient is at least 0.2 per member.
    assert list(model.parameters())[-1].grad.abs().max() < 0.01 * loss.detach()


def test_the_multilabel_weights_are_a_pos_weight():
    logits, labels, weights = torch.randn(20, 3), torch.randint(2, (20, 3)), torch.tensor([0.5, 2, 7])
    expected = F.binary_cross_entropy_with_logits(logits, labels.float(), pos_weight=weights)
    torch.testing.assert_close(MLP(1, 3, multi_label=True, class_weight=weights).loss(logits, labels), expected)


@marks.small_validation_set
def test_a_weighted_run_recalls_the_rare_class_and_predicts(capsys):
    labels = torch.arange(600) % 10 == 0
    inputs = torch.randn(600, 2) + 0.8 * labels[:, None]
    rows = (f"{x:.3f},{y:.3f},{'yes' if label else 'no'}" for (x, y), label in zip(inputs, labels, strict=True))
    Path("table.csv").write_text("\n".join(["x,y,outcome", *rows]))
    main([*TABLE, *HEAD_PROBES_ONLY, NO_LABEL_CHECK, "model.class_weight={yes: 9}", "output_dir=out"])
    assert read_metrics("out")["ensemble/test_balanced_accuracy"] > 0.6
    assert "class yes weighs 9.0 times one of class no" in Path("out/report.html").read_text()
    first_error = re.search(r"Most confident errors.*?<tr>(<td>.*?)</tr>", Path("out/report.html").read_text(), re.S)[1]
    name, label, predicted, _, *cells = re.findall(r"<td>(?:<b>)?([^<]*)", first_error)
    assert Path("table.csv").read_text().splitlines()[int(re.findall(r"\d+", name)[-1]) - 1] == ",".join(cells)
    assert cells[-1] == label != predicted
    (fitted,) = FilterTrainingCallback.load("out/filters.pt")._store.fitted.values()
    assert fitted.ensembles[0].results.weight_origins == ("class_weight",)
    assert sum(row["prediction"] == "yes" for row in run_predict(capsys, "out", "table.csv")) > 1.5 * labels.sum()
