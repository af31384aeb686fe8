"""Two gloo ranks run this file as a script, and the tests read their saved results."""

import copy
import os
import subprocess
import sys
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from lightning_ensemble import BoundarySetCallback, Ensemble, IndexedDataModule
from lightning_ensemble.utilities.errors import UnsupportedTaskError
from tests.distributed_helpers import make_job_environment
from tests.ensemble.test_ensemble import SGD, WithSGD
from tests.ensemble.test_ensemble_restarts import RandomFeatures, get_random_values
from tests.helpers import FEATURE_COUNT, make_blobs, make_loader, make_trainer

ROW_COUNT = 16
# Rank 0 gets the even rows. Member 0 has none of them, member 1 has one of rank 1's, and member 2 has all rows.
SAMPLE_MASK = torch.stack(
    [torch.arange(ROW_COUNT) % 2 == 1, torch.arange(ROW_COUNT) % 2 == 0, torch.ones(ROW_COUNT, dtype=torch.bool)], 1
)
SAMPLE_MASK[5, 1] = True


class CollectiveIdentity(torch.autograd.Function):
    """An identity with a collective in both the forward and backward passes, like SyncBatchNorm."""

    @staticmethod
    def forward(context, values):
        if dist.is_initialized():
            dist.all_reduce(torch.ones(1))
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        if dist.is_initialized():
            dist.all_reduce(torch.ones(2))
        return gradient


class Collective(nn.Module):
    def __init__(self, use_batch_norm=True):
        super().__init__()
        self.first, self.head = nn.Linear(FEATURE_COUNT, 8), nn.Linear(8, 3)
        self.norm = nn.BatchNorm1d(8) if use_batch_norm else nn.Identity()

    def forward(self, inputs):
        return self.head(self.norm(CollectiveIdentity.apply(self.first(inputs))))


def compute_collective_loss(outputs, target):
    return F.cross_entropy(CollectiveIdentity.apply(outputs), target)


ENSEMBLES = {
    "plain": lambda: Ensemble(Collective, 3, optimizer=SGD),
    "lightning": lambda: Ensemble(lambda: WithSGD(Collective()), 3),
    "stacked": lambda: Ensemble(
        lambda: Collective(use_batch_norm=False), 3, optimizer=SGD, loss=compute_collective_loss
    ),
}


def make_seeded_ensemble(kind):
    torch.manual_seed(0)
    return ENSEMBLES[kind]()


def make_ddp_trainer(*callbacks, **settings):
    strategy = DDPStrategy(timeout=timedelta(seconds=30))
    return make_trainer(*callbacks, strategy=strategy, devices=2, use_distributed_sampler=False, **settings)


def make_rank_shard(*tensors, batch_size=ROW_COUNT):
    rows = range(int(os.environ["LOCAL_RANK"]), len(tensors[0]), 2)
    return IndexedDataModule(make_loader(*tensors, batch_size=batch_size, sampler=list(rows)))


def fit_with_sample_mask(kind):
    ensemble = make_seeded_ensemble(kind)
    ensemble.sample_mask = SAMPLE_MASK
    make_ddp_trainer(max_epochs=1).fit(ensemble, make_rank_shard(*make_blobs(ROW_COUNT)))
    return ensemble.members.state_dict()


def fit_bootstrap_in_small_batches():
    torch.manual_seed(0)
    ensemble = Ensemble(Collective, 3, bootstrap=True)
    make_ddp_trainer().fit(ensemble, make_rank_shard(*make_blobs(ROW_COUNT), batch_size=2))
    return {name: weight.detach() for name, weight in ensemble.named_parameters()}


def fit_regression_on_one_rank():
    inputs, _ = make_blobs(ROW_COUNT)
    targets = torch.tensor([1.0, 2.5]).repeat(ROW_COUNT // 2)
    try:
        make_ddp_trainer().fit(
            Ensemble(Collective, 2, loss=lambda out, y: F.mse_loss(out[:, 0], y)), make_rank_shard(inputs, targets)
        )
    except UnsupportedTaskError as error:
        return str(error)
    return "trained"


def make_unseeded_member():
    member = RandomFeatures()
    member.mix.copy_(torch.from_numpy(np.random.default_rng().normal(size=member.mix.shape)))
    member.shift = torch.from_numpy(np.random.default_rng().normal(size=FEATURE_COUNT)).float()
    return member


def fit_with_random_tensors():
    ensemble = Ensemble(make_unseeded_member, 2)
    make_ddp_trainer(BoundarySetCallback(votes="final", keep="last")).fit(
        ensemble, IndexedDataModule(make_loader(*make_blobs(ROW_COUNT)))
    )
    return get_random_values(ensemble)


def run_scenarios():
    results = {kind: fit_with_sample_mask(kind) for kind in ENSEMBLES}
    results["bootstrap"] = fit_bootstrap_in_small_batches()
    results["regression"] = fit_regression_on_one_rank()
    results["resampled"] = fit_with_random_tensors()
    return results


@pytest.fixture(scope="module")
def rank_results(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("ranks")
    environment = make_job_environment()
    command = [sys.executable, "-m", "tests.ensemble.test_ensemble_ranks"]
    jobs = [subprocess.Popen(command, cwd=output_directory, env=environment | {"LOCAL_RANK": rank}) for rank in "01"]
    try:
        assert [process.wait(240) for process in jobs] == [0, 0]
    finally:
        for process in jobs:
            process.kill()
    return [torch.load(output_directory / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("kind", ENSEMBLES)
@pytest.mark.slow
def test_member_with_no_rows_on_one_rank_joins_collectives_and_learns_from_the_other(rank_results, kind):
    members, (inputs, labels) = make_seeded_ensemble(kind).members, make_blobs(ROW_COUNT)
    untrained = copy.deepcopy(members.state_dict())
    for index, member in enumerate(members):
        for rank in range(2):
            rows = (SAMPLE_MASK[:, index] & (torch.arange(ROW_COUNT) % 2 == rank)).nonzero()[:, 0]
            if len(rows) >= (1 if kind == "stacked" else 2):
                (F.cross_entropy(member(inputs[rows]), labels[rows]) / 2).backward()
        SGD(member.parameters()).step()
    for results in rank_results:
        for name, weight in members.named_parameters():
            torch.testing.assert_close(results[kind][name], weight.detach())
    # Member 0 had no rows on rank 0, so its batch norm has seen nothing there.
    for name, _ in members[0].named_buffers("0"):
        assert torch.equal(rank_results[0][kind][name], untrained[name])


@pytest.mark.slow
def test_bootstrap_keeps_weights_equal_across_ranks(rank_results):
    torch.testing.assert_close(rank_results[0]["bootstrap"], rank_results[1]["bootstrap"], atol=0, rtol=0)


@pytest.mark.slow
def test_invalid_targets_on_one_rank_raise_on_both(rank_results):
    assert all("regression" in results["regression"] for results in rank_results)


@pytest.mark.slow
def test_ranks_resample_identical_random_tensors(rank_results):
    assert torch.equal(rank_results[0]["resampled"], rank_results[1]["resampled"])


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.save(run_scenarios(), f"{os.environ['LOCAL_RANK']}.pt")
