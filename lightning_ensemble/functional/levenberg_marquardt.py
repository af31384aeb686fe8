"""Batched Levenberg-Marquardt for small networks with tanh hidden units, one sigmoid output and squared error."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_ensemble.functional.numerics import use_full_precision

# The conventional initial value, which gives nearly a Gauss-Newton step.
INITIAL_DAMPING = 1e-3

# Below this range, damping is lost to float32 rounding. At its maximum, a step no longer changes the weights.
_DAMPING_RANGE = (1e-7, 1e10)
# Marquardt's factor, by which damping decreases after an accepted step and increases after a rejected one.
_DAMPING_FACTOR = 10
# Retries of a few members block all members, so they are limited. The increased damping persists across iterations.
_MAX_ATTEMPTS = 4
# The Jacobians of one chunk of members should stay in the cache.
_JACOBIAN_ELEMENTS_PER_CHUNK = 2**21


def _forward(weights: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """Return the hidden units' sigmoids s, `(members, hidden, samples)`, and the `(members, samples)` outputs.

    A unit's tanh(x) is 2 s - 1 for s = sigmoid(2x), and the sigmoid is three times as fast on a CPU.
    """
    width = len(columns)
    hidden_units = (weights.shape[1] - 1) // (width + 1)
    hidden_weights, output_weights, bias = weights.split([hidden_units * width, hidden_units, 1], 1)
    sigmoids = (hidden_weights.reshape(-1, width) * 2 @ columns).sigmoid_().view(len(weights), hidden_units, -1)
    outputs = torch.addcmul(bias - output_weights.sum(1, keepdim=True), output_weights[:, :1], sigmoids[:, 0], value=2)
    for unit in range(1, hidden_units):
        outputs.addcmul_(output_weights[:, unit, None], sigmoids[:, unit], value=2)
    return sigmoids, outputs.sigmoid_()


def _build_normal_equations(weights: Tensor, columns: Tensor, target: Tensor, scales: Tensor, padded: Tensor) -> Tensor:
    """Return the Gram matrix of each member's Jacobian with its residuals appended. `padded` is a scratch buffer."""
    sigmoids, outputs = _forward(weights, columns)
    members, units, samples = sigmoids.shape
    hidden_weight_count = units * len(columns)
    rows = padded[:members, : weights.shape[1] + 1]
    slope = torch.mul(torch.addcmul(outputs, outputs, outputs, value=-1), scales, out=rows[:, -2])[:, None]
    torch.mul(outputs.sub_(target), scales, out=rows[:, -1])
    torch.addcmul(-slope, sigmoids, slope, value=2, out=rows[:, hidden_weight_count:-2])
    backward = sigmoids.addcmul_(sigmoids, sigmoids, value=-1).mul_(slope)
    backward.mul_(4 * weights[:, hidden_weight_count:-1, None])
    torch.mul(backward[:, :, None], columns, out=rows[:, :hidden_weight_count].view(members, units, -1, samples))
    return (padded[:members] @ padded[:members].mT)[:, : rows.shape[1], : rows.shape[1]]


def run_levenberg_marquardt_step(
    weights: Tensor,
    damping: Tensor,
    inputs: Tensor,
    target: Tensor,
    counts: Tensor | None = None,
    penalty: Tensor | float = 0.0,
) -> Tensor:
    """Run one iteration in place, and return each member's error, `(members,)`.

    A member whose step does not reduce its error increases its damping and retries, up to `_MAX_ATTEMPTS` attempts.

    Args:
        weights: `(members, weights)`: each hidden unit's input weights and bias, the output weights, the output bias.
        damping: `(members,)`, which starts at `INITIAL_DAMPING`.
        inputs: `(samples, features)`.
        target: `(samples,)`, zeros and ones.
        counts: `(members, samples)`, each sample's weight in each member's error.
        penalty: The L2 penalty coefficient: a scalar, or `(weights,)`.
    """
    # The normal equations square the condition number, and late steps reduce the error by less than TF32 resolves.
    with use_full_precision(weights.device):
        return _run_iteration(weights, damping, inputs, target, counts, penalty)


def _run_iteration(
    weights: Tensor, damping: Tensor, inputs: Tensor, target: Tensor, counts: Tensor | None, penalty: Tensor | float
) -> Tensor:
    columns = F.pad(inputs, (0, 1), value=1.0).T.contiguous()
    target = target.to(weights)
    scales = weights.new_ones(len(weights), 1) if counts is None else counts.to(weights).sqrt()
    chunk_size = max(1, _JACOBIAN_ELEMENTS_PER_CHUNK // (weights.shape[1] * len(target)))
    chunks = zip(weights.split(chunk_size), scales.split(chunk_size), strict=True)
    # Small matmuls are much faster when their dimensions are multiples of 8.
    padded = weights.new_zeros(min(chunk_size, len(weights)), weights.shape[1] // 8 * 8 + 8, len(target))
    gram = torch.cat([_build_normal_equations(chunk, columns, target, scale, padded) for chunk, scale in chunks])
    errors = gram[:, -1, -1] + (penalty * weights.square()).sum(1)
    gradient = gram[:, :-1, -1] + penalty * weights
    pending = torch.arange(len(weights), device=weights.device)
    for _ in range(_MAX_ATTEMPTS):
        system = gram.index_select(0, pending)[:, :-1, :-1]
        system.diagonal(dim1=1, dim2=2).add_(damping[pending, None] + penalty)
        trial = weights[pending] - torch.linalg.solve_ex(system, gradient[pending]).result
        trials = zip(trial.split(2 * chunk_size), scales[pending].split(2 * chunk_size), strict=True)
        norms = torch.cat([_forward(chunk, columns)[1].sub_(target).mul_(scale).norm(dim=1) for chunk, scale in trials])
        trial_errors = norms.square() + (penalty * trial.square()).sum(1)
        is_improved = trial_errors < errors[pending]
        weights[pending[is_improved]] = trial[is_improved]
        errors[pending[is_improved]] = trial_errors[is_improved]
        factors = torch.where(is_improved, 1 / _DAMPING_FACTOR, _DAMPING_FACTOR)
        damping[pending] = (damping[pending] * factors).clamp(*_DAMPING_RANGE)
        pending = pending[~is_improved & (damping[pending] < _DAMPING_RANGE[1])]
        if len(pending) == 0:
            break
    return errors
