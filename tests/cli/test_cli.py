import csv
import json
import os
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
import pytest

from lightning_ensemble.cli import config
from lightning_ensemble.cli.building import ResumeCheckpoint
from lightning_ensemble.cli.main import main
from tests import marks
from tests.cli.helpers import HEAD_PROBES_ONLY, SHORT, TABLE, capture_error, read_metrics, run_predict
from tests.data.test_images import write_images, write_random_images
from tests.data.test_table import HEADER, make_csv, make_rows

DIGITS = "data._target_=lightning_ensemble.data.sources.Digits"
PAPER_OVERRIDES = [
    DIGITS,
    "trainer.max_epochs=1",
    "filters.versions=2",
    "filters.steps=3",
    "filters.filter_steps=3",
    "study.deep_ensemble=2",
    "study.refine_steps=2",
]


@pytest.fixture
def table():
    Path("table.csv").write_text(make_csv())


@pytest.fixture(scope="module")
def _table_run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("table_run")
    with chdir(directory), mock.patch.dict(os.environ):
        Path("table.csv").write_text(make_csv())
        main([*TABLE, "output_dir=a"])
    return directory


@pytest.fixture
def table_run(_table_run_directory):
    """Copy `table.csv`, and the finished run `a` of `TABLE`, to the working directory."""
    shutil.copytree(_table_run_directory, ".", dirs_exist_ok=True)


def test_list_and_show_do_not_import_torch():
    code = (
        "import sys; from lightning_ensemble.cli.main import main; main(['list']); main(['show', 'table', 'seed=3'])\n"
    )
    code += "assert 'torch' not in sys.modules"
    output = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    assert all(name in output for name in config.get_builtin_recipes()) and "seed: 3" in output


@pytest.mark.parametrize("name", config.get_builtin_recipes())
def test_recipe_starts_with_its_command_and_copies_unchanged(name):
    assert config.get_builtin_recipes()[name].read_text().startswith(f"# lightning-ensemble run {name}")
    main(["copy", name, "mine.yaml"])
    assert config.load_config("mine.yaml", []) == config.load_config(name, [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["show", "quickstart", "trainer.max_epoch=3"], "Did you mean 'trainer.max_epochs'"),
        (["show", "quickstart", "trainer.stratgy=ddp"], "Did you mean 'trainer.strategy'"),
        (["show", "quickstart", "modle.lr=1"], "Did you mean 'model'"),
        (["show", "quickstart", "max_epochs=1"], "Did you mean 'trainer.max_epochs'"),
        (["show", "paper-toy", "filters.enabled=false"], "Unknown key 'filters.enabled'"),
        (["show", "quikstart"], "Did you mean 'quickstart'"),
        (["run", "table"], "needs `data.path="),
        (["run", "table", "data.path=absent.csv"], "no file absent.csv"),
        (["run", "quickstart", "model._target_=os.system"], "LightningModule class"),
        (["run", "quickstart", "trainer.strategy=none"], "trainer"),
        (["predict", ".", "new.csv"], "has no model.pt"),
    ],
)
def test_user_errors_print_one_line_and_write_no_files(arguments, message, capsys):
    assert message in capture_error(capsys, *arguments)
    assert not Path("runs").exists()


def test_string_keys_are_not_parsed_as_yaml():
    loaded = config.load_config("table", ["data.target=no", "output_dir=010", "data.path=a=${b}.csv"])
    lists = config.load_config("table", ["data.ignore=[No, 010,'a, b']", "data.missing=?", "data.group=[]"])["data"]
    assert (lists["ignore"], lists["missing"], lists["group"]) == (["No", "010", "a, b"], "?", [])
    Path("mine.yaml").write_text("extends: table\ndata: {target: no, ignore: [No, 010, 3]}")
    assert config.load_config("mine.yaml", [])["data"].items() >= {"target": "no"}.items()
    assert config.load_config("mine.yaml", [])["data"]["ignore"] == ["No", "010", 3]
    assert (loaded["data"]["target"], loaded["output_dir"], loaded["data"]["path"]) == ("no", "010", "a=${b}.csv")


@pytest.mark.parametrize("overrides", [[], ["boundary.rounds=2", "ensemble.members=2"], ["filters.enabled=false"]])
@marks.no_calibration
@marks.small_validation_set
def test_table_run_predict_and_export_agree(overrides, table_run, capsys):
    if overrides:
        shutil.rmtree("a")
        main([*TABLE, "output_dir=a", *overrides])
    Path("new.csv").write_text(make_csv([row[-2::-1] for row in [HEADER, *make_rows()]]))
    predicted = run_predict(capsys, "a", "new.csv")
    assert list(predicted[0]) == [
        "Patient ID",
        "prediction",
        "probability_ill",
        "probability_well",
        "uncertainty",
        "label_set",
        "accepted",
        "familiarity",
    ]
    assert (
        np.mean(
            [predicted_row["prediction"] == row[-1] for predicted_row, row in zip(predicted, make_rows(), strict=True)]
        )
        > 0.8
    )
    main(["export", "a"])
    session = onnxruntime.InferenceSession("a/model.onnx")
    cities, first = (
        json.loads(Path("a/model.onnx.json").read_text())["inputs"]["columns"][1]["categories"],
        make_rows()[0],
    )
    values = np.array([[first[1], cities.index(first[2].lower()), "nan", 19783]], dtype=np.float32)
    assert session.run(None, {"inputs": values})[0][0, 0] == pytest.approx(
        float(predicted[0]["probability_ill"]), abs=1e-4
    )


