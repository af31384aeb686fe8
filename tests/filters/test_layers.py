"""Probes on inner layers: the accuracy gain, layer selection, and the fallback for unreadable layers."""

from dataclasses import replace
from unittest.mock import Mock

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_ensemble import (
    BoundarySetCallback,
    FilterSettings,
    FilterTrainingCallback,
    LightningEnsembleWarning,
    UnsupportedSetupError,
)
from lightning_ensemble.features.extraction import extract_features
from lightning_ensemble.filters import classifier_fit
from lightning_ensemble.reporting.summaries import format_filter_summary
from tests.adapters.test_inner_layers import Pretrained, collate_padded, make_bert
from tests.filters.test_export import assert_exports
from tests.helpers import make_loader, make_trainer
from tests.image_helpers import SMALL_SETTINGS, ImageClassifier, make_band_images, make_band_loaders

IMAGES, LABELS = make_band_images(300, seed=2)


def fit_filters(model, data=None, **settings):
    settings = replace(SMALL_SETTINGS, views=(), **settings)
    return FilterTrainingCallback(settings).fit(model, *data or make_band_loaders(), show_progress=False)


def test_inner_layers_improve_accuracy():
    model = ImageClassifier()
    with_layers, head_only = (fit_filters(model, layers=layers).predictor(model)(IMAGES) for layers in ("auto", ()))
    assert (
        (with_layers.argmax(1) == LABELS).float().mean() > 0.7 > 0.55 > (head_only.argmax(1) == LABELS).float().mean()
    )


def test_uninformative_layer_is_dropped_and_not_evaluated(monkeypatch):
    model = ImageClassifier()
    model.net[3].bias.detach().fill_(-99)
    filters = fit_filters(model, layers=["net.2", "net.4"])
    fitted, predictor = filters.fitted(model)[0], filters.predictor(model)
    assert [layer.name for layer in fitted.spec.layers] == list(fitted.named_sources)[1:] == ["net.2"]
    assert "did not help, and cost nothing at prediction: 'net.4'" in format_filter_summary([fitted])
    head_forward = Mock(wraps=predictor.ensembles[0].head.forward)
    monkeypatch.setattr(predictor.ensembles[0].head, "forward", head_forward)
    assert (predictor(IMAGES).argmax(1) == LABELS).float().mean() > 0.7
    assert head_forward.call_count == 0
    # The familiarity needs the head's probes, which shows that the mock sees their calls.
    predictor.predict(IMAGES, risk=0.5)
    assert head_forward.call_count == 1


def test_without_validation_data_only_named_layers_are_used():
    model, data = ImageClassifier(), make_band_loaders()[:1]
    assert fit_filters(model, data).fitted(model)[0].spec.layers == ()
    assert (fit_filters(model, data, layers="net.2").predictor(model)(IMAGES).argmax(1) == LABELS).float().mean() > 0.6


class ReadCountingDataset(TensorDataset):
    noise, read_count = 0.0, 0

    def __getitem__(self, index):
        type(self).read_count += 1
        image, label = super().__getitem__(index)
        return image + self.noise * torch.randn_like(image), label


@pytest.mark.parametrize(("noise", "pass_count"), [(0.0, 1), (0.1, 4)])
def test_only_an_augmented_dataset_is_read_repeatedly(noise, pass_count):
    dataset_class = type("Counted", (ReadCountingDataset,), {"noise": noise})
    fit_filters(ImageClassifier(), (DataLoader(dataset_class(*make_band_images(400)), 10), make_band_loaders()[1]))
    assert dataset_class.read_count // 400 == pass_count


class OnStoredFeatures(ImageClassifier):
    def predict_step(self, batch, batch_idx):
        return self.net[-1](batch[0])


class RunsBackboneTwice(ImageClassifier):
    def predict_step(self, batch, batch_idx):
        features, _ = self.net[:-1](batch[0]), self.net[:-1](-batch[0])
        return self.net[-1](features)


