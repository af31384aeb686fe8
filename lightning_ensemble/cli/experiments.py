"""Runs a recipe's experiment for one seed or several, and resumes it if its settings and data are unchanged."""

import hashlib
import json
import math
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import lightning.pytorch as unified
import torch
from torch import Tensor

from lightning_ensemble.callbacks.boundary_set import BoundarySetCallback
from lightning_ensemble.cli import building, console
from lightning_ensemble.cli.building import get_constructor_parameters
from lightning_ensemble.cli.classify import ClassificationRun
from lightning_ensemble.cli.config import Config, get_seeds
from lightning_ensemble.cli.decisions import DECISION_KEYS
from lightning_ensemble.cli.folds import resolve_folds
from lightning_ensemble.cli.output_directory import (
    CONFIG_FILE,
    FINGERPRINT_FILE,
    METRICS_FILE,
    REPORT_FILE,
    acquire_output_directory,
    serialize_config,
)
from lightning_ensemble.data.batches import find_tensors
from lightning_ensemble.data.sequential import SequentialIndexLoader, make_sequential_loader, to_loader_list
from lightning_ensemble.data.sources.in_memory import InMemoryData
from lightning_ensemble.filters.settings import FilterSettings
from lightning_ensemble.papers.common import StudySetup
from lightning_ensemble.papers.filter_paper import ImageStudy, ToyStudy
from lightning_ensemble.papers.spectral_paper import SpectralStudy
from lightning_ensemble.reporting.report import Report
from lightning_ensemble.serialization import files
from lightning_ensemble.utilities.distributed import DistributedContext
from lightning_ensemble.utilities.error_handling import warn_on_logging_error
from lightning_ensemble.utilities.lightning_compat import AnyDataModule
from lightning_ensemble.utilities.seeding import preserve_rng_state

# The experiments other than `classify`. The parameters of each class are the keys of the `study` section.
_STUDIES = {"spectral_paper": SpectralStudy, "filter_paper": ImageStudy, "filter_toy": ToyStudy}
_RESERVED_TRAINER_KEYS = ("logger", "callbacks", "default_root_dir", "enable_checkpointing")
# The fingerprint's batches are evenly spaced over the dataset. Each is loaded twice before every run, so there are few.
_SAMPLED_BATCH_COUNT = 4
_ROWS_PER_CHUNK = 256


def _get_study_class(config: Config) -> type | None:
    choices = ("classify", *_STUDIES)
    if config["experiment"] not in choices:
        raise ValueError(f"Expected `experiment` to be one of {choices}, but got {config['experiment']!r}.")
    return _STUDIES.get(config["experiment"])


def get_accepted_keys(config: Config, section: str) -> list[str] | None:
    """Return the valid keys of `section`, or None if they are passed on without validation."""
    if section in ("data", "model"):
        parameters = get_constructor_parameters(building.import_target_class(config[section], section))
        return ["_target_", *(name for name in parameters if name != "net")]
    if section == "study":
        study_class = _get_study_class(config)
        return [] if study_class is None else get_constructor_parameters(study_class)
    # A study always fits filters, and does not use the callback.
    callback_keys = ["enabled", "head", "cache_dir", "sources"] if _get_study_class(config) is None else []
    return {
        "trainer": [name for name in get_constructor_parameters(unified.Trainer) if name not in _RESERVED_TRAINER_KEYS],
        "filters": [*callback_keys, *get_constructor_parameters(FilterSettings)],
        "boundary": ["enabled", *get_constructor_parameters(BoundarySetCallback)],
        "decision": list(DECISION_KEYS) if _get_study_class(config) is None else [],
        "ensemble": ["members", "combiner", "bootstrap", "runs"],
    }.get(section)


