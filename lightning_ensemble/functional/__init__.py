"""Pure tensor functions with no dependency on Lightning."""

from lightning_ensemble.functional.combining import majority, spectral_bias, spectral_combination
from lightning_ensemble.functional.evaluation import ensemble_metrics
from lightning_ensemble.functional.filters import expert_scores, maximum_response, multiple_check, positive_indication
from lightning_ensemble.functional.spectral import (
    boundary_confidence,
    spectral_contributions,
    spectral_partition,
    spectral_scores,
    spectral_weights,
)

__all__ = [
    "boundary_confidence",
    "ensemble_metrics",
    "expert_scores",
    "majority",
    "maximum_response",
    "multiple_check",
    "positive_indication",
    "spectral_bias",
    "spectral_combination",
    "spectral_contributions",
    "spectral_partition",
    "spectral_scores",
    "spectral_weights",
]
