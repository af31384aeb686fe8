"""The callback that detects label issues, and trains an Ensemble in rounds that exclude them."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, cast, get_args

import torch
from torch import Tensor

from lightning_ensemble.adapters.factory import AdapterOptions
from lightning_ensemble.adapters.runtime import TrainerContext, TrainerRuntime, check_strategy, has_transfer_hooks
from lightning_ensemble.auditing.display import SampleViewer
from lightning_ensemble.auditing.findings import LabelFindings, SplitDisplay, describe_low_signal_splits
from lightning_ensemble.auditing.sample_table import LabelTable, SampleTable
from lightning_ensemble.auditing.snapshots import SnapshotHistory
from lightning_ensemble.auditing.splits import SplitName
from lightning_ensemble.auditing.training_dynamics import TrainingDynamicsRecorder, Votes
from lightning_ensemble.callbacks.boundary_state import KIND, BoundaryState
from lightning_ensemble.callbacks.error_handling import ErrorHandlingCallback, is_interrupted
from lightning_ensemble.callbacks.spawn_state import SpawnStateTransfer
from lightning_ensemble.data.batches import Batch, ReadBatch
from lightning_ensemble.data.datamodules import ProjectData
from lightning_ensemble.data.sequential import make_sequential_loader, to_loader_list
from lightning_ensemble.ensemble import rounds
from lightning_ensemble.ensemble.comparing import compare_classifiers
from lightning_ensemble.ensemble.module import Ensemble
from lightning_ensemble.ensemble.rounds import Phase, RoundSelection
from lightning_ensemble.ensemble.training import RoundPlan
from lightning_ensemble.functional.leave_outs import draw_random_leave_outs
from lightning_ensemble.functional.spectral import BOUNDARY
from lightning_ensemble.reporting.report import Report
from lightning_ensemble.reporting.summaries import format_boundary_summary
from lightning_ensemble.reporting.tracking import track_rounds
from lightning_ensemble.serialization import files
from lightning_ensemble.tasks import TaskType, infer_task
from lightning_ensemble.utilities.error_handling import FitPhase, OnError, describe_logging_error
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.lightning_compat import AnyDataModule, AnyModule, Trainer
from lightning_ensemble.utilities.seeding import make_generator


def _as_ensemble(trainer: Trainer) -> Ensemble:
    """Return the Trainer's module as an Ensemble, which `rounds.check_setup` enforces for a fit with rounds."""
    return cast(Ensemble, trainer.lightning_module)


def _is_last_training_batch(trainer: Trainer) -> bool:
    is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
    return (is_last_epoch and trainer.is_last_batch) or trainer.global_step == trainer.max_steps


