"""All console messages of the command line: status messages on stdout, and warnings and errors on stderr."""

import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

# Patterns of Python API advice in errors and warnings, and the equivalent command-line keys and options.
_ADVICE_REPLACEMENTS = {
    r"(Load the weights and call|Call) `filters\.fit\(.*?\)`\.": (
        "Run the same command again to resume, or add `filters.enabled=false` in a new `output_dir`."
    ),
    r"Fit them again with `filters\.fit\(.*?\)`\.": "Make a new run, with validation data.",
    r"Fit (them|the filters) with more,": (
        "Make a new run with more data or, without folds, a larger `data.val_fraction`,"
    ),
    r"`(coverage|risk)=": r"`--\1 ",
    r"`(coverage|risk)`": r"`--\1`",
    r"`(optimize|costs)=": r"`--\1 ",
    r"`(optimize|costs)`": r"`--\1`",
    r"`min_recall=": "`--min-recall ",
    r"`min_recall`": "`--min-recall`",
    r"`predict` cannot be used": "Label sets and acceptance cannot be given",
    r"Call `filters\.save`\.": "",
    r"`(name|weights|side|max_length)`": r"`model.\1`",
    r"`head=": "`filters.head=",
    r"`(start|form|rule|depth)=": r"`filters.\1=",
    r"`FilterSettings\(views=\(\)\)`": "`filters.views=[]`",
    r"`(layers|views)`": r"`filters.\1`",
    r"pass `rounds=1`": "set `boundary.rounds=1`",
    r"If the labels are elsewhere in the batch, pass `read_batch=.*?`\.": "",
    r"(Say where they are with|Pass) `read_batch=.*?`\.": "Have your DataModule give batches of (inputs, labels).",
}
_LIGHTNING_LOGGERS = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
# A user of the command line cannot act on these.
_IGNORED_WARNINGS = (
    r".*isinstance\(treespec, LeafSpec\)",
    r".*does not have many workers",
    r".*is smaller than the logging interval",
)

# A paper's experiment has many metrics. These fit on a screen, and `metrics.json` has all of them.
_MAX_LISTED_METRICS = 18
_STAGE_TITLES = {"test": "Test set", "val": "Validation set"}
# The label and the format of each metric that is shown for both the base model and the ensemble.
_COMPARED_METRICS = {
    "accuracy": ("Accuracy", ".2%"),
    "balanced_accuracy": ("Balanced accuracy", ".2%"),
    "micro_f1": ("Micro F1", ".2%"),
    "macro_f1": ("Macro F1", ".2%"),
    "average_precision": ("Average precision", ".2%"),
    "nll": ("Log loss", ".4f"),
    "ece": ("Calibration error", ".4f"),
}
_OTHER_METRICS = {
    "ensemble/test_uncorrected_accuracy": ("Accuracy on the uncorrected test set", ".2%"),
    "ensemble/test_uncorrected_average_precision": ("Average precision on the uncorrected test set", ".2%"),
    "labels/suspects": ("Suspected label errors in the training set", ",.0f"),
    "labels/f1": ("F1 of detecting the injected label errors", ".2%"),
    "labels/kept_round": ("Selected round", ".2g"),
}


def is_first_process() -> bool:
    """Return whether this is global rank 0. With `strategy=ddp`, Lightning reruns the command for each other rank."""
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))


def print_message(*lines: object) -> None:
    """Print each of `lines` to stdout, on rank 0 only."""
    if is_first_process():
        print(*lines, sep="\n", flush=True)


def print_note(message: str) -> None:
    """Print how an argument was interpreted, on rank 0 only. It goes to stderr, since stdout may hold predictions."""
    if is_first_process():
        print(f"note: {_format_single_line(message)}", file=sys.stderr)


def print_error(message: object) -> None:
    """Print `message` to stderr on one line, on any rank."""
    print(f"error: {_format_single_line(message)}", file=sys.stderr)


def _format_single_line(message: object) -> str:
    """Return `message` on one line, with command-line advice and with unprintable characters escaped."""
    text = str(message)
    for pattern, replacement in _ADVICE_REPLACEMENTS.items():
        text = re.sub(pattern, replacement, text)
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in " ".join(text.split()))


@contextmanager
def use_single_line_warnings() -> Iterator[None]:
    """Show each warning on one line, with command-line advice."""
    original_showwarning = warnings.showwarning

    def show_warning(*arguments: Any, **keywords: Any) -> None:
        # Importing Lightning replaces `formatwarning`, so it is overridden for each warning.
        original_formatwarning = warnings.formatwarning
        warnings.formatwarning = lambda message, *_, **__: f"warning: {_format_single_line(message)}\n"  # type: ignore[assignment]
        try:
            original_showwarning(*arguments, **keywords)
        finally:
            warnings.formatwarning = original_formatwarning

    warnings.showwarning = show_warning
    try:
        yield
    finally:
        warnings.showwarning = original_showwarning


@contextmanager
def suppress_lightning_messages() -> Iterator[None]:
    """Hide Lightning's INFO messages, and the warnings that concern its own code."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        for pattern in _IGNORED_WARNINGS:
            warnings.filterwarnings("ignore", pattern)
        for logger in map(logging.getLogger, _LIGHTNING_LOGGERS):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        yield


def _format_value(metrics: Mapping[str, float], name: str, number_format: str) -> str:
    deviation = metrics.get(f"{name}_std")
    return f"{metrics[name]:{number_format}}" + ("" if deviation is None else f" ± {deviation:{number_format}}")


def format_results(metrics: Mapping[str, float]) -> str:
    """Return a table that compares the base model with the ensemble or, for other experiments, a list of metrics."""
    stage = next((stage for stage in _STAGE_TITLES if f"ensemble/{stage}_base_nll" in metrics), None)
    if stage is None:
        names = [name for name in metrics if not name.endswith("_std")][:_MAX_LISTED_METRICS]
        return "\n".join(f"{name:<40}{_format_value(metrics, name, '.4f')}" for name in names)
    rows = [(_STAGE_TITLES[stage], "Base model", "Ensemble")]
    for name, (label, number_format) in _COMPARED_METRICS.items():
        keys = f"ensemble/{stage}_base_{name}", f"ensemble/{stage}_{name}"
        if all(key in metrics for key in keys):
            base, ensemble = (_format_value(metrics, key, number_format) for key in keys)
            rows.append((label, base, ensemble))
    lines = [f"{label:<18}{base:>18}{ensemble:>18}" for label, base, ensemble in rows]
    for name, (label, number_format) in _OTHER_METRICS.items():
        if name in metrics:
            lines.append(f"{label}: {_format_value(metrics, name, number_format)}")
    return "\n".join(lines)
