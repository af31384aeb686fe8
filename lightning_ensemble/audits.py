"""Dataset audits: detection of label issues, duplicates and outliers in every split."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset

from lightning_ensemble.adapters.factory import AdapterOptions, get_unsharded_model
from lightning_ensemble.adapters.runtime import Runtime
from lightning_ensemble.auditing.arrays import make_splits_from_arrays
from lightning_ensemble.auditing.checks import AuditResult, audit_splits
from lightning_ensemble.auditing.display import SampleViewer
from lightning_ensemble.auditing.findings import (
    SplitDisplay,
    collect_audit_findings,
    count_findings,
    describe_low_signal_splits,
)
from lightning_ensemble.auditing.sample_table import AuditTable, write_columns
from lightning_ensemble.auditing.splits import Split, SplitExtractor, SplitName
from lightning_ensemble.data.batches import Batch, ReadBatch
from lightning_ensemble.data.datamodules import ProjectData
from lightning_ensemble.data.sequential import (
    SequentialLoader,
    is_augmented,
    make_sequential_loader,
    remove_augmentation,
    to_loader_list,
)
from lightning_ensemble.data.sources.summary import DataSummary
from lightning_ensemble.ensemble.classifiers import get_classifiers
from lightning_ensemble.ensemble.comparing import compare_classifiers
from lightning_ensemble.ensemble.module import Ensemble
from lightning_ensemble.functional.label_noise import MIN_CLASS_SIZE
from lightning_ensemble.reporting.report import Report
from lightning_ensemble.reporting.summaries import format_audit_summary
from lightning_ensemble.serialization import files
from lightning_ensemble.tasks import TaskType
from lightning_ensemble.utilities.distributed import DistributedContext
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.internals import is_overridden
from lightning_ensemble.utilities.lightning_compat import AnyDataModule, is_datamodule
from lightning_ensemble.utilities.seeding import preserve_rng_state
from lightning_ensemble.utilities.text import escape_formula

_AUGMENTATION_WARNING = (
    "The training loader applies random augmentation, which hides duplicates. Audit again with a loader that does not "
    "augment."
)
_MAX_LISTED_CLASSES = 10


def _describe_small_classes(result: AuditResult, classes: Sequence[str] | None) -> list[str]:
    """Return a warning that names the classes that are too small to check, if there are any."""
    labels = torch.cat([table.label for table in result.tables.values()])
    small_classes = result.task.label_scorer.find_unchecked_classes(labels)
    if not small_classes:
        return []
    names = [repr(classes[index] if classes and index < len(classes) else index) for index in small_classes]
    listing = ", ".join(names[:_MAX_LISTED_CLASSES]) + (", ..." if len(names) > _MAX_LISTED_CLASSES else "")
    return [
        f"Labels of a class with fewer than {MIN_CLASS_SIZE} samples cannot be checked, and are never suspects: "
        f"{listing}. Check whether such a class is a misspelling of another."
    ]


class Audit:
    """The result of `audit` or `audit_features`. Printing it gives a summary.

    Attributes:
        train: The training set's `AuditTable`, with one row per sample.
        val: The validation set's table, or None without validation data.
        test: The test set's table, or None without test data.
        classes: The class names, or None if they are unknown.
        cautions: Warning messages that affect the interpretation of the tables.
    """

    def __init__(
        self,
        result: AuditResult,
        classes: Sequence[str] | None,
        viewers: Mapping[SplitName, SampleViewer] | None = None,
        has_model: bool = False,
    ) -> None:
        self.train: AuditTable = result.tables["train"]
        self.val: AuditTable | None = result.tables.get("val")
        self.test: AuditTable | None = result.tables.get("test")
        self.classes = classes
        self.cautions = describe_low_signal_splits(result.low_signal_splits) + _describe_small_classes(result, classes)
        self._result = result
        self._viewers = viewers or dict.fromkeys(result.tables, SampleViewer())
        self._predictor = "the model" if has_model else "the out-of-fold networks"

    def __repr__(self) -> str:
        return format_audit_summary(self.cautions, count_findings(self._result), self._predictor)

    def format_columns(self, split: SplitName) -> dict[str, Sequence[object]]:
        """Return the CSV columns of `split`."""
        table, viewer = self._result.tables[split], self._viewers[split]
        names = [escape_formula(viewer.get_sample_name(index)) for index in table.index.tolist()]
        return {"sample": names, "split": [split] * len(table), **table.format_columns(None, self.classes)}

    def to_csv(self, path: files.StrPath) -> None:
        """Write all splits to one CSV file, with "sample" and "split" columns before those of `AuditTable`.

        Args:
            path: The output file.
        """
        write_columns(path, map(self.format_columns, self._result.tables))

    def report(self, path: files.StrPath, data: DataSummary | None = None) -> None:
        """Write an HTML report with sample previews for each kind of finding. Requires the `recipes` extra.

        Args:
            path: The output file.
            data: The summary of the data that the CLI loaded, shown at the end of the report.
        """
        tables = self._result.tables
        displays = {name: SplitDisplay(name, tables[name], self._viewers[name], self.classes) for name in tables}
        label_findings = [display.collect_findings(self._result.task) for display in displays.values()]
        audit_findings = collect_audit_findings(self._result, displays, self._predictor)
        Report("Audit", labels=label_findings, audit=audit_findings, messages=self.cautions, data=data).write(path)


def _make_split_loaders(train: Any, val: Any, test: Any) -> dict[SplitName, SequentialLoader]:
    if any(isinstance(data, Dataset) and not isinstance(data, IterableDataset) for data in (train, val, test)):
        raise UnsupportedSetupError("Expected loaders of batches, but got a dataset. Put it in a DataLoader.")
    if is_datamodule(train):
        data = ProjectData.from_datamodule(train, train)
        if test is None and is_overridden(train, "test_dataloader"):
            with preserve_rng_state():
                train.setup("test")
                test = train.test_dataloader()
    else:
        data = ProjectData.from_loaders(train, None)
    held_out: dict[SplitName, SequentialLoader | None] = {
        "val": next(map(make_sequential_loader, to_loader_list(val)), data.validation),
        "test": next(map(make_sequential_loader, to_loader_list(test)), None),
    }
    loaders = {name: loader for name, loader in held_out.items() if loader is not None}
    return {"train": remove_augmentation(data.train, next(iter(loaders.values()), None)), **loaders}


def audit(
    model: nn.Module,
    train_loader: Iterable[Batch] | AnyDataModule,
    val_loader: Iterable[Batch] | None = None,
    test_loader: Iterable[Batch] | None = None,
    *,
    classes: Sequence[str] | None = None,
    head: str | None = None,
    read_batch: ReadBatch | None = None,
    task: TaskType | None = None,
    cache_dir: str | None = None,
    show_progress: bool = True,
) -> Audit:
    """Find label issues, duplicates and outliers in every split, from one pass of a trained model over each.

    Neither the model nor the data is modified.

    Args:
        model: A trained classifier or `Ensemble`. It runs on the device of its weights.
        train_loader: The data that `model` was trained on. A DataModule also supplies the other splits, unless they are
            passed explicitly.
        val_loader: The validation data.
        test_loader: The test data.
        classes: A name for each class. By default, the names are read from the data or the model.
        head: The name of the module that outputs the logits, if automatic discovery is ambiguous.
        read_batch: A function `batch -> (inputs, labels)`, if automatic discovery is ambiguous.
        task: "multiclass", "binary", "multilabel" or a subclass of `Task`. By default, it is inferred from the targets.
            With `head`, `read_batch` and `task`, nothing is traced: `forward` is called, and the head's output is the
            logits.
        cache_dir: The directory for memory-mapping a feature cache over 1 GiB. Defaults to the temporary directory.
        show_progress: Whether to show progress bars, and print a summary at the end.

    Returns:
        An `Audit` with one table per split, which can be written as CSV or as an HTML report.
    """
    options = AdapterOptions(head, read_batch, task)
    model = get_unsharded_model(model, options)
    datamodule = train_loader if is_datamodule(train_loader) else None
    runtime = Runtime(model, show_progress, datamodule)
    loaders = _make_split_loaders(train_loader, val_loader, test_loader)
    if isinstance(model, Ensemble) and read_batch is None:
        options = replace(options, read_batch=model.engine.read_batch)
    classifiers = get_classifiers(model)
    extractor = SplitExtractor(runtime, classifiers[0], loaders, options, cache_dir)
    layers = extractor.find_inner_layers()
    splits = {name: Split.from_features(extractor.extract_split(name, layers)) for name in loaders}
    audit_result = audit_splits(splits, extractor.has_trained_features, runtime.ranks)
    if len(classifiers) > 1:
        # The features come from the first member, but the accuracy must be that of the whole ensemble.
        for name, loader in loaders.items():
            comparison = compare_classifiers(runtime, loader)
            predictions = comparison.task.predict_labels(comparison.ensemble)
            is_labeled = audit_result.task.is_labeled(splits[name].labels)
            audit_result.is_correct[name][is_labeled] = ~comparison.task.is_incorrect(predictions, comparison.labels)
    viewers = {name: SampleViewer(loader, [datamodule, model]) for name, loader in loaders.items()}
    result = Audit(audit_result, classes or viewers["train"].find_class_names(), viewers, has_model=True)
    if is_augmented(loaders["train"]):
        result.cautions.append(_AUGMENTATION_WARNING)
    if show_progress:
        print(result)
    return result


def audit_features(
    train: tuple[Any, Any],
    val: tuple[Any, Any] | None = None,
    test: tuple[Any, Any] | None = None,
    *,
    classes: Sequence[str] | None = None,
    device: torch.device | str = "cpu",
) -> Audit:
    """Find label issues, duplicates and outliers in every split, from embeddings or other numeric features.

    The features should come from a model that was not trained on these labels, such as a pretrained one. For a model
    that was trained on them, `audit` is more accurate.

    Args:
        train: `(samples, width)` features and `(samples,)` labels, as tensors or arrays. The labels are non-negative
            integers or class names. -100, None or NaN marks an unlabeled sample. Multi-label targets are a binary
            `(samples, num_labels)` array with NaN or -1 for unknown, or a list or set of labels per sample.
        val: The validation features and labels, in the same format.
        test: The test features and labels, in the same format.
        classes: A name for each class, if the labels are integers.
        device: The device for the computation.

    Returns:
        An `Audit` with one table per split, which can be written as CSV or as an HTML report.

    Raises:
        UnsupportedSetupError: The features or the labels do not have this format.

    Example:
        >>> import torch
        >>> labels = torch.arange(300) % 2
        >>> features = torch.randn(300, 8) + 3 * labels[:, None]
        >>> labels[:10] = 1 - labels[:10]
        >>> sorted(audit_features((features, labels)).train.most_suspect(10))
        [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
    """
    held_out: dict[SplitName, tuple[Any, Any] | None] = {"val": val, "test": test}
    provided_splits = {name: pair for name, pair in held_out.items() if pair is not None}
    splits, names = make_splits_from_arrays({"train": train, **provided_splits})
    if names is not None and classes is not None:
        raise UnsupportedSetupError(f"Expected `classes=None` for labels that are class names, but got {classes!r}.")
    return Audit(audit_splits(splits, False, DistributedContext(device=torch.device(device))), names or classes)
