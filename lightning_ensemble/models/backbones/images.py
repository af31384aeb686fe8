"""Image backbones. Their preprocessing is reduced to plain values, which any exported graph can apply."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_ensemble.models.backbones.base import Backbone, BackboneOptions, translate_forward_errors
from lightning_ensemble.utilities.errors import UnsupportedSetupError, import_optional

# A variable-resolution network gets small images at twice their size, but at no less than this fraction of its native
# size, which has a third of the cost.
_MIN_SIZE_FRACTION = 9 / 16
# The total stride of a typical convolutional network.
_DEFAULT_STRIDE = 32
_BICUBIC = 3
_RGB = (0, 1, 2)
# Black and the primaries determine an affine map of the channels. The last color verifies it.
_PROBE_COLORS = ((0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255), (60, 130, 210))
_CLASS_TOKEN_NAMES = ("cls_token", "class_token", "class_embedding")


class ImageSettings(NamedTuple):
    """The preprocessing and pooling of an image backbone."""

    # The normalization of each channel, after reordering.
    mean: Sequence[float]
    std: Sequence[float]
    # The height and width of the input.
    size: int
    is_bicubic: bool
    # Input sizes must be multiples of this. None for a fixed-resolution network.
    stride: int | None
    min_size: int = 1
    # The index in RGB of each channel that the network takes.
    channel_order: tuple[int, ...] = _RGB
    # Whether the network returns tokens but no class token, so that its own pooling gives the features.
    uses_pooler: bool = False

    def select_size(self, options: BackboneOptions) -> Self:
        """Replace the network's native `size` with the one that `options` call for."""
        if options.side:
            return self._replace(size=options.side)
        if self.stride is None or options.image_size is None:
            return self
        target = max(min(2 * options.image_size, self.size), _MIN_SIZE_FRACTION * self.size, options.image_size)
        stride_count = max(round(target / self.stride), math.ceil(self.min_size / self.stride))
        return self._replace(size=self.stride * stride_count)

    def is_equivalent(self, other: Self) -> bool:
        """Return whether both settings give the same features, up to rounding errors."""
        first, second = (torch.tensor([entry.mean, entry.std], dtype=torch.float64) for entry in (self, other))
        return (
            first.shape == second.shape
            and torch.allclose(first, second, atol=1e-5)
            and (self.size, self.channel_order, self.uses_pooler)
            == (other.size, other.channel_order, other.uses_pooler)
        )


class ImageBackbone(Backbone):
    """Takes `(batch, channels, height, width)` images of any size, with values from 0 to 1."""

    modality = "images"
    settings: ImageSettings
    mean: Tensor
    spread: Tensor

    def __init__(self, net: Any, options: BackboneOptions, native: ImageSettings, version_1: ImageSettings) -> None:
        super().__init__(net, options.is_frozen)
        settings, version_1 = native.select_size(options), version_1.select_size(options)
        if options.feature_version > 1:
            detail = f"for {options.name}, but got {settings.size}"
            if native.stride is None and settings.size != native.size:
                raise ValueError(f"Expected `side` to be {native.size} {detail}. Omit `side`.")
            if settings.size < native.min_size:
                raise ValueError(f"Expected `side` to be at least {native.min_size} {detail}.")
        if options.feature_version == 1 or settings.is_equivalent(version_1):
            settings = version_1
        self._init_settings(settings, version_1)

    def _apply_settings(self, settings: ImageSettings) -> None:
        self.settings = settings
        device = next(self.parameters()).device
        for name, values in (("mean", settings.mean), ("spread", settings.std)):
            self.register_buffer(name, torch.tensor(values, device=device)[:, None, None], persistent=False)

    def make_example(self) -> Tensor:
        return torch.zeros(1, 3, self.settings.size, self.settings.size)

    def prepare(self, inputs: Tensor | Sequence[str]) -> Tensor:
        if not isinstance(inputs, Tensor) or inputs.ndim != 4 or inputs.min() < 0 or inputs.max() > 1:
            raise UnsupportedSetupError(
                "Expected a (batch, channels, height, width) tensor of images from 0 to 1, as `ToTensor` gives them. "
                "Leave out any `Normalize`, since the backbone does that itself."
            )
        return inputs

    def _preprocess_images(self, images: Tensor) -> Tensor:
        size = self.settings.size
        if images.shape[2:] != (size, size):
            mode = "bicubic" if self.settings.is_bicubic else "bilinear"
            images = F.interpolate(images, size, mode=mode, antialias=max(images.shape[2:]) > size)
        if self.settings.channel_order != _RGB:
            images = images.expand(-1, 3, -1, -1)[:, list(self.settings.channel_order)]
        return (images - self.mean) / self.spread


class TimmBackbone(ImageBackbone):
    """A timm model that was created with `num_classes=0`."""

    def __init__(self, net: Any, options: BackboneOptions) -> None:
        config = net.pretrained_cfg
        patch_projection = getattr(getattr(net, "patch_embed", None), "proj", None)
        patch_stride = max(getattr(patch_projection, "stride", (_DEFAULT_STRIDE,)))
        stride = patch_stride if _DEFAULT_STRIDE % patch_stride else _DEFAULT_STRIDE
        native = ImageSettings(
            config["mean"],
            config["std"],
            size=config["input_size"][-1],
            is_bicubic=config.get("interpolation") == "bicubic",
            stride=None if config.get("fixed_input_size") else stride,
            min_size=max((config.get("min_input_size") or (1, 1))[-2:]),
        )
        super().__init__(net, options, native, native._replace(stride=native.stride and _DEFAULT_STRIDE, min_size=1))

    def forward(self, images: Tensor) -> Tensor:
        return self.net(self._preprocess_images(images))

    def _save_pretrained(self, directory: Path) -> None:
        import_optional("timm.models", "recipes").save_for_hf(self.net, str(directory), safe_serialization=True)


