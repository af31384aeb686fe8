"""Compares OOD scores, conformal sets and acceptance with pytorch-ood and MAPIE, on the same base model.

    python scripts/benchmarks/uncertainty.py --data DIRECTORY --weights DIRECTORY [PROJECT ...]

The directories are those of well_trained.py. `--data` also holds torchvision's `MNIST/`,
`text/clinc150-out-of-scope.csv` and `text/goemotions-test.csv`.
"""

import argparse
import csv
import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from common import print_header, print_row, time_call
from mapie.classification import SplitConformalClassifier
from pytorch_ood.detector import KNN, RMD, EnergyBased, MaxSoftmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision.datasets import MNIST
from well_trained_models import (
    MINILM,
    PROJECTS,
    ImageDataset,
    Project,
    Transformer,
    make_cifar_loaders,
    make_resnet9,
    read_images,
)

from lightning_ensemble import FilterTrainingCallback
from lightning_ensemble.filters.predictor import FilterPredictor
from lightning_ensemble.functional.conformal import (
    DEFAULT_COVERAGE,
    DEFAULT_RISK,
    compute_acceptance_threshold,
    compute_error_probability,
)
from lightning_ensemble.functional.stacking import fit_weights

# Airplane, automobile, bird, cat, deer and dog.
KNOWN_CLASS_COUNT = 6
COVERAGES = (0.95, 0.98)
OODLoaders = dict[str, DataLoader[Any]]


def make_ood_image_loaders(data_directory: Path, size: int) -> OODLoaders:
    pixels, labels = read_images(data_directory / "cifar10-jpeg/test", 32, 6_000)
    image_sets = {
        "the other four classes": pixels[labels >= KNOWN_CLASS_COUNT],
        "clothing": read_images(data_directory / "clothing/test", 32)[0],
        "digits": F.pad(MNIST(data_directory, train=False).data[:500, None], [2] * 4).expand(-1, 3, -1, -1),
    }
    return {
        name: DataLoader(ImageDataset(images, torch.zeros(len(images)), size), 64)
        for name, images in image_sets.items()
    }


def make_ood_text_loaders(data_directory: Path) -> OODLoaders:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MINILM)

    def collate(texts: list[str]) -> tuple[dict[str, Tensor], Tensor]:
        return dict(tokenizer(texts, padding=True, return_tensors="pt")), torch.zeros(len(texts))

    ood_loaders: OODLoaders = {}
    for name, file in {"out-of-scope queries": "clinc150-out-of-scope", "comments": "goemotions-test"}.items():
        with (data_directory / f"text/{file}.csv").open(encoding="utf-8") as lines:
            texts = [row["text"] for row in csv.DictReader(lines)][:1000]
        ood_loaders[name] = DataLoader(texts, 32, collate_fn=collate)
    return ood_loaders


OPEN_SETS: dict[str, tuple[Project, Callable[[Path], OODLoaders]]] = {
    "minilm-frozen": (PROJECTS["minilm-frozen"], make_ood_text_loaders),
    "dinov2-six": (
        replace(
            PROJECTS["dinov2-frozen"],
            make_network=partial(Transformer, "facebook/dinov2-small", KNOWN_CLASS_COUNT, True),
            make_loaders=partial(
                make_cifar_loaders, count=6_000, size=98, batch_size=64, class_count=KNOWN_CLASS_COUNT, augment=False
            ),
        ),
        partial(make_ood_image_loaders, size=98),
    ),
    "resnet9-six": (
        replace(
            PROJECTS["resnet9"],
            make_network=partial(make_resnet9, KNOWN_CLASS_COUNT),
            make_loaders=partial(
                make_cifar_loaders, count=20_000, size=32, batch_size=128, class_count=KNOWN_CLASS_COUNT
            ),
        ),
        partial(make_ood_image_loaders, size=32),
    ),
}


class BaseOutputs(NamedTuple):
    features: Tensor
    logits: Tensor
    labels: Tensor


@torch.no_grad()
def run_with_head_outputs(
    model: nn.Module, loader: DataLoader[Any], predict: Callable[[Any], Any]
) -> tuple[BaseOutputs, list[Any]]:
    """Return the head's features and logits from its first call for each batch, and each result of `predict`."""
    head = [module for module in model.modules() if isinstance(module, nn.Linear)][-1]
    head_calls, batches, results = [], [], []
    with head.register_forward_hook(lambda _, args, output: head_calls.append((args[0], output))):
        for inputs, labels in loader:
            results.append(predict(inputs))
            batches.append((*head_calls[0], labels))
            head_calls.clear()
    return BaseOutputs(*map(torch.cat, zip(*batches, strict=True))), results


