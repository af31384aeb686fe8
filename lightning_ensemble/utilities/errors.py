"""The package's exceptions and its warning class."""

import importlib
import os
import warnings
from types import ModuleType

_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep


class LightningEnsembleWarning(UserWarning):
    """The category of every warning that this package emits."""


def emit_warning(message: str) -> None:
    """Emit a `LightningEnsembleWarning` that is attributed to the first caller outside this package."""
    warnings.warn(message, LightningEnsembleWarning, stacklevel=2, skip_file_prefixes=(_PACKAGE_DIRECTORY,))


class UnsupportedSetupError(ValueError):
    """The model, the data or the Trainer cannot be handled as given."""


class UnsupportedTaskError(UnsupportedSetupError):
    """The targets are neither a class nor a set of labels for each sample."""


class MissingFiltersError(RuntimeError):
    """There are no filters for the model's current weights."""


class MissingExtraError(ImportError):
    """An optional dependency is not installed."""


def import_optional(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise `MissingExtraError` with the command that installs `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs `{error.name}`, which is not installed. "
            f'In a clone of lightning_ensemble, run: pip install ".[{extra}]"'
        ) from error
