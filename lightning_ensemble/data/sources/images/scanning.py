"""Scanning of an image directory for its files, and for the class and the split of each."""

import os
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lightning_ensemble.data.sources.splits import Labels, Part
from lightning_ensemble.data.sources.summary import format_count, format_path
from lightning_ensemble.utilities.errors import UnsupportedSetupError

_SUPPORTED = ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .avif .heic .heif .jp2 .ppm .pgm .pbm .pnm .tga"
_UNSUPPORTED = ".dcm .svg .psd .jxl .exr .dng .cr2 .cr3 .nef .arw .orf .raf .rw2"
_SUFFIXES, _UNREADABLE_SUFFIXES = tuple(_SUPPORTED.split()), tuple(_UNSUPPORTED.split())
_MASK_DIRECTORIES = ("mask", "masks", "labels", "annotations")
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
    **dict.fromkeys(("eval", "evaluation"), "eval"),
    **dict.fromkeys(("pred", "predict", "prediction", "unlabeled", "unlabelled"), "unlabeled"),
}


class ImageFile(NamedTuple):
    path: Path
    split: Part
    class_name: str = ""
    # The subdirectory of its class directory that contains it.
    subdirectory: str = ""


class LabeledImages(NamedTuple):
    files: list[ImageFile]
    labels: Labels
    classes: list[str]
    # Messages about what was skipped.
    messages: list[str]


def _get_class_name(directory: Path) -> str:
    return unicodedata.normalize("NFC", format_path(directory.name))


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX"))


def _list_subdirectories(directory: Path) -> list[Path]:
    """Return the visible subdirectories, excluding symlinks to `directory` or its ancestors."""
    paths = (path for path in directory.iterdir() if path.is_dir() and _is_visible(path.name))
    return sorted(path for path in paths if not directory.resolve().is_relative_to(path.resolve()))


@dataclass
class ImageScanner:
    """Lists the images in directories under `root`, and records what it skips."""

    root: Path
    other_files: Counter[str] = field(default_factory=Counter)
    links: list[Path] = field(default_factory=list)
    masks: list[Path] = field(default_factory=list)

    def scan_images(self, directory: Path) -> list[Path]:
        """Return the sorted image paths. A symlink is followed unless its target is already scanned."""
        paths = []
        covered = [self.root.resolve(), directory.resolve()]
        for parent, subdirectories, names in os.walk(directory, followlinks=True):
            visible = sorted(filter(_is_visible, subdirectories))
            if "images" in map(str.lower, visible):
                self.masks += [Path(parent, name) for name in visible if name.lower() in _MASK_DIRECTORIES]
                visible = [name for name in visible if name.lower() not in _MASK_DIRECTORIES]
            subdirectories[:] = [name for name in visible if self._should_descend(Path(parent, name), covered)]
            for name in filter(_is_visible, names):
                if name.lower().endswith(_SUFFIXES):
                    paths.append(os.path.join(parent, name))
                else:
                    self.other_files[os.path.splitext(name)[1].lower() or name] += 1
        return list(map(Path, sorted(paths)))

    def _should_descend(self, directory: Path, covered: list[Path]) -> bool:
        if not directory.is_symlink():
            return True
        target = directory.resolve()
        if any(target.is_relative_to(known) or known.is_relative_to(target) for known in covered):
            self.links.append(directory)
            return False
        covered.append(target)
        return True

    def describe_skipped_files(self) -> list[str]:
        """Return a message about each kind of skipped file or directory."""
        kinds = ", ".join(f"{count:,} {format_path(kind)}" for kind, count in self.other_files.most_common(5))
        messages = [f"Skipped files that are not images, or have an unsupported format: {kinds}."] if kinds else []
        if self.masks:
            messages.append(f"Skipped mask directories such as {format_path(self.masks[0])}.")
        if self.links:
            example = format_path(self.links[0])
            messages.append(f"Symlinks to scanned directories are not followed: {len(self.links)}, such as {example}.")
        return messages


def _skip_wrappers(directory: Path) -> Path:
    """Descend through the wrapper directories that archives add. A single class or `train` is not a wrapper."""
    while (
        len(inner := _list_subdirectories(directory)) == 1
        and _list_subdirectories(inner[0])
        and not (_infer_split(inner[0]) and inner[0].name != directory.name)
    ):
        directory = inner[0]
    return directory


