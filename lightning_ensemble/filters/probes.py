"""The default logit source: small networks on one layer's projected features, each with one tied filter per class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
from torch import Tensor

from lightning_ensemble.adapters.base import ModelOutput
from lightning_ensemble.adapters.pooling import LayerSpec
from lightning_ensemble.adapters.spec import HEAD_INPUT
from lightning_ensemble.filters.sources import FitContext, LogitSource, ProjectedFeatures, SourceOutput
from lightning_ensemble.functional import out_of_fold, probes
from lightning_ensemble.functional.filters import make_tied_response_matrix
from lightning_ensemble.functional.probes import Layer, NoisyBatches, get_default_step_count
from lightning_ensemble.functional.projection import compute_safe_sqrt, project_shard
from lightning_ensemble.functional.stacking import estimate_supported_fraction, fit_weights, scale_to_effective_size
from lightning_ensemble.tasks import Task
from lightning_ensemble.utilities.seeding import make_generator

# The probes' noise levels, in units of the sample spacing. The stacking weights select the level that suits the data.
_NOISE_LEVELS = (0.8, 0.55, 1.05, 0.35)
# Pooled feature maps and sequences are harder to classify than the head's input. Three times the default step count
# added 0.4 percentage points to a ResNet-9. On a large dataset, the default four epochs suffice.
_POOLED_STEP_FACTOR, _MAX_POOLED_STEPS = 3, 2000
# Enough samples to detect a gain of one percentage point, at a bounded cost.
_MAX_CROSS_VALIDATED_SAMPLES = 16_384
# In standard errors. Stricter than for validation data, since the features may have been fitted to these labels.
_TRAINING_CRITICAL_VALUE = 2.0


class TrainingEvidence(NamedTuple):
    """The probes' inverse temperature, and the shrinkage weight that their training data alone supports."""

    inverse_temperature: float = 1.0
    supported_fraction: float = 0.0


