"""Converts `model.class_weight`, which is "balanced" or a mapping by class name, to one weight per class."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lightning_ensemble.cli.building import find_constructor_parameters, import_target_class
from lightning_ensemble.cli.config import Config
from lightning_ensemble.data.sequential import SequentialIndexLoader, make_sequential_loader, to_loader_list
from lightning_ensemble.data.sources.in_memory import InMemoryData
from lightning_ensemble.models import Classifier
from lightning_ensemble.tasks import Multiclass, Multilabel, Task, create_task, infer_task
from lightning_ensemble.tasks.class_weighting import ClassWeight
from lightning_ensemble.tasks.multilabel import is_multilabel_target
from lightning_ensemble.utilities.distributed import SINGLE_PROCESS
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.lightning_compat import AnyDataModule
from lightning_ensemble.utilities.seeding import preserve_rng_state

_MAX_LISTED_CLASSES = 30


def _read_training_labels(section: Config, data: AnyDataModule) -> tuple[Task, Tensor]:
    """Return the task and the training labels. A user-defined DataModule's training set is read once."""
    if isinstance(data, InMemoryData):
        return infer_task(data.labels, len(data.classes)), data.train.targets
    with preserve_rng_state():
        loader = make_sequential_loader(to_loader_list(data.train_dataloader())[0])
        if not isinstance(loader, SequentialIndexLoader):
            raise UnsupportedSetupError(
                f"`model.class_weight` needs a map-style training dataset, but {type(data).__name__} has a stream."
            )
        targets = torch.cat([torch.as_tensor(batch[1]) for batch in loader.iterate_batches(SINGLE_PROCESS)])
    if targets.ndim == 2:
        is_multilabel = section.get("multi_label") or is_multilabel_target(targets, may_be_soft=False)
        task = create_task(Multilabel if is_multilabel else Multiclass, targets.shape[1])
    else:
        class_count = section.get("num_classes") or len(getattr(data, "classes", ())) or int(targets.max()) + 1
        task = create_task(Multiclass, class_count)
    return task, task.encode_targets(targets)


def _normalize_name(name: str) -> str | float:
    """Return a key that is equal for names that differ only in letter case or in the notation of a number."""
    try:
        return float(name) if math.isfinite(float(name)) else name.casefold()
    except ValueError:
        return name.strip().casefold()


def _find_class_index(name: str, classes: Sequence[str]) -> int:
    matches = [index for index, candidate in enumerate(classes) if candidate == name] or [
        index for index, candidate in enumerate(classes) if _normalize_name(candidate) == _normalize_name(name)
    ]
    if len(matches) != 1:
        raise ValueError(f"{name!r} matches several classes" if matches else f"{name!r} is not a class")
    return matches[0]


def _validate_weight(weight: object) -> float:
    limits = torch.finfo(torch.float32)
    if isinstance(weight, bool) or not isinstance(weight, int | float) or not limits.tiny <= weight <= limits.max:
        raise ValueError(f"the weight {weight!r} is not a finite positive number")
    return float(weight)


def _parse_setting(setting: object, classes: Sequence[str]) -> ClassWeight:
    """Return `setting` as an argument of `parse_weights`. A mapping's keys are class names, never indices."""
    if setting == "balanced":
        return "balanced"
    if isinstance(setting, list) and len(setting) == len(classes):
        return list(map(_validate_weight, setting))
    if not isinstance(setting, Mapping):
        raise ValueError("it is not `balanced`, a mapping such as `{NAME: 5}`, or a list with one weight per class")
    weights: dict[int, float] = {}
    for name, weight in {str(key): value for key, value in setting.items()}.items():
        if (index := _find_class_index(name, classes)) in weights:
            raise ValueError(f"the class {classes[index]!r} has two weights")
        weights[index] = _validate_weight(weight)
    return weights


def resolve_class_weights(section: Config, data: AnyDataModule) -> list[float] | None:
    """Return one weight per class, if the model `section` sets the `class_weight` parameter of `Classifier`.

    Return None if the model's constructor declares its own `class_weight`, which receives the setting unchanged.
    """
    if (setting := section.get("class_weight")) is None:
        return None
    if find_constructor_parameters(import_target_class(section, "model")).get("class_weight") is not Classifier:
        return None
    task, labels = _read_training_labels(section, data)
    classes = [str(name) for name in getattr(data, "classes", range(task.num_classes))]
    try:
        class_weight = _parse_setting(setting, classes)
    except ValueError as error:
        omitted_count = len(classes) - _MAX_LISTED_CLASSES
        names = ", ".join(map(repr, classes[:_MAX_LISTED_CLASSES]))
        raise ValueError(
            f"`model.class_weight={setting}` is invalid: {error}. "
            f"The classes are {names}{f' and {omitted_count} more' if omitted_count > 0 else ''}."
        ) from error
    weighting = task.class_weighting
    return weighting.scale_for_loss(weighting.parse_weights(class_weight, labels), labels).tolist()
