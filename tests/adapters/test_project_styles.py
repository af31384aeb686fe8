"""Both callbacks, with no arguments, on projects written in many ways."""

from dataclasses import dataclass
from types import SimpleNamespace

import lightning as L
import numpy as np
import pytest
import pytorch_lightning as standalone
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, StochasticWeightAveraging
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

from lightning_ensemble import BoundarySetCallback
from tests.helpers import (
    FEATURE_COUNT,
    QUIET_TRAINER_ARGUMENTS,
    BlobsDataModule,
    ClassifierSteps,
    Net,
    has_hooks,
    has_same_weights,
    make_blobs,
    make_fast_filters,
    make_loader,
    make_loaders,
    make_mlp,
    make_trainer,
)


@dataclass
class Record:
    inputs: torch.Tensor
    target: torch.Tensor


class PlainProject(Net):
    """The reference. Each subclass calls the same network in another way, and must give the same filters."""

    pack_batch = staticmethod(lambda x, y: [x, y])

    def compute_features(self, inputs):
        return self.net[1](self.net[0](inputs))


class LongTuple(PlainProject):
    pack_batch = staticmethod(lambda x, y: (torch.arange(len(y)), x, torch.zeros_like(y), y, ["name"] * len(y)))

    def compute_logits_and_labels(self, batch):
        return self(batch[1]), batch[3]


class PoppedDict(PlainProject):
    pack_batch = staticmethod(lambda x, y: {"x": x, "category": y, "group": y % 2})

    def compute_logits_and_labels(self, batch):
        labels = batch.pop("category")
        return self(batch["x"]), labels


class Attributes(PlainProject):
    pack_batch = staticmethod(Record)

    def compute_logits_and_labels(self, batch):
        return self(batch.inputs), batch.target


class OneHot(PlainProject):
    pack_batch = staticmethod(lambda x, y: (x, F.one_hot(y, 3).float()))

    def step(self, stage, batch):
        return -(self(batch[0]).log_softmax(1) * batch[1]).sum(1).mean()


class DerivedLabels(PlainProject):
    pack_batch = staticmethod(lambda x, y: (x * 4, y + 1))

    def compute_logits_and_labels(self, batch):
        return self(batch[0] / 4), batch[1] - 1


class NoForward(PlainProject):
    forward = L.LightningModule.forward

    def compute_logits_and_labels(self, batch):
        return self.net[2](self.compute_features(batch[0])), batch[1]


class SeveralInputs(PlainProject):
    pack_batch = staticmethod(lambda x, y: (x[:, :2], x[:, 2:], y))

    def forward(self, left, right):
        return {"logits": self.net(torch.cat([left, right], 1)).log_softmax(1), "left": left}

    def compute_logits_and_labels(self, batch):
        return self(*batch[:2])["logits"], batch[2]


class AuxiliaryHeads(PlainProject):
    def __init__(self, net):
        super().__init__(net)
        self.aux_head, self.embed = nn.Linear(16, 3), nn.Linear(16, 3)

    def forward(self, inputs):
        hidden = self.compute_features(inputs)
        return self.net[2](hidden), self.aux_head(hidden.detach()), self.embed(hidden.detach())

    def step(self, stage, batch):
        logits, aux, embedding = self(batch[0])
        return F.cross_entropy(logits, batch[1]) + F.cross_entropy(aux, batch[1]) + embedding.square().mean()


class CalledTwice(PlainProject):
    def compute_logits_and_labels(self, batch):
        return self(batch[0]) + 0 * self(-batch[0]), batch[1]


class TransferHook(PlainProject):
    pack_batch = staticmethod(lambda x, y: SimpleNamespace(raw=x * 2, y=y))

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch.raw, batch.y

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] / 2, batch[1]


def run_project(model_class, create_trainer=make_trainer, **settings):
    def collate_rows(rows):
        return model_class.pack_batch(*default_collate(rows))

    torch.manual_seed(0)
    model, filters, boundary = model_class(make_mlp()), make_fast_filters(), BoundarySetCallback()
    splits = [
        make_loader(*make_blobs(count, seed=count, spread=1.2), collate_fn=collate_rows) for count in (90, 50, 40)
    ]
    trainer = create_trainer(filters, boundary, **settings)
    trainer.fit(model, *splits[:2])
    scores = trainer.test(model, splits[2], verbose=False)[0]
    assert not has_hooks(model)
    return SimpleNamespace(model=model, filters=filters, samples=boundary.samples, scores=scores)


