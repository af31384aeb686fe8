"""Snapshots of the predictions of a model, or of each Ensemble member, on the training set, and their schedule."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_ensemble.adapters.base import ModelAdapter
from lightning_ensemble.adapters.runtime import Runtime
from lightning_ensemble.data.batches import Batch, copy_containers
from lightning_ensemble.data.sequential import SequentialIndexLoader
from lightning_ensemble.ensemble.module import Ensemble
from lightning_ensemble.features.extraction import map_batches_sharded, select_fastest_batch_size
from lightning_ensemble.features.store import all_gather_shard
from lightning_ensemble.functional.feature_space import FeatureSpace
from lightning_ensemble.functional.multilabel import get_chunk_size
from lightning_ensemble.serialization.schemas import define_schema
from lightning_ensemble.tasks import Task
from lightning_ensemble.utilities.distributed import DistributedContext, Shard
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.isolation import enable_float32_gradients
from lightning_ensemble.utilities.seeding import make_generator

# A network that has memorized its training set agrees with every label, so early snapshots are the most informative.
_FIRST_SNAPSHOT_EPOCHS = (1, 2, 4, 7)
# Later snapshots keep about the ratio of the first ones, so their count is logarithmic in the length of the fit.
_GROWTH_FACTOR = 1.7
# The minimum epoch length for scheduling, since a model learns too little in a few batches for a useful snapshot.
_MIN_BATCHES_PER_EPOCH = 20
# The prior correction is fitted on a random subset with at most this many logits.
_MAX_FITTED_LOGITS = 2**21


def schedule_snapshot_steps(epoch_batches: float, round_batches: float) -> Iterator[int]:
    """Yield the snapshot steps, in batches: after 1, 2, 4, 7, 12, 20... epochs, or earlier if the round is short."""
    unit = min(max(epoch_batches, _MIN_BATCHES_PER_EPOCH), round_batches / _FIRST_SNAPSHOT_EPOCHS[-1])
    for multiple in _FIRST_SNAPSHOT_EPOCHS:
        yield max(1, round(unit * multiple))
    while True:
        multiple = round(multiple * _GROWTH_FACTOR)
        yield math.ceil(unit * multiple)


class PredictionSnapshot(NamedTuple):
    """A model's predictions for each sample at one step. It is much smaller than the members' full probabilities.

    Attributes:
        votes: `(samples, members, ...)`: each member's predicted label, from `LabelScorer.compute_votes`.
        support: `(samples,)`: the label's mean probability.
        margins: `(samples,)`: `support` minus the highest mean probability of an alternative.
        features: `(samples, width)`: the input to the head of the model or its first member, if requested.
    """

    votes: Tensor
    support: Tensor
    margins: Tensor
    labels: Tensor
    features: Shard | None


def correct_prior_shift(
    task: Task, logits: Shard, targets: Shard, labels: Tensor, ranks: DistributedContext
) -> list[Tensor] | None:
    """Return the candidates' votes, support and margins at the label frequencies, or None if they have no prior shift.

    A class-weighted model predicts a rare class for many correctly labeled samples of a common one, which is no
    evidence of label issues. One correction is fitted for all members and ranks.
    """
    scorer, chunk_size = task.label_scorer, get_chunk_size(logits.local.shape[1:].numel())
    rows = task.is_labeled(labels).nonzero()[:, 0]
    row_count = max(1, _MAX_FITTED_LOGITS // logits.local.shape[2])
    rows = rows[torch.randperm(len(rows), generator=make_generator(0))[:row_count]]
    mean_logits = torch.cat([scorer.average_members(logits.gather_rows(chunk)) for chunk in rows.split(chunk_size)])
    correction = ranks.gather(scorer.fit_prior_correction(mean_logits, targets.gather_rows(rows)))[0]
    if correction is None:
        return None
    chunks = zip(logits.local.split(chunk_size), targets.local.split(chunk_size), strict=True)
    columns = zip(*(scorer.correct_candidates(correction, *chunk) for chunk in chunks), strict=True)
    return [all_gather_shard(replace(logits, local=torch.cat(column)), ranks) for column in columns]


def take_snapshot(
    runtime: Runtime, loader: SequentialIndexLoader, adapter: ModelAdapter, seed: int, with_features: bool
) -> PredictionSnapshot:
    """Run the model on the training `loader` once. `adapter` runs the model, or an Ensemble's first member.

    `seed` seeds any random augmentation. `with_features` also corrects the predictions for class weights.
    """
    model, task = runtime.model, adapter.spec.task
    scorer = task.label_scorer

    def predict_batch(batch: Batch) -> tuple[Tensor, ...]:
        output, labels = adapter.forward_batch(copy_containers(batch))
        if isinstance(model, Ensemble):
            probabilities, labels = model.engine.predict_batch(batch)[:2]
        else:
            probabilities = task.to_probabilities(output.logits)[:, None]
        support, margins = scorer.compute_support(probabilities.mean(1).float(), labels)
        extra_columns = (output.head_input, *scorer.select_candidates(probabilities, labels)) if with_features else ()
        return scorer.compute_votes(probabilities), support, margins, labels, *extra_columns

    fastest_loader = select_fastest_batch_size(runtime, adapter, loader)
    shards = map_batches_sharded(runtime, fastest_loader, predict_batch, "Recording predictions", seed)
    votes, support, margins, labels = (all_gather_shard(shard, runtime.ranks) for shard in shards[:4])
    task.validate_labels(labels)
    if len(labels) != len(loader.indices):
        raise UnsupportedSetupError(
            f"The loader gave {len(labels)} rows for {len(loader.indices)} samples, so predictions cannot be matched "
            "to samples. Drop samples in the dataset, and not in a collate function or the loader."
        )
    if not margins.isfinite().all():
        raise ValueError("The model gives non-finite logits. Look for NaN in the data, or a run that diverged.")
    if not with_features:
        return PredictionSnapshot(votes, support, margins, labels, None)
    features, logits, targets = shards[4:]
    with enable_float32_gradients(labels.device):
        if corrected := correct_prior_shift(task, logits, targets, labels, runtime.ranks):
            votes, support, margins = corrected
    return PredictionSnapshot(votes, support, margins, labels, features)


@define_schema(
    "labels",
    "num_classes",
    "batches",
    "votes",
    "margins",
    "supports",
    "peak",
    "features",
    "spacing",
    peak_score="peak_firmness",
)
@dataclass
class SnapshotHistory:
    """The prediction snapshots of one round. It holds only tensors and numbers, so that a checkpoint can store it.

    Only the features of the `peak` snapshot are stored. It has the highest contradiction score: the model contradicts
    the labels most confidently when it has learned the classes but not yet memorized the exceptions.
    """

    labels: Tensor | None = None
    num_classes: int = 0
    batches: list[int] = field(default_factory=list)
    votes: list[Tensor] = field(default_factory=list)
    margins: list[Tensor] = field(default_factory=list)
    supports: list[Tensor] = field(default_factory=list)
    peak: int = 0
    peak_score: float = -1.0
    features: Tensor | None = None
    spacing: float = 0.0

    @property
    def needs_final_snapshot(self) -> bool:
        """Whether there are few snapshots, or the latest one is the peak."""
        return len(self.votes) < len(_FIRST_SNAPSHOT_EPOCHS) or self.peak == len(self.votes) - 1

    def append(self, snapshot: PredictionSnapshot, batch_count: int, task: Task) -> None:
        """Append `snapshot`, which was taken after `batch_count` batches, and update the peak."""
        votes, support, margins, labels, features = snapshot
        # Discount contradictions in a single snapshot, or by a model with low accuracy: both are mostly noise.
        persistent_margins = torch.maximum(margins, self.margins[-1]) if self.margins else margins * 0
        contradiction = persistent_margins[task.is_labeled(labels)].clamp_max(0).square().mean()
        score = float(contradiction * (margins > 0).float().mean())
        if score >= self.peak_score and features is not None:
            with enable_float32_gradients(features.ranks.device):
                projected, self.spacing = FeatureSpace.from_splits([features])
            self.features = projected.to("cpu", torch.bfloat16)
            self.peak, self.peak_score = len(self.votes), score
        self.labels, self.num_classes = labels, task.num_classes
        self.batches.append(batch_count)
        self.votes.append(votes)
        self.margins.append(margins)
        self.supports.append(support)
