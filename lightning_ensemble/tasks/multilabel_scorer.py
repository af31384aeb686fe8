"""Label quality scoring for multi-label classification, from a false positive and a false negative rate per label."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_ensemble.functional.feature_space import FeatureSpace
from lightning_ensemble.functional.multilabel import compute_prior_log_odds, get_chunk_size, pack_bits, unpack_bit
from lightning_ensemble.functional.numerics import minimize_sum
from lightning_ensemble.functional.out_of_fold import FoldTraining, Predict, stack_predictors
from lightning_ensemble.functional.prior_shift import PriorCorrection, fit_multilabel_prior_correction
from lightning_ensemble.functional.probes import get_default_step_count
from lightning_ensemble.functional.stacking import MultilabelLogLoss
from lightning_ensemble.tasks.base import IGNORED
from lightning_ensemble.tasks.label_scorers import MAX_STEPS, WIDTH_PER_CLASS, LabelCheck, LabelScorer, LabelScores
from lightning_ensemble.utilities.distributed import DistributedContext

# Most labels are rare and their few samples are memorized early, so training takes only a fraction of a probe's steps.
_STEP_FRACTION, _MIN_STEPS = 0.5, 150
_MAX_WIDTH = 256
# The input noise, in units of the nearest-neighbor distance.
_NOISE_LEVEL = 0.8
_MAX_SCORE = 20.0

# The noise model is fitted to a histogram of the log-odds, so its cost is independent of the sample count.
_MIN_LOG_ODDS, _BIN_WIDTH, _BIN_COUNT = -16.0, 0.25, 128
# The prior mean of the log-odds that a positive annotation is incorrect, and that a true label is omitted. The prior's
# standard deviation is 1.
_PRIOR_ERROR_LOG_ODDS = -4.0
# The prior standard deviations of one label's log scale, bias and two noise log-odds around the shared values.
_LABEL_PRIOR_STDS = (0.04, 0.2, 0.2, 0.2)
# Low-confidence predictions fit almost equally well with any noise rates. So each implied incorrect label incurs this
# log-likelihood penalty, which is far less than the gain from a detectable one.
_ERROR_PENALTY = 0.1


def compute_label_histogram(logits: Tensor, labels: Tensor) -> Tensor:
    """Return a `(num_labels, 2, bins)` CPU histogram of `(samples, num_labels)` `logits`, for `labels` of 0 and 1."""
    num_labels, labels = labels.shape[1], labels.cpu()
    bins = ((logits.cpu() - _MIN_LOG_ODDS) / _BIN_WIDTH).clamp_(0, _BIN_COUNT - 1).long()
    cells = (2 * torch.arange(num_labels) + labels) * _BIN_COUNT + bins
    return cells[labels >= 0].bincount(minlength=num_labels * 2 * _BIN_COUNT).view(num_labels, 2, _BIN_COUNT)


class MultilabelNoise(NamedTuple):
    """The `(num_labels,)` parameters of the noise model.

    `logits * scale + bias` is the log-odds that a label is truly positive. `fp_logit` and `fn_logit` are the log-odds
    of the annotation's false positive and false negative rates.
    """

    scale: Tensor
    bias: Tensor
    fp_logit: Tensor
    fn_logit: Tensor

    def compute_log_odds(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the `(samples, num_labels)` log-odds that each label is correct, with `inf` for unknown labels."""
        scale, bias, fp_logit, fn_logit = (parameter.to(logits) for parameter in self)
        true_log_odds = logits * scale + bias
        if_positive = true_log_odds + (F.logsigmoid(-fn_logit) - F.logsigmoid(fp_logit))
        if_negative = (F.logsigmoid(-fp_logit) - F.logsigmoid(fn_logit)) - true_log_odds
        return torch.where(labels == 1, if_positive, if_negative).masked_fill_(labels < 0, torch.inf)


