import subprocess
import sys
import uuid
from pathlib import Path

import fsspec
import lightning as L
import onnxruntime
import pytest
import torch
import transformers
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

from lightning_ensemble import Ensemble, FilterSettings, FilterTrainingCallback, export
from lightning_ensemble.adapters.spec import HEAD_INPUT
from lightning_ensemble.filters.stacker import BASE_MODEL, Stacker
from tests.helpers import Net, make_blobs, make_fast_filters, make_loaders, make_mlp
from tests.marks import mark_slow


def fit_predictor(model, filters=None):
    return (filters or make_fast_filters()).fit(model, make_loaders()[0]).predictor(model)


def make_spectral_ensemble():
    ensemble = Ensemble(make_mlp, 3, combiner="spectral")
    ensemble.fit_combiner(make_loaders()[0])
    return ensemble


MODELS = {
    "filters": lambda: fit_predictor(Net()),
    "paper": lambda: fit_predictor(
        make_mlp(), FilterTrainingCallback(FilterSettings.paper(versions=2, steps=2, filter_steps=2))
    ),
    "deep": lambda: fit_predictor(
        make_mlp(), FilterTrainingCallback(FilterSettings.paper(versions=2, steps=2, filter_steps=2, depth="all"))
    ),
    "spectral": make_spectral_ensemble,
    "majority": lambda: Ensemble(Net, 3, combiner="majority"),
    "both": lambda: fit_predictor(Ensemble(make_mlp, 2)),
}


@pytest.mark.parametrize("name", ["filters", "paper", "spectral", *mark_slow("deep", "majority", "both")])
def test_onnx_and_pt2_match_the_model_at_any_batch_size(name):
    model, inputs = MODELS[name](), make_blobs(9)[0]
    for suffix in ("onnx", "pt2"):
        export(model, inputs[:1], f"model.{suffix}")
    session, program = (
        onnxruntime.InferenceSession("model.onnx"),
        torch.export.load("model.pt2").module(),
    )
    for batch in (inputs, inputs[:1]):
        assert torch.allclose(
            torch.from_numpy(session.run(None, {"inputs": batch.numpy()})[0]), model(batch), atol=1e-5
        )
        assert torch.allclose(program(batch), model(batch), atol=1e-6)


def test_exported_model_runs_without_the_package():
    export(MODELS["both"](), make_blobs(2)[0], "model.pt2")
    code = "import sys, torch; sys.modules['lightning_ensemble'] = sys.modules['lightning'] = None\n"
    code += "assert torch.export.load('model.pt2').module()(torch.zeros(5, 6)).shape == (5, 3)"
    subprocess.run([sys.executable, "-c", code], check=True)


def assert_exports(predictor, example, *other_inputs):
    """Check both export formats. `other_inputs` are pairs of ONNX inputs and a function that calls a module."""
    for suffix in ("onnx", "pt2"):
        export(predictor, example, f"model.{suffix}")
    session = onnxruntime.InferenceSession("model.onnx")
    for inputs, call in other_inputs:
        expected = call(predictor)
        from_onnx = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})[0]
        assert torch.allclose(torch.from_numpy(from_onnx), expected, atol=1e-4)
        assert torch.allclose(call(torch.export.load("model.pt2").module()), expected, atol=1e-5)


class StepsOnly(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.criterion, self.accuracy = make_mlp(), nn.CrossEntropyLoss(), MulticlassAccuracy(3)

    def validation_step(self, batch, batch_idx):
        logits = -4 * self.net(batch[0])
        self.log_dict({"loss": self.criterion(logits, batch[1]), "accuracy": self.accuracy(logits, batch[1])})


@pytest.mark.slow
def test_module_without_forward_exports():
    inputs = make_blobs(9)[0]
    assert_exports(fit_predictor(StepsOnly()), inputs[:1], ({"inputs": inputs}, lambda model: model(inputs)))


class DictInputNet(Net):
    def forward(self, batch):
        return self.net(batch["left"] - batch["right"])

    def compute_logits_and_labels(self, batch):
        return self({"left": batch[0], "right": -batch[0]}), batch[1]


def test_model_with_dict_input_exports():
    inputs = {"left": make_blobs(9)[0], "right": make_blobs(9, seed=1)[0]}
    assert_exports(fit_predictor(DictInputNet()), inputs, (inputs, lambda model: model(inputs)))


@pytest.mark.slow
def test_exported_text_model_accepts_any_sequence_length():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=30, num_labels=3, **sizes))

    def make_token_batch(row_count, length):
        mask = (torch.arange(length) < torch.randint(2, length + 1, (row_count, 1))).long()
        return {"input_ids": torch.randint(1, 30, (row_count, length)) * mask, "attention_mask": mask}

    batches = [make_token_batch(16, 7) | {"labels": torch.randint(3, (16,))} for _ in range(3)]
    predictor = make_fast_filters().fit(model, batches).predictor(model)
    other_inputs = [
        (token_batch, lambda model, token_batch=token_batch: model(**token_batch))
        for token_batch in (make_token_batch(1, 3), make_token_batch(5, 40))
    ]
    assert_exports(predictor, transformers.BatchEncoding(make_token_batch(2, 7)), *other_inputs)


def test_onnx_matches_at_saturated_probabilities():
    model, inputs = Net(), 40 * make_blobs(50)[0]
    filters = make_fast_filters().fit(model, make_loaders()[0])
    filters.fitted(model)[0].stacker = Stacker(
        {BASE_MODEL: torch.zeros(1), HEAD_INPUT: torch.tensor([0, 0, 0, 0, 0.05])}
    )
    assert_exports(filters.predictor(model), inputs[:1], ({"inputs": inputs}, lambda model: model(inputs)))


@pytest.mark.parametrize("is_url", [False, True])
def test_large_onnx_weights_are_written_beside_the_model(is_url, monkeypatch):
    monkeypatch.setattr(sys.modules[export.__module__], "_MAX_EMBEDDED_WEIGHT_BYTES", 1000)
    model, inputs = make_mlp(hidden_size=256), make_blobs(9)[0]
    directory = f"memory://{uuid.uuid4().hex}" if is_url else "exported"
    export(model, inputs[:1], f"{directory}/model.onnx")
    if is_url:
        fsspec.filesystem("memory").get(f"{directory}/", "exported", recursive=True)
    assert sorted(path.name for path in Path("exported").iterdir()) == ["model.onnx", "model.onnx.data"]
    outputs = onnxruntime.InferenceSession("exported/model.onnx").run(None, {"inputs": inputs.numpy()})[0]
    torch.testing.assert_close(torch.from_numpy(outputs), model(inputs))
