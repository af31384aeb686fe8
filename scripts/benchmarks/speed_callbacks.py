"""The overhead of the callbacks and audits over a plain fit, and its growth with the row and class counts."""

import resource
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from common import make_quiet_trainer, print_header, print_row
from speed_training import MLPClassifier, make_clusters
from timing import Comparison, measure_call, measure_interleaved
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from lightning_ensemble import BoundarySetCallback, FilterTrainingCallback, audit, audit_features


class ValidatedClassifier(MLPClassifier):
    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        loss = F.cross_entropy if batch[1].ndim == 1 else F.binary_cross_entropy_with_logits
        return loss(self(batch[0]), batch[1])

    validation_step = training_step


class Job:
    """An MLP 64-256-`output_count` with a batch size of 64, and a validation set of `row_count // 10` samples."""

    def __init__(
        self,
        row_count: int,
        output_count: int,
        epochs: int,
        used_class_count: int | None = None,
        is_multilabel: bool = False,
    ) -> None:
        self.output_count = output_count
        self.epochs = epochs
        self.inputs, labels = make_clusters(
            row_count + row_count // 10, (64,), used_class_count or output_count, 0.6 if output_count > 100 else 0.3
        )
        self.labels = torch.randperm(output_count)[labels]
        if is_multilabel:
            self.labels = (self.inputs @ F.normalize(torch.randn(64, output_count), dim=0)).gt_(1.5)
        self.train, self.val = (
            DataLoader(TensorDataset(self.inputs[indices], self.labels[indices]), 64, shuffle=indices.start == 0)
            for indices in (slice(0, row_count), slice(row_count, None))
        )

    def fit(self, *callback_factories: Callable[[], Any]) -> ValidatedClassifier:
        model = ValidatedClassifier(64, 256, self.output_count)
        trainer = make_quiet_trainer(max_epochs=self.epochs, callbacks=[factory() for factory in callback_factories])
        trainer.fit(model, self.train, self.val)
        return model

    def fit_with_both_callbacks(self) -> ValidatedClassifier:
        return self.fit(BoundarySetCallback, FilterTrainingCallback)


JOBS = {
    "9,140 outputs of which 401 are used, 8,000 rows, 10 epochs": partial(Job, 8000, 9140, 10, used_class_count=401),
    "1,200 outputs, 5,000 rows, 20 epochs": partial(Job, 5000, 1200, 20),
    "10 outputs, 18,000 rows, 5 epochs": partial(Job, 18_000, 10, 5),
    "10 outputs, 1,000 rows, 20 epochs": partial(Job, 1000, 10, 20),
    "28 labels, 18,000 rows, 5 epochs": partial(Job, 18_000, 28, 5, is_multilabel=True),
}


def compare_callbacks() -> Iterator[Comparison]:
    for name, make_job in JOBS.items():
        job = make_job()
        ours, theirs = measure_interleaved(job.fit_with_both_callbacks, job.fit, repeats=1)
        yield Comparison(f"Both callbacks: {name}", "the plain fit", ours, theirs, "")


def compare_functions() -> Iterator[Comparison]:
    for row_count in (2000, 20_000):
        job = Job(row_count, 10, 5)
        plain_fit = measure_call(job.fit)
        functions = {
            "filters.fit": partial(FilterTrainingCallback().fit, plain_fit.result, job.train, job.val, False),
            "audit": partial(audit, plain_fit.result, job.train, job.val, show_progress=False),
            "audit_features": partial(audit_features, (job.inputs, job.labels)),
        }
        for name, function in functions.items():
            yield Comparison(
                f"`{name}`, {row_count:,} rows", "a plain fit of 5 epochs", measure_call(function), plain_fit, ""
            )


def benchmark_growth() -> None:
    print_header("Rows", "Classes", "One epoch with both callbacks", "The process's peak memory so far")
    for row_count, class_count in ((20_000, 500), (200_000, 500), (20_000, 5000), (200_000, 5000)):
        seconds = measure_call(Job(row_count, class_count, 1).fit_with_both_callbacks).seconds
        peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        print_row([f"{row_count:,}", f"{class_count:,}", f"{seconds:.0f} s", f"{peak_gigabytes:.1f} GB"])
