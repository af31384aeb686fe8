"""Selection of inner layers in each architecture, and pooling that excludes the padding."""

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader

from lightning_ensemble import UnsupportedSetupError
from lightning_ensemble.adapters.factory import AdapterOptions, create_adapter
from lightning_ensemble.adapters.pooling import MAX_FEATURES, LayerSpec
from lightning_ensemble.adapters.runtime import Runtime
from lightning_ensemble.data.sequential import make_sequential_loader
from lightning_ensemble.features.layer_search import find_layers
from tests.helpers import has_hooks, make_loader


def select_layers(model, data, names=None):
    """Return the selected layers, and a function from the model's arguments to their features."""
    runtime, sequential_loader = Runtime(model.eval(), False), make_sequential_loader(data)
    adapter = create_adapter(runtime, model, sequential_loader, AdapterOptions())
    layers = find_layers(runtime, adapter, sequential_loader, names)
    assert not has_hooks(model)

    @torch.no_grad()
    def compute_features(*inputs):
        captured = adapter.with_layers(layers).capture_output(lambda: model(*inputs), None).layers
        return [captured[layer.name] for layer in layers]

    return layers, compute_features


@pytest.mark.parametrize(
    ("name", "sizes", "expected"),
    [
        ("resnet18", {}, {"layer1": 64 * 16, "layer2": 128 * 16, "layer3": 256 * 16}),
        ("test_convnext", {}, {"stages.1": 32 * 16, "stages.2.blocks.1": 48 * 16, "stages.2": 48 * 16}),
        ("test_vit", {"img_size": 64}, {"blocks.1": 64 * 2, "blocks.2": 64 * 2, "blocks.4": 64 * 2}),
        (
            "swin_tiny_patch4_window7_224",
            {"img_size": 64, "depths": (2, 2), "embed_dim": 12, "window_size": 4},
            {"layers.0.blocks.0": 12 * 16, "layers.1.downsample": 24 * 16, "layers.1.blocks.0": 24 * 16},
        ),
    ],
)
def test_layers_are_selected_in_image_models(name, sizes, expected):
    model, images = timm.create_model(name, num_classes=3, **sizes), torch.randn(4, 3, 64, 64)
    layers, compute_features = select_layers(model, make_loader(images, torch.arange(4) % 3))
    widths = {layer.name: features.shape[1] for layer, features in zip(layers, compute_features(images), strict=True)}
    assert widths == expected
    assert {layer.kind for layer in layers} == {"sequence" if "vit" in name else "map"}
    assert {layer.channel_dim for layer in layers} == {2 if "vit" in name else 3 if "swin" in name else 1}


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.shared, self.head = nn.Conv2d(1, 2, 1), nn.Conv2d(2, 2, 1), nn.Linear(2, 3)

    def forward(self, images):
        return self.head(self.shared(self.shared(F.relu(self.first(images)))).mean((2, 3)))


def test_preactivation_is_rectified_and_shared_layer_is_skipped():
    model, images = Functional(), torch.randn(8, 1, 8, 8)
    data = make_loader(images, torch.arange(8) % 3)
    layers, compute_features = select_layers(model, data)
    assert [layer.name for layer in layers] == ["first"]
    torch.testing.assert_close(compute_features(images)[0], F.avg_pool2d(model.first(images).relu(), 2).flatten(1))
    with pytest.raises(UnsupportedSetupError, match="'shared' is called 2 times"):
        select_layers(model, data, ["shared"])
    with pytest.raises(UnsupportedSetupError, match="closest are"):
        select_layers(model, data, ["frist"])


class Text(nn.Module):
    """Each subclass ignores padding by another method. The padding ID is 1, and its embedding is not zero."""

    def __init__(self, body):
        super().__init__()
        self.embedding, self.body, self.head = nn.Embedding(20, 6), body, nn.Linear(6, 3)


class Packed(Text):
    def forward(self, ids):
        packed = pack_padded_sequence(self.embedding(ids), (ids != 1).sum(1), batch_first=True, enforce_sorted=False)
        return self.head(self.body(packed)[1][0][-1])


class TimeFirst(Text):
    def forward(self, ids):
        states, _ = self.body(self.embedding(ids.T))
        return self.head(states[(ids != 1).sum(1) - 1, torch.arange(len(ids))])


class WithAttention(Text):
    def forward(self, ids):
        return self.head(self.body(self.embedding(ids), src_key_padding_mask=ids == 1)[:, 0])


class Pretrained(Text):
    def forward(self, ids):
        return self.head(self.body(ids, (ids != 1).long()).last_hidden_state[:, 0])


def make_bert():
    sizes = {"hidden_size": 6, "intermediate_size": 8, "num_hidden_layers": 4, "num_attention_heads": 2}
    return transformers.BertModel(transformers.BertConfig(vocab_size=20, **sizes), add_pooling_layer=False)


TEXT_MODELS = {
    "packed": lambda: Packed(nn.LSTM(6, 6, batch_first=True)),
    "time first": lambda: TimeFirst(nn.GRU(6, 6)),
    "attention": lambda: WithAttention(nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), 4)),
    "bert": lambda: Pretrained(make_bert()),
}


def collate_padded(rows):
    return pad_sequence([ids for ids, _ in rows], True, 1), torch.tensor([label for _, label in rows])


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_pooling_excludes_padding(name):
    rows = [(torch.randint(2, 20, (length,)), length % 3) for length in (3, 5, 2, 4, 9, 7, 3, 6)]
    layers, compute_features = select_layers(TEXT_MODELS[name](), DataLoader(rows, 8, collate_fn=collate_padded))
    assert len(layers) >= 2 and "embedding" in layers[0].name
    unpadded = [torch.cat(features) for features in zip(*(compute_features(ids[None]) for ids, _ in rows), strict=True)]
    torch.testing.assert_close(
        compute_features(F.pad(collate_padded(rows)[0], (0, 5), value=1)), unpadded, atol=1e-5, rtol=1e-4
    )


class Signal(nn.Module):
    """A model whose arguments do not identify the padding."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(2, 6), nn.Tanh()), nn.Linear(6, 3)

    def forward(self, signals):
        return self.head((self.body(signals) * (signals[..., :1] != 1)).sum(1))


def test_layer_with_undetectable_padding_is_skipped():
    data = DataLoader(
        [(torch.randn(length, 2), length % 3) for length in (3, 5, 2, 4, 19)], 8, collate_fn=collate_padded
    )
    assert select_layers(Signal(), data)[0] == ()
    with pytest.raises(UnsupportedSetupError, match="depends on the rest of its batch"):
        select_layers(Signal(), data, ["body"])


@pytest.mark.parametrize("kind", ["flat", "map", "sequence"])
def test_pooled_feature_count_is_bounded(kind):
    assert LayerSpec("", kind).pool_output(torch.randn(2, 3 * MAX_FEATURES + 1, 2)).shape[1] <= MAX_FEATURES
