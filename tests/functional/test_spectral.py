import numpy as np
import pytest
import torch
from scipy.optimize import minimize_scalar

from lightning_ensemble import functional
from lightning_ensemble.functional import spectral
from lightning_ensemble.functional.spectral import find_distinct_vote_rows
from lightning_ensemble.utilities.distributed import DistributedContext


class UnreducedContext(DistributedContext):
    """A rank without a process group, whose `sum` returns only its local term."""

    def sum(self, tensor):
        return tensor


def compute_reference_contributions(votes, labels):
    plus, minus = np.zeros(votes.shape), np.zeros(votes.shape)
    for m in range(len(votes)):
        for n in range(m):
            differs = votes[m] != votes[n]
            if labels[m] != labels[n] and differs.any():
                is_correct = votes[m] == labels[m]
                plus[[m, n]] += (differs & is_correct) / differs.sum()
                minus[[m, n]] += (differs & ~is_correct) / differs.sum()
    return plus, minus


def compute_reference_scores(votes, labels):
    plus, minus = compute_reference_contributions(votes, labels)
    fractions = [
        np.divide(values, values.sum(0), out=np.zeros_like(values), where=values.sum(0) > 0) for values in (plus, minus)
    ]
    return ((fractions[0] - fractions[1]) * np.sign((plus.sum(0) - minus.sum(0)).round(9))).sum(1).round(12)


def compute_reference_partition(votes, labels):
    subsets = np.full(len(votes), 2)
    for subset in (0, 1):
        remaining = np.flatnonzero(subsets == 2)
        subsets[remaining[compute_reference_scores(votes[remaining], labels[remaining]) > 0]] = subset
    is_correct = votes == labels[:, None]
    subsets[is_correct.all(1)], subsets[~is_correct.any(1)] = 0, 1
    return subsets


def apply_one_vs_rest(reference, votes, labels):
    result = np.zeros(len(votes))
    for label in np.unique(labels):
        result[labels == label] = reference(votes == label, labels == label)[labels == label]
    return result


def make_random_votes(samples, voters, classes, seed, accuracy=0.6):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(classes, (samples,), generator=generator)
    sample_accuracy = torch.rand(samples, 1, generator=generator) * 2 * accuracy
    random_classes = torch.randint(classes, (samples, voters), generator=generator)
    return torch.where(
        torch.rand(samples, voters, generator=generator) < sample_accuracy, labels[:, None], random_classes
    ), labels


def test_results_match_a_hand_computed_example():
    rows = ["111", "110", "101", "010", "000", "000", "001", "100", "110", "000", "011"]
    votes, labels = torch.tensor([list(map(int, row)) for row in rows]), torch.tensor([1] * 5 + [0] * 6)
    plus, minus = functional.spectral_contributions(votes[:10], labels[:10])
    assert plus.sum(0).tolist() == pytest.approx([9, 14, 9.333], abs=1e-3)
    assert minus.sum(0).tolist() == pytest.approx([6, 2, 3.667], abs=1e-3)
    assert functional.spectral_weights(votes[:10], labels[:10]).tolist() == pytest.approx([3, 12, 5.667], abs=1e-3)
    expected = [0.4808, 0.2239, 0.2401, -0.1721, -0.7727, 0.3684, -0.2011, 0.0536, -0.5893, 0.3684]
    assert functional.spectral_scores(votes[:10], labels[:10]).tolist() == pytest.approx(expected, abs=1e-4)
    assert functional.spectral_partition(votes[:10], labels[:10]).tolist() == [0, 0, 0, 1, 1, 0, 1, 0, 1, 0]
    assert functional.spectral_partition(votes, labels).tolist() == [0, 0, 0, 1, 1, 0, 2, 0, 1, 0, 1]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("samples", "voters", "classes"), [(7, 3, 2), (40, 1, 2), (50, 6, 2), (30, 70, 2), (45, 5, 4), (12, 4, 9)]
)
def test_results_match_the_pairwise_definition(samples, voters, classes, seed):
    votes, labels = make_random_votes(samples, voters, classes, seed)
    for function, reference in (
        (functional.spectral_scores, compute_reference_scores),
        (functional.spectral_partition, compute_reference_partition),
    ):
        assert function(votes, labels).tolist() == pytest.approx(
            apply_one_vs_rest(reference, votes.numpy(), labels.numpy()), abs=1e-6
        )


def test_many_tiles_in_single_precision_match_dense_double_precision():
    votes, labels = make_random_votes(3500, 24, 2, 0, accuracy=0.3)
    votes[:, 0] = labels
    ones, zeros = votes[labels == 1].double(), votes[labels == 0].double()
    inverse = (1 / torch.cdist(ones, zeros, p=1)).nan_to_num(posinf=0)
    plus, minus = functional.spectral_contributions(votes, labels)
    assert torch.allclose(plus[labels == 1].double(), ones * (inverse @ (1 - zeros)), rtol=1e-4)
    assert torch.allclose(minus[labels == 0].double(), zeros * (inverse.T @ (1 - ones)), rtol=1e-4)
    assert not minus[:, 0].any()


