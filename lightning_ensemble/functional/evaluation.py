"""Accuracy, calibration and diversity of an ensemble, from sums that are additive over batches."""

from itertools import pairwise

import torch
from torch import Tensor

# The standard bin count for the calibration error, so that values are comparable with published ones.
NUM_BINS = 15

# Real-valued sums are stored as fixed-point integers in this unit, so that casting a parent module cannot round them.
_UNIT = 2.0**-28
# Probabilities are clamped to this minimum, so that their logarithms are finite.
_MIN_PROBABILITY = 1e-30
# 2 MiB of probabilities, so that on a CPU a chunk can stay in the cache between the operations that read it.
_ELEMENTS_PER_CHUNK = 2**19
# Far below 2**24, up to which float32 represents integers exactly. It also bounds the temporary tensors.
_ROWS_PER_BLOCK = 2**14

Sums = dict[str, Tensor]


def add_sums(totals: Sums, sums: Sums) -> Sums:
    """Return `totals` plus `sums`. An empty `totals` stands for zeros."""
    return {name: totals[name] + value for name, value in sums.items()} if totals else sums


def _get_sum_shapes(num_members: int, num_classes: int, num_bins: int) -> dict[str, tuple[int, ...]]:
    return {
        "bin_count": (num_bins,),
        "bin_correct": (num_bins,),
        "bin_confidence": (num_bins,),
        "nll": (),
        "brier": (),
        "information": (),
        "any_correct": (),
        "correct_by_size": (num_members,),
        "both_correct": (num_members, num_members),
        "same_vote": (num_members, num_members),
        "vote_count": (num_members, num_classes),
    }


def _to_fixed_point(values: Tensor) -> Tensor:
    return (values / _UNIT).round().long()


def _compute_negative_entropy(probabilities: Tensor) -> Tensor:
    return probabilities.clamp_min(_MIN_PROBABILITY).log_().mul_(probabilities)


def _compute_argmax(scores: Tensor) -> Tensor:
    """Return the first argmax class of `(members, classes, rows)` as a float. `argmax` is not vectorized on a CPU."""
    last_class = scores.shape[1] - 1
    descending_indices = torch.arange(last_class, -1, -1, device=scores.device, dtype=scores.dtype)[:, None]
    is_largest = torch.eq(scores, scores.amax(1, keepdim=True), out=torch.empty_like(scores))
    return last_class - is_largest.mul_(descending_indices).amax(1)


def _summarize_members(probabilities: Tensor) -> tuple[Tensor, ...]:
    """Return the members' predictions, those of each ensemble size, the mean probabilities and mean negative entropy.

    `probabilities` is `(rows, members, classes)`. Rows are the last dimension of each result.
    """
    cumulative = probabilities.permute(1, 2, 0).clone(memory_format=torch.contiguous_format).float()
    votes, negative_entropy = _compute_argmax(cumulative), _compute_negative_entropy(cumulative).sum((0, 1))
    for previous, current in pairwise(cumulative):
        current += previous
    return votes, _compute_argmax(cumulative), cumulative[-1] / len(cumulative), negative_entropy / len(cumulative)


