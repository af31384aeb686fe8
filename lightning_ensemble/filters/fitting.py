"""The stages that fit a `StackedEnsemble` to cached features. They run no batch through the model."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_ensemble.adapters.spec import HEAD_INPUT
from lightning_ensemble.features.extraction import check_finite
from lightning_ensemble.features.feature_set import ROWS_PER_CHUNK
from lightning_ensemble.filters.probes import TrainingEvidence, fit_layer_probes
from lightning_ensemble.filters.results import Stage, ValidationScores
from lightning_ensemble.filters.sources import FitContext, LogitSource, fit_custom_sources
from lightning_ensemble.filters.stacked_ensemble import StackedEnsemble
from lightning_ensemble.filters.stacker import (
    BASE_MODEL,
    Stacker,
    fit_stacking_weights,
    fit_supported_scaling,
    fit_temperature,
    select_logits,
    split_weights,
)
from lightning_ensemble.filters.validation import ValidationLogits, ValidationSet
from lightning_ensemble.functional.multilabel import LabelScaling
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.seeding import make_generator

# The prior weights. The probes contribute most of the gain.
_BASE_PRIOR, _PROBES_PRIOR, _FILTERS_PRIOR = 0.35, 0.7, 0.1
# The fraction of the head probes' prior weight that is reassigned to the other sources.
_OTHER_SOURCES_FRACTION = 0.5


def _fit_sources(source_classes: Sequence[type[LogitSource]], context: FitContext) -> list[LogitSource]:
    """Fit `source_classes`, and probes on each inner layer that none of them names as its input."""
    claimed_names = {source_class.layer for source_class in source_classes}
    layers = [layer for layer in context.spec.layers if layer.name not in claimed_names]
    sources: list[LogitSource] = [*fit_layer_probes(context, layers)] if layers else []
    for source_class in source_classes:
        sources += fit_custom_sources(source_class, context)
    if len({HEAD_INPUT, BASE_MODEL, *(source.name for source in sources)}) < len(sources) + 2:
        raise UnsupportedSetupError(f"Expected distinct source names, but got {[each.name for each in sources]}.")
    return sources


@dataclass
class EnsembleFitter:
    """Fits the stacker of `ensembles`, which are on the device and start with the head's probes, and adds sources.

    There is one ensemble, or one for each cross-validation fold. Those share their stacking weights, which are fitted
    on all the folds' out-of-fold logits. Every rank gets the same result.

    Attributes:
        contexts: The training data of each ensemble.
        logits: The logits for the validation rows after the latest stage, if there are any.
    """

    ensembles: Sequence[StackedEnsemble]
    contexts: Sequence[FitContext]
    validation: ValidationSet | None
    logits: ValidationLogits | None = field(default=None, init=False)

    @property
    def ensemble(self) -> StackedEnsemble:
        """The first ensemble, whose `results` the others share."""
        return self.ensembles[0]

    @property
    def context(self) -> FitContext:
        """The first context, whose settings, task and ranks the others share."""
        return self.contexts[0]

    @property
    def is_cross_validated(self) -> bool:
        return len(self.ensembles) > 1

    def fit(self, source_classes: Sequence[type[LogitSource]]) -> None:
        """Stack the head's probes, then the inner layers' probes and `source_classes`, then scale each class."""
        context, validation = self.context, self.validation
        default, prior = context.ranks.gather(self._make_initial_weights())[0]
        self._set_weights(default)
        if validation is not None:
            self._stack_head(validation, default.to(context.device), prior.to(context.device))
        sources_by_fold = [_fit_sources(source_classes, fold_context) for fold_context in self.contexts]
        if sources_by_fold[0]:
            self._stack_sources(sources_by_fold, default, prior)
        if validation is not None and context.settings.blend and context.task.calibrator.has_scaling:
            self._scale_classes(validation)

    def _scale_classes(self, validation: ValidationSet) -> None:
        assert self.logits is not None
        scaling, logits = fit_supported_scaling(self.logits, validation.objective)
        scaling = self.context.ranks.gather(scaling and LabelScaling(*(tensor.cpu() for tensor in scaling)))[0]
        self._set_stacker(Stacker(self.ensemble.stacker.named_weights, scaling))
        self.record_stage("scaling", logits)

    def record_stage(self, stage: Stage, logits: ValidationLogits) -> None:
        """Store `logits`, and their metrics as those of `stage`."""
        scores = self.ensemble.results.validation
        assert self.validation is not None and scores is not None
        self.logits = logits
        scores.stages[stage] = self.context.ranks.gather(self.validation.compute_metrics(logits.out_of_fold))[0]

    @property
    def _column_counts(self) -> dict[str, int]:
        others = {name: len(source.prior_fractions) for name, source in list(self.ensemble.named_sources.items())[1:]}
        return {BASE_MODEL: 1, HEAD_INPUT: self.context.settings.versions + 1, **others}

    def _set_stacker(self, stacker: Stacker) -> None:
        for ensemble in self.ensembles:
            ensemble.stacker = copy.deepcopy(stacker).to(self.context.device)

    def _set_weights(self, weights: Tensor) -> None:
        """Give every rank's stacker the `(columns,)` weights of rank 0."""
        weights = self.context.ranks.gather(weights.cpu())[0]
        check_finite(weights)
        self._set_stacker(Stacker(split_weights(weights, self._column_counts)))

    def _make_initial_weights(self) -> tuple[Tensor, Tensor]:
        """Return the head stage's default and prior weights, which use no validation data.

        The default is interpolated from the base model toward the prior, as far as the training data supports. With
        cross-validation it is the prior, since the pooled rows are enough to show if the base model is better.
        """
        context, train, probe_count = self.context, self.context.train, self.context.settings.versions
        if not context.settings.blend:
            filters_only = torch.eye(probe_count + 2)[-1]
            return filters_only, filters_only
        order = torch.randperm(len(train.logits), generator=make_generator(context.settings.seed, -3))
        inputs = train.map_in_chunks(
            self.ensemble.compute_inputs, train.logit_rows[order[:ROWS_PER_CHUNK]], context.device
        )
        logit_stds = inputs.std(2).mean(0)
        # Rescale the logits of an overconfident base model to match those of the probes.
        base_scale = float((logit_stds[1:-1].mean() / logit_stds[0].clamp_min(1e-6)).clamp(1e-3, 2))
        prior = torch.tensor([_BASE_PRIOR * base_scale, *[_PROBES_PRIOR / probe_count] * probe_count, _FILTERS_PRIOR])
        evidence = TrainingEvidence(supported_fraction=1.0)
        if not self.is_cross_validated:
            is_large = self.validation is not None and self.validation.is_large
            evidence = self.ensemble.head.estimate_evidence(context, is_large)
        prior = context.task.calibrator.normalize_prior(prior) * evidence.inverse_temperature
        check_finite(prior)
        return torch.eye(len(prior))[0].lerp(prior, evidence.supported_fraction), prior

    def _compute_inputs(self, validation: ValidationSet) -> Tensor:
        functions = [ensemble.compute_inputs for ensemble in self.ensembles]
        return validation.map_samples(functions, validation.rows, self.context.device)

    def _stack_head(self, validation: ValidationSet, default: Tensor, prior: Tensor) -> None:
        inputs, objective, task = self._compute_inputs(validation), validation.objective, self.context.task
        if self.context.settings.blend:
            weights, logits = fit_stacking_weights(inputs, objective, default, prior)
            self._set_weights(weights)
        else:
            logits = ValidationLogits(*[objective.combine_logits(inputs, default)] * 2)
        probe_logits = validation.add_output_offset(inputs[:, 1:-1])
        if objective.masked is not None:
            probe_logits = probe_logits.masked_fill(objective.masked[:, None], -torch.inf)
        by_count = task.metrics.compute_ensemble_metrics(task.to_probabilities(probe_logits), objective.labels)
        accuracies = [float(by_count[f"accuracy_at_{count}"]) for count in range(1, probe_logits.shape[1] + 1)]
        base_metrics = validation.compute_metrics(objective.combine_logits(inputs[:, :1], inputs.new_ones(1)))
        self.ensemble.results.validation = self.context.ranks.gather(ValidationScores(base_metrics, {}, accuracies))[0]
        self.record_stage("head", logits)

    def _stack_sources(
        self, sources_by_fold: Sequence[Sequence[LogitSource]], head_default: Tensor, head_prior: Tensor
    ) -> None:
        """Add the sources, and keep those that improve on the head stage. With little data or folds, keep all."""
        for ensemble, context, sources in zip(self.ensembles, self.contexts, sources_by_fold, strict=True):
            for source in sources:
                source.attach_model(context.model, context.spec, context.settings)
                ensemble.sources.append(source.to(context.device))
        context, validation = self.context, self.validation
        source_weight = _OTHER_SOURCES_FRACTION * float(head_prior[1:].sum()) / len(sources)
        fractions = torch.tensor([fraction for source in sources for fraction in source.prior_fractions])
        prior = torch.cat([head_prior[:1], head_prior[1:] * (1 - _OTHER_SOURCES_FRACTION), source_weight * fractions])
        if not self.is_cross_validated and (validation is None or not validation.is_large):
            # Too few rows can correct the temperature, so sources with large fractions must not raise the total.
            prior *= head_prior.sum() / prior.sum()
        if validation is None or self.logits is None:
            self._set_weights(prior)
            return
        inputs, objective, prior = self._compute_inputs(validation), validation.objective, prior.to(context.device)
        logits: ValidationLogits | None
        if validation.is_large and not self.is_cross_validated:
            default = F.pad(head_default, (0, len(fractions))).to(context.device)
            groups = [slice(*bounds) for bounds in pairwise(accumulate(self._column_counts.values()))]
            weights, logits = fit_stacking_weights(inputs, objective, default, prior, groups)
            logits = select_logits(logits, self.logits, objective)
        else:
            # On little data, the prior is safer than a selection among the sources.
            prior = fit_temperature(prior, inputs, objective) if self.is_cross_validated else prior
            weights, logits = fit_stacking_weights(inputs, objective, prior, prior)
        is_used = logits is not None and bool(weights[len(head_prior) :].any())
        if context.ranks.gather(is_used)[0]:
            self._set_weights(weights)
            self.record_stage("sources", logits or self.logits)
        self._remove_unused_sources()

    def _remove_unused_sources(self) -> None:
        used_names = self.ensemble.stacker.source_names
        if unused_names := [name for name in list(self.ensemble.named_sources)[1:] if name not in used_names]:
            names = ", ".join(map(repr, unused_names))
            message = f"These sources did not help, and cost nothing at prediction: {names}."
            self.ensemble.results.messages.append(message)
        for ensemble in self.ensembles:
            sources = [source for name, source in ensemble.named_sources.items() if name not in unused_names]
            ensemble.sources = torch.nn.ModuleList(sources)
            unused_layers = set(unused_names) - {source.layer for source in sources}
            used_layers = tuple(layer for layer in ensemble.spec.layers if layer.name not in unused_layers)
            ensemble.spec = replace(ensemble.spec, layers=used_layers)
