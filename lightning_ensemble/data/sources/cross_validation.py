"""Division of the samples outside the test split into folds, which respect groups, duplicates and time order."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_ensemble.data.folds import Folds
from lightning_ensemble.data.sources.splits import Keys, mix_keys
from lightning_ensemble.utilities.errors import UnsupportedSetupError

type FoldSetting = int | Literal["auto"] | None

DEFAULT_FOLD_COUNT = 5
# Each fold adds a model to the saved run, and to the cost of every prediction.
MAX_FOLD_COUNT = 20
# A validation split needs this many samples, and this many outside its largest class, for stable thresholds.
_MIN_VALIDATION_SAMPLES, _MIN_MINORITY_SAMPLES = 1000, 100
# Beyond this many samples, several models cost too much to be a default.
_MAX_DEFAULT_SAMPLES = 100_000
# In time order, this fraction of the samples is validated. The first model trains on the rest.
_LATEST_FRACTION = 0.5


def validate_fold_setting(folds: object) -> None:
    """Raise `ValueError` unless `folds` is a `FoldSetting` within the limits."""
    is_count = isinstance(folds, int) and folds is not True and 1 <= folds <= MAX_FOLD_COUNT
    if not (is_count or folds in (None, "auto")):
        raise ValueError(
            f"Expected `data.folds` to be from 2 to {MAX_FOLD_COUNT}, auto, or 1 for a validation split, "
            f"but got {folds!r}."
        )


def needs_folds(strata: NDArray[np.int64], val_fraction: float) -> bool:
    """Return whether `val_fraction` of the samples with these `(samples,)` strata is too small to calibrate on."""
    minority_count = len(strata) - np.bincount(strata + 1).max()
    is_small = val_fraction * len(strata) < _MIN_VALIDATION_SAMPLES
    is_imbalanced = val_fraction * minority_count < _MIN_MINORITY_SAMPLES
    return len(strata) <= _MAX_DEFAULT_SAMPLES and bool(is_small or is_imbalanced)


def _has_key_in(keys: Keys, is_selected: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return a `(samples, folds)` mask of the samples that share a key with one that `is_selected` in that fold."""
    return np.stack([np.isin(keys, keys[column]) for column in is_selected.T], 1)


@dataclass
class SampleRelations:
    """What ties samples together. Each attribute has one entry per sample.

    Attributes:
        group_keys: Equal for samples that belong in one fold.
        duplicate_keys: Equal for duplicates, which `group_keys` may separate if they link too many groups.
        times: For a chronological split, each sample's time.
    """

    group_keys: Keys
    duplicate_keys: Keys
    times: NDArray[np.floating] | None = None

    def select_rows(self, rows: NDArray[np.intp]) -> "SampleRelations":
        times = None if self.times is None else self.times[rows]
        return SampleRelations(self.group_keys[rows], self.duplicate_keys[rows], times)

    def _assign_stratified_folds(self, strata: NDArray[np.int64], count: int, seed: int) -> NDArray[np.int64]:
        """Return each sample's fold. The groups of each stratum are dealt to the folds in turn, the largest first."""
        keys, groups, sizes = np.unique(self.group_keys, return_inverse=True, return_counts=True)
        stratum_sizes = np.bincount(strata + 1)
        # A group counts towards the rarest stratum that it contains.
        group_strata = np.full(len(keys), len(stratum_sizes))
        np.minimum.at(group_strata, groups, stratum_sizes.argsort(stable=True).argsort()[strata + 1])
        order = np.lexsort((mix_keys(keys ^ mix_keys(np.array([seed], np.uint64))), -sizes, group_strata))
        return order.argsort()[groups] % count

    def _assign_periods(self, times: NDArray[np.floating], count: int) -> NDArray[np.int64]:
        """Return each sample's period, or -1 for the earliest samples. Equal times share a period."""
        starts = np.quantile(times, 1 - _LATEST_FRACTION * np.arange(count, 0, -1) / count, method="lower")
        return np.searchsorted(starts, times) - 1

    def _compute_masks(self, strata: NDArray[np.int64], count: int, seed: int) -> tuple[NDArray[np.bool_], ...]:
        fold_indices = np.arange(count)
        if self.times is None:
            is_validation = self._assign_stratified_folds(strata, count, seed)[:, None] == fold_indices
            is_training = ~is_validation
        else:
            periods = self._assign_periods(self.times, count)[:, None]
            is_validation = periods == fold_indices
            is_training = (periods < fold_indices) & ~_has_key_in(self.group_keys, is_validation)
        return is_training, is_validation & ~_has_key_in(self.duplicate_keys, is_training)

    def make_folds(self, strata: NDArray[np.int64], folds: int | Literal["auto"], seed: int) -> Folds | None:
        """Return the folds. If one would be empty, return None for "auto", and otherwise raise."""
        masks = self._compute_masks(strata, DEFAULT_FOLD_COUNT if folds == "auto" else folds, seed)
        if all(mask.any(0).all() for mask in masks):
            return Folds(*map(torch.from_numpy, masks))
        if folds == "auto":
            return None
        raise UnsupportedSetupError(
            f"The {len(strata):,} samples outside the test split cannot be divided into `data.folds={folds}`: too many "
            "are duplicates, or share a group or a time. Use fewer folds, or `data.folds=1` for a validation split."
        )

    def describe_folds(self, folds: Folds) -> str:
        """Return a sentence for the data summary."""
        count = int(folds.is_validation.sum())
        method = "the other folds" if self.times is None else "earlier rows only"
        return (
            f"{folds.fold_count}-fold cross-validation replaces the validation split: {count:,} samples are each "
            f"predicted by a model that trains on {method}."
        )
