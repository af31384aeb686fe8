"""The filter training paper's variants of the head's probes, as a logit source that the default settings never use."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from lightning_ensemble.adapters.base import ModelAdapter, ModelOutput
from lightning_ensemble.adapters.spec import HEAD_INPUT, ModelSpec
from lightning_ensemble.features.feature_set import ROWS_PER_CHUNK
from lightning_ensemble.features.store import FeatureStore, all_gather_shard
from lightning_ensemble.filters.probes import (
    Probes,
    ProbeTrainer,
    TrainingEvidence,
    gather_probes,
    name_projection,
    name_tensors,
)
from lightning_ensemble.filters.settings import FilterSettings
from lightning_ensemble.filters.sources import FitContext, ProjectedFeatures
from lightning_ensemble.filters.tail import Tail
from lightning_ensemble.functional import probes
from lightning_ensemble.functional.filters import (
    FilterBatches,
    expert_scores,
    iterate_filter_batches,
    maximum_response,
    multiple_check,
    positive_indication,
    train_copies,
    train_head_filters,
)
from lightning_ensemble.functional.labels import make_stratified_partitions
from lightning_ensemble.functional.probes import Layer
from lightning_ensemble.tasks.multiclass import MIN_FILTER_SCORE
from lightning_ensemble.utilities.distributed import Shard
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.layers import check_layer_name
from lightning_ensemble.utilities.seeding import make_generator

# Sampled filters and the rules other than "maximum" need a `(classes, classes)` matrix per sample and probe. At this
# class count, one matrix takes 256 KiB.
MAX_CLASSES_FOR_FULL_FILTERS = 256


def resolve_paper_spec(adapter: ModelAdapter, settings: FilterSettings) -> ModelSpec:
    """Return the spec whose feature layer is the first retrained layer. Raise if `settings` do not suit the model."""
    spec, task = adapter.spec, adapter.spec.task
    if not task.has_exclusive_classes and (settings.needs_response_matrix or settings.start == "permuted"):
        raise UnsupportedSetupError(
            "Sampled filters, permuted probes and the rules 'positive' and 'experts' choose one class per sample, and "
            f"this model's task is {task.name!r}. Use `form='tied'`, `rule='maximum'` and `start='fresh'`."
        )
    if settings.needs_response_matrix and task.num_classes > MAX_CLASSES_FOR_FULL_FILTERS:
        raise UnsupportedSetupError(
            f"These settings cost the square of the number of classes, and allow {MAX_CLASSES_FOR_FULL_FILTERS}, "
            f"but the head has {task.num_classes}. Use `form='tied'` and `rule='maximum'`."
        )
    if settings.start == "fresh":
        return spec
    if not adapter.stops_early:
        raise UnsupportedSetupError("The layers of a sharded model cannot be retrained. Use `start='fresh'`.")
    if spec.is_resized:
        raise UnsupportedSetupError("Only a linear layer can be retrained as the head. Use `start='fresh'`.")
    # The paper's probes retrain the main head, which reads no other branch's features.
    spec = replace(spec, branches=tuple(replace(branch, pooling="none") for branch in spec.branches))
    if settings.depth != "head":
        feature_layer = adapter.first_layer if settings.depth == "all" else settings.depth
        check_layer_name(adapter.model, feature_layer, "depth")
        spec = replace(spec, feature_layer=feature_layer, pooling="whole")
    elif settings.start == "base":
        spec = replace(spec, feature_layer=spec.head)
    Tail(adapter.model, spec)
    return spec


def _select_training_data(context: FitContext) -> tuple[Shard, Tensor, list[Tensor]]:
    """Return the probes' features and labels, and each probe's row indices into them."""
    settings, train = context.settings, context.train
    rows = [train.is_labeled.nonzero()[:, 0]] * settings.versions
    if settings.partition:
        strata = context.task.get_strata(train.labels)
        rows = make_stratified_partitions(strata, settings.versions, make_generator(settings.seed, -1))
    if min(map(len, rows)) == 0:
        raise UnsupportedSetupError(
            f"The training data has too few labeled samples for `versions={settings.versions}` with `partition=True`."
        )
    if not settings.reaugment:
        return train.head_input, train.labels, rows
    store, labels = FeatureStore(context.cache_dir), []
    for index, probe_rows in enumerate(rows):
        augmented = context.extract_augmented(index) if index else train
        store.append(augmented.head_input.gather_rows(probe_rows))
        labels.append(augmented.labels[probe_rows])
    sizes = list(map(len, labels))
    return (
        Shard.from_tensor(store.to_tensor(), context.ranks),
        torch.cat(labels),
        list(torch.arange(sum(sizes)).split(sizes)),
    )


class _PaperTrainer(ProbeTrainer):
    """Adds the paper's probes and filters. Each method returns the named tensors of this rank's probes."""

    def _make_shuffled_batches(self, labels: Tensor, rows: Sequence[Tensor]) -> FilterBatches:
        settings, class_count = self.context.settings, self.context.task.num_classes
        return iterate_filter_batches(
            labels, rows, self.generators, class_count, settings.preparation, settings.batch_size
        )

    def train_fresh_probes(self, projected: ProjectedFeatures) -> dict[str, Tensor]:
        """Train new small networks, and then their filters."""
        settings, features = self.context.settings, projected.features
        if settings.form == "tied" and settings.rule != "experts":
            return self.train_with_filters(projected)
        hidden, output = self.train_networks(self.make_batches(features, self.labels, self.rows, projected.spacing))
        activations = [
            hidden.select_probe(index)(features[rows].T)[0].relu_().T for index, rows in enumerate(self.rows)
        ]
        return name_tensors(hidden=hidden, output=output) | self._train_head_filters(activations, output, output)

    def train_model_copies(self, tail: Tail, features: Tensor) -> dict[str, Tensor]:
        """Train copies of the model's last layers, and then their filters, on the `(samples, ...)` input of `tail`."""
        settings, class_count = self.context.settings, self.context.task.num_classes
        weights = tail.replicate_weights(len(self.indices))
        orders = torch.arange(class_count, device=self.labels.device).expand(len(self.indices), -1)
        if settings.start == "permuted":
            orders = torch.stack([torch.randperm(class_count, generator=each) for each in self.generators]).to(orders)
            self._retrain_on_permuted_classes(tail, weights, features, orders)
        # The filters are initialized from the permuted head, as in the paper. The unfiltered probe's classes are
        # restored to their original order.
        permuted_head = Layer(weights["head.weight"][:, 0], weights["head.bias"][:, 0, :, None])
        output = Layer(*(tensor.take_along_dim(orders[:, :, None], 1) for tensor in permuted_head))
        tensors = name_tensors(output=output, tail=weights)
        if settings.depth != "head":
            return tensors | self._train_deep_filters(tail, weights, features)
        activations = []
        for index, rows in enumerate(self.rows):
            probe_weights = {name: weight[index : index + 1] for name, weight in weights.items()}
            chunks = (features[chunk].to(rows.device, torch.float32) for chunk in rows.cpu().split(ROWS_PER_CHUNK))
            activations.append(torch.cat([tail.compute_hidden(probe_weights, chunk)[0].T for chunk in chunks]))
        return tensors | self._train_head_filters(activations, output, permuted_head)

    def _retrain_on_permuted_classes(
        self, tail: Tail, weights: dict[str, Tensor], features: Tensor, orders: Tensor
    ) -> None:
        settings = self.context.settings
        streams = [
            probes.iterate_shuffled_batches(rows, settings.batch_size, generator)
            for rows, generator in zip(self.rows, self.generators, strict=True)
        ]
        batches = (
            (rows, orders.gather(1, self.labels[rows])[:, None])
            for rows in map(torch.stack, zip(*streams, strict=True))
        )
        steps = self.context.progress(range(self.steps), "Training probes")
        train_copies(tail.run_training_copies, weights, features, batches, settings.lr, steps)

    def _train_deep_filters(self, tail: Tail, start: dict[str, Tensor], features: Tensor) -> dict[str, Tensor]:
        weights = {name: weight.repeat_interleave(self.context.task.num_classes, 1) for name, weight in start.items()}
        batches = self._make_shuffled_batches(self.labels, self.rows)
        steps = self.context.progress(range(self.filter_steps), "Training filters")
        history = train_copies(
            tail.run_training_copies, weights, features, batches, self.context.settings.lr, steps, self.labels
        )
        return name_tensors(filters=weights) | {"history": history}

    def _train_head_filters(self, activations: list[Tensor], output: Layer, start: Layer) -> dict[str, Tensor]:
        """Train the filters and any experts on `activations`, the input of each probe's `output` layer."""
        settings, progress = self.context.settings, self.context.progress
        features, labels = torch.cat(activations), self.labels[torch.cat(list(self.rows))]
        rows = torch.arange(len(labels), device=labels.device).split(list(map(len, activations)))
        activations.clear()
        batches = self.make_batches(features, labels, rows, spacing=0)
        if settings.form == "tied":
            tensors = name_tensors(
                filters=probes.train_tied_filters(
                    batches,
                    nn.Identity(),
                    output,
                    self.filter_steps,
                    progress,
                    self.context.task.calibrator.probe_losses,
                )
            )
        else:
            steps = progress(range(self.filter_steps), "Training filters")
            filters, history = train_head_filters(
                features, labels, start, self._make_shuffled_batches(labels, rows), settings.lr, steps
            )
            tensors = name_tensors(filters=filters) | {"history": history}
        if settings.rule == "experts":
            step_count = probes.get_default_step_count(self.sample_count)
            tensors |= name_tensors(experts=probes.train_experts(batches, output, step_count, progress))
        return tensors


