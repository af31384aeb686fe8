import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_ensemble import FilterSettings, FilterTrainingCallback, LabelShuffleDataModule, UnsupportedSetupError
from lightning_ensemble.adapters.factory import AdapterOptions, create_adapter
from lightning_ensemble.adapters.runtime import Runtime
from lightning_ensemble.data.sequential import make_sequential_loader
from lightning_ensemble.features.extraction import extract_features
from tests.helpers import FEATURE_COUNT, make_fast_filters, make_loader, make_mlp, make_trainer
from tests.multilabel_helpers import BCE, LABEL_COUNT, MultilabelNet, make_multilabel_loaders, make_multilabel_samples

INPUTS, LABELS = make_multilabel_samples(150)
KNOWN = torch.rand(LABELS.shape, generator=torch.Generator().manual_seed(1)) > 0.3
ONE_HOT = F.one_hot(torch.arange(150) % LABEL_COUNT).float()


def make_model_with_loss(loss):
    return type("WithLoss", (MultilabelNet,), {"loss": staticmethod(loss)})()


def extract_labels(model, *tensors):
    runtime, data = Runtime(model, show_progress=False), make_sequential_loader(make_loader(*tensors))
    adapter = create_adapter(runtime, model, data, AdapterOptions())
    return extract_features(runtime, adapter, data, "").labels


def compute_asymmetric_loss(logits, batch):
    probabilities = logits.sigmoid()
    return -(batch[1] * probabilities.log() + (1 - batch[1]) * probabilities**2 * (1 - probabilities).log()).sum()


def compute_list_loss(logits, batch):
    return BCE(logits, logits.new_zeros(len(logits), LABEL_COUNT + 1).scatter(1, batch[1], 1)[:, :LABEL_COUNT])


FULLY_LABELED = {
    "logistic": (lambda logits, batch: BCE(logits, batch[1]), LABELS),
    "bool": (lambda logits, batch: BCE(logits, batch[1].float()), LABELS.bool()),
    "smoothed": (lambda logits, batch: BCE(logits, batch[1]), 0.9 * LABELS + 0.05),
    "flat": (lambda logits, batch: BCE(logits.view(-1), batch[1].view(-1)), LABELS),
    "sigmoid first": (lambda logits, batch: F.binary_cross_entropy(logits.sigmoid(), batch[1]), LABELS),
    "soft margin": (lambda logits, batch: F.multilabel_soft_margin_loss(logits, batch[1]), LABELS),
    "by column": (
        lambda logits, batch: sum(BCE(logits[:, label], batch[1][:, label]) for label in range(LABEL_COUNT)),
        LABELS,
    ),
    "asymmetric": (compute_asymmetric_loss, LABELS),
    "signs": (lambda logits, batch: BCE(logits, (batch[1] + 1) / 2), 2 * LABELS - 1),
    "signs under a margin": (lambda logits, batch: F.soft_margin_loss(logits, batch[1]), 2 * LABELS - 1),
    "NaN for absent": (lambda logits, batch: BCE(logits, batch[1].nan_to_num(0)), LABELS / LABELS),
    "padded lists": (
        compute_list_loss,
        F.pad(torch.arange(LABEL_COUNT).where(LABELS > 0, LABEL_COUNT), (0, 2), value=LABEL_COUNT),
    ),
}
MASKED = {
    "selected": (lambda z, batch: BCE(z[batch[1] >= 0], batch[1][batch[1] >= 0]), [LABELS.where(KNOWN, -1)]),
    "NaN": (
        lambda z, batch: (BCE(z, batch[1].nan_to_num(0), reduction="none") * ~batch[1].isnan()).mean(),
        [LABELS.where(KNOWN, torch.nan)],
    ),
    "zero among signs": (lambda z, batch: (F.softplus(-z * batch[1])).mean(), [(2 * LABELS - 1) * KNOWN]),
    "weights": (lambda z, batch: BCE(z, batch[1], batch[2]), [LABELS * KNOWN, KNOWN.float()]),
    "mask": (lambda z, batch: BCE(z[batch[2]], batch[1][batch[2]]), [LABELS.where(KNOWN, 1), KNOWN]),
    "inverted mask": (
        lambda z, batch: BCE(z, batch[1], reduction="none").masked_fill(batch[2], 0).sum(),
        [LABELS * KNOWN, ~KNOWN],
    ),
}


@pytest.mark.parametrize("case", FULLY_LABELED)
def test_labels_are_read_under_any_sigmoid_loss(case):
    loss, target = FULLY_LABELED[case]
    assert torch.equal(extract_labels(make_model_with_loss(loss), INPUTS, target), LABELS.to(torch.int8))


