"""Compares the time and peak memory of two implementations of a workload."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from common import time_call

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _read_memory_megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


@dataclass
class Measurement:
    """The elapsed time, the peak increase in resident memory (Linux only), and the return value of a call."""

    seconds: float
    megabytes: float
    result: Any


def measure_call(function: Callable[[], Any]) -> Measurement:
    def run_synchronized() -> Any:
        result = function()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return result

    Path("/proc/self/clear_refs").write_text("5")
    initial_megabytes = _read_memory_megabytes("VmRSS")
    seconds, result = time_call(run_synchronized)
    return Measurement(seconds, max(0, _read_memory_megabytes("VmHWM") - initial_megabytes), result)


def measure_interleaved(*functions: Callable[[], Any], repeats: int) -> list[Measurement]:
    """Return each function's minimum time and maximum memory. Interleaving exposes all to the same system load."""
    repetitions = [[measure_call(function) for function in functions] for _ in range(repeats)]
    return [
        Measurement(min(run.seconds for run in runs), max(run.megabytes for run in runs), runs[-1].result)
        for runs in zip(*repetitions, strict=True)
    ]


@dataclass
class Comparison:
    """The measurements of this package and of a baseline. `agreement` describes how well their results match."""

    workload: str
    baseline_name: str
    ours: Measurement
    theirs: Measurement
    agreement: str

    def format_cells(self) -> list[str]:
        costs = [f"{run.seconds:.3g} s, {run.megabytes:.0f} MB" for run in (self.ours, self.theirs)]
        ratio = self.theirs.seconds / self.ours.seconds
        return [self.workload, self.baseline_name, *costs, f"{ratio:.2f}x", f"{1 / ratio:.2f}x", self.agreement]


def check_agreement(ours: float, theirs: float, tolerance: float, metric_name: str) -> str:
    """Return both values as text. Raise `AssertionError` if they differ by more than `tolerance`."""
    if abs(ours - theirs) > tolerance:
        raise AssertionError(f"Expected {metric_name} to agree within {tolerance}, but got {ours} and {theirs}.")
    return f"{metric_name} {ours:.3f} and {theirs:.3f}"