class BoundarySetCallback(ErrorHandlingCallback):
    """Records predictions on the training set during `fit`, and stores a score for each label in `samples`.

    With a single model it does not affect training. With an `Ensemble` it also trains in rounds: each round
    reinitializes the members, and each member excludes the suspects and its own random subset of the boundary set.

    A suspect is a sample whose label is probably incorrect. The boundary set contains the samples on which the recorded
    predictions (votes) disagree.

    Args:
        rounds: The number of rounds that the fit is divided into. Defaults to 2 for an Ensemble, and 1 otherwise.
        votes: "moments" records predictions at several training steps, and scores the labels by out-of-fold prediction
            on the model's features. "final" uses only the trained members' predictions, as the paper does.
        threshold: The boundary set contains the samples whose `confidence` exceeds this value. A sequence gives one
            threshold per run.
        fraction: The fraction of the boundary set that each member excludes.
        drop_suspects: Whether every member also excludes the suspects.
        keep: The round whose weights are kept: the "best" on the validation data, or the "last".
        head: The name of the module that outputs the logits, if automatic discovery is ambiguous.
        read_batch: A function `batch -> (inputs, labels)`, if automatic discovery is ambiguous.
        task: "multiclass", "binary", "multilabel" or a subclass of `Task`. By default, it is inferred from the targets.
            With `head`, `read_batch` and `task`, nothing is traced: `forward` is called, and the head's output is the
            logits.
        verbose: Whether to print a summary after the fit. Nothing is printed if progress bars are disabled.
        on_error: How to handle an error during or after training. "warn" emits a warning. "raise" raises the error at
            the end of `Trainer.fit`, after the checkpoints are written. Training completes in both cases.
    """

    def __init__(
        self,
        rounds: int | None = None,
        *,
        votes: Votes = "moments",
        threshold: float | Sequence[float] = 0.7,
        fraction: float = 0.5,
        drop_suspects: bool = True,
        keep: RoundSelection = "best",
        head: str | None = None,
        read_batch: ReadBatch | None = None,
        task: TaskType | None = None,
        verbose: bool = True,
        on_error: OnError = "warn",
    ) -> None:
        super().__init__(on_error)
        self.thresholds = [float(value) for value in (threshold if isinstance(threshold, Sequence) else [threshold])]
        for name, value, is_valid, expected in (
            ("rounds", rounds, rounds is None or (isinstance(rounds, int) and rounds >= 1), "a positive integer"),
            ("votes", votes, votes in get_args(Votes), " or ".join(map(repr, get_args(Votes)))),
            ("threshold", threshold, all(0 <= value <= 1 for value in self.thresholds), "from 0 to 1"),
            ("fraction", fraction, 0 <= fraction <= 1, "from 0 to 1"),
            ("keep", keep, keep in get_args(RoundSelection), " or ".join(map(repr, get_args(RoundSelection)))),
        ):
            if not is_valid:
                raise ValueError(f"Expected `{name}` to be {expected}, but got {value!r}.")
        self.rounds = rounds
        self.votes = votes
        self.fraction = fraction
        self.drop_suspects = drop_suspects
        self.keep = keep
        self.head = head
        self.read_batch = read_batch
        self.task = task
        self.verbose = verbose
        self._state = BoundaryState()
        self._plan = RoundPlan()
        self._state_transfer = SpawnStateTransfer(KIND)
        self._recorder = self._create_recorder()
        self._is_fitting = False
        self._trainer_context = TrainerContext()
        self._viewers: dict[SplitName, SampleViewer] = {}

    def _create_recorder(self) -> TrainingDynamicsRecorder:
        return TrainingDynamicsRecorder(self.votes, AdapterOptions(self.head, self.read_batch, self.task))

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_recorder": self._create_recorder(), "_trainer_context": TrainerContext(), "_viewers": {}}

    def _receive_state(self) -> BoundaryState:
        if not self._is_fitting and (state_dict := self._state_transfer.receive()):
            self._state = BoundaryState.from_state_dict(state_dict)
        return self._state

    @property
    def samples(self) -> SampleTable:
        """The `SampleTable` of the latest completed round. Each column has one row per training sample.

        Raises:
            RuntimeError: No round has completed yet, or the callback stopped on an error before one did.
        """
        state = self._receive_state()
        if state.samples is None:
            reason = state.failure or "Call `trainer.fit` with this callback first."
            raise RuntimeError(f"There are no results. {reason}")
        return state.samples

    @property
    def val_samples(self) -> LabelTable | None:
        """The validation set's table after the fit. None without validation data, or with `votes="final"`."""
        return self._receive_state().val_samples

    @property
    def cautions(self) -> list[str]:
        """Warning messages that affect the interpretation of the tables."""
        return describe_low_signal_splits(self._receive_state().low_signal_splits)

    @property
    def history(self) -> list[dict[str, float]]:
        """One dict of metrics per completed round.

        Each has the counts "suspects" and "boundary". A fit with rounds adds "left_out", the mean number of samples
        that a member excluded, and, with validation data, "val_accuracy", "val_balanced_accuracy" and "val_nll".
        Multi-label data has "val_average_precision" instead of balanced accuracy, and rounds are compared by it.
        """
        return self._receive_state().rounds.history

    @property
    def kept_round(self) -> int | None:
        """The 1-based number of the round whose weights the Ensemble kept. None for a fit without rounds."""
        return self._receive_state().rounds.best_round

    def _collect_findings(
        self, classes: Sequence[str] | None, datamodule: AnyDataModule | None = None
    ) -> list[LabelFindings]:
        viewers = self._viewers
        tables: dict[SplitName, LabelTable] = {"train": self.samples}
        if self.val_samples is not None:
            tables["val"] = self.val_samples
        if datamodule is not None:
            loaders = {name: to_loader_list(getattr(datamodule, f"{name}_dataloader")())[0] for name in tables}
            viewers = {name: SampleViewer(make_sequential_loader(loaders[name]), [datamodule]) for name in tables}
        classes = classes or viewers.get("train", SampleViewer()).find_class_names()
        # Results that come from a checkpoint or a spawned process name no task.
        adapter = self._recorder.adapter
        task = infer_task(self.samples.label, 2) if adapter is None else adapter.spec.task
        return [
            SplitDisplay(name, table, viewers.get(name, SampleViewer()), classes).collect_findings(task)
            for name, table in tables.items()
        ]

    def build_report_page(
        self, classes: Sequence[str] | None = None, datamodule: AnyDataModule | None = None
    ) -> Report:
        """Build a `Report` with the label and round sections.

        `datamodule` replaces the data of the last fit, which is unavailable after a fit in spawned processes.
        """
        labels = self._collect_findings(classes, datamodule)
        return Report(
            labels=labels, rounds=self.history, kept_round=self.kept_round, messages=self.cautions, classes=classes
        )

    def report(
        self,
        path: files.StrPath,
        ensemble: Ensemble | None = None,
        loader: Iterable[Batch] | AnyDataModule | None = None,
        classes: Sequence[str] | None = None,
    ) -> None:
        """Write an HTML report with the rounds and the samples that have the lowest label scores.

        Args:
            path: The output file.
            ensemble: A trained Ensemble. If given, the report also compares it with its first member.
            loader: The labeled data for that comparison. A DataModule supplies its test set, or else its validation
                set.
            classes: A name for each class.
        """
        comparison = None
        if ensemble is not None:
            needs_datamodule = self._receive_state().needs_datamodule
            runtime, evaluation_loader = self._trainer_context.prepare_evaluation(ensemble, loader, needs_datamodule)
            comparison = compare_classifiers(runtime, evaluation_loader)
        replace(self.build_report_page(classes), comparison=comparison).write(path)

    def state_dict(self) -> dict[str, Any]:
        return self._receive_state().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Testing an earlier checkpoint must not overwrite the results of the completed fit.
        if self._is_fitting or self._receive_state().samples is None:
            self._state = BoundaryState.from_state_dict(state_dict)
            self._state.failure = None
            self._plan.index = self._state.rounds.index

    def setup(self, trainer: Trainer, pl_module: AnyModule, stage: str) -> None:
        self._is_fitting = stage == "fit"
        if self._is_fitting:
            check_strategy(trainer)
            round_count = self.rounds or (2 if isinstance(pl_module, Ensemble) else 1)
            self._state, self._recorder = BoundaryState(), self._create_recorder()
            self._trainer_context = TrainerContext(trainer.strategy.root_device, trainer.datamodule)
            self._plan = RoundPlan(1 if trainer.fast_dev_run else round_count)
            if round_count > 1:
                rounds.check_setup(trainer, pl_module, len(self.thresholds))
            if isinstance(pl_module, Ensemble):
                pl_module.round_plan, pl_module.sample_mask = self._plan, None

    def on_train_start(self, trainer: Trainer, pl_module: AnyModule) -> None:
        with self._stop_on_error(trainer, "before_training"):
            self._start_training(trainer)

    def _start_training(self, trainer: Trainer) -> None:
        state, size = self._state, len(self._recorder.get_train_loader(trainer).dataset)
        if state.dataset_size not in (None, size):
            raise UnsupportedSetupError(
                f"The checkpoint has predictions for {state.dataset_size} samples, but the training set now has "
                f"{size}. Resume with the same data, or start a new fit."
            )
        if self._plan.count > 1:
            rounds.check_length(trainer, self._plan, is_new=state.dataset_size is None)
            if self._plan.index > 0 and state.rounds.phase is not Phase.BETWEEN_ROUNDS:
                self._apply_leave_outs(_as_ensemble(trainer))
        elif state.rounds.phase is Phase.FINISHED:
            self._state = BoundaryState()
        self._state.dataset_size, self._state.needs_datamodule = size, has_transfer_hooks(trainer.datamodule)
        self._recorder.prepare_adapter(trainer)
        self._schedule_snapshot(trainer)

    def _schedule_snapshot(self, trainer: Trainer) -> None:
        self._recorder.schedule_snapshot(trainer, self._state.batches, self._plan.estimate_batch_count(trainer))

    def _stop_on_error(self, trainer: Trainer, phase: FitPhase) -> AbstractContextManager[None]:
        def describe_error(error: BaseException) -> str:
            self._state.failure = f"BoundarySetCallback stopped on {error!r}."
            return f"{self._state.failure} Training goes on without it."

        return self._catch_errors(trainer, describe_error, phase)

    @property
    def _is_active(self) -> bool:
        return self._state.rounds.phase is not Phase.FINISHED and not self._state.failure

    def on_train_epoch_start(self, trainer: Trainer, pl_module: AnyModule, *_: object, **__: object) -> None:
        """Start a pending round here, after the previous round's validation, checkpoint and scheduler step."""
        state = self._state
        if state.rounds.phase is not Phase.BETWEEN_ROUNDS or state.failure:
            return
        with self._stop_on_error(trainer, "training"):
            ensemble = _as_ensemble(trainer)
            rounds.restart_round(trainer, ensemble, self._plan, len(state.rounds.history))
            state.rounds.phase, state.batches = Phase.TRAINING, 0
            self._apply_leave_outs(ensemble)
            self._schedule_snapshot(trainer)

    # Step-based rounds start within an epoch, and a resumed fit can skip `on_train_epoch_start`.
    on_train_batch_start = on_train_epoch_start  # type: ignore[assignment]

    def draw_leave_outs(self, ensemble: Ensemble, generator: torch.Generator) -> Tensor:
        """Return a `(samples, members)` mask of the rows of `samples` that each member excludes in the next round."""
        thresholds = torch.tensor(self.thresholds).repeat_interleave(len(ensemble.members) // len(self.thresholds))
        is_excluded = draw_random_leave_outs(self.samples.confidence, thresholds, self.fraction, generator)
        return is_excluded | self.samples.suspect[:, None] if self.drop_suspects else is_excluded

    def _apply_leave_outs(self, ensemble: Ensemble) -> None:
        dataset_size = len(ensemble.trainer.train_dataloader.dataset)  # type: ignore[union-attr]
        ensemble.sample_mask = torch.ones(dataset_size, len(ensemble.members), dtype=torch.bool)
        generator = make_generator(int(ensemble.seed), self._plan.index, 1)
        ensemble.sample_mask[self.samples.index] = ~self.draw_leave_outs(ensemble, generator)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: AnyModule, outputs: object, batch: Batch, batch_idx: int
    ) -> None:
        if not self._is_active:
            return
        self._state.batches += 1
        is_snapshot_step = self._state.batches >= self._recorder.next_snapshot_step
        ends_round = self._plan.count > 1 and self._plan.is_round_finished(trainer, batch_idx + 1)
        if not (is_snapshot_step or ends_round):
            return
        with self._stop_on_error(trainer, "after_training" if _is_last_training_batch(trainer) else "training"):
            if is_snapshot_step:
                self._recorder.record_snapshot(trainer, self._state.snapshots, self._state.batches)
                self._schedule_snapshot(trainer)
            if ends_round:
                self._end_round(trainer, is_last=self._plan.index + 1 == self._plan.count)

    def _end_round(self, trainer: Trainer, is_last: bool) -> None:
        state, model = self._state, trainer.lightning_module
        result = self._recorder.score_round(trainer, state.snapshots, state.batches, is_last)
        # Either every rank stores the results, or none does.
        TrainerRuntime(trainer).ranks.raise_if_any_rank_failed()
        state.samples, state.val_samples, state.low_signal_splits = result
        metrics = {
            "suspects": float(state.samples.suspect.sum()),
            "boundary": float((state.samples.subset == BOUNDARY).sum()),
        }
        if self._plan.count > 1:
            ensemble = _as_ensemble(trainer)
            metrics |= rounds.evaluate_round(TrainerRuntime(trainer), ensemble, ProjectData.from_trainer(trainer))
            state.rounds.update_best_round(ensemble, metrics, self.keep, is_last)
        state.rounds.end_round(metrics)
        state.snapshots = SnapshotHistory()
        if is_last:
            state.rounds.finish(model)

    def on_train_end(self, trainer: Trainer, pl_module: AnyModule) -> None:
        """Finalize a fit that has no rounds, or that stopped before the end of its last round."""
        if not self._is_active or is_interrupted(trainer):
            return
        with self._stop_on_error(trainer, "after_training"):
            if self._state.rounds.phase is Phase.BETWEEN_ROUNDS:
                self._state.rounds.finish(pl_module)
            elif trainer.train_dataloader is not None:
                self._end_round(trainer, is_last=True)

    def on_fit_end(self, trainer: Trainer, pl_module: AnyModule) -> None:
        # Resuming a finished run skips `on_train_end`.
        self.on_train_end(trainer, pl_module)
        state, self._is_fitting = self._state, False
        if isinstance(pl_module, Ensemble):
            pl_module.round_plan, pl_module.sample_mask = RoundPlan(), None
        self._send_to_parent(trainer, self._state_transfer, state.state_dict)
        # The block is a collective operation, so every rank must enter it, including ranks without results.
        with self._catch_errors(trainer, describe_logging_error):
            if state.samples is not None and trainer.train_dataloader is not None and not is_interrupted(trainer):
                train, owners = self._recorder.get_train_loader(trainer), [trainer.datamodule, pl_module]
                validation = None if state.val_samples is None else ProjectData.from_trainer(trainer).validation
                self._viewers = {"train": SampleViewer(train, owners), "val": SampleViewer(validation, owners)}
                track_rounds(
                    trainer, state.rounds.history, state.samples, lambda: self._collect_findings(None)[0].suspects
                )
                if self.verbose and TrainerRuntime(trainer).show_progress:
                    summary = format_boundary_summary(state.samples, state.val_samples, self.history, self.kept_round)
                    print(*self.cautions, summary, sep="\n")
