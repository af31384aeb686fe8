"""`Ensemble`, which combines and evaluates the predictions of its members."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, Self, get_args

import torch
from torch import Tensor, nn

from lightning_ensemble.adapters.runtime import Runtime, TrainerRuntime
from lightning_ensemble.data.batches import Arguments, Batch, ReadBatch, clone_batch, list_input_selectors
from lightning_ensemble.data.datamodules import wrap_training_loader
from lightning_ensemble.data.sequential import SequentialLoader, make_sequential_loader
from lightning_ensemble.ensemble.factory import MemberFactory, ModelIterator, check_distinct, check_member_types
from lightning_ensemble.ensemble.members import EvaluationStep
from lightning_ensemble.ensemble.plain_members import Loss, MakeOptimizer
from lightning_ensemble.ensemble.training import MemberGroup
from lightning_ensemble.features.extraction import map_batches_gathered
from lightning_ensemble.functional.combining import majority, spectral_bias, spectral_combination
from lightning_ensemble.functional.spectral import spectral_weights
from lightning_ensemble.metrics.accumulator import MetricAccumulator
from lightning_ensemble.tasks import IGNORED, Task
from lightning_ensemble.utilities.distributed import DistributedContext
from lightning_ensemble.utilities.isolation import evaluate_in_isolation

CombinerRule = Literal["mean", "majority", "spectral"]
COMBINERS = get_args(CombinerRule)


class Combiner(nn.Module):
    """Combines each of `groups` consecutive groups of `size` members. An unfitted spectral rule is the mean."""

    weights: Tensor
    bias: Tensor

    def __init__(self, rule: CombinerRule, groups: int, size: int) -> None:
        super().__init__()
        if rule not in COMBINERS:
            raise ValueError(f"Expected `combiner` to be one of {COMBINERS}, but got {rule!r}.")
        self.rule = rule
        self.register_buffer("weights", torch.ones(groups, size))
        self.register_buffer("bias", torch.zeros(groups, 1))
        self.register_load_state_dict_pre_hook(_resize_bias)

    def forward(self, probabilities: Tensor, task: Task | None = None) -> Tensor:
        """Combine `(batch, groups * size, classes)` probabilities into `(batch, groups, classes)`.

        Without a `task`, the rows must already be single-label.
        """
        grouped = probabilities.unflatten(1, self.weights.shape)
        if self.rule == "mean" or grouped.shape[2] == 1:
            return grouped.mean(2)
        if task is not None:
            return task.from_single_label_rows(self(task.to_single_label_rows(probabilities)))
        return majority(grouped) if self.rule == "majority" else spectral_combination(grouped, self.weights, self.bias)

    def reset(self) -> None:
        self.weights.fill_(1)
        self.bias.zero_()

    def fit(self, probabilities: Tensor, labels: Tensor, ranks: DistributedContext) -> None:
        """Fit the spectral rule to single-label `(rows, groups * size, classes)` probabilities."""
        if self.weights.shape[1] == 1:
            return
        groups = probabilities.unflatten(1, self.weights.shape).unbind(1)
        weights = [spectral_weights(group.argmax(2), labels, ranks=ranks) for group in groups]
        bias = [spectral_bias(group, labels, weight) for group, weight in zip(groups, weights, strict=True)]
        with torch.inference_mode(False):
            self.weights = torch.stack(weights).to(self.weights)
            self.bias = torch.stack(bias).to(self.bias)


def _resize_bias(combiner: Combiner, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Resize `bias` before loading, since the number of classes is unknown until the combiner is fitted or loaded."""
    if (saved := state.get(f"{prefix}bias")) is not None:
        combiner.bias = combiner.bias.new_zeros(saved.shape)


