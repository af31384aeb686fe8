"""Conversion of a dataset sample to a displayable name, and an image, a text or a table row."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset, Subset

from lightning_ensemble.data.batches import find_tensors, get_fields
from lightning_ensemble.data.datamodules import DataModuleWrapper
from lightning_ensemble.data.sequential import SequentialIndexLoader, SequentialLoader
from lightning_ensemble.data.sources.in_memory import InMemoryData, Samples
from lightning_ensemble.utilities.seeding import preserve_rng_state

# An RGB image of shape `(height, width, 3)`.
type Pixels = NDArray[np.uint8]

# The maximum number of input values per row, and the maximum image size in pixels. They limit the size of a report,
# which embeds every image.
_MAX_VALUE_COUNT = 12
_MAX_IMAGE_SIZE = 128
# Conventional attribute names for the class names, and for the raw texts of a tokenized dataset.
_CLASS_ATTRIBUTES = ("classes", "class_names", "label_names")
_TEXT_ATTRIBUTES = ("texts", "text", "sentences")
_MISSING_GETTERS = (None, Dataset.__getitem__)


class SamplePreview(NamedTuple):
    """A sample's `name`, and either its `image` or, in `cells`, its text or table row."""

    name: str
    image: Pixels | None = None
    cells: Mapping[str, str] = {}


def _to_image_array(tensor: Tensor) -> Pixels | None:
    """Convert `tensor` to `Pixels`, min-max scaled if it is outside [0, 1]. Return None if it is not an image."""
    if tensor.ndim == 3 and len(tensor) > 3 and tensor.shape[2] in (1, 3):
        tensor = tensor.permute(2, 0, 1)
    if tensor.ndim != 3 or len(tensor) not in (1, 3) or min(tensor.shape[1:]) < 4:
        return None
    step = -(-max(tensor.shape) // _MAX_IMAGE_SIZE)
    image = tensor[:, ::step, ::step].detach().cpu().float()
    if image.min() < 0 or image.max() > 1:
        image = (image - image.min()) / (image.max() - image.min()).clamp_min(1e-9)
    return (image * 255).round().to(torch.uint8).expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy()


def _unwrap_subsets(dataset: Any, index: int) -> tuple[Any, int]:
    while isinstance(dataset, Subset):
        dataset, index = dataset.dataset, int(dataset.indices[index])
    return dataset, index


def _iterate_leaves(sample: object) -> Iterator[object]:
    if isinstance(sample, Mapping | tuple | list) or is_dataclass(sample):
        for item in get_fields(sample).values():
            yield from _iterate_leaves(item)
    else:
        yield sample


def _get_referenced_objects(owner: Any) -> list[Any]:
    """Return `owner`, its attributes, and the arguments, closure values and globals of a partial or function."""
    owner = getattr(owner, "__self__", owner)
    referenced = [owner, *getattr(owner, "__dict__", {}).values(), *getattr(owner, "args", ())]
    referenced += getattr(owner, "keywords", {}).values()
    if code := getattr(owner, "__code__", None):
        referenced += [cell.cell_contents for cell in owner.__closure__ or ()]
        referenced += [owner.__globals__.get(name) for name in code.co_names]
    return referenced


def _unwrap_owner(owner: Any) -> Any:
    while isinstance(owner, DataModuleWrapper):
        owner = owner.wrapped
    return owner


def _as_tensor(leaf: Any) -> Tensor | None:
    """Convert a tensor, a numeric array or a Pillow image to a tensor. Return None for a scalar or any other type."""
    leaf = np.array(leaf.convert("RGB")) if hasattr(leaf, "getpixel") else leaf
    is_numeric = isinstance(leaf, Tensor) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "fiub")
    if not is_numeric or leaf.ndim == 0:
        return None
    return leaf.to_dense() if isinstance(leaf, Tensor) else torch.from_numpy(leaf.copy())


