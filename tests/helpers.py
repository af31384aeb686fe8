"""A small multiclass model, its data and Trainer factories."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_ensemble import FilterSettings, FilterTrainingCallback

FEATURE_COUNT = 6
FAST_SETTINGS = FilterSettings(width=32, steps=60)
QUIET_TRAINER_ARGUMENTS = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def make_blobs(sample_count, class_count=3, seed=0, spread=0.5):
    centers = torch.randn(class_count, FEATURE_COUNT, generator=torch.Generator().manual_seed(99)) * 1.5
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(class_count, (sample_count,), generator=generator)
    return centers[labels] + spread * torch.randn(sample_count, FEATURE_COUNT, generator=generator), labels


def make_noisy_blobs(sample_count=300, mislabeled_count=30, class_count=3):
    """Return inputs, labels of which the first `mislabeled_count` are incorrect, and the true labels."""
    inputs, true_labels = make_blobs(sample_count, class_count)
    labels = true_labels.clone()
    labels[:mislabeled_count] = (
        true_labels[:mislabeled_count] + 1 + torch.arange(mislabeled_count) % (class_count - 1)
    ) % class_count
    return inputs, labels, true_labels


def make_loader(*tensors, batch_size=32, **settings):
    return DataLoader(TensorDataset(*tensors), batch_size, **settings)


def make_loaders(class_count=3, spread=1.2):
    """Return training, validation and test loaders whose last batch is incomplete."""
    return [
        make_loader(*make_blobs(sample_count, class_count, seed, spread), shuffle=seed == 0)
        for seed, sample_count in enumerate((203, 101, 97))
    ]


def make_mlp(output_count=3, hidden_size=16):
    return nn.Sequential(nn.Linear(FEATURE_COUNT, hidden_size), nn.ReLU(), nn.Linear(hidden_size, output_count))


class ClassifierSteps:
    def __init__(self, net=None, lr=0.01):
        super().__init__()
        self.net = make_mlp() if net is None else net
        self.lr = lr

    def forward(self, inputs):
        return self.net(inputs)

    def compute_logits_and_labels(self, batch):
        return self(batch[0]), batch[1]

    def step(self, stage, batch):
        logits, labels = self.compute_logits_and_labels(batch)
        loss = F.cross_entropy(logits, labels)
        values = {f"{stage}_loss": loss, f"{stage}_acc": (logits.argmax(1) == labels).float().mean()}
        self.log_dict(values, batch_size=len(labels))
        return loss

    def training_step(self, batch, batch_idx):
        return self.step("train", batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.step("val", batch)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.step("test", batch)

    def predict_step(self, batch, batch_idx):
        return self.compute_logits_and_labels(batch)[0]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


class Net(ClassifierSteps, L.LightningModule):
    pass


class BlobsDataModule(L.LightningDataModule):
    def setup(self, stage):
        self.train, self.val, self.test = make_loaders()

    def train_dataloader(self):
        return self.train

    def val_dataloader(self):
        return self.val

    def test_dataloader(self):
        return self.test


def make_trainer(*callbacks, **settings):
    return L.Trainer(
        **{**QUIET_TRAINER_ARGUMENTS, "accelerator": "cpu", "max_epochs": 2, "callbacks": list(callbacks), **settings}
    )


def make_fast_filters(**arguments):
    return FilterTrainingCallback(FAST_SETTINGS, **arguments)


def has_same_weights(first, second):
    first_state, second_state = first.state_dict(), second.state_dict()
    return first_state.keys() == second_state.keys() and all(
        torch.equal(first_state[name], second_state[name]) for name in first_state
    )


def has_hooks(model):
    return any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
