"""The versioned tensor files and checkpoint entries that this package saves."""

import pickle
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any, TypeGuard

import torch

from lightning_ensemble.serialization.files import StrPath, atomic_write, open_file
from lightning_ensemble.serialization.migrations import FORMAT_VERSION, migrate_state


def add_format_header(kind: str, content: Mapping[str, object]) -> dict[str, Any]:
    """Return `content` with the keys that identify its `kind` and the format version."""
    return {"format": f"lightning_ensemble.{kind}", "format_version": FORMAT_VERSION, **content}


def has_format_header(content: object, kind: str) -> TypeGuard[dict[str, Any]]:
    """Return whether `content` has the format header of `kind`."""
    return isinstance(content, dict) and content.get("format") == f"lightning_ensemble.{kind}"


def validate_and_migrate(kind: str, content: object, source: object) -> dict[str, Any]:
    """Return `content` in the current format. Raise, naming its `source`, if it is no `kind` in a known format."""
    if content is None:
        raise ValueError(f"{source} is truncated or damaged, or does not hold lightning_ensemble {kind}.")
    if not has_format_header(content, kind):
        raise ValueError(f"{source} does not hold lightning_ensemble {kind}.")
    if content["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{source} has a newer format (version {content['format_version']}) than this release reads "
            f"(version {FORMAT_VERSION}). Upgrade lightning_ensemble."
        )
    return migrate_state(kind, content)


def save(content: Mapping[str, object], path: StrPath) -> None:
    """Write `content` atomically with `torch.save`."""
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
        torch.save(content, file)


def has_valid_checksums(path: StrPath) -> bool:
    """Return whether the file is a ZIP archive, as `torch.save` writes, whose entries match their CRC-32."""
    with open_file(path) as file:
        try:
            with zipfile.ZipFile(file) as archive:
                # `torch.serialization.set_crc32_options(False)` writes zeros.
                return not any(entry.CRC for entry in archive.infolist()) or archive.testzip() is None
        except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError, RuntimeError, EOFError, zlib.error):
            return False


def read_tensors(path: StrPath) -> object:
    """Load a file with `weights_only=True`. Return None if it is damaged or needs unpickling."""
    with open_file(path) as file:
        # Published weights may be in the format before ZIP, which has no checksums.
        if file.read(2) == b"PK" and not has_valid_checksums(path):
            return None
        file.seek(0)
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except (RuntimeError, EOFError, OSError, KeyError, IndexError, pickle.UnpicklingError):
            return None


def load(kind: str, path: StrPath) -> dict[str, Any]:
    """Read the file at `path`, which must hold a `kind`, and return its content in the current format."""
    return validate_and_migrate(kind, read_tensors(path), path)
