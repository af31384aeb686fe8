"""The low-rank feature space of an audit, and the compression of extreme feature values before its projection.

One value of 1e8 dominates every variance and rounds away the other columns in float32. Clipping would make distant
rows equal. Narrowing the gap to the rest of its column keeps the order, and the differences on each side of the gap.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from lightning_ensemble.functional.projection import compress_features, project_shard
from lightning_ensemble.utilities.distributed import Shard
from lightning_ensemble.utilities.seeding import make_generator

# The projection rank. `BoundarySetCallback` stores the features in every checkpoint, at 512 bytes per sample.
_RANK = 256
# The widest gap within a column, in units of the typical Euclidean distance of a row from the column medians.
_MAX_GAP = 10.0
# Rows sampled for the medians, and the limit on the rows with an extreme value that are added to them.
_SAMPLE_ROW_COUNT, _MAX_EXTREME_ROW_COUNT = 1024, 4096
# 8 MiB per chunk, so that a memory-mapped cache is never copied in full.
_ELEMENTS_PER_CHUNK = 2**21


@dataclass(frozen=True)
class GapCompression:
    """A monotonic map of some columns. The tensors are on the CPU.

    Attributes:
        columns: `(columns,)`: the indices of the columns that are mapped.
        knots: `(columns, knots)`: sorted input values.
        outputs: `(columns, knots)`: the output value at each knot.
        max_gap: The limit on an output's distance from that of the nearest knot.
    """

    columns: Tensor
    knots: Tensor
    outputs: Tensor
    max_gap: float

    def __call__(self, features: Tensor) -> Tensor:
        """Return a copy of the `(samples, width)` `features` with `columns` mapped."""
        columns = self.columns.to(features.device)
        values = features[:, columns].T.cpu().double().contiguous()
        lower = (torch.searchsorted(self.knots, values, right=True) - 1).clamp(0, self.knots.shape[1] - 2)
        nearest = lower + (2 * values > self.knots.gather(1, lower) + self.knots.gather(1, lower + 1))
        offsets = (values - self.knots.gather(1, nearest)).clamp(-self.max_gap, self.max_gap)
        return features.index_copy(1, columns, (self.outputs.gather(1, nearest) + offsets).T.to(features))


def _sample_rows(splits: Sequence[Shard], masks: Sequence[Tensor], max_count: int) -> Tensor:
    """Return up to `max_count` random rows of `splits` that `masks` select, in float32 on the CPU."""
    indices = torch.cat(list(masks)).nonzero()[:, 0]
    indices = indices[torch.randperm(len(indices), generator=make_generator(6))[:max_count]]
    rows, start = [], 0
    for split in splits:
        rows.append(
            split.gather_rows(indices[(indices >= start) & (indices < start + len(split))] - start).float().cpu()
        )
        start += len(split)
    return torch.cat(rows)


def _estimate_radius(deviations: Tensor) -> float:
    """Estimate the typical norm of a row of `(samples, width)` absolute deviations. It is 0 if all are 0."""
    norms = deviations.double().norm(dim=1)
    median_norm = float(norms[norms > 0].median().nan_to_num(0))
    # The median norm is about 0 if most rows are near-duplicates. The 95th percentile is two standard deviations.
    column_std = float(deviations.kthvalue(max(1, int(0.95 * len(deviations))), 0).values.median()) / 2
    return max(median_norm, column_std * deviations.shape[1] ** 0.5)


def _find_extreme_rows(split: Shard, medians: Tensor, max_deviation: float) -> Tensor:
    """Return a `(samples,)` CPU mask of the rows with a value over `max_deviation` from its column's median."""
    mask, medians = torch.zeros(len(split)), medians.to(split.local.device)
    chunks = split.local.split(max(1, _ELEMENTS_PER_CHUNK // len(medians)))
    local_mask = torch.cat([(chunk.float() - medians).abs_().amax(1) > max_deviation for chunk in chunks])
    mask[split.start : split.start + len(local_mask)] = local_mask.cpu()
    return split.ranks.sum(mask).cpu() > 0


def fit_gap_compression(splits: Sequence[Shard]) -> GapCompression | None:
    """Fit the map on the `(samples, width)` features of all `splits`. Return None if no column has a wide gap."""
    sample = _sample_rows(splits, [torch.ones(len(split), dtype=torch.bool) for split in splits], _SAMPLE_ROW_COUNT)
    medians = sample.median(0).values
    max_gap = _MAX_GAP * _estimate_radius((sample - medians).abs_())
    if not max_gap:
        return None
    masks = [_find_extreme_rows(split, medians, max_gap) for split in splits]
    if not any(mask.any() for mask in masks):
        return None
    extreme_rows = _sample_rows(splits, masks, _MAX_EXTREME_ROW_COUNT)
    is_extreme = (extreme_rows - medians).abs_() > max_gap
    columns = is_extreme.any(0).nonzero()[:, 0]
    knots, order = torch.cat([extreme_rows, sample])[:, columns].T.double().contiguous().sort(stable=True)
    gaps = knots.diff()
    if not (gaps > max_gap).any():
        return None
    # A row that is extreme in many columns ends up as distant as a row that is extreme in one.
    extreme_counts = torch.cat([is_extreme.sum(1), torch.zeros(len(sample), dtype=torch.long)])[order]
    gap_counts = extreme_counts[:, 1:].maximum(extreme_counts[:, :-1]).clamp_min(1)
    gaps = torch.where(gaps > max_gap, max_gap / gap_counts.double().sqrt(), gaps)
    outputs = torch.cat([torch.zeros_like(gaps[:, :1]), gaps.cumsum(1)], 1)
    # The median of each column keeps its value.
    anchors = medians[columns, None].double()
    outputs += anchors - outputs.gather(1, torch.searchsorted(knots, anchors))
    return GapCompression(columns, knots, outputs, max_gap)


class FeatureSpace(NamedTuple):
    """One layer's `(samples, rank)` projected features, and their median nearest-neighbor distance per feature."""

    features: Tensor
    spacing: float

    @classmethod
    def from_splits(cls, splits: Sequence[Shard], use_sqrt: bool = True) -> Self:
        """Fit a projection on the first of `splits`, apply it to all of them, and concatenate the results."""
        compression = fit_gap_compression(splits)
        projection, features, spacing = compress_features(splits[0], _RANK, make_generator(0), use_sqrt, compression)
        other_features = [project_shard(projection, split, compression) for split in splits[1:]]
        return cls(torch.cat([features, *other_features]) if other_features else features, spacing)
