"""A callback's failure leaves the fit as it would have been without the callback."""

from collections import defaultdict

import numpy as np
import pytest
import torch

from lightning_ensemble import BoundarySetCallback, Ensemble, IndexedDataModule, LightningEnsembleWarning
from lightning_ensemble.utilities.errors import MissingFiltersError
from tests.callbacks.injection import STAGES, fit_and_get_weights, fit_with_injected_failure, inject_failure
from tests.helpers import Net, make_fast_filters, make_loaders, make_mlp, make_trainer


@pytest.mark.parametrize("stage", STAGES)
def test_an_error_in_any_stage_changes_no_weight(stage):
    weights, was_reached, messages = fit_with_injected_failure(stage)
    assert was_reached and any("injected" in message for message in messages)
    torch.testing.assert_close(weights, fit_and_get_weights(), atol=0, rtol=0)


@pytest.mark.parametrize("stage", ["fit_ood_scorer", "calibrate_ensembles"])
def test_a_failed_calibration_leaves_no_uncalibrated_filters(stage):
    model, filters, (train, val, _) = Net(), make_fast_filters(), make_loaders()
    with inject_failure(f"filters.estimator:{stage}", 0), pytest.warns(LightningEnsembleWarning, match="injected"):
        make_trainer(filters).fit(model, train, val)
    with pytest.raises(MissingFiltersError, match="injected"):
        filters.predictor(model)
    assert filters.fit(model, train, val).predictor(model).calibration is not None


def test_failed_restart_continues_the_previous_round():
    members = []

    def make_member():
        if len(members) == 2:
            raise OSError("the pretrained weights are gone")
        members.append(make_mlp())
        return members[-1]

    ensemble, boundary = Ensemble(make_member, 2), BoundarySetCallback()
    trainer = make_trainer(boundary, max_epochs=4)
    with pytest.warns(LightningEnsembleWarning, match="pretrained weights are gone"):
        trainer.fit(ensemble, IndexedDataModule(*make_loaders()[:2]))
    assert trainer.current_epoch == 4 and len(boundary.history) == 1


class Meter:
    def __init__(self):
        self.total = 0

    def update(self, count):
        self.total += count


class NetWithCounters(Net):
    def __init__(self):
        super().__init__()
        self.outputs, self.meter = defaultdict(list, val=[]), Meter()
        self.counts, self.array = torch.zeros(3), np.zeros(1)

    def step(self, stage, batch):
        self.outputs[stage].append(len(batch[1]))
        self.meter.update(len(batch[1]))
        self.counts += batch[1].bincount(minlength=3)
        self.array += 1
        return super().step(stage, batch)


def test_callbacks_do_not_change_user_counters():
    counters = []
    for callbacks in ([], [make_fast_filters(), BoundarySetCallback()]):
        torch.manual_seed(0)
        make_trainer(*callbacks).fit(model := NetWithCounters(), *make_loaders()[:2])
        counters.append((model.outputs, model.meter.total, model.counts.tolist(), model.array.tolist()))
    assert counters[0] == counters[1]
