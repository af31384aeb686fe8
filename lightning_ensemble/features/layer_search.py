"""Selection of the inner layers to cache, with a check on real batches that their features are batch-independent."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_ensemble.adapters.base import ModelAdapter, ModelOutput
from lightning_ensemble.adapters.layer_selection import ModuleCallTrace, describe_named_layer, select_layers_by_depth
from lightning_ensemble.adapters.pooling import LayerSpec
from lightning_ensemble.adapters.runtime import Runtime
from lightning_ensemble.adapters.tensor_parallel import check_replicated_output, is_replicated
from lightning_ensemble.data.batches import Batch, clone_batch, take_rows
from lightning_ensemble.data.sequential import SequentialIndexLoader, SequentialLoader
from lightning_ensemble.utilities.error_handling import raise_resource_error
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.layers import check_layer_name
from lightning_ensemble.utilities.seeding import preserve_rng_state

# Features match if they differ by less than this fraction of their spread, which allows for half precision.
_TOLERANCE = 0.03


def _make_sub_batch(runtime: Runtime, loader: SequentialLoader, batch: Batch, rows: list[int], row_count: int) -> Batch:
    """Return `rows` of the first `batch`. If the loader is indexable, they are collated, and so padded, again."""
    if not isinstance(loader, SequentialIndexLoader):
        return take_rows(batch, torch.tensor(rows), row_count)
    with runtime.use_eval_mode(), preserve_rng_state(loader.dataset, loader.loader):
        return runtime.prepare_batch(
            loader.collate_indices([loader.indices[row % len(loader.indices)] for row in rows])
        )


def _are_close(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    first, second = first.float(), second.float()
    return bool((first - second).norm() <= _TOLERANCE * ((first - first.mean(0)).norm() + _TOLERANCE * first.norm()))


def _is_batch_independent(name: str, full: ModelOutput, subset: ModelOutput, rows: list[int]) -> bool:
    """Return whether the layer `name` is batch-independent. It need not be if the head's input is not."""
    if name not in full.layers or name not in subset.layers:
        return False
    is_head_batch_independent = _are_close(full.head_input[rows], subset.head_input)
    return not is_head_batch_independent or _are_close(full.layers[name][rows], subset.layers[name])


def find_layers(
    runtime: Runtime, adapter: ModelAdapter, loader: SequentialLoader, names: Sequence[str] | None
) -> tuple[LayerSpec, ...]:
    """Return the layers in `names` or, if None, a few spread through the model. All ranks get the same result."""
    for name in names or ():
        check_layer_name(adapter.model, name, "layers")
    batch = runtime.get_example_batch(loader)

    def compute_output(batch: Batch, layers: Sequence[LayerSpec] = ()) -> ModelOutput:
        return adapter.with_layers(layers).forward_batch(clone_batch(batch)).output

    with runtime.run_evaluation():
        trace = ModuleCallTrace(adapter.model, adapter.spec.head, lambda: compute_output(batch).logits)
        row_count = trace.row_count
        # Use fewer samples, in another order. The rows of a batch of one or two are repeated instead.
        rows = list(range(min(row_count - 1, 3)))[::-1] if row_count > 2 else [row_count - 1, 0, 0]
        sub_batch = _make_sub_batch(runtime, loader, batch, rows, row_count)
        try:
            sub_trace = ModuleCallTrace(adapter.model, adapter.spec.head, lambda: compute_output(sub_batch).logits)
        except Exception as error:
            raise_resource_error(error)
            # The model may need a fixed batch size, or the batch may have fields whose rows cannot be selected.
            raise UnsupportedSetupError(
                f"The layers cannot be verified, since the model raises {error!r} on {len(rows)} rows of a batch."
            ) from error
        if names is None:
            layers = select_layers_by_depth(trace, sub_trace)
        else:
            layers = [describe_named_layer(name, trace, sub_trace) for name in names]
        layers = runtime.ranks.gather(layers)[0]
        output, sub_output = compute_output(batch, layers), compute_output(sub_batch, layers)
        if names is None:
            # Between a column-parallel and a row-parallel layer, each rank has only a shard of the activations.
            sharded = [name for name, features in output.layers.items() if not is_replicated(features, runtime.ranks)]
            layers = [layer for layer in layers if layer.name not in sharded]
        else:
            check_replicated_output(output, runtime.ranks)
        usable = [layer for layer in layers if _is_batch_independent(layer.name, output, sub_output, rows)]
        if names is not None and usable != layers:
            raise UnsupportedSetupError(
                f"The output of {[layer.name for layer in layers if layer not in usable]} for a sample depends on the "
                "rest of its batch, as it does if the padding cannot be detected. Remove them from `layers`."
            )
    return tuple(runtime.ranks.gather(usable)[0])
