"""Comparison of a model's predictions with and without its filters, on the same samples."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_ensemble.adapters.base import ModelAdapter, ModelOutput
from lightning_ensemble.adapters.factory import AdapterOptions, bind_loader, restore_adapter
from lightning_ensemble.adapters.runtime import Runtime
from lightning_ensemble.data.batches import Batch, ReadBatch, copy_containers
from lightning_ensemble.data.sequential import SequentialLoader
from lightning_ensemble.ensemble.classifiers import combine_member_logits, get_classifiers
from lightning_ensemble.features.extraction import map_labeled_batches
from lightning_ensemble.filters.stacked_ensemble import StackedEnsemble
from lightning_ensemble.filters.tta import TTARunner
from lightning_ensemble.metrics.comparison import Comparison
from lightning_ensemble.tasks.criterion import Criterion
from lightning_ensemble.uncertainty.assessment import assess_uncertainty
from lightning_ensemble.uncertainty.decisions import fit_decision_rule
from lightning_ensemble.uncertainty.ood import average_inlier_scores


def _compute_output(adapter: ModelAdapter, batch: Batch, key: int | None) -> ModelOutput:
    return adapter.forward_batch(batch).output


def compare_filters(
    runtime: Runtime,
    fitted: Sequence[StackedEnsemble],
    loader: SequentialLoader,
    read_batch: ReadBatch | None,
    decision: Mapping[str, Any] | None = None,
    classes: Sequence[str] | None = None,
) -> Comparison:
    """Run `runtime.model` once over `loader`, and compare its predictions with and without the filters.

    `fitted` has one entry per classifier in the model. `decision` may hold `optimize`, `min_recall` or `costs`, as in
    `FilterPredictor.predict`. The result's task and conformal results then follow that rule. It may name
    `classes`, which default to the filters' class names.
    """
    model, first = runtime.model, fitted[0]
    task, calibration, cross_fitted = first.spec.task, first.results.calibration, first.results.cross_fitted
    classes = first.results.classes if classes is None else list(classes)
    criterion = Criterion.from_arguments(task.num_classes, classes, **(decision or {}))
    rule_calibration = calibration if criterion is None else fit_decision_rule(calibration, criterion, classes)
    members = []
    for classifier, ensemble in zip(get_classifiers(model), fitted, strict=True):
        adapter = restore_adapter(runtime, classifier, ensemble.spec, allows_unknown_classes=True)
        adapter = bind_loader(runtime, adapter, loader, AdapterOptions(ensemble.spec.head, read_batch))
        members.append((adapter, ensemble.bind_model(classifier, runtime.device)))

    def read_member(adapter: ModelAdapter, ensemble: StackedEnsemble, batch: Batch) -> tuple[Tensor, ...]:
        rerun = partial(_compute_output, adapter)
        tta_runner = TTARunner.from_transforms(batch, rerun, ensemble.transforms, runtime.is_sharded)
        output, labels = adapter.forward_batch(copy_containers(batch))
        if calibration is None:
            logits, inlier_score = ensemble(output, tta_runner), output.logits.new_zeros(len(labels))
        else:
            logits, inlier_score = ensemble.predict_with_inlier_score(output, tta_runner)
        return output.logits, logits, ensemble.compute_probe_probabilities(output).float(), inlier_score, labels

    def read_columns(batch: Batch) -> tuple[Tensor, ...]:
        outputs = [read_member(*member, batch) for member in members]
        base, filtered, probes, inlier_score, labels = zip(*outputs, strict=True)
        probabilities = (combine_member_logits(model, task, logits) for logits in (base, filtered))
        return *probabilities, torch.cat(probes, 1), average_inlier_scores(inlier_score), labels[0]

    (base, filtered, probes, inlier_score, labels), origins = map_labeled_batches(runtime, task, loader, read_columns)
    is_validation_set = False
    if calibration is not None and cross_fitted is not None and cross_fitted.matches_samples(calibration, inlier_score):
        rows = cross_fitted.sample_indices
        origins = origins.select_rows(rows)
        base, probes, inlier_score, labels = base[rows], probes[rows], inlier_score[rows], labels[rows]
        filtered, is_validation_set = cross_fitted.get_probabilities(base, first.merger), True
    base_name = "the ensemble without filters" if len(fitted) > 1 else "the base model"
    comparison = Comparison(
        task, base, filtered, probes, labels, base_name, "Probes", first.class_weights, origins=origins
    )
    comparison.rule_description = None if criterion is None else criterion.describe_rule(classes)
    if rule_calibration is not None:
        comparison.task, comparison.is_cross_fitted = rule_calibration.task, is_validation_set
        comparison.conformal = assess_uncertainty(rule_calibration, filtered, inlier_score, labels, is_validation_set)
    if len(fitted) == 1 and first.is_only_calibrated:
        comparison.kind = "model" if first.is_base_model else "calibrated model"
    return comparison
