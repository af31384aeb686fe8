"""Small and imbalanced classification jobs: their data, their base models and how those are trained."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import lightning as L
import pandas as pd
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler
from well_trained_models import MINILM, read_images

from lightning_ensemble.models.backbones.loading import load_backbone

MAX_VALIDATION_COUNT = 200
MAX_TEST_COUNT = 4000

type Samples = tuple[Tensor, Tensor]


def read_table(name: str, data_directory: Path) -> Samples:
    table = pd.read_csv(data_directory / f"tables/{name}.csv", header=None)
    inputs = torch.tensor(pd.get_dummies(table.iloc[:, :-1]).to_numpy("float32"))
    return inputs, torch.tensor(table.iloc[:, -1].astype("category").cat.codes.to_numpy("int64"))


def embed_texts(texts: pd.Series) -> Tensor:
    """Return MiniLM's mean-pooled last layer."""
    batches = (texts[start : start + 32].tolist() for start in range(0, len(texts), 32))
    return load_backbone(MINILM, max_length=40).embed_batches(batches)[:, -384:].clone()


def read_intents(data_directory: Path) -> Samples:
    """Return the queries of the first 20 intents of CLINC150, in alphabetical order."""
    table = pd.concat(pd.read_csv(data_directory / f"text/clinc150-{split}.csv") for split in ("train", "val", "test"))
    table = table[table.intent.isin(sorted(table.intent.unique())[:20])]
    return embed_texts(table.text), torch.tensor(table.intent.astype("category").cat.codes.to_numpy("int64"))


def read_emotions(data_directory: Path) -> Samples:
    table = pd.read_csv(data_directory / "text/goemotions-train.csv", nrows=4000)
    return embed_texts(table.text), torch.tensor(table.emotions.str.get_dummies("|").to_numpy("float32"))


def read_clothing(data_directory: Path) -> Samples:
    pixels, labels = read_images(data_directory / "clothing/train", 96, 2000)
    return load_backbone("timm/resnet18.a1_in1k", side=96).embed_batches((pixels / 255).split(50)).clone(), labels


def read_digits(data_directory: Path) -> Samples:
    digits = load_digits()
    return torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target)


READERS: dict[str, Callable[[Path], Samples]] = {
    name: partial(read_table, name)
    for name in ("pima-indians-diabetes", "german", "ionosphere", "phoneme", "mammography", "adult-train")
} | {"intents": read_intents, "emotions": read_emotions, "clothing": read_clothing, "digits": read_digits}


def load_samples(name: str, data_directory: Path, cache_directory: Path) -> Samples:
    path = cache_directory / f"{name}.pt"
    if not path.exists():
        cache_directory.mkdir(parents=True, exist_ok=True)
        torch.save(READERS[name](data_directory), path)
    return torch.load(path)


class Classifier(L.LightningModule):
    """`loss_weights` are the class weights or, for multi-label targets, `pos_weight`."""

    def __init__(self, net: nn.Module, loss_weights: Tensor | None) -> None:
        super().__init__()
        self.net, self.loss_weights = net, loss_weights

    def forward(self, inputs: Tensor) -> Tensor:
        return self.net(inputs)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        inputs, labels = batch
        if labels.ndim == 2:
            return F.binary_cross_entropy_with_logits(self(inputs), labels, pos_weight=self.loss_weights)
        return F.cross_entropy(self(inputs), labels, self.loss_weights)

    validation_step = training_step


@dataclass
class Trial:
    """One seed of a job. `class_weights` are those that the base model was trained under."""

    model: Classifier
    train_loader: DataLoader[tuple[Tensor, ...]]
    validation: Samples
    test: Samples
    class_weights: Tensor | None


