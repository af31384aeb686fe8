"""Both callbacks, with no arguments, on loaders that sample in many ways."""

import time
from pathlib import Path

import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    Sampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from lightning_ensemble import BoundarySetCallback, Ensemble, FilterTrainingCallback, IndexedDataModule
from lightning_ensemble.data.sequential import SequentialIndexLoader, SequentialStreamLoader
from lightning_ensemble.utilities.distributed import DistributedContext
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from tests.helpers import BlobsDataModule, Net, make_blobs, make_fast_filters, make_loader, make_loaders, make_trainer


class Stream(IterableDataset):
    def __init__(self, tensors, is_infinite=False):
        self.tensors, self.is_infinite = tensors, is_infinite

    def __iter__(self):
        yield from zip(*self.tensors, strict=True)
        while self.is_infinite:
            yield from zip(*self.tensors, strict=True)


LOADERS = {
    "drop_last": lambda data: DataLoader(data, 32, shuffle=True, drop_last=True),
    "weighted": lambda data: DataLoader(data, 32, sampler=WeightedRandomSampler(torch.arange(1000.0, 1090), 40)),
    "subset": lambda data: DataLoader(data + data, 32, sampler=SubsetRandomSampler(range(90))),
    "batch sampler": lambda data: DataLoader(data, batch_sampler=BatchSampler(RandomSampler(data), 32, True)),
    "lists of indices": lambda data: DataLoader(data, None, sampler=BatchSampler(RandomSampler(data), 32, True)),
    "persistent workers": lambda data: DataLoader(data, 32, shuffle=True, num_workers=1, persistent_workers=True),
    "stream": lambda data: DataLoader(Stream(data.tensors), 32),
}


@pytest.mark.parametrize("name", LOADERS)
def test_every_sample_is_read_once(name):
    data, model, filters, boundary = TensorDataset(*make_blobs(90)), Net(), make_fast_filters(), BoundarySetCallback()
    validation = make_loader(*make_blobs(50, seed=1))
    trainer = make_trainer(filters, *([] if name == "stream" else [boundary]))
    trainer.fit(model, LOADERS[name](data), [validation, make_loader(*make_blobs(20, seed=2))])
    reference = make_fast_filters().fit(model, DataLoader(data, 32), validation)
    assert torch.equal(filters.predictor(model)(data.tensors[0]), reference.predictor(model)(data.tensors[0]))
    assert name == "stream" or torch.equal(boundary.samples.label, data.tensors[1])
    assert trainer.global_step == 2 * trainer.num_training_batches or name == "stream"


def test_infinite_stream_is_read_up_to_the_training_length():
    model, filters = Net(), make_fast_filters()
    make_trainer(filters, max_steps=5).fit(model, DataLoader(Stream(make_blobs(90), is_infinite=True), 32))
    assert filters.fitted(model)
    with pytest.raises(UnsupportedSetupError, match="map-style"):
        make_trainer(BoundarySetCallback()).fit(Net(), DataLoader(Stream(make_blobs(90)), 32))


class Rescaling(DataLoader):
    def __iter__(self):
        return ((inputs / 255, labels) for inputs, labels in super().__iter__())


class Repeating(DataLoader):
    """Keeps one infinite iterator for all epochs, so that its workers start only once."""

    class InfiniteSampler:
        def __init__(self, sampler):
            self.sampler = sampler

        def __iter__(self):
            while True:
                yield from self.sampler

    def __init__(self, *arguments):
        super().__init__(*arguments)
        object.__setattr__(self, "batch_sampler", self.InfiniteSampler(self.batch_sampler))
        self.iterator = super().__iter__()

    def __len__(self):
        return len(self.batch_sampler.sampler)

    def __iter__(self):
        for _ in range(len(self)):
            inputs, labels = next(self.iterator)
            yield inputs / 255, labels


@pytest.mark.parametrize("loader_class", [Rescaling, Repeating])
def test_extraction_uses_a_custom_iter_method(loader_class):
    (inputs, labels), results = make_blobs(90), []
    for train in (loader_class(TensorDataset(inputs * 255, labels), 32), make_loader(inputs * 255 / 255, labels)):
        torch.manual_seed(0)
        model, filters, boundary = Net(), make_fast_filters(), BoundarySetCallback()
        make_trainer(filters, boundary).fit(model, train)
        results.append((filters.predictor(model)(inputs), boundary.samples.score))
    torch.testing.assert_close(*results)


class WithReplacement(Sampler):
    def __len__(self):
        return 1000

    def __iter__(self):
        return iter(torch.randint(1000, (1000,)).tolist())


def test_sampler_with_replacement_yields_exactly_its_support():
    boundary = BoundarySetCallback()
    make_trainer(boundary, max_epochs=1).fit(
        Net(), make_loader(*make_blobs(1200), batch_size=200, sampler=WithReplacement())
    )
    assert boundary.samples.index.tolist() == list(range(1000))


class Shifted(BlobsDataModule):
    """Its loaders' inputs are valid only after the transfer hook."""

    def setup(self, stage):
        self.train, self.val, self.test = (
            make_loader(split.dataset[:][0] + 50, split.dataset[:][1]) for split in make_loaders()
        )

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] - 50 + 0.01 * self.trainer.training, batch[1]


def test_reports_use_the_datamodule_transfer_hooks():
    data, ensemble, filters, boundary = Shifted(), Ensemble(Net, 2), make_fast_filters(), BoundarySetCallback(1)
    trainer = make_trainer(filters, boundary)
    trainer.fit(ensemble, data)
    logged = trainer.test(ensemble, data, verbose=False)[0]
    filters.report("filters.html", ensemble, data.test)
    boundary.report("boundary.html", ensemble, data.test)
    filters.save("filters.pt")
    loaded = FilterTrainingCallback.load("filters.pt")
    with pytest.raises(UnsupportedSetupError, match="Pass the DataModule"):
        loaded.report("loaded.html", ensemble, data.test)
    loaded.report("loaded.html", ensemble, Shifted())
    for page, name in (("filters", "accuracy"), ("loaded", "accuracy"), ("boundary", "base_accuracy")):
        assert f"<b>{logged[f'ensemble/test_{name}']:.1%}</b>" in Path(f"{page}.html").read_text()


class DelayedDataset(TensorDataset):
    def __getitem__(self, index):
        # The other worker's batches arrive before the first one.
        time.sleep(0.1 * (index == 0 and torch.utils.data.get_worker_info() is not None))
        return super().__getitem__(index)


class CustomIterLoader(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_batches_match_their_indices_with_in_order_false():
    indices = torch.arange(40)
    data_loader = CustomIterLoader(
        DelayedDataset(indices), 5, num_workers=2, in_order=False, multiprocessing_context="fork"
    )
    for sequential_loader in (SequentialIndexLoader(data_loader), SequentialStreamLoader(data_loader)):
        assert torch.equal(
            torch.cat([batch[0] for batch in sequential_loader.iterate_batches(DistributedContext())]), indices
        )
    for batch, batch_indices in IndexedDataModule(data_loader).train_dataloader():
        assert torch.equal(batch[0], batch_indices)
