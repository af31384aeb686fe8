"""Marks for slow tests, and for tests that expect one of the package's warnings, which are otherwise errors."""

import pytest

small_validation_set = pytest.mark.filterwarnings(
    "ignore:.*needs at least .* validation samples", "ignore:Classes with under .* validation samples"
)
unattainable_risk = pytest.mark.filterwarnings("ignore:No prediction is accepted, since")
no_calibration = pytest.mark.filterwarnings("ignore:The columns label_set, accepted, familiarity are empty")


def mark_slow(*values):
    """Return parameters that run only with `-m slow`."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]
