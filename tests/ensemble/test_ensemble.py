import copy
import csv
from functools import partial

import lightning as L
import pytest
import pytorch_lightning as standalone
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_ensemble import Ensemble, IndexedDataModule, LightningEnsembleWarning, functional
from lightning_ensemble.ensemble import vectorization
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from tests.helpers import (
    FEATURE_COUNT,
    QUIET_TRAINER_ARGUMENTS,
    BlobsDataModule,
    ClassifierSteps,
    Net,
    make_blobs,
    make_loader,
    make_loaders,
    make_mlp,
    make_trainer,
)

SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.norm, self.head = (
            nn.Linear(FEATURE_COUNT, FEATURE_COUNT),
            nn.LayerNorm(FEATURE_COUNT),
            nn.Linear(FEATURE_COUNT, 3),
        )

    def forward(self, inputs):
        return self.head(self.norm(inputs + self.inner(inputs).tanh()))


class Branching(Residual):
    def forward(self, inputs):
        return self.head(self.norm(hidden if (hidden := self.inner(inputs)).sum() > 0 else -hidden))


def make_batch_norm_net():
    return nn.Sequential(nn.Linear(FEATURE_COUNT, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


class WithSGD(Net):
    def configure_optimizers(self):
        return SGD(self.parameters())


def assert_close(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("make_member", [make_mlp, Residual, Branching, make_batch_norm_net, WithSGD])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"gradient_clip_val": 0.2, "accumulate_grad_batches": 2},
        {"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"},
    ],
)
def test_member_training_matches_standalone_training(make_member, settings):
    ensemble = Ensemble(make_member, 3, optimizer=None if make_member is WithSGD else SGD)
    references, data = copy.deepcopy(ensemble.members), make_loader(*make_blobs(100))
    trainer = make_trainer(**settings)
    trainer.fit(ensemble, data)
    for member, reference in zip(ensemble.members, references, strict=True):
        reference_trainer = make_trainer(**settings)
        reference_trainer.fit(reference if make_member is WithSGD else WithSGD(reference), data)
        assert_close(member, reference)
        assert trainer.global_step == reference_trainer.global_step


@pytest.mark.parametrize(
    ("make_member", "loss"),
    [
        (make_mlp, None),
        (Residual, None),
        (make_batch_norm_net, None),
        (make_mlp, F.multi_margin_loss),
        (lambda: WithSGD(make_batch_norm_net()), None),
    ],
)
def test_excluded_rows_do_not_affect_a_member(make_member, loss):
    inputs, labels = make_blobs(64)
    is_plain = not isinstance(make_member(), Net)
    ensemble = Ensemble(make_member, 3, loss=loss, optimizer=SGD if is_plain else None)
    references = copy.deepcopy(ensemble.members)
    ensemble.sample_mask = torch.rand(64, 3) < 0.6
    make_trainer(max_epochs=1).fit(ensemble, IndexedDataModule(make_loader(inputs, labels)))
    for index, reference in enumerate(references):
        optimizer = SGD(reference.parameters())
        for rows in torch.arange(64).split(32):
            rows = rows[ensemble.sample_mask[rows, index]]
            optimizer.zero_grad()
            (loss or F.cross_entropy)(reference(inputs[rows]), labels[rows]).backward()
            optimizer.step()
        assert_close(ensemble.members[index], reference)


@pytest.mark.parametrize("make_member", [make_mlp, make_batch_norm_net, lambda: Net(make_batch_norm_net())])
def test_members_with_zero_or_one_row_train(make_member):
    ensemble = Ensemble(make_member, 3)
    before = copy.deepcopy(ensemble.members[0])
    ensemble.sample_mask = torch.stack([torch.arange(64) < count for count in (0, 1, 64)], 1)
    make_trainer().fit(ensemble, IndexedDataModule(make_loader(*make_blobs(64))))
    assert_close(ensemble.members[0], before)
    assert ensemble(make_blobs(8)[0]).isfinite().all()


def test_only_identical_stateless_members_are_stacked():
    assert vectorization.can_stack([make_mlp(), make_mlp()])
    assert not vectorization.can_stack([make_batch_norm_net(), make_batch_norm_net()])
    assert not vectorization.can_stack([make_mlp(), make_mlp(hidden_size=4)])
    assert not vectorization.can_stack([nn.Sequential(nn.Linear(2, 2), nn.LeakyReLU(slope)) for slope in (0.1, 0.5)])