def _compute_block_sums(
    probabilities: Tensor, target: Tensor, combined: Tensor | None, num_bins: int, counted: Tensor
) -> Sums:
    _, members, classes = probabilities.shape
    chunk_size = max(1, _ELEMENTS_PER_CHUNK // (members * classes)) if probabilities.is_cpu else _ROWS_PER_BLOCK
    columns = zip(*map(_summarize_members, probabilities.split(chunk_size)), strict=True)
    votes, votes_by_size, mean, negative_entropy = (torch.cat(column, -1) for column in columns)
    combined = mean if combined is None else combined.T.float().contiguous()
    confidence, label_probability = combined.amax(0), combined.gather(0, target.clamp_min(0)[None])[0]
    bins = (confidence * num_bins).ceil().long().sub_(1).clamp_(0, num_bins - 1)
    labels, weights = target.float(), counted.float()
    correct, scratch = torch.eq(votes, labels, out=torch.empty_like(votes)), torch.empty_like(votes)
    # Sums of zeros and ones are exact in float32, since a block has at most `_ROWS_PER_BLOCK` rows.
    same_vote = votes.new_zeros(members, members)
    for member, member_votes in enumerate(votes):
        same_vote[member, member:] = torch.eq(votes[member:], member_votes, out=scratch[member:]) @ weights
    vote_indices = votes.long().clamp_(0, classes - 1)

    def sum_by_bin(values: Tensor) -> Tensor:
        return values.new_zeros(num_bins).scatter_add_(0, bins, values)

    def sum_counted(values: Tensor) -> Tensor:
        return (_to_fixed_point(values) * counted).sum()

    return {
        "bin_count": sum_by_bin(counted),
        "bin_correct": sum_by_bin((_compute_argmax(combined[None])[0] == labels).long()),
        "bin_confidence": sum_by_bin(_to_fixed_point(confidence) * counted),
        "nll": sum_counted(-label_probability.clamp_min(_MIN_PROBABILITY).log()),
        "brier": sum_counted(combined.square().sum(0) - 2 * label_probability + 1),
        "information": sum_counted(negative_entropy - _compute_negative_entropy(mean).sum(0)),
        "any_correct": correct.amax(0).sum(),
        "correct_by_size": torch.eq(votes_by_size, labels, out=scratch).sum(1),
        "both_correct": correct @ correct.T,
        "same_vote": same_vote + same_vote.triu(1).T,
        "vote_count": votes.new_zeros(members, classes).scatter_add_(1, vote_indices, weights.expand_as(votes)),
    }


def compute_ensemble_sums(
    probabilities: Tensor, target: Tensor, combined: Tensor | None, num_bins: int, counted: Tensor
) -> Sums:
    """Return integer sums over the `counted` rows of one batch, with the shapes of `_get_sum_shapes`.

    The arguments are those of `ensemble_metrics`, and `counted` is `(batch,)` bool.
    """
    row_count, members, classes = probabilities.shape
    # Rows are masked, not dropped, because dropping them would synchronize with the device.
    target = target.long().masked_fill(~counted, -1)
    sums = {name: target.new_zeros(shape) for name, shape in _get_sum_shapes(members, classes, num_bins).items()}
    block_size = max(1, min(_ROWS_PER_BLOCK, 8 * _ELEMENTS_PER_CHUNK // classes))
    with torch.no_grad(), torch.autocast(probabilities.device.type, enabled=False):
        for start in range(0, row_count, block_size):
            rows = slice(start, start + block_size)
            block = probabilities[rows], target[rows], None if combined is None else combined[rows]
            block_sums = _compute_block_sums(*block, num_bins, counted[rows].long())
            sums = {name: sums[name] + value.long() for name, value in block_sums.items()}
    return sums


def _compute_diversity(sums: Sums, count: Tensor) -> dict[str, Tensor]:
    both_correct = sums["both_correct"] / count
    members = len(both_correct)
    only_first = both_correct.diagonal()[:, None] - both_correct
    only_second = only_first.T
    correct_counts = sums["both_correct"].diagonal()
    both_incorrect = (count - correct_counts[:, None] - correct_counts + sums["both_correct"]) / count
    concordant, discordant = both_correct * both_incorrect, only_first * only_second
    disagreement = only_first + only_second
    # Where Q or kappa is 0/0, members that always agree count as 1, and others as 0.
    q = (concordant - discordant) / (concordant + discordant)
    q = torch.where(concordant + discordant > 0, q, (disagreement == 0).double())
    agreement = sums["same_vote"] / count
    vote_fractions = sums["vote_count"] / count
    chance_agreement = vote_fractions @ vote_fractions.T
    kappa = torch.where(chance_agreement < 1, (agreement - chance_agreement) / (1 - chance_agreement), 1.0)
    pairs = ~torch.eye(members, dtype=torch.bool) if members > 1 else torch.ones(1, 1, dtype=torch.bool)
    values = {
        "disagreement": disagreement,
        "vote_disagreement": 1 - agreement,
        "double_fault": both_incorrect,
        "q_statistic": q,
        "kappa": kappa,
    }
    return {name: value[pairs].mean() for name, value in values.items()}


def compute_ensemble_values(sums: Sums) -> dict[str, Tensor]:
    """Compute a flat dict of scalar metrics from the `sums` of `compute_ensemble_sums`."""
    device = sums["nll"].device
    sums = {name: value.cpu().double() for name, value in sums.items()}
    count = sums["bin_count"].sum()
    member_accuracy = sums["both_correct"].diagonal() / count
    values = {
        "accuracy": sums["bin_correct"].sum() / count,
        "nll": sums["nll"] * _UNIT / count,
        "brier": sums["brier"] * _UNIT / count,
        "ece": (sums["bin_confidence"] * _UNIT - sums["bin_correct"]).abs().sum() / count,
        "member_accuracy": member_accuracy.mean(),
        "best_member_accuracy": member_accuracy.max(),
        "oracle_accuracy": sums["any_correct"] / count,
        **_compute_diversity(sums, count),
        "mutual_information": (sums["information"] * _UNIT / count).clamp_min(0),
        **{f"accuracy_at_{size}": correct / count for size, correct in enumerate(sums["correct_by_size"], 1)},
    }
    return dict(zip(values, torch.stack(list(values.values())).float().to(device), strict=True))


def compute_balanced_accuracy(predicted: Tensor, target: Tensor) -> float:
    """Return the mean recall of the classes that occur in `target`. Both arguments are `(samples,)` class indices."""
    counts = target.bincount()
    true_positives = target[predicted == target].bincount(minlength=len(counts))
    return float((true_positives / counts)[counts > 0].mean())


def compute_f1(is_predicted: Tensor, is_positive: Tensor) -> float:
    """Return the F1 score of two `(samples,)` masks."""
    return float(2 * (is_predicted & is_positive).sum() / (is_predicted.sum() + is_positive.sum()))


def ensemble_metrics(
    probabilities: Tensor, target: Tensor, combined: Tensor | None = None, num_bins: int = NUM_BINS
) -> dict[str, Tensor]:
    """Compute an ensemble's accuracy, calibration and diversity on one batch, as `EnsembleEvaluator` does on many.

    Args:
        probabilities: `(batch, members, classes)`.
        target: `(batch,)` class indices. Rows with a negative index are ignored.
        combined: `(batch, classes)`, the ensemble's probabilities. The default is the members' mean.
        num_bins: The number of equal-width confidence bins for the calibration error.

    Returns:
        A scalar tensor for each metric, under the names that `docs/evaluator.md` defines.

    Example:
        >>> probabilities = torch.tensor([[[0.9, 0.1], [0.4, 0.6]], [[0.2, 0.8], [0.3, 0.7]]])
        >>> values = ensemble_metrics(probabilities, torch.tensor([0, 1]))
        >>> values["accuracy"], values["member_accuracy"]
        (tensor(1.), tensor(0.7500))
    """
    return compute_ensemble_values(compute_ensemble_sums(probabilities, target, combined, num_bins, target >= 0))
