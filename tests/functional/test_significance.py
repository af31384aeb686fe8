"""The paired test and its interval, against independent references."""

import math
import random

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.stats import chi2, norm

from lightning_ensemble.functional.significance import compare_accuracies, compare_balanced_accuracies
from lightning_ensemble.reporting.report import format_p_value, format_signed_points


def make_outcomes(*strata):
    """Return `was_correct`, `is_correct` and the labels, from each class's corrected, regressed and unchanged count."""
    cells = torch.arange(3 * len(strata)).repeat_interleave(torch.tensor(strata).flatten())
    return cells % 3 != 0, cells % 3 != 1, cells // 3


def compute_tango_statistic(gains, losses, size, change):
    """Tango's closed form for one stratum."""
    linear = -gains - losses + (2 * size - gains + losses) * change
    loss_rate = (math.sqrt(linear**2 + 8 * size * losses * change * (1 - change)) - linear) / (4 * size)
    return (gains - losses - size * change) / math.sqrt(size * (2 * loss_rate + change * (1 - change)))


@pytest.mark.parametrize("counts", [(12, 3, 100), (400, 460, 100_000), (5, 5, 0), (0, 7, 30), (0, 0, 50)])
def test_accuracies_match_tangos_closed_form(counts):
    gains, losses, _ = counts
    result = compare_accuracies(*make_outcomes(counts)[:2])
    assert result.p_value == pytest.approx(chi2.sf((gains - losses) ** 2 / max(gains + losses, 1), 1))
    statistics = [compute_tango_statistic(gains, losses, sum(counts), bound) for bound in (result.low, result.high)]
    assert statistics == pytest.approx(norm.ppf([0.975, 0.025]), rel=1e-5)


def test_balanced_accuracies_match_a_numerically_constrained_likelihood():
    counts = np.array([(9, 2, 20), (4, 11, 200), (3, 1, 6)])

    def compute_pearson_statistic(change):
        constraints = [
            {"type": "eq", "fun": lambda rates: rates.reshape(3, 3).sum(1) - 1},
            {"type": "eq", "fun": lambda rates: (rates[0::3] - rates[1::3]).mean() - change},
        ]
        rates = minimize(
            lambda rates: -(counts.ravel() @ np.log(rates)) / counts.sum(),
            np.full(9, 1 / 3),
            bounds=[(1e-6, 1)] * 9,
            constraints=constraints,
            tol=1e-13,
        ).x
        expected = rates.reshape(3, 3) * counts.sum(1, keepdims=True)
        return ((counts - expected) ** 2 / expected).sum()

    result = compare_balanced_accuracies(*make_outcomes(*counts.tolist()))
    assert result.p_value == pytest.approx(chi2.sf(compute_pearson_statistic(0), 1), rel=1e-3)
    for bound in (result.low, result.high):
        assert compute_pearson_statistic(bound) == pytest.approx(chi2.ppf(0.95, 1), rel=1e-3)


def test_the_displayed_p_value_and_interval_agree():
    generator = random.Random(0)
    cases = [[(5, 0, 0)], [(0, 5, 0)], [(1, 0, 0), (0, 1, 0)], [(4, 0, 100_000)], [(3, 0, 100_000)], [(0, 0, 1)]]
    for _ in range(40):
        sizes = generator.choices([1, 10, 3000], k=generator.choice([1, 1, 2, 5]))
        cases.append([(generator.randrange(12), generator.randrange(5), size) for size in sizes])
    outcomes = set()
    for strata in cases:
        result = compare_balanced_accuracies(*make_outcomes(*strata))
        assert -1 <= result.low <= result.change <= result.high <= 1
        low, high = (float(format_signed_points(bound)) for bound in (result.low, result.high))
        relation, p_value = format_p_value(result.p_value).split()
        assert result.is_significant == (low > 0 or high < 0) == (relation == "<" or float(p_value) < 0.05)
        outcomes.add(result.is_significant)
    assert outcomes == {False, True}
    assert (format_p_value(0.04996), format_signed_points(0.00003)) == ("< 0.05", "+0.003")
