"""Commands and output readers for tests of the command line."""

import csv
import io
import json
from pathlib import Path

import pytest

from lightning_ensemble.cli.main import main

SHORT = ["trainer.max_epochs=4", "filters.width=16", "filters.steps=20", "trainer.enable_progress_bar=false"]
# Folds multiply the cost of a run and of its export, so only the tests that need them have them.
TABLE = ["run", "table", "data.path=table.csv", "data.target=outcome", "data.folds=1", *SHORT]
# The search for label issues is the most expensive part of a short run.
NO_LABEL_CHECK = "boundary.enabled=false"
HEAD_PROBES_ONLY = ["filters.layers=[]", "filters.views=[]"]


def read_metrics(directory):
    return json.loads(Path(directory, "metrics.json").read_text())


def capture_error(capsys, *arguments):
    """Run a command that must exit with 1, and return its one line of stderr."""
    with pytest.raises(SystemExit) as exit_info:
        main(arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert exit_info.value.code == 1
    return line


def run_predict(capsys, *arguments):
    capsys.readouterr()
    main(["predict", *arguments])
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
