"""Conversion of probabilities to conformal sets and acceptance decisions at fixed thresholds."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from lightning_ensemble.tasks import Task

# A sample whose inlier score is below this quantile of the validation samples is never accepted.
MIN_FAMILIARITY = 0.01
# Enough to resolve half a percent, and few enough to compare a batch with all of them at once.
_MAX_KNOTS = 200


class Prediction(NamedTuple):
    """The result of `FilterPredictor.predict` for a batch.

    Attributes:
        probabilities: `(batch, classes)`, equal to the result of calling the predictor.
        label: `(batch,)`: the class that the decision rule chooses, which by default is the most likely. For a
            multi-label model, `(batch, num_labels)` bool: the labels whose probability is above their threshold.
        label_set: `(batch, classes)` bool: the conformal prediction set. It contains the true class for the requested
            fraction (`coverage`) of samples or, for a multi-label model, that fraction of the true labels. It always
            contains what `label` predicts.
        accepted: `(batch,)` bool: where `label` can be used without review. At most the requested fraction (`risk`) of
            these are incorrect, in any label.
        familiarity: `(batch,)`, between 0 and 1: approximately the fraction of validation samples that are more
            out-of-distribution than this one.
    """

    probabilities: Tensor
    label: Tensor
    label_set: Tensor
    accepted: Tensor
    familiarity: Tensor


class SmoothCDF(NamedTuple):
    """A strictly increasing, piecewise linear CDF through the ascending scores `knots` and their `quantiles`.

    The tails never reach 0 or 1. They decay on a scale of 1, so the scores should be standardized.
    """

    knots: Tensor
    quantiles: Tensor

    @classmethod
    def from_scores(cls, reference: Tensor) -> Self:
        """Fit the CDF to the `(samples,)` scores in `reference`."""
        scores, counts = reference.unique(return_counts=True)
        # Tied scores get their mean rank.
        quantiles = (counts.cumsum(0) - (counts - 1) / 2) / (len(reference) + 1)
        indices = torch.linspace(0, len(scores) - 1, min(len(scores), _MAX_KNOTS)).round().long()
        return cls(scores[indices], quantiles[indices])

    def __call__(self, scores: Tensor) -> Tensor:
        """Return the `(batch,)` quantiles of the `(batch,)` `scores`. It avoids `searchsorted`, which ONNX lacks."""
        knots, quantiles = self.knots.to(scores.device), self.quantiles.to(scores.device)
        segment_fractions = ((scores[:, None] - knots[:-1]) / (knots[1:] - knots[:-1])).clamp(0, 1)
        below, above = (knots[0] - scores).clamp_min(0), (scores - knots[-1]).clamp_min(0)
        interpolated = (segment_fractions * (quantiles[1:] - quantiles[:-1])).sum(1)
        return quantiles[0] / (1 + below) + interpolated + (1 - quantiles[-1]) * (1 - 1 / (1 + above))


class ConformalThresholds(NamedTuple):
    """The conformal thresholds for one coverage and one risk.

    Attributes:
        min_probability: `(classes,)`: the probability that a class needs to be in the set, unless it is predicted.
        max_error_score: The limit on `task.compute_error_scores` for an accepted sample.
        inlier_cdf: Maps inlier score to familiarity.
    """

    min_probability: Tensor
    max_error_score: float
    inlier_cdf: SmoothCDF
    task: Task

    def __call__(self, probabilities: Tensor, inlier_score: Tensor) -> Prediction:
        """Return the `Prediction` for `(batch, classes)` `probabilities` and `(batch,)` in-distribution scores."""
        familiarity = self.inlier_cdf(inlier_score.float()).nan_to_num(0)
        label = self.task.predict_labels(probabilities)
        label_set = (probabilities >= self.min_probability.to(probabilities.device)) | self.task.to_indicators(label)
        is_confident = self.task.compute_error_scores(probabilities) <= self.max_error_score
        return Prediction(probabilities, label, label_set, is_confident & (familiarity >= MIN_FAMILIARITY), familiarity)
