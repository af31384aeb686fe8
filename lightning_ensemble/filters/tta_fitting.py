"""Selection of the test-time augmentation (TTA) transforms and their confidence threshold, on validation data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_ensemble.adapters.base import ModelAdapter
from lightning_ensemble.adapters.runtime import Runtime
from lightning_ensemble.data.batches import Batch
from lightning_ensemble.data.sequential import SequentialIndexLoader, SequentialLoader
from lightning_ensemble.features.extraction import map_batches_gathered
from lightning_ensemble.features.feature_set import FeatureSet
from lightning_ensemble.filters import tta
from lightning_ensemble.filters.fitting import EnsembleFitter
from lightning_ensemble.filters.settings import FilterSettings
from lightning_ensemble.filters.stacked_ensemble import StackedEnsemble
from lightning_ensemble.filters.validation import ValidationLogits, ValidationObjective, ValidationSet
from lightning_ensemble.functional.stacking import apply_class_mask, average_tta_logits
from lightning_ensemble.utilities.errors import UnsupportedSetupError, emit_warning
from lightning_ensemble.utilities.layers import get_named_layers

# The least confident 20% contain nearly all predictions that TTA can change. The fraction also bounds the extra time.
_AUGMENTED_FRACTION = 0.2
# The maximum threshold gives a very accurate model a smaller fraction. Without validation data, that is unknown.
_MAX_THRESHOLD, _UNVALIDATED_THRESHOLD = 0.95, 0.8


def warn_omitted(description: str, error: Exception) -> str:
    """Warn that the fit omits a stage because of `error`, and return the message for the summary."""
    message = f"{description}, because of {type(error).__name__}: {str(error).rstrip('.')}."
    emit_warning(message)
    return message


def _compute_threshold(confidence: Tensor) -> float:
    """Return the probability below which TTA is applied, given each sample's top probability in `confidence`."""
    sorted_confidence, cutoff_index = confidence.sort().values, int(len(confidence) * _AUGMENTED_FRACTION)
    # Use the midpoint of two samples, so that rounding moves neither across the threshold.
    return min(float(sorted_confidence[max(0, cutoff_index - 1) : cutoff_index + 1].mean()), _MAX_THRESHOLD)


class _TTALogits(NamedTuple):
    """The stacked `(rows, classes)` logits, and `(rows, transforms, classes)` ones for the rows in `is_uncertain`."""

    original: Tensor
    transformed: Tensor
    is_uncertain: Tensor
    masked: Tensor | None

    def average_transforms(self, indices: Sequence[int]) -> Tensor:
        """Return `(rows, classes)` logits with TTA over the transforms at `indices`."""
        logits = average_tta_logits(self.original, self.transformed[:, list(indices)], self.is_uncertain)
        return apply_class_mask(logits, self.masked)

    def select_transforms(self, objective: ValidationObjective, max_count: int) -> list[int]:
        """Greedily select up to `max_count` transforms, while each improves `objective`, and return their indices."""
        remaining = [index for index, logits in enumerate(self.transformed.unbind(1)) if logits.isfinite().all()]
        selected: list[int] = []
        while remaining and len(selected) < max_count:
            candidates = {index: self.average_transforms([*selected, index]) for index in remaining}
            best = max(remaining, key=lambda index: objective.compute_gain(candidates[index], self.original))
            if not objective.is_improvement(candidates[best], self.average_transforms(selected)):
                break
            selected.append(best)
            remaining.remove(best)
        return selected


