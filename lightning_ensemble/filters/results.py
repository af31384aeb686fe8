"""What a fit has measured and decided, apart from the weights: the content of summaries, logs and reports."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_ensemble.functional.class_weights import WeightOrigin
from lightning_ensemble.functional.labels import ClassMerger
from lightning_ensemble.serialization.schemas import define_schema
from lightning_ensemble.uncertainty.calibration import Calibration

# Relative to the median absolute deviation. Distinct samples differ by about 1.4, and rounding errors are far smaller.
_INLIER_SCORE_TOLERANCE = 0.2

# The stages of a fit, in order: the head's probes, the other sources, per-class scaling and test-time augmentation.
Stage = Literal["head", "sources", "scaling", "tta"]


@define_schema("base", "stages", "accuracy_by_probe_count")
@dataclass
class ValidationScores:
    """Out-of-fold metrics on validation data.

    Attributes:
        base: The base model's metrics.
        stages: The ensemble's metrics after each stage that was kept.
        accuracy_by_probe_count: The accuracy of the first probe, of the first two probes, and so on.
    """

    base: dict[str, float]
    stages: dict[Stage, dict[str, float]]
    accuracy_by_probe_count: list[float]

    @property
    def ensemble(self) -> dict[str, float]:
        """The metrics after the last stage."""
        return list(self.stages.values())[-1]


@define_schema("metrics", "sample_count", "sample_indices", "probabilities")
@dataclass(frozen=True)
class CrossFittedResults:
    """Predictions from stacking weights that were fitted without the predicted sample. The tensors are on the CPU.

    Attributes:
        metrics: The ensemble's metrics, and the base model's as `base_NAME`.
        sample_count: The number of labeled validation samples.
        sample_indices: `(rows,)` indices into those samples, for the first rows of the `Calibration`.
        probabilities: `(rows, classes)`, with any absent classes merged.
    """

    metrics: dict[str, float]
    sample_count: int
    sample_indices: Tensor
    probabilities: Tensor

    def get_logged_metrics(self) -> dict[str, float]:
        """Return the finite metrics, with the prefix `ensemble/val_`."""
        return {f"ensemble/val_{name}": value for name, value in self.metrics.items() if math.isfinite(value)}

    def matches_samples(self, calibration: Calibration, inlier_score: Tensor) -> bool:
        """Return whether the labeled samples with this `(samples,)` inlier score are the validation set."""
        if len(inlier_score) != self.sample_count:
            return False
        expected = calibration.inlier_score[: len(self.sample_indices)]
        difference = (inlier_score[self.sample_indices] - expected).abs().median()
        return bool(difference <= _INLIER_SCORE_TOLERANCE * (expected - expected.median()).abs().median())

    def get_probabilities(self, base_probabilities: Tensor, merger: ClassMerger | None) -> Tensor:
        """Return `(rows, classes)` probabilities, with a merged class split in proportion to `base_probabilities`."""
        if merger is None:
            return self.probabilities
        base_logits = base_probabilities.clamp_min(torch.finfo(torch.float32).tiny).log()
        return merger.split_merged_class(self.probabilities.log(), base_logits).exp()


@define_schema(
    "weight_origins",
    "needs_datamodule",
    "messages",
    "arguments",
    "validation",
    "calibration",
    "cross_fitted",
    "classes",
)
@dataclass
class FitResults:
    """The results for one classifier, on the CPU. `validation` and the next two are None without validation data.

    Attributes:
        weight_origins: The sources of the class weights.
        needs_datamodule: Whether a DataModule's batch-transfer hooks prepared the batches.
        messages: What was omitted, and why.
        arguments: The `class_weight` and `sources` that the user passed, as plain values.
        calibration: The source of the conformal thresholds, shared by the members of an Ensemble.
        cross_fitted: The out-of-fold predictions, also shared by the members.
        classes: The class names, if they are known.
    """

    weight_origins: tuple[WeightOrigin, ...] = ()
    needs_datamodule: bool = False
    messages: list[str] = field(default_factory=list)
    arguments: dict[str, Any] = field(default_factory=dict)
    validation: ValidationScores | None = None
    calibration: Calibration | None = None
    cross_fitted: CrossFittedResults | None = None
    classes: list[str] | None = None
