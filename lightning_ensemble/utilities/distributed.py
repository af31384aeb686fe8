"""Collective operations that propagate errors to all ranks, and tensors that are sharded across ranks."""

import io
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_ensemble.utilities.errors import UnsupportedSetupError, UnsupportedTaskError

# Other ranks raise these types unchanged, and any other as a RuntimeError.
_PRESERVED_TYPES = (KeyboardInterrupt, UnsupportedTaskError, UnsupportedSetupError)
_SHARED_ATTRIBUTE = "is_known_to_all_ranks"

_Failure = tuple[type[BaseException], str]


def _create_shared_error(failures: list[_Failure | None]) -> BaseException | None:
    """Return the error of the first interrupted rank, or else of the first failed rank. None if no rank failed."""
    errors = [failure[0](f"Rank {rank} failed. {failure[1]}") for rank, failure in enumerate(failures) if failure]
    if not errors:
        return None
    error = next((error for error in errors if isinstance(error, KeyboardInterrupt)), errors[0])
    setattr(error, _SHARED_ATTRIBUTE, True)
    return error


class _TensorExtractor(pickle.Pickler):
    """Pickles only the shape and dtype of each dense tensor, and collects the tensors in `tensors`."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def persistent_id(self, value: object) -> object:
        if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_quantized or value.is_meta:
            return None
        self.tensors.append(value)
        return tuple(value.shape), value.dtype


class _TensorAllocator(pickle.Unpickler):
    """Allocates an empty CPU tensor for each one that `_TensorExtractor` left out, and collects them in `tensors`."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def persistent_load(self, identifier: tuple[tuple[int, ...], torch.dtype]) -> Tensor:
        shape, dtype = identifier
        self.tensors.append(torch.empty(shape, dtype=dtype, device="cpu"))
        return self.tensors[-1]


@dataclass(frozen=True)
class DistributedContext:
    """This process's `rank` among `count` processes. With one process, every method is a local operation.

    Every collective first all-reduces an error flag. A rank that fails inside `synchronize_errors` sets that flag, so
    all ranks raise at their next collective and do not deadlock.

    Attributes:
        tensor_parallel_size: The number of consecutive ranks that must run the model on the same batch.
    """

    rank: int = 0
    count: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    tensor_parallel_size: int = 1

    @property
    def data_parallel(self) -> Self:
        """This rank's tensor-parallel group among all groups. It divides batches, and must not run collectives."""
        return type(self)(self.rank // self.tensor_parallel_size, self.count // self.tensor_parallel_size, self.device)

    @property
    def is_group_leader(self) -> bool:
        """Whether this is the first rank of its tensor-parallel group, which keeps the group's results."""
        return self.rank % self.tensor_parallel_size == 0

    def select_local_items[Item](self, items: Sequence[Item]) -> Sequence[Item]:
        """Return this rank's contiguous slice of `items`. Rank 0 gets at least one item."""
        start, stop = (-(-len(items) * rank // self.count) for rank in (self.rank, self.rank + 1))
        return items[start:stop]

    def gather[Item](self, value: Item) -> list[Item]:
        """Return every rank's picklable `value`, in rank order."""
        self.raise_if_any_rank_failed()
        return self._gather(value)

    def broadcast(self, tensor: Tensor, source_rank: int = 0) -> Tensor:
        """Return `tensor` from `source_rank`. All ranks must pass the same shape."""
        if self.count == 1:
            return tensor
        buffer = tensor.to(self.device).contiguous()
        self.raise_if_any_rank_failed()
        dist.broadcast(buffer, source_rank)
        return buffer.to(tensor.device)

    def broadcast_object[Item](self, value: Item) -> Item:
        """Return rank 0's picklable `value`. Its tensors are sent one at a time, so each rank holds one copy."""
        if self.count == 1:
            return value
        extractor = _TensorExtractor(file := io.BytesIO())
        extractor.dump(value if self.rank == 0 else None)
        structure, tensors = self.gather(file.getvalue())[0], extractor.tensors
        if self.rank != 0:
            allocator = _TensorAllocator(io.BytesIO(structure))
            value, tensors = allocator.load(), allocator.tensors
        for tensor in filter(Tensor.numel, tensors):
            # Not every backend supports every dtype.
            content = tensor.detach().contiguous().view(-1).view(torch.uint8)
            received = self.broadcast(content)
            if self.rank != 0:
                content.copy_(received)
        return value

    def sum(self, tensor: Tensor) -> Tensor:
        """All-reduce `tensor` by summation. The argument may be overwritten."""
        if self.count == 1:
            return tensor
        total = tensor.to(self.device)
        self.raise_if_any_rank_failed()
        dist.all_reduce(total)
        return total.to(tensor.device)

    def raise_if_any_rank_failed(self) -> None:
        if (error := _create_shared_error(self._gather_failures(None))) is not None:
            raise error

    @contextmanager
    def synchronize_errors(self) -> Iterator[None]:
        """Raise on every rank if the block fails on any. Blocks may be nested, and may contain collectives."""
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            if self.count > 1 and not hasattr(error, _SHARED_ATTRIBUTE):
                setattr(error, _SHARED_ATTRIBUTE, True)
                error_type = next(
                    (error_type for error_type in _PRESERVED_TYPES if isinstance(error, error_type)), RuntimeError
                )
                shared_error = _create_shared_error(
                    self._gather_failures((error_type, f"{type(error).__name__}: {error}"))
                )
                if isinstance(shared_error, KeyboardInterrupt) and error_type is not KeyboardInterrupt:
                    raise shared_error from error
            raise
        self.raise_if_any_rank_failed()

    def _gather_failures(self, failure: _Failure | None) -> list[_Failure | None]:
        """Return every rank's failure, or an empty list if none failed, which costs one scalar all-reduce."""
        if self.count == 1:
            return []
        with torch.inference_mode(False):
            failed_ranks = torch.tensor([int(failure is not None)], device=self.device)
            dist.all_reduce(failed_ranks)
        return self._gather(failure) if failed_ranks.item() else []

    def _gather[Item](self, value: Item) -> list[Item]:
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        with torch.inference_mode(False):
            dist.all_gather_object(values, value)
        return values


SINGLE_PROCESS = DistributedContext()


@dataclass(frozen=True)
class Shard:
    """This rank's `local` rows of a tensor that is split across ranks into consecutive shards of `sizes` rows."""

    local: Tensor
    sizes: Sequence[int]
    ranks: DistributedContext

    @classmethod
    def from_tensor(cls, tensor: Tensor, ranks: DistributedContext = SINGLE_PROCESS) -> Self:
        """Split a tensor that every rank has in full."""
        shards = tensor.tensor_split(ranks.count)
        return cls(shards[ranks.rank], [len(shard) for shard in shards], ranks)

    def __len__(self) -> int:
        return sum(self.sizes)

    @property
    def start(self) -> int:
        """The global index of this rank's first row."""
        return sum(self.sizes[: self.ranks.rank])

    def gather_rows(self, rows: Tensor) -> Tensor:
        """Return the rows at the global indices `rows`. Every rank must call this with the same indices."""
        if self.ranks.count == 1:
            return self.local[rows]
        is_local = (rows >= self.start) & (rows < self.start + len(self.local))
        selected = self.local.new_zeros(len(rows), *self.local.shape[1:])
        selected[is_local] = self.local[rows[is_local] - self.start]
        return self.ranks.sum(selected)
