"""Neighbor search and duplicate detection, compared with scikit-learn and SciPy."""

import pytest
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import NearestNeighbors

from lightning_ensemble.auditing import duplicates
from lightning_ensemble.auditing.duplicates import find_duplicates


def test_tiled_search_matches_scikit_learn(monkeypatch):
    monkeypatch.setattr(duplicates, "_VALUES_PER_TILE", 4000)
    features, rows = torch.randn(400, 7), torch.randperm(400)[:333]
    distances, indices = NearestNeighbors(n_neighbors=5).fit(features[rows]).kneighbors()
    actual_distances, actual_indices = duplicates.find_nearest_neighbors(features, rows, 5)
    assert actual_distances.numpy() == pytest.approx(distances, abs=1e-5)
    assert actual_indices.tolist() == indices.tolist()


def test_connected_components_match_scipy():
    first, second = torch.randint(500, (2, 400))
    expected = connected_components(coo_array(([1] * 400, (first, second)), (500, 500)), directed=False)[1]
    assert adjusted_rand_score(expected, duplicates.find_connected_components(500, first, second)) == 1


@pytest.mark.parametrize("is_indexed", [False, True])
def test_duplicate_groups_of_any_size_are_found(is_indexed, monkeypatch):
    monkeypatch.setattr(duplicates, "_MAX_EXACT_CPU_ROWS", 100 if is_indexed else 10_000)
    features = torch.randn(3000, 32)
    features[2000:2010] = features[:10] + 0.1 * torch.randn(10, 32)
    features[100:150] = features[2500]
    features[2600:2640] = features[2600] + 0.02 * torch.randn(40, 32)
    expected = torch.arange(3000)
    expected[2000:2010], expected[100:150], expected[2600:2640] = torch.arange(10), 2500, 2600
    result = find_duplicates(features, 2000)
    assert adjusted_rand_score(expected, torch.where(result.group < 0, -1 - torch.arange(3000), result.group)) == 1
    assert result.leaked.nonzero()[:, 0].tolist() == [*range(2000, 2010), 2500]
    assert set((2000 + result.copy_distance[2000:].argsort()[:11]).tolist()) == {*range(2000, 2010), 2500}


@pytest.mark.parametrize("width", [1, 2, 5, 300])
def test_random_data_has_no_duplicates_in_any_dimension(width):
    features = torch.randn(400, width)
    # A small class that is far from the rest.
    features[:6] += 20
    assert (find_duplicates(features, 300).group >= 0).sum() <= (2 if width > 1 else 20)


def test_duplicates_are_found_among_few_or_identical_samples():
    assert find_duplicates(torch.eye(3)[[0, 1, 2, 0]], 3).group.tolist() == [0, -1, -1, 0]
    assert find_duplicates(torch.ones(50, 4), 40).leaked.sum() == 10
