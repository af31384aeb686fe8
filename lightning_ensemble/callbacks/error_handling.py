"""The base class that implements `on_error` for both callbacks."""

import signal
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from lightning_ensemble.adapters.runtime import get_distributed_context
from lightning_ensemble.callbacks.spawn_state import SpawnStateTransfer
from lightning_ensemble.serialization import formats
from lightning_ensemble.utilities.error_handling import DescribeError, ErrorHandler, FitPhase, OnError
from lightning_ensemble.utilities.lightning_compat import AnyModule, Callback, Trainer

_WEIGHTS_KIND = "weights"


class ErrorHandlingCallback(Callback):
    """Raises deferred errors in `teardown`, after every `on_train_end` and `on_fit_end` hook has run.

    Args:
        on_error: "warn" or "raise".
    """

    def __init__(self, on_error: OnError) -> None:
        self._error_handler = ErrorHandler(on_error)
        self._weights_state_transfer = SpawnStateTransfer(_WEIGHTS_KIND)
        self._sigint_handler: Any = None

    @property
    def on_error(self) -> OnError:
        """Whether a failure during or after training emits a warning, or raises at the end of `fit`."""
        return self._error_handler.on_error

    def _catch_errors(
        self, trainer: Trainer, describe_error: DescribeError, phase: FitPhase = "after_training"
    ) -> AbstractContextManager[None]:
        """Return `ErrorHandler.catch_errors` for the Trainer's ranks. Every rank must enter the block."""
        return self._error_handler.catch_errors(describe_error, get_distributed_context(trainer), phase)

    def _send_to_parent(
        self, trainer: Trainer, state_transfer: SpawnStateTransfer, get_state: Callable[[], dict[str, Any]]
    ) -> None:
        """In a spawned process, write `get_state()` for the main process."""

        def describe_error(error: BaseException) -> str:
            return f"The {state_transfer.kind} could not be returned to the main process ({error!r})."

        with self._catch_errors(trainer, describe_error):
            state_transfer.send(trainer, get_state)

    def teardown(self, trainer: Trainer, pl_module: AnyModule, stage: str) -> None:
        if not _get_deferred_errors(trainer):
            return
        if stage == "fit":
            # Lightning returns no weights from a spawned process that raises.
            self._send_to_parent(trainer, self._weights_state_transfer, lambda: _get_fit_result(trainer))
        errors = _get_deferred_errors(trainer)
        error = next((error for error in errors if isinstance(error, KeyboardInterrupt)), errors[0])
        for other_error in errors:
            if other_error is not error:
                error.add_note(other_error.__notes__[-1])
        if isinstance(error, KeyboardInterrupt):
            self._sigint_handler = signal.getsignal(signal.SIGINT)
        for handler in _get_error_handlers(trainer):
            handler.deferred_errors.clear()
        raise error

    def on_exception(self, trainer: Trainer, pl_module: AnyModule, exception: BaseException) -> None:
        for error in self._error_handler.deferred_errors:
            exception.add_note(error.__notes__[-1])
        self._error_handler.deferred_errors.clear()
        if self._sigint_handler is not None:
            # Lightning ignores SIGINT during shutdown, and does not restore the handler after an error in `teardown`.
            signal.signal(signal.SIGINT, self._sigint_handler)
            self._sigint_handler = None
        if (result := self._weights_state_transfer.receive()) is not None:
            pl_module.load_state_dict(result["state_dict"], strict=False)
            for callback, path in zip(trainer.checkpoint_callbacks, result["best_model_paths"], strict=False):
                if path:
                    callback.best_model_path = path  # type: ignore[attr-defined]


def _get_fit_result(trainer: Trainer) -> dict[str, Any]:
    paths = [str(getattr(callback, "best_model_path", "")) for callback in trainer.checkpoint_callbacks]
    return formats.add_format_header(
        _WEIGHTS_KIND, {"state_dict": trainer.lightning_module.state_dict(), "best_model_paths": paths}
    )


def _get_error_handlers(trainer: Trainer) -> list[ErrorHandler]:
    return [callback._error_handler for callback in trainer.callbacks if isinstance(callback, ErrorHandlingCallback)]


def _get_deferred_errors(trainer: Trainer) -> list[BaseException]:
    return [error for handler in _get_error_handlers(trainer) for error in handler.deferred_errors]


def is_interrupted(trainer: Trainer) -> bool:
    """Return whether any callback has deferred a `KeyboardInterrupt`, after which no further work may start."""
    return any(isinstance(error, KeyboardInterrupt) for error in _get_deferred_errors(trainer))
