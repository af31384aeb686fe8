"""One job, which `test_distributed.py` runs under each strategy: python -m tests.callbacks.distributed_job STRATEGY."""

import multiprocessing
import os
import sys
import warnings
from itertools import product
from unittest import mock

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_ensemble import (
    BoundarySetCallback,
    Ensemble,
    FilterSettings,
    FilterTrainingCallback,
    IndexedDataModule,
    LightningEnsembleWarning,
)
from lightning_ensemble.utilities.distributed import DistributedContext
from lightning_ensemble.utilities.error_handling import ErrorHandler
from tests.adapters.test_loaders import Stream
from tests.callbacks.injection import STAGES, fit_and_get_weights, fit_with_injected_failure
from tests.callbacks.tensor_parallel_job import check_tensor_parallelism
from tests.helpers import FAST_SETTINGS, Net, make_blobs, make_loader, make_mlp, make_noisy_blobs, make_trainer
from tests.image_helpers import SMALL_SETTINGS, ImageClassifier, make_band_images, make_band_loaders
from tests.multilabel_helpers import MultilabelNet, make_multilabel_samples


class CpuFSDP(FSDPStrategy):
    """Lightning gives FSDP a GPU's index, which a CPU does not have."""

    def _setup_model(self, model):
        from torch.distributed.fsdp import FullyShardedDataParallel

        if any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
            self.kwargs.pop("auto_wrap_policy", None)
        return FullyShardedDataParallel(model, device_id=self.root_device, **self.kwargs)


class ShardedNet(Net):
    def configure_model(self):
        from torch.distributed.fsdp import FSDPModule, fully_shard

        if not isinstance(self.net, FSDPModule):
            for layer in (self.net[0], self.net[2], self.net):
                fully_shard(layer, mesh=self.device_mesh["data_parallel"])


class UnreadableLastSample(TensorDataset):
    def __getitem__(self, index):
        if index == len(self) - 1 and not torch.is_grad_enabled():
            raise OSError("the last sample is unreadable")
        return super().__getitem__(index)


def make_strategy_arguments(strategy_name):
    if strategy_name == "two_nodes":
        return {"strategy": "ddp", "devices": 1, "num_nodes": 2}
    factories = {
        "fsdp": lambda: CpuFSDP(auto_wrap_policy={nn.Linear, nn.Conv2d}),
        "ddp_forkserver": lambda: DDPStrategy(start_method="forkserver"),
        "model_parallel": lambda: ModelParallelStrategy(2, 1),
    }
    return {
        "strategy": factories[strategy_name]() if strategy_name in factories else strategy_name,
        "devices": 1 if strategy_name == "auto" else 2,
    }


def run_frozen_model(strategy_name, sample_count):
    """Fit and test with a learning rate of zero, so that every strategy uses the same weights."""
    torch.manual_seed(0)
    model = (ShardedNet if strategy_name == "model_parallel" else Net)(lr=0.0)
    filters, boundary = FilterTrainingCallback(FilterSettings(3, width=16, steps=40)), BoundarySetCallback()
    trainer = make_trainer(
        filters,
        boundary,
        max_epochs=7,
        enable_checkpointing=strategy_name == "ddp_spawn",
        **make_strategy_arguments(strategy_name),
    )
    trainer.fit(model, make_loader(*make_noisy_blobs(sample_count, 9)[:2]), make_loader(*make_blobs(21, seed=1)))
    scores = trainer.test(model, make_loader(*make_blobs(45, seed=2)), verbose=False)[0]
    return {
        "samples": vars(boundary.samples),
        "scores": {key: value for key, value in scores.items() if key.startswith("ensemble/")},
    }


class SGDMixin:
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.3)


class SGDNet(SGDMixin, Net):
    pass


class ShardedSGDNet(SGDMixin, ShardedNet):
    pass