@pytest.fixture(scope="module")
def baseline():
    return run_project(PlainProject)


BATCH_STYLES = [LongTuple, PoppedDict, Attributes, OneHot, DerivedLabels, TransferHook]
MODEL_STYLES = [NoForward, SeveralInputs, AuxiliaryHeads, CalledTwice]


@pytest.mark.parametrize("model_class", BATCH_STYLES + MODEL_STYLES)
def test_project_style_does_not_change_results(model_class, baseline):
    result = run_project(model_class)
    assert torch.equal(result.samples.label, baseline.samples.label)
    assert torch.equal(result.samples.subset, baseline.samples.subset)
    for name in ("ensemble/test_nll", "ensemble/test_base_nll"):
        assert result.scores[name] == pytest.approx(baseline.scores[name], abs=1e-3)
    assert result.filters.fitted(result.model)[0].spec.feature_layer == "net.0"


def test_module_without_forward_has_a_predictor(baseline):
    result, inputs = run_project(NoForward), make_blobs(5)[0]
    assert torch.allclose(
        result.filters.predictor(result.model)(inputs), baseline.filters.predictor(baseline.model)(inputs)
    )


def test_standalone_package_gives_the_same_scores(baseline):
    def create_trainer(*callbacks):
        return standalone.Trainer(max_epochs=2, accelerator="cpu", callbacks=list(callbacks), **QUIET_TRAINER_ARGUMENTS)

    model_class = type(
        "Standalone",
        (ClassifierSteps, standalone.LightningModule),
        {"pack_batch": staticmethod(PlainProject.pack_batch)},
    )
    assert run_project(model_class, create_trainer).scores == baseline.scores


