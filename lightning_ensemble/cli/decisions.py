"""Converts the `decision` section, or the equivalent options, to the arguments of `FilterPredictor.predict`."""

import re
import reprlib
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_ensemble.cli.console import print_note
from lightning_ensemble.tasks import Task, create_task
from lightning_ensemble.tasks.criterion import Criterion
from lightning_ensemble.tasks.decision_fitters import check_recall_support
from lightning_ensemble.uncertainty.calibration import Calibration
from lightning_ensemble.uncertainty.decisions import infer_positive_class
from lightning_ensemble.utilities.text import get_class_name

DECISION_KEYS = ("optimize", "min_recall", "costs")


def _parse_fraction(value: object) -> object:
    """Convert a text such as "0.9", "0,9" or "90%" to a number. `Criterion` validates the result."""
    if not isinstance(value, str):
        return value
    text = value.strip().replace(",", ".")
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError as error:
        raise ValueError(f"Expected `min_recall` to be as in 0.9 or CLASS=0.9, but got {value!r}.") from error


def _parse_min_recall(value: Any, classes: Sequence[str]) -> object:
    """Convert a number, a mapping, or texts such as "0.9" and "fraud=0.9" to a number or a dict by class index."""
    if isinstance(value, Mapping):
        pairs = [(str(name), recall) for name, recall in value.items()]
    else:
        entries = list(value) if isinstance(value, list | tuple) else [value]
        if len(entries) == 1 and "=" not in str(entries[0]):
            return _parse_fraction(entries[0])
        if not all("=" in str(entry) for entry in entries):
            raise ValueError(f"Expected `min_recall` to be one number, or CLASS=0.9 for each class, but got {value}.")
        pairs = [(name.strip(), recall) for name, _, recall in (str(entry).rpartition("=") for entry in entries)]
    # The table reader needs an optional dependency, which the other options do not.
    from lightning_ensemble.cli.cost_table import find_class_index

    recalls = {}
    for name, recall in pairs:
        if (index := find_class_index(name, classes)) is None:
            raise ValueError(f"Expected `min_recall` to name one of {reprlib.repr(classes)}, but got {name!r}.")
        if index in recalls:
            raise ValueError(f"Expected `min_recall` to name each class once, but got {name!r} twice.")
        recalls[index] = _parse_fraction(recall)
    return recalls


def parse_decision_options(
    section: Mapping[str, Any] | None, classes: Sequence[str] | None, task: Task | None = None
) -> dict[str, Any] | None:
    """Validate the options in `section`, and return them as a plain dict with one key, or None if none is set.

    The result holds class indices and the cost matrix itself, so a run can store it.

    Args:
        section: Any of `optimize`, `min_recall` and `costs`. `min_recall` is a number, or names classes as a mapping
            or as "CLASS=0.9". `costs` is the path of a table, or a list of rows.
        classes: The class names. Without them, each class is named by its index.
        task: The task. The default is single-label classification of `classes`.
    """
    arguments = {name: value for name, value in (section or {}).items() if value is not None}
    if not arguments:
        return None
    if unknown_keys := arguments.keys() - DECISION_KEYS:
        raise ValueError(f"Expected the keys of `decision` to be {list(DECISION_KEYS)}, but got {min(unknown_keys)!r}.")
    if len(arguments) > 1:
        values = " and ".join(f"`{name}={value}`" for name, value in arguments.items())
        raise ValueError(f"Expected one decision rule, but got {values}.")
    if task is None:
        if classes is None:
            raise ValueError("`decision` needs the class names. Give the DataModule a `classes` attribute.")
        task = create_task("multiclass", len(classes))
    names = [get_class_name(index, classes) for index in range(task.num_classes)]
    if "min_recall" in arguments:
        arguments["min_recall"] = _parse_min_recall(arguments["min_recall"], names)
    if isinstance(arguments.get("costs"), str | Path):
        from lightning_ensemble.cli.cost_table import read_cost_table

        path = Path(arguments["costs"]).expanduser()
        arguments["costs"] = read_cost_table(path, task.decision_fitter.get_cost_classes(names))
    criterion = Criterion.from_arguments(task.num_classes, names, **arguments)
    assert criterion is not None
    if criterion.costs is not None:
        task.decision_fitter.validate_costs(criterion.costs)
    return criterion.to_arguments()


def parse_decision(
    section: Mapping[str, Any] | None, classes: Sequence[str] | None, task: Task | None = None
) -> dict[str, Any] | None:
    """Run `parse_decision_options` on a configuration's `decision` section, with errors that name its keys."""
    try:
        return parse_decision_options(section, classes, task)
    except ValueError as error:
        raise ValueError(re.sub(rf"`({'|'.join(DECISION_KEYS)})\b", r"`decision.\1", str(error))) from error


def check_min_recall(decision: Mapping[str, Any] | None, task: Task, labels: Tensor, classes: Sequence[str]) -> None:
    """Raise before training if the validation `labels` cannot guarantee a `min_recall` in `decision`."""
    if (recalls := (decision or {}).get("min_recall")) is None:
        return
    if isinstance(recalls, float):
        index = infer_positive_class(task, labels, classes)
        recalls = dict.fromkeys(range(len(classes)) if index is None else [index], recalls)
    counts = task.count_classes(labels).tolist()
    for index, recall in recalls.items():
        check_recall_support(recall, counts[index], f"class {classes[index]!r}", "decision.min_recall")


def resolve_positive_class(
    decision: Mapping[str, Any] | None, calibration: Calibration | None, classes: Sequence[str] | None
) -> dict[str, Any]:
    """Return `decision`, with a single `min_recall` on two classes assigned to the positive one, and print which.

    A run's class indices are only alphabetical, so class 1 need not be the class of interest.
    """
    recall = (decision or {}).get("min_recall")
    index = None if calibration is None else infer_positive_class(calibration.task, calibration.labels, classes)
    if (decision or {}).get("optimize") == "f1" and index is not None and classes is not None:
        print_note(f"The F1 that is maximized is that of the class {classes[index]!r}.")
    if not isinstance(recall, float) or index is None or classes is None:
        return dict(decision or {})
    option = shlex.quote(f"{classes[1 - index]}={recall}")
    print_note(f"The recall of {recall} is for the class {classes[index]!r}. For the other, give it as {option}.")
    return {"min_recall": {index: recall}}
