"""The base class of the recipes' DataModules, and the dataset of one of its splits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from lightning_ensemble.data.folds import Folds
from lightning_ensemble.data.sources.cross_validation import (
    FoldSetting,
    SampleRelations,
    needs_folds,
    validate_fold_setting,
)
from lightning_ensemble.data.sources.images.decoding import Decoder, scale_pixels
from lightning_ensemble.data.sources.splits import Labels, Part, Parts, compute_strata
from lightning_ensemble.data.sources.summary import ClassCount, DataSummary, format_count
from lightning_ensemble.functional.labels import rank_in_class
from lightning_ensemble.tasks import infer_task
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.lightning_compat import LightningDataModule
from lightning_ensemble.utilities.seeding import make_generator

# With more training samples than this, an epoch has enough steps even with larger batches.
_LARGE_DATASET_SIZE = 20_000
_DEFAULT_VAL_FRACTION = 0.1


class Rows(Protocol):
    """Inputs that are not one tensor in memory."""

    @property
    def shape(self) -> torch.Size:
        """The number of rows, and then the shape of one."""

    def __getitem__(self, rows: Tensor, /) -> Any:
        """Return the batch at the `(batch,)` indices `rows`."""


class _Batch(list[Any]):
    """Samples that are already collated."""


def collate_samples(samples: Any) -> list[Any]:
    """Collate a batch of `Samples`, unless it is already collated."""
    return list(samples) if isinstance(samples, _Batch) else default_collate(samples)


@dataclass
class Samples(Dataset[tuple[Any, Tensor]]):
    """The subset of `inputs` at the indices `rows`. The splits share `inputs`.

    Attributes:
        targets: `(samples,)` or `(samples, num_labels)` labels.
        augment: A random transform of a batch of stored inputs.
        encode: Converts such a batch to model inputs.
        source: If the inputs are a backbone's features, the dataset that they came from, in the same order.
    """

    inputs: Tensor | Rows
    rows: Tensor
    targets: Tensor
    augment: Callable[[Tensor], Tensor] | None = None
    encode: Callable[[Any], Any] = scale_pixels
    source: Dataset[Any] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitems__(self, indices: Sequence[int]) -> _Batch:
        index_tensor = torch.as_tensor(indices)
        rows = self.rows[index_tensor]
        # For a tensor, this is faster than indexing.
        inputs = self.inputs.index_select(0, rows) if isinstance(self.inputs, Tensor) else self.inputs[rows]
        return _Batch([self.encode(self.augment(inputs) if self.augment else inputs), self.targets[index_tensor]])

    def __getitem__(self, index: int) -> tuple[Any, Tensor]:
        inputs, targets = self.__getitems__([index])
        return inputs[0], targets[0]


def _shift_and_flip(images: Tensor) -> Tensor:
    """Shift each image by up to an eighth of its size, and flip it horizontally with probability 0.5."""
    height, width = images.shape[-2:]
    margin = max(1, height // 8)
    corners = torch.randint(2 * margin + 1, (len(images), 2)).tolist()
    is_flipped = torch.rand(len(images), 1, 1, 1) < 0.5
    padded = F.pad(images, (margin,) * 4)
    shifted = torch.stack(
        [image[:, top : top + height, left : left + width] for image, (top, left) in zip(padded, corners, strict=True)]
    )
    return torch.where(is_flipped, shifted.flip(3), shifted)


def _split_stratified(
    rows: Tensor, labels: Tensor, fraction: float, classes: Sequence[str], seed: int
) -> tuple[Tensor, Tensor]:
    """Split `rows` so that the second subset has `fraction` of each class, and both subsets have every class."""
    if fraction == 0:
        return rows, rows[:0]
    shuffled = rows[torch.randperm(len(rows), generator=make_generator(seed, len(rows)))]
    counts = labels[rows].bincount(minlength=len(classes))
    if (counts == 1).any():
        raise UnsupportedSetupError(
            f"The class {classes[int((counts == 1).nonzero()[0])]!r} has too few samples to split into training, "
            "validation and test data. Each class needs 3 or more."
        )
    quota = torch.minimum((counts * fraction).round().clamp_min(1), counts - 1)
    is_held_out = rank_in_class(labels[shuffled]) < quota[labels[shuffled]]
    return shuffled[~is_held_out].sort().values, shuffled[is_held_out].sort().values


class InMemoryData(LightningDataModule):
    """A DataModule over tensors. Subclasses call `hold` or `hold_parts` from `load`, which also fills `summary`.

    Args:
        batch_size: Samples per batch. None is a fifth of the training set, and at most 256, or 512 for over 20,000.
        val_fraction: The fraction of the training data that is held out for validation. None is 0.1.
        test_fraction: The fraction of all data that is held out for testing, if there is no predefined test set.
        augment: Whether to shift and flip training images at random.
        label_noise: The fraction of the training labels to corrupt, for experiments.
        seed: The random seed of the splits.
        folds: The number of cross-validation folds that replace the validation split, or 1 or None for no folds.
            "auto" is 5 if that split would be small, unless `val_fraction` or the dataset defines it.

    Attributes:
        fold_masks: The folds of the training split, or None.
        is_audited: If set before `setup`, every sample stays in its user-defined split, and `keys` is filled.
        keys: Each sample's key in a corrections file.
        dropped_keys: The keys of the samples that the corrections file drops.
        uncorrected_test: If the corrections change the test set, its original sample indices and labels.
    """

    classes: list[str]
    train: Samples
    val: Samples
    test: Samples

    def __init__(
        self,
        batch_size: int | None = 100,
        val_fraction: float | None = None,
        test_fraction: float = 0.2,
        augment: bool = False,
        label_noise: float = 0.0,
        seed: int = 0,
        folds: FoldSetting = None,
    ) -> None:
        super().__init__()
        validate_fold_setting(folds)
        self.folds = None if folds == 1 or (folds == "auto" and val_fraction is not None) else folds
        self.fold_masks: Folds | None = None
        val_fraction = _DEFAULT_VAL_FRACTION if val_fraction is None else val_fraction
        if not (0 <= val_fraction < 1 and 0 < test_fraction < 1):
            raise ValueError(
                f"Expected `val_fraction` and `test_fraction` in 0 to 1, but got {val_fraction}, {test_fraction}."
            )
        self.batch_size = batch_size
        self.val_fraction = val_fraction
        self.test_fraction = test_fraction
        self.augment = augment
        self.label_noise = label_noise
        self.seed = seed
        self.names: list[str] | None = None
        self.summary = DataSummary()
        self.is_audited = False
        self.keys: list[str] = []
        self.dropped_keys: list[str] = []
        self.uncorrected_test: tuple[Tensor, Tensor] | None = None
        self._is_loaded = False

    def load(self) -> None:
        """Read the data, and pass it to `hold` or `hold_parts`."""
        raise NotImplementedError

    def setup(self, stage: str) -> None:
        if not self._is_loaded:
            self.load()
            self._is_loaded = True

    def hold(
        self,
        inputs: Tensor,
        labels: Tensor,
        classes: Sequence[str],
        is_test: Tensor | None = None,
        is_val: Tensor | None = None,
    ) -> None:
        """Store a dataset, and create stratified splits where `is_test` and `is_val` define none.

        Args:
            inputs: The `(samples, ...)` inputs.
            labels: The `(samples,)` class indices.
            classes: The class names.
            is_test: A mask of the predefined test samples.
            is_val: A mask of the predefined validation samples.
        """
        self.check_classes(classes)
        empty_mask = torch.zeros_like(labels, dtype=torch.bool)
        is_test, is_val = (empty_mask if mask is None else mask for mask in (is_test, is_val))
        train, val, test = (mask.nonzero()[:, 0] for mask in (~is_test & ~is_val, is_val, is_test))
        if len(test) == 0:
            train, test = _split_stratified(train, labels, self.test_fraction, classes, self.seed)
        if len(val) == 0:
            train, val = _split_stratified(train, labels, self.val_fraction, classes, self.seed)
        parts = np.full(len(labels), Part.TRAIN, np.int8)
        parts[val.numpy()], parts[test.numpy()] = Part.VAL, Part.TEST
        self.summary.split = ["Splits that the dataset does not define are drawn at random, stratified by class."]
        keys = np.arange(len(labels), dtype=np.uint64)
        parts = self.assign_folds(parts, labels.numpy(), SampleRelations(keys, keys), bool(is_val.any()))
        self.hold_parts(inputs, labels.numpy(), classes, parts)
        self.summary.source = (
            f"Read {format_count(len(labels), 'sample')} of {type(self).__name__}: "
            f"{len(self.train):,} for training, {len(self.val):,} for validation and {len(test):,} for testing."
        )

    def assign_folds(
        self, parts: Parts, labels: Labels, relations: SampleRelations, is_val_predefined: bool = False
    ) -> Parts:
        """Set `fold_masks` according to `folds`. With folds, return `parts` with the validation samples in training."""
        rows = np.flatnonzero(parts <= Part.VAL)
        self.fold_masks = None
        if self.folds is None or self.is_audited:
            return parts
        strata, relations = compute_strata(labels[rows]), relations.select_rows(rows)
        if self.folds != "auto" or (needs_folds(strata, self.val_fraction) and not is_val_predefined):
            self.fold_masks = relations.make_folds(strata, self.folds, self.seed)
        # If the samples are split again, the number of models must stay the same.
        self.folds = None if self.fold_masks is None else self.fold_masks.fold_count
        if self.fold_masks is None:
            return parts
        self.summary.split.append(relations.describe_folds(self.fold_masks))
        return np.where(parts == Part.VAL, np.int8(Part.TRAIN), parts)

    @staticmethod
    def check_classes(classes: Sequence[str]) -> None:
        if len(classes) < 2:
            raise UnsupportedSetupError(f"There is only one class, {classes[0]!r}. Classification needs two or more.")

    def hold_parts(
        self,
        inputs: Tensor | Rows,
        labels: Labels,
        classes: Sequence[str],
        parts: Parts,
        encode: Callable[[Tensor], Tensor] = scale_pixels,
    ) -> None:
        """Store a dataset with predefined splits.

        Args:
            inputs: The `(samples, ...)` inputs.
            labels: The `(samples,)` class indices, or `(samples, num_labels)` multi-label targets.
            classes: The class names.
            parts: Each sample's split, as a `Part` value.
            encode: Converts a batch of stored inputs to model inputs.
        """
        self.inputs = inputs
        self.classes = list(classes)
        self.labels = torch.from_numpy(labels)
        self.parts = parts
        indices = [torch.from_numpy(np.flatnonzero(parts == split)) for split in (Part.TRAIN, Part.VAL, Part.TEST)]
        self.train, self.val, self.test = (Samples(inputs, rows, self.labels[rows], encode=encode) for rows in indices)
        self.true_train_labels = self.train.targets
        task = infer_task(self.labels, len(classes))
        counts = [task.count_classes(split.targets).tolist() for split in (self.train, self.val, self.test)]
        self.train.targets = task.add_label_noise(self.train.targets, self.label_noise, make_generator(self.seed, -1))
        self.train.augment = _shift_and_flip if self.augment else None
        self.summary.classes = list(map(ClassCount, classes, *counts))
        for split in ("training", "test") if len(self.test) else ("training",):
            if absent := [row.name for row in self.summary.classes if not getattr(row, split)]:
                self.summary.warnings.append(f"There are no {split} samples of {', '.join(map(repr, absent[:10]))}.")

    def drop_samples(self, parts: Parts, labels: Labels, original_labels: Labels, is_kept: NDArray[np.bool_]) -> Parts:
        """Return `parts` with the samples outside `is_kept` excluded, and record the uncorrected test set."""
        rows = np.flatnonzero(parts == Part.TEST)
        is_relabeled = (labels != original_labels).reshape(len(labels), -1).any(1)
        is_changed = not self.is_audited and (is_relabeled | ~is_kept)[rows].any()
        test_set = torch.from_numpy(rows), torch.from_numpy(original_labels[rows])
        self.uncorrected_test = test_set if is_changed else None
        if len(rows) and not is_kept[rows].any():
            raise UnsupportedSetupError("`data.corrections` drops every test sample.")
        return np.where(is_kept, parts, np.int8(Part.LEFT_OUT))

    def get_validation_labels(self) -> Tensor:
        """Return the labels of the validation split or, with folds, of the samples that are predicted out of fold."""
        return self.val.targets if self.fold_masks is None else self.train.targets[self.fold_masks.is_validation.any(1)]

    def encode_with(self, encode: Callable[[Any], Tensor]) -> None:
        """Apply `encode`, such as a tokenizer, to each batch of stored inputs."""
        self.train, self.val, self.test = (replace(split, encode=encode) for split in (self.train, self.val, self.test))

    def give_features(self, features: Tensor) -> None:
        """Make the loaders yield a frozen backbone's `(samples, width)` `features` instead of the inputs."""
        self.train, self.val, self.test = (
            Samples(features, split.rows, split.targets, source=replace(split, augment=None))
            for split in (self.train, self.val, self.test)
        )

    def task_arguments(self) -> dict[str, Any]:
        """Return the model constructor arguments that describe the labels."""
        return infer_task(self.labels, len(self.classes)).get_model_arguments(self.train.targets)

    def model_arguments(self) -> dict[str, Any]:
        """Return the model constructor arguments that describe the labels and the input sizes."""
        shape = self.inputs.shape[1:]
        image = {"channels": shape[0], "image_size": shape[-1]} if len(shape) == 3 else {}
        return {**self.task_arguments(), "in_features": shape.numel(), "train_samples": len(self.train), **image}

    def preprocessing(self) -> dict[str, Any]:
        """Return the state that `predict` needs to convert new files to inputs, as plain values and tensors."""
        shape = list(self.inputs.shape[1:])
        return Decoder.from_shape(shape).state_dict() if len(shape) == 3 else {"kind": "tensors", "shape": shape}

    def all_names(self) -> list[str]:
        """Return each sample's file or row name, or an empty list if the dataset has no names."""
        return self.names or []

    def names_of(self, samples: Samples) -> list[str] | None:
        """Return the file or row name of each sample in the split `samples`, or None."""
        names = self.all_names()
        return [names[row] for row in samples.rows.tolist()] if names else None

    def cells_of(self, row: int) -> dict[str, str] | None:
        """Return the raw cells of the sample at index `row` of the whole dataset, or None if it is not a table."""
        return None

    def loader(self, samples: Samples, shuffle: bool = False, batch_size: int | None = None) -> DataLoader[Any]:
        """Return a loader over `samples`. `batch_size` overrides the DataModule's."""
        max_size = 512 if len(self.train) > _LARGE_DATASET_SIZE else 256
        size = batch_size or self.batch_size or min(max_size, -(-len(self.train) // 5))
        # A last batch of one row would break batch norm.
        drop_last = shuffle and len(samples) % size == 1 < len(samples)
        return DataLoader(samples, size, shuffle=shuffle, collate_fn=collate_samples, drop_last=drop_last)

    def train_dataloader(self) -> DataLoader[Any]:
        return self.loader(self.train, shuffle=True)

    def val_dataloader(self) -> Any:
        return self.loader(self.val) if len(self.val) else []

    def test_dataloader(self) -> DataLoader[Any]:
        return self.loader(self.test)
