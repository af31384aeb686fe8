"""Validation, restart and evaluation of an Ensemble's training rounds."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Literal

import torch
from torch import Tensor, nn

from lightning_ensemble.adapters.runtime import Runtime, TrainerRuntime
from lightning_ensemble.data.batches import Batch
from lightning_ensemble.data.datamodules import ProjectData
from lightning_ensemble.ensemble.module import Ensemble
from lightning_ensemble.ensemble.training import RoundPlan
from lightning_ensemble.features.extraction import map_batches_gathered
from lightning_ensemble.serialization.schemas import define_schema
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.internals import is_instance_by_name
from lightning_ensemble.utilities.lightning_compat import Trainer
from lightning_ensemble.utilities.seeding import make_generator, preserve_rng_state, seed_globals

RoundSelection = Literal["best", "last"]

_INCOMPATIBLE_CALLBACKS = {
    "EarlyStopping": "would end the whole fit within a round",
    "WeightAveraging": "would average unrelated weights from different rounds",
    "StochasticWeightAveraging": "would average unrelated weights from different rounds",
}

_ROUND_METRICS = ("accuracy", "balanced_accuracy", "nll", "average_precision")


class Phase(Enum):
    """The phase of a fit. A fit without rounds counts as one round."""

    TRAINING = "training"
    BETWEEN_ROUNDS = "between rounds"
    FINISHED = "finished"


@define_schema("phase", "history", "best_round", "best_weights")
@dataclass
class RoundState:
    """The progress of a fit's rounds.

    Attributes:
        history: The counts and validation metrics of each completed round.
        best_round: The 1-based number of the round whose weights the fit ends with, or None in a fit without rounds.
        best_weights: A copy of that round's weights, while the members train in a later round.
    """

    phase: Phase = Phase.TRAINING
    history: list[dict[str, float]] = field(default_factory=list)
    best_round: int | None = None
    best_weights: dict[str, Tensor] | None = None

    @property
    def index(self) -> int:
        """The 0-based index of the round whose weights the members hold."""
        return len(self.history) - (self.phase is not Phase.TRAINING)

    def update_best_round(
        self, ensemble: Ensemble, values: dict[str, float], keep: RoundSelection, is_last: bool
    ) -> None:
        """Select the current round if its metrics `values` are the best so far, or if `keep` is "last"."""
        if keep == "last" or self.best_round is None or _is_better(values, self.history[self.best_round - 1]):
            self.best_round = self.index + 1
            self.best_weights = None if is_last or keep == "last" else _copy_state_dict(ensemble)

    def end_round(self, values: dict[str, float]) -> None:
        self.history.append(values)
        self.phase = Phase.BETWEEN_ROUNDS

    def finish(self, model: nn.Module) -> None:
        """Load the weights of the selected round into `model`."""
        if self.best_weights is not None:
            model.load_state_dict(self.best_weights)
        self.best_weights = None
        self.phase = Phase.FINISHED


def check_setup(trainer: Trainer, model: nn.Module, threshold_count: int) -> None:
    """Raise if `trainer` or `model` cannot train in rounds."""
    if not isinstance(model, Ensemble):
        raise UnsupportedSetupError(
            f"Rounds need an `Ensemble`, but got {type(model).__name__}. To audit one model, omit `rounds`."
        )
    if model.factory.make_member is None:
        raise UnsupportedSetupError(
            "Rounds restart the members, so they need `Ensemble(make_member)`, not `from_members`. With 'ddp_spawn', "
            "`make_member` must be picklable, which a lambda is not. To only audit, pass `rounds=1`."
        )
    model.get_indexed_data("Rounds")
    if trainer.max_epochs == -1 and trainer.max_steps == -1:
        raise UnsupportedSetupError("Rounds divide the fit evenly, so they need `max_epochs` or `max_steps`.")
    for name, reason in _INCOMPATIBLE_CALLBACKS.items():
        if any(is_instance_by_name(callback, name) for callback in trainer.callbacks):
            raise UnsupportedSetupError(f"{name} {reason}. Remove it, or pass `rounds=1`.")
    if threshold_count not in (1, model.runs):
        raise UnsupportedSetupError(
            f"Expected one `threshold`, or one for each of {model.runs} runs, but got {threshold_count}."
        )


def check_length(trainer: Trainer, plan: RoundPlan, is_new: bool) -> None:
    """Raise if the fit has fewer epochs or steps than `plan` has rounds, or if it started without rounds."""
    if plan.get_length(trainer) < plan.count:
        unit = "max_steps" if plan.counts_steps(trainer) else "max_epochs"
        raise UnsupportedSetupError(f"{plan.count} rounds need `{unit}` of at least {plan.count}.")
    if is_new and trainer.global_step > 0:
        raise UnsupportedSetupError(
            f"Rounds cannot join a fit that began without them (`global_step={trainer.global_step}`). "
            "Start a new fit with a new Trainer."
        )


def restart_round(trainer: Trainer, ensemble: Ensemble, plan: RoundPlan, index: int) -> None:
    """Reinitialize the members, optimizers and schedulers. The weights depend only on `ensemble.seed` and `index`."""
    with preserve_rng_state():
        seed_globals(make_generator(int(ensemble.seed), index, 0).initial_seed())
        ensemble.restart(TrainerRuntime(trainer).ranks)
    # Set after the restart, so that a failed restart leaves the previous round running.
    plan.index = index
    ensemble.zero_grad()
    trainer.strategy.setup_optimizers(trainer)


def evaluate_round(runtime: Runtime, ensemble: Ensemble, data: ProjectData) -> dict[str, float]:
    """Fit the round's combiner, and return the round's metrics."""
    ensemble.fit_combiner_with(runtime, data.train)
    mask = ensemble.sample_mask
    values = {"left_out": 0.0 if mask is None else float((~mask).sum() / len(ensemble.members))}
    if data.validation is None:
        return values
    task = ensemble.find_task(runtime, data.validation, infers_multi_label=False)

    def predict_batch(batch: Batch) -> tuple[Tensor, Tensor]:
        probabilities, labels, _ = ensemble.engine.predict_batch(batch)
        return ensemble.combine(probabilities, task), labels

    probabilities, labels = map_batches_gathered(runtime, data.validation, predict_batch, "Scoring the round")
    is_labeled = task.is_labeled(labels)
    scores = task.metrics.compute_metrics(probabilities[is_labeled], labels[is_labeled])
    return values | {f"val_{name}": scores[name] for name in _ROUND_METRICS if name in scores}


def _is_better(new: dict[str, float], best: dict[str, float]) -> bool:
    """Return whether the validation metrics `new` are better than `best`.

    Accuracy alone would favor a round that ignores a rare class. The NLL only breaks ties: on noisy validation labels,
    it favors a round that fitted the noise.
    """
    if "val_accuracy" not in new:
        return True
    names = {"val_average_precision"} & new.keys() or {"val_accuracy", "val_balanced_accuracy"} & best.keys()
    new_rank, best_rank = ((sum(metrics[name] for name in names), -metrics["val_nll"]) for metrics in (new, best))
    return new_rank > best_rank


def _copy_state_dict(ensemble: Ensemble) -> dict[str, Tensor]:
    return {name: value.to("cpu", copy=True) for name, value in ensemble.state_dict().items() if torch.is_tensor(value)}
