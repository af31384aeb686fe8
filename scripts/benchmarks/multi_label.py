"""Multi-label benchmarks: MiniLM on GoEmotions against Platt scaling and cleanlab, and memory use with many labels.

    python scripts/benchmarks/multi_label.py --data DIRECTORY --weights DIRECTORY {predictions,frozen,tuned,memory}

`--data` holds text/goemotions-{train,val,test}.csv, with the columns `text` and `emotions`. GoEmotions is published at
https://github.com/google-research/google-research/tree/master/goemotions. `frozen` and `tuned` look for flipped labels.
"""

import argparse
import resource
from functools import partial
from pathlib import Path

import lightning as L
import numpy as np
import torch
from common import make_quiet_trainer, print_header, print_row, time_call, time_hooks
from emotions import EPOCHS, LABEL_COUNT, Comments, MultiLabelClassifier, create_model, load_or_train_model
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from well_trained_models import make_feature_loader

from lightning_ensemble import BoundarySetCallback, FilterTrainingCallback, audit, audit_features

# The values of `C` for cleanlab's logistic regression. The manual shows the best result.
INVERSE_PENALTIES = (0.001, 0.003, 0.01)
FINE_TUNED_ROWS = 3000


@torch.no_grad()
def compute_logits(model: nn.Module, comments: Comments) -> Tensor:
    return torch.cat([model.eval()(inputs) for inputs, _ in comments.make_loader()])


def print_prediction_row(name: str, probabilities: Tensor, labels: Tensor, thresholds: Tensor | float = 0.5) -> None:
    precision = average_precision_score(labels, probabilities)
    scores = [f1_score(labels, probabilities > thresholds, average=average) for average in ("micro", "macro")]
    loss = nn.functional.binary_cross_entropy(probabilities, labels)
    print_row([name, *(f"{100 * value:.1f}" for value in (precision, *scores)), f"{loss:.4f}"])


def benchmark_predictions(arguments: argparse.Namespace) -> None:
    train, validation, test = Comments.read_splits(arguments.data)
    print_header("Model", "Mean average precision", "Micro F1", "Macro F1", "Log loss")
    for name in ("frozen", "tuned"):
        model = load_or_train_model(name == "frozen", train, arguments.weights / f"emotions-{name}.pt")
        validation_logits = compute_logits(model, validation)
        logits = compute_logits(model, test)
        scalings = (
            LogisticRegression(C=1e4).fit(validation_logits[:, label_index, None], validation.labels[:, label_index])
            for label_index in range(LABEL_COUNT)
        )
        scaled = np.stack(
            [scaling.predict_proba(logits[:, label_index, None])[:, 1] for label_index, scaling in enumerate(scalings)]
        )
        print_prediction_row(f"{name}: base model", logits.sigmoid(), test.labels)
        print_prediction_row(f"{name}: Platt scaling", torch.tensor(scaled.T).float(), test.labels)
        filters = FilterTrainingCallback().fit(
            model, train.make_loader(), validation.make_loader(), show_progress=False
        )
        predictor = filters.predictor(model)
        batch_predictions = [predictor.predict(inputs, coverage=0.9, risk=0.3) for inputs, _ in test.make_loader()]
        probabilities, predicted_labels, label_sets, accepted, _ = map(torch.cat, zip(*batch_predictions, strict=True))
        print_prediction_row(f"{name}: filters", probabilities, test.labels, predictor.thresholds)
        print_prediction_row(f"{name}: filters, threshold 0.5", probabilities, test.labels)
        print(
            f"Sets for 90% contain {label_sets[test.labels == 1].float().mean():.1%} of the positive labels, with "
            f"{label_sets.sum(1).float().mean():.1f} labels each. "
            f"For a 30% risk, {accepted.float().mean():.1%} are accepted, "
            f"and {(predicted_labels != test.labels).any(1)[accepted].float().mean():.1%} of those are wrong."
        )


def compute_cleanlab_scores(labels: Tensor, probabilities: np.ndarray) -> np.ndarray:
    from cleanlab.multilabel_classification.rank import get_label_quality_scores

    return get_label_quality_scores([row.nonzero()[:, 0].tolist() for row in labels], probabilities)


def print_ranking_row(name: str, seconds: float, scores: Tensor | np.ndarray, is_wrong: Tensor) -> None:
    print_row([name, f"{average_precision_score(is_wrong, -scores):.3f}", f"{seconds:.1f}"])


