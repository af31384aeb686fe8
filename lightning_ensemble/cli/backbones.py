"""Selects and loads the pretrained backbone of a run, caches its features, and finds near-duplicate images."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_ensemble.auditing.duplicates import find_duplicates
from lightning_ensemble.cli.building import import_target_class
from lightning_ensemble.cli.config import Config
from lightning_ensemble.cli.console import print_message
from lightning_ensemble.data.sources.images.datamodule import Images
from lightning_ensemble.data.sources.images.decoding import scale_pixels
from lightning_ensemble.data.sources.in_memory import InMemoryData
from lightning_ensemble.data.sources.summary import format_count
from lightning_ensemble.features.store import FeatureStore
from lightning_ensemble.functional.feature_space import FeatureSpace
from lightning_ensemble.models.backbones.base import Backbone, Modality
from lightning_ensemble.models.backbones.files import UnavailableBackboneError, is_local
from lightning_ensemble.models.backbones.loading import DEFAULT_BACKBONES, get_repository, load_backbone
from lightning_ensemble.models.backbones.text import (
    MULTILINGUAL_BACKBONE,
    TextBackbone,
    find_unencodable_texts,
    report_unencodable_texts,
)
from lightning_ensemble.models.pretrained import PretrainedClassifier
from lightning_ensemble.serialization import formats
from lightning_ensemble.utilities.distributed import Shard
from lightning_ensemble.utilities.errors import UnsupportedSetupError, import_optional
from lightning_ensemble.utilities.lightning_compat import AnyDataModule
from lightning_ensemble.utilities.text import make_progress_bar

AUTO = "auto"
# Without a backbone, an image's features are its pixels at this size.
THUMBNAIL_SIZE = 16

# `AUTO` selects the multilingual backbone if the English one cannot encode more than this fraction of the texts.
_MAX_UNENCODABLE_FRACTION = 0.01
_LOADING_KEYS = ("name", "frozen", "weights", "revision", "image_size", "side", "max_length", "feature_version")
_TRAINING_KEYS = ("num_classes", "lr", "weight_decay", "schedule", "multi_label", "tag_shares", "class_weight")
_SAMPLES_PER_BATCH = {"images": 16, "text": 64}
# Texts are sorted by length within a window.
_BATCHES_PER_WINDOW = {"images": 1, "text": 32}
_DUPLICATE_SEARCH_BATCH_SIZE = 32
_DUPLICATES_KIND = "near duplicates"
_OFFLINE_ALTERNATIVES = {
    "images": (
        "`model.name=./DIRECTORY` for a local model, `model.name=TIMM_NAME model.weights=FILE` for a weights file, "
        "or `model.name=resnet18` to train from scratch"
    ),
    "text": "`model.name=./DIRECTORY` for a local Hugging Face model",
}


def get_modality(data: AnyDataModule) -> Modality | None:
    """Return the modality of `data`, or None for a table or a user-defined DataModule."""
    kind = data.preprocessing()["kind"] if isinstance(data, InMemoryData) else None
    return kind if kind in ("images", "text") else None


def select_backbone(
    arguments: Config, data: AnyDataModule, name_option: str, offline_alternatives: str
) -> tuple[Backbone, str]:
    """Call `load_backbone` with `arguments`, check that it can encode `data`, and return the backbone and its name.

    The name `AUTO` selects a default by modality and language. Error messages quote `offline_alternatives`, and
    `name_option`, which is the syntax that selects a backbone, with `{}` for its name.
    """
    modality = get_modality(data)
    is_auto = arguments["name"] == AUTO
    name = DEFAULT_BACKBONES[modality or "text"] if is_auto else str(arguments["name"])
    if not is_local(name) and arguments.get("weights") in (None, "DEFAULT"):
        source = get_repository(name)
        print_message(f"The backbone is {source}, which is downloaded from Hugging Face unless it is on this machine.")
    try:
        backbone = load_backbone(**{**arguments, "name": name})
    except UnavailableBackboneError as error:
        raise UnavailableBackboneError(name, error.cause, f"use {offline_alternatives}") from error
    if modality not in (None, backbone.modality):
        raise UnsupportedSetupError(f"The backbone {name} is for {backbone.modality}, and this data is {modality}.")
    if not (isinstance(backbone, TextBackbone) and isinstance(data, InMemoryData) and modality == "text"):
        return backbone, name
    texts = list(data.inputs[torch.arange(data.inputs.shape[0])])
    unencodable_texts = find_unencodable_texts(backbone.tokenizer, texts)
    # A revision or a weights file belongs to the English model.
    can_switch = is_auto and not arguments.get("revision") and not arguments.get("weights")
    if can_switch and len(unencodable_texts) > _MAX_UNENCODABLE_FRACTION * len(texts):
        print_message(
            f"Its tokenizer cannot encode {len(unencodable_texts):,} of {len(texts):,} texts, so it is replaced."
        )
        return select_backbone({**arguments, "name": MULTILINGUAL_BACKBONE}, data, name_option, offline_alternatives)
    report_unencodable_texts(unencodable_texts, len(texts), name, name_option)
    return backbone, name


def _select_keys(section: Config, keys: tuple[str, ...]) -> Config:
    return {key: section[key] for key in keys if section.get(key) is not None}


def _is_torchvision(name: str) -> bool:
    # Checking `isidentifier` first avoids the slow torchvision import for hub names and paths.
    return (
        name != AUTO and name.isidentifier() and name in import_optional("torchvision.models", "recipes").list_models()
    )


def has_frozen_backbone(section: Config) -> bool:
    """Return whether the model `section` trains only a head on a pretrained backbone, without loading it."""
    if import_target_class(section, "model") is not PretrainedClassifier or section.get("frozen") is False:
        return False
    return not _is_torchvision(str(section.get("name")))


@dataclass
class RunBackbone:
    """A backbone with its `load_backbone` arguments. If `is_cached`, it runs before training, outside the model."""

    module: Backbone
    arguments: Config
    is_cached: bool

    def get_metadata(self) -> Config:
        """Return the metadata that `model.pt` stores for the backbone."""
        return {"arguments": self.arguments, "revision": self.module.revision, "is_cached": self.is_cached}

    def _extract_features(self, data: InMemoryData, show_progress: bool) -> Tensor:
        store = FeatureStore()
        batch_size = _SAMPLES_PER_BATCH[self.module.modality]
        windows = torch.arange(data.inputs.shape[0]).split(_BATCHES_PER_WINDOW[self.module.modality] * batch_size)
        for indices in make_progress_bar(windows, "Extracting features", enabled=show_progress):
            order = torch.arange(len(indices))
            if self.module.modality == "text":
                # Batching texts of similar length minimizes padding.
                order = torch.tensor(list(map(len, data.inputs[indices]))).argsort(stable=True)
            batches = (scale_pixels(data.inputs[batch]) for batch in indices[order].split(batch_size))
            store.append(self.module.embed_batches(batches)[order.argsort()])
        return store.to_tensor()

    def attach_to_data(self, data: AnyDataModule, cache_path: Path, device: torch.device, show_progress: bool) -> None:
        """Make `data` yield tokens or features. Features are saved at `cache_path`, for other ranks and resuming."""
        if not isinstance(data, InMemoryData):
            return
        if not self.is_cached:
            if self.module.modality == "text":
                data.encode_with(self.module.prepare)
            return
        if not cache_path.exists():
            self.module.to(device)
            formats.save({"features": self._extract_features(data, show_progress)}, cache_path)
            self.module.cpu()
        data.give_features(torch.load(cache_path, weights_only=True, mmap=True)["features"])


def resolve_backbone(section: Config, data: AnyDataModule) -> tuple[Config, RunBackbone | None]:
    """Return the section of the model to train, and the pretrained backbone if `section` specifies one."""
    if import_target_class(section, "model") is not PretrainedClassifier:
        return dict(section), None
    if section.get("name") is None:
        raise ValueError("PretrainedClassifier requires `model.name=...`.")
    if _is_torchvision(str(section["name"])):
        if section.get("frozen"):
            raise ValueError(
                f"A torchvision model cannot be frozen. For timm's, set `model.name=timm/{section['name']}.TAG`, such "
                "as timm/resnet18.a1_in1k."
            )
        arguments = _select_keys(section, ("name", "weights", *_TRAINING_KEYS))
        return {"_target_": "lightning_ensemble.models.TorchvisionClassifier"} | arguments, None
    arguments = _select_keys(section, _LOADING_KEYS)
    modality = get_modality(data)
    module, name = select_backbone(arguments, data, "model.name={}", _OFFLINE_ALTERNATIVES[modality or "images"])
    arguments["name"] = name
    if not module.is_frozen or modality is None:
        return {**section, "name": name, "frozen": module.is_frozen}, RunBackbone(module, arguments, is_cached=False)
    head = {"_target_": "lightning_ensemble.models.FeatureClassifier", "in_features": module.width}
    return head | _select_keys(section, _TRAINING_KEYS), RunBackbone(module, arguments, is_cached=True)


def _iterate_image_batches(data: Images) -> Iterator[Tensor]:
    for indices in torch.arange(data.inputs.shape[0]).split(_DUPLICATE_SEARCH_BATCH_SIZE):
        yield scale_pixels(data.inputs[indices])


def _compute_image_features(data: Images, backbone: RunBackbone | None, device: torch.device) -> Iterator[Tensor]:
    """Yield `(samples, width)` thumbnails, and then any backbone's features, which also match shifted copies."""
    thumbnails = [F.adaptive_avg_pool2d(images, THUMBNAIL_SIZE) for images in _iterate_image_batches(data)]
    yield torch.cat(thumbnails).flatten(1)
    if backbone is not None and backbone.is_cached:
        yield torch.as_tensor(data.train.inputs)
    elif backbone is not None:
        yield backbone.module.eval().to(device).embed_batches(_iterate_image_batches(data))
        backbone.module.cpu()


def group_near_duplicates(data: Images, backbone: RunBackbone | None, device: torch.device, cache_path: Path) -> None:
    """Split `data` again, with near duplicates in the same split. A frozen `backbone` must be attached to `data`.

    The groups are saved at `cache_path`, so that other ranks and a resumed run get the same splits.
    """
    if not cache_path.exists():
        groups = []
        for features in _compute_image_features(data, backbone, device):
            space = FeatureSpace.from_splits([Shard.from_tensor(features)], use_sqrt=False)
            groups.append(find_duplicates(space.features, len(space.features)).group)
        formats.save(formats.add_format_header(_DUPLICATES_KIND, {"groups": groups}), cache_path)
    previous_splits, inputs = data.parts, data.train.inputs
    for group in formats.load(_DUPLICATES_KIND, cache_path)["groups"]:
        data.split_with_duplicates((group + 1).numpy().astype(np.uint64))
    if isinstance(inputs, Tensor):
        data.give_features(inputs)
    if moved_count := int((data.parts != previous_splits).sum()):
        heading = f"Moved {format_count(moved_count, 'image')} to keep near duplicates in one split:"
        print_message(heading, *data.summary.format_class_counts())
