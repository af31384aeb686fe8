"""Base models that are trained as well as users train theirs, and their data. Trained weights are cached on disk."""

import csv
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from common import make_quiet_trainer
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406])[:, None, None]
IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225])[:, None, None]


class OneCycleClassifier(L.LightningModule):
    """Trains `net` with AdamW and a one-cycle schedule. `head_lr` is a separate learning rate for `net.head`."""

    def __init__(self, net: nn.Module, lr: float, weight_decay: float, head_lr: float | None = None) -> None:
        super().__init__()
        self.net = net
        self.lr = lr
        self.weight_decay = weight_decay
        self.head_lr = head_lr

    def forward(self, inputs: Any) -> Tensor:
        return self.net(inputs)

    def training_step(self, batch: tuple[Any, Tensor], batch_idx: int) -> Tensor:
        return F.cross_entropy(self(batch[0]), batch[1])

    validation_step = test_step = training_step

    def configure_optimizers(self) -> Any:
        groups: dict[float, list[Tensor]] = {}
        for name, weight in self.net.named_parameters():
            if weight.requires_grad:
                lr = self.head_lr if self.head_lr and name.startswith("head") else self.lr
                groups.setdefault(lr, []).append(weight)
        optimizer = torch.optim.AdamW([{"params": group} for group in groups.values()], weight_decay=self.weight_decay)
        step_count = int(self.trainer.estimated_stepping_batches)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, list(groups), total_steps=step_count)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def make_conv_block(in_channels: int, out_channels: int, pool: bool = False) -> nn.Sequential:
    layers = [
        nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    ]
    return nn.Sequential(*layers, *[nn.MaxPool2d(2)] * pool)


class ResidualBlock(nn.Sequential):
    def forward(self, inputs: Tensor) -> Tensor:
        return inputs + super().forward(inputs)


def make_resnet9(class_count: int = 10) -> nn.Module:
    return nn.Sequential(
        make_conv_block(3, 16),
        make_conv_block(16, 32, pool=True),
        ResidualBlock(make_conv_block(32, 32), make_conv_block(32, 32)),
        make_conv_block(32, 64, pool=True),
        make_conv_block(64, 128, pool=True),
        ResidualBlock(make_conv_block(128, 128), make_conv_block(128, 128)),
        nn.AdaptiveMaxPool2d(1),
        nn.Flatten(),
        nn.Linear(128, class_count),
    )


def make_resnet18(class_count: int = 10) -> nn.Module:
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=class_count)


class Transformer(nn.Module):
    """A pretrained transformer with a linear head. Text is mean-pooled over its non-padding tokens."""

    def __init__(self, name: str, class_count: int, is_frozen: bool) -> None:
        from transformers import AutoModel

        super().__init__()
        self.encoder = AutoModel.from_pretrained(name).requires_grad_(not is_frozen).train(not is_frozen)
        self.head = nn.Linear(self.encoder.config.hidden_size, class_count)

    def forward(self, inputs: Tensor | dict[str, Tensor]) -> Tensor:
        if isinstance(inputs, Tensor):
            return self.head(self.encoder(inputs).pooler_output)
        states, mask = self.encoder(**inputs).last_hidden_state, inputs["attention_mask"][:, :, None]
        return self.head((states * mask).sum(1) / mask.sum(1))


