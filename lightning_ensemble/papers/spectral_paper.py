"""The spectral paper's experiment: small networks, their combiners, and one recursion."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import lightning.pytorch as lightning
import torch
from torch import Tensor

from lightning_ensemble.auditing.sample_table import SUBSET_NAMES
from lightning_ensemble.callbacks.boundary_set import BoundarySetCallback
from lightning_ensemble.data.datamodules import IndexedDataModule
from lightning_ensemble.data.sources import Gaussians
from lightning_ensemble.data.sources.in_memory import InMemoryData
from lightning_ensemble.ensemble.levenberg_marquardt import LevenbergMarquardtEnsemble
from lightning_ensemble.functional import spectral_partition, spectral_scores
from lightning_ensemble.functional.leave_outs import draw_random_leave_outs
from lightning_ensemble.functional.spectral import CONSISTENT
from lightning_ensemble.metrics import plots
from lightning_ensemble.papers.common import Plane, StudySetup, compute_outputs
from lightning_ensemble.reporting.report import Report
from lightning_ensemble.utilities.lightning_compat import Callback, Trainer
from lightning_ensemble.utilities.seeding import make_generator

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The sweeps span each setting's range, and include its default: 0.7 and 0.5.
_THRESHOLDS = (0.0, 0.2, 0.4, 0.6, 0.7, 0.8, 1.0)
_FRACTIONS = (0.1, 0.3, 0.5, 0.7, 0.9)
# The batch size is small because all 2,500 members of the default study process a batch at once.
_BATCH_SIZE = 200


def compute_run_errors(ensemble: LevenbergMarquardtEnsemble, data: InMemoryData) -> dict[str, Tensor]:
    """Return the test error rates in percent: one per run, or a single one for each level-2 combiner."""
    totals: dict[str, Tensor] = {}
    with ensemble.cache_stacked_weights():
        for inputs, labels in data.loader(data.test, batch_size=_BATCH_SIZE):
            probabilities = ensemble.member_probabilities(inputs)
            by_run = ensemble.within_runs(probabilities)
            vote_fractions = (probabilities[..., 1] > 0.5).unflatten(1, (ensemble.runs, -1)).float().mean(2)
            predictions = {
                "member": vote_fractions,
                "majority": (vote_fractions.sub(0.5).sign() + 1) / 2,
                "spectral": by_run.argmax(2),
                "level_2_majority": ((vote_fractions > 0.5).float().mean(1, keepdim=True).sub(0.5).sign() + 1) / 2,
                "level_2_spectral": ensemble.across_runs(by_run).argmax(2),
            }
            for name, predicted in predictions.items():
                totals[name] = totals.get(name, 0) + (predicted - labels[:, None]).abs().sum(0)
    return {name: 100 * total / len(data.test) for name, total in totals.items()}


def _compute_training_votes(ensemble: LevenbergMarquardtEnsemble, data: InMemoryData) -> Tensor:
    """Return each member's predicted class for each training sample, `(samples, runs, members)`."""
    loader = data.loader(data.train, batch_size=_BATCH_SIZE)
    votes = compute_outputs(lambda inputs: ensemble.member_probabilities(inputs).argmax(2), loader)
    return votes.unflatten(1, (ensemble.runs, -1))


class FirstRoundRecorder(Callback):
    """Records the results of the first round. It must precede `boundary`, which reinitializes the members."""

    def __init__(self, boundary: BoundarySetCallback, data: InMemoryData) -> None:
        self.boundary = boundary
        self.data = data
        self.errors: dict[str, Tensor] = {}

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LevenbergMarquardtEnsemble) -> None:  # type: ignore[override]
        if self.boundary.history and not self.errors:
            self.errors = compute_run_errors(pl_module, self.data)
            self.confidence = self.boundary.samples.confidence
            self.votes = _compute_training_votes(pl_module, self.data)


