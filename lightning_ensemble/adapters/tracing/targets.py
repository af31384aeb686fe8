"""Selection of the label tensor in a batch."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from lightning_ensemble.adapters.base import exit_step
from lightning_ensemble.adapters.spec import flatten_rows
from lightning_ensemble.adapters.tracing import operations as ops
from lightning_ensemble.adapters.tracing.heads import apply_hints
from lightning_ensemble.adapters.tracing.nodes import replay_node
from lightning_ensemble.adapters.tracing.step_trace import StepTrace
from lightning_ensemble.adapters.tracing.tracer import Call, Tracer, get_batch_paths
from lightning_ensemble.data.batches import LABEL_NAMES, Batch, KeyPath, ReadBatch, format_path, get_by_path
from lightning_ensemble.tasks import IGNORED, Task
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.isolation import enable_float32_gradients

_ADVICE = "Say where they are with `read_batch=lambda batch: (inputs, labels)`."
_MULTILABEL_NAMES = (*LABEL_NAMES, "tags")
_INVERTED_MASK_PATTERN = re.compile("ignore|unknown|missing|unlabel")
_MASK_PATTERN = re.compile(f"mask|known|valid|weight|{_INVERTED_MASK_PATTERN.pattern}")


def mask_unknown(target: Tensor, is_unknown: Tensor | None) -> Tensor:
    """Return `target` with NaN where `is_unknown`."""
    return target if is_unknown is None else target.float().masked_fill(is_unknown, torch.nan)


@dataclass(frozen=True)
class TargetSpec:
    """The location and encoding of a batch's labels.

    Attributes:
        path: The path of the label tensor.
        source_paths: The paths of the batch fields from which the labels are computed.
        read_batch: The user's function that returns the labels, instead of `path`.
        mask: For a multi-label target, the path of the mask of known labels or, with `is_mask_inverted`, unknown ones.
        is_signed: Whether the target encodes a negative label as -1, and an unknown label as 0.
    """

    path: KeyPath | None
    source_paths: frozenset[KeyPath]
    ignore_index: int = IGNORED
    read_batch: ReadBatch | None = None
    mask: KeyPath | None = None
    is_mask_inverted: bool = False
    is_signed: bool = False

    @property
    def is_derived(self) -> bool:
        """Whether the step computes its target, so that only its loss receives it."""
        return self.path is None and self.read_batch is None

    def get_target(self, batch: Batch) -> Tensor:
        """Return the target, without `mask` applied. It must not be derived."""
        target = get_by_path(batch, self.path or ()) if self.read_batch is None else self.read_batch(batch)[1]
        return mask_unknown(target > 0, target == 0) if self.is_signed else target

    def get_unknown_mask(self, batch: Batch) -> Tensor | None:
        return None if self.mask is None else (get_by_path(batch, self.mask) != 0) == self.is_mask_inverted


def _get_field_name(path: KeyPath) -> str:
    return str(path[-1]).lower()


def _are_sample_indices(values: Tensor) -> bool:
    return values.ndim == 1 and len(values) > 2 and len(values.unique()) == len(values)


def _select_valid_labels(candidates: dict[KeyPath, Tensor], task: Task, allows_unknown_classes: bool) -> list[KeyPath]:
    valid, errors = [], []
    for path, tensor in candidates.items():
        try:
            task.validate_labels(task.encode_targets(tensor))
            valid.append(path)
        except UnsupportedSetupError as error:
            errors.append(error)
    if allows_unknown_classes and not valid:
        for path, tensor in candidates.items():
            with suppress(UnsupportedSetupError):
                task.encode_test_targets(tensor)
                valid.append(path)
    if errors and not valid:
        raise errors[0]
    return valid


def find_labels(trace: Tracer, layer: Call, row_count: int, task: Task, allows_unknown_classes: bool) -> TargetSpec:
    """Locate class labels: a loss's target, else a tensor compared with the logits, else by name and values."""
    tensors = trace.batch_tensors
    for loss in trace.losses:
        # A binary loss on one class's column receives a one-vs-rest target, not the labels.
        covers_all_classes = math.prod(loss.input_shape[1:]) > 1 or task.num_outputs == 1
        if layer in loss.input_origins and covers_all_classes and loss.target.shape[:1] == (row_count,):
            path = next((path for path, tensor in tensors.items() if tensor is loss.target), None)
            return TargetSpec(path, get_batch_paths(loss.target_origins), loss.ignore_index)
    inputs, compared = trace.input_origins, trace.find_co_operands(layer)
    paths = apply_hints(
        [path for path, tensor in tensors.items() if tensor.shape[:1] == (row_count,) and path not in inputs],
        lambda path: path in compared,
        lambda path: _get_field_name(path) in LABEL_NAMES,
    )
    paths = apply_hints(
        _select_valid_labels({path: tensors[path] for path in paths}, task, allows_unknown_classes),
        lambda path: not _are_sample_indices(tensors[path]),
        lambda path: task.num_outputs == 1 or tensors[path].ndim > 1 or not tensors[path].is_floating_point(),
    )
    if not paths:
        raise UnsupportedSetupError(f"Found no labels in the batch. {_ADVICE}")
    if len(paths) > 1:
        names = ", ".join(map(format_path, paths))
        raise UnsupportedSetupError(f"Several tensors could be the labels: {names}. {_ADVICE}")
    return TargetSpec(paths[0], frozenset(paths))


