"""Checks that the filters preserve the recall of a rare class that the user's training upweights.

    python scripts/benchmarks/imbalance.py mammography.csv

The table has no header, and its last column holds two labels. The rarer one is the rare class.
"""

import argparse
from itertools import product

import lightning as L
import pandas as pd
import torch
import torch.nn.functional as F
from common import format_mean_and_error, make_quiet_trainer, print_header, print_row
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from lightning_ensemble import FilterTrainingCallback

WEIGHTINGS = ("class weights", "pos_weight", "sampler", "focal loss")


class WeightedClassifier(L.LightningModule):
    def __init__(self, feature_count: int, weighting: str, class_weights: Tensor) -> None:
        super().__init__()
        self.weighting = weighting
        self.class_weights = class_weights
        output_count = 1 if weighting == "pos_weight" else 2
        self.net = nn.Sequential(nn.Linear(feature_count, 32), nn.ReLU(), nn.Linear(32, output_count))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.net(inputs)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        logits, labels = self(batch[0]), batch[1]
        if self.weighting == "pos_weight":
            ratio = self.class_weights[1] / self.class_weights[0]
            return F.binary_cross_entropy_with_logits(logits[:, 0], labels.float(), pos_weight=ratio)
        if self.weighting == "focal loss":
            losses = F.cross_entropy(logits, labels, reduction="none")
            return (self.class_weights[labels] * (1 - (-losses).exp()) ** 2 * losses).mean()
        return F.cross_entropy(logits, labels, self.class_weights if self.weighting == "class weights" else None)

    validation_step = training_step

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-2)


def compute_recalls(predicted: Tensor, labels: Tensor) -> list[float]:
    return [float((predicted[labels == label] == label).float().mean()) for label in (0, 1)]


def run_trial(inputs: Tensor, labels: Tensor, weighting: str, has_validation: bool, seed: int) -> list[float]:
    """Return the base model's and the ensemble's recall of the rare class, and then their balanced accuracies."""
    torch.manual_seed(seed)
    split_indices = [int(fraction * len(labels)) for fraction in (0.45, 0.6)]
    train, validation, test = torch.randperm(len(labels)).tensor_split(split_indices)
    inputs = (inputs - inputs[train].mean(0)) / inputs[train].std(0).clamp_min(1e-6)
    class_weights = len(train) / 2 / labels[train].bincount()
    sampler = WeightedRandomSampler(class_weights[labels[train]], len(train)) if weighting == "sampler" else None
    model, filters = WeightedClassifier(inputs.shape[1], weighting, class_weights), FilterTrainingCallback()
    make_quiet_trainer(max_epochs=8, callbacks=[filters]).fit(
        model,
        DataLoader(TensorDataset(inputs[train], labels[train]), 250, sampler=sampler, shuffle=sampler is None),
        DataLoader(TensorDataset(inputs[validation], labels[validation]), 500) if has_validation else None,
    )
    logits = model(inputs[test])
    base_recalls = compute_recalls(
        (logits[:, 0] > 0).long() if weighting == "pos_weight" else logits.argmax(1), labels[test]
    )
    ensemble_recalls = compute_recalls(filters.predictor(model)(inputs[test]).argmax(1), labels[test])
    return [base_recalls[1], ensemble_recalls[1], sum(base_recalls) / 2, sum(ensemble_recalls) / 2]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    table = pd.read_csv(arguments.table, header=None)
    inputs = torch.tensor(pd.get_dummies(table.iloc[:, :-1]).to_numpy("float32"))
    labels = torch.tensor((table.iloc[:, -1] == table.iloc[:, -1].value_counts().idxmin()).to_numpy("int64"))
    print_header("Weighting", "Validation", "Base recall", "Ensemble recall", "Base balanced, %", "Change, points")
    for weighting, has_validation in product(WEIGHTINGS, (True, False)):
        runs = torch.tensor([run_trial(inputs, labels, weighting, has_validation, seed) for seed in arguments.seeds])
        means = runs.mean(0)
        changes = (100 * (runs[:, 3] - runs[:, 2])).tolist()
        cells = f"{means[0]:.3f}", f"{means[1]:.3f}", f"{100 * means[2]:.1f}", format_mean_and_error(changes, 1)
        print_row([weighting, "yes" if has_validation else "no", *cells])
