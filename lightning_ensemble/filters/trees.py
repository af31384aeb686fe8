"""The logit sources of the `table` recipe: scikit-learn's gradient boosting and extra trees on the table's columns.

Trees and networks make different errors, so their stack has a lower log loss than either.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_ensemble.adapters.base import ModelOutput
from lightning_ensemble.filters.sources import FitContext, LogitSource, SourceOutput
from lightning_ensemble.functional.trees import Forest, Tree
from lightning_ensemble.models.networks import COLUMNS_LAYER
from lightning_ensemble.tasks import Task
from lightning_ensemble.utilities import internals
from lightning_ensemble.utilities.errors import import_optional

# The trees train on a random subset with at most this many values, which bounds their time and memory.
_MAX_VALUES = 2**24
# Gradient boosting's iteration count, depth, minimum leaf size and L2 penalty, by the maximum row count.
_BOOSTING_SETTINGS = {2000: (60, 4, 2, 1), 20_000: (80, 6, 2, 1), math.inf: (200, 7, 5, 5)}
# Each boosting iteration fits a tree per class. With more classes than this, there are fewer iterations.
_MAX_UNREDUCED_CLASSES = 4
_MIN_ITERATIONS, _MAX_BOOSTED_CLASSES = 25, 30
_EXTRA_TREE_COUNT, _MAX_EXTRA_TREE_DEPTH, _MAX_EXTRA_TREE_ROWS = 32, 18, 50_000
# A split considers half the columns, up to this many, and at least the square root of their number.
_MAX_SPLIT_CANDIDATES = 12
# The limit on an extra tree's leaves times its classes, which bounds the size of the saved file.
_MAX_LEAF_VALUES = 2**13
# The weight of the class frequencies in each extra tree's leaf, since a class may be in none of a row's leaves.
_SMOOTHING = 0.02


class TreeSource(LogitSource):
    """A forest on the output of `COLUMNS_LAYER`, for exclusive classes. It predicts without scikit-learn."""

    layer = COLUMNS_LAYER

    def __init__(self, name: str, task: Task, tensors: Mapping[str, Tensor]) -> None:
        super().__init__(name, task, tensors)
        self.max_depth = int(tensors["depth"])

    @classmethod
    @abstractmethod
    def fit_tensors(
        cls, inputs: NDArray[np.float32], labels: NDArray[np.int64], class_count: int, seed: int
    ) -> dict[str, Tensor]:
        """Return the fields of a `Forest` and any other state, or an empty dict if the method does not apply."""

    @classmethod
    def fit(cls, context: FitContext) -> Sequence[Self]:
        train, seed = context.train, context.settings.seed
        columns = train.layers[COLUMNS_LAYER]
        rows = context.sample_training_rows(max(_MAX_VALUES // columns.local.shape[1], context.task.num_classes))
        inputs, labels = columns.gather_rows(rows).cpu().float().numpy(), train.labels[rows].numpy()
        tensors = None
        with context.ranks.synchronize_errors():
            if context.ranks.rank == 0:
                tensors = cls.fit_tensors(inputs, labels, context.task.num_classes, seed % 2**32)
        tensors = context.ranks.broadcast_object(tensors)
        return [cls(cls.kind, context.task, tensors)] if tensors else []

    @property
    def prior_fractions(self) -> tuple[float, ...]:
        # Each forest then starts with about a third of the total weight.
        return (4.0,)

    def compute_leaf_values(self, output: ModelOutput) -> Tensor:
        """Return the `(batch, trees, outputs)` values of each row's leaves."""
        forest = Forest(*self.get_tensors(*Forest._fields))
        return forest.compute_leaf_values(output.layers[COLUMNS_LAYER].float(), self.max_depth)


