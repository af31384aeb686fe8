"""The validation probabilities that are saved with the filters, so that a decision rule can be fitted later."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from lightning_ensemble.functional.labels import ClassMerger
from lightning_ensemble.serialization.schemas import define_schema

# For each estimate. This is 8 MiB in a saved file.
MAX_STORED_PROBABILITIES = 2**21
# For each estimate, after the merged classes are expanded. This is 32 MiB in memory.
_MAX_EXPANDED_PROBABILITIES = 2**23


@define_schema("probabilities", "labels", "class_weights", "kept_classes")
@dataclass(frozen=True)
class StoredSamples:
    """The first rows of a `Calibration`, which are a random subset of the validation samples, on the CPU.

    Attributes:
        probabilities: `(estimates, rows, columns)`. The last estimate is out of fold.
        labels: The rows' labels, with the model's class indices.
        class_weights: The `(classes,)` weights of the model's training, which `probabilities` include, or None.
        kept_classes: If absent classes are merged into the last column, the class of each other column.
    """

    probabilities: Tensor
    labels: Tensor
    class_weights: Tensor | None = None
    kept_classes: Tensor | None = None

    @classmethod
    def from_probabilities(cls, probabilities: Tensor, labels: Tensor, class_weights: Tensor | None) -> Self:
        """Copy as many rows of the `(estimates, samples, classes)` `probabilities` as the size limit allows."""
        row_count = MAX_STORED_PROBABILITIES // probabilities.shape[2]
        class_weights = None if class_weights is None else class_weights.cpu()
        return cls(probabilities[:, :row_count].clone(), labels[:row_count].clone(), class_weights)

    def expand_classes(self, class_count: int) -> Self:
        """Return the samples with `class_count` columns. The absent classes share the merged column equally."""
        if self.kept_classes is None:
            return self
        merger = ClassMerger.from_kept_classes(self.kept_classes, class_count)
        row_count = _MAX_EXPANDED_PROBABILITIES // class_count
        probabilities = self.probabilities[:, :row_count, merger.places]
        probabilities[:, :, merger.absent] /= len(merger.absent)
        return replace(self, probabilities=probabilities, labels=self.labels[:row_count])
