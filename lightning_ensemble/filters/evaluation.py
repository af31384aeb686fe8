"""Replacement of the logits in a user's evaluation step with the ensemble's output, for one evaluation run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Literal

from torch import Tensor

from lightning_ensemble.adapters.base import LogitOverride, ModelAdapter, ModelOutput, suspend_recording
from lightning_ensemble.adapters.factory import restore_adapter
from lightning_ensemble.adapters.runtime import Runtime
from lightning_ensemble.data.batches import Batch, ReadBatch, clone_batch, copy_containers
from lightning_ensemble.ensemble.classifiers import combine_member_logits, disable_stacking, get_classifiers
from lightning_ensemble.ensemble.module import Ensemble
from lightning_ensemble.filters.stacked_ensemble import StackedEnsemble
from lightning_ensemble.filters.tta import TTARunner
from lightning_ensemble.metrics.accumulator import MetricAccumulator
from lightning_ensemble.uncertainty.assessment import ConformalMetrics
from lightning_ensemble.uncertainty.ood import average_inlier_scores
from lightning_ensemble.utilities.errors import MissingFiltersError, UnsupportedSetupError, emit_warning
from lightning_ensemble.utilities.isolation import disable_compilation, evaluate_in_isolation

FilteredStep = Literal["validation_step", "test_step", "predict_step"]

_PREFIX, _BASE_PREFIX = "ensemble/test_", "ensemble/test_base_"


@contextmanager
def _override_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an instance attribute for the block, then restore it: `torch.compile` stores compiled steps there."""
    attributes = vars(owner)
    original_attributes = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(original_attributes)


