"""Compares the `table` recipe with default CatBoost, on the same splits.

    python scripts/benchmarks/table_recipe.py --data DIRECTORY {accuracy,recall} [--set key=value ...]

The directory has the eight tables in `tables/`. CatBoost trains on every row outside the test split, with native
categorical features. The recipe's time runs from the file to its report, and CatBoost's is its fit and prediction.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from catboost import CatBoostClassifier
from common import format_mean_and_error, print_header, print_row, time_call
from recipe_runs import run_recipe, score_probabilities
from sklearn.metrics import precision_score, recall_score

from lightning_ensemble.data.sources import Table

TABLES = ("adult", "german", "glass", "ionosphere", "mammography", "phoneme", "pima-indians-diabetes", "telco-churn")
MIN_RECALL = 0.9


class CatBoostData:
    """The table at `path` as a DataFrame, with the recipe's test split for `seed`, and five folds of the rest."""

    def __init__(self, path: Path, seed: int) -> None:
        self.table, self.seed = Table(str(path), seed=seed, folds=5), seed
        self.table.setup("fit")
        self.categorical = [index for index, column in enumerate(self.table.schema.columns) if column.categories]
        self.frame = pd.DataFrame(self.table.inputs.numpy()).astype(dict.fromkeys(self.categorical, int))
        self.labels = self.table.labels.numpy()
        self.train_rows, self.test_rows = self.table.train.rows.numpy(), self.table.test.rows.numpy()

    def fit_model(self, rows: np.ndarray) -> CatBoostClassifier:
        model = CatBoostClassifier(random_seed=self.seed, verbose=False, allow_writing_files=False)
        return model.fit(self.frame.iloc[rows], self.labels[rows], cat_features=self.categorical)

    def predict_rows(self, model: CatBoostClassifier, rows: np.ndarray) -> np.ndarray:
        return model.predict_proba(self.frame.iloc[rows])


def compare_on_split(path: Path, seed: int, settings: list[str]) -> list[tuple[float, float, float]]:
    """Return the accuracy, log loss and seconds of the recipe and of CatBoost."""
    data = CatBoostData(path, seed)
    seconds, probabilities = time_call(lambda: data.predict_rows(data.fit_model(data.train_rows), data.test_rows))
    with run_recipe("table", [f"data.path={path}", f"seed={seed}", *settings]) as run:
        return [(*run.scores, run.seconds), (*score_probabilities(probabilities, data.labels[data.test_rows]), seconds)]


def benchmark_accuracy(arguments: argparse.Namespace) -> None:
    print_header("Table: accuracy, log loss, time", "`table`", "CatBoost")
    means = []
    with tempfile.TemporaryDirectory() as directory:
        adult = [(arguments.data / f"tables/adult-{split}.csv").read_text().splitlines() for split in ("train", "test")]
        Path(directory, "adult.csv").write_text("\n".join(line for lines in adult for line in lines if "," in line))
        # The first run imports the libraries that the recipe loads on demand.
        compare_on_split(arguments.data / "tables/glass.csv", 0, ["trainer.max_epochs=1"])
        for name in arguments.tables:
            path = (Path(directory) if name == "adult" else arguments.data / "tables") / f"{name}.csv"
            means.append(
                np.mean([compare_on_split(path, seed, arguments.set) for seed in range(arguments.splits or 5)], 0)
            )
            print_row([name, *("{:.1f}, {:.4f}, {:.1f} s".format(*result) for result in means[-1])])
    print_row(["Mean", *("{:.2f}, {:.4f}, {:.1f} s".format(*result) for result in np.mean(means, 0))])


def compute_recall_threshold(positive_scores: np.ndarray) -> float:
    """Return the split conformal threshold that a new positive sample reaches with probability `MIN_RECALL`."""
    return np.sort(positive_scores)[int((len(positive_scores) + 1) * (1 - MIN_RECALL) + 1e-9) - 1]


def apply_recall_rule(data: CatBoostData, positive: int) -> list[tuple[float, float]]:
    """Return CatBoost's recall and precision with one fold as validation data, and with all folds as the recipe has."""
    held_out_scores, test_scores = [], []
    for is_training, is_validation in zip(*(mask.T.numpy() for mask in data.table.fold_masks), strict=True):
        model, rows = data.fit_model(data.train_rows[is_training]), data.train_rows[is_validation]
        held_out_scores.append(data.predict_rows(model, rows[data.labels[rows] == positive])[:, positive])
        test_scores.append(data.predict_rows(model, data.test_rows)[:, positive])
    decisions = (
        test_scores[0] >= compute_recall_threshold(held_out_scores[0]),
        np.mean(test_scores, 0) >= compute_recall_threshold(np.concatenate(held_out_scores)),
    )
    is_positive = data.labels[data.test_rows] == positive
    return [(recall_score(is_positive, each), precision_score(is_positive, each)) for each in decisions]


def benchmark_recall(arguments: argparse.Namespace) -> None:
    path, results = arguments.data / "tables/mammography.csv", []
    for seed in range(arguments.splits or 20):
        data = CatBoostData(path, seed)
        positive = int(np.bincount(data.labels).argmin())
        settings = [f"data.path={path}", f"seed={seed}", f"decision.min_recall={MIN_RECALL}", "boundary.enabled=false"]
        with run_recipe("table", [*settings, *arguments.set]) as run:
            name = data.table.classes[positive]
            scores = tuple(run.metrics[f"ensemble/test_{metric}/{name}"] for metric in ("recall", "precision"))
        results.append([scores, *apply_recall_rule(data, positive)])
        print(f"Split {seed}:", np.round(results[-1], 3).tolist(), flush=True)
    print_header("Model", "Recall, %", "Precision, %")
    titles = ("`table`", "CatBoost, validation split", "CatBoost, five folds")
    for title, columns in zip(titles, 100 * np.transpose(results, (1, 2, 0)), strict=True):
        print_row([title, *(format_mean_and_error(column.tolist(), 1) for column in columns)])


if __name__ == "__main__":
    benchmarks = {"accuracy": benchmark_accuracy, "recall": benchmark_recall}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--set", nargs="*", default=[], help="settings for the recipe")
    parser.add_argument("--tables", nargs="*", default=TABLES)
    parser.add_argument("--splits", type=int, help="the default is 5 for accuracy, and 20 for recall")
    arguments = parser.parse_args()
    benchmarks[arguments.benchmark](arguments)