def fit_baseline_detectors(train: BaseOutputs) -> dict[str, Callable[[BaseOutputs], Tensor]]:
    """Return detectors that score OOD samples highly. KNN uses pytorch-ood's default neighbor count and two more."""
    detectors = {
        "Max-softmax": lambda outputs: MaxSoftmax(None).predict_logits(outputs.logits),
        "Energy": lambda outputs: EnergyBased(None).predict_logits(outputs.logits),
    }
    for count in (1, 10, 50):
        knn = KNN(None, count).fit_features(train.features, train.labels)
        detectors[f"KNN {count}"] = lambda outputs, detector=knn: detector.predict_features(outputs.features)
    # After a layer norm, one direction has no variance, and pytorch-ood's inverse of the covariance would fail.
    variances, axes = torch.linalg.eigh(train.features.T.cov())
    basis = axes[:, variances > 1e-5 * variances.mean()]
    mahalanobis = RMD(None).fit_features(train.features @ basis, train.labels)
    detectors["Relative Mahalanobis"] = lambda outputs: mahalanobis.predict_features(outputs.features @ basis)
    return detectors


def format_auroc(in_distribution_scores: Tensor, ood_scores: Tensor) -> str:
    is_ood = [0] * len(in_distribution_scores) + [1] * len(ood_scores)
    return f"{100 * roc_auc_score(is_ood, torch.cat([in_distribution_scores, ood_scores])):.1f}"


class LogitClassifier(ClassifierMixin, BaseEstimator):
    """A scikit-learn classifier that gives MAPIE the base model's probabilities. Its inputs are logits."""

    def __init__(self, class_count: int) -> None:
        self.class_count = class_count
        self.classes_ = np.arange(class_count)

    def fit(self, logits: np.ndarray, labels: np.ndarray) -> "LogitClassifier":
        return self

    def predict_proba(self, logits: np.ndarray) -> np.ndarray:
        return torch.as_tensor(logits).double().softmax(1).numpy()

    def predict(self, logits: np.ndarray) -> np.ndarray:
        return logits.argmax(1)


def format_label_sets(label_sets: Tensor, labels: Tensor) -> str:
    coverage = label_sets[torch.arange(len(labels)), labels].float().mean()
    return f"{label_sets.sum(1).float().mean():.3f} ({coverage:.1%})"


def format_acceptance(accepted: Tensor, is_wrong: Tensor) -> str:
    return f"{accepted.float().mean():.1%} ({is_wrong[accepted].float().mean():.2%})"


def format_resampled_acceptance(probabilities: Tensor, labels: Tensor) -> str:
    """Format the mean acceptance and error rates over 200 thresholds, each from a random half of the test data.

    This removes the sampling noise of a single validation set.
    """
    error_probability = compute_error_probability(probabilities)
    is_wrong = probabilities.argmax(1) != labels
    results = []
    for _ in range(200):
        calibration_indices, test_indices = torch.randperm(len(labels)).chunk(2)
        threshold = compute_acceptance_threshold(
            error_probability[calibration_indices], is_wrong[calibration_indices], DEFAULT_RISK
        )
        errors = is_wrong[test_indices][error_probability[test_indices] <= threshold]
        results.append([len(errors) / len(test_indices), float(errors.sum()) / max(1, len(errors))])
    accepted_fraction, error = torch.tensor(results).mean(0)
    return f"{accepted_fraction:.1%} ({error:.2%})"


def print_mapie_rows(name: str, validation: BaseOutputs, test: BaseOutputs) -> None:
    scale = fit_weights(validation.logits[:, None], validation.labels, torch.ones(1))
    validation_logits, logits = validation.logits * scale, test.logits * scale
    threshold = compute_acceptance_threshold(
        compute_error_probability(validation_logits.softmax(1)),
        validation_logits.argmax(1) != validation.labels,
        DEFAULT_RISK,
    )
    accepted = format_acceptance(
        compute_error_probability(logits.softmax(1)) <= threshold, logits.argmax(1) != test.labels
    )
    resampled = format_resampled_acceptance(logits.softmax(1), test.labels)
    for score in ("lac", "aps", "raps", "top_k"):
        mapie = SplitConformalClassifier(LogitClassifier(logits.shape[1]), COVERAGES, score, random_state=0)
        mapie.conformalize(validation_logits.numpy(), validation.labels.numpy())
        # The randomized sets are the smallest.
        options = {"include_last_label": "randomized"} if "aps" in score else None
        label_sets = torch.as_tensor(mapie.predict_set(logits.numpy(), options)[1])
        cells = [format_label_sets(sets, test.labels) for sets in label_sets.unbind(2)]
        print_row([name, f"MAPIE's {score}", *cells, accepted, resampled])


