"""The layers and objectives of the classifiers, in plain PyTorch, so that inference does not import Lightning."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_ensemble.functional.multilabel import compute_multilabel_losses
from lightning_ensemble.utilities.errors import UnsupportedTaskError

# The name of the `ColumnValues` module in a `TableEnsemble`.
COLUMNS_LAYER = "net.columns"


class MulticlassObjective:
    """Softmax and cross-entropy, for `(batch, classes)` logits and `(batch,)` class indices."""

    def compute_loss(self, logits: Tensor, labels: Tensor, reduction: str, weights: Tensor | None) -> Tensor:
        if labels.ndim == 2 and not labels.is_floating_point():
            raise UnsupportedTaskError("The labels are multi-label. Create the model with `multi_label=True`.")
        if weights is None:
            return F.cross_entropy(logits, labels, reduction=reduction)
        # PyTorch's mean divides by the batch's total weight, which would underweight a class that few batches contain.
        losses = F.cross_entropy(logits, labels, weights.to(logits.dtype), reduction="none")
        return losses.mean() if reduction == "mean" else losses

    def compute_accuracy(self, logits: Tensor, labels: Tensor) -> Tensor:
        return (logits.argmax(1) == labels).float().mean()

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def encode_targets(self, labels: Tensor, num_classes: int, weights: Tensor | None) -> Tensor:
        """Return weighted one-hot targets, which mixup can interpolate. They align with `compute_log_probabilities`."""
        targets = labels[:, None] == torch.arange(num_classes, device=labels.device)
        return targets if weights is None else targets * weights

    def compute_log_probabilities(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(1)


class MultilabelObjective:
    """Sigmoid and binary cross-entropy, for `(batch, labels)` logits and targets. A target of -1 is unknown."""

    def compute_loss(self, logits: Tensor, labels: Tensor, reduction: str, weights: Tensor | None) -> Tensor:
        losses = compute_multilabel_losses(logits, labels)
        losses = (losses if weights is None else losses * torch.where(labels > 0.5, weights, 1)).mean(1)
        return losses.mean() if reduction == "mean" else losses

    def compute_accuracy(self, logits: Tensor, labels: Tensor) -> Tensor:
        return ((logits > 0) == labels).sum() / (labels >= 0).sum().clamp_min(1)

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def encode_targets(self, labels: Tensor, num_classes: int, weights: Tensor | None) -> Tensor:
        """Return a weighted indicator of each label's positive class, followed by one of its negative class."""
        return torch.cat([labels == 1 if weights is None else (labels == 1) * weights, labels == 0], 1)

    def compute_log_probabilities(self, logits: Tensor) -> Tensor:
        return F.logsigmoid(torch.cat([logits, -logits], 1))


