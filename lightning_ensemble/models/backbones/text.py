"""Text backbones, which follow a model's sentence-transformers files, and detection of texts they cannot encode."""

import json
from collections.abc import Callable, Sequence
from copy import deepcopy
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_ensemble.models.backbones.base import Backbone, BackboneOptions
from lightning_ensemble.models.backbones.files import ModelFiles
from lightning_ensemble.utilities.errors import UnsupportedSetupError, emit_warning, import_optional

MULTILINGUAL_BACKBONE = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

# The cost of attention is quadratic in the length, and the start of a text usually determines its class.
_DEFAULT_MAX_LENGTH = 256
# Some sentence models declare 8,192 tokens or more, at which a batch does not fit in memory.
_MAX_DEFAULT_LENGTH = 512
# The relative depths of the concatenated inner layers. The token embeddings complement the later layers.
_INNER_LAYER_DEPTHS = (0, 1 / 3, 2 / 3)
# A text is unencodable if more than this fraction of its letters become the unknown token.
_MAX_UNKNOWN_LETTER_FRACTION = 0.2
# A dataset is rejected if more than this fraction of its texts are unencodable.
_MAX_UNENCODABLE_TEXT_FRACTION = 0.05
_INSPECTED_CHARACTER_COUNT = 300
_TOKENIZER_BATCH_SIZE = 1024