def benchmark_frozen(arguments: argparse.Namespace) -> None:
    train, is_wrong = Comments.read_splits(arguments.data)[0].flip_labels(15_000, arguments.seed)
    model = create_model(is_frozen=True)
    embedding_seconds, loader = time_call(lambda: make_feature_loader(model, train.make_loader()))
    features = loader.dataset.tensors[0]
    print(f"Embedding the comments took {embedding_seconds:.0f} s, which only the last row includes.")
    print_header("Method", "Average precision", "Seconds")

    def score_with_cleanlab(inverse_penalty: float) -> np.ndarray:
        inputs, regression = StandardScaler().fit_transform(features), LogisticRegression(C=inverse_penalty)
        columns = [
            cross_val_predict(regression, inputs, targets, cv=5, method="predict_proba")[:, 1]
            for targets in train.labels.T
        ]
        return compute_cleanlab_scores(train.labels, np.stack(columns, 1))

    for inverse_penalty in INVERSE_PENALTIES:
        seconds, scores = time_call(partial(score_with_cleanlab, inverse_penalty))
        print_ranking_row(f"cleanlab, five folds, C={inverse_penalty}", seconds, scores, is_wrong)
    print_ranking_row(
        "audit_features", *time_call(lambda: audit_features((features, train.labels)).train.score), is_wrong
    )
    seconds, audit_result = time_call(lambda: audit(model, train.make_loader(), show_progress=False).train)
    print_ranking_row("audit, with inner layers", seconds, audit_result.score, is_wrong)
    print(
        f"{audit_result.suspect.sum()} are suspects, of which {(audit_result.suspect & is_wrong).sum()} were flipped."
    )


def benchmark_fine_tuned(arguments: argparse.Namespace) -> None:
    train, is_wrong = Comments.read_splits(arguments.data)[0].flip_labels(FINE_TUNED_ROWS, arguments.seed)
    print_header("Method", "Average precision", "Seconds beyond the fit")
    L.seed_everything(arguments.seed, verbose=False)
    model, boundary = create_model(is_frozen=False), BoundarySetCallback()
    hook_seconds = time_hooks(boundary, "on_train_start", "on_train_batch_end", "on_train_end")
    make_quiet_trainer(max_epochs=EPOCHS, callbacks=[boundary]).fit(model, train.make_loader(shuffle=True))
    print_ranking_row("Callback", sum(hook_seconds), boundary.samples.score, is_wrong)
    print_ranking_row(
        "audit", *time_call(lambda: audit(model, train.make_loader(), show_progress=False).train.score), is_wrong
    )

    def score_with_cleanlab() -> np.ndarray:
        probabilities = torch.empty_like(train.labels)
        for fold_indices in KFold(5, shuffle=True, random_state=0).split(train.labels):
            fold_train, fold_test = (
                Comments([train.texts[row] for row in rows], train.labels[rows]) for rows in fold_indices
            )
            model = create_model(is_frozen=False)
            make_quiet_trainer(max_epochs=EPOCHS).fit(model, fold_train.make_loader(shuffle=True))
            probabilities[fold_indices[1]] = compute_logits(model, fold_test).sigmoid()
        return compute_cleanlab_scores(train.labels, probabilities.numpy())

    print_ranking_row("cleanlab, five fine-tunings", *time_call(score_with_cleanlab), is_wrong)


def benchmark_memory(arguments: argparse.Namespace) -> None:
    """Run both callbacks and a test on 100,000 training samples, with 1,000 labels stored as floats."""
    L.seed_everything(arguments.seed, verbose=False)
    directions = nn.functional.normalize(torch.randn(64, 1000), dim=0)

    def make_loader(count: int) -> DataLoader:
        inputs = torch.randn(count, 64)
        return DataLoader(TensorDataset(inputs, (inputs @ directions).gt_(torch.linspace(2, 3.2, 1000))), 256)

    model = MultiLabelClassifier(nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 1000)), 1e-2, 0.01)
    trainer = make_quiet_trainer(max_epochs=3, callbacks=[BoundarySetCallback(), FilterTrainingCallback()])
    seconds, _ = time_call(lambda: trainer.fit(model, make_loader(100_000), make_loader(10_000)))
    scores = trainer.test(model, make_loader(10_000), verbose=False)[0]
    print({name: round(value, 4) for name, value in scores.items()})
    print(f"{seconds:.0f} s, and at most {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB.")


if __name__ == "__main__":
    benchmarks = {
        "predictions": benchmark_predictions,
        "frozen": benchmark_frozen,
        "tuned": benchmark_fine_tuned,
        "memory": benchmark_memory,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--weights", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    benchmarks[arguments.benchmark](arguments)
