import copy
import csv

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, StochasticWeightAveraging
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from lightning_ensemble import BoundarySetCallback, Ensemble, IndexedDataModule, functional
from lightning_ensemble.ensemble import rounds
from lightning_ensemble.ensemble.levenberg_marquardt import LevenbergMarquardtEnsemble
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from tests.helpers import (
    FEATURE_COUNT,
    Net,
    has_hooks,
    has_same_weights,
    make_blobs,
    make_loader,
    make_loaders,
    make_mlp,
    make_noisy_blobs,
    make_trainer,
)


def make_noisy_datamodule(validation=True):
    return IndexedDataModule(
        make_loader(*make_noisy_blobs()[:2]), make_loader(*make_blobs(100, seed=1)) if validation else None
    )


def test_label_issues_are_reported_in_dataset_order():
    inputs, labels, true_labels = make_noisy_blobs()
    labels[-5:] = -100
    boundary, model = BoundarySetCallback(), Net()
    make_trainer(boundary, max_epochs=8).fit(model, make_loader(inputs, labels, shuffle=True, drop_last=True))
    samples = boundary.samples
    assert torch.equal(samples.label, labels) and samples.index.tolist() == list(range(300))
    assert samples.suspect.nonzero()[:, 0].tolist() == list(range(30))
    assert samples.score[:30].max() < samples.score[30:].min()
    assert torch.equal(samples.suggested[:295], true_labels[:295])
    assert (samples.subset[:30] == 1).float().mean() > 0.9 and not has_hooks(model)
    samples.to_csv("samples.csv")
    with open("samples.csv") as file:
        rows = list(csv.DictReader(file))
    assert [row["suspect"] == "True" for row in rows] == samples.suspect.tolist()


def test_clean_labels_are_not_flagged():
    boundary = BoundarySetCallback()
    make_trainer(boundary, max_epochs=8).fit(Net(), make_loader(*make_blobs(600, spread=1.0)))
    assert boundary.samples.suspect.sum() <= 6


def test_callback_does_not_change_the_weights():
    models = []
    for callbacks in ([], [BoundarySetCallback()]):
        L.seed_everything(1)
        models.append(
            Net(nn.Sequential(nn.Linear(FEATURE_COUNT, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 3)))
        )
        make_trainer(*callbacks, accumulate_grad_batches=3).fit(models[-1], *make_loaders()[:2])
    assert has_same_weights(*models)


@pytest.mark.parametrize("settings", [{"max_epochs": 1}, {"max_epochs": -1}])
def test_label_issues_are_found_with_one_epoch_or_no_epoch_limit(settings):
    boundary = BoundarySetCallback()
    stopping = EarlyStopping("train_loss", patience=2, min_delta=0.1)
    make_trainer(boundary, stopping, **settings).fit(
        Net(lr=0.05), make_loader(*make_noisy_blobs()[:2], batch_size=10, shuffle=True)
    )
    assert boundary.samples.suspect[:30].sum() >= 28 and boundary.samples.suspect[30:].sum() <= 2


def test_only_sampled_indices_are_reported():
    boundary, indices = BoundarySetCallback(), list(range(250, 20, -2))
    make_trainer(boundary).fit(
        Net(), DataLoader(TensorDataset(*make_blobs(300)), 32, sampler=SubsetRandomSampler(indices))
    )
    assert boundary.samples.index.tolist() == sorted(indices)


class RecordingNet(Net):
    def __init__(self):
        super().__init__(lr=0.03)
        self.calls = []

    def training_step(self, batch, batch_idx):
        self.calls.append((len(batch[0]), self.trainer.optimizers[0].param_groups[0]["lr"], self.current_epoch))
        return super().training_step(batch, batch_idx)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


@pytest.mark.parametrize("length", [{"max_epochs": 8}, {"max_epochs": -1, "max_steps": 80}])
def test_each_round_restarts_the_schedule_and_excludes_suspects(length):
    ensemble, boundary = Ensemble(RecordingNet, 3), BoundarySetCallback(rounds=2, keep="last")
    make_trainer(boundary, **length).fit(ensemble, make_noisy_datamodule())
    sizes, learning_rates, epochs = zip(*ensemble.members[0].calls, strict=True)
    assert sum(sizes[:40]) == 1200 and sum(sizes[40:]) <= 4 * 271
    assert learning_rates[:40] == learning_rates[40:] and epochs[:40] == epochs[40:]
    assert boundary.kept_round == 2 and boundary.samples.suspect.nonzero()[:, 0].tolist() == list(range(30))