_MODULES_FILE = "modules.json"
_POOLING_FILE = "1_Pooling/config.json"
_TRANSFORMER_FILE = "sentence_bert_config.json"
_MODEL_FILE = "config_sentence_transformers.json"
_SAVED_MODULES = [
    {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"},
    {"idx": 1, "name": "1", "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
]
# Older releases save a flag for each mode, and concatenate the modes in this order.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


def _average_tokens(states: Tensor, weights: Tensor) -> Tensor:
    return (states * (weights / weights.sum(1, keepdim=True).clamp_min(1))[:, :, None]).sum(1)


def _get_positions(mask: Tensor) -> Tensor:
    """Return each token's position from 1, or 0 where `mask` is False."""
    return mask * torch.arange(1, mask.shape[1] + 1, device=mask.device)


def _select_last_token(states: Tensor, mask: Tensor) -> Tensor:
    positions = _get_positions(mask)
    return _average_tokens(states, mask & (positions == positions.amax(1, keepdim=True)))


def _max_pool_tokens(states: Tensor, mask: Tensor) -> Tensor:
    maximum = states.masked_fill(~mask[:, :, None], -torch.inf).amax(1)
    return maximum.masked_fill(mask.sum(1, keepdim=True) == 0, 0)


# Each maps `(batch, length, width)` states and a boolean `(batch, length)` mask to `(batch, width)`.
_POOLING_FUNCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, _: states[:, 0],
    "max": _max_pool_tokens,
    "mean": _average_tokens,
    "mean_sqrt_len_tokens": lambda states, mask: _average_tokens(states, mask) * mask.sum(1, keepdim=True).sqrt(),
    "weightedmean": lambda states, mask: _average_tokens(states, _get_positions(mask)),
    "lasttoken": _select_last_token,
}


class TextSettings(NamedTuple):
    """The preprocessing and pooling of a text backbone."""

    max_length: int
    # Keys of `_POOLING_FUNCTIONS`. Their results on the last layer are concatenated.
    pooling_modes: tuple[str, ...] = ("mean",)
    # Prepended to every text.
    prompt: str = ""
    # The number of leading tokens that the pooling excludes, as part of the prompt.
    unpooled_token_count: int = 0
    # The number of special tokens in every text that have the padding token's id.
    special_padding_count: int = 0
    is_lowercased: bool = False


def _read_sentence_files(files: ModelFiles) -> dict[str, Any]:
    """Return the content of each sentence-transformers file, or nothing if the model has no pooling module."""
    for module in files.read_json(_MODULES_FILE) or ():
        if module["type"].endswith(".Pooling"):
            pooling = json.loads(files.fetch_file(f"{module['path']}/config.json").read_text("utf-8"))
            optional_files = {name: files.read_json(name) or {} for name in (_TRANSFORMER_FILE, _MODEL_FILE)}
            return {_MODULES_FILE: _SAVED_MODULES, _POOLING_FILE: pooling, **optional_files}
    return {}


def _parse_pooling_modes(pooling: dict[str, Any]) -> tuple[str, ...]:
    flagged_modes = [mode for flag, mode in _POOLING_FLAGS.items() if pooling.get(flag)]
    modes = pooling.get("pooling_mode") or flagged_modes or "mean"
    modes = (modes,) if isinstance(modes, str) else tuple(modes)
    if unknown_modes := set(modes) - _POOLING_FUNCTIONS.keys():
        raise UnsupportedSetupError(
            f"Expected the model's pooling mode to be one of {list(_POOLING_FUNCTIONS)}, "
            f"but got {min(unknown_modes)!r}."
        )
    return modes


def _parse_settings(sentence_files: dict[str, Any], tokenizer: Any, limit: int, max_length: int | None) -> TextSettings:
    """Return the settings of a model that supports `limit` tokens, with `max_length` as an override."""
    if max_length is not None and not 2 < max_length <= limit:
        raise ValueError(f"Expected `max_length` to be from 3 to this model's {limit}, but got {max_length}.")
    pooling = sentence_files.get(_POOLING_FILE, {})
    transformer = sentence_files.get(_TRANSFORMER_FILE, {})
    model = sentence_files.get(_MODEL_FILE, {})
    default_length = (transformer.get("max_seq_length") or limit) if pooling else _DEFAULT_MAX_LENGTH
    is_lowercased = bool(transformer.get("do_lower_case"))
    # A prompt for classification takes precedence over the default prompt.
    prompts = model.get("prompts") or {}
    prompt_names = (name for name in prompts if name.lower() == "classification")
    prompt = prompts.get(next(prompt_names, model.get("default_prompt_name"))) or ""
    unpooled_token_count = 0
    if prompt and not pooling.get("include_prompt", True):
        prompt_ids = tokenizer(prompt.lower() if is_lowercased else prompt).input_ids
        unpooled_token_count = len(prompt_ids) - (prompt_ids[-1] in tokenizer.all_special_ids)
    max_length = max_length or min(default_length, limit, _MAX_DEFAULT_LENGTH)
    padding_count = tokenizer("").input_ids.count(tokenizer.pad_token_id)
    modes = _parse_pooling_modes(pooling)
    return TextSettings(max_length, modes, prompt, unpooled_token_count, padding_count, is_lowercased)


class TextBackbone(Backbone):
    """Takes `(batch, length)` token ids from `prepare`, and pools its layers over the non-padding tokens.

    A frozen backbone concatenates four layers, and a trainable one uses only the last. Of an encoder-decoder model,
    only the encoder runs.
    """

    modality = "text"
    settings: TextSettings

    def __init__(self, net: Any, tokenizer: Any, files: ModelFiles, options: BackboneOptions) -> None:
        super().__init__(net, options.is_frozen)
        # If the tokenizer's files are missing, transformers creates one with only special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_tokens):
            raise FileNotFoundError(f"{options.name} has no tokenizer. Save that into the same directory.")
        # A causal language model has no padding token.
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.padding_side = "right"
        self.source_tokenizer = tokenizer
        self.pad_token_id: int = tokenizer.pad_token_id

        # A model with relative positions, such as XLNet, may declare -1.
        position_count = getattr(net.config, "max_position_embeddings", None) or -1
        limit = min(tokenizer.model_max_length, position_count if position_count > 0 else 2**20)
        settings = version_1 = TextSettings(options.max_length or min(limit, _DEFAULT_MAX_LENGTH))
        self.sentence_files: dict[str, Any] = {}
        if options.feature_version > 1:
            self.sentence_files = _read_sentence_files(files)
            settings = _parse_settings(self.sentence_files, tokenizer, limit, options.max_length)
        self._init_settings(settings, version_1)

    def _apply_settings(self, settings: TextSettings) -> None:
        self.settings = settings
        self.tokenizer = self.source_tokenizer
        if self.settings.is_lowercased:
            self.tokenizer = deepcopy(self.source_tokenizer)
            normalizers = import_optional("tokenizers.normalizers", "recipes")
            backend = self.tokenizer.backend_tokenizer
            existing_steps = [] if backend.normalizer is None else [backend.normalizer]
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *existing_steps])

    def make_example(self) -> Tensor:
        return self.prepare(["A short example."])

    def prepare(self, inputs: Tensor | Sequence[str]) -> Tensor:
        if isinstance(inputs, Tensor) and not inputs.is_floating_point():
            return inputs
        if isinstance(inputs, str) or not all(isinstance(text, str) for text in inputs):
            raise UnsupportedSetupError(f"Expected a batch to be a list of texts, but got {type(inputs).__name__}.")
        # An empty text may have no tokens at all.
        texts = [f"{self.settings.prompt}{text}" or " " for text in inputs]
        encoded = self.tokenizer(texts, padding=True, truncation=True, max_length=self.settings.max_length)
        return torch.tensor(encoded.input_ids)

    def forward(self, tokens: Tensor) -> Tensor:
        is_token = tokens != self.pad_token_id
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        if self.settings.special_padding_count:
            is_token = is_token | (positions < is_token.sum(1, keepdim=True) + self.settings.special_padding_count)
        encoder = self.net.get_encoder() if self.net.config.is_encoder_decoder else self.net
        # XLNet subtracts the mask from 1.0, which the ONNX exporter cannot convert for integers.
        mask = is_token.to(self.net.dtype if self.net.config.model_type == "xlnet" else torch.long)
        output = encoder(input_ids=tokens, attention_mask=mask, output_hidden_states=self.is_frozen)
        is_pooled = is_token & (positions >= self.settings.unpooled_token_count)
        features = []
        if self.is_frozen:
            # The model's own pooling is trained for the last layer only: the first layer's class token is constant.
            states = output.hidden_states
            inner_layers = [states[round(depth * (len(states) - 1))] for depth in _INNER_LAYER_DEPTHS]
            features += [_average_tokens(layer, is_pooled) for layer in inner_layers]
        for mode in self.settings.pooling_modes:
            features.append(_POOLING_FUNCTIONS[mode](output.last_hidden_state, is_pooled))
        return torch.cat(features, 1)

    def serialize_tokenizer(self) -> str:
        """Return JSON with which the `tokenizers` library reproduces `prepare`, for texts that include the prompt."""
        # The library keeps the padding and the truncation of its last call.
        self.make_example()
        return self.tokenizer.backend_tokenizer.to_str()

    def _save_pretrained(self, directory: Path) -> None:
        self.net.save_pretrained(directory)
        self.source_tokenizer.save_pretrained(directory)
        for name, content in self.sentence_files.items():
            (directory / name).parent.mkdir(exist_ok=True)
            (directory / name).write_text(json.dumps(content, indent=2), "utf-8")


