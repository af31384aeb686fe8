"""A class-weighted objective does not change which labels are suspects."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import WeightedRandomSampler

from lightning_ensemble import BoundarySetCallback, Ensemble, IndexedDataModule
from lightning_ensemble.auditing.snapshots import correct_prior_shift
from lightning_ensemble.functional.multilabel import unpack_bit
from lightning_ensemble.tasks import Multiclass, Multilabel
from lightning_ensemble.utilities.distributed import DistributedContext, Shard
from tests.helpers import FEATURE_COUNT, make_loader, make_trainer

CLASS_WEIGHTS = torch.tensor([1.0, 30.0])


def compute_weighted_loss(logits, labels):
    return F.cross_entropy(logits, labels, weight=CLASS_WEIGHTS)


def compute_focal_loss(logits, labels):
    losses = F.binary_cross_entropy_with_logits(logits[:, 0], labels.float(), reduction="none")
    return (CLASS_WEIGHTS[labels] * (1 - (-losses).exp()) ** 2 * losses).mean()


class Classifier(L.LightningModule):
    def __init__(self, compute_loss, output_count=2):
        super().__init__()
        self.head, self.compute_loss = nn.Linear(FEATURE_COUNT, output_count), compute_loss

    def forward(self, inputs):
        return self.head(inputs)

    def training_step(self, batch, batch_idx):
        return self.compute_loss(self(batch[0]), batch[1])

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


def make_imbalanced_data(row_count, seed, wrong_count=0, separation=1.0):
    """Two overlapping classes with 4% positives. The first `wrong_count` rows are negatives with the label 1."""
    generator = torch.Generator().manual_seed(seed)
    labels = (torch.arange(row_count) >= 0.96 * row_count).long()
    inputs = torch.randn(row_count, FEATURE_COUNT, generator=generator) + separation * labels[:, None]
    labels[:wrong_count] = 1
    return inputs, labels


@pytest.mark.parametrize("objective", ["focal", "sampler", "rounds"])
def test_correct_labels_are_not_suspects(objective):
    torch.manual_seed(0)
    inputs, labels = make_imbalanced_data(1000, 0)
    train_loader = make_loader(inputs, labels, batch_size=250, shuffle=True)
    val_loader = make_loader(*make_imbalanced_data(300, 1))
    if objective == "sampler":
        train_loader = make_loader(
            inputs, labels, batch_size=250, sampler=WeightedRandomSampler(CLASS_WEIGHTS[labels], 1000)
        )
    model = Classifier(compute_focal_loss, 1) if objective == "focal" else Classifier(F.cross_entropy)
    if objective == "rounds":
        model = Ensemble(lambda: Classifier(compute_weighted_loss), 2)
    boundary = BoundarySetCallback()
    make_trainer(boundary, max_epochs=12, check_val_every_n_epoch=12).fit(
        model, IndexedDataModule(train_loader, val_loader)
    )
    assert boundary.samples.suspect.sum() <= 3 and boundary.val_samples.suspect.sum() <= 2
    assert (boundary.samples.subset[labels == 0] == 1).float().mean() < 0.03
    assert not boundary.cautions


def test_wrong_labels_are_found_under_class_weights():
    torch.manual_seed(0)
    train_loader = make_loader(
        *make_imbalanced_data(1000, 4, wrong_count=30, separation=1.4), batch_size=250, shuffle=True
    )
    boundary, model = BoundarySetCallback(), Classifier(compute_weighted_loss)
    trainer = make_trainer(boundary, max_epochs=12, check_val_every_n_epoch=12)
    trainer.fit(model, train_loader, make_loader(*make_imbalanced_data(500, 5, wrong_count=15, separation=1.4)))
    for table, wrong_count in ((boundary.samples, 30), (boundary.val_samples, 15)):
        assert table.suspect[:wrong_count].float().mean() >= 0.7 and table.suspect[wrong_count:].sum() <= 6


@pytest.mark.parametrize("task", [Multiclass(5), Multiclass(40), Multilabel(5)], ids=str)
def test_corrected_votes_are_those_of_an_unweighted_model(task):
    torch.manual_seed(0)
    log_weights = torch.linspace(0, 3, task.num_classes)
    logits = 3 * torch.randn(10_000, task.num_classes) - log_weights
    expected = task.to_probabilities(logits)
    labels = expected.bernoulli().to(torch.int8) if not task.has_exclusive_classes else expected.multinomial(1)[:, 0]
    weighted = task.to_probabilities(logits + log_weights)[:, None].repeat(1, 2, 1)
    ranks = DistributedContext()
    shards = [Shard.from_tensor(column, ranks) for column in task.label_scorer.select_candidates(weighted, labels)]
    votes, _, margins = correct_prior_shift(task, *shards, labels, ranks)
    if not task.has_exclusive_classes:
        votes = torch.stack([unpack_bit(votes, index) for index in range(task.num_classes)], 2)
    assert (votes[:, 1] == task.predict_labels(expected)).float().mean() > 0.94
    assert (margins - task.label_scorer.compute_support(expected, labels)[1]).abs().mean() < 0.04
