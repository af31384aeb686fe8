"""The saved description of a model: its head, the layers that are captured, and its task."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from lightning_ensemble.adapters.pooling import LayerSpec
from lightning_ensemble.serialization.schemas import define_schema
from lightning_ensemble.tasks import Task

# The key of the concatenated inputs of the feature layers. No module has this name.
HEAD_INPUT = "<head input>"

# How a layer's input becomes features: flattened per sample ("flat"), averaged over a convolution's positions
# ("pooled"), or unchanged ("whole"). "none" is for an input that holds no features, such as an embedding's indices.
Pooling = Literal["flat", "pooled", "whole", "none"]

# One entry of a `LogitTransform`: {"head": name}, or an operation's "function", "args", "kwargs" and "item". A
# transform that is unsavable has its heads, followed by {"unsavable": the names of its operations}.
type Step = dict[str, Any]


def pool_features(tensor: Tensor, pooling: Pooling) -> Tensor:
    """Reduce `(batch, ...)` to `(batch, features)`. For "whole" and "none", return `tensor` unchanged."""
    if pooling in ("whole", "none") or tensor.ndim == 2:
        return tensor
    return tensor.flatten(2).mean(2) if pooling == "pooled" else flatten_rows(tensor)


def flatten_rows(tensor: Tensor) -> Tensor:
    """Flatten `(rows, ...)` to `(rows, columns)`."""
    return tensor.reshape(tensor.shape[0], math.prod(tensor.shape[1:]))


@define_schema("head", feature_layer="tap", pooling="features")
@dataclass(frozen=True)
class Branch:
    """A module that outputs logits, the layer whose input the probes read, and the pooling of that input."""

    head: str
    feature_layer: str
    pooling: Pooling = "flat"


@define_schema("steps", "operations", "uses_labels", is_one_vs_rest="one_against_rest")
@dataclass(frozen=True, eq=False)
class LogitTransform:
    """The operations that compute the base model's logits from its head outputs.

    Attributes:
        steps: The heads and the operations, in order. If empty, the head's output is the logits.
        operations: The names of the operations in the user's step. A tensor with the same ones is used unchanged.
        uses_labels: Whether the user's logits depend on the label, as with a margin. `steps` never does.
        is_one_vs_rest: Whether each class has a separate sigmoid instead of a shared softmax.
    """

    steps: list[Step] = field(default_factory=list)
    operations: tuple[str, ...] = ()
    uses_labels: bool = False
    is_one_vs_rest: bool = False

    @property
    def is_replayable(self) -> bool:
        """Whether `steps` can compute the logits without the user's code."""
        return not any("unsavable" in step for step in self.steps)

    @property
    def head_call_count(self) -> int:
        """The number of head calls from which the logits are computed."""
        return max(1, sum("head" in step for step in self.steps))


@define_schema(
    "head",
    "task",
    "branches",
    "is_resized",
    "layers",
    "transform",
    "is_traced",
    feature_layer="tap",
    pooling="features",
)
@dataclass(frozen=True)
class ModelSpec:
    """Describes where a model's features and logits are. `head`, `feature_layer` and `pooling` are the main `Branch`.

    Attributes:
        branches: The other heads, whose outputs the model combines with the main one's.
        is_resized: Whether the head module outputs an embedding or extra columns. The head's output is then the first
            tensor with `num_outputs` columns that the user's code computes from it, such as its product with a matrix
            of class centers.
        layers: The inner layers, whose outputs are also captured.
        is_traced: Whether a trace of the user's step produced this description.
    """

    head: str
    feature_layer: str
    task: Task
    pooling: Pooling = "flat"
    branches: tuple[Branch, ...] = ()
    is_resized: bool = False
    layers: tuple[LayerSpec, ...] = ()
    transform: LogitTransform = field(default_factory=LogitTransform, compare=False)
    is_traced: bool = True

    @property
    def num_outputs(self) -> int:
        """The width of the model's output."""
        return self.task.num_outputs

    @property
    def layer_names(self) -> list[str]:
        """The keys of the captured features."""
        return [HEAD_INPUT, *(layer.name for layer in self.layers)]

    @property
    def all_branches(self) -> list[Branch]:
        """The main branch, followed by the other branches."""
        return [Branch(self.head, self.feature_layer, self.pooling), *self.branches]

    @property
    def head_names(self) -> list[str]:
        """The name of each branch's head, the main one first."""
        return [branch.head for branch in self.all_branches]