def _get_image_tower(net: Any) -> Any:
    return getattr(net, "vision_model", net)


def _get_vision_config(net: Any) -> Any:
    return getattr(net.config, "vision_config", net.config)


def _read_processor_settings(net: Any, processor: Any) -> ImageSettings:
    """Return the settings of feature version 1, which reads a few keys of a transformers image `processor`."""
    vision_config = _get_vision_config(net)
    stride: int | None = _DEFAULT_STRIDE
    if hasattr(vision_config, "patch_size"):
        # Most transformers have position embeddings for one size only.
        stride = vision_config.patch_size if vision_config.model_type.startswith("dinov") else None
    config = processor.to_dict()
    sizes = config.get("crop_size" if config.get("do_center_crop") else "size") or {}
    is_normalized = config.get("do_normalize", True)
    # The fallbacks are for models that version 1 could not load.
    return ImageSettings(
        mean=(is_normalized and config.get("image_mean")) or [0.0] * 3,
        std=(is_normalized and config.get("image_std")) or [1.0] * 3,
        size=sizes.get("height") or sizes.get("shortest_edge") or 0,
        is_bicubic=config.get("resample") == _BICUBIC,
        stride=stride,
    )


def _process_probe_images(net: Any, processor: Any) -> Tensor:
    """Return the processor's `(colors, 3, height, width)` output for an image in each of `_PROBE_COLORS`."""
    # This size is the result only if the processor does not resize.
    size = getattr(_get_vision_config(net), "image_size", None)
    size = size if isinstance(size, int) else 224
    images = [import_optional("PIL.Image", "recipes").new("RGB", (size, size), color) for color in _PROBE_COLORS]
    pixels = processor(images, return_tensors="pt").get("pixel_values")
    if not isinstance(pixels, Tensor) or pixels.shape[:-2] != (len(images), 3):
        shape = tuple(pixels.shape) if isinstance(pixels, Tensor) else None
        raise UnsupportedSetupError(
            f"Expected {type(processor).__name__} to return `pixel_values` of shape ({len(images)}, 3, height, width), "
            f"but got {shape}. A model that takes patches or tiles is unsupported. Choose a fixed-resolution model."
        )
    return pixels


@torch.no_grad()
def _needs_pooler(tower: Any, pixels: Tensor) -> bool:
    if any(token_name in name for name, _ in tower.named_parameters() for token_name in _CLASS_TOKEN_NAMES):
        return False
    with translate_forward_errors(tower):
        return tower(pixels).last_hidden_state.ndim == 3


def _measure_processor_settings(net: Any, processor: Any, declared: ImageSettings) -> ImageSettings:
    """Correct the size, channel order and normalization in `declared` by the actual output of `processor`."""
    pixels = _process_probe_images(net, processor)
    height, width = pixels.shape[2:]
    outputs = pixels[:, :, height // 2, width // 2].double()
    responses = outputs[1:4] - outputs[0]
    channel_order = responses.abs().argmax(0)
    std = 1 / responses[channel_order, torch.arange(3)]
    mean = -outputs[0] * std
    expected = (torch.tensor(_PROBE_COLORS)[:, channel_order] / 255 - mean) / std
    if not torch.allclose(expected, outputs, rtol=1e-4, atol=1e-4):
        raise UnsupportedSetupError(
            f"{type(processor).__name__} is unsupported, because it does more than reorder, scale and shift the "
            "channels. Choose another model."
        )
    return declared._replace(
        mean=mean.tolist(),
        std=std.tolist(),
        size=height,
        channel_order=tuple(channel_order.tolist()),
        uses_pooler=_needs_pooler(_get_image_tower(net), pixels[:1]),
    )


class TransformersImageBackbone(ImageBackbone):
    """A Hugging Face model and its image processor. For a vision-language model, only the image tower is used."""

    def __init__(self, net: Any, processor: Any, options: BackboneOptions) -> None:
        native = version_1 = _read_processor_settings(net, processor)
        if options.feature_version > 1:
            native = _measure_processor_settings(net, processor, version_1)
        super().__init__(net, options, native, version_1)
        self.processor = processor
        # A masked autoencoder drops and shuffles patches at random, in evaluation mode too.
        self.is_masked_autoencoder = net.config.model_type == "vit_mae"
        if self.is_masked_autoencoder:
            net.config.mask_ratio = 0.0

    def forward(self, images: Tensor) -> Tensor:
        arguments = {}
        if self.is_masked_autoencoder:
            patch_indices = torch.arange((self.settings.size // self.net.config.patch_size) ** 2, device=images.device)
            arguments["noise"] = patch_indices.float().expand(images.shape[0], -1)
        output = _get_image_tower(self.net)(self._preprocess_images(images), **arguments)
        states = output.last_hidden_state
        if states.ndim == 4:
            return states.mean((2, 3))
        if not self.settings.uses_pooler:
            return torch.cat([states[:, 0], states[:, 1:].mean(1)], 1)
        pooled = getattr(output, "pooler_output", None)
        return states.mean(1) if pooled is None else pooled.flatten(1)

    def _save_pretrained(self, directory: Path) -> None:
        self.net.save_pretrained(directory)
        self.processor.save_pretrained(directory)
