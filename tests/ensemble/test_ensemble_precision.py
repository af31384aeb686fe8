import copy
from functools import partial

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.nn.utils import parameters_to_vector

from lightning_ensemble import Ensemble
from lightning_ensemble.ensemble.levenberg_marquardt import LevenbergMarquardtEnsemble
from tests.ensemble.test_ensemble import make_batch_norm_net
from tests.helpers import FEATURE_COUNT, Net, has_same_weights, make_blobs, make_loader, make_mlp, make_trainer

FUSED_SGD = partial(torch.optim.SGD, lr=1.0, fused=True)


class Fused(Net):
    def configure_optimizers(self):
        return FUSED_SGD(self.parameters())


def make_plugin(precision):
    """Create the precision plugin with a gradient scaler, which Lightning's default on a CPU lacks."""
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0) if precision == "16-mixed" else None
    return MixedPrecision(precision, "cpu", scaler)


def measure_update(ensemble, **settings):
    """Return the `(members, weights)` decrease in one step on a copy: the gradient, at a learning rate of 1."""
    trained = copy.deepcopy(ensemble)
    make_trainer(max_steps=1, **settings).fit(trained, make_loader(*make_blobs(32)))
    before, after = (
        [parameters_to_vector(member.parameters()) for member in model.members] for model in (ensemble, trained)
    )
    return (torch.stack(before) - torch.stack(after)).detach()


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("make_member", [make_mlp, make_batch_norm_net, Fused])
@pytest.mark.parametrize(("algorithm", "limit"), [("norm", 0.1), ("norm", 20.0), ("value", 0.02)])
def test_fused_optimizer_gradients_are_unscaled_once_and_then_clipped(make_member, precision, algorithm, limit):
    ensemble = Ensemble(make_member, 2, optimizer=None if make_member is Fused else FUSED_SGD)
    gradients = measure_update(ensemble, plugins=[make_plugin(precision)])
    torch.testing.assert_close(gradients, measure_update(ensemble), atol=0.05, rtol=0)
    norms = gradients.norm(dim=1, keepdim=True)
    # Only gradients that are still scaled exceed the larger limit.
    assert ((norms > 0.1) & (norms < 20) & (256 * norms > 20)).all()
    expected = gradients * (limit / norms).clamp_max(1) if algorithm == "norm" else gradients.clamp(-limit, limit)
    clipping = {"gradient_clip_val": limit, "gradient_clip_algorithm": algorithm}
    torch.testing.assert_close(measure_update(ensemble, plugins=[make_plugin(precision)], **clipping), expected)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_default_optimizer_trains_with_clipping(precision):
    ensemble, (inputs, labels) = Ensemble(make_batch_norm_net, 2), make_blobs(320)
    make_trainer(max_epochs=12, plugins=[make_plugin(precision)], gradient_clip_val=1.0).fit(
        ensemble, make_loader(inputs, labels)
    )
    assert (ensemble(inputs).argmax(1) == labels).float().mean() > 0.9


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_levenberg_marquardt_ignores_mixed_precision(precision):
    plain, data = LevenbergMarquardtEnsemble(FEATURE_COUNT, 3), make_loader(*make_blobs(32, class_count=2))
    with_plugin = copy.deepcopy(plain)
    make_trainer().fit(plain, data)
    make_trainer(plugins=[make_plugin(precision)]).fit(with_plugin, data)
    assert has_same_weights(plain, with_plugin)
