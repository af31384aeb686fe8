"""The console output of a run."""

import io
import subprocess
import sys
from pathlib import Path

from lightning_ensemble.cli.console import format_results
from lightning_ensemble.utilities.text import make_progress_bar
from tests.cli.helpers import read_metrics


def test_quickstart_is_accurate_and_prints_only_the_data_the_result_and_the_report_path():
    command = [sys.executable, "-m", "lightning_ensemble", "run", "quickstart", "trainer.accelerator=cpu"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    lines = [line for line in process.stdout.splitlines() if not line.startswith("Warning: ")]
    saved_metrics = read_metrics("runs/quickstart")
    assert process.stderr == "" and len(lines) <= 10
    assert lines[0] == "Read 1,797 samples of Digits: 1,069 for training, 189 for validation and 539 for testing."
    accuracies = [f"{saved_metrics[name]:.2%}" for name in ("ensemble/test_base_accuracy", "ensemble/test_accuracy")]
    assert lines[2].split() == ["Accuracy", *accuracies]
    assert lines[-1] == "The report is runs/quickstart/report.html"
    assert 0.93 < saved_metrics["ensemble/test_accuracy"] <= 1
    assert "data:image/png" in Path("runs/quickstart/report.html").read_text()
    assert "ensemble/test_accuracy" in Path("runs/quickstart/logs/version_0/metrics.csv").read_text()


def test_nested_progress_bars_share_one_line(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    for _ in make_progress_bar(range(2), "Outer"):
        assert list(make_progress_bar(range(3), "Inner")) == [0, 1, 2]
    output = terminal.getvalue()
    assert "Outer" in output and "Inner" in output and "\n" not in output


def test_results_over_seeds_show_the_standard_deviation():
    values = {"ensemble/val_base_nll": 0.5, "ensemble/val_nll": 0.25, "ensemble/val_nll_std": 0.125}
    assert format_results(values).splitlines()[1].split() == ["Log", "loss", "0.5000", "0.2500", "±", "0.1250"]
    assert format_results({"error": 0.5}).split() == ["error", "0.5000"]
