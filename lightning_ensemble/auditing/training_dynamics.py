"""Records prediction snapshots during a fit, and scores the labels from them at the end of a round."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from lightning_ensemble.adapters.base import ModelAdapter
from lightning_ensemble.adapters.factory import AdapterOptions, create_adapter
from lightning_ensemble.adapters.runtime import TrainerRuntime, get_distributed_context
from lightning_ensemble.adapters.spec import HEAD_INPUT
from lightning_ensemble.auditing.duplicates import group_equal_rows
from lightning_ensemble.auditing.sample_table import LabelTable, SampleTable
from lightning_ensemble.auditing.snapshots import SnapshotHistory, schedule_snapshot_steps, take_snapshot
from lightning_ensemble.auditing.splits import Split, SplitExtractor, SplitName
from lightning_ensemble.data.datamodules import ProjectData, wrap_training_loader
from lightning_ensemble.data.sequential import SequentialIndexLoader, SequentialLoader, remove_augmentation
from lightning_ensemble.ensemble.classifiers import get_classifiers
from lightning_ensemble.ensemble.module import Ensemble
from lightning_ensemble.features import feature_cache
from lightning_ensemble.functional import spectral
from lightning_ensemble.functional.feature_space import FeatureSpace
from lightning_ensemble.functional.out_of_fold import average_predictors
from lightning_ensemble.tasks import IGNORED, Task
from lightning_ensemble.tasks.label_scorers import LabelScores
from lightning_ensemble.utilities.distributed import DistributedContext
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.isolation import enable_float32_gradients
from lightning_ensemble.utilities.layers import has_lazy_weights
from lightning_ensemble.utilities.lightning_compat import Trainer

Votes = Literal["moments", "final"]


class LabelQualityResult(NamedTuple):
    """The tables of the training set and of any validation set, and the low-signal splits."""

    samples: SampleTable
    val_samples: LabelTable | None
    low_signal_splits: list[SplitName]


def _iterate_subproblems(
    task: Task, votes: Tensor, labels: Tensor, ranks: DistributedContext
) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
    """Yield each single-label subproblem's index, its labeled rows, and their predictions and labels."""
    for index, (predictions, column) in enumerate(task.label_scorer.split_votes(votes, labels)):
        if len(rows := (column >= 0).nonzero()[:, 0]):
            yield index, rows, predictions.index_select(0, rows).to(ranks.device), column[rows].to(ranks.device)


def _compute_subsets(task: Task, votes: Tensor, labels: Tensor, ranks: DistributedContext) -> Tensor:
    """Return the `(samples,)` spectral subsets. Across subproblems, suspect takes precedence, then boundary."""
    subsets = torch.full((len(labels),), spectral.CONSISTENT)
    for _, rows, predictions, targets in _iterate_subproblems(task, votes, labels, ranks):
        partition = spectral.spectral_partition(predictions, targets, ranks=ranks).cpu()
        is_unchanged = (partition == spectral.CONSISTENT) | (subsets[rows] == spectral.SUSPECT)
        subsets[rows] = torch.where(is_unchanged, subsets[rows], partition)
    return subsets


def _score_from_votes(
    task: Task, run_votes: Sequence[Tensor], labels: Tensor, is_suspect: Tensor, ranks: DistributedContext
) -> LabelScores:
    """Score the labels as the spectral paper does, from each run's votes. A score is the minimum over subproblems."""
    score, subproblems = torch.full((len(labels),), torch.inf), torch.full((len(labels),), IGNORED)
    for runs in zip(*(_iterate_subproblems(task, votes, labels, ranks) for votes in run_votes), strict=True):
        index, rows = runs[0][:2]
        scores = [spectral.spectral_scores(predictions, targets, ranks=ranks) for *_, predictions, targets in runs]
        mean_score = torch.stack(scores).mean(0).cpu()
        subproblems[rows[mean_score < score[rows]]] = index
        score[rows] = score[rows].minimum(mean_score)
    columns = task.label_scorer.suggest_labels(torch.cat(list(run_votes), 1), labels, is_suspect, subproblems)
    return LabelScores(columns | {"score": score.nan_to_num(posinf=float(score[score.isfinite()].max()))})


