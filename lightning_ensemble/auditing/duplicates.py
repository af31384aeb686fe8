"""Duplicate and near-duplicate detection: nearest neighbor search, and grouping of unusually close samples."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_ensemble.utilities.seeding import make_generator

_NEIGHBOR_COUNT = 20
# The maximum neighborhood radius, as a multiple of the median radius. It prevents false positives in a small class that
# is far from the others.
_MAX_RADIUS = 1.1
# A neighborhood radius above this fraction of the median may indicate a dense region, such as near-uniform images, and
# not a cluster of duplicates.
_MAX_CLUSTER_RADIUS = 0.15
# The expected number of false positive pairs in data without duplicates.
_EXPECTED_FALSE_PAIRS = 0.1
# The maximum relative distance threshold, for any dimensionality. It was tuned on five classes of CIFAR-10.
_MAX_THRESHOLD = 0.58

# Above these sample counts the search is approximate. On a CPU, exact search would take longer than the rest of an
# audit.
_MAX_EXACT_CPU_ROWS, _MAX_EXACT_GPU_ROWS = 65_536, 1_000_000
# 32 MiB of distances at a time.
_VALUES_PER_TILE = 2**23
# The number of IVF cells searched per query. A near-duplicate is almost always in the first or the second.
_CELLS_SEARCHED = 6
_SAMPLES_PER_TRAINED_CELL = 40
# Rows are equal if their projections on three random directions agree to this fraction of the mean deviation.
_RESOLUTION, _BITS = 1e-4, 21


def group_equal_rows(features: Tensor) -> tuple[Tensor, Tensor]:
    """Group equal rows of `(samples, width)` `features`. Return each group's first index and each row's group."""
    directions = torch.randn(features.shape[1], 3, generator=make_generator(4)).double()
    # In float64 on the CPU, so that equal rows give equal results at any offset in a chunk.
    projections = torch.cat([chunk.cpu().double() @ directions for chunk in features.split(4096)])
    mean_deviation = (projections - projections.median(0).values).abs().mean(0).clamp_min(1e-12)
    cells = (projections / mean_deviation / _RESOLUTION).round().long() % 2**_BITS
    keys, groups = (cells * 2 ** (_BITS * torch.arange(3))).sum(1).unique(return_inverse=True)
    first_indices = torch.full_like(keys, len(groups)).scatter_reduce_(0, groups, torch.arange(len(groups)), "amin")
    return first_indices, groups


def _search_exact(features: Tensor, rows: Tensor, count: int) -> Iterator[Tensor]:
    points = features[rows]
    half_squares = points.square().sum(1) / 2
    for chunk in points.split(max(64, _VALUES_PER_TILE // len(points))):
        yield torch.addmm(half_squares, chunk, points.T, alpha=-1).topk(count, largest=False, sorted=False).indices


def _search_index(features: Tensor, rows: Tensor, count: int) -> Iterator[Tensor]:
    import faiss

    cell_count = 2 * math.isqrt(len(rows))
    index: Any = faiss.index_factory(features.shape[1], f"IVF{cell_count},SQfp16")
    index.nprobe, index.cp.niter = _CELLS_SEARCHED, 5
    sample = torch.randperm(len(rows), generator=make_generator(5))[: _SAMPLES_PER_TRAINED_CELL * cell_count]
    index.train(features[rows[sample.to(rows.device)]].cpu().numpy())
    chunks = rows.split(max(1, _VALUES_PER_TILE // features.shape[1]))
    for chunk in chunks:
        index.add(features[chunk].cpu().numpy())
    for chunk in chunks:
        yield torch.from_numpy(index.search(features[chunk].cpu().numpy(), count)[1]).to(rows.device)


def find_nearest_neighbors(features: Tensor, rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the ascending distances and the indices of each row's `count` nearest neighbors in `features[rows]`.

    `features` is `(samples, width)`, and `rows` must have more than `count` entries. The results are on the CPU, and
    index `rows`. The search is approximate on a large dataset, where a missing neighbor has infinite distance.
    """
    rows = rows.to(features.device)
    max_exact_rows = _MAX_EXACT_GPU_ROWS if features.is_cuda else _MAX_EXACT_CPU_ROWS
    search = _search_exact if len(rows) <= max_exact_rows else _search_index
    all_distances, all_indices = torch.empty(len(rows), count), torch.empty(len(rows), count, dtype=torch.long)
    offset = 0
    for candidates in search(features, rows, count + 1):
        for indices in candidates.split(max(1, _VALUES_PER_TILE // 8 // (count * features.shape[1]))):
            queries = torch.arange(offset, offset + len(indices), device=rows.device)[:, None]
            # A matmul computes small distances inaccurately, so they are recomputed from differences.
            distances = (features[rows[indices]] - features[rows[queries]]).norm(dim=2)
            nearest = distances.masked_fill_((indices < 0) | (indices == queries), torch.inf).topk(count, largest=False)
            all_distances[offset : offset + len(indices)] = nearest.values.cpu()
            all_indices[offset : offset + len(indices)] = indices.gather(1, nearest.indices).clamp_min(0).cpu()
            offset += len(indices)
    return all_distances, all_indices


def find_connected_components(count: int, first: Tensor, second: Tensor) -> Tensor:
    """Return the smallest index in the component of each of `count` nodes, with edges from `first` to `second`.

    Example:
        >>> find_connected_components(5, torch.tensor([4, 3]), torch.tensor([3, 1]))
        tensor([0, 1, 2, 1, 1])
    """
    parents = torch.arange(count)
    while not torch.equal(first_roots := parents[first], second_roots := parents[second]):
        parents.scatter_reduce_(0, first_roots.maximum(second_roots), first_roots.minimum(second_roots), "amin")
        while not torch.equal(grandparents := parents[parents], parents):
            parents = grandparents
    return parents


class Duplicates(NamedTuple):
    """The result of duplicate detection. Each tensor has shape `(samples,)`.

    Attributes:
        group: The index of the sample's group of duplicates and near-duplicates, or -1 if it has none.
        leaked: Whether a sample outside the training set is in a group with a training sample.
        copy_distance: The relative distance to the nearest other training sample.
        neighbor_distance: The mean distance to the nearest neighbors, excluding exact duplicates.
    """

    group: Tensor
    leaked: Tensor
    copy_distance: Tensor
    neighbor_distance: Tensor


def _estimate_threshold(distances: Tensor) -> float:
    """Return the relative distance threshold for duplicates, from `(samples, neighbors)` `distances`.

    In d dimensions, each closer neighbor lies within a fraction r of the farthest neighbor's distance with probability
    r ** d. The middle neighbor therefore gives an estimate of d, and a low d needs a much lower threshold. d is also
    estimated from the 4 nearest neighbors, since table rows with equal categorical values differ in few dimensions.
    """
    sample_count, neighbor_count = distances.shape
    ratios = [distances[:, rank // 2 - 1] / distances[:, rank - 1] for rank in (min(4, neighbor_count), neighbor_count)]
    median_ratio = min(float(ratio.nan_to_num(1).median().clamp(1e-3, 1 - 1e-3)) for ratio in ratios)
    dimensions = math.log(0.5) / math.log(median_ratio)
    return min((_EXPECTED_FALSE_PAIRS / sample_count / neighbor_count) ** (1 / dimensions), _MAX_THRESHOLD)


def find_duplicates(features: Tensor, train_count: int) -> Duplicates:
    """Find duplicates in `(samples, width)` `features`, whose first `train_count` rows are the training set."""
    rows, inverse_indices = group_equal_rows(features)
    if len(rows) > _NEIGHBOR_COUNT:
        distances, neighbor_indices = find_nearest_neighbors(features, rows, _NEIGHBOR_COUNT)
    else:
        distances, neighbor_indices = torch.full((len(rows), 2), torch.inf), torch.zeros(len(rows), 2, dtype=torch.long)
    median_radius, threshold = distances[:, -1].median(), _estimate_threshold(distances)
    # In a cluster of more than `_NEIGHBOR_COUNT` near-duplicates, even the farthest neighbor is a duplicate.
    farthest = distances[:, -1:]
    is_large_cluster = farthest < min(threshold, _MAX_CLUSTER_RADIUS) * median_radius
    radii = farthest.clamp(threshold**2 * median_radius, _MAX_RADIUS * median_radius)
    radii = torch.where(is_large_cluster, median_radius, radii)
    relative = (distances / radii).nan_to_num(1).clamp_max(1)
    linked, columns = (relative < threshold).nonzero().T
    groups = find_connected_components(len(rows), linked, neighbor_indices[linked, columns])[inverse_indices]

    is_training = torch.arange(len(inverse_indices)) < train_count
    train_counts = inverse_indices[is_training].bincount(minlength=len(rows))
    train_distances = relative.masked_fill(train_counts[neighbor_indices] == 0, 1).amin(1)[inverse_indices]
    has_exact_copy = train_counts[inverse_indices] > is_training.long()
    leaked = ~is_training & (groups[is_training].bincount(minlength=len(rows))[groups] > 0)
    is_duplicate = groups.bincount()[groups] > 1
    group_indices = torch.full_like(groups, -1)
    group_indices[is_duplicate] = groups[is_duplicate].unique(return_inverse=True)[1]
    neighbor_distance = distances[:, : _NEIGHBOR_COUNT // 2].mean(1)[inverse_indices]
    return Duplicates(group_indices, leaked, train_distances.masked_fill(has_exact_copy, 0), neighbor_distance)