class SampleViewer:
    """Reads one loader's samples for display. With an iterable-style loader or none, a sample has only an index.

    `owners` are searched for a tokenizer and class names, and are typically a DataModule and a model.
    """

    def __init__(self, loader: SequentialLoader | None = None, owners: Sequence[Any] = ()) -> None:
        self.loader = loader if isinstance(loader, SequentialIndexLoader) else None
        self.dataset: Any = None if self.loader is None else self.loader.dataset
        if isinstance(self.dataset, Samples) and self.dataset.source is not None:
            self.dataset = self.dataset.source
        self.owners = list(map(_unwrap_owner, owners))
        # An `InMemoryData` also stores each sample's file name or raw table row.
        candidates = self.owners if isinstance(self.dataset, Samples) else ()
        self.recipe_data = next((owner for owner in candidates if isinstance(owner, InMemoryData)), None)

    @cached_property
    def _names(self) -> list[str] | None:
        return None if self.recipe_data is None else self.recipe_data.names_of(self.dataset)

    def find_class_names(self) -> list[str] | None:
        """Return the class names from the owners, the dataset or a Hugging Face model's configuration, or None."""
        dataset = _unwrap_subsets(self.dataset, 0)[0]
        for owner in (*self.owners, dataset):
            for names in (getattr(owner, attribute, None) for attribute in _CLASS_ATTRIBUTES):
                if isinstance(names, list | tuple | np.ndarray) and len(names):
                    return list(map(str, names))
        if isinstance(columns := getattr(dataset, "features", None), Mapping):
            for name in ("label", "labels"):
                if names := getattr(columns.get(name), "names", None):
                    return list(names)
        modules = (module for owner in self.owners if isinstance(owner, torch.nn.Module) for module in owner.modules())
        for index_to_name in (getattr(getattr(module, "config", None), "id2label", None) for module in modules):
            if index_to_name and not str(index_to_name[0]).startswith("LABEL_"):
                return [str(index_to_name[index]) for index in range(len(index_to_name))]
        return None

    def get_sample_name(self, index: int) -> str:
        """Return the sample's file name, identifier or line, or else a name made from its dataset `index`."""
        if self._names is not None:
            return self._names[index]
        dataset, inner_index = _unwrap_subsets(self.dataset, index)
        entries = getattr(dataset, "samples", None)
        is_file = isinstance(entries, list) and isinstance(entries[inner_index], tuple) and hasattr(dataset, "root")
        return str(dataset.samples[inner_index][0]) if is_file else f"sample {index}"

    def _decode_tokens(self, loader: SequentialIndexLoader, index: int) -> str | None:
        owners = (loader.collate, _unwrap_subsets(self.dataset, index)[0], *self.owners)
        referenced = (item for owner in owners for item in _get_referenced_objects(owner))
        if (tokenizer := next((item for item in referenced if hasattr(type(item), "batch_decode")), None)) is None:
            return None
        tensors = find_tensors(loader.collate_indices([index]))
        token_paths = [path for path, tensor in tensors.items() if tensor.ndim == 2 and not tensor.is_floating_point()]
        token_paths.sort(key=lambda path: path[-1] != "input_ids")
        return tokenizer.batch_decode(tensors[token_paths[0]], skip_special_tokens=True)[0] if token_paths else None

    def _get_text(self, loader: SequentialIndexLoader, index: int, leaves: Sequence[object]) -> str | None:
        if strings := [leaf for leaf in leaves if isinstance(leaf, str)]:
            return " | ".join(strings)
        dataset, inner_index = _unwrap_subsets(self.dataset, index)
        for texts in (getattr(dataset, attribute, None) for attribute in _TEXT_ATTRIBUTES):
            if isinstance(texts, list | tuple | np.ndarray) and len(texts) == len(dataset):
                return str(texts[inner_index])
        return self._decode_tokens(loader, index)

    def _load_leaves(self, loader: SequentialIndexLoader, index: int) -> list[object]:
        """Return the values of one sample. A dataset that loads only batches is asked for a batch of one."""
        dataset = _unwrap_subsets(self.dataset, index)[0]
        if not loader.is_batch_indexed and getattr(type(dataset), "__getitem__", None) not in _MISSING_GETTERS:
            return list(_iterate_leaves(self.dataset[index]))
        leaves = _iterate_leaves(loader.collate_indices([index]))
        return [
            leaf[0] if isinstance(leaf, Tensor | np.ndarray) and leaf.shape[:1] == (1,) else leaf for leaf in leaves
        ]

    def has_ordered_batches(self) -> bool:
        """Return whether a batch's rows follow its indices, which is false if the collate function sorts by length."""
        if (loader := self.loader) is None:
            return False
        indices = list(loader.indices[: loader.batch_size])
        with preserve_rng_state(loader.dataset, loader.loader):
            forward, backward = (find_tensors(loader.collate_indices(order)) for order in (indices, indices[::-1]))
        is_reversed = [
            torch.equal(rows.flip(0).nan_to_num(), backward[path].nan_to_num())
            for path, rows in forward.items()
            if path in backward and rows.layout == torch.strided and rows.shape[:1] == (len(indices),)
            if not torch.equal(rows, rows.flip(0))
        ]
        return any(is_reversed) or not is_reversed

    def load_preview(self, index: int) -> SamplePreview:
        """Return the `SamplePreview` of the sample at dataset `index`. It may include random training augmentation."""
        name = self.get_sample_name(index)
        if self.loader is None:
            return SamplePreview(name)
        if self.recipe_data is not None and (cells := self.recipe_data.cells_of(int(self.dataset.rows[index]))):
            return SamplePreview(name, None, cells)
        with preserve_rng_state(self.dataset):
            leaves = self._load_leaves(self.loader, index)
            tensors = [tensor for tensor in map(_as_tensor, leaves) if tensor is not None]
            for tensor in tensors:
                if (image := _to_image_array(tensor)) is not None:
                    return SamplePreview(name, image)
            if (text := self._get_text(self.loader, index, leaves)) is not None:
                return SamplePreview(name, None, {"Text": text})
        values = tensors[0].flatten()[:_MAX_VALUE_COUNT].tolist() if tensors else []
        return SamplePreview(
            name, None, {f"x{column_index}": f"{value:.4g}" for column_index, value in enumerate(values)}
        )
