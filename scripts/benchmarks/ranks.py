"""Compares two single-thread ranks with one, on feature extraction, probe training and the pair sums.

python scripts/benchmarks/ranks.py
"""

from functools import partial
from typing import Any

import lightning as L
import torch
from common import make_quiet_trainer, print_header, print_row, time_call
from speed_pipeline import run_feature_extraction
from speed_training import make_clusters
from torch.utils.data import DataLoader, TensorDataset

from lightning_ensemble import FilterSettings, functional
from lightning_ensemble.adapters.factory import AdapterOptions
from lightning_ensemble.adapters.runtime import TrainerRuntime
from lightning_ensemble.data.datamodules import ProjectData
from lightning_ensemble.filters.estimator import FilterEstimator
from lightning_ensemble.models import MLP, PaperCNN


class WorkloadTimer(L.Callback):
    """Times `workload` in a Trainer's processes, and stores the minimum time in shared memory."""

    def __init__(self, workload: str, loader: Any) -> None:
        self.workload = workload
        self.loader = loader
        self.seconds = torch.zeros(()).share_memory_()

    def on_test_start(self, trainer: L.Trainer, model: L.LightningModule) -> None:
        runtime = TrainerRuntime(trainer)
        votes = torch.randint(2, (32_000, 100), generator=torch.Generator().manual_seed(0))
        estimator = FilterEstimator(FilterSettings(), AdapterOptions())
        run_workload = {
            "Feature extraction": partial(run_feature_extraction, model, self.loader, runtime),
            "Training the probes": partial(estimator.fit, runtime, ProjectData.from_loaders(self.loader, None)),
            "Pair sums": partial(functional.spectral_scores, votes[:, 1:], votes[:, 0], ranks=runtime.ranks),
        }[self.workload]
        seconds = min(time_call(run_workload)[0] for _ in range(3))
        if trainer.is_global_zero:
            self.seconds.fill_(seconds)


def main() -> None:
    torch.set_num_threads(1)
    image_loader, vector_loader = (
        DataLoader(TensorDataset(*make_clusters(20_000, shape, 10, 0.3)), 100) for shape in ((3, 32, 32), (384,))
    )
    print_header("Work", "One rank", "Two ranks", "Speedup")
    for workload, model, loader in (
        ("Feature extraction", PaperCNN(), image_loader),
        ("Training the probes", MLP(384, 10), vector_loader),
        ("Pair sums", MLP(384, 10), vector_loader),
    ):
        seconds = []
        for devices in (2, 1):
            timer = WorkloadTimer(workload, loader)
            strategy = "ddp_fork" if devices > 1 else "auto"
            trainer = make_quiet_trainer(
                accelerator="cpu", devices=devices, strategy=strategy, callbacks=[timer], limit_test_batches=1
            )
            trainer.test(model, loader, verbose=False)
            seconds.append(float(timer.seconds))
        print_row([workload, f"{seconds[1]:.2f} s", f"{seconds[0]:.2f} s", f"{seconds[1] / seconds[0]:.2f}x"])


if __name__ == "__main__":
    main()
