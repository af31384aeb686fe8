"""The metrics of multiclass and binary classification."""

from collections import Counter

import torch
from torch import Tensor

from lightning_ensemble.functional.evaluation import (
    NUM_BINS,
    Sums,
    compute_balanced_accuracy,
    compute_ensemble_sums,
    compute_ensemble_values,
)
from lightning_ensemble.functional.precision_recall import compute_precision_recall_curve
from lightning_ensemble.functional.significance import compare_accuracies, compare_balanced_accuracies
from lightning_ensemble.tasks.metrics import (
    ClassNames,
    ClassScores,
    Curves,
    TaskMetrics,
    format_zero_recall_classes,
    select_rarest_classes,
)
from lightning_ensemble.utilities.text import get_class_name

# The tolerance on the sum of half-precision probabilities.
_SUM_TOLERANCE = 0.02


def _find_positive_classes(labels: Tensor) -> list[int]:
    """Return the classes to rank one-vs-rest: none of one class, the rarer of two, and otherwise all that occur."""
    present, counts = labels.unique(return_counts=True)
    if len(present) == 2:
        return [int(present[int(counts[1] <= counts[0])])]
    return present.tolist() if len(present) > 2 else []


class MulticlassMetrics(TaskMetrics):
    """Accuracy, balanced accuracy, NLL, ECE and the Brier score."""

    primary_metric = "accuracy"
    loss_metrics = ("nll", "ece")
    decision_metrics = ("accuracy",)
    secondary_metrics = ("balanced_accuracy", "auroc", "average_precision", "nll", "ece")
    summary_columns = (
        ("accuracy", "Accuracy", ".2%"),
        ("balanced_accuracy", "Balanced accuracy", ".2%"),
        ("nll", "Log loss", ".4f"),
        ("ece", "Calibration error", ".4f"),
    )
    report_columns = (
        ("accuracy", "Accuracy", ".1%"),
        ("balanced_accuracy", "Balanced accuracy", ".1%"),
        ("auroc", "AUROC", ".3f"),
        ("average_precision", "Average precision", ".3f"),
        ("nll", "Log loss", ".3f"),
        ("brier", "Brier score", ".3f"),
        ("ece", "Calibration error", ".3f"),
    )
    report_template = "multiclass.html"
    reliability_axes = ("Confidence", "Accuracy")

    def validate_target(self, target: Tensor) -> None:
        if target.ndim != 1 or target.is_floating_point():
            raise ValueError(
                f"Expected `target` to be (batch,) integers, but got {target.dtype} {tuple(target.shape)}. "
                "For multi-label targets, pass `multi_label=True`."
            )

    def validate_values(self, members: Tensor, values: Tensor, ignore_index: int) -> None:
        class_count = self.task.num_classes
        if values.min() < 0 or values.max() >= class_count:
            raise ValueError(
                f"Expected `target` from 0 to {class_count - 1}, but got {values.min()} to {values.max()}."
            )
        probability_sums = members.float() @ torch.ones(class_count, device=members.device)
        if not (members.min() >= 0 and (probability_sums - 1).abs().max() <= _SUM_TOLERANCE):
            raise ValueError(
                "Expected `probabilities` to be finite, non-negative and to sum to one over the classes. "
                "For logits, pass `logits.softmax(-1)`."
            )

    def compute_sums(
        self, members: Tensor, labels: Tensor, combined: Tensor | None, counted: Tensor, num_bins: int = NUM_BINS
    ) -> Sums:
        return compute_ensemble_sums(members, labels, combined, num_bins, counted)

    def compute_from_sums(self, sums: Sums) -> dict[str, Tensor]:
        return compute_ensemble_values(sums)

    def compute_metrics(self, probabilities: Tensor, labels: Tensor) -> dict[str, float]:
        values = self.compute_ensemble_metrics(probabilities[:, None], labels)
        predicted = self.task.predict_labels(probabilities)
        accuracy, balanced_accuracy = (predicted == labels).float().mean(), compute_balanced_accuracy(predicted, labels)
        scores = {"accuracy": float(accuracy), "balanced_accuracy": balanced_accuracy}
        return scores | {name: float(values[name]) for name in ("nll", "ece", "brier")}

    def compute_ranking_metrics(self, probabilities: Tensor, labels: Tensor) -> dict[str, float]:
        """Return AUROC and average precision: of the rarer of two classes, or else the one-vs-rest macro average."""
        # Importing torchmetrics takes seconds, so it is deferred for processes that only predict.
        from torchmetrics.functional.classification import binary_auroc, binary_average_precision

        metric_functions = {"auroc": binary_auroc, "average_precision": binary_average_precision}
        if not (positives := _find_positive_classes(labels)):
            return dict.fromkeys(metric_functions, torch.nan)
        # Rounding can give a probability just above 1, which torchmetrics would treat as a logit.
        columns = [(probabilities[:, label].clamp(0, 1), (labels == label).long()) for label in positives]
        return {
            name: float(torch.stack([metric_function(*column) for column in columns]).mean())  # type: ignore[operator]
            for name, metric_function in metric_functions.items()
        }

    def compute_baselines(self, labels: Tensor) -> dict[str, float]:
        return {"majority_accuracy": float(labels.bincount().max() / len(labels))}

    def compute_primary_metric(self, probabilities: Tensor, labels: Tensor) -> float:
        """Count a class that the model does not have as an error."""
        return float((self.task.predict_labels(probabilities) == labels).float().mean())

    def compute_class_scores(self, probabilities: Tensor, labels: Tensor, classes: ClassNames) -> list[ClassScores]:
        predicted, class_count = self.task.predict_labels(probabilities), probabilities.shape[1]
        true_positives = labels[predicted == labels].bincount(minlength=class_count)
        support = labels.bincount(minlength=class_count)
        precision = true_positives / predicted.bincount(minlength=class_count)
        rows = zip(support.tolist(), precision.tolist(), (true_positives / support).tolist(), strict=True)
        return [ClassScores(label, get_class_name(label, classes), *row) for label, row in enumerate(rows) if row[0]]

    def count_confusions(self, probabilities: Tensor, labels: Tensor) -> dict[tuple[int, int], int]:
        return Counter(zip(labels.tolist(), self.task.predict_labels(probabilities).tolist(), strict=True))

    def compute_precision_recall(self, probabilities: Tensor, labels: Tensor) -> Curves:
        """Return the curve of the rarer of two classes, or else those of the rarest classes."""
        positives, predicted = _find_positive_classes(labels), self.task.predict_labels(probabilities)
        return {
            label: compute_precision_recall_curve(probabilities[:, label], labels == label, predicted == label)
            for label in (select_rarest_classes(labels.bincount()) if len(positives) > 1 else positives)
        }

    def compute_error_confidence(self, probabilities: Tensor, labels: Tensor) -> Tensor:
        return probabilities.gather(1, self.task.predict_labels(probabilities)[:, None])[:, 0]

    def compute_reliability(self, probabilities: Tensor, labels: Tensor) -> list[tuple[float, float]]:
        """Use the most probable class, since calibration does not depend on the decision rule."""
        confidence, is_correct = probabilities.amax(1), probabilities.argmax(1) == labels
        # Ten equal-count bins, or fewer where a bin would have under 20 samples and its accuracy would be mostly noise.
        bins = confidence.argsort().tensor_split(max(1, min(10, len(labels) // 20)))
        return [(float(confidence[rows].mean()), float(is_correct[rows].float().mean())) for rows in bins]

    def get_warnings(self, probabilities: Tensor, labels: Tensor, classes: ClassNames, is_weighted: bool) -> list[str]:
        class_scores, messages = self.compute_class_scores(probabilities, labels, classes), []
        accuracy = float((self.task.predict_labels(probabilities) == labels).float().mean())
        majority_class = max(class_scores, key=lambda scores: scores.samples)
        majority_accuracy = majority_class.samples / len(labels)
        standard_error = (majority_accuracy * (1 - majority_accuracy) / len(labels)) ** 0.5
        if not is_weighted and accuracy - majority_accuracy < 2 * standard_error:
            messages.append(
                f"An accuracy of {accuracy:.1%} is not clearly above the {majority_accuracy:.1%} "
                f"of always predicting {majority_class.name!r}."
            )
        if class_list := format_zero_recall_classes(class_scores):
            messages.append(f"The model scores 0% on {class_list}: it misclassifies every such sample.")
        return messages

    def describe_class_weights(self, weights: Tensor, classes: ClassNames = None) -> str:
        max_class, min_class = (get_class_name(int(label), classes) for label in (weights.argmax(), weights.argmin()))
        ratio = weights.max() / weights.min()
        return f"a sample of class {max_class} weighs {ratio:,.1f} times one of class {min_class}"

    def build_report_context(
        self, base: Tensor, ensemble: Tensor, members: Tensor, labels: Tensor, is_weighted: bool
    ) -> dict[str, object]:
        base_predictions = self.task.with_thresholds(None).predict_labels(base)
        is_correct = base_predictions == labels, self.task.predict_labels(ensemble) == labels
        # A class-weighted model does not optimize plain accuracy, so compare balanced accuracy.
        paired = compare_balanced_accuracies(*is_correct, labels) if is_weighted else compare_accuracies(*is_correct)
        diversity = self.compute_ensemble_metrics(members, labels, ensemble)
        return {
            "paired": paired,
            "diversity": {name: float(value) for name, value in diversity.items()},
            **self.compute_baselines(labels),
        }
