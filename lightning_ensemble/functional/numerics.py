"""Control of floating-point precision, and L-BFGS minimization of small convex problems."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

# Each backend has its own precision setting in addition to the global one.
_MATMUL_BACKENDS: tuple[Any, ...] = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]


def _get_matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:
        # PyTorch raises if the program has set the per-backend precisions instead.
        return "highest"


def _restore_precision(backend: Any, value: str) -> None:
    # A backend that inherited its precision must continue to inherit it.
    backend.fp32_precision = "none"
    if backend.fp32_precision != value:
        backend.fp32_precision = value


@contextmanager
def use_full_precision(device: torch.device) -> Iterator[None]:
    """Disable autocast, and the TF32 or bfloat16 matmuls that `torch.set_float32_matmul_precision` allows.

    Sums with cancellation and ill-conditioned systems need this.
    """
    global_precision = _get_matmul_precision()
    backend_precisions = [(backend, backend.fp32_precision) for backend in _MATMUL_BACKENDS]
    with ExitStack() as exit_stack:
        if global_precision != "highest" or any(value not in ("none", "ieee") for _, value in backend_precisions):
            # The global setting overwrites the per-backend ones, so it is restored first, and so registered last.
            for backend, value in backend_precisions:
                exit_stack.callback(_restore_precision, backend, value)
            exit_stack.callback(torch.set_float32_matmul_precision, global_precision)
            torch.set_float32_matmul_precision("highest")
        with torch.autocast(device.type, enabled=False):
            yield


def has_cpu_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 matmul instructions and oneDNN is available."""
    capabilities = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))


def get_widest_dtype(device: torch.device) -> torch.dtype:
    """Return the most precise floating-point dtype on `device`. Apple's MPS has no float64."""
    return torch.float32 if device.type == "mps" else torch.float64


def minimize_sum(terms: Callable[[Tensor], Iterable[Tensor]], start: Tensor, iterations: int = 50) -> Tensor:
    """Minimize the sum of `terms(x)` from `start` with L-BFGS. Each term's graph is freed before the next is built."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(start.device.type, enabled=False):
        point = start.clone().requires_grad_()
        solver = torch.optim.LBFGS([point], max_iter=iterations, tolerance_change=1e-7, line_search_fn="strong_wolfe")

        def compute_loss() -> Tensor:
            solver.zero_grad()
            total = point.new_zeros(())
            for term in terms(point):
                term.backward()
                total += term.detach()
            return total

        solver.step(compute_loss)
    return point.detach()
