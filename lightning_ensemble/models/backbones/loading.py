"""Loading of a backbone from a name, a directory or a file, with no unpickling and no remote code."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_ensemble.models.backbones.base import (
    FEATURE_VERSION,
    Backbone,
    BackboneOptions,
    translate_forward_errors,
)
from lightning_ensemble.models.backbones.files import (
    CONFIG_FILE,
    WEIGHTS_FILE,
    ModelFiles,
    describe_missing_keys,
    is_local,
    load_matching_weights,
    read_weights,
    translate_file_errors,
)
from lightning_ensemble.models.backbones.images import TimmBackbone, TransformersImageBackbone
from lightning_ensemble.models.backbones.text import TextBackbone
from lightning_ensemble.utilities.errors import UnsupportedSetupError, import_optional

# Both have the Apache 2.0 license and about 90 MB. Their features need no fine-tuning for common tasks.
DEFAULT_BACKBONES = {"images": "facebook/dinov2-small", "text": "sentence-transformers/all-MiniLM-L6-v2"}


def _find_timm_config(name: str) -> Any:
    """Return the `PretrainedCfg` that timm registers for `name`, or None if `name` is another hub repository."""
    if "/" in name and not name.startswith("timm/"):
        return None
    timm, model_name = import_optional("timm", "recipes"), name.removeprefix("timm/")
    try:
        config = timm.get_pretrained_cfg(model_name) if timm.is_model(model_name) else None
    except RuntimeError:
        config = None
    if config is None and "/" not in name:
        raise ValueError(
            f"{name!r} is not a directory, nor a model of timm or torchvision. A Hugging Face model's name has its "
            "publisher in front, as facebook/dinov2-small does."
        )
    return config


def get_repository(name: str) -> str:
    """Return the hub repository of a model that is not local."""
    if (config := _find_timm_config(name)) is None:
        return name
    if not config.hf_hub_id:
        raise UnsupportedSetupError(
            f"timm has no weights of {name} on Hugging Face. Choose another model, or give a file as `weights`."
        )
    return str(config.hf_hub_id).partition("@")[0]


def _create_timm_net(name: str, weights_path: Path | None = None) -> Any:
    """Build the network. timm converts the keys in `weights_path`, which must be the file that it publishes."""
    overlay = None if weights_path is None else {"file": str(weights_path), "custom_load": False}
    return import_optional("timm", "recipes").create_model(
        name.removeprefix("timm/"), pretrained=weights_path is not None, pretrained_cfg_overlay=overlay, num_classes=0
    )


@contextmanager
def _silence_load_report() -> Iterator[None]:
    """Hide transformers' table of unused and missing weights. `load_backbone` reports those that matter."""
    logging = import_optional("transformers.utils.logging", "recipes")
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def _load_transformers_backbone(
    files: ModelFiles, config: dict[str, Any], revision: str | None, options: BackboneOptions
) -> tuple[Backbone, list[str]]:
    transformers = import_optional("transformers", "recipes")
    hub_arguments = {"revision": revision, "trust_remote_code": False}
    source = files.repository or str(files.directory)
    if "auto_map" in config and config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise UnsupportedSetupError(f"{options.name} requires remote code, which is never run. Choose another model.")
    # `AutoModel` would add a decoder to a T5 encoder that was saved alone.
    is_saved_encoder = config.get("is_encoder_decoder") is False and any(
        architecture.endswith("T5EncoderModel") for architecture in config.get("architectures") or ()
    )
    auto_class = transformers.AutoModelForTextEncoding if is_saved_encoder else transformers.AutoModel
    backbone: Backbone
    with _silence_load_report():
        net, report = auto_class.from_pretrained(
            source,
            use_safetensors=True,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **hub_arguments,
        )
        if net.main_input_name == "pixel_values" or hasattr(net, "vision_model"):
            processor = transformers.AutoImageProcessor.from_pretrained(source, **hub_arguments)
            backbone = TransformersImageBackbone(net, processor, options)
        elif net.main_input_name == "input_ids":
            tokenizer = transformers.AutoTokenizer.from_pretrained(source, **hub_arguments)
            backbone = TextBackbone(net, tokenizer, files, options)
        else:
            raise UnsupportedSetupError(f"{source} takes `{net.main_input_name}`, and neither images nor text.")
    return backbone, sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])])


