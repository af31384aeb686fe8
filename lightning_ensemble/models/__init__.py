"""Base classifiers as LightningModules."""

from typing import TYPE_CHECKING

from lightning_ensemble.utilities.lazy import make_lazy_getattr

if TYPE_CHECKING:
    from lightning_ensemble.models.classifiers import MLP, Classifier, PaperCNN, TableEnsemble, TableMLP
    from lightning_ensemble.models.pretrained import FeatureClassifier, PretrainedClassifier, TorchvisionClassifier

__all__ = [
    "MLP",
    "Classifier",
    "FeatureClassifier",
    "PaperCNN",
    "PretrainedClassifier",
    "TableEnsemble",
    "TableMLP",
    "TorchvisionClassifier",
]

_FROM_SCRATCH = dict.fromkeys(("MLP", "Classifier", "PaperCNN", "TableEnsemble", "TableMLP"), "classifiers")
_PRETRAINED = dict.fromkeys(("FeatureClassifier", "PretrainedClassifier", "TorchvisionClassifier"), "pretrained")

__getattr__ = make_lazy_getattr(__name__, _FROM_SCRATCH | _PRETRAINED)
