"""Decision thresholds and class scores that maximize a metric or guarantee a recall.

A metric's optimal rule follows from calibrated probabilities without labels, and that plug-in estimate has a low
variance. The labels only correct it, with more weight for a class that has more samples.
"""

from typing import Literal

import torch
from torch import Tensor

from lightning_ensemble.functional.conformal import compute_coverage_thresholds

type Metric = Literal["f1", "balanced_accuracy", "accuracy"]

# The prior standard deviations of a class's calibration error in log-odds: near a threshold, and over all samples.
_LOCAL_BIAS_STD, _GLOBAL_BIAS_STD = 0.6, 0.3
# The calibration error at a threshold is estimated from the samples within about this distance, in log-odds.
_BANDWIDTH = 1.5
# A class's counts are estimated equally from its labels and its probabilities when it has this many samples.
_PSEUDO_SAMPLES = 100
# Added to each class's size among more than two, which shrinks the scores of small classes toward their probabilities.
_SIZE_PSEUDO_COUNT, _F1_PSEUDO_COUNT = 1, 10
_ITERATIONS = 30
# Tolerances, so that a sample at a threshold passes even if another batch size or runtime rounds it differently: on
# the odds, on a float32 near 1, and on a probability that has underflowed.
_ODDS_ROUNDING, _RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING = 1e-4, 5e-7, 1e-30


def _shrink_targets(targets: Tensor, probabilities: Tensor) -> Tensor:
    """Interpolate the binary `(samples, columns)` `targets` toward `probabilities`, most in a column with few ones."""
    counts = targets.sum(0)
    return probabilities.lerp(targets, counts / (counts + _PSEUDO_SAMPLES))


def _compute_bias_step(residuals: Tensor, curvatures: Tensor, bias: Tensor, prior_std: float) -> Tensor:
    """Return a bounded Newton step for the `(columns,)` `bias`, from `(samples, columns)` log-likelihood terms."""
    return ((residuals.sum(0) - bias / prior_std**2) / (curvatures.sum(0) + prior_std**-2)).clamp(-1, 1)


def tune_thresholds(log_odds: Tensor, labels: Tensor, metric: Metric) -> Tensor:
    """Return the `(columns,)` thresholds on `log_odds` that maximize each column's expected `metric`.

    Both tensors are `(samples, columns)`, and a label is 1, 0, or negative for unknown. The optimal threshold on a
    calibrated probability is 1/2 for accuracy, the class frequency for balanced accuracy, and half the achieved F1 for
    F1. Each iteration estimates that value, and the calibration error near the current threshold.

    Example:
        >>> log_odds = torch.randn(20_000, 1, generator=torch.Generator().manual_seed(0)) * 2
        >>> tune_thresholds(log_odds, torch.bernoulli((log_odds + 1).sigmoid()), "accuracy").round()
        tensor([-1.])
    """
    is_known, targets = (labels >= 0).to(log_odds.dtype), (labels == 1).to(log_odds.dtype)
    bias = log_odds.new_zeros(log_odds.shape[1])
    # F1 starts by predicting every sample, from where its threshold rises to the optimum.
    thresholds = torch.full_like(bias, -torch.inf if metric == "f1" else 0.0)
    for _ in range(_ITERATIONS):
        probabilities = (log_odds + bias).sigmoid() * is_known
        shrunk_targets = _shrink_targets(targets, probabilities)
        # With the pseudo-count, a column without samples keeps a threshold of 1/2.
        positive_count, optimum = shrunk_targets.sum(0) + 0.5, torch.full_like(bias, 0.5)
        if metric == "balanced_accuracy":
            optimum = positive_count / (is_known.sum(0) + 1)
        elif metric == "f1":
            is_predicted = (log_odds > thresholds) * is_known
            optimum = ((shrunk_targets * is_predicted).sum(0) + 0.25) / (is_predicted.sum(0) + positive_count)
        kernel = (-0.5 * ((log_odds + bias - optimum.logit()) / _BANDWIDTH).square()).exp()
        residuals, curvatures = kernel * (targets - probabilities), kernel * probabilities * (1 - probabilities)
        bias = bias + _compute_bias_step(residuals, curvatures, bias, _LOCAL_BIAS_STD) / 2
        thresholds = optimum.logit() - bias
    return thresholds