def test_round_with_the_best_validation_score_is_kept(monkeypatch, capsys):
    states, evaluate_round = [], rounds.evaluate_round

    def evaluate_with_fixed_scores(runtime, ensemble, data):
        # The last round has the best accuracy but a lower balanced accuracy.
        scores = {"val_accuracy": (0.5, 0.9, 0.95)[len(states)], "val_balanced_accuracy": (0.5, 0.9, 0.7)[len(states)]}
        values = evaluate_round(runtime, ensemble, data) | scores
        states.append(copy.deepcopy(ensemble.state_dict()))
        return values

    monkeypatch.setattr(rounds, "evaluate_round", evaluate_with_fixed_scores)
    ensemble, boundary = Ensemble(make_mlp, 3, combiner="spectral"), BoundarySetCallback(3)
    checkpoint = ModelCheckpoint("all", "{epoch}", save_top_k=-1)
    make_trainer(boundary, checkpoint, max_epochs=6, enable_checkpointing=True, enable_progress_bar=True).fit(
        ensemble, make_noisy_datamodule()
    )
    assert boundary.kept_round == 2 and "that of round 2" in capsys.readouterr().out
    torch.testing.assert_close(ensemble.state_dict(), states[1])
    for epoch, state in ((1, states[0]), (3, states[1]), (5, states[1])):
        torch.testing.assert_close(torch.load(f"all/epoch={epoch}.ckpt", weights_only=True)["state_dict"], state)
    assert not torch.equal(states[0]["within_runs.weights"], states[1]["within_runs.weights"])


def test_without_validation_the_last_round_is_kept():
    boundary = BoundarySetCallback()
    make_trainer(boundary).fit(Ensemble(make_mlp, 2), make_noisy_datamodule(validation=False))
    assert boundary.kept_round == 2 == len(boundary.history)


def test_final_votes_follow_the_spectral_paper():
    inputs, labels = make_blobs(120, 2, spread=2.5)
    ensemble = LevenbergMarquardtEnsemble(FEATURE_COUNT, 6, runs=4, combiner="spectral")
    boundary = BoundarySetCallback(2, votes="final", threshold=[0.0, 0.3, 0.7, 1.0], drop_suspects=False, keep="last")
    make_trainer(boundary, max_epochs=12).fit(ensemble, IndexedDataModule(make_loader(inputs, labels, batch_size=120)))
    votes = ensemble.member_probabilities(inputs).argmax(2).view(120, 4, 6)
    subsets = torch.stack([functional.spectral_partition(value, labels) for value in votes.unbind(1)], 1)
    samples = boundary.samples
    assert torch.equal(samples.confidence, (subsets == 2).float().mean(1))
    assert (samples.suggested != samples.label).tolist() == samples.suspect.tolist()
    is_excluded = boundary.draw_leave_outs(ensemble, torch.Generator())
    assert is_excluded.sum(0).tolist() == [
        round(0.5 * int((samples.confidence > value).sum())) for value in boundary.thresholds for _ in range(6)
    ]
    assert len(is_excluded[:, :6].unique(dim=1).T) == 6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": Net}, "Ensemble"),
        ({"model": lambda: Ensemble.from_members([make_mlp(), make_mlp()])}, "from_members"),
        ({"data": lambda: make_loaders()[0]}, "IndexedDataModule"),
        ({"max_epochs": -1}, "max_epochs"),
        ({"max_epochs": 1}, "at least 2"),
        ({"callback": EarlyStopping("ensemble/val_nll")}, "EarlyStopping"),
        ({"callback": StochasticWeightAveraging(0.1)}, "average"),
    ],
)
def test_setups_that_are_incompatible_with_rounds_raise(change, message):
    trainer = make_trainer(
        BoundarySetCallback(2), change.get("callback", L.Callback()), max_epochs=change.get("max_epochs", 4)
    )
    with pytest.raises(UnsupportedSetupError, match=message):
        trainer.fit(change.get("model", lambda: Ensemble(make_mlp, 2))(), change.get("data", make_noisy_datamodule)())
    assert trainer.global_step == 0


def test_testing_an_early_checkpoint_keeps_the_results():
    boundary, model = BoundarySetCallback(), Net()
    trainer = make_trainer(boundary, ModelCheckpoint(monitor="val_loss", mode="max"), enable_checkpointing=True)
    trainer.fit(model, *make_loaders()[:2])
    samples = boundary.samples
    trainer.test(model, make_loaders()[2], ckpt_path="best", verbose=False)
    assert boundary.samples is samples
