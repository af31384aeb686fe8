"""Checks whether the default ensemble is ever worse than its base model on small or imbalanced data.

    python scripts/benchmarks/small_data.py --data DIRECTORY --cache DIRECTORY [JOB ...]

`--data` holds `tables/`, `text/` and `clothing/`, and `--cache` stores the backbones' features. Each cell is the mean
change in a test metric over the seeds, with its standard error. A star marks a loss of over two standard errors, and
the exit status is then 1. Under class weights, each test sample counts with the weight of its class.
"""

import argparse
import sys
import warnings
from pathlib import Path

import torch
from common import format_mean_and_error, print_header, print_row
from sklearn.metrics import accuracy_score, balanced_accuracy_score, f1_score, log_loss
from small_data_jobs import JOBS, Trial, load_samples
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from lightning_ensemble import FilterTrainingCallback

VALIDATION_COUNTS = (0, 10, 50, 200)
METRIC_NAMES = ("Accuracy", "Balanced accuracy", "Macro F1", "Micro F1", "Log loss x 100")
# Smaller changes are rounding errors of single precision.
ROUNDING_TOLERANCE = 1e-3


def compute_metrics(probabilities: Tensor, decisions: Tensor, labels: Tensor, class_weights: Tensor | None) -> Tensor:
    """Return 100 times each of the metrics in `METRIC_NAMES`."""
    probabilities, labels, decisions = probabilities.double().clamp(1e-7, 1 - 1e-7), labels.long(), decisions.long()
    class_weights = torch.ones(probabilities.shape[1]) if class_weights is None else class_weights
    if labels.ndim == 2:
        f1_scores = [f1_score(labels, decisions, average=average, zero_division=0) for average in ("macro", "micro")]
        weights = torch.where(labels == 1, class_weights, 1).flatten()
        labels, decisions, probabilities = labels.flatten(), decisions.flatten(), probabilities.flatten()
        loss = log_loss(labels, probabilities, sample_weight=weights)
    else:
        weights = class_weights[labels]
        f1_scores = [
            f1_score(labels, decisions, average=average, sample_weight=weights) for average in ("macro", "micro")
        ]
        probabilities = probabilities / probabilities.sum(1, keepdim=True)
        loss = log_loss(labels, probabilities, sample_weight=weights, labels=range(probabilities.shape[1]))
    accuracy = accuracy_score(labels, decisions, sample_weight=weights)
    return 100 * torch.tensor([accuracy, balanced_accuracy_score(labels, decisions), *f1_scores, loss])


@torch.no_grad()
def measure_changes(trial: Trial) -> Tensor:
    """Return the ensemble's metrics minus the base model's, as `(validation counts, metrics)`."""
    inputs, labels = trial.test
    changes = []
    logits = trial.model(inputs)
    is_multi_label = labels.ndim == 2
    base_outputs = (logits.sigmoid(), logits > 0) if is_multi_label else (logits.softmax(1), logits.argmax(1))
    base_metrics = compute_metrics(*base_outputs, labels, trial.class_weights)
    for count in VALIDATION_COUNTS:
        val_loader = DataLoader(TensorDataset(*(tensor[:count] for tensor in trial.validation)), 128) if count else None
        filters = FilterTrainingCallback().fit(trial.model, trial.train_loader, val_loader, show_progress=False)
        predictor = filters.predictor(trial.model)
        if count:
            with warnings.catch_warnings(action="ignore"):
                probabilities, decisions = predictor.predict(inputs)[:2]
        else:
            probabilities = predictor(inputs)
            decisions = probabilities > 0.5 if is_multi_label else probabilities.argmax(1)
        changes.append(compute_metrics(probabilities, decisions, labels, trial.class_weights) - base_metrics)
    return torch.stack(changes)


def find_regressions(changes: Tensor) -> Tensor:
    """Return which cells of `(seeds, validation counts, metrics)` are worse by more than two standard errors."""
    gains = changes * torch.tensor([1, 1, 1, 1, -1])
    return gains.mean(0) < -2 * gains.std(0) / len(gains) ** 0.5 - ROUNDING_TOLERANCE


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(10))
    arguments = parser.parse_args()
    regression_count = 0
    print_header("Job", "Validation samples", *METRIC_NAMES)
    for name in arguments.jobs:
        samples = load_samples(JOBS[name].dataset, arguments.data, arguments.cache)
        changes = torch.stack([measure_changes(JOBS[name].train_base_model(samples, seed)) for seed in arguments.seeds])
        regressions = find_regressions(changes)
        regression_count += int(regressions.sum())
        for count, values, flags in zip(VALIDATION_COUNTS, changes.permute(1, 2, 0), regressions, strict=True):
            cells = [
                format_mean_and_error(value.tolist()) + " *" * int(flag)
                for value, flag in zip(values, flags, strict=True)
            ]
            print_row([name, count, *cells])
    print(f"{regression_count} cells are worse than the base model by more than two standard errors.")
    sys.exit(regression_count > 0)