@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "bf16-mixed"},
        {"precision": "bf16-true"},
        {"precision": "64-true"},
        {"accumulate_grad_batches": 2},
        {"max_steps": 4},
        {"fast_dev_run": True},
        {"limit_train_batches": 1, "limit_val_batches": 0, "limit_test_batches": 1},
        {"val_check_interval": 0.5},
        pytest.param({"accelerator": "cuda", "devices": 1, "precision": "16-mixed"}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_callbacks_support_trainer_settings(settings):
    result = run_project(PlainProject, **settings)
    assert result.scores["test_loss"] == pytest.approx(result.scores["ensemble/test_nll"], abs=0.02)
    assert len(result.samples) == 90


@pytest.mark.parametrize("extra", ["SWA", "EMA", "early stopping"])
def test_filters_match_the_final_weights(extra):
    if extra == "EMA" and not hasattr(L.pytorch.callbacks, "WeightAveraging"):
        pytest.skip("this Lightning has no WeightAveraging")
    factories = {
        "SWA": lambda: StochasticWeightAveraging(0.01, 2),
        "EMA": lambda: L.pytorch.callbacks.WeightAveraging(),
    }
    callback = factories.get(extra, lambda: EarlyStopping("val_loss", min_delta=1.0, patience=1))()
    result = run_project(PlainProject, lambda *callbacks: make_trainer(*callbacks, callback, max_epochs=4))
    result.filters.save("filters.pt")
    assert type(result.filters).load("filters.pt").fitted(result.model)
    assert len(result.filters._store.fitted) == 1


@pytest.mark.parametrize("compiles_module", [pytest.param(True, marks=pytest.mark.slow), False])
def test_callbacks_support_compiled_models(compiles_module):
    torch.manual_seed(0)
    model, filters, (train, val, test) = Net(), make_fast_filters(), make_loaders()
    if compiles_module:
        model = torch.compile(model, backend="eager")
    else:
        model.net = torch.compile(model.net, backend="eager")
    trainer = make_trainer(filters, BoundarySetCallback(), max_epochs=1)
    trainer.fit(model, train, val)
    inputs, labels = test.dataset.tensors
    expected = float(F.nll_loss(filters.predictor(model)(inputs).log(), labels))
    assert trainer.test(model, test, verbose=False)[0]["test_loss"] == pytest.approx(expected, abs=1e-5)


class Mixup(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.rng = make_mlp(), np.random.default_rng(0)
        self.teacher = nn.Parameter(torch.zeros(1), requires_grad=False)

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch, batch_idx):
        (inputs, labels), fraction = batch, self.rng.beta(1, 1)
        logits = self(fraction * inputs + (1 - fraction) * inputs.flip(0))
        self.teacher.data.add_(1)
        return fraction * F.cross_entropy(logits, labels) + (1 - fraction) * F.cross_entropy(logits, labels.flip(0))

    def configure_optimizers(self):
        return torch.optim.Adam(self.net.parameters(), 0.01)


class Jittered(TensorDataset):
    def __init__(self, *tensors):
        super().__init__(*tensors)
        self.transform = SimpleNamespace(rng=np.random.default_rng(0))

    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs + 0.01 * (self.transform.rng.random() + torch.randn(FEATURE_COUNT) + np.random.rand()), label


def test_mixup_and_private_generators_are_isolated():
    models, data, filters = [], make_blobs(90), make_fast_filters()
    for callbacks in ([], [filters, BoundarySetCallback()]):
        L.seed_everything(0)
        models.append(Mixup())
        make_trainer(*callbacks).fit(models[-1], DataLoader(Jittered(*data), 32, shuffle=True))
    assert has_same_weights(*models)
    plain_module_filters = make_fast_filters().fit(models[1].net, DataLoader(Jittered(*data), 32))
    assert torch.allclose(
        filters.predictor(models[1])(data[0]), plain_module_filters.predictor(models[1].net)(data[0]), atol=0.02
    )


def test_tracing_leaves_user_metrics_and_lists_unchanged():
    class Counting(Net):
        def __init__(self):
            super().__init__()
            self.total, self.outputs = torchmetrics.SumMetric(), []

        def validation_step(self, batch, batch_idx):
            self.total.update(len(batch[0]))
            self.outputs.append(batch_idx)
            super().validation_step(batch, batch_idx)

    model = Counting()
    make_trainer(make_fast_filters(), BoundarySetCallback(), max_epochs=1, num_sanity_val_steps=0).fit(
        model, *make_loaders()[:2]
    )
    assert model.total.compute() == 101 and model.outputs == [0, 1, 2, 3]


def test_ignored_labels_do_not_affect_the_fit():
    (inputs, labels), model, val = make_blobs(90), make_mlp(), make_blobs(60, seed=1)
    val[1][50:] = -100
    with_ignored = make_fast_filters().fit(model, make_loader(inputs, labels), make_loader(*val))
    without_ignored = make_fast_filters().fit(model, make_loader(inputs, labels), make_loader(val[0][:50], val[1][:50]))
    assert torch.equal(with_ignored.predictor(model)(inputs), without_ignored.predictor(model)(inputs))


def test_lazy_layers_are_initialized_by_the_training_batch():
    models = []
    for callbacks in ([], [make_fast_filters(), BoundarySetCallback()]):
        L.seed_everything(0)
        models.append(Net(nn.Sequential(nn.LazyLinear(8), nn.ReLU(), nn.Linear(8, 3))))
        make_trainer(*callbacks).fit(models[-1], make_loaders()[0])
    assert has_same_weights(*models)


def test_callbacks_support_lightning_cli(tmp_path, monkeypatch):
    from lightning.pytorch.cli import LightningCLI

    (tmp_path / "config.yaml").write_text("""
trainer:
  max_epochs: 1
  accelerator: cpu
  enable_progress_bar: false
  callbacks:
    - class_path: lightning_ensemble.FilterTrainingCallback
      init_args: {settings: {versions: 2, width: 16}}
    - class_path: lightning_ensemble.BoundarySetCallback
""")
    monkeypatch.setattr("sys.argv", ["main"])
    cli = LightningCLI(Net, BlobsDataModule, args=["fit", "--config", "config.yaml"], seed_everything_default=0)
    filters, boundary = cli.trainer.callbacks[:2]
    assert filters.fitted(cli.model)[0].settings.versions == 2 and len(boundary.samples) == 203
