"""The models and data behind the fixtures of format 2 and later. Changing one invalidates those fixtures."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from lightning_ensemble import Ensemble, FilterSettings, IndexedDataModule
from tests.helpers import Net, make_blobs, make_loader, make_mlp, make_noisy_blobs
from tests.image_helpers import ImageClassifier, make_band_images
from tests.multilabel_helpers import BCE, LABEL_COUNT, MultilabelNet, make_multilabel_samples

SMALL_SETTINGS = FilterSettings(2, width=4, steps=60)
PREDICT_ARGUMENTS = {"coverage": 0.8, "risk": 0.3}


class WeightedScaledNet(Net):
    def forward(self, inputs):
        return 2 * self.net(inputs)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1], torch.tensor([1.0, 1.0, 4.0]))


class BinaryNet(Net):
    def __init__(self):
        super().__init__(make_mlp(1))

    def step(self, stage, batch):
        return BCE(self(batch[0])[:, 0], batch[1].float())


class WeightedMultilabelNet(MultilabelNet):
    def loss(self, logits, batch):
        return BCE(logits, batch[1], pos_weight=torch.linspace(1, 3, LABEL_COUNT))


class WideNet(Net):
    """Has 40 outputs, of which the data uses 3."""

    def __init__(self):
        super().__init__(make_mlp(40, hidden_size=4))


def mirror_images(images):
    return images.flip(-1)


def make_split_blobs(sample_count, seed):
    return (
        make_noisy_blobs(sample_count, sample_count // 10)[:2]
        if seed == 0
        else make_blobs(sample_count, seed=seed, spread=1.0)
    )


class Scenario(NamedTuple):
    """`make_samples(count, seed)` returns inputs and labels."""

    make_model: Callable[[], nn.Module]
    make_samples: Callable
    settings: FilterSettings = SMALL_SETTINGS
    sample_count: int = 120

    def make_data(self):
        return IndexedDataModule(*(make_loader(*self.make_samples(self.sample_count, seed=seed)) for seed in (0, 1)))


SCENARIOS = {
    "inner_layers_and_tta": Scenario(ImageClassifier, make_band_images, FilterSettings(2, width=8, steps=60), 300),
    "custom_tta": Scenario(
        ImageClassifier, make_band_images, FilterSettings(2, width=8, steps=60, views=[mirror_images]), 300
    ),
    "class_weights": Scenario(WeightedScaledNet, make_split_blobs),
    "binary": Scenario(BinaryNet, lambda sample_count, seed: make_blobs(sample_count, 2, seed, spread=2.0)),
    "multi_label": Scenario(WeightedMultilabelNet, make_multilabel_samples),
    "absent_classes": Scenario(WideNet, make_split_blobs),
    "ensemble_rounds": Scenario(lambda: Ensemble(make_mlp, 2), make_split_blobs),
    "paper": Scenario(Net, make_split_blobs, FilterSettings.paper(versions=1, steps=3, filter_steps=3, depth="all")),
}
