"""Conformal thresholds with guarantees for new samples, computed from the scores of exchangeable samples."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

DEFAULT_COVERAGE, DEFAULT_RISK = 0.95, 0.01
# Rates such as 0.95 are inexact in binary. This tolerance prevents off-by-one errors in counts derived from them.
_ROUNDING = 1e-9
# Per-class thresholds are noisy. These limits keep them from enlarging the label sets on balanced data.
_SIGNIFICANCE_LEVEL, _MAX_CLASS_SHORTFALL = 0.01, 0.05
# The lowest of 5 scores covers 5 in 6 new samples.
_MIN_CLASS_SAMPLES = 5


def get_min_sample_count(rate: float) -> int:
    """Return the minimum sample count that can guarantee a failure rate of at most `rate`.

    A new sample has the worst of n + 1 scores with probability 1 / (n + 1), so n samples cannot guarantee a lower rate.

    Example:
        >>> get_min_sample_count(0.01)
        99
    """
    return math.ceil(1 / rate - _ROUNDING) - 1


def compute_coverage_thresholds(scores: Tensor, groups: Tensor, group_count: int, coverage: float) -> Tensor:
    """Return split conformal thresholds: a new score reaches its group's threshold with probability `coverage`.

    `scores` and `groups` are `(samples,)`, and the result is `(group_count,)`. A group with too few samples gets
    `-inf`, which every score reaches.

    Example:
        >>> compute_coverage_thresholds(torch.arange(19.0), torch.zeros(19, dtype=torch.long), 2, coverage=0.9)
        tensor([1., -inf])
    """
    sorted_scores, order = scores.sort()
    sorted_scores = sorted_scores[groups[order].argsort(stable=True)]
    group_sizes = groups.bincount(minlength=group_count)
    ranks = ((group_sizes + 1).double() * (1 - coverage) + _ROUNDING).long().minimum(group_sizes)
    # With one padding element in front, rank 1 of a group directly follows the samples of the preceding groups.
    return torch.where(ranks > 0, F.pad(sorted_scores, (1, 0))[group_sizes.cumsum(0) - group_sizes + ranks], -torch.inf)


def lower_undercovered_thresholds(
    threshold: Tensor, scores: Tensor, labels: Tensor, class_count: int, coverage: float
) -> Tensor:
    """Return `(class_count,)` copies of the marginal `threshold`, lowered for rare and undercovered classes.

    A rare class has under half the mean number of samples. An undercovered one is missed significantly more often than
    5 points below `coverage` would allow. Either may then miss twice as often as `coverage` allows, but at most 5
    points more often. With too few samples for that rate, its threshold is its lowest score.

    Example:
        >>> scores = torch.arange(200.0)
        >>> lower_undercovered_thresholds(torch.tensor([9.0]), scores, (scores < 8).long(), 2, coverage=0.95)
        tensor([9., 0.])
    """
    sample_counts = labels.bincount(minlength=class_count)
    miss_counts = labels[scores < threshold].bincount(minlength=class_count)
    allowed_misses = sample_counts.double() * (1 - coverage + _MAX_CLASS_SHORTFALL)
    # The Poisson probability of at least that many misses.
    p_values = torch.special.gammainc(miss_counts.double(), allowed_misses)
    is_rare = 2 * sample_counts * (sample_counts > 0).sum() < len(labels)
    is_lowered = (is_rare | (p_values < _SIGNIFICANCE_LEVEL)) & (sample_counts >= _MIN_CLASS_SAMPLES)
    class_coverage = max(2 * coverage - 1, coverage - _MAX_CLASS_SHORTFALL)
    lowest_scores = scores.new_full((class_count,), torch.inf).scatter_reduce(0, labels, scores, "amin")
    lowered_thresholds = compute_coverage_thresholds(scores, labels, class_count, class_coverage).maximum(lowest_scores)
    return torch.where(is_lowered, lowered_thresholds.minimum(threshold), threshold)


def compute_error_probability(probabilities: Tensor, predicted: Tensor | None = None) -> Tensor:
    """Return one minus the probability of each `(batch,)` `predicted` class, which defaults to the most likely.

    It is the sum of the other `(batch, classes)` `probabilities`, which does not round to 0.
    """
    predicted = probabilities.argmax(1) if predicted is None else predicted
    classes = torch.arange(probabilities.shape[1], device=probabilities.device)
    return probabilities.masked_fill(classes == predicted[:, None], 0).sum(1)


def accumulate_errors(error_scores: Tensor, is_incorrect: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the sorted unique `error_scores`, and the cumulative sample and error counts at each."""
    sorted_scores, order = error_scores.sort()
    thresholds, counts = sorted_scores.unique_consecutive(return_counts=True)
    accepted_counts = counts.cumsum(0)
    return thresholds, accepted_counts, is_incorrect[order].cumsum(0)[accepted_counts - 1]


def compute_acceptance_threshold(error_scores: Tensor, is_incorrect: Tensor, risk: float) -> float:
    """Return the largest of `error_scores` at which the accepted samples' expected error rate is <= `risk`.

    The error rate includes one additional sample, which represents the new sample and is counted as an error. The
    result is `-inf` if no threshold qualifies.

    Example:
        >>> compute_acceptance_threshold(torch.arange(12.0), torch.arange(12) == 10, risk=0.1)
        9.0
    """
    thresholds, accepted_counts, error_counts = accumulate_errors(error_scores, is_incorrect)
    valid_thresholds = thresholds[error_counts + 1 <= risk * (accepted_counts + 1).double() + _ROUNDING]
    return float(valid_thresholds[-1]) if len(valid_thresholds) else -math.inf
