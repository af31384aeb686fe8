"""The interface between a user's model and the algorithms."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from lightning_ensemble.adapters.pooling import LayerSpec
from lightning_ensemble.adapters.spec import HEAD_INPUT, ModelSpec
from lightning_ensemble.data.batches import Batch, ReadBatch
from lightning_ensemble.tasks import IGNORED
from lightning_ensemble.utilities.errors import UnsupportedSetupError

# A logit below this value is masked. -1e4 is the highest common mask value, and bfloat16 rounds it to -9984.
MASKED_BELOW = -9000.0


@dataclass(frozen=True)
class ModelOutput:
    """The base model's output for one batch. The tensors after `layers` have shape `(rows, outputs)`.

    Attributes:
        layers: The `(rows, ...)` features of each captured layer by name, including `HEAD_INPUT`.
        logits: The logits as they were defined when the filters were fitted.
        masked: The classes that are excluded for each sample. None if it is known that there are none.
        shift: The offset that the step adds to `logits`, such as a prior that only one step applies.
        slope: The factor by which the step scales `logits`. It is negative for distances.
        key: Identifies these logits in another run of the same code.
        is_first_call: Whether the output comes from the first call of the head.
    """

    layers: dict[str, Tensor]
    logits: Tensor
    masked: Tensor | None
    shift: Tensor | None = None
    slope: Tensor | float = 1.0
    key: int = 0
    is_first_call: bool = True

    @property
    def head_input(self) -> Tensor:
        """The concatenated `(rows, features)` inputs of the feature layers."""
        return self.layers[HEAD_INPUT]

    @property
    def masks(self) -> Tensor:
        """`masked`, or an all-False tensor if it is None."""
        return torch.zeros_like(self.logits, dtype=torch.bool) if self.masked is None else self.masked

    def to(self, device: torch.device) -> "ModelOutput":
        """Return a `ModelOutput` with only `layers`, `logits` and `masked`, moved to `device`."""
        layers = {name: features.to(device) for name, features in self.layers.items()}
        return ModelOutput(layers, self.logits.to(device), None if self.masked is None else self.masked.to(device))


class LabeledOutput(NamedTuple):
    """The model's output for a batch, and the batch's labels."""

    output: ModelOutput
    labels: Tensor


# Calls a model's method by name: `invoke(model, method, *args, **kwargs)`. Sharded models need a custom implementation.
Invoke = Callable[..., Any]
# Runs a model on a batch, and returns the result of its step or its `forward`.
Run = Callable[[nn.Module, Batch], object]
# Runs a model on the positional and keyword arguments of its `forward`.
Runner = Callable[[tuple[object, ...], dict[str, object]], ModelOutput]
# Maps a `ModelOutput` to the ensemble's normalized `(rows, classes)` logits.
ComputeLogits = Callable[[ModelOutput], Tensor]
# Maps a batch and its labels to the training loss's `(rows, classes)` gradient and each row's label, or to None.
MeasureGradient = Callable[[Batch, Tensor], tuple[Tensor, Tensor] | None]


def invoke_directly(model: nn.Module, method: str, *args: object, **kwargs: object) -> Any:
    """Call the model's `method`. For "forward", the model itself is called, so that its hooks run."""
    return (model if method == "forward" else getattr(model, method))(*args, **kwargs)


def find_masked_logits(logits: Tensor) -> Tensor:
    """Return a bool mask of the `(rows, outputs)` values below `MASKED_BELOW`. A single logit is never masked."""
    return logits < MASKED_BELOW if logits.shape[1] > 1 else torch.zeros_like(logits, dtype=torch.bool)


class Finished(BaseException):
    """Exits a user's step once the required values are captured, before it logs, writes a file or updates a metric."""


def exit_step(*_: object, **__: object) -> None:
    """Raise `Finished`."""
    raise Finished


def make_logits_handler(on_logits: Callable[[], None] | None, exits: bool) -> Callable[[], None]:
    """Return a function that calls any `on_logits` and then, with `exits`, interrupts the user's step."""

    def handle_logits() -> None:
        if on_logits is not None:
            on_logits()
        if exits:
            raise Finished

    return handle_logits


class _RecordingState(threading.local):
    """A recording is active only at the `depth` at which it began. A server may run a model in several threads."""

    depth = 0


recording_state = _RecordingState()


@contextmanager
def suspend_recording() -> Iterator[None]:
    """Suspend this thread's recordings in the block, for a nested run of the model."""
    recording_state.depth += 1
    try:
        yield
    finally:
        recording_state.depth -= 1


