"""Spectral partitioning of samples into consistent, suspect and boundary subsets, from the predictions of voters."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_ensemble.functional.numerics import get_widest_dtype, use_full_precision
from lightning_ensemble.utilities.distributed import SINGLE_PROCESS, DistributedContext

# The exact sums are quadratic in the number of distinct rows. This limit allows up to 2**28 pairs.
MAX_EXACT_ROWS = 32_768
# Rows of the other label sampled per row above that limit. More would reduce the sampling error, at linear cost.
_PARTNER_COUNT = 4096

# On a CPU, a tile of distances should stay in the cache between the matmuls that read it.
_CPU_TILE = (512, 512)
# An accelerator needs large matmuls for full utilization. A tile of this size takes 256 MiB.
_ACCELERATOR_TILE = (8192, 8192)
# Up to one CPU tile of pairs, float64 is cheap, and prevents rounding from breaking exact ties.
_MAX_DOUBLE_PRECISION_PAIRS = 2**18
# float32 represents integers of this many bits exactly.
_BITS_PER_FLOAT = 24

CONSISTENT, SUSPECT, BOUNDARY = 0, 1, 2

# Relative tolerance, so that rounding does not separate sums that are equal in exact arithmetic.
_TOLERANCE = 1e-10
# Votes are sorted this many rows at a time, which bounds the memory of the sorted copy and its indices.
_ROWS_PER_CHUNK = 2**16


def find_distinct_vote_rows(bits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the distinct rows of the boolean matrix `bits`, and each row's index among them."""
    row_ids = bits.new_zeros(len(bits), dtype=torch.long)
    used_bits = 0
    # Rows are packed into integers, since `unique(dim=0)` is a hundred times slower.
    for block in bits.split(_BITS_PER_FLOAT, dim=1):
        width = block.shape[1]
        if used_bits + width > 63:
            row_ids, used_bits = row_ids.unique(return_inverse=True)[1], len(bits).bit_length()
        powers = 2.0 ** torch.arange(width, device=bits.device, dtype=torch.float32)
        row_ids, used_bits = (row_ids << width) + (block * powers).sum(1).long(), used_bits + width
    keys, row_ids = row_ids.unique(return_inverse=True)
    representatives = row_ids.new_empty(len(keys)).scatter_(0, row_ids, torch.arange(len(bits), device=bits.device))
    return bits[representatives], row_ids


class _EncodedRows:
    """The rows of one label, in the encodings that the matmuls use."""

    def __init__(self, bits: Tensor, counts: Tensor, dtype: torch.dtype) -> None:
        self.bits = bits
        counts = counts.to(dtype)
        self.signs = F.pad(bits, (0, 1), value=True).to(dtype).mul_(2).sub_(1)
        # Summing each voter's rarer vote, and subtracting for the other, keeps zeros exact and small sums accurate.
        self.rare_vote = counts @ self.signs[:, :-1] < 0
        self.weighted = F.pad(bits == self.rare_vote, (0, 1), value=True).to(dtype).mul_(counts[:, None])

    def compute_opposing_weight(self, bits: Tensor, sums: Tensor) -> Tensor:
        """Return the weight of these rows that vote opposite to each of `bits`, from `sums` over `weighted`."""
        rare_sums, total = sums[:, :-1], sums[:, -1:]
        # total - rare against the rare vote, and rare against the other, without the slow `where`.
        return (bits == self.rare_vote).to(sums.dtype).mul_(total).sub_(rare_sums).abs_()


def _split_into_bands(rows: Tensor, thread_count: int, height: int) -> Tensor:
    """Reshape `rows` to `(bands, thread_count, height, columns)`, padded with rows of zeros."""
    return F.pad(rows, (0, 0, 0, -len(rows) % (thread_count * height))).view(-1, thread_count, height, rows.shape[1])


