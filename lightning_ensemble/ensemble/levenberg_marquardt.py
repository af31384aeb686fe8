"""The spectral paper's ensemble: small tanh networks, trained by Levenberg-Marquardt."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_ensemble.data.batches import Batch
from lightning_ensemble.ensemble.module import Ensemble
from lightning_ensemble.ensemble.plain_members import PlainMembers
from lightning_ensemble.ensemble.vectorization import Weights, share_stacked_weights, stack_weights
from lightning_ensemble.functional.levenberg_marquardt import INITIAL_DAMPING, run_levenberg_marquardt_step
from lightning_ensemble.tasks import Multiclass
from lightning_ensemble.utilities.distributed import DistributedContext
from lightning_ensemble.utilities.errors import UnsupportedSetupError


def _make_tanh_network(in_features: int, hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(in_features, hidden), nn.Tanh(), nn.Linear(hidden, 1))


class LevenbergMarquardtEnsemble(Ensemble):
    """Binary classifiers with one tanh layer and a sigmoid output. Each training batch is one optimizer iteration.

    Pass the whole training set as one batch, so that `max_epochs` counts iterations.

    Args:
        in_features: The number of inputs.
        members: The number of members in each run.
        hidden: The number of tanh units.
        penalty: The coefficient of the L2 penalty, which is added to the sum of squared errors.
        input_penalty: An additional L2 penalty on the input weights, which keeps the units smooth.
        settings: `combiner`, `runs` and `bootstrap`, as for `Ensemble`.
    """

    damping: Tensor
    penalty: Tensor

    def __init__(
        self,
        in_features: int,
        members: int = 50,
        hidden: int = 3,
        penalty: float = 0.0,
        input_penalty: float = 0.0,
        **settings: Any,
    ) -> None:
        super().__init__(partial(_make_tanh_network, in_features, hidden), members, **settings)
        is_input_weight = torch.tensor(([True] * in_features + [False]) * hidden + [False] * (hidden + 1))
        self.register_buffer("penalty", penalty + input_penalty * is_input_weight, persistent=False)
        self.register_buffer("damping", torch.full((len(self.members),), INITIAL_DAMPING))
        self._stack: Weights = {}
        self._dummy_weights: list[Tensor] = []

    def setup(self, stage: str) -> None:
        if stage == "fit" and self.is_distributed:
            raise UnsupportedSetupError(
                "Levenberg-Marquardt needs the whole training set in one batch. Use `devices=1`."
            )
        super().setup(stage)

    def restart(self, ranks: DistributedContext) -> None:
        super().restart(ranks)
        self.damping.fill_(INITIAL_DAMPING)

    def configure_optimizers(self) -> Optimizer:
        """Return a dummy optimizer, so that Lightning counts steps. `training_step` updates the weights itself."""
        self._stack = share_stacked_weights(list(self.members))
        self._dummy_weights = [torch.zeros(1, device=self.device, requires_grad=True)]
        return torch.optim.SGD(self._dummy_weights)

    @contextmanager
    def cache_stacked_weights(self) -> Iterator[None]:
        """Stack the members' weights once for all predictions in the block: for thousands, that dominates the time."""
        engine = self.engine
        assert isinstance(engine, PlainMembers)
        with torch.no_grad():
            engine.leaf_weights = stack_weights(list(self.members))
            try:
                yield
            finally:
                engine.leaf_weights = None

    def configure_gradient_clipping(self, *_: object, **__: object) -> None:
        """Do nothing, since there are no gradients to clip."""

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        task = Multiclass(2)
        labels = task.encode_targets(batch[1])
        task.validate_labels(labels)
        input_weights, hidden_bias, output_weights, output_bias = (weight.detach() for weight in self._stack.values())
        hidden_layer = torch.cat([input_weights, hidden_bias[..., None]], 2)
        blocks = [hidden_layer.flatten(1), output_weights[:, 0], output_bias]
        weights = torch.cat(blocks, 1)
        counts = self.get_batch_counts()
        if counts is not None or (labels < 0).any():
            counts = (labels >= 0).expand(len(weights), -1) * (1 if counts is None else counts.T.to(labels.device))
        errors = run_levenberg_marquardt_step(weights, self.damping, batch[0], labels, counts, self.penalty)
        for block, values in zip(blocks, weights.split([block.shape[1] for block in blocks], 1), strict=True):
            block.copy_(values)
        input_weights.copy_(hidden_layer[..., :-1])
        hidden_bias.copy_(hidden_layer[..., -1])
        loss = errors.mean() / len(labels)
        self.log("ensemble/train_loss", loss, prog_bar=True)
        # A gradient scaler raises for an optimizer with no gradient, so the dummy optimizer gets a zero gradient.
        return loss + 0 * self._dummy_weights[0].sum()
