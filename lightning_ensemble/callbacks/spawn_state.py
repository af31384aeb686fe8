"""Transfer of a callback's state from spawned processes, from which Lightning returns only the weights."""

import os
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning_ensemble.serialization import formats
from lightning_ensemble.utilities.lightning_compat import Trainer


def _remove(directory: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(directory, ignore_errors=True)


class SpawnStateTransfer:
    """A private temporary file whose path the parent process chooses, and which a child on the same node writes."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.owner = os.getpid()
        self.path = Path(tempfile.gettempdir()) / f"lightning-ensemble-{uuid.uuid4().hex}" / "results.pt"
        weakref.finalize(self, _remove, self.path.parent, self.owner)

    def __deepcopy__(self, memo: object) -> "SpawnStateTransfer":
        return SpawnStateTransfer(self.kind)

    def send(self, trainer: Trainer, state: Callable[[], dict[str, Any]]) -> None:
        """Write `state()` for the parent process, if this is a spawned process with local rank 0."""
        if os.getpid() == self.owner or trainer.strategy.launcher is None or trainer.local_rank != 0:
            return
        self.path.parent.mkdir(mode=0o700, exist_ok=True)
        formats.save(state(), self.path)

    def receive(self) -> dict[str, Any] | None:
        """Return the state that a child wrote, or None. Only the parent deletes it, so later children can read it."""
        if not self.path.exists():
            return None
        state = formats.load(self.kind, self.path)
        if os.getpid() == self.owner:
            self.path.unlink()
        return state