def _find_loss_mask(step: StepTrace, shape: tuple[int, int]) -> Tensor | None:
    """Return the mask of the logits that the step's loss depends on, or None without a loss on logits of `shape`."""
    loss = step.loss or next((node for node in step.tape.nodes if node.shape == ()), None)
    if loss is None:
        return None
    with enable_float32_gradients(loss.head_output.device):
        zeros = {head: torch.zeros(head.shape, device=head.head_output.device).requires_grad_() for head in loss.heads}
        value = replay_node(loss, zeros, use_float32=True)
        # The scalar that was assumed to be the loss may have no gradient.
        if not value.requires_grad:
            return None
        (gradient,) = torch.autograd.grad(value.sum(), zeros[loss.heads[0]], allow_unused=True)
    if gradient is None or flatten_rows(gradient).shape != shape:
        return None
    return flatten_rows(gradient).nan_to_num(0) != 0


def _is_signed(target: Tensor, loss_mask: Tensor | None) -> bool:
    """Return whether -1 encodes a negative label: the entries that the loss uses include -1 and are all -1 or 1."""
    values = (target if loss_mask is None else target[loss_mask]).float()
    return bool((values == -1).any() and (values.abs() == 1).all())


def _has_class_labels(trace: Tracer, layer: Call, matrix: KeyPath, shape: tuple[int, int]) -> bool:
    """Return whether, without a loss, a vector of class indices is likelier to be the target than `matrix` is."""
    compared, inputs = trace.find_co_operands(layer), trace.input_origins
    class_index_paths = [
        path
        for path, tensor in trace.batch_tensors.items()
        if tensor.shape == shape[:1] and tensor.dtype == torch.long and path not in inputs and tensor.max() < shape[1]
    ]
    return _get_field_name(matrix) not in _MULTILABEL_NAMES and any(
        path in compared or matrix not in compared for path in class_index_paths
    )


def is_unknown_mask_name(mask: KeyPath) -> bool:
    """Return whether the field name of `mask` indicates that it is nonzero for the unknown labels."""
    return bool(_INVERTED_MASK_PATTERN.search(_get_field_name(mask)))


def find_target_mask(tensors: Mapping[KeyPath, Tensor], by_type: bool) -> KeyPath | None:
    """Return the path of the mask among `(rows, labels)` tensors, by name or, with `by_type`, by a bool dtype."""
    names = {path: _get_field_name(path) for path in tensors}
    by_name = [path for path, name in names.items() if _MASK_PATTERN.search(name) and "attention" not in name]
    by_dtype = [path for path in tensors if by_type and tensors[path].dtype == torch.bool]
    return next(iter(by_name + by_dtype), None)