@pytest.mark.parametrize("make_model", [OnStoredFeatures, RunsBackboneTwice])
def test_step_that_bypasses_the_layers_raises(make_model):
    model = make_model()
    inputs = model.net[:-1](IMAGES).detach() if make_model is OnStoredFeatures else IMAGES
    with pytest.raises(UnsupportedSetupError, match=r"FilterSettings\(layers=\(\)\)"):
        make_trainer(fit_filters(model)).predict(model, make_loader(inputs))
    head_only = fit_filters(model, layers=())
    outputs = make_trainer(head_only).predict(model, make_loader(inputs))
    torch.testing.assert_close(torch.cat(outputs).exp(), head_only.predictor(model)(IMAGES))


class SometimesSkipsBackbone(ImageClassifier):
    def forward(self, images):
        return self.net(images) if len(images) != 7 else self.net[-1](images.new_zeros(7, 4))


def test_unreadable_layers_warn_and_fall_back_to_the_head():
    model = SometimesSkipsBackbone()
    with pytest.warns(LightningEnsembleWarning, match="No inner layer is used"):
        fitted = fit_filters(
            model, (make_loader(*make_band_images(407), batch_size=50), make_band_loaders()[1])
        ).fitted(model)
    assert fitted[0].spec.layers == () and "do not run once before the head" in format_filter_summary(fitted)


def test_unknown_layer_name_raises_before_training():
    trainer = make_trainer(FilterTrainingCallback(FilterSettings(layers=["net.22"])))
    with pytest.raises(UnsupportedSetupError, match="names no layer"):
        trainer.fit(ImageClassifier(), *make_band_loaders())
    assert trainer.global_step == 0
    with pytest.raises(ValueError, match="`layers` needs"):
        FilterSettings.paper(layers=["net.2"])


def make_token_sequences(sample_count):
    """Return `(ids, label)` pairs. All tokens encode the label except the first, whose state is the head's input."""
    rows = [(torch.randint(5, 20, (3 + row % 5,)), row % 3) for row in range(sample_count)]
    for ids, label in rows:
        ids[1:] = 2 + label
    return rows


@pytest.mark.slow
def test_text_predictions_and_exports_are_independent_of_padding():
    model, (ids, labels) = Pretrained(make_bert()), collate_padded(make_token_sequences(40))
    predictor = fit_filters(
        model,
        [DataLoader(make_token_sequences(sample_count), 50, collate_fn=collate_padded) for sample_count in (600, 200)],
    ).predictor(model)
    padded_ids = F.pad(ids, (0, 9), value=1)
    assert predictor.ensembles[0].spec.layers and (predictor(ids).argmax(1) == labels).float().mean() > 0.9
    torch.testing.assert_close(predictor(padded_ids), predictor(ids), atol=1e-4, rtol=0)
    assert_exports(predictor, ids[:2], ({"inputs": padded_ids}, lambda model: model(padded_ids)))


def test_callbacks_share_cached_features_without_changing_predictions(monkeypatch):
    def run_fit(*other_callbacks):
        torch.manual_seed(0)
        model, filters, passes = ImageClassifier(), FilterTrainingCallback(SMALL_SETTINGS), []
        monkeypatch.setattr(
            classifier_fit,
            "extract_features",
            lambda *arguments: passes.append(arguments) or extract_features(*arguments),
        )
        make_trainer(filters, *other_callbacks, max_epochs=1).fit(model, *make_band_loaders())
        return len(passes), filters.predictor(model)(make_band_images(20)[0])

    (separate_pass_count, expected), (shared_pass_count, probabilities) = run_fit(), run_fit(BoundarySetCallback())
    assert (separate_pass_count, shared_pass_count) == (2, 0) and torch.equal(probabilities, expected)

    class ScaleInputsAfterTraining(L.Callback):
        def on_train_end(self, trainer, model):
            model.net[1].register_forward_pre_hook(lambda _, arguments: 2 * arguments[0])

    assert run_fit(BoundarySetCallback(), ScaleInputsAfterTraining())[0] == 2
