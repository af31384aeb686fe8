"""Image backbones agree with each library's own processor and model."""

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

from lightning_ensemble import UnsupportedSetupError
from lightning_ensemble.models import PretrainedClassifier, TorchvisionClassifier
from lightning_ensemble.models.backbones.base import read_feature_version
from lightning_ensemble.models.backbones.loading import load_backbone
from tests.models.hub import TINY_SIZES, save_tiny_image_model

SIZE = {"height": 32, "width": 32}
VISION_SIZES = TINY_SIZES | {"image_size": 32, "patch_size": 8}
# For each model class prefix: its configuration, and its processor's class prefix and arguments.
FAMILIES = {
    "MobileViT": (
        {"image_size": 32, "hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7, "initializer_range": 0.3},
        "MobileViT",
        {"size": {"shortest_edge": 32}, "crop_size": SIZE},
    ),
    "EfficientNet": (
        {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128, "initializer_range": 0.4},
        "EfficientNet",
        {"size": SIZE, "image_mean": [0.485, 0.456, 0.406], "image_std": [0.478, 0.473, 0.474], "include_top": True},
    ),
    "SiglipVision": (VISION_SIZES, "Siglip", {"size": SIZE}),
    "ViTMAE": (VISION_SIZES, "ViT", {"size": SIZE}),
}


def save_family(family):
    config, processor_prefix, processor_arguments = FAMILIES[family]
    torch.manual_seed(0)
    net = transformers.AutoModel.from_config(getattr(transformers, f"{family}Config")(**config))
    for module in net.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.reset_parameters()
    processor = getattr(transformers, f"{processor_prefix}ImageProcessor")(**processor_arguments)
    net.save_pretrained(family)
    processor.save_pretrained(family)
    return net.eval(), processor


def make_images():
    pixels = np.random.default_rng(0).integers(0, [256, 128, 64], (2, 32, 32, 3)).astype("uint8")
    return [Image.fromarray(image) for image in pixels], torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255


@pytest.mark.parametrize("family", FAMILIES)
def test_features_match_the_models_own_processor_and_pooling(family, tmp_path):
    (net, processor), (images, inputs) = save_family(family), make_images()
    net.config.mask_ratio = 0.0
    output = net(**processor(images, return_tensors="pt"))
    states = output.last_hidden_state
    expected = torch.cat([states[:, 0], states[:, 1:].mean(1)], 1) if family == "ViTMAE" else output.pooler_output
    backbone, tolerance = load_backbone(f"./{family}"), 1e-4 * expected.abs().max().item()
    torch.testing.assert_close(backbone(inputs), expected, atol=tolerance, rtol=0)
    assert not torch.allclose(backbone(inputs.flip(1)), expected, atol=tolerance, rtol=0)
    backbone.save(tmp_path / "saved")
    reloaded = load_backbone("./saved", feature_version=read_feature_version(tmp_path / "saved"))
    assert torch.equal(reloaded(inputs), backbone(inputs))


def test_a_version_1_checkpoint_restores_its_preprocessing():
    (net, _), (_, inputs) = save_family("MobileViT"), make_images()
    version_1 = PretrainedClassifier("./MobileViT", 2, feature_version=1)
    # Release 0.2 gave MobileViT RGB values from -1 to 1.
    torch.testing.assert_close(version_1.backbone(inputs), net(2 * inputs - 1).pooler_output)
    torch.save(version_1.state_dict(), "version_1.pt")
    model = PretrainedClassifier("./MobileViT", 2).eval()
    model.load_state_dict(torch.load("version_1.pt"))
    assert torch.equal(model(inputs), version_1.eval()(inputs))
    assert model.state_dict()._metadata["backbone"]["version"] == 1


def test_a_version_1_checkpoint_is_rejected_after_other_features_were_cached():
    save_family("MobileViT")
    model = PretrainedClassifier("./MobileViT", 2)
    model.backbone.embed_batches([make_images()[1]])
    with pytest.raises(UnsupportedSetupError, match="`feature_version=1`"):
        model.load_state_dict(PretrainedClassifier("./MobileViT", 2, feature_version=1).state_dict())


def test_a_model_that_takes_patches_is_rejected():
    config = transformers.Siglip2VisionConfig(**TINY_SIZES, num_patches=16, patch_size=8)
    transformers.Siglip2VisionModel(config).save_pretrained("naflex")
    transformers.Siglip2ImageProcessor(patch_size=8, max_num_patches=16).save_pretrained("naflex")
    with pytest.raises(UnsupportedSetupError, match="fixed-resolution"):
        load_backbone("./naflex")


def test_random_features_are_rejected(monkeypatch):
    monkeypatch.setattr(torch.nn.Dropout, "forward", lambda _, inputs: F.dropout(inputs))
    with pytest.raises(UnsupportedSetupError, match="different features for the same input"):
        load_backbone(save_tiny_image_model("tiny", "ViT"))


def test_timms_min_input_size_is_respected():
    net = timm.create_model("test_resnet", pretrained_cfg_overlay={"min_input_size": (3, 128, 128)})
    timm.models.save_for_hf(net, "tiny", safe_serialization=True)
    assert load_backbone("./tiny", image_size=32).settings.size == 128
    assert load_backbone("./tiny", image_size=32, feature_version=1).settings.size == 96
    with pytest.raises(ValueError, match="at least 128"):
        load_backbone("./tiny", side=64)


def test_timms_hf_hub_id_names_the_repository(monkeypatch, tmp_path):
    net, requests = timm.create_model("test_resnet.r160_in1k"), []
    timm.models.save_for_hf(net, "commit", safe_serialization=True)
    registered_config = timm.models._registry._model_pretrained_cfgs["test_resnet.r160_in1k"]
    monkeypatch.setattr(registered_config, "hf_hub_id", "publisher/other-name")

    def download(repository, filename, revision):
        requests.append((repository, filename))
        return tmp_path / "commit" / filename

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    backbone = load_backbone("test_resnet.r160_in1k")
    assert requests == [("publisher/other-name", "model.safetensors")] and backbone.revision == "commit"
    assert torch.equal(backbone.net.layer1[0].conv1.weight, net.layer1[0].conv1.weight)
    monkeypatch.setattr(registered_config, "hf_hub_id", None)
    with pytest.raises(UnsupportedSetupError, match="no weights of test_resnet"):
        load_backbone("test_resnet.r160_in1k")


@pytest.mark.parametrize(
    ("name", "size", "expected_size"),
    [("alexnet", 32, 63), ("alexnet", 80, 80), ("vit_b_32", 32, 224), ("vit_b_32", 256, 224), ("swin_t", 32, 32)],
)
def test_torchvision_networks_get_a_size_that_they_accept(name, size, expected_size):
    # The meta device checks shapes without allocating or initializing weights.
    with torch.device("meta"):
        model, images = TorchvisionClassifier(name, 3), torch.empty(2, 3, size, size)
        assert model.net[0](images).shape[2:] == (expected_size, expected_size)
        assert model(images).shape == (2, 3) and model.net[1].training
