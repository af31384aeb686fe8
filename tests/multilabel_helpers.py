"""A small multilabel model and its data."""

import lightning as L
import torch
import torch.nn.functional as F

from tests.helpers import FEATURE_COUNT, ClassifierSteps, make_loader, make_mlp

LABEL_COUNT = 5
BCE = F.binary_cross_entropy_with_logits


def make_multilabel_samples(sample_count, seed=0, noise=0.3):
    """Return inputs and multi-hot `(sample_count, LABEL_COUNT)` labels, in order of decreasing frequency."""
    directions = F.normalize(
        torch.randn(FEATURE_COUNT, LABEL_COUNT, generator=torch.Generator().manual_seed(98)), dim=0
    )
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(sample_count, FEATURE_COUNT, generator=generator)
    scores = inputs @ directions + noise * torch.randn(sample_count, LABEL_COUNT, generator=generator)
    return inputs, (scores > torch.linspace(0, 1.4, LABEL_COUNT)).float()


def make_multilabel_loaders(sizes=(403, 301, 297), pack=lambda inputs, labels: (inputs, labels)):
    return [
        make_loader(*pack(*make_multilabel_samples(sample_count, seed)), shuffle=seed == 0)
        for seed, sample_count in enumerate(sizes)
    ]


class MultilabelNet(ClassifierSteps, L.LightningModule):
    def __init__(self, lr=0.01):
        super().__init__(make_mlp(LABEL_COUNT), lr)

    def loss(self, logits, batch):
        return BCE(logits, batch[1])

    def step(self, stage, batch):
        loss = self.loss(self(batch[0]), batch)
        self.log(f"{stage}_loss", loss, batch_size=len(batch[0]))
        return loss
