import copy
import pickle
import subprocess
import sys
from collections import OrderedDict

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_ensemble import Ensemble, FilterSettings, FilterTrainingCallback
from lightning_ensemble.features import store
from lightning_ensemble.utilities.errors import MissingFiltersError
from tests.helpers import (
    FEATURE_COUNT,
    BlobsDataModule,
    Net,
    has_hooks,
    has_same_weights,
    make_blobs,
    make_fast_filters,
    make_loader,
    make_loaders,
    make_mlp,
    make_trainer,
)


def compute_accuracy_and_nll(probabilities, labels):
    return float((probabilities.argmax(1) == labels).float().mean()), float(F.nll_loss(probabilities.log(), labels))


def make_rings(sample_count, seed):
    inputs = torch.randn(sample_count, 2, generator=torch.Generator().manual_seed(seed))
    return inputs, (inputs.norm(dim=1) > 1.18).long()


def test_probes_learn_a_nonlinear_boundary_on_a_linear_model():
    model, filters = Net(nn.Linear(2, 2)), FilterTrainingCallback()
    trainer = make_trainer(filters)
    trainer.fit(model, make_loader(*make_rings(600, 0)), make_loader(*make_rings(200, 1)))
    scores = trainer.test(model, make_loader(*make_rings(400, 2)), verbose=False)[0]
    assert scores["ensemble/test_base_accuracy"] < 0.7
    assert scores["ensemble/test_accuracy"] > 0.93


def test_user_metrics_logged_metrics_and_predictor_agree():
    model, filters, (train, val, test) = Net(), make_fast_filters(), make_loaders()
    trainer = make_trainer(filters)
    trainer.fit(model, train, val)
    scores = trainer.test(model, test, verbose=False)[0]
    inputs, labels = test.dataset.tensors
    probabilities = filters.predictor(model)(inputs)
    expected = pytest.approx(compute_accuracy_and_nll(probabilities, labels), abs=1e-5)
    assert (scores["test_acc"], scores["test_loss"]) == expected
    assert (scores["ensemble/test_accuracy"], scores["ensemble/test_nll"]) == expected
    base = compute_accuracy_and_nll(model(inputs).detach().softmax(1), labels)
    assert (scores["ensemble/test_base_accuracy"], scores["ensemble/test_base_nll"]) == pytest.approx(base, abs=1e-5)
    assert torch.allclose(torch.cat(trainer.predict(model, test)).exp(), probabilities, atol=1e-5)
    assert trainer.validate(model, test, verbose=False)[0]["val_loss"] == pytest.approx(scores["test_loss"])
    assert not has_hooks(model)


def test_training_and_validation_are_bitwise_unchanged():
    results = []
    for callbacks in ([], [make_fast_filters()]):
        L.seed_everything(3)
        model = Net(nn.Sequential(nn.Linear(FEATURE_COUNT, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 3)))
        trainer = make_trainer(*callbacks)
        trainer.fit(model, *make_loaders()[:2])
        results.append((model, trainer.callback_metrics["val_loss"], torch.rand(()), model.training))
    assert has_same_weights(results[0][0], results[1][0])
    assert results[0][1:] == results[1][1:]


def test_checkpoints_load_strictly_without_the_package(tmp_path):
    model, trainer = Net(), make_trainer(make_fast_filters())
    trainer.fit(model, BlobsDataModule())
    trainer.save_checkpoint("after.ckpt")
    code = "import sys, torch; sys.modules['lightning_ensemble'] = None; torch.load('after.ckpt', weights_only=True)"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert has_same_weights(Net.load_from_checkpoint("after.ckpt", strict=True), model)
    reloaded_metrics = make_trainer(FilterTrainingCallback()).test(
        Net(), make_loaders()[2], ckpt_path="after.ckpt", verbose=False
    )
    assert reloaded_metrics == trainer.test(model, make_loaders()[2], verbose=False)


