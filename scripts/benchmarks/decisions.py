"""Decision rules against tuned thresholds: MiniLM on GoEmotions, and scikit-learn on small imbalanced tables.

    python scripts/benchmarks/decisions.py emotions --data DIRECTORY --weights DIRECTORY [--models frozen tuned]
    python scripts/benchmarks/decisions.py tables mammography.csv [--rows 2000]

`--data` is as for multi_label.py. `--weights` also caches the filters and the probabilities, so each model runs once. A
table has no header, and its last column holds two labels, of which the rarer is positive.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import format_mean_and_error, make_quiet_trainer, print_header, print_row
from emotions import Comments, load_or_train_model
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import f1_score, precision_recall_curve
from sklearn.model_selection import TunedThresholdClassifierCV, train_test_split
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_ensemble import FilterTrainingCallback
from lightning_ensemble.filters.store import FilterStore, load_filter_states
from lightning_ensemble.models import MLP
from lightning_ensemble.tasks.criterion import Criterion
from lightning_ensemble.uncertainty.decisions import fit_decision_rule


def cache_emotion_outputs(name: str, arguments: argparse.Namespace, filters_path: Path, outputs_path: Path) -> None:
    """Fit and save the filters, and save the probabilities of the base model and the ensemble."""
    train, validation, test = Comments.read_splits(arguments.data)
    model = load_or_train_model(name == "frozen", train, arguments.weights / f"emotions-{name}.pt")
    if not filters_path.exists():
        loaders = train.make_loader(), validation.make_loader()
        FilterTrainingCallback().fit(model, *loaders, show_progress=False).save(filters_path)
    predictor = FilterTrainingCallback.load(filters_path).predictor(model)
    with torch.no_grad():
        outputs = {
            "base_validation": torch.cat([model(inputs).sigmoid() for inputs, _ in validation.make_loader()]),
            "base": torch.cat([model(inputs).sigmoid() for inputs, _ in test.make_loader()]),
            "ensemble": torch.cat([predictor(inputs) for inputs, _ in test.make_loader()]),
        }
    torch.save(outputs, outputs_path)


def search_thresholds(probabilities: Tensor, labels: Tensor) -> Tensor:
    """Return each column's threshold with the best F1, in the middle of the gap between two samples."""
    thresholds = []
    for scores, targets in zip(probabilities.T, labels.T, strict=True):
        precision, recall, candidates = precision_recall_curve(targets, scores)
        best = (precision * recall / (precision + recall + 1e-12))[:-1].argmax()
        thresholds.append(float(candidates[best] + candidates[max(best - 1, 0)]) / 2)
    return torch.tensor(thresholds)


def benchmark_emotions(arguments: argparse.Namespace) -> None:
    _, validation, test = Comments.read_splits(arguments.data)
    print_header("Model", "Decisions", "Micro F1", "Macro F1", "Macro recall")
    for name in arguments.models:
        filters_path, outputs_path = (
            arguments.weights / f"emotions-{name}-{kind}.pt" for kind in ("filters", "outputs")
        )
        if not outputs_path.exists():
            cache_emotion_outputs(name, arguments, filters_path, outputs_path)
        outputs, store = torch.load(outputs_path), FilterStore()
        store.merge(load_filter_states(filters_path)[0])
        calibration = next(iter(store.fitted.values())).ensembles[0].results.calibration
        base, ensemble, samples = outputs["base"], outputs["ensemble"], calibration.samples
        decisions = {
            "Base model at 0.5": base > 0.5,
            "Base model, tuned thresholds": base > search_thresholds(outputs["base_validation"], validation.labels),
            "Filters, default thresholds": calibration.task.predict_labels(ensemble),
            "Filters, tuned thresholds": ensemble > search_thresholds(samples.probabilities[-1], samples.labels),
        }
        for title, criterion in (('optimize="f1"', Criterion("f1")), ("min_recall=0.9", Criterion(min_recall=0.9))):
            decisions[f"Filters, `{title}`"] = fit_decision_rule(calibration, criterion, None).task.predict_labels(
                ensemble
            )
        for title, predicted in decisions.items():
            scores = [f1_score(test.labels, predicted, average=average) for average in ("micro", "macro")]
            recall = ((predicted * test.labels).sum(0) / test.labels.sum(0)).mean()
            print_row([name, title, *(f"{100 * score:.1f}" for score in (*scores, recall))])


