"""Decision trees as tensors, so that they run on any device and can be exported."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# A threshold may equal a training value. This margin keeps that value on its side under any rounding of the inputs.
_THRESHOLD_MARGIN = 1e-4


class Tree(NamedTuple):
    """One tree, with an entry per node and the root first. A row goes left if its feature is at most the threshold.

    Attributes:
        children: `(nodes, 2)` indices of the left and the right child. A leaf's are not positive.
        values: `(nodes, outputs)`.
    """

    features: NDArray[np.integer]
    thresholds: NDArray[np.floating]
    children: NDArray[np.integer]
    values: NDArray[np.floating]
    depth: int


class Forest(NamedTuple):
    """The nodes of several trees, with the roots first. A right child directly follows the left one.

    Attributes:
        left_children: `(nodes,)` indices. A leaf is its own left child, and has an infinite threshold.
        roots: `(trees,)` node indices.
        depth: The depth of the deepest tree, as a scalar.
    """

    features: Tensor
    thresholds: Tensor
    left_children: Tensor
    values: Tensor
    roots: Tensor
    depth: Tensor

    @classmethod
    def from_trees(cls, trees: Sequence[Tree]) -> Self:
        sizes = np.array([len(tree.features) for tree in trees])
        roots = sizes.cumsum() - sizes
        features, thresholds, children, values = (np.concatenate([tree[field] for tree in trees]) for field in range(4))
        is_leaf, children = children[:, 0] <= 0, children + roots.repeat(sizes)[:, None]
        order = np.concatenate([roots, children[~is_leaf].flatten()])
        left_children = order.argsort()[np.where(is_leaf, np.arange(len(is_leaf)), children[:, 0])]
        return cls(
            torch.tensor(np.where(is_leaf, 0, features)[order], dtype=torch.int32),
            torch.tensor(np.where(is_leaf, np.inf, thresholds + _THRESHOLD_MARGIN)[order], dtype=torch.float32),
            torch.tensor(left_children[order], dtype=torch.int32),
            torch.tensor(values[order], dtype=torch.float32),
            torch.arange(len(trees), dtype=torch.int32),
            torch.tensor(max(tree.depth for tree in trees)),
        )

    def compute_leaf_values(self, inputs: Tensor, depth: int) -> Tensor:
        """Return the `(batch, trees, outputs)` values for `(batch, features)` `inputs`.

        `depth` is the attribute as an integer, since reading it from a device would synchronize.
        """
        (row_count, width), tree_count = inputs.shape, self.roots.shape[0]
        row_starts = torch.arange(row_count, device=inputs.device) * width
        # One-dimensional tensors avoid reshaping in the loop, which would make an export much slower.
        offsets, cells = row_starts[:, None].expand(-1, tree_count).flatten(), inputs.flatten()
        nodes = self.roots.repeat(row_count)
        for _ in range(depth):
            values = cells.index_select(0, offsets + self.features.index_select(0, nodes))
            nodes = self.left_children.index_select(0, nodes) + (values > self.thresholds.index_select(0, nodes))
        return self.values.index_select(0, nodes).view(-1, tree_count, self.values.shape[1])
