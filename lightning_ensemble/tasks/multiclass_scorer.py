"""Label quality scoring for single-label classification."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from lightning_ensemble.functional import label_noise, out_of_fold, prior_shift
from lightning_ensemble.functional.feature_space import FeatureSpace
from lightning_ensemble.functional.label_noise import NeighborSearch
from lightning_ensemble.functional.labels import rank_in_class
from lightning_ensemble.functional.out_of_fold import FoldTraining, Predict, compute_label_margins
from lightning_ensemble.functional.prior_shift import PriorCorrection
from lightning_ensemble.functional.probes import get_default_step_count
from lightning_ensemble.tasks.base import IGNORED, Task, create_task
from lightning_ensemble.tasks.label_scorers import MAX_STEPS, WIDTH_PER_CLASS, LabelCheck, LabelScorer, LabelScores
from lightning_ensemble.utilities.distributed import DistributedContext

# A probe's default width.
_MAX_WIDTH = 384
# The input noise, in units of the nearest-neighbor distance. Tuned on validation data, where longer training on noisier
# inputs detected label issues with a higher F1.
_NOISE_LEVEL = 1.0
# The divisors of the width and the step count for the preliminary networks, which only select training samples.
_PRELIMINARY_DIVISORS = 2, 3
# The score of every sample in a split without labels.
_UNLABELED_SCORE = 10.0
# The candidates are the label and this many other classes, so memory does not grow with the number of classes.
_MAX_OTHER_CLASSES = 16
# The logit of a masked class is raised to this value, so that it is finite.
_MIN_LOGIT = -100.0
# Limits the size of the `(rows, classes)` tensor of vote counts.
_ROWS_PER_CHUNK = 4096


class MulticlassCheck(LabelCheck):
    """Uses only the `classes` that occur in the labels, since the model may have more. `codes` indexes them."""

    uses_margins = True

    def __init__(self, task: Task, labels: Tensor, duplicate_groups: Tensor, ranks: DistributedContext) -> None:
        super().__init__(task, labels, duplicate_groups, ranks)
        classes = self.labels[self.is_labeled].unique()
        # Scoring needs an alternative class, so add one if only a single class occurs.
        self.classes = classes if len(classes) > 1 else torch.cat([classes, torch.arange(2).to(classes)]).unique()
        self.codes = torch.searchsorted(self.classes, self.labels).masked_fill(~self.is_labeled, IGNORED)
        distinct_pairs = (self.representatives * len(self.classes) + self.codes)[self.is_labeled].unique()
        self.class_sizes = (distinct_pairs % len(self.classes)).bincount(minlength=len(self.classes))

    def _select_labeled(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the labeled `rows`, and their mask."""
        rows = rows.to(self.ranks.device)
        return rows[self.is_labeled[rows]], self.is_labeled[rows]

    def select_trusted(self, rows: Tensor, margins: Tensor) -> Tensor:
        rows, mask = self._select_labeled(rows)
        trusted = torch.zeros_like(self.is_labeled)
        trusted[rows] = out_of_fold.select_trusted_samples(margins.to(rows.device)[mask], self.codes[rows])
        return trusted

    def train_networks(self, space: FeatureSpace, trusted: Tensor, is_preliminary: bool = False) -> Predict:
        width_divisor, step_divisor = _PRELIMINARY_DIVISORS if is_preliminary else (1, 1)
        labeled_count = int(self.is_labeled[: len(space.features)].sum())
        training = FoldTraining(
            width=min(_MAX_WIDTH, WIDTH_PER_CLASS * len(self.classes)) // width_divisor,
            steps=min(2 * get_default_step_count(labeled_count), MAX_STEPS) // step_divisor,
            noise=_NOISE_LEVEL * space.spacing,
            loss=create_task("multiclass", len(self.classes)).calibrator.probe_losses,
            oversamples=True,
            allows_approximation=True,
        )
        return self._train_folds(space, self.codes, trusted, len(self.classes), training)

    def compute_margins(self, predictors: Sequence[Predict], rows: Tensor) -> Tensor:
        rows, mask = self._select_labeled(rows)
        margins = torch.zeros(len(mask), device=rows.device)
        if len(rows):
            logits = out_of_fold.compute_held_out_logits(predictors, rows, self.codes).logits
            margins[mask] = compute_label_margins(logits.softmax(1), torch.zeros_like(rows))
        return margins

    def score_labels(
        self, predictors: Sequence[Predict], spaces: Sequence[FeatureSpace], rows: Tensor, support: Tensor | None = None
    ) -> LabelScores:
        label = self.labels.cpu()[rows]
        score, suggested, is_low_signal = torch.full((len(rows),), _UNLABELED_SCORE), label.clone(), False
        rows, mask = self._select_labeled(rows)
        if len(rows):
            held_out = out_of_fold.compute_held_out_logits(predictors, rows, self.codes)
            is_distinct = rank_in_class(self.representatives[rows]) == 0
            odds = label_noise.compute_label_log_odds(held_out, self.class_sizes, is_distinct)
            searches = [NeighborSearch(space.features, self.codes, self.representatives) for space in spaces]
            odds = label_noise.discount_overlap(odds, rows, searches, len(self.classes))
            mask, log_odds, is_low_signal = mask.cpu(), odds.log_odds.cpu(), odds.is_low_signal
            score.fill_(float(log_odds.max().clamp_min(0)))
            score[mask] = log_odds if support is None else label_noise.rerank_scores(log_odds, support[mask])
            suggested[mask] = torch.where(score[mask] < 0, self.classes[odds.alternative].cpu(), label[mask])
        columns = {"label": label, "suggested": suggested, "score": score, "suspect": score < 0}
        return LabelScores(columns, is_low_signal)