def name_tensors(**groups: Layer | Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors of each group under the keys `GROUP.NAME`."""
    return {
        f"{group}.{name}": tensor
        for group, tensors in groups.items()
        for name, tensor in (tensors._asdict() if isinstance(tensors, Layer) else tensors).items()
    }


@dataclass
class ProbeTrainer:
    """Trains this rank's probes, which have the given `indices`, each on its own `rows` of `labels`."""

    context: FitContext
    indices: Sequence[int]
    rows: Sequence[Tensor]
    labels: Tensor
    sample_count: int
    steps: int
    seed: int
    generators: list[torch.Generator] = field(init=False)

    def __post_init__(self) -> None:
        self.generators = [make_generator(self.seed, index) for index in self.indices]

    @classmethod
    def from_rows(cls, context: FitContext, rows: Sequence[Tensor], labels: Tensor) -> Self:
        """Create the trainer of the head's probes. `rows` has an entry for each probe of every rank."""
        settings, indices = context.settings, context.ranks.select_local_items(range(len(rows)))
        local_rows = [rows[index].to(context.device) for index in indices]
        steps = settings.steps or get_default_step_count(len(rows[0]))
        return cls(context, indices, local_rows, labels.to(context.device), len(rows[0]), steps, settings.seed)

    @property
    def filter_steps(self) -> int:
        return self.context.settings.filter_steps or max(1, self.steps // 6)

    def make_batches(self, inputs: Tensor, labels: Tensor, rows: Sequence[Tensor], spacing: float) -> NoisyBatches:
        """Return each probe's batches, with its noise level in units of `spacing`."""
        noise_levels = [spacing * _NOISE_LEVELS[index % len(_NOISE_LEVELS)] for index in self.indices]
        batch_size = min(probes.BATCH_SIZE, self.sample_count)
        return NoisyBatches(inputs, labels, rows, noise_levels, self.generators, batch_size)

    def train_networks(self, batches: NoisyBatches) -> tuple[Layer, Layer]:
        """Return the hidden and the output layer of each probe."""
        context, task = self.context, self.context.task
        # Class weights are added to the logits later, which is correct only if these include the true class prior.
        prior = task.calibrator.compute_prior_logits(self.labels, is_weighted=context.class_weights is not None)
        return probes.train_probes(
            batches,
            task.num_classes,
            context.settings.width,
            self.steps,
            context.progress,
            task.calibrator.probe_losses,
            prior,
        )

    def train_with_filters(self, projected: ProjectedFeatures) -> dict[str, Tensor]:
        """Train the probes and then their tied filters, on the features with added noise."""
        batches = self.make_batches(projected.features, self.labels, self.rows, projected.spacing)
        hidden, output = self.train_networks(batches)
        filters = probes.train_tied_filters(
            batches,
            lambda inputs: hidden(inputs).relu_(),
            output,
            self.filter_steps,
            self.context.progress,
            self.context.task.calibrator.probe_losses,
        )
        return name_tensors(hidden=hidden, output=output, filters=filters)


def gather_probes(context: FitContext, local: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Concatenate every rank's `(probes, ...)` tensors on the CPU. `local` is empty on a rank that has no probe."""
    # Each tensor gets its own storage, which alone is sent.
    by_rank = list(filter(None, context.ranks.gather({key: tensor.cpu().clone() for key, tensor in local.items()})))
    return {key: torch.cat([tensors[key] for tensors in by_rank]) for key in by_rank[0]}


def name_projection(projected: ProjectedFeatures) -> dict[str, Tensor]:
    """Return the tensors of the projection on the CPU, under their stored keys."""
    keys = ("rooted", "centre", "scale", "basis")
    return {f"projection.{key}": tensor.cpu() for key, tensor in zip(keys, projected.projection, strict=True)}


class Probes(LogitSource):
    """The probes on the captured layer `name`. The columns are each probe's logits, and then the filters' mean."""

    kind = "probes"
    has_filters = True

    def __init__(self, name: str, task: Task, tensors: Mapping[str, Tensor]) -> None:
        super().__init__(name, task, tensors)
        if "projection.basis" in tensors:
            # Each step of the projection costs as much as a layer, so they are fused or skipped.
            rooted, center, scale, basis = self.get_group("projection.").values()
            self._roots_any, self._roots_all = bool(rooted.any()), bool(rooted.all())
            self._has_basis = basis.numel() > 0
            self.register_buffer("shift", -center * scale, persistent=False)

    @classmethod
    def fit(cls, context: FitContext) -> Sequence["Probes"]:
        """Return the probes on the head's features."""
        train, projected = context.train, context.projected_head_input
        rows = [train.is_labeled.nonzero()[:, 0]] * context.settings.versions
        trainer = ProbeTrainer.from_rows(context, rows, train.labels)
        tensors = gather_probes(context, trainer.train_with_filters(projected) if trainer.indices else {})
        return [cls(HEAD_INPUT, context.task, tensors | name_projection(projected))]

    def estimate_evidence(self, context: FitContext, has_large_validation_set: bool) -> TrainingEvidence:
        """Cross-validate on the training set, as a substitute for a missing or small validation set.

        The probes' out-of-fold accuracy must exceed the base model's accuracy on its own training samples.
        """
        settings, task, train, device = context.settings, context.task, context.train, context.device
        if has_large_validation_set or settings.cautious or not task.has_exclusive_classes:
            return TrainingEvidence()
        _, features, spacing = context.projected_head_input
        rows = train.shuffle_labeled_rows(make_generator(settings.seed, -6))[:_MAX_CROSS_VALIDATED_SAMPLES]
        # A duplicated sample would leak from one fold into another.
        rows = rows[context.ranks.gather(out_of_fold.find_distinct_rows(features[rows.to(device)]))[0]]
        base_errors = (~train.is_correct[rows]).float().to(device)
        can_show_gain = base_errors.sum() > _TRAINING_CRITICAL_VALUE**2
        # Explicitly requested layers need the fitted temperature even if no gain can be shown.
        if len(rows) < out_of_fold.FOLDS or not (can_show_gain or context.spec.layers):
            return TrainingEvidence()
        labels, steps = train.labels[rows].to(device), settings.steps or get_default_step_count(len(rows))
        training = out_of_fold.FoldTraining(
            settings.width, steps, spacing * _NOISE_LEVELS[0], task.calibrator.probe_losses
        )
        networks = out_of_fold.train_fold_networks(
            features[rows.to(device)], labels, labels >= 0, task.num_classes, training, context.ranks
        )
        all_rows = torch.arange(len(labels), device=device)
        classes, logits = out_of_fold.compute_held_out_logits([networks.predict_logits], all_rows, labels)
        # Column 0 is each sample's label.
        labels, sample_weights = torch.zeros_like(labels), logits.new_ones(len(logits))
        if context.class_weights is not None:
            weights = context.class_weights.to(device)[classes]
            logits, sample_weights = logits + weights.log(), scale_to_effective_size(weights[:, 0])
        inverse_temperature = float(fit_weights(logits[:, None], labels, logits.new_ones(1), sample_weights))
        gains = (base_errors - (logits.argmax(1) != labels).float()) * sample_weights
        return TrainingEvidence(
            min(1.0, inverse_temperature), estimate_supported_fraction(gains, _TRAINING_CRITICAL_VALUE)
        )

    @property
    def prior_fractions(self) -> tuple[float, ...]:
        return 0.7, 0.3

    def get_layer(self, group: str) -> Layer:
        return Layer(*self.get_tensors(f"{group}.weight", f"{group}.bias"))

    def project_features(self, features: Tensor) -> Tensor:
        """Map the layer's `(batch, features)` to the probes' `(batch, rank)` input."""
        rooted, scale, basis = self.get_tensors("projection.rooted", "projection.scale", "projection.basis")
        features = features if features.dtype == scale.dtype else features.to(scale.dtype)
        if self._roots_all:
            features = compute_safe_sqrt(features)
        elif self._roots_any:
            features = torch.lerp(features, compute_safe_sqrt(features), rooted)
        scaled = torch.addcmul(self.shift, features, scale)  # type: ignore[arg-type]
        return scaled @ basis if self._has_basis else scaled

    def compute_hidden(self, output: ModelOutput) -> tuple[Tensor | None, Tensor]:
        """Return any projected features, and the probes' `(probes, width, batch)` hidden activations."""
        projected = self.project_features(output.layers[self.name])
        return projected, self.get_layer("hidden")(projected.T).relu_()

    def forward(self, output: ModelOutput) -> SourceOutput:
        projected, hidden = self.compute_hidden(output)
        logits = torch.cat([self.get_layer("output")(hidden), self.compute_filter_logits(output, hidden)])
        return SourceOutput(logits.permute(2, 0, 1), projected)

    def compute_filter_logits(self, output: ModelOutput, hidden: Tensor) -> Tensor:
        """Return the filters' `(1, classes, batch)` logits, aggregated over the probes."""
        return self.task.average_filters(self.get_layer("filters")(hidden))

    def compute_scores(self, output: ModelOutput, hidden: Tensor) -> Tensor:
        """Return each probe's `(batch, probes, classes)` scores under the decision rule."""
        return self.get_layer("filters")(hidden).permute(2, 0, 1).sigmoid()

    def compute_responses(self, output: ModelOutput, hidden: Tensor) -> Tensor:
        """Return each filter's softmax, `(batch, probes, filters, classes)`."""
        return make_tied_response_matrix(Probes.compute_scores(self, output, hidden))


def _get_layer_step_count(layer: LayerSpec, sample_count: int) -> int:
    steps = get_default_step_count(sample_count)
    return steps if layer.kind == "flat" else max(steps, min(_POOLED_STEP_FACTOR * steps, _MAX_POOLED_STEPS))


def fit_layer_probes(context: FitContext, layers: Sequence[LayerSpec]) -> list[Probes]:
    """Return one probe for each of `layers`, trained on all extractions. The layers are divided among the ranks."""
    settings = context.settings
    local_indices, projections = context.ranks.select_local_items(range(len(layers))), {}
    for index, layer in enumerate(layers):
        # Each rank holds a shard of every layer's rows, so all ranks must take part in the projection.
        first, *others = (features.layers[layer.name] for features in context.extractions)
        projected = context.project_features(first, -10 - index)
        if other_features := [project_shard(projected.projection, shard) for shard in others]:
            projected = projected._replace(features=torch.cat([projected.features, *other_features]))
        if index in local_indices:
            projections[index] = projected
    labels = torch.cat([features.labels for features in context.extractions]).to(context.device)
    rows, local_tensors = context.task.is_labeled(labels).nonzero()[:, 0], {}
    for index in local_indices:
        steps = settings.steps or _get_layer_step_count(layers[index], len(rows))
        seed = make_generator(settings.seed, -20 - index).initial_seed() % 2**31
        projected = projections.pop(index)
        tensors = ProbeTrainer(context, [0], [rows], labels, len(rows), steps, seed).train_with_filters(projected)
        tensors |= name_projection(projected)
        local_tensors[layers[index].name] = {key: tensor.cpu().clone() for key, tensor in tensors.items()}
    by_rank = context.ranks.gather(local_tensors)
    return [Probes(name, context.task, tensors) for by_layer in by_rank for name, tensors in by_layer.items()]
