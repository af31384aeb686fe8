"""Compares the gain of the default FilterTrainingCallback on well-trained models with common alternatives.

    python scripts/benchmarks/well_trained.py --data DIRECTORY --weights DIRECTORY [PROJECT ...]

`--data` holds `cifar10-jpeg/{train,test}/CLASS/`, `clothing/{train,validation,test}/CLASS/` and
`text/clinc150-{train,val,test}.csv`. The base models are trained once, and cached in `--weights`.
"""

import argparse
import copy
import statistics
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from common import make_quiet_trainer, print_header, print_row, time_call
from probmetrics.calibrators import get_calibrator
from torch import Tensor, nn
from torch.utils.data import DataLoader
from well_trained_models import PROJECTS, Project

from lightning_ensemble import FilterSettings, FilterTrainingCallback
from lightning_ensemble.filters.predictor import FilterPredictor

Method = Callable[[Any], Tensor]
BASE = "Base model, with a temperature"


@torch.no_grad()
def run_methods(
    methods: dict[str, Method], loader: DataLoader[Any]
) -> tuple[dict[str, Tensor], dict[str, float], Tensor]:
    """Return each method's outputs and seconds, and the labels. Interleaving exposes all to the same system load."""
    outputs = defaultdict(list)
    seconds = defaultdict[str, float](float)
    labels = []
    for inputs, target in loader:
        labels.append(target)
        for name, method in methods.items():
            elapsed_seconds, output = time_call(lambda: method(inputs))  # noqa: B023
            outputs[name].append(output)
            seconds[name] += elapsed_seconds
    return {name: torch.cat(batches) for name, batches in outputs.items()}, seconds, torch.cat(labels)


def calibrate_logits(calibrator_name: str, validation_logits: Tensor, labels: Tensor, test_logits: Tensor) -> Tensor:
    """Return the probabilities for `test_logits`, from the probmetrics calibrator `calibrator_name`."""
    calibrator = get_calibrator(calibrator_name)
    calibrator.fit(validation_logits.double().softmax(1).numpy(), labels.numpy())
    return torch.as_tensor(calibrator.predict_proba(test_logits.double().softmax(1).numpy()))


def make_predictors(
    model: nn.Module, filters: FilterTrainingCallback, train: DataLoader[Any], validation: DataLoader[Any]
) -> dict[str, Method]:
    """Return the predictors without TTA and inner layers, without TTA, and with the default settings."""
    without_tta = copy.deepcopy(filters.fitted(model)[0])
    without_tta.tta = None
    without_tta.transforms = {}
    # An ensemble with inner layers does not store the stacking weights for the head alone, so those need another fit.
    head_filters = FilterTrainingCallback(FilterSettings(layers=(), views=()))
    head_filters.fit(model, train, validation, show_progress=False)
    return {
        "Filters on the head alone": head_filters.predictor(model),
        "Filters, without TTA": FilterPredictor(model, [without_tta]),
        "Filters, by default": filters.predictor(model),
    }


def benchmark_project(name: str, project: Project, arguments: argparse.Namespace) -> None:
    train, validation, test = project.make_loaders(arguments.data)
    has_images = isinstance(next(iter(test))[0], Tensor)
    probabilities = defaultdict(list)
    relative_times = defaultdict(list)
    logits = []
    fit_seconds = []
    for seed in range(arguments.seeds):
        model = project.load_or_train_model(arguments.data, arguments.weights / f"{name}-{seed}.pt", seed)
        fit_filters = partial(FilterTrainingCallback().fit, model, train, validation, arguments.verbose)
        elapsed_seconds, filters = time_call(fit_filters)
        fit_seconds.append(elapsed_seconds)
        base_methods: dict[str, Method] = {BASE: model}
        if has_images:
            base_methods["flipped"] = lambda images, model=model: model(images.flip(3))
        validation_outputs, _, validation_labels = run_methods(base_methods, validation)
        outputs, seconds, labels = run_methods(base_methods | make_predictors(model, filters, train, validation), test)
        logits.append((validation_outputs[BASE], outputs[BASE]))

        baselines = {BASE: ("temp-scaling", *logits[-1], 1.0), "Structured matrix scaling": ("sms", *logits[-1], 1.0)}
        if has_images:
            means = (
                (split_outputs[BASE] + split_outputs["flipped"]) / 2 for split_outputs in (validation_outputs, outputs)
            )
            baselines["Horizontal-flip TTA"] = ("temp-scaling", *means, 1 + seconds["flipped"] / seconds[BASE])
        for method, (calibrator_name, validation_logits, test_logits, cost) in baselines.items():
            probabilities[method].append(
                calibrate_logits(calibrator_name, validation_logits, validation_labels, test_logits)
            )
            relative_times[method].append(cost)
        for method in outputs.keys() - base_methods.keys():
            probabilities[method].append(outputs[method])
            relative_times[method].append(seconds[method] / seconds[BASE])
    for first, second in pairwise(logits):
        validation_logits, test_logits = ((one + other) / 2 for one, other in zip(first, second, strict=True))
        probabilities["Two-network ensemble"].append(
            calibrate_logits("temp-scaling", validation_logits, validation_labels, test_logits)
        )
        relative_times["Two-network ensemble"].append(2.0)

    accuracies = {
        method: [100 * float((run_output.argmax(1) == labels).float().mean()) for run_output in outputs_by_seed]
        for method, outputs_by_seed in probabilities.items()
    }
    for method in sorted(
        probabilities, key=lambda method: (method.startswith("Filters"), statistics.mean(relative_times[method]))
    ):
        accuracy = statistics.mean(accuracies[method])
        gain = accuracy - statistics.mean(accuracies[BASE])
        by_seed = ", ".join(f"{value:.2f}" for value in accuracies[method])
        loss = statistics.mean(float(F.nll_loss(run_output.log(), labels)) for run_output in probabilities[method])
        cost = statistics.mean(relative_times[method])
        print_row([name, method, f"{accuracy:.2f} ({by_seed})", f"{gain:+.2f}", f"{loss:.3f}", f"{cost:.2f}x"])
    if not project.is_frozen:
        epoch_seconds, _ = time_call(lambda: make_quiet_trainer(max_epochs=1).fit(project.create_model(), train))
        mean_fit_seconds = statistics.mean(fit_seconds)
        overhead = mean_fit_seconds / epoch_seconds / project.epochs
        print(f"{name}: the filters take {mean_fit_seconds:.0f} s, or {overhead:.1%} of the training.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("projects", nargs="*", default=list(PROJECTS), help=", ".join(PROJECTS))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--weights", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--verbose", action="store_true", help="print each fit's summary table")
    arguments = parser.parse_args()
    print_header("Model", "Method", "Accuracy, % (each seed)", "Gain", "Log loss", "Prediction time")
    for project_name in arguments.projects:
        benchmark_project(project_name, PROJECTS[project_name], arguments)
