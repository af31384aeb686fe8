"""Fitted filters in memory and in files, keyed by the fingerprint of the model's weights."""

import re
from typing import Any, NamedTuple

from lightning_ensemble.adapters.buffers import BufferSignature
from lightning_ensemble.filters.stacked_ensemble import StackedEnsemble
from lightning_ensemble.serialization import files, formats
from lightning_ensemble.utilities.distributed import DistributedContext
from lightning_ensemble.utilities.errors import MissingFiltersError

KIND = "filters"

_FILE_NAME = re.compile(r"filters-[0-9a-f]{16}\.pt")


class FittedModel(NamedTuple):
    """One ensemble for each classifier in a model, on the CPU, and the non-persistent buffers that they depend on."""

    ensembles: list[StackedEnsemble]
    buffer_signatures: dict[str, BufferSignature]


def get_filters_path(directory: files.StrPath, fingerprint: str) -> str:
    """Return the path in `directory` of the filters for the weights with that fingerprint."""
    return files.join_path(directory, f"filters-{fingerprint[:16]}.pt")


def _load_directory_states(directory: files.StrPath) -> list[dict[str, Any]]:
    names = filter(_FILE_NAME.fullmatch, files.list_directory(directory))
    return [formats.load(KIND, files.join_path(directory, name)) for name in names]


def _load_checkpoint_states(path: files.StrPath, content: object) -> list[dict[str, Any]]:
    """Load the states in the checkpoint's directory and in its `content`, which is None if it is unsafe to load."""
    entries = content.get("callbacks", {}).values() if isinstance(content, dict) else ()
    embedded_states = [
        formats.validate_and_migrate(KIND, entry, path) for entry in entries if formats.has_format_header(entry, KIND)
    ]
    return _load_directory_states(files.get_parent_directory(path)) + embedded_states


def load_filter_states(path: files.StrPath) -> list[dict[str, Any]]:
    """Load the filter states at `path`: a filters file, a checkpoint or a checkpoint directory."""
    has_checkpoint_name = str(path).rstrip("/").endswith(".ckpt")
    if files.is_directory(path):
        # A sharded checkpoint is itself a directory.
        states = _load_directory_states(files.get_parent_directory(path) if has_checkpoint_name else path)
    else:
        content = formats.read_tensors(path)
        is_checkpoint = has_checkpoint_name or (isinstance(content, dict) and "pytorch-lightning_version" in content)
        if formats.has_format_header(content, KIND) or not is_checkpoint:
            return [formats.validate_and_migrate(KIND, content, path)]
        states = _load_checkpoint_states(path, content)
    if not states:
        raise MissingFiltersError(
            f"Found no filters for {path}. A fit writes them beside its checkpoints as filters-*.pt, so copy those "
            "along with a checkpoint. Or load the weights and call `filters.fit(model, train_loader, val_loader)`."
        )
    return states


class FilterStore:
    """Maps each fingerprint to the filters for those weights, or to the cause of a failed fit."""

    def __init__(self) -> None:
        self.fitted: dict[str, FittedModel] = {}
        self.failures: dict[str, str] = {}

    def add(self, fingerprint: str, fitted: FittedModel) -> None:
        """Store `fitted` as the latest entry, replacing any result or failure for `fingerprint`."""
        self.failures.pop(fingerprint, None)
        self.fitted.pop(fingerprint, None)
        self.fitted[fingerprint] = fitted

    def add_failure(self, fingerprint: str, error: BaseException) -> None:
        """Replace any filters for `fingerprint` with `error`. Another rank may fail after this one has its filters."""
        self.fitted.pop(fingerprint, None)
        self.failures[fingerprint] = repr(error)

    def serialize(self, *fingerprints: str) -> dict[str, Any]:
        """Return the state of the filters for `fingerprints`, or of all filters if there are no arguments."""
        selected = {key: fitted for key, fitted in self.fitted.items() if not fingerprints or key in fingerprints}
        ensembles = {key: [ensemble.serialize() for ensemble in fitted.ensembles] for key, fitted in selected.items()}
        signatures = {key: fitted.buffer_signatures for key, fitted in selected.items()}
        return formats.add_format_header(KIND, {"fitted": ensembles, "buffer_signatures": signatures})

    def merge(self, state: dict[str, Any]) -> None:
        """Add the filters from a result of `serialize`, replacing any entries with the same fingerprint."""
        for fingerprint, states in state["fitted"].items():
            ensembles = list(map(StackedEnsemble.deserialize, states))
            self.add(fingerprint, FittedModel(ensembles, state["buffer_signatures"][fingerprint]))
        self.failures |= state.get("failures", {})

    def merge_file(self, directory: files.StrPath, fingerprint: str, ranks: DistributedContext) -> None:
        """Add the filters for `fingerprint` from `directory`, if it has them. Every rank must call this method."""
        path = get_filters_path(directory, fingerprint)
        # Nodes may not share a file system, so rank 0 reads and broadcasts.
        with ranks.synchronize_errors():
            state = formats.load(KIND, path) if ranks.rank == 0 and files.exists(path) else None
        if state := ranks.broadcast_object(state):
            self.merge(state)