def _score_out_of_fold(
    task: Task,
    history: SnapshotHistory,
    splits: Mapping[SplitName, Split],
    has_learned_labels: bool,
    ranks: DistributedContext,
) -> dict[SplitName, LabelScores]:
    """Score the labels from the peak snapshot and the trained model's `splits`. No network trains on "val"."""
    assert history.features is not None and history.labels is not None

    def fit_space(layer: str) -> FeatureSpace:
        return FeatureSpace.from_splits([split.layers[layer] for split in splits.values()])

    peak_space = head_space = FeatureSpace(history.features, history.spacing)
    labels = history.labels
    if "val" in splits:
        labels, head_space = torch.cat([labels, splits["val"].labels]), fit_space(HEAD_INPUT)
    check = task.label_scorer.create_check(labels, group_equal_rows(head_space.features)[1], ranks)
    train_rows, val_rows = torch.arange(len(labels)).tensor_split([len(history.labels)])
    trusted = check.select_trusted(train_rows, torch.stack(history.margins[: history.peak + 2]).mean(0))
    inner_spaces = list(map(fit_space, splits["train"].inner_layer_names)) if splits else []
    inner_predictors = [check.train_networks(space, trusted) for space in inner_spaces]
    predictors = [*inner_predictors, check.train_networks(peak_space, trusted)]
    if has_learned_labels:
        # Fitting the predictors' weights to the labels would favor the layer that has memorized the most.
        predictors = [average_predictors(predictors)]
    support = torch.stack(history.supports[: history.peak + 1]).mean(0)
    train_scores = check.score_labels(predictors, [*inner_spaces, peak_space], train_rows, support)
    if "val" not in splits:
        return {"train": train_scores}
    # The model's own logits are not used: they include its class weights, and the label noise that it has fitted.
    # `trusted` excludes a rare class's hard samples, so such samples in a small validation set would become suspects.
    non_suspects = check.select_trusted(train_rows, train_scores.columns["score"])
    predictors = [*inner_predictors, check.train_networks(head_space, non_suspects)]
    return {"train": train_scores, "val": check.score_labels(predictors, [*inner_spaces, head_space], val_rows)}


def _extract_splits(extractor: SplitExtractor, fills_cache: bool) -> dict[SplitName, Split]:
    """Extract the features for out-of-fold prediction. `fills_cache` also caches them for a subsequent filter fit."""
    inner_layers = extractor.find_inner_layers()
    # The flat layers of an MLP memorize labels as early as its last layer, so their extraction would only cost time.
    useful_layers = tuple(layer for layer in inner_layers if layer.kind != "flat")
    if not useful_layers and "val" not in extractor.loaders:
        return {}
    # A filter fit needs all the layers.
    layers = inner_layers if fills_cache else useful_layers
    splits = {}
    for name, loader in extractor.loaders.items():
        features = extractor.extract_split(name, layers, is_compact=name == "train")
        if fills_cache:
            feature_cache.put_features(
                extractor.runtime, extractor.adapters[name].with_layers(layers), loader, features
            )
        features = features.select_layers([HEAD_INPUT, *(layer.name for layer in useful_layers)])
        splits[name] = Split.from_features(features)
    return splits


