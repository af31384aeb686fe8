"""A small image model and its data, for which both inner layers and horizontal-flip TTA improve accuracy."""

import torch
from torch import nn

from lightning_ensemble import FilterSettings
from tests.helpers import Net, make_loader

IMAGE_SIZE = 12
SMALL_SETTINGS = FilterSettings(2, width=16, steps=60)


def make_band_images(sample_count, seed=0):
    """Return noise images and labels. The label selects which horizontal third of the image is brighter."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (sample_count,), generator=generator)
    is_bright = torch.arange(IMAGE_SIZE) // 4 == labels[:, None]
    return torch.randn(sample_count, 1, IMAGE_SIZE, IMAGE_SIZE, generator=generator) + 0.5 * is_bright[
        :, None, :, None
    ], labels


def make_band_loaders():
    return make_loader(*make_band_images(400), batch_size=50), make_loader(
        *make_band_images(300, seed=1), batch_size=50
    )


class CropLeftHalf(nn.Module):
    def forward(self, images):
        return images[..., : IMAGE_SIZE // 2]


def make_left_half_cnn(output_count=3):
    """Return a CNN that reads only the left half. Global pooling removes the band's position from the head's input."""
    first_conv = nn.Conv2d(1, 4, 3, padding=1)
    first_conv.weight.detach().fill_(0.1)
    layers = [CropLeftHalf(), first_conv, nn.ReLU(inplace=True), nn.Conv2d(4, 4, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4, output_count))


class ImageClassifier(Net):
    def __init__(self, lr=0.0):
        super().__init__(make_left_half_cnn(), lr)