def fit_multilabel_noise(histogram: Tensor) -> MultilabelNoise:
    """Fit noise rates to the result of `compute_label_histogram`, with a prior that is shared among the labels."""
    counts = histogram.float()
    negatives, positives = counts.unbind(1)
    bin_centers = (_MIN_LOG_ODDS + _BIN_WIDTH * (torch.arange(_BIN_COUNT) + 0.5)).float()
    positive_rate = (positives.sum() + 1) / (counts.sum() + 2)

    def unpack_parameters(point: Tensor) -> MultilabelNoise:
        scale, bias, fp_offset, fn_offset = point[:, :1] + point[:, 1:] * point.new_tensor(_LABEL_PRIOR_STDS)[:, None]
        fp_logit = fp_offset + _PRIOR_ERROR_LOG_ODDS + positive_rate.logit()
        return MultilabelNoise(scale.exp(), bias, fp_logit, fn_offset + _PRIOR_ERROR_LOG_ODDS)

    def iterate_loss_terms(point: Tensor) -> Iterator[Tensor]:
        scale, bias, fp_logit, fn_logit = (parameter[:, None] for parameter in unpack_parameters(point))
        p_true = (bin_centers * scale + bias).sigmoid()
        p_observed = torch.lerp(fp_logit.sigmoid().expand_as(p_true), (-fn_logit).sigmoid(), p_true)
        p_observed = p_observed.clamp(1e-9, 1 - 1e-6)
        loss = -(positives * p_observed.log() + negatives * (-p_observed).log1p()).sum()
        expected_errors = (counts.sum(1) * torch.lerp(fp_logit.sigmoid(), fn_logit.sigmoid(), p_true)).sum()
        prior = (point[:, 1:].square().sum() + point[:, 0].square().sum()) / 2
        yield (loss + _ERROR_PENALTY * expected_errors + prior) / positives.sum().clamp_min(1).sqrt()

    initial_point = torch.zeros(4, 1 + len(counts), dtype=torch.float32)
    return unpack_parameters(minimize_sum(iterate_loss_terms, initial_point, iterations=100))


def _make_columns(labels: Tensor, suggested: Tensor, label_indices: Tensor) -> dict[str, Tensor]:
    """Return the result columns except "score". `label_indices` is each sample's most likely incorrect label."""
    is_missing = labels.gather(1, label_indices.clamp_min(0)[:, None])[:, 0] == 0
    columns = {"label": labels, "suggested": suggested, "suspect": (suggested != labels).any(1)}
    return columns | {"tag": label_indices, "tag_is_missing": is_missing}


