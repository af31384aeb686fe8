"""Fitting of a decision rule to a stored calibration, and recalibration of the conformal scores under that rule."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lightning_ensemble.tasks import Task
from lightning_ensemble.tasks.criterion import Criterion
from lightning_ensemble.tasks.decision_fitters import DecisionData
from lightning_ensemble.uncertainty.calibration import Calibration
from lightning_ensemble.utilities.errors import MissingFiltersError, emit_warning

# Class names that mark the positive one of two classes, whatever its frequency.
_POSITIVE_NAMES = frozenset({"1", "1.0", "true", "yes", "y", "positive", "pos", "ja", "wahr", "oui", "vrai", "sí"})
# A class is clearly the rarer of two if it has less than this fraction of the other's samples.
_MAX_RARE_RATIO = 0.8


def infer_positive_class(task: Task, labels: Tensor, classes: Sequence[str] | None) -> int | None:
    """Return which of two named `classes` is the positive one, or None for any other task.

    It is the class with a name such as "yes", or else the clearly rarer class in `labels`, or else class 1.
    """
    if classes is None or len(classes) != 2 or not task.has_exclusive_classes:
        return None
    is_named_positive = [name.casefold() in _POSITIVE_NAMES for name in classes]
    # The "1" among the classes "1" and "2" is only a code.
    if sum(is_named_positive) == 1 and "2" not in classes:
        return is_named_positive.index(True)
    counts = task.count_classes(labels)
    return 0 if counts[0] < _MAX_RARE_RATIO * counts[1] else 1


def fit_decision_rule(
    calibration: Calibration | None, criterion: Criterion, classes: Sequence[str] | None
) -> Calibration:
    """Return the calibration whose task follows `criterion`, and whose conformal scores refer to that rule.

    Args:
        calibration: The filters' calibration under the default rule, or None if they have none.
        criterion: What the rule must achieve.
        classes: The class names, for messages.
    """
    if calibration is None or calibration.samples is None:
        raise MissingFiltersError(
            f"`{next(iter(criterion.to_arguments()))}` needs validation probabilities, and these filters have none: "
            "they were fitted with no validation data, or saved by an earlier release. Fit them again with "
            "`filters.fit(model, train_loader, val_loader)`."
        )
    task, class_count = calibration.task, calibration.task.num_classes
    samples = calibration.samples.expand_classes(class_count)
    positive_class = infer_positive_class(task, calibration.labels, classes)
    data = DecisionData(
        estimates=samples.probabilities,
        labels=samples.labels,
        class_weights=torch.ones(class_count) if samples.class_weights is None else samples.class_weights,
        true_classes=calibration.labels,
        true_probability=calibration.true_probability,
        active_classes=range(class_count) if samples.kept_classes is None else samples.kept_classes.tolist(),
        class_names=classes,
        positive_class=1 if positive_class is None else positive_class,
    )
    if isinstance(criterion.min_recall, float) and classes is not None and positive_class == 0:
        emit_warning(
            f"`min_recall={criterion.min_recall}` applies to class 1, {classes[1]!r}, but {classes[0]!r} looks like "
            f"the positive class. Name the class, as in `min_recall={ {classes[0]: criterion.min_recall} }`."
        )
    task = task.decision_fitter.fit(criterion, data)
    inlier_score = calibration.inlier_score[: len(samples.labels)]
    recalibrated = Calibration.from_probabilities(task, samples.probabilities, samples.labels, inlier_score)
    return replace(recalibrated, samples=None)
