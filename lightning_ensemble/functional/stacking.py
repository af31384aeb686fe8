"""Fitting of the stacking weights of the base model, the probes and the filters on validation data."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_ensemble.functional.multilabel import compute_multilabel_losses

# 2 MiB of logits per chunk, which fits in the CPU cache.
_ELEMENTS_PER_CHUNK = 2**19
# Newton's method stops when the predicted decrease of the summed loss is below `_TOLERANCE`, usually within 10 steps.
_TOLERANCE, _MAX_STEPS = 1e-4, 50
# The maximum change of a log weight per step, and the maximum number of step halvings in the line search.
_MAX_STEP_SIZE, _MAX_HALVINGS = 2.0, 8
# A masked logit is set this far below the minimum logit, which gives it a probability under 1e-13.
_MASK_OFFSET = 30.0


def combine_logits(inputs: Tensor, weights: Tensor, masked: Tensor | None = None) -> Tensor:
    """Return the `(batch, classes)` weighted sum of the `(batch, inputs, classes)` logits `inputs`.

    The sum of `weights` acts as an inverse temperature. The `(batch, classes)` mask `masked` excludes classes.
    """
    return apply_class_mask((inputs * weights.unsqueeze(1)).sum(1), masked)


def apply_class_mask(logits: Tensor, masked: Tensor | None) -> Tensor:
    """Return the `(batch, classes)` `logits` with the `masked` classes set far below the row minimum."""
    return logits if masked is None else torch.where(masked, logits.amin(1, keepdim=True) - _MASK_OFFSET, logits)


def average_tta_logits(logits: Tensor, tta_logits: Tensor, is_uncertain: Tensor) -> Tensor:
    """Average `logits` with the `(batch, transforms, classes)` `tta_logits` in the rows where `is_uncertain`."""
    return torch.where(is_uncertain[:, None], (logits + tta_logits.sum(1)) / (1 + tta_logits.shape[1]), logits)


def to_one_vs_rest_log_odds(log_probabilities: Tensor) -> Tensor:
    """Return `(batch, classes)` one-vs-rest log-odds, whose sigmoid is each class's probability."""
    # One minus the largest probability would round to zero, so that class uses the sum of the other probabilities.
    classes = torch.arange(log_probabilities.shape[1], device=log_probabilities.device)
    is_largest = classes == log_probabilities.argmax(1, keepdim=True)
    others = log_probabilities.masked_fill(is_largest, -torch.inf)
    return log_probabilities - torch.where(is_largest, others.logsumexp(1, keepdim=True), (-others.exp()).log1p())


