"""Test-time augmentation (TTA) of low-confidence images, in Trainer steps, predictors and exports."""

import copy
from dataclasses import replace

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from lightning_ensemble import (
    Ensemble,
    FilterSettings,
    FilterTrainingCallback,
    MissingFiltersError,
    UnsupportedSetupError,
)
from lightning_ensemble.filters.predictor import FilterPredictor
from lightning_ensemble.filters.tta import flip_horizontally, shift_diagonally
from lightning_ensemble.reporting.summaries import format_filter_summary
from tests.filters.test_export import assert_exports
from tests.helpers import Net, has_hooks, make_loader, make_loaders, make_trainer
from tests.image_helpers import SMALL_SETTINGS, ImageClassifier, make_band_images, make_band_loaders, make_left_half_cnn

IMAGES, LABELS = make_band_images(300, seed=2)


def fit_filters(model, data=None, **settings):
    return FilterTrainingCallback(replace(SMALL_SETTINGS, **settings)).fit(
        model, *data or make_band_loaders(), show_progress=False
    )


def make_predictor_without_tta(filters, model):
    ensembles = [copy.copy(fitted) for fitted in filters.fitted(model)]
    for ensemble in ensembles:
        ensemble.tta = None
    return FilterPredictor(model, ensembles)


def compute_accuracy(probabilities):
    return float((probabilities.argmax(1) == LABELS).float().mean())


def test_tta_averages_only_low_confidence_samples():
    model, rows = ImageClassifier(), []
    filters = fit_filters(model)
    tta, predictor, predictor_without_tta = (
        filters.fitted(model)[0].tta,
        filters.predictor(model),
        make_predictor_without_tta(filters, model),
    )
    predictor.model.net.register_forward_pre_hook(lambda _, arguments: rows.append(len(arguments[0])))
    first, result = predictor_without_tta(IMAGES), predictor(IMAGES)
    is_low_confidence = first.amax(1) < tta.threshold
    geometric_mean = (first * predictor_without_tta(IMAGES.flip(3))).sqrt()
    assert tta.names == ("mirrored",) and rows == [300, is_low_confidence.sum()] and 40 < rows[1] < 110
    torch.testing.assert_close(
        result, torch.where(is_low_confidence[:, None], geometric_mean / geometric_mean.sum(1, keepdim=True), first)
    )
    assert compute_accuracy(result) > compute_accuracy(first) + 0.02
    torch.testing.assert_close(torch.cat([predictor(image[None]) for image in IMAGES[:30]]), result[:30])


def test_summary_shows_the_cross_fitted_loss_of_each_stage():
    model, (images, labels) = ImageClassifier(), make_band_images(300, seed=1)
    filters = fit_filters(model)
    fitted = filters.fitted(model)
    for stage, predictor in (
        ("sources", make_predictor_without_tta(filters, model)),
        ("tta", filters.predictor(model)),
    ):
        in_sample_loss = F.nll_loss(predictor(images).log(), labels).item()
        assert in_sample_loss < fitted[0].results.validation.stages[stage]["nll"] < in_sample_loss + 0.03
    assert fitted[0].results.validation.stages["tta"]["nll"] == pytest.approx(
        fitted[0].results.cross_fitted.metrics["nll"], abs=1e-5
    )
    assert all(text in format_filter_summary(fitted) for text in ("+ inner layers", "+ TTA", ": mirrored"))


class NoForward(L.LightningModule):
    """Its steps pop from the batch, change it in place, scale the logits, and record each batch size."""

    def __init__(self):
        super().__init__()
        net = make_left_half_cnn()
        self.backbone, self.head, self.batch_sizes = net[:-1], net[-1], []

    def test_step(self, batch, batch_idx):
        labels, images = batch.pop("label"), batch["image"].mul_(2)
        self.batch_sizes.append(len(batch["name"]))
        logits = 3 * self.head(self.backbone(images))
        self.log("test_loss", F.cross_entropy(logits, labels), batch_size=len(labels))

    validation_step = test_step


def make_dict_loader(images, labels):
    rows = [{"image": image, "label": label, "name": "a"} for image, label in zip(images, labels, strict=True)]
    return DataLoader(rows, 50)


def test_tta_inside_a_step_has_no_side_effects():
    model = NoForward()
    filters = fit_filters(
        model, (make_dict_loader(*make_band_images(400)), make_dict_loader(*make_band_images(300, seed=1)))
    )
    scores = make_trainer(filters).test(model, make_dict_loader(IMAGES, LABELS), verbose=False)[0]
    batch = {"image": IMAGES.clone(), "label": LABELS, "name": ["a"] * 300}
    expected = F.nll_loss(filters.predictor(model)(batch).log(), LABELS).item()
    assert filters.fitted(model)[0].tta and model.batch_sizes == [50] * 6 and not has_hooks(model)
    assert (scores["test_loss"], scores["ensemble/test_nll"]) == pytest.approx((expected, expected), abs=1e-5)


class NumpyInputNet(ImageClassifier):
    def predict_step(self, batch, batch_idx):
        return self(batch[0] + torch.as_tensor(batch[1])[:, None, None, None])


def test_batch_that_cannot_be_indexed_gives_the_same_predictions():
    model = NumpyInputNet()
    filters = fit_filters(model)
    outputs = make_trainer(filters).predict(
        model, DataLoader([(IMAGES, torch.zeros(300).numpy())], None, collate_fn=tuple)
    )
    torch.testing.assert_close(outputs[0].exp(), filters.predictor(model)(IMAGES))


