"""Reports and summaries get everything that is task-specific from `task.metrics`."""

from pathlib import Path

import pytest
import torch

from lightning_ensemble.metrics.comparison import Comparison
from lightning_ensemble.reporting.report import Report
from lightning_ensemble.reporting.summaries import format_filter_summary
from lightning_ensemble.tasks import Multiclass, Multilabel
from lightning_ensemble.tasks.multiclass_metrics import MulticlassMetrics
from tests.helpers import Net, make_fast_filters, make_loaders


class CustomMetrics(MulticlassMetrics):
    primary_metric = "brier"
    report_columns = (("brier", "Custom column", ".2f"),)
    report_template = "comparison.html"


class CustomTask(Multiclass):
    @property
    def metrics(self):
        return CustomMetrics(self)


def render_comparison(task, labels, kind="ensemble"):
    base, ensemble = task.to_probabilities(torch.randn(2, len(labels), task.num_classes))
    comparison = Comparison(task, base, ensemble, ensemble[:, None], labels, "the base model", "Probes", kind=kind)
    Report(comparison=comparison).write("report.html")
    return Path("report.html").read_text(), comparison


@pytest.mark.parametrize(("kind", "headline"), [("ensemble", "The ensemble changed"), ("model", "The model scores")])
def test_a_multilabel_report_has_per_label_metrics(kind, headline):
    page, _ = render_comparison(Multilabel(4), torch.randint(2, (50, 4)), kind)
    assert f"<h1>{headline}" in page and "Per-label metrics" in page and "Confusion matrix" not in page


def test_a_report_truncates_the_tables_of_many_classes():
    page, _ = render_comparison(Multiclass(40), torch.arange(200) % 40)
    assert all(
        text in page for text in ("for 30 of 40 classes", "The 15 classes", "Any other", "more: it misclassifies")
    )


def test_a_custom_task_chooses_the_report_content():
    page, comparison = render_comparison(CustomTask(3), torch.arange(30) % 3)
    assert f"<td>Ensemble</td><td>{comparison.scores['brier']:.2f}</td></tr>" in page
    assert "Custom column" in page and "Confusion matrix" not in page


def test_the_summary_names_explicit_class_weights():
    model = Net()
    filters = make_fast_filters(class_weight=[1, 4, 1]).fit(model, *make_loaders()[:2], show_progress=False)
    assert "your `class_weight` are kept: a sample of class 1 weighs 4.0" in format_filter_summary(
        filters.fitted(model)
    )
