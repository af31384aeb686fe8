"""Runs the scenarios in a subprocess: python -m tests.devices.job DEVICE SETTING [SCENARIO ...].

DEVICE is cpu, cuda or mockdevice (the fake accelerator). The fake accelerator, determinism, TF32 and a process group
each change global state.
"""

import json
import logging
import os
import subprocess
import sys
import time
import traceback
import warnings
from pathlib import Path

import pytest
import torch

from lightning_ensemble import LightningEnsembleWarning
from lightning_ensemble.features import extraction
from tests.devices.device_config import SETTINGS, DeviceConfig
from tests.devices.fake_accelerator_checks import CHECKS
from tests.devices.scenarios import SCENARIOS

_RESULTS_FILE = "results.json"


def launch_job(directory, device, setting):
    """Run the job, and return each scenario's outcome by name."""
    command = [sys.executable, "-m", "tests.devices.job", device, setting]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, timeout=300)
    assert (directory / _RESULTS_FILE).exists(), process.stdout + process.stderr
    return json.loads((directory / _RESULTS_FILE).read_text())


def assert_passed(outcome):
    """Skip the calling test if its scenario was skipped, and fail it if the scenario failed."""
    status, details = outcome
    if status == "skipped":
        pytest.skip(details)
    assert status == "passed", details


def _run_scenario(scenario, config, violations):
    torch.manual_seed(0)
    violations.clear()
    errors = []

    def record_warning(message, category, filename, lineno, file=None, line=None):
        # A callback that fails only warns, from inside its handler. That is an error here.
        if issubclass(category, LightningEnsembleWarning):
            errors.append(f"{traceback.format_exc() if sys.exc_info()[0] else ''}The package warned: {message}")

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = record_warning
        try:
            scenario(config)
        except pytest.skip.Exception as reason:
            return "skipped", str(reason)
        except (Exception, pytest.fail.Exception):
            errors.append(traceback.format_exc())
    errors += violations
    return "failed" if errors else "passed", "\n\n".join(errors)


def main(device, setting, *names):
    if setting not in SETTINGS:
        raise SystemExit(f"Expected a setting from {SETTINGS}, but got {setting!r}.")
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    scenarios, violations = SCENARIOS, []
    if device == "mockdevice":
        from tests.devices import fake_accelerator

        # CUDA keeps the cached features on the device, within a budget.
        extraction.get_device_budget = lambda device: 2**30
        scenarios, violations = CHECKS + SCENARIOS, fake_accelerator.violations
    config = DeviceConfig(torch.device("cpu") if device == "cpu" else torch.device(device, 0), setting)
    results = {}
    for scenario in scenarios:
        if scenario.__name__ in names or not names:
            start = time.perf_counter()
            status, details = results[scenario.__name__] = _run_scenario(scenario, config, violations)
            print(f"{scenario.__name__} {status} in {time.perf_counter() - start:.1f} s", details, flush=True)
    Path(_RESULTS_FILE).write_text(json.dumps(results))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    return any(status == "failed" for status, _ in results.values())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