class TwoInputs(ImageClassifier):
    def predict_step(self, batch, batch_idx):
        return self(batch[0]), self(batch[1])


def test_tta_of_the_first_input_is_not_applied_to_the_second():
    model = TwoInputs()
    filters = fit_filters(model)
    first, second = make_trainer(filters).predict(model, make_loader(IMAGES[:50], IMAGES[50:100], batch_size=50))[0]
    torch.testing.assert_close(first.exp(), filters.predictor(model)(IMAGES[:50]))
    torch.testing.assert_close(second.exp(), make_predictor_without_tta(filters, model)(IMAGES[50:100]))


@pytest.mark.parametrize("make_member", [make_left_half_cnn, ImageClassifier])
def test_each_ensemble_member_uses_tta_and_inner_layers(make_member):
    ensemble = Ensemble(make_member, 2)
    filters = fit_filters(ensemble)
    logged = make_trainer(filters).test(ensemble, make_loader(IMAGES, LABELS), verbose=False)[0]["ensemble/test_nll"]
    assert all(fitted.tta and fitted.spec.layers for fitted in filters.fitted(ensemble))
    assert logged == pytest.approx(F.nll_loss(filters.predictor(ensemble)(IMAGES).log(), LABELS).item(), abs=1e-5)


class BranchesOnBatchSize(ImageClassifier):
    def forward(self, images):
        return self.net(images if images.shape[0] < 10**6 else -images)


@pytest.mark.parametrize("make_model", [ImageClassifier, pytest.param(BranchesOnBatchSize, marks=pytest.mark.slow)])
def test_tta_is_saved_and_exported(make_model):
    model = make_model()
    filters = fit_filters(model)
    filters.save("filters.pt")
    predictor = FilterTrainingCallback.load("filters.pt").predictor(model)
    torch.testing.assert_close(predictor(IMAGES), filters.predictor(model)(IMAGES))
    confident_image = IMAGES[predictor(IMAGES).amax(1).argmax(), None]
    calls = [({"inputs": batch}, lambda model, batch=batch: model(batch)) for batch in (IMAGES, confident_image)]
    assert_exports(predictor, IMAGES[:1], *calls)


def test_transform_that_changes_the_class_is_dropped():
    def flip_rows(images):
        return images.flip(2)

    # The label is the band's row, so a vertical flip changes it. The horizontal flip shows the model's hidden half.
    model = ImageClassifier()
    assert fit_filters(model, views=[flip_rows, "mirrored"]).fitted(model)[0].tta.names == ("mirrored",)
    assert fit_filters(model, views=[flip_rows]).fitted(model)[0].tta is None


def test_tta_requires_validation_images_or_explicit_transforms():
    model, tabular_model = ImageClassifier(), Net()
    assert fit_filters(model, make_band_loaders()[:1]).fitted(model)[0].tta is None
    assert fit_filters(model, views=()).fitted(model)[0].tta is None
    assert fit_filters(tabular_model, make_loaders()[:2]).fitted(tabular_model)[0].tta is None
    assert fit_filters(model, make_band_loaders()[:1], views="mirrored").fitted(model)[0].tta.names == ("mirrored",)


def flip_vertically(images):
    return images.flip(2)


def test_custom_transforms_are_selected_and_required_after_loading():
    model, transforms = ImageClassifier(), [flip_vertically, lambda images: images.roll(6, 3)]
    filters = fit_filters(model, views=transforms)
    assert filters.fitted(model)[0].tta.names == ("your view 2 (<lambda>)",)
    filters.save("filters.pt")
    with pytest.raises(MissingFiltersError, match="settings=FilterSettings"):
        FilterTrainingCallback.load("filters.pt").predictor(model)
    loaded = FilterTrainingCallback.load("filters.pt", settings=replace(SMALL_SETTINGS, views=transforms))
    torch.testing.assert_close(loaded.predictor(model)(IMAGES), filters.predictor(model)(IMAGES))


@pytest.mark.parametrize(
    "transform", [lambda images: images + torch.randn_like(images), lambda images: images - images.mean(0)]
)
def test_random_or_batch_dependent_transform_raises_before_training(transform):
    trainer = make_trainer(FilterTrainingCallback(FilterSettings(views=transform)))
    with pytest.raises(UnsupportedSetupError, match="is random, or depends on the rest"):
        trainer.fit(ImageClassifier(), *make_band_loaders())
    assert trainer.global_step == 0


def test_built_in_transforms_support_channels_first_and_last():
    images = torch.randint(256, (2, 3, 32, 16), dtype=torch.uint8)
    torch.testing.assert_close(shift_diagonally(images), F.pad(images, (1, 0, 2, 0), mode="reflect")[..., :32, :16])
    for transform in (flip_horizontally, shift_diagonally):
        torch.testing.assert_close(transform(images.movedim(1, 3)), transform(images).movedim(1, 3))
    with pytest.raises(ValueError, match="mirrored"):
        FilterSettings(views="flip")


def test_different_transform_with_the_same_name_raises_after_loading():
    model = ImageClassifier()
    fit_filters(model, views=[lambda images: images.flip(3)]).save("filters.pt")
    same_settings, other_settings = (
        replace(SMALL_SETTINGS, views=[transform]) for transform in (lambda x: x.flip(-1), lambda x: x.flip(-2))
    )
    assert (
        compute_accuracy(FilterTrainingCallback.load("filters.pt", settings=same_settings).predictor(model)(IMAGES))
        > 0.5
    )
    with pytest.raises(MissingFiltersError, match="does not do what it did"):
        FilterTrainingCallback.load("filters.pt", settings=other_settings).predictor(model)