def run_trained_model(strategy_name):
    """Fit and test with full-batch SGD, so that the mean gradient of two ranks equals that of a single process."""
    torch.manual_seed(0)
    model = ShardedSGDNet() if strategy_name == "model_parallel" else SGDNet()
    filters, boundary = FilterTrainingCallback(FilterSettings(3, width=16, steps=40)), BoundarySetCallback()
    trainer = make_trainer(filters, boundary, max_epochs=14, **make_strategy_arguments(strategy_name))
    trainer.fit(
        model,
        make_loader(*make_noisy_blobs(100, 9)[:2], batch_size=100),
        make_loader(*make_blobs(120, seed=1, spread=1.5)),
    )
    scores = trainer.test(model, make_loader(*make_blobs(45, seed=2, spread=1.5)), verbose=False)[0]
    assert scores["ensemble/test_base_accuracy"] > 0.6
    logged = {key: value for key, value in scores.items() if key.startswith("ensemble/")}
    return {"scores": logged, "suspect": boundary.samples.suspect, "subset": boundary.samples.subset}


class MultilabelSGDNet(SGDMixin, MultilabelNet):
    pass


def run_multilabel(strategy_name):
    torch.manual_seed(0)
    model, (inputs, labels) = MultilabelSGDNet(), make_multilabel_samples(100)
    filters, boundary = FilterTrainingCallback(FilterSettings(3, width=16, steps=40)), BoundarySetCallback()
    trainer = make_trainer(filters, boundary, max_epochs=4, **make_strategy_arguments(strategy_name))
    trainer.fit(model, make_loader(inputs, labels, batch_size=100), make_loader(*make_multilabel_samples(121, seed=1)))
    scores = trainer.test(model, make_loader(*make_multilabel_samples(45, seed=2)), verbose=False)[0]
    return {key: value for key, value in scores.items() if key.startswith("ensemble/")} | vars(boundary.samples)


def run_cache_variants(strategy_name):
    """Fit with settings that need other ranks' cached features, and with an iterable dataset that is not sharded."""
    inputs, labels = make_blobs(101)
    cases = {
        "permuted": ({"start": "permuted"}, make_loader(inputs, labels)),
        "reaugment": ({"reaugment": True}, make_loader(inputs, labels)),
        "stream": ({}, DataLoader(Stream((inputs, labels)), 32)),
    }
    results = {}
    for case, (settings, data) in cases.items():
        torch.manual_seed(0)
        model, filters = Net(lr=0.0), FilterTrainingCallback(FilterSettings(3, width=16, steps=20, **settings))
        make_trainer(filters, max_epochs=1, **make_strategy_arguments(strategy_name)).fit(model, data)
        results[case] = filters.predictor(model)(inputs)
    return results


def run_rounds(strategy_name, make_member):
    L.seed_everything(int(os.environ.get("NODE_RANK", 0)))
    ensemble, boundary = Ensemble(make_member, 2, combiner="spectral"), BoundarySetCallback(keep="last")
    filters = FilterTrainingCallback(FilterSettings(1, width=8, steps=5))
    trainer = make_trainer(
        boundary,
        filters,
        ModelCheckpoint(monitor="ensemble/val_nll", mode="max"),
        enable_checkpointing=True,
        **make_strategy_arguments(strategy_name),
    )
    trainer.fit(
        ensemble, IndexedDataModule(make_loader(*make_noisy_blobs(101, 9)[:2]), make_loader(*make_blobs(21, seed=1)))
    )
    weights, (inputs, labels) = (
        {key: value.clone() for key, value in ensemble.state_dict().items()},
        make_blobs(45, seed=2),
    )
    expected = float((filters.predictor(ensemble)(inputs).argmax(1) == labels).float().mean())
    logged = trainer.test(ensemble, make_loader(inputs, labels), verbose=False)[0]["ensemble/test_accuracy"]
    return {"weights": weights, "rounds": len(boundary.history), "accuracies": (logged, expected)}


