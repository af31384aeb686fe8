"""A `FeatureStore` returns its rows from whichever memory its budgets select."""

import pytest
import torch

from lightning_ensemble.features import store
from lightning_ensemble.features.store import FeatureStore


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_host_and_file_return_the_appended_rows(seed, dtype, tmp_path, monkeypatch):
    torch.manual_seed(seed)
    monkeypatch.setattr(store, "HOST_BYTES", 40 * seed)
    batches = [torch.randn(int(size), 2, 3).relu().to(dtype) for size in torch.randint(4, (6,))]
    features = FeatureStore(str(tmp_path))
    for batch in batches:
        features.append(batch)
    assert torch.equal(features.to_tensor(), torch.cat(batches)) and not list(tmp_path.iterdir())


def test_rows_stay_on_their_device_within_the_budget():
    features = FeatureStore(device_bytes=2 * 4 * 3 * 4)
    for _ in range(2):
        features.append(torch.empty(4, 3, device="meta"))
    rows = features.to_tensor()
    assert rows.is_meta and rows.shape == (8, 3)
