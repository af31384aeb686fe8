"""Out-of-fold prediction with small networks that were not trained on the predicted sample's label."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_ensemble.functional import probes
from lightning_ensemble.functional.labels import make_stratified_partitions, rank_in_class
from lightning_ensemble.functional.probes import Layer, ProbeLosses
from lightning_ensemble.functional.stacking import LogLoss, combine_logits, fit_weights
from lightning_ensemble.utilities.distributed import SINGLE_PROCESS, DistributedContext
from lightning_ensemble.utilities.seeding import make_generator

# Each network trains on three quarters of the samples. Every additional fold costs one more network.
FOLDS = 4

# The number of top classes stored per sample, so that memory does not grow with the number of classes.
_MAX_CANDIDATES = 16
# Bounds the memory of the hidden activations and the full logits during prediction.
_ROWS_PER_CHUNK = 4096
# The maximum number of logits used to fit the few stacking weights.
_MAX_STACKING_LOGITS = 2**22
# The maximum oversampling factor of a rare class, relative to the majority class.
_MAX_REPEATS = 8
# In standard deviations of a random projection.
_KEY_TOLERANCE = 1e-5

# Maps `(rows,)` sample indices to their `(rows, classes)` logits.
Predict = Callable[[Tensor], Tensor]


class HeldOutLogits(NamedTuple):
    """Each sample's top classes and their logits, `(samples, candidates)`. Column 0 is the sample's label."""

    classes: Tensor
    logits: Tensor


class FoldTraining(NamedTuple):
    """Hyperparameters of the fold networks.

    Attributes:
        noise: The standard deviation of the input noise.
        oversamples: Whether to repeat rare classes, so that a short training learns them. The logits are corrected.
        allows_approximation: Whether a large training may be faster and slightly less accurate. See `train_probes`.
        targets: The `(samples, ...)` targets of `loss`, if they are not the labels that stratify the folds.
        initial_bias: The `(outputs,)` initial bias of the output layer.
    """

    width: int
    steps: int
    noise: float
    loss: ProbeLosses
    oversamples: bool = False
    allows_approximation: bool = False
    targets: Tensor | None = None
    initial_bias: Tensor | None = None


class FoldNetworks(NamedTuple):
    """One network per fold, the `(samples, width)` features, and the `(samples,)` fold indices."""

    hidden: Layer
    output: Layer
    features: Tensor
    folds: Tensor

    def predict_logits(self, rows: Tensor) -> Tensor:
        """Return the `(rows, classes)` logits of the sample indices `rows`, each from the network that held it out."""
        fold_logits = self.features.new_empty(len(rows), self.output.weight.shape[1])
        for fold in range(FOLDS):
            is_in_fold = self.folds[rows] == fold
            hidden = self.hidden.select_probe(fold)(self.features[rows[is_in_fold]].T).relu_()
            fold_logits[is_in_fold] = self.output.select_probe(fold)(hidden)[0].T
        return fold_logits


def find_distinct_rows(features: Tensor) -> Tensor:
    """Return the sorted CPU indices of one row from each group of equal rows in the `(samples, width)` `features`."""
    direction = torch.randn(features.shape[1], generator=make_generator(2)).to(features.device)
    keys, order = (features * direction).sum(1).cpu().sort()
    # Equal inputs may differ by rounding.
    is_new = keys.diff(prepend=keys[:1] - torch.inf) > _KEY_TOLERANCE * keys.std(correction=0)
    return order[is_new].sort().values


def compute_label_margins(probabilities: Tensor, labels: Tensor) -> Tensor:
    """Return each label's probability minus the top other probability, from `(samples, classes)` `probabilities`."""
    label_column = labels[:, None]
    return probabilities.gather(1, label_column)[:, 0] - probabilities.scatter(1, label_column, 0.0).amax(1)


def select_trusted_samples(margins: Tensor, labels: Tensor) -> Tensor:
    """Return a mask of the samples with a positive margin or in the top half of their class, so no class is empty.

    `margins`, `labels` and the result are `(samples,)`.
    """
    order = margins.argsort(descending=True, stable=True)
    rank = torch.empty_like(order).index_copy_(0, order, rank_in_class(labels[order]))
    return (margins > 0) | (2 * rank < labels.bincount()[labels])


