"""An extreme feature value makes its row an outlier, and changes no other finding."""

import pytest
import torch

from lightning_ensemble import audit_features
from lightning_ensemble.functional.feature_space import fit_gap_compression
from lightning_ensemble.utilities.distributed import Shard


def make_dataset(width):
    """Return 400 rows in three separated classes. The first 20 labels are wrong, and the last row repeats row 50."""
    generator, labels = torch.Generator().manual_seed(0), torch.arange(400) % 3
    features = torch.randn(400, width, generator=generator) + 2 * torch.randn(3, width, generator=generator)[labels]
    features[-1], labels[-1] = features[50], labels[50]
    labels[:20] = (labels[:20] + 1) % 3
    return features, labels


@pytest.mark.parametrize(
    ("width", "rows", "columns", "value"),
    [
        (20, [100], 2, 1e8),
        (20, [350], 2, -1e30),
        (20, [100], slice(None), 1e8),
        (400, [100, 101, 350], 2, 1e8),
    ],
)
def test_extreme_rows_are_outliers_and_other_findings_are_unchanged(width, rows, columns, value):
    features, labels = make_dataset(width)
    features[rows, columns] = value
    result = audit_features((features[:300], labels[:300]), test=(features[300:], labels[300:]))

    def get_indices(column, minimum=1):
        values = torch.cat([getattr(result.train, column), getattr(result.test, column)])
        return (values >= minimum).nonzero()[:, 0].tolist()

    assert get_indices("outlier") == rows
    assert get_indices("duplicate_group", minimum=0) == [50, 399]
    assert get_indices("leaked") == [399]
    assert [index for index in get_indices("suspect") if index not in rows] == list(range(20))
    assert not result.cautions


def test_ordinary_and_sparse_features_are_not_compressed():
    features = make_dataset(20)[0]
    one_hot = torch.eye(50)[torch.arange(400).clamp_max(49)]
    near_duplicates = torch.cat([features, 1e-6 * torch.randn(1000, 20)])
    for unchanged in (features, features.relu(), one_hot, near_duplicates, torch.zeros(9, 2)):
        assert fit_gap_compression([Shard.from_tensor(unchanged)]) is None


def test_compression_preserves_differences_on_both_sides_of_a_gap():
    features = torch.randn(3000, 4, generator=torch.Generator().manual_seed(0))
    features[:600, 0] += 1e4
    compressed = fit_gap_compression([Shard.from_tensor(features)])(features)
    torch.testing.assert_close(compressed[600:], features[600:])
    torch.testing.assert_close(compressed[:600].diff(dim=0), features[:600].diff(dim=0))
    assert 10 < compressed[:600, 0].min() - compressed[600:, 0].max() < 30