def _compute_distance_products(
    first: _EncodedRows, second: _EncodedRows, needs_backward: bool, ranks: DistributedContext
) -> tuple[Tensor, Tensor]:
    """Return each argument's sums of the other's `weighted` rows divided by their Hamming distance.

    The sums of `second` are computed only if `needs_backward` is True.
    """
    (rows, voters), device = first.bits.shape, first.bits.device
    max_height, width = _CPU_TILE if device.type == "cpu" else _ACCELERATOR_TILE
    height = math.ceil(rows / math.ceil(rows / max_height))
    band_starts = ranks.select_local_items(range(0, rows, height))
    local_rows = slice(band_starts[0], band_starts[-1] + height) if band_starts else slice(0)
    # Each thread gets a whole tile in a batched matmul. Splitting one thin matmul across threads gains little.
    thread_count = min(torch.get_num_threads(), max(1, len(band_starts))) if device.type == "cpu" else 1
    # With the appended column, one matmul gives the Hamming distance, (voters - signs . signs) / 2.
    scaled = first.signs[local_rows] * -0.5
    scaled[:, -1] = voters / 2
    scaled, weighted = (
        _split_into_bands(tensor, thread_count, height) for tensor in (scaled, first.weighted[local_rows])
    )
    # The terms of these sums are sharded across processes. In float64, the result is independent of the sharding.
    backward = torch.zeros_like(second.signs, dtype=get_widest_dtype(device))
    # Sums are accumulated with rows last, since a matmul is faster when its small dimension comes first.
    by_row, inverse = scaled.new_zeros(scaled.mT.shape), scaled.new_empty(0)
    tiles = (tensor.split(width) for tensor in (backward, second.signs, second.weighted))
    for backward_tile, *tile in zip(*tiles, strict=True):
        signs, weights = (tensor.T.contiguous().expand(thread_count, -1, -1) for tensor in tile)
        by_column = backward.new_zeros(signs.shape)
        for band in range(len(scaled)):
            # Equal rows oppose each other on no voter, so any finite weight for them cancels.
            torch.bmm(scaled[band], signs, out=inverse.resize_(0)).clamp_min_(1).reciprocal_()
            by_row[band].baddbmm_(weights, inverse.mT)
            if needs_backward:
                by_column.add_(torch.bmm(weighted[band].mT, inverse))
        backward_tile.copy_(by_column.sum(0).T)
    forward = torch.zeros_like(first.signs)
    forward[local_rows] = by_row.mT.flatten(0, 2)[: len(forward[local_rows])]
    return ranks.sum(forward), (ranks.sum(backward) if needs_backward else backward).to(forward)