class _MemberLayer(nn.Module):
    """A batched linear layer and ReLU on `(members, width, batch)` inputs, with the longest dimension last."""

    def __init__(self, members: int, inputs: int, outputs: int, dropout: float) -> None:
        super().__init__()
        bound = inputs**-0.5
        self.weight = nn.Parameter(torch.empty(members, outputs, inputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(members, outputs, 1).uniform_(-bound, bound))
        self.dropout = dropout

    def forward(self, columns: Tensor) -> Tensor:
        hidden = torch.baddbmm(self.bias, self.weight, columns).relu()
        # The members share one dropout mask, since sampling one each would cost as much as the matmul.
        return hidden * F.dropout(torch.ones_like(hidden[0]), self.dropout) if self.training else hidden


class ColumnValues(nn.Module):
    """Sums the encoded inputs of each numeric column to one increasing function of its value, which suits trees.

    `groups` has the index of the output to which each input is added.
    """

    groups: Tensor

    def __init__(self, groups: Sequence[int]) -> None:
        super().__init__()
        self.width = max(groups) + 1
        self.register_buffer("groups", torch.tensor(groups), persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        sums = inputs.new_zeros(inputs.shape[0], self.width)
        return sums.scatter_add(1, self.groups.expand(inputs.shape[0], -1), inputs)


def create_column_values(
    input_columns: Sequence[int], numeric_features: int | None, multi_label: bool
) -> ColumnValues | None:
    """Create the module for these arguments of `TableEnsemble`, or return None if it has no trees."""
    if numeric_features is None or multi_label:
        return None
    pairs = enumerate(pairwise(input_columns), 1)
    is_new = (index >= numeric_features or column != previous for index, (previous, column) in pairs)
    return ColumnValues(list(accumulate(is_new, initial=0)))


class TableMembers(nn.Module):
    """The MLPs of a `TableEnsemble`. `widths` lists the input width and then each hidden width."""

    def __init__(
        self, members: int, widths: Sequence[int], num_classes: int, dropout: float, columns: ColumnValues | None = None
    ) -> None:
        super().__init__()
        self.count, self.columns = members, columns
        self.layers = nn.Sequential(*(_MemberLayer(members, *sizes, dropout) for sizes in pairwise(widths)))
        # The members' output layers are concatenated, so that the filters find one head.
        self.head = nn.Linear(members * widths[-1], num_classes)
        nn.init.uniform_(self.head.weight, -(widths[-1] ** -0.5), widths[-1] ** -0.5)

    def compute_mean_logits(self, hidden: Tensor) -> Tensor:
        """Return the members' mean `(batch, classes)` logits, from the last `(members, width, batch)` activations."""
        return self.head(hidden.flatten(0, 1).T / self.count)

    def compute_member_logits(self, hidden: Tensor) -> Tensor:
        """Return `(members, classes, batch)` logits, from the last `(members, width, batch)` activations."""
        return self.head.weight.unflatten(1, (self.count, -1)).transpose(0, 1) @ hidden + self.head.bias[:, None]

    def forward(self, inputs: Tensor) -> Tensor:
        if self.columns is not None:
            # The filters capture this output.
            self.columns(inputs)
        return self.compute_mean_logits(self.layers(inputs.T.expand(self.count, -1, -1)))


class _Standardize(nn.Module):
    """Standardizes by running statistics of all training batches. Unlike batch norm, it uses them in training too."""

    mean: Tensor
    variance: Tensor
    count: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("variance", torch.ones(width))
        self.register_buffer("count", torch.zeros(()))

    @torch.no_grad()
    def _update_statistics(self, features: Tensor) -> None:
        fraction = len(features) / self.count.add_(len(features))
        shift = features.mean(0) - self.mean
        self.variance.lerp_(features.var(0, correction=0) + (1 - fraction) * shift.square(), fraction)
        self.mean.add_(fraction * shift)

    def forward(self, features: Tensor) -> Tensor:
        if self.training:
            self._update_statistics(features.to(self.mean.dtype))
        # The variance floor keeps a nearly constant feature from exploding when it starts to vary.
        return (features - self.mean) * (self.variance + 1e-3 * self.variance.sqrt().mean().square() + 1e-8).rsqrt()


def create_frozen_head(width: int, num_classes: int) -> nn.Module:
    """Create the head for a frozen backbone: standardization, dropout and a linear layer."""
    linear = nn.Linear(width, num_classes)
    # A small dataset gives too few steps to recover from a random initialization.
    nn.init.zeros_(linear.weight)
    return nn.Sequential(_Standardize(width), nn.Dropout(0.5), linear)


def create_plain_network(section: Mapping[str, Any], weights: Mapping[str, Tensor]) -> nn.Module | None:
    """Return a plain module with the `weights` of the model in a run's `section`, or None if its class has none."""
    net: nn.Module
    if section["_target_"] == "lightning_ensemble.models.TableEnsemble":
        shapes = [weight.shape for name, weight in weights.items() if name.endswith("weight")]
        widths = [shapes[0][2], *(shape[1] for shape in shapes[:-1])]
        input_columns = section.get("input_columns") or range(widths[0])
        columns = create_column_values(input_columns, section.get("numeric_features"), bool(section.get("multi_label")))
        net = TableMembers(shapes[0][0], widths, shapes[-1][0], 0.0, columns)
    elif section["_target_"] == "lightning_ensemble.models.FeatureClassifier":
        classes, width = weights["net.2.weight"].shape
        net = create_frozen_head(width, classes)
    else:
        return None
    model = nn.Sequential(OrderedDict(net=net))
    model.load_state_dict(weights)
    return model