def test_the_best_checkpoint_gets_its_own_filters(tmp_path):
    checkpoint = ModelCheckpoint(tmp_path, monitor="val_loss", mode="max")
    model, filters, (train, val, test) = Net(), make_fast_filters(), make_loaders()
    trainer = make_trainer(filters, checkpoint, max_epochs=3, enable_checkpointing=True)
    trainer.fit(model, train, val)
    final = trainer.test(model, test, verbose=False)[0]
    early = trainer.test(model, test, ckpt_path="best", verbose=False)[0]
    reference = make_fast_filters().fit(model, train, val).predictor(model)
    assert early != final
    assert early["test_loss"] == pytest.approx(
        compute_accuracy_and_nll(reference(test.dataset.tensors[0]), test.dataset.tensors[1])[1], abs=1e-5
    )
    assert len(list(tmp_path.glob("filters-*.pt"))) == 2
    assert (
        make_trainer(FilterTrainingCallback()).test(Net(), test, ckpt_path=checkpoint.best_model_path, verbose=False)[0]
        == early
    )


def test_unknown_weights_refit_from_a_datamodule_and_otherwise_raise():
    assert (
        "ensemble/test_accuracy" in make_trainer(make_fast_filters()).test(Net(), BlobsDataModule(), verbose=False)[0]
    )
    with pytest.raises(MissingFiltersError, match=r"filters\.fit"):
        make_trainer(make_fast_filters()).test(Net(), make_loaders()[2])


def test_saved_filters_apply_only_to_matching_weights():
    model, (train, val, test) = make_mlp(), make_loaders()
    filters = make_fast_filters().fit(model, train, val)
    filters.save("filters.pt")
    inputs = test.dataset.tensors[0]
    predictor = FilterTrainingCallback.load("filters.pt").predictor(copy.deepcopy(model))
    expected = filters.predictor(model)(inputs)
    assert torch.equal(predictor(inputs), expected)
    assert torch.equal(pickle.loads(pickle.dumps(filters)).predictor(model)(inputs), expected)
    with pytest.raises(MissingFiltersError, match=r"filters\.fit"):
        FilterTrainingCallback.load("filters.pt").predictor(make_mlp())


def test_a_predictor_is_not_changed_by_later_training():
    model, (train, _, test) = Net(), make_loaders()
    model.last_loss = model(train.dataset.tensors[0]).sum()
    predictor = make_fast_filters().fit(model, train).predictor(model)
    before = predictor(test.dataset.tensors[0])
    make_trainer().fit(model, train)
    assert torch.equal(predictor.train()(test.dataset.tensors[0]), before)


class SingleLogit(Net):
    def step(self, stage, batch):
        loss = F.binary_cross_entropy_with_logits(self(batch[0]).squeeze(1), batch[1])
        self.log(f"{stage}_loss", loss)
        return loss


def test_single_logit_step_receives_log_odds():
    loaders = [
        make_loader(inputs, labels.float()) for inputs, labels in (make_blobs(200, 2, seed, 2.0) for seed in range(3))
    ]
    model, filters = SingleLogit(make_mlp(1)), make_fast_filters()
    trainer = make_trainer(filters)
    trainer.fit(model, *loaders[:2])
    scores = trainer.test(model, loaders[2], verbose=False)[0]
    assert scores["test_loss"] == pytest.approx(scores["ensemble/test_nll"], abs=1e-5)
    assert filters.predictor(model)(torch.zeros(5, FEATURE_COUNT)).shape == (5, 2)


@pytest.mark.parametrize(
    "case", ["two classes", "1000 classes", "unbalanced", "missing from training", "missing from validation"]
)
def test_filters_reduce_nll_for_edge_case_class_distributions(case):
    class_count = {"two classes": 2, "1000 classes": 1000}.get(case, 4)
    (x, y), (val_x, val_y), (test_x, test_y) = (make_blobs(600, class_count, seed) for seed in range(3))
    train_mask = {"unbalanced": (y == 0) | (torch.arange(600) < 60), "missing from training": y != 3}.get(case, y >= 0)
    val_mask = val_y != (3 if case == "missing from validation" else -1)
    model = make_mlp(class_count)
    filters = make_fast_filters().fit(
        model, make_loader(x[train_mask], y[train_mask]), make_loader(val_x[val_mask], val_y[val_mask])
    )
    probabilities = filters.predictor(model)(test_x)
    assert torch.allclose(probabilities.sum(1), torch.ones(600), atol=1e-4)
    assert (
        compute_accuracy_and_nll(probabilities, test_y)[1]
        < compute_accuracy_and_nll(model(test_x).detach().softmax(1), test_y)[1]
    )