class LogitOverride(ABC):
    """Replaces the base model's logits with the ensemble's, for one run of the user's code."""

    @abstractmethod
    def activate(self) -> AbstractContextManager[object]:
        """Replace the logits within the block. Keep a reference to the code's return value until the block exits."""

    @property
    @abstractmethod
    def has_called_head(self) -> bool:
        """Whether the block has called a head."""

    @property
    def has_logits(self) -> bool:
        """Whether the block has computed logits, which the following methods require."""
        return self.has_called_head

    @abstractmethod
    def get_outputs(self) -> tuple[ModelOutput, Tensor]:
        """Return the base model's output and the ensemble's logits."""

    def get_scored_logits(self, row_count: int, for_decision: bool) -> tuple[Tensor, Tensor]:
        """Return the logits that the step's loss or its decision receives, without and with the filters."""
        base_output, logits = self.get_outputs()
        return base_output.logits, logits


@dataclass(frozen=True, eq=False)
class ModelAdapter(ABC):
    """Runs `model`, and captures the features and logits that `spec` describes.

    Attributes:
        invoke: Calls the model's methods.
        stops_early: Whether a run is interrupted at its logits. A sharded model must finish its forward pass.
        allows_unknown_classes: Whether a label outside the head's classes is ignored, as in an OOD dataset.
        first_layer: The name of the first layer that a batch passes through.
    """

    model: nn.Module
    spec: ModelSpec
    invoke: Invoke = invoke_directly
    stops_early: bool = True
    allows_unknown_classes: bool = False
    first_layer: str = ""

    def with_spec(self, spec: ModelSpec) -> Self:
        """Return a copy that reads the same batches, and captures what `spec` describes."""
        return replace(self, spec=spec)

    def with_layers(self, layers: Sequence[LayerSpec]) -> Self:
        """Return a copy that captures the inner `layers`."""
        return self.with_spec(replace(self.spec, layers=tuple(layers)))

    @abstractmethod
    def bind_batches(self, batch: Batch, head: str | None, read_batch: ReadBatch | None) -> "ModelAdapter":
        """Return a copy that reads batches with the format of `batch`. Call it inside `evaluate_in_isolation`."""

    @property
    @abstractmethod
    def batch_format(self) -> Hashable:
        """A value that is equal for two adapters that run a batch and read its labels in the same way."""

    @property
    def ignore_index(self) -> int:
        """The target value that the user's loss ignores."""
        return IGNORED

    @abstractmethod
    def run_batch(self, batch: Batch, on_logits: Callable[[], None] | None = None) -> tuple[ModelOutput, Tensor]:
        """Return the model's output for `batch` and the raw target. `on_logits` is called once the logits exist."""

    @abstractmethod
    def read_target(self, batch: Batch) -> Tensor:
        """Return the raw target of `batch`, with NaN for masked labels. The model runs only if its step derives it."""

    def forward_batch(self, batch: Batch) -> LabeledOutput:
        """Run one batch, which is already on the model's device, and return the model's output and the labels."""
        output, target = self.run_batch(batch)
        labels = self._encode_targets(target)
        if len(labels) != len(output.logits):
            raise UnsupportedSetupError(
                f"The head, {self.spec.head!r}, gave {len(output.logits)} rows for {len(labels)} labels. "
                "Pass `head=` or `read_batch=` so that each sample has one row."
            )
        return LabeledOutput(output, self.spec.task.mask_labels(labels, output.masked))

    def read_labels(self, batch: Batch) -> Tensor:
        """Return the labels of `batch`."""
        return self._encode_targets(self.read_target(batch))

    def read_test_labels(self, batch: Batch) -> Tensor | None:
        """Return the labels of a test batch, which may be invalid, or None if the step ignores all its samples."""
        return self._encode_targets(self.read_target(batch))

    def _encode_targets(self, target: Tensor) -> Tensor:
        task = self.spec.task
        encode = task.encode_test_targets if self.allows_unknown_classes else task.encode_targets
        return encode(torch.atleast_1d(target), self.ignore_index)

    @abstractmethod
    def create_runner(self) -> Runner:
        """Return a function for inference. It may add permanent hooks, so `model` must be a private copy."""

    @abstractmethod
    def capture_output(self, call: Callable[[], object], key: int | None) -> ModelOutput | None:
        """Run the user's code `call` up to the logits with `key`, or to its end. Return None if there are no logits."""

    @abstractmethod
    def create_override(self, compute_logits: ComputeLogits, is_checked: bool) -> LogitOverride:
        """Return an override for one run. `is_checked` allows checks that synchronize with the device."""

    def check_override(self, batch: Batch, compute_logits: ComputeLogits) -> None:
        """Raise if the user's step would not receive the result of `compute_logits` instead of its logits."""
        return

    def check_test_step(self, batch: Batch) -> None:
        """Raise if `test_step` takes its logits from another head."""
        return

    def create_gradient_probe(self, member_loss: Run | None) -> MeasureGradient | None:
        """Return a probe of the model's training loss, or else of `member_loss`, or None if neither is accessible."""
        return None
