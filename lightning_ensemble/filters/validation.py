"""The validation rows, and the objective that evaluates logits on them, in sample and out of fold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from lightning_ensemble.adapters.base import ModelOutput
from lightning_ensemble.features.feature_set import FeatureSet
from lightning_ensemble.filters.settings import FilterSettings
from lightning_ensemble.functional.stacking import combine_logits, estimate_supported_fraction, fit_weights
from lightning_ensemble.tasks import Task
from lightning_ensemble.utilities.seeding import make_generator

# Limits the stacking inputs of the selected validation rows to 256 MiB.
_MAX_STACKED_VALUES = 2**26
# With fewer validation samples, inner layers and TTA cannot show a gain that justifies their cost.
MIN_SAMPLES_FOR_SELECTION = 100
# From this sample count, half the samples give nearly the same weights (about 12) as all, so two folds suffice.
_MIN_SAMPLES_FOR_TWO_FOLDS, _FOLD_COUNT = 2000, 5
# In standard errors of the out-of-fold gain in log loss. At 1, small tabular datasets sometimes still regressed.
_CRITICAL_VALUE = 1.25
# The squared log loss change of one pseudo-sample, which represents rare errors that a small validation set lacks.
_UNSEEN_SAMPLE_VARIANCE = 2.0


class ValidationLogits(NamedTuple):
    """The ensemble's `(rows, classes)` logits, from weights that were fitted with and without each row."""

    in_sample: Tensor
    out_of_fold: Tensor


@dataclass(frozen=True)
class ValidationObjective:
    """A weighted validation loss, for fitting stacking weights and for comparing logits with `baseline` logits.

    Attributes:
        sample_weights: `(rows,)`.
        masked: `(rows, classes)` class masks, or None.
        absent_weight: With class weights, the Euclidean norm of the weights of the classes that have no row.
    """

    task: Task
    labels: Tensor
    sample_weights: Tensor
    masked: Tensor | None = None
    absent_weight: float = 0.0

    def fit_weights(self, inputs: Tensor, start: Tensor) -> Tensor:
        """Fit stacking weights near `start` to `(rows, inputs, classes)` logits."""
        return fit_weights(inputs, self.labels, start, self.sample_weights, self.masked, self.task.calibrator.log_loss)

    def combine_logits(self, inputs: Tensor, weights: Tensor) -> Tensor:
        """Return the masked `(rows, classes)` sum of `inputs`, weighted by `weights`."""
        return combine_logits(inputs, weights, self.masked)

    def _compute_row_gains(self, logits: Tensor, baseline: Tensor) -> Tensor:
        losses, baseline_losses = (self.task.compute_losses(values, self.labels) for values in (logits, baseline))
        return (baseline_losses - losses) * self.sample_weights

    def compute_gain(self, logits: Tensor, baseline: Tensor) -> float:
        """Return the decrease in the weighted sum of the log loss."""
        return float(self._compute_row_gains(logits, baseline).sum())

    def _is_accuracy_preserved(self, logits: Tensor, baseline: Tensor) -> bool:
        return self.task.calibrator.is_accuracy_preserved(logits, baseline, self.labels, self.sample_weights)

    def is_improvement(self, logits: Tensor, baseline: Tensor) -> bool:
        """Return whether the gain exceeds 1 and the accuracy does not fall significantly."""
        return self.compute_gain(logits, baseline) > 1 and self._is_accuracy_preserved(logits, baseline)

    def estimate_fraction(self, logits: Tensor, baseline: Tensor) -> float:
        """Return the shrinkage weight, from 0 to 1, for interpolating from `baseline` to `logits`."""
        extra_variance = _UNSEEN_SAMPLE_VARIANCE * (1 + self.absent_weight**2)
        fraction = estimate_supported_fraction(
            self._compute_row_gains(logits, baseline), _CRITICAL_VALUE, extra_variance
        )
        is_supported = fraction > 0 and self._is_accuracy_preserved(baseline.lerp(logits, fraction), baseline)
        return fraction if is_supported else 0.0

    def shrink_logits(self, logits: Tensor, baseline: Tensor) -> tuple[float, Tensor]:
        """Return `estimate_fraction` of two sets of out-of-fold logits, and the interpolated logits.

        Each fold is interpolated by the fraction estimated on the other folds. If the fraction on all rows is 0,
        nothing is fitted and `baseline` is returned.
        """

        def interpolate_logits(is_seen: Tensor) -> Tensor:
            return baseline.lerp(
                logits, self.select_rows(is_seen).estimate_fraction(logits[is_seen], baseline[is_seen])
            )

        fraction = self.estimate_fraction(logits, baseline)
        return fraction, self.predict_out_of_fold(interpolate_logits) if fraction else baseline

    def select_rows(self, is_selected: Tensor) -> Self:
        """Return the objective restricted to the rows in the `(rows,)` mask `is_selected`."""
        masked = None if self.masked is None else self.masked[is_selected]
        return replace(
            self, labels=self.labels[is_selected], sample_weights=self.sample_weights[is_selected], masked=masked
        )

    def predict_out_of_fold(self, predict: Callable[[Tensor], Tensor]) -> Tensor:
        """Return out-of-fold logits. `predict` takes a mask of the rows to fit on, and returns logits for all rows."""
        fold_count = 2 if self.sample_weights.sum() >= _MIN_SAMPLES_FOR_TWO_FOLDS else _FOLD_COUNT
        # The rows are in random order.
        folds = torch.arange(len(self.labels), device=self.labels.device) % fold_count
        logits = predict(folds != 0)
        for fold in range(1, fold_count):
            logits = torch.where(folds[:, None] == fold, predict(folds != fold), logits)
        return logits


