"""Selects and locks the output directory, so that no run overwrites another or resumes on different data."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from lightning_ensemble.cli.config import Config, format_yaml
from lightning_ensemble.cli.console import is_first_process, print_message
from lightning_ensemble.utilities.errors import import_optional

CONFIG_FILE = "config.yaml"
FINGERPRINT_FILE = "data-fingerprint"
METRICS_FILE = "metrics.json"
REPORT_FILE = "report.html"
SAMPLES_FILE = "samples.csv"
SPLITS_FILE = "splits.csv"
MODEL_FILE = "model.pt"
FILTERS_FILE = "filters.pt"
CHECKPOINT_FILE = "checkpoints/last.ckpt"
BACKBONE_DIRECTORY = "backbone"

_OUTPUTS = (REPORT_FILE, SAMPLES_FILE, SPLITS_FILE, MODEL_FILE, FILTERS_FILE, BACKBONE_DIRECTORY, CHECKPOINT_FILE)
_LOCK_FILE = ".lock"
_CONFIG_HEADER = "# Repeat this run with: lightning-ensemble run THIS_FILE\n"
# Lightning starts the other ranks with this process's environment, and they must use the same directory.
_DIRECTORY_VARIABLE = "LIGHTNING_ENSEMBLE_RUN_DIRECTORY"


def serialize_config(config: Config) -> str:
    """Return the text of `CONFIG_FILE`. It has no `output_dir`, so that running the file writes to a new directory."""
    return _CONFIG_HEADER + format_yaml(config | {"output_dir": None})


def is_run_file(path: Path) -> bool:
    """Return whether `path` is one of the files that a run or an audit has written into its output directory."""
    path = path.resolve()
    names = (*_OUTPUTS, CONFIG_FILE, FINGERPRINT_FILE, METRICS_FILE, "logs", "checkpoints")
    markers = (FINGERPRINT_FILE, MODEL_FILE, REPORT_FILE)
    run_directories = (parent for parent in path.parents if any((parent / name).exists() for name in markers))
    return path.exists() and any(path.relative_to(directory).parts[0] in names for directory in run_directories)


def _find_conflict(directory: Path, config_text: str, fingerprint: str, is_explicit: bool) -> str | None:
    """Return the reason why a run cannot use `directory`, or None if it can."""
    if (directory / METRICS_FILE).exists():
        return "contains a finished run"
    if not (directory / CONFIG_FILE).exists():
        return next((f"already contains {name}" for name in _OUTPUTS if (directory / name).exists()), None)
    saved_text = (directory / CONFIG_FILE).read_text("utf-8")
    # A run that failed before training, as with an invalid setting, leaves only its configuration.
    names = {path.name for path in directory.iterdir()} - {_LOCK_FILE, FINGERPRINT_FILE}
    is_unstarted = names == {CONFIG_FILE} and saved_text.startswith(_CONFIG_HEADER)
    if is_unstarted and is_explicit:
        return None
    if saved_text != config_text:
        return "contains a run with other settings"
    if not (directory / FINGERPRINT_FILE).exists():
        return None if is_unstarted else "contains a run with no data fingerprint"
    if (directory / FINGERPRINT_FILE).read_text("utf-8") != fingerprint:
        return "contains an interrupted run whose data has changed"
    return None


@contextmanager
def _try_lock(directory: Path) -> Iterator[bool]:
    """Yield whether the lock on `directory` was acquired. The OS releases it if the process is killed."""
    filelock = import_optional("filelock", "recipes")
    created_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(directory / _LOCK_FILE, timeout=0)
    try:
        # Some cluster file systems have no locks.
        with suppress(NotImplementedError):
            lock.acquire()
    except filelock.Timeout:
        yield False
        return
    try:
        yield True
    finally:
        lock.release()
        with suppress(OSError):
            (directory / _LOCK_FILE).unlink(missing_ok=True)
            for path in created_directories:
                path.rmdir()


@contextmanager
def acquire_output_directory(
    output_dir: object, name: str, config_text: str = "", fingerprint: str = ""
) -> Iterator[Path]:
    """Lock and yield `output_dir` or, if it is None, the first usable one of `runs/NAME`, `runs/NAME-2`, ...

    The directory of an interrupted run is reused only if it has the same `config_text` and data `fingerprint`.
    """
    is_explicit = output_dir is not None
    candidates = (Path("runs", name if number == 1 else f"{name}-{number}") for number in count(1))

    def find_conflict(directory: Path) -> str | None:
        return _find_conflict(directory, config_text, fingerprint, is_explicit)

    if not is_first_process():
        available = (directory for directory in candidates if find_conflict(directory) is None)
        yield Path(os.environ.get(_DIRECTORY_VARIABLE) or str(output_dir or next(available))).expanduser()
        return
    for directory in [Path(str(output_dir)).expanduser()] if is_explicit else candidates:
        with ExitStack() as stack:
            conflict = find_conflict(directory)
            if conflict is None:
                has_lock = stack.enter_context(_try_lock(directory))
                # Check again, since another run may have used the directory before the lock was acquired.
                conflict = find_conflict(directory) if has_lock else "is locked by a run in progress"
            if conflict is None:
                os.environ[_DIRECTORY_VARIABLE] = str(directory)
                stack.callback(os.environ.pop, _DIRECTORY_VARIABLE, None)
                # This process holds the lock, so any partial files are from a killed process.
                for pattern in (".*.partial", "checkpoints/.*.partial", "seed-*/**/.*.partial"):
                    for path in filter(Path.is_file, directory.glob(pattern)):
                        path.unlink()
                yield directory
                return
        if is_explicit:
            raise FileExistsError(f"{directory} {conflict}, and a run never overwrites. Choose another `output_dir`.")
        if "changed" in conflict:
            print_message(f"{directory} {conflict}, so this run starts from scratch in another directory.")
