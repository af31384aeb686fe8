"""The filter paper's experiments: images, with baselines, and a toy problem that shows decision boundaries."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import lightning.pytorch as lightning
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_ensemble.callbacks.filter_training import FilterTrainingCallback
from lightning_ensemble.data.batches import Batch
from lightning_ensemble.data.label_shuffle import LabelShuffleDataModule
from lightning_ensemble.data.sources.images.decoding import scale_pixels
from lightning_ensemble.data.sources.in_memory import InMemoryData
from lightning_ensemble.ensemble.module import Ensemble
from lightning_ensemble.filters.settings import FilterSettings
from lightning_ensemble.functional import maximum_response, positive_indication
from lightning_ensemble.functional.filters import HISTORY_INTERVAL, compute_batch_metrics
from lightning_ensemble.metrics import plots
from lightning_ensemble.models.classifiers import Classifier
from lightning_ensemble.papers.common import (
    Plane,
    StudySetup,
    compute_accuracy,
    compute_outputs,
    compute_temperature_scaled_nll,
)
from lightning_ensemble.reporting.report import Report
from lightning_ensemble.serialization import formats
from lightning_ensemble.utilities.lightning_compat import AnyModule, Callback, Trainer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The metric name and the legend of each training curve.
_CURVES = {
    "kept_accuracy": "Kept class",
    "other_accuracy": "Other classes",
    "misassignment": "Misassigned to the kept class",
}
# The number of images that fit in one row of the report.
_IMAGES_PER_ROW = 8
# The number of snapshots per fit, so that a snapshot's index is a percentage of the fit.
_SNAPSHOT_COUNT = 100
# The snapshots whose decision regions are plotted: the first, two early ones, and the last.
_PLOTTED_SNAPSHOTS = (0, 3, 20, 100)


def _make_filter_settings(setup: StudySetup) -> FilterSettings:
    return FilterSettings.paper(**{"seed": setup.config["seed"]} | setup.config["filters"])


def _name_curve_values(prefix: str, values: Tensor) -> dict[str, float]:
    return {prefix + name: value for name, value in zip(_CURVES, values.tolist(), strict=True)}


def _get_curve_series(history: Tensor) -> dict[str, list[float]]:
    """Return the columns of the `(steps, curves)` `history` by legend."""
    return dict(zip(_CURVES.values(), history.T.tolist(), strict=True))


class _MultipleCheck:
    """The paper's "multiple check": the predictions of the first 1, 2, 3... probes, under each decision rule.

    `loader` is iterated several times, and therefore must not shuffle.
    """

    def __init__(self, filters: FilterTrainingCallback, model: nn.Module, loader: Iterable[Batch]) -> None:
        predictor = filters.predictor(model)

        def predict_by_rule(inputs: Tensor) -> Tensor:
            matrix = predictor.responses(inputs)
            scores = [maximum_response(matrix), positive_indication(matrix), predictor.member_probabilities(inputs)]
            return torch.stack(scores, 1).cumsum(2).argmax(3)

        # The shape is `(samples, rules, probes)`.
        predictions = compute_outputs(predict_by_rule, loader)
        self.history = filters.fitted(model)[0].head.get_tensors("history")[0]
        self.base_logits = compute_outputs(model.eval(), loader)
        labels = torch.cat([batch[1] for batch in loader])
        self.base_accuracy = compute_accuracy(self.base_logits, labels)
        rules = ("maximum_response", "positive_indication", "unfiltered")
        self.accuracies = dict(zip(rules, (predictions == labels[:, None, None]).float().mean(0).tolist(), strict=True))
        self.predicted_labels = predictions[:, 0, -1]
        is_base_correct = self.base_logits.argmax(1) == labels
        self.is_corrected = (self.predicted_labels == labels) & ~is_base_correct
        self.is_regressed = (self.predicted_labels != labels) & is_base_correct

    def compute_metrics(self) -> dict[str, float]:
        """Return the accuracies, the counts of changed samples, and the endpoints of the training curves."""
        metrics = {
            "accuracy/base": self.base_accuracy,
            **{f"accuracy/{rule}": by_probe_count[-1] for rule, by_probe_count in self.accuracies.items()},
            "accuracy/one_version": self.accuracies["maximum_response"][0],
            "corrected": float(self.is_corrected.sum()),
            "spoilt": float(self.is_regressed.sum()),
        }
        if self.history is not None:
            metrics |= _name_curve_values("training/first_", self.history.mean(0)[0])
            metrics |= _name_curve_values("training/last_", self.history.mean(0)[-10:].mean(0))
        return metrics

    def plot_curves(self) -> "Figure":
        """Plot the filters' training curves, and the accuracy against the number of probes."""
        figure, axes = plots.create_figure(1, 2)
        if self.history is not None:
            steps = range(0, self.history.shape[1] * HISTORY_INTERVAL, HISTORY_INTERVAL)
            curves = _get_curve_series(self.history.mean(0))
            plots.draw_lines(axes[0], steps, curves, xlabel="Step", ylabel="Fraction of the training batch")
        series = {rule.replace("_", " ").capitalize(): values for rule, values in self.accuracies.items()}
        counts = range(1, len(series["Unfiltered"]) + 1)
        plots.draw_lines(
            axes[1], counts, series, ("Base model", self.base_accuracy), xlabel="Probes", ylabel="Accuracy"
        )
        return figure

    def plot_changed_images(self, data: InMemoryData) -> "Figure":
        figure, axes = plots.create_figure(2, _IMAGES_PER_ROW, (1.25, 1.6))
        for ax in axes:
            ax.axis("off")
        for row_axes, mask in (
            (axes[:_IMAGES_PER_ROW], self.is_corrected),
            (axes[_IMAGES_PER_ROW:], self.is_regressed),
        ):
            for ax, index in zip(row_axes, mask.nonzero()[:, 0].tolist(), strict=False):
                (image,) = data.test.inputs[data.test.rows[[index]]]
                ax.imshow(scale_pixels(image).expand(3, -1, -1).permute(1, 2, 0))
                before, after = int(self.base_logits[index].argmax()), int(self.predicted_labels[index])
                ax.set_title(f"{data.classes[before]}\nto {data.classes[after]}", fontsize=8, parse_math=False)
        return figure

    def plot_changed_points(self, plane: Plane, regions: Tensor) -> "Figure":
        figure, (ax,) = plots.create_figure(size=(5.5, 5.5))
        plane.draw_regions(ax, regions, "Maximum response")
        for mask, marker, label in ((self.is_corrected, "o", "Corrected"), (self.is_regressed, "s", "Regressed")):
            x, y = plane.points[mask].T.numpy()
            ax.scatter(x, y, s=70, marker=marker, facecolors="none", edgecolors="black", label=label)
        ax.legend(frameon=False)
        return figure