def _sample_tensors(datamodule: AnyDataModule) -> Iterator[Tensor]:
    """Yield the sample indices and a few batches of each training loader, which may be too large to read fully."""
    for loader in map(make_sequential_loader, to_loader_list(datamodule.train_dataloader())):
        if not isinstance(loader, SequentialIndexLoader):
            continue
        yield loader.to_tensor()
        chunks = loader.get_batch_indices(DistributedContext())
        for chunk in chunks[:: -(-len(chunks) // _SAMPLED_BATCH_COUNT) or 1]:
            # Tensors that differ between two seeds are randomly augmented, and do not identify the data.
            first, second = (find_tensors(loader.collate_indices(chunk, seed)) for seed in range(2))
            yield from (
                tensor for path, tensor in first.items() if path in second and torch.equal(tensor, second[path])
            )


def _iterate_tensors(data: InMemoryData) -> Iterator[Tensor]:
    """Yield all inputs, the labels and the splits of `data`."""
    if isinstance(data.inputs, Tensor):
        yield data.inputs
    else:
        for indices in torch.arange(data.inputs.shape[0]).split(_ROWS_PER_CHUNK):
            batch = data.inputs[indices]
            if not isinstance(batch, Tensor):
                batch = torch.frombuffer(bytearray(ascii(batch), "ascii"), dtype=torch.uint8)
            yield batch
    yield data.labels
    yield torch.from_numpy(data.parts)


def _compute_data_fingerprint(data: AnyDataModule) -> str:
    """Return a SHA-256 digest of the samples, labels, order and splits of `data`."""
    digest = hashlib.sha256()
    if isinstance(data, InMemoryData):
        digest.update(repr(data.classes).encode())
    with preserve_rng_state():
        for tensor in _iterate_tensors(data) if isinstance(data, InMemoryData) else _sample_tensors(data):
            digest.update(repr(tensor.shape).encode())
            digest.update(tensor.detach().to_dense().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _build_data(config: Config) -> AnyDataModule:
    return building.build_data(resolve_folds(config))


def prepare_experiment(config: Config, directory: Path, data: Any) -> Callable[[], dict[str, float]]:
    """Validate `config`. Return a function that runs it on `data`, writes to `directory` and returns the metrics."""
    study_class = _get_study_class(config)
    building.check_logger(config)
    if study_class is None:
        return ClassificationRun(config, directory, data).run
    setup = StudySetup(
        config, data, lambda: building.build_model(building.get_model_section(config, data)), building.build_trainer
    )
    run_study = study_class(**config["study"]).prepare(setup)

    def run_and_log() -> dict[str, float]:
        report = run_study()
        report.write(directory / REPORT_FILE)
        # A study's many small fits are not logged individually.
        with warn_on_logging_error():
            if logger := building.build_logger(config, directory):
                logger.log_metrics(report.metrics, 0)
                logger.finalize("success")
                building.close_logger(config)
        return report.metrics

    return run_and_log


def _write_identity(config: Config, directory: Path, fingerprint: str) -> None:
    """Write the files that `acquire_output_directory` compares before it resumes a run."""
    if console.is_first_process():
        files.write_text(directory / FINGERPRINT_FILE, fingerprint)
        files.write_text(directory / CONFIG_FILE, serialize_config(config))


def _write_metrics(metrics: dict[str, float], directory: Path) -> None:
    if console.is_first_process():
        finite_metrics = {name: value for name, value in metrics.items() if math.isfinite(value)}
        files.write_text(directory / METRICS_FILE, json.dumps(finite_metrics, indent=2) + "\n")


def _run_seed(config: Config, directory: Path, fingerprint: str, data: AnyDataModule) -> dict[str, float]:
    # Invalid data or settings fail here, before anything is written.
    run_prepared = prepare_experiment(config, directory, data)
    if console.is_first_process():
        console.print_message(building.summarize_data(data))
    _write_identity(config, directory, fingerprint)
    metrics = run_prepared()
    _write_metrics(metrics, directory)
    return metrics


def _run_seeds(config: Config, directory: Path, fingerprint: str) -> dict[str, float]:
    """Run each unfinished seed in a subdirectory, and return the mean and standard deviation of each metric."""
    _write_identity(config, directory, fingerprint)
    runs = []
    for seed in config["seed"]:
        seed_directory = directory / f"seed-{seed}"
        if (seed_directory / METRICS_FILE).exists():
            runs.append(json.loads((seed_directory / METRICS_FILE).read_text()))
        else:
            # The splits depend on the seed, so each seed loads the data again.
            seed_config = config | {"seed": seed}
            runs.append(_run_seed(seed_config, seed_directory, fingerprint, _build_data(seed_config)))
    metrics: dict[str, float] = {}
    for name in runs[0]:
        values = [run.get(name, math.nan) for run in runs]
        # The precision of a class that is never predicted is undefined.
        if all(map(math.isfinite, values)):
            metrics[name] = statistics.fmean(values)
            metrics[f"{name}_std"] = statistics.stdev(values) if len(values) > 1 else 0.0
    if console.is_first_process():
        report = Report(f"Mean and standard deviation over seeds {config['seed']}", metrics=metrics)
        report.write(directory / REPORT_FILE)
    _write_metrics(metrics, directory)
    return metrics


def run_experiment(config: Config, name: str) -> None:
    """Run or resume `config`, and print its results. The default output directory is `runs/NAME`."""
    data = _build_data(config | {"seed": get_seeds(config)[0]})
    fingerprint = _compute_data_fingerprint(data)
    with (
        console.suppress_lightning_messages(),
        acquire_output_directory(config["output_dir"], name, serialize_config(config), fingerprint) as directory,
    ):
        if isinstance(config["seed"], list):
            metrics = _run_seeds(config, directory, fingerprint)
        else:
            metrics = _run_seed(config, directory, fingerprint, data)
    console.print_message(console.format_results(metrics), f"The report is {directory / REPORT_FILE}")