@pytest.mark.parametrize("case", MASKED)
def test_unknown_labels_are_skipped_and_logits_are_replaced(case):
    loss, targets = MASKED[case]
    model, filters, data = (
        make_model_with_loss(loss),
        make_fast_filters(),
        make_loader(INPUTS, *targets, batch_size=150),
    )
    assert torch.equal(extract_labels(model, INPUTS, *targets), LABELS.where(KNOWN, -100).to(torch.int8))
    trainer = make_trainer(filters)
    trainer.fit(model, data, data)
    logged, log_odds = trainer.test(model, data, verbose=False)[0], filters.predictor(model)(INPUTS).logit()
    assert logged["test_loss"] == pytest.approx(loss(log_odds, [INPUTS, *targets]).item(), rel=1e-3)
    assert logged["ensemble/test_nll"] == pytest.approx(BCE(log_odds[KNOWN], LABELS[KNOWN]).item(), rel=1e-3)
    assert filters.fitted(model)[0].class_weights is None


@pytest.mark.parametrize("make_model", [MultilabelNet, lambda: make_mlp(LABEL_COUNT)])
def test_one_multi_hot_row_distinguishes_multilabel_from_one_hot(make_model):
    target = ONE_HOT.clone()
    target[-1, 0] = 1
    assert extract_labels(make_model(), INPUTS, target).shape == target.shape
    assert torch.equal(extract_labels(make_model(), INPUTS, ONE_HOT), ONE_HOT.argmax(1))


@pytest.mark.parametrize(
    ("loss", "target"),
    [
        (lambda logits, batch: F.mse_loss(logits.sigmoid(), batch[1]), INPUTS[:, :LABEL_COUNT].sigmoid()),
        (lambda logits, batch: F.mse_loss(logits, batch[1]), INPUTS[:, :LABEL_COUNT]),
        (lambda logits, batch: F.poisson_nll_loss(logits, batch[1]), (2 * INPUTS[:, :LABEL_COUNT]).abs().round()),
    ],
)
def test_regression_raises_before_training(loss, target):
    trainer = make_trainer(make_fast_filters())
    with pytest.raises(UnsupportedSetupError, match="regression"):
        trainer.fit(make_model_with_loss(loss), make_loader(INPUTS, target))
    assert trainer.global_step == 0


class PartlyLabeled(MultilabelNet):
    def loss(self, logits, batch):
        return BCE(logits, batch[1], batch[2])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", BCE(self(batch[0]), batch[1]))


def test_training_only_mask_is_applied():
    assert torch.equal(extract_labels(PartlyLabeled(), INPUTS, LABELS, KNOWN.float()) >= 0, KNOWN)


class HeadPerLabel(MultilabelNet):
    loss = staticmethod(FULLY_LABELED["by column"][0])

    def __init__(self):
        super().__init__()
        self.net, self.heads = self.net[:2], nn.ModuleList(nn.Linear(16, 1) for _ in range(LABEL_COUNT))

    def forward(self, inputs):
        hidden = self.net(inputs)
        return torch.cat([head(hidden) for head in self.heads], 1)


def test_one_head_and_loss_per_label_is_supported():
    model, filters, data = HeadPerLabel(), make_fast_filters(), make_loader(INPUTS, LABELS, batch_size=150)
    trainer = make_trainer(filters)
    trainer.fit(model, data, data)
    expected = LABEL_COUNT * F.binary_cross_entropy(filters.predictor(model)(INPUTS), LABELS).item()
    assert trainer.test(model, data, verbose=False)[0]["test_loss"] == pytest.approx(expected, rel=1e-3)


def test_autoencoder_is_not_multilabel():
    model = make_model_with_loss(lambda logits, batch: BCE(logits, batch[0]))
    model.net = nn.Sequential(nn.Linear(FEATURE_COUNT, 3), nn.Linear(3, FEATURE_COUNT))
    with pytest.raises(UnsupportedSetupError):
        make_trainer(make_fast_filters()).fit(model, make_loader((INPUTS > 0).float()))


def test_single_label_methods_raise():
    train = make_multilabel_loaders()[0]
    with pytest.raises(UnsupportedSetupError, match="task is 'multilabel'"):
        make_trainer(FilterTrainingCallback(FilterSettings.paper())).fit(MultilabelNet(), train)
    with pytest.raises(UnsupportedSetupError, match="Multi-label"):
        LabelShuffleDataModule(train, keep_class=0).train_dataloader()
