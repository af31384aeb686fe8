"""The logit sources for frozen backbones, which have closed-form fits: kernel ridge regression and a discriminant.

On a few samples per class, their stack is more accurate than a linear head or the probes.
"""

from collections.abc import Iterator, Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_ensemble.adapters.base import ModelOutput
from lightning_ensemble.filters.sources import FitContext, LogitSource, SourceOutput
from lightning_ensemble.functional.labels import rank_in_class
from lightning_ensemble.functional.numerics import minimize_sum
from lightning_ensemble.tasks import Task

# The sources are fitted on at most this many samples, and the Nystrom approximation has at most this rank.
_MAX_SAMPLES, _MAX_LANDMARKS = 16_384, 1024
_RIDGE = 0.1
# Added to the landmarks' kernel matrix, which duplicates make singular.
_JITTER = 1e-3
# The isotropic prior of the discriminant's covariance counts as this many samples per feature.
_PRIOR_SAMPLES_PER_FEATURE = 1.3
# The covariance matrix of more features than this would be too costly.
_MAX_DISCRIMINANT_WIDTH = 4096
# The discriminant's scale is fitted by cross-validation on the first samples.
_LINK_FOLDS, _MAX_LINK_SAMPLES = 4, 4096
# The prior of the logits' standard deviation within a row.
_PRIOR_LOGIT_STD = 2.0


def _read_samples(context: FitContext) -> tuple[Tensor, Tensor]:
    """Return the head's features and the labels of random training samples, on the CPU."""
    rows = context.sample_training_rows(_MAX_SAMPLES)
    return context.train.head_input.gather_rows(rows).cpu().float().flatten(1), context.train.labels[rows]


def _compute_kernel(directions: Tensor, landmarks: Tensor) -> Tensor:
    """Return the Gaussian kernel `exp(cosine - 1)` between unit vectors."""
    return (directions @ landmarks.T - 1).exp()


