"""Base classes that the Trainers of both `lightning` and `pytorch_lightning` accept."""

from typing import TYPE_CHECKING, Any, TypeGuard

import lightning.pytorch as unified
import pytorch_lightning as standalone

# Annotations for either package's objects, whose classes have the same interface.
type AnyModule = unified.LightningModule
type AnyDataModule = unified.LightningDataModule

if TYPE_CHECKING:
    from lightning.pytorch.strategies import Strategy
    from torch import nn

    class _ConnectedStrategy(Strategy):
        """A strategy that has been given its model, as it has by the time any hook runs."""

        model: nn.Module  # type: ignore[assignment]

    class Trainer(unified.Trainer):
        """Either package's Trainer, with the attributes that Lightning sets without declaring them."""

        datamodule: AnyDataModule | None
        callbacks: list[unified.Callback]
        fast_dev_run: int | bool
        accumulate_grad_batches: int
        log_every_n_steps: int

        @property
        def strategy(self) -> _ConnectedStrategy: ...

else:
    Trainer = unified.Trainer


class Callback(unified.Callback, standalone.Callback):  # type: ignore[misc]
    """A callback for either package's Trainer."""


class LightningModule(unified.LightningModule, standalone.LightningModule):  # type: ignore[misc]
    """A module for either package's Trainer."""

    if TYPE_CHECKING:
        trainer: Trainer  # type: ignore[override]

    # Each package treats the other's placeholders as overridden hooks. These two would then be called, and raise.
    configure_sharded_model: Any = None
    val_dataloader: Any = None


class LightningDataModule(unified.LightningDataModule, standalone.LightningDataModule):  # type: ignore[misc]
    """A data module for either package's Trainer."""

    val_dataloader: Any = None


def is_datamodule(candidate: object) -> TypeGuard[AnyDataModule]:
    """Return whether `candidate` is a LightningDataModule of either package."""
    return isinstance(candidate, unified.LightningDataModule | standalone.LightningDataModule)
