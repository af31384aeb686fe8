"""Text backbones follow the sentence-transformers files, and detect texts that they cannot encode."""

import pytest
import torch
import transformers
from torch.utils.data import DataLoader

from lightning_ensemble import UnsupportedSetupError
from lightning_ensemble.cli import backbones
from lightning_ensemble.cli.audit import load_feature_extractor
from lightning_ensemble.data.sources import Text
from lightning_ensemble.models import PretrainedClassifier
from lightning_ensemble.models.backbones.base import read_feature_version
from lightning_ensemble.models.backbones.loading import DEFAULT_BACKBONES, load_backbone
from lightning_ensemble.utilities.errors import LightningEnsembleWarning
from tests.models.hub import save_tiny_text_model, write_sentence_config

TEXTS = ["a cat", "a much longer text than the first one"]
REFERENCE_POOLING = {
    "cls": lambda states: states[0],
    "max": lambda states: states.amax(0),
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states: (
        sum(rank * state for rank, state in enumerate(states, 1)) / sum(range(len(states) + 1))
    ),
    "lasttoken": lambda states: states[-1],
}


def compute_states(directory, text, net=None, **tokenizer_arguments):
    """Return the last layer for one unpadded text, from transformers alone."""
    tokens = transformers.AutoTokenizer.from_pretrained(directory)(text, return_tensors="pt", **tokenizer_arguments)
    return (net or transformers.AutoModel.from_pretrained(directory)).eval()(tokens.input_ids).last_hidden_state[0]


def assert_last_layer_matches(backbone, expected_rows):
    expected = torch.stack(expected_rows)
    torch.testing.assert_close(backbone.embed_batches([TEXTS])[:, -expected.shape[1] :], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("pad_token", ["[PAD]", "[SEP]"])
def test_every_pooling_mode_ignores_padding(pad_token):
    directory = save_tiny_text_model("tiny", pad_token=pad_token)
    write_sentence_config(directory, {"pooling_mode": list(REFERENCE_POOLING)})
    all_states = [compute_states(directory, text) for text in TEXTS]
    expected = [torch.cat([pool(states) for pool in REFERENCE_POOLING.values()]) for states in all_states]
    assert_last_layer_matches(load_backbone(directory), expected)


def test_pooling_prompt_and_length_are_read_and_saved(tmp_path):
    directory = save_tiny_text_model("tiny", do_lower_case=False)
    write_sentence_config(
        directory,
        {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True, "include_prompt": False},
        {"max_seq_length": 12, "do_lower_case": True},
        {"prompts": {"query": "Ask: ", "document": ""}, "default_prompt_name": "query"},
    )
    all_states = [compute_states(directory, f"ask: {text}", truncation=True, max_length=12) for text in TEXTS]
    expected = [torch.cat([states[0], states[5:].mean(0)]) for states in all_states]
    backbone = load_backbone(directory)
    backbone.save(tmp_path / "saved")
    assert_last_layer_matches(backbone, expected)
    assert_last_layer_matches(
        load_backbone("./saved", feature_version=read_feature_version(tmp_path / "saved")), expected
    )
    version_1_features = [compute_states(directory, text).mean(0) for text in TEXTS]
    assert_last_layer_matches(load_backbone(directory, feature_version=1), version_1_features)
    # Two pooling modes widen the features, so a version 1 head does not fit.
    with pytest.raises(UnsupportedSetupError, match="`feature_version=1`"):
        backbone.load_state_dict(load_backbone(directory, feature_version=1).state_dict())


def test_a_version_1_checkpoint_restores_its_text_settings():
    directory = save_tiny_text_model("tiny", do_lower_case=False)
    write_sentence_config(directory, {"pooling_mode_cls_token": True}, {"do_lower_case": True})
    backbone = load_backbone(directory)
    backbone.load_state_dict(load_backbone(directory, feature_version=1).state_dict())
    assert_last_layer_matches(backbone, [compute_states(directory, text).mean(0) for text in TEXTS])


@pytest.mark.parametrize("family", ["XLNet", "T5Encoder"])
def test_xlnet_and_a_saved_t5_encoder_give_their_own_features(family):
    torch.manual_seed(0)
    if family == "XLNet":
        net = transformers.XLNetModel(
            transformers.XLNetConfig(vocab_size=64, d_model=16, n_layer=2, n_head=2, d_inner=8)
        )
    else:
        net = transformers.T5EncoderModel(
            transformers.T5Config(vocab_size=64, d_model=16, d_kv=4, d_ff=8, num_layers=2)
        )
    directory = save_tiny_text_model("tiny", net)
    assert_last_layer_matches(
        load_backbone(directory), [compute_states(directory, text, net).mean(0) for text in TEXTS]
    )


def make_text_data(thai_count):
    texts = [f"order code ขอบคุณมาก{chr(0x0E01 + index)}" for index in range(thai_count)]
    texts += [f"plain text 🙂 {'a' * (index % 50)} {'b' * (index // 50)}" for index in range(200 - thai_count)]
    with open("texts.csv", "w", encoding="utf-8") as file:
        file.writelines(["message,label\n", *(f"{text},{'ab'[index % 2]}\n" for index, text in enumerate(texts))])
    data = Text("texts.csv", "message")
    data.setup("fit")
    return data


def test_unencodable_texts_are_rejected_in_an_audit_a_run_and_python():
    directory, data = save_tiny_text_model("tiny"), make_text_data(thai_count=20)
    with pytest.raises(UnsupportedSetupError, match=r"20 of 200 texts.*`--backbone sentence-.*multilingual"):
        load_feature_extractor(data, directory)
    section = {"_target_": "lightning_ensemble.models.PretrainedClassifier", "name": directory}
    with pytest.raises(UnsupportedSetupError, match=r"`model\.name=sentence-.*multilingual"):
        backbones.resolve_backbone(section, data)
    with pytest.raises(UnsupportedSetupError, match="1 of 2 texts"):
        PretrainedClassifier(directory, 2).cached(DataLoader([("ขอบคุณ", 0), ("thanks", 1)], 2), show_progress=False)
    with pytest.warns(LightningEnsembleWarning, match="2 of 200 texts"):
        load_feature_extractor(make_text_data(thai_count=2), directory)


@pytest.mark.parametrize(("thai_count", "expected_name"), [(0, "./english"), (3, "./multilingual")])
def test_the_default_backbone_depends_on_the_language(thai_count, expected_name, monkeypatch):
    monkeypatch.setitem(DEFAULT_BACKBONES, "text", save_tiny_text_model("english"))
    monkeypatch.setattr(backbones, "MULTILINGUAL_BACKBONE", "./multilingual")
    transformers.ByT5Tokenizer().save_pretrained("multilingual")
    net = transformers.AutoModel.from_pretrained("english")
    net.resize_token_embeddings(384, mean_resizing=False)
    net.save_pretrained("multilingual")
    section = {"_target_": "lightning_ensemble.models.PretrainedClassifier", "name": "auto", "frozen": False}
    model_section, backbone = backbones.resolve_backbone(section, make_text_data(thai_count))
    assert model_section["name"] == backbone.get_metadata()["arguments"]["name"] == expected_name
