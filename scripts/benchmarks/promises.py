"""Checks the coverage and risk guarantees of `predict` over many random validation sets.

    python scripts/benchmarks/promises.py MNIST_ROOT

One MLP is trained on 2,000 digits. Each split fits small filters again, on validation samples that are drawn from the
10,000 test digits, and scores 3,000 others.
"""

import argparse
from collections import defaultdict

import lightning as L
import torch
from common import format_mean_and_error, make_quiet_trainer, print_header, print_row
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import MNIST

from lightning_ensemble import FilterSettings, FilterTrainingCallback
from lightning_ensemble.models import MLP

CONFORMAL_TARGETS = ((0.9, 0.1), (0.95, 0.05), (0.98, 0.02), (0.99, 0.01))


def main(arguments: argparse.Namespace) -> None:
    L.seed_everything(0, verbose=False)
    train_set, test_set = (MNIST(arguments.mnist, train=train) for train in (True, False))
    # Halving the image size keeps the many fits fast.
    inputs, images = (
        torch.nn.functional.avg_pool2d(pixels / 255, 2) for pixels in (train_set.data[:2000], test_set.data)
    )
    train = TensorDataset(inputs, train_set.targets[:2000])
    model = MLP(14 * 14, 10, hidden=(64, 64), dropout=0.1, lr=5e-3, schedule="cosine")
    make_quiet_trainer(max_epochs=30).fit(model, DataLoader(train, 50, shuffle=True))
    print_header(
        "Validation samples",
        "Requested coverage",
        "Reached",
        "Requested risk",
        "Error",
        "Accepted",
        "Splits that accept nothing",
    )
    for validation_count in (100, 2000):
        results = defaultdict(list)
        for split in range(arguments.splits):
            validation_indices, test_indices, _ = torch.randperm(len(images)).tensor_split(
                [validation_count, validation_count + 3000]
            )
            validation = DataLoader(
                TensorDataset(images[validation_indices], test_set.targets[validation_indices]), 1000
            )
            filters = FilterTrainingCallback(FilterSettings(width=32, steps=40, seed=split))
            predictor = filters.fit(model, DataLoader(train, 1000), validation, show_progress=False).predictor(model)
            labels = test_set.targets[test_indices]
            for coverage, risk in CONFORMAL_TARGETS:
                prediction = predictor.predict(images[test_indices], coverage=coverage, risk=risk)
                accepted_count = int(prediction.accepted.sum())
                error_count = int((prediction.label != labels)[prediction.accepted].sum())
                covered = float(prediction.label_set[torch.arange(len(labels)), labels].float().mean())
                results[coverage, risk].append(
                    [100 * covered, 100 * error_count / max(1, accepted_count), 100 * accepted_count / len(labels)]
                )
        for (coverage, risk), rows in results.items():
            covered, error, accepted = (format_mean_and_error(column) for column in zip(*rows, strict=True))
            empty_count = sum(row[2] == 0 for row in rows)
            print_row([validation_count, f"{coverage:.0%}", covered, f"{risk:.0%}", error, accepted, empty_count])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mnist")
    parser.add_argument("--splits", type=int, default=200)
    main(parser.parse_args())
