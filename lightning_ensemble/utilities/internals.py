"""Every private name and class name of Lightning, PyTorch, torchmetrics and scikit-learn that this package depends on.

Types are checked by name, because importing Lightning or torchmetrics takes seconds.
"""

import copy
import inspect
from types import MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils.data import DataLoader

if TYPE_CHECKING:
    from lightning.pytorch.loggers import WandbLogger
    from torchmetrics import Metric

    from lightning_ensemble.utilities.lightning_compat import Trainer
_DEFAULT_HOOK_MODULES = ("lightning.pytorch.core.", "pytorch_lightning.core.", "torch.nn.modules.module")
_LIGHTNING_PACKAGES = ("lightning.", "pytorch_lightning.")


def is_instance_by_name(candidate: object, *class_names: str, package: str | tuple[str, ...] = "") -> bool:
    """Return whether `candidate` has a base class in `package` with one of the `class_names`."""
    parents = type(candidate).__mro__
    return any(parent.__name__ in class_names and parent.__module__.startswith(package) for parent in parents)


def is_lightning_module(candidate: object) -> bool:
    """Return whether `candidate` is a LightningModule of either Lightning package."""
    return is_instance_by_name(candidate, "LightningModule", package=_LIGHTNING_PACKAGES)


def is_metric(candidate: object) -> bool:
    """Return whether `candidate` is a torchmetrics Metric."""
    return is_instance_by_name(candidate, "Metric", package="torchmetrics.")


def is_overridden(owner: object, hook: str) -> bool:
    """Return whether `owner` overrides Lightning's or PyTorch's default implementation of `hook`."""
    method = getattr(owner, hook, None)
    if method is None:
        return False
    if hook in getattr(owner, "__dict__", {}) and not hasattr(method, "__wrapped__"):
        return True
    return not (getattr(inspect.unwrap(method), "__module__", None) or "").startswith(_DEFAULT_HOOK_MODULES)


def unwrap_distributed_sampler(sampler: Any) -> Any:
    """Return the user's sampler, without the wrapper that Lightning adds for distributed training."""
    return sampler.dataset._sampler if is_instance_by_name(sampler, "DistributedSamplerWrapper") else sampler


def get_requested_validation_loaders(trainer: "Trainer") -> object:
    """Return the validation data passed to `fit`, which Lightning opens only if there is a `validation_step`."""
    requested = trainer.fit_loop.epoch_loop.val_loop._data_source
    return requested.dataloader() if requested.instance is not None and requested.is_defined() else None


def get_last_batch_value(metric: "Metric") -> Any:
    """Return the result of the latest `forward` of `metric`, which is what Lightning logs for a step."""
    return metric._forward_cache


def is_model_logging_enabled(wandb_logger: "WandbLogger") -> bool:
    return bool(wandb_logger._log_model)


def get_logged_name(wandb_logger: "WandbLogger", name: str) -> str:
    """Return `name` with the logger's prefix, if it has one."""
    return f"{wandb_logger._prefix}{wandb_logger.LOGGER_JOIN_CHAR}{name}" if wandb_logger._prefix else name


def was_changed_in_place(tensor: torch.Tensor) -> bool:
    return tensor._version > 0


def get_version(tensor: torch.Tensor) -> int:
    """Return the counter that every in-place write to `tensor` increments."""
    return tensor._version


def is_functorch_wrapper(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` is a wrapper of `vmap` or `grad`, which has no storage."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_non_persistent(module: nn.Module, buffer_name: str) -> bool:
    return buffer_name in module._non_persistent_buffers_set


def skip_capture_check(optimizer: torch.optim.Optimizer) -> None:
    """Disable the CUDA graph check of a CPU optimizer, which costs 0.4 ms per step without a driver."""
    if all(weight.is_cpu for group in optimizer.param_groups for weight in group["params"]):
        vars(optimizer)["_accelerator_graph_capture_health_check"] = lambda: None


def get_buffers(module: nn.Module, names: list[str]) -> list[torch.Tensor]:
    """Return the named buffers. Attribute access would cost half as much as a small tensor operation."""
    buffers: dict[str, Any] = module._buffers
    return [buffers[name] for name in names]


def get_custom_device_type() -> str:
    """Return the name of the out-of-tree accelerator backend, such as "npu"."""
    return torch._C._get_privateuse1_backend_name()


def has_custom_iteration(loader: DataLoader) -> bool:
    """Return whether the class of `loader` overrides how batches are iterated."""
    return any(getattr(type(loader), name) is not getattr(DataLoader, name) for name in ("__iter__", "_get_iterator"))


def copy_loader(loader: DataLoader, **settings: object) -> DataLoader:
    """Return a copy of `loader` with other `settings`, which shares no running iterator with the original.

    It yields batches in the order of its sampler, even if the original has `in_order=False`.
    """
    duplicate = object.__new__(type(loader))
    vars(duplicate).update(vars(loader), _iterator=None, persistent_workers=False, in_order=True, **settings)
    for name, value in list(vars(duplicate).items()):
        # Some subclasses start one iterator in their constructor, and read every epoch from it.
        if is_instance_by_name(value, "_BaseDataLoaderIter"):
            vars(duplicate)[name] = DataLoader.__iter__(duplicate)
    return duplicate


def get_children(module: nn.Module) -> dict[str, nn.Module]:
    """Return the child modules by name. Unlike `named_children`, this includes every alias of a child."""
    return {name: child for name, child in module._modules.items() if child is not None}


def copy_without_fsdp(module: nn.Module) -> nn.Module:
    """Return a shallow copy of `module` in its original class, without FSDP's hooks and state."""

    def is_fsdp(value: object) -> bool:
        owner = getattr(value, "__self__", getattr(value, "func", value))
        is_marker = isinstance(value, dict) and any(map(is_fsdp, value.values()))
        return is_marker or str(getattr(owner, "__module__", "")).startswith("torch.distributed")

    duplicate: nn.Module = object.__new__(
        next(parent for parent in type(module).__mro__ if not parent.__module__.startswith("torch.distrib"))
    )
    for name, value in vars(module).items():
        if name in ("_modules", "_parameters", "_buffers"):
            vars(duplicate)[name] = {key: item for key, item in value.items() if key != "_flat_param"}
        elif name.endswith("_hooks"):
            vars(duplicate)[name] = type(value)((key, hook) for key, hook in value.items() if not is_fsdp(hook))
        elif isinstance(value, MethodType) and value.__self__ is module:
            # Lightning leaves `forward` on the instance, bound to the sharded module.
            vars(duplicate)[name] = MethodType(value.__func__, duplicate)
        elif "fsdp" not in name and not name.startswith("__composable_api") and not is_fsdp(value):
            vars(duplicate)[name] = copy.copy(value) if isinstance(value, dict | set) else value
    return duplicate


def get_boosting_nodes(model: Any) -> tuple[list[Any], Any]:
    """Return the node records of a `HistGradientBoostingClassifier`'s trees by iteration, and its initial scores."""
    return [tree.nodes for trees in model._predictors for tree in trees], model._baseline_prediction[0]