def _fit_ridge(directions: Tensor, landmarks: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `(landmarks, classes)` coefficients, and the `(samples, classes)` leave-one-out scores."""
    identity = torch.eye(len(landmarks))
    factor = torch.linalg.cholesky(_compute_kernel(landmarks, landmarks) + _JITTER * identity)
    features = torch.linalg.solve_triangular(factor, _compute_kernel(landmarks, directions), upper=False)
    gram_factor = torch.linalg.cholesky(features @ features.T + _RIDGE * identity)
    whitened = torch.linalg.solve_triangular(gram_factor, features, upper=False)
    projected_targets, leverage = whitened @ targets, whitened.square().sum(0)[:, None]
    coefficients = torch.linalg.solve_triangular((factor @ gram_factor).T, projected_targets, upper=True)
    return coefficients, (whitened.T @ projected_targets - leverage * targets) / (1 - leverage)


def _fit_link(task: Task, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scale and the `(classes,)` bias that turn held-out `scores` into calibrated logits."""
    prior_bias = task.calibrator.compute_prior_logits(labels, is_weighted=True)
    prior_scale = _PRIOR_LOGIT_STD / scores.std(1).mean().clamp_min(1e-3)

    def get_link(changes: Tensor) -> tuple[Tensor, Tensor]:
        return prior_scale * changes[0].exp(), changes[1:] + (0 if prior_bias is None else prior_bias)

    def iterate_loss_terms(changes: Tensor) -> Iterator[Tensor]:
        scale, bias = get_link(changes)
        yield (task.compute_losses(scores * scale + bias, labels).sum() + changes.square().sum()) / len(labels)

    return get_link(minimize_sum(iterate_loss_terms, torch.zeros(1 + task.num_classes)))


def _fit_discriminant(features: Tensor, labels: Tensor, class_count: int) -> tuple[Tensor, Tensor]:
    """Return the `(width, classes)` weight and `(classes,)` bias of the class log-likelihoods of centered features."""
    counts = labels.bincount(minlength=class_count)[:, None]
    means = torch.zeros(class_count, features.shape[1]).index_add(0, labels, features) / counts.clamp_min(1)
    residuals, prior_count = features - means[labels], _PRIOR_SAMPLES_PER_FEATURE * features.shape[1]
    # With one sample per class, only the total variance gives a scale.
    variance = residuals.square().mean() + 1e-3 * features.square().mean() + 1e-12
    scatter = residuals.T @ residuals + prior_count * variance * torch.eye(features.shape[1])
    weight = torch.linalg.solve(scatter / (len(labels) + prior_count), means.T)
    return weight, -(means.T * weight).sum(0) / 2


class KernelRidge(LogitSource):
    """Kernel ridge regression of the class indicators. Its state includes the features of some training samples."""

    kind = "kernel_ridge"

    @classmethod
    def fit(cls, context: FitContext) -> Sequence[Self]:
        task, (features, labels) = context.task, _read_samples(context)
        center, targets = features.mean(0), task.to_indicators(labels).float()
        directions = F.normalize(features - center)
        # The landmarks are divided equally among the classes.
        landmarks = directions[rank_in_class(task.get_strata(labels)).argsort(stable=True)[:_MAX_LANDMARKS]]
        coefficients, scores = _fit_ridge(directions, landmarks, targets - targets.mean(0))
        scale, bias = _fit_link(task, scores, labels)
        tensors = {"center": center, "landmarks": landmarks, "weight": coefficients * scale, "bias": bias}
        return [cls(cls.kind, task, context.ranks.broadcast_object(tensors))]

    @property
    def prior_fractions(self) -> tuple[float, ...]:
        # Each of the two sources then starts with about the weight of the head and the probes together.
        return (5.0,)

    def forward(self, output: ModelOutput) -> SourceOutput:
        center, landmarks, weight, bias = self.get_tensors("center", "landmarks", "weight", "bias")
        directions = F.normalize(output.head_input.flatten(1).to(center.dtype) - center)
        return SourceOutput(torch.addmm(bias, _compute_kernel(directions, landmarks), weight)[:, None])


class LinearDiscriminant(LogitSource):
    """Linear discriminant analysis with a shrunk covariance, for exclusive classes."""

    kind = "discriminant"
    prior_fractions = KernelRidge.prior_fractions

    @classmethod
    def fit(cls, context: FitContext) -> Sequence[Self]:
        task, (features, labels) = context.task, _read_samples(context)
        if not task.has_exclusive_classes or features.shape[1] > _MAX_DISCRIMINANT_WIDTH:
            return []
        center = features.mean(0)
        features = features - center
        link_features, link_labels = features[:_MAX_LINK_SAMPLES], labels[:_MAX_LINK_SAMPLES]
        # Each class starts in another fold, so that no fold is empty.
        folds = (rank_in_class(link_labels) + link_labels) % _LINK_FOLDS
        scores = torch.empty(len(link_labels), task.num_classes)
        for is_held_out in folds == torch.arange(_LINK_FOLDS)[:, None]:
            weight, bias = _fit_discriminant(link_features[~is_held_out], link_labels[~is_held_out], task.num_classes)
            scores[is_held_out] = torch.addmm(bias, link_features[is_held_out], weight)
        scale, link_bias = _fit_link(task, scores.nan_to_num(), link_labels)
        weight, bias = _fit_discriminant(features, labels, task.num_classes)
        tensors = {"center": center, "weight": weight * scale, "bias": bias * scale + link_bias}
        return [cls(cls.kind, task, context.ranks.broadcast_object(tensors))]

    def forward(self, output: ModelOutput) -> SourceOutput:
        center, weight, bias = self.get_tensors("center", "weight", "bias")
        return SourceOutput(torch.addmm(bias, output.head_input.flatten(1).to(center.dtype) - center, weight)[:, None])
