"""File access and atomic writes, on a local disk or at an fsspec URL."""

import glob
import os
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import fsspec

_STALE_PARTIAL_SECONDS = 600

StrPath = str | os.PathLike[str]


def is_url(path: StrPath) -> bool:
    """Return whether `path` has a protocol, as `s3://bucket/key` has."""
    return "://" in str(path)


def _resolve_filesystem(path: StrPath) -> tuple[fsspec.AbstractFileSystem, str]:
    """Return the filesystem of `path` and the path inside it. fsspec would interpret `::` in a local path."""
    return fsspec.core.url_to_fs(str(path)) if is_url(path) else (fsspec.filesystem("file"), os.path.abspath(path))


def get_parent_directory(path: StrPath) -> str:
    """Return the directory that contains `path`, which may be a URL."""
    return str(path).rstrip("/").rpartition("/")[0] if is_url(path) else str(Path(path).parent)


def join_path(directory: StrPath, name: str) -> str:
    """Return the path of `name` inside `directory`, which may be a URL."""
    return f"{str(directory).removesuffix('/')}/{name}" if is_url(directory) else str(Path(directory) / name)


def exists(path: StrPath) -> bool:
    """Return whether there is a file or a directory at `path`."""
    filesystem, location = _resolve_filesystem(path)
    return filesystem.exists(location)


def is_directory(path: StrPath) -> bool:
    """Return whether there is a directory at `path`."""
    filesystem, location = _resolve_filesystem(path)
    return filesystem.isdir(location)


def list_directory(directory: StrPath) -> list[str]:
    """Return the sorted base names of the entries in `directory`."""
    filesystem, location = _resolve_filesystem(directory)
    return sorted(name.rstrip("/").rpartition("/")[2] for name in filesystem.ls(location, detail=False))


def open_file(path: StrPath) -> IO[bytes]:
    """Open the file at `path` for binary reading."""
    filesystem, location = _resolve_filesystem(path)
    return filesystem.open(location, "rb")


@contextmanager
def _upload_atomically(url: str) -> Iterator[Path]:
    filesystem, location = _resolve_filesystem(url)
    partial_location = f"{location}.{uuid.uuid4().hex}.partial"
    with tempfile.TemporaryDirectory() as directory:
        yield (temporary_path := Path(directory) / "upload")
        filesystem.makedirs(location.rpartition("/")[0], exist_ok=True)
        try:
            filesystem.put_file(str(temporary_path), partial_location)
            filesystem.mv(partial_location, location)
        finally:
            if filesystem.exists(partial_location):
                filesystem.rm_file(partial_location)


def _remove_stale_partials(target: Path) -> None:
    """Remove the partial files of killed writes to `target`. A recent one may belong to a running process."""
    for path in target.parent.glob(f".{glob.escape(target.name)}.{'?' * 32}.partial"):
        with suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > _STALE_PARTIAL_SECONDS:
                path.unlink()


@contextmanager
def atomic_write(path: StrPath) -> Iterator[Path]:
    """Yield a local temporary path, and move that file to `path` if the block finishes without an exception."""
    if is_url(path):
        with _upload_atomically(str(path)) as temporary_path:
            yield temporary_path
        return
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_stale_partials(target)
    temporary_path = target.with_name(f".{target.name}.{uuid.uuid4().hex}.partial")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: StrPath, text: str) -> None:
    """Write `text` atomically as UTF-8, without converting its line endings."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, "utf-8", newline="")
