"""Converts `filters.sources` to the logit sources that are stacked with a recipe's model."""

from torch import nn

from lightning_ensemble.ensemble.classifiers import get_classifiers
from lightning_ensemble.filters.closed_form import KernelRidge, LinearDiscriminant
from lightning_ensemble.filters.sources import LogitSource
from lightning_ensemble.filters.trees import BoostedTrees, ExtraTrees
from lightning_ensemble.models import FeatureClassifier, TableEnsemble


def select_sources(setting: object, model: nn.Module, is_stacked: bool) -> list[type[LogitSource]]:
    """Return the sources for `setting`: "auto", None, a name or a list of names. `is_stacked` is `filters.blend`."""
    classifier = get_classifiers(model)[0]
    has_columns = isinstance(classifier, TableEnsemble) and classifier.net.columns is not None
    trees: list[type[LogitSource]] = [BoostedTrees, ExtraTrees] if has_columns else []
    closed_form: list[type[LogitSource]] = [KernelRidge, LinearDiscriminant]
    if setting == "auto":
        return (closed_form if isinstance(classifier, FeatureClassifier) else trees) if is_stacked else []
    available = {source.kind: source for source in trees + closed_form}
    names = [str(name) for name in (setting if isinstance(setting, list) else [setting] if setting else [])]
    if not set(names) <= available.keys():
        raise ValueError(
            f"Expected `filters.sources` to be auto or a list from {list(available)}, but got {setting!r}. "
            "Trees need a `TableEnsemble` and a single-label table."
        )
    return [available[name] for name in dict.fromkeys(names)]
