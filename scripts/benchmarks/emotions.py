"""GoEmotions, and a frozen or fine-tuned MiniLM that is trained on its 28 labels."""

import csv
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from common import make_quiet_trainer
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoTokenizer
from well_trained_models import MINILM, OneCycleClassifier, Transformer, make_feature_loader

from lightning_ensemble.functional.multilabel import flip_random_labels
from lightning_ensemble.utilities.seeding import make_generator

LABEL_COUNT = 28
EPOCHS = 3


class MultiLabelClassifier(OneCycleClassifier):
    def training_step(self, batch: tuple[Any, Tensor], batch_idx: int) -> Tensor:
        return F.binary_cross_entropy_with_logits(self(batch[0]), batch[1])

    validation_step = test_step = training_step


@dataclass
class Comments:
    """The texts of one split, and their binary `(samples, labels)` targets."""

    texts: list[str]
    labels: Tensor

    @classmethod
    def read_splits(cls, data_directory: Path) -> list["Comments"]:
        """Return the training, validation and test splits."""
        tables = []
        for name in ("train", "val", "test"):
            with (data_directory / f"text/goemotions-{name}.csv").open(encoding="utf-8") as file:
                tables.append([(row["text"], row["emotions"].split("|")) for row in csv.DictReader(file)])
        names = sorted({name for _, emotions in tables[0] for name in emotions})
        splits = []
        for rows in tables:
            labels = torch.tensor([[float(name in emotions) for name in names] for _, emotions in rows])
            splits.append(cls([text for text, _ in rows], labels))
        return splits

    def flip_labels(self, count: int, seed: int) -> tuple["Comments", Tensor]:
        """Return the first `count` comments with one label flipped in 10% of them, and the mask of those comments."""
        labels = flip_random_labels(self.labels[:count], 0.1, make_generator(seed))
        return Comments(self.texts[:count], labels), (labels != self.labels[:count]).any(1)

    def make_loader(self, shuffle: bool = False) -> DataLoader[Any]:
        return DataLoader(list(zip(self.texts, self.labels, strict=True)), 32, shuffle, collate_fn=_collate)


@cache
def _load_tokenizer() -> Any:
    return AutoTokenizer.from_pretrained(MINILM)


def _collate(rows: list[tuple[str, Tensor]]) -> tuple[dict[str, Tensor], Tensor]:
    tokens = _load_tokenizer()(
        [text for text, _ in rows], padding=True, truncation=True, max_length=40, return_tensors="pt"
    )
    return dict(tokens), torch.stack([labels for _, labels in rows])


def create_model(is_frozen: bool) -> MultiLabelClassifier:
    net = Transformer(MINILM, LABEL_COUNT, is_frozen)
    return MultiLabelClassifier(net, 1e-2, 0.01) if is_frozen else MultiLabelClassifier(net, 1e-4, 0.01, head_lr=3e-3)


def load_or_train_model(is_frozen: bool, train: Comments, weights_path: Path) -> MultiLabelClassifier:
    """Load the model from `weights_path`, after training it if that is missing. Frozen features are computed once."""
    L.seed_everything(0, verbose=False)
    model = create_model(is_frozen)
    if not weights_path.exists():
        if is_frozen:
            head = MultiLabelClassifier(model.net.head, model.lr, model.weight_decay)
            make_quiet_trainer(max_epochs=20).fit(head, make_feature_loader(model, train.make_loader()))
        else:
            make_quiet_trainer(max_epochs=EPOCHS).fit(model, train.make_loader(shuffle=True))
        weights_path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), weights_path)
    model.load_state_dict(torch.load(weights_path))
    return model.eval()
