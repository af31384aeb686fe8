"""The overhead of feature extraction and of the recipes."""

import contextlib
import io
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import make_quiet_trainer
from PIL import Image
from speed_training import make_clusters
from timing import DEVICE, Comparison, check_agreement, measure_interleaved
from torch.utils.data import DataLoader, TensorDataset

from lightning_ensemble import FilterSettings, FilterTrainingCallback
from lightning_ensemble.adapters.factory import AdapterOptions, create_adapter
from lightning_ensemble.adapters.runtime import Runtime
from lightning_ensemble.cli import building, experiments
from lightning_ensemble.cli.classify import get_default_epochs
from lightning_ensemble.cli.config import load_config
from lightning_ensemble.data.sequential import make_sequential_loader
from lightning_ensemble.features.extraction import extract_features
from lightning_ensemble.models import PaperCNN


def run_feature_extraction(model: Any, loader: Any, runtime: Runtime | None = None) -> torch.Tensor:
    """Trace `model`, extract the features of `loader`, and return the logits."""
    runtime = runtime or Runtime(model, show_progress=False)
    sequential_loader = make_sequential_loader(loader)
    adapter = create_adapter(runtime, model, sequential_loader, AdapterOptions())
    return extract_features(runtime, adapter, sequential_loader, description="").logits


def compare_feature_extraction() -> Iterator[Comparison]:
    model = PaperCNN().to(DEVICE).eval()
    loader = DataLoader(TensorDataset(*make_clusters(15_000, (3, 32, 32), 10, 1)), 100)

    @torch.no_grad()
    def run_plain_loop(keeps_features: bool) -> torch.Tensor:
        logits, stored_features = [], []
        for inputs, _ in loader:
            features = model.net[:-3](inputs.to(DEVICE))
            logits.append(model.net[-3:](features))
            stored_features += [features.cpu()] if keeps_features else []
        return torch.cat(logits).cpu()

    ours, *baselines = measure_interleaved(
        lambda: run_feature_extraction(model, loader),
        partial(run_plain_loop, False),
        partial(run_plain_loop, True),
        repeats=4,
    )
    for baseline_name, theirs in zip(
        ("a bare no_grad loop", "a loop that keeps the features too"), baselines, strict=True
    ):
        agreement = check_agreement(float((ours.result - theirs.result).abs().max()), 0, 1e-5, "largest difference")
        yield Comparison("Feature extraction", baseline_name, ours, theirs, agreement)


def compare_recipe(name: str, output_directory: Path, *overrides: str) -> Comparison:
    """Compare the recipe, including its checkpoints, logs and report, with its model and callbacks on tensors."""
    config = load_config(name, [*overrides, "trainer.enable_progress_bar=false", "boundary.enabled=false"])
    prepared_runs = [
        experiments.prepare_experiment(config, output_directory / str(index), building.build_data(config))
        for index in range(2)
    ]
    data: Any = building.build_data(config)
    train, validation, test = (
        TensorDataset(*split.__getitems__(range(len(split)))) for split in (data.train, data.val, data.test)
    )

    settings = {name: value for name, value in config["filters"].items() if name != "enabled"}

    def fit_on_tensors() -> float:
        model: Any = building.build_model(building.get_model_section(config, data), None)
        batch_size = data.train_dataloader().batch_size
        epochs = config["trainer"]["max_epochs"]
        trainer = make_quiet_trainer(
            check_val_every_n_epoch=config["trainer"].get("check_val_every_n_epoch", 1),
            max_epochs=get_default_epochs(model, data) if epochs == "auto" else epochs,
            callbacks=[FilterTrainingCallback(FilterSettings(**settings))],
        )
        trainer.fit(model, DataLoader(train, batch_size, shuffle=True), DataLoader(validation, batch_size))
        return trainer.test(model, DataLoader(test, batch_size), verbose=False)[0]["ensemble/test_accuracy"]

    with contextlib.redirect_stdout(io.StringIO()):
        ours, theirs = measure_interleaved(lambda: prepared_runs.pop()(), fit_on_tensors, repeats=len(prepared_runs))
    return Comparison(
        f"The `{name}` recipe, once its files are read",
        "the same on tensors",
        ours,
        theirs,
        check_agreement(ours.result["ensemble/test_accuracy"], theirs.result, 0.05, "accuracy"),
    )


def compare_recipes() -> Iterator[Comparison]:
    with tempfile.TemporaryDirectory() as directory:
        inputs, labels = make_clusters(10_000, (10,), 3, 0.7)
        np.savetxt(Path(directory, "table.csv"), torch.cat([inputs, labels[:, None]], 1), "%.5g", ",")
        yield compare_recipe("table", Path(directory, "a"), f"data.path={directory}/table.csv")
        for index, (pixels, label) in enumerate(zip(*make_clusters(2500, (32, 32, 3), 4, 0.5), strict=True)):
            Path(directory, f"images/{label}").mkdir(parents=True, exist_ok=True)
            image = Image.fromarray((pixels * 30 + 128).clamp(0, 255).byte().numpy())
            image.save(Path(directory, f"images/{label}/{index}.png"))
        overrides = (
            f"data.path={directory}/images",
            "data.augment=false",
            "model._target_=lightning_ensemble.models.PaperCNN",
        )
        yield compare_recipe("images", Path(directory, "b"), *overrides)
