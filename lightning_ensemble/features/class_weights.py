"""Estimation of the class weights of a user's training, from the loss, the sampler or the predictions."""

from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_ensemble.adapters.base import MeasureGradient, ModelAdapter, Run
from lightning_ensemble.adapters.runtime import Runtime
from lightning_ensemble.adapters.steps import ensure_trainer, enter_training_mode
from lightning_ensemble.data.batches import Batch
from lightning_ensemble.data.sequential import SequentialIndexLoader, SequentialLoader, broadcast_batches
from lightning_ensemble.features.feature_set import FeatureSet
from lightning_ensemble.functional.class_weights import WeightOrigin, estimate_from_ratios
from lightning_ensemble.utilities.layers import preserve_shards
from lightning_ensemble.utilities.seeding import make_generator, preserve_rng_state, seed_globals

# A few batches show whether a class weight is constant across batches. If it is not, many more are averaged.
_MIN_BATCHES, _NOISY_BATCHES = 3, 32
# A stream cannot be indexed by class and may be infinite, so the search for every class is bounded.
_MAX_STREAM_BATCHES = 128
# Limits the probabilities used to estimate weights from predictions to 64 MiB.
_MAX_PREDICTED_VALUES = 2**24


class ClassWeightEstimate(NamedTuple):
    """The `(classes,)` weights, or None if uniform, and their sources."""

    class_weights: Tensor | None
    origins: tuple[WeightOrigin, ...]


def _make_covering_batches(loader: SequentialIndexLoader, features: FeatureSet, reference: int) -> Iterator[Batch]:
    """Yield batches that cover every class. Other rows are sampled as in training, as a loss may use batch counts."""
    task, labels = features.task, features.labels
    generator, batch_size = make_generator(0), max(2, loader.batch_size)
    labeled, by_class = features.is_labeled.nonzero()[:, 0], task.class_weighting.group_samples(labels)
    draws = torch.ones(len(labeled)) if loader.draws.counts is None else loader.draws.counts[labeled]
    cumulative_probabilities = draws.double().cumsum(0) / draws.double().sum()
    for _ in range(_NOISY_BATCHES):
        for required_classes in torch.tensor(list(by_class)).split(max(1, batch_size // 2)):
            quantiles = torch.rand(batch_size, generator=generator).double()
            rows = labeled[torch.searchsorted(cumulative_probabilities, quantiles).clamp_max(len(labeled) - 1)].tolist()
            present_classes = task.to_indicators(labels[rows[batch_size // 2 + 1 :]]).nonzero()[:, 1].tolist()
            for index, label in enumerate(sorted({reference, *required_classes.tolist()} - set(present_classes))):
                rows[index] = int(by_class[label][torch.randint(len(by_class[label]), (), generator=generator)])
            yield loader.collate_indices([loader.indices[row] for row in rows])


def _measure_loss_weights(
    runtime: Runtime, adapter: ModelAdapter, measure: MeasureGradient, loader: SequentialLoader, features: FeatureSet
) -> Tensor | None:
    """Estimate the class weights of the loss, or return None if its gradient cannot be measured.

    All ranks run the same batches, since a forward pass may be a collective.
    """
    weighting = features.task.class_weighting
    reference, is_measurable = weighting.find_measurable_classes(features.labels)
    if isinstance(loader, SequentialIndexLoader) and features.sample_ids is not None:
        batches = _make_covering_batches(loader, features, reference)
    else:
        batches = islice(broadcast_batches(loader, runtime.ranks), _MAX_STREAM_BATCHES)
    ratios, classes, weights = torch.empty(0), torch.empty(0, dtype=torch.long), None
    for batch_count, raw_batch in enumerate(batches, 1):
        batch = runtime.prepare_batch(raw_batch)
        runtime.ranks.raise_if_any_rank_failed()
        adapter.model.eval()
        labels = adapter.read_labels(batch)
        enter_training_mode(adapter.model)
        measurement = runtime.ranks.gather(measure(batch, labels))[0]
        if measurement is None and weights is None:
            return None
        if measurement is not None:
            batch_ratios, batch_classes = weighting.compute_ratios(*measurement, reference)
            ratios, classes = torch.cat([ratios, batch_ratios]), torch.cat([classes, batch_classes])
        weights, is_complete, is_noisy = estimate_from_ratios(ratios, classes, is_measurable)
        if is_complete and batch_count >= (_NOISY_BATCHES if is_noisy else _MIN_BATCHES):
            break
    return weights


def _estimate_predicted_weights(features: FeatureSet) -> Tensor:
    task, rows = features.task, features.logit_rows[features.is_labeled[features.logit_rows]]
    rows = rows[torch.randperm(len(rows), generator=make_generator(0))[: _MAX_PREDICTED_VALUES // task.num_classes]]
    probabilities = task.to_probabilities(features.get_logits(rows)).float()
    return task.class_weighting.estimate_from_predictions(probabilities, features.labels[rows])


def estimate_class_weights(
    runtime: Runtime, adapter: ModelAdapter, member_loss: Run | None, loader: SequentialLoader, features: FeatureSet
) -> ClassWeightEstimate:
    """Estimate the weight of each class in the user's training.

    `features` were extracted from the training `loader`. `member_loss` is the loss of a model that has no step.
    """
    weighting, labels = features.task.class_weighting, features.labels
    estimates: dict[WeightOrigin, Tensor] = {}
    if (measure := adapter.create_gradient_probe(member_loss)) is not None:
        # FSDP itself writes to the weights in each forward pass, so a step's writes are reverted instead of blocked.
        weight_guard = preserve_shards(adapter.model) if runtime.is_sharded else nullcontext()
        rng_guard = preserve_rng_state(loader.dataset, loader.loader)
        with weight_guard, runtime.use_eval_mode(), rng_guard, runtime.autocast():
            seed_globals(0)
            with ensure_trainer(adapter.model, runtime.datamodule) as detached_trainer:
                weights = _measure_loss_weights(runtime, adapter, measure, loader, features)
        # A loss that is unweighted at epoch 0 may have been weighted later in training.
        may_be_scheduled = detached_trainer is not None and detached_trainer.was_progress_read
        if weights is not None and not (may_be_scheduled and weighting.normalize_weights(weights, labels) is None):
            estimates["loss"] = weights
    has_loss = bool(estimates)
    draw_counts = loader.draws.counts if isinstance(loader, SequentialIndexLoader) else None
    if draw_counts is not None and features.sample_ids is not None:
        estimates["sampler"] = weighting.estimate_from_draws(draw_counts, labels)
    for origin, values in list(estimates.items()):
        if weighting.normalize_weights(values, labels) is None:
            del estimates[origin]
    if not has_loss and not estimates:
        estimates["predictions"] = _estimate_predicted_weights(features)
    product = torch.stack([torch.ones(features.task.num_classes), *estimates.values()]).prod(0).float()
    weights = weighting.normalize_weights(product, labels)
    return ClassWeightEstimate(weights, () if weights is None else tuple(estimates))
