"""Logging to the Trainer's loggers: scalars to all, figures to TensorBoard and W&B, tables and artifacts to W&B."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from lightning_ensemble.auditing.findings import DisplayedSample
from lightning_ensemble.auditing.sample_table import SampleTable
from lightning_ensemble.filters.stacked_ensemble import StackedEnsemble
from lightning_ensemble.metrics import plots
from lightning_ensemble.metrics.comparison import Comparison
from lightning_ensemble.serialization import formats
from lightning_ensemble.utilities import internals
from lightning_ensemble.utilities.error_handling import warn_on_logging_error
from lightning_ensemble.utilities.errors import MissingExtraError, import_optional
from lightning_ensemble.utilities.internals import is_instance_by_name
from lightning_ensemble.utilities.lightning_compat import Trainer
from lightning_ensemble.utilities.seeding import preserve_rng_state
from lightning_ensemble.utilities.text import get_class_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Tracker:
    """Wraps the loggers of rank 0. Figures and tables are built only if a logger supports them."""

    def __init__(self, trainer: Trainer) -> None:
        self.step = trainer.global_step
        self.loggers = list(trainer.loggers) if trainer.is_global_zero else []
        # These come from either Lightning package, and have methods that `Logger` lacks.
        self.wandb: list[Any] = [each for each in self.loggers if is_instance_by_name(each, "WandbLogger")]
        self.tensorboard: list[Any] = [each for each in self.loggers if is_instance_by_name(each, "TensorBoardLogger")]

    def log_series(self, axis: str, points: Sequence[Mapping[str, float]]) -> None:
        """Log `points` as `AXIS/NAME`, against `axis`, which counts from 1, instead of the training step."""
        for logger in self.wandb:
            logged_axis = internals.get_logged_name(logger, axis)
            logger.experiment.define_metric(f"{logged_axis}/*", step_metric=logged_axis)
        for axis_value, values in enumerate(points, 1):
            metrics = {axis: axis_value} | {f"{axis}/{name}": value for name, value in values.items()}
            for logger in self.loggers:
                logger.log_metrics(metrics, axis_value if logger in self.tensorboard else self.step)

    def log_figure(self, name: str, draw: Callable[[], "Figure"]) -> None:
        """Log the figure that `draw` returns to W&B and TensorBoard. Without matplotlib, nothing is logged."""
        if not self.wandb and not self.tensorboard:
            return
        try:
            figure = draw()
        except MissingExtraError:
            return
        for logger in self.wandb:
            logger.log_image(name, [figure])
        for logger in self.tensorboard:
            logger.experiment.add_figure(name, figure, self.step, close=False)

    def log_suspects(self, find: Callable[[], Sequence[DisplayedSample]]) -> None:
        """Log the samples that `find` returns as a W&B table."""
        for logger in self.wandb:
            image_class = import_optional("wandb", "wandb").Image
            suspects, rows = find(), []
            # The sample's text, or the columns of its table row.
            input_columns = list(suspects[0].preview.cells) if suspects else []
            for suspect in suspects:
                name, pixels, cells = suspect.preview
                image = None if pixels is None else image_class(pixels)
                inputs = map(cells.get, input_columns)
                rows.append([name, image, suspect.label, suspect.suggested, suspect.score, *inputs])
            columns = ["sample", "image", "label", "suggested", "score", *(f"input/{name}" for name in input_columns)]
            logger.log_table("suspects", columns, rows)

    def log_class_tables(self, comparison: Comparison, classes: Sequence[str] | None) -> None:
        """Log W&B tables of the per-class metrics and of the nonzero confusion matrix cells, if the task has them."""
        for logger in self.wandb:
            if rows := [asdict(scores) for scores in comparison.compute_per_class_scores(classes)]:
                logger.log_table("classes", ["class", *list(rows[0])[2:]], [list(row.values())[1:] for row in rows])
            if counts := comparison.task.metrics.count_confusions(comparison.ensemble, comparison.labels):
                cells = [[*(get_class_name(label, classes) for label in pair), counts[pair]] for pair in sorted(counts)]
                logger.log_table("confusion", ["true", "predicted", "samples"], cells)

    def log_html(self, name: str, path: Path) -> None:
        """Log the HTML file at `path` to W&B."""
        for logger in self.wandb:
            page = import_optional("wandb", "wandb").Html(path.read_text("utf-8"), inject=False)
            logger.log_metrics({name: page}, self.step)

    def log_model_files(self, name: str, paths: Sequence[Path]) -> None:
        """Upload the files and directories at `paths` as one artifact, to each W&B logger with `log_model`."""
        for logger in filter(internals.is_model_logging_enabled, self.wandb):
            artifact = import_optional("wandb", "wandb").Artifact(f"{name}-{logger.experiment.id}", type="model")
            for path in paths:
                (artifact.add_dir if path.is_dir() else artifact.add_file)(str(path), name=path.name)
            logger.experiment.log_artifact(artifact)

    def log_artifact(self, name: str, content: Callable[[], dict[str, Any]]) -> None:
        """Upload `content()` as `NAME.pt`, to each W&B logger with `log_model`."""
        if any(map(internals.is_model_logging_enabled, self.wandb)):
            with tempfile.TemporaryDirectory() as directory:
                formats.save(content(), path := Path(directory) / f"{name}.pt")
                self.log_model_files(name, [path])


def track_filters(trainer: Trainer, fitted: Sequence[StackedEnsemble], saved: Callable[[], dict[str, Any]]) -> None:
    """Log the validation metrics and figures, and `saved()` as an artifact. Every rank must make the call."""
    tracker, cross_fitted = Tracker(trainer), fitted[0].results.cross_fitted
    metrics = {} if cross_fitted is None else cross_fitted.get_logged_metrics()
    # `LightningModule.log` raises once the fit has ended.
    trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
    with preserve_rng_state():
        for logger in tracker.loggers if metrics else ():
            logger.log_metrics(metrics, tracker.step)
        if (validation := fitted[0].results.validation) is not None and validation.accuracy_by_probe_count:
            accuracies, baseline = validation.accuracy_by_probe_count, ("Base model", validation.base["accuracy"])
            tracker.log_series("version", [{"val_accuracy": accuracy} for accuracy in accuracies])
            plot = partial(plots.plot_accuracy_by_size, accuracies, baseline, "Probes")
            tracker.log_figure("accuracy_by_version", plot)
        if (calibration := fitted[0].results.calibration) is not None:
            curves = {"Validation data": (calibration.error_score, calibration.is_incorrect)}
            tracker.log_figure("val_error_by_share", partial(plots.plot_risk_coverage, curves))
        tracker.log_artifact("filters", saved)
        for logger in tracker.loggers:
            logger.save()


def track_rounds(
    trainer: Trainer,
    history: Sequence[Mapping[str, float]],
    samples: SampleTable,
    find_suspects: Callable[[], Sequence[DisplayedSample]],
) -> None:
    """Log each round's metrics, the label scores, the suspects and, if there were several rounds, the weights."""
    tracker = Tracker(trainer)
    with preserve_rng_state():
        tracker.log_series("round", history)
        tracker.log_figure("label_scores", partial(plots.plot_label_scores, samples.score, samples.suspect))
        tracker.log_suspects(find_suspects)
        if len(history) > 1:
            tracker.log_artifact("ensemble", trainer.lightning_module.state_dict)


def track_run(
    trainer: Trainer,
    metrics: Mapping[str, float],
    comparison: Comparison,
    classes: Sequence[str] | None,
    model_paths: Sequence[Path],
    report_path: Path,
) -> None:
    """Log a recipe's metrics, figures, class tables, report and model artifact, and finalize the loggers."""
    tracker = Tracker(trainer)
    with warn_on_logging_error():
        for logger in tracker.loggers:
            logger.log_metrics(dict(metrics), tracker.step)
        for name, plot in plots.get_comparison_plots(comparison, classes).items():
            tracker.log_figure(name, plot)
        tracker.log_class_tables(comparison, classes)
        tracker.log_html("report", report_path)
        tracker.log_model_files("model", model_paths)
        for logger in tracker.loggers:
            logger.finalize("success")
