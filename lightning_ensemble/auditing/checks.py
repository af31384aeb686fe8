"""Runs an audit's label, duplicate and outlier checks on the cached features of a dataset's splits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_ensemble.adapters.spec import HEAD_INPUT
from lightning_ensemble.auditing.duplicates import find_duplicates
from lightning_ensemble.auditing.sample_table import AuditTable
from lightning_ensemble.auditing.splits import Split, SplitName
from lightning_ensemble.functional.feature_space import FeatureSpace
from lightning_ensemble.functional.out_of_fold import FOLDS, Predict, average_predictors
from lightning_ensemble.tasks import Task
from lightning_ensemble.tasks.label_scorers import LabelCheck
from lightning_ensemble.uncertainty.ood import ClassGaussians, fit_gaussians
from lightning_ensemble.utilities.distributed import DistributedContext
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.isolation import enable_float32_gradients

# In robust standard deviations.
_OUTLIER_THRESHOLD = 4.5
_ROWS_PER_CHUNK = 4096
# The interquartile range of the standard normal distribution.
_NORMAL_IQR = 1.349
# The minimum standard deviation of the log distances, so that smaller relative differences are not amplified.
_MIN_STD = 0.03
# A class's median distance is shrunk toward the overall median, with a prior weight of this many samples.
_PRIOR_SAMPLES = 3


@dataclass
class AuditResult:
    """The results of an audit. `is_correct` masks the model's, or else the out-of-fold, correct predictions."""

    task: Task
    tables: dict[SplitName, AuditTable] = field(default_factory=dict)
    is_correct: dict[SplitName, Tensor] = field(default_factory=dict)
    low_signal_splits: list[SplitName] = field(default_factory=list)


