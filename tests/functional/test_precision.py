import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_ensemble import functional
from lightning_ensemble.functional.levenberg_marquardt import run_levenberg_marquardt_step
from lightning_ensemble.functional.numerics import use_full_precision
from lightning_ensemble.functional.projection import _measure_spacing


def round_to_matmul_precision(values):
    """Round a matmul's input to the bits that an accelerator keeps at the current precision."""
    dropped = {"highest": 0, "high": 13, "medium": 16}[torch.get_float32_matmul_precision()]
    if not dropped or values.dtype != torch.float32:
        return values
    return ((values.contiguous().view(torch.int32) + 2 ** (dropped - 1)) >> dropped << dropped).view(torch.float32)


class EmulatedTensorCores(TorchDispatchMode):
    """Most CPUs ignore `set_float32_matmul_precision`. Under this mode their matmuls obey it."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__.rstrip("_") in ("mm", "bmm", "addmm", "baddbmm"):
            args = (*args[:-2], round_to_matmul_precision(args[-2]), round_to_matmul_precision(args[-1]))
        return op(*args, **(kwargs or {}))


def compute_cdist_by_matmul(first, second):
    ones, other_ones = torch.ones(len(first), 1), torch.ones(len(second), 1)
    left = torch.cat([-2 * first, first.square().sum(1, keepdim=True), ones], 1)
    right = torch.cat([second, other_ones, second.square().sum(1, keepdim=True)], 1)
    return (left @ right.T).clamp_min(0).sqrt()


@pytest.fixture(params=["high", "medium"])
def run_in_low_precision(request, monkeypatch):
    """Return a function that calls its argument with low-precision matmuls."""

    def run(function):
        monkeypatch.setattr(torch, "cdist", compute_cdist_by_matmul)
        torch.set_float32_matmul_precision(request.param)
        try:
            with EmulatedTensorCores():
                result = function()
            assert torch.get_float32_matmul_precision() == request.param
            return result
        finally:
            torch.set_float32_matmul_precision("highest")

    return run


def test_emulation_reduces_precision(run_in_low_precision):
    matrix = torch.randn(40, 40)
    assert 1e-3 < (run_in_low_precision(lambda: matrix @ matrix) - matrix @ matrix).abs().max() < 0.2


@pytest.mark.parametrize(("distinct", "jitter"), [(400, 0.0), (10, 0.0), (10, 0.001), (10, 0.02), (1, 0.0)])
def test_spacing_matches_exact_distances(run_in_low_precision, distinct, jitter):
    sample = 0.5 * torch.randn(distinct, 64).repeat(400 // distinct, 1) + jitter * torch.randn(400, 64)
    distances = (sample[:128, None] - sample).double().square().mean(2).sqrt()
    expected = float(distances.masked_fill(distances < 0.005, torch.inf).amin(1).median().clamp_max(1))
    assert _measure_spacing(sample) == pytest.approx(expected, rel=1e-5)
    assert run_in_low_precision(lambda: _measure_spacing(sample)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("function", [functional.spectral_scores, functional.spectral_weights])
def test_pair_sums_use_full_precision(run_in_low_precision, function):
    # Enough pairs to be summed in single precision.
    labels = torch.randint(2, (1500,))
    votes = labels[:, None] ^ (torch.rand(1500, 24) < 0.3)
    assert torch.equal(run_in_low_precision(lambda: function(votes, labels)), function(votes, labels))


def test_levenberg_marquardt_uses_full_precision(run_in_low_precision):
    inputs, start = torch.randn(60, 2), torch.randn(5, 13)

    def train():
        weights, damping = start.clone(), torch.full((5,), 1e-3)
        for _ in range(5):
            run_levenberg_marquardt_step(weights, damping, inputs, inputs.norm(dim=1) > 1)
        return weights

    assert torch.equal(run_in_low_precision(train), train())


def test_precision_is_restored_after_an_error(run_in_low_precision):
    def fail():
        with pytest.raises(KeyError), use_full_precision(torch.device("cpu")):
            raise KeyError
        return torch.backends.cuda.matmul.allow_tf32

    assert run_in_low_precision(fail)


BACKEND_PRECISION_SCRIPT = """
import torch
from lightning_ensemble.functional.numerics import use_full_precision

matmul = torch.backends.cuda.matmul
for backend in (torch.backends, matmul):
    backend.fp32_precision = "tf32"
    with use_full_precision(torch.device("cpu")):
        print(matmul.fp32_precision)
    print(matmul.fp32_precision)
    backend.fp32_precision = "none"
    print(matmul.fp32_precision)
"""


def test_backend_precision_is_overridden_and_restored():
    """Use a subprocess, since PyTorch raises in a process that sets both the global and a per-backend precision."""
    process = subprocess.run(
        [sys.executable, "-c", BACKEND_PRECISION_SCRIPT], capture_output=True, text=True, check=True
    )
    assert process.stdout.split() == ["ieee", "tf32", "none"] * 2
