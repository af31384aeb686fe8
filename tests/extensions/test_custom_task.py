"""A task that is defined outside the package works through the callback, the predictor and saving."""

import pytest
import torch
import torch.nn.functional as F

from lightning_ensemble import FilterTrainingCallback, UnsupportedSetupError
from lightning_ensemble.tasks import Multiclass, base
from tests.helpers import FAST_SETTINGS, FEATURE_COUNT, Net, make_loader, make_mlp, make_trainer

GRADE_COUNT = 4


class Ordinal(Multiclass):
    """Output k is the log-odds that the grade exceeds k, given that it is at least k."""

    name = "ordinal"

    @property
    def num_classes(self):
        return self.num_outputs + 1

    def to_logits(self, outputs):
        outputs = super().to_logits(outputs)
        if outputs.shape[-1] == self.num_classes:
            return outputs
        return F.pad(F.logsigmoid(outputs).cumsum(-1), (1, 0)) + F.pad(F.logsigmoid(-outputs), (0, 1))

    def to_outputs(self, normalized_logits):
        log_at_least = normalized_logits.flip(1).logcumsumexp(1).flip(1)
        return log_at_least[:, 1:] - normalized_logits[:, :-1]


def compute_ordinal_loss(outputs, grades):
    """The negative log-likelihood, as a sum of binary losses that does not use the task."""
    thresholds = torch.arange(GRADE_COUNT - 1)
    losses = F.binary_cross_entropy_with_logits(outputs, (grades[:, None] > thresholds).float(), reduction="none")
    return (losses * (grades[:, None] >= thresholds)).sum(1).mean()


class OrdinalNet(Net):
    def __init__(self):
        super().__init__(make_mlp(GRADE_COUNT - 1), lr=0.002)

    def step(self, stage, batch):
        loss = compute_ordinal_loss(self(batch[0]), batch[1])
        self.log(f"{stage}_loss", loss)
        return loss


def make_grades(count, seed):
    inputs = torch.randn(count, FEATURE_COUNT, generator=torch.Generator().manual_seed(seed))
    return inputs, torch.bucketize(inputs[:, 0] + 0.3 * inputs[:, 1] ** 2, torch.tensor([-0.4, 0.3, 1.0]))


def test_custom_task_is_fitted_evaluated_and_saved(monkeypatch):
    model, (inputs, grades) = OrdinalNet(), make_grades(300, seed=2)
    filters = FilterTrainingCallback(
        FAST_SETTINGS, head="net.2", read_batch=lambda batch: batch, task=Ordinal, on_error="raise"
    )
    trainer = make_trainer(filters)
    trainer.fit(model, make_loader(*make_grades(400, seed=0)), make_loader(*make_grades(300, seed=1)))
    (metrics,) = trainer.test(model, make_loader(inputs, grades), verbose=False)
    prediction = filters.predictor(model).predict(inputs, coverage=0.9, risk=0.3)

    expected_loss = F.nll_loss(prediction.probabilities.log(), grades).item()
    assert prediction.probabilities.shape == (300, GRADE_COUNT)
    assert metrics["test_loss"] == pytest.approx(expected_loss, abs=1e-4) == metrics["ensemble/test_nll"]
    assert metrics["ensemble/test_base_nll"] == pytest.approx(
        compute_ordinal_loss(model(inputs), grades).item(), abs=1e-4
    )
    assert expected_loss < 0.7 * metrics["ensemble/test_base_nll"]
    assert prediction.label_set.gather(1, grades[:, None]).float().mean() > 0.85

    filters.save("filters.pt")
    loaded = FilterTrainingCallback.load("filters.pt").predictor(model)
    assert loaded.task == Ordinal(GRADE_COUNT - 1)
    torch.testing.assert_close(loaded.predict(inputs, coverage=0.9, risk=0.3), prediction)
    monkeypatch.delitem(base._REGISTRY, "ordinal")
    with pytest.raises(UnsupportedSetupError, match=r"'ordinal'.*import the module"):
        FilterTrainingCallback.load("filters.pt")