def _standardize_distances(distances: Tensor, classes: Tensor) -> Tensor:
    """Return robust z-scores of the log `(samples,)` `distances`, centered per class since rare classes are sparse."""
    log_distances = distances.clamp(1e-6, 1e12).log()
    log_distances -= log_distances.median()
    sorted_values, order = log_distances.sort()
    counts = classes.bincount()
    median_indices = (counts.cumsum(0) - counts + (counts - 1) // 2).clamp_min(0)
    medians = sorted_values[classes[order].argsort(stable=True)][median_indices]
    residuals = log_distances - (medians.clamp_min(0) * counts / (counts + _PRIOR_SAMPLES))[classes]
    lower, upper = (residuals.kthvalue(max(1, round(quantile * len(residuals)))).values for quantile in (0.25, 0.75))
    return residuals / ((upper - lower) / _NORMAL_IQR).clamp_min(_MIN_STD)


def _compute_class_distances(features: Tensor, classes: Tensor) -> Tensor:
    """Return each sample's Mahalanobis distance to the nearest class."""
    chunks = features.split(_ROWS_PER_CHUNK)
    cpu_gaussians = fit_gaussians(zip(chunks, classes.split(_ROWS_PER_CHUNK), strict=True), int(classes.max()) + 1)
    gaussians = ClassGaussians(*(tensor.to(features.device) for tensor in cpu_gaussians))
    return torch.cat([gaussians.compute_squared_distances(chunk)[0].sqrt().cpu() for chunk in chunks])


def _compute_outlier_scores(spaces: Sequence[FeatureSpace], neighbor_distances: Tensor, strata: Tensor) -> Tensor:
    """Return `(samples,)` outlier scores in robust standard deviations.

    A score is the maximum of two z-scores: that of `neighbor_distances`, and that of the distance to the nearest class,
    which also detects clustered OOD samples. Unlabeled samples form one class.
    """
    classes = strata.unique(return_inverse=True)[1]
    layer_distances = torch.stack([_compute_class_distances(space.features, classes) for space in spaces])
    class_scores = _standardize_distances(layer_distances.clamp_min(1e-6).log().mean(0).exp(), classes)
    return class_scores.maximum(_standardize_distances(neighbor_distances, classes))


def _select_duplicate_features(splits: Sequence[Split]) -> Tensor:
    """Return the `(samples, width)` features for duplicate detection: the inner layers, weighted equally.

    The head's input is similar across a whole class, so it is used only if there is no inner layer.
    """
    names = splits[0].inner_layer_names or [HEAD_INPUT]
    # A square root would amplify small differences near zero.
    layers = [
        FeatureSpace.from_splits([split.layers[name] for split in splits], use_sqrt=False).features for name in names
    ]
    if len(layers) == 1:
        return layers[0]
    return torch.cat([features / features.norm(dim=1).median().clamp_min(1e-6) for features in layers], 1)


def _train_predictors(
    check: LabelCheck, spaces: Sequence[FeatureSpace], rows: Mapping[SplitName, Tensor], has_learned_labels: bool
) -> dict[SplitName, list[Predict]]:
    """Train fold networks on each of `spaces`, and return the predictors for each split."""

    def train_networks(trusted: Tensor, is_preliminary: bool) -> dict[SplitName, list[Predict]]:
        networks = [check.train_networks(space, trusted, is_preliminary) for space in spaces]
        predictors = dict.fromkeys(rows, networks)
        if has_learned_labels:
            # The last layer reproduces the training set's label errors. The average of the others is unweighted, since
            # weights fitted to those labels would favor the layer that has memorized the most.
            predictors["train"] = [average_predictors(networks[:-1] or networks)]
        return predictors

    trusted = check.is_labeled
    if check.uses_margins:
        preliminary_predictors = train_networks(trusted, is_preliminary=True)
        margins = torch.cat([check.compute_margins(preliminary_predictors[name], rows[name]) for name in rows])
        trusted = check.select_trusted(torch.arange(len(margins)), margins)
    return train_networks(trusted, is_preliminary=False)


def audit_splits(splits: Mapping[SplitName, Split], has_learned_labels: bool, ranks: DistributedContext) -> AuditResult:
    """Find label issues, duplicates and outliers in `splits`, of which the first is the training set.

    `has_learned_labels` is whether the features come from weights that were trained on the training set's labels.
    """
    split_list = list(splits.values())
    train, task = split_list[0], split_list[0].task
    labels = torch.cat([split.labels for split in split_list])
    if (labeled_count := int(task.is_labeled(labels).sum())) < FOLDS:
        raise UnsupportedSetupError(f"An audit needs at least {FOLDS} labeled samples, but got {labeled_count}.")
    rows = dict(zip(splits, torch.arange(len(labels)).split([len(split.labels) for split in split_list]), strict=True))
    result = AuditResult(task)
    with enable_float32_gradients(ranks.device):
        duplicates = find_duplicates(_select_duplicate_features(split_list), len(train.labels))
        names = [*train.inner_layer_names, HEAD_INPUT]
        spaces = [FeatureSpace.from_splits([split.layers[name] for split in split_list]) for name in names]
        check = task.label_scorer.create_check(labels, duplicates.group, ranks)
        predictors = _train_predictors(check, spaces, rows, has_learned_labels)
        scores = {name: check.score_labels(predictors[name], spaces, rows[name]) for name in splits}
        # Use the suggested labels: under the original ones, a rare class may be mostly mislabeled samples of others.
        strata = task.get_strata(torch.cat([scores[name].columns["suggested"] for name in splits]))
        outlier_scores = _compute_outlier_scores(spaces, duplicates.neighbor_distance, strata)
        columns = {
            "outlier": outlier_scores > _OUTLIER_THRESHOLD,
            "outlier_score": outlier_scores,
            "duplicate_group": duplicates.group,
            "leaked": duplicates.leaked,
            "copy_distance": duplicates.copy_distance,
        }
        for name, split in splits.items():
            split_columns = {column: values[rows[name]] for column, values in columns.items()}
            result.tables[name] = AuditTable(index=split.index, **scores[name].columns, **split_columns)
            if split.is_correct is None:
                result.is_correct[name] = check.compute_margins(predictors[name], rows[name]).cpu() > 0
            else:
                result.is_correct[name] = split.is_correct
            if scores[name].is_low_signal:
                result.low_signal_splits.append(name)
    return result
