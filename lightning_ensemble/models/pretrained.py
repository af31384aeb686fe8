"""Classifiers on pretrained timm, Hugging Face and torchvision networks."""

from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_ensemble.data.sources.in_memory import Samples, collate_samples
from lightning_ensemble.models.backbones.base import FEATURE_VERSION
from lightning_ensemble.models.backbones.files import describe_missing_keys, load_matching_weights, read_weights
from lightning_ensemble.models.backbones.loading import load_backbone
from lightning_ensemble.models.backbones.text import TextBackbone, find_unencodable_texts, report_unencodable_texts
from lightning_ensemble.models.classifiers import Classifier
from lightning_ensemble.models.networks import create_frozen_head
from lightning_ensemble.utilities.errors import UnsupportedSetupError, import_optional
from lightning_ensemble.utilities.layers import BATCH_NORMS
from lightning_ensemble.utilities.text import make_progress_bar

# Default fine-tuning learning rates. A transformer loses its pretraining at a rate that is safe with batch norm.
_LR_WITH_BATCH_NORM, _LR_WITHOUT_BATCH_NORM = 3e-4, 3e-5


class FeatureClassifier(Classifier):
    """A linear classifier on standardized `(batch, in_features)` features, such as a frozen backbone's.

    Args:
        in_features: The number of features.
        num_classes: The number of classes.
        **training: Passed to `Classifier`, such as `lr`, `schedule` and `multi_label`.
    """

    def __init__(self, in_features: int, num_classes: int, **training: Any) -> None:
        super().__init__(create_frozen_head(in_features, num_classes), **training)


class PretrainedClassifier(Classifier):
    """A timm or Hugging Face model of images or of text, with a new head. It needs the `recipes` extra.

    It takes `(batch, channels, height, width)` images from 0 to 1 or a list of texts, applies the model's own
    preprocessing, and returns `(batch, num_classes)` logits.

    Args:
        name: A timm name such as "resnet18.a1_in1k", a Hugging Face name such as "facebook/dinov2-small", or a
            directory with a model of either library.
        num_classes: The number of classes.
        frozen: Whether only the head trains, which allows `cached` loaders. Otherwise the backbone is fine-tuned.
        weights: A file with a state dict, to use instead of the published weights.
        revision: The commit, tag or branch to download.
        image_size: The typical size of your images, from which a variable-resolution network's input size is chosen.
        side: The height and width to which images are resized. It overrides the choice by `image_size`.
        max_length: The token count at which a text is truncated. The default is a sentence-transformers model's own,
            up to 512, and otherwise 256.
        backbone_lr: The backbone's learning rate. The default is 3e-4 if it has batch norm, and otherwise 3e-5.
        feature_version: 1 selects the preprocessing and pooling of releases up to 0.2, to load their checkpoints.
        **training: Passed to `Classifier`, such as `lr`, which is the head's, `schedule` and `multi_label`.
    """

    def __init__(
        self,
        name: str,
        num_classes: int,
        frozen: bool = True,
        weights: str | None = None,
        revision: str | None = None,
        image_size: int | None = None,
        side: int | None = None,
        max_length: int | None = None,
        backbone_lr: float | None = None,
        feature_version: int = FEATURE_VERSION,
        **training: Any,
    ) -> None:
        backbone = load_backbone(name, frozen, weights, revision, image_size, side, max_length, feature_version)
        create_head = create_frozen_head if frozen else nn.Linear
        super().__init__(create_head(backbone.width, num_classes), **training)
        self.backbone = backbone
        self._backbone_name = name
        has_batch_norm = any(isinstance(module, BATCH_NORMS) for module in backbone.modules())
        default_lr = _LR_WITH_BATCH_NORM if has_batch_norm else _LR_WITHOUT_BATCH_NORM
        self.backbone_lr = default_lr if backbone_lr is None else backbone_lr

    def forward(self, inputs: Tensor | Sequence[str]) -> Tensor:
        """Return `(batch, num_classes)` logits for images, texts, their tokens, or a `cached` loader's features."""
        if not isinstance(inputs, Tensor):
            inputs = self.backbone.prepare(inputs).to(self.device)
        are_features = inputs.ndim == 2 and inputs.is_floating_point()
        return self.net(inputs if are_features else self.backbone(inputs))

    def _group_parameters(self) -> list[dict[str, Any]]:
        trainable = [weight for weight in self.backbone.parameters() if weight.requires_grad]
        groups: list[dict[str, Any]] = [{"params": list(self.net.parameters())}]
        return [*groups, {"params": trainable, "lr": self.backbone_lr}] if trainable else groups

    def cached(self, loader: DataLoader[Any], show_progress: bool = True) -> DataLoader[Any]:
        """Extract the frozen backbone's features of a dataset once, on the backbone's device.

        Args:
            loader: Yields `(images, labels)` or `(texts, labels)`. Any random augmentation is sampled only once.
            show_progress: Whether to show a progress bar.

        Returns:
            A loader of `(features, labels)`, with the same sampler and batch size. The model accepts these features
                instead of its inputs.
        """
        if not self.backbone.is_frozen:
            raise UnsupportedSetupError("With `frozen=False` the backbone changes, so its features cannot be cached.")
        if isinstance(loader.dataset, IterableDataset) or loader.batch_size is None:
            raise UnsupportedSetupError("`cached` needs a loader of a map-style dataset, with a `batch_size`.")
        sequential_loader = DataLoader(
            loader.dataset, loader.batch_size, num_workers=loader.num_workers, collate_fn=loader.collate_fn
        )
        labels: list[Tensor] = []
        unencodable_texts: list[str] = []

        def read_inputs(batch: Sequence[Any]) -> Any:
            labels.append(torch.as_tensor(batch[1]))
            if isinstance(self.backbone, TextBackbone) and all(isinstance(text, str) for text in batch[0]):
                unencodable_texts.extend(find_unencodable_texts(self.backbone.tokenizer, batch[0]))
            return batch[0]

        batches = make_progress_bar(sequential_loader, "Extracting features", enabled=show_progress)
        features = self.backbone.embed_batches(map(read_inputs, batches))
        report_unencodable_texts(unencodable_texts, len(features), self._backbone_name, 'name="{}"')
        samples = Samples(features, torch.arange(len(features)), torch.cat(labels), source=loader.dataset)
        return DataLoader(
            samples, loader.batch_size, sampler=loader.sampler, collate_fn=collate_samples, drop_last=loader.drop_last
        )


