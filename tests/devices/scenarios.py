"""End-to-end scenarios on an accelerator, through public interfaces. Each scenario takes a `DeviceConfig`."""

from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_ensemble import BoundarySetCallback, Ensemble, FilterSettings, FilterTrainingCallback, IndexedDataModule
from lightning_ensemble.ensemble.levenberg_marquardt import LevenbergMarquardtEnsemble
from tests.helpers import FEATURE_COUNT, Net, has_same_weights, make_blobs, make_loader, make_mlp, make_noisy_blobs
from tests.image_helpers import make_band_images, make_band_loaders, make_left_half_cnn

SAMPLE_COUNT, MISLABELED_COUNT = 128, 8
INPUTS, LABELS = make_blobs(64, seed=2)
SMALL_SETTINGS = FilterSettings(2, width=16, steps=40)
# Adam's epsilon is zero in half precision.
SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.5)


def make_noisy_loaders():
    """Return training and validation loaders. The first `MISLABELED_COUNT` training labels are incorrect."""
    return make_loader(*make_noisy_blobs(SAMPLE_COUNT, MISLABELED_COUNT)[:2], shuffle=True), make_loader(
        *make_blobs(64, seed=1)
    )


def make_batch_norm_mlp():
    return nn.Sequential(nn.Linear(FEATURE_COUNT, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 3))


class Classifier(Net):
    def configure_optimizers(self):
        return SGD(self.parameters())


class WeightedClassifier(Classifier):
    def __init__(self):
        super().__init__()
        self.loss = nn.CrossEntropyLoss(torch.tensor([1.0, 1.0, 4.0]))

    def training_step(self, batch, batch_idx):
        return self.loss(*self.compute_logits_and_labels(batch))


class ScaledAndMasked(Classifier):
    """The head has a fourth output, for a class that is never allowed."""

    def __init__(self):
        super().__init__(make_mlp(4))
        self.register_buffer("is_masked", torch.arange(4) == 3)

    def forward(self, inputs):
        return (2 * self.net(inputs)).masked_fill(self.is_masked, -1e4)


class RandomFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", 0.1 * torch.randn(FEATURE_COUNT), persistent=False)
        self.net = make_mlp()

    def forward(self, inputs):
        return self.net(inputs + self.shift)


def compute_accuracy(probabilities):
    return float((probabilities.argmax(1) == LABELS).float().mean())


def get_inputs_for_model(model):
    return INPUTS.to(next(model.parameters()))


def assert_close(config, first, second):
    first, second = (torch.as_tensor(value).detach().cpu().float() for value in (first, second))
    torch.testing.assert_close(first, second, atol=config.tolerance, rtol=0)


def assert_wrong_labels_rank_lowest(boundary):
    samples = boundary.samples
    assert (
        len(samples) == SAMPLE_COUNT
        and (samples.score.argsort()[:MISLABELED_COUNT] < MISLABELED_COUNT).sum() >= MISLABELED_COUNT - 2
    )


def fit_and_check_predictions(config, model, filters, *other_callbacks):
    """Fit, test, predict and make a predictor, which must all agree. Returns the test set's probabilities."""
    trainer, test = config.make_trainer(filters, *other_callbacks, max_epochs=4), make_loader(INPUTS, LABELS)
    trainer.fit(model, *make_noisy_loaders())
    scores = trainer.test(model, test, verbose=False)[0]
    probabilities = torch.cat(trainer.predict(model, test)).float().softmax(1)
    assert compute_accuracy(probabilities) > 0.9
    assert_close(config, scores["ensemble/test_accuracy"], scores["test_acc"])
    assert_close(config, scores["ensemble/test_nll"], scores["test_loss"])
    assert_close(config, float(F.nll_loss(probabilities.log(), LABELS)), scores["test_loss"])
    base = config.make_trainer().test(model, test, verbose=False)[0]
    assert_close(config, scores["ensemble/test_base_nll"], base["test_loss"])
    predictor_probabilities = filters.predictor(model.to(config.device))(get_inputs_for_model(model))
    assert predictor_probabilities.device == config.device
    assert_close(config, predictor_probabilities, probabilities)
    return probabilities


def both_callbacks(config):
    model, filters, boundary = (
        Classifier(make_batch_norm_mlp()),
        FilterTrainingCallback(SMALL_SETTINGS),
        BoundarySetCallback(),
    )
    probabilities = fit_and_check_predictions(config, model, filters, boundary)
    assert_wrong_labels_rank_lowest(boundary)
    boundary.report("labels.html")
    assert "<table" in Path("labels.html").read_text("utf-8")
    # Lightning leaves a model on the CPU, and a user may or may not move it back.
    for device in (config.device, "cpu"):
        filters.report("filters.html", model.to(device), make_loader(get_inputs_for_model(model).cpu(), LABELS))
        assert "<table" in Path("filters.html").read_text("utf-8")
    filters.save("filters.pt")
    assert_close(
        config, FilterTrainingCallback.load("filters.pt").predictor(model)(get_inputs_for_model(model)), probabilities
    )


def callbacks_change_no_weight(config):
    """Dropout draws from the device's generator, and so does this model in evaluation."""

    class Noisy(Classifier):
        def forward(self, inputs):
            return self.net(inputs + 0.01 * torch.randn_like(inputs))

    def train_model(*callbacks):
        torch.manual_seed(0)
        model = Noisy(make_batch_norm_mlp())
        config.make_trainer(*callbacks, max_epochs=2).fit(model, *make_noisy_loaders())
        return model

    assert has_same_weights(
        train_model(), train_model(FilterTrainingCallback(SMALL_SETTINGS), BoundarySetCallback(votes="final"))
    )


