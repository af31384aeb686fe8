"""The last stage of a fit: the OOD scorer of each classifier, and the conformal calibration of their combination."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_ensemble.adapters.base import ModelOutput
from lightning_ensemble.ensemble.classifiers import combine_member_logits
from lightning_ensemble.features.feature_set import ROWS_PER_CHUNK, FeatureSet
from lightning_ensemble.filters.probes import Probes
from lightning_ensemble.filters.results import CrossFittedResults
from lightning_ensemble.filters.stacked_ensemble import StackedEnsemble
from lightning_ensemble.filters.stacker import BASE_MODEL, Stacker
from lightning_ensemble.filters.validation import ValidationLogits, ValidationObjective, ValidationSet
from lightning_ensemble.functional.labels import rank_in_class
from lightning_ensemble.metrics.comparison import compute_paired_metrics
from lightning_ensemble.uncertainty.calibration import MAX_SAMPLES, Calibration
from lightning_ensemble.uncertainty.ood import (
    ClassGaussians,
    OODScorer,
    SignalName,
    average_inlier_scores,
    fit_gaussians,
    fit_scales,
)
from lightning_ensemble.utilities.distributed import DistributedContext
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.seeding import make_generator

# The training sample budget of the class Gaussians, divided equally among the classes, and the minimum per class.
_MAX_GAUSSIAN_SAMPLES, _MIN_SAMPLES_PER_CLASS = 16_384, 32


class ValidationOutputs(NamedTuple):
    """The outputs of one classifier's filters for the validation rows, on the CPU.

    Attributes:
        logits: `(3, rows, classes)` in-sample, out-of-fold and base model logits.
        inlier_score: `(rows,)`.
        sample_indices: `(rows,)` indices into the `sample_count` labeled validation samples.
        objective: The rows' labels and sample weights.
    """

    logits: Tensor
    inlier_score: Tensor
    sample_indices: Tensor
    sample_count: int
    objective: ValidationObjective


def _fit_class_gaussians(ensemble: StackedEnsemble, train: FeatureSet) -> dict[str, ClassGaussians]:
    """Fit class-conditional Gaussians to the projected features of each layer that has a projection."""
    rows = train.shuffle_labeled_rows(make_generator(ensemble.settings.seed, -5))
    strata = train.task.get_strata(train.labels)
    quota = max(_MAX_GAUSSIAN_SAMPLES // len(strata[rows].unique()), _MIN_SAMPLES_PER_CLASS)
    chunks, gaussians = rows[rank_in_class(strata[rows]) < quota].split(ROWS_PER_CHUNK), {}
    for name, source in ensemble.named_sources.items():
        if isinstance(source, Probes) and source.get_group("projection."):
            features = (
                source.project_features(train.layers[name].gather_rows(chunk).to(ensemble.device)) for chunk in chunks
            )
            labeled_chunks = zip(features, (strata[chunk] for chunk in chunks), strict=True)
            gaussians[name] = fit_gaussians(labeled_chunks, int(strata.max()) + 1)
    return gaussians


def fit_ood_scorer(
    ensembles: Sequence[StackedEnsemble],
    train_sets: Sequence[FeatureSet],
    validation: ValidationSet,
    ranks: DistributedContext,
) -> Tensor:
    """Give each fold's ensemble its OOD scorer, and return the inlier scores of the calibration rows.

    The folds share the scales of the signals. Every rank must call this function.
    """
    device, names = ensembles[0].device, list[SignalName]()

    def stack_signals(ensemble: StackedEnsemble, scorer: OODScorer, output: ModelOutput) -> Tensor:
        signals = scorer.compute_signals(ensemble.build_ood_inputs(output))
        names[:] = signals
        return torch.stack(list(signals.values()), 1)

    gaussians = list(map(_fit_class_gaussians, ensembles, train_sets))
    scorers = [OODScorer(fold_gaussians, {}).to(device) for fold_gaussians in gaussians]
    functions = [partial(stack_signals, *pair) for pair in zip(ensembles, scorers, strict=True)]
    columns = validation.map_samples(functions, validation.sample_indices[:MAX_SAMPLES], device).cpu()
    signals = dict(zip(names, columns.T.contiguous(), strict=True))
    gaussians, scales = ranks.gather((gaussians, fit_scales(signals)))[0]
    for ensemble, fold_gaussians in zip(ensembles, gaussians, strict=True):
        ensemble.ood_scorer = scorer = OODScorer(fold_gaussians, scales).to(device)
    return scorer.combine_signals(signals)


def collect_outputs(
    ensembles: Sequence[StackedEnsemble], validation: ValidationSet, logits: ValidationLogits, inlier_score: Tensor
) -> ValidationOutputs:
    """Return the outputs to calibrate on, given each fold's ensemble. Every rank must call this function."""
    features, task = validation.features, ensembles[0].task
    indices, is_fittable = validation.sample_indices[:MAX_SAMPLES], validation.is_fittable[:MAX_SAMPLES]
    all_logits = task.to_logits(features.logits[indices]).float().repeat(3, 1, 1)
    stacked_logits = torch.stack(logits)[:, : int(is_fittable.sum())]
    all_logits[:2, is_fittable] = validation.add_output_offset(stacked_logits).to(all_logits)
    # A sample whose true class is masked is excluded from stacking, but counts against the conformal guarantees.
    if not is_fittable.all():
        masked_logits = validation.map_samples(ensembles, indices[~is_fittable], ensembles[0].device)
        all_logits[:2, ~is_fittable] = masked_logits.to(all_logits)
    weights = torch.zeros(len(indices)).masked_scatter(is_fittable, validation.objective.sample_weights.cpu().float())
    objective = ValidationObjective(task, features.labels[indices], weights, None, validation.objective.absent_weight)
    labeled_counts = features.is_labeled.cumsum(0)
    return ValidationOutputs(all_logits, inlier_score, labeled_counts[indices] - 1, int(labeled_counts[-1]), objective)