@pytest.mark.parametrize("seed", range(3))
def test_scores_sum_to_zero_in_each_class_and_ignore_order(seed):
    votes, labels = make_random_votes(500, 9, 2, seed)
    scores, order = functional.spectral_scores(votes, labels), torch.randperm(500)
    assert [float(scores[labels == label].sum()) for label in (0, 1)] == pytest.approx([0, 0], abs=1e-5)
    assert torch.allclose(functional.spectral_scores(votes[order].flip(1), labels[order]), scores[order], atol=1e-6)


def test_sampled_partners_give_nearly_the_exact_subsets():
    votes, labels = make_random_votes(6000, 20, 3, 0)
    exact, sampled = (functional.spectral_partition(votes, labels, max_rows) for max_rows in (10**6, 500))
    assert (exact == sampled).float().mean() > 0.98
    assert not torch.equal(functional.spectral_scores(votes, labels, 500), functional.spectral_scores(votes, labels))


def test_one_class_and_perfect_voters_are_defined():
    labels = torch.tensor([0, 1, 2, 2])
    assert functional.spectral_partition(labels[:, None].expand(-1, 3), labels).tolist() == [0] * 4
    assert functional.spectral_scores(torch.tensor([[1], [0]]), torch.tensor([1, 1])).tolist() == [0, 0]


@pytest.mark.parametrize("width", [1, 24, 64, 150])
def test_distinct_rows_reconstruct_the_input(width):
    bits = (torch.rand(40, width) < 0.5)[torch.randint(40, (300,))]
    rows, row_indices = find_distinct_vote_rows(bits)
    assert torch.equal(rows[row_indices], bits)
    assert len(rows) == len(bits.unique(dim=0))


def test_bias_minimizes_the_penalized_log_loss():
    probabilities, labels, weights = torch.rand(200, 4, 1), (torch.rand(200) < 0.8).long(), torch.tensor([3.0, 1, 0, 2])
    probabilities = torch.cat([1 - probabilities, probabilities], 2)
    odds = (probabilities[..., 1] @ weights / 6).logit().numpy()
    best = minimize_scalar(
        lambda shift: np.logaddexp(0, (1 - 2 * labels.numpy()) * (odds + shift)).sum() + shift**2 / 4
    ).x
    bias = functional.spectral_bias(probabilities, labels, weights)
    assert functional.spectral_combination(probabilities, weights, bias)[:, 1].logit().numpy() == pytest.approx(
        odds + best, abs=5e-3
    )


def test_confidence_is_the_fraction_of_boundary_runs():
    assert functional.boundary_confidence(torch.tensor([[2, 2, 0, 1], [0, 1, 0, 1]])).tolist() == [0.5, 0]


@pytest.mark.parametrize(
    ("votes", "message"), [(torch.rand(3, 2), "class indices"), (torch.zeros(4, 2), "shape"), (torch.zeros(3), "shape")]
)
def test_invalid_votes_raise(votes, message):
    with pytest.raises(ValueError, match=message):
        functional.spectral_scores(votes, torch.tensor([0, 1, 0]))


@pytest.mark.gpu
def test_cuda_gives_the_same_scores():
    votes, labels = make_random_votes(3000, 20, 3, 0)
    assert torch.allclose(
        functional.spectral_scores(votes.cuda(), labels.cuda()).cpu(),
        functional.spectral_scores(votes, labels),
        atol=1e-5,
    )


@pytest.mark.parametrize("threads", [(1,), (3,), (1, 2), (2, 1, 3, 1, 1, 1, 1, 1)])
def test_processes_with_any_threads_divide_the_tiles_exactly(threads, monkeypatch):
    monkeypatch.setattr(spectral, "_CPU_TILE", (8, 16))
    first, second = (
        spectral._EncodedRows(torch.rand(rows, 9) < 0.5, torch.rand(rows), torch.float64) for rows in (53, 37)
    )
    inverse = 1 / (first.bits[:, None] != second.bits).sum(2).clamp_min(1).double()
    local_sums = []
    for rank, count in enumerate(threads):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=count: count)
        local_sums.append(
            spectral._compute_distance_products(first, second, True, UnreducedContext(rank, len(threads)))
        )
    forward, backward = map(sum, zip(*local_sums, strict=True))
    torch.testing.assert_close((forward, backward), (inverse @ second.weighted, inverse.T @ first.weighted))


def test_autocast_does_not_change_results():
    votes, target = torch.randint(2, (3000, 30)), torch.randint(2, (3000,))
    for compute in (functional.spectral_scores, functional.spectral_weights):
        expected = compute(votes, target)
        with torch.autocast("cpu"):
            assert torch.equal(compute(votes, target), expected)
