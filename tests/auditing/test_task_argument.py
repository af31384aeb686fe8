"""The `task` argument of `BoundarySetCallback` and `audit`."""

import pytest
import torch
from torch import nn

from lightning_ensemble import BoundarySetCallback, UnsupportedSetupError, audit
from lightning_ensemble.tasks import Multiclass
from lightning_ensemble.tasks.multiclass_scorer import MulticlassLabelScorer
from tests.helpers import FEATURE_COUNT, Net, make_blobs, make_loader, make_mlp, make_noisy_blobs, make_trainer


def read_batch(batch):
    return batch[0], batch[1]


class StepCountingNet(Net):
    """Records its step calls in a class attribute, so that a trace of a copy is counted too."""

    stages = []  # noqa: RUF012

    def step(self, stage, batch):
        self.stages.append(stage)
        return super().step(stage, batch)


class NoSuggestionScorer(MulticlassLabelScorer):
    def suggest_labels(self, votes, labels, is_suspect, subproblems):
        return {"label": labels, "suggested": labels, "suspect": is_suspect, "first_vote": votes[:, 0]}

    def find_unchecked_classes(self, labels):
        return [2]


class CustomScorerTask(Multiclass):
    name = "custom_scorer"

    @property
    def label_scorer(self):
        return NoSuggestionScorer(self)


def test_explicit_setup_does_not_trace_the_steps(monkeypatch):
    monkeypatch.setattr(StepCountingNet, "stages", [])
    options = {"head": "net.2", "read_batch": read_batch, "task": "multiclass"}
    model, boundary = StepCountingNet(), BoundarySetCallback(on_error="raise", **options)
    train_loader, val_loader = make_loader(*make_noisy_blobs()[:2]), make_loader(*make_blobs(32, seed=1))
    trainer = make_trainer(boundary, max_epochs=8, check_val_every_n_epoch=8, num_sanity_val_steps=0)
    trainer.fit(model, train_loader, val_loader)
    result = audit(model, train_loader, val_loader, show_progress=False, **options)
    assert model.stages == ["train"] * trainer.global_step + ["val"]
    for table in (boundary.samples, result.train):
        assert table.suspect[:30].sum() >= 28 and table.suspect[30:].sum() <= 2
    assert len(boundary.val_samples) == len(result.val) == 32


def test_task_overrides_the_inference():
    inputs, labels = make_blobs(40)
    one_hot_loader = make_loader(inputs, torch.eye(3)[labels])
    model = nn.Linear(FEATURE_COUNT, 3)
    assert audit(model, one_hot_loader, task="multilabel", show_progress=False).train.label.shape == (40, 3)


def test_custom_task_supplies_the_label_scorer():
    boundary = BoundarySetCallback(votes="final", task=CustomScorerTask, on_error="raise")
    make_trainer(boundary).fit(Net(), make_loader(*make_noisy_blobs()[:2]))
    restored = BoundarySetCallback()
    torch.save(boundary.state_dict(), "state.pt")
    restored.load_state_dict(torch.load("state.pt", weights_only=True))
    assert restored.samples.suspect.any() and torch.equal(restored.samples.suggested, restored.samples.label)
    assert restored.samples.first_vote.shape == (300,)
    result = audit(make_mlp(), make_loader(*make_blobs(40)), task=CustomScorerTask, show_progress=False)
    assert "never suspects: 2." in result.cautions[-1]


def test_unknown_task_raises():
    with pytest.raises(UnsupportedSetupError, match="but got 'ranking'"):
        BoundarySetCallback(task="ranking")
    with pytest.raises(UnsupportedSetupError, match="but got 'ranking'"):
        audit(make_mlp(), make_loader(*make_blobs(40)), task="ranking")
