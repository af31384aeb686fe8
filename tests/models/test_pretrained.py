import json
from pathlib import Path

import pytest
import timm
import torch
import transformers
from torch.utils.data import DataLoader, TensorDataset

from lightning_ensemble import BoundarySetCallback, UnsupportedSetupError
from lightning_ensemble.models import FeatureClassifier, PretrainedClassifier
from lightning_ensemble.models.backbones.loading import load_backbone
from tests.helpers import make_fast_filters, make_trainer
from tests.models.hub import IMAGE_MODEL, TEXT_MODEL, require_hub_model, save_tiny_image_model

TOPICS = [
    ["my card was charged twice", "please refund this invoice", "the bill is too high"],
    ["the parcel has not arrived", "where is my delivery", "the courier lost my package"],
]
TICKETS = [(f"{TOPICS[index % 2][index % 3]} {'again ' * (index % 4)}{index}", index % 2) for index in range(60)]


def test_timm_backbone_matches_timm_features():
    backbone, images = load_backbone(require_hub_model(IMAGE_MODEL)), torch.rand(2, 3, 224, 224)
    net = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    normalize = timm.data.create_transform(**timm.data.resolve_model_data_config(net)).transforms[-1]
    torch.testing.assert_close(backbone.train()(images), net(normalize(images)))
    assert len(backbone.revision) == 40


@pytest.mark.parametrize("kind", ["Dinov2", "ViT", "ResNet", "CLIP"])
def test_local_backbone_matches_its_model_and_trainable_weights_get_gradients(kind):
    directory, images = save_tiny_image_model("tiny", kind), torch.rand(2, 3, 32, 32)
    net = transformers.AutoModel.from_pretrained(directory)
    pixels = transformers.AutoImageProcessor.from_pretrained(directory)(images, do_rescale=False, return_tensors="pt")
    states = getattr(net, "vision_model", net)(**pixels).last_hidden_state
    expected = states.mean((2, 3)) if kind == "ResNet" else states[:, 0]
    torch.testing.assert_close(load_backbone(directory)(images)[:, :16], expected, atol=1e-4, rtol=1e-4)
    model = PretrainedClassifier(directory, 3, frozen=False)
    model(torch.rand(2, 1, 50, 40)).square().sum().backward()
    assert all(weight.grad is not None for weight in model.parameters() if weight.requires_grad)


def test_text_features_are_independent_of_the_batch():
    backbone = load_backbone(require_hub_model(TEXT_MODEL))
    unpadded, padded = (
        backbone.embed_batches([texts])[0] for texts in (["a short one"], ["a short one", "word " * 999])
    )
    tokens = transformers.AutoTokenizer.from_pretrained(TEXT_MODEL)("a short one", return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(TEXT_MODEL)(**tokens).last_hidden_state[0].mean(0)
    torch.testing.assert_close(unpadded, padded, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(unpadded[-384:], expected, atol=1e-4, rtol=1e-4)


def test_frozen_backbone_runs_once_and_the_predictor_accepts_texts():
    model, batch_sizes = PretrainedClassifier(require_hub_model(TEXT_MODEL), 2), []
    model.backbone.register_forward_hook(lambda _, __, features: batch_sizes.append(len(features)))
    train, val = (model.cached(DataLoader(split, 8, shuffle=True), False) for split in (TICKETS[:40], TICKETS[40:]))
    filters, boundary = make_fast_filters(), BoundarySetCallback()
    make_trainer(filters, boundary, max_epochs=3).fit(model, train, val)
    assert sum(batch_sizes) == 60 and boundary.samples.label.tolist() == [0, 1] * 20
    probabilities = filters.predictor(model)(["I want my money back", "no box came"])
    assert probabilities.argmax(1).tolist() == [0, 1]


@pytest.mark.slow
def test_fine_tuning_on_texts_with_both_callbacks():
    # Two of the six pretrained layers suffice to separate the topics.
    transformers.AutoModel.from_pretrained(require_hub_model(TEXT_MODEL), num_hidden_layers=2).save_pretrained(
        "shallow"
    )
    transformers.AutoTokenizer.from_pretrained(TEXT_MODEL).save_pretrained("shallow")
    model, filters = PretrainedClassifier("./shallow", 2, frozen=False, lr=0.01), make_fast_filters()
    before = model.backbone.net.embeddings.LayerNorm.weight.clone()
    loaders = DataLoader(TICKETS[:40], 10), DataLoader(TICKETS[40:], 10)
    make_trainer(filters, BoundarySetCallback(), max_epochs=1).fit(model, *loaders)
    assert not torch.equal(before, model.backbone.net.embeddings.LayerNorm.weight)
    assert filters.predictor(model)([text for text, _ in TICKETS[:4]]).argmax(1).tolist() == [0, 1, 0, 1]


def test_weights_file_needs_no_download(monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    state = timm.create_model("resnet10t").state_dict()
    torch.save(state, "weights.pth")
    backbone = load_backbone("resnet10t.c3_in1k", weights="weights.pth")
    assert torch.equal(backbone.net.conv1[0].weight, state["conv1.0.weight"])
    with pytest.raises(ValueError, match="does not hold the weights of"):
        load_backbone("resnet18.a1_in1k", weights="weights.pth")


def test_remote_code_in_a_model_directory_is_not_run():
    directory = Path(save_tiny_image_model("tiny"))
    (directory / "own.py").write_text("open('ran', 'w')")
    settings = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    (directory / "config.json").write_text(json.dumps(settings))
    with pytest.raises(ValueError, match="requires remote code"):
        load_backbone("./tiny")
    assert not Path("ran").exists()


def test_invalid_names_and_inputs_raise():
    with pytest.raises(OSError, match="not a model directory"):
        load_backbone("./absent")
    with pytest.raises(ValueError, match="publisher in front"):
        load_backbone("dinov2-small")
    with pytest.raises(ValueError, match=r"`side` to be 32 for .* but got 64"):
        load_backbone(save_tiny_image_model("fixed", "ViT"), side=64)
    normalized = DataLoader(TensorDataset(torch.randn(4, 3, 32, 32), torch.arange(4)), 2)
    with pytest.raises(UnsupportedSetupError, match="Leave out any `Normalize`"):
        PretrainedClassifier("./fixed", 4).cached(normalized)


def test_head_standardizes_with_running_statistics():
    standardize, features = FeatureClassifier(5, 2).net[0], torch.randn(101, 5) * 7 + 3
    for batch in features.split(20):
        standardize(batch)
    expected = (features - features.mean(0)) / features.std(0, correction=0)
    torch.testing.assert_close(standardize.eval()(features), expected, atol=5e-3, rtol=0)