def _combine_outputs(
    model: nn.Module, outputs: Sequence[ValidationOutputs], device: torch.device
) -> tuple[list[Tensor], ValidationObjective]:
    """Return the in-sample, out-of-fold and base probabilities of `model` on the CPU, and their objective."""
    # A member with more layers uses fewer rows, but all members sample the rows in the same order.
    row_count = min(len(output.inlier_score) for output in outputs)
    objective = outputs[0].objective.select_rows(torch.arange(len(outputs[0].inlier_score)) < row_count)
    if not all(torch.equal(output.objective.labels[:row_count], objective.labels) for output in outputs):
        raise UnsupportedSetupError("The validation data comes in another order each time.")
    by_estimate = ([output.logits[estimate, :row_count].to(device) for output in outputs] for estimate in range(3))
    return [combine_member_logits(model, objective.task, logits).cpu() for logits in by_estimate], objective


def _is_combination_improved(
    model: nn.Module, ensemble: StackedEnsemble, outputs: Sequence[ValidationOutputs], device: torch.device
) -> bool:
    """Return whether the combined out-of-fold predictions are significantly better than the unfiltered Ensemble's.

    Averaging lowers confidence, so the combination of individually calibrated members can be underconfident.
    """
    (_, out_of_fold, base), objective = _combine_outputs(model, outputs, device)
    offset = 0.0 if ensemble.output_offset is None else ensemble.output_offset
    return objective.estimate_fraction(*(objective.task.invert_link(each) - offset for each in (out_of_fold, base))) > 0


def _revert_to_base(ensemble: StackedEnsemble, outputs: ValidationOutputs) -> ValidationOutputs:
    """Make `ensemble` reproduce its member's predictions, and return their outputs. OOD scoring is unchanged."""
    results = ensemble.results
    assert results.validation is not None
    ensemble.stacker, ensemble.tta = Stacker({BASE_MODEL: torch.ones(1, dtype=torch.float32)}), None
    results.validation.stages = {"head": results.validation.base}
    results.messages = [
        "The members' filters did not clearly improve their combined prediction, so they have no weight."
    ]
    return outputs._replace(logits=outputs.logits[2:].expand(3, -1, -1))


def calibrate_ensembles(
    model: nn.Module,
    ensembles: Sequence[StackedEnsemble],
    outputs: Sequence[ValidationOutputs],
    ranks: DistributedContext,
) -> None:
    """Calibrate `model` on `outputs`, and store the result in its classifiers' `ensembles` on the CPU.

    `outputs` has an entry for each classifier, or one for all the folds of a cross-validation.
    """
    first = ensembles[0]
    if len(outputs) > 1 and first.settings.blend:
        is_improved = ranks.gather(_is_combination_improved(model, first, outputs, ranks.device))[0]
        outputs = outputs if is_improved else list(map(_revert_to_base, ensembles, outputs))
    (in_sample, out_of_fold, base), objective = _combine_outputs(model, outputs, ranks.device)
    labels, task = objective.labels, objective.task.calibrator.fit_thresholds(in_sample, base, first.class_weights)
    inlier_score = average_inlier_scores([output.inlier_score[: len(labels)] for output in outputs])
    estimates = torch.stack([in_sample, out_of_fold])
    calibration = Calibration.from_probabilities(task, estimates, labels, inlier_score, first.class_weights)
    if (merger := first.merger) is not None:
        calibration = calibration.restore_absent_classes(first.spec.task, merger.kept.cpu())
    metrics = compute_paired_metrics(task, base, out_of_fold, labels)
    assert calibration.samples is not None
    # A file stores this view of the calibration's probabilities at no extra cost.
    probabilities = calibration.samples.probabilities[-1]
    indices = outputs[0].sample_indices[: len(probabilities)].clone()
    cross_fitted = CrossFittedResults(metrics, outputs[0].sample_count, indices, probabilities)
    calibration, cross_fitted = ranks.gather((calibration, cross_fitted))[0]
    for ensemble in ensembles:
        ensemble.results.calibration, ensemble.results.cross_fitted = calibration, cross_fitted