def skip_thresholds(probabilities: Tensor, inlier_score: Tensor) -> tuple[Tensor, Tensor]:
    """Replace the conformal thresholds, so that `predict_with_thresholds` returns their inputs."""
    return probabilities, inlier_score


def benchmark_project(name: str, arguments: argparse.Namespace) -> None:
    project, make_ood_loaders = OPEN_SETS[name]
    train, validation, test = project.make_loaders(arguments.data)
    model = project.load_or_train_model(arguments.data, arguments.weights / f"{name}-0.pt", 0)
    predictor = FilterTrainingCallback().fit(model, train, validation, show_progress=False).predictor(model)
    detectors = fit_baseline_detectors(run_with_head_outputs(model, train, model)[0])

    def predict_unthresholded(loader: DataLoader[Any]) -> tuple[BaseOutputs, Tensor, Tensor]:
        """Return the base outputs, the probabilities and the inlier score, to which any thresholds can be applied."""
        base, results = run_with_head_outputs(
            predictor.model, loader, lambda inputs: predictor.predict_with_thresholds(skip_thresholds, (inputs,), {})
        )
        return base, *map(torch.cat, zip(*results, strict=True))

    test_outputs, probabilities, inlier_score = predict_unthresholded(test)
    thresholds = predictor.get_conformal_thresholds(DEFAULT_COVERAGE, DEFAULT_RISK, per_class=False)
    test_prediction = thresholds(probabilities, inlier_score)
    print_header("Model", "OOD data", "Familiarity", *detectors, "OOD accepted")
    for ood_name, loader in make_ood_loaders(arguments.data).items():
        ood_outputs, *outputs = predict_unthresholded(loader)
        prediction = thresholds(*outputs)
        baseline_aurocs = (format_auroc(detect(test_outputs), detect(ood_outputs)) for detect in detectors.values())
        accepted = f"{prediction.accepted.float().mean():.1%}"
        auroc = format_auroc(-test_prediction.familiarity, -prediction.familiarity)
        print_row([name, ood_name, auroc, *baseline_aurocs, accepted])

    print_header(
        "Model",
        "Method",
        *(f"Set size at {coverage:.0%} (coverage)" for coverage in COVERAGES),
        "Accepted at 1% (error)",
        "Over 200 draws",
    )
    label_sets = (
        predictor.get_conformal_thresholds(coverage, None, False)(probabilities, inlier_score).label_set
        for coverage in COVERAGES
    )
    cells = [format_label_sets(sets, test_outputs.labels) for sets in label_sets]
    print_row(
        [
            name,
            "predict",
            *cells,
            format_acceptance(test_prediction.accepted, test_prediction.label != test_outputs.labels),
            format_resampled_acceptance(probabilities, test_outputs.labels),
        ]
    )
    print_mapie_rows(name, run_with_head_outputs(model, validation, model)[0], test_outputs)


@torch.no_grad()
def measure_predict_overhead(predictor: FilterPredictor, inputs: Tensor) -> float:
    """Return the median ratio of the time of `predict` to that of `forward`, over interleaved calls."""
    return statistics.median(
        time_call(lambda: predictor.predict(inputs))[0] / time_call(lambda: predictor(inputs))[0] for _ in range(40)
    )


def benchmark_cost(arguments: argparse.Namespace) -> None:
    project = PROJECTS["resnet18"]
    _, validation, test = project.make_loaders(arguments.data)
    model = project.load_or_train_model(arguments.data, arguments.weights / "resnet18-0.pt", 0)
    images = next(iter(test))[0]
    print_header("Training images", "`predict` over the predictor, batch of 1", "Batch of 64")
    for count in (1_000, 10_000):
        train = make_cifar_loaders(arguments.data, count, 64, 64, augment=False)[0]
        predictor = FilterTrainingCallback().fit(model, train, validation, show_progress=False).predictor(model)
        print_row([count, *(f"{measure_predict_overhead(predictor, images[:size]):.2f}x" for size in (1, 64))])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("projects", nargs="*", default=[*OPEN_SETS, "cost"], help=", ".join([*OPEN_SETS, "cost"]))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--weights", type=Path, required=True)
    arguments = parser.parse_args()
    for project_name in arguments.projects:
        if project_name == "cost":
            benchmark_cost(arguments)
        else:
            benchmark_project(project_name, arguments)
