import errno

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_ensemble import (
    BoundarySetCallback,
    Ensemble,
    FilterTrainingCallback,
    IndexedDataModule,
    LightningEnsembleWarning,
)
from lightning_ensemble.functional import probes
from lightning_ensemble.utilities.errors import MissingFiltersError, UnsupportedSetupError
from tests.helpers import (
    Net,
    has_hooks,
    has_same_weights,
    make_blobs,
    make_fast_filters,
    make_loader,
    make_loaders,
    make_mlp,
    make_noisy_blobs,
    make_trainer,
)


def make_datamodule(sample_count=160):
    inputs, labels = make_blobs(sample_count, spread=1.5)
    labels[:20] = (labels[:20] + 1) % 3
    return IndexedDataModule(make_loader(inputs, labels), make_loader(*make_blobs(60, seed=1)))


def run_fit(make_model, checkpoint=None, checkpoint_callback=None):
    model, boundary = make_model(), BoundarySetCallback()
    trainer = make_trainer(
        boundary,
        *([checkpoint_callback] if checkpoint_callback else []),
        max_epochs=4,
        enable_checkpointing=checkpoint_callback is not None,
    )
    trainer.fit(model, make_datamodule(), ckpt_path=checkpoint)
    return model, boundary


@pytest.mark.parametrize(
    "make_model", [Net, lambda: Ensemble(make_mlp, 3, combiner="spectral"), lambda: Ensemble(Net, 2)]
)
@pytest.mark.parametrize(
    "checkpoint_interval", [pytest.param({"every_n_epochs": 1}, marks=pytest.mark.slow), {"every_n_train_steps": 5}]
)
def test_resuming_after_any_epoch_gives_the_same_result(make_model, checkpoint_interval, tmp_path):
    model, boundary = run_fit(
        make_model, checkpoint_callback=ModelCheckpoint(tmp_path / "all", save_top_k=-1, **checkpoint_interval)
    )
    checkpoints = sorted((tmp_path / "all").glob("*.ckpt"))
    assert len(checkpoints) == 4
    for checkpoint in checkpoints:
        torch.load(checkpoint, weights_only=True)
        resumed_model, resumed_boundary = run_fit(make_model, checkpoint)
        assert has_same_weights(resumed_model, model) and resumed_boundary.history == boundary.history
        torch.testing.assert_close(vars(resumed_boundary.samples), vars(boundary.samples))


def test_resuming_within_an_epoch_keeps_the_rounds_and_excluded_samples(tmp_path):
    _, boundary = run_fit(
        lambda: Ensemble(make_mlp, 3),
        checkpoint_callback=ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=6),
    )
    _, resumed_boundary = run_fit(lambda: Ensemble(make_mlp, 3), tmp_path / "step=12.ckpt")
    assert resumed_boundary.history[0] == boundary.history[0] and len(resumed_boundary.history) == 2
    assert resumed_boundary.history[1]["left_out"] == boundary.history[1]["left_out"] > 0


def test_resuming_with_a_different_dataset_size_raises(tmp_path):
    run_fit(Net, checkpoint_callback=ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1))
    with pytest.raises(UnsupportedSetupError, match=r"160 samples.*150"):
        make_trainer(BoundarySetCallback(), max_epochs=4).fit(
            Net(), make_datamodule(150), ckpt_path=tmp_path / "epoch=1.ckpt"
        )


def test_resuming_a_finished_run_fits_the_missing_filters(tmp_path):
    make_trainer(ModelCheckpoint(tmp_path, "done"), enable_checkpointing=True).fit(Net(), *make_loaders()[:2])
    model = Net()
    make_trainer(make_fast_filters(), ModelCheckpoint(tmp_path), enable_checkpointing=True).fit(
        model, *make_loaders()[:2], ckpt_path=tmp_path / "done.ckpt"
    )
    (filters_path,) = tmp_path.glob("filters-*.pt")
    assert FilterTrainingCallback.load(filters_path).fitted(model)[0].results.validation


def test_failure_after_training_keeps_the_model_checkpoint(monkeypatch):
    def raise_memory_error(*_):
        raise MemoryError

    model, trainer = Net(), make_trainer(make_fast_filters(), enable_checkpointing=True)
    with monkeypatch.context() as patch, pytest.warns(LightningEnsembleWarning, match=r"filters\.fit"):
        patch.setattr(probes, "train_probes", raise_memory_error)
        trainer.fit(model, *make_loaders()[:2])
    assert has_same_weights(
        Net.load_from_checkpoint(trainer.checkpoint_callback.best_model_path), model
    ) and not has_hooks(model)
    with pytest.raises(MissingFiltersError, match="MemoryError"):
        trainer.test(model, make_loaders()[2])


def test_non_finite_features_stop_the_callbacks_and_not_the_fit():
    inputs, labels, _ = make_noisy_blobs()
    inputs[100] = torch.nan
    trainer = make_trainer(make_fast_filters(), boundary := BoundarySetCallback())
    with pytest.warns(LightningEnsembleWarning, match="non-finite") as caught:
        trainer.fit(Net(), make_loader(inputs, labels))
    assert trainer.global_step == 20 and sum("non-finite" in str(warning.message) for warning in caught) == 2
    with pytest.raises(RuntimeError, match="non-finite"):
        _ = boundary.samples


def test_an_error_in_the_users_test_step_leaves_no_hook():
    class FailingCallback(L.Callback):
        def on_test_batch_start(self, *_, **__):
            raise OSError

    model = Net()
    with pytest.raises(OSError):
        make_trainer(make_fast_filters().fit(model, make_loaders()[0]), FailingCallback()).test(
            model, make_loaders()[2]
        )
    assert not has_hooks(model)


def test_full_disk_leaves_the_existing_file_intact(tmp_path, monkeypatch):
    filters = make_fast_filters().fit(make_mlp(), make_loaders()[0])
    filters.save("filters.pt")
    original_bytes = (tmp_path / "filters.pt").read_bytes()

    def raise_disk_full(content, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch, "save", raise_disk_full)
    with pytest.raises(OSError):
        filters.save("filters.pt")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [original_bytes]


def test_truncated_unrelated_and_newer_files_raise(tmp_path):
    make_fast_filters().fit(make_mlp(), make_loaders()[0]).save("filters.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "filters.pt").read_bytes()[:3000])
    torch.save(torch.load("filters.pt", weights_only=True) | {"format_version": 99}, "newer.pt")
    torch.save(make_mlp().state_dict(), "weights.pt")
    torch.save(make_mlp(), "pickled.pt")
    for name, message in (
        ("cut", "truncated"),
        ("newer", "newer format"),
        ("weights", "does not hold"),
        ("pickled", "does not hold"),
    ):
        with pytest.raises(ValueError, match=message):
            FilterTrainingCallback.load(f"{name}.pt")


def test_members_train_standalone_after_a_failed_fit():
    class FailingCallback(L.Callback):
        def on_train_batch_end(self, *_):
            raise OSError("the disk is full")

    ensemble, member_trainer = Ensemble(Net, 2), make_trainer()
    with pytest.raises(OSError, match="disk"):
        make_trainer(FailingCallback()).fit(ensemble, make_loaders()[0])
    member_trainer.fit(ensemble.members[0], make_loaders()[0])
    assert "train_loss" in member_trainer.callback_metrics
