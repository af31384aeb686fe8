"""Pretrained models for the tests: small real ones from the hub, and tiny randomly initialized ones."""

import json
import string
from pathlib import Path

import pytest
import torch

TEXT_MODEL, IMAGE_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "timm/resnet18.a1_in1k"
TINY_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}


def require_hub_model(name):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(name, "config.json")
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")
    return name


def save_tiny_image_model(directory, kind="Dinov2"):
    import transformers

    vision = TINY_SIZES | {"image_size": 32, "patch_size": 8}
    settings = {
        "ResNet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
        "CLIP": {"vision_config": vision, "text_config": TINY_SIZES},
    }.get(kind, vision)
    torch.manual_seed(0)
    transformers.AutoModel.from_config(getattr(transformers, f"{kind}Config")(**settings)).save_pretrained(directory)
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32}, image_mean=[0.4, 0.5, 0.6])
    processor.save_pretrained(directory)
    return f"./{directory}"


def save_tiny_text_model(directory, model=None, **tokenizer_arguments):
    """Save `model`, or a random BERT, with a tokenizer whose vocabulary is the English alphabet."""
    import transformers

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ":", *string.ascii_lowercase]
    tokens += [f"##{letter}" for letter in string.ascii_lowercase]
    torch.manual_seed(0)
    model = model or transformers.BertModel(transformers.BertConfig(vocab_size=len(tokens), **TINY_SIZES))
    model.save_pretrained(directory)
    vocabulary = {token: index for index, token in enumerate(tokens)}
    transformers.BertTokenizer(vocabulary, **tokenizer_arguments).save_pretrained(directory)
    return f"./{directory}"


def write_sentence_config(directory, pooling, transformer=None, model=None):
    """Write the files that sentence-transformers saves beside a transformers model."""
    modules = [
        {"path": "", "type": "sentence_transformers.models.Transformer"},
        {"path": "pooling", "type": "sentence_transformers.models.Pooling"},
    ]
    contents = {"modules.json": modules, "pooling/config.json": pooling}
    contents |= {"sentence_bert_config.json": transformer, "config_sentence_transformers.json": model}
    Path(directory, "pooling").mkdir(exist_ok=True)
    for filename, content in contents.items():
        if content is not None:
            Path(directory, filename).write_text(json.dumps(content))