class _TorchvisionPreprocessing(nn.Module):
    """Normalizes images, and resizes those whose height or width is outside `min_size` to `max_size`."""

    def __init__(self, min_size: int, max_size: int | None) -> None:
        super().__init__()
        self.min_size, self.max_size = min_size, max_size

    def forward(self, images: Tensor) -> Tensor:
        size = tuple(max(min(length, self.max_size or length), self.min_size) for length in images.shape[-2:])
        if size != images.shape[-2:]:
            images = F.interpolate(images, size, mode="bilinear", antialias=max(images.shape[-2:]) > max(size))
        # ImageNet's channel statistics, which torchvision's pretrained weights expect.
        mean, std = images.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
        return (images - mean) / std


def _load_pretrained_state(name: str, weights: str) -> dict[str, Tensor]:
    """Return the state dict in the file `weights`, or the one that torchvision publishes under that name."""
    models = import_optional("torchvision.models", "recipes")
    path = Path(weights).expanduser()
    if path.is_file():
        return read_weights(path)
    published = list(models.get_model_weights(name).__members__)
    if weights.rpartition(".")[2] not in published:
        raise ValueError(
            f"There is no file {weights}. Set `model.weights` to a file, or to one of {', '.join(published)}."
        )
    try:
        return models.get_model(name, weights=weights).state_dict()
    except (OSError, HTTPException, RuntimeError, EOFError) as error:
        # torch.hub raises RuntimeError for a checksum mismatch, and torch.load for a truncated file.
        raise OSError(
            f"The weights {weights} of {name} cannot be downloaded: {error}. Check the connection and try again, or "
            "give a file as `weights`."
        ) from error


@torch.no_grad()
def _find_size_range(name: str, net: nn.Module) -> tuple[int, int | None]:
    """Return the smallest image size that the torchvision network `net` accepts, and the largest if there is one."""
    models = import_optional("torchvision.models", "recipes")
    if isinstance(net, models.VisionTransformer):
        return net.image_size, net.image_size
    published_weights = list(models.get_model_weights(name))
    min_size = max(published_weights[0].meta["min_size"]) if published_weights else 1
    if isinstance(net, models.MaxVit):
        return min_size, min_size
    # The published minimum is too high for some networks, such as Swin, which then need no resizing.
    try:
        net.eval()(torch.zeros(1, 3, max(min_size - 1, 1), max(min_size - 1, 1)))
    except RuntimeError:
        return min_size, None
    finally:
        net.train()
    return 1, None


def _load_torchvision_weights(net: nn.Module, name: str, weights: str) -> None:
    """Load `weights` into `net`. Only the head, which is the last layer, may be missing or have another shape."""
    mismatch_message = f"{weights} does not hold the weights of a {name}. Set `model.name` to its network."
    head_name = list(dict(net.named_parameters()))[-1].rpartition(".")[0]
    missing_keys = load_matching_weights(net, _load_pretrained_state(name, weights), mismatch_message)
    if missing_keys := [key for key in missing_keys if not key.startswith(f"{head_name}.")]:
        raise ValueError(f"{mismatch_message} {describe_missing_keys(missing_keys)}")


class TorchvisionClassifier(Classifier):
    """Any torchvision classifier, with a head for `num_classes`.

    It takes `(batch, 3, height, width)` images with values from 0 to 1, and returns `(batch, num_classes)` logits.
    Images of a size that the network does not accept are resized to the nearest size that it does.

    Args:
        name: One of `torchvision.models.list_models()`, such as "resnet18".
        num_classes: The number of classes.
        weights: Pretrained weights, such as "DEFAULT", which torchvision downloads, or a file with a state dict.
            The head is reinitialized.
        **training: Passed to `Classifier`.
    """

    def __init__(self, name: str, num_classes: int, weights: str | None = None, **training: Any) -> None:
        models = import_optional("torchvision.models", "recipes")
        is_inception = name in ("googlenet", "inception_v3")
        settings = {"aux_logits": False, "init_weights": True, "transform_input": True} if is_inception else {}
        net = models.get_model(name, num_classes=num_classes, **settings)
        if weights is not None:
            _load_torchvision_weights(net, name, weights)
        super().__init__(nn.Sequential(_TorchvisionPreprocessing(*_find_size_range(name, net)), net), **training)
