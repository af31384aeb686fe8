"""Builds the data, the model, the logger and the Trainer from the sections of a configuration."""

import importlib
import inspect
import math
import os
import sys
import time
import uuid
from collections.abc import Callable, Sized
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import lightning.pytorch as unified
import pytorch_lightning as standalone
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.loggers import Logger

from lightning_ensemble.cli.config import Config
from lightning_ensemble.cli.output_directory import CHECKPOINT_FILE
from lightning_ensemble.data.sequential import to_loader_list
from lightning_ensemble.data.sources.in_memory import InMemoryData
from lightning_ensemble.data.sources.summary import DataSummary, format_count
from lightning_ensemble.ensemble.module import Ensemble
from lightning_ensemble.serialization import files, formats
from lightning_ensemble.utilities.errors import import_optional
from lightning_ensemble.utilities.lightning_compat import AnyDataModule, AnyModule, Callback, Trainer
from lightning_ensemble.utilities.seeding import preserve_rng_state
from lightning_ensemble.utilities.text import make_progress_bar

_DATAMODULE_CLASSES = (unified.LightningDataModule, standalone.LightningDataModule)
_MODULE_CLASSES = (unified.LightningModule, standalone.LightningModule)
_KEYWORD_PARAMETER_KINDS = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_LOGGERS = ("csv", "tensorboard", "wandb", "none")


def import_target_class(section: Config, name: str) -> type:
    """Import the `_target_` of section `name`, and check its base class so that a file cannot call any function."""
    path = str(section.get("_target_"))
    module, _, attribute = path.replace(":", ".").rpartition(".")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        target = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"`{name}._target_={path}` cannot be imported: {error}") from error
    base_classes = _DATAMODULE_CLASSES if name == "data" else _MODULE_CLASSES
    if not (inspect.isclass(target) and issubclass(target, base_classes)):
        raise ValueError(f"Expected `{name}._target_` to be a {base_classes[0].__name__} class, but got {path}.")
    return target


def find_constructor_parameters(target: type) -> dict[str, type]:
    """Map each parameter of `target.__init__` to the class that declares it. `**kwargs` leads to base classes."""
    owners: dict[str, type] = {}
    for parent in (parent for parent in target.__mro__ if "__init__" in vars(parent)):
        parameters = list(inspect.signature(vars(parent)["__init__"]).parameters.values())[1:]
        for parameter in parameters:
            if parameter.kind in _KEYWORD_PARAMETER_KINDS:
                owners.setdefault(parameter.name, parent)
        if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
            break
    return owners


def get_constructor_parameters(target: type) -> list[str]:
    """Return the parameter names of `target.__init__`, including those that `**kwargs` forwards to base classes."""
    return list(find_constructor_parameters(target))


def _add_default_arguments(section: Config, name: str, defaults: Config) -> dict[str, Any]:
    """Return `section` with the `defaults` that its class accepts and that it does not set."""
    accepted = get_constructor_parameters(import_target_class(section, name))
    return {key: value for key, value in defaults.items() if key in accepted} | dict(section)


def make_factory(section: Config, name: str) -> Callable[[], Any]:
    """Check the section's arguments against its class, and return a function that builds an instance."""
    target = import_target_class(section, name)
    arguments = {key: value for key, value in section.items() if key != "_target_"}
    try:
        inspect.signature(target).bind(**arguments)
    except TypeError as error:
        target_path = section["_target_"]
        raise ValueError(f"`{name}._target_={target_path}`: {error}. Set it with `{name}.KEY=value`.") from error
    return partial(target, **arguments)


def build_data(config: Config) -> AnyDataModule:
    """Seed the random generators, and build and set up the DataModule of `config`."""
    unified.seed_everything(config["seed"], workers=True, verbose=False)
    data = make_factory(_add_default_arguments(config["data"], "data", {"seed": config["seed"]}), "data")()
    data.prepare_data()
    data.setup("fit")
    return data


def summarize_data(data: AnyDataModule) -> DataSummary:
    """Summarize `data` for a report. For a user-defined DataModule, only the size is known."""
    if isinstance(data, InMemoryData):
        return data.summary
    with preserve_rng_state():
        datasets = [getattr(loader, "dataset", None) for loader in to_loader_list(data.train_dataloader())]
    sizes = [len(dataset) for dataset in datasets if isinstance(dataset, Sized)]
    size_text = f", with {format_count(sum(sizes), 'sample')} in its training dataset" if sizes else ""
    return DataSummary(f"The data and its splits come from {type(data).__name__}{size_text}.")


def get_model_section(config: Config, data: AnyDataModule) -> dict[str, Any]:
    """Return the `model` section, with the arguments that `data` determines, such as the number of classes."""
    data_arguments = data.model_arguments() if hasattr(data, "model_arguments") else {}
    return _add_default_arguments(config["model"], "model", data_arguments)


def build_model(section: Config, ensemble: Config | None = None) -> AnyModule:
    """Build the model in `section` or, given `ensemble` settings, an Ensemble of such models."""
    factory = make_factory(section, "model")
    return factory() if ensemble is None else Ensemble(factory, **ensemble)


def _get_lightning_package(model: object) -> ModuleType:
    """Return `pytorch_lightning` if `model` is one of its modules, and otherwise `lightning.pytorch`."""
    is_standalone = isinstance(model, standalone.LightningModule) and not isinstance(model, unified.LightningModule)
    return standalone if is_standalone else unified


