"""Inference of an Ensemble's task, and validation of the targets of its first training batch.

Training targets vary more than validation labels: those of mixup and distillation resemble regression targets. So they
are rejected only if nothing else shows that the members are classifiers.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_ensemble.adapters.factory import has_multilabel_targets
from lightning_ensemble.adapters.runtime import Runtime, TrainerRuntime, fetch_first_batch
from lightning_ensemble.data.batches import Batch, clone_batch, find_tensors
from lightning_ensemble.data.datamodules import ProjectData
from lightning_ensemble.data.sequential import SequentialLoader
from lightning_ensemble.ensemble.members import Members
from lightning_ensemble.tasks.multiclass import SUM_TOLERANCE
from lightning_ensemble.tasks.multilabel import is_multilabel_target
from lightning_ensemble.utilities.error_handling import raise_resource_error
from lightning_ensemble.utilities.errors import UnsupportedSetupError, UnsupportedTaskError
from lightning_ensemble.utilities.isolation import evaluate_in_isolation
from lightning_ensemble.utilities.lightning_compat import Trainer
from lightning_ensemble.utilities.seeding import preserve_rng_state


def _is_one_column(scores: Tensor) -> bool:
    return scores.shape[1:].numel() == 1


def _is_single_label_loss(name: str, scores: Tensor, target: Any) -> bool:
    """Return whether a call of the torch function `name` treats each row of `scores` as single-label logits."""
    if name in ("cross_entropy", "nll_loss") and scores.ndim == 2:
        return not target.is_floating_point() or bool(((target.sum(1) - 1).abs() <= SUM_TOLERANCE).all())
    if name in ("log_softmax", "kl_div"):
        return scores.ndim == 2
    if name.startswith("binary_cross_entropy") and _is_one_column(scores):
        # Hard targets are inconclusive: they may be one column of multi-label targets.
        return bool(((target >= 0) & (target <= 1)).all() and (target != target.round()).any())
    return name == "log_sigmoid" and _is_one_column(scores)


class _LossFound(BaseException):
    """Aborts the user's step at its loss, before any further side effect."""


class _LossDetector(TorchFunctionMode):
    def __init__(self, predicate: Callable[[str, Tensor, Any], bool]) -> None:
        super().__init__()
        self.predicate = predicate

    def __torch_function__(self, func: Any, types: object, args: Sequence[object] = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        arguments = dict(zip(("input", "target"), args, strict=False)) | kwargs
        name, scores = getattr(func, "__name__", ""), arguments.get("input")
        if isinstance(scores, Tensor) and self.predicate(name, scores, arguments.get("target")):
            raise _LossFound
        return func(*args, **kwargs)


def _calls_function(predicate: Callable[[str, Tensor, Any], bool], run: Callable[[], object]) -> bool:
    try:
        with _LossDetector(predicate):
            run()
    except _LossFound:
        return True
    return False


def calls_softmax(run: Callable[[], object]) -> bool:
    """Return whether `run` calls a softmax-based loss."""
    return _calls_function(lambda name, *_: name in ("cross_entropy", "log_softmax", "kl_div"), run)


def _has_signed_labels(batch: Batch) -> bool:
    """Return whether `batch` has labels of -1 and 1, as for a hinge loss, or -1 for unlabeled samples among 0 and 1."""
    columns = (tensor for tensor in find_tensors(batch).values() if tensor.ndim > 0 and _is_one_column(tensor))
    return any((column < 0).any() and torch.equal(column, column.sign()) for column in columns)


def _find_target_error(engine: Members, batch: Batch) -> str | None:
    """Return why the targets of `batch` are not class labels, or None. An unreadable batch may still train."""
    try:
        with evaluate_in_isolation(engine.modules[0]):
            labels, task = engine.read_labels_and_task(clone_batch(batch))
            task.validate_labels(labels)
    except UnsupportedTaskError as error:
        return str(error)
    except UnsupportedSetupError:
        return None
    return None


def _has_classification_loss(engine: Members, batch: Batch) -> bool:
    if _has_signed_labels(batch):
        return True
    try:
        with evaluate_in_isolation(engine.modules[0]):
            return _calls_function(_is_single_label_loss, lambda: engine.dry_run_loss(clone_batch(batch)))
    except Exception as error:
        # A step that requires gradients or its hooks reveals no classification loss, so it fails this check.
        raise_resource_error(error)
        return False


def _has_valid_validation_labels(engine: Members, runtime: TrainerRuntime) -> bool:
    if not runtime.trainer.enable_validation:
        return False
    # If the data is unreadable here, the validation loop checks it later.
    with suppress(UnsupportedSetupError):
        loader = ProjectData.from_trainer(runtime.trainer).validation
        if loader is None:
            return False
        with runtime.use_eval_mode(), preserve_rng_state(loader.dataset, loader.loader):
            return _find_target_error(engine, runtime.prepare_batch(fetch_first_batch(loader, runtime.ranks))) is None
    return True


def check_task(engine: Members, trainer: Trainer, batch: Batch) -> None:
    """Raise `UnsupportedTaskError` on all ranks if the members are not classifiers. No state changes."""
    if trainer.enable_validation and trainer.num_sanity_val_steps:
        # The sanity check reads the labels before training does.
        return
    runtime = TrainerRuntime(trainer)
    # Each check runs on all ranks, since a member's forward pass may contain a collective.
    with runtime.autocast():
        messages = [message for message in runtime.ranks.gather(_find_target_error(engine, batch)) if message]
        if not messages or any(runtime.ranks.gather(_has_classification_loss(engine, batch))):
            return
        if not any(runtime.ranks.gather(_has_valid_validation_labels(engine, runtime))):
            raise UnsupportedTaskError(messages[0])


def is_multilabel_data(
    engine: Members, runtime: Runtime, batch: Batch, get_loader: Callable[[], SequentialLoader]
) -> bool:
    """Return whether the targets are multi-label. The batches of `get_loader()` are read only if `batch` is ambiguous.

    Returns False if tracing rejects `batch`, in which case every attempt to predict on such a batch raises too.
    """
    with evaluate_in_isolation(engine.modules[0]):
        try:
            candidate = engine.find_multilabel_candidate(clone_batch(batch))
        except UnsupportedSetupError:
            return False
        if candidate is None:
            return False
        is_multilabel = is_multilabel_target(candidate.read_target(clone_batch(batch)), candidate.may_be_soft)
        return has_multilabel_targets(runtime, get_loader(), *candidate) if is_multilabel is None else is_multilabel
