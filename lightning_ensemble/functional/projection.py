"""Centering, scaling and projection of cached features, so that probes train on few, well-conditioned inputs."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_ensemble.serialization.schemas import define_schema
from lightning_ensemble.utilities.distributed import Shard

# The projection is fitted on this many rows: about ten for each of the 384 directions kept by default, at a fixed cost.
_SAMPLE_ROWS = 4096
# Only the median nearest neighbor distance is used, which needs few queries.
_NEIGHBOR_QUERIES = 128
# Samples with a smaller per-feature distance than this are duplicates.
_DUPLICATE_DISTANCE = 0.005
# The error of a squared distance from bfloat16 matmuls, PyTorch's lowest precision, relative to the squared norms.
_MATMUL_ERROR = 2**-7
# The basis only has to keep most of the variance, so the directions need not have converged.
_POWER_ITERATIONS = 2
# 8 MiB per chunk, so that a memory-mapped cache is never copied in full.
_ELEMENTS_PER_CHUNK = 2**21
# 1 MiB per chunk, regardless of how many pairs need an exact distance.
_DIFFERENCES_PER_CHUNK = 2**18

# Maps `(samples, width)` float32 features to the same shape, before the projection.
Preprocess = Callable[[Tensor], Tensor]


def compute_safe_sqrt(features: Tensor) -> Tensor:
    """Return the square root of `features`, clamped to about 0. `sqrt` of exactly 0 is ten times slower on a CPU."""
    return features.clamp_min(1e-30).sqrt_()


def _apply_sqrt(features: Tensor, sqrt_mask: Tensor) -> Tensor:
    return torch.lerp(features, compute_safe_sqrt(features), sqrt_mask)


@define_schema("scale", "basis", sqrt_mask="rooted", center="centre")
class Projection(NamedTuple):
    """`(features - center) * scale @ basis`, after a square root where `sqrt_mask` is 1. `basis` may be empty."""

    sqrt_mask: Tensor
    center: Tensor
    scale: Tensor
    basis: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        """Map `(samples, features)` to `(samples, rank)`, or to the same shape if the basis is empty."""
        scaled = _apply_sqrt(features, self.sqrt_mask).sub_(self.center).mul_(self.scale)
        return scaled @ self.basis if self.basis.numel() else scaled


def _measure_spacing(sample: Tensor) -> float:
    """Return the median per-feature distance from a `sample` row to its nearest non-duplicate neighbor, at most 1."""
    queries, width = sample[:_NEIGHBOR_QUERIES], sample.shape[1]
    # `cdist` uses a matmul, which under TF32 gives large self-distances, so it only selects the pairs to recompute.
    approximate = torch.cdist(queries, sample).square_()
    squared_norms = sample.norm(dim=1).square_()
    error = _MATMUL_ERROR * (squared_norms[: len(queries), None] + squared_norms)
    lower_bound, upper_bound = approximate - error, approximate + error
    may_be_duplicate = lower_bound < _DUPLICATE_DISTANCE**2 * width
    nearest_bound = upper_bound.masked_fill_(may_be_duplicate, torch.inf).amin(1, keepdim=True)
    distances = torch.full_like(approximate, torch.inf)
    for pairs in (lower_bound <= nearest_bound).nonzero().split(max(1, _DIFFERENCES_PER_CHUNK // width)):
        query, neighbor = pairs.T
        differences = queries.index_select(0, query).sub_(sample.index_select(0, neighbor))
        distances[query, neighbor] = differences.norm(dim=1) / width**0.5
    nearest = distances.masked_fill_(distances < _DUPLICATE_DISTANCE, torch.inf).amin(1)
    return float(nearest.median().clamp_max(1))


def fit_projection(
    sample: Tensor, rank: int, generator: torch.Generator, use_sqrt: bool = True
) -> tuple[Projection, float]:
    """Fit a projection onto the `rank` leading principal directions, and return it with the sample spacing.

    `sample` is `(samples, features)`. The spacing is the median per-feature distance to the nearest neighbor.

    Features are divided by the square root of their standard deviation. Full standardization would amplify nearly dead
    units to the level of the rest, and no scaling would let a few large units dominate.
    """
    device = sample.device
    # ReLU activations have a long tail, and their square root is close to Gaussian.
    sqrt_mask = (sample.amin(0) >= 0).float() * use_sqrt
    sample = _apply_sqrt(sample, sqrt_mask)
    center, std = sample.mean(0), sample.std(0, correction=0)
    scale = (std + 0.1 * std.mean() + 1e-12).rsqrt()
    scale /= (std * scale).square().mean().sqrt().clamp_min(1e-6)
    sample = sample.sub_(center).mul_(scale)
    basis = sample.new_empty(0, 0)
    # The projection is skipped unless the features are considerably wider than `rank`.
    if sample.shape[1] > 1.5 * rank:
        basis = torch.randn(sample.shape[1], rank, generator=generator).to(device)
        for _ in range(_POWER_ITERATIONS):
            basis = torch.linalg.qr(sample.T @ (sample @ basis)).Q
        # Adam scales each coordinate independently, which works best along the principal axes.
        coordinates = sample @ basis
        basis = basis @ torch.linalg.eigh((coordinates.T @ coordinates).cpu()).eigenvectors.to(device)
    return Projection(sqrt_mask, center, scale, basis), _measure_spacing(sample)


def compress_features(
    features: Shard,
    rank: int,
    generator: torch.Generator,
    use_sqrt: bool = True,
    preprocess: Preprocess | None = None,
) -> tuple[Projection, Tensor, float]:
    """Fit a projection on cached `features`. Return it, the projected features and the sample spacing."""
    ranks = features.ranks
    sample = features.gather_rows(torch.randperm(len(features), generator=generator)[:_SAMPLE_ROWS])
    sample = sample.to(ranks.device, torch.float32)
    projection, spacing = fit_projection(preprocess(sample) if preprocess else sample, rank, generator, use_sqrt)
    projection = Projection(*map(ranks.broadcast, projection))
    return projection, project_shard(projection, features, preprocess), spacing


def project_shard(projection: Projection, features: Shard, preprocess: Preprocess | None = None) -> Tensor:
    """Project cached `features`, which may be memory-mapped, to `(samples, rank)` on the projection's device.

    Each process projects its own shard, so only the low-rank result is communicated.
    """
    width = features.local.shape[1]
    projected = projection.center.new_zeros(len(features), projection.basis.shape[1] or width)
    chunk_size = max(1, _ELEMENTS_PER_CHUNK // width)
    local_rows = projected.narrow(0, features.start, len(features.local))
    for output_chunk, chunk in zip(local_rows.split(chunk_size), features.local.split(chunk_size), strict=True):
        inputs = chunk.to(projected)
        output_chunk.copy_(projection(preprocess(inputs) if preprocess else inputs))
    return features.ranks.sum(projected)