def test_uninformative_probes_fall_back_to_the_base_model(capsys):
    model, (train, val, test) = Net(), make_loaders(spread=0.5)
    make_trainer(max_epochs=10).fit(model, train)
    inputs, labels = train.dataset.tensors
    filters = make_fast_filters().fit(model, make_loader(inputs, (labels + 1) % 3), val)
    assert not filters.fitted(model)[0].stacker.source_names
    assert torch.equal(
        filters.predictor(model)(test.dataset.tensors[0]).argmax(1), model(test.dataset.tensors[0]).argmax(1)
    )
    assert "the predictions are the base model's" in capsys.readouterr().out


@pytest.mark.parametrize("enable_progress_bar", [True, False])
def test_console_output_follows_enable_progress_bar(enable_progress_bar, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    make_trainer(make_fast_filters(), enable_progress_bar=enable_progress_bar).fit(Net(), make_loaders()[0])
    output = capsys.readouterr()
    assert ("no validation data" in output.out) == ("Extracting train features" in output.err) == enable_progress_bar


def test_a_memory_mapped_cache_gives_the_same_filters_and_leaves_no_file(tmp_path, monkeypatch):
    model, (train, val, test) = make_mlp(), make_loaders()
    expected = make_fast_filters().fit(model, train, val).predictor(model)(test.dataset.tensors[0])
    monkeypatch.setattr(store, "HOST_BYTES", 1000)
    mapped = make_fast_filters(cache_dir=str(tmp_path)).fit(model, train, val)
    assert torch.equal(mapped.predictor(model)(test.dataset.tensors[0]), expected)
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(FileNotFoundError):
        make_fast_filters(cache_dir=str(tmp_path / "absent")).fit(model, train, val)


@pytest.mark.parametrize("make_member", [make_mlp, Net])
def test_each_member_of_an_ensemble_gets_filters(make_member):
    ensemble, filters, (train, val, test) = (
        Ensemble(make_member, 3),
        FilterTrainingCallback(FilterSettings(2, width=16)),
        make_loaders(),
    )
    trainer = make_trainer(filters)
    trainer.fit(ensemble, train, val)
    scores = trainer.test(ensemble, test, verbose=False)[0]
    inputs, labels = test.dataset.tensors
    member_probabilities = [
        FilterTrainingCallback(filters.settings).fit(member, train, val).predictor(member)(inputs)
        for member in ensemble.members
    ]
    assert torch.allclose(filters.predictor(ensemble)(inputs), torch.stack(member_probabilities).mean(0), atol=1e-5)
    assert scores["ensemble/test_nll"] == pytest.approx(
        compute_accuracy_and_nll(torch.stack(member_probabilities).mean(0), labels)[1], abs=1e-5
    )
    assert scores["ensemble/test_base_nll"] == pytest.approx(
        compute_accuracy_and_nll(ensemble(inputs).detach(), labels)[1], abs=1e-5
    )


def test_an_explicit_validation_loader_overrides_the_datamodule():
    datamodule = L.LightningDataModule.from_datasets(*(data.dataset for data in make_loaders()[:2]), batch_size=32)
    model = make_mlp()
    filters = make_fast_filters().fit(model, datamodule, make_loader(*make_blobs(57, seed=3)), show_progress=False)
    assert filters.fitted(model)[0].results.cross_fitted.sample_count == 57


def test_saved_filters_do_not_match_a_head_with_a_similar_name():
    model = nn.Sequential(OrderedDict(fc=nn.Linear(FEATURE_COUNT, 3), fc2=nn.Linear(3, 3)))
    make_fast_filters().fit(model, make_loader(*make_blobs(64)), show_progress=False).save("filters.pt")
    with pytest.raises(MissingFiltersError, match="head='fc2'"):
        FilterTrainingCallback.load("filters.pt", head="fc").fitted(model)