class PaperProbes(Probes):
    """The head's probes under any `start`, `partition`, `reaugment`, `form` and `rule` of the settings."""

    kind = "paper probes"

    settings: FilterSettings
    tail: Tail | None

    @classmethod
    def fit(cls, context: FitContext) -> Sequence[Probes]:
        settings = context.settings
        features, labels, rows = _select_training_data(context)
        trainer = _PaperTrainer.from_rows(context, rows, labels)
        if settings.start == "fresh":
            projected = context.project_features(features, -2) if settings.reaugment else context.projected_head_input
            local_tensors = trainer.train_fresh_probes(projected) if trainer.indices else {}
            return [cls(HEAD_INPUT, context.task, gather_probes(context, local_tensors) | name_projection(projected))]
        all_features = all_gather_shard(features, context.ranks, context.cache_dir)
        tail = Tail(context.model, context.spec).to(context.device)
        local_tensors = trainer.train_model_copies(tail, all_features) if trainer.indices else {}
        return [cls(HEAD_INPUT, context.task, gather_probes(context, local_tensors))]

    def estimate_evidence(self, context: FitContext, has_large_validation_set: bool) -> TrainingEvidence:
        settings = context.settings
        if settings.start == "fresh" and not settings.reaugment:
            return super().estimate_evidence(context, has_large_validation_set)
        # These variants have no cross-validation, and get full weight because the settings request them.
        return TrainingEvidence(supported_fraction=float(not settings.cautious))

    def attach_model(self, model: nn.Module, spec: ModelSpec, settings: FilterSettings) -> None:
        self.settings, self.tail = settings, None if settings.start == "fresh" else Tail(model, spec)

    def _get_tail_input(self, output: ModelOutput) -> Tensor:
        return output.head_input.to(self.get_layer("output").bias.dtype)

    def compute_hidden(self, output: ModelOutput) -> tuple[Tensor | None, Tensor]:
        if self.tail is None:
            return super().compute_hidden(output)
        return None, self.tail.compute_hidden(self.get_group("tail."), self._get_tail_input(output))

    def compute_filter_logits(self, output: ModelOutput, hidden: Tensor) -> Tensor:
        if not self.settings.needs_response_matrix:
            return super().compute_filter_logits(output, hidden)
        return multiple_check(self.compute_scores(output, hidden)).clamp_min(MIN_FILTER_SCORE).log().T[None]

    def compute_scores(self, output: ModelOutput, hidden: Tensor) -> Tensor:
        if not self.settings.needs_response_matrix:
            return super().compute_scores(output, hidden)
        matrix = self.compute_responses(output, hidden)
        if self.settings.rule == "experts":
            logits = self.get_layer("experts")(hidden).permute(2, 0, 1).unflatten(2, matrix.shape[2:])
            return expert_scores(matrix, (logits - logits.mT).sigmoid())
        return maximum_response(matrix) if self.settings.rule == "maximum" else positive_indication(matrix)

    def compute_responses(self, output: ModelOutput, hidden: Tensor) -> Tensor:
        if self.settings.form == "tied":
            return super().compute_responses(output, hidden)
        if self.tail is not None and self.settings.depth != "head":
            logits = self.tail.compute_logits(self.get_group("filters."), self._get_tail_input(output))
            return logits.permute(2, 0, 1, 3).softmax(3)
        return self.get_layer("filters")(hidden).permute(2, 0, 1).unflatten(2, (self.task.num_classes, -1)).softmax(3)