@dataclass
class SpectralStudy:
    """The experiment `spectral_paper`. In the paper, `members` is B, `runs` N, `threshold` threshB, `fraction` bf."""

    members: int = 50
    runs: int = 50
    hidden: int = 3
    cycles: int = 50
    threshold: float | Sequence[float] = 0.7
    fraction: float = 0.5
    penalty: float = 0.0
    input_penalty: float = 0.0

    def build_ensemble(self, data: InMemoryData, runs: int) -> LevenbergMarquardtEnsemble:
        features = data.model_arguments()["in_features"]
        return LevenbergMarquardtEnsemble(
            features, self.members, self.hidden, self.penalty, self.input_penalty, combiner="spectral", runs=runs
        )

    def fit(self, ensemble: LevenbergMarquardtEnsemble, data: InMemoryData, rounds: int, *callbacks: Callback) -> None:
        """Train `ensemble` on the CPU for `rounds` times `cycles` cycles, with the whole training set as one batch."""
        trainer = lightning.Trainer(
            max_epochs=rounds * self.cycles,
            devices=1,
            accelerator="cpu",
            callbacks=list(callbacks),
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        trainer.fit(ensemble, IndexedDataModule(data.loader(data.train, batch_size=len(data.train))))

    def fit_with_mask(self, data: InMemoryData, left_out: Tensor) -> LevenbergMarquardtEnsemble:
        """Train an ensemble whose members exclude the samples in the `(samples, members)` mask `left_out`."""
        ensemble = self.build_ensemble(data, left_out.shape[1] // self.members)
        ensemble.sample_mask = ~left_out
        self.fit(ensemble, data, 1)
        return ensemble

    def run_recursion(self, data: InMemoryData) -> tuple[FirstRoundRecorder, LevenbergMarquardtEnsemble]:
        """Train for two rounds. Return the results of the first round, and the ensemble after the second."""
        boundary = BoundarySetCallback(
            2, votes="final", threshold=self.threshold, fraction=self.fraction, drop_suspects=False, keep="last"
        )
        first_round = FirstRoundRecorder(boundary, data)
        ensemble = self.build_ensemble(data, self.runs)
        self.fit(ensemble, data, 2, first_round, boundary)
        return first_round, ensemble

    def _fit_sweep(self, data: InMemoryData, confidence: Tensor) -> LevenbergMarquardtEnsemble:
        """Train an ensemble with one run for each of `_THRESHOLDS`, and then one for each of `_FRACTIONS`."""
        mean_threshold = float(torch.tensor(self.threshold).float().mean())
        settings = [(threshold, self.fraction) for threshold in _THRESHOLDS]
        settings += [(mean_threshold, fraction) for fraction in _FRACTIONS]
        generator = make_generator(data.seed)
        masks = [
            draw_random_leave_outs(confidence, torch.full((self.members,), threshold), fraction, generator)
            for threshold, fraction in settings
        ]
        return self.fit_with_mask(data, torch.cat(masks, 1))

    def prepare(self, setup: StudySetup) -> Callable[[], Report]:
        return partial(self._run, setup.data)

    def _run(self, data: InMemoryData) -> Report:
        first_round, ensemble = self.run_recursion(data)
        metrics: dict[str, float] = {}
        for stage, errors in (("no_recursion", first_round.errors), ("recursion", compute_run_errors(ensemble, data))):
            metrics |= {f"error/{stage}/{name}": float(by_run.mean()) for name, by_run in errors.items()}
        metrics["ensemble/test_accuracy"] = 1 - metrics["error/recursion/level_2_spectral"] / 100
        sweep = self._fit_sweep(data, first_round.confidence)
        figures = {
            "Cumulative h of one run": _plot_cumulative_scores(first_round.votes[:, 0], data.train.targets),
            "One recursion, by threshold and fraction": _plot_sweep(
                sweep, data, metrics["error/no_recursion/spectral"]
            ),
        }
        if isinstance(data, Gaussians):
            with ensemble.cache_stacked_weights():
                figures["Decision boundaries"] = _plot_boundaries(data, first_round.confidence, ensemble, sweep)
        title = f"Spectral partitioning on {type(data).__name__}. Errors are in percent."
        return Report(title, metrics=metrics, figures=figures)


def _plot_cumulative_scores(votes: Tensor, labels: Tensor) -> "Figure":
    figure, axes = plots.create_figure(1, 2)
    is_remaining = spectral_partition(votes, labels) != CONSISTENT
    masks = {"First subset": torch.ones_like(is_remaining), "Second subset": is_remaining}
    for ax, (title, mask) in zip(axes, masks.items(), strict=True):
        scores = spectral_scores(votes[mask], labels[mask]) if mask.any() else labels[mask]
        for label in (0, 1):
            ax.plot(scores[labels[mask] == label].sort(descending=True).values.cumsum(0), label=f"Class {label + 1}")
        ax.set(title=title, xlabel="Samples, by descending h", ylabel="Cumulative h")
        ax.legend(frameon=False)
    return figure


def _plot_sweep(sweep: LevenbergMarquardtEnsemble, data: InMemoryData, baseline_error: float) -> "Figure":
    votes_by_run = _compute_training_votes(sweep, data).unbind(1)
    subsets = torch.stack([spectral_partition(votes, data.train.targets) for votes in votes_by_run])
    errors = compute_run_errors(sweep, data)["spectral"]
    baseline = ("No recursion", baseline_error)
    figure, axes = plots.create_figure(2, 2)
    for column, name, values, runs in (
        (0, "Threshold", _THRESHOLDS, slice(len(_THRESHOLDS))),
        (1, "Fraction", _FRACTIONS, slice(len(_THRESHOLDS), None)),
    ):
        series = {"One run": errors[runs].tolist()}
        plots.draw_lines(axes[column], values, series, baseline, xlabel=name, ylabel="Test error, %")
        sizes = {subset: (subsets[runs] == index).float().mean(1).tolist() for index, subset in enumerate(SUBSET_NAMES)}
        plots.draw_lines(axes[2 + column], values, sizes, xlabel=name, ylabel="Fraction of the training set")
    return figure


def _plot_boundaries(
    data: Gaussians, confidence: Tensor, ensemble: LevenbergMarquardtEnsemble, sweep: LevenbergMarquardtEnsemble
) -> "Figure":
    plane = Plane(data)
    figure, axes = plots.create_figure(2, 2, (4.6, 4.2))
    members, combined = [], []
    for points in plane.grid.split(_BATCH_SIZE):
        probabilities = ensemble.member_probabilities(points)
        members.append(probabilities[:, :4, 1].clone())
        combined.append(ensemble.combine(probabilities)[:, 1])
    by_fraction = sweep.within_runs(sweep.member_probabilities(plane.grid))[:, len(_THRESHOLDS) :, 1]
    for member, color in zip(torch.cat(members).T, plots.COLORS, strict=False):
        plane.draw_boundary(axes[0], member, color)
    plane.draw_boundary(axes[1], torch.cat(combined), plots.COLORS[0], "Combined")
    for fraction, probability, color in zip(_FRACTIONS, by_fraction.T, plots.COLORS, strict=True):
        plane.draw_boundary(axes[2], probability, color, f"Fraction {fraction}")
    for ax, title in zip(axes, ("Four members", "The spectral combiner", "The combiner, by fraction"), strict=False):
        plane.draw_points(ax, title)
    x, y = plane.points.T.numpy()
    scatter = axes[3].scatter(x, y, c=confidence, s=4 + 26 * confidence, cmap="viridis_r", vmin=0, vmax=1)
    figure.colorbar(scatter, ax=axes[3])
    axes[3].set(aspect="equal", title="Confidence of being on the boundary")
    angles = torch.linspace(0, 2 * torch.pi, 100)
    circle = torch.tensor(data.BAYES_CENTER) + data.BAYES_RADIUS * torch.stack([angles.cos(), angles.sin()], 1)
    for ax in axes:
        ax.plot(*circle.T, "k--", label="Bayes")
        ax.legend(frameon=False, loc="upper right")
    return figure
