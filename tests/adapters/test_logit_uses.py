"""Every use of the logits in a step sees the ensemble, and unused layers are not candidates for the head."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_ensemble import FilterTrainingCallback
from lightning_ensemble.adapters.tracing.adapter import trace_model
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.isolation import evaluate_in_isolation
from tests.helpers import (
    FEATURE_COUNT,
    Net,
    make_blobs,
    make_fast_filters,
    make_loader,
    make_loaders,
    make_mlp,
    make_trainer,
)

# The log-odds of class 1 per unit of the logit, and the log-probabilities of both classes.
TWO_COLUMN_FORMS = {
    "probabilities": (1, lambda logit: torch.stack([1 - (p := logit.sigmoid()), p], 1).log()),
    "class 0": (-1, lambda logit: torch.stack([p := logit.sigmoid(), 1 - p], 1).log()),
    "zero column": (1, lambda logit: F.pad(logit[:, None], (1, 0)).log_softmax(1)),
    "opposite columns": (2, lambda logit: torch.stack([-logit, logit], 1).log_softmax(1)),
    "log-sigmoids": (1, lambda logit: torch.stack([F.logsigmoid(-logit), F.logsigmoid(logit)], 1)),
}


def make_nonlinear_loader(row_count):
    inputs = torch.randn(row_count, FEATURE_COUNT)
    return make_loader(inputs, (inputs[:, 0] > inputs[:, 1] ** 2 - 0.7).long(), batch_size=100)


@pytest.mark.parametrize("form", TWO_COLUMN_FORMS)
def test_single_logit_scored_as_two_columns_is_replaced(form):
    scale, compute_log_probabilities = TWO_COLUMN_FORMS[form]

    class Binary(Net):
        def step(self, stage, batch):
            logit, labels = self(batch[0])[:, 0], batch[1]
            loss = F.nll_loss(compute_log_probabilities(logit), labels)
            decisions = {"sigmoid": logit.sigmoid() > 0.5, "sign": logit > 0, "reflected": torch.zeros(1) < logit}
            accuracies = {name: ((value ^ (scale < 0)) == labels).float().mean() for name, value in decisions.items()}
            self.log_dict({"nll": loss, **accuracies})
            return loss

    model, filters, test = Binary(nn.Linear(FEATURE_COUNT, 1), lr=0.1), make_fast_filters(), make_nonlinear_loader(200)
    trainer = make_trainer(filters)
    trainer.fit(model, make_nonlinear_loader(600), make_nonlinear_loader(300))
    logged, base = trainer.test(model, test, verbose=False)[0], make_trainer().test(model, test, verbose=False)[0]
    inputs, labels = test.dataset.tensors
    probabilities = filters.predictor(model)(inputs)
    accuracy, nll = (probabilities.argmax(1) == labels).float().mean(), F.nll_loss(probabilities.log(), labels)
    assert accuracy > base["sign"] + 0.02
    for name in ("sigmoid", "sign", "reflected", "ensemble/test_accuracy"):
        assert logged[name] == pytest.approx(accuracy.item())
    assert [logged["nll"], logged["ensemble/test_nll"]] == pytest.approx([nll.item()] * 2, abs=1e-4)
    assert logged["ensemble/test_base_nll"] == pytest.approx(base["nll"], abs=1e-4)
    assert logged["ensemble/test_base_accuracy"] == pytest.approx(base["sign"])


class ComputesLogitsTwice(Net):
    def __init__(self, second_scale):
        super().__init__(make_mlp(8))
        self.centers, self.second_scale = nn.Parameter(torch.randn(8, 3)), second_scale

    def step(self, stage, batch):
        embeddings, labels = self(batch[0]), batch[1]
        loss = F.cross_entropy(embeddings @ self.centers, labels)
        self.log("nll", F.cross_entropy(self.second_scale * embeddings @ self.centers, labels))
        return loss


def test_logits_computed_twice_from_an_embedding_are_replaced():
    (train, val, test), model, trainer = make_loaders(), ComputesLogitsTwice(1), make_trainer(make_fast_filters())
    trainer.fit(model, train, val)
    logged = trainer.test(model, test, verbose=False)[0]
    assert logged["nll"] == pytest.approx(logged["ensemble/test_nll"]) != logged["ensemble/test_base_nll"]
    with pytest.raises(UnsupportedSetupError, match="computes the logits twice"):
        make_trainer(make_fast_filters()).fit(ComputesLogitsTwice(2), train, val)


@pytest.mark.parametrize(
    "transform_logits", [lambda scores: 4 * scores.sinh(), lambda scores: scores.repeat(1, 1) * 3 + 1]
)
def test_operations_that_cannot_be_saved_are_not_approximated(transform_logits):
    class Unsavable(Net):
        def compute_logits_and_labels(self, batch):
            return transform_logits(self(batch[0])), batch[1]

    model, (inputs, labels) = Unsavable(), make_blobs(50, seed=2)
    trainer = make_trainer(filters := make_fast_filters())
    trainer.fit(model, *make_loaders()[:2])
    expected = torch.cat(trainer.predict(model, make_loader(inputs, labels))).softmax(1)
    filters.save("filters.pt")
    predictor = FilterTrainingCallback.load("filters.pt").predictor(model)
    torch.testing.assert_close(predictor(inputs), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("head_name", ["head", "projection"])
def test_the_unused_pooler_of_an_auto_model_is_not_a_candidate(head_name):
    transformers = pytest.importorskip("transformers")

    class MeanPooled(nn.Module):
        def __init__(self):
            super().__init__()
            sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
            self.encoder = transformers.AutoModel.from_config(transformers.BertConfig(vocab_size=20, **sizes))
            self.add_module(head_name, nn.Linear(8, 3))

        def forward(self, input_ids):
            return getattr(self, head_name)(self.encoder(input_ids).last_hidden_state.mean(1))

    batch = torch.randint(20, (10, 5)), torch.arange(10) % 3
    model = MeanPooled()
    with evaluate_in_isolation(model):
        spec = trace_model(model, batch).spec
    assert (spec.head, spec.num_outputs, spec.branches) == (head_name, 3, ())
