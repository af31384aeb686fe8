"""Inner loops must not synchronize with the device. A meta tensor has no values, so a synchronization raises."""

import pytest
import torch

from lightning_ensemble import Ensemble
from lightning_ensemble.functional import evaluation, probes, spectral
from lightning_ensemble.tasks import create_task
from lightning_ensemble.utilities.distributed import SINGLE_PROCESS
from lightning_ensemble.utilities.seeding import make_generator
from tests.helpers import FEATURE_COUNT, make_mlp


def make_meta_tensor(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_reading_a_meta_tensor_raises():
    for read in (float, torch.Tensor.cpu, torch.Tensor.nonzero):
        with pytest.raises((RuntimeError, NotImplementedError)):
            read(make_meta_tensor(1))


def test_probe_and_filter_training_do_not_synchronize():
    rows = make_meta_tensor(50, dtype=torch.long)
    generators, losses = [make_generator(0), make_generator(1)], create_task("multiclass", 3).calibrator.probe_losses
    batches = probes.NoisyBatches(make_meta_tensor(50, 6), rows, [rows] * 2, [0.1] * 2, generators, 16)
    hidden, output = probes.train_probes(batches, 3, 8, 5, lambda steps, _: steps, losses)
    filters = probes.train_tied_filters(batches, hidden, output, 5, lambda steps, _: steps, losses)
    assert filters.weight.is_meta and filters.weight.shape == (2, 3, 8)


def test_pair_sum_tiles_do_not_synchronize():
    first, second = (
        spectral._EncodedRows(make_meta_tensor(rows, 5, dtype=torch.bool), make_meta_tensor(rows), torch.float32)
        for rows in (9000, 70)
    )
    forward, backward = spectral._compute_distance_products(first, second, True, SINGLE_PROCESS)
    assert (forward.shape, backward.shape) == ((9000, 6), (70, 6))


def test_evaluation_does_not_synchronize():
    target = make_meta_tensor(10, dtype=torch.long)
    assert evaluation._compute_block_sums(make_meta_tensor(10, 2, 3), target, None, 15, target)["nll"].is_meta


def test_vectorized_members_do_not_synchronize():
    ensemble = Ensemble(make_mlp, 3)
    # The first call reads the values.
    ensemble(torch.zeros(2, FEATURE_COUNT))
    assert ensemble.to("meta")(make_meta_tensor(10, FEATURE_COUNT)).shape == (10, 3)
