"""The callback that converts a trained classifier into a calibrated ensemble."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

from torch import nn

from lightning_ensemble.adapters.factory import AdapterOptions, get_unsharded_model
from lightning_ensemble.adapters.runtime import TrainerContext
from lightning_ensemble.callbacks.class_names import parse_class_names
from lightning_ensemble.callbacks.filter_lifecycle import FilterLifecycleCallback
from lightning_ensemble.data.batches import Batch, ReadBatch
from lightning_ensemble.data.datamodules import ProjectData, wrap_first_loader
from lightning_ensemble.filters.comparison import compare_filters
from lightning_ensemble.filters.estimator import FilterEstimator
from lightning_ensemble.filters.predictor import FilterPredictor
from lightning_ensemble.filters.settings import FilterSettings
from lightning_ensemble.filters.sources import LogitSource
from lightning_ensemble.filters.stacked_ensemble import StackedEnsemble
from lightning_ensemble.filters.store import load_filter_states
from lightning_ensemble.reporting.report import Report
from lightning_ensemble.serialization import files, formats
from lightning_ensemble.tasks import TaskType
from lightning_ensemble.tasks.class_weighting import ClassWeight
from lightning_ensemble.tasks.criterion import Costs, MinRecall
from lightning_ensemble.utilities.error_handling import OnError
from lightning_ensemble.utilities.errors import MissingFiltersError
from lightning_ensemble.utilities.lightning_compat import AnyDataModule, is_datamodule


class FilterTrainingCallback(FilterLifecycleCallback):
    """Trains probes and filters on the model's frozen features after `fit`.

    A probe ("version" in the settings) is a small classifier on the input features of the model's last layers. A filter
    is an additional head on a probe that specializes in one class. The ensemble combines the model, the probes and the
    filters with stacking weights.

    The model's `validation_step`, `test_step` and `predict_step` then receive the ensemble's log-probabilities instead
    of the logits (log-odds under a sigmoid loss, and for a multi-label model). Training, validation during training,
    and the model's weights are unchanged.

    Args:
        settings: The filter settings. If None, saved filters are used with their own settings, and new ones are fitted
            with `FilterSettings()`.
        head: The name of the module that outputs the logits, if automatic discovery is ambiguous.
        read_batch: A function `batch -> (inputs, labels)`, if automatic discovery is ambiguous. A tuple of inputs is
            passed to `forward` as positional arguments, and a dict as keyword arguments.
        task: "multiclass", "binary", "multilabel" or a subclass of `Task`. By default, it is inferred from the targets.
            With `head`, `read_batch` and `task`, nothing is traced: `forward` is called, and the head's output is the
            logits.
        class_weight: The class weights of the model's training, which the ensemble preserves: one per class, a dict by
            class index, "balanced", or a `pos_weight`. By default, they are inferred from the loss and the sampler.
        classes: The class names, which are saved with the filters. By default, they are read from the DataModule, the
            dataset or a Hugging Face configuration.
        sources: Subclasses of `LogitSource`, whose logits are stacked in addition to the probes'.
        cache_dir: The directory for memory-mapping a feature cache over 1 GiB. Defaults to the temporary directory.
        verbose: Whether to print a summary after fitting. Nothing is printed if progress bars are disabled.
        on_error: How to handle an error during or after training. "warn" emits a warning. "raise" raises the error at
            the end of `Trainer.fit`, after the checkpoints are written. Training completes in both cases.

    Example:
        >>> import torch
        >>> from torch.utils.data import DataLoader, TensorDataset
        >>> inputs = torch.randn(200, 4)
        >>> loader = DataLoader(TensorDataset(inputs, (inputs[:, 0] > 0).long()), batch_size=50)
        >>> model = nn.Linear(4, 2)
        >>> filters = FilterTrainingCallback().fit(model, loader, show_progress=False)
        >>> filters.predictor(model)(inputs).shape
        torch.Size([200, 2])
    """

    def __init__(
        self,
        settings: FilterSettings | None = None,
        *,
        head: str | None = None,
        read_batch: ReadBatch | None = None,
        task: TaskType | None = None,
        class_weight: ClassWeight | None = None,
        classes: Sequence[str] | None = None,
        sources: Sequence[type[LogitSource]] = (),
        cache_dir: str | None = None,
        verbose: bool = True,
        on_error: OnError = "warn",
    ) -> None:
        super().__init__(on_error)
        self.settings = settings or FilterSettings()
        self.head = head
        self.read_batch = read_batch
        self.task = task
        self.class_weight = class_weight
        self.classes = parse_class_names(classes)
        self.sources = sources
        self.cache_dir = cache_dir
        self.verbose = verbose
        self._has_settings = settings is not None
        # This validates the arguments.
        _ = self._estimator

    def fit(
        self,
        model: nn.Module,
        train_loader: Iterable[Batch] | AnyDataModule,
        val_loader: Iterable[Batch] | None = None,
        show_progress: bool = True,
    ) -> Self:
        """Fit filters for a trained model, on its device, without a Trainer. The model's weights do not change.

        Args:
            model: A trained classifier, or an `Ensemble` of them.
            train_loader: The training data. A DataModule also supplies the default for `val_loader`.
            val_loader: The data for fitting the stacking weights and the calibration. Without validation data, the
                predictions are usually those of the base model.
            show_progress: Whether to show progress bars, and print a summary at the end.

        Returns:
            This callback, so that calls can be chained.
        """
        if is_datamodule(train_loader):
            self._data = ProjectData.from_datamodule(train_loader, train_loader)
            if val_loader is not None:
                self._data.validation = wrap_first_loader(val_loader)
        else:
            self._data = ProjectData.from_loaders(train_loader, val_loader)
        self._context = TrainerContext(datamodule=self._data.datamodule)
        self._fit_filters(
            self._context.create_runtime(get_unsharded_model(model, self._estimator.options), show_progress), self._data
        )
        return self

    def fitted(self, model: nn.Module) -> list[StackedEnsemble]:
        """Return the fitted filters for the model's current weights.

        **This may train.** If no filters exist for these weights and settings, and the training data is available from
        an earlier `fit` or `trainer.fit`, they are fitted now.

        Args:
            model: The trained classifier or `Ensemble`.

        Returns:
            One `StackedEnsemble` for each member of an Ensemble, or a list of one for any other model.

        Raises:
            MissingFiltersError: No matching filters exist, and the training data is unavailable or fitting has failed.
        """
        return self._find_or_fit(
            self._context.create_runtime(get_unsharded_model(model, self._estimator.options), show_progress=False)
        )

    def predictor(
        self,
        model: nn.Module,
        *,
        optimize: str | None = None,
        min_recall: MinRecall | None = None,
        costs: Costs | None = None,
    ) -> FilterPredictor:
        """Combine a copy of the model and its filters into one module, for serving or export.

        **This may train.** If no filters exist for these weights and settings, and the training data is available from
        an earlier `fit` or `trainer.fit`, they are fitted now.

        Args:
            model: The trained classifier or `Ensemble`.
            optimize: The default of this argument of `FilterPredictor.predict`.
            min_recall: Likewise. At most one of the three may be set.
            costs: Likewise.

        Returns:
            A module that maps the model's inputs to the ensemble's `(batch, classes)` probabilities.

        Raises:
            MissingFiltersError: No matching filters exist, and the training data is unavailable or fitting has failed.
        """
        model = get_unsharded_model(model, self._estimator.options)
        return FilterPredictor(model, self.fitted(model)).set_default_rule(
            optimize=optimize, min_recall=min_recall, costs=costs
        )

    def report(
        self,
        path: files.StrPath,
        model: nn.Module,
        loader: Iterable[Batch] | AnyDataModule,
        classes: Sequence[str] | None = None,
        *,
        optimize: str | None = None,
        min_recall: MinRecall | None = None,
        costs: Costs | None = None,
    ) -> None:
        """Write an HTML report that compares the ensemble with the base model.

        **This may train.** If no filters exist for these weights and settings, and the training data is available from
        an earlier `fit` or `trainer.fit`, they are fitted now.

        Args:
            path: The output file.
            model: The trained classifier or `Ensemble`.
            loader: The labeled data for the comparison. A DataModule supplies its test set, or else its validation set.
            classes: A name for each class. The default is the names that the filters hold.
            optimize: The ensemble's decision rule, as in `FilterPredictor.predict`.
            min_recall: Likewise. At most one of the three may be set.
            costs: Likewise.

        Raises:
            MissingFiltersError: No matching filters exist, and the training data is unavailable or fitting has failed.
        """
        model = get_unsharded_model(model, self._estimator.options)
        fitted = self.fitted(model)
        runtime, evaluation_loader = self._context.prepare_evaluation(model, loader, fitted[0].results.needs_datamodule)
        decision = {"optimize": optimize, "min_recall": min_recall, "costs": costs}
        classes = fitted[0].results.classes if classes is None else classes
        comparison = compare_filters(runtime, fitted, evaluation_loader, self.read_batch, decision, classes)
        Report(comparison=comparison, classes=classes).write(path)

    def save(self, path: files.StrPath) -> None:
        """Save all of this callback's filters, without the model's weights.

        Args:
            path: The output file. An existing file remains intact if the write fails.

        Raises:
            MissingFiltersError: Nothing has been fitted or loaded.
        """
        if not self._receive_state().fitted:
            raise MissingFiltersError("There are no filters to save. Call `trainer.fit` or `filters.fit` first.")
        formats.save(self._store.serialize(), path)

    @classmethod
    def load(cls, path: files.StrPath, **arguments: Any) -> Self:
        """Create a callback from saved filters.

        Args:
            path: A checkpoint, a checkpoint directory, or a filters file. It may be an fsspec URL.
            **arguments: Keyword arguments for the constructor.

        Returns:
            A callback that holds the filters and, unless `settings` is given, their settings.

        Raises:
            MissingFiltersError: The checkpoint or directory has no associated filters.
        """
        callback = cls(**arguments)
        for state in load_filter_states(path):
            callback._store.merge(state)
        if not callback._has_settings:
            callback.settings = list(callback._store.fitted.values())[-1].ensembles[0].settings
        return callback

    @property
    def _estimator(self) -> FilterEstimator:
        options = AdapterOptions(self.head, self.read_batch, self.task)
        return FilterEstimator(
            self.settings, options, self.class_weight, self.sources, self.cache_dir, self._has_settings
        )