def class_weighted_loss(config):
    probabilities = fit_and_check_predictions(config, WeightedClassifier(), FilterTrainingCallback(SMALL_SETTINGS))
    assert (probabilities.argmax(1)[LABELS == 2] == 2).float().mean() > 0.9


def scale_and_mask_after_the_head(config):
    probabilities = fit_and_check_predictions(config, ScaledAndMasked(), FilterTrainingCallback(SMALL_SETTINGS))
    assert probabilities[:, 3].max() < 1e-6


def the_papers_filters(config):
    settings = FilterSettings.paper(versions=2, steps=30, filter_steps=30, batch_size=32, lr=0.02)
    fit_and_check_predictions(config, Classifier(), FilterTrainingCallback(settings))


def the_papers_networks(config):
    if config.setting.endswith("-true"):
        pytest.skip("torch solves no linear systems in 16 bits")
    if config.setting == "ddp":
        pytest.skip("Levenberg-Marquardt runs on one device")
    inputs, labels = make_blobs(SAMPLE_COUNT, class_count=2)
    ensemble = LevenbergMarquardtEnsemble(FEATURE_COUNT, 3, combiner="spectral")
    boundary = BoundarySetCallback(2, votes="final", drop_suspects=False, keep="last")
    data = IndexedDataModule(make_loader(inputs, labels, batch_size=SAMPLE_COUNT))
    config.make_trainer(boundary, max_epochs=6).fit(ensemble, data)
    assert len(boundary.history) == 2 and (ensemble(inputs).argmax(1) == labels).float().mean() > 0.9


def train_ensemble(config, ensemble, *callbacks, max_epochs=4):
    """Fit, test and predict, which must agree with calling the ensemble."""
    trainer, test = (
        config.make_trainer(*callbacks, max_epochs=max_epochs, gradient_clip_val=2.0),
        make_loader(INPUTS, LABELS),
    )
    trainer.fit(ensemble, IndexedDataModule(*make_noisy_loaders()))
    scores = trainer.test(ensemble, test, verbose=False)[0]
    probabilities = torch.cat(trainer.predict(ensemble, test)).float()
    assert compute_accuracy(probabilities) > 0.9
    assert_close(config, scores["ensemble/test_accuracy"], compute_accuracy(probabilities))
    assert_close(config, ensemble.to(config.device).eval()(get_inputs_for_model(ensemble)), probabilities)
    return probabilities


def stacked_members(config):
    train_ensemble(config, Ensemble(make_mlp, 3, optimizer=SGD))


def stacked_members_of_any_shape(config):
    def make_member():
        return nn.Sequential(nn.Linear(FEATURE_COUNT, 16), nn.LayerNorm(16), nn.Dropout(0.1), nn.Linear(16, 3))

    train_ensemble(config, Ensemble(make_member, 2, optimizer=SGD, loss=F.cross_entropy, bootstrap=True))


def looped_members(config):
    fused = partial(torch.optim.Adam, lr=0.03, eps=1e-3, fused=True)
    train_ensemble(config, Ensemble(make_batch_norm_mlp, 2, optimizer=fused, combiner="majority"))


def lightning_members(config):
    train_ensemble(config, Ensemble(Classifier, 2, bootstrap=True))


def spectral_combiner_with_bootstrap(config):
    ensemble = Ensemble(make_mlp, 3, optimizer=SGD, combiner="spectral", bootstrap=True)
    train_ensemble(config, ensemble)
    assert (ensemble.within_runs.weights != 1).all()


def rounds(config):
    ensemble, boundary = Ensemble(RandomFeatures, 2, optimizer=SGD), BoundarySetCallback(2)
    probabilities = train_ensemble(config, ensemble, boundary, max_epochs=6)
    assert len(boundary.history) == 2 and boundary.history[1]["left_out"] > 0
    assert_wrong_labels_rank_lowest(boundary)
    boundary.report("rounds.html", ensemble, make_loader(get_inputs_for_model(ensemble).cpu(), LABELS))
    assert "<table" in Path("rounds.html").read_text("utf-8")
    loaded = Ensemble(RandomFeatures, 2)
    loaded.load_state_dict(ensemble.state_dict())
    assert_close(config, loaded(INPUTS), probabilities)


def inner_layers_and_tta(config):
    model, filters, (images, labels) = (
        Classifier(make_left_half_cnn()),
        FilterTrainingCallback(SMALL_SETTINGS),
        make_band_images(100, seed=2),
    )
    trainer = config.make_trainer(filters, max_epochs=1)
    trainer.fit(model, *make_band_loaders())
    logged = trainer.test(model, make_loader(images, labels), verbose=False)[0]["ensemble/test_nll"]
    predictor = filters.predictor(model.to(config.device))
    predictor_probabilities = predictor(images.to(next(model.parameters()))).float().cpu()
    assert predictor.ensembles[0].spec.layers and predictor.ensembles[0].transforms
    # Rounding may move a sample across the TTA confidence threshold.
    assert logged == pytest.approx(float(F.nll_loss(predictor_probabilities.log(), labels)), abs=0.03)


SCENARIOS = [
    both_callbacks,
    inner_layers_and_tta,
    callbacks_change_no_weight,
    class_weighted_loss,
    scale_and_mask_after_the_head,
    the_papers_filters,
    the_papers_networks,
    stacked_members,
    stacked_members_of_any_shape,
    looped_members,
    lightning_members,
    spectral_combiner_with_bootstrap,
    rounds,
]