def _sample_partners(bits: Tensor, counts: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Draw `size` rows by priority sampling: frequent rows keep their `counts`, and the others get unbiased weights."""
    if len(bits) <= size:
        return bits, counts
    uniform = 1 - torch.rand(len(bits), generator=torch.Generator().manual_seed(0))
    priority, indices = (counts / uniform.to(counts.device)).topk(size + 1)
    return bits[indices[:-1]], torch.maximum(counts[indices[:-1]], priority[-1])


@dataclass
class _Split:
    """A one-vs-rest split for one class, with equal vote rows merged.

    Attributes:
        bits: `(rows, voters)` boolean votes.
        positive: `(rows,)` boolean labels.
        counts: `(rows,)`, the number of samples that each row represents.
        max_rows: With more rows than this, each is paired with a sample of the others, so the cost is linear.
    """

    bits: Tensor
    positive: Tensor
    counts: Tensor
    max_rows: int
    ranks: DistributedContext

    def select_rows(self, rows: Tensor) -> Self:
        return replace(self, bits=self.bits[rows], positive=self.positive[rows], counts=self.counts[rows])

    def _compute_pair_sums(self) -> Tensor:
        """Return, per row and voter, the sum of 1 / Hamming distance over the other label's rows that vote opposite."""
        bits, counts, ranks = self.bits, self.counts, self.ranks
        groups = [self.positive.nonzero()[:, 0], (~self.positive).nonzero()[:, 0]]
        pair_count = len(groups[0]) * len(groups[1])
        dtype = get_widest_dtype(bits.device) if pair_count <= _MAX_DOUBLE_PRECISION_PAIRS else torch.float32
        sums = bits.new_zeros(bits.shape, dtype=dtype)
        if pair_count == 0:
            return sums
        if len(bits) <= self.max_rows:
            first, second = (_EncodedRows(bits[group], counts[group], dtype) for group in groups)
            forward, backward = _compute_distance_products(first, second, True, ranks)
            sums.index_copy_(0, groups[0], second.compute_opposing_weight(first.bits, forward))
            return sums.index_copy_(0, groups[1], first.compute_opposing_weight(second.bits, backward))
        partner_count = min(_PARTNER_COUNT, self.max_rows)
        for group, other_group in (groups, groups[::-1]):
            partners = _EncodedRows(*_sample_partners(bits[other_group], counts[other_group], partner_count), dtype)
            for chunk in group.split(MAX_EXACT_ROWS):
                rows = _EncodedRows(bits[chunk], counts[chunk], dtype)
                forward, _ = _compute_distance_products(rows, partners, False, ranks)
                sums[chunk] = partners.compute_opposing_weight(rows.bits, forward)
        return sums

    def compute_contributions(self) -> tuple[Tensor, Tensor]:
        """Return the `(rows, voters)` excitatory (correct vote) and inhibitory (incorrect vote) contributions."""
        sums = self._compute_pair_sums()
        plus = (self.bits == self.positive[:, None]).to(sums.dtype).mul_(sums)
        return plus, sums.sub_(plus)

    def sum_contributions(self, contributions: tuple[Tensor, Tensor]) -> Tensor:
        return torch.stack([self.counts.to(contribution.dtype) @ contribution for contribution in contributions])

    def compute_scores(self) -> Tensor:
        excitatory, inhibitory = contributions = self.compute_contributions()
        plus, minus = totals = self.sum_contributions(contributions)
        sign = (plus - minus).sign() * ((plus - minus).abs() > _TOLERANCE * (plus + minus))
        excitatory_weights, inhibitory_weights = torch.where(totals > 0, 1 / totals, 0) * sign
        scores = excitatory @ excitatory_weights - inhibitory @ inhibitory_weights
        magnitudes = excitatory @ excitatory_weights.abs() + inhibitory @ inhibitory_weights.abs()
        return scores * (scores.abs() > _TOLERANCE * magnitudes)

    def assign_subsets(self) -> Tensor:
        subsets = torch.full_like(self.counts, BOUNDARY)
        for subset in (CONSISTENT, SUSPECT):
            remaining = (subsets == BOUNDARY).nonzero()[:, 0]
            subsets[remaining[self.select_rows(remaining).compute_scores() > 0]] = subset
        # With few remaining pairs, the extraction alone misassigns rows whose votes are all correct or all incorrect.
        is_correct = self.bits == self.positive[:, None]
        return subsets.masked_fill(is_correct.all(1), CONSISTENT).masked_fill(~is_correct.any(1), SUSPECT)


def _validate_votes(votes: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    votes = torch.as_tensor(votes)
    target = torch.as_tensor(target, device=votes.device)
    if votes.ndim != 2 or target.shape != votes.shape[:1] or 0 in votes.shape:
        raise ValueError(
            "Expected `votes` of shape (samples, voters) and `target` of shape (samples,), with at least one of each, "
            f"but got {tuple(votes.shape)} and {tuple(target.shape)}."
        )
    for name, indices in (("votes", votes), ("target", target)):
        if (indices.is_floating_point() and (indices != indices.round()).any()) or indices.min() < 0:
            raise ValueError(f"Expected `{name}` to hold class indices, but got negative or fractional values.")
    return votes, target.long()


def _group_samples_by_class(votes: Tensor, target: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Return an iterator of each class and the indices of the samples that have it in `target` or `votes`."""
    classes, samples = [], []
    for start in range(0, len(votes), _ROWS_PER_CHUNK):
        chunk = slice(start, start + _ROWS_PER_CHUNK)
        row_classes = torch.cat([votes[chunk].int(), target[chunk, None].int()], 1).sort(1).values
        is_new = row_classes.diff(dim=1, prepend=row_classes[:, :1] - 1) != 0
        classes.append(row_classes[is_new])
        samples.append(is_new.nonzero()[:, 0] + start)
    sorted_classes, order = torch.cat(classes).sort(stable=True)
    labels, sizes = sorted_classes.unique_consecutive(return_counts=True)
    return zip(labels.tolist(), torch.cat(samples)[order].split(sizes.tolist()), strict=True)


def _iterate_splits(
    votes: Tensor, target: Tensor, max_rows: int, ranks: DistributedContext
) -> Iterator[tuple[_Split, Tensor, Tensor]]:
    """Yield each split, the indices of the samples that take their result from it, and their row indices in it."""
    # Two classes give the same split twice.
    is_binary = bool(votes.max() <= 1) and bool(target.max() <= 1)
    all_indices = torch.arange(len(votes), device=votes.device)
    for label, sample_indices in [(1, all_indices)] if is_binary else _group_samples_by_class(votes, target):
        positive = target[sample_indices] == label
        if not is_binary and not positive.any():
            continue
        rows, row_indices = find_distinct_vote_rows(torch.cat([votes[sample_indices] == label, positive[:, None]], 1))
        counts = row_indices.bincount()
        # All other samples merge into one row: negative, with no vote for the class.
        if other_count := len(votes) - len(sample_indices):
            rows = torch.cat([rows, torch.zeros_like(rows[:1])])
            counts = torch.cat([counts, counts.new_full((1,), other_count)])
        selection = slice(None) if is_binary else positive
        split = _Split(rows[:, :-1], rows[:, -1], counts, max_rows, ranks)
        yield split, sample_indices[selection], row_indices[selection]


def _map_to_samples(
    compute: Callable[[_Split], Tensor], votes: Tensor, target: Tensor, max_rows: int, ranks: DistributedContext
) -> Tensor:
    sample_values = None
    for split, samples, rows in _iterate_splits(*_validate_votes(votes, target), max_rows, ranks):
        with use_full_precision(rows.device):
            values = compute(split)
        sample_values = values.new_empty(len(votes), *values.shape[1:]) if sample_values is None else sample_values
        sample_values.index_copy_(0, samples, values.index_select(0, rows).to(sample_values))
    assert sample_values is not None
    return sample_values


def spectral_contributions(votes: Tensor, target: Tensor, max_rows: int = MAX_EXACT_ROWS) -> tuple[Tensor, Tensor]:
    """Compute each voter's positive and negative contributions to separating each sample from the other classes.

    Each sample is paired with those on the other side of its class's one-vs-rest split. A voter whose votes differ on a
    pair contributes the reciprocal of the number of such voters.

    Args:
        votes: `(samples, voters)` class indices.
        target: `(samples,)` class indices.
        max_rows: The limit on a split's distinct vote rows, above which the pairs are sampled.

    Returns:
        The excitatory contributions, where the vote on the sample is correct, and the inhibitory ones, where it is
        incorrect. Each is `(samples, voters)`.
    """

    def concatenate_contributions(split: _Split) -> Tensor:
        return torch.cat([contribution.float() for contribution in split.compute_contributions()], 1)

    plus, minus = _map_to_samples(concatenate_contributions, votes, target, max_rows, SINGLE_PROCESS).chunk(2, 1)
    return plus, minus


def spectral_scores(
    votes: Tensor, target: Tensor, max_rows: int = MAX_EXACT_ROWS, ranks: DistributedContext = SINGLE_PROCESS
) -> Tensor:
    """Score how well the voters separate each sample from the other classes. The paper calls this score h.

    Args:
        votes: `(samples, voters)` class indices.
        target: `(samples,)` class indices.
        max_rows: The limit on a split's distinct vote rows, above which the pairs are sampled.
        ranks: The processes across which the pair sums are sharded.

    Returns:
        `(samples,)` scores, which are positive for the consistent samples.

    Example:
        >>> votes = torch.tensor([[1, 1, 1], [1, 1, 0], [0, 0, 1], [0, 0, 0], [0, 0, 1], [1, 1, 0]])
        >>> spectral_scores(votes, torch.tensor([1, 1, 1, 0, 0, 0])).sign()
        tensor([ 1.,  0., -1.,  1.,  0., -1.])
    """
    return _map_to_samples(_Split.compute_scores, votes, target, max_rows, ranks).float()


def spectral_partition(
    votes: Tensor, target: Tensor, max_rows: int = MAX_EXACT_ROWS, ranks: DistributedContext = SINGLE_PROCESS
) -> Tensor:
    """Partition the samples into consistent, suspect and boundary subsets.

    Args:
        votes: `(samples, voters)` class indices.
        target: `(samples,)` class indices.
        max_rows: The limit on a split's distinct vote rows, above which the pairs are sampled.
        ranks: The processes across which the pair sums are sharded.

    Returns:
        Each sample's subset, `(samples,)`: 0 for consistent, 1 for suspect and 2 for boundary.

    Example:
        >>> votes = torch.tensor([[1, 1, 1], [1, 1, 0], [0, 0, 0], [0, 0, 0], [0, 0, 1]])
        >>> spectral_partition(votes, torch.tensor([1, 1, 1, 0, 0]))
        tensor([0, 0, 1, 0, 0])
    """
    return _map_to_samples(_Split.assign_subsets, votes, target, max_rows, ranks)


def boundary_confidence(subsets: Tensor) -> Tensor:
    """Compute how often each sample was assigned to the boundary subset.

    Args:
        subsets: `(samples, runs)`, with one result of `spectral_partition` in each column.

    Returns:
        The fraction of runs that assign each sample to the boundary subset, `(samples,)`.
    """
    return (subsets == BOUNDARY).sum(1) / subsets.shape[1]


def spectral_weights(
    votes: Tensor, target: Tensor, max_rows: int = MAX_EXACT_ROWS, ranks: DistributedContext = SINGLE_PROCESS
) -> Tensor:
    """Weight each voter by its excitatory minus its inhibitory contributions, summed over all samples.

    With more than two classes, the weights are summed over the one-vs-rest splits.

    Args:
        votes: `(samples, voters)` class indices.
        target: `(samples,)` class indices.
        max_rows: The limit on a split's distinct vote rows, above which the pairs are sampled.
        ranks: The processes across which the pair sums are sharded.

    Returns:
        The `(voters,)` weights for `spectral_combination`. They are not normalized, and may be negative.
    """
    votes, target = _validate_votes(votes, target)
    weights = votes.new_zeros(votes.shape[1], dtype=get_widest_dtype(votes.device))
    for split, _, _ in _iterate_splits(votes, target, max_rows, ranks):
        with use_full_precision(votes.device):
            plus, minus = split.sum_contributions(split.compute_contributions())
        weights += plus - minus
    return weights.float()