class MultilabelCheck(LabelCheck):
    """Scores each sample by the log-odds that all of its labels are correct."""

    # Most samples have at least one uncertain label, and their other labels are still useful for training.
    uses_margins = False

    def select_trusted(self, rows: Tensor, margins: Tensor) -> Tensor:
        return torch.zeros_like(self.is_labeled).index_fill_(0, rows.to(self.ranks.device), True) & self.is_labeled

    def train_networks(self, space: FeatureSpace, trusted: Tensor, is_preliminary: bool = False) -> Predict:
        sample_count, num_labels = len(space.features), self.task.num_classes
        steps = round(_STEP_FRACTION * get_default_step_count(int(self.is_labeled[:sample_count].sum())))
        training = FoldTraining(
            width=min(_MAX_WIDTH, WIDTH_PER_CLASS * num_labels),
            steps=max(min(steps, MAX_STEPS), _MIN_STEPS),
            noise=_NOISE_LEVEL * space.spacing,
            loss=self.task.calibrator.probe_losses,
            allows_approximation=True,
            targets=self.labels[:sample_count],
            initial_bias=compute_prior_log_odds(self.labels[:sample_count]),
        )
        return self._train_folds(space, self.task.get_strata(self.labels), trusted, num_labels, training)

    def _predict_chunks(self, predictors: Sequence[Predict], rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the stacked logits and the labels of `rows`."""
        rows = rows.to(self.ranks.device)
        predict = stack_predictors(predictors, rows, self.labels, MultilabelLogLoss)
        for chunk in rows.split(get_chunk_size(self.task.num_classes)):
            yield predict(chunk), self.labels[chunk]

    def compute_margins(self, predictors: Sequence[Predict], rows: Tensor) -> Tensor:
        scorer, chunks = self.task.label_scorer, self._predict_chunks(predictors, rows)
        return torch.cat([scorer.compute_support(logits.sigmoid(), labels)[1] for logits, labels in chunks])

    def score_labels(
        self, predictors: Sequence[Predict], spaces: Sequence[FeatureSpace], rows: Tensor, support: Tensor | None = None
    ) -> LabelScores:
        # The logits are needed twice. The rounding error of float16 is far below the prediction error.
        chunks = [(logits.half(), labels) for logits, labels in self._predict_chunks(predictors, rows)]
        histograms = (compute_label_histogram(logits.float(), labels) for logits, labels in chunks)
        noise = fit_multilabel_noise(reduce(torch.add, histograms))
        results = []
        for logits, labels in chunks:
            log_odds = noise.compute_log_odds(logits.float(), labels)
            score = -(-log_odds).logsumexp(1)
            min_log_odds, label_indices = log_odds.min(1)
            is_flipped = (score < 0)[:, None] & (log_odds <= min_log_odds.clamp_min(0)[:, None])
            label_indices = label_indices.masked_fill(~self.task.is_labeled(labels), IGNORED)
            columns = _make_columns(labels, torch.where(is_flipped, 1 - labels, labels), label_indices)
            results.append(columns | {"score": score.clamp_max(_MAX_SCORE)})
        return LabelScores({name: torch.cat([columns[name] for columns in results]).cpu() for name in results[0]})


class MultilabelLabelScorer(LabelScorer):
    """Scores each sample by its least likely known label. Votes are packed bits, and every label is a candidate."""

    def create_check(self, labels: Tensor, duplicate_groups: Tensor, ranks: DistributedContext) -> LabelCheck:
        return MultilabelCheck(self.task, labels, duplicate_groups, ranks)

    def compute_support(self, probabilities: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        support = torch.where(labels == 1, probabilities, 1 - probabilities).masked_fill_(labels < 0, 1).amin(1)
        return support, 2 * support - 1

    def compute_votes(self, probabilities: Tensor) -> Tensor:
        return pack_bits(self.task.predict_labels(probabilities))

    def split_votes(self, votes: Tensor, labels: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
        return ((unpack_bit(votes, index), column) for index, column in enumerate(labels.T))

    def suggest_labels(
        self, votes: Tensor, labels: Tensor, is_suspect: Tensor, subproblems: Tensor
    ) -> dict[str, Tensor]:
        suggested, rows = labels.clone(), is_suspect.nonzero()[:, 0]
        suggested[rows, subproblems[rows]] ^= 1
        return _make_columns(labels.clone(), suggested, subproblems)

    def select_candidates(self, probabilities: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return self.task.invert_link(probabilities).half(), labels

    def average_members(self, logits: Tensor) -> Tensor:
        return logits.float().sigmoid().mean(1).logit(1e-7)

    def fit_prior_correction(self, mean_logits: Tensor, targets: Tensor) -> PriorCorrection | None:
        return fit_multilabel_prior_correction(mean_logits, targets)

    def correct_candidates(self, correction: PriorCorrection, logits: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
        probabilities = (logits.float() * correction.scale + correction.bias).sigmoid()
        return self.compute_votes(probabilities), *self.compute_support(probabilities.mean(1), targets)

    def list_confusions(
        self, suspects: Mapping[str, Tensor], get_names: Callable[[Tensor], list[str]]
    ) -> Iterable[tuple[str, str]]:
        error_types = ("missing" if is_missing else "wrong" for is_missing in suspects["tag_is_missing"].tolist())
        return zip(get_names(suspects["tag"]), error_types, strict=True)
