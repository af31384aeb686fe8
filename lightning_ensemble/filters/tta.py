"""Test-time augmentation (TTA): the input transforms, and their execution on a batch's low-confidence rows."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import product
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_ensemble.adapters.base import ComputeLogits, ModelOutput
from lightning_ensemble.data.batches import Batch, KeyPath, clone_batch, find_tensors, replace_tensor, take_rows
from lightning_ensemble.serialization.schemas import define_schema
from lightning_ensemble.utilities.error_handling import raise_resource_error
from lightning_ensemble.utilities.errors import MissingFiltersError, UnsupportedSetupError
from lightning_ensemble.utilities.seeding import make_generator

# A TTA transform of a `(batch, ...)` input.
Transform = Callable[[Tensor], Tensor]
# A sample's shape and dtype, and a random projection of the transform's output for synthetic inputs.
Signature = tuple[tuple[int, ...], torch.dtype, Tensor]

# The shift as a fraction of the image size: half the maximum of the standard 32-pixel random crop with padding 4.
_SHIFT_FRACTION = 1 / 16
# RGBA. An image whose last dimension is at most this size is treated as channels-last.
_MAX_CHANNELS = 4
_MIN_IMAGE_SIZE = 8
_CUSTOM_PREFIX = "your view"


def _get_spatial_dims(images: Tensor) -> tuple[int, int]:
    """Return the indices of the height and width dimensions."""
    return (-3, -2) if images.ndim > 3 and images.shape[-1] <= _MAX_CHANNELS else (-2, -1)


def is_image(inputs: Tensor) -> bool:
    """Return whether `(batch, ...)` inputs have a height and a width large enough to flip and shift."""
    return inputs.ndim >= 3 and all(inputs.shape[dim] >= _MIN_IMAGE_SIZE for dim in _get_spatial_dims(inputs))


def flip_horizontally(images: Tensor) -> Tensor:
    """Flip `images` horizontally."""
    return images.flip(_get_spatial_dims(images)[1])


def shift_diagonally(images: Tensor) -> Tensor:
    """Shift `images` down and to the right, with reflection padding."""
    for dim in _get_spatial_dims(images):
        image_size = images.shape[dim]
        indices = torch.arange(image_size, device=images.device) - max(1, round(image_size * _SHIFT_FRACTION))
        images = images.index_select(dim, indices.abs())
    return images


def flip_and_shift(images: Tensor) -> Tensor:
    """Flip `images` horizontally, then shift them."""
    return shift_diagonally(flip_horizontally(images))


BUILT_IN_TRANSFORMS: dict[str, Transform] = {
    "mirrored": flip_horizontally,
    "shifted": shift_diagonally,
    "mirrored and shifted": flip_and_shift,
}


def get_transform_name(transform: str | Transform, index: int) -> str:
    """Return the name that identifies the transform `transform` in saved files and in the summary table."""
    if isinstance(transform, str):
        return transform
    return f"{_CUSTOM_PREFIX} {index + 1} ({getattr(transform, '__name__', type(transform).__name__)})"


def is_custom(name: str) -> bool:
    """Return whether `get_transform_name` generated `name` for a user-defined transform."""
    return name.startswith(_CUSTOM_PREFIX)


def resolve_transforms(names: Collection[str], candidates: Mapping[str, Transform | None]) -> dict[str, Transform]:
    """Return the `candidates` with the given `names`. Raise `MissingFiltersError` if one has no function."""
    functions = {name: function for name in names if (function := candidates.get(name)) is not None}
    if missing := [name for name in names if name not in functions]:
        raise MissingFiltersError(
            f"These filters use {' and '.join(missing)}, and a file cannot hold a function. Give the callback the same "
            "settings again, as in `FilterTrainingCallback.load(path, settings=FilterSettings(views=[...]))`."
        )
    return functions


def compute_transform_signature(transform: Transform, shape: Sequence[int], dtype: torch.dtype) -> Signature | None:
    """Return a random projection of the transform's output for synthetic inputs, or None if it accepts none.

    A transform may require inputs on the accelerator, or between 0 and 1.
    """
    devices = filter(None, (torch.device("cpu"), torch.accelerator.current_accelerator(check_available=True)))
    for device, scale in product(devices, (4, 1)):
        inputs = scale * torch.rand(2, *shape, generator=make_generator(0), dtype=torch.float32)
        try:
            with torch.no_grad():
                values = transform(inputs.to(device, dtype)).flatten().float().cpu()
        except Exception as error:
            raise_resource_error(error)
            continue
        projection = torch.randn(4, len(values), generator=make_generator(1), dtype=torch.float32)
        return tuple(shape), dtype, projection.mul_(values).sum(1)
    return None


def check_signatures(transforms: Mapping[str, Transform], saved: Mapping[str, Signature | None]) -> None:
    """Raise `MissingFiltersError` if a transform in `transforms` does not match its `saved` signature."""
    for name, signature in saved.items():
        if signature is not None:
            actual, expected = compute_transform_signature(transforms[name], *signature[:2]), signature[2]
            if actual is None or (actual[2] - expected).norm() > 0.02 * expected.norm():
                raise MissingFiltersError(
                    f"The function given as {name} does not do what it did when these filters were fitted. Give the "
                    "same function, or fit the filters again."
                )


def check_deterministic(name: str, transform: Transform, inputs: Tensor) -> None:
    """Raise unless the transform gives each row of `inputs` the same result every time, and in any batch."""
    batch_output = transform(inputs.clone())
    if not isinstance(batch_output, Tensor) or len(batch_output) != len(inputs):
        raise UnsupportedSetupError(f"Expected {name} to return a tensor with a row for each sample.")
    # A random flip passes each trial with probability 0.5.
    for trial in range(20):
        row = trial % len(inputs)
        row_output = transform(inputs[row, None].clone())
        if not torch.allclose(row_output.float(), batch_output[row, None].float(), 1e-2, 1e-3, equal_nan=True):
            raise UnsupportedSetupError(
                f"The output of {name} for a sample is random, or depends on the rest of its batch. Give a "
                "deterministic transform, such as `RandomHorizontalFlip(p=1)`."
            )


@define_schema("threshold", "signatures", names="views")
class TTASettings(NamedTuple):
    """The transforms in `names` are applied to samples whose confidence is below `threshold`.

    `signatures` has the result of `compute_transform_signature` for each user-defined transform.
    """

    names: tuple[str, ...]
    threshold: float
    signatures: Mapping[str, Signature | None] | None = None


class MainInput(NamedTuple):
    """The tensor that TTA transforms are applied to, and its path in the batch."""

    path: KeyPath
    tensor: Tensor


def find_transformable_input(batch: Batch, names: Iterable[str]) -> MainInput | None:
    """Return the tensor in `batch` with the most values per sample that the transforms `names` accept, or None."""
    tensors = [MainInput(path, tensor) for path, tensor in find_tensors(batch).items() if tensor.ndim > 1]
    if not all(map(is_custom, names)):
        tensors = [main for main in tensors if is_image(main.tensor)]
    return max(tensors, key=lambda main: math.prod(main.tensor.shape[1:]), default=None)


def apply_transform(batch: Batch, main: MainInput, transform: Transform) -> Batch:
    """Return a copy of `batch` with `transform` applied to its main input. The copy may be modified in place."""
    return replace_tensor(clone_batch(batch), main.path, transform(main.tensor.clone()))


# Runs the model on a batch up to the logits node with the given key, or to the end if the key is None.
RunBatch = Callable[[Batch, int | None], ModelOutput | None]


class TTARunner:
    """Runs TTA for one batch. Create it before the model runs, since a step may modify the batch in place.

    Args:
        batch: The batch, or a predictor's arguments.
        run: Runs the model on such a batch.
        transforms: The TTA transforms by name.
        is_sharded: Whether every rank must run the model equally often. If so, each transform is run on all rows at
            construction.
    """

    def __init__(
        self, batch: Batch, run: RunBatch, transforms: Mapping[str, Transform], is_sharded: bool = False
    ) -> None:
        self.batch, self.run, self.transforms = clone_batch(batch), run, list(transforms.values())
        self.input = find_transformable_input(self.batch, transforms)
        self._cached_logits: dict[tuple[int, ...], Tensor] = {}
        self._precomputed = self._run_all_rows(None) if is_sharded and self.input is not None else None

    @classmethod
    def from_transforms(
        cls, batch: Batch, run: RunBatch, transforms: Mapping[str, Transform], is_sharded: bool = False
    ) -> Self | None:
        """Return a runner, or None if there is no transform."""
        return cls(batch, run, transforms, is_sharded) if transforms else None

    def can_repeat(self, output: ModelOutput) -> bool:
        """Return whether `output` has one row per input sample. It does not if the step makes several crops."""
        if self.input is None:
            raise UnsupportedSetupError(
                "The filters were calibrated with test-time augmentation, but the inputs hold no tensor that it can "
                "transform. Pass the inputs in the format of the validation batches, or fit with "
                "`FilterSettings(views=())`."
            )
        return output.logits.shape[0] == self.input.tensor.shape[0] and (
            self._precomputed is None or output.is_first_call
        )

    def _compute_output(self, batch: Batch, key: int | None) -> ModelOutput:
        if (output := self.run(batch, key)) is None:
            raise UnsupportedSetupError("A transformed batch did not reach the head. Set `FilterSettings(views=())`.")
        return output

    def _run_all_rows(self, key: int | None) -> list[ModelOutput]:
        assert self.input is not None
        return [
            self._compute_output(apply_transform(self.batch, self.input, transform), key)
            for transform in self.transforms
        ]

    def _run_rows(self, rows: Tensor, transform: Transform, key: int) -> ModelOutput:
        assert self.input is not None
        path, inputs = self.input
        return self._compute_output(
            replace_tensor(take_rows(self.batch, rows, inputs.shape[0]), path, transform(inputs[rows])), key
        )

    def compute_logits(
        self, original: ModelOutput, is_uncertain: Tensor | None, compute: ComputeLogits, class_count: int
    ) -> Tensor:
        """Return `(batch, transforms, classes)` logits for at least the rows in `is_uncertain`. None means all."""
        if self._precomputed is None and is_uncertain is not None:
            if torch.compiler.is_compiling():
                # A traced graph cannot skip the model or branch on a batch size of 1, so two extra rows are always run.
                rows = F.pad(is_uncertain.nonzero()[:, 0], (0, 2))
                return self._compute_row_logits(rows, original, compute, class_count)
            # If the rows of a field cannot be selected, the full batch is run, with the same result.
            try:
                return self._get_cached_logits(is_uncertain, original, compute, class_count)
            except Exception as error:
                raise_resource_error(error)
        return torch.stack([compute(output) for output in self._precomputed or self._run_all_rows(original.key)], 1)

    def _compute_row_logits(
        self, rows: Tensor, original: ModelOutput, compute: ComputeLogits, class_count: int
    ) -> Tensor:
        logits = torch.stack(
            [compute(self._run_rows(rows, transform, original.key)) for transform in self.transforms], 1
        )
        result = logits.new_zeros(original.logits.shape[0], len(self.transforms), class_count)
        result[rows] = logits
        return result

    def _get_cached_logits(
        self, is_uncertain: Tensor, original: ModelOutput, compute: ComputeLogits, class_count: int
    ) -> Tensor:
        rows = is_uncertain.nonzero()[:, 0].cpu()
        if len(rows) == 0:
            return original.logits.new_zeros(len(is_uncertain), len(self.transforms), class_count)
        # The same logits may be requested again, to compute metrics.
        cache_key = (original.key, *rows.tolist())
        if cache_key not in self._cached_logits:
            self._cached_logits[cache_key] = self._compute_row_logits(rows, original, compute, class_count)
        return self._cached_logits[cache_key]