def check_logger(config: Config) -> None:
    """Raise if the logger is unknown, if its package is missing, or if its settings are invalid."""
    logger_name = str(config["logger"]).lower()
    if logger_name not in _LOGGERS:
        raise ValueError(f"Expected `logger` to be one of {_LOGGERS}, but got {config['logger']!r}.")
    if logger_name in ("wandb", "tensorboard"):
        import_optional(logger_name, logger_name)
    settings = config["wandb"] if logger_name == "wandb" else {}
    if settings.get("offline") and settings.get("log_model"):
        raise ValueError("`wandb.log_model` uploads the model, so it cannot be combined with `wandb.offline=true`.")
    if characters := sorted(set(str(settings.get("project", ""))) & set("/\\#?%:")):
        raise ValueError(
            f"Expected `wandb.project` without {' '.join(characters)}, but got {settings['project']!r}. "
            "Set the team with `wandb.entity`."
        )


def build_logger(config: Config, directory: Path, model: object = None) -> Logger | Literal[False]:
    """Build the logger from the Lightning package of `model`. Return False for "none", as a Trainer expects."""
    loggers = importlib.import_module(f"{_get_lightning_package(model).__name__}.loggers")
    logger_name = str(config["logger"]).lower()
    if logger_name == "none":
        return False
    if logger_name != "wandb":
        return (loggers.CSVLogger if logger_name == "csv" else loggers.TensorBoardLogger)(directory, name="logs")
    # The id is stored in the output directory, so that resuming continues the same W&B run.
    run_id_path = directory / "wandb-id"
    if not run_id_path.exists():
        files.write_text(run_id_path, os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12])
    settings = {
        "project": "lightning-ensemble",
        "name": directory.name,
        "id": run_id_path.read_text(),
        "config": dict(config),
    }
    return loggers.WandbLogger(save_dir=directory.resolve(), **settings | config["wandb"])


def close_logger(config: Config) -> None:
    """Finish the W&B run. It stays open after a fit, and the next seed would log to it."""
    if str(config["logger"]).lower() == "wandb":
        import_optional("wandb", "wandb").finish()


class ResumeCheckpoint(Callback):
    """Saves `last.ckpt` at the end of an epoch, at most every `min_interval_seconds` to limit the overhead."""

    def __init__(self, directory: Path, min_interval_seconds: float = 2.0) -> None:
        self.min_interval_seconds = min_interval_seconds
        self.path = directory / CHECKPOINT_FILE
        self.last_save_time = -min_interval_seconds

    def find_checkpoint(self) -> Path | None:
        """Return the checkpoint to resume from, or None if there is none. Raise `ValueError` if it is corrupt."""
        if not self.path.exists():
            return None
        if not formats.has_valid_checksums(self.path):
            raise ValueError(
                f"The checkpoint {self.path} is damaged. "
                "Delete it to train from the start, or choose another `output_dir`."
            )
        return self.path

    def on_train_epoch_end(self, trainer: Trainer, pl_module: AnyModule) -> None:
        if trainer.strategy.broadcast(time.monotonic() - self.last_save_time >= self.min_interval_seconds):
            self.on_train_end(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: AnyModule) -> None:
        partial_path = self.path.with_suffix(".partial")
        trainer.save_checkpoint(partial_path, weights_only=False)
        if trainer.is_global_zero:
            partial_path.replace(self.path)
        self.last_save_time = time.monotonic()


class _SingleLineProgressBar(unified.callbacks.ProgressBar, standalone.callbacks.ProgressBar):  # type: ignore[misc]
    """Shows one bar for a whole fit or test, on the line that the callbacks' bars also use."""

    def __init__(self) -> None:
        super().__init__()
        self.is_enabled = True
        self._bar: Any = None

    def disable(self) -> None:
        self.is_enabled = False

    def enable(self) -> None:
        self.is_enabled = True

    def _open_bar(self, description: str, total: float) -> None:
        self._bar = make_progress_bar(None, description, int(total) if 0 < total < math.inf else None, self.is_enabled)

    def _close_bar(self, *_: object, **__: object) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def on_train_start(self, trainer: Trainer, *_: object) -> None:
        remaining_steps = trainer.estimated_stepping_batches - trainer.global_step
        self._open_bar(f"Training on {trainer.strategy.root_device}", remaining_steps * trainer.accumulate_grad_batches)

    def on_test_start(self, trainer: Trainer, *_: object) -> None:
        self._open_bar("Testing", sum(trainer.num_test_batches))

    def _advance_bar(self, *_: object, **__: object) -> None:
        self._bar.update()

    def on_validation_end(self, trainer: Trainer, *_: object) -> None:
        if self._bar is not None:
            self._bar.set_postfix(trainer.progress_bar_metrics, refresh=False)

    on_train_batch_end = on_test_batch_end = _advance_bar
    on_train_end = on_test_end = on_exception = _close_bar


def build_trainer(settings: Config, model: object = None, **overrides: object) -> Trainer:
    """Build a Trainer from the package of `model`. `overrides` take precedence over `settings`."""
    quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    arguments: dict[str, Any] = quiet | settings | overrides
    if arguments.get("enable_progress_bar", True):
        # It is first, so that its bar is closed before the other callbacks' work at the end of training.
        arguments["callbacks"] = [_SingleLineProgressBar(), *arguments.get("callbacks", [])]
    try:
        return _get_lightning_package(model).Trainer(**arguments)
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise ValueError(f"The `trainer` settings are invalid: {error}") from error
