"""The Trainer hooks of `FilterTrainingCallback`: when filters are fitted, looked up, and saved with checkpoints."""

from abc import abstractmethod
from contextlib import ExitStack
from typing import Any

from lightning_ensemble.adapters.runtime import Runtime, TrainerContext, TrainerRuntime, check_strategy
from lightning_ensemble.callbacks.checkpoints import get_best_model_paths, use_checkpoint_weights
from lightning_ensemble.callbacks.class_names import infer_class_names, store_class_names
from lightning_ensemble.callbacks.error_handling import is_interrupted
from lightning_ensemble.callbacks.logit_override import LogitOverrideCallback
from lightning_ensemble.callbacks.spawn_state import SpawnStateTransfer
from lightning_ensemble.data.batches import ReadBatch
from lightning_ensemble.data.datamodules import ProjectData
from lightning_ensemble.features import feature_cache
from lightning_ensemble.filters.estimator import FilterEstimator
from lightning_ensemble.filters.evaluation import FilteredEvaluation, FilteredStep
from lightning_ensemble.filters.stacked_ensemble import StackedEnsemble
from lightning_ensemble.filters.store import KIND, FilterStore, FittedModel, get_filters_path
from lightning_ensemble.reporting.summaries import format_filter_summary
from lightning_ensemble.reporting.tracking import track_filters
from lightning_ensemble.serialization import files, formats
from lightning_ensemble.utilities.error_handling import OnError, describe_logging_error
from lightning_ensemble.utilities.errors import MissingFiltersError
from lightning_ensemble.utilities.layers import has_lazy_weights
from lightning_ensemble.utilities.lightning_compat import AnyModule, Trainer

_NO_FILTERS = "There are no filters for this model's weights"
_REFIT_ADVICE = "Load the weights and call `filters.fit(model, train_loader, val_loader)`."


