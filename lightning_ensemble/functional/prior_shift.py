"""Detection and removal of a shift between a model's class prior and the label frequencies.

Class weights, `pos_weight`, a weighted sampler, a focal loss's alpha and logit adjustment all add about a constant to
each class's logit. It is estimated from the logits and the labels, so the training loss need not be known.

Single-label functions take `(samples, candidates)` `logits` and the `classes` that they belong to, with the label in
column 0. Multi-label functions take `(samples, num_labels)` `logits` and `labels`, where a negative label is unknown.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_ensemble.functional import class_weights
from lightning_ensemble.functional.multilabel import compute_multilabel_losses
from lightning_ensemble.functional.numerics import minimize_sum

# An upper bound on the probability that a calibrated model tests positive for a shift in any class.
_SIGNIFICANCE_LEVEL = 0.05
# Standard deviations of the normal priors on each bias and on the logarithm of the scale.
_BIAS_PRIOR_STD, _LOG_SCALE_PRIOR_STD = 3.0, 0.5
_MAX_ITERATIONS = 30


class PriorCorrection(NamedTuple):
    """`logits * scale + bias` removes the shift. `bias` is `(classes,)`, and `scale` is at most 1."""

    scale: float
    bias: Tensor


def _is_significant(probabilities: Tensor, targets: Tensor, sum_by_class: Callable[[Tensor], Tensor]) -> bool:
    """Return whether any class's expected count differs from its label count, by a Bonferroni-corrected score test."""
    residuals = probabilities - targets
    # The model's variance is too low if it is overconfident, and the empirical one if a class has few labels.
    variance = sum_by_class(probabilities * (1 - probabilities)).maximum(sum_by_class(residuals.square()))
    critical_value = 2 * math.log(len(variance) / _SIGNIFICANCE_LEVEL)
    return bool((sum_by_class(residuals).square() > critical_value * variance.clamp_min(1)).any())


def _fit_correction(compute_loss: Callable[[Tensor, Tensor], Tensor], label_counts: Tensor) -> PriorCorrection:
    """Minimize `compute_loss(scale, bias)` under the priors. `label_counts` is `(classes,)`, and preconditions L-BFGS.

    The scale is fitted too, since the bias would otherwise absorb the underconfidence of a focal loss or of label
    smoothing. The result keeps the fitted decision boundaries, but never increases the model's confidence.
    """
    step_sizes = (torch.cat([label_counts.sum()[None], label_counts]) + 1).float().rsqrt()

    def compute_terms(point: Tensor) -> Iterator[Tensor]:
        log_scale, bias = (point * step_sizes).split([1, len(label_counts)])
        penalty = (log_scale / _LOG_SCALE_PRIOR_STD).square().sum() + (bias / _BIAS_PRIOR_STD).square().sum()
        yield compute_loss(log_scale.clamp(-10, 10).exp(), bias) + penalty / 2

    solution = minimize_sum(compute_terms, torch.zeros_like(step_sizes), _MAX_ITERATIONS) * step_sizes
    scale = float(solution[0].exp())
    return PriorCorrection(min(scale, 1.0), solution[1:] / max(scale, 1.0))


def fit_prior_correction(logits: Tensor, classes: Tensor, num_classes: int) -> PriorCorrection | None:
    """Fit a bias for each class by bias-corrected temperature scaling. Return None if there is no significant shift."""
    targets = (classes == classes[:, :1]).float()
    if not _is_significant(logits.softmax(1), targets, lambda x: class_weights.sum_by_class(x, classes, num_classes)):
        return None
    # Reductions over a short last dimension are slow, so the samples go in columns.
    logits, classes = logits.T.contiguous(), classes.T.contiguous()

    def compute_loss(scale: Tensor, bias: Tensor) -> Tensor:
        biases = bias.index_select(0, classes.flatten()).view_as(logits)
        return -(logits * scale + biases).log_softmax(0)[0].sum()

    return _fit_correction(compute_loss, classes[0].bincount(minlength=num_classes))


def fit_multilabel_prior_correction(logits: Tensor, labels: Tensor) -> PriorCorrection | None:
    """Fit a bias for each label, with a shared scale. Return None if there is no significant shift."""
    if not _is_significant(logits.sigmoid() * (labels >= 0), (labels == 1).float(), lambda values: values.sum(0)):
        return None
    return _fit_correction(
        lambda scale, bias: compute_multilabel_losses(logits * scale + bias, labels).sum(), (labels == 1).sum(0)
    )
