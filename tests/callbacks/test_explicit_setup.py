"""With `head`, `read_batch` and `task`, nothing is traced, and the filters equal those of the traced setup."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_ensemble import Ensemble, FilterTrainingCallback, MissingFiltersError, UnsupportedSetupError
from lightning_ensemble.adapters.tracing.tape import Tape
from lightning_ensemble.adapters.tracing.tracer import Tracer
from tests.filters.test_export import assert_exports
from tests.formats.scenarios import SCENARIOS
from tests.helpers import (
    FAST_SETTINGS,
    FEATURE_COUNT,
    Net,
    has_hooks,
    make_blobs,
    make_loader,
    make_loaders,
    make_mlp,
    make_trainer,
)


def read_batch(batch):
    return batch[0], batch[1]


def create_filters(head="net.2", task="multiclass", settings=FAST_SETTINGS, **arguments):
    return FilterTrainingCallback(settings, head=head, read_batch=read_batch, task=task, on_error="raise", **arguments)


@pytest.fixture
def forbid_tracing(monkeypatch):
    def patch_tracers():
        for tracer_class in (Tracer, Tape):
            monkeypatch.setattr(tracer_class, "__init__", lambda *_, **__: pytest.fail("The model was traced."))

    return patch_tracers


@pytest.mark.parametrize(
    ("name", "head", "task", "class_weight"),
    [
        ("inner_layers_and_tta", "net.7", "multiclass", None),
        ("binary", "net.2", "binary", None),
        ("multi_label", "net.2", "multilabel", torch.linspace(1, 3, 5)),
        ("paper", "net.2", "multiclass", None),
    ],
)
def test_explicit_setup_matches_tracing(name, head, task, class_weight, forbid_tracing):
    scenario, results = SCENARIOS[name], []
    inputs, labels = scenario.make_samples(60, seed=2)
    explicit = create_filters(head, task, scenario.settings, class_weight=class_weight)
    for filters in (FilterTrainingCallback(scenario.settings), explicit):
        torch.manual_seed(0)
        model, trainer = scenario.make_model(), make_trainer(filters)
        trainer.fit(model, scenario.make_data())
        results.append(
            (trainer.test(model, make_loader(inputs, labels), verbose=False), filters.predictor(model)(inputs))
        )
        forbid_tracing()
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)
    assert not has_hooks(model)


class NumpyLoss(Net):
    """The logits leave PyTorch in `validation_step` and `test_step`, where a tracer cannot follow them."""

    def validation_step(self, batch, batch_idx):
        logits = torch.from_numpy(self(batch[0]).numpy() + 0)
        self.log("loss", F.cross_entropy(logits, batch[1]))

    test_step = validation_step


def test_saved_filters_predict_export_and_evaluate_without_tracing(forbid_tracing):
    forbid_tracing()
    model, (train, val, test), filters = NumpyLoss(), make_loaders(), create_filters()
    inputs, labels = test.dataset.tensors
    make_trainer(filters).fit(model, train, val)
    filters.save("filters.pt")
    predictor = FilterTrainingCallback.load("filters.pt").predictor(model)
    assert_exports(predictor, inputs[:1], ({"inputs": inputs}, lambda module: module(inputs)))
    loaded = FilterTrainingCallback.load("filters.pt", read_batch=read_batch)
    (metrics,) = make_trainer(loaded).test(model, test, verbose=False)
    assert metrics["loss"] == pytest.approx(F.nll_loss(predictor(inputs).log(), labels).item(), abs=1e-5)
    with pytest.raises(UnsupportedSetupError, match="read_batch=read_batch"):
        FilterTrainingCallback.load("filters.pt").report("report.html", model, test)


def test_ensemble_members_use_the_explicit_setup():
    ensemble, (train, val, test), filters = Ensemble(make_mlp, 2), make_loaders(), create_filters("2")
    trainer, (inputs, labels) = make_trainer(filters), test.dataset.tensors
    trainer.fit(ensemble, train, val)
    (metrics,) = trainer.test(ensemble, test, verbose=False)
    expected_loss = F.nll_loss(filters.predictor(ensemble)(inputs).log(), labels).item()
    assert metrics["ensemble/test_nll"] == pytest.approx(expected_loss, abs=1e-5)


class SkipConnection(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(FEATURE_COUNT, FEATURE_COUNT), nn.Linear(FEATURE_COUNT, 3)

    def forward(self, inputs):
        return self.head(inputs + self.hidden(inputs.tanh()))


class TwoStageNet(nn.Module):
    def __init__(self, *head_layers, scale=1):
        super().__init__()
        self.body, self.scale = nn.Sequential(nn.Linear(FEATURE_COUNT, 8), nn.ReLU()), scale
        self.head = nn.Sequential(nn.Linear(8, 3), *head_layers)

    def forward(self, inputs):
        return self.head(self.body(inputs)) * self.scale


@pytest.mark.parametrize(
    ("make_model", "head", "message"),
    [
        (lambda: TwoStageNet(nn.Softmax(1)), "head", "gives probabilities. Try `head='head.0'`"),
        (lambda: TwoStageNet(nn.Sigmoid()), "head", "gives probabilities"),
        (TwoStageNet, "body", "its output is the input of 'head.0'"),
        (lambda: TwoStageNet(scale=4), "head", "multiplies its output by 4"),
    ],
)
def test_a_head_that_does_not_give_the_logits_raises(make_model, head, message):
    with pytest.raises(UnsupportedSetupError, match=message):
        create_filters(head).fit(make_model(), make_loader(*make_blobs(40)), show_progress=False)


@pytest.mark.parametrize(
    ("head_layer", "head"), [(nn.Softmax(1), "head.0"), (nn.LogSoftmax(1), "head"), (nn.ReLU(), "head")], ids=str
)
def test_a_head_with_unbounded_outputs_is_accepted(head_layer, head):
    model = TwoStageNet(head_layer)
    filters = create_filters(head).fit(model, make_loader(*make_blobs(40)), show_progress=False)
    assert filters.fitted(model)[0].spec.head == head


class ProbabilityNet(Net):
    def test_step(self, batch, batch_idx):
        self.probabilities = self(batch[0])
        return F.nll_loss(self.probabilities.log(), batch[1])

    validation_step = test_step


def test_traced_head_that_ends_in_a_softmax_gives_the_step_probabilities():
    model, (inputs, labels) = ProbabilityNet(), make_blobs(30, seed=2)
    model.net = TwoStageNet(nn.Softmax(1))
    filters = FilterTrainingCallback(FAST_SETTINGS, head="net.head").fit(model, *make_loaders()[:2])
    make_trainer(filters).test(model, make_loader(inputs, labels), verbose=False)
    torch.testing.assert_close(model.probabilities, filters.predictor(model)(inputs))


@pytest.mark.parametrize("read", [lambda batch: batch[0], lambda batch: (batch[0], batch[1].numpy())])
def test_invalid_result_of_read_batch_raises(read):
    filters = FilterTrainingCallback(FAST_SETTINGS, head="2", read_batch=read, task="multiclass")
    with pytest.raises(UnsupportedSetupError, match=r"`read_batch` to return \(inputs, a tensor of labels\)"):
        filters.fit(make_mlp(), make_loader(*make_blobs(40)), show_progress=False)


def test_head_must_be_a_name():
    with pytest.raises(TypeError, match="`head` to be the name of a module, but got a Linear"):
        FilterTrainingCallback(head=nn.Linear(2, 2))


def test_feature_layer_determines_the_logits():
    for model, head, expected in ((make_mlp(), "2", "0"), (SkipConnection(), "head", "head")):
        filters = create_filters(head).fit(model, make_loader(*make_blobs(40)), show_progress=False)
        assert filters.fitted(model)[0].spec.feature_layer == expected


@pytest.mark.parametrize(
    ("class_weight", "expected_ratios"),
    [([1, 2, 8], [1, 2, 8]), ({2: 5}, [1, 1, 5]), ("balanced", [1, 2, 4]), (torch.ones(3), None)],
    ids=str,
)
def test_class_weight_replaces_the_inference(class_weight, expected_ratios):
    model, labels = Net(), torch.tensor([0, 0, 0, 0, 1, 1, 2] * 6)
    filters = FilterTrainingCallback(FAST_SETTINGS, class_weight=class_weight)
    weights = (
        filters.fit(model, make_loader(make_blobs(42)[0], labels), show_progress=False).fitted(model)[0].class_weights
    )
    assert (weights if weights is None else (weights / weights[0]).round(decimals=3).tolist()) == expected_ratios


def test_saved_filters_with_other_arguments_are_not_reused():
    model = Net()
    FilterTrainingCallback(FAST_SETTINGS, class_weight=[1, 2, 3]).fit(
        model, *make_loaders()[:2], show_progress=False
    ).save("a.pt")
    assert FilterTrainingCallback.load("a.pt", class_weight=torch.tensor([1, 2, 3]), task="multiclass").fitted(model)
    for arguments, message in (({"class_weight": "balanced"}, r"\[1.0, 2.0"), ({"task": "multilabel"}, "multiclass")):
        with pytest.raises(MissingFiltersError, match=message):
            FilterTrainingCallback.load("a.pt", **arguments).fitted(model)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"class_weight": [1, 2]}, r"`class_weight` to be 3 positive numbers.*\[1, 2\]"),
        ({"class_weight": {0: -1}}, "`class_weight`"),
        ({"class_weight": {"cat": 2}}, "`class_weight`"),
        ({"class_weight": "auto"}, "'balanced', but got 'auto'"),
        ({"task": "binary"}, "1 or 2 outputs for `task='binary'`, but got 3"),
        ({"task": "multilabel"}, r"multi-label targets of shape \(batch, 3\)"),
        ({"task": "ranking"}, "`task` to be one of .* 'ranking'"),
        ({"head": "net.9"}, "`head='net.9'` names no layer"),
    ],
    ids=str,
)
def test_invalid_arguments_raise_before_training(arguments, message):
    with pytest.raises(UnsupportedSetupError, match=message):
        trainer = make_trainer(create_filters(**arguments))
        try:
            trainer.fit(Net(), *make_loaders()[:2])
        finally:
            assert trainer.global_step == 0