class BoostedTrees(TreeSource):
    """Histogram gradient boosting. `classes` maps the sums of its trees to the logits, and `bias` is added."""

    kind = "gradient_boosting"

    @classmethod
    def fit_tensors(
        cls, inputs: NDArray[np.float32], labels: NDArray[np.int64], class_count: int, seed: int
    ) -> dict[str, Tensor]:
        if class_count > _MAX_BOOSTED_CLASSES:
            return {}
        max_rows = min(row_count for row_count in _BOOSTING_SETTINGS if len(labels) <= row_count)
        iterations, depth, leaf_size, penalty = _BOOSTING_SETTINGS[max_rows]
        iterations = min(iterations, max(iterations * _MAX_UNREDUCED_CLASSES // class_count, _MIN_ITERATIONS))
        model = import_optional("sklearn.ensemble", "recipes").HistGradientBoostingClassifier(
            learning_rate=max(0.1, 7 / iterations),
            max_iter=iterations,
            max_depth=depth,
            min_samples_leaf=leaf_size,
            l2_regularization=penalty,
            max_features=0.3,
            early_stopping=False,
            random_state=seed,
        )
        nodes_by_tree, baseline = internals.get_boosting_nodes(model.fit(inputs, labels))
        trees = [
            Tree(
                nodes["feature_idx"],
                nodes["num_threshold"],
                np.stack([nodes["left"], nodes["right"]], 1).astype(np.int64),
                nodes["value"][:, None],
                int(nodes["depth"].max()),
            )
            for nodes in nodes_by_tree
        ]
        # Two classes have one tree per iteration, which predicts the log-odds of the second.
        classes = torch.eye(class_count)[model.classes_[-len(baseline) :]]
        is_absent = torch.from_numpy(np.bincount(labels, minlength=class_count) == 0)
        bias = (torch.tensor(baseline).float() @ classes).masked_fill(is_absent, -2 * math.log(len(labels)))
        return Forest.from_trees(trees)._asdict() | {"classes": classes, "bias": bias}

    def forward(self, output: ModelOutput) -> SourceOutput:
        classes, bias = self.get_tensors("classes", "bias")
        sums = self.compute_leaf_values(output)[:, :, 0].unflatten(1, (-1, classes.shape[0])).sum(1)
        return SourceOutput(((sums[:, :, None] * classes).sum(1) + bias)[:, None])


class ExtraTrees(TreeSource):
    """Extremely randomized trees, whose leaves hold class frequencies."""

    kind = "extra_trees"

    @classmethod
    def fit_tensors(
        cls, inputs: NDArray[np.float32], labels: NDArray[np.int64], class_count: int, seed: int
    ) -> dict[str, Tensor]:
        inputs, labels = inputs[:_MAX_EXTRA_TREE_ROWS], labels[:_MAX_EXTRA_TREE_ROWS]
        model = import_optional("sklearn.ensemble", "recipes").ExtraTreesClassifier(
            _EXTRA_TREE_COUNT,
            max_depth=_MAX_EXTRA_TREE_DEPTH,
            min_samples_leaf=max(1, len(labels) * class_count // _MAX_LEAF_VALUES),
            max_features=max(min(inputs.shape[1] // 2, _MAX_SPLIT_CANDIDATES), math.isqrt(inputs.shape[1])),
            n_jobs=torch.get_num_threads(),
            random_state=seed,
        )
        structures = [estimator.tree_ for estimator in model.fit(inputs, labels).estimators_]
        classes = np.eye(class_count, dtype=np.float32)[model.classes_]
        frequencies = (np.bincount(labels, minlength=class_count) + 0.5) / len(labels)
        trees = [
            Tree(
                tree.feature,
                tree.threshold,
                np.stack([tree.children_left, tree.children_right], 1),
                tree.value[:, 0] @ classes + _SMOOTHING * frequencies,
                tree.max_depth,
            )
            for tree in structures
        ]
        return Forest.from_trees(trees)._asdict()

    def forward(self, output: ModelOutput) -> SourceOutput:
        return SourceOutput(self.compute_leaf_values(output).mean(1, keepdim=True).log())