def find_multilabel_target(trace: Tracer, layer: Call, step: StepTrace, row_count: int) -> TargetSpec | None:
    """Locate a target with one value per logit, or return None. Only its values can confirm that it is multi-label."""
    shape, tensors = (row_count, step.tape.spec.num_outputs), trace.batch_tensors
    inputs, compared = trace.input_origins, trace.find_co_operands(layer)
    losses = [loss for loss in trace.losses if layer in loss.input_origins]
    sources = get_batch_paths(origin for loss in losses for origin in loss.target_origins)
    # One value per sample is a class index, however the step transforms it. An autoencoder's target is its input.
    if sources & inputs or (len(sources) == 1 and tensors[next(iter(sources))].numel() == row_count):
        return None
    candidates = [path for path, tensor in tensors.items() if tensor.shape == shape and path not in inputs]
    paths = apply_hints(
        [path for path in candidates if path in sources or not losses],
        lambda path: not _MASK_PATTERN.search(_get_field_name(path)),
        lambda path: path in compared,
        lambda path: _get_field_name(path) in _MULTILABEL_NAMES,
        lambda path: tensors[path].dtype != torch.bool,
    )
    can_derive = any(loss.target.shape == shape for loss in losses)
    if not paths and not can_derive:
        return None
    if not losses and _has_class_labels(trace, layer, paths[0], shape):
        return None
    path, loss_mask = next(iter(paths), None), _find_loss_mask(step, shape)
    spec = TargetSpec(path, frozenset(paths[:1]) or sources)
    if path is not None and _is_signed(tensors[path], loss_mask):
        spec = replace(spec, is_signed=True)
    elif path is not None and can_derive and loss_mask is not None:
        is_out_of_range = ~((tensors[path] >= 0) & (tensors[path] <= 1))
        # The step defines its own meaning for values outside [0, 1], such as NaN for a negative label.
        spec = replace(spec, path=None) if (is_out_of_range & loss_mask).any() else spec
    others = {other: tensors[other] for other in candidates if other != path}
    # A tensor with more than two distinct values, such as a teacher's probabilities, is not a mask.
    used_masks = [other for other in others if other in compared and len(others[other].unique()) <= 2]
    if (mask := next(iter(used_masks), None) or find_target_mask(others, by_type=not losses)) is None:
        return spec
    if loss_mask is None or mask not in compared:
        return replace(spec, mask=mask, is_mask_inverted=is_unknown_mask_name(mask))
    is_set = others[mask][loss_mask] != 0
    return replace(spec, mask=mask, is_mask_inverted=bool((~is_set).sum() > is_set.sum()))


class TargetRecorder(TorchFunctionMode):
    """Records the target of the first loss that is computed on all the logits."""

    def __init__(self, num_outputs: int, stops_early: bool) -> None:
        super().__init__()
        # A single logit may be passed to the loss as two columns.
        self.widths = (1, 2) if num_outputs == 1 else (num_outputs,)
        self.stops_early = stops_early
        self.target: Tensor | None = None
        # Maps each tensor derived from `values[mask]` to that `(rows,)` bool mask.
        self._row_masks = WeakTensorKeyDictionary()

    def expand_target(self, ignore_index: int) -> Tensor | None:
        """Return the target, with `ignore_index` in any rows that the step has removed with a bool mask."""
        if self.target is None or (mask := self._row_masks.get(self.target)) is None:
            return self.target
        target = self.target if self.target.is_floating_point() else self.target.long()
        expanded = target.new_full((len(mask), *target.shape[1:]), ignore_index)
        expanded[mask] = target
        return expanded

    def _track_row_mask(self, name: str, args: tuple[Any, ...], result: object) -> None:
        if not (args and isinstance(args[0], Tensor) and isinstance(result, Tensor) and result.ndim):
            return
        index = args[1] if name == "__getitem__" else None
        if isinstance(index, Tensor) and index.dtype == torch.bool and index.ndim == 1:
            self._row_masks[result] = index
        elif args[0] in self._row_masks and len(result) == len(args[0]):
            self._row_masks[result] = self._row_masks[args[0]]

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ops.LABEL_LOSSES:
            scores, target = ops.get_loss_arguments(args, kwargs)
            if self.target is None and scores.shape[1:].numel() in self.widths:
                self.target = target
                if self.stops_early:
                    exit_step()
            args, kwargs = ops.ignore_unknown_targets(name, args, kwargs)
        result = func(*args, **kwargs)
        self._track_row_mask(name, args, result)
        return result
