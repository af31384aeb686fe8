"""Incomplete weights, corrupt files and interrupted downloads raise errors that name the cause."""

from http.client import IncompleteRead
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from huggingface_hub.utils import httpx
from safetensors.torch import load_file, save_file

from lightning_ensemble.models import TorchvisionClassifier
from lightning_ensemble.models.backbones.files import ModelFiles, UnavailableBackboneError
from lightning_ensemble.models.backbones.loading import load_backbone
from tests.models.hub import save_tiny_image_model, save_tiny_text_model


def edit_weights(directory, edit):
    path = Path(directory, "model.safetensors")
    state = {key: value.clone() for key, value in load_file(path).items()}
    save_file(edit(state), path, metadata={"format": "pt"})


def remove_keys(fragment):
    return lambda state: {key: value for key, value in state.items() if fragment not in key}


def shorten_tensors(fragment):
    return lambda state: {key: value[:, :-1].clone() if fragment in key else value for key, value in state.items()}


def add_prefix(state):
    return {f"wrapper.{key}": value for key, value in state.items()}


def save_timm_model(name):
    timm.models.save_for_hf(timm.create_model(name), "tiny", safe_serialization=True)
    return "./tiny"


@pytest.mark.parametrize(
    ("save_model", "edit", "expected_key"),
    [
        (lambda: save_tiny_text_model("tiny"), add_prefix, "embeddings"),
        (lambda: save_tiny_text_model("tiny"), remove_keys("layer.1.output.dense.bias"), "dense.bias"),
        (lambda: save_tiny_image_model("tiny", "ViT"), shorten_tensors("position_embeddings"), "position_embeddings"),
        (lambda: save_timm_model("test_vit"), shorten_tensors("pos_embed"), "pos_embed"),
        (lambda: save_timm_model("test_resnet"), remove_keys("running_mean"), "running_mean"),
    ],
)
def test_missing_weights_are_named(save_model, edit, expected_key):
    edit_weights(directory := save_model(), edit)
    with pytest.raises(ValueError, match=f"Missing or of another shape: .*{expected_key}"):
        load_backbone(directory)


def test_an_unused_pooler_may_be_missing():
    directory = save_tiny_text_model("tiny")
    expected = load_backbone(directory).embed_batches([["a text"]])
    edit_weights(directory, remove_keys("pooler"))
    for backbone in (load_backbone(directory), load_backbone(directory, weights="tiny/model.safetensors")):
        assert torch.equal(backbone.embed_batches([["a text"]]), expected)
        assert all(parameter.isfinite().all() for parameter in backbone.parameters())


def test_the_weights_of_a_deeper_network_are_rejected():
    torch.save(timm.create_model("test_vit", depth=7).state_dict(), "deeper.pth")
    with pytest.raises(ValueError, match=r"deeper network, with blocks\.6"):
        load_backbone("test_vit", weights="deeper.pth")


def test_only_the_head_of_a_torchvision_network_may_differ():
    state = torchvision.models.squeezenet1_1().state_dict()
    torch.save(state, "weights.pth")
    model = TorchvisionClassifier("squeezenet1_1", 3, "weights.pth")
    assert torch.equal(model.net[1].features[0].weight, state["features.0.weight"])
    torch.save(remove_keys("features.0.")(state), "weights.pth")
    with pytest.raises(ValueError, match=r"features\.0\.weight"):
        TorchvisionClassifier("squeezenet1_1", 1000, "weights.pth")


@pytest.mark.parametrize("filename", ["model.safetensors", "config.json"])
def test_a_truncated_file_is_reported(filename):
    path = Path(save_tiny_text_model("tiny"), filename)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(OSError, match=r"backbone \./tiny is corrupt"):
        load_backbone("./tiny")


@pytest.mark.parametrize("error", [httpx.RemoteProtocolError("peer closed connection"), httpx.ReadTimeout("")])
def test_an_interrupted_download_is_reported(error, monkeypatch):
    def download(*_, **__):
        raise error

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(UnavailableBackboneError, match=r"cannot be downloaded: (peer closed|ReadTimeout)"):
        load_backbone("publisher/model")


def test_an_interrupted_torchvision_download_is_reported(monkeypatch):
    def download(*_, **__):
        raise IncompleteRead(b"")

    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", download)
    with pytest.raises(OSError, match="DEFAULT of squeezenet1_1 cannot be downloaded"):
        TorchvisionClassifier("squeezenet1_1", 3, "DEFAULT")


def test_an_optional_file_is_absent_only_after_a_404_response(monkeypatch, tmp_path):
    error = OSError("no connection")

    def download(*_, **__):
        raise error

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.is_offline_mode", lambda: False)
    files = ModelFiles(tmp_path, "publisher/model")
    with pytest.raises(OSError, match="no connection"):
        files.read_json("modules.json")
    error.response = httpx.Response(404)
    assert files.read_json("modules.json") is None
