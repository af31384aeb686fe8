"""Compares the numerical functions with plain implementations and with the peak matmul rate."""

from collections.abc import Iterator
from itertools import combinations, islice

import numpy as np
import torch
import torch.nn.functional as F
from timing import DEVICE, Comparison, check_agreement, measure_call, measure_interleaved
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.functional import classification

from lightning_ensemble import EnsembleEvaluator, FilterSettings, FilterTrainingCallback, functional
from lightning_ensemble.functional.filters import iterate_filter_batches
from lightning_ensemble.utilities.seeding import make_generator


def make_random_votes(sample_count: int, voter_count: int, class_count: int) -> tuple[Tensor, Tensor]:
    """Return votes and labels. Most samples are easy, some are hard, and a tenth of the labels are random."""
    true_labels = torch.randint(class_count, (sample_count,))
    error_probability = torch.rand(sample_count, 1) ** 4
    confused_class = torch.randint(class_count, (sample_count, 1), dtype=torch.int16)
    noisy_votes = torch.where(
        torch.rand(sample_count, voter_count) < 0.7,
        confused_class,
        torch.randint(class_count, (sample_count, voter_count), dtype=torch.int16),
    )
    votes = torch.where(
        torch.rand(sample_count, voter_count) < error_probability, noisy_votes, true_labels[:, None].short()
    )
    labels = torch.where(torch.rand(sample_count) < 0.1, torch.randint(class_count, (sample_count,)), true_labels)
    return votes.to(DEVICE), labels.to(DEVICE)


def make_random_probabilities(sample_count: int, member_count: int, class_count: int) -> tuple[Tensor, Tensor]:
    labels = torch.randint(class_count, (sample_count,))
    logits = torch.randn(sample_count, member_count, class_count).add_(2 * F.one_hot(labels, class_count)[:, None])
    return logits.softmax(2).to(DEVICE), labels.to(DEVICE)


def run_evaluator(probabilities: Tensor, labels: Tensor) -> dict[str, Tensor]:
    evaluator = EnsembleEvaluator(*probabilities.shape[1:]).to(DEVICE)
    evaluator.update(probabilities, labels)
    return evaluator.compute()


def compare_pair_sums() -> Iterator[Comparison]:
    votes, labels = torch.randint(2, (20_000, 50), device=DEVICE), torch.arange(20_000, device=DEVICE) % 2
    matrix = torch.randn(3000, 3000, device=DEVICE)
    ours, matmul = measure_interleaved(
        lambda: functional.spectral_contributions(votes, labels), lambda: matrix @ matrix, repeats=10
    )
    matmul.seconds *= 3 * 10_000**2 * 50 / 3000**3
    negative_votes = votes[labels == 0].double()
    positive_vote = votes[1].double()
    distances = (negative_votes - positive_vote).abs().sum(1)
    expected = float(((positive_vote * (1 - negative_votes)).sum(1) / distances).sum())
    yield Comparison(
        "Pair sums, 20,000 rows of 50 votes",
        "as many operations in one large matmul",
        ours,
        matmul,
        check_agreement(float(ours.result[0][1].sum()), expected, 0.05, "one row's sum"),
    )


def compare_partition() -> Iterator[Comparison]:
    votes, labels = make_random_votes(1_000_000, 40, 10)
    large, small = (
        measure_call(lambda size=size: functional.spectral_partition(votes[:size], labels[:size]))
        for size in (1_000_000, 100_000)
    )
    sampled, exact = (
        functional.spectral_partition(votes[:100_000], labels[:100_000], limit) for limit in (4096, 10**9)
    )
    agreement = check_agreement(float((sampled == exact).float().mean()), 1, 0.01, "fraction equal to the exact form")
    yield Comparison("Partition 1,000,000 samples", "itself at 100,000", large, small, agreement)


