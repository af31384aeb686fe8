"""Groups of PyTorch operations, by the name that a `TorchFunctionMode` sees, and the arguments of a loss."""

from typing import Any

import torch
from torch import Tensor

from lightning_ensemble.tasks import IGNORED

SOFTMAX_LOSSES = frozenset({"cross_entropy", "nll_loss", "multi_margin_loss"})
SIGMOID_LOSSES = frozenset({"binary_cross_entropy_with_logits", "soft_margin_loss", "multilabel_soft_margin_loss"})
# The losses whose input is the logits.
LOGIT_LOSSES = SOFTMAX_LOSSES | SIGMOID_LOSSES
# The losses from whose target the labels are read.
LABEL_LOSSES = LOGIT_LOSSES - {"multi_margin_loss", "soft_margin_loss"} | {"binary_cross_entropy"}

SOFTMAXES = frozenset({"softmax", "log_softmax", "logsumexp", "exp"})
SIGMOIDS = frozenset({"sigmoid", "sigmoid_", "log_sigmoid", "special_expit"})
MAXIMA = frozenset({"argmax", "max", "topk"})
RANKINGS = MAXIMA | {"argmin", "min", "sort", "argsort"}
COMPARISONS = frozenset(
    {"gt", "ge", "lt", "le", "__gt__", "__ge__", "__lt__", "__le__", "greater", "greater_equal", "less", "less_equal"}
)
THRESHOLDS = COMPARISONS | {"sign", "sgn", "signbit", "heaviside", "bucketize"}

CASTS = frozenset({"to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda", "data"})
COPIES = frozenset({"contiguous", "clone", "detach"})
VALUE_PRESERVING = CASTS | COPIES | {"squeeze", "unsqueeze", "view", "view_as", "reshape", "reshape_as", "flatten"}
# Conversions to a Python or NumPy value, which cannot be traced.
ESCAPES = frozenset({"numpy", "tolist", "item", "__array__", "__float__", "__reduce_ex__", "__repr__", "__format__"})


def is_in_place(name: str) -> bool:
    """Return whether the operation `name` writes to its first argument."""
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def get_loss_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Return the input and the target of a call of one of `LABEL_LOSSES`."""
    named = dict(zip(("input", "target"), args, strict=False)) | kwargs
    return named["input"], named["target"]


def ignore_unknown_targets(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the arguments of a call of one of `LABEL_LOSSES`, with `ignore_index` for each out-of-range class index.

    A validation step is also run on test batches. Such an index would raise there, or on CUDA invalidate the context.
    """
    scores, target = get_loss_arguments(args, kwargs)
    if name == "binary_cross_entropy":
        target = target.nan_to_num(0).clamp(0, 1)
    elif name in SOFTMAX_LOSSES and scores.ndim > 1 and target.dtype == torch.long:
        target = target.masked_fill((target < 0) | (target >= scores.shape[1]), kwargs.get("ignore_index", IGNORED))
    return ((args[0], target, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"target": target})
