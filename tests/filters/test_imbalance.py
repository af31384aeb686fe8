"""The filters preserve the class weighting with which the model was trained."""

import math
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import balanced_accuracy_score
from torch.utils.data import Sampler, WeightedRandomSampler

from lightning_ensemble import Ensemble, FilterTrainingCallback
from lightning_ensemble.functional.evaluation import compute_balanced_accuracy
from lightning_ensemble.functional.significance import compare_accuracies, compare_balanced_accuracies
from lightning_ensemble.functional.stacking import scale_to_effective_size, to_one_vs_rest_log_odds
from tests.helpers import FEATURE_COUNT, Net, make_blobs, make_fast_filters, make_loader, make_mlp, make_trainer

MINORITY_FRACTION = 0.05
WEIGHTS = torch.tensor([1.0, 19.0])


def make_imbalanced_samples(sample_count, seed):
    """Sample two unit Gaussians at distance 2. The Bayes-optimal recall is 0.84 with `WEIGHTS` and 0.32 without."""
    generator = torch.Generator().manual_seed(seed)
    labels = (torch.arange(sample_count) < sample_count * MINORITY_FRACTION).long()[
        torch.randperm(sample_count, generator=generator)
    ]
    return torch.randn(sample_count, FEATURE_COUNT, generator=generator) + labels[:, None] * 2 / math.sqrt(
        FEATURE_COUNT
    ), labels


def compute_focal_loss(logits, labels):
    losses = F.cross_entropy(logits, labels, reduction="none")
    return (WEIGHTS[labels] * (1 - (-losses).exp()) ** 2 * losses).mean()


def compute_mixup_loss(logits, labels):
    mix_fraction, shuffled_labels = torch.rand(()) / 10, labels[torch.randperm(len(labels))]
    return (1 - mix_fraction) * F.cross_entropy(logits, labels, WEIGHTS) + mix_fraction * F.cross_entropy(
        logits, shuffled_labels, WEIGHTS
    )


LOSSES = {
    "class weights": lambda logits, labels: F.cross_entropy(logits, labels, WEIGHTS),
    "smoothed": lambda logits, labels: F.cross_entropy(logits, labels, WEIGHTS, label_smoothing=0.01),
    "pos_weight": lambda logits, labels: F.binary_cross_entropy_with_logits(
        logits[:, 0], labels.float(), pos_weight=WEIGHTS[1]
    ),
    "focal": compute_focal_loss,
    "logit adjustment": lambda logits, labels: F.cross_entropy(logits - WEIGHTS.log(), labels),
    "mixup": compute_mixup_loss,
    "weighted sampler": F.cross_entropy,
    "custom sampler": F.cross_entropy,
}


class BalancedSampler(Sampler):
    def __init__(self, labels):
        self.sample_weights = WEIGHTS[labels]

    def __len__(self):
        return len(self.sample_weights)

    def __iter__(self):
        return iter(torch.multinomial(self.sample_weights, len(self), replacement=True).tolist())