def _infer_split(directory: Path) -> str | None:
    """Return the split that a name such as `seg_train`, `TestSet` or `val2017` denotes, or None."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", directory.name).lower())
    splits = {_SPLIT_WORDS.get(re.sub("(set|data)$", "", word)) for word in words} - {None}
    return splits.pop() if len(splits) == 1 else None


def _find_split_directories(root: Path, messages: list[str]) -> list[tuple[Path, Part]]:
    """Return each directory of class directories, with its split. A class may also be named `train` or `test`."""
    directories = _list_subdirectories(root)
    splits = {directory: _infer_split(directory) for directory in directories}
    training = [directory for directory in directories if splits[directory] == "train"]
    held_out = [directory for directory in directories if splits[directory] not in (None, "train")]
    others = [directory for directory in directories if splits[directory] is None]
    classes = {name for directory in training for name in _list_class_names(directory)}
    if training and held_out and not classes and not others:
        raise UnsupportedSetupError(
            f"{format_path(training[0])} has no directory per class. "
            f"Expected paths such as {format_path(training[0])}/cat/1.jpg."
        )

    def has_training_classes(directory: Path) -> bool:
        return not classes.isdisjoint(_list_class_names(directory))

    # Next to `train/steam` and `train/diesel`, image directories that are not splits are classes.
    has_other_classes = any(ImageScanner(root).scan_images(path) and not has_training_classes(path) for path in others)
    has_held_out_classes = has_other_classes and any(map(has_training_classes, held_out))
    if not classes or (has_other_classes and not has_held_out_classes and len(others) > len(held_out)):
        return [(root, Part.TRAIN)]
    if unnamed := list(filter(has_training_classes, others)):
        raise UnsupportedSetupError(
            f"{format_path(unnamed[0])} has the training classes, but its name does not say which split it is. "
            "Rename it to val or test, move it away, or give `data.path` and `data.test_path` a directory each."
        )
    labeled = [path for path in held_out if splits[path] != "unlabeled" and _list_class_names(path)]
    messages += [
        f"Skipped the directory {format_path(directory)}, which is not a labeled split."
        for directory in directories
        if directory not in (*training, *labeled)
    ]
    has_test = any(splits[directory] == "test" for directory in labeled)
    split_by_name = {
        "train": Part.TRAIN,
        "val": Part.VAL,
        "test": Part.TEST,
        "eval": Part.VAL if has_test else Part.TEST,
    }
    return [(_find_class_root(directory), split_by_name[str(splits[directory])]) for directory in (*training, *labeled)]


def _find_class_root(directory: Path) -> Path:
    """Return the directory that contains a split's classes, which is the inner one in `seg_train/seg_train/cat`."""
    inner = _list_subdirectories(directory)
    is_nested = len(inner) == 1 and inner[0].name == directory.name and _list_subdirectories(inner[0])
    return inner[0] if is_nested else directory


def _list_class_names(directory: Path) -> list[str]:
    return [_get_class_name(path).casefold() for path in _list_subdirectories(_find_class_root(directory))]


def _scan_split(directory: Path, split: Part, scanner: ImageScanner, messages: list[str]) -> list[ImageFile]:
    files = []
    for class_directory in _list_subdirectories(directory):
        before = scanner.other_files.copy()
        paths = scanner.scan_images(class_directory)
        unreadable = [kind for kind in scanner.other_files - before if kind in _UNREADABLE_SUFFIXES]
        if not paths and unreadable:
            raise UnsupportedSetupError(
                f"{format_path(class_directory)} has only {unreadable[0]} images, which cannot be read. "
                "Convert them to PNG."
            )
        if not paths:
            messages.append(f"Skipped the class directory {format_path(class_directory)}, which has no images.")
        name, depth = _get_class_name(class_directory), len(class_directory.parts)
        files += [ImageFile(path, split, name, "".join(path.parts[depth:-1][:1])) for path in paths]
    loose_files = (path.name for path in directory.iterdir() if _is_visible(path.name))
    if unlabeled_count := sum(name.lower().endswith(_SUFFIXES) for name in loose_files):
        messages.append(
            f"Skipped {format_count(unlabeled_count, 'image')} with no class, in {format_path(directory)} itself."
        )
    return files


def scan_labeled_files(root: Path, test_root: Path | None) -> LabeledImages:
    """Find the images in `root/CLASS` or `root/SPLIT/CLASS`, and the test images in `test_root/CLASS`."""
    for directory in filter(None, (root, test_root)):
        if not directory.is_dir():
            raise UnsupportedSetupError(f"There is no directory {directory}.")
    messages: list[str] = []
    scanner = ImageScanner(root)
    directories = _find_split_directories(_skip_wrappers(root), messages)
    if test_root is not None:
        if any(split == Part.TEST for _, split in directories):
            raise UnsupportedSetupError(f"{root} already has a test directory. Omit `data.test_path`.")
        directories.append((_find_class_root(test_root), Part.TEST))
    files = [file for directory, split in directories for file in _scan_split(directory, split, scanner, messages)]
    for split_root, split in ((root, Part.TRAIN), (test_root, Part.TEST)):
        if split_root is not None and not any(file.split == split for file in files):
            raise UnsupportedSetupError(
                f"Found no images in {split_root}. Expected a directory per class, such as {split_root}/cat/1.jpg."
            )
    return LabeledImages(files, *_encode_classes(files), messages + scanner.describe_skipped_files())


def _encode_classes(files: list[ImageFile]) -> tuple[Labels, list[str]]:
    """Return each file's class index, and the class names. Only held-out names are matched case-insensitively."""
    training_classes = {file.class_name for file in files if file.split == Part.TRAIN}
    classes = sorted(training_classes, key=lambda name: (name.casefold(), name))
    indices = {name: index for index, name in enumerate(classes)}
    for name in sorted({file.class_name for file in files} - set(classes)):
        matches = [known for known in classes if known.casefold() == name.casefold()]
        if len(matches) != 1:
            raise UnsupportedSetupError(f"The class {name!r} has validation or test images, but none to train on.")
        indices[name] = indices[matches[0]]
    return np.array([indices[file.class_name] for file in files]), classes