class TrainingDynamicsRecorder:
    """Records snapshots during one fit. The caller manages rounds, and passes a `SnapshotHistory` for each."""

    def __init__(self, votes: Votes, options: AdapterOptions) -> None:
        self.is_scheduled, self.options = votes == "moments", options
        self.adapter: ModelAdapter | None = None
        self.next_snapshot_step = 0.0
        self._loader: SequentialIndexLoader | None = None

    def get_train_loader(self, trainer: Trainer) -> SequentialIndexLoader:
        """Return the sequential training loader. It is cached, since finding its indices takes many sampler epochs."""
        if self._loader is None or self._loader.loader is not trainer.train_dataloader:
            loader = wrap_training_loader(trainer)
            if not isinstance(loader, SequentialIndexLoader):
                raise UnsupportedSetupError(
                    "BoundarySetCallback identifies samples by index, so it needs a DataLoader of a map-style dataset."
                )
            loader.synchronize_ranks(get_distributed_context(trainer))
            self._loader = loader
        return self._loader

    def prepare_adapter(self, trainer: Trainer) -> None:
        """Create the adapter of the model or its first member, unless its lazy layers are still uninitialized."""
        model = trainer.lightning_module
        if self.adapter is not None or has_lazy_weights(model):
            return
        if isinstance(model, Ensemble) and self.options.read_batch is None:
            self.options = replace(self.options, read_batch=model.engine.read_batch)
        classifier, loader = get_classifiers(model)[0], self.get_train_loader(trainer)
        self.adapter = create_adapter(TrainerRuntime(trainer), classifier, loader, self.options)

    def schedule_snapshot(self, trainer: Trainer, batch_count: int, round_batches: float) -> None:
        """Set `next_snapshot_step` to the first scheduled step after `batch_count`."""
        steps = schedule_snapshot_steps(trainer.num_training_batches, round_batches)
        self.next_snapshot_step = next(step for step in steps if step > batch_count) if self.is_scheduled else math.inf

    def record_snapshot(self, trainer: Trainer, history: SnapshotHistory, batch_count: int) -> None:
        """Predict the whole training set, and append the snapshot to `history`."""
        self.prepare_adapter(trainer)
        assert self.adapter is not None
        runtime, loader = TrainerRuntime(trainer), self.get_train_loader(trainer)
        snapshot = take_snapshot(runtime, loader, self.adapter, len(history.votes), with_features=self.is_scheduled)
        history.append(snapshot, batch_count, self.adapter.spec.task)

    def _extract_final_features(self, trainer: Trainer, is_last: bool) -> tuple[dict[SplitName, Split], bool]:
        """Return the trained model's features, and whether its feature layers were trained on the labels."""
        runtime = TrainerRuntime(trainer)
        with runtime.ranks.synchronize_errors():
            val_loader = ProjectData.from_trainer(trainer).validation
            train_loader = remove_augmentation(self.get_train_loader(trainer), val_loader)
            loaders: dict[SplitName, SequentialLoader] = {"train": train_loader}
            if val_loader is not None and is_last:
                loaders["val"] = val_loader
            extractor = SplitExtractor(runtime, get_classifiers(trainer.lightning_module)[0], loaders, self.options)
            splits = _extract_splits(extractor, fills_cache=is_last and feature_cache.is_cache_enabled(runtime))
            return splits, extractor.has_trained_features

    def score_round(
        self, trainer: Trainer, history: SnapshotHistory, batch_count: int, is_last: bool
    ) -> LabelQualityResult:
        """Take a final snapshot if `history` needs one, and score all labels. `is_last` includes the validation set."""
        if history.needs_final_snapshot and batch_count not in history.batches:
            self.record_snapshot(trainer, history, batch_count)
        self.prepare_adapter(trainer)
        assert self.adapter is not None and history.labels is not None
        model, task, ranks = trainer.lightning_module, self.adapter.spec.task, get_distributed_context(trainer)
        splits, has_learned_labels = self._extract_final_features(trainer, is_last) if self.is_scheduled else ({}, True)
        # Each run's votes, from all snapshots, are partitioned separately.
        run_count = model.runs if isinstance(model, Ensemble) else 1
        run_votes = torch.stack(history.votes, 2).unflatten(1, (run_count, -1)).flatten(2, 3).unbind(1)
        scores: dict[SplitName, LabelScores]
        with enable_float32_gradients(ranks.device):
            subsets = torch.stack([_compute_subsets(task, votes, history.labels, ranks) for votes in run_votes], 1)
            subset = subsets.mode(1).values
            if history.features is None:
                is_suspect = subset == spectral.SUSPECT
                scores = {"train": _score_from_votes(task, run_votes, history.labels, is_suspect, ranks)}
            else:
                scores = _score_out_of_fold(task, history, splits, has_learned_labels, ranks)
        index, confidence = self.get_train_loader(trainer).to_tensor(), spectral.boundary_confidence(subsets)
        return LabelQualityResult(
            SampleTable(index=index, subset=subset, confidence=confidence, **scores["train"].columns),
            LabelTable(index=splits["val"].index, **scores["val"].columns) if "val" in scores else None,
            [name for name in scores if scores[name].is_low_signal],
        )