class FilterLifecycleCallback(LogitOverrideCallback):
    """Holds the fitted filters, and matches them to the weights of the model. A subclass sets the attributes."""

    read_batch: ReadBatch | None
    classes: list[str] | None
    verbose: bool

    def __init__(self, on_error: OnError) -> None:
        super().__init__(on_error)
        self._store = FilterStore()
        self._context = TrainerContext()
        self._state_transfer = SpawnStateTransfer(KIND)
        self._data: ProjectData | None = None
        self._is_checked = False
        self._is_training = False

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {
            "_evaluation": None,
            "_hook_patch": ExitStack(),
            "_data": None,
            "_context": TrainerContext(),
        }

    def state_dict(self) -> dict[str, Any]:
        """Return the latest filters for a checkpoint, or an empty dict during training or if there are none."""
        latest = list(self._receive_state().fitted)[-1:]
        return self._store.serialize(*latest) if latest and not self._is_training else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._store.merge(formats.validate_and_migrate(KIND, state_dict, "The checkpoint"))

    def _receive_state(self) -> FilterStore:
        if state := self._state_transfer.receive():
            self._store.merge(state)
        return self._store

    @property
    @abstractmethod
    def _estimator(self) -> FilterEstimator:
        """The estimator for the callback's current arguments."""

    def _fit_filters(self, runtime: Runtime, data: ProjectData, is_dev_run: bool = False) -> FittedModel:
        fitted = (self._estimator.shorten_training() if is_dev_run else self._estimator).fit(runtime, data)
        self._receive_state().add(runtime.compute_fingerprint(), fitted)
        store_class_names(fitted, self.classes or infer_class_names(fitted, data, runtime.model))
        if self.verbose and runtime.show_progress:
            print(format_filter_summary(fitted.ensembles))
        return fitted

    def _find_filters(self, runtime: Runtime, trainer: Trainer | None = None) -> tuple[str, FittedModel | None]:
        fingerprint, store = runtime.compute_fingerprint(), self._receive_state()
        if fingerprint not in store.fitted and trainer is not None and trainer.ckpt_path is not None:
            store.merge_file(files.get_parent_directory(trainer.ckpt_path), fingerprint, runtime.ranks)
        return fingerprint, self._estimator.find_filters(runtime, store, fingerprint)

    def _find_or_fit(self, runtime: Runtime, trainer: Trainer | None = None) -> list[StackedEnsemble]:
        fingerprint, fitted = self._find_filters(runtime, trainer)
        if fitted is not None:
            store_class_names(fitted, self.classes)
            return fitted.ensembles
        if failure := self._store.failures.get(fingerprint):
            raise MissingFiltersError(f"Fitting the filters for these weights failed ({failure}). {_REFIT_ADVICE}")
        cached = self._store.fitted.get(fingerprint)
        data = self._data or (None if trainer is None else ProjectData.from_hooks(trainer))
        if data is None:
            cause = self._estimator.describe_mismatch(runtime, cached) if cached else _NO_FILTERS
            raise MissingFiltersError(
                f"{cause}, and the training data is unavailable. Call `filters.fit(model, train_loader, val_loader)`."
            )
        # Training batches must use the training DataModule's hooks, regardless of the data that is being evaluated.
        runtime.datamodule = data.datamodule
        fitted = self._fit_filters(runtime, data)
        # Do not overwrite a file that was fitted with other settings.
        if trainer is not None and cached is None:
            self._save_with_checkpoint(trainer.ckpt_path, trainer, fingerprint)
        return fitted.ensembles

    def _save_with_checkpoint(self, checkpoint: files.StrPath | None, trainer: Trainer, fingerprint: str) -> None:
        """Save the filters in the directory of `checkpoint`, or else in the Trainer's checkpoint directory."""
        directory = getattr(trainer.checkpoint_callback, "dirpath", None)
        if checkpoint:
            directory = files.get_parent_directory(checkpoint)

        def describe_error(error: BaseException) -> str:
            return f"The filters could not be written to {directory} ({error!r}). Call `filters.save`."

        with self._catch_errors(trainer, describe_error):
            if directory is not None and trainer.is_global_zero and not trainer.fast_dev_run:
                formats.save(self._store.serialize(fingerprint), get_filters_path(directory, fingerprint))

    def setup(self, trainer: Trainer, pl_module: AnyModule, stage: str) -> None:
        check_strategy(trainer)
        self._is_checked = False
        datamodule = self._context.datamodule if trainer.datamodule is None and stage != "fit" else trainer.datamodule
        self._context = TrainerContext(trainer.strategy.root_device, datamodule)

    def _check_setup(self, trainer: Trainer) -> None:
        """Validate the setup once, but only after a real training batch has initialized any lazy layers."""
        if self._is_checked or has_lazy_weights(trainer.lightning_module):
            return
        self._is_checked = True
        with self._catch_errors(trainer, _describe_failed_check, "before_training"):
            self._estimator.check_setup(TrainerRuntime(trainer), ProjectData.from_trainer(trainer))

    def on_train_start(self, trainer: Trainer, pl_module: AnyModule) -> None:
        self._is_training = True
        feature_cache.enable_cache(pl_module)
        self._check_setup(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: object, **__: object) -> None:
        self._check_setup(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: AnyModule) -> None:
        """Fit the filters. The last checkpoint is written by now, and weight averaging has loaded its weights."""
        has_trained, self._is_training = self._is_training, False
        final_fingerprint = None if is_interrupted(trainer) else self._fit_final_weights(trainer, has_trained)
        feature_cache.disable_cache(pl_module)
        if final_fingerprint and not trainer.fast_dev_run:
            self._save_with_checkpoint(None, trainer, final_fingerprint)
            fitted = self._store.fitted[final_fingerprint]
            best_fingerprints = self._fit_best_checkpoints(trainer)
            self._store.add(final_fingerprint, fitted)
            if not is_interrupted(trainer):
                with self._catch_errors(trainer, describe_logging_error):
                    track_filters(
                        trainer, fitted.ensembles, lambda: self._store.serialize(final_fingerprint, *best_fingerprints)
                    )
        self._send_to_parent(
            trainer, self._state_transfer, lambda: self._store.serialize() | {"failures": self._store.failures}
        )

    def on_exception(self, trainer: Trainer, pl_module: AnyModule, exception: BaseException) -> None:
        self._is_training = False
        feature_cache.disable_cache(pl_module)
        super().on_exception(trainer, pl_module, exception)

    def _fit_final_weights(self, trainer: Trainer, has_trained: bool) -> str | None:
        """Fit filters for the final weights. Return the weights' fingerprint, or None after a failure."""
        fingerprint, has_succeeded = "", False

        def describe_error(error: BaseException) -> str:
            self._store.add_failure(fingerprint, error)
            return f"The model is trained, but fitting its filters failed ({error!r}). {_REFIT_ADVICE}"

        with self._catch_errors(trainer, describe_error):
            runtime = TrainerRuntime(trainer)
            fingerprint, fitted = self._find_filters(runtime, trainer)
            self._data = ProjectData.from_trainer(trainer)
            if trainer.fast_dev_run:
                self._fit_filters(runtime, self._data.limit_batches(int(trainer.fast_dev_run)), is_dev_run=True)
            # Resuming a finished run trains nothing, so existing filters are reused.
            elif fitted is None or has_trained:
                self._fit_filters(runtime, self._data)
            runtime.ranks.raise_if_any_rank_failed()
            has_succeeded = True
        return fingerprint if has_succeeded else None

    def _fit_best_checkpoints(self, trainer: Trainer) -> list[str]:
        """Fit and save filters for each checkpoint callback's `best_model_path`, and return their fingerprints."""
        assert self._data is not None
        runtime, fingerprints = TrainerRuntime(trainer), []
        for path in runtime.ranks.gather(get_best_model_paths(trainer))[0]:
            if is_interrupted(trainer):
                break
            has_succeeded = False
            with self._catch_errors(trainer, _describe_failed_checkpoint):
                with use_checkpoint_weights(path, runtime):
                    fingerprint, fitted = self._find_filters(runtime)
                    if fitted is None:
                        if self.verbose and runtime.show_progress:
                            print(f"For the best checkpoint, {path}:")
                        self._fit_filters(runtime, self._data)
                runtime.ranks.raise_if_any_rank_failed()
                has_succeeded = True
            if has_succeeded:
                self._save_with_checkpoint(path, trainer, fingerprint)
                fingerprints.append(fingerprint)
        return fingerprints

    def _create_evaluation(self, trainer: Trainer, step: FilteredStep) -> FilteredEvaluation:
        fitted = self._find_or_fit(TrainerRuntime(trainer), trainer)
        return FilteredEvaluation(TrainerRuntime(trainer), step, fitted, self.read_batch, trainer.test_dataloaders)


def _describe_failed_check(error: BaseException) -> str:
    return f"FilterTrainingCallback could not try the model before training ({error!r}). It tries again afterwards."


def _describe_failed_checkpoint(error: BaseException) -> str:
    return f"The final weights have their filters, but the best checkpoint has none ({error!r}). {_REFIT_ADVICE}"
