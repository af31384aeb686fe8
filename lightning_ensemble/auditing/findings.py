"""Selection of a report's content: the lowest-scoring samples, confused classes, duplicates, outliers and errors."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_ensemble.auditing.checks import AuditResult
from lightning_ensemble.auditing.display import SamplePreview, SampleViewer
from lightning_ensemble.auditing.sample_table import LabelTable
from lightning_ensemble.auditing.splits import SplitName
from lightning_ensemble.metrics.comparison import Comparison
from lightning_ensemble.tasks import Task
from lightning_ensemble.utilities.text import format_labels

# The maximum number of each kind of finding in a report. The tables are not truncated.
_MAX_SUSPECTS, _MAX_NON_SUSPECTS, _MAX_CONFUSIONS, _MAX_OUTLIERS, _MAX_GROUPS = 48, 12, 10, 24, 24
_MAX_ERRORS = 12

SPLIT_TITLES: dict[SplitName, str] = {"train": "training", "val": "validation", "test": "test"}


def describe_low_signal_splits(splits: Sequence[SplitName]) -> list[str]:
    """Return a warning if there are low-signal `splits`, whose labels can be ranked but mostly not flagged."""
    if not splits:
        return []
    titles = " and ".join(SPLIT_TITLES[name] for name in splits)
    return [
        f"The held-out predictions for the {titles} samples are too weak to tell a wrong label from a hard sample, so "
        "few or none are called suspects. A low score still marks where to look first."
    ]


class DisplayedSample(NamedTuple):
    """A sample with its class names. `score` is its label score, its outlier score or an error's confidence."""

    split: str
    preview: SamplePreview
    label: str
    suggested: str
    score: float

    @property
    def is_suspect(self) -> bool:
        return self.suggested != self.label


class ErrorFindings(NamedTuple):
    """The number of incorrect predictions, and the most confident ones. `suggested` is the prediction."""

    error_count: int
    samples: list[DisplayedSample]


def _format_label_names(labels: Tensor, classes: Sequence[str] | None) -> list[str]:
    return [name or "none" for name in format_labels(labels, classes)]


def collect_confident_errors(comparison: Comparison, classes: Sequence[str] | None) -> ErrorFindings | None:
    """Return the ensemble's most confident errors, or None if there is none or the samples cannot be identified."""
    task, labels, origins = comparison.task, comparison.labels, comparison.origins
    if origins is None or (confidence := task.metrics.compute_error_confidence(comparison.ensemble, labels)) is None:
        return None
    predictions, viewer = task.predict_labels(comparison.ensemble), SampleViewer(origins.loader, origins.owners)
    error_rows = task.is_incorrect(predictions, labels).nonzero()[:, 0]
    if not len(error_rows) or not viewer.has_ordered_batches():
        return None
    rows = error_rows[confidence[error_rows].argsort(descending=True, stable=True)[:_MAX_ERRORS]]
    columns = (
        map(viewer.load_preview, origins.indices[rows].tolist()),
        _format_label_names(labels[rows], classes),
        _format_label_names(predictions[rows], classes),
        confidence[rows].tolist(),
    )
    split = SPLIT_TITLES["val" if comparison.is_cross_fitted else "test"]
    return ErrorFindings(len(error_rows), [DisplayedSample(split, *values) for values in zip(*columns, strict=True)])


class LabelFindings(NamedTuple):
    """A report's content about one split's labels: its table, the lowest-scoring samples, and counted confusions."""

    split: str
    samples: LabelTable
    suspects: list[DisplayedSample]
    non_suspects: list[DisplayedSample]
    confusions: list[tuple[str, str, int]]


