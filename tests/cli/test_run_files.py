"""A run's files are neither overwritten, left incomplete, nor used when damaged."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from lightning_ensemble import LightningEnsembleWarning
from lightning_ensemble.cli.main import main
from lightning_ensemble.cli.saved_run import ConformalTargets, SavedRun
from lightning_ensemble.serialization import files
from lightning_ensemble.serialization.migrations import FORMAT_VERSION
from tests.cli.helpers import NO_LABEL_CHECK, TABLE, capture_error, read_metrics
from tests.data.test_table import HEADER, make_csv, make_rows

FIXTURES = Path(__file__).parents[1] / "formats" / f"format_{FORMAT_VERSION}"


@pytest.fixture
def _copy_runs():
    for name in ("table", "text"):
        shutil.copytree(FIXTURES / name, name)
        shutil.copy(FIXTURES / f"{name}.csv", ".")


@pytest.mark.usefixtures("_copy_runs")
@pytest.mark.parametrize("name", ["table/filters.pt", "table/model.pt", "text/backbone/model.safetensors"])
def test_zeroed_bytes_are_detected(name, capsys):
    content, run = Path(name).read_bytes(), name.partition("/")[0]
    for start in (len(content) * tenth // 10 for tenth in range(1, 10, 2)):
        Path(name).write_bytes(content[:start] + bytes(300) + content[start + 300 :])
        assert "damaged" in capture_error(capsys, "predict", run, f"{run}.csv")


@pytest.mark.usefixtures("_copy_runs")
@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("table/model.pt", "belongs to a run"),
        ("text/data-fingerprint", "belongs to a run"),
        ("audit/samples.csv", "or an audit"),
        ("audit", "is a directory"),
        ("p.xlsx", "end in .csv"),
    ],
)
def test_predict_rejects_an_unsafe_output_path(output, message, capsys):
    Path("audit").mkdir()
    for name in ("samples.csv", "report.html"):
        Path("audit", name).touch()
    assert message in capture_error(capsys, "predict", "table", "table.csv", "--output", output)


@pytest.mark.usefixtures("_copy_runs")
def test_predict_warns_about_unencodable_texts():
    header = Path("text.csv").read_text("utf-8").partition("\n")[0]
    Path("thai.csv").write_text(f"{header}\n{','.join(['ขอบคุณมาก'] * len(header.split(',')))}\n", "utf-8")
    with pytest.warns(LightningEnsembleWarning, match="cannot encode 1 of 1 texts"):
        list(SavedRun(Path("text")).predict_rows([Path("thai.csv")], {}, ConformalTargets(0.8, 0.5, False)))


def test_a_write_removes_only_abandoned_partial_files():
    abandoned, recent = (Path(f".out.csv.{digit * 32}.partial") for digit in "01")
    for path in (abandoned, recent):
        path.touch()
    os.utime(abandoned, (0, 0))
    files.write_text("out.csv", "")
    assert list(Path().glob(".*.partial")) == [recent]


def test_multiple_seeds_report_mean_and_standard_deviation_and_omit_undefined_precision():
    table = make_rows(120)
    for row in table[:4]:
        row[-1] = "rare"
    Path("table.csv").write_text(make_csv([HEADER, *table]))
    (partial := Path(f"run/.model.pt.{'0' * 32}.partial")).parent.mkdir()
    partial.touch()
    main([*TABLE, "seed=[0,1]", "output_dir=run", NO_LABEL_CHECK])
    saved_metrics = read_metrics("run")
    assert saved_metrics["ensemble/test_recall/rare"] == 0 and "ensemble/test_precision/rare" not in saved_metrics
    losses = [read_metrics(f"run/seed-{seed}")["ensemble/test_nll"] for seed in (0, 1)]
    assert saved_metrics["ensemble/test_nll"] == pytest.approx(np.mean(losses))
    assert saved_metrics["ensemble/test_nll_std"] == pytest.approx(np.std(losses, ddof=1))
    assert not partial.exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [(["wandb.offline=true", "wandb.log_model=true"], "cannot be combined"), (["wandb.project=a/b"], "wandb.entity")],
)
def test_invalid_wandb_settings_fail_before_training(overrides, message, capsys):
    Path("table.csv").write_text(make_csv())
    assert message in capture_error(capsys, *TABLE, "logger=wandb", *overrides)
    assert not Path("runs").exists()
