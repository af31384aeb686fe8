"""Evaluation of a model that has no filters on a dataset."""

from torch import Tensor

from lightning_ensemble.adapters.factory import AdapterOptions, create_adapter
from lightning_ensemble.adapters.runtime import Runtime
from lightning_ensemble.data.batches import Batch
from lightning_ensemble.data.sequential import SequentialLoader
from lightning_ensemble.ensemble.module import Ensemble
from lightning_ensemble.features.extraction import map_labeled_batches
from lightning_ensemble.metrics.comparison import Comparison


def compare_classifiers(runtime: Runtime, loader: SequentialLoader) -> Comparison:
    """Compare an Ensemble with its first member on `loader`, or any other model with itself."""
    model = runtime.model
    if isinstance(model, Ensemble):
        return _compare_with_first_member(runtime, model, loader)
    adapter = create_adapter(runtime, model, loader, AdapterOptions(), allows_unknown_classes=True)
    task = adapter.spec.task

    def predict_batch(batch: Batch) -> tuple[Tensor, ...]:
        output, labels = adapter.forward_batch(batch)
        return task.to_probabilities(output.logits), labels

    (base, labels), origins = map_labeled_batches(runtime, task, loader, predict_batch)
    return Comparison(task, base, base, base[:, None], labels, "the model", "Members", kind="model", origins=origins)


def _compare_with_first_member(runtime: Runtime, ensemble: Ensemble, loader: SequentialLoader) -> Comparison:
    task = ensemble.find_task(runtime, loader)

    def predict_batch(batch: Batch) -> tuple[Tensor, ...]:
        probabilities, labels, _ = ensemble.engine.predict_batch(batch)
        combined, voters = ensemble.combine_with_voters(probabilities, task)
        return probabilities[:, 0], combined, voters, task.mask_unknown_classes(labels)

    (base, combined, voters, labels), origins = map_labeled_batches(runtime, task, loader, predict_batch)
    voter_name = "Members" if ensemble.runs == 1 else "Runs"
    return Comparison(task, base, combined, voters, labels, "its first member", voter_name, origins=origins)