class SplitDisplay(NamedTuple):
    """One split's table, with the `viewer` and class names that are needed to display its rows."""

    split: SplitName
    table: LabelTable
    viewer: SampleViewer
    classes: Sequence[str] | None

    def _get_names(self, labels: Tensor) -> list[str]:
        return _format_label_names(labels, self.classes)

    def load_sample(self, row: int, score: float | None = None) -> DisplayedSample:
        """Return the sample in `row` of the table. A nonzero `score` replaces its label score."""
        table = self.table
        label, suggested = self._get_names(torch.stack([table.label[row], table.suggested[row]]))
        preview = self.viewer.load_preview(int(table.index[row]))
        return DisplayedSample(SPLIT_TITLES[self.split], preview, label, suggested, score or float(table.score[row]))

    def collect_findings(self, task: Task) -> LabelFindings:
        table = self.table
        order = table.score.argsort(stable=True)
        non_suspect_rows = order[(~table.suspect & task.is_labeled(table.label))[order]][:_MAX_NON_SUSPECTS]
        suspect_columns = {name: values[table.suspect] for name, values in vars(table).items()}
        confusions = Counter(task.label_scorer.list_confusions(suspect_columns, self._get_names))
        return LabelFindings(
            SPLIT_TITLES[self.split],
            table,
            list(map(self.load_sample, table.most_suspect(_MAX_SUSPECTS))),
            list(map(self.load_sample, non_suspect_rows.tolist())),
            [(*pair, count) for pair, count in confusions.most_common(_MAX_CONFUSIONS)],
        )


class SplitCounts(NamedTuple):
    """One split's counts and accuracies. An accuracy over no samples is NaN."""

    split: str
    samples: int
    suspects: int
    outliers: int
    duplicates: int
    leaked: int
    accuracy: float
    accuracy_unleaked: float


def count_findings(result: AuditResult) -> list[SplitCounts]:
    rows = []
    for name, table in result.tables.items():
        is_correct, is_labeled = result.is_correct[name].float(), result.task.is_labeled(table.label)
        counts = [int(mask.sum()) for mask in (table.suspect, table.outlier, table.duplicate_group >= 0, table.leaked)]
        accuracies = [float(is_correct[mask].mean()) for mask in (is_labeled, is_labeled & ~table.leaked)]
        rows.append(SplitCounts._make([SPLIT_TITLES[name], len(table), *counts, *accuracies]))
    return rows


class DuplicateGroup(NamedTuple):
    """A duplicate group: the displayed samples, its size, and whether it is leaked or has conflicting labels."""

    samples: list[DisplayedSample]
    size: int
    is_leak: bool
    has_mixed_labels: bool


def _select_duplicate_groups(result: AuditResult, displays: Mapping[SplitName, SplitDisplay]) -> list[DuplicateGroup]:
    """Return up to `_MAX_GROUPS` duplicate groups: leaked first, then with conflicting labels, each by distance."""
    members, labels, distances, leaks = defaultdict(list), defaultdict(set), defaultdict(list), set()
    for name, table in result.tables.items():
        rows = (table.duplicate_group >= 0).nonzero()[:, 0]
        columns = (column.tolist() for column in (rows, table.duplicate_group[rows], table.copy_distance[rows]))
        for label, row, group, distance in zip(format_labels(table.label[rows], None), *columns, strict=True):
            members[group].append((name, row))
            labels[group].add(label)
            distances[group].append(distance)
        leaks.update(table.duplicate_group[table.leaked].tolist())
    order = sorted(members, key=lambda key: (key not in leaks, len(labels[key]) == 1, min(distances[key]), key))
    groups = []
    for group in order[:_MAX_GROUPS]:
        # Display the first two and the last two, which come from different splits if the group spans several.
        samples = [displays[name].load_sample(row) for name, row in members[group][:2] + members[group][2:][-2:]]
        groups.append(DuplicateGroup(samples, len(members[group]), group in leaks, len(labels[group]) > 1))
    return groups


class AuditFindings(NamedTuple):
    """A report's audit content other than the labels. `predictor` names the source of the accuracies in `counts`."""

    counts: list[SplitCounts]
    predictor: str
    groups: list[DuplicateGroup]
    group_count: int
    outliers: list[DisplayedSample]


def collect_audit_findings(
    result: AuditResult, displays: Mapping[SplitName, SplitDisplay], predictor: str
) -> AuditFindings:
    outliers = [
        (float(table.outlier_score[row]), name, row)
        for name, table in result.tables.items()
        for row in table.outlier_score.topk(min(_MAX_OUTLIERS, int(table.outlier.sum()))).indices.tolist()
    ]
    return AuditFindings(
        count_findings(result),
        predictor,
        _select_duplicate_groups(result, displays),
        max(int(table.duplicate_group.max()) for table in result.tables.values()) + 1,
        [displays[name].load_sample(row, score) for score, name, row in sorted(outliers, reverse=True)[:_MAX_OUTLIERS]],
    )
