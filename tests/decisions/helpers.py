"""Samples whose exact posterior probabilities are known, and decision rules that are fitted to them."""

import torch

from lightning_ensemble.tasks import create_task
from lightning_ensemble.tasks.criterion import Criterion
from lightning_ensemble.uncertainty.calibration import Calibration
from lightning_ensemble.uncertainty.decisions import fit_decision_rule


def sample_classes(count, prior, separation=1.5):
    """Return the posterior probabilities of unit Gaussian classes with the frequencies `prior`, and the labels."""
    prior = torch.tensor(prior)
    labels = prior.multinomial(count, replacement=True)
    inputs = torch.randn(count, len(prior)) + separation * torch.eye(len(prior))[labels]
    return (separation * inputs + prior.log()).softmax(1), labels


def sample_labels(count, frequencies):
    """Return calibrated multi-label probabilities, and the int8 label matrix."""
    probabilities, labels = zip(*(sample_classes(count, [1 - each, each]) for each in frequencies), strict=True)
    return torch.stack(probabilities, 1)[..., 1], torch.stack(labels, 1).to(torch.int8)


def calibrate(probabilities, labels, class_weights=None, task=None):
    task = task or create_task("multiclass" if labels.ndim == 1 else "multilabel", probabilities.shape[1])
    return Calibration.from_probabilities(task, probabilities[None], labels, torch.zeros(len(labels)), class_weights)


def fit_rule(calibration, classes=None, **arguments):
    """Return the calibration under the rule in `arguments`."""
    criterion = Criterion.from_arguments(calibration.task.num_classes, classes, **arguments)
    return fit_decision_rule(calibration, criterion, classes)


def fit_task(probabilities, labels, class_weights=None, **arguments):
    return fit_rule(calibrate(probabilities, labels, class_weights), **arguments).task
