"""Checks that features and logits are complete when a model is sharded across a tensor-parallel group."""

from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from lightning_ensemble.adapters.base import ModelAdapter, ModelOutput
from lightning_ensemble.data.batches import Batch, ReadBatch, clone_batch
from lightning_ensemble.utilities.distributed import DistributedContext
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.isolation import evaluate_in_isolation
from lightning_ensemble.utilities.layers import get_named_layers, is_dtensor

_SHARDED_LOGITS_MESSAGE = (
    "Under tensor parallelism, expected the head to return all the logits as a plain tensor on every rank. Leave the "
    "head out of the plan, or use `RowwiseParallel()` or `ColwiseParallel(output_layouts=Replicate())` for it, without "
    "`use_local_output=False` or `loss_parallel`."
)
# Relative to the norm. This allows for half precision, while distinct shards differ by about 1.
_TOLERANCE = 0.03


def _is_close(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    first, second = (tensor.cpu().float().nan_to_num(0, 0, 0) for tensor in (first, second))
    return bool((first - second).norm() <= _TOLERANCE * first.norm())


def is_replicated(tensor: Tensor, ranks: DistributedContext) -> bool:
    """Return whether all ranks of each tensor-parallel group have the same plain `tensor`. Every rank must call."""
    if ranks.tensor_parallel_size == 1:
        return True
    if is_dtensor(tensor):
        return False
    tensors, group_size = ranks.gather(tensor.detach().to("cpu", torch.float32, copy=True)), ranks.tensor_parallel_size
    return all(_is_close(tensors[rank - rank % group_size], other) for rank, other in enumerate(tensors))


def check_unsharded_head(
    model: nn.Module, ranks: DistributedContext, create: Callable[[], ModelAdapter]
) -> ModelAdapter:
    """Return `create()`, and raise `UnsupportedSetupError` if a head returns a shard or a DTensor."""
    if ranks.tensor_parallel_size == 1:
        return create()
    # Ordered by each layer's latest call.
    has_sharded_output: dict[nn.Module, bool] = {}

    def record_output(layer: nn.Module, args: object, output: Tensor) -> None:
        has_sharded_output.pop(layer, None)
        has_sharded_output[layer] = is_dtensor(output) or output.shape[-1] != layer.out_features

    layers = get_named_layers(model)
    with ExitStack() as hooks:
        for layer in layers.values():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_hook(record_output))
        try:
            adapter = create()
        except Exception as error:
            if next(reversed(has_sharded_output.values()), False):
                raise UnsupportedSetupError(_SHARDED_LOGITS_MESSAGE) from error
            raise
    if any(has_sharded_output.get(layers[name]) for name in adapter.spec.head_names):
        raise UnsupportedSetupError(_SHARDED_LOGITS_MESSAGE)
    return adapter


def check_replicated_output(output: ModelOutput, ranks: DistributedContext) -> None:
    """Raise `UnsupportedSetupError` unless every rank has all the logits and features in `output`."""
    if ranks.tensor_parallel_size == 1:
        return
    if is_dtensor(output.logits):
        raise UnsupportedSetupError(_SHARDED_LOGITS_MESSAGE)
    if sharded_names := [name for name, features in output.layers.items() if not is_replicated(features, ranks)]:
        raise UnsupportedSetupError(
            f"Under tensor parallelism, expected the features of {sharded_names} to be the same on every rank of a "
            "group, but they differ. Use layers whose activations are replicated, and give all ranks of a group the "
            "same batches and, with `seed_everything`, the same initial weights."
        )
    if not is_replicated(output.logits, ranks):
        raise UnsupportedSetupError(_SHARDED_LOGITS_MESSAGE)


def check_gathered_model(
    adapter: ModelAdapter, batch: Batch, read_batch: ReadBatch | None, expected: ModelOutput
) -> None:
    """Raise `UnsupportedSetupError` unless the gathered model reproduces the sharded `expected` output for `batch`."""
    message = (
        "The gathered copy of the tensor-parallel model does not compute what the sharded model does, as happens if "
        "`configure_model` changes an attribute such as the number of attention heads. Load the checkpoint into a new "
        "model without tensor parallelism, and pass that model."
    )
    try:
        with evaluate_in_isolation(adapter.model):
            output = adapter.bind_batches(batch, adapter.spec.head, read_batch).forward_batch(clone_batch(batch)).output
    except (RuntimeError, UnsupportedSetupError) as error:
        raise UnsupportedSetupError(message) from error
    # Centering prevents a large constant offset from hiding a difference.
    center = expected.head_input.float().mean(0).cpu() if len(expected.logits) > 1 else 0
    is_same_shape = expected.head_input.shape == output.head_input.shape
    if not (
        is_same_shape
        and _is_close(expected.logits, output.logits)
        and _is_close(expected.head_input.cpu() - center, output.head_input - center)
    ):
        raise UnsupportedSetupError(message)
