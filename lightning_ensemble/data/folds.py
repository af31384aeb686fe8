"""The samples on which each model of a cross-validation is trained and validated."""

from typing import NamedTuple

from torch import Tensor


class Folds(NamedTuple):
    """Two `(samples, folds)` masks over a training dataset. A sample is validated in at most one fold.

    Attributes:
        is_training: The samples that each fold's model trains on.
        is_validation: The samples on which its predictions are out-of-fold.
    """

    is_training: Tensor
    is_validation: Tensor

    @property
    def fold_count(self) -> int:
        return self.is_training.shape[1]
