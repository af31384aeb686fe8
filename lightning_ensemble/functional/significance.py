"""Tango's score test for two classifiers on the same samples, and the confidence interval that inverts it.

Accuracy has one stratum, and balanced accuracy one per class. The change is the mean of the strata's changes. Under a
hypothesized change, the likelihood is maximized with one Lagrange multiplier, in which each result is a root.
"""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# One count per stratum. NumPy has less overhead than PyTorch on such small arrays.
type Counts = NDArray[np.float64]

SIGNIFICANCE_LEVEL = 0.05

_CRITICAL_CHI_SQUARE = NormalDist().inv_cdf(1 - SIGNIFICANCE_LEVEL / 2) ** 2
_BISECTION_STEPS = 60
# No root's multiplier exceeds about five times the sample count.
_MAX_MULTIPLIER_PER_SAMPLE = 10


class PairedComparison(NamedTuple):
    """The difference between a second classifier and a first on the same samples.

    Attributes:
        corrected: The number of samples that only the second classifies correctly.
        regressed: The number of samples that only the first classifies correctly.
        change: The second's accuracy minus the first's.
        low: The lower bound of a 95% confidence interval for `change`.
        high: The upper bound of that interval.
        p_value: The two-sided p-value under the null hypothesis of equal accuracy.
    """

    corrected: int
    regressed: int
    change: float
    low: float
    high: float
    p_value: float

    @property
    def is_significant(self) -> bool:
        """Whether `p_value` is below `SIGNIFICANCE_LEVEL`. Exactly then, the interval excludes zero."""
        return self.p_value < SIGNIFICANCE_LEVEL


def _compute_constrained_change(gains: Counts, losses: Counts, sizes: Counts, multiplier: float) -> float:
    """Return the mean change that maximizes the log-likelihood minus `multiplier` times each stratum's change.

    A stratum's probabilities of a gain, a loss and neither are its counts over `x + multiplier`, `x - multiplier` and
    `x`. They sum to one at the largest root `x` of a cubic, which the trigonometric formula gives.
    """
    linear, constant = multiplier * (gains - losses - multiplier), (sizes - gains - losses) * multiplier**2
    radius = np.sqrt(sizes**2 / 9 - linear / 3)
    cosine = (sizes**3 / 27 - sizes * linear / 6 - constant / 2) / radius**3
    root = sizes / 3 + 2 * radius * np.cos(np.arccos(cosine.clip(-1, 1)) / 3)
    return float((sizes - root).mean()) / multiplier


def _find_multiplier(is_past_root: Callable[[float], bool], sizes: Counts) -> float:
    low, high = 0.0, _MAX_MULTIPLIER_PER_SAMPLE * float(sizes.sum())
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        low, high = (low, middle) if is_past_root(middle) else (middle, high)
    return high


def _compute_lower_bound(gains: Counts, losses: Counts, sizes: Counts) -> float:
    change = float(((gains - losses) / sizes).mean())

    def is_rejected(multiplier: float) -> bool:
        distance = change - _compute_constrained_change(gains, losses, sizes, multiplier)
        return len(sizes) * multiplier * distance > _CRITICAL_CHI_SQUARE

    return min(change, max(-1, _compute_constrained_change(gains, losses, sizes, _find_multiplier(is_rejected, sizes))))


def compare_balanced_accuracies(was_correct: Tensor, is_correct: Tensor, labels: Tensor) -> PairedComparison:
    """Compare balanced accuracies, which weight all classes of `labels` equally, by the stratified score test."""
    counts = labels.bincount()
    gains, losses, sizes = (
        selected_labels.bincount(minlength=len(counts))[counts > 0].cpu().double().numpy()
        for selected_labels in (labels[is_correct & ~was_correct], labels[was_correct & ~is_correct], labels)
    )
    change = float(((gains - losses) / sizes).mean())
    larger, smaller = (gains, losses) if change > 0 else (losses, gains)
    null_multiplier = _find_multiplier(
        lambda multiplier: _compute_constrained_change(larger, smaller, sizes, multiplier) <= 0, sizes
    )
    p_value = math.erfc(math.sqrt(len(sizes) * null_multiplier * abs(change) / 2))
    low, high = _compute_lower_bound(gains, losses, sizes), -_compute_lower_bound(losses, gains, sizes)
    return PairedComparison(int(gains.sum()), int(losses.sum()), change, low, high, p_value)


def compare_accuracies(was_correct: Tensor, is_correct: Tensor) -> PairedComparison:
    """Compare accuracies by Tango's score test, whose p-value is that of McNemar's chi-square test.

    `was_correct` and `is_correct` are `(samples,)` masks of the first and the second classifier's correct predictions.

    Example:
        >>> was_correct = torch.tensor([False] * 6 + [True] * 4)
        >>> round(compare_accuracies(was_correct, torch.ones(10, dtype=torch.bool)).p_value, 4)
        0.0143
    """
    return compare_balanced_accuracies(was_correct, is_correct, torch.zeros_like(is_correct, dtype=torch.long))
