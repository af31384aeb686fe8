"""The `classify` experiment: trains and evaluates a model, with filters, rounds or both, and saves the results."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_ensemble.adapters.runtime import Runtime, is_sharded
from lightning_ensemble.auditing.sample_table import write_columns
from lightning_ensemble.callbacks.boundary_set import BoundarySetCallback
from lightning_ensemble.callbacks.filter_training import FilterTrainingCallback
from lightning_ensemble.cli import building, outputs, saved_run
from lightning_ensemble.cli.backbones import get_modality, group_near_duplicates, resolve_backbone
from lightning_ensemble.cli.class_weights import resolve_class_weights
from lightning_ensemble.cli.config import Config
from lightning_ensemble.cli.console import is_first_process, print_message
from lightning_ensemble.cli.decisions import check_min_recall, parse_decision, resolve_positive_class
from lightning_ensemble.cli.output_directory import (
    BACKBONE_DIRECTORY,
    FILTERS_FILE,
    MODEL_FILE,
    REPORT_FILE,
    SAMPLES_FILE,
    SPLITS_FILE,
)
from lightning_ensemble.cli.sources import select_sources
from lightning_ensemble.data.batches import Batch, find_tensors
from lightning_ensemble.data.datamodules import IndexedDataModule
from lightning_ensemble.data.folds import Folds
from lightning_ensemble.data.sequential import make_sequential_loader, to_loader_list
from lightning_ensemble.data.sources.images.datamodule import Images
from lightning_ensemble.data.sources.in_memory import InMemoryData
from lightning_ensemble.data.sources.splits import Part
from lightning_ensemble.ensemble.classifiers import get_classifiers
from lightning_ensemble.ensemble.comparing import compare_classifiers
from lightning_ensemble.ensemble.module import Ensemble
from lightning_ensemble.filters.comparison import compare_filters
from lightning_ensemble.filters.settings import FilterSettings
from lightning_ensemble.functional.evaluation import compute_f1
from lightning_ensemble.metrics.comparison import Comparison
from lightning_ensemble.models import FeatureClassifier, PretrainedClassifier, TableEnsemble
from lightning_ensemble.reporting.report import Report
from lightning_ensemble.reporting.tracking import track_run
from lightning_ensemble.serialization import formats
from lightning_ensemble.tasks import infer_task
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.internals import is_overridden
from lightning_ensemble.utilities.lightning_compat import AnyDataModule, AnyModule, Trainer
from lightning_ensemble.utilities.text import escape_formula

# Rounds need members that can disagree, and each member adds the training cost of one model.
_DEFAULT_MEMBERS_FOR_ROUNDS = 5
_BOUNDARY_DEFAULTS: Config = {"rounds": 1, "verbose": False}
# The approximate training budgets over all epochs: rows for a table model, and optimizer steps for a linear head.
_TABLE_TOTAL_ROWS, _MIN_FOLD_TOTAL_ROWS = 220_000, 12_000
_HEAD_TOTAL_STEPS = 300
# All that `SavedRun` reads from a run's directory.
_MODEL_FILES = (MODEL_FILE, FILTERS_FILE, BACKBONE_DIRECTORY)


def _get_arguments_if_enabled(section: Config) -> Config | None:
    arguments = dict(section)
    return arguments if arguments.pop("enabled", bool(section)) else None


def _build_filter_callback(
    config: Config, model: AnyModule, class_weights: list[float] | None
) -> FilterTrainingCallback | None:
    if (arguments := _get_arguments_if_enabled(config["filters"])) is None:
        return None
    callback_arguments = {name: arguments.pop(name, None) for name in ("head", "cache_dir")}
    source_setting = arguments.pop("sources", None)
    settings = FilterSettings(**{"seed": config["seed"]} | arguments)
    sources = select_sources(source_setting, model, settings.blend)
    return FilterTrainingCallback(
        settings, class_weight=class_weights, sources=sources, verbose=False, **callback_arguments
    )


def _build_boundary_callback(config: Config) -> BoundarySetCallback | None:
    if (arguments := _get_arguments_if_enabled(config["boundary"])) is None:
        return None
    return BoundarySetCallback(**_BOUNDARY_DEFAULTS | arguments)


def _get_folds(data: AnyDataModule) -> Folds | None:
    return data.fold_masks if isinstance(data, InMemoryData) else None


def _get_ensemble_settings(config: Config, boundary: BoundarySetCallback | None, folds: Folds | None) -> Config | None:
    if folds is not None:
        return {"members": folds.fold_count}
    has_rounds = boundary is not None and boundary.rounds != 1
    members = config["ensemble"].get("members") or (_DEFAULT_MEMBERS_FOR_ROUNDS if has_rounds else 1)
    return dict(config["ensemble"], members=members) if has_rounds or members > 1 else None


def get_default_epochs(model: AnyModule, data: AnyDataModule) -> int:
    """Return the epochs per round for `trainer.max_epochs: auto`."""
    classifier = get_classifiers(model)[0]
    if isinstance(classifier, PretrainedClassifier) and not classifier.backbone.is_frozen:
        return 5
    if isinstance(data, InMemoryData):
        if isinstance(classifier, TableEnsemble):
            epochs = min(max(_TABLE_TOTAL_ROWS // len(data.train), 4), 60)
            if data.fold_masks is None or classifier.net.columns is None:
                return epochs
            # Beside the trees, longer training of every fold repays its time only on a tiny table.
            return min(max(epochs // 3, _MIN_FOLD_TOTAL_ROWS // len(data.train), 4), epochs)
        if isinstance(classifier, FeatureClassifier):
            return min(max(math.ceil(_HEAD_TOTAL_STEPS / len(data.train_dataloader())), 10), 100)
    is_table = isinstance(data, InMemoryData) and get_modality(data) is None
    return 60 if is_table else 15


class ClassificationRun:
    """One seed of the experiment. The constructor validates `config` and builds the model, and writes no files."""

    def __init__(self, config: Config, directory: Path, data: AnyDataModule) -> None:
        self.directory = directory
        self.feature_cache_path = directory / "checkpoints" / "features.pt"
        self.data = data
        model_section = building.get_model_section(config, data)
        self.class_weights = resolve_class_weights(model_section, data)
        if self.class_weights is not None:
            model_section["class_weight"] = self.class_weights
        self.boundary = _build_boundary_callback(config)
        if not any(is_overridden(data, f"{stage}_dataloader") for stage in ("test", "val")):
            raise UnsupportedSetupError(f"{type(data).__name__} needs a `test_dataloader` or a `val_dataloader`.")
        self.model_section, self.backbone = resolve_backbone(model_section, data)
        self.ensemble_settings = _get_ensemble_settings(config, self.boundary, _get_folds(data))
        self.model = building.build_model(self.model_section, self.ensemble_settings)
        self.filters = _build_filter_callback(config, self.model, self.class_weights)
        self.decision = self._parse_decision(config["decision"])
        if config["trainer"].get("max_epochs") == "auto":
            round_count = (self.boundary.rounds or 2) if self.boundary else 1
            max_epochs = round_count * get_default_epochs(self.model, data)
            config = config | {"trainer": config["trainer"] | {"max_epochs": max_epochs}}
        self.config = config
        # Building a Trainer also validates its settings.
        if is_sharded(building.build_trainer(config["trainer"], self.model)):
            raise UnsupportedSetupError(
                "Recipes cannot shard a model. Use `trainer.strategy=ddp`, or attach the callbacks in Python."
            )

    @property
    def classes(self) -> list[str] | None:
        return [str(name) for name in self.data.classes] if hasattr(self.data, "classes") else None

    def _parse_decision(self, section: Config) -> Config | None:
        data = self.data
        task = infer_task(data.labels, len(data.classes)) if isinstance(data, InMemoryData) else None
        if (decision := parse_decision(section, self.classes, task)) is None:
            return None
        if self.filters is None or (isinstance(data, InMemoryData) and not len(data.get_validation_labels())):
            raise ValueError(f"`decision.{next(iter(decision))}` needs `filters.enabled=true` and validation data.")
        if isinstance(data, InMemoryData) and task is not None:
            check_min_recall(decision, task, data.get_validation_labels(), data.classes)
        return decision

    def run(self) -> dict[str, float]:
        """Train and evaluate the model, write the results to `directory`, and return the metrics (on rank 0)."""
        trainer = self._fit_model()
        self.data.setup("test")
        stage = "test" if is_overridden(self.data, "test_dataloader") else "val"
        loader = to_loader_list(getattr(self.data, f"{stage}_dataloader")())[0]
        if trainer.is_global_zero:
            self.save_model(loader)
        test_metrics: Mapping[str, float] = {}
        if stage == "test" and is_overridden(self.model, "test_step"):
            test_metrics = trainer.test(self.model, datamodule=self.data, verbose=False)[0]
        if not trainer.is_global_zero:
            return {}
        self.model.to(trainer.strategy.root_device)
        comparison = self._compare_models(loader, trainer.progress_bar_callback is not None)
        prefix = f"ensemble/{stage}_"
        metrics = comparison.get_summary_metrics(prefix) | self._score_uncorrected_test_set()
        # `Trainer.test` does not apply a decision rule.
        metrics |= self._write_label_issues() | dict(test_metrics) | (metrics if self.decision else {})
        if (
            self.filters is not None
            and (cross_fitted := self.filters.fitted(self.model)[0].results.cross_fitted) is not None
        ):
            metrics |= cross_fitted.get_logged_metrics()
        metrics |= outputs.get_per_class_metrics(comparison, prefix, self.classes)
        self._write_splits()
        self._write_report(comparison)
        model_paths = [self.directory / name for name in _MODEL_FILES if (self.directory / name).exists()]
        track_run(trainer, metrics, comparison, self.classes, model_paths, self.directory / REPORT_FILE)
        building.close_logger(self.config)
        # Windows cannot delete a memory-mapped file.
        with suppress(OSError):
            self.feature_cache_path.unlink()
        return metrics

    def _fit_model(self) -> Trainer:
        checkpointing = building.ResumeCheckpoint(self.directory)
        callbacks = [callback for callback in (self.boundary, self.filters, checkpointing) if callback is not None]
        logger = building.build_logger(self.config, self.directory, self.model)
        # Lightning warns about an empty validation set.
        settings = self.config["trainer"] | ({"limit_val_batches": 0} if _get_folds(self.data) else {})
        trainer = building.build_trainer(
            settings, self.model, callbacks=callbacks, logger=logger, default_root_dir=self.directory
        )
        device = trainer.strategy.root_device
        if self.backbone is not None:
            # A resumed run keeps the backbone that produced its cached features.
            if is_first_process() and not self.feature_cache_path.exists():
                self.backbone.module.save(self.directory / BACKBONE_DIRECTORY)
            show_progress = trainer.progress_bar_callback is not None
            self.backbone.attach_to_data(self.data, self.feature_cache_path, device, show_progress)
        if isinstance(self.data, Images):
            group_near_duplicates(self.data, self.backbone, device, self.directory / "checkpoints/near-duplicates.pt")
        data = self.data
        if isinstance(self.model, Ensemble):
            self.model.folds, data = _get_folds(data), IndexedDataModule(data)
        trainer.fit(self.model, datamodule=data, ckpt_path=checkpointing.find_checkpoint())
        # Lightning only records a SIGTERM that arrives after the last batch.
        if trainer.received_sigterm:
            raise SIGTERMException
        return trainer

    def save_model(self, loader: Iterable[Batch]) -> None:
        """Write the files that `SavedRun` loads. For a user-defined DataModule, `loader` gives the input shape."""
        if isinstance(self.data, InMemoryData):
            preprocessing = self.data.preprocessing()
        else:
            inputs = next(iter(find_tensors(next(iter(loader))).values()))
            preprocessing = {"kind": "tensors", "shape": list(inputs.shape[1:]), "empty": inputs[:0].clone()}
        content = {
            "model": self.model_section,
            "ensemble": self.ensemble_settings,
            "backbone": self.backbone and self.backbone.get_metadata(),
            "weights": dict(self.model.state_dict()),
            "classes": self.classes,
            "preprocessing": preprocessing,
            "backbone_checksums": saved_run.compute_backbone_checksums(self.directory),
            "has_filters": self.filters is not None,
            "decision": self.decision,
        }
        formats.save(formats.add_format_header(saved_run.KIND, content), self.directory / MODEL_FILE)
        if self.filters is not None:
            self.filters.fitted(self.model)
            self.filters.save(self.directory / FILTERS_FILE)

    def _compare_models(self, loader: Iterable[Batch], show_progress: bool) -> Comparison:
        runtime = Runtime(self.model, show_progress, self.data)
        if self.filters is not None:
            fitted = self.filters.fitted(self.model)
            decision = resolve_positive_class(self.decision, fitted[0].results.calibration, self.classes)
            return compare_filters(runtime, fitted, make_sequential_loader(loader), None, decision, self.classes)
        comparison = compare_classifiers(runtime, make_sequential_loader(loader))
        if self.class_weights is not None:
            weighting = comparison.task.class_weighting
            comparison.class_weights = weighting.normalize_weights(torch.tensor(self.class_weights), comparison.labels)
        return comparison

    def _score_uncorrected_test_set(self) -> dict[str, float]:
        """Score the test set as it was before `data.corrections`, which may have removed its hardest samples."""
        data = self.data
        if not isinstance(data, InMemoryData) or data.uncorrected_test is None:
            return {}
        indices, labels = data.uncorrected_test
        samples = replace(data.test, rows=indices, targets=data.labels[indices], source=None)
        comparison = self._compare_models(data.loader(samples), show_progress=False)
        metrics = comparison.task.metrics
        name, score = metrics.primary_metric, metrics.compute_primary_metric(comparison.ensemble, labels)
        data.summary.warnings.append(
            f"`data.corrections` changes the test set, and drops {len(indices) - len(data.test):,} of its "
            f"{len(indices):,} samples. On all of them, with their original labels, the {name.replace('_', ' ')} is "
            f"{score:.2%}."
        )
        return {f"ensemble/test_uncorrected_{name}": score}

    def _write_splits(self) -> None:
        if isinstance(self.data, InMemoryData) and (names := self.data.all_names()):
            splits = [Part(split).name.lower() for split in self.data.parts]
            columns = {"sample": list(map(escape_formula, names)), "split": splits}
            write_columns(self.directory / SPLITS_FILE, [columns])

    def _write_label_issues(self) -> dict[str, float]:
        """Write `samples.csv`, and return the `labels/*` metrics."""
        if self.boundary is None:
            return {}
        samples = self.boundary.samples
        names = self.data.names_of(self.data.train) if isinstance(self.data, InMemoryData) else None
        samples.to_csv(self.directory / SAMPLES_FILE, names, self.classes)
        metrics = {"labels/suspects": float(samples.suspect.sum())}
        if isinstance(self.data, InMemoryData) and self.data.label_noise:
            task = infer_task(samples.label, len(self.data.classes))
            is_mislabeled = task.is_incorrect(self.data.true_train_labels, samples.label)
            metrics["labels/f1"] = compute_f1(samples.suspect, is_mislabeled)
        if self.boundary.kept_round is not None:
            metrics["labels/kept_round"] = float(self.boundary.kept_round)
        return metrics

    def _write_report(self, comparison: Comparison) -> None:
        """Write `report.html`, and print its warnings."""
        report = Report(classes=self.classes)
        if self.boundary is not None:
            report = self.boundary.build_report_page(self.classes, self.data)
        summary = building.summarize_data(self.data)
        report = replace(report, title=f"Run {self.directory.name}", comparison=comparison, data=summary)
        report.write(self.directory / REPORT_FILE)
        if self.decision is not None:
            print_message(f"The ensemble follows `decision.{next(iter(self.decision))}`, and the base model does not.")
        for warning in report.get_warnings():
            print_message(f"Warning: {warning}")
