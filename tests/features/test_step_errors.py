"""An error in a user's step or in the package never changes the fitted filters silently."""

import pytest
import torch
import torch.nn.functional as F

from lightning_ensemble import Ensemble
from lightning_ensemble.adapters.runtime import Runtime
from lightning_ensemble.data.sequential import make_sequential_loader
from lightning_ensemble.filters.tta import TTARunner, flip_horizontally
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from tests.helpers import FEATURE_COUNT, Net, make_blobs, make_fast_filters, make_loader, make_loaders, make_mlp
from tests.image_helpers import ImageClassifier, make_band_loaders

WEIGHTS = torch.tensor([1.0, 3.0, 9.0])


class Weighted(Net):
    def compute_loss(self, inputs, labels):
        return (WEIGHTS[labels] * F.cross_entropy(self(inputs), labels, reduction="none")).mean()


class ReadsTrainer(Weighted):
    def training_step(self, batch, batch_idx):
        self.log("lr", self.trainer.optimizers[0].param_groups[0]["lr"])
        self.logger.experiment.add_scalar("progress", self.current_epoch / self.trainer.max_epochs)
        return self.compute_loss(*batch)


class OptimizesManually(Weighted):
    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.compute_loss(*batch))
        self.optimizers().step()


class NeedsAutograd(Weighted):
    def training_step(self, batch, batch_idx):
        inputs = batch[0].clone().requires_grad_()
        self(inputs).square().sum().backward()
        return self.compute_loss(batch[0] + 0.01 * inputs.grad.sign(), batch[1])


class WritesToWeights(Weighted):
    def training_step(self, batch, batch_idx):
        self.net[0].weight.data.mul_(0.9)
        return self.compute_loss(*batch)


class FailsAfterLoss(Weighted):
    def training_step(self, batch, batch_idx):
        loss = self.compute_loss(*batch)
        self.list_created_by_a_hook.append(loss)


class ScoresTwoCopies(Weighted):
    def training_step(self, batch, batch_idx):
        return self.compute_loss(torch.cat([batch[0], batch[0] + 0.1]), batch[1].repeat(2))


def fit_filters(model, *data):
    return make_fast_filters().fit(model, *data or [make_loader(*make_blobs(96))], show_progress=False).fitted(model)[0]


@pytest.mark.parametrize(
    "model_class", [ReadsTrainer, OptimizesManually, NeedsAutograd, WritesToWeights, FailsAfterLoss, ScoresTwoCopies]
)
def test_class_weights_are_measured_without_a_trainer(model_class):
    model = model_class()
    original_weight = model.net[0].weight.clone()
    fitted = fit_filters(model)
    torch.testing.assert_close(fitted.class_weights / fitted.class_weights[0], WEIGHTS, rtol=1e-3, atol=0)
    assert torch.equal(model.net[0].weight, original_weight) and model.net[0].weight.grad is None
    assert model._trainer is None and "optimizers" not in vars(model)


def test_a_training_step_that_fails_before_its_loss_raises():
    class NeedsHook(Net):
        def training_step(self, batch, batch_idx):
            return self.criterion_created_by_a_hook(self(batch[0]), batch[1])

    with pytest.raises(UnsupportedSetupError, match=r"class weights cannot be measured.*criterion_created_by_a_hook"):
        fit_filters(NeedsHook())


def test_forward_does_not_replace_a_failed_step_that_preprocesses():
    class Preprocesses(Net):
        def step(self, stage, batch):
            logits = self(batch[0] / 255)
            self.list_created_by_a_hook.append(logits)

    with pytest.raises(UnsupportedSetupError, match="the steps preprocess the inputs"):
        fit_filters(Preprocesses())


def test_a_step_that_fails_only_with_the_filters_raises():
    class ExpectsPositiveLogits(Net):
        def validation_step(self, batch, batch_idx):
            logits = self(batch[0])
            F.cross_entropy(logits, batch[1])
            assert (logits > 0).any(), "no positive logit"

    with pytest.raises(AssertionError, match="no positive logit"):
        fit_filters(ExpectsPositiveLogits(), *make_loaders()[:2])


def raise_injected_error(*_, **__):
    raise RuntimeError("injected")


@pytest.mark.parametrize("function", ["classifier_fit.find_layers", "tta_fitting.TTAFitter._select_transforms"])
def test_unexpected_errors_do_not_drop_layers_or_tta(function, monkeypatch):
    monkeypatch.setattr(f"lightning_ensemble.filters.{function}", raise_injected_error)
    with pytest.raises(RuntimeError, match="injected"):
        fit_filters(ImageClassifier(), *make_band_loaders())


def test_an_unexpected_error_does_not_make_the_task_single_label(monkeypatch):
    monkeypatch.setattr("lightning_ensemble.ensemble.task_check.is_multilabel_target", raise_injected_error)
    ensemble, data = (
        Ensemble(make_mlp, 2),
        make_sequential_loader(make_loader(torch.randn(8, FEATURE_COUNT), torch.ones(8, 3))),
    )
    with pytest.raises(RuntimeError, match="injected"):
        ensemble.find_task(Runtime(ensemble), data)


def test_running_out_of_memory_does_not_select_another_step():
    class OutOfMemory(Net):
        def validation_step(self, batch, batch_idx):
            raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        fit_filters(OutOfMemory())


def test_inputs_that_tta_cannot_transform_raise():
    with pytest.raises(UnsupportedSetupError, match="calibrated with test-time augmentation"):
        TTARunner([torch.zeros(4, 64)], raise_injected_error, {"mirrored": flip_horizontally}).can_repeat(None)
