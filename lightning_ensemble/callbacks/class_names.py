"""The class names that are saved with the filters: the user's, or those that the data or the model declares."""

import reprlib
from collections.abc import Iterable, Sequence

from torch import nn

from lightning_ensemble.auditing.display import SampleViewer
from lightning_ensemble.data.datamodules import ProjectData
from lightning_ensemble.filters.store import FittedModel


def parse_class_names(classes: Iterable[object] | None) -> list[str] | None:
    """Return the user's `classes` as a list of strings. Raise unless they are an ordered collection of unique names."""
    if classes is None:
        return None
    is_ordered = isinstance(classes, Iterable) and not isinstance(classes, str | set | frozenset | dict)
    names = [str(name) for name in classes] if is_ordered else []
    if not names or len(set(names)) < len(names):
        raise ValueError(
            f"Expected `classes` to be a list of distinct names, in the order of the class indices, but got "
            f"{reprlib.repr(classes)}."
        )
    return names


def infer_class_names(fitted: FittedModel, data: ProjectData, model: nn.Module) -> list[str] | None:
    """Return the names from the DataModule, the dataset or the model, if there is one for each class."""
    names = SampleViewer(data.train, (data.datamodule, model)).find_class_names()
    return names if names is not None and len(names) == fitted.ensembles[0].spec.task.num_classes else None


def store_class_names(fitted: FittedModel, classes: Sequence[str] | None) -> None:
    """Store `classes` in `fitted`, unless it is None. Raise if there is not one name for each class."""
    if classes is None:
        return
    if len(classes) != (class_count := fitted.ensembles[0].spec.task.num_classes):
        raise ValueError(
            f"Expected `classes` to have {class_count} names, one for each class of the model, but got {len(classes)}: "
            f"{reprlib.repr(classes)}."
        )
    for ensemble in fitted.ensembles:
        ensemble.results.classes = list(classes)