@dataclass(frozen=True)
class Job:
    """`train_count` is per class if `is_few_shot`. `label_noise` applies to the labels of all three splits."""

    dataset: str
    train_count: int
    network: Literal["linear", "mlp", "cnn"]
    step_count: int = 300
    l2_penalty: float = 1e-2
    weighting: Literal["loss", "sampler"] | None = None
    is_few_shot: bool = False
    class_count: int | None = None
    label_noise: float = 0.0

    def make_network(self, feature_count: int, output_count: int) -> nn.Module:
        if self.network == "linear":
            return nn.Linear(feature_count, output_count)
        if self.network == "mlp":
            return nn.Sequential(nn.Linear(feature_count, 64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, output_count))
        convolutions = nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU()
        return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(256, output_count))

    def split_samples(self, inputs: Tensor, labels: Tensor) -> list[Samples]:
        order = torch.randperm(len(labels))
        order = order if self.class_count is None else order[labels[order] < self.class_count]
        inputs, labels = inputs[order], labels[order]
        rank = F.one_hot(labels).cumsum(0).gather(1, labels[:, None])[:, 0] - 1 if self.is_few_shot else None
        is_train = (torch.arange(len(labels)) if rank is None else rank) < self.train_count
        train, others = is_train.nonzero()[:, 0], (~is_train).nonzero()[:, 0]
        others = others[torch.randperm(len(others))]
        validation, test = others[:MAX_VALIDATION_COUNT], others[MAX_VALIDATION_COUNT:][:MAX_TEST_COUNT]
        if inputs.ndim == 2:
            deviation = inputs[train].std(0)
            inputs = (inputs - inputs[train].mean(0)) / deviation.masked_fill(deviation == 0, 1)
        if self.label_noise:
            labels = torch.where(torch.rand(len(labels)) < self.label_noise, labels.roll(1), labels)
        return [(inputs[rows], labels[rows]) for rows in (train, validation, test)]

    def train_base_model(self, samples: Samples, seed: int) -> Trial:
        torch.manual_seed(seed)
        (inputs, labels), validation, test = self.split_samples(*samples)
        output_count = labels.shape[1] if labels.ndim == 2 else self.class_count or int(samples[1].max()) + 1
        weights = sampler = None
        if self.weighting and labels.ndim == 2:
            weights = (len(labels) / labels.sum(0).clamp_min(1) - 1).clamp_max(10)
        elif self.weighting:
            weights = len(labels) / output_count / labels.bincount(minlength=output_count).clamp_min(1)
            sampler = WeightedRandomSampler(weights[labels], len(labels)) if self.weighting == "sampler" else None
        model = Classifier(self.make_network(inputs.shape[1], output_count), weights if sampler is None else None)
        decayed = [parameter for parameter in model.parameters() if parameter.ndim > 1]
        biases = [parameter for parameter in model.parameters() if parameter.ndim <= 1]
        groups = [{"params": decayed, "weight_decay": self.l2_penalty}, {"params": biases, "lr": 0.03}]
        optimizer = torch.optim.Adam(groups, 0.01)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.step_count)
        sampling_weights = torch.ones(len(labels)) if sampler is None else sampler.weights
        for _ in range(self.step_count):
            rows = torch.multinomial(sampling_weights, 128, replacement=True)
            optimizer.zero_grad()
            model.training_step([inputs[rows], labels[rows]], 0).backward()
            optimizer.step()
            schedule.step()
        return Trial(
            model.eval(), DataLoader(TensorDataset(inputs, labels), 128, sampler=sampler), validation, test, weights
        )


JOBS = {
    "Pima, MLP": Job("pima-indians-diabetes", 300, "mlp"),
    "Ionosphere, MLP": Job("ionosphere", 70, "mlp"),
    "German credit, linear": Job("german", 450, "linear", l2_penalty=0.03),
    "German credit, class weights": Job("german", 450, "mlp", l2_penalty=0.05, weighting="loss"),
    "Phoneme, underfitted": Job("phoneme", 600, "linear"),
    "Adult, overfitted": Job("adult-train", 400, "mlp", l2_penalty=0),
    "Mammography": Job("mammography", 3000, "mlp", l2_penalty=1e-4),
    "Mammography, class weights": Job("mammography", 3000, "mlp", l2_penalty=1e-3, weighting="loss"),
    "Mammography, sampler": Job("mammography", 3000, "mlp", l2_penalty=1e-3, weighting="sampler"),
    "Intents, 3 x 8": Job("intents", 8, "linear", l2_penalty=0.1, is_few_shot=True, class_count=3),
    "Intents, 20 x 3": Job("intents", 3, "linear", is_few_shot=True),
    "Clothing, 10 x 5": Job("clothing", 5, "linear", l2_penalty=0.1, is_few_shot=True),
    "Clothing, 20% label noise": Job("clothing", 400, "linear", l2_penalty=0.1, label_noise=0.2),
    "Digits, CNN": Job("digits", 150, "cnn", l2_penalty=1e-3),
    "Emotions, linear": Job("emotions", 800, "linear", l2_penalty=5e-3),
    "Emotions, overfitted": Job("emotions", 800, "mlp", l2_penalty=0),
    "Emotions, pos_weight": Job("emotions", 800, "linear", l2_penalty=0.03, weighting="loss"),
}
