"""The `ensemble/test_` metrics cover exactly the samples whose labels are valid."""

import pytest
import torch
import torch.nn.functional as F

from lightning_ensemble import Ensemble
from lightning_ensemble.tasks import IGNORED, create_task
from lightning_ensemble.utilities.errors import LightningEnsembleWarning
from tests.helpers import Net, make_blobs, make_fast_filters, make_loader, make_loaders, make_mlp, make_trainer

INPUTS, LABELS = make_blobs(96, seed=2, spread=1.2)


class SelectsLogits(Net):
    def test_step(self, batch, batch_idx):
        is_valid = (batch[1] >= 0) & (batch[1] < 3)
        logits = self(batch[0])
        if is_valid.any():
            F.cross_entropy(logits[is_valid], batch[1][is_valid])


class SelectsInputs(Net):
    def test_step(self, batch, batch_idx):
        is_valid = (batch[1] >= 0) & (batch[1] < 3)
        if is_valid.any():
            F.cross_entropy(self(batch[0][is_valid]), batch[1][is_valid])


class SelectsInBothSteps(SelectsLogits):
    validation_step = SelectsLogits.test_step


class ComparesWithoutLoss(SelectsLogits):
    def validation_step(self, batch, batch_idx):
        self.log("accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean())


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    model, filters = Net(), make_fast_filters()
    make_trainer(filters).fit(model, *make_loaders()[:2])
    return model.net, filters


def run_test(model, filters, inputs, labels):
    return make_trainer(filters).test(model, make_loader(inputs, labels), verbose=False)[0]


@pytest.mark.parametrize("model_class", [SelectsLogits, SelectsInputs, SelectsInBothSteps, ComparesWithoutLoss])
@pytest.mark.parametrize(("rows", "label"), [(slice(0, 40), -1), (slice(5, None, 3), 3), (slice(40, None), 7)])
def test_invalid_labels_are_excluded(trained, model_class, rows, label):
    (net, filters), labels = trained, LABELS.clone()
    labels[rows] = label
    is_valid = labels != label
    logged = run_test(model_class(net), filters, INPUTS, labels)
    expected = run_test(Net(net), filters, INPUTS[is_valid], labels[is_valid])
    assert logged == pytest.approx({name: expected[name] for name in expected if "ensemble/" in name}, abs=1e-5)


@pytest.mark.parametrize("model_class", [SelectsLogits, SelectsInputs, ComparesWithoutLoss])
def test_a_loader_without_valid_labels_logs_no_metrics(trained, model_class):
    net, filters = trained
    assert not make_trainer(filters).test(model_class(net), make_loader(INPUTS, LABELS + 3), verbose=False)[0]


def test_metrics_never_cover_only_some_batches(trained):
    class SkipsABatch(Net):
        def test_step(self, batch, batch_idx):
            if batch_idx != 2:
                super().test_step(batch, batch_idx)

    with pytest.warns(LightningEnsembleWarning, match="did not call the head"):
        assert set(run_test(SkipsABatch(trained[0]), trained[1], INPUTS, LABELS)) == {"test_loss", "test_acc"}


def test_nan_and_empty_one_hot_rows_are_ignored():
    scalars, one_hot = torch.tensor([1, torch.nan, -1, 2]), torch.tensor([[0, 1], [0, 0], [-1, -1]])
    assert create_task("multiclass", 1).encode_test_targets(scalars).tolist() == [1, *[IGNORED] * 3]
    assert create_task("multiclass", 2).encode_test_targets(one_hot).tolist() == [1, IGNORED, IGNORED]


@pytest.mark.parametrize("make_member", [make_mlp, SelectsLogits])
def test_an_ensemble_excludes_invalid_labels(make_member):
    ensemble, labels = Ensemble(make_member, 2), LABELS.clone()
    labels[:10] = 3
    logged, expected, without_valid_labels = (
        make_trainer().test(ensemble, make_loader(*data), verbose=False)[0]
        for data in ((INPUTS, labels), (INPUTS[10:], labels[10:]), (INPUTS, LABELS + 3))
    )
    assert logged == pytest.approx(expected, abs=1e-5) and not without_valid_labels