class MulticlassLabelScorer(LabelScorer):
    """Scores each sample's class against the other classes.

    The candidates' targets are classes: the label, then the others by descending probability.
    """

    def create_check(self, labels: Tensor, duplicate_groups: Tensor, ranks: DistributedContext) -> LabelCheck:
        return MulticlassCheck(self.task, labels, duplicate_groups, ranks)

    def _to_label_column(self, labels: Tensor) -> Tensor:
        """Return `(rows, 1)` class indices, in which an ignored label counts as class 0."""
        return labels.clamp(0, self.task.num_classes - 1)[:, None]

    def compute_support(self, probabilities: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        column = self._to_label_column(labels)
        return probabilities.gather(1, column)[:, 0], compute_label_margins(probabilities, column[:, 0])

    def compute_votes(self, probabilities: Tensor) -> Tensor:
        return probabilities.max(2).indices.int()

    def split_votes(self, votes: Tensor, labels: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
        return [(votes, labels)]

    def suggest_labels(
        self, votes: Tensor, labels: Tensor, is_suspect: Tensor, subproblems: Tensor
    ) -> dict[str, Tensor]:
        """Suggest the other class with the most votes."""
        suggested = labels.clone()
        class_count = max(2, int(votes.max()) + 1, int(labels.max()) + 1)
        for rows in is_suspect.nonzero()[:, 0].split(_ROWS_PER_CHUNK):
            chunk = votes[rows].long()
            counts = chunk.new_zeros(len(rows), class_count).scatter_add_(1, chunk, torch.ones_like(chunk))
            suggested[rows] = counts.scatter_(1, labels[rows, None], -1).argmax(1)
        return {"label": labels.clone(), "suggested": suggested, "suspect": is_suspect}

    def select_candidates(self, probabilities: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        ranking = probabilities.float().mean(1).scatter_(1, self._to_label_column(labels), torch.inf)
        classes = ranking.topk(min(_MAX_OTHER_CLASSES + 1, self.task.num_classes)).indices
        selected = probabilities.gather(2, classes[:, None].expand(-1, probabilities.shape[1], -1))
        return selected.float().log().clamp_min(_MIN_LOGIT).half(), classes.int()

    def average_members(self, logits: Tensor) -> Tensor:
        return logits.float().logsumexp(1).log_softmax(1)

    def fit_prior_correction(self, mean_logits: Tensor, targets: Tensor) -> PriorCorrection | None:
        if targets.shape[1] < self.task.num_classes:
            # Keep the top classes and the rows whose label is among them, so that the selection ignores the label.
            is_selected = mean_logits[:, 0] > mean_logits[:, -1]
            mean_logits, targets = mean_logits[is_selected, :-1], targets[is_selected, :-1]
        return prior_shift.fit_prior_correction(mean_logits, targets.long(), self.task.num_classes)

    def correct_candidates(self, correction: PriorCorrection, logits: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
        probabilities = (logits.float() * correction.scale + correction.bias[targets][:, None]).softmax(2)
        votes = targets.gather(1, probabilities.argmax(2))
        return votes, *self.compute_support(probabilities.mean(1), torch.zeros(len(targets), dtype=torch.long))

    def list_confusions(
        self, suspects: Mapping[str, Tensor], get_names: Callable[[Tensor], list[str]]
    ) -> Iterable[tuple[str, str]]:
        return zip(get_names(suspects["label"]), get_names(suspects["suggested"]), strict=True)

    def find_unchecked_classes(self, labels: Tensor) -> list[int]:
        classes, counts = labels[self.task.is_labeled(labels)].unique(return_counts=True)
        return classes[counts < label_noise.MIN_CLASS_SIZE].tolist()
