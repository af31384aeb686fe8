"""A logit source that is defined outside the package works through the callback, the predictor and saving."""

import pytest
import torch
import torch.nn.functional as F

from lightning_ensemble import (
    FilterSettings,
    FilterTrainingCallback,
    LogitSource,
    MissingFiltersError,
    SourceOutput,
    UnsupportedSetupError,
)
from lightning_ensemble.filters import sources
from tests.helpers import Net, make_blobs, make_loader, make_trainer

# With one step the probes are nearly untrained, so any gain is the new source's.
UNTRAINED_PROBES = FilterSettings(1, width=4, steps=1, layers=())


class NearestMean(LogitSource):
    kind = "nearest mean"

    @classmethod
    def fit(cls, context):
        rows = context.train.is_labeled.nonzero()[:, 0]
        features, labels = context.train.gather_output(rows).head_input, context.train.labels[rows]
        means = torch.stack([features[labels == label].mean(0) for label in range(context.task.num_classes)])
        return [cls("class means", context.task, {"means": means})]

    def forward(self, output):
        (means,) = self.get_tensors("means")
        return SourceOutput(-(output.head_input[:, None] - means).square().sum(2)[:, None])


class Constant(LogitSource):
    kind = "constant"

    @classmethod
    def fit(cls, context):
        return [cls("constant", context.task, {})]

    def forward(self, output):
        return SourceOutput(torch.zeros_like(output.logits)[:, None])


def test_custom_source_is_stacked_evaluated_and_saved(monkeypatch):
    model, (inputs, labels) = Net(lr=0.0), make_blobs(200, seed=2, spread=1.0)
    filters = FilterTrainingCallback(UNTRAINED_PROBES, sources=[NearestMean, Constant], on_error="raise")
    trainer = make_trainer(filters, max_epochs=1)
    trainer.fit(model, make_loader(*make_blobs(300, spread=1.0)), make_loader(*make_blobs(300, seed=1, spread=1.0)))
    (metrics,) = trainer.test(model, make_loader(inputs, labels), verbose=False)
    prediction = filters.predictor(model).predict(inputs, coverage=0.9, risk=0.2)

    assert list(filters.fitted(model)[0].named_sources)[1:] == ["class means"]
    assert metrics["test_loss"] == pytest.approx(F.nll_loss(prediction.probabilities.log(), labels).item(), abs=1e-4)
    assert metrics["ensemble/test_accuracy"] > 0.9 > 0.6 > metrics["ensemble/test_base_accuracy"]

    filters.save("filters.pt")
    loaded = FilterTrainingCallback.load("filters.pt").predictor(model)
    torch.testing.assert_close(loaded.predict(inputs, coverage=0.9, risk=0.2), prediction)
    monkeypatch.delitem(sources._REGISTRY, "nearest mean")
    with pytest.raises(MissingFiltersError, match="'nearest mean'"):
        FilterTrainingCallback.load("filters.pt")


def test_invalid_sources_raise():
    with pytest.raises(ValueError, match="subclasses of `LogitSource`"):
        FilterTrainingCallback(sources=[torch.nn.Linear])
    with pytest.raises(ValueError, match="blend=True"):
        FilterTrainingCallback(FilterSettings.paper(), sources=[NearestMean])
    with pytest.raises(TypeError, match="list of classes"):
        FilterTrainingCallback(sources=NearestMean)
    with pytest.raises(ValueError, match="'constant' is already the name of"):
        type("Other", (Constant,), {"kind": "constant"})


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda logits: logits[:, None], "a `SourceOutput`, but got Tensor"),
        (SourceOutput, r"shape \(40, 1, 3\).* but got \(40, 3\)"),
        (lambda logits: SourceOutput(logits[:, None] * torch.nan), "finite logits"),
    ],
)
def test_invalid_source_output_raises(forward, message, monkeypatch):
    monkeypatch.setattr(Constant, "forward", lambda _, output: forward(output.logits))
    filters = FilterTrainingCallback(UNTRAINED_PROBES, sources=[Constant])
    with pytest.raises(UnsupportedSetupError, match=message):
        filters.fit(Net(), make_loader(*make_blobs(40)), show_progress=False)
