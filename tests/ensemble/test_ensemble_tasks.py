import copy

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_ensemble import Ensemble
from lightning_ensemble.ensemble import training
from lightning_ensemble.utilities.errors import UnsupportedTaskError
from tests.helpers import FEATURE_COUNT, Net, has_same_weights, make_blobs, make_loader, make_trainer

INPUTS, LABELS = make_blobs(64)
ONE_HOT = F.one_hot(LABELS).float()
MIXED = 0.7 * ONE_HOT + 0.3 * ONE_HOT.roll(1, 0)
BCE = F.binary_cross_entropy_with_logits


def make_network(outputs):
    return nn.Sequential(nn.Linear(FEATURE_COUNT, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, outputs))


class TrainingOnlyModule(L.LightningModule):
    def __init__(self, net, loss):
        super().__init__()
        self.net, self.loss = net, loss

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch, batch_idx):
        return self.loss(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


@pytest.fixture(params=["plain", "lightning"])
def make_ensemble(request):
    if request.param == "plain":
        return lambda make_member, loss: Ensemble(make_member, 2, loss=loss)
    return lambda make_member, loss: Ensemble(lambda: TrainingOnlyModule(make_member(), loss), 2)


def compute_columnwise_loss(outputs, target):
    return sum(BCE(outputs[:, column], target[:, column]) for column in range(3))


def compute_mixup_loss(outputs, target):
    first, second, weight = target.T
    return weight[0] * F.cross_entropy(outputs, first.long()) + (1 - weight[0]) * F.cross_entropy(
        outputs, second.long()
    )


UNSUPPORTED_CASES = {
    "one output": (1, F.mse_loss, INPUTS[:, :1] * 2, "regression"),
    "between 0 and 1": (1, F.mse_loss, INPUTS[:, :1].sigmoid(), "regression"),
    "counts": (1, F.poisson_nll_loss, LABELS[:, None] * 3.0, "regression"),
    "three outputs": (3, lambda outputs, target: (outputs - target).square().mean(), INPUTS[:, :3] * 2, "regression"),
    "multi-label under a softmax": (3, F.cross_entropy, (INPUTS[:, :3] > 0).float(), "multi-label"),
    "three fractions": (3, F.mse_loss, INPUTS[:, :3].sigmoid(), "regression"),
}
SUPPORTED_CASES = {
    "labels": (3, F.cross_entropy, LABELS),
    "another ignored label": (3, nn.CrossEntropyLoss(ignore_index=-1), LABELS - 1),
    "multi-label": (3, BCE, (INPUTS[:, :3] > 0).float()),
    "multi-label by column": (3, compute_columnwise_loss, (INPUTS[:, :3] > 0).float()),
    "mixup": (3, F.cross_entropy, MIXED),
    "mixup with a binary loss": (3, BCE, MIXED),
    "mixup of two classes": (1, BCE, MIXED[:, :1]),
    "mixup in three columns": (
        3,
        compute_mixup_loss,
        torch.stack([LABELS, LABELS.roll(1), torch.full((64,), 0.7)], 1),
    ),
    "distillation": (3, lambda outputs, target: -(outputs.log_softmax(1) * target.softmax(1)).mean(), 5 * MIXED - 1),
    "unlabeled rows": (
        1,
        lambda outputs, target: BCE(outputs[target >= 0], target[target >= 0]),
        LABELS[:, None] - 1.0,
    ),
    "hinge": (1, lambda outputs, target: (1 - outputs * target).relu().mean(), 2 * ONE_HOT[:, :1] - 1),
}


@pytest.mark.parametrize("case", UNSUPPORTED_CASES)
def test_unsupported_tasks_raise_before_any_update(make_ensemble, case):
    outputs, loss, targets, message = UNSUPPORTED_CASES[case]
    ensemble = make_ensemble(lambda: make_network(outputs), loss)
    before = copy.deepcopy(ensemble)
    with pytest.raises(UnsupportedTaskError, match=message):
        make_trainer().fit(ensemble, make_loader(INPUTS, targets))
    assert has_same_weights(ensemble, before)


def test_unsupported_tasks_raise_without_a_sanity_check(make_ensemble):
    trainer, data = make_trainer(num_sanity_val_steps=0), make_loader(INPUTS, INPUTS[:, :1] * 2)
    with pytest.raises(UnsupportedTaskError, match="regression"):
        trainer.fit(make_ensemble(lambda: make_network(1), F.mse_loss), data, data)
    assert trainer.global_step == 0


def test_lazy_members_raise_before_their_first_step(make_ensemble):
    trainer = make_trainer()
    with pytest.raises(UnsupportedTaskError, match="regression"):
        trainer.fit(
            make_ensemble(lambda: nn.Sequential(nn.LazyLinear(1)), F.mse_loss), make_loader(INPUTS, INPUTS[:, :1] * 2)
        )
    assert trainer.global_step == 0


@pytest.fixture
def matches_unchecked_fit(monkeypatch):
    def compare(factory, *data, **settings):
        def train():
            torch.manual_seed(0)
            ensemble = factory()
            make_trainer(**settings).fit(ensemble, *data)
            return ensemble

        checked = train()
        monkeypatch.setattr(training, "check_task", lambda *_: None)
        return has_same_weights(checked, train())

    return compare


@pytest.mark.parametrize("case", SUPPORTED_CASES)
def test_classifiers_train_on_any_targets(make_ensemble, matches_unchecked_fit, case):
    outputs, loss, targets = SUPPORTED_CASES[case]
    data = make_loader(INPUTS, targets, shuffle=True)
    assert matches_unchecked_fit(lambda: make_ensemble(lambda: make_network(outputs), loss), data)


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_valid_validation_labels_allow_any_training_targets(make_ensemble, matches_unchecked_fit, sanity_steps):
    data = make_loader(INPUTS, 5 * MIXED - 1, shuffle=True), make_loader(INPUTS, LABELS)
    assert matches_unchecked_fit(
        lambda: make_ensemble(lambda: make_network(3), F.mse_loss), *data, num_sanity_val_steps=sanity_steps
    )


def test_task_check_does_not_change_lazy_initialization(make_ensemble, matches_unchecked_fit):
    data = make_loader(INPUTS, LABELS)
    assert matches_unchecked_fit(lambda: make_ensemble(lambda: nn.Sequential(nn.LazyLinear(3)), F.cross_entropy), data)


class Untraceable(TrainingOnlyModule):
    forward = L.LightningModule.forward

    def training_step(self, batch, batch_idx):
        return self.loss(self.net(batch[0] + torch.randn_like(batch[0])), batch[1])


class ScalesInPlace(Net):
    def compute_logits_and_labels(self, batch):
        return self(batch[0].div_(2)), batch[1]


@pytest.mark.parametrize("make_member", [lambda: Untraceable(make_network(3), F.cross_entropy), ScalesInPlace])
def test_task_check_does_not_affect_untraceable_or_in_place_steps(matches_unchecked_fit, make_member):
    assert matches_unchecked_fit(lambda: Ensemble(make_member, 1), make_loader(INPUTS, LABELS))


def test_members_with_one_output_are_binary_even_if_declared_multi_label():
    targets = (INPUTS[:, :1] > 0).float()
    loader = make_loader(INPUTS, targets)
    ensemble = Ensemble(lambda: nn.Linear(FEATURE_COUNT, 1), 2, multi_label=True)
    trainer = make_trainer()
    trainer.fit(ensemble, loader, loader)
    positive = torch.stack([member(INPUTS).sigmoid() for member in ensemble.members]).mean(0)
    torch.testing.assert_close(ensemble(INPUTS), torch.cat([1 - positive, positive], 1))
    expected = ((positive > 0.5) == targets).float().mean().item()
    assert trainer.test(ensemble, loader, verbose=False)[0]["ensemble/test_accuracy"] == pytest.approx(expected)
