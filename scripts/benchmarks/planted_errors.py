"""Compares the detection of 5% injected label errors with cleanlab, during and after fine-tuning on them.

    python scripts/benchmarks/planted_errors.py --data DIRECTORY [--folds] [PROJECT ...]

`--data` is that of well_trained.py. On validation and test data, cleanlab gets the fine-tuned model's probabilities.
On the training data it gets five-fold logistic regression on the features from before and after the fine-tuning.
`--folds` measures cleanlab alone, with a fine-tuning for each of five folds, on the same labels.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning as L
import torch
from cleanlab.filter import find_label_issues
from common import make_quiet_trainer, print_header, print_row, time_call, time_hooks
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset
from well_trained_models import PROJECTS, ImageDataset, Project

from lightning_ensemble import BoundarySetCallback, audit
from lightning_ensemble.functional.evaluation import compute_f1
from lightning_ensemble.functional.labels import add_label_noise
from lightning_ensemble.utilities.seeding import make_generator


@dataclass
class NoisySplit:
    """A loader whose dataset has injected label errors."""

    loader: DataLoader[Any]
    labels: Tensor
    is_wrong: Tensor

    @classmethod
    def from_clean_loader(cls, loader: DataLoader[Any], seed: int) -> "NoisySplit":
        """Change 5% of the labels of `loader.dataset` in place."""
        dataset: Any = loader.dataset
        intents = [] if isinstance(dataset, ImageDataset) else sorted({intent for _, intent in dataset})
        true_labels = torch.tensor([intents.index(intent) for _, intent in dataset]) if intents else dataset.labels
        labels = add_label_noise(true_labels, int(true_labels.max()) + 1, 0.05, make_generator(seed, len(true_labels)))
        if intents:
            dataset[:] = [(text, intents[label]) for (text, _), label in zip(dataset, labels.tolist(), strict=True)]
        else:
            dataset.labels = labels
        return cls(loader, labels, labels != true_labels)

    def make_subset_loader(self, sample_indices: Any, is_training: bool = False) -> DataLoader[Any]:
        dataset: Any = self.loader.dataset
        if isinstance(dataset, ImageDataset):
            dataset = ImageDataset(dataset.pixels, dataset.labels, dataset.size, augment=is_training)
        return DataLoader(
            Subset(dataset, list(sample_indices)),
            self.loader.batch_size,
            is_training,
            collate_fn=self.loader.collate_fn,
        )

    def format_cleanlab_f1(self, probabilities: Tensor) -> str:
        flags = find_label_issues(self.labels.numpy(), torch.as_tensor(probabilities).numpy(), n_jobs=1)
        return f"{compute_f1(torch.from_numpy(flags), self.is_wrong):.3f}"


@torch.no_grad()
def compute_features_and_probabilities(model: nn.Module, loader: DataLoader[Any]) -> tuple[Tensor, Tensor]:
    """Return the head's input features and the predicted probabilities."""
    head = [module for module in model.eval().modules() if isinstance(module, nn.Linear)][-1]
    features = []
    with head.register_forward_pre_hook(lambda _, args: features.append(args[0])):
        probabilities = torch.cat([model(inputs).softmax(1) for inputs, _ in loader])
    return torch.cat(features), probabilities


def run_cleanlab_on_features(model: nn.Module, train: NoisySplit) -> str:
    features = compute_features_and_probabilities(model, train.make_subset_loader(range(len(train.labels))))[0]
    regression = make_pipeline(StandardScaler(), LogisticRegression(C=0.01))
    return train.format_cleanlab_f1(cross_val_predict(regression, features, train.labels, cv=5, method="predict_proba"))


def run_cleanlab_with_fine_tuning(project: Project, train: NoisySplit) -> str:
    probabilities = torch.zeros(len(train.labels), int(train.labels.max()) + 1)
    for train_indices, test_indices in StratifiedKFold(5, shuffle=True, random_state=0).split(
        train.labels, train.labels
    ):
        model = project.create_model()
        make_quiet_trainer(max_epochs=project.epochs).fit(
            model, train.make_subset_loader(train_indices, is_training=True)
        )
        probabilities[test_indices] = compute_features_and_probabilities(model, train.make_subset_loader(test_indices))[
            1
        ]
    return train.format_cleanlab_f1(probabilities)


def benchmark_project(name: str, arguments: argparse.Namespace) -> None:
    L.seed_everything(arguments.seed, verbose=False)
    project = PROJECTS[name]
    splits = [NoisySplit.from_clean_loader(loader, arguments.seed) for loader in project.make_loaders(arguments.data)]
    train, validation, test = splits
    if arguments.folds:
        print_row([name, "cleanlab, with five fine-tunings", run_cleanlab_with_fine_tuning(project, train), "", ""])
        return
    print_row(
        [name, "cleanlab, on pretrained features", run_cleanlab_on_features(project.create_model(), train), "", ""]
    )
    model, boundary = project.create_model(), BoundarySetCallback()
    hook_seconds = time_hooks(boundary, "on_train_start", "on_train_batch_end", "on_train_end")
    trainer = make_quiet_trainer(
        max_epochs=project.epochs, callbacks=[boundary], check_val_every_n_epoch=project.epochs + 1
    )
    seconds, _ = time_call(lambda: trainer.fit(model, train.loader, validation.loader))

    def format_f1_scores(*tables: Any) -> list[str]:
        return [
            f"{compute_f1(table.suspect, split.is_wrong):.3f}" for table, split in zip(tables, splits, strict=False)
        ]

    cost = f"Callback, for {sum(hook_seconds) / (seconds - sum(hook_seconds)):.0%} more time"
    print_row([name, cost, *format_f1_scores(boundary.samples, boundary.val_samples), ""])
    audit_result = audit(model, train.loader, validation.loader, test.loader, show_progress=False)
    print_row([name, "audit", *format_f1_scores(audit_result.train, audit_result.val, audit_result.test)])
    held_out_scores = (
        split.format_cleanlab_f1(compute_features_and_probabilities(model, split.loader)[1])
        for split in (validation, test)
    )
    print_row([name, "cleanlab, on the fine-tuned model", run_cleanlab_on_features(model, train), *held_out_scores])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("projects", nargs="*", default=["resnet18-clothing", "minilm"])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--folds", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print_header("Model", "Method", "F1: training", "Validation", "Test")
    for project_name in arguments.projects:
        benchmark_project(project_name, arguments)
