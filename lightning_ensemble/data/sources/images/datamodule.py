"""The DataModule for images in one directory per class, or listed in a table."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import compress
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from lightning_ensemble.data.sources import splits
from lightning_ensemble.data.sources.corrections import CorrectedLabels, Corrections, compute_sample_keys
from lightning_ensemble.data.sources.cross_validation import SampleRelations
from lightning_ensemble.data.sources.images.decoding import Decoder, ImageStore
from lightning_ensemble.data.sources.images.image_table import ImageTableReader
from lightning_ensemble.data.sources.images.scanning import scan_labeled_files
from lightning_ensemble.data.sources.in_memory import InMemoryData
from lightning_ensemble.data.sources.splits import Keys, Labels, Part, Parts
from lightning_ensemble.data.sources.summary import format_count, format_path
from lightning_ensemble.data.sources.table.labels import LabelNormalizer, TargetReader
from lightning_ensemble.data.sources.table.parsed_table import ColumnName, ReadOptions, as_list
from lightning_ensemble.utilities.errors import UnsupportedSetupError

# Many small directories with names hold people or scenes. Subclasses, such as breeds, are fewer or larger.
_MIN_NAMED_GROUPS, _MAX_NAMED_GROUP_SIZE = 10, 30
_PERSON_IN_FILE_NAME = re.compile(r"(?<![a-z])(?:patient|subject|participant|person|donor)[-_ ]?\d+")


def _hash_names(names: Iterable[str]) -> Keys:
    """Hash each name. An empty name hashes to 0."""
    return np.array([splits.hash_bytes(os.fsencode(name)) if name else 0 for name in names], np.uint64)


def _merge_groups(keys: Keys, group_names: Iterable[str]) -> Keys:
    """Return `keys` in which samples with the same nonempty group name are merged, and keyed by that name."""
    groups = _hash_names(map(splits.normalize_identifier, group_names))
    return splits.merge_keys(np.where(groups != 0, groups, keys), keys)


class Images(InMemoryData):
    """`path/CLASS/image`, or `path/{train,val,test}/CLASS/image`, or a table of files and their labels.

    Missing splits are held out of the training images.

    Args:
        path: The directory, or the CSV, Excel or Parquet file.
        image_size: The height and width after resizing. The default is the median longer side, within 32 to 224.
        test_path: A directory of test images, with a subdirectory per class, or a table of them.
        group: A regular expression. Images whose paths it matches with the same text stay in one split. The default
            is to find groups by directories and file names.
        corrections: An audit's `samples.csv`, edited to change labels or to mark samples to drop.
        folder: The directory of a table's images. The default is the table's directory.
        file: The table's column of files. The default is the one whose cells name images.
        target: Its label column or columns. This and the next four are as for `Table`.
        multi_label: Whether the label column holds delimited labels.
        tag_separator: The delimiter between labels.
        missing: Missing-label markers, in addition to the defaults.
        header: Whether the first row holds column names.
        splits: The arguments of `InMemoryData`.
    """

    def __init__(
        self,
        path: str,
        image_size: int | None = None,
        test_path: str | None = None,
        group: str | None = None,
        corrections: str | None = None,
        folder: str | None = None,
        file: ColumnName | None = None,
        target: ColumnName | Sequence[ColumnName] = -1,
        multi_label: bool | None = None,
        tag_separator: str | None = None,
        missing: str | Sequence[str] = (),
        header: bool | None = None,
        **splits: Any,
    ) -> None:
        super().__init__(**splits)
        self.corrections = corrections
        self.path = Path(path).expanduser()
        self.test_path = None if test_path is None else Path(test_path).expanduser()
        self.image_size = image_size
        normalizer = LabelNormalizer(False, frozenset(as_list(missing)))
        targets = TargetReader(as_list(target), normalizer, multi_label, tag_separator)
        directory = None if folder is None else Path(folder).expanduser()
        file_column = None if file is None else str(file)
        self.table_reader = ImageTableReader(directory, file_column, targets, ReadOptions(header))
        self.infers_groups = group is None
        try:
            self.group = re.compile(group) if group else None
        except re.error as error:
            raise ValueError(
                f"Expected `data.group` to be a regular expression, but got {group!r}: {error}."
            ) from error

    @property
    def _root(self) -> Path:
        """The directory to which the image names are relative."""
        return (self.table_reader.directory or self.path.parent) if self.path.is_file() else self.path

    def load(self) -> None:
        read_files = self.table_reader.read if self.path.is_file() else scan_labeled_files
        self._files, labels, self.classes, self.summary.messages = read_files(self.path, self.test_path)
        self._corrected = self._apply_corrections(labels)
        self.check_classes(self.classes)
        paths = [file.path for file in self._files]
        if not self.is_audited:
            kept_paths = list(compress(paths, self._corrected.is_kept))
            kept_labels = self._corrected.select_kept().labels
            splits.check_class_sizes(
                kept_labels, self.classes, lambda index: f"Add images beside {format_path(kept_paths[index])}."
            )
        self.names = [format_path(path.as_posix().removeprefix(f"{self._root.as_posix()}/")) for path in paths]
        self._predefined_splits = np.array([file.split for file in self._files], np.int8)
        pixel_keys = self._decode_images(paths)
        if self.is_audited:
            self.hold_parts(self.inputs, self._corrected.labels, self.classes, self._predefined_splits)
            return
        # The key is a hash of the file's bytes, so it depends on neither the class directory nor `image_size`.
        file_keys = np.array([splits.hash_bytes(path.read_bytes()) for path in paths], np.uint64)
        self._duplicate_keys = splits.merge_keys(file_keys, pixel_keys)
        self._reading_warnings = list(self.summary.warnings)
        # A phone saves one photo as both IMG_1.HEIC and IMG_1.JPG.
        self.split_with_duplicates(_hash_names(os.path.splitext(path)[0] for path in paths))

    def _apply_corrections(self, labels: Labels) -> CorrectedLabels:
        """Apply any corrections file. An audit removes the dropped images now, and a run after splitting."""
        corrected = CorrectedLabels.from_labels(labels)
        if self.is_audited or self.corrections is not None:
            self.keys = compute_sample_keys(self._get_relative_path(file.path) for file in self._files)
        if self.corrections is not None:
            corrections = Corrections(self.corrections)
            corrected, kept_classes = corrections.apply_to_labels(self.keys, labels, self.classes).drop_empty_classes()
            corrections.update_summary(self.summary)
            self.dropped_keys = corrections.dropped_keys
            self.classes = [self.classes[index] for index in kept_classes]
        if not self.is_audited:
            return corrected
        self._files = list(compress(self._files, corrected.is_kept))
        self.keys = list(compress(self.keys, corrected.is_kept))
        return corrected.select_kept()

    def _decode_images(self, paths: Sequence[Path]) -> Keys:
        """Decode the images into `inputs`, and return a hash of each one's pixels."""
        self.decoder = Decoder.from_files(paths, self.image_size)
        self.inputs = store = ImageStore(self.decoder.shape)
        pixel_keys = []
        for images in self.decoder.iterate_batches(paths):
            store.append(images)
            pixel_keys += [splits.hash_bytes(image.data) for image in images.contiguous().numpy()]
        size = self.decoder.shape[-1]
        self.summary.source = (
            f"Read {format_count(len(paths), 'image')} from {format_path(self.path)}, at {size} x {size} pixels."
        )
        return np.array(pixel_keys, np.uint64)

    def split_with_duplicates(self, duplicate_keys: Keys) -> None:
        """Split the images, keeping those with equal `(samples,)` `duplicate_keys` together. A key of 0 is ignored."""
        self.summary.split = []
        self.summary.warnings = list(self._reading_warnings)
        self._duplicate_keys = splits.merge_keys(self._duplicate_keys, duplicate_keys)
        group_keys, sample_splits = self._assign_splits(self._duplicate_keys)
        labels, relations = self._corrected.labels, SampleRelations(group_keys, self._duplicate_keys)
        sample_splits = self.drop_samples(sample_splits, *self._corrected)
        sample_splits = self.assign_folds(sample_splits, labels, relations, Part.VAL in self._predefined_splits)
        self.hold_parts(self.inputs, labels, self.classes, sample_splits)

    def _get_relative_path(self, path: Path) -> str:
        """Return `path` relative to its root, so that sample keys do not change when the dataset moves."""
        if self.test_path is not None and path.is_relative_to(self.test_path):
            return f"test\t{path.relative_to(self.test_path).as_posix()}"
        return (path.relative_to(self._root) if path.is_relative_to(self._root) else path).as_posix()

    def _group_by_pattern(self, keys: Keys, pattern: re.Pattern[str]) -> Keys:
        matches = [pattern.search(name) for name in self.all_names()]
        if not any(matches):
            raise UnsupportedSetupError(
                f"`data.group={pattern.pattern}` matches no image's path, such as {self.all_names()[0]!r}."
            )
        keys = _merge_groups(keys, ((match and match[match.lastindex or 0]) or "" for match in matches))
        group_count = format_count(len(np.unique(keys)), "group")
        self.summary.split.append(f"The images are in {group_count}, and no group spans splits.")
        return keys

    def _group_by_directory(self, keys: Keys) -> Keys:
        """Group by subdirectory. Numbered ones are patients, videos or sessions. A few named ones may be subclasses."""
        subdirectories = [file.subdirectory for file in self._files]
        names = Counter(filter(None, subdirectories))
        if len(names) < 2:
            return keys
        example = format_path(min(names))
        is_numbered = all(any(map(str.isdigit, name)) for name in names)
        if not is_numbered and (len(names) < _MIN_NAMED_GROUPS or median(names.values()) > _MAX_NAMED_GROUP_SIZE):
            self.summary.warnings.append(
                f"The classes have {len(names)} subdirectories such as {example!r}, whose images may span splits. "
                "If each is one person or scene, set `data.group` to a pattern that matches them."
            )
            return keys
        self.summary.split.append(f"Each directory such as {example!r} is one group. `data.group=[]` disables that.")
        return _merge_groups(keys, subdirectories)

    def _group_by_file_name(self, keys: Keys) -> Keys:
        """Merge the `keys` of images whose file names have the same person, as `patient03_view2.png` has."""
        matches = [_PERSON_IN_FILE_NAME.search(file.path.stem.lower()) for file in self._files]
        links = _hash_names(splits.normalize_identifier(match[0]) if match else "" for match in matches)
        if (is_shared := splits.is_duplicate_key(links) & (links != 0)).any():
            example = self.all_names()[is_shared.argmax()]
            self.summary.split.append(f"Images of one person, by file names such as {example!r}, stay in one split.")
        return splits.merge_keys(keys, links)

    def _assign_splits(self, keys: Keys) -> tuple[Keys, Parts]:
        """Return each image's group key and split, given `keys` that are equal for duplicates."""
        messages = self.summary.split
        held_out_splits = {"validation": Part.VAL, "test": Part.TEST}
        if names := [name for name, split in held_out_splits.items() if split in self._predefined_splits]:
            origin = "table" if self.path.is_file() else "directories"
            messages.append(f"The {' and '.join(names)} images are those of your {origin}.")
        if len(names) < 2:
            messages.append(f"Each {'other ' if names else ''}image's split is a hash of its content and the seed.")
        if duplicate_count := int(splits.is_duplicate_key(keys).sum()):
            messages.append(
                f"{format_count(duplicate_count, 'image')} are duplicates or near duplicates, kept in one split."
            )
        if self.group is not None:
            keys = self._group_by_pattern(keys, self.group)
        sample_splits = splits.exclude_overlapping_samples(keys, self._predefined_splits)
        if excluded_count := int((sample_splits == Part.LEFT_OUT).sum()):
            messages.append(
                f"Excluded from training, since their group is held out: {format_count(excluded_count, 'image')}."
            )
        if self.infers_groups:
            keys = self._group_by_file_name(self._group_by_directory(keys))
        sample_splits = splits.split_by_key(
            keys, self._corrected.get_strata(), sample_splits, self.test_fraction, self.val_fraction, self.seed
        )
        if Part.TEST not in sample_splits or Part.TRAIN not in sample_splits:
            raise UnsupportedSetupError(
                f"The images of {format_path(self.path)} cannot be divided into training and test data, "
                "since too many are duplicates or in one group. If numbered class subdirectories are not groups, "
                "such as patients, set `data.group=[]`."
            )
        return keys, sample_splits

    def preprocessing(self) -> dict[str, Any]:
        return self.decoder.state_dict()
