"""Built-in datasets. `splits` are the arguments of `InMemoryData`."""

import csv
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_ensemble.data.sources.in_memory import InMemoryData
from lightning_ensemble.utilities.errors import import_optional
from lightning_ensemble.utilities.seeding import make_generator


class Digits(InMemoryData):
    """The 1,797 handwritten digits of 8 x 8 pixels that scikit-learn ships (Alpaydin and Kaynak, UCI repository)."""

    def load(self) -> None:
        digits = import_optional("sklearn.datasets", "recipes").load_digits()
        images = (torch.tensor(digits.images)[:, None] * (255 / 16)).round().byte()
        self.hold(images, torch.tensor(digits.target).long(), [str(digit) for digit in range(10)])
        self.summary.is_brief = True


class _Torchvision(InMemoryData):
    def __init__(self, path: str = "datasets", **splits: Any) -> None:
        super().__init__(**splits)
        self.path = path

    def load(self) -> None:
        source = getattr(import_optional("torchvision.datasets", "recipes"), type(self).__name__)
        try:
            datasets = [source(self.path, train=train) for train in (True, False)]
        except RuntimeError:
            # torchvision raises this if the files do not exist.
            datasets = [source(self.path, train=train, download=True) for train in (True, False)]
        images = torch.cat([torch.as_tensor(dataset.data) for dataset in datasets])
        labels = torch.cat([torch.as_tensor(dataset.targets) for dataset in datasets])
        images = images[:, None] if images.ndim == 3 else images.permute(0, 3, 1, 2).contiguous()
        self.hold(images, labels, datasets[0].classes, is_test=torch.arange(len(labels)) >= len(datasets[0]))


class MNIST(_Torchvision):
    """MNIST (LeCun, Cortes and Burges). torchvision downloads it into `path` if it is not there."""


class CIFAR10(_Torchvision):
    """CIFAR-10 (Krizhevsky). torchvision downloads it into `path` if it is not there."""


class Diabetes(InMemoryData):
    """The Pima Indians diabetes table (NIDDK), standardized on its training rows."""

    def load(self) -> None:
        with Path(__file__).with_name("pima-indians-diabetes.csv").open(newline="") as file:
            table = torch.tensor([[float(cell) for cell in row] for row in csv.reader(file)])
        inputs = table[:, :-1].clone()
        self.hold(inputs, table[:, -1].long(), ["negative", "positive"])
        train = inputs[self.train.rows]
        inputs.sub_(train.mean(0)).div_(train.std(0))


class Gaussians(InMemoryData):
    """The spectral paper's two classes: mean (0, 0) with variance 1, and mean (2, 0) with variance 4."""

    BAYES_CENTER = (-2 / 3, 0.0)
    BAYES_RADIUS = math.sqrt(16 / 9 + 8 / 3 * math.log(4))

    def __init__(self, train_size: int = 400, test_size: int = 30_000, **splits: Any) -> None:
        super().__init__(**splits)
        self.train_size, self.test_size = train_size, test_size

    def load(self) -> None:
        rows = torch.arange(self.train_size + self.test_size)
        labels = rows % 2
        points = torch.randn(len(rows), 2, generator=make_generator(self.seed)) * (1 + labels[:, None])
        points[:, 0] += 2 * labels
        self.hold(points, labels, ["narrow", "wide"], is_test=rows >= self.train_size)


class FourCentres(InMemoryData):
    """The filter paper's toy problem: 300 points around four centers, in three classes. The test set is a new draw."""

    _CENTERS = ((0.0, 0.0), (0.0, 3.0), (3.0, 0.0), (3.0, 3.0))
    _SAMPLE_COUNTS = (100, 70, 30, 100)
    _LABELS = (0, 1, 1, 2)
    _DRAW_COUNT = 21

    def load(self) -> None:
        center: Tensor = torch.repeat_interleave(torch.tensor(self._SAMPLE_COUNTS)).repeat(self._DRAW_COUNT)
        generator = make_generator(self.seed)
        offsets = torch.polar(
            2 * torch.randn(len(center), generator=generator).abs(),
            2 * math.pi * torch.rand(len(center), generator=generator),
        )
        points = torch.tensor(self._CENTERS)[center] + torch.view_as_real(offsets)
        is_test = torch.arange(len(center)) >= sum(self._SAMPLE_COUNTS)
        self.hold(points, torch.tensor(self._LABELS)[center], ["red", "green", "blue"], is_test)
