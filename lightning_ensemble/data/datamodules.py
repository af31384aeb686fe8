"""DataModule wrappers, and access to the training and validation data of a Trainer run."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor
from torch.utils.data import DataLoader

from lightning_ensemble.data.batches import Batch
from lightning_ensemble.data.folds import Folds
from lightning_ensemble.data.loaders import (
    IndexedBatch,
    IndexedDataset,
    IndexedLoader,
    collate_identity,
    get_sampling_settings,
    get_worker_settings,
    is_indexable,
)
from lightning_ensemble.data.sequential import (
    SequentialIndexLoader,
    SequentialLoader,
    make_sequential_loader,
    to_loader_list,
)
from lightning_ensemble.utilities import internals
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.internals import is_overridden
from lightning_ensemble.utilities.lightning_compat import (
    AnyDataModule,
    AnyModule,
    LightningDataModule,
    Trainer,
    is_datamodule,
)
from lightning_ensemble.utilities.seeding import preserve_rng_state

_LOADER_HOOKS = ("val_dataloader", "test_dataloader", "predict_dataloader")
TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class _Loaders:
    def __init__(self, train: object, val: object) -> None:
        self.train, self.val = train, val

    def train_dataloader(self) -> object:
        return self.train

    def get_val_loader(self) -> object:
        return self.val


class DataModuleWrapper(LightningDataModule):
    """Delegates everything except the training loader. Only the hooks that `wrapped` overrides are exposed."""

    def __init__(self, wrapped: AnyDataModule | Iterable[Batch], val_loader: Iterable[Batch] | None = None) -> None:
        super().__init__()
        if is_datamodule(wrapped) and val_loader is not None:
            raise ValueError("Expected a DataModule, or a training and a validation loader, but got both kinds.")
        self.wrapped: Any = wrapped if is_datamodule(wrapped) else _Loaders(wrapped, val_loader)
        if isinstance(self.wrapped, _Loaders) and val_loader is not None:
            self.val_dataloader = self.wrapped.get_val_loader
        for hook in (*_LOADER_HOOKS, *TRANSFER_HOOKS):
            if is_overridden(self.wrapped, hook) and not is_overridden(self, hook):
                setattr(self, hook, getattr(self.wrapped, hook))
        self.prepare_data_per_node = getattr(self.wrapped, "prepare_data_per_node", True)

    def __getattr__(self, name: str) -> Any:
        """Delegate public attributes, since modules often read values such as `trainer.datamodule.num_classes`."""
        if name.startswith("_") or name == "wrapped":
            raise AttributeError(name)
        return getattr(self.wrapped, name)

    def _forward_hook(self, hook: str, *args: object) -> Any:
        if not is_datamodule(self.wrapped):
            return None
        self.wrapped.trainer = self.trainer
        return getattr(self.wrapped, hook)(*args)

    def prepare_data(self) -> None:
        self._forward_hook("prepare_data")

    def setup(self, stage: str) -> None:
        self._forward_hook("setup", stage)

    def teardown(self, stage: str) -> None:
        self._forward_hook("teardown", stage)

    def state_dict(self) -> dict[str, Any]:
        return self._forward_hook("state_dict") or {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._forward_hook("load_state_dict", state_dict)


class IndexedDataModule(DataModuleWrapper):
    """Adds sample indices to the training batches, as rounds and bootstrap weights require.

    The indices are removed before any hook or step receives the batch, and are stored in `batch_indices`.

    Args:
        wrapped: A DataModule, or a training loader over a map-style dataset.
        val_loader: A validation loader, if `wrapped` is a loader.

    Attributes:
        batch_indices: The `(batch,)` dataset indices of the latest training batch. None before the first batch.
    """

    batch_indices: Tensor | None = None

    def train_dataloader(self) -> DataLoader[Batch]:
        loader = self.wrapped.train_dataloader()
        if not is_indexable(loader):
            raise UnsupportedSetupError(
                "IndexedDataModule needs one training DataLoader over a map-style dataset, whose samples have "
                f"indices, but got {type(getattr(loader, 'dataset', loader)).__name__}."
            )
        settings = get_sampling_settings(loader) | get_worker_settings(loader)
        dataset: Any = loader.dataset
        if internals.has_custom_iteration(loader):
            return IndexedLoader(dataset, loader, **settings)
        return DataLoader(IndexedDataset(dataset, loader.collate_fn), collate_fn=collate_identity, **settings)

    def on_before_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        if isinstance(batch, IndexedBatch):
            batch, self.batch_indices = batch
        for owner in (self.wrapped, getattr(self.trainer, "lightning_module", None)):
            if is_overridden(owner, "on_before_batch_transfer"):
                return owner.on_before_batch_transfer(batch, dataloader_idx)  # type: ignore[union-attr]
        return batch


def _wrap_single_loader(train: object) -> SequentialLoader:
    if len(loaders := to_loader_list(train)) != 1:
        raise UnsupportedSetupError(
            f"Expected one training loader, but got {len(loaders)}. Join their datasets with ConcatDataset, or "
            "train without the callback and then call `filters.fit(model, train_loader, val_loader)`."
        )
    return make_sequential_loader(loaders[0])


def wrap_first_loader(validation: object) -> SequentialLoader | None:
    """Wrap only the first validation loader, since a second one often holds the test set or other data."""
    return next(map(make_sequential_loader, to_loader_list(validation)), None)


def wrap_training_loader(trainer: Trainer) -> SequentialLoader:
    """Return a sequential loader for the Trainer's only training loader."""
    loader = _wrap_single_loader(trainer.train_dataloader)
    # A stream may be infinite, so limit it to the number of batches that the Trainer reads.
    steps = trainer.max_steps * trainer.accumulate_grad_batches if trainer.max_steps > 0 else math.inf
    loader.end_stream_after(min(trainer.num_training_batches, steps))
    return loader


