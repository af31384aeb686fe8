"""Kills a multi-round fit at random times, and checks that each resumed fit matches an uninterrupted one.

python scripts/benchmarks/kill_and_resume.py [--kills 20]
"""

import argparse
import multiprocessing
import random
import tempfile
from pathlib import Path

import lightning as L
import torch
from common import make_quiet_trainer, time_call
from speed_training import make_clusters, make_mlp
from torch.utils.data import DataLoader, TensorDataset

from lightning_ensemble import BoundarySetCallback, Ensemble, FilterSettings, FilterTrainingCallback, IndexedDataModule
from lightning_ensemble.cli.building import ResumeCheckpoint
from lightning_ensemble.serialization import formats


def run_fit(directory: Path) -> None:
    L.seed_everything(0, verbose=False)
    inputs, labels = make_clusters(600, (10,), 3, 0.7)
    labels[:60] = (labels[:60] + 1) % 3
    # Lightning does not restore a shuffling loader's generator, so these batches come in order.
    train, validation = (
        DataLoader(TensorDataset(inputs[rows], labels[rows]), 25) for rows in (slice(500), slice(500, None))
    )
    ensemble = Ensemble(lambda: make_mlp(10, 16, 3), 3, combiner="spectral")
    boundary = BoundarySetCallback()
    filters = FilterTrainingCallback(FilterSettings(2, width=16, steps=30))
    resume = ResumeCheckpoint(directory, min_interval_seconds=0)
    trainer = make_quiet_trainer(max_epochs=12, accelerator="cpu", callbacks=[boundary, filters, resume])
    checkpoint_path = resume.path if resume.path.exists() else None
    trainer.fit(ensemble, IndexedDataModule(train, validation), ckpt_path=checkpoint_path)
    result = {"probabilities": filters.predictor(ensemble)(inputs), **vars(boundary.samples)}
    formats.save(result, directory / "result.pt")


def run_in_subprocess(directory: Path, timeout: float | None = None) -> None:
    """Run the fit in a subprocess, which is killed after `timeout` seconds."""
    process = multiprocessing.get_context("fork").Process(target=run_fit, args=(directory,))
    process.start()
    process.join(timeout)
    process.kill()
    process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    kill_count = parser.parse_args().kills
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as root:
        run_fit(Path(root, "uninterrupted"))
        fit_seconds, _ = time_call(lambda: run_in_subprocess(Path(root, "timed")))
        for index in range(kill_count):
            directory = Path(root, str(index))
            kill_seconds = random.uniform(0.02, 0.95) * fit_seconds
            run_in_subprocess(directory, kill_seconds)
            remaining_files = sorted(path.name for path in directory.rglob("*.*"))
            run_in_subprocess(directory)
            torch.testing.assert_close(
                torch.load(directory / "result.pt"), torch.load(Path(root, "uninterrupted/result.pt")), atol=0, rtol=0
            )
            print(f"Killed at {kill_seconds:.2f} s, leaving {remaining_files}: the same result", flush=True)


if __name__ == "__main__":
    main()