@dataclass
class ImageStudy:
    """The experiment `filter_paper`, which compares the paper's filters with baselines on images.

    Args:
        per_class: If set, train the base model on only the first `per_class` images of each class.
        filters_on_all: Whether to fit the filters on the whole training set despite `per_class`.
        deep_ensemble: The number of networks in the deep ensemble baseline. The first is the base model.
        refine_steps: The step count of the baseline that trains the base model's head further. 0 skips it.
        bases: A directory that caches the trained networks, for recipes that differ only in their filters.
    """

    per_class: int | None = None
    filters_on_all: bool = False
    deep_ensemble: int = 3
    refine_steps: int = 10_000
    bases: str | None = None

    def prepare(self, setup: StudySetup) -> Callable[[], Report]:
        return partial(self._run, setup, _make_filter_settings(setup))

    def _train_network(self, setup: StudySetup, loader: Iterable[Batch], index: int) -> AnyModule:
        config = setup.config
        lightning.seed_everything(1000 * config["seed"] + index, verbose=False)
        model = setup.build_model()
        recipe = {name: config[name] for name in ("data", "model", "trainer")} | {"per_class": self.per_class}
        cache_path = None if self.bases is None else Path(self.bases) / f"seed-{config['seed']}-network-{index}.pt"
        if cache_path is not None and cache_path.exists():
            saved = formats.load("network", cache_path)
            if saved["recipe"] != recipe:
                raise ValueError(f"{cache_path} was trained with other settings. Choose another `study.bases`.")
            model.load_state_dict(saved["weights"])
        else:
            setup.build_trainer(config["trainer"], model).fit(model, loader)
            if cache_path is not None:
                content = {"recipe": recipe, "weights": dict(model.state_dict())}
                formats.save(formats.add_format_header("network", content), cache_path)
        return model.eval()

    def _score_refined_head(self, setup: StudySetup, model: Any, loader: Iterable[Batch]) -> float:
        """Return the test accuracy after training a copy of the head of `model` for `refine_steps` more steps."""
        encoder = model.net[:-1]
        head = Classifier(copy.deepcopy(model.net[-1]), lr=model.lr)
        with torch.no_grad():
            batches = [(encoder(inputs), target) for inputs, target in loader]
        dataset = TensorDataset(*map(torch.cat, zip(*batches, strict=True)))
        settings = setup.config["trainer"]
        trainer = setup.build_trainer(settings, max_epochs=-1, max_steps=self.refine_steps, enable_progress_bar=False)
        trainer.fit(head.train(), DataLoader(dataset, setup.data.batch_size, shuffle=True))
        logits = compute_outputs(lambda inputs: head(encoder(inputs)), setup.data.test_dataloader())
        return compute_accuracy(logits, setup.data.test.targets)

    def _run(self, setup: StudySetup, settings: FilterSettings) -> Report:
        data, config = setup.data, setup.config
        train = data.train_dataloader()
        if self.per_class is not None:
            train = LabelShuffleDataModule(train, per_class=self.per_class, seed=config["seed"]).train_dataloader()
        networks = [self._train_network(setup, train, index) for index in range(max(1, self.deep_ensemble))]
        base = networks[0]
        show_progress = config["trainer"].get("enable_progress_bar", True)
        filter_data = data.train_dataloader() if self.filters_on_all else train
        filters = FilterTrainingCallback(settings).fit(base, filter_data, data.val_dataloader(), show_progress)
        check = _MultipleCheck(filters, base, data.test_dataloader())
        default_filters = FilterTrainingCallback().fit(base, filter_data, data.val_dataloader(), show_progress)
        metrics = check.compute_metrics()
        if self.refine_steps:
            metrics["accuracy/refined_head"] = self._score_refined_head(setup, base, train)
        models = {
            "deep_ensemble": Ensemble.from_members(networks),
            "default_filters": default_filters.predictor(base),
            "filters": filters.predictor(base),
        }
        outputs = {name: compute_outputs(model, data.test_dataloader()) for name, model in models.items()}
        for name, probabilities in (outputs | {"base": check.base_logits.softmax(1)}).items():
            metrics[f"accuracy/{name}"] = compute_accuracy(probabilities, data.test.targets)
            metrics[f"nll/{name}"] = float(F.nll_loss(probabilities.clamp_min(1e-30).log(), data.test.targets))
        metrics["nll/temperature"] = compute_temperature_scaled_nll(base, data)
        metrics["ensemble/test_accuracy"] = metrics["accuracy/filters"]
        figures = {
            "Filter training, and the multiple check": check.plot_curves(),
            "Samples corrected (above) and regressed (below)": check.plot_changed_images(data),
        }
        return Report("Filter training, as in the paper", metrics=metrics, figures=figures)


