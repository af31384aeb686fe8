"""Shared benchmark utilities: Trainers without output, timing, and Markdown tables."""

import logging
import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import lightning as L
import pytorch_lightning  # noqa: F401
import torch
from huggingface_hub import constants

from lightning_ensemble import LightningEnsembleWarning
from lightning_ensemble.data.sources import Images
from lightning_ensemble.data.sources.splits import Part

# The hub's HTTP client raises OverflowError for a timeout of millions of seconds. The constant is for this process,
# which may have imported the hub already, and the variable is for subprocesses.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 300)
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(constants.HF_HUB_ETAG_TIMEOUT)
for logger_name in (
    "lightning",
    "lightning.pytorch",
    "lightning.fabric",
    "lightning.pytorch.utilities.rank_zero",
    "pytorch_lightning.utilities.rank_zero",
):
    logging.getLogger(logger_name).setLevel(logging.ERROR)
warnings.simplefilter("ignore", UserWarning)
warnings.simplefilter("ignore", FutureWarning)
warnings.simplefilter("default", LightningEnsembleWarning)


def make_quiet_trainer(**settings: Any) -> L.Trainer:
    defaults: dict[str, Any] = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return L.Trainer(**defaults | {"num_sanity_val_steps": 0, "devices": 1} | settings)


class BenchmarkImages(Images):
    """A public image dataset. As in the built-in datasets, its validation split is a tenth of each class."""

    def load(self) -> None:
        super().load()
        self.hold(self.train.inputs, self.labels, self.classes, torch.from_numpy(self.parts == Part.TEST))


def time_call(function: Callable[[], Any]) -> tuple[float, Any]:
    """Call `function`, and return the elapsed seconds and its result."""
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def time_hooks(callback: Any, *hook_names: str) -> list[float]:
    """Return a list that collects the seconds that `callback` spends in each call of the hooks in `hook_names`."""
    durations: list[float] = []

    def wrap_hook(hook: Callable[..., Any]) -> Callable[..., None]:
        return lambda *args, **kwargs: durations.append(time_call(lambda: hook(*args, **kwargs))[0])

    for hook_name in hook_names:
        setattr(callback, hook_name, wrap_hook(getattr(callback, hook_name)))
    return durations


def format_mean_and_error(values: Sequence[float], digits: int = 2) -> str:
    """Format the mean of `values` and its standard error."""
    error = f" ± {statistics.stdev(values) / len(values) ** 0.5:.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.{digits}f}{error}"


def print_header(*columns: str) -> None:
    print_row(columns)
    print("|" + "---|" * len(columns))


def print_row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
