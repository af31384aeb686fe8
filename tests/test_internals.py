import torch
import torchmetrics
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.loggers import WandbLogger

from lightning_ensemble.utilities import internals
from tests.helpers import Net, make_loaders, make_trainer


def test_distributed_sampler_is_unwrapped():
    sampler = torch.utils.data.SubsetRandomSampler([1, 2])
    assert internals.unwrap_distributed_sampler(DistributedSamplerWrapper(sampler, num_replicas=2, rank=0)) is sampler


def test_metric_keeps_its_last_batch_value():
    metric = torchmetrics.SumMetric()
    metric(1)
    metric(2)
    assert internals.get_last_batch_value(metric) == 2


def test_wandb_model_logging_is_detected():
    assert internals.is_model_logging_enabled(WandbLogger(log_model=True))
    assert not internals.is_model_logging_enabled(WandbLogger())


def test_unopened_validation_loader_is_found():
    train_loader, val_loader, _ = make_loaders()
    trainer = make_trainer(check_val_every_n_epoch=9, num_sanity_val_steps=0)
    trainer.fit(Net(), train_loader, val_loader)
    assert internals.get_requested_validation_loaders(trainer) is val_loader