def compute_baseline_metrics(probabilities: Tensor, labels: Tensor) -> dict[str, float]:
    _, member_count, class_count = probabilities.shape
    mean, votes = probabilities.mean(1), probabilities.argmax(2)

    def compute_accuracy(scores: Tensor) -> float:
        return float(classification.multiclass_accuracy(scores, labels, class_count, "micro", validate_args=False))

    is_correct = (votes == labels[:, None]).cpu().numpy().T.copy()
    pairs = []
    for i, j in combinations(range(member_count), 2):
        both = np.mean(is_correct[i] & is_correct[j])
        only_first = np.mean(is_correct[i] & ~is_correct[j])
        only_second = np.mean(~is_correct[i] & is_correct[j])
        neither = 1 - both - only_first - only_second
        q_statistic = (both * neither - only_first * only_second) / (both * neither + only_first * only_second)
        kappa = classification.multiclass_cohen_kappa(votes[:, i], votes[:, j], class_count, validate_args=False)
        pairs.append([only_first + only_second, neither, q_statistic, float(kappa)])
    cumulative_sums = probabilities.cumsum(1)
    return {
        "accuracy": compute_accuracy(mean),
        "nll": float(F.nll_loss(mean.log(), labels)),
        "brier": float((mean - F.one_hot(labels)).square().sum(1).mean()),
        "ece": float(classification.multiclass_calibration_error(mean, labels, class_count, validate_args=False)),
        "member_accuracy": float(np.mean([compute_accuracy(member_votes) for member_votes in votes.T])),
        "oracle_accuracy": float(is_correct.any(0).mean()),
        "mutual_information": float(
            torch.special.entr(mean).sum(1).mean() - torch.special.entr(probabilities).sum(2).mean()
        ),
        **dict(zip(("disagreement", "double_fault", "q_statistic", "kappa"), np.mean(pairs, 0), strict=True)),
        **{f"accuracy_at_{size + 1}": compute_accuracy(cumulative_sums[:, size]) for size in range(member_count)},
    }


def compare_evaluator() -> Iterator[Comparison]:
    data = make_random_probabilities(100_000, 20, 10)
    ours, theirs = measure_interleaved(lambda: run_evaluator(*data), lambda: compute_baseline_metrics(*data), repeats=5)
    max_difference = max(abs(float(ours.result[name]) - value) for name, value in theirs.result.items())
    yield Comparison(
        "EnsembleEvaluator, 100,000 x 20",
        "torchmetrics and a loop over pairs",
        ours,
        theirs,
        check_agreement(max_difference, 0, 1e-3, "largest difference"),
    )


def compare_paper_filters() -> Iterator[Comparison]:
    features, labels = torch.randn(45_000, 128, device=DEVICE).relu(), torch.randint(10, (45_000,), device=DEVICE)
    head, loader = nn.Linear(128, 10, device=DEVICE), DataLoader(TensorDataset(features, labels), 1000)
    ours = measure_call(
        lambda: FilterTrainingCallback(FilterSettings.paper(start="base")).fit(head, loader, show_progress=False)
    )
    sample_indices = torch.arange(45_000, device=DEVICE)
    batch_iterator = iterate_filter_batches(labels, [sample_indices], [make_generator(0, 0)], 10, 1, 100)
    batches = list(islice(batch_iterator, 10_000))

    def train_single_filter() -> Tensor:
        single_filter = nn.Linear(128, 10, device=DEVICE)
        single_filter.load_state_dict(head.state_dict())
        optimizer = torch.optim.Adam(single_filter.parameters(), 1e-4)
        for rows, targets in batches:
            optimizer.zero_grad()
            F.cross_entropy(single_filter(features[rows[0]]), targets[0, 0]).backward()
            optimizer.step()
        return single_filter(features[:100]).detach().softmax(1)

    theirs = measure_call(train_single_filter)
    theirs.seconds *= 100
    max_difference = float((ours.result.predictor(head).responses(features[:100])[:, 0, 0] - theirs.result).abs().max())
    yield Comparison(
        "The paper's 100 filters of 10,000 steps",
        "one by one (one, times 100)",
        ours,
        theirs,
        check_agreement(max_difference, 0, 1e-3, "largest difference"),
    )
