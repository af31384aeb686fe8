import csv
import json
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
import wandb
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger

from lightning_ensemble import BoundarySetCallback, Ensemble, FilterTrainingCallback, IndexedDataModule
from lightning_ensemble.cli.building import ResumeCheckpoint
from lightning_ensemble.cli.main import main
from lightning_ensemble.reporting.tracking import Tracker
from tests import marks
from tests.cli.helpers import HEAD_PROBES_ONLY, NO_LABEL_CHECK, SHORT, run_predict
from tests.data.test_images import write_images
from tests.helpers import (
    Net,
    make_blobs,
    make_fast_filters,
    make_loader,
    make_loaders,
    make_mlp,
    make_noisy_blobs,
    make_trainer,
)
from tests.models.hub import save_tiny_image_model

WANDB_RUN = [
    "run",
    "noisy-labels",
    "output_dir=out",
    "logger=wandb",
    "filters.width=16",
    "filters.steps=20",
    "trainer.max_epochs=10",
    "ensemble.members=2",
]


@pytest.fixture(autouse=True)
def _set_wandb_directories(monkeypatch, tmp_path):
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))


def find_wandb_logs():
    return sorted(Path("out").glob("wandb/offline-run-*/*.wandb"))


@cache
def read_log(log):
    """Parse a W&B log once, since each call starts a process."""
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", log]
    result = subprocess.run(command, capture_output=True, text=True)
    if "No such command" in result.stderr:
        pytest.skip("this wandb cannot read a run back")
    return list(map(json.loads, result.stdout.splitlines()))


def get_records(log, kind):
    return [record[kind] for record in read_log(log.resolve()) if record["type"] == kind]


def get_history(log, name, axis):
    rows = [record["item"] for record in get_records(log, "history")]
    return {row[axis]: row[name] for row in rows if name in row}


@pytest.mark.parametrize("log_model", [pytest.param(True, marks=pytest.mark.slow), False])
def test_offline_wandb_run_records_config_and_metrics(log_model):
    main([*WANDB_RUN, f"wandb.log_model={log_model}"])
    (log,) = find_wandb_logs()
    saved, files = json.loads(Path("out/metrics.json").read_text()), log.parent / "files"
    assert get_records(log, "run")[0]["config"]["update"]["data"]["label_noise"] == 0.2
    assert list(get_history(log, "ensemble/test_accuracy", "_step").values())[-1] == saved["ensemble/test_accuracy"]
    assert get_history(log, "round/suspects", "round")[2] == saved["labels/suspects"]
    assert list(get_history(log, "version/val_accuracy", "version")) == [1, 2, 3, 4]
    axes = {metric.get("glob_name"): metric.get("step_metric") for metric in get_records(log, "metric")}
    assert (axes["round/*"], axes["version/*"]) == ("round", "version")
    artifacts = json.dumps(get_records(log, "artifact"))
    for artifact in ("filters.pt", "ensemble.pt", "model.pt"):
        assert (f'"{artifact}"' in artifacts) == log_model
    (table,) = (json.loads(path.read_text()) for path in files.glob("media/table/suspects*"))
    assert table["columns"] == ["sample", "image", "label", "suggested", "score"] and len(table["data"]) == 48
    assert all(row[2] != row[3] and row[1] for row in table["data"])
    images = {path.name.split("_")[0] for path in files.glob("media/images/*.png")}
    assert images >= {"accuracy", "label", "reliability", "precision"}
    (page,) = files.glob("media/html/report*")
    assert page.read_text() == Path("out/report.html").read_text()


