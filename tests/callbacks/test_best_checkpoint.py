"""Serving the best checkpoint in a process that has no training data."""

import argparse
import enum
import uuid
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from omegaconf import OmegaConf

from lightning_ensemble import FilterTrainingCallback
from lightning_ensemble.callbacks.checkpoints import read_checkpoint
from lightning_ensemble.utilities.errors import MissingFiltersError
from tests.helpers import (
    FAST_SETTINGS,
    BlobsDataModule,
    Net,
    has_same_weights,
    make_blobs,
    make_fast_filters,
    make_loaders,
    make_trainer,
)


class Size(enum.Enum):
    SMALL = 1


class NetWithHyperparameters(Net):
    def __init__(self, settings=None):
        super().__init__()
        self.save_hyperparameters()


def make_non_primitive_hyperparameters():
    nested = OmegaConf.create({"layers": [1, {"width": 2}]})
    return [
        Path("data"),
        Size.SMALL,
        np.float32(2),
        np.ones(3),
        argparse.Namespace(lr=1),
        nested,
        defaultdict(list, a=[]),
    ]


def fit_with_first_epoch_as_best(directory, model=None, **settings):
    """Fit with `mode="max"` on the loss, so that the best checkpoint is the first epoch's and not the final one."""
    model, filters, checkpoint = (
        model or Net(),
        make_fast_filters(),
        ModelCheckpoint(directory, monitor="val_loss", mode="max"),
    )
    trainer = make_trainer(filters, checkpoint, max_epochs=3, enable_checkpointing=True, **settings)
    trainer.fit(model, *make_loaders()[:2])
    best_model = Net()
    with fsspec.open(checkpoint.best_model_path) as file:
        best_model.load_state_dict(torch.load(file, weights_only=False)["state_dict"])
    assert not has_same_weights(best_model, model)
    return model, best_model, checkpoint.best_model_path


@pytest.mark.parametrize(
    "case", ["local", "url", "rich hyperparameters", pytest.param("spawned", marks=pytest.mark.slow)]
)
def test_filters_load_from_the_best_checkpoint_or_its_directory(case):
    directory, inputs = f"memory://{uuid.uuid4().hex}" if case == "url" else "checkpoints", make_blobs(20)[0]
    model = (
        NetWithHyperparameters(make_non_primitive_hyperparameters())
        if case in ("rich hyperparameters", "spawned")
        else Net()
    )
    spawn_arguments = {"strategy": "ddp_spawn", "devices": 1} if case == "spawned" else {}
    final_model, best_model, path = fit_with_first_epoch_as_best(directory, model, **spawn_arguments)
    for module in (best_model, final_model):
        expected = make_fast_filters().fit(module, *make_loaders()[:2]).predictor(module)(inputs)
        for load_path in (path, directory):
            assert torch.allclose(FilterTrainingCallback.load(load_path).predictor(module)(inputs), expected, atol=1e-5)
    logged = make_trainer(FilterTrainingCallback()).test(
        Net(), make_loaders()[2], path, verbose=False, weights_only=False
    )[0]
    assert logged["test_loss"] == pytest.approx(logged["ensemble/test_nll"]) != logged["ensemble/test_base_nll"]


def test_the_model_ends_with_its_final_weights():
    torch.manual_seed(1)
    with_callback = fit_with_first_epoch_as_best("checkpoints")[0]
    torch.manual_seed(1)
    make_trainer(max_epochs=3).fit(without_callback := Net(), *make_loaders()[:2])
    assert has_same_weights(with_callback, without_callback)


def test_reading_a_checkpoint_executes_no_pickled_code():
    class CreatesFileOnUnpickle:
        def __reduce__(self):
            return open, ("touched", "w")

    torch.save({"state_dict": {"weight": torch.ones(2)}, "hyper_parameters": CreatesFileOnUnpickle()}, "model.ckpt")
    assert read_checkpoint("model.ckpt")["state_dict"]["weight"].tolist() == [1, 1]
    with pytest.raises(MissingFiltersError, match="Found no filters"):
        FilterTrainingCallback.load("model.ckpt")
    assert not Path("touched").exists()


def test_filters_are_saved_to_a_url():
    model, url, inputs = Net(), f"memory://{uuid.uuid4().hex}/filters.pt", make_blobs(5)[0]
    filters = make_fast_filters().fit(model, make_loaders()[0])
    filters.save(url)
    assert not list(Path().iterdir())
    assert torch.equal(FilterTrainingCallback.load(url).predictor(model)(inputs), filters.predictor(model)(inputs))


def test_filters_with_other_settings_are_not_reused_or_overwritten():
    _, best_model, path = fit_with_first_epoch_as_best("checkpoints")
    requested_settings = replace(FAST_SETTINGS, versions=2)
    with pytest.raises(MissingFiltersError, match=r"other settings than this callback \(versions=4\)"):
        make_trainer(FilterTrainingCallback(requested_settings)).test(Net(), make_loaders()[2], path)
    make_trainer(refitted := FilterTrainingCallback(requested_settings)).test(
        Net(), BlobsDataModule(), path, verbose=False
    )
    assert refitted.fitted(best_model)[0].settings == requested_settings
    assert FilterTrainingCallback.load(path).fitted(best_model)[0].settings == FAST_SETTINGS
