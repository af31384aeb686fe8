"""The hooks that apply fitted filters in `Trainer.validate`, `test` and `predict`."""

from abc import abstractmethod
from contextlib import ExitStack

from lightning_ensemble.callbacks.error_handling import ErrorHandlingCallback
from lightning_ensemble.data.batches import Batch
from lightning_ensemble.ensemble.classifiers import get_classifiers
from lightning_ensemble.filters.evaluation import FilteredEvaluation, FilteredStep
from lightning_ensemble.utilities.error_handling import OnError
from lightning_ensemble.utilities.lightning_compat import AnyModule, Trainer

_HOOKS_BY_STAGE: dict[str | None, tuple[FilteredStep, str]] = {
    "validate": ("validation_step", "on_validation_epoch_start"),
    "test": ("test_step", "on_test_epoch_start"),
    "predict": ("predict_step", "on_predict_epoch_start"),
}


class LogitOverrideCallback(ErrorHandlingCallback):
    """Replaces the logits in the module's evaluation steps, and logs the `ensemble/test_` metrics."""

    def __init__(self, on_error: OnError) -> None:
        super().__init__(on_error)
        self._evaluation: FilteredEvaluation | None = None
        self._hook_patch = ExitStack()

    @abstractmethod
    def _create_evaluation(self, trainer: Trainer, step: FilteredStep) -> FilteredEvaluation:
        """Return the override of `step` for the module's current weights. Every rank makes the call."""

    def _start_evaluation(self, trainer: Trainer, pl_module: AnyModule) -> None:
        """Select the filters after the module's epoch-start hook, which is the last hook that every rank runs.

        Weight averaging may load its weights as late as that hook, and a rank may have no batch.
        """
        if trainer.state.fn not in _HOOKS_BY_STAGE:
            return
        step, hook_name = _HOOKS_BY_STAGE[trainer.state.fn]
        hook, attributes = getattr(pl_module, hook_name), vars(pl_module)

        def run_hook_and_create_evaluation() -> None:
            self._hook_patch.close()
            hook()
            self._evaluation = self._create_evaluation(trainer, step)

        if hook_name in attributes:
            self._hook_patch.callback(attributes.__setitem__, hook_name, hook)
        else:
            self._hook_patch.callback(attributes.pop, hook_name, None)
        attributes[hook_name] = run_hook_and_create_evaluation

    def _end_evaluation(self, *_: object, **__: object) -> None:
        self._hook_patch.close()
        if self._evaluation is not None:
            self._evaluation.close()
            self._evaluation = None

    def _start_batch(
        self, trainer: Trainer, pl_module: AnyModule, batch: Batch, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._evaluation is not None:
            self._evaluation.start_batch(batch, dataloader_idx)

    def _end_batch(
        self,
        trainer: Trainer,
        pl_module: AnyModule,
        outputs: object,
        batch: Batch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._evaluation is not None:
            self._evaluation.end_batch(dataloader_idx)

    on_validation_start = on_test_start = on_predict_start = _start_evaluation  # type: ignore[assignment]
    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _start_batch  # type: ignore[assignment]
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _end_batch  # type: ignore[assignment]
    on_validation_end = on_test_end = on_predict_end = _end_evaluation

    def on_exception(self, trainer: Trainer, pl_module: AnyModule, exception: BaseException) -> None:
        self._end_evaluation()
        super().on_exception(trainer, pl_module, exception)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: AnyModule) -> None:
        assert self._evaluation is not None
        metrics = self._evaluation.compute_test_metrics()
        # An Ensemble logs the filtered values itself.
        logged_metrics = {
            name: value
            for name, value in metrics.items()
            if "_base_" in name or get_classifiers(pl_module) == [pl_module]
        }
        # With several loaders, the names already end in the loader's index.
        pl_module.log_dict(
            logged_metrics | self._evaluation.compute_conformal_metrics(), sync_dist=True, add_dataloader_idx=False
        )