class WithScheduler(Net):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.accuracy, self.epochs_ended = kind, torchmetrics.Accuracy("multiclass", num_classes=3), 0

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.accuracy(self(batch[0]), batch[1])
        self.log("metric", self.accuracy)

    def on_train_epoch_end(self):
        self.epochs_ended += 1

    def configure_optimizers(self):
        optimizer, schedulers = SGD(self.parameters(), lr=0.5), torch.optim.lr_scheduler
        if self.kind == "plateau":
            plateau = schedulers.ReduceLROnPlateau(optimizer, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"}}
        cycle = schedulers.OneCycleLR(optimizer, 0.3, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


@pytest.mark.parametrize("kind", ["plateau", "cycle"])
def test_member_schedulers_and_hooks_run_and_logs_are_averaged(kind):
    ensemble = Ensemble(partial(WithScheduler, kind), 3)
    data = make_loader(*make_blobs(100, spread=2)), make_loader(*make_blobs(50, seed=1, spread=2))
    references, trainer, logged = copy.deepcopy(ensemble.members), make_trainer(max_epochs=5), []
    trainer.fit(ensemble, *data)
    for member, reference in zip(ensemble.members, references, strict=True):
        reference_trainer = make_trainer(max_epochs=5)
        reference_trainer.fit(reference, *data)
        assert_close(member, reference)
        assert member.epochs_ended == 5
        logged.append(reference_trainer.callback_metrics)
    for name in ("train_loss", "val_loss", "metric"):
        expected = sum(float(metrics[name]) for metrics in logged) / 3
        assert float(trainer.callback_metrics[name]) == pytest.approx(expected, abs=1e-4)


class ManualOptimization(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False


@pytest.mark.parametrize(
    ("make_member", "settings", "message"),
    [
        (ManualOptimization, {}, "manual"),
        (make_mlp, {"optimizer": torch.optim.LBFGS}, "closure"),
        (make_mlp, {"bootstrap": True}, "IndexedDataModule"),
    ],
)
def test_unsupported_setups_raise(make_member, settings, message):
    with pytest.raises(UnsupportedSetupError, match=message):
        make_trainer().fit(Ensemble(make_member, 2, **settings), make_loaders()[0])


def test_factory_must_create_distinct_members():
    shared = make_mlp()
    with pytest.raises(ValueError, match="new module"):
        Ensemble(lambda: shared, 2)
    with pytest.warns(LightningEnsembleWarning, match="equal weights"):
        Ensemble(lambda: copy.deepcopy(shared), 2)


@pytest.mark.parametrize("make_member", [make_mlp, Net])
def test_logged_metrics_match_ensemble_metrics(make_member):
    ensemble, test = Ensemble(make_member, 3), make_loaders()[2]
    logged = make_trainer().test(ensemble, test, verbose=False)[0]
    inputs, labels = test.dataset.tensors
    members = torch.stack([member(inputs).softmax(1) for member in ensemble.members], 1)
    for name, value in functional.ensemble_metrics(members, labels).items():
        assert logged[f"ensemble/test_{name}"] == pytest.approx(float(value), abs=1e-5)
    assert torch.allclose(torch.cat(make_trainer().predict(ensemble, test)), members.mean(1), atol=1e-6)


def test_from_members_accepts_logits_or_probabilities():
    nets, inputs = [make_mlp(), make_mlp(), make_mlp()], make_blobs(9)[0]
    ensemble = Ensemble.from_members(
        [nets[0], nn.Sequential(nets[1], nn.Softmax(1)), nn.Sequential(nets[2], nn.LogSoftmax(1))]
    )
    assert torch.allclose(ensemble(inputs), sum(net(inputs).softmax(1) for net in nets) / 3, atol=1e-6)
    assert torch.allclose(Ensemble.from_members([nets[0]] * 2)(inputs), nets[0](inputs).softmax(1))
    binary_net = make_mlp(1)
    ensemble = Ensemble.from_members([nn.Sequential(binary_net, nn.Sigmoid())])
    assert torch.allclose(ensemble(inputs)[:, 1:], binary_net(inputs).sigmoid(), atol=1e-6)


def test_majority_combiner_predicts_the_mode():
    ensemble, inputs = Ensemble(lambda: make_mlp(2), 5, combiner="majority"), make_blobs(200)[0]
    assert torch.equal(ensemble(inputs).argmax(1), ensemble.member_probabilities(inputs).argmax(2).mode(1).values)


def test_spectral_combiner_is_fitted_and_checkpointed():
    ensemble, trainer, train = (
        Ensemble(make_mlp, 4, combiner="spectral"),
        make_trainer(enable_checkpointing=True),
        make_loaders()[0],
    )
    trainer.fit(ensemble, train)
    inputs, labels = train.dataset.tensors
    expected = functional.spectral_weights(ensemble.member_probabilities(inputs).argmax(2), labels)
    assert torch.allclose(ensemble.within_runs.weights[0], expected)
    loaded = Ensemble.load_from_checkpoint(
        trainer.checkpoint_callback.best_model_path, make_member=make_mlp, members=4, combiner="spectral"
    )
    assert torch.equal(loaded(inputs), ensemble(inputs))


def test_bootstrap_gives_each_member_one_fixed_resample():
    batches = []

    class Recording(Net):
        def training_step(self, batch, batch_idx):
            batches.append(batch[0][:, 0].sort().values)
            return super().training_step(batch, batch_idx)

    make_trainer().fit(
        Ensemble(Recording, 2, bootstrap=True),
        IndexedDataModule(make_loader(*make_blobs(200), batch_size=200, shuffle=True)),
    )
    assert torch.equal(batches[0], batches[2]) and not torch.equal(batches[0], batches[1])
    assert len(batches[0]) == 200 and 110 < len(batches[0].unique()) < 145


@pytest.mark.parametrize("package", [L, standalone])
@pytest.mark.parametrize("plain", [True, False])
def test_both_lightning_packages_train_an_ensemble(package, plain):
    ensemble = Ensemble(make_mlp if plain else type("Member", (ClassifierSteps, package.LightningModule), {}), 2)
    trainer = package.Trainer(max_epochs=2, accelerator="cpu", **QUIET_TRAINER_ARGUMENTS)
    trainer.fit(ensemble, datamodule=IndexedDataModule(BlobsDataModule()))
    package.Trainer(max_epochs=1, accelerator="cpu", **QUIET_TRAINER_ARGUMENTS).fit(
        ensemble, IndexedDataModule(make_loaders()[0])
    )
    assert trainer.global_step == 14 and "ensemble/val_accuracy" in trainer.callback_metrics


def test_stacked_members_log_the_loss_at_every_logging_step():
    def log_losses(interval):
        torch.manual_seed(0)
        logger = CSVLogger("logs")
        make_trainer(logger=logger, log_every_n_steps=interval).fit(
            Ensemble(make_mlp, 2), DataLoader(TensorDataset(*make_blobs(100)), 10)
        )
        with open(f"{logger.log_dir}/metrics.csv") as file:
            return [row["ensemble/train_loss"] for row in csv.DictReader(file)]

    assert log_losses(3) == log_losses(1)[2::3] and len(log_losses(3)) == 6


def test_from_members_requires_a_count_divisible_by_runs():
    members = [make_mlp() for _ in range(6)]
    assert list(Ensemble.from_members(members, runs=2).members) == members
    for count, runs in ((5, 2), (1, 2), (4, 0)):
        with pytest.raises(ValueError, match=f"`runs={runs}` groups, but got {count} members"):
            Ensemble.from_members(members[:count], runs=runs)


def test_stacked_dropout_is_independent_per_member():
    ensemble = Ensemble(lambda: nn.Sequential(nn.Linear(1, 501), nn.Dropout(0.3)), 2)
    weights = {"weight": torch.zeros(2, 501, 1), "bias": torch.ones(2, 501)}
    outputs = ensemble.engine.stack(weights, (torch.zeros(99, 1),))
    assert outputs.unique().tolist() == pytest.approx([0, 1 / 0.7], rel=1e-4)
    assert outputs.mean().item() == pytest.approx(1, abs=0.01)
    assert (outputs == 0).all(0).float().mean().item() == pytest.approx(0.09, abs=0.01)
