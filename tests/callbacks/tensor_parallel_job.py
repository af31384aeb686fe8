"""Tensor parallelism gives the results of one process. `distributed_job.py` runs this with two ranks.

With four ranks, combined with data parallelism: python -m tests.callbacks.tensor_parallel_job 2
"""

import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module

from lightning_ensemble import (
    BoundarySetCallback,
    FilterSettings,
    FilterTrainingCallback,
    LightningEnsembleWarning,
    UnsupportedSetupError,
)
from tests.helpers import FEATURE_COUNT, Net, make_blobs, make_loader, make_noisy_blobs, make_trainer

PLANS = {
    "body": {"0": ColwiseParallel(), "2": RowwiseParallel()},
    "row_parallel_head": {"2": ColwiseParallel(), "4": RowwiseParallel()},
    "column_parallel_head": {"4": ColwiseParallel(output_layouts=Replicate())},
}
UNSUPPORTED_PLANS = [{"4": ColwiseParallel()}, {"4": ColwiseParallel(use_local_output=False)}]


class TensorParallelNet(Net):
    def __init__(self, plan=None):
        torch.manual_seed(0)
        super().__init__(
            nn.Sequential(nn.Linear(FEATURE_COUNT, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4))
        )
        self.plan = plan

    def configure_model(self):
        plan, self.plan = self.plan, None
        if plan is not None:
            parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)
            if self.device_mesh["data_parallel"].size() > 1:
                fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.3, foreach=False)


class GroupedNet(TensorParallelNet):
    """Like an attention layer, it divides its number of groups among the ranks."""

    group_count = 2

    def configure_model(self):
        super().configure_model()
        self.group_count = 1

    def forward(self, inputs):
        return self.net[1:](self.net[0](inputs).unflatten(1, (self.group_count, -1)).softmax(2).flatten(1))


class LossParallelNet(TensorParallelNet):
    def step(self, stage, batch):
        with loss_parallel():
            return F.cross_entropy(self(batch[0]), batch[1])


def make_parallel_trainer(data_parallel_size, *callbacks, **settings):
    strategy = ModelParallelStrategy(data_parallel_size, 2)
    return make_trainer(
        *callbacks, strategy=strategy, devices=2 * data_parallel_size, num_sanity_val_steps=0, **settings
    )


def make_full_batch_loaders():
    """The training set is one batch, so that every strategy computes the same gradient."""
    return make_loader(*make_noisy_blobs(100, 9, 4)[:2], batch_size=100), make_loader(
        *make_blobs(121, 4, seed=1, spread=1.5)
    )


def check_plan(plan, data_parallel_size):
    model, (inputs, labels) = TensorParallelNet(plan), make_blobs(45, 4, seed=2, spread=1.5)
    filters, boundary = FilterTrainingCallback(FilterSettings(2, width=16, steps=20)), BoundarySetCallback()
    checkpoint = ModelCheckpoint(monitor="step")
    trainer = make_parallel_trainer(
        data_parallel_size, filters, boundary, checkpoint, max_epochs=3, enable_checkpointing=True
    )
    trainer.fit(model, *make_full_batch_loaders())
    predictor, (val_inputs, val_labels) = filters.predictor(model), make_full_batch_loaders()[1].dataset.tensors
    base_nll = F.cross_entropy(predictor.model(val_inputs), val_labels).item()
    assert filters.fitted(model)[0].results.validation.base["nll"] == pytest.approx(base_nll, abs=1e-5)
    for path in (None, checkpoint.best_model_path):
        metrics = trainer.test(model, make_loader(inputs, labels), path, verbose=False)[0]
        predictor = FilterTrainingCallback.load(checkpoint.best_model_path).predictor(model)
        expected = [F.nll_loss(predictor(inputs).log(), labels), F.cross_entropy(predictor.model(inputs), labels)]
        observed = [metrics["ensemble/test_nll"], metrics["ensemble/test_base_nll"]]
        assert observed == pytest.approx([value.item() for value in expected], abs=1e-5)
    make_trainer(reference := BoundarySetCallback(), max_epochs=3).fit(TensorParallelNet(), *make_full_batch_loaders())
    # With a parallel head, the labels are cross-checked on other features than in one process.
    columns = vars(reference.samples) if plan is PLANS["body"] else ("index", "label", "confidence", "subset")
    for column in columns:
        torch.testing.assert_close(*(vars(run.samples)[column] for run in (boundary, reference)), atol=2e-3, rtol=1e-3)


def check_tensor_parallelism(data_parallel_size=1):
    for plan in PLANS.values():
        check_plan(plan, data_parallel_size)
    for plan in UNSUPPORTED_PLANS:
        for callback in (FilterTrainingCallback(), BoundarySetCallback()):
            with pytest.raises(UnsupportedSetupError, match="expected the head to return all the logits"):
                make_parallel_trainer(data_parallel_size, callback).fit(
                    LossParallelNet(plan), *make_full_batch_loaders()
                )
    if data_parallel_size == 1:
        model, filters = GroupedNet(PLANS["body"]), FilterTrainingCallback(FilterSettings(1, width=8, steps=2))
        make_parallel_trainer(1, filters, max_epochs=1).fit(model, *make_full_batch_loaders())
        with pytest.raises(UnsupportedSetupError, match="does not compute what the sharded model does"):
            filters.predictor(model)


if __name__ == "__main__":
    warnings.simplefilter("error", LightningEnsembleWarning)
    check_tensor_parallelism(int(sys.argv[1]))