def _measure_unknown_fraction(text: str, token_ids: list[int], offsets: Any, unknown_id: int) -> float:
    """Count letters, since one unknown token can replace a whole phrase. Without `offsets` or letters, count tokens."""
    letter_count = sum(map(str.isalpha, text))
    if offsets is None or not letter_count:
        return token_ids.count(unknown_id) / len(token_ids)
    spans = (span for token_id, span in zip(token_ids, offsets, strict=True) if token_id == unknown_id)
    return sum(sum(map(str.isalpha, text[start:end])) for start, end in spans) / letter_count


def find_unencodable_texts(tokenizer: Any, texts: Sequence[str]) -> list[str]:
    """Return the `texts` that `tokenizer` largely replaces with the unknown token."""
    if (unknown_id := tokenizer.unk_token_id) is None:
        return []
    unencodable_texts = []
    for batch in batched(texts, _TOKENIZER_BATCH_SIZE):
        prefixes = [text[:_INSPECTED_CHARACTER_COUNT] for text in batch]
        encoded = tokenizer(prefixes, add_special_tokens=False, return_offsets_mapping=tokenizer.is_fast, verbose=False)
        all_offsets = encoded.get("offset_mapping") or [None] * len(batch)
        for text, prefix, token_ids, offsets in zip(batch, prefixes, encoded.input_ids, all_offsets, strict=True):
            if unknown_id in token_ids and (
                _measure_unknown_fraction(prefix, token_ids, offsets, unknown_id) > _MAX_UNKNOWN_LETTER_FRACTION
            ):
                unencodable_texts.append(text)
    return unencodable_texts


def report_unencodable_texts(unencodable_texts: Sequence[str], text_count: int, name: str, option: str) -> None:
    """Raise if the backbone `name` cannot encode many of a dataset's `text_count` texts, and warn if few.

    `option` is the syntax that selects a backbone, with `{}` for its name.
    """
    if not unencodable_texts:
        return
    advice = f"Use a multilingual backbone, such as `{option.format(MULTILINGUAL_BACKBONE)}`."
    if name == MULTILINGUAL_BACKBONE:
        advice = f"Use a backbone that covers their script, with `{option.format('NAME')}`."
    message = (
        f"The tokenizer of {name} cannot encode {len(unencodable_texts):,} of {text_count:,} texts, such as "
        f"{unencodable_texts[0][:40]!r}. They become unknown tokens, so distinct texts get the same features. {advice}"
    )
    if len(unencodable_texts) > _MAX_UNENCODABLE_TEXT_FRACTION * text_count:
        raise UnsupportedSetupError(message)
    emit_warning(message)