class TrainedClassifier(ClassifierMixin, BaseEstimator):
    """Presents a trained two-class network to scikit-learn."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def fit(self, inputs: NDArray, labels: NDArray) -> "TrainedClassifier":
        self.classes_ = np.arange(2)
        return self

    @torch.no_grad()
    def predict_proba(self, inputs: NDArray) -> NDArray:
        return self.model(torch.from_numpy(inputs)).softmax(1).numpy()


def run_table_trial(inputs: NDArray, labels: NDArray, row_count: int, seed: int) -> dict[str, float]:
    """Return each method's test F1. All use the same `row_count` rows, and the other rows are the test set."""
    torch.manual_seed(seed)
    known, test = train_test_split(np.arange(len(labels)), train_size=row_count, stratify=labels, random_state=seed)
    train, validation = train_test_split(known, test_size=0.3, stratify=labels[known], random_state=seed)
    inputs = (inputs - inputs[train].mean(0)) / inputs[train].std(0).clip(1e-6)
    tensors = torch.from_numpy(inputs), torch.from_numpy(labels)
    train_data, validation_data = (TensorDataset(*(each[rows] for each in tensors)) for rows in (train, validation))
    model, filters = MLP(inputs.shape[1], 2), FilterTrainingCallback()
    make_quiet_trainer(max_epochs=30, callbacks=[filters]).fit(
        model, DataLoader(train_data, 128, shuffle=True), DataLoader(validation_data, 500)
    )
    network = TrainedClassifier(model.eval()).fit(inputs[train], labels[train])
    tuned_network = TunedThresholdClassifierCV(network, scoring="f1", cv="prefit", refit=False)
    tuned_trees = TunedThresholdClassifierCV(HistGradientBoostingClassifier(random_state=seed), scoring="f1")
    predictor = filters.predictor(model)
    predictions = {
        "MLP at 0.5": network.predict_proba(inputs[test]).argmax(1),
        "MLP, tuned": tuned_network.fit(inputs[validation], labels[validation]).predict(inputs[test]),
        "Boosting, tuned": tuned_trees.fit(inputs[known], labels[known]).predict(inputs[test]),
        'Filters, `optimize="f1"`': predictor.predict(tensors[0][test], optimize="f1", risk=0.3).label,
    }
    return {name: 100 * f1_score(labels[test], predicted) for name, predicted in predictions.items()}


def benchmark_tables(arguments: argparse.Namespace) -> None:
    table = pd.read_csv(arguments.table, header=None)
    inputs = pd.get_dummies(table.iloc[:, :-1]).to_numpy("float32")
    labels = (table.iloc[:, -1] == table.iloc[:, -1].value_counts().idxmin()).to_numpy("int64")
    scores = pd.DataFrame([run_table_trial(inputs, labels, arguments.rows, seed) for seed in range(arguments.splits)])
    print_header("Method", "F1", "Difference from the filters")
    for name, column in scores.items():
        print_row([name, *(format_mean_and_error(list(each), 1) for each in (column, column - scores.iloc[:, -1]))])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    subparsers = parser.add_subparsers(required=True)
    emotions = subparsers.add_parser("emotions")
    emotions.set_defaults(benchmark=benchmark_emotions)
    emotions.add_argument("--data", type=Path, required=True)
    emotions.add_argument("--weights", type=Path, required=True)
    emotions.add_argument("--models", nargs="+", choices=("frozen", "tuned"), default=("frozen", "tuned"))
    tables = subparsers.add_parser("tables")
    tables.set_defaults(benchmark=benchmark_tables)
    tables.add_argument("table")
    tables.add_argument("--rows", type=int, default=2000)
    tables.add_argument("--splits", type=int, default=20)
    parsed = parser.parse_args()
    parsed.benchmark(parsed)