def run_read_failure(strategy_name):
    boundary = BoundarySetCallback()
    data = DataLoader(UnreadableLastSample(*make_blobs(128)), 8)
    with pytest.warns(LightningEnsembleWarning, match="the last sample is unreadable"):
        make_trainer(boundary, limit_train_batches=1, **make_strategy_arguments(strategy_name)).fit(Net(), data)
    try:
        return len(boundary.samples)
    except RuntimeError as error:
        return str(error)


def run_injected_failures(strategy_name):
    """Return each `(stage, rank)` whose injected failure changed a weight or produced no warning."""
    expected, failed_cases = fit_and_get_weights(**make_strategy_arguments(strategy_name)), []
    for stage, rank in product(STAGES, range(2)):
        weights, was_reached, messages = fit_with_injected_failure(
            stage, rank, **make_strategy_arguments(strategy_name)
        )
        is_unreported = was_reached and not any("injected" in message for message in messages)
        if is_unreported or not all(torch.equal(weights[key], value) for key, value in expected.items()):
            failed_cases.append((stage, rank))
    return failed_cases


def check_interrupt_on_one_rank():
    """Ctrl-C on rank 1 takes precedence over an error on rank 0, and both ranks defer it."""
    ranks, handler = DistributedContext(torch.distributed.get_rank(), 2), ErrorHandler()
    with handler.catch_errors(repr, ranks, "after_training"):
        raise KeyboardInterrupt if ranks.rank else MemoryError
    assert [type(error) for error in handler.deferred_errors] == [KeyboardInterrupt]


def check_broadcast_object():
    ranks = DistributedContext(torch.distributed.get_rank(), 2)
    tensors = [torch.arange(6).view(2, 3).T, torch.tensor(True), torch.empty(0), torch.ones(2**18).bfloat16()]
    with mock.patch.object(torch.distributed, "all_gather_object", wraps=torch.distributed.all_gather_object) as gather:
        received = ranks.broadcast_object(None if ranks.rank else {"tensors": tensors, "epoch": 3})
    torch.testing.assert_close(received, {"tensors": tensors, "epoch": 3}, atol=0, rtol=0)
    assert len(gather.call_args.args[1]) < 1000


class FirstRankOnly(Stream):
    def __iter__(self):
        return super().__iter__() if torch.distributed.get_rank() == 0 else iter(())


def run_empty_shard(strategy_name):
    torch.manual_seed(0)
    model, filters, (inputs, labels) = Net(), FilterTrainingCallback(FAST_SETTINGS), make_blobs(120, seed=1, spread=1.5)
    trainer = make_trainer(
        filters, num_sanity_val_steps=0, check_val_every_n_epoch=9, **make_strategy_arguments(strategy_name)
    )
    trainer.fit(model, make_loader(*make_blobs(101)), DataLoader(FirstRankOnly((inputs, labels)), 32))
    return filters.fitted(model)[0].results.validation.base["nll"], F.cross_entropy(model(inputs), labels).item()


class WeightedLoss:
    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1], torch.tensor([1.0, 2.0, 4.0]))


def run_serving(strategy_name):
    """Return the logged and the predictor's NLL for the final and the best weights, and the class weights."""
    torch.manual_seed(0)
    model = type("Weighted", (WeightedLoss, ShardedNet if strategy_name == "model_parallel" else Net), {})()
    filters, checkpoint = FilterTrainingCallback(FAST_SETTINGS), ModelCheckpoint("best", monitor="val_loss", mode="max")
    trainer, (inputs, labels) = (
        make_trainer(filters, checkpoint, enable_checkpointing=True, **make_strategy_arguments(strategy_name)),
        make_blobs(40, seed=2),
    )
    trainer.fit(model, make_loader(*make_blobs(101)), make_loader(*make_blobs(21, seed=1)))
    loss_pairs = []
    for path in (None, checkpoint.best_model_path):
        logged = trainer.test(model, make_loader(inputs, labels), path, verbose=False)[0]["ensemble/test_nll"]
        predictor = FilterTrainingCallback.load(checkpoint.best_model_path).predictor(model)
        loss_pairs.append((logged, F.nll_loss(predictor(inputs).log(), labels).item()))
    return {"losses": loss_pairs, "class weights": filters.fitted(model)[0].class_weights}


