"""The DataModules that recipes use."""

from typing import TYPE_CHECKING

from lightning_ensemble.utilities.lazy import make_lazy_getattr

if TYPE_CHECKING:
    from lightning_ensemble.data.sources.builtin import CIFAR10, MNIST, Diabetes, Digits, FourCentres, Gaussians
    from lightning_ensemble.data.sources.images.datamodule import Images
    from lightning_ensemble.data.sources.table.datamodule import Table
    from lightning_ensemble.data.sources.table.text import Text

__all__ = ["CIFAR10", "MNIST", "Diabetes", "Digits", "FourCentres", "Gaussians", "Images", "Table", "Text"]

_BUILTIN = dict.fromkeys(("CIFAR10", "MNIST", "Diabetes", "Digits", "FourCentres", "Gaussians"), "builtin")
_READERS = {"Images": "images.datamodule", "Table": "table.datamodule", "Text": "table.text"}

__getattr__ = make_lazy_getattr(__name__, _BUILTIN | _READERS)