def test_runs_are_reproducible_and_never_overwrite(table_run, capsys):
    capsys.readouterr()
    assert "never overwrites" in capture_error(capsys, *TABLE, "output_dir=a")
    main(["run", "a/config.yaml"])
    assert read_metrics("runs/config") == read_metrics("a") and "ensemble/test_accuracy" in read_metrics("a")


def test_interrupted_run_resumes(table, monkeypatch):
    epochs, save_checkpoint = [], ResumeCheckpoint.on_train_end

    def interrupt_once(self, trainer, pl_module):
        save_checkpoint(self, trainer, pl_module)
        epochs.append(trainer.current_epoch)
        if epochs == [0, 1]:
            raise InterruptedError

    monkeypatch.setattr(ResumeCheckpoint, "on_train_epoch_end", interrupt_once)
    with pytest.raises(SystemExit):
        main(TABLE)
    main(TABLE)
    assert epochs == [0, 1, 2, 3]
    assert [path.name for path in Path("runs").iterdir()] == ["table"] and read_metrics("runs/table")


@marks.small_validation_set
@pytest.mark.filterwarnings("ignore:Skipped files that are not images")
def test_class_names_are_escaped_in_html_and_csv(tmp_path, capsys, render_figures):
    write_images(tmp_path / "photos", ("=1+1", "<img src=x onerror=alert(1)>$a_$"))
    main(
        [
            "run",
            "images",
            "data.path=photos",
            "model._target_=lightning_ensemble.models.PaperCNN",
            "data.label_noise=0.2",
            "data.image_size=35",
            *SHORT,
            *HEAD_PROBES_ONLY,
            "trainer.max_epochs=25",
        ]
    )
    assert "<img src=x" not in Path("runs/images/report.html").read_text()
    with open("runs/images/samples.csv") as file:
        assert not any(cell.startswith("=") for row in csv.reader(file) for cell in row)
    predicted = run_predict(capsys, "runs/images", "photos/=1+1")
    assert len(predicted) == 12 and {row["prediction"] for row in predicted} == {"'=1+1"}


def test_user_defined_model_and_datamodule_run_and_export():
    main(
        ["run", "quickstart", "model._target_=tests.helpers.Net", "data._target_=tests.helpers.BlobsDataModule", *SHORT]
    )
    assert read_metrics("runs/quickstart")["test_acc"] == pytest.approx(
        read_metrics("runs/quickstart")["ensemble/test_accuracy"]
    )
    main(["export", "runs/quickstart", "model.pt2"])


@pytest.mark.slow
def test_ddp_ranks_share_one_directory_and_wandb_run(table):
    command = [
        sys.executable,
        "-m",
        "lightning_ensemble",
        *TABLE,
        "trainer.devices=2",
        "trainer.strategy=ddp",
        "trainer.accelerator=cpu",
        "logger=wandb",
    ]
    subprocess.run(command, check=True, timeout=240)
    assert [path.name for path in Path("runs").iterdir()] == ["table"]
    assert read_metrics("runs/table")["ensemble/test_accuracy"] > 0.7
    assert len(list(Path("runs/table/wandb").glob("offline-run-*"))) == 1


@pytest.mark.parametrize(
    ("name", "overrides", "min_accuracy"),
    [
        ("mnist", [DIGITS, *SHORT, *HEAD_PROBES_ONLY], 0.2),
        ("cifar10", [DIGITS, *SHORT, *HEAD_PROBES_ONLY], 0.2),
        ("noisy-labels", ["trainer.max_epochs=12", "ensemble.members=2"], 0.9),
        ("gaussians", ["study.runs=3", "study.members=8", "study.cycles=15", "data.test_size=2000"], 0.75),
        ("diabetes", ["study.runs=2", "study.members=6", "study.cycles=10"], 0.68),
        ("paper-toy", ["trainer.max_steps=60", "model.lr=0.01", "filters.filter_steps=30", "filters.versions=2"], 0.6),
        ("paper-6a", PAPER_OVERRIDES, 0.0),
        *(
            pytest.param(f"paper-{figure}", PAPER_OVERRIDES, 0.0, marks=pytest.mark.slow)
            for figure in ("6b", "6c", "7a", "7b", "7c", "8")
        ),
    ],
)
def test_shortened_recipe_reaches_min_accuracy(name, overrides, min_accuracy, render_figures):
    main(["run", name, "output_dir=out", *overrides])
    assert min_accuracy < read_metrics("out")["ensemble/test_accuracy"] <= 1
    assert "data:image/png" in Path("out/report.html").read_text()
    assert "ensemble/test_accuracy" in Path("out/logs/version_0/metrics.csv").read_text()


def test_paper_recipe_plots_the_changed_images_of_a_directory():
    write_random_images("a", "b", "c", count=30)
    data = ["data._target_=lightning_ensemble.data.sources.Images", "data.path=photos"]
    main(["run", "paper-6b", "output_dir=out", *PAPER_OVERRIDES[1:], *data, "filters.lr=0.1"])
    metrics = read_metrics("out")
    assert metrics["corrected"] + metrics["spoilt"] > 0


def test_predict_on_a_table_imports_no_lightning(table_run):
    code = (
        "import sys; from lightning_ensemble.cli.main import main; main(['predict', 'a', 'table.csv']); "
        "assert not {'lightning', 'torchmetrics', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
