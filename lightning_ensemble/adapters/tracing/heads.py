"""Selection of the head in a trace, and of the feature layer whose input is cached."""

import math
from collections.abc import Callable
from dataclasses import replace

from torch import nn

from lightning_ensemble.adapters.spec import Branch, ModelSpec
from lightning_ensemble.adapters.tracing.tracer import Call, Tracer, get_batch_paths
from lightning_ensemble.data.batches import KeyPath
from lightning_ensemble.tasks import Multiclass, create_task
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.layers import CONVOLUTIONS


def apply_hints[Candidate](candidates: list[Candidate], *hints: Callable[[Candidate], bool]) -> list[Candidate]:
    """Filter `candidates` by each predicate in `hints`, skipping any predicate that no candidate satisfies."""
    for hint in hints:
        candidates = list(filter(hint, candidates)) or candidates
    return candidates


def _count_features(shape: tuple[int, ...]) -> int:
    return math.prod(shape[1:])


def _has_row_per_sample(call: Call, row_counts: set[int]) -> bool:
    shape = call.output_shape
    return len(shape) > 0 and shape[0] in row_counts and sum(size > 1 for size in shape[1:]) <= 1


def _find_logits_call(layer: Call, trace: Tracer, row_counts: set[int]) -> Call | None:
    """Return the call that outputs the logits of `layer`: itself, or the pooling after a convolution."""
    if not isinstance(layer.module, CONVOLUTIONS):
        return layer if _has_row_per_sample(layer, row_counts) and len(layer.output_shape) <= 2 else None
    pooled = (
        call
        for call in trace.calls
        if call.output_origins == {layer}
        and not call.is_followed_by_relu
        and _has_row_per_sample(call, row_counts)
        and _count_features(call.output_shape) == layer.output_shape[1]
    )
    return next(pooled, None)


def _find_output_dependencies(trace: Tracer) -> set[Call | KeyPath]:
    """Return the layer calls and batch fields on which any output or loss of the run depends."""
    dependencies = trace.loss_origins | trace.output_origins
    for call in reversed(trace.calls):
        if call in dependencies:
            dependencies |= call.input_origins
    return dependencies


def _find_last_layers(trace: Tracer, is_forward: bool) -> list[Call]:
    layers = [call for call in trace.calls if call.is_layer]
    # The outputs of `forward` must include the logits, whereas a step may discard them.
    if is_forward:
        layers = apply_hints(layers, _find_output_dependencies(trace).__contains__)
    inner_layers = {origin for call in layers for origin in call.input_origins} - trace.loss_origins
    return [call for call in layers if call not in inner_layers]


def _find_combined_operands(layer: Call, trace: Tracer) -> set[object]:
    """Return the origins combined with the output of `layer` in a loss, else a decision, else the return value."""
    for groups in ([loss.input_origins for loss in trace.losses], trace.decision_origins, [trace.returned_origins]):
        if operands := {origin for origins in groups if layer in origins for origin in origins}:
            return set(operands)
    return set()


def _infer_head(trace: Tracer, heads: dict[Call, Call]) -> Call:
    """Select one of `heads`, which maps each candidate layer to the call that outputs its logits."""
    widths = {layer: _count_features(logits.output_shape) for layer, logits in heads.items()}
    loss_widths = {_count_features(loss.input_shape) for loss in trace.losses}
    candidates = apply_hints(
        list(heads),
        trace.loss_origins.__contains__,
        lambda call: "aux" not in call.name.lower(),
        lambda call: widths[call] in loss_widths,
        lambda call: any(call in origins for origins in trace.decision_origins),
        lambda call: bool(get_batch_paths(trace.find_co_operands(call))),
        lambda call: "proj" not in call.name.lower(),
        _find_output_dependencies(trace).__contains__,
    )
    if len({call.name for call in candidates}) == 1:
        return candidates[0]
    if set(candidates) <= _find_combined_operands(candidates[0], trace):
        # These are branches of one sum. A gate that weights them has fewer outputs, or as many and no more inputs.
        return max(candidates, key=lambda call: (widths[call], not call.has_integer_input, call.input_shape[1:]))
    descriptions = ", ".join(f"{call.name!r} ({widths[call]} outputs)" for call in candidates)
    raise UnsupportedSetupError(f'Several layers could be the head: {descriptions}. Choose one with `head="name"`.')


def _find_named_head(trace: Tracer, head: str, row_counts: set[int]) -> tuple[Call, Call]:
    calls = [call for call in trace.calls if call.name == head]
    for call in calls:
        if call.is_layer and (logits := _find_logits_call(call, trace, row_counts)):
            return call, logits
        if _has_row_per_sample(call, row_counts):
            inner_calls = [origin for origin in call.output_origins if isinstance(origin, Call)]
            layer = inner_calls[0] if len(inner_calls) == 1 and inner_calls[0].name.startswith(head) else call
            # If the named module ends in a softmax or a sigmoid, the logits are those of its last layer.
            inner_logits = _find_logits_call(layer, trace, row_counts) if call.returns_probabilities else None
            return layer, inner_logits or call
    cause = f"gives {calls[0].output_shape}" if calls else "was not called in evaluation mode"
    raise UnsupportedSetupError(f"Expected `head={head!r}` to give (batch, classes) logits, but it {cause}.")


