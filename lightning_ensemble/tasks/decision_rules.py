"""Fitted decision rules that choose one class. They use only operations that ONNX has."""

from abc import ABC, abstractmethod
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightning_ensemble.functional.decisions import reweight_classes


class DecisionRule(ABC):
    """Maps `(batch, classes)` probabilities to `(batch,)` classes. Its attributes are tensors on the CPU."""

    kind: ClassVar[str]

    @abstractmethod
    def __call__(self, probabilities: Tensor) -> Tensor: ...

    def describe_parameters(self) -> dict[str, Any]:
        """Return the rule's `kind` and its attributes, as JSON values."""
        return {"kind": self.kind} | {name: tensor.tolist() for name, tensor in vars(self).items()}


@dataclass(frozen=True, eq=False)
class ThresholdRule(DecisionRule):
    """Predicts the first of `classes` whose probability is above its entry in `thresholds`, or else the most likely."""

    classes: Tensor
    thresholds: Tensor

    kind = "thresholds"

    def __call__(self, probabilities: Tensor) -> Tensor:
        classes, thresholds = self.classes.to(probabilities.device), self.thresholds.to(probabilities.device)
        is_above = probabilities.index_select(1, classes) > thresholds
        priorities = is_above * torch.arange(len(classes), 0, -1, dtype=torch.float32, device=classes.device)
        first_class = classes.index_select(0, priorities.argmax(1))
        return torch.where(priorities.amax(1) > 0, first_class, probabilities.argmax(1))


@dataclass(frozen=True, eq=False)
class ScoreRule(DecisionRule):
    """Predicts `argmax(reweight_classes(probabilities, weights) * scale - offset)`. Each tensor is `(classes,)`.

    A masked class, whose probability is 0, is never predicted.
    """

    weights: Tensor
    scale: Tensor
    offset: Tensor

    kind = "scores"

    def __call__(self, probabilities: Tensor) -> Tensor:
        weights, scale, offset = (tensor.to(probabilities.device) for tensor in (self.weights, self.scale, self.offset))
        scores = reweight_classes(probabilities, weights) * scale - offset
        return scores.masked_fill(probabilities == 0, -torch.inf).argmax(1)


@dataclass(frozen=True, eq=False)
class CostRule(DecisionRule):
    """Predicts `argmin(probabilities @ costs)`."""

    costs: Tensor

    kind = "costs"

    def __call__(self, probabilities: Tensor) -> Tensor:
        costs = self.costs.to(probabilities.device)
        # Under autocast, a matmul would round the expected costs to half precision.
        with nullcontext() if torch.compiler.is_compiling() else torch.autocast(costs.device.type, enabled=False):
            return (probabilities.float() @ costs).argmin(1)
