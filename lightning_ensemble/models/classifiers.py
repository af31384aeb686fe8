"""The base `Classifier`, and the classifiers that train from scratch."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_ensemble.models.networks import (
    MulticlassObjective,
    MultilabelObjective,
    TableMembers,
    create_column_values,
)
from lightning_ensemble.utilities.lightning_compat import LightningModule

Schedule = Literal["constant", "cosine"]
_SCHEDULES = get_args(Schedule)

# Default member counts by maximum row count, and for larger tables. Members gain most and cost least on small ones.
_MEMBERS_BY_ROWS = {2000: 16, 20_000: 8}
_MIN_MEMBERS = 4
# The first member's regularization has full strength up to this row count, and is inversely proportional beyond it.
_ROWS_FOR_FULL_STRENGTH = 1200
# The last member's strength is lower by this amount, clamped at zero.
_STRENGTH_RANGE = 0.42
# Below this strength, regularization is skipped to save the cost of sampling.
_MIN_STRENGTH = 0.05


def _convert_class_weight(class_weight: Sequence[float] | Tensor) -> Tensor:
    """Return `class_weight` as a `(classes,)` tensor. Raise `ValueError` unless it holds finite positive numbers."""
    if not isinstance(class_weight, str | Mapping):
        weights = torch.as_tensor(class_weight, dtype=torch.float32).detach().clone()
        if weights.ndim == 1 and (weights.isfinite() & (weights > 0)).all():
            return weights
    raise ValueError(f"Expected `class_weight` to be one positive number per class, but got {class_weight!r}.")


class Classifier(LightningModule):
    """Trains `net` on `(inputs, labels)` batches with cross-entropy and AdamW, by default with no weight decay.

    Args:
        net: A module from inputs to `(batch, classes)` logits.
        lr: The learning rate.
        weight_decay: Decoupled weight decay.
        schedule: "constant", or "cosine" for a decay to zero over the fit.
        multi_label: Whether the task is multi-label. The targets are then `(batch, labels)`, with -1 for an unknown
            label, and the loss is binary cross-entropy.
        tag_shares: The positive rate of each label. The last layer's bias is initialized to its class-weighted
            logit, which a short fit could not reach.
        class_weight: The weight of each class in the loss. In a multi-label task, it is each label's `pos_weight`.
    """

    _loss_weights: Tensor | None

    def __init__(
        self,
        net: nn.Module,
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        schedule: Schedule = "constant",
        multi_label: bool = False,
        tag_shares: Sequence[float] | None = None,
        class_weight: Sequence[float] | Tensor | None = None,
    ) -> None:
        super().__init__()
        if schedule not in _SCHEDULES:
            raise ValueError(f"Expected `schedule` to be one of {_SCHEDULES}, but got {schedule!r}.")
        self.net = net
        self.lr = lr
        self.weight_decay = weight_decay
        self.schedule = schedule
        self.multi_label = multi_label
        weights = None if class_weight is None else _convert_class_weight(class_weight)
        self.register_buffer("_loss_weights", weights, persistent=False)
        if tag_shares is not None:
            biases = [weight for name, weight in net.named_parameters() if name.endswith("bias")]
            biases[-1].data.copy_(torch.tensor(tag_shares).logit() + (0 if weights is None else weights.log()))

    @property
    def _objective(self) -> MulticlassObjective | MultilabelObjective:
        return MultilabelObjective() if self.multi_label else MulticlassObjective()

    def forward(self, inputs: Tensor) -> Tensor:
        """Return `(batch, classes)` logits for `(batch, ...)` inputs."""
        return self.net(inputs)

    def loss(self, logits: Tensor, labels: Tensor, reduction: Literal["mean", "none"] = "mean") -> Tensor:
        """Return the loss of `(batch, classes)` logits. A multi-label sample's loss is the mean over its labels."""
        return self._objective.compute_loss(logits, labels, reduction, self._loss_weights)

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        loss = self.loss(self(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: Sequence[Tensor], batch_idx: int, dataloader_idx: int = 0) -> None:
        self._log_metrics("val", batch)

    def test_step(self, batch: Sequence[Tensor], batch_idx: int, dataloader_idx: int = 0) -> None:
        self._log_metrics("test", batch)

    def predict_step(self, batch: Tensor | Sequence[Tensor], batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        logits = self(batch if isinstance(batch, Tensor) else batch[0])
        return self._objective.compute_probabilities(logits)

    def _log_metrics(self, stage: str, batch: Sequence[Tensor]) -> None:
        logits, labels = self(batch[0]), batch[1]
        accuracy = self._objective.compute_accuracy(logits, labels)
        values = {f"{stage}_loss": self.loss(logits, labels), f"{stage}_accuracy": accuracy}
        self.log_dict(values, prog_bar=True, sync_dist=True, batch_size=len(labels))

    def _group_parameters(self) -> list[dict[str, Any]]:
        return [{"params": [weight for weight in self.parameters() if weight.requires_grad]}]

    def configure_optimizers(self) -> Any:
        # Lightning cannot clip the scaled gradients of a fused optimizer.
        fused = not self.trainer.gradient_clip_val
        optimizer = torch.optim.AdamW(self._group_parameters(), self.lr, weight_decay=self.weight_decay, fused=fused)
        if self.schedule == "constant":
            return optimizer
        steps = int(self.trainer.estimated_stepping_batches)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class MLP(Classifier):
    """Fully connected layers with ReLU, from `(batch, ...)` inputs to `(batch, num_classes)` logits.

    Args:
        in_features: The number of values in one sample, which is flattened first.
        num_classes: The number of classes.
        hidden: The width of each hidden layer.
        dropout: The probability that a hidden unit is dropped in training.
        input_dropout: The probability that an input is dropped in training.
        **training: Passed to `Classifier`, such as `lr`, `schedule` and `multi_label`.

    Example:
        >>> MLP(in_features=20, num_classes=3, hidden=[64])(torch.zeros(5, 20)).shape
        torch.Size([5, 3])
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        hidden: Sequence[int] = (128,),
        dropout: float = 0.0,
        input_dropout: float = 0.0,
        **training: Any,
    ) -> None:
        widths = [in_features, *hidden]
        layers: list[nn.Module] = [nn.Flatten(), nn.Dropout(input_dropout)]
        for inputs, outputs in pairwise(widths):
            layers += [nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(dropout)]
        super().__init__(nn.Sequential(*layers, nn.Linear(widths[-1], num_classes)), **training)


class TableMLP(MLP):
    """An MLP that trains with mixup and column dropout, which resembles the feature subsampling of a random forest.

    It takes `(batch, in_features)` inputs, and returns `(batch, num_classes)` logits.

    Args:
        in_features: The number of inputs.
        num_classes: The number of classes.
        input_columns: The table's column that each input comes from. By default, each input is a column.
        column_dropout: The probability that all of a column's inputs are dropped from a row.
        mixup: The largest mixing coefficient of another row and its label.
        **settings: Passed to `MLP`.
    """

    input_columns: Tensor

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        input_columns: Sequence[int] | None = None,
        column_dropout: float = 0.2,
        mixup: float = 0.5,
        **settings: Any,
    ) -> None:
        if not (0 <= column_dropout < 1 and 0 <= mixup <= 1):
            raise ValueError(f"Expected `column_dropout` and `mixup` in 0 to 1, but got {column_dropout}, {mixup}.")
        super().__init__(in_features, num_classes, **settings)
        input_columns = input_columns or range(in_features)
        self.register_buffer("input_columns", torch.tensor(input_columns), persistent=False)
        self.num_columns = max(input_columns) + 1
        self.column_dropout = column_dropout
        self.mixup = mixup

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        inputs, labels = batch[0], batch[1]
        mixup_weight = torch.rand_like(inputs[:, :1]) * self.mixup
        mask = F.dropout(inputs.new_ones(len(inputs), self.num_columns), self.column_dropout)
        logits = self(inputs.lerp(inputs.roll(1, 0), mixup_weight) * mask.index_select(1, self.input_columns))
        row_loss = self.loss(logits, labels, reduction="none")
        partner_loss = self.loss(logits, labels.roll(1, 0), reduction="none")
        loss = (row_loss + (partner_loss - row_loss) * mixup_weight[:, 0]).mean()
        self.log("train_loss", loss)
        return loss


class TableEnsemble(Classifier):
    """Several MLPs that each train on their own loss, and predict with their mean logits.

    They train with mixup and column dropout, which resembles the feature subsampling of a random forest. The strength
    of this regularization differs between members, and decreases with the table's size. The model takes
    `(batch, in_features)` inputs, and returns `(batch, num_classes)` logits.

    Args:
        in_features: The number of inputs.
        num_classes: The number of classes.
        input_columns: The table's column that each input comes from. By default, each input is a column.
        train_samples: The number of training rows.
        members: The number of networks. The default is 16 for up to 2,000 rows, 8 up to 20,000, and otherwise 4.
        hidden: The width of each hidden layer.
        dropout: The probability that a hidden unit is dropped in training.
        input_dropout: At full strength, the probability that an input is dropped.
        column_dropout: At full strength, the probability that all of a column's inputs are dropped from a row.
        mixup: At full strength, the largest mixing coefficient of another row and its label.
        numeric_features: The number of leading inputs that encode numeric columns. If given, a single-label model
            also computes one value per column, on which the `table` recipe fits its trees.
        fold_count: The number of such models in a cross-validation, among which the default `members` are divided.
        **training: Passed to `Classifier`, such as `lr`, `schedule` and `multi_label`.

    Example:
        >>> TableEnsemble(in_features=20, num_classes=3, members=4)(torch.zeros(5, 20)).shape
        torch.Size([5, 3])
    """

    net: TableMembers
    input_columns: Tensor
    strengths: Tensor

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        input_columns: Sequence[int] | None = None,
        train_samples: int = _ROWS_FOR_FULL_STRENGTH,
        members: int | None = None,
        hidden: Sequence[int] = (128, 64),
        dropout: float = 0.1,
        input_dropout: float = 0.5,
        column_dropout: float = 0.35,
        mixup: float = 0.6,
        numeric_features: int | None = None,
        fold_count: int = 1,
        **training: Any,
    ) -> None:
        if not (0 <= column_dropout < 1 and 0 <= input_dropout < 1 and 0 <= mixup <= 1):
            raise ValueError(
                "Expected `column_dropout`, `input_dropout` and `mixup` in 0 to 1, but got "
                f"{column_dropout}, {input_dropout}, {mixup}."
            )
        if members is None:
            members = next((count for rows, count in _MEMBERS_BY_ROWS.items() if train_samples <= rows), _MIN_MEMBERS)
            members = max(2, members // fold_count)
        if members < 1 or not hidden:
            raise ValueError(f"Expected `members` >= 1 and a non-empty `hidden`, but got {members} and {hidden}.")
        input_columns = input_columns or range(in_features)
        columns = create_column_values(input_columns, numeric_features, training.get("multi_label", False))
        super().__init__(TableMembers(members, [in_features, *hidden], num_classes, dropout, columns), **training)
        max_strength = min(1.0, _ROWS_FOR_FULL_STRENGTH / train_samples)
        strengths = (max_strength - torch.linspace(0, _STRENGTH_RANGE, members)).clamp_min(0)
        self.register_buffer("input_columns", torch.tensor(input_columns), persistent=False)
        self.register_buffer("strengths", strengths[:, None, None], persistent=False)
        self.is_regularized = max_strength > _MIN_STRENGTH
        self.num_columns = max(input_columns) + 1
        self.num_classes = num_classes
        self.input_dropout = input_dropout
        self.column_dropout = column_dropout
        self.mixup = mixup

    def _drop_inputs(self, inputs: Tensor) -> Tensor:
        """Apply column and input dropout to `(members, batch, in_features)`. The members share the random numbers."""
        column_noise = torch.rand_like(inputs[0, :, : self.num_columns]).index_select(1, self.input_columns)
        noise = torch.minimum(column_noise / self.column_dropout, torch.rand_like(inputs[0]) / self.input_dropout)
        keep_probability = (1 - self.column_dropout * self.strengths) * (1 - self.input_dropout * self.strengths)
        return torch.where(noise < self.strengths, 0, inputs / keep_probability)

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        inputs, labels = batch[0], batch[1]
        targets = self._objective.encode_targets(labels, self.num_classes, self._loss_weights).to(inputs.dtype)
        if self.is_regularized:
            mixup_weight = torch.rand_like(inputs[:, :1]) * (self.mixup * self.strengths)
            inputs, targets = (rows + mixup_weight * (rows.roll(1, 0) - rows) for rows in (inputs, targets))
            inputs = self._drop_inputs(inputs)
        hidden = self.net.layers(inputs.expand(self.net.count, -1, -1).mT)
        self.log("train_loss", self.loss(self.net.compute_mean_logits(hidden.detach()), labels))
        log_probabilities = self._objective.compute_log_probabilities(self.net.compute_member_logits(hidden))
        return -(log_probabilities * targets.mT).sum() / len(labels)


class PaperCNN(Classifier):
    """The filter paper's network: 32 and 64 filters of 5 x 5 at stride 2, then 128 hidden units.

    It takes `(batch, channels, image_size, image_size)` images, and returns `(batch, num_classes)` logits.

    Args:
        num_classes: The number of classes.
        channels: The number of color channels.
        image_size: The height and the width of an image, in pixels.
        **training: Passed to `Classifier`, such as `lr`, `schedule` and `multi_label`.

    Example:
        >>> PaperCNN(num_classes=10, channels=1, image_size=28)(torch.zeros(5, 1, 28, 28)).shape
        torch.Size([5, 10])
    """

    def __init__(self, num_classes: int = 10, channels: int = 3, image_size: int = 32, **training: Any) -> None:
        # Each of the two convolutions halves the height and width, rounding up.
        map_size = -(-image_size // 4)
        net = nn.Sequential(
            nn.Conv2d(channels, 32, 5, stride=2, padding=2),
            nn.ReLU(),
            nn.Conv2d(32, 64, 5, stride=2, padding=2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(64 * map_size * map_size, 128),
            nn.ReLU(),
            nn.Linear(128, num_classes),
        )
        super().__init__(net.to(memory_format=torch.channels_last), **training)  # type: ignore[call-overload]
