"""Estimation of the probability that each label is correct, from out-of-fold predictions.

The model has two noise sources. Class-conditional noise affects any sample, at a rate that depends only on its class.
Instance-dependent noise depends on the input, and so affects hard samples, as human annotation errors do.

The model can also explain the errors of overconfident networks as incorrect labels. An incorrect label is independent
of its neighbors' labels, so they match it only at the fitted noise rate. Under class overlap, they match it more often.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_ensemble.functional.out_of_fold import HeldOutLogits
from lightning_ensemble.utilities.seeding import make_generator

# Each class gets this many pseudo-counts, plus `num_classes`, distributed at the overall noise rate.
_PRIOR_SAMPLES = 20
# The prior mean of the logit scale. With well-separated classes the labels do not determine the scale, and the logits
# are underconfident.
_PRIOR_SCALE = 2.5
# The initial value of the logit scale, and its bounds.
_INITIAL_SCALE, _MIN_SCALE, _MAX_SCALE = 1.3, 0.05, 3.0
# A fixed count, since a convergence test would synchronize with the device at every iteration.
_EM_ITERATIONS = 100
# The noise model is fitted on a random sample of this size, which bounds its cost on a large set.
_MAX_EM_ROWS = 50_000

# Instance-dependent noise is indistinguishable from the networks' errors, so the labels do not determine these two.
# They were fitted on human-annotated images with known true classes: the odds ratio of instance-dependent to
# class-conditional noise, and the scale of the annotator's logits relative to the true-class logits.
_INSTANCE_NOISE_RATIO, _ANNOTATOR_SCALE = 4.5, 0.4
# Instance-dependent noise for a class pair scales with its class-conditional rate over the uniform rate, up to this.
_MAX_CONFUSION = 1.65
# The networks are less accurate on rare classes, so the odds are multiplied by this power of the inverse class size.
_RARITY_EXPONENT = 0.35
# The mean rank of an incorrect label among the incorrect classes, from least likely (0) to most likely (1): for uniform
# noise, with a margin, and for the human annotations.
_UNIFORM_RANK, _HUMAN_RANK = 0.53, 0.62
# At this many incorrect labels, the instance dependence is shrunk by half. A few may be the networks' own errors.
_PRIOR_ERROR_COUNT = 30
# The maximum log-odds bonus for labels of a class that is too small to learn, and the class size that halves it.
_SMALL_CLASS_BONUS, _SMALL_CLASS_SIZE = 6.0, 20
# With fewer distinct samples, a held-out sample's class has at most one in training, so its labels are never suspects.
MIN_CLASS_SIZE = 3
# The mean confidence, from 0 for chance to 1, that is needed to distinguish an incorrect label from a hard sample.
_MIN_CONFIDENCE = 0.62
# A log-likelihood difference, equal to a likelihood ratio of about 50.
_MIN_LOG_LIKELIHOOD_GAIN = 4.0

# The neighbor counts for the overlap test, and for the check that no neighbor has a remaining suspect's label.
_TEST_NEIGHBOR_COUNT, _NEIGHBOR_COUNT = 5, 10
# The limit on `_estimate_overlap`. Uniform label noise gives about 0, human annotations of CIFAR-10 give 0.10 to 0.18,
# and correct labels of overlapping grades give 0.25 to 0.55.
_MAX_OVERLAP = 0.22
# Heavy noise from one class to another also exceeds `_MAX_OVERLAP`, since the networks learn part of it. It is detected
# by this fraction of suspects in one-directional class pairs, together with this `LabelOdds.confidence`.
_MIN_DIRECTIONAL_FRACTION, _MIN_DIRECTIONAL_CONFIDENCE = 0.35, 0.72
# A pair is one-directional if its suspects outnumber the reverse pair's by this ratio and this many standard errors.
_DIRECTIONAL_RATIO, _DIRECTIONAL_Z_SCORE = 4, 3
# Two classes overlap if their cross-class neighbor count is this fraction of the within-class count.
_MAX_PAIR_MIXING = 0.3
# The predictions count as low-signal if overlap explains suspects that make up this fraction of the samples.
_LOW_SIGNAL_FRACTION = 0.05
# Neighbors are searched in a random sample of this size, so that the cost is linear in the number of suspects.
_MAX_REFERENCE_COUNT = 16_384
# 32 MiB of distances at a time.
_DISTANCES_PER_CHUNK = 2**23


class LabelOdds(NamedTuple):
    """The result of the noise model.

    Attributes:
        log_odds: `(samples,)`: the log-odds that each label is correct.
        alternative: `(samples,)`: the most likely other class.
        is_low_signal: Whether the predictions cannot distinguish an incorrect label from a hard sample. Positive
            log-odds then only rank the labels.
        transition_rate: `(samples,)`: the probability that a sample of class `alternative` gets this sample's label.
        confidence: The mean top probability, rescaled from 0 for chance to 1 for certainty.
    """

    log_odds: Tensor
    alternative: Tensor
    is_low_signal: bool
    transition_rate: Tensor
    confidence: float


class _NoiseModel(NamedTuple):
    """Class-conditional noise: the logit `scale`, the noise `rate`, and the flattened log P(label | true class).

    `log_likelihood` is the leave-one-out log-likelihood of the labels under that transition matrix.
    """

    scale: Tensor
    rate: Tensor
    log_matrix: Tensor
    log_likelihood: Tensor


def _fit_noise_model(cells: Tensor, logits: Tensor, num_classes: int) -> _NoiseModel:
    """Fit class-conditional noise by expectation-maximization on `(candidates, samples)` `logits`.

    `cells` holds each candidate's flat index in the transition matrix.
    """
    # Only the referenced cells are updated. With many classes, they are a small fraction of the matrix.
    used_cells, cell_indices = cells.unique(return_inverse=True)
    true_classes, is_diagonal = used_cells // num_classes, used_cells // num_classes == used_cells % num_classes
    scale, rate = logits.new_tensor(_INITIAL_SCALE), logits.new_tensor(0.05)
    log_transitions = torch.where(is_diagonal, 1 - rate, rate / (num_classes - 1)).log()
    # A small dataset cannot resolve a noise rate below 1 / samples.
    min_rate = min(max(1e-4, 1 / logits.shape[1]), 0.05)
    pseudo_count = num_classes + _PRIOR_SAMPLES
    for _ in range(_EM_ITERATIONS):
        prior = (logits * scale).softmax(0)
        posterior = (logits * scale + log_transitions[cell_indices]).softmax(0)
        # Not a weighted `bincount`, which CUDA cannot do deterministically.
        counts = posterior.new_zeros(len(used_cells)).scatter_add_(0, cell_indices.flatten(), posterior.flatten())
        totals = counts.new_full((num_classes,), pseudo_count).scatter_add_(0, true_classes, counts)
        # A class with few samples is shrunk toward the overall noise rate.
        rate = (1 - (counts * is_diagonal).sum() / counts.sum()).clamp(min_rate, 0.9)
        counts += pseudo_count * torch.where(is_diagonal, 1 - rate, rate / (num_classes - 1))
        log_transitions = (counts / totals[true_classes]).log()
        expected_logits = (prior * logits).sum(0)
        curvature = (prior * (logits - expected_logits).square()).sum() + 1
        gradient = ((posterior * logits).sum(0) - expected_logits).sum() - (scale - _PRIOR_SCALE)
        scale = (scale + (gradient / curvature).clamp(-0.25, 0.25)).clamp(_MIN_SCALE, _MAX_SCALE)
    prior_matrix = (pseudo_count * rate / (num_classes - 1) / totals)[:, None].repeat(1, num_classes)
    matrix = prior_matrix.diagonal_scatter(pseudo_count * (1 - rate) / totals).log().flatten()
    leave_one_out = (counts[cell_indices] - posterior) / (totals[true_classes][cell_indices] - posterior)
    log_likelihood = (prior * leave_one_out).sum(0).clamp_min(1e-30).log().sum()
    return _NoiseModel(scale, rate, matrix.index_copy(0, used_cells, log_transitions), log_likelihood)


def _measure_confidence(logits: Tensor, noise_model: _NoiseModel, num_classes: int) -> float:
    """Return the mean top probability of the calibrated `(candidates, samples)` logits: 0 is chance, and 1 certainty.

    Networks trained on few samples are confident even at chance accuracy, which resembles heavy label noise. So the
    scale of `noise_model` is used only if it explains the labels clearly better than temperature scaling alone.
    """
    scales = torch.logspace(-3, 0.5, 30).to(logits.device)
    noiseless_likelihood, best = torch.stack([(logits * scale).log_softmax(0)[0].sum() for scale in scales]).max(0)
    is_noisy = noise_model.log_likelihood > noiseless_likelihood + _MIN_LOG_LIKELIHOOD_GAIN
    scale = torch.where(is_noisy, noise_model.scale, scales[best])
    return float(((logits * scale).softmax(0).amax(0).mean() * num_classes - 1) / (num_classes - 1))


def _measure_instance_dependence(logits: Tensor, error_probabilities: Tensor, num_classes: int) -> Tensor:
    """Return, from 0 to 1, how strongly incorrect labels favor classes that the samples resemble.

    With two classes, the dependence is not identifiable.
    """
    error_count = error_probabilities.sum()
    shrinkage = error_count / (error_count + _PRIOR_ERROR_COUNT)
    if num_classes == 2:
        return shrinkage / 2
    ranks, candidate_count = (logits[:, 1:] > logits[:, :1]).sum(1), logits.shape[1] - 1
    # A label that ranks below all candidates is assigned the middle rank of the remaining classes.
    ranks = torch.where(ranks == candidate_count, (candidate_count + num_classes - 1) / 2, ranks)
    rank_sum = ((ranks - 1).clamp_min(0) * error_probabilities).sum()
    mean_rank = 1 - rank_sum / error_count.clamp_min(1e-6) / (num_classes - 2)
    return shrinkage * ((mean_rank - _UNIFORM_RANK) / (_HUMAN_RANK - _UNIFORM_RANK)).clamp(0, 1)


def compute_label_log_odds(
    held_out: HeldOutLogits, class_sizes: Tensor, is_distinct: Tensor | None = None
) -> LabelOdds:
    """Compute the log-odds that each label is correct, from the true-class probabilities that `held_out` predicts.

    `class_sizes` is `(classes,)`: the networks' training sample count per class. The `(samples,)` mask `is_distinct`
    selects one of each group of duplicates, so that a repeated label counts once.

    A noise transition matrix is fitted to the labels, so a label is flagged readily if its class confusion is frequent,
    and rarely if the labels are clean. Instance-dependent noise is added in proportion to the noise rate, to the extent
    that the errors resemble human annotation errors.
    """
    num_classes, sizes = len(class_sizes), class_sizes.clamp_min(1)[held_out.classes]
    cells = held_out.classes * num_classes + held_out.classes[:, :1]
    is_distinct = torch.ones_like(cells[:, 0], dtype=torch.bool) if is_distinct is None else is_distinct
    rows = torch.randperm(len(cells), generator=make_generator(2)).to(cells.device)
    rows = rows[is_distinct[rows]][:_MAX_EM_ROWS]
    sample_logits = held_out.logits[rows].T.contiguous()
    noise_model = _fit_noise_model(cells[rows].T.contiguous(), sample_logits, num_classes)
    logits, log_transitions, rate = held_out.logits * noise_model.scale, noise_model.log_matrix[cells], noise_model.rate

    error_probabilities = (1 - (logits + log_transitions).softmax(1)[:, 0]) * is_distinct
    instance_dependence = _measure_instance_dependence(logits, error_probabilities, num_classes)
    # The fit attributed instance-dependent noise to the networks' errors, which made the logits underconfident.
    logits = logits * (1 + instance_dependence * rate)
    # The annotator's distribution is flatter in the input-dependent term, but has the same class prior.
    annotator = (_ANNOTATOR_SCALE * logits + (1 - _ANNOTATOR_SCALE) * sizes.log()).softmax(1)[:, :1]
    uniform_transitions = torch.where(held_out.classes == held_out.classes[:, :1], 1 - rate, rate / (num_classes - 1))
    confusion = (log_transitions.exp() / uniform_transitions).clamp_max(_MAX_CONFUSION)
    instance_odds = _INSTANCE_NOISE_RATIO * instance_dependence * rate / (1 - rate)
    likelihood = log_transitions.exp() + instance_odds * confusion * annotator
    joint = logits + likelihood.log() - _RARITY_EXPONENT * sizes.log()

    bonus = _SMALL_CLASS_BONUS / (1 + (sizes[:, 0] / _SMALL_CLASS_SIZE) ** 2)
    log_odds = joint[:, 0] - joint[:, 1:].logsumexp(1) + bonus
    other_column = 1 + joint[:, 1:].argmax(1, keepdim=True)
    alternative = held_out.classes.gather(1, other_column)[:, 0]
    transition_rate = log_transitions.gather(1, other_column)[:, 0].exp()
    confidence = _measure_confidence(sample_logits, noise_model, num_classes)
    is_low_signal = confidence < _MIN_CONFIDENCE
    is_only_ranked = (sizes[:, 0] < MIN_CLASS_SIZE) | is_low_signal
    log_odds = torch.where(is_only_ranked, F.softplus(log_odds), log_odds)
    return LabelOdds(log_odds, alternative, is_low_signal, transition_rate, confidence)


def rerank_scores(log_odds: Tensor, support: Tensor) -> Tensor:
    """Permute `log_odds` within the suspects and within the other samples, also using the base model's probabilities.

    The order is by the mean of two standardized signals: `log_odds`, and the logit of `support`, the base model's
    probability for each label. The set of values and each sample's sign are preserved. All tensors are `(samples,)`.
    """
    signals = torch.stack([log_odds, support.logit(1e-6)])
    combined_signal = (signals / signals.std(1, correction=0, keepdim=True).clamp_min(1e-6)).sum(0)
    order = combined_signal.argsort(stable=True)
    order = order[(log_odds[order] >= 0).int().argsort(stable=True)]
    return torch.empty_like(log_odds).index_copy_(0, order, log_odds.sort().values)


class NeighborSearch(NamedTuple):
    """Finds the labels of a sample's nearest neighbors in one layer, excluding the sample and its duplicates.

    Attributes:
        features: `(samples, width)`.
        labels: `(samples,)` class indices, negative for no label. It may be longer than `features`.
        representatives: Like `labels`: the index of the first of each sample's duplicates, or its own index.
    """

    features: Tensor
    labels: Tensor
    representatives: Tensor

    def select_references(self) -> Tensor:
        """Return the indices of up to `_MAX_REFERENCE_COUNT` distinct labeled samples."""
        indices = torch.randperm(len(self.features), generator=make_generator(7)).to(self.labels.device)
        return indices[(self.labels[indices] >= 0) & (self.representatives[indices] == indices)][:_MAX_REFERENCE_COUNT]

    def find_labels(self, queries: Tensor) -> Tensor:
        """Return the `(queries, neighbors)` labels for the sample indices `queries`, nearest first."""
        references = self.select_references()
        points = self._get_features(references)
        half_squares, neighbor_count = points.square().sum(1) / 2, min(_NEIGHBOR_COUNT, len(references) - 1)
        labels = []
        for chunk in queries.split(_DISTANCES_PER_CHUNK // len(references)):
            distances = torch.addmm(half_squares, self._get_features(chunk), points.T, alpha=-1)
            distances.masked_fill_(self.representatives[chunk, None] == references, torch.inf)
            labels.append(self.labels[references[distances.topk(neighbor_count, largest=False).indices]])
        return torch.cat(labels)

    def _get_features(self, indices: Tensor) -> Tensor:
        return self.features[indices.to(self.features.device)].to(indices.device, torch.float32)


def _estimate_overlap(neighbor_labels: Tensor, labels: Tensor, suggested: Tensor, noise_rates: Tensor) -> float:
    """Return how often the suspects' neighbors have the observed `labels`, relative to the `suggested` ones.

    Both frequencies are in excess of `noise_rates`. One standard error is added, since few suspects give a noisy mean.
    """
    nearest = neighbor_labels[:, :_TEST_NEIGHBOR_COUNT]
    label_excess = (nearest == labels[:, None]).float().mean(1) - noise_rates
    suggested_excess = (nearest == suggested[:, None]).float().mean(1) - noise_rates
    standard_error = label_excess.std(correction=0) / math.sqrt(len(labels))
    return float((label_excess.mean() + standard_error) / suggested_excess.mean().clamp_min(1e-3))


def _is_directional_noise(odds: LabelOdds, labels: Tensor, num_classes: int) -> bool:
    """Return whether the suspects among the `(rows,)` `labels` are one-directional. Class overlap is symmetric."""
    is_suspect = odds.log_odds < 0
    observed, suggested = labels[is_suspect], odds.alternative[is_suspect]
    counts = (suggested * num_classes + observed).bincount(minlength=num_classes**2).view(num_classes, num_classes)
    forward, reverse = counts[suggested, observed], counts[observed, suggested]
    is_directional = forward > _DIRECTIONAL_RATIO * reverse
    is_directional &= forward - reverse > _DIRECTIONAL_Z_SCORE * (forward + reverse).sqrt()
    # A class that the networks have not learned is mostly suspects, and is never suggested.
    is_directional &= 2 * counts.sum(0)[observed] < labels.bincount()[observed]
    fraction = float(is_directional.float().mean())
    return fraction >= _MIN_DIRECTIONAL_FRACTION and odds.confidence >= _MIN_DIRECTIONAL_CONFIDENCE


def _measure_pair_mixing(search: NeighborSearch, num_classes: int) -> Tensor:
    """Return symmetric `(classes, classes)` values from 0 for separated classes to about 1 for identical ones."""
    references = search.select_references()
    pairs = search.labels[references, None] * num_classes + search.find_labels(references)[:, :_TEST_NEIGHBOR_COUNT]
    counts = pairs.flatten().bincount(minlength=num_classes**2).view(num_classes, num_classes)
    relative_counts = counts / counts.diagonal().clamp_min(1)[:, None]
    return (relative_counts + relative_counts.T) / 2


def discount_overlap(
    odds: LabelOdds, indices: Tensor, searches: Sequence[NeighborSearch], num_classes: int
) -> LabelOdds:
    """Return `odds` without the suspects that class overlap explains, or unchanged if the suspects show no overlap.

    Under overlap, a label remains a suspect only if no neighbor has it and its class is separated from the
    suggested one. All other log-odds become positive, and keep their order.

    `indices` is the sample index of each row of `odds`, and `searches` has one entry per layer. The layer with the
    least overlap is used, since a layer that has memorized the incorrect labels clusters their samples.
    """
    suspects = (odds.log_odds < 0).nonzero()[:, 0]
    if not len(suspects) or _is_directional_noise(odds, searches[0].labels[indices], num_classes):
        return odds
    labels, suggested = searches[0].labels[indices[suspects]], odds.alternative[suspects]
    by_layer = [search.find_labels(indices[suspects]) for search in searches]
    overlaps = [_estimate_overlap(nearest, labels, suggested, odds.transition_rate[suspects]) for nearest in by_layer]
    layer = overlaps.index(min(overlaps))
    if overlaps[layer] <= _MAX_OVERLAP:
        return odds
    is_separated = _measure_pair_mixing(searches[layer], num_classes)[labels, suggested] < _MAX_PAIR_MIXING
    confirmed = suspects[is_separated & (by_layer[layer] != labels[:, None]).all(1)]
    return odds._replace(
        log_odds=F.softplus(odds.log_odds).index_copy(0, confirmed, odds.log_odds[confirmed]),
        is_low_signal=len(suspects) - len(confirmed) >= _LOW_SIGNAL_FRACTION * len(indices),
    )
