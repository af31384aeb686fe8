"""Filters follow the module's state: averaged weights, checkpoint hooks, non-persistent buffers and attributes."""

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from torch import nn

from lightning_ensemble import (
    Ensemble,
    FilterSettings,
    FilterTrainingCallback,
    LightningEnsembleWarning,
    MissingFiltersError,
)
from lightning_ensemble.adapters.buffers import compute_signature, find_changed_buffers
from lightning_ensemble.utilities.isolation import evaluate_in_isolation
from tests.helpers import FEATURE_COUNT, Net, has_same_weights, make_blobs, make_loader, make_loaders, make_trainer

SETTINGS = FilterSettings(2, width=8, steps=10)


def compute_nll(predictor, data_loader):
    inputs, labels = data_loader.dataset.tensors
    return F.nll_loss(predictor(inputs).log(), labels).item()


@pytest.mark.parametrize("order", [1, -1])
def test_filters_match_the_weights_that_run_under_weight_averaging(order):
    model, (train, val, test) = Net(lr=0.05), make_loaders()
    filters, checkpoint_callback = (
        FilterTrainingCallback(SETTINGS),
        ModelCheckpoint("checkpoints", monitor="val_loss", mode="max"),
    )
    trainer = make_trainer(
        *[filters, EMAWeightAveraging(decay=0.9)][::order], checkpoint_callback, enable_checkpointing=True
    )
    trainer.fit(model, train, val)
    averaged_model = Net.load_from_checkpoint(checkpoint_callback.best_model_path)
    expected = compute_nll(
        FilterTrainingCallback.load(checkpoint_callback.best_model_path).predictor(averaged_model), val
    )
    assert trainer.validate(model, val, "best", verbose=False)[0]["val_loss"] == pytest.approx(expected, abs=1e-5)
    # Lightning tests and predicts with the checkpoint's raw weights, for which the filters are fitted on demand.
    test_loss = trainer.test(model, test, "best", verbose=False)[0]["test_loss"]
    logits = torch.cat(trainer.predict(model, test, ckpt_path="best"))
    predictor = FilterTrainingCallback(SETTINGS).fit(model, train, val, show_progress=False).predictor(model)
    assert not has_same_weights(model, averaged_model)
    assert test_loss == pytest.approx(compute_nll(predictor, test), abs=1e-5)
    torch.testing.assert_close(logits.softmax(1), predictor(test.dataset.tensors[0]))
    assert not any(name.endswith("epoch_start") for name in vars(model))


class RenamesOnSave(Net):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {f"saved.{name}": value for name, value in checkpoint["state_dict"].items()}
        checkpoint["input_scale"] = self.input_scale

    input_scale = 1.0

    def on_train_epoch_start(self):
        self.input_scale = 1.0 + self.current_epoch

    def forward(self, inputs):
        return self.net(inputs * self.input_scale)


class RenamesOnSaveAndLoad(RenamesOnSave):
    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {name[len("saved.") :]: value for name, value in checkpoint["state_dict"].items()}
        self.input_scale = checkpoint["input_scale"]


def fit_with_first_epoch_as_best(model):
    checkpoint_callback = ModelCheckpoint("checkpoints", monitor="step")
    make_trainer(FilterTrainingCallback(SETTINGS), checkpoint_callback, enable_checkpointing=True).fit(
        model, *make_loaders()[:2]
    )
    return checkpoint_callback.best_model_path


def test_the_best_checkpoint_is_loaded_through_the_modules_hook():
    path = fit_with_first_epoch_as_best(model := RenamesOnSaveAndLoad())
    best_model, inputs = RenamesOnSaveAndLoad.load_from_checkpoint(path), make_blobs(20)[0]
    assert (best_model.input_scale, model.input_scale) == (1, 2) and not has_same_weights(best_model, model)
    for module in (best_model, model):
        expected = FilterTrainingCallback(SETTINGS).fit(module, *make_loaders()[:2], False).predictor(module)(inputs)
        torch.testing.assert_close(FilterTrainingCallback.load(path).predictor(module)(inputs), expected)


def test_a_best_checkpoint_that_cannot_be_loaded_is_reported():
    with pytest.warns(LightningEnsembleWarning, match="unexpected keys"):
        fit_with_first_epoch_as_best(RenamesOnSave())