@dataclass
class LogLoss:
    """The summed cross-entropy of the stacked logits. The attributes are the arguments of `fit_weights`."""

    inputs: Tensor
    target: Tensor
    sample_weights: Tensor
    masked: Tensor | None

    def _compute_chunk_derivatives(self, weights: Tensor, rows: slice) -> tuple[Tensor, Tensor, Tensor]:
        inputs, target, sample_weights = self.inputs[rows], self.target[rows], self.sample_weights[rows]
        masked = None if self.masked is None else self.masked[rows]
        log_probabilities = combine_logits(inputs, weights, masked).log_softmax(1)
        loss = (F.nll_loss(log_probabilities, target, reduction="none") * sample_weights).sum()
        # Clamping keeps denormal numbers, which are slow, out of the matmul.
        probabilities = log_probabilities.clamp_min(-_MASK_OFFSET).exp()[:, None]
        deviations = inputs - (inputs * probabilities).sum(2, keepdim=True)
        gradient = -(deviations.take_along_dim(target[:, None, None], 2)[:, :, 0] * sample_weights[:, None]).sum(0)
        scaled = deviations.mul_((probabilities * sample_weights[:, None, None]).sqrt_()).transpose(0, 1).flatten(1)
        return loss, gradient, scaled @ scaled.T

    def compute_derivatives(self, weights: Tensor) -> tuple[Tensor, ...]:
        """Return the loss, its gradient and its Hessian at the `(inputs,)` `weights`, in float64 on the CPU."""
        weights, chunk_size = weights.to(self.inputs), max(1, _ELEMENTS_PER_CHUNK // self.inputs.shape[1:].numel())
        starts = range(0, len(self.target), chunk_size)
        chunks = [self._compute_chunk_derivatives(weights, slice(start, start + chunk_size)) for start in starts]
        return tuple(torch.stack(chunk_values).cpu().double().sum(0) for chunk_values in zip(*chunks, strict=True))


class MultilabelLogLoss(LogLoss):
    """The multi-label `LogLoss`, for log-odds and a `(samples, num_labels)` target. Negative labels are ignored."""

    def _compute_chunk_derivatives(self, weights: Tensor, rows: slice) -> tuple[Tensor, Tensor, Tensor]:
        inputs, target = self.inputs[rows], self.target[rows]
        loss_weights, logits = self.sample_weights[rows, None] * (target >= 0), combine_logits(inputs, weights)
        probabilities = logits.clamp(-_MASK_OFFSET, _MASK_OFFSET).sigmoid()
        by_input = inputs.transpose(0, 1).flatten(1)
        gradient = by_input @ ((probabilities - target) * loss_weights).flatten()
        scaled = by_input * (probabilities * (1 - probabilities) * loss_weights).sqrt().flatten()
        return (compute_multilabel_losses(logits, target) * loss_weights).sum(), gradient, scaled @ scaled.T


def fit_weights(
    inputs: Tensor,
    target: Tensor,
    start: Tensor,
    sample_weights: Tensor | None = None,
    masked: Tensor | None = None,
    loss_class: type[LogLoss] = LogLoss,
) -> Tensor:
    """Fit positive stacking weights that minimize the cross-entropy, by Newton's method on their logarithms.

    A Gaussian prior centers the log weights on those of `start`. It regularizes the fit on a small validation set, and
    keeps the weights finite on one that is classified perfectly.

    Args:
        inputs: `(samples, inputs, classes)` logits.
        target: `(samples,)` class indices, or any other target that `loss_class` accepts.
        start: The `(inputs,)` initial weights.
        sample_weights: `(samples,)` sample weights. The default is 1.
        masked: `(samples, classes)` mask of the excluded classes.
        loss_class: The task's loss.
    """
    if len(target) == 0:
        return start
    sample_weights = inputs.new_ones(len(target)) if sample_weights is None else sample_weights
    log_loss = loss_class(inputs, target, sample_weights, masked)
    prior = start.cpu().double()

    def compute_objective(change: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        weights = prior * change.exp()
        loss, gradient, hessian = log_loss.compute_derivatives(weights)
        log_gradient = weights * gradient
        # Dropping the negative diagonal term keeps the Hessian positive definite, so every step descends.
        curvature = weights[:, None] * hessian * weights + (1 + log_gradient.clamp_min(0)).diag()
        return loss + change.square().sum() / 2, log_gradient + change, curvature

    change = torch.zeros_like(prior)
    objective, gradient, curvature = compute_objective(change)
    for _ in range(_MAX_STEPS):
        step = -torch.linalg.solve(curvature, gradient)
        # The loss is summed in float32, which cannot resolve a very small decrease on a large dataset.
        if not -gradient @ step > _TOLERANCE + 1e-6 * objective:
            return (prior * (change + step).exp()).to(start)
        step /= (step.abs().max() / _MAX_STEP_SIZE).clamp_min(1)
        for _ in range(_MAX_HALVINGS):
            if (trial := compute_objective(change + step))[0] < objective:
                break
            step /= 2
        else:
            break
        change, (objective, gradient, curvature) = change + step, trial
    return (prior * change.exp()).to(start)


def scale_to_effective_size(sample_weights: Tensor) -> Tensor:
    """Scale `sample_weights` to sum to Kish's effective sample size, which is small if a few weights dominate."""
    return sample_weights * sample_weights.sum() / sample_weights.square().sum()


def estimate_supported_fraction(gains: Tensor, critical_value: float, extra_variance: float = 0.0) -> float:
    """Return the positive-part James-Stein factor for a change with these `(samples,)` held-out gains.

    It is 0 until the summed gain is `critical_value` standard errors, and approaches 1 above that. `gains` include the
    sample weights. `extra_variance` is added to the variance of their sum, for outcomes that the samples may lack.

    Example:
        >>> estimate_supported_fraction(torch.ones(16), 2.0), estimate_supported_fraction(torch.ones(4), 2.0)
        (0.75, 0.0)
    """
    total, variance = float(gains.sum()), float(gains.square().sum()) + extra_variance
    return max(0.0, 1 - critical_value**2 * variance / total**2) if total > 0 else 0.0