class FilteredEvaluation:
    """Applies the filters in the model's `step`, from construction until `close` is called."""

    def __init__(
        self,
        runtime: Runtime,
        step: FilteredStep,
        fitted: Sequence[StackedEnsemble],
        read_batch: ReadBatch | None,
        test_loaders: object,
    ) -> None:
        self.runtime, self.step, self.read_batch = runtime, step, read_batch
        model, pairs = runtime.model, list(zip(get_classifiers(runtime.model), fitted, strict=True))
        self.ensembles = [ensemble.bind_model(classifier, runtime.device) for classifier, ensemble in pairs]
        self.adapters = [
            restore_adapter(runtime, classifier, ensemble.spec, allows_unknown_classes=True)
            for classifier, ensemble in pairs
        ]
        # The current batch's overrides that have computed logits, by classifier index.
        self.overrides: dict[int, LogitOverride] = {}
        # The first batch of each loader gets additional checks.
        self.seen_loaders: set[int] = set()
        self.is_first_batch = True
        self.batch_context = ExitStack()
        self.label_adapters: dict[int, ModelAdapter | None] = {}
        self.labels: Tensor | None = None
        # The loaders whose metrics would omit a batch, with the cause, and those whose conformal metrics would.
        self.unscored_loaders: dict[int, str] = {}
        self.loaders_without_conformal_metrics: set[int] = set()
        self.task, calibration = fitted[0].spec.task, fitted[0].results.calibration
        ensemble_task = self.task if calibration is None else calibration.task
        # A step may compute its loss and its decisions from different logits. Each metric uses the corresponding ones.
        metric_names = {False: self.task.metrics.loss_metrics, True: self.task.metrics.decision_metrics}
        self.accumulators = {
            (prefix, for_decision): MetricAccumulator(test_loaders, task, names)
            for prefix, task in ((_BASE_PREFIX, self.task), (_PREFIX, ensemble_task))
            for for_decision, names in metric_names.items()
            if names
        }
        calibration = calibration if step == "test_step" else None
        self.conformal_metrics = None if calibration is None else ConformalMetrics(test_loaders, calibration)
        with ExitStack() as stack:
            stack.enter_context(disable_compilation())
            stack.enter_context(disable_stacking(model))
            if isinstance(model, Ensemble):
                stack.enter_context(_override_attribute(model, "decision_thresholds", ensemble_task.thresholds))
            stack.enter_context(self.batch_context)
            self.close = stack.pop_all().close

    def _wrap_step(self, step: Callable[..., object]) -> Callable[..., object]:
        @wraps(step)
        def run_filtered_step(batch: Batch, *args: object, **kwargs: object) -> object:
            with self._override_logits(0, batch, lambda changed: step(changed, *args, **kwargs)):
                return step(batch, *args, **kwargs)

        return run_filtered_step

    def _rerun(self, index: int, call: Callable[[Batch], object], batch: Batch, key: int | None) -> ModelOutput | None:
        """Run `call` on a copy of `batch` without side effects, since the user's step is still in progress."""
        adapter = self.adapters[index]
        with suspend_recording(), evaluate_in_isolation(adapter.model), self.runtime.autocast():
            # A tensor that was created in inference mode could not be modified in place here.
            return adapter.capture_output(partial(call, clone_batch(batch)), key)

    @contextmanager
    def _override_logits(
        self, index: int, batch: Batch, call: Callable[[Batch], object]
    ) -> Iterator[Callable[[], Tensor]]:
        """Override the logits of the classifier at `index` while the block runs `call(batch)`.

        Yields a function that returns the classifier's normalized logits after the block.
        """
        ensemble, rerun = self.ensembles[index], partial(self._rerun, index, call)
        tta_runner = TTARunner.from_transforms(batch, rerun, ensemble.transforms, self.runtime.is_sharded)
        override = self.adapters[index].create_override(partial(ensemble, tta_runner=tta_runner), self.is_first_batch)
        with override.activate():
            yield lambda: override.get_outputs()[1]
        if override.has_logits:
            self.overrides[index] = override
        elif override.has_called_head or (self.is_first_batch and not self._is_batch_ignored()):
            raise MissingFiltersError(
                f"`{self.step}` did not take its logits from {' and '.join(map(repr, ensemble.spec.head_names))}, "
                "so its results are not the ensemble's. If it uses another copy of the network, name that copy's head "
                "with `head=`. Otherwise evaluate with `filters.predictor(model)`."
            )

    def _is_batch_ignored(self) -> bool:
        """Return whether this is a test batch whose labels are all invalid, which a step may skip."""
        return self.labels is not None and not self.task.is_labeled(self.labels).any()

    def start_batch(self, batch: Batch, loader: int) -> None:
        """Install the logit override for `batch`, which is from the loader at index `loader`."""
        self.overrides.clear()
        self.is_first_batch = loader not in self.seen_loaders
        if self.step == "test_step":
            self.labels = self._read_labels(batch, loader)
        model = self.runtime.model
        if isinstance(model, Ensemble):
            self.batch_context.enter_context(
                _override_attribute(model.engine, "override_logits", self._override_logits)
            )
        else:
            step = self._wrap_step(getattr(model, self.step))
            self.batch_context.enter_context(_override_attribute(model, self.step, step))

    def _read_labels(self, batch: Batch, loader: int) -> Tensor | None:
        with self.runtime.autocast():
            if loader not in self.label_adapters:
                self.label_adapters[loader] = self._bind_adapter(batch, loader)
            adapter = self.label_adapters[loader]
            return None if adapter is None else adapter.read_test_labels(copy_containers(batch))

    def _bind_adapter(self, batch: Batch, loader: int) -> ModelAdapter | None:
        try:
            # Not `runtime.use_eval_mode`, which synchronizes with the other ranks. They may have no batch.
            with evaluate_in_isolation(self.runtime.model):
                return self.adapters[0].bind_batches(batch, self.adapters[0].spec.head, self.read_batch)
        except UnsupportedSetupError as error:
            self.unscored_loaders[loader] = str(error)
            return None

    def end_batch(self, loader: int) -> None:
        """Remove the logit override and, for a test batch, update the metrics with and without the filters."""
        self.batch_context.close()
        if self.overrides or not self._is_batch_ignored():
            self.seen_loaders.add(loader)
        if (labels := self.labels) is None:
            return
        if len(self.overrides) == len(self.adapters):
            self._update_metrics(loader, labels)
            if self.conformal_metrics is not None:
                self._update_conformal_metrics(self.conformal_metrics, loader, labels)
        elif not self._is_batch_ignored():
            self.unscored_loaders[loader] = "`test_step` did not call the head for a batch with valid labels."
        else:
            for accumulator in filter(None, (*self.accumulators.values(), self.conformal_metrics)):
                accumulator.count_rows(loader, labels)

    def _align_rows(self, values: Tensor, labels: Tensor) -> Tensor | None:
        """Return `values` with one row per label, or None if the rows cannot be matched.

        A step may run the model only on the samples with valid labels. The other rows are then padding.
        """
        if len(values) == len(labels):
            return values
        is_valid = self.task.is_labeled(labels)
        if len(values) != is_valid.sum():
            return None
        aligned = values.new_full((len(labels), *values.shape[1:]), 0.5)
        aligned[is_valid] = values
        return aligned

    def _update_metrics(self, loader: int, labels: Tensor) -> None:
        overrides = [override for _, override in sorted(self.overrides.items())]
        for for_decision in dict.fromkeys(for_decision for _, for_decision in self.accumulators):
            pairs = [override.get_scored_logits(len(labels), for_decision) for override in overrides]
            for prefix, logits in zip((_BASE_PREFIX, _PREFIX), zip(*pairs, strict=True), strict=True):
                probabilities = self._align_rows(combine_member_logits(self.runtime.model, self.task, logits), labels)
                if probabilities is None:
                    cause = f"`test_step` computed {len(logits[0])} rows of logits for {len(labels)} labels."
                    self.unscored_loaders[loader] = cause
                    return
                self.accumulators[prefix, for_decision].add(loader, probabilities[:, None], labels)

    def _update_conformal_metrics(self, accumulator: ConformalMetrics, loader: int, labels: Tensor) -> None:
        member_logits, inlier_scores_by_member = [], []
        for index, override in sorted(self.overrides.items()):
            base_output, logits = override.get_outputs()
            member_logits.append(logits)
            inlier_scores_by_member.append(self.ensembles[index].compute_inlier_score(base_output))
        probabilities = self._align_rows(combine_member_logits(self.runtime.model, self.task, member_logits), labels)
        inlier_score = self._align_rows(average_inlier_scores(inlier_scores_by_member), labels)
        if probabilities is None or inlier_score is None:
            # A step that makes several crops of each sample has no single prediction per sample.
            self.loaders_without_conformal_metrics.add(loader)
        else:
            accumulator.add(loader, probabilities, inlier_score, labels)

    def compute_conformal_metrics(self) -> dict[str, Tensor]:
        """Return the coverage and acceptance metrics over all ranks' batches, if the filters are calibrated."""
        if self.conformal_metrics is None:
            return {}
        omitted = self.loaders_without_conformal_metrics | self.unscored_loaders.keys()
        return self.conformal_metrics.compute(self.runtime.ranks, _PREFIX, omitted)

    def compute_test_metrics(self) -> dict[str, Tensor]:
        """Return the scalar `ensemble/test_` and `ensemble/test_base_` metrics over all ranks' batches.

        A loader has none if it has no valid label, or if any of its batches could not be scored.
        """
        metrics: dict[str, Tensor] = {}
        for (prefix, _), accumulator in self.accumulators.items():
            metrics |= accumulator.compute(self.runtime.ranks, prefix, self.unscored_loaders)
        for loader, cause in self.unscored_loaders.items():
            emit_warning(f"The `{_PREFIX}` metrics are not logged for the loader at index {loader}. {cause}")
        return metrics