class _SnapshotRecorder(Callback):
    """Records the decision regions and the training curves at evenly spaced steps of a fit."""

    def __init__(self, plane: Plane, kept_class: int) -> None:
        self.plane = plane
        self.kept_classes = torch.tensor([kept_class])
        self.steps: list[int] = []
        self.regions: list[Tensor] = []
        self.curves: list[Tensor] = []

    @torch.no_grad()
    def on_train_batch_start(self, trainer: Trainer, pl_module: AnyModule, *_: object) -> None:  # type: ignore[override]
        if trainer.global_step % max(1, trainer.max_steps // _SNAPSHOT_COUNT) == 0:
            self.steps.append(trainer.global_step)
            self.regions.append(pl_module(self.plane.grid.to(pl_module.device)).argmax(1).cpu())
            logits = pl_module(self.plane.points.to(pl_module.device)).cpu().T[None, None]
            self.curves.append(compute_batch_metrics(logits, self.plane.labels[None], self.kept_classes)[0])

    def plot_snapshots(self) -> "Figure":
        figure, axes = plots.create_figure(1, 1 + len(_PLOTTED_SNAPSHOTS), (2.9, 2.9))
        plots.draw_lines(axes[0], self.steps, _get_curve_series(torch.stack(self.curves)), xlabel="Step")
        for ax, percentage in zip(axes[1:], _PLOTTED_SNAPSHOTS, strict=True):
            index = min(percentage * len(self.steps) // _SNAPSHOT_COUNT, len(self.steps) - 1)
            self.plane.draw_regions(ax, self.regions[index], f"Step {self.steps[index]}")
        return figure


@dataclass
class ToyStudy:
    """The experiment `filter_toy`, which shows the effect of filter training on decision boundaries.

    Args:
        lone_class: The class for single-class retraining.
        followed_class: The class whose filter's decision boundary is recorded.
    """

    lone_class: int = 2
    followed_class: int = 0

    def prepare(self, setup: StudySetup) -> Callable[[], Report]:
        return partial(self._run, setup, _make_filter_settings(setup))

    def _run(self, setup: StudySetup, settings: FilterSettings) -> Report:
        data, trainer_settings = setup.data, setup.config["trainer"]
        base = setup.build_model()
        setup.build_trainer(trainer_settings, base).fit(base, data.train_dataloader())
        plane = Plane(data)
        metrics: dict[str, float] = {}
        figures = {}
        shuffle_labels = partial(LabelShuffleDataModule, data.train_dataloader(), seed=setup.config["seed"])
        one_class_data = shuffle_labels(classes=[self.lone_class])
        one_filter_data = shuffle_labels(self.followed_class, "enlarged")
        for name, title, kept_class, datamodule in (
            ("one_class", "Retraining on one class alone", self.lone_class, one_class_data),
            ("one_filter", "Training one filter, with preparation 2", self.followed_class, one_filter_data),
        ):
            recorder = _SnapshotRecorder(plane, kept_class)
            trainer = setup.build_trainer(trainer_settings, base, callbacks=[recorder])
            trainer.fit(copy.deepcopy(base).train(), datamodule)
            metrics |= _name_curve_values(f"{name}/first_", recorder.curves[0])
            metrics |= _name_curve_values(f"{name}/last_", recorder.curves[-1])
            figures[title] = recorder.plot_snapshots()
        for preparation in (1, 2):
            filters = FilterTrainingCallback(replace(settings, preparation=preparation))
            filters.fit(base, data.train_dataloader(), show_progress=trainer_settings.get("enable_progress_bar", True))
            # The paper evaluates on the training points. The test points are evaluated too.
            check = _MultipleCheck(filters, base, data.loader(data.train))
            test_metrics = _MultipleCheck(filters, base, data.test_dataloader()).compute_metrics()
            values = check.compute_metrics()
            values |= {f"fresh_{name}": value for name, value in test_metrics.items() if name.startswith("accuracy")}
            metrics |= {f"preparation_{preparation}/{name}": value for name, value in values.items()}
            figures[f"The multiple check with preparation {preparation}, on the training points"] = check.plot_curves()
        regions = filters.predictor(base)(plane.grid).argmax(1)
        figures["Samples corrected and regressed"] = check.plot_changed_points(plane, regions)
        metrics["ensemble/test_accuracy"] = metrics["preparation_2/fresh_accuracy/maximum_response"]
        return Report("Filter training on the toy problem", metrics=metrics, figures=figures)
