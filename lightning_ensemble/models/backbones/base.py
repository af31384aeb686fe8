"""The base class of backbones, and the versioning of their features."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from lightning_ensemble.features.store import FeatureStore
from lightning_ensemble.models.backbones.files import summarize_error
from lightning_ensemble.utilities.errors import UnsupportedSetupError

Modality = Literal["images", "text"]

# Identifies the rules that derive preprocessing and pooling from a model's files. Releases up to 0.2 used version 1,
# and heads that were trained on its features still need it.
FEATURE_VERSION = 2
_FEATURE_VERSION_FILE = "feature_version.json"


def read_feature_version(directory: Path) -> int:
    """Return the feature version of the backbone that was saved in `directory`. Releases up to 0.2 recorded none."""
    path = directory / _FEATURE_VERSION_FILE
    return json.loads(path.read_text("utf-8")) if path.is_file() else 1


@contextmanager
def translate_forward_errors(net: nn.Module) -> Iterator[None]:
    """Raise `UnsupportedSetupError` if `net` fails on an example input."""
    try:
        yield
    except (AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise UnsupportedSetupError(
            f"{type(net).__name__} is unsupported as a backbone: it fails on an example image or text with "
            f"{type(error).__name__}: {summarize_error(error)}. Choose another model."
        ) from error


@dataclass(frozen=True)
class BackboneOptions:
    """The arguments of `load_backbone` that determine the features."""

    name: str
    is_frozen: bool
    image_size: int | None
    side: int | None
    max_length: int | None
    feature_version: int


class Backbone(nn.Module):
    """Maps a batch of inputs to `(batch, width)` features with the pretrained `net`.

    A subclass reads its `settings`, which are the preprocessing and pooling, and passes them to `_init_settings`.
    """

    modality: ClassVar[Modality]
    settings: Any

    def __init__(self, net: Any, is_frozen: bool) -> None:
        super().__init__()
        self.net = net
        self.is_frozen = is_frozen
        self.revision: str | None = None
        self.width = 0

    def _init_settings(self, settings: Any, version_1_settings: Any) -> None:
        # The earliest feature version that gives these features. PyTorch stores `_version` in every state dict.
        self._version = 1 if settings == version_1_settings else FEATURE_VERSION
        self._version_1_settings = version_1_settings
        self._apply_settings(settings)

    def _apply_settings(self, settings: Any) -> None:
        raise NotImplementedError

    def make_example(self) -> Tensor:
        """Return an example batch with one input."""
        raise NotImplementedError

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *arguments: Any) -> None:
        # A state dict that was copied into a plain `dict` has no metadata.
        saved_version = metadata.get("version", self._version)
        if saved_version == 1 != self._version and self._version_1_settings is not None:
            self._apply_settings(self._version_1_settings)
            with torch.no_grad():
                features = self(self.make_example().to(next(self.parameters()).device))
            if features.shape[1] == self.width:
                self._version = 1
        if saved_version != self._version:
            raise UnsupportedSetupError(
                "The checkpoint was trained with other preprocessing or pooling than this backbone has. Create the "
                f"model with `feature_version={saved_version}` and the checkpoint's other arguments, or train it again."
            )
        super()._load_from_state_dict(state, prefix, metadata, *arguments)

    def _save_pretrained(self, directory: Path) -> None:
        raise NotImplementedError

    def save(self, directory: Path) -> None:
        """Save the backbone to `directory` in its library's format, which later releases of that library can read."""
        directory.mkdir(parents=True, exist_ok=True)
        (directory / _FEATURE_VERSION_FILE).write_text(json.dumps(self._version), "utf-8")
        self._save_pretrained(directory)

    def prepare(self, inputs: Tensor | Sequence[str]) -> Tensor:
        """Convert a loader's `inputs` to the tensor that `forward` takes."""
        raise NotImplementedError

    def infer_output_dim(self) -> None:
        """Run once to set `width`, and freeze the parameters that get no gradient, which would stall DDP."""
        with torch.inference_mode(False), torch.set_grad_enabled(not self.is_frozen):
            features = self.eval()(self.make_example())
            if not self.is_frozen:
                features.sum().backward()
        for weight in self.parameters():
            weight.requires_grad_(weight.grad is not None)
        self.zero_grad()
        self.width = features.shape[1]
        self.train()

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self.is_frozen)

    @torch.no_grad()
    def embed_batches(self, batches: Iterable[Tensor | Sequence[str]]) -> Tensor:
        """Return the `(samples, width)` features of `batches` on the CPU, memory-mapped if they are large."""
        # Cached features would be stale if a checkpoint later changed the settings.
        self._version_1_settings = None
        store = FeatureStore()
        device = next(self.parameters()).device
        for inputs in batches:
            store.append(self(self.prepare(inputs).to(device)).float())
        return store.to_tensor()
