"""Fault injection: makes one stage of the callbacks fail on one rank."""

import importlib
import warnings
from contextlib import contextmanager
from functools import reduce
from unittest import mock

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_ensemble import BoundarySetCallback, FilterSettings, FilterTrainingCallback
from tests.helpers import FEATURE_COUNT, Net, make_blobs, make_loader, make_trainer

STAGES = [
    "adapters.factory:trace_model",
    "data.sequential:fetch_batch",
    "features.store:FeatureStore.append",
    "adapters.runtime:compute_fingerprint",
    "functional.projection:fit_projection",
    "functional.probes:train_probes",
    "functional.probes:train_tied_filters",
    "features.class_weights:estimate_from_ratios",
    "functional.label_noise:compute_label_log_odds",
    "functional.spectral:spectral_partition",
    "filters.classifier_fit:find_layers",
    "filters.fitting:fit_layer_probes",
    "adapters.tracing.adapter:TracedAdapter.check_override",
    "filters.fitting:fit_stacking_weights",
    "callbacks.checkpoints:read_checkpoint",
    "callbacks.filter_lifecycle:get_filters_path",
    "callbacks.boundary_set:track_rounds",
]


@contextmanager
def inject_failure(stage, rank):
    """Make `stage` raise on `rank`. It first advances the random generator, as the original function may."""
    module, path = stage.split(":")
    *owners, name = path.split(".")
    owner = reduce(getattr, owners, importlib.import_module(f"lightning_ensemble.{module}"))
    original_function, calls = getattr(owner, name), []

    def raise_on_rank(*arguments, **keywords):
        if torch.distributed.is_initialized() and torch.distributed.get_rank() != rank:
            return original_function(*arguments, **keywords)
        calls.append(torch.rand(()))
        raise torch.OutOfMemoryError("injected")

    with mock.patch.object(owner, name, raise_on_rank):
        yield calls


def fit_and_get_weights(*callbacks, **trainer_arguments):
    torch.manual_seed(0)
    model = Net(nn.Sequential(nn.Linear(FEATURE_COUNT, 8), nn.Dropout(0.3), nn.ReLU(), nn.Linear(8, 3)))
    checkpoint = ModelCheckpoint(monitor="val_loss", mode="max")
    trainer = make_trainer(*callbacks, checkpoint, enable_checkpointing=True, **trainer_arguments)
    trainer.fit(
        model,
        make_loader(*make_blobs(64), batch_size=16, shuffle=True),
        make_loader(*make_blobs(100, seed=1), batch_size=100),
    )
    return model.state_dict() | {"next random number": torch.rand(())}


def fit_with_injected_failure(stage, rank=0, **trainer_arguments):
    """Return the trained weights, whether `stage` was reached, and the warning messages."""
    callbacks = FilterTrainingCallback(FilterSettings(2, width=8, steps=3)), BoundarySetCallback()
    with inject_failure(stage, rank) as calls, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        weights = fit_and_get_weights(*callbacks, **trainer_arguments)
    return weights, bool(calls), [str(warning.message) for warning in caught]