@marks.small_validation_set
@pytest.mark.filterwarnings("ignore:Skipped files that are not images")
def test_the_model_artifact_predicts_like_the_run(capsys, monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    monkeypatch.setattr(Tracker, "log_figure", lambda *_: None)
    write_images(Path("photos"))
    model = [f"model.name={save_tiny_image_model('tiny')}", "model.class_weight=balanced", "wandb.log_model=true"]
    main(["run", "images", "data.path=photos", *model, *WANDB_RUN[2:4], *SHORT, *HEAD_PROBES_ONLY, NO_LABEL_CHECK])
    expected = run_predict(capsys, "out", "photos")
    (log,) = find_wandb_logs()
    (artifact,) = (record for record in get_records(log, "artifact") if record["name"].startswith("model-"))
    for entry in artifact["manifest"]["contents"]:
        Path("download", entry["path"]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(entry["local_path"], Path("download", entry["path"]))
    for directory in ("out", "tiny"):
        shutil.rmtree(directory)
    assert {path.name for path in Path("download").iterdir()} == {"model.pt", "filters.pt", "backbone"}
    assert len(expected) == 24 and run_predict(capsys, "download", "photos") == expected


@pytest.mark.slow
def test_a_resume_continues_the_wandb_run(monkeypatch):
    def interrupt_at_epoch_5(self, trainer, pl_module):
        self.on_train_end(trainer, pl_module)
        if trainer.current_epoch == 5:
            raise InterruptedError

    monkeypatch.setattr(ResumeCheckpoint, "on_train_epoch_end", interrupt_at_epoch_5)
    with pytest.raises(SystemExit):
        main(WANDB_RUN)
    # The end of an interrupted process would do this.
    wandb.finish()
    main(WANDB_RUN)
    before, after = find_wandb_logs()
    assert get_records(before, "run")[0]["run_id"] == get_records(after, "run")[0]["run_id"]
    steps = [list(get_history(log, "train_loss", "trainer/global_step")) for log in (before, after)]
    assert steps[0] and steps[1] and steps[0] + steps[1] == list(range(9, steps[1][-1] + 1, 10))


def test_a_prefix_keeps_the_axes_and_the_artifacts_match():
    Path("out").mkdir()
    logger = WandbLogger(save_dir=Path("out").resolve(), prefix="fold1")
    # Lightning rejects `log_model` offline, so it is turned on afterwards.
    logger._log_model, best = True, ModelCheckpoint("best", monitor="val_loss", mode="max")
    make_trainer(make_fast_filters(), best, logger=logger, enable_checkpointing=True).fit(Net(), *make_loaders()[:2])
    logger.experiment.finish()
    (log,) = find_wandb_logs()
    axes = {metric.get("glob_name"): metric.get("step_metric") for metric in get_records(log, "metric")}
    assert list(get_history(log, "fold1-version/val_accuracy", axes["fold1-version/*"])) == [1, 2, 3, 4]
    staged = {
        entry["path"]: entry["local_path"]
        for artifact in get_records(log, "artifact")
        for entry in artifact["manifest"]["contents"]
    }
    served = Net.load_from_checkpoint(staged["model.ckpt"])
    assert FilterTrainingCallback.load(staged["filters.pt"]).fitted(served)


def test_csv_gets_the_scalars_and_tensorboard_the_figures_too():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    loggers, boundary = [CSVLogger("csv"), TensorBoardLogger("board")], BoundarySetCallback()
    data = IndexedDataModule(make_loader(*make_noisy_blobs()[:2]), make_loader(*make_blobs(50, seed=1)))
    make_trainer(boundary, make_fast_filters(), logger=loggers).fit(Ensemble(make_mlp, 2), data)
    expected = pytest.approx([values["val_accuracy"] for values in boundary.history])
    with open(Path(loggers[0].log_dir, "metrics.csv")) as file:
        assert [float(row["round/val_accuracy"]) for row in csv.DictReader(file) if row["round"]] == expected
    events = EventAccumulator(loggers[1].log_dir).Reload()
    assert [event.value for event in events.Scalars("round/val_accuracy")] == expected
    assert set(events.Tags()["images"]) == {"accuracy_by_version", "label_scores", "val_error_by_share"}


def test_callback_reports_show_corrections_and_suspects():
    model, filters, boundary, test = Net(lr=0.0), make_fast_filters(), BoundarySetCallback(), make_loaders()[2]
    make_trainer(filters, boundary).fit(model, make_loader(*make_noisy_blobs()[:2]), make_loaders()[1])
    filters.report("filters.html", model, test, classes=["<b>cat", "dog", "bird"])
    boundary.report("labels.html")
    inputs, labels = test.dataset.tensors
    was_correct, is_correct = (
        scores.argmax(1) == labels for scores in (model(inputs), filters.predictor(model)(inputs))
    )
    page = Path("filters.html").read_text()
    assert "The ensemble helped" in page and "&lt;b&gt;cat" in page
    assert f"The ensemble corrects {torch.sum(is_correct & ~was_correct)} " in page
    assert f" of {torch.sum(~is_correct)} incorrect predictions" in page
    assert f"{int(boundary.samples.suspect.sum())} of 300 training labels" in Path("labels.html").read_text()
