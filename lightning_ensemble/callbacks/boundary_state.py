"""The checkpoint state of `BoundarySetCallback`."""

from dataclasses import dataclass, field
from typing import Any, Self

from lightning_ensemble.auditing.sample_table import LabelTable, SampleTable
from lightning_ensemble.auditing.snapshots import SnapshotHistory
from lightning_ensemble.auditing.splits import SplitName
from lightning_ensemble.ensemble.rounds import RoundState
from lightning_ensemble.serialization import formats
from lightning_ensemble.serialization.schemas import define_schema, deserialize, serialize

KIND = "votes"


@define_schema(
    "dataset_size",
    "batches",
    "samples",
    "rounds",
    "failure",
    "needs_datamodule",
    "val_samples",
    snapshots="record",
    low_signal_splits="weak",
)
@dataclass
class BoundaryState:
    """The state that is needed to resume a fit.

    Attributes:
        dataset_size: The size of the training set on which the predictions were recorded.
        batches: The number of training batches completed in the current round.
        snapshots: The current round's prediction snapshots.
        samples: The table of the latest completed round.
        rounds: The current phase of the fit, and the results of its rounds.
        failure: The error message, if the callback has stopped on an error.
        needs_datamodule: Whether a DataModule's batch-transfer hooks prepare the batches.
        val_samples: The validation set's table, after the fit.
    """

    dataset_size: int | None = None
    batches: int = 0
    snapshots: SnapshotHistory = field(default_factory=SnapshotHistory)
    samples: SampleTable | None = None
    rounds: RoundState = field(default_factory=RoundState)
    failure: str | None = None
    needs_datamodule: bool = False
    val_samples: LabelTable | None = None
    low_signal_splits: list[SplitName] = field(default_factory=list)

    def state_dict(self) -> dict[str, Any]:
        """Return the state as plain values and tensors, with a format header."""
        return formats.add_format_header(KIND, {"state": serialize(self)})

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        """Rebuild the state from a `state_dict` in this format or an earlier one."""
        return deserialize(cls, formats.validate_and_migrate(KIND, state, "The checkpoint")["state"])
