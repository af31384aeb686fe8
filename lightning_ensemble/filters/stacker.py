"""The weighted sum of logit sources, and the fit of its weights on validation data with out-of-fold shrinkage."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from lightning_ensemble.filters.validation import ValidationLogits, ValidationObjective
from lightning_ensemble.functional.multilabel import LabelScaling
from lightning_ensemble.functional.stacking import combine_logits

# The name of the base model's logits among the inputs. No module has this name.
BASE_MODEL = "<base model>"
# A source is retained only if it lowers the summed log loss by this much. Two uninformative weights gain about 1.
_MIN_SOURCE_GAIN = 1.0


class Stacker(nn.Module):
    """Combines the base model's and the sources' logits. A source whose weights are all zero is left out.

    Args:
        weights: The `(columns,)` weights of `BASE_MODEL`, and then of each source, by name.
        scaling: A scale and a bias for each class, which are applied to the sum.
    """

    weights: Tensor
    scaling: Tensor | None

    def __init__(self, weights: Mapping[str, Tensor], scaling: LabelScaling | None = None) -> None:
        super().__init__()
        weights = {name: values for name, values in weights.items() if name == BASE_MODEL or values.any()}
        self.column_counts = {name: len(values) for name, values in weights.items()}
        self.register_buffer("weights", torch.cat(list(weights.values())))
        self.register_buffer("scaling", scaling and torch.stack(scaling))

    @property
    def source_names(self) -> list[str]:
        """The names of the sources that have weight."""
        return list(self.column_counts)[1:]

    @property
    def named_weights(self) -> dict[str, Tensor]:
        """The constructor's `weights`, without the sources that were left out."""
        return split_weights(self.weights, self.column_counts)

    def forward(self, inputs: Tensor) -> Tensor:
        """Combine the `(batch, columns, classes)` logits of the base model and of `source_names`."""
        logits, scaling = combine_logits(inputs, self.weights), self.scaling
        return logits if scaling is None else LabelScaling(*scaling)(logits)


def split_weights(weights: Tensor, column_counts: Mapping[str, int]) -> dict[str, Tensor]:
    """Split the concatenated `weights` by name."""
    return dict(zip(column_counts, weights.split(list(column_counts.values())), strict=True))


def fit_temperature(weights: Tensor, inputs: Tensor, objective: ValidationObjective) -> Tensor:
    """Return the multiple of `weights` that fits the `(rows, columns, classes)` logits best."""
    return weights * objective.fit_weights(combine_logits(inputs, weights)[:, None], weights.new_ones(1))


def _fit_pruned_weights(
    prior: Tensor, groups: Sequence[slice], inputs: Tensor, objective: ValidationObjective
) -> Tensor:
    """Fit the weights and zero those of redundant `groups`, testing the group with the smallest contribution first."""
    weights = objective.fit_weights(inputs, prior)
    magnitudes = weights * inputs.std(2).mean(0) if groups else weights
    for group in sorted(groups, key=lambda group: float(magnitudes[group].sum())):
        is_active = weights > 0
        is_active[group] = False
        pruned = torch.zeros_like(weights)
        pruned[is_active] = objective.fit_weights(inputs[:, is_active], prior[is_active])
        gain = objective.compute_gain(
            objective.combine_logits(inputs, weights), objective.combine_logits(inputs, pruned)
        )
        if gain < _MIN_SOURCE_GAIN:
            weights = pruned
    return weights


def _predict_fold(
    fit: Callable[[Tensor, ValidationObjective], Tensor],
    inputs: Tensor,
    objective: ValidationObjective,
    is_seen: Tensor,
) -> Tensor:
    return objective.combine_logits(inputs, fit(inputs[is_seen], objective.select_rows(is_seen)))


def fit_stacking_weights(
    inputs: Tensor,
    objective: ValidationObjective,
    default: Tensor,
    prior: Tensor,
    optional_groups: Sequence[slice] = (),
) -> tuple[Tensor, ValidationLogits]:
    """Fit a temperature for the `default` weights, then all weights. Shrink each update by its out-of-fold evidence.

    Args:
        inputs: `(rows, columns, classes)` logits.
        objective: The rows' labels and sample weights.
        default: The `(columns,)` weights to return if the rows support no update.
        prior: The `(columns,)` initial weights of the fit.
        optional_groups: Slices of the columns that get zero weights unless they lower the log loss.

    Returns:
        The `(columns,)` weights, and the rows' logits.
    """
    weights, out_of_fold = default, objective.combine_logits(inputs, default)
    for fit in (partial(fit_temperature, default), partial(_fit_pruned_weights, prior, optional_groups)):
        candidate = objective.predict_out_of_fold(partial(_predict_fold, fit, inputs, objective))
        fraction, out_of_fold = objective.shrink_logits(candidate, out_of_fold)
        if fraction:
            weights = weights.lerp(fit(inputs, objective), fraction)
    return weights, ValidationLogits(objective.combine_logits(inputs, weights), out_of_fold)


def select_logits(
    candidate: ValidationLogits, baseline: ValidationLogits, objective: ValidationObjective
) -> ValidationLogits | None:
    """Return the logits after selecting `candidate`, or None unless it improves on `baseline` out of fold."""
    logits, baseline_logits = candidate.out_of_fold, baseline.out_of_fold

    def select_for_fold(is_seen: Tensor) -> Tensor:
        is_better = objective.select_rows(is_seen).is_improvement(logits[is_seen], baseline_logits[is_seen])
        return logits if is_better else baseline_logits

    if not objective.is_improvement(logits, baseline_logits):
        return None
    return ValidationLogits(candidate.in_sample, objective.predict_out_of_fold(select_for_fold))


def fit_supported_scaling(
    logits: ValidationLogits, objective: ValidationObjective
) -> tuple[LabelScaling | None, ValidationLogits]:
    """Return the per-class scale and bias, or None if the rows do not support them, and the resulting logits."""
    fit_scaling, labels, unscaled = objective.task.calibrator.fit_scaling, objective.labels, logits.out_of_fold
    candidate = objective.predict_out_of_fold(lambda is_seen: fit_scaling(unscaled[is_seen], labels[is_seen])(unscaled))
    fraction, out_of_fold = objective.shrink_logits(candidate, unscaled)
    if not fraction:
        return None, logits
    scale, bias = fit_scaling(logits.in_sample, labels)
    scaling = LabelScaling(1 + fraction * (scale - 1), fraction * bias)
    return scaling, ValidationLogits(scaling(logits.in_sample), out_of_fold)