class Ensemble(MemberGroup):
    """Trains several classifiers, its members, in one fit, and combines their predictions.

    The members share each batch, and otherwise train as they would alone. Calling the Ensemble with a member's inputs
    gives `(batch, classes)` probabilities.

    Args:
        make_member: Builds one member. A LightningModule is trained by its own `training_step` and
            `configure_optimizers`. A plain module is trained by `loss` and `optimizer`, vectorized if that is faster.
        members: The number of members in each run.
        loss: For plain members, maps `(batch, outputs)` outputs and the target to the mean loss. The default is
            cross-entropy, or binary cross-entropy in a multi-label task.
        optimizer: For plain members, maps parameters to an optimizer, or to anything that `configure_optimizers` may
            return. The default is Adam with a learning rate of 1e-3.
        combiner: "mean" averages the members' probabilities, and "majority" counts their votes. "spectral" weights the
            members, with weights that are fitted on the training set.
        bootstrap: Whether each member trains on its own bootstrap sample. This requires an `IndexedDataModule`.
        runs: The number of groups of `members`. Each group is combined first, and then the groups are.
        read_batch: `batch -> (inputs, labels)`, for batches whose structure cannot be inferred.
        multi_label: Whether each output is a label with an independent probability. By default, it is inferred from the
            first labeled data. It is saved with the weights.

    Example:
        >>> ensemble = Ensemble(lambda: nn.Linear(4, 3), members=5)
        >>> ensemble(torch.zeros(2, 4)).shape, ensemble.member_probabilities(torch.zeros(2, 4)).shape
        (torch.Size([2, 3]), torch.Size([2, 5, 3]))
    """

    def __init__(
        self,
        make_member: Callable[[], nn.Module],
        members: int = 10,
        *,
        loss: Loss | None = None,
        optimizer: MakeOptimizer | None = None,
        combiner: CombinerRule = "mean",
        bootstrap: bool = False,
        runs: int = 1,
        read_batch: ReadBatch | None = None,
        multi_label: bool | None = None,
    ) -> None:
        if isinstance(make_member, nn.Module):
            raise TypeError("Expected `make_member` to build a member, but got a module. Pass `lambda: MyModel()`.")
        if members < 1 or runs < 1:
            raise ValueError(f"Expected `members` and `runs` to be at least 1, but got {members} and {runs}.")
        models = [make_member() for _ in range(members * runs)]
        check_member_types(models)
        factory = MemberFactory(None if isinstance(make_member, ModelIterator) else make_member)
        if factory.make_member is not None:
            check_distinct(models)
        super().__init__(factory, models, loss, optimizer, bootstrap, read_batch, multi_label)
        self.runs = runs
        self.within_runs = Combiner(combiner, runs, members)
        self.across_runs = Combiner(combiner, 1, runs)
        # The filters set this while they override the members' logits.
        self.decision_thresholds: Tensor | None = None
        self._combiner_step: int | None = None
        self._accumulator: MetricAccumulator | None = None

    @classmethod
    def from_members(cls, members: Iterable[nn.Module], **settings: Any) -> Self:
        """Combine models that are already trained.

        Args:
            members: The models. They are not copied.
            **settings: Passed to the constructor, such as `combiner` and `runs`.

        Returns:
            An Ensemble, in evaluation mode if all the models are. It has no factory, so it cannot train in rounds.
        """
        models = list(members)
        runs = settings.get("runs", 1)
        if runs < 1 or len(models) % runs:
            raise ValueError(
                f"Expected the members to divide evenly into `runs={runs}` groups, but got {len(models)} members. "
                "Change `runs`, or add or remove members."
            )
        ensemble = cls(ModelIterator(models), len(models) // runs, **settings)
        ensemble.training = any(member.training for member in models)
        return ensemble

    def forward(self, *args: object, **kwargs: object) -> Tensor:
        """Predict with all members, and combine their predictions.

        Args:
            *args: A member's inputs, with the batch first.
            **kwargs: A member's keyword inputs.

        Returns:
            `(batch, classes)` probabilities.
        """
        return self.combine(self.member_probabilities(*args, **kwargs))

    def member_probabilities(self, *args: object, **kwargs: object) -> Tensor:
        """Predict with each member separately.

        Args:
            *args: A member's inputs, with the batch first.
            **kwargs: A member's keyword inputs.

        Returns:
            `(batch, members, classes)` probabilities. With several runs, the members are ordered by run.
        """
        return self.engine.predict_probabilities(Arguments(args, kwargs) if args and kwargs else args or kwargs)

    def combine(self, probabilities: Tensor, task: Task | None = None) -> Tensor:
        """Reduce `(batch, members, classes)` probabilities to `(batch, classes)`: within each run, then across runs."""
        return self.combine_with_voters(probabilities, task or self.get_task(probabilities.shape[2]))[0]

    def combine_with_voters(self, probabilities: Tensor, task: Task) -> tuple[Tensor, Tensor]:
        """Return the result of `combine`, and the probabilities of the runs or, with a single run, of the members."""
        run_probabilities = self.within_runs(probabilities, task)
        voters = probabilities if self.runs == 1 else run_probabilities
        return self.across_runs(run_probabilities, task)[:, 0], voters

    def find_task(self, runtime: Runtime, loader: SequentialLoader, infers_multi_label: bool = True) -> Task:
        """Return the task of the members on `loader`, on every rank, including one that gets no batch.

        With `infers_multi_label`, the targets of `loader` first set `multi_label` if it is None.
        """
        batch = runtime.get_example_batch(loader)
        with runtime.use_eval_mode(), runtime.autocast():
            if infers_multi_label:
                self._infer_multi_label(runtime, batch, lambda: loader)
            with evaluate_in_isolation(self.members[0]):
                return self.engine.read_labels_and_task(clone_batch(batch))[1]

    def fit_combiner(self, loader: Iterable[Batch]) -> None:
        """Fit the spectral combiner. The other combiners have nothing to fit.

        A Trainer's fit does this automatically, so it is mainly needed after `from_members`.

        Args:
            loader: Labeled batches, usually the training set.
        """
        self.fit_combiner_with(Runtime(self), make_sequential_loader(loader))

    def fit_combiner_with(self, runtime: Runtime, loader: SequentialLoader) -> None:
        """Like `fit_combiner`, with the device, precision and ranks of `runtime`."""
        if self.within_runs.rule != "spectral":
            return
        task = self.find_task(runtime, loader)
        probabilities, labels = map_batches_gathered(
            runtime, loader, lambda batch: self.engine.predict_batch(batch)[:2], "Fitting the combiner"
        )
        task.validate_labels(labels)
        is_known = labels.flatten() != IGNORED
        probabilities = task.to_single_label_rows(probabilities)[is_known].to(self.seed.device)
        labels = labels.flatten()[is_known].long().to(self.seed.device)
        self.within_runs.fit(probabilities, labels, runtime.ranks)
        self.across_runs.fit(self.within_runs(probabilities), labels, runtime.ranks)

    def restart(self, ranks: DistributedContext) -> None:
        super().restart(ranks)
        self.within_runs.reset()
        self.across_runs.reset()

    def on_fit_start(self) -> None:
        super().on_fit_start()
        self._combiner_step = None

    def _refresh_combiner(self) -> None:
        """Refit the spectral combiner if it is stale. With several rounds, the callback fits it instead."""
        step = self.trainer.global_step
        if self.within_runs.rule == "spectral" and self.round_plan.count == 1 and self._combiner_step != step:
            self.fit_combiner_with(TrainerRuntime(self.trainer), wrap_training_loader(self.trainer))
            self._combiner_step = step

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        super().on_train_batch_end(outputs, batch, batch_idx)
        trainer = self.trainer
        is_last_epoch = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
        # If the end of the fit is predictable, refit before the last validation and checkpoint.
        if is_last_epoch or trainer.global_step == trainer.max_steps:
            self._refresh_combiner()

    def on_train_end(self) -> None:
        self._refresh_combiner()
        super().on_train_end()

    def _evaluate_batch(
        self, step: EvaluationStep, loaders: object, batch: Batch, index: int, loader_index: int
    ) -> None:
        # Once a fit has started, its training data has determined the task.
        if self._accumulator is None and (self._is_first_batch or self.trainer.state.fn != "fit"):
            self._inspect_step_batch(batch, loaders, loader_index)
        probabilities, labels, task = self.engine.predict_batch(batch, (step, index, loader_index))
        if step == "test_step":
            labels = task.mask_unknown_classes(labels)
        combined, voters = self.combine_with_voters(probabilities, task)
        self._accumulator = self._accumulator or MetricAccumulator(
            loaders, task.with_thresholds(self.decision_thresholds)
        )
        self._accumulator.add(loader_index, voters, labels, combined)

    def _log_metrics(self, prefix: str, loaders: object) -> None:
        # A rank that had no batch must still join the collectives. It adds no rows, so `num_outputs` has no effect.
        accumulator = self._accumulator or MetricAccumulator(loaders, self.get_task(num_outputs=2))
        self._accumulator = None
        values = accumulator.compute(TrainerRuntime(self.trainer).ranks, prefix)
        self.log_dict(values, sync_dist=True, add_dataloader_idx=False)

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate_batch("validation_step", self.trainer.val_dataloaders, batch, batch_idx, dataloader_idx)

    def on_validation_epoch_end(self) -> None:
        super().on_validation_epoch_end()
        self._log_metrics("ensemble/val_", self.trainer.val_dataloaders)

    def test_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate_batch("test_step", self.trainer.test_dataloaders, batch, batch_idx, dataloader_idx)

    def on_test_epoch_end(self) -> None:
        super().on_test_epoch_end()
        self._log_metrics("ensemble/test_", self.trainer.test_dataloaders)

    def predict_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        if isinstance(batch, Tensor):
            return self(batch)
        if batch_idx == 0:
            self._inspect_step_batch(batch, self.trainer.predict_dataloaders, dataloader_idx)
        read_batch = self.engine.read_batch
        inputs = read_batch(batch)[0] if read_batch else list_input_selectors(self.members[0], batch)[0](batch)
        return self.combine(self.engine.predict_probabilities(inputs))
