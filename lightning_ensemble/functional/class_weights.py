"""Estimation of the class weights in a user's objective. Weights are `(classes,)`, up to a common factor."""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# Weights whose ratio is below this change almost no prediction, so they are treated as equal.
_MIN_RATIO = 1.1
# The significance threshold in standard errors, which has a false positive rate of about 0.3%.
_STANDARD_ERRORS = 3
# Relative differences below this are attributed to rounding.
_ROUNDING = 0.02
# Weights are estimated from predictions only for classes at least this many times rarer than the majority class.
_MIN_IMBALANCE = 3

WeightOrigin = Literal["loss", "sampler", "predictions", "class_weight"]


def sum_by_class(values: Tensor, labels: Tensor, num_classes: int) -> Tensor:
    """Return the `(classes,)` sums of `values`, grouped by `labels` of the same shape."""
    return values.new_zeros(num_classes).index_add_(0, labels.flatten(), values.flatten())


def compute_gradient_ratios(gradient: Tensor, labels: Tensor, reference: int) -> Tensor:
    """Return each sample's weight relative to class `reference`, from the `(rows, classes)` gradient at equal logits.

    When two logits are equal, a sample of either class has a gradient on the other logit proportional to its weight.
    The ratio of the two gradients is the same for class weights, `pos_weight`, a focal loss's alpha and an added
    log-prior.
    """
    reference_gradient = gradient[labels == reference].mean(0)
    return gradient[:, reference] / reference_gradient[labels.clamp_min(0)]


def compute_multilabel_ratios(gradient: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the positive-to-negative weight ratio and the label index of each positive entry of `labels`.

    Both arguments are `(rows, num_labels)`. Labels without a negative row are skipped.
    """
    is_negative = labels == 0
    negative_gradient = gradient.masked_fill(~is_negative, 0).sum(0) / is_negative.sum(0)
    rows, label_indices = ((labels == 1) & is_negative.any(0)).nonzero().T
    return -gradient[rows, label_indices] / negative_gradient[label_indices], label_indices


class RatioEstimate(NamedTuple):
    """A class weight estimate from a number of batches.

    Attributes:
        weights: `(classes,)`, relative to the reference class.
        is_complete: Whether every class that is present has been seen.
        is_noisy: Whether weights vary within a class, so that averaging more batches improves the estimate.
    """

    weights: Tensor
    is_complete: bool
    is_noisy: bool


def estimate_from_ratios(ratios: Tensor, labels: Tensor, present: Tensor) -> RatioEstimate:
    """Average the `ratios` from `compute_gradient_ratios` by class. Insignificant deviations from 1 are dropped."""
    counts = labels.bincount(minlength=len(present))
    means = sum_by_class(ratios, labels, len(present)) / counts
    is_valid = means.isfinite() & (means > 0)
    deviations = (ratios / means[labels] - 1)[is_valid[labels]]
    std = (deviations.square().sum() / (len(deviations) - is_valid.sum()).clamp_min(1)).sqrt()
    # The reference gradient has the same variance as each sample's, which doubles the variance of the ratio.
    is_significant = is_valid & (means.log().abs() > _STANDARD_ERRORS * std * (2 / counts).sqrt())
    is_complete = bool((counts > 0)[present].all())
    return RatioEstimate(torch.where(is_significant, means, 1.0), is_complete, is_noisy=bool(std > _ROUNDING))


def estimate_from_draws(draws: Tensor, labels: Tensor, num_classes: int) -> Tensor:
    """Estimate class weights from a sampler's per-sample `draws`. All are 1 unless a class deviates significantly."""
    draw_counts = sum_by_class(draws, labels, num_classes)
    expected = labels.bincount(minlength=num_classes) * draws.mean()
    is_uneven = ((draw_counts - expected).abs() > (_STANDARD_ERRORS + 1) * expected.sqrt()).any()
    return (draw_counts / expected).nan_to_num(1) if is_uneven else torch.ones_like(draw_counts)


def estimate_from_predictions(probabilities: Tensor, labels: Tensor) -> Tensor:
    """Estimate class weights from a model's training set `probabilities`, for use when its loss is inaccessible.

    For a model that is calibrated under the weights, the weighted probability mass that a rare class assigns to the
    majority class equals the reverse. Label smoothing also shifts that balance, so a class is weighted only if its
    false positives significantly outnumber its false negatives.
    """
    num_classes = probabilities.shape[1]
    counts, predicted = labels.bincount(minlength=num_classes), probabilities.argmax(1)
    majority = int(counts.argmax())
    false_positives = predicted[labels == majority].bincount(minlength=num_classes).float()
    false_negatives = labels[predicted == majority].bincount(minlength=num_classes).float()
    is_overpredicted = false_positives - false_negatives > _STANDARD_ERRORS * (false_positives + false_negatives).sqrt()
    is_rare = (counts > 0) & (counts * _MIN_IMBALANCE <= counts[majority])
    ratios = probabilities[labels == majority].sum(0) / sum_by_class(probabilities[:, majority], labels, num_classes)
    return torch.where(is_overpredicted & is_rare, torch.minimum(ratios.clamp_min(1), counts[majority] / counts), 1.0)


def normalize_weights(weights: Tensor, labels: Tensor) -> Tensor | None:
    """Scale `weights` to a mean of 1 over `labels`. Return None if they are equal to within `_MIN_RATIO`."""
    present_weights = weights[labels.unique()]
    if present_weights.max() < _MIN_RATIO * present_weights.min():
        return None
    is_present = labels.bincount(minlength=len(weights)) > 0
    return torch.where(is_present, weights / weights[labels].mean(), 1.0)


def drop_uniform_weights(pos_weight: Tensor) -> Tensor | None:
    """Return the `(num_labels,)` positive-to-negative `pos_weight`, or None if all are within `_MIN_RATIO` of 1."""
    return pos_weight if pos_weight.maximum(1 / pos_weight).max() >= _MIN_RATIO else None


def to_two_class_gradient(gradient: Tensor) -> Tensor:
    """Convert a single-logit `gradient` g to the two-class gradient (-g, g). Wider gradients are unchanged."""
    return F.pad(gradient, (1, 0)) - F.pad(gradient, (0, 1)) if gradient.shape[1] == 1 else gradient
