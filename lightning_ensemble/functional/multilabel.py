"""Multi-label targets, decision thresholds and per-label calibration. A label is 1, 0, or negative for unknown."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_ensemble.serialization.schemas import define_schema

# `sum` copies its input to a wider dtype, so a large target is processed in chunks.
_CELLS_PER_CHUNK = 2**22

# Log-odds within about this distance of a threshold count fractionally, which smooths a rare label's positive rate.
_BANDWIDTH = 0.25
_BISECTION_STEPS = 30
_PROBABILITY_MARGIN = 1e-7
# Bounds the run time, and still gives 10 positive samples for a label with a frequency of 0.1%.
_MAX_THRESHOLD_ROWS = 10_000

# The number of Newton steps, which suffices for convergence, and the maximum step of a bias and of a scale.
_NEWTON_STEPS, _MAX_STEP_SIZES = 8, (1.0, 0.25)
# The prior standard deviations of the shared bias and scale, and of one label's bias and scale around them.
_SHARED_STDS, _LABEL_STDS = (1.0, 0.3), (0.3, 0.1)
# The weight of the `_LABEL_STDS` prior, as a number of pseudo-labels.
_PSEUDO_LABELS = 2
# A positive minimum scale preserves each label's ranking of the samples.
_MIN_SCALE = 0.1


def get_chunk_size(num_labels: int) -> int:
    """Return the number of samples per chunk, for `num_labels` values per sample."""
    return max(1, _CELLS_PER_CHUNK // num_labels)


def count_labels(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `(num_labels,)` counts of ones and of zeros in the `(samples, num_labels)` `labels`."""
    chunks = labels.split(get_chunk_size(labels.shape[1]))
    positives, negatives = (torch.stack([(chunk == value).sum(0) for chunk in chunks]).sum(0) for value in (1, 0))
    return positives, negatives


def compute_prior_log_odds(labels: Tensor) -> Tensor:
    """Return the `(num_labels,)` log-odds of the `(samples, num_labels)` `labels`, with pseudo-counts of 0.5."""
    positives, negatives = count_labels(labels)
    return ((positives + 0.5) / (negatives + 0.5)).log()


def find_rarest_labels(labels: Tensor) -> Tensor:
    """Return the `(samples,)` index of each sample's rarest positive label, or the number of labels if it has none.

    Example:
        >>> find_rarest_labels(torch.tensor([[1, 0], [1, 1], [0, 0]]))
        tensor([0, 1, 2])
    """
    num_labels = labels.shape[1]
    order = F.pad(count_labels(labels)[0].argsort(stable=True), (0, 1), value=num_labels)
    # The appended column is 1 in every row, so `argmax` selects it only if no label is positive.
    first_positives = [
        F.pad((chunk[:, order[:-1]] == 1).byte(), (0, 1), value=1).argmax(1)
        for chunk in labels.split(get_chunk_size(num_labels))
    ]
    return order[torch.cat(first_positives)]


