"""The metrics of multi-label classification."""

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_ensemble.functional.evaluation import (
    NUM_BINS,
    Sums,
    add_sums,
    compute_ensemble_sums,
    compute_ensemble_values,
)
from lightning_ensemble.functional.multilabel import count_labels, get_chunk_size, to_two_classes
from lightning_ensemble.functional.precision_recall import compute_precision_recall_curve
from lightning_ensemble.tasks.metrics import (
    ClassNames,
    ClassScores,
    Curves,
    TaskMetrics,
    format_zero_recall_classes,
    select_rarest_classes,
)
from lightning_ensemble.utilities.text import get_class_name


@dataclass
class MultilabelClassScores(ClassScores):
    """The metrics of one label."""

    f1: float
    average_precision: float


def _compute_f1(true_positives: Tensor, errors: Tensor) -> Tensor:
    return 2 * true_positives / (2 * true_positives + errors).clamp_min(1)


def _compute_per_label(metric: str, probabilities: Tensor, labels: Tensor) -> Tensor:
    """Return the `(num_labels,)` "average_precision" or "auroc". A label without positive samples scores 0."""
    # Importing torchmetrics takes seconds, so it is deferred for processes that only predict.
    from torchmetrics.functional.classification import multilabel_auroc, multilabel_average_precision

    compute = {"average_precision": multilabel_average_precision, "auroc": multilabel_auroc}[metric]
    # Process the labels in chunks, since torchmetrics keeps every label's full curve until it returns.
    chunk_size, results = get_chunk_size(4 * len(labels)), []
    for scores, target in zip(probabilities.split(chunk_size, 1), labels.split(chunk_size, 1), strict=True):
        # Rounding can give a probability just above 1, which torchmetrics would treat as a logit.
        scores, target = scores.float().clamp(0, 1), target.long().clamp_min(-1)
        # torchmetrics cannot score a label that is unknown for every sample.
        is_scored, values = (target == 1).any(0), scores.new_zeros(scores.shape[1])
        if count := int(is_scored.sum()):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "No negative samples")
                values[is_scored] = compute(  # type: ignore[operator]
                    scores[:, is_scored], target[:, is_scored], count, None, ignore_index=-1, validate_args=False
                )
        results.append(values)
    return torch.cat(results)


