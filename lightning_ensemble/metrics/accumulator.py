"""Accumulation of metrics over a Trainer's validation or test loaders, counting each sample once."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import reduce

import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from lightning_ensemble.data.sequential import to_loader_list
from lightning_ensemble.functional.evaluation import Sums, add_sums
from lightning_ensemble.tasks import Task
from lightning_ensemble.utilities.distributed import DistributedContext


def _count_unpadded_rows(loader: object) -> int | None:
    """Return this rank's number of non-padding samples, or None if `loader` has no `DistributedSampler`.

    A `DistributedSampler` pads some shards with repeated samples at the end, so that all have the same length.
    """
    batch_sampler = getattr(loader, "batch_sampler", None)
    for sampler in (getattr(loader, "sampler", None), getattr(batch_sampler, "sampler", None)):
        if isinstance(sampler, DistributedSampler):
            return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
    return None


def _concatenate_columns(batches: Collection[Collection[Tensor]]) -> list[Tensor]:
    return [torch.cat(column).cpu() for column in zip(*batches, strict=True)]


class LoaderAccumulator(ABC):
    """Accumulates sums, and optionally per-sample columns, over one evaluation run. `loader` is a loader's index."""

    def __init__(self, loaders: object, task: Task) -> None:
        self.task = task
        self.remaining_rows = dict(enumerate(map(_count_unpadded_rows, to_loader_list(loaders))))
        self.sums: defaultdict[int, Sums] = defaultdict(dict)
        self.stored_batches: defaultdict[int, list[tuple[Tensor, ...]]] = defaultdict(list)

    def count_rows(self, loader: int, labels: Tensor) -> Tensor:
        """Return the `(batch,)` mask of the labeled, non-padding rows. Call this once for every batch, in order."""
        counted = self.task.is_labeled(self.task.mask_unknown_classes(labels))
        if (remaining := self.remaining_rows.get(loader)) is None:
            return counted
        self.remaining_rows[loader] = remaining - len(labels)
        return counted & (torch.arange(len(labels), device=labels.device) < remaining)

    def _add_sums(self, loader: int, sums: Sums, counted: Tensor) -> None:
        self.sums[loader] = add_sums(self.sums[loader], sums | {"counted_rows": counted.sum()})

    @abstractmethod
    def _compute_metrics(self, task: Task, sums: Sums, columns: list[Tensor]) -> Mapping[str, Tensor | float]:
        """Return one loader's metrics, from its `sums` and its stored `columns` over all ranks."""

    def compute(self, ranks: DistributedContext, prefix: str, omitted: Collection[int] = ()) -> dict[str, Tensor]:
        """Return the metrics under Lightning's log names. Every rank must call this method.

        A loader has no metrics if it has no labeled sample, or if any rank lists it in `omitted`.
        """
        # The task is included because a rank without batches may not have inferred it.
        task, local_states = self.task.with_thresholds(None), {}
        for loader, sums in self.sums.items():
            cpu_sums = {name: value.cpu() for name, value in sums.items()}
            local_states[loader] = task, cpu_sums, _concatenate_columns(self.stored_batches[loader])
        states_by_rank, omitted_by_rank = zip(*ranks.gather((local_states, set(omitted))), strict=True)
        results = {}
        for loader in sorted(set().union(*states_by_rank).difference(*omitted_by_rank)):
            tasks, rank_sums, columns = zip(*(each[loader] for each in states_by_rank if loader in each), strict=True)
            sums = reduce(add_sums, rank_sums)
            if not sums["counted_rows"]:
                continue
            suffix = f"/dataloader_idx_{loader}" if len(self.remaining_rows) > 1 else ""
            for name, value in self._compute_metrics(tasks[0], sums, _concatenate_columns(columns)).items():
                results[prefix + name + suffix] = torch.as_tensor(value).to(ranks.device)
        return results


class MetricAccumulator(LoaderAccumulator):
    """Accumulates the metrics of `EnsembleEvaluator`, restricted to `names` unless it is None."""

    def __init__(self, loaders: object, task: Task, names: Collection[str] | None = None) -> None:
        super().__init__(loaders, task)
        self.names = names

    def add(self, loader: int, members: Tensor, labels: Tensor, combined: Tensor | None = None) -> None:
        """Add a batch. The tensors are those of `TaskMetrics.compute_sums`."""
        metrics, counted = self.task.metrics, self.count_rows(loader, labels)
        self._add_sums(loader, metrics.compute_sums(members, labels, combined, counted), counted)
        if metrics.stores_predictions:
            probabilities = members.mean(1) if combined is None else combined
            self.stored_batches[loader].append((probabilities.detach().float(), labels.clone(), counted))

    def _compute_metrics(self, task: Task, sums: Sums, columns: list[Tensor]) -> dict[str, Tensor]:
        values = task.metrics.compute_from_sums(sums)
        if columns:
            probabilities, labels, counted = columns
            values = task.metrics.compute_stored_metrics(probabilities[counted], labels[counted]) | values
        return {name: value for name, value in values.items() if self.names is None or name in self.names}