@dataclass
class TTAFitter:
    """Evaluates the TTA transforms in `settings` on `loader`, whose batches `adapter` reads."""

    runtime: Runtime
    adapter: ModelAdapter
    loader: SequentialLoader
    settings: FilterSettings

    @cached_property
    def transforms(self) -> dict[str, tta.Transform]:
        """The candidate transforms by name."""
        transforms = self.settings.named_views()
        return tta.resolve_transforms(transforms, transforms)

    def check_transforms(self) -> None:
        """Raise if a transform is random or mixes samples: predictions must be deterministic and batch-independent."""
        if self.settings.views == "auto" or not self.transforms:
            return
        batch = self.runtime.get_example_batch(self.loader)
        with self.runtime.run_evaluation():
            main_input = self._get_main_input(batch)
            for name, transform in self.transforms.items():
                tta.check_deterministic(name, transform, main_input.tensor)
                self.adapter.forward_batch(tta.apply_transform(batch, main_input, transform))

    def fit(self, fitter: EnsembleFitter) -> None:
        """Give `fitter.ensemble` the transforms that improve its validation objective.

        With too little validation data, the explicitly requested transforms are used without selection.
        """
        ensemble, validation, is_auto = fitter.ensemble, fitter.validation, self.settings.views == "auto"
        can_select = validation is not None and validation.is_large and not fitter.is_cross_validated
        if not self.transforms or (is_auto and not (can_select and self.settings.is_extensible and self._has_images())):
            return
        if validation is None:
            ensemble.tta = self._create_settings(list(self.transforms), _UNVALIDATED_THRESHOLD)
            return
        try:
            with self.runtime.ranks.synchronize_errors():
                self._select_transforms(fitter, validation)
        except UnsupportedSetupError as error:
            # An explicit check rejected the transforms. The calibration is fitted afterward, without them.
            ensemble.results.messages.append(warn_omitted("No test-time augmentation is used", error))

    def _select_transforms(self, fitter: EnsembleFitter, validation: ValidationSet) -> None:
        assert fitter.logits is not None
        ensemble = fitter.ensemble
        objective = validation.objective
        ranks = self.runtime.ranks
        names = list(self.transforms)
        # Broadcast one rank's logits, so that all ranks select the same low-confidence samples.
        original, out_of_fold = map(ranks.broadcast, fitter.logits)
        confidence = objective.task.compute_confidence(original)
        threshold = _compute_threshold(confidence) if validation.is_large else _UNVALIDATED_THRESHOLD
        is_uncertain = confidence < threshold
        transformed = original.new_zeros(len(original), len(names), original.shape[1])
        if is_uncertain.any():
            rows = validation.rows[is_uncertain.cpu()]
            transformed[is_uncertain] = self._compute_logits(ensemble, validation.features, rows).to(original)
        logits = _TTALogits(original, transformed, is_uncertain, objective.masked)
        # Each transform costs a forward pass. On CIFAR-10, two transforms on half the samples were no better than one.
        max_count = 1 if self.settings.views == "auto" else len(names)

        def select_for_rows(is_seen: Tensor) -> Sequence[int]:
            seen_objective = replace(objective, sample_weights=objective.sample_weights * is_seen)
            return logits.select_transforms(seen_objective, max_count) if validation.is_large else range(len(names))

        if not (selected := ranks.gather(select_for_rows(torch.ones_like(is_uncertain)))[0]):
            ensemble.results.messages.append("No transform helped, so there is no test-time augmentation.")
            return
        ensemble.tta = self._create_settings([names[index] for index in selected], threshold)
        # TTA logits track the original logits, so excluding a row from the stacking fit shifts both about equally.
        augmented = objective.predict_out_of_fold(lambda is_seen: logits.average_transforms(select_for_rows(is_seen)))
        out_of_fold = apply_class_mask(augmented + out_of_fold - original, objective.masked)
        fitter.record_stage("tta", ValidationLogits(logits.average_transforms(selected), out_of_fold))

    def _create_settings(self, names: Sequence[str], threshold: float) -> tta.TTASettings:
        """Include the signatures of the user-defined transforms, which verify them after loading."""
        if not (custom_names := list(filter(tta.is_custom, names))):
            return tta.TTASettings(tuple(names), threshold)
        inputs = self._get_main_input(self.runtime.get_example_batch(self.loader)).tensor
        signatures = {
            name: tta.compute_transform_signature(self.transforms[name], inputs.shape[1:], inputs.dtype)
            for name in custom_names
        }
        return tta.TTASettings(tuple(names), threshold, self.runtime.ranks.gather(signatures)[0])

    def _get_main_input(self, batch: Batch) -> tta.MainInput:
        if (main_input := tta.find_transformable_input(batch, self.transforms)) is None:
            raise UnsupportedSetupError(
                f"The batches hold no tensor that `views={list(self.transforms)}` can transform. A named transform "
                "needs images with a height and a width of 8 or more. For other inputs, give a function."
            )
        return main_input

    def _has_images(self) -> bool:
        """Return whether the inputs are images. A 3D batch may hold sequences, unless the first layer is a `Conv2d`."""
        main_input = tta.find_transformable_input(self.runtime.get_example_batch(self.loader), self.transforms)
        first_layer = get_named_layers(self.adapter.model).get(self.adapter.first_layer)
        has_images = main_input is not None and (main_input.tensor.ndim > 3 or isinstance(first_layer, nn.Conv2d))
        return self.runtime.ranks.gather(has_images)[0]

    def _compute_logits(self, ensemble: StackedEnsemble, features: FeatureSet, rows: Tensor) -> Tensor:
        """Return the stacked `(rows, transforms, classes)` logits for `rows` of `features`, extracted from `loader`."""
        adapter, merger = self.adapter.with_spec(ensemble.spec), ensemble.merger

        def read(batch: Batch) -> tuple[Tensor, ...]:
            main_input = self._get_main_input(batch)
            batches = (tta.apply_transform(batch, main_input, transform) for transform in self.transforms.values())
            outputs, (labels, *_) = zip(*map(adapter.forward_batch, batches), strict=True)
            with torch.autocast(ensemble.device.type, enabled=False):
                logits = torch.stack(list(map(ensemble.compute_logits, outputs)), 1)
            return logits, labels if merger is None else merger.merge_labels(labels)

        if isinstance(self.loader, SequentialIndexLoader) and features.sample_ids is not None:
            logits, labels = map_batches_gathered(self.runtime, self.loader.select_subset(rows), read, "Evaluating TTA")
        else:
            logits, labels = (
                column[rows] for column in map_batches_gathered(self.runtime, self.loader, read, "Evaluating TTA")
            )
        if not torch.equal(labels, features.labels[rows]):
            raise UnsupportedSetupError("The validation data comes in another order each time.")
        return logits
