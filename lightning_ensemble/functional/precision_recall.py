"""Precision-recall curves."""

from typing import NamedTuple

import torch
from torch import Tensor

# More points than a figure has pixels across.
_MAX_POINTS = 2000


class PrecisionRecallCurve(NamedTuple):
    """The `(points,)` recall and precision in descending order of threshold, and both at the operating point.

    `operating_precision` is NaN if no sample is predicted positive.
    """

    positive_count: int
    recall: Tensor
    precision: Tensor
    operating_recall: float
    operating_precision: float


def compute_precision_recall_curve(scores: Tensor, is_positive: Tensor, is_predicted: Tensor) -> PrecisionRecallCurve:
    """Compute the curve of `(samples,)` `scores`. The mask `is_predicted` gives the operating point."""
    sorted_scores, order = scores.sort(descending=True)
    predicted_counts = sorted_scores.unique_consecutive(return_counts=True)[1].cumsum(0)
    true_positives, positive_count = is_positive[order].cumsum(0)[predicted_counts - 1], int(is_positive.sum())
    recall, precision = true_positives / positive_count, true_positives / predicted_counts
    if len(recall) > _MAX_POINTS:
        # Keep the first and the last point of each recall level, since most points of a rare class share a few levels.
        levels = (recall * (_MAX_POINTS // 2 - 1)).floor()
        is_corner = (levels != levels.roll(1)) | (levels != levels.roll(-1))
        is_corner[torch.tensor([0, -1])] = True
        recall, precision = recall[is_corner], precision[is_corner]
    hits = (is_predicted & is_positive).sum()
    return PrecisionRecallCurve(
        positive_count, recall, precision, float(hits / positive_count), float(hits / is_predicted.sum())
    )
