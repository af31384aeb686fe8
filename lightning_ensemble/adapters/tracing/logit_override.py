"""Replacement of the base model's logits with the ensemble's output, wherever one run of user code reads them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from lightning_ensemble.adapters.base import ComputeLogits, LogitOverride, ModelOutput
from lightning_ensemble.adapters.spec import flatten_rows
from lightning_ensemble.adapters.tracing import operations as ops
from lightning_ensemble.adapters.tracing.capture import read_heads, read_logits_node
from lightning_ensemble.adapters.tracing.logit_transform import (
    has_probabilities_at,
    is_transform_output,
    is_transform_prefix,
)
from lightning_ensemble.adapters.tracing.nodes import (
    AffineProbe,
    Node,
    center_logits,
    measure_two_column_gain,
    probe_node,
    replay_node,
)
from lightning_ensemble.adapters.tracing.tape import Tape, TapeHooks
from lightning_ensemble.functional.stacking import to_one_vs_rest_log_odds
from lightning_ensemble.utilities.errors import UnsupportedSetupError

_SOFTMAX_CONSUMERS = ops.SOFTMAX_LOSSES | ops.SOFTMAXES
_LOG_ODDS_CONSUMERS = ops.SIGMOID_LOSSES | ops.SIGMOIDS
_CONSUMERS = _SOFTMAX_CONSUMERS | _LOG_ODDS_CONSUMERS | ops.RANKINGS | ops.ESCAPES
_REDUCTIONS = ("add", "radd", "iadd", "sum", "mean", "div", "truediv", "mul", "rmul")
_SELECTIONS = ("__getitem__", "unbind", "split", "chunk")
# Relative and absolute tolerances. They allow for bfloat16, which has two to three significant digits.
_TOLERANCES = (1e-2, 1e-3)


class TracedOverride(LogitOverride):
    """Replaces the base model's logits with the ensemble's output, for one run of user code.

    The logits are replaced as soon as they are computed, which suffices for most steps. A step may also pass another
    function of the head's output to a loss, a softmax or a metric, or return or store it. That tensor is then
    recomputed from the ensemble's output, so that no scale or mask is applied twice.

    Args:
        compute_logits: Computes the ensemble's output. If None, nothing is replaced and the run is only checked.
        is_checked: Whether to compare each loss's input with its expected value. This causes a host sync.
    """

    def __init__(self, hooks: TapeHooks, compute_logits: ComputeLogits | None, is_checked: bool) -> None:
        self.spec, self.task, self.transform = hooks.spec, hooks.spec.task, hooks.spec.transform
        self.compute_logits, self.is_checked = compute_logits, is_checked
        self.tape = Tape(hooks, self._replace_logits, self._correct_input)
        self.logits_node: Node | None = None
        # More head calls than this merge augmented copies of a sample.
        self._head_call_count = max(self.transform.head_call_count, len(hooks.head_names))
        self._outputs: dict[Node, tuple[ModelOutput, Tensor]] = {}
        self._replaced: dict[Node, Tensor] = {}
        self._consumed: dict[Node, Tensor] = {}
        self._untraced_loss_inputs: list[Tensor] = []

    @contextmanager
    def activate(self) -> Iterator[None]:
        with self.tape.record_operations():
            yield
        self.logits_node = self.tape.find_logits_node() or next(iter(self._replaced), None)
        # Correct the tensors that the code has returned or stored, in place.
        corrections = [
            (tensor, self._compute_replacement(node, keeps_scale=True))
            for node, tensor in self.tape.get_live_tensors()
            if node.shape and not node.is_normalized
        ]
        for tensor, corrected in corrections:
            if corrected is not None and 0 not in tensor.stride():
                tensor.detach().copy_(corrected)
        self._check_untraced_losses()

    def _get_node_outputs(self, node: Node, base: ModelOutput | None = None) -> tuple[ModelOutput, Tensor]:
        """Return the base model's output at the logits `node`, and the ensemble's normalized logits for it."""
        assert self.compute_logits is not None
        if node not in self._outputs:
            base = base or read_logits_node(node, self.spec)
            with torch.autocast(base.logits.device.type, enabled=False):
                logits = self.compute_logits(base)
                if base.shift is not None:
                    logits = self.task.normalize_logits(logits + self.task.to_logits(base.shift))
            self._outputs[node] = base, logits
        return self._outputs[node]

    @property
    def has_called_head(self) -> bool:
        return bool(self.tape.heads)

    @property
    def has_logits(self) -> bool:
        return self.logits_node is not None

    def get_outputs(self) -> tuple[ModelOutput, Tensor]:
        assert self.logits_node is not None
        return self._get_node_outputs(self.logits_node)

    def get_scored_logits(self, row_count: int, for_decision: bool) -> tuple[Tensor, Tensor]:
        logits = self._find_consumed_logits(ops.MAXIMA, row_count) if for_decision else None
        return logits or self._find_consumed_logits(ops.LOGIT_LOSSES, row_count) or self._infer_scored_logits(row_count)

    def _find_consumed_logits(self, names: frozenset[str], row_count: int) -> tuple[Tensor, Tensor] | None:
        """Return the first `(rows, logits)` operand of an operation in `names`, without and with the filters."""
        for node in self.tape.find_operands(names):
            # A binary model's single logit may be passed to the loss as two columns, one per class.
            has_two_columns = names == ops.LOGIT_LOSSES and node.shape[:1] == (row_count,) and node.find_single_logit()
            if node in self._consumed and (
                has_two_columns or math.prod(node.shape) == row_count * self.spec.num_outputs
            ):
                origin = node.origin
                is_logits = origin in self._outputs and not (self.spec.branches and origin.is_normalized)
                filtered = self._outputs[origin][1] if is_logits else self._consumed[node].reshape(row_count, -1)
                return replay_node(node).reshape(row_count, -1), filtered
        return None

    def _infer_scored_logits(self, row_count: int) -> tuple[Tensor, Tensor]:
        """Return the logits without and with the filters, for a step that computes its metrics with custom code."""
        assert self.logits_node is not None and self.compute_logits is not None
        if (merged := self._find_tta_reduction(row_count)) is not None:
            corrected = self._compute_replacement(merged)
            base_values = flatten_rows(replay_node(merged))
            filtered_values = flatten_rows(replay_node(merged, self._replaced) if corrected is None else corrected)
            if merged.is_normalized:
                return self.task.invert_link(base_values), self.task.invert_link(filtered_values)
            return base_values, filtered_values
        base, logits = self.get_outputs()
        if self.tape.find_operands(ops.SOFTMAXES | ops.SIGMOIDS) and not self.logits_node.is_normalized:
            return flatten_rows(replay_node(self.logits_node)), logits
        # The step only passes its tensor on, so the validation step's logit transform has not been applied yet.
        return base.logits, self.compute_logits(base)

    def _find_tta_reduction(self, row_count: int) -> Node | None:
        """Return the last sum or mean over several augmented copies of each sample, or None."""
        for node in reversed(self.tape.nodes):
            has_copies = sum(head.shape[0] for head in node.heads) > row_count * self._head_call_count
            has_shape = node.shape[:1] == (row_count,) and math.prod(node.shape) == row_count * self.spec.num_outputs
            if has_copies and has_shape and node.name.strip("_") in _REDUCTIONS and "log" not in node.history:
                return node
        return None

    def _compute_node_value(self, node: Node, as_log_odds: bool, keeps_scale: bool = False) -> Tensor:
        """Return the ensemble's output in the shape and form of the logits `node`.

        With `keeps_scale`, compensate for a scale that the step has yet to apply.
        """
        base, logits = self._get_node_outputs(node)
        is_one_vs_rest = as_log_odds and not self.task.outputs_log_odds
        output = to_one_vs_rest_log_odds(logits) if is_one_vs_rest else self.task.to_outputs(logits)
        slope = torch.as_tensor(base.slope)
        has_pending_scale = keeps_scale and is_transform_prefix(self.transform, node)
        return (output * (slope if has_pending_scale else slope.sign())).reshape(node.shape)

    def _replace_logits(self, node: Node, tensor: Tensor) -> Tensor | None:
        if self.compute_logits is None or node.is_alias or not (node.is_full_size and self.tape.has_all_heads(node)):
            return None
        if is_transform_output(self.transform, node):
            value = self._compute_node_value(node, self.transform.is_one_vs_rest)
        elif self.spec.branches and self.task.has_exclusive_classes and has_probabilities_at(self.transform, node):
            value = self._get_node_outputs(node, read_heads(node.heads, self.spec))[1].exp().reshape(node.shape)
        else:
            return None
        self._replaced[node] = value.to(tensor)
        return self._replaced[node].clone()

    def _find_upstream_logits(self, node: Node, is_copy: bool = False) -> list[Node]:
        """Return the logits nodes upstream of `node`. Each merged augmented copy has one, before any softmax."""
        sources = []
        is_copy = is_copy or node.shape[:1] != node.heads[0].shape[:1]
        for ancestor in node.find_full_size_ancestors():
            is_merged = len(ancestor.heads) > self._head_call_count
            if is_merged or (is_copy and ancestor.is_normalized and ancestor not in self._replaced):
                for parent in ancestor.parents:
                    sources += self._find_upstream_logits(parent, is_copy=True)
            elif self.tape.has_all_heads(ancestor):
                sources.append(ancestor)
        return list(dict.fromkeys(sources))

    def _compute_replacement(self, node: Node, consumer: str = "", keeps_scale: bool = False) -> Tensor | None:
        """Return the value of `node` that the operation `consumer` must receive, or None if it needs no replacement."""
        if self.compute_logits is None or not (sources := self._find_upstream_logits(node)):
            return None
        is_one_vs_rest = self.transform.is_one_vs_rest
        as_log_odds = consumer in _LOG_ODDS_CONSUMERS or (is_one_vs_rest and consumer not in _SOFTMAX_CONSUMERS)
        path_nodes = (step for step in node.get_ancestors(stop_at=sources) if step not in sources)
        only_selects = all(step.is_alias or step.name in _SELECTIONS for step in path_nodes)
        has_expected_form = as_log_odds == is_one_vs_rest or self.task.outputs_log_odds
        if only_selects and has_expected_form and all(source in self._replaced for source in sources):
            return None
        if (logit := node.find_single_logit()) and logit in sources and node.history.isdisjoint(ops.SIGMOIDS):
            # The difference of the two columns must be the ensemble's log-odds.
            value = self._compute_node_value(logit, as_log_odds=True)
            value = value / measure_two_column_gain(node, logit, value.device).abs()
            return replay_node(node, {logit: value}, use_float32=True)
        values = {source: self._compute_node_value(source, as_log_odds, keeps_scale) for source in sources}
        gain = 1.0 if only_selects or node.is_normalized else self._measure_gain(node, values)
        return replay_node(node, {source: value / gain for source, value in values.items()}, use_float32=True)

    def _measure_gain(self, node: Node, values: dict[Node, Tensor]) -> Tensor | float:
        """Return the scale factor of the logits from the nodes in `values` to `node`, such as 2 for a sum of two."""
        if math.prod(node.shape[1:]) != self.spec.num_outputs:
            return 1.0
        source, value = next(iter(values.items()))
        probes = probe_node(node, values), probe_node(source, {source: value})
        # Use the last row, since a step may append this batch's logits to those of earlier batches.
        merged, single = (AffineProbe(probe.baseline[-1:], probe.perturbed[-1:]) for probe in probes)
        return merged.compute_slope(single, torch.zeros_like(single.baseline, dtype=torch.bool))

    def _correct_input(self, name: str, tensor: Tensor, node: Node | None) -> Tensor | None:
        if name not in _CONSUMERS and not (name in ops.THRESHOLDS and self.task.outputs_log_odds):
            return None
        is_loss, is_escape = name in ops.LOGIT_LOSSES, name in ops.ESCAPES
        if node is None:
            self._check_untracked_logits(name, tensor)
            if self.is_checked and is_loss:
                self._untraced_loss_inputs.append(tensor.clone())
            return None
        corrected = None
        # A loss may follow a softmax. A per-sample loss that is then read out is downstream of the logits.
        if is_loss or (not node.is_normalized and (node.shape or is_escape)):
            self._check_replay(name, tensor, node)
            corrected = self._compute_replacement(node, name, keeps_scale=is_escape)
        corrected = None if corrected is None else corrected.to(tensor)
        if is_loss or name in ops.MAXIMA:
            self._consumed[node] = tensor.clone() if corrected is None else corrected
        return corrected

    def _check_untracked_logits(self, name: str, tensor: Tensor) -> None:
        """Raise if `tensor` derives from scores that bypass a resized head's output but give the same ranking."""
        if not self.is_checked or (untracked := self.tape.untracked_logits.get(tensor)) is None:
            return
        head, scores = untracked
        ranking = flatten_rows(head.head_output).argsort(1)
        if any(torch.equal(ranking, flatten_rows(sign * scores).argsort(1)) for sign in (1, -1)):
            raise self._make_mismatch_error(name, "the step computes the logits twice, in different ways")

    def _check_replay(self, name: str, tensor: Tensor, node: Node) -> None:
        """Raise if `tensor` differs from the replay of the recorded operations on the head's output."""
        if not self.is_checked or (self.compute_logits is not None and node.is_normalized) or "dropout" in node.history:
            return
        if not torch.allclose(replay_node(node, self._replaced).to(tensor), tensor, *_TOLERANCES, equal_nan=True):
            raise self._make_mismatch_error(name, "a random operation or a write through a view changes the logits")

    def _check_untraced_losses(self) -> None:
        """Raise if no loss input was traced from the head, and those of matching size all differ from the logits."""
        if self.logits_node is None or self.tape.find_operands(ops.LOGIT_LOSSES | ops.RANKINGS | ops.SOFTMAXES):
            return
        logits = flatten_rows(replay_node(self.logits_node, self._replaced))
        inputs = [scores for scores in self._untraced_loss_inputs if scores.numel() == logits.numel()]
        if inputs and not any(_are_equivalent(scores.reshape(logits.shape), logits) for scores in inputs):
            raise self._make_mismatch_error("the loss", "they pass through NumPy, TorchScript or compiled code")

    def _make_mismatch_error(self, consumer: str, cause: str) -> UnsupportedSetupError:
        return UnsupportedSetupError(
            f"The scores that {consumer} is given are not those that the filters would replace: after the head, "
            f"{self.spec.head!r}, {cause}. Compute the logits in one module, and name it with `head=`."
        )


def _are_equivalent(scores: Tensor, logits: Tensor) -> bool:
    unmasked = torch.zeros_like(logits, dtype=torch.bool)
    return torch.allclose(center_logits(scores.to(logits), unmasked), center_logits(logits, unmasked), *_TOLERANCES)
