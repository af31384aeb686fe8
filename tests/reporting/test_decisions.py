"""The report's confident errors, precision-recall curves and decision rule."""

import io
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from sklearn.metrics import balanced_accuracy_score, precision_recall_curve, precision_score, recall_score
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, Dataset, Subset, TensorDataset, default_collate

from lightning_ensemble.adapters.runtime import Runtime
from lightning_ensemble.auditing.findings import collect_confident_errors
from lightning_ensemble.data.sequential import make_sequential_loader
from lightning_ensemble.ensemble.comparing import compare_classifiers
from lightning_ensemble.filters.comparison import compare_filters
from lightning_ensemble.functional.precision_recall import compute_precision_recall_curve
from lightning_ensemble.metrics.comparison import Comparison
from lightning_ensemble.metrics.plots import get_comparison_plots
from lightning_ensemble.reporting.report import Report
from lightning_ensemble.tasks import IGNORED, Multiclass, Multilabel
from tests.helpers import Net, make_fast_filters, make_loaders


class ScaledMulticlass(Multiclass):
    def predict_labels(self, probabilities):
        return (probabilities if self.thresholds is None else probabilities / self.thresholds).argmax(1)


class BatchOnlyDataset(Dataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitems__(self, indices):
        return [self.dataset[index] for index in indices]


def compare_on(model, loader):
    return compare_classifiers(Runtime(model, show_progress=False), make_sequential_loader(loader))


def make_comparison(task, probabilities, labels, **fields):
    members = probabilities[:, None]
    return Comparison(task, probabilities, probabilities, members, labels, "the base model", "Probes", **fields)


def render_page(comparison, monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    Report(comparison=comparison).write("report.html")
    return Path("report.html").read_text()


@pytest.mark.parametrize(
    "create_loader",
    [
        lambda dataset: DataLoader(dataset, 8, sampler=range(59, 19, -1)),
        lambda dataset: DataLoader(Subset(dataset, range(59, 19, -1)), 8, shuffle=True),
        lambda dataset: DataLoader(dataset, None, sampler=BatchSampler(range(20, 60), 8, False)),
        lambda dataset: DataLoader(BatchOnlyDataset(dataset), 8, sampler=range(20, 60)),
    ],
)
def test_errors_show_their_own_samples(create_loader):
    model, inputs, labels = nn.Linear(2, 3), torch.randn(60, 2), torch.randint(3, (60,))
    labels[::4] = IGNORED
    errors = collect_confident_errors(compare_on(model, create_loader(TensorDataset(inputs, labels))), "abc")
    confidence, predicted = model(inputs).softmax(1).max(1)
    rows = [
        row for row in confidence.argsort(descending=True) if row >= 20 and IGNORED != labels[row] != predicted[row]
    ]
    assert errors.error_count == len(rows)
    assert [(sample.preview.cells["x0"], sample.label, sample.suggested) for sample in errors.samples] == [
        (f"{inputs[row, 0]:.4g}", "abc"[labels[row]], "abc"[predicted[row]]) for row in rows[:12]
    ]


def test_errors_are_omitted_if_the_samples_cannot_be_identified():
    def collate_sorted(samples):
        return default_collate(sorted(samples, key=lambda sample: float(sample[0][0])))

    dataset = TensorDataset(torch.randn(40, 2), torch.randint(3, (40,)))
    for loader in (DataLoader(dataset, 8, collate_fn=collate_sorted), list(DataLoader(dataset, 8))):
        assert collect_confident_errors(compare_on(nn.Linear(2, 3), loader), None) is None


def test_cross_fitted_rows_keep_their_dataset_indices():
    model, (train, validation, _) = Net(), make_loaders()
    fitted = make_fast_filters().fit(model, train, validation, show_progress=False).fitted(model)
    comparison = compare_filters(Runtime(model, False), fitted, make_sequential_loader(validation), None)
    inputs, _ = validation.dataset[comparison.origins.indices]
    assert comparison.is_cross_fitted
    torch.testing.assert_close(comparison.base, model.eval()(inputs).softmax(1))


def test_multilabel_errors_skip_unknown_labels_and_escape_text(monkeypatch):
    probabilities = torch.tensor([[0.99, 0.6], [0.1, 0.8], [0.9, 0.2]])
    labels = torch.tensor([[IGNORED, 0], [1, 1], [1, 0]])
    samples = [(torch.randn(2), index % 2) for index in range(3)]
    origins = compare_on(nn.Linear(2, 2), DataLoader(samples, 3)).origins
    texts = make_sequential_loader(DataLoader([(f"<i>text {index}", index) for index in range(3)], 3))
    comparison = make_comparison(Multilabel(2), probabilities, labels, origins=replace(origins, loader=texts))
    errors = collect_confident_errors(comparison, "ab").samples
    assert [error[2:] for error in errors] == [("a|b", "b", pytest.approx(0.9)), ("none", "a|b", pytest.approx(0.6))]
    page = render_page(comparison, monkeypatch)
    assert "&lt;i&gt;text 1" in page and "text 2" not in page
    assert comparison.curves[None][3:] == pytest.approx((2 / 3, 2 / 3))


def test_the_curve_matches_scikit_learn():
    scores = torch.rand(300).round(decimals=1)
    is_positive = torch.rand(300) < scores / 2
    curve = compute_precision_recall_curve(scores, is_positive, scores > 0.65)
    precision, recall, _ = precision_recall_curve(is_positive, scores)
    assert curve.precision.tolist() == pytest.approx(precision[-2::-1])
    assert curve.recall.tolist() == pytest.approx(recall[-2::-1])
    scores = torch.rand(20_000)
    long_curve = compute_precision_recall_curve(scores, torch.rand(20_000) < scores, scores > 0.5)
    assert len(long_curve.recall) <= 2000 and long_curve.recall[-1] == 1


@pytest.mark.filterwarnings("error:Glyph")
def test_the_rarest_classes_are_plotted_with_literal_names():
    labels = torch.arange(5).repeat_interleave(torch.tensor([40, 7, 6, 8, 1]))
    comparison = make_comparison(Multiclass(5), torch.randn(len(labels), 5).softmax(1), labels)
    figure = get_comparison_plots(comparison, ["a", "_b", r"$\x$", "猫", "e"])["precision_recall"]()
    figure.savefig(io.BytesIO())
    legend = [text.get_text() for text in figure.axes[0].get_legend().get_texts()]
    assert legend == [r'"\$\x\$"', '"_b"', "Class 3", "Operating point"]


def test_a_rule_changes_the_decision_metrics_and_not_the_headline(monkeypatch):
    positive = torch.rand(1000) ** 6
    probabilities, labels = torch.stack([1 - positive, positive], 1), (torch.rand(1000) < positive).long()
    task = ScaledMulticlass(2, torch.tensor([0.98, 0.02]))
    predicted = task.predict_labels(probabilities)
    comparison = make_comparison(task, probabilities, labels, rule_description="a <high> recall")
    assert comparison.scores["accuracy"] == pytest.approx((predicted == labels).float().mean())
    assert comparison.scores["balanced_accuracy"] == pytest.approx(balanced_accuracy_score(labels, predicted))
    assert task.metrics.count_confusions(probabilities, labels)[0, 1] == (predicted > labels).sum()
    expected = pytest.approx((recall_score(labels, predicted), precision_score(labels, predicted)))
    rare_class = comparison.compute_per_class_scores(None)[1]
    assert list(comparison.curves) == [1] and comparison.curves[1][3:] == expected
    assert (rare_class.recall, rare_class.precision) == expected
    page = render_page(comparison, monkeypatch)
    assert "No clear change in accuracy: +0.0" in page and "a &lt;high&gt; recall" in page
    assert f"With your rule</td><td>{comparison.scores['accuracy']:.1%}" in page and "not clearly above" not in page
    assert "did harm" in render_page(replace(comparison, rule_description=None), monkeypatch)