class WeightedNet(Net):
    """Applies `loss` in `training_step` only."""

    def __init__(self, loss, outputs=2):
        super().__init__(make_mlp(outputs, hidden_size=8))
        self.loss = loss

    def training_step(self, batch, batch_idx):
        return self.loss(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("rate", (F.pad(self(batch[0]), (1, 0))[:, -2:].argmax(1) == batch[1]).float().mean())

    test_step = L.LightningModule.test_step


def make_train_loader(name):
    inputs, labels = make_imbalanced_samples(2000, 0)
    samplers = {
        "weighted sampler": WeightedRandomSampler(WEIGHTS[labels], 2000),
        "custom sampler": BalancedSampler(labels),
    }
    return make_loader(inputs, labels, batch_size=200, sampler=samplers.get(name), shuffle=name not in samplers)


def assert_minority_recall_is_kept(base_logits, predictor):
    inputs, labels = make_imbalanced_samples(10_000, 2)
    base_predictions, predictions = F.pad(base_logits(inputs), (1, 0))[:, -2:].argmax(1), predictor(inputs).argmax(1)
    assert predictions[labels == 1].float().mean() > min(0.75, base_predictions[labels == 1].float().mean() - 0.05)
    assert balanced_accuracy_score(labels, predictions) > balanced_accuracy_score(labels, base_predictions) - 0.015


@pytest.mark.parametrize("has_validation", [True, False])
@pytest.mark.parametrize("name", LOSSES)
def test_class_weights_are_estimated_and_kept_for_each_weighting_method(name, has_validation):
    model, filters = WeightedNet(LOSSES[name], 1 if name == "pos_weight" else 2), make_fast_filters()
    validation = make_loader(*make_imbalanced_samples(1000, 1), batch_size=500) if has_validation else None
    make_trainer(filters, max_epochs=6).fit(model, make_train_loader(name), validation)
    fitted = filters.fitted(model)[0]
    assert fitted.class_weights[1] / fitted.class_weights[0] == pytest.approx(19, rel=0.05)
    assert fitted.results.weight_origins == (("sampler",) if "sampler" in name else ("loss",))
    assert_minority_recall_is_kept(model, filters.predictor(model))


def test_unweighted_loss_gives_no_class_weights():
    model, filters = WeightedNet(F.cross_entropy), make_fast_filters()
    make_trainer(filters, max_epochs=6).fit(model, make_train_loader("plain"))
    assert filters.fitted(model)[0].class_weights is None


def test_many_class_weights_are_estimated_under_manual_optimization():
    weights = torch.rand(40) * 5 + 0.2

    class ManualOptimizationNet(Net):
        def __init__(self):
            super().__init__(make_mlp(40))
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(F.cross_entropy(self(batch[0]), batch[1], weights))
            self.optimizers().step()

    model, filters = ManualOptimizationNet(), make_fast_filters()
    make_trainer(filters, max_epochs=1).fit(model, make_loader(*make_blobs(400, 40), batch_size=16))
    estimated_weights = filters.fitted(model)[0].class_weights
    assert torch.allclose(estimated_weights / estimated_weights[0], weights / weights[0], rtol=1e-3)


def test_class_weights_are_estimated_from_an_ensemble_loss():
    ensemble, filters = Ensemble(lambda: make_mlp(2), 2, loss=LOSSES["class weights"]), make_fast_filters()
    make_trainer(filters, max_epochs=1).fit(ensemble, make_train_loader("plain"))
    for member in filters.fitted(ensemble):
        assert member.class_weights[1] / member.class_weights[0] == pytest.approx(19, rel=1e-3)


def test_class_weights_of_a_plain_module_are_estimated_from_predictions():
    model = WeightedNet(LOSSES["class weights"])
    make_trainer(max_epochs=10).fit(model, make_train_loader("plain"))
    filters = make_fast_filters().fit(
        model.net, make_train_loader("plain"), make_loader(*make_imbalanced_samples(1000, 1))
    )
    assert filters.fitted(model.net)[0].results.weight_origins == ("predictions",)
    assert_minority_recall_is_kept(model, filters.predictor(model.net))


def test_summary_and_report_show_class_weights_and_balanced_accuracy(capsys):
    model, (inputs, labels) = WeightedNet(compute_focal_loss), make_imbalanced_samples(1000, 1)
    make_trainer(max_epochs=3).fit(model, make_train_loader("plain"))
    filters = make_fast_filters().fit(model, make_train_loader("plain"), make_loader(inputs, labels))
    table = capsys.readouterr().out
    assert "Balanced accuracy" in table and f"{balanced_accuracy_score(labels, model(inputs).argmax(1)):.2%}" in table
    inputs, labels = make_imbalanced_samples(1000, 2)
    expected = balanced_accuracy_score(labels, filters.predictor(model)(inputs).argmax(1))
    assert "class weights of your loss are kept: a sample of class 1 weighs 19.0 times one of class 0" in table
    filters.report("report.html", model, make_loader(inputs, labels), ["well", "ill"])
    page = Path("report.html").read_text()
    assert f"<b>{expected:.1%}</b>" in page and "balanced accuracy" in page and "class ill weighs 19.0 times" in page


def test_calibration_is_robust_to_a_small_biased_validation_set():
    model, (inputs, labels), train = (
        Net(),
        make_blobs(2000, seed=2, spread=1.2),
        make_loader(*make_blobs(400, spread=1.2)),
    )
    make_trainer(max_epochs=5).fit(model, train)
    error_indices = (model(inputs).argmax(1) != labels).nonzero()[:6, 0]
    baseline_nll, biased_validation_nll = (
        F.nll_loss(FilterTrainingCallback().fit(model, train, validation).predictor(model)(inputs).log(), labels)
        for validation in (None, make_loader(inputs[error_indices], labels[error_indices]))
    )
    assert biased_validation_nll < 1.05 * baseline_nll


@pytest.mark.parametrize("seed", range(5))
def test_weighted_statistics_match_their_definitions(seed):
    torch.manual_seed(seed)
    log_probabilities = (torch.randn(50, 2 + seed) * 10).double().log_softmax(1)
    assert torch.allclose(to_one_vs_rest_log_odds(log_probabilities).sigmoid(), log_probabilities.exp())
    assert to_one_vs_rest_log_odds((log_probabilities * 20).float().log_softmax(1)).isfinite().all()
    weights = torch.rand(30)
    assert scale_to_effective_size(7 * weights).sum() == pytest.approx(weights.sum() ** 2 / weights.square().sum())
    labels, base_predictions, predictions = torch.randint(4, (3, 4000))
    scores = [balanced_accuracy_score(labels, predicted_labels) for predicted_labels in (base_predictions, predictions)]
    assert compute_balanced_accuracy(predictions, labels) == pytest.approx(scores[1])
    balanced, plain = (
        compare_balanced_accuracies(base_predictions == labels, predictions == labels, labels),
        compare_accuracies(base_predictions == labels, predictions == labels),
    )
    assert balanced.change == pytest.approx(scores[1] - scores[0])
    # With equal class sizes, the two confidence intervals have the same width.
    assert balanced.high - balanced.low == pytest.approx(plain.high - plain.low, rel=0.02)


def test_weights_that_start_after_epoch_0_are_estimated_without_a_trainer():
    model = WeightedNet(
        lambda logits, labels: F.cross_entropy(logits, labels, WEIGHTS if model.current_epoch else None)
    )
    make_trainer(max_epochs=10).fit(model, make_train_loader("plain"))
    model.trainer = None
    fitted = make_fast_filters().fit(model, make_train_loader("plain")).fitted(model)[0]
    assert (
        fitted.results.weight_origins == ("predictions",) and 8 < fitted.class_weights[1] / fitted.class_weights[0] < 40
    )