class WithBuffers(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("input_mean", torch.zeros(FEATURE_COUNT), persistent=False)
        self.register_buffer("loss_weight", torch.ones(3), persistent=False)
        self.register_buffer("call_count", torch.zeros(()), persistent=False)

    def forward(self, inputs):
        self.call_count += 1
        return self.net(inputs - self.input_mean)

    def validation_step(self, batch, batch_idx):
        F.cross_entropy(self(batch[0]), batch[1], self.loss_weight)


def test_only_buffers_that_the_logits_depend_on_invalidate_filters():
    model, inputs = WithBuffers(), make_blobs(20)[0]
    filters = FilterTrainingCallback(SETTINGS).fit(model, *make_loaders()[:2], False)
    filters.save("filters.pt")
    expected, loaded_filters = filters.predictor(model)(inputs), FilterTrainingCallback.load("filters.pt")
    model.call_count += 7
    model.loss_weight[0] = 5
    torch.testing.assert_close(loaded_filters.predictor(model)(inputs), expected)
    model.input_mean[0] = 2
    with pytest.raises(MissingFiltersError, match=r"buffers \['input_mean'\] have changed"):
        loaded_filters.predictor(model)
    # With the training data available, the filters are fitted again.
    refitted = FilterTrainingCallback(SETTINGS).fit(model, *make_loaders()[:2], False)
    torch.testing.assert_close(filters.predictor(model)(inputs), refitted.predictor(model)(inputs))


def make_rotary_table(length, base=10_000.0, dtype=torch.float32):
    frequencies = base ** -torch.linspace(0, 1, 32, dtype=dtype)
    return torch.outer(torch.arange(length, dtype=dtype), frequencies).cos().float()


TABLE = make_rotary_table(2048)


@pytest.mark.parametrize(
    ("name", "saved", "current", "is_changed"),
    [
        ("table", TABLE, make_rotary_table(2048, dtype=torch.float64), False),
        ("table", TABLE.bfloat16(), TABLE, False),
        ("table", TABLE, make_rotary_table(8), False),
        ("table", TABLE, make_rotary_table(4096), False),
        ("table", TABLE, torch.empty(0), False),
        ("table", TABLE, None, False),
        ("cos_cached", TABLE, torch.zeros_like(TABLE), False),
        ("mask", torch.full((9, 9), -torch.inf).triu(1), torch.full((9, 9), -torch.inf).triu(1), False),
        ("table", TABLE, make_rotary_table(2048, base=500.0), True),
        ("cos_cached", TABLE, make_rotary_table(8, base=500.0), True),
        ("table", TABLE, TABLE.index_fill(0, torch.tensor(2000), 0), True),
        (
            "indices",
            torch.arange(5000),
            torch.arange(5000).index_put((torch.tensor([7, 8]),), torch.tensor([8, 7])),
            True,
        ),
        ("mean", torch.tensor([1000.0, 0.1]), torch.tensor([1000.0, 0.2]), True),
    ],
)
def test_signatures_allow_for_rounding_and_caches(name, saved, current, is_changed):
    model = nn.Module()
    model.register_buffer(name, current, persistent=False)
    assert find_changed_buffers(model, {name: compute_signature(saved)}) == [name] * is_changed


@pytest.mark.parametrize(
    "write",
    [
        lambda tensor: tensor.add_(1),
        lambda tensor: tensor.__iadd__(1),
        lambda tensor: tensor.__setitem__(3, 1),
        lambda tensor: tensor[2:5].data.fill_(1),
        lambda tensor: torch.add(tensor, 1, out=tensor),
    ],
)
def test_large_tensors_and_views_are_restored(write):
    model = nn.Linear(2, 2)
    model.large, model.view = torch.zeros(2**20 + 1), torch.zeros(3, 3).view(9)
    data_pointer = model.large.data_ptr()
    with evaluate_in_isolation(model):
        assert model.large.data_ptr() == data_pointer
        write(model.large), write(model.view)
        assert model.large[3] == model.view[3] == 1
    assert not model.large.any() and not model.view.any()


@pytest.mark.parametrize("make_model", [Net, lambda: Ensemble(Net, 2)])
def test_each_test_loader_gets_its_own_metrics(make_model):
    model, test_loaders = make_model(), [make_loader(*make_blobs(40, seed=seed, spread=2.0)) for seed in (3, 4)]
    filters = FilterTrainingCallback(SETTINGS).fit(model, *make_loaders()[:2], False)
    metrics = make_trainer(filters).test(model, test_loaders, verbose=False)[0]
    for index, test_loader in enumerate(test_loaders):
        expected = compute_nll(filters.predictor(model), test_loader)
        assert metrics[f"ensemble/test_nll/dataloader_idx_{index}"] == pytest.approx(expected, abs=1e-5)
