from collections import Counter

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, Dataset, Subset

from lightning_ensemble import LabelShuffleDataModule
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from tests.helpers import FEATURE_COUNT, BlobsDataModule, Net, make_loader, make_mlp, make_trainer

LABELS = torch.arange(60) % 4
INPUTS = torch.arange(60.0)[:, None].expand(-1, FEATURE_COUNT)


def to_sorted_pairs(batches):
    return sorted(
        (int(row[0]), int(label)) for inputs, labels in batches for row, label in zip(inputs, labels, strict=True)
    )


def load_pairs(*arguments, **settings):
    return to_sorted_pairs(
        LabelShuffleDataModule(make_loader(INPUTS, LABELS), *arguments, **settings).train_dataloader()
    )


class BatchRecorder(Net):
    def __init__(self):
        super().__init__(make_mlp(4))
        self.batches = {}

    def on_train_batch_start(self, batch, batch_idx):
        self.batches.setdefault(self.current_epoch, []).append(batch)


def fit_and_record_epochs(preparation, *callbacks, checkpoint=None, **settings):
    model, data = (
        BatchRecorder(),
        LabelShuffleDataModule(make_loader(INPUTS, LABELS, shuffle=True, **settings), 2, preparation),
    )
    make_trainer(*callbacks, max_epochs=3, enable_checkpointing=bool(callbacks)).fit(model, data, ckpt_path=checkpoint)
    return {epoch: to_sorted_pairs(batches) for epoch, batches in model.batches.items()}


@pytest.mark.parametrize("preparation", [1, 2])
def test_only_the_other_classes_are_shuffled(preparation):
    recorded = fit_and_record_epochs(preparation)
    for epoch_pairs in recorded.values():
        labels = torch.tensor([label for _, label in epoch_pairs])
        assert torch.equal(labels == 2, LABELS == 2)
        assert labels.bincount().tolist() == [15] * 4
        assert not torch.equal(labels, LABELS)
    assert (recorded[0] == recorded[1]) == (recorded[1] == recorded[2]) == (preparation == 1)
    assert torch.equal(LABELS, torch.arange(60) % 4)


@pytest.mark.parametrize("checkpoint_settings", [{}, {"every_n_train_steps": 2}])
@pytest.mark.slow
def test_workers_and_a_resume_change_no_label(checkpoint_settings):
    workers = {"num_workers": 2, "persistent_workers": True}
    expected = fit_and_record_epochs(2, ModelCheckpoint("all", "{step}", save_top_k=-1, **checkpoint_settings))
    assert fit_and_record_epochs(2, **workers) == expected
    assert fit_and_record_epochs(2, checkpoint="all/step=2.ckpt", **workers) == {
        epoch: expected[epoch] for epoch in (1, 2)
    }


def test_ranks_see_the_same_labels():
    from lightning.fabric.utilities.distributed import DistributedSamplerWrapper

    shards = []
    for rank in range(2):
        train_loader = LabelShuffleDataModule(make_loader(INPUTS, LABELS), 2, 2).train_dataloader()
        sampler = DistributedSamplerWrapper(train_loader.sampler, num_replicas=2, rank=rank)
        train_loader.sampler.set_epoch(1)
        shards += to_sorted_pairs(DataLoader(train_loader.dataset, 8, sampler=sampler))
    assert sorted(shards) == fit_and_record_epochs(2)[1]


def test_enlarged_set_repeats_each_sample_with_every_other_label():
    expected = [(row, 2 if row % 4 == 2 else label) for row in range(60) for label in (0, 1, 3)]
    assert load_pairs(2, "enlarged") == expected


def test_permutation_relabels_all_classes_except_the_kept_one():
    for seed in range(4):
        data = LabelShuffleDataModule(make_loader(INPUTS, LABELS), 1, None, permute=True, seed=seed)
        assert [label for _, label in to_sorted_pairs(data.train_dataloader())] == data.permutation[LABELS].tolist()
        assert data.permutation[1] == 1 and sorted(data.permutation.tolist()) == [0, 1, 2, 3]
    assert len({tuple(load_pairs(permute=True, seed=seed)) for seed in range(4)}) > 1


def test_subsets_and_partitions_select_the_expected_samples():
    assert load_pairs(per_class=2) == [(row, row % 4) for row in range(8)]
    assert load_pairs(classes=[3]) == [(row, 3) for row in range(3, 60, 4)]
    partitions = [load_pairs(partition=(partition, 3)) for partition in range(3)]
    assert sorted(pair for partition in partitions for pair in partition) == load_pairs()
    assert all(set(Counter(label for _, label in partition).values()) == {5} for partition in partitions)


def test_validation_and_test_loaders_are_delegated():
    data = LabelShuffleDataModule(source := BlobsDataModule(), 0)
    data.setup("fit")
    assert data.val_dataloader() is source.val and data.test_dataloader() is source.test


class DatasetWithTargets(Dataset):
    def __init__(self, shift=0):
        self.targets, self.shift, self.decode_count = LABELS.tolist(), shift, 0

    def __len__(self):
        return 60

    def __getitem__(self, index):
        self.decode_count += 1
        return {"image": INPUTS[index], "label": (self.targets[index] + self.shift) % 4}


@pytest.mark.parametrize("shift", [0, 1])
def test_stored_labels_avoid_decoding_unless_they_mismatch(shift):
    dataset = DatasetWithTargets(shift)
    shuffled = LabelShuffleDataModule(DataLoader(Subset(dataset, range(10, 60)), 50), 0).train_dataloader()
    assert (dataset.decode_count < 12) == (shift == 0)
    assert torch.equal(next(iter(shuffled))["label"] == 0, (LABELS[10:] + shift) % 4 == 0)


def test_absent_keep_class_raises():
    with pytest.raises(UnsupportedSetupError, match="keep_class=7"):
        load_pairs(7)