@dataclass(frozen=True)
class ValidationSet:
    """The validation features, and the subset of their rows that is used.

    Attributes:
        folds: The features of each cross-validation fold, from that fold's model, or of the only validation set.
        features: The concatenation of `folds`.
        sample_indices: The indices of the labeled samples in random order, truncated to the memory limit.
        is_fittable: A mask over `sample_indices`. False if no weights can change the sample's loss.
        objective: The objective of `rows`, on the device.
        class_weights: The `(classes,)` weights of the user's training, or None.
    """

    folds: Sequence[FeatureSet]
    features: FeatureSet
    sample_indices: Tensor
    is_fittable: Tensor
    objective: ValidationObjective
    class_weights: Tensor | None

    @classmethod
    def from_features(
        cls,
        folds: Sequence[FeatureSet],
        train_labels: Tensor,
        class_weights: Tensor | None,
        settings: FilterSettings,
        device: torch.device,
    ) -> Self | None:
        """Select the rows to fit the stacking weights on, or return None if no row is usable."""
        features, task = FeatureSet.concatenate(folds), folds[0].task
        max_rows = _MAX_STACKED_VALUES // ((settings.versions + 2 * len(folds[0].layers)) * task.num_classes)
        indices = features.shuffle_labeled_rows(make_generator(settings.seed, -4))[:max_rows]
        is_fittable = task.calibrator.is_fittable(features.labels[indices], features.masked[indices])
        if not is_fittable.any():
            return None
        labels, masked = features.labels[indices[is_fittable]], features.masked[indices[is_fittable]]
        sample_weights, absent_weight = torch.ones(len(labels)), 0.0
        if class_weights is not None:
            sample_weights, absent_weight = task.calibrator.compute_sample_weights(labels, train_labels, class_weights)
        class_mask = task.get_class_mask(masked.to(device)) if masked.any() else None
        objective = ValidationObjective(task, labels.to(device), sample_weights.to(device), class_mask, absent_weight)
        return cls(folds, features, indices, is_fittable, objective, class_weights)

    @property
    def rows(self) -> Tensor:
        """The indices of the samples that the stacking weights are fitted on."""
        return self.sample_indices[self.is_fittable]

    @property
    def is_large(self) -> bool:
        """Whether the effective sample size suffices to select inner layers and TTA transforms."""
        return float(self.objective.sample_weights.sum()) >= MIN_SAMPLES_FOR_SELECTION

    def map_samples(
        self, functions: Sequence[Callable[[ModelOutput], Tensor]], indices: Tensor, device: torch.device
    ) -> Tensor:
        """Apply each fold's entry of `functions` to its samples among `indices`, and return the rows in that order."""
        results, positions, start = [], [], 0
        for features, compute in zip(self.folds, functions, strict=True):
            if len(selected := ((indices >= start) & (indices < start + len(features))).nonzero()[:, 0]):
                results.append(features.map_in_chunks(compute, indices[selected] - start, device))
                positions.append(selected)
            start += len(features)
        return results[0] if len(results) == 1 else torch.cat(results)[torch.cat(positions).argsort().to(device)]

    def add_output_offset(self, logits: Tensor) -> Tensor:
        """Add to stacked `logits` any log class weights that the task applies after stacking."""
        offset = self.features.task.calibrator.get_logit_offsets(self.class_weights).output
        return logits if offset is None else logits + offset.to(logits.device)

    def compute_metrics(self, logits: Tensor) -> dict[str, float]:
        """Return the task's metrics for the stacked `logits` of `rows`, without sample weights."""
        task = self.features.task
        probabilities = task.to_probabilities(self.add_output_offset(logits))
        base_probabilities = task.to_probabilities(self.features.logits[self.rows])
        task = task.calibrator.fit_thresholds(probabilities, base_probabilities, self.class_weights)
        return task.metrics.compute_metrics(probabilities, self.objective.labels)
