"""The only handler that keeps a failure from discarding a trained model or a computed result."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, get_args

import torch

from lightning_ensemble.utilities.distributed import DistributedContext
from lightning_ensemble.utilities.errors import UnsupportedSetupError, emit_warning
from lightning_ensemble.utilities.seeding import preserve_rng_state

_RESOURCE_ERRORS = (MemoryError, torch.OutOfMemoryError, torch.AcceleratorError, torch.distributed.DistError)
OnError = Literal["warn", "raise"]
FitPhase = Literal["before_training", "training", "after_training"]
DescribeError = Callable[[BaseException], str]


class ErrorHandler:
    """Converts errors to warnings, or stores them in `deferred_errors` for the owner to raise.

    Args:
        on_error: "warn" emits a `LightningEnsembleWarning`. "raise" defers the error.
    """

    def __init__(self, on_error: OnError = "warn") -> None:
        if on_error not in get_args(OnError):
            raise ValueError(f"Expected `on_error` to be 'warn' or 'raise', but got {on_error!r}.")
        self.on_error = on_error
        self.deferred_errors: list[BaseException] = []

    @contextmanager
    def catch_errors(self, describe_error: DescribeError, ranks: DistributedContext, phase: FitPhase) -> Iterator[None]:
        """Exit the block on every rank if it fails on any, and restore the global random generators.

        Blocks must not be nested, since a rank in the inner block would consume another rank's error from the outer.

        Args:
            describe_error: Returns the warning's text, which is also added as a note to a deferred error.
            ranks: The processes that enter the block.
            phase: In "before_training" there is no model to lose, so `UnsupportedSetupError` propagates, and so does
                every error with `on_error="raise"`. `KeyboardInterrupt` is deferred in "after_training", and
                propagates in the other phases.
        """
        try:
            with preserve_rng_state(), ranks.synchronize_errors():
                yield
        except (Exception, KeyboardInterrupt) as error:
            is_interrupt = isinstance(error, KeyboardInterrupt)
            if is_interrupt and phase != "after_training":
                raise
            if phase == "before_training" and (self.on_error == "raise" or isinstance(error, UnsupportedSetupError)):
                raise
            message = describe_error(error)
            if is_interrupt or self.on_error == "raise":
                error.add_note(message)
                _clear_frame_locals(error)
                self.deferred_errors.append(error)
            else:
                emit_warning(message)


def _clear_frame_locals(error: BaseException | None) -> None:
    """Release the feature tensors that the tracebacks of `error` and its context reference."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def describe_logging_error(error: BaseException) -> str:
    return f"The results could not be logged: {error!r}"


@contextmanager
def warn_on_logging_error() -> Iterator[None]:
    """Convert a logger's failure to a warning, outside a callback. `KeyboardInterrupt` propagates."""
    with ErrorHandler().catch_errors(describe_logging_error, DistributedContext(), "training"):
        yield


def raise_resource_error(error: Exception) -> None:
    """Raise `error` if it is a memory, device or communication failure, which does not indicate an unusable step."""
    # The CPU allocator raises a plain RuntimeError.
    if isinstance(error, _RESOURCE_ERRORS) or "DefaultCPUAllocator" in str(error):
        raise error