def compute_multilabel_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the elementwise binary cross-entropy, with 0 for unknown labels. All three shapes are the same."""
    targets = labels.to(logits.dtype, memory_format=torch.contiguous_format)
    return F.binary_cross_entropy_with_logits(
        logits, targets.clamp_min(0).expand_as(logits), (targets + 1).clamp_(0, 1), reduction="none"
    )


def to_two_classes(probabilities: Tensor) -> Tensor:
    """Reshape `(batch, ..., num_labels)` `probabilities` to `(batch * num_labels, ..., 2)`, one binary sample each."""
    positive_probabilities = probabilities.movedim(-1, 1).flatten(0, 1)
    return torch.stack([1 - positive_probabilities, positive_probabilities], -1)


def pack_bits(decisions: Tensor) -> Tensor:
    """Pack the `(..., num_labels)` boolean `decisions` into `(..., bytes)`, with 8 labels per byte."""
    bits = F.pad(decisions.byte(), (0, -decisions.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return (bits << torch.arange(8, dtype=torch.uint8, device=bits.device)).sum(-1, dtype=torch.uint8)


def unpack_bit(packed: Tensor, label_index: int) -> Tensor:
    """Return the `(...)` bits at `label_index` from `packed`, a result of `pack_bits`."""
    return (packed[..., label_index // 8] >> label_index % 8) & 1


def flip_random_labels(labels: Tensor, fraction: float, generator: torch.Generator) -> Tensor:
    """Flip one random label in a random `fraction` of the `(samples, num_labels)` rows, unless it is unknown."""
    rows = torch.randperm(len(labels), generator=generator)[: round(fraction * len(labels))]
    label_indices = torch.randint(labels.shape[1], rows.shape, generator=generator)
    original = labels[rows, label_indices]
    return labels.index_put((rows, label_indices), torch.where(original < 0, original, 1 - original))


def apply_thresholds(probabilities: Tensor, thresholds: Tensor | None) -> Tensor:
    """Return where `(..., num_labels)` probabilities are above the `(num_labels,)` thresholds, which default to 0.5."""
    return probabilities > (0.5 if thresholds is None else thresholds.to(probabilities.device))


def match_thresholds(probabilities: Tensor, base_probabilities: Tensor, pos_weight: Tensor | None = None) -> Tensor:
    """Return `(num_labels,)` thresholds that match each label's positive rate to the base model's at 0.5.

    At an equal rate, a better ranking improves precision, recall and accuracy together. No labels are needed.
    A threshold is at most a calibrated probability of 0.5, since accuracy, recall and F1 all decrease above that.
    The probabilities are `(samples, num_labels)`. Both include the logarithm of `pos_weight` in their log-odds.

    Example:
        >>> logits = torch.randn(100, 2, generator=torch.Generator().manual_seed(0))
        >>> match_thresholds((logits / 2 - 1).sigmoid(), logits.sigmoid()).logit().round(decimals=3)
        tensor([-1., -1.])
    """
    logits = probabilities[:_MAX_THRESHOLD_ROWS].cpu().double().logit(_PROBABILITY_MARGIN)
    base_logits = base_probabilities[:_MAX_THRESHOLD_ROWS].cpu().double().logit(_PROBABILITY_MARGIN)
    # With this scale, logits that are an affine function of the base model's give exactly its decisions.
    std, base_std = (values.std(0, correction=0) + 1e-6 for values in (logits, base_logits))
    bandwidth, base_rate = _BANDWIDTH * std / base_std, (base_logits / _BANDWIDTH).sigmoid().sum(0)
    upper = torch.zeros_like(base_rate) if pos_weight is None else pos_weight.to(base_rate).log().clamp_min(0)
    lower = torch.full_like(upper, _PROBABILITY_MARGIN).log()
    for _ in range(_BISECTION_STEPS):
        middle = (lower + upper) / 2
        is_too_low = ((logits - middle) / bandwidth).sigmoid_().sum(0) >= base_rate
        lower, upper = torch.where(is_too_low, middle, lower), torch.where(is_too_low, upper, middle)
    return upper.sigmoid().float()


@define_schema("scale", "bias")
class LabelScaling(NamedTuple):
    """A `(num_labels,)` scale and bias for `(batch, num_labels)` log-odds."""

    scale: Tensor
    bias: Tensor

    def __call__(self, logits: Tensor) -> Tensor:
        return logits * self.scale + self.bias


def _take_pooled_newton_step(
    values: Tensor, gradient: Tensor, curvature: Tensor, shared_std: float, label_std: float
) -> Tensor:
    """Return the `(num_labels,)` `values` after one Newton step under an empirical Bayes normal prior.

    The prior's mean and variance are estimated from all labels. `gradient` and `curvature` are the first and the
    negative second derivative of each label's log-likelihood.
    """
    weighted_estimate, variance = curvature * values + gradient, values.new_tensor(label_std**2)
    for _ in range(20):
        shrinkage = 1 / (1 + curvature * variance)
        mean = (shrinkage * weighted_estimate).sum() / ((shrinkage * curvature).sum() + shared_std**-2)
        posterior_mean = shrinkage * (variance * weighted_estimate + mean)
        sum_of_squares = ((posterior_mean - mean).square() + shrinkage * variance).sum()
        variance = (sum_of_squares + _PSEUDO_LABELS * label_std**2) / (len(values) + _PSEUDO_LABELS)
    return posterior_mean


def fit_label_scaling(logits: Tensor, labels: Tensor) -> LabelScaling:
    """Fit Platt scaling per label, with more shrinkage toward the shared parameters for labels with less data.

    Both arguments are `(samples, num_labels)`. A negative label is unknown.

    Example:
        >>> logits = torch.randn(20_000, 3, generator=torch.Generator().manual_seed(0))
        >>> labels = torch.bernoulli((2 * logits).sigmoid())
        >>> fit_label_scaling(logits, labels).scale.round()
        tensor([2., 2., 2.])
    """
    is_known, targets = (labels >= 0).to(logits.dtype), (labels == 1).to(logits.dtype)
    # Around this center, the scale and the bias are nearly decoupled, so they can be fitted alternately.
    initial_probabilities = logits.sigmoid()
    weights = initial_probabilities.mul_(1 - initial_probabilities).add_(1e-6)
    center = (weights * logits).sum(0) / weights.sum(0)
    centered, changes = logits - center, logits.new_zeros(2, logits.shape[1])
    for _ in range(_NEWTON_STEPS):
        for index, direction in enumerate((is_known, centered * is_known)):
            probabilities = torch.addcmul(center + changes[0], centered, 1 + changes[1]).sigmoid_()
            gradient = (targets - probabilities).mul_(direction).sum(0)
            curvature = probabilities.mul_(1 - probabilities).mul_(direction).mul_(direction).sum(0)
            estimate = _take_pooled_newton_step(
                changes[index], gradient, curvature, _SHARED_STDS[index], _LABEL_STDS[index]
            )
            changes[index] += (estimate - changes[index]).clamp(-_MAX_STEP_SIZES[index], _MAX_STEP_SIZES[index])
        changes[1].clamp_(min=_MIN_SCALE - 1)
    return LabelScaling(1 + changes[1], changes[0] - center * changes[1])