def fit_class_bias(probabilities: Tensor, targets: Tensor) -> Tensor:
    """Return the `(classes,)` shrunk logit offsets that calibrate `probabilities` to the one-hot `targets`."""
    bias = probabilities.new_zeros(probabilities.shape[1])
    for _ in range(_ITERATIONS):
        corrected = reweight_classes(probabilities, bias.exp())
        # The step is halved, since the softmax couples the classes.
        bias = bias + _compute_bias_step(targets - corrected, corrected * (1 - corrected), bias, _GLOBAL_BIAS_STD) / 2
    return bias


def reweight_classes(probabilities: Tensor, weights: Tensor) -> Tensor:
    """Multiply `(batch, classes)` `probabilities` by the `(classes,)` `weights`, and normalize each row."""
    weighted = probabilities * weights
    return weighted / weighted.sum(1, keepdim=True)


def tune_class_scores(probabilities: Tensor, targets: Tensor, metric: Metric) -> tuple[Tensor, Tensor]:
    """Return the `(classes,)` scale and offset for which `argmax(probabilities * scale - offset)` maximizes `metric`.

    `probabilities` are calibrated and `targets` are one-hot, both `(samples, classes)`. F1 is the macro average. A
    class with no sample is treated as the smallest class that has one, so that an unused output gains no advantage.
    """
    scale, offset = torch.ones_like(probabilities[0]), torch.zeros_like(probabilities[0])
    if metric == "accuracy":
        return scale, offset
    shrunk_targets, counts = _shrink_targets(targets, probabilities), targets.sum(0)
    class_sizes = shrunk_targets.sum(0)
    smallest_class = class_sizes.masked_fill(counts == 0, torch.inf).argmin()
    sources = torch.where(class_sizes < class_sizes[smallest_class], smallest_class, torch.arange(len(counts)))
    if metric == "balanced_accuracy":
        return class_sizes.max() / (class_sizes[sources] + _SIZE_PSEUDO_COUNT), offset
    # Predicting a class for one more sample changes its F1 by (2 * probability - F1) / (predicted + true samples).
    true_positives, predicted_counts = torch.zeros_like(scale), torch.zeros_like(scale)
    for iteration in range(_ITERATIONS):
        predicted = (probabilities * scale - offset).argmax(1)
        hits = torch.zeros_like(scale).index_add(0, predicted, shrunk_targets.gather(1, predicted[:, None])[:, 0])
        # Averaging over the iterations prevents oscillation.
        true_positives = true_positives.lerp(hits, 2 / (iteration + 2))
        predicted_counts = predicted_counts.lerp(predicted.bincount(minlength=len(scale)).to(hits), 2 / (iteration + 2))
        totals = predicted_counts + class_sizes
        mean_half_f1 = (true_positives / totals.clamp_min(1e-6))[counts > 0].mean()
        totals = totals[sources] + _F1_PSEUDO_COUNT
        scale = totals.max() / totals
        offset = scale * (true_positives[sources] + _F1_PSEUDO_COUNT * mean_half_f1) / totals
    return scale, offset


def compute_recall_threshold(positive_scores: Tensor, recall: float) -> float:
    """Return the highest threshold that the score of a new positive sample exceeds with probability `recall`.

    `positive_scores` are the `(samples,)` probabilities of exchangeable positive samples. The threshold is just below a
    score, so that ties pass. It is `-inf` if there are too few samples.

    Example:
        >>> round(compute_recall_threshold(torch.arange(1, 20) / 20, recall=0.9), 3)
        0.1
    """
    groups = torch.zeros(len(positive_scores), dtype=torch.long)
    score = float(compute_coverage_thresholds(positive_scores, groups, 1, recall))
    if score < 0:
        return -torch.inf
    return score * (1 - _ODDS_ROUNDING * max(0, 1 - score) - _RELATIVE_ROUNDING) - _ABSOLUTE_ROUNDING


def lower_recall_threshold(threshold: float, default: float, scores: Tensor, labels: Tensor) -> float:
    """Lower `threshold` toward `default` as far as it adds no false positive among the `(samples,)` `scores`.

    Without this, a model that separates the classes would miss positive samples and gain no precision.

    Example:
        >>> lower_recall_threshold(0.9, 0.5, torch.tensor([0.1, 0.8, 0.95]), torch.tensor([0, 1, 1]))
        0.5
    """
    if threshold <= default:
        return threshold
    negative_scores = scores[(labels == 0) & (scores > default) & (scores <= threshold)]
    if not len(negative_scores):
        return default
    positive_scores = scores[(labels == 1) & (scores > negative_scores.max()) & (scores <= threshold)]
    return float(positive_scores.min() + negative_scores.max()) / 2 if len(positive_scores) else threshold