def train_fold_networks(
    features: Tensor,
    labels: Tensor,
    trusted: Tensor,
    num_classes: int,
    training: FoldTraining,
    ranks: DistributedContext = SINGLE_PROCESS,
    representatives: Tensor | None = None,
) -> FoldNetworks:
    """Train each fold's network on the `trusted` samples of the other folds. Every process receives all networks.

    `features` is `(samples, features)`. `labels` and the boolean `trusted` are `(samples,)`. So is `representatives`,
    the index of the sample whose fold each sample is assigned to, which keeps duplicates in one fold.
    """
    folds = torch.zeros_like(labels)
    for fold, rows in enumerate(make_stratified_partitions(labels, FOLDS, make_generator(0))):
        folds[rows] = fold
    if representatives is not None:
        folds = folds[representatives]
    repeats = labels.new_ones(num_classes)
    if training.oversamples:
        counts = labels[trusted].bincount(minlength=num_classes).clamp_min(1)
        repeats = (counts.max() / counts).sqrt().long().clamp_max(_MAX_REPEATS)
    shapes = (training.width, features.shape[1]), (training.width, 1), (num_classes, training.width), (num_classes, 1)
    weights = [features.new_zeros(FOLDS, *size) for size in shapes]
    if local_folds := ranks.select_local_items(range(FOLDS)):
        train_rows = []
        for fold in local_folds:
            rows = (trusted & (folds != fold)).nonzero()[:, 0]
            # If one fold contains every trusted sample, its network has no other training data.
            rows = rows if len(rows) else trusted.nonzero()[:, 0]
            train_rows.append(rows.repeat_interleave(repeats[labels[rows].clamp_max(num_classes - 1)]))
        targets = labels if training.targets is None else training.targets
        noise_levels = [training.noise] * len(train_rows)
        generators = [make_generator(1, fold) for fold in local_folds]
        batch_size = min(probes.BATCH_SIZE, len(labels))
        hidden, output = probes.train_probes(
            probes.NoisyBatches(features, targets, train_rows, noise_levels, generators, batch_size),
            num_classes,
            training.width,
            training.steps,
            lambda steps, _: steps,
            training.loss,
            training.initial_bias,
            training.allows_approximation,
        )
        for all_fold_weights, local_weights in zip(weights, (*hidden, *output), strict=True):
            all_fold_weights[local_folds[0] : local_folds[-1] + 1] = local_weights
    hidden_weight, hidden_bias, output_weight, output_bias = map(ranks.sum, weights)
    corrected_output = Layer(output_weight, output_bias - repeats.log()[:, None])
    return FoldNetworks(Layer(hidden_weight, hidden_bias), corrected_output, features, folds)


def average_predictors(predictors: Sequence[Predict]) -> Predict:
    """Return a predictor that averages the logits of `predictors`."""
    return lambda rows: torch.stack([predict(rows) for predict in predictors]).mean(0)


def _select_top_classes(logits: Tensor, labels: Tensor) -> HeldOutLogits:
    classes = logits.scatter(1, labels[:, None], torch.inf).topk(min(_MAX_CANDIDATES, logits.shape[1])).indices
    return HeldOutLogits(classes, logits.gather(1, classes))


def stack_predictors(predictors: Sequence[Predict], rows: Tensor, labels: Tensor, loss_class: type[LogLoss]) -> Predict:
    """Return a predictor that stacks `predictors` with weights fitted on `labels[rows]`."""

    def stack_logits(chunk: Tensor) -> Tensor:
        return torch.stack([predict(chunk) for predict in predictors], 1)

    if len(predictors) == 1:
        return predictors[0]
    first = stack_logits(rows[:1])
    permutation = torch.randperm(len(rows), generator=make_generator(3))[: _MAX_STACKING_LOGITS // first.numel()]
    sample = rows[permutation.to(rows.device)]
    start = first.new_full((len(predictors),), 1 / len(predictors))
    weights = fit_weights(stack_logits(sample), labels[sample], start, loss_class=loss_class)
    return lambda chunk: combine_logits(stack_logits(chunk), weights / weights.sum())


def compute_held_out_logits(predictors: Sequence[Predict], rows: Tensor, labels: Tensor) -> HeldOutLogits:
    """Return the top classes and logits of `stack_predictors` for the sample indices `rows`."""
    predict = stack_predictors(predictors, rows, labels, LogLoss)
    chunks = [_select_top_classes(predict(chunk), labels[chunk]) for chunk in rows.split(_ROWS_PER_CHUNK)]
    return HeldOutLogits(*map(torch.cat, zip(*chunks, strict=True)))
