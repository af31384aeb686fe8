"""Runs a recipe in this process, and scores a baseline in the same terms."""

import contextlib
import io
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import time_call
from sklearn.metrics import accuracy_score, log_loss

from lightning_ensemble.cli.main import main


class Run(NamedTuple):
    directory: Path
    metrics: dict[str, float]
    seconds: float

    @property
    def scores(self) -> tuple[float, float]:
        """The test accuracy in percent, and the log loss."""
        return 100 * self.metrics["ensemble/test_accuracy"], self.metrics["ensemble/test_nll"]


@contextlib.contextmanager
def run_recipe(name: str, settings: list[str]) -> Iterator[Run]:
    """Run the recipe in a temporary directory, which exists during the block."""
    with tempfile.TemporaryDirectory() as directory:
        command = ["run", name, f"output_dir={directory}", "trainer.enable_progress_bar=false", *settings]
        with contextlib.redirect_stdout(io.StringIO()):
            seconds, _ = time_call(lambda: main(command))
        yield Run(Path(directory), json.loads(Path(directory, "metrics.json").read_text()), seconds)


def score_probabilities(probabilities: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Return the accuracy in percent, and the log loss."""
    nll = log_loss(labels, probabilities, labels=range(probabilities.shape[1]))
    return 100 * accuracy_score(labels, probabilities.argmax(1)), nll
