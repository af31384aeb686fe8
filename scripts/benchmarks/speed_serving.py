"""The prediction latency with filters, in Python and from the command line."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import make_quiet_trainer
from speed_training import make_clusters
from timing import DEVICE, Comparison, Measurement, measure_interleaved
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from lightning_ensemble import FilterSettings, FilterTrainingCallback
from lightning_ensemble.cli.main import main
from lightning_ensemble.models import MLP, PaperCNN, TorchvisionClassifier

MODELS = {
    "an MLP 20-64-64-3": (partial(MLP, 20, 3, [64, 64]), (20,), 3, 0.5),
    "the paper's CNN": (PaperCNN, (3, 32, 32), 10, 0.05),
    "a ResNet-18 at 64 pixels": (partial(TorchvisionClassifier, "resnet18", 10), (3, 64, 64), 10, 1),
}


def fit_predictors(name: str) -> tuple[Any, list[Any], Tensor]:
    """Return a trained model, predictors without TTA, and inputs. Any second predictor has no inner layers."""
    make_model, shape, class_count, signal = MODELS[name]
    is_small = "ResNet" not in name
    model = make_model()
    inputs, labels = make_clusters(4000 if is_small else 256, shape, class_count, signal)
    train, val = (
        DataLoader(TensorDataset(inputs[indices], labels[indices]), 100) for indices in (slice(3000), slice(3000, None))
    )
    make_quiet_trainer(max_epochs=3 * is_small).fit(model, train)
    model = model.to(DEVICE).eval()
    predictors: list[Any] = []
    for layers in ("auto", ()):
        if not predictors or predictors[0].ensembles[0].spec.layers:
            filters = FilterTrainingCallback(FilterSettings(layers=layers, views=()))
            predictors.append(filters.fit(model, train, val if is_small else None, False).predictor(model))
    return model, predictors, inputs.to(DEVICE)


@torch.no_grad()
def measure_per_call(*functions: Any, call_count: int) -> list[Measurement]:
    """Return each function's time per call, from repetitions of `call_count` consecutive calls."""

    def call_repeatedly(function: Callable[[], Any]) -> None:
        # The outputs stay allocated until the last call, and count toward the peak memory.
        outputs = [function() for _ in range(call_count)]
        del outputs

    measurements = measure_interleaved(*(partial(call_repeatedly, function) for function in functions), repeats=7)
    return [Measurement(run.seconds / call_count, run.megabytes, None) for run in measurements]


def compare_prediction() -> Iterator[Comparison]:
    for name in MODELS:
        model, predictors, inputs = fit_predictors(name)
        for predictor, batch_size in product(predictors, (1, 256)):
            layer_description = f"{len(predictor.ensembles[0].spec.layers)} inner layers"
            call_count = 1 + (200 if "MLP" in name else 50 if "CNN" in name else 5) // batch_size
            ours, theirs = measure_per_call(
                partial(predictor, inputs[:batch_size]), partial(model, inputs[:batch_size]), call_count=call_count
            )
            yield Comparison(
                f"Predict with {name}, batch of {batch_size}", "the model alone", ours, theirs, layer_description
            )


def compare_predict_command() -> Iterator[Comparison]:
    def make_python_command(*arguments: object) -> Any:
        return partial(subprocess.run, [sys.executable, *map(str, arguments)], check=True, capture_output=True)

    with tempfile.TemporaryDirectory() as directory:
        inputs, labels = make_clusters(100_000, (10,), 3, 0.7)
        for row_count in (2, 2000, 100_000):
            np.savetxt(
                Path(directory, f"{row_count}.csv"), torch.cat([inputs, labels[:, None]], 1)[:row_count], "%.5g", ","
            )
        main(["run", "table", f"data.path={directory}/2000.csv", f"output_dir={directory}/run", "trainer.max_epochs=3"])
        row_counts = (2, 100_000)
        commands = [
            make_python_command(
                "-m", "lightning_ensemble", "predict", f"{directory}/run", f"{directory}/{row_count}.csv"
            )
            for row_count in row_counts
        ]
        *ours, theirs = measure_interleaved(*commands, make_python_command("-c", "import torch"), repeats=3)
    for row_count, run in zip(row_counts, ours, strict=True):
        yield Comparison(f"The command `predict`, {row_count:,} rows", "`import torch`", run, theirs, "")
