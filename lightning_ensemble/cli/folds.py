"""Decides whether a run's configuration allows cross-validation. The data then decides whether it needs it."""

from lightning_ensemble.cli.backbones import has_frozen_backbone
from lightning_ensemble.cli.building import import_target_class
from lightning_ensemble.cli.config import Config
from lightning_ensemble.data.sources.in_memory import InMemoryData
from lightning_ensemble.models import TableEnsemble


def _find_conflict(config: Config) -> str | None:
    """Return a setting of `config` that cannot be combined with folds, or None."""
    if config["experiment"] != "classify":
        return f"experiment={config['experiment']}"
    boundary, views = config["boundary"], config["filters"].get("views")
    if boundary.get("enabled", True) and boundary.get("rounds", 1) != 1:
        return f"boundary.rounds={boundary['rounds']}"
    if views and views != "auto":
        return f"filters.views={views}"
    if config["data"].get("augment") and not has_frozen_backbone(config["model"]):
        return "data.augment=true"
    return next((f"ensemble.{key}={value}" for key, value in config["ensemble"].items() if value), None)


def resolve_folds(config: Config) -> Config:
    """Return `config`, with `data.folds=auto` disabled unless the model is cheap to fit and has filters.

    Raises:
        ValueError: `data.folds` is a number that conflicts with another setting.
    """
    folds = config["data"].get("folds")
    if folds in (None, 1) or not issubclass(import_target_class(config["data"], "data"), InMemoryData):
        return config
    conflict = _find_conflict(config)
    if folds != "auto":
        if conflict is not None:
            raise ValueError(f"`data.folds={folds}` cannot be combined with `{conflict}`. Change one of them.")
        return config
    is_cheap = import_target_class(config["model"], "model") is TableEnsemble or has_frozen_backbone(config["model"])
    if is_cheap and conflict is None and config["filters"].get("enabled", bool(config["filters"])):
        return config
    return config | {"data": config["data"] | {"folds": None}}
