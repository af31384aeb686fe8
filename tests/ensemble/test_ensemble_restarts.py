import copy

import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_ensemble import BoundarySetCallback, Ensemble, IndexedDataModule
from lightning_ensemble.ensemble import rounds
from lightning_ensemble.utilities.distributed import DistributedContext
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from tests.helpers import (
    FEATURE_COUNT,
    Net,
    has_same_weights,
    make_blobs,
    make_fast_filters,
    make_loader,
    make_mlp,
    make_trainer,
)

INPUTS = make_blobs(9, seed=2)[0]


class RandomFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mix", torch.randn(FEATURE_COUNT, FEATURE_COUNT), persistent=False)
        self.shift = torch.randn(FEATURE_COUNT)
        self.net = make_mlp()

    def forward(self, inputs):
        return self.net(inputs @ self.mix + self.shift)


def get_random_values(ensemble):
    """Return the members' random tensors, as `(members, FEATURE_COUNT + 1, FEATURE_COUNT)`."""
    layers = [module for module in ensemble.modules() if isinstance(module, RandomFeatures)]
    return torch.stack([torch.cat([layer.mix, layer.shift[None]]) for layer in layers])


def fit_rounds(ensemble, *callbacks, keep="last", resume=None):
    checkpoints = ModelCheckpoint("checkpoints", "{epoch}", save_top_k=-1)
    boundary = BoundarySetCallback(3, votes="final", keep=keep)
    trainer = make_trainer(boundary, checkpoints, *callbacks, max_epochs=3, enable_checkpointing=True)
    trainer.fit(
        ensemble,
        IndexedDataModule(make_loader(*make_blobs(64)), make_loader(*make_blobs(32, seed=1))),
        ckpt_path=resume,
    )
    return trainer


def load_epoch_state(epoch):
    return torch.load(f"checkpoints/epoch={epoch}.ckpt")["state_dict"]


@pytest.mark.parametrize("members", [1, 2])
@pytest.mark.parametrize("make_member", [RandomFeatures, lambda: Net(RandomFeatures())])
def test_random_tensors_are_resampled_each_round_and_restored_from_checkpoints(make_member, members):
    snapshots = []

    class RecordingEnsemble(Ensemble):
        def on_train_epoch_end(self):
            snapshots.append((get_random_values(self), self(INPUTS).detach()))

    ensemble = RecordingEnsemble(make_member, members)
    first, member_keys = get_random_values(ensemble), set(ensemble.members[0].state_dict())
    fit_rounds(ensemble)
    assert torch.equal(snapshots[0][0], first) and set(ensemble.members[0].state_dict()) == member_keys
    assert (snapshots[1][0] != snapshots[0][0]).all() and (snapshots[2][0] != snapshots[1][0]).all()
    for epoch, (values, predictions) in enumerate(snapshots):
        ensemble.load_state_dict(load_epoch_state(epoch))
        other = Ensemble.load_from_checkpoint(
            f"checkpoints/epoch={epoch}.ckpt", make_member=make_member, members=members
        )
        for loaded in (ensemble, other):
            assert torch.equal(get_random_values(loaded), values) and torch.equal(loaded(INPUTS), predictions)
            assert loaded.state_dict().keys() == load_epoch_state(epoch).keys()


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
@pytest.mark.parametrize("best", [1, 2])
def test_best_round_restores_its_random_tensors_after_resuming(best, monkeypatch):
    def score_round(runtime, ensemble, data):
        return {"val_accuracy": float(ensemble.round_plan.index + 1 == best), "val_nll": 0.0, "left_out": 0.0}

    monkeypatch.setattr(rounds, "evaluate_round", score_round)
    ensemble, resumed, expected = (Ensemble(RandomFeatures, 2) for _ in range(3))
    fit_rounds(ensemble, keep="best")
    fit_rounds(resumed, keep="best", resume="checkpoints/epoch=1.ckpt")
    expected.load_state_dict(load_epoch_state(best - 1))
    for finished_ensemble in (ensemble, resumed):
        assert torch.equal(get_random_values(finished_ensemble), get_random_values(expected))
        assert torch.equal(finished_ensemble(INPUTS), expected(INPUTS))


def test_state_dict_without_random_tensors_restores_the_originals():
    ensemble = Ensemble(RandomFeatures, 2)
    make_trainer().fit(ensemble, make_loader(*make_blobs(64)))
    state, predictions = copy.deepcopy(ensemble.state_dict()), ensemble(INPUTS)
    assert not any("mix" in key or "shift" in key for key in state)
    fit_rounds(ensemble)
    ensemble.load_state_dict(state)
    assert torch.equal(ensemble(INPUTS), predictions) and ensemble.state_dict().keys() == state.keys()


def test_parent_module_saves_and_loads_random_tensors():
    ensemble = Ensemble(RandomFeatures, 2)
    fit_rounds(ensemble)
    parent = nn.Sequential(Ensemble(RandomFeatures, 2))
    parent.load_state_dict(nn.Sequential(ensemble).state_dict())
    assert torch.equal(parent(INPUTS), ensemble(INPUTS))


def test_filters_apply_to_a_loaded_ensemble():
    ensemble, loaded, filters = Ensemble(RandomFeatures, 2), Ensemble(RandomFeatures, 2), make_fast_filters()
    fit_rounds(ensemble, filters)
    loaded.load_state_dict(load_epoch_state(2))
    assert torch.equal(filters.predictor(loaded)(INPUTS), filters.predictor(ensemble)(INPUTS))


class WithOverwrittenTensors(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("class_weights", torch.ones(3), persistent=False)
        self.register_buffer("center", torch.randn(FEATURE_COUNT), persistent=False)
        self.prior, self.unknown = torch.rand(3), torch.tensor(float("nan"))
        self.edges, self.mask = torch.eye(3).to_sparse(), torch.eye(3).bool()
        self.rows = torchmetrics.SumMetric()

    def setup(self, stage):
        self.class_weights = torch.tensor([1.0, 2.0, 3.0])
        self.center.fill_(4.0)

    def on_fit_start(self):
        self.prior = torch.full((3,), 0.25)

    def on_train_epoch_end(self):
        self.rows.update(64)


def test_restart_preserves_deterministic_tensors():
    ensemble = Ensemble(WithOverwrittenTensors, 2)
    keys = set(ensemble.state_dict())
    fit_rounds(ensemble)
    for member in ensemble.members:
        assert member.class_weights.tolist() == [1, 2, 3] and (member.center == 4).all()
        assert (member.prior == 0.25).all() and member.rows.compute() == 3 * 64
    assert set(ensemble.state_dict()) == keys


def test_random_tensor_may_change_shape():
    sizes = iter(range(1, 5))

    def make_member():
        member = make_mlp()
        member.indices = torch.arange(next(sizes))
        return member

    ensemble = Ensemble(make_member, 2)
    ensemble.restart(DistributedContext())
    assert [member.indices.tolist() for member in ensemble.members] == [[0, 1, 2], [0, 1, 2, 3]]


def raise_memory_error():
    raise MemoryError


@pytest.mark.parametrize(("last", "error"), [(raise_memory_error, MemoryError), (make_mlp, UnsupportedSetupError)])
def test_failing_factory_leaves_the_ensemble_unchanged(last, error):
    factories = iter([RandomFeatures] * 5 + [last])
    ensemble = Ensemble(lambda: next(factories)(), 3)
    before = copy.deepcopy(ensemble)
    with pytest.raises(error):
        ensemble.restart(DistributedContext())
    assert has_same_weights(ensemble, before) and torch.equal(get_random_values(ensemble), get_random_values(before))
