"""Combination of member outputs into one prediction. Members are the second-to-last dimension, and classes the last."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_ensemble.functional.numerics import minimize_sum

# Scores are clamped to this minimum, so that their logarithms are finite.
_MIN_SCORE = 1e-12
# 16 MiB of probabilities at a time, which bounds the memory of the temporary tensors.
_ELEMENTS_PER_CHUNK = 2**22


def majority(probabilities: Tensor) -> Tensor:
    """Combine members by majority vote.

    The mean probability counts as one additional vote, which breaks ties and never overrides a majority.

    Args:
        probabilities: `(..., members, classes)`.

    Returns:
        The fraction of the votes for each class, `(..., classes)`.

    Example:
        >>> majority(torch.tensor([[0.6, 0.4], [0.6, 0.4], [0.0, 1.0]]))
        tensor([0.6000, 0.4000])
    """
    num_members, num_classes = probabilities.shape[-2:]
    votes = probabilities.max(-1, keepdim=True).indices == torch.arange(num_classes, device=probabilities.device)
    return (votes.sum(-2) + probabilities.mean(-2)) / (num_members + 1)


def _compute_weighted_logits(probabilities: Tensor, weights: Tensor) -> Tensor:
    weight_norm = weights.abs().sum(-1, keepdim=True)
    normalized_weights = torch.where(weight_norm > 0, weights / weight_norm, 1 / weights.shape[-1])
    # A member with a negative weight contributes `1 - probabilities`, so that scores stay positive.
    rejection = normalized_weights.clamp_max(0).sum(-1, keepdim=True)
    return ((probabilities * normalized_weights[..., None]).sum(-2) - rejection).clamp_min(_MIN_SCORE).log()


def spectral_combination(probabilities: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    """Combine members by a weighted mean of their probabilities, with a bias for each class.

    Args:
        probabilities: `(batch, members, classes)`.
        weights: `(members,)`, from `spectral_weights`.
        bias: `(classes,)`, from `spectral_bias`. It is added to the logarithm of the mean.

    Returns:
        `(batch, classes)` probabilities.
    """
    return (_compute_weighted_logits(probabilities, weights) + bias).softmax(-1)


def spectral_bias(probabilities: Tensor, target: Tensor, weights: Tensor) -> Tensor:
    """Fit the bias that minimizes the log loss of `spectral_combination`, under a unit Gaussian prior.

    Args:
        probabilities: `(samples, members, classes)`.
        target: `(samples,)` class indices.
        weights: `(members,)`, from `spectral_weights`.

    Returns:
        The `(classes,)` bias.
    """
    chunk_size = max(1, _ELEMENTS_PER_CHUNK // probabilities[0].numel())
    with torch.inference_mode(False):
        chunks = [_compute_weighted_logits(chunk, weights).clone() for chunk in probabilities.split(chunk_size)]
        labels = target.clone().split(chunk_size)

    def iterate_loss_terms(bias: Tensor) -> Iterator[Tensor]:
        yield bias.square().sum() / (2 * len(target))
        for logits, chunk_labels in zip(chunks, labels, strict=True):
            yield F.cross_entropy(logits + bias, chunk_labels, reduction="sum") / len(target)

    return minimize_sum(iterate_loss_terms, chunks[0].new_zeros(probabilities.shape[-1]))
