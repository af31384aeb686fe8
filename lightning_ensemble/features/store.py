"""Storage of extracted rows on the device, on the host or in a memory-mapped file, and their exchange between ranks."""

import hashlib
import io
import mmap
import tempfile
from dataclasses import dataclass
from typing import IO

import torch
from torch import Tensor

from lightning_ensemble.utilities.distributed import DistributedContext, Shard
from lightning_ensemble.utilities.errors import UnsupportedSetupError

# 1 GiB: small caches never touch the disk, and a large one cannot take the memory that training needs.
HOST_BYTES = 2**30
# The rest of the free device memory is left for activations, and for training the probes.
_DEVICE_FRACTION = 0.125
# Rows are copied to the host or to other ranks in blocks of 64 MiB, since each copy waits for the device.
_BYTES_PER_TRANSFER = 2**26


def get_device_budget(device: torch.device) -> int:
    """Return the number of bytes that one feature extraction may keep on `device`."""
    return int(_DEVICE_FRACTION * torch.cuda.mem_get_info(device)[0]) if device.type == "cuda" else 0


@dataclass
class FeatureStore:
    """An append-only buffer of rows, which moves to the next kind of memory whenever it exceeds a budget.

    The rows stay on their device up to `device_bytes`, then in host memory up to `HOST_BYTES`, and then in a temporary
    file in `directory`. The file has no name, so it disappears with the tensor, or with the process if that is killed.
    It is written, not mapped, while it grows: a full disk is then an ordinary error and not a bus error.
    """

    directory: str | None = None
    device_bytes: int = 0

    def __post_init__(self) -> None:
        self._file: IO[bytes] = io.BytesIO()
        self._empty: Tensor | None = None
        self._device_rows: list[Tensor] = []
        self._used_device_bytes = 0

    def append(self, rows: Tensor) -> None:
        """Add `(batch, ...)` rows from any device. The dimensions after the first must be the same in every call."""
        if self._empty is None:
            self._empty = torch.empty(0, *rows.shape[1:], dtype=rows.dtype)
        if rows.shape[1:] != self._empty.shape[1:]:
            raise UnsupportedSetupError(
                f"Expected rows of one shape, but got {tuple(self._empty.shape[1:])} and {tuple(rows.shape[1:])}. "
                "Name a later layer with `head=`."
            )
        if rows.device.type == "cpu":
            self._write(rows)
            return
        self._device_rows.append(rows.to(self._empty.dtype, copy=True))
        self._used_device_bytes += rows.nbytes
        if self._used_device_bytes > max(self.device_bytes, _BYTES_PER_TRANSFER):
            self._move_to_host()

    def _move_to_host(self) -> None:
        if self._device_rows:
            self._write(torch.cat(self._device_rows))
        self._device_rows, self._used_device_bytes, self.device_bytes = [], 0, 0

    def _write(self, rows: Tensor) -> None:
        assert self._empty is not None
        if isinstance(self._file, io.BytesIO) and self._file.tell() + rows.nbytes > HOST_BYTES:
            buffer, self._file = self._file, tempfile.TemporaryFile(dir=self.directory)  # noqa: SIM115
            self._file.write(buffer.getbuffer())
        self._file.write(_to_bytes(rows.to("cpu", self._empty.dtype)))

    def to_tensor(self) -> Tensor:
        """Return all rows as one `(rows, ...)` tensor. Call it once, after the last `append`."""
        assert self._empty is not None
        if 0 < self._used_device_bytes <= self.device_bytes:
            rows, self._device_rows = self._device_rows, []
            return torch.cat(rows)
        self._move_to_host()
        if self._file.tell() == 0:
            return self._empty
        if isinstance(self._file, io.BytesIO):
            buffer: memoryview | mmap.mmap = self._file.getbuffer()
        else:
            with self._file:
                self._file.flush()
                buffer = mmap.mmap(self._file.fileno(), 0)
        return torch.frombuffer(buffer, dtype=self._empty.dtype).view(-1, *self._empty.shape[1:])


def _to_bytes(tensor: Tensor) -> memoryview:
    return tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data


def make_shards(columns: list[Tensor], ranks: DistributedContext, drop_repeats: bool) -> list[Shard]:
    """Create a `Shard` from each `(rows, ...)` tensor in `columns`, which is empty if this rank had no batch.

    With `drop_repeats`, a rank discards its rows if a lower rank has identical ones.
    """
    local_empties = [torch.empty(0, *column.shape[1:], dtype=column.dtype) for column in columns]
    empty_columns = max(ranks.gather(local_empties), key=len)
    if not empty_columns:
        raise UnsupportedSetupError("The loader has no samples.")
    if drop_repeats and ranks.count > 1:
        # A stream that does not shard itself yields the same rows on every rank.
        digests = ranks.gather([hashlib.sha256(_to_bytes(column)).digest() for column in columns])
        columns = [] if digests[ranks.rank] in digests[: ranks.rank] else columns
    return [Shard(local_rows, ranks.gather(len(local_rows)), ranks) for local_rows in columns or empty_columns]


def all_gather_shard(shard: Shard, ranks: DistributedContext, directory: str | None = None) -> Tensor:
    """Return the rows of all ranks, concatenated in rank order, on every rank."""
    local_rows, store = shard.local, FeatureStore(directory)
    if ranks.count == 1:
        return local_rows
    store.append(local_rows[:0])
    row_shape = local_rows.shape[1:]
    rows_per_message = max(1, _BYTES_PER_TRANSFER // (row_shape.numel() * local_rows.element_size()))
    for source_rank, row_count in enumerate(shard.sizes):
        for start in range(0, row_count, rows_per_message):
            if source_rank == ranks.rank:
                message = local_rows[start : start + rows_per_message]
            else:
                message = local_rows.new_empty(min(rows_per_message, row_count - start), *row_shape)
            store.append(ranks.broadcast(message, source_rank))
    return store.to_tensor()