@dataclass
class ImageDataset(Dataset[tuple[Tensor, Tensor]]):
    """Normalized images of `size` pixels. `augment` adds random shifts of up to `size / 8`, and horizontal flips."""

    pixels: Tensor
    labels: Tensor
    size: int
    augment: bool = False

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image, image_size = self.pixels[index] / 255, self.pixels.shape[-1]
        if self.augment:
            top, left = torch.randint(image_size // 4 + 1, (2,)).tolist()
            image = F.pad(image, [image_size // 8] * 4, mode="reflect")[
                :, top : top + image_size, left : left + image_size
            ]
            image = image.flip(2) if torch.rand(()) < 0.5 else image
        if image_size != self.size:
            image = F.interpolate(image[None], self.size, mode="bilinear")[0]
        return (image - IMAGENET_MEAN) / IMAGENET_STD, self.labels[index]


@cache
def read_images(directory: Path, image_size: int, count: int | None = None) -> tuple[Tensor, Tensor]:
    """Return the pixels and labels of the first `count` images in `directory/CLASS/`, after a fixed shuffle."""
    classes, paths = sorted(path.name for path in directory.iterdir()), sorted(directory.glob("*/*"))
    paths = [paths[index] for index in np.random.default_rng(0).permutation(len(paths))[:count]]
    pixels = np.stack([np.asarray(Image.open(path).convert("RGB").resize((image_size, image_size))) for path in paths])
    labels = [classes.index(path.parent.name) for path in paths]
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous(), torch.tensor(labels)


Loaders = tuple[DataLoader[Any], DataLoader[Any], DataLoader[Any]]


def make_cifar_loaders(
    data_directory: Path, count: int, size: int, batch_size: int, class_count: int = 10, augment: bool = True
) -> Loaders:
    """Load `count` training, 2,000 validation and 6,000 test images, and keep the first `class_count` classes."""

    def make_loader(pixels: Tensor, labels: Tensor, is_training: bool = False) -> DataLoader[Any]:
        dataset = ImageDataset(
            pixels[labels < class_count], labels[labels < class_count], size, augment and is_training
        )
        return DataLoader(dataset, batch_size, shuffle=is_training)

    pixels, labels = read_images(data_directory / "cifar10-jpeg/train", 32, 22_000)
    return (
        make_loader(pixels[:count], labels[:count], is_training=True),
        make_loader(pixels[20_000:], labels[20_000:]),
        make_loader(*read_images(data_directory / "cifar10-jpeg/test", 32, 6_000)),
    )


def make_clothing_loaders(data_directory: Path, size: int) -> Loaders:
    train, validation, test = (
        read_images(data_directory / "clothing" / name, size) for name in ("train", "validation", "test")
    )
    return (
        DataLoader(ImageDataset(*train, size, augment=True), 64, shuffle=True),
        DataLoader(ImageDataset(*validation, size), 64),
        DataLoader(ImageDataset(*test, size), 64),
    )


def make_clinc_loaders(data_directory: Path, samples_per_intent: int) -> Loaders:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    splits = []
    for name in ("train", "val", "test"):
        with (data_directory / f"text/clinc150-{name}.csv").open(encoding="utf-8") as file:
            splits.append([(row["text"], row["intent"]) for row in csv.DictReader(file)])
    intents = sorted({intent for _, intent in splits[0]})
    splits[0] = [
        row for intent in intents for row in [row for row in splits[0] if row[1] == intent][:samples_per_intent]
    ]

    def collate(rows: list[tuple[str, str]]) -> tuple[dict[str, Tensor], Tensor]:
        tokens = tokenizer([text for text, _ in rows], padding=True, return_tensors="pt")
        return dict(tokens), torch.tensor([intents.index(intent) for _, intent in rows])

    train, validation, test = (DataLoader(rows, 32, rows is splits[0], collate_fn=collate) for rows in splits)
    return train, validation, test


@dataclass(frozen=True)
class Project:
    """A model, its data and its hyperparameters. A frozen transformer's head is trained on precomputed features."""

    make_network: Callable[[], nn.Module]
    make_loaders: Callable[[Path], Loaders]
    epochs: int
    lr: float
    weight_decay: float
    head_lr: float | None = None
    is_frozen: bool = False

    def create_model(self) -> OneCycleClassifier:
        return OneCycleClassifier(self.make_network(), self.lr, self.weight_decay, self.head_lr)

    def load_or_train_model(self, data_directory: Path, weights_path: Path, seed: int) -> OneCycleClassifier:
        """Load the model from `weights_path`. If that file is missing, first train the model and save it there."""
        L.seed_everything(seed, verbose=False)
        model = self.create_model()
        if not weights_path.exists():
            loader, trainer = self.make_loaders(data_directory)[0], make_quiet_trainer(max_epochs=self.epochs)
            if self.is_frozen:
                trainer.fit(
                    OneCycleClassifier(model.net.head, self.lr, self.weight_decay), make_feature_loader(model, loader)
                )
            else:
                trainer.fit(model, loader)
            weights_path.parent.mkdir(parents=True, exist_ok=True)
            torch.save(model.state_dict(), weights_path)
        model.load_state_dict(torch.load(weights_path))
        return model.eval()


@torch.no_grad()
def make_feature_loader(model: OneCycleClassifier, loader: DataLoader[Any]) -> DataLoader[Any]:
    """Return a shuffled loader of the head's input features and the labels, for the samples of `loader`."""
    features, labels = [], []
    with model.net.head.register_forward_pre_hook(lambda _, args: features.append(args[0])):
        for inputs, target in loader:
            model(inputs)
            labels.append(target)
    return DataLoader(TensorDataset(torch.cat(features), torch.cat(labels)), 64, shuffle=True)


PROJECTS = {
    "resnet9": Project(make_resnet9, partial(make_cifar_loaders, count=20_000, size=32, batch_size=128), 16, 6e-3, 0.1),
    "resnet18": Project(
        make_resnet18, partial(make_cifar_loaders, count=4_000, size=64, batch_size=64), 6, 1.5e-3, 0.05
    ),
    "minilm": Project(
        partial(Transformer, MINILM, 150, False),
        partial(make_clinc_loaders, samples_per_intent=40),
        4,
        1e-4,
        0.01,
        3e-3,
    ),
    "minilm-frozen": Project(
        partial(Transformer, MINILM, 150, True),
        partial(make_clinc_loaders, samples_per_intent=100),
        20,
        1e-2,
        0.01,
        is_frozen=True,
    ),
    "dinov2-frozen": Project(
        partial(Transformer, "facebook/dinov2-small", 10, True),
        partial(make_clothing_loaders, size=98),
        20,
        1e-3,
        0.05,
        is_frozen=True,
    ),
    "resnet18-clothing": Project(make_resnet18, partial(make_clothing_loaders, size=64), 6, 1.5e-3, 0.05),
}