def _load_published_backbone(
    revision: str | None, options: BackboneOptions, mismatch_message: str
) -> tuple[Backbone, list[str]]:
    """Return the backbone with the weights in its repository or directory, and the keys that those lack."""
    name = options.name
    backbone: Backbone
    missing_keys: list[str] = []
    timm_config = None if is_local(name) else _find_timm_config(name)
    if timm_config and timm_config.hf_hub_id != f"timm/{timm_config.architecture}.{timm_config.tag}":
        # The repository describes another model with the same weights. It has a safetensors copy of timm's pickle.
        stem = Path(timm_config.hf_hub_filename or WEIGHTS_FILE).stem.replace("pytorch_model", "model")
        filename = f"{stem}.safetensors"
        pinned_revision = str(timm_config.hf_hub_id).partition("@")[2]
        files = ModelFiles.from_hub(get_repository(name), revision or pinned_revision or None, filename)
        backbone = TimmBackbone(_create_timm_net(name, files.directory / filename), options)
    else:
        files = ModelFiles.from_path(name) if is_local(name) else ModelFiles.from_hub(get_repository(name), revision)
        config = files.read_json(CONFIG_FILE)
        if "architecture" in config:
            weights_path = files.fetch_file(WEIGHTS_FILE)
            backbone = TimmBackbone(_create_timm_net(f"local-dir:{files.directory}"), options)
            missing_keys = load_matching_weights(backbone.net, read_weights(weights_path), mismatch_message)
        else:
            backbone, missing_keys = _load_transformers_backbone(files, config, revision, options)
    backbone.revision = files.commit
    return backbone, missing_keys


@torch.no_grad()
def _compute_example_features(backbone: Backbone) -> Tensor:
    with translate_forward_errors(backbone.net):
        return backbone.eval()(backbone.make_example())


@torch.no_grad()
def _depends_on_keys(backbone: Backbone, keys: Sequence[str]) -> bool:
    """Return whether NaN in the parameters and buffers named by `keys` propagates to the features."""
    state = backbone.net.state_dict()
    tensors = [state[key] for key in keys if key in state and state[key].is_floating_point()]
    original_values = [tensor.clone() for tensor in tensors]
    for tensor in tensors:
        tensor.fill_(torch.nan)
    is_dependent = bool(_compute_example_features(backbone).isnan().any())
    for tensor, original_value in zip(tensors, original_values, strict=True):
        tensor.copy_(original_value)
    return is_dependent


def _validate_features(backbone: Backbone, name: str) -> None:
    """Raise if `backbone` cannot run, or if its features are non-finite or random in evaluation mode."""
    features = _compute_example_features(backbone)
    if not features.isfinite().all():
        raise UnsupportedSetupError(f"{name} returns NaN or infinite features. Check its weights.")
    if not torch.allclose(features, _compute_example_features(backbone), rtol=1e-4, atol=1e-4):
        raise UnsupportedSetupError(
            f"{name} is unsupported as a backbone: {type(backbone.net).__name__} returns different features for the "
            "same input in evaluation mode. Choose another model."
        )


def load_backbone(
    name: str,
    frozen: bool = True,
    weights: str | None = None,
    revision: str | None = None,
    image_size: int | None = None,
    side: int | None = None,
    max_length: int | None = None,
    feature_version: int = FEATURE_VERSION,
) -> Backbone:
    """Load and validate a pretrained backbone. The arguments are those of `PretrainedClassifier`."""
    if feature_version not in range(1, FEATURE_VERSION + 1):
        raise ValueError(f"Expected `feature_version` to be from 1 to {FEATURE_VERSION}, but got {feature_version!r}.")
    options = BackboneOptions(name, frozen, image_size, side, max_length, feature_version)
    state = None if weights in (None, "DEFAULT") else read_weights(Path(str(weights)).expanduser())
    mismatch_message = f"The weights of {name} do not match its {CONFIG_FILE}."
    backbone: Backbone
    if state is not None and not is_local(name) and _find_timm_config(name) is not None:
        # timm defines the architecture itself, so no download is needed.
        backbone = TimmBackbone(_create_timm_net(name), options)
    else:
        with translate_file_errors(name):
            backbone, missing_keys = _load_published_backbone(revision, options, mismatch_message)
    if state is not None:
        mismatch_message = f"{weights} does not hold the weights of {name}. Set `name` to its network."
        missing_keys = load_matching_weights(backbone.net, state, mismatch_message)
    if missing_keys and _depends_on_keys(backbone, missing_keys):
        raise UnsupportedSetupError(f"{mismatch_message} {describe_missing_keys(missing_keys)}")
    # Version 1 is for heads that are already trained, which must keep loading.
    if feature_version > 1:
        _validate_features(backbone, name)
    backbone.infer_output_dim()
    return backbone
