"""`on_error`, and Ctrl-C during the work after training."""

import gc
import multiprocessing
import signal
import weakref
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from lightning_ensemble import BoundarySetCallback, FilterSettings, FilterTrainingCallback, LightningEnsembleWarning
from lightning_ensemble.auditing.training_dynamics import TrainingDynamicsRecorder
from lightning_ensemble.callbacks import filter_lifecycle
from lightning_ensemble.features import feature_cache
from lightning_ensemble.functional import probes
from tests.helpers import Net, has_same_weights, make_loaders, make_trainer

FAILURE_SITES = {
    "filters": (probes, "train_probes"),
    "filters_file": (filter_lifecycle, "get_filters_path"),
    "best_checkpoint": (filter_lifecycle, "use_checkpoint_weights"),
    "logger": (filter_lifecycle, "track_filters"),
    "label_check": (TrainingDynamicsRecorder, "score_round"),
}


class SavesOnFitEnd(Net):
    def on_fit_end(self):
        torch.save(self.state_dict(), "on_fit_end.pt")


def make_trainer_with_callbacks(on_error, *callbacks, **settings):
    return make_trainer(
        BoundarySetCallback(on_error=on_error),
        FilterTrainingCallback(FilterSettings(2, width=8, steps=3), on_error=on_error),
        # 14 steps are no multiple of 5, so only `on_train_end` can write the final weights.
        ModelCheckpoint("checkpoints", every_n_train_steps=5),
        ModelCheckpoint("last", save_last=True, save_top_k=0, every_n_train_steps=100),
        *callbacks,
        enable_checkpointing=True,
        **settings,
    )


def inject_error(monkeypatch, site, error_type):
    def raise_error(*_, **__):
        raise error_type("injected")

    monkeypatch.setattr(*site, raise_error)


def assert_model_is_saved(model):
    for state in (torch.load("last/last.ckpt")["state_dict"], torch.load("on_fit_end.pt")):
        torch.testing.assert_close(state, model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    "site", [*FAILURE_SITES.values(), (TrainingDynamicsRecorder, "record_snapshot")], ids=[*FAILURE_SITES, "vote"]
)
def test_raise_is_deferred_until_the_model_is_saved(site, monkeypatch):
    inject_error(monkeypatch, site, MemoryError)
    model, trainer = SavesOnFitEnd(), make_trainer_with_callbacks("raise")
    with pytest.raises(MemoryError, match="injected"):
        trainer.fit(model, *make_loaders()[:2])
    assert trainer.global_step == 14
    assert_model_is_saved(model)


def test_raise_is_immediate_before_training(monkeypatch):
    inject_error(monkeypatch, (TrainingDynamicsRecorder, "prepare_adapter"), MemoryError)
    with pytest.raises(MemoryError):
        (trainer := make_trainer_with_callbacks("raise")).fit(Net(), *make_loaders()[:2])
    assert trainer.global_step == 0


def assert_forked_fit_returns_the_weights():
    inject_error(pytest.MonkeyPatch(), FAILURE_SITES["filters"], MemoryError)
    model, trainer = SavesOnFitEnd(), make_trainer_with_callbacks("raise", strategy="ddp_fork", devices=1)
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="MemoryError: injected"):
        trainer.fit(model, *make_loaders()[:2])
    assert_model_is_saved(model)
    assert Path(trainer.checkpoint_callback.best_model_path).name == "epoch=1-step=10.ckpt"


def test_raise_returns_the_weights_from_a_child_process():
    # Autograd refuses to run in a fork of a process in which other tests have started its threads.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as executor:
        executor.submit(assert_forked_fit_returns_the_weights).result()


def test_a_logger_failure_warns_and_keeps_the_filters(monkeypatch):
    inject_error(monkeypatch, FAILURE_SITES["logger"], OSError)
    with pytest.warns(LightningEnsembleWarning, match="could not be logged"):
        make_trainer_with_callbacks("warn", logger=CSVLogger("logs")).fit(model := Net(), *make_loaders()[:2])
    assert FilterTrainingCallback.load("checkpoints").fitted(model)


@pytest.mark.parametrize("site", ["filters", "best_checkpoint", "label_check"])
def test_ctrl_c_exits_once_the_model_is_saved(site, monkeypatch):
    inject_error(monkeypatch, FAILURE_SITES[site], KeyboardInterrupt)
    model, sigint_handler = SavesOnFitEnd(), signal.getsignal(signal.SIGINT)
    with pytest.raises(SystemExit):
        make_trainer_with_callbacks("warn").fit(model, *make_loaders()[:2])
    assert_model_is_saved(model)
    assert len(list(Path("checkpoints").glob("filters-*.pt"))) == (site == "best_checkpoint")
    assert signal.getsignal(signal.SIGINT) is sigint_handler


@pytest.mark.parametrize("site", [FAILURE_SITES["filters"], (L.Callback, "on_train_end")], ids=["filters", "fit"])
@pytest.mark.parametrize(("error_type", "raised_type"), [(KeyboardInterrupt, SystemExit), (OSError, OSError)])
def test_cached_features_are_released(site, error_type, raised_type, monkeypatch):
    references, put_features = [], feature_cache.put_features

    def record_and_put_features(runtime, adapter, loader, features):
        references.append(weakref.ref(features.head_input.local))
        put_features(runtime, adapter, loader, features)

    monkeypatch.setattr(feature_cache, "put_features", record_and_put_features)
    callback = L.Callback()
    inject_error(monkeypatch, (callback, site[1]) if site[0] is L.Callback else site, error_type)
    model, trainer = Net(), make_trainer_with_callbacks("raise", callback)
    with pytest.raises(raised_type) as error_info:
        trainer.fit(model, *make_loaders()[:2])
    gc.collect()
    assert error_info.value and references and all(reference() is None for reference in references)


def test_a_deferred_error_is_not_raised_by_the_next_fit(monkeypatch):
    filters = FilterTrainingCallback(FilterSettings(2, width=8, steps=3), on_error="raise")
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        inject_error(patch, FAILURE_SITES["filters"], MemoryError)
        make_trainer(filters).fit(Net(), *make_loaders()[:2])
    make_trainer(filters).fit(model := Net(), *make_loaders()[:2])
    assert has_same_weights(filters.predictor(model).model, model)


@pytest.mark.parametrize("callback_type", [FilterTrainingCallback, BoundarySetCallback])
def test_on_error_is_validated(callback_type):
    with pytest.raises(ValueError, match="`on_error` to be 'warn' or 'raise', but got 'ignore'"):
        callback_type(on_error="ignore")