class ShardedImageClassifier(ImageClassifier):
    def configure_model(self):
        from torch.distributed.fsdp import FSDPModule, fully_shard

        if not isinstance(self.net, FSDPModule):
            for layer in (self.net[1], self.net[3], self.net[-1], self.net):
                fully_shard(layer, mesh=self.device_mesh["data_parallel"])


def run_image_model(strategy_name):
    """Fit and test with inner layers and TTA. Only rank 0's test batches have low-confidence images."""
    torch.manual_seed(0)
    model, filters = (
        (ShardedImageClassifier if strategy_name == "model_parallel" else ImageClassifier)(),
        FilterTrainingCallback(SMALL_SETTINGS),
    )
    trainer, (images, labels) = (
        make_trainer(filters, max_epochs=1, **make_strategy_arguments(strategy_name)),
        make_band_images(200, seed=2),
    )
    trainer.fit(model, *make_band_loaders())
    predictor = filters.predictor(model)
    order = predictor(images).amax(1).argsort()
    selected_indices = torch.stack([order[:10], order[-10:]], 1).flatten()
    logged = trainer.test(
        model, make_loader(images[selected_indices], labels[selected_indices], batch_size=5), verbose=False
    )[0]
    expected = F.nll_loss(predictor(images[selected_indices]).log(), labels[selected_indices]).item()
    assert abs(logged["ensemble/test_nll"] - expected) < 1e-5 and predictor.ensembles[0].spec.layers
    return {"threshold": filters.fitted(model)[0].tta.threshold, "loss": expected}


# This is at module level, so that spawned ranks also run it.
if __name__ in ("__main__", "__mp_main__"):
    warnings.simplefilter("error", LightningEnsembleWarning)


def run_scenarios(strategy_name):
    results = {"odd": run_frozen_model(strategy_name, 101)}
    # Spawning imports everything again for each call. Forked ranks return their results in the same way.
    if strategy_name != "ddp_spawn":
        results["trained"], results["one batch"] = run_trained_model(strategy_name), run_frozen_model(strategy_name, 19)
    else:
        # A fork server pickles everything as spawning does, but imports once.
        multiprocessing.set_forkserver_preload(["lightning", "pytorch_lightning"])
        results["rounds"] = [run_rounds("ddp_forkserver", make_mlp)]
    if strategy_name in ("ddp", "ddp_notebook", "two_nodes"):
        results["rounds"] = [run_rounds(strategy_name, make_member) for make_member in (make_mlp, Net)]
    if strategy_name == "ddp":
        results["other caches"], results["tags"] = run_cache_variants(strategy_name), run_multilabel(strategy_name)
        check_interrupt_on_one_rank()
        check_broadcast_object()
        results["empty shard"] = run_empty_shard(strategy_name)
    if strategy_name in ("ddp", "fsdp", "model_parallel"):
        results["serving"], results["pictures"] = run_serving(strategy_name), run_image_model(strategy_name)
    if strategy_name == "model_parallel":
        check_tensor_parallelism()
    if strategy_name in ("ddp", "fsdp"):
        results["failure"] = run_read_failure(strategy_name)
    return results


if __name__ == "__main__":
    torch.set_num_threads(1)
    name = sys.argv[1]
    results = run_injected_failures("ddp") if name == "injected_failures" else run_scenarios(name)
    torch.save(results, f"{name}-{torch.distributed.get_rank() if torch.distributed.is_initialized() else 0}.pt")