@dataclass
class ProjectData:
    """Sequential training and validation loaders, and the DataModule whose hooks apply to their batches."""

    train: SequentialLoader
    validation: SequentialLoader | None
    datamodule: AnyDataModule | None = None

    @classmethod
    def from_loaders(cls, train: object, validation: object, datamodule: AnyDataModule | None = None) -> Self:
        """Wrap loaders in any format that `Trainer.fit` accepts. `validation` may be None."""
        return cls(_wrap_single_loader(train), wrap_first_loader(validation), datamodule)

    @classmethod
    def from_trainer(cls, trainer: Trainer) -> Self:
        """Return the data of the current fit. There is no validation data if `trainer.limit_val_batches` is 0."""
        if trainer.limit_val_batches == 0:
            return cls(wrap_training_loader(trainer), None, trainer.datamodule)
        if (validation := trainer.val_dataloaders) is None:
            with preserve_rng_state():
                validation = internals.get_requested_validation_loaders(trainer)
        data = cls(wrap_training_loader(trainer), wrap_first_loader(validation), trainer.datamodule)
        if data.validation is not None and isinstance(trainer.limit_val_batches, int):
            data.validation.end_stream_after(trainer.limit_val_batches)
        return data

    @classmethod
    def from_hooks(cls, trainer: Trainer) -> Self | None:
        """Load the data outside a fit, from the DataModule or the module. Return None without `train_dataloader`."""
        owners = (trainer.datamodule, trainer.lightning_module)
        owner = next((owner for owner in owners if is_overridden(owner, "train_dataloader")), None)
        return None if owner is None else cls.from_datamodule(owner, trainer.datamodule)

    @classmethod
    def from_datamodule(cls, owner: AnyModule | AnyDataModule, datamodule: AnyDataModule | None) -> Self:
        """Call `owner.setup("fit")`, and wrap its training and validation loaders."""
        with preserve_rng_state():
            owner.setup("fit")
            validation = owner.val_dataloader() if is_overridden(owner, "val_dataloader") else None
            return cls.from_loaders(owner.train_dataloader(), validation, datamodule)

    def split_folds(self, folds: Folds) -> list[Self]:
        """Return the training and the validation samples of each fold, which are both subsets of `train`."""
        train = self.train
        assert isinstance(train, SequentialIndexLoader)
        masks = zip(*(mask[train.to_tensor()].T for mask in folds), strict=True)
        return [
            replace(self, train=train.select_subset(is_training), validation=train.select_subset(is_validation))
            for is_training, is_validation in masks
        ]

    def limit_batches(self, batches: int) -> Self:
        """Limit both loaders to their first `batches` batches, in place."""
        for loader in filter(None, (self.train, self.validation)):
            loader.limit_batches(batches)
        return self