def _find_previous_linear(layer: Call, trace: Tracer) -> Call | None:
    """Return the linear layer that is the only input of the linear `layer` and has the same rows, or None."""
    (previous, *others) = layer.input_origins or [None]
    if others or not isinstance(previous, Call) or previous.name == layer.name:
        return None
    if not (isinstance(previous.module, nn.Linear) and isinstance(layer.module, nn.Linear)):
        return None
    order = [call.name for call in trace.calls if call.name in (previous.name, layer.name)]
    is_alternating = order == [previous.name, layer.name] * (len(order) // 2)
    is_row_wise = len(previous.input_shape) == 2 and previous.input_shape[0] == layer.output_shape[0]
    return previous if is_alternating and is_row_wise else None


def _make_branch(layer: Call, logits: Call, trace: Tracer) -> Branch:
    feature_layer = _find_previous_linear(layer, trace) or layer
    is_convolution = isinstance(feature_layer.module, CONVOLUTIONS)
    return Branch(logits.name, feature_layer.name, "pooled" if is_convolution else "flat")


def _find_other_branches(layer: Call, logits: Call, trace: Tracer, heads: dict[Call, Call]) -> tuple[Branch, ...]:
    operands, branches = _find_combined_operands(layer, trace), {}
    for other, other_logits in heads.items():
        is_part_of_head = other_logits.name == logits.name or other in logits.output_origins | layer.input_origins
        if other in operands and not is_part_of_head and other_logits.output_shape == logits.output_shape:
            branch = _make_branch(other, other_logits, trace)
            branches[branch.head] = replace(branch, pooling="none") if other.has_integer_input else branch
    return tuple(branches.values())


def _infer_num_outputs(trace: Tracer, logits: Call, is_named: bool) -> int:
    """Return the column count of the input of a loss, or else of a decision. It may differ from the head's width."""
    width, rows = _count_features(logits.output_shape), logits.output_shape[0]
    layers = {origin for origin in logits.output_origins if isinstance(origin, Call)}
    losses = [loss for loss in trace.losses if layers & loss.input_origins]
    # A multi-label loss may receive a 1-D tensor, from which a mask has removed the unknown labels.
    multilabel_paths = {path for path, tensor in trace.batch_tensors.items() if tensor.shape == (rows, width)}
    if losses and all(len(loss.input_shape) == 1 and loss.target_origins & multilabel_paths for loss in losses):
        return width
    in_batch = [loss for loss in losses if any(loss.target is tensor for tensor in trace.batch_tensors.values())]
    if in_batch and all(loss.target.shape[:1] != (rows,) for loss in losses):
        raise UnsupportedSetupError(
            f"{logits.name!r} gives {rows} rows for {len(in_batch[0].target)} labels, as it does where crops or nodes "
            'are pooled after it. Pool them inside a module, and name that module with `head="name.of.module"`.'
        )
    # Two columns computed from a single logit count as one logit.
    if width == 1 and all(loss.has_single_logit and _count_features(loss.input_shape) == 2 for loss in losses):
        return width
    if not losses:
        for observed_widths in (trace.decision_widths, trace.matmul_widths):
            if widths := [columns for origins, columns in observed_widths if layers & origins and columns > 1]:
                return width if width in widths and observed_widths is trace.decision_widths else widths[0]
        return width
    widths = [_count_features(loss.input_shape) for loss in losses]
    # With one single-output layer per label, the model concatenates the outputs and then scores each column.
    columns = {trace.batch_tensors[path].shape[1:] for path in get_batch_paths(losses[0].target_origins)}
    if width == 1 and (widths.count(1),) in columns and len(losses[0].input_origins) >= len(widths):
        return len(widths)
    # One binary loss per class covers all outputs, one column at a time.
    if width in widths or widths.count(1) >= width:
        return width
    if min(widths) > 1 and len(set(widths)) == 1 and all(loss.target is losses[0].target for loss in losses):
        return widths[0]
    raise UnsupportedSetupError(
        f"{'The head' if is_named else 'The last layer'}, {logits.name!r}, has {width} outputs, but the loss scores "
        f'{min(widths)} of them. Compute the logits in one module, and name it with `head="name.of.module"`.'
    )


def find_head(trace: Tracer, row_counts: set[int], head: str | None, is_forward: bool) -> tuple[ModelSpec, Call, int]:
    """Return a single-label `ModelSpec`, the last layer's call, and the logits' row count, one of `row_counts`."""
    last_layers = _find_last_layers(trace, is_forward)
    heads = {call: logits for call in last_layers if (logits := _find_logits_call(call, trace, row_counts))}
    if head is not None:
        layer, logits = _find_named_head(trace, head, row_counts)
    elif heads:
        layer = _infer_head(trace, heads)
        logits = heads[layer]
    else:
        shapes = ", ".join(f"{call.name!r} gives {call.output_shape}" for call in last_layers) or "no layer was called"
        raise UnsupportedSetupError(
            f"Found no layer that gives one row of logits a sample ({shapes}). Per-pixel, per-token and per-crop "
            'outputs are not supported. If a module gives (batch, classes) logits, name it with `head="its.name"`.'
        )
    task = create_task(Multiclass, _infer_num_outputs(trace, logits, is_named=head is not None))
    is_resized = task.num_outputs != _count_features(logits.output_shape)
    main = _make_branch(layer, logits, trace)
    branches = () if is_resized else _find_other_branches(layer, logits, trace, heads)
    spec = ModelSpec(main.head, main.feature_layer, task, main.pooling, branches, is_resized)
    return spec, layer, logits.output_shape[0]