class MultilabelMetrics(TaskMetrics):
    """Mean average precision, F1 and exact match, and the multiclass metrics over all binary (sample, label) pairs."""

    primary_metric = "average_precision"
    loss_metrics = ("average_precision", "micro_f1", "macro_f1", "exact_match", "accuracy", "nll", "ece")
    secondary_metrics = ("micro_f1", "macro_f1", "exact_match", "accuracy", "auroc", "nll", "ece")
    summary_columns = (
        ("average_precision", "Average precision", ".2%"),
        ("micro_f1", "Micro F1", ".2%"),
        ("macro_f1", "Macro F1", ".2%"),
        ("nll", "Log loss", ".4f"),
    )
    report_columns = (
        ("average_precision", "Mean average precision", ".1%"),
        ("micro_f1", "Micro F1", ".1%"),
        ("macro_f1", "Macro F1", ".1%"),
        ("exact_match", "Exact match", ".1%"),
        ("auroc", "AUROC", ".3f"),
        ("nll", "Log loss", ".4f"),
        ("ece", "Calibration error", ".4f"),
    )
    report_template = "multilabel.html"
    reliability_axes = ("Probability of a label", "Fraction of positives")
    stores_predictions = True

    def validate_target(self, target: Tensor) -> None:
        if target.shape[1:] != (label_count := self.task.num_classes,):
            raise ValueError(f"Expected `target` of shape (batch, {label_count}), but got {tuple(target.shape)}.")

    def validate_values(self, members: Tensor, values: Tensor, ignore_index: int) -> None:
        if not ((values == 0) | (values == 1) | values.isnan()).all():
            raise ValueError(f"Expected `target` to hold 0, 1 or, for an unknown label, {ignore_index} or NaN.")
        if not (members.min() >= 0 and members.max() <= 1):
            raise ValueError("Expected `probabilities` from 0 to 1. For logits, pass `logits.sigmoid()`.")

    def _count_outcomes(self, probabilities: Tensor, labels: Tensor) -> Sums:
        is_predicted, is_positive, is_negative = self.task.predict_labels(probabilities), labels == 1, labels == 0
        false_positives, false_negatives = is_predicted & is_negative, ~is_predicted & is_positive
        is_labeled = (is_positive | is_negative).any(1)
        return {
            "true_positives": (is_predicted & is_positive).sum(0),
            "false_positives": false_positives.sum(0),
            "false_negatives": false_negatives.sum(0),
            "rows": is_labeled.sum(),
            "exact": (is_labeled & ~(false_positives | false_negatives).any(1)).sum(),
        }

    def compute_sums(
        self, members: Tensor, labels: Tensor, combined: Tensor | None, counted: Tensor, num_bins: int = NUM_BINS
    ) -> Sums:
        totals: Sums = {}
        chunk_size = get_chunk_size(members.shape[1:].numel())
        # An empty batch has one empty chunk.
        for start in range(0, max(1, len(labels)), chunk_size):
            rows = slice(start, start + chunk_size)
            chunk = members[rows].detach().float()
            ensemble = chunk.mean(1) if combined is None else combined[rows].detach().float()
            target = torch.where(counted[rows, None], labels[rows], -1)
            pairs = target.flatten()
            sums = compute_ensemble_sums(to_two_classes(chunk), pairs, to_two_classes(ensemble), num_bins, pairs >= 0)
            sums |= self._count_outcomes(ensemble, target)
            totals = add_sums(totals, sums)
        return totals

    def compute_from_sums(self, sums: Sums) -> dict[str, Tensor]:
        true_positives, errors = sums["true_positives"], sums["false_positives"] + sums["false_negatives"]
        values = compute_ensemble_values(sums)
        return {
            "micro_f1": _compute_f1(true_positives.sum(), errors.sum()),
            "macro_f1": _compute_f1(true_positives, errors).mean(),
            "exact_match": sums["exact"] / sums["rows"],
            **values,
            "accuracy": (1 - errors.sum() / sums["bin_count"].sum()).to(values["accuracy"]),
        }

    def compute_stored_metrics(self, probabilities: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"average_precision": _compute_per_label("average_precision", probabilities, labels).mean()}

    def compute_metrics(self, probabilities: Tensor, labels: Tensor) -> dict[str, float]:
        values = self.compute_ensemble_metrics(probabilities[:, None], labels)
        values |= self.compute_stored_metrics(probabilities, labels)
        return {name: float(values[name]) for name in (*self.loss_metrics, "brier")}

    def compute_ranking_metrics(self, probabilities: Tensor, labels: Tensor) -> dict[str, float]:
        return {"auroc": float(_compute_per_label("auroc", probabilities, labels).mean())}

    def compute_class_scores(self, probabilities: Tensor, labels: Tensor, classes: ClassNames) -> list[ClassScores]:
        counts = self._count_outcomes(probabilities, labels)
        true_positives = counts["true_positives"]
        support = true_positives + counts["false_negatives"]
        columns = (
            support,
            true_positives / (true_positives + counts["false_positives"]),
            true_positives / support,
            _compute_f1(true_positives, counts["false_positives"] + counts["false_negatives"]),
            _compute_per_label("average_precision", probabilities, labels),
        )
        rows = enumerate(zip(*(column.tolist() for column in columns), strict=True))
        return [MultilabelClassScores(label, get_class_name(label, classes), *row) for label, row in rows if row[0]]

    def compute_precision_recall(self, probabilities: Tensor, labels: Tensor) -> Curves:
        """Return the micro-averaged curve and those of the rarest labels, without the unknown labels."""
        rarest, predicted = select_rarest_classes(count_labels(labels)[0]), self.task.predict_labels(probabilities)
        curves: Curves = {}
        for label in (None, *rarest) if rarest else ():
            column = slice(None) if label is None else label
            is_known = labels[:, column] >= 0
            scores, targets, decisions = (values[:, column][is_known] for values in (probabilities, labels, predicted))
            curves[label] = compute_precision_recall_curve(scores, targets == 1, decisions)
        return curves

    def compute_error_confidence(self, probabilities: Tensor, labels: Tensor) -> Tensor:
        """Use each sample's most confident incorrect label."""
        predicted = self.task.predict_labels(probabilities)
        is_incorrect = (predicted != labels) & (labels >= 0)
        return (torch.where(predicted, probabilities, 1 - probabilities) * is_incorrect).amax(1)

    def compute_reliability(self, probabilities: Tensor, labels: Tensor) -> list[tuple[float, float]]:
        probabilities, is_positive = probabilities[labels >= 0], labels[labels >= 0] == 1
        # The bins have equal widths, since almost all probabilities are near zero.
        bin_indices = (probabilities * 10).clamp_max(9).byte()
        bins = [rows for index in range(10) if len(rows := (bin_indices == index).nonzero()[:, 0]) >= 5 or not index]
        return [(float(probabilities[rows].mean()), float(is_positive[rows].float().mean())) for rows in bins]

    def get_warnings(self, probabilities: Tensor, labels: Tensor, classes: ClassNames, is_weighted: bool) -> list[str]:
        class_scores, messages = self.compute_class_scores(probabilities, labels, classes), []
        if label_list := format_zero_recall_classes(class_scores):
            messages.append(f"Recall is 0% for {label_list}. The conformal sets can still contain these labels.")
        if count := labels.shape[1] - len(class_scores):
            messages.append(f"Labels without a positive sample score 0 in average precision and in F1: {count}.")
        return messages

    def describe_class_weights(self, weights: Tensor, classes: ClassNames = None) -> str:
        index = int(weights.log().abs().argmax())
        return f"a sample with label {get_class_name(index, classes)} weighs {weights[index]:,.1f} times one without it"

    def build_report_context(
        self, base: Tensor, ensemble: Tensor, members: Tensor, labels: Tensor, is_weighted: bool
    ) -> dict[str, object]:
        positives, negatives = count_labels(labels)
        return {"chance": float((positives / (positives + negatives).clamp_min(1)).mean())}
