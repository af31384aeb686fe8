"""Export of a predictor or an Ensemble, for inference without this package."""

import json
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ensemble.data.batches import find_tensors
from lightning_ensemble.ensemble.classifiers import is_ensemble
from lightning_ensemble.filters.predictor import FilterPredictor, PredictionModule
from lightning_ensemble.filters.stacked_ensemble import StackedEnsemble
from lightning_ensemble.serialization import files
from lightning_ensemble.tasks import Task
from lightning_ensemble.tasks.criterion import Costs, MinRecall
from lightning_ensemble.uncertainty.prediction import Prediction
from lightning_ensemble.utilities.errors import import_optional
from lightning_ensemble.utilities.isolation import make_frozen_copy

# Above this size the weights go into a second file, since a protobuf message is limited to 2 GiB.
_MAX_EMBEDDED_WEIGHT_BYTES = 1536 * 2**20

Example = Tensor | tuple[object, ...] | Mapping[str, Tensor]


def _expand_example(value: object) -> object:
    """Repeat each tensor's first row three times, since one row would fix the batch size. Convert mappings to dicts."""
    if isinstance(value, Mapping):
        return {name: _expand_example(item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return tuple(map(_expand_example, value))
    return torch.cat([value[:1].cpu()] * 3) if isinstance(value, Tensor) else value


def _get_call_arguments(model: nn.Module, example: Example) -> tuple[tuple[object, ...], dict[str, object]]:
    """Return `(args, kwargs)` for `example`, after running `model` on them.

    A dict is passed as keyword arguments or, if that raises `TypeError`, as one positional argument.
    """
    inputs = _expand_example(example)
    if isinstance(inputs, dict):
        try:
            model(**inputs)
            return (), inputs
        except TypeError:
            pass
    args = inputs if isinstance(inputs, tuple) else (inputs,)
    model(*args)
    return args, {}


def _name_arguments(model: nn.Module, names: list[str]) -> None:
    """Declare `names` in the signature of `forward`: PyTorch's exporter emits broken size checks for `**kwargs`."""
    forward: Any = partial(model.forward)
    forward.__signature__ = Signature([Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in names])
    forward.__name__ = "forward"
    model.forward = forward


def _find_dynamic_dims(tensor: Tensor) -> Mapping[int, object]:
    """Return the dynamic dimensions: the batch and, where the model allows it, the sequence length (dimension 1)."""
    sizes = {0: torch.export.Dim.DYNAMIC}
    is_sequence = tensor.ndim in (2, 3) and tensor.shape[1] > 1
    return sizes | {1: torch.export.Dim.AUTO} if is_sequence else sizes


def export(
    model: nn.Module,
    example: Example,
    path: files.StrPath,
    *,
    coverage: float | None = None,
    risk: float | None = None,
    per_class: bool = False,
    optimize: str | None = None,
    min_recall: MinRecall | None = None,
    costs: Costs | None = None,
) -> None:
    """Export `model` with a dynamic batch size and sequence length, to ONNX or for `torch.export.load`.

    The exported model takes the same inputs and returns `(batch, classes)` probabilities. `model` is not modified. If
    a keyword argument is set, or the predictor has a decision rule as its default, it returns all the fields of a
    `Prediction` by name. ONNX weights over 1.5 GiB are written to `NAME.onnx.data` in the same directory.

    For a filter predictor, the file also holds `classes` and `decision_rule` as JSON: in the `metadata_props` of an
    ONNX model, and in the `extra_files` of a `.pt2` file.

    Args:
        model: A filter predictor, an Ensemble, or any module that contains one.
        example: An input batch: a `(batch, ...)` tensor, a tuple, or a dict such as a tokenizer's output.
        path: The output file. Its suffix, `.onnx` or `.pt2`, selects the format.
        coverage: The target coverage of the label sets, as in `FilterPredictor.predict`.
        risk: The target error rate of the accepted predictions, as in `FilterPredictor.predict`.
        per_class: Whether `coverage` applies to each class, as in `FilterPredictor.predict`.
        optimize: The metric that the labels maximize, as in `FilterPredictor.predict`.
        min_recall: The recall that the labels guarantee, as in `FilterPredictor.predict`.
        costs: The cost matrix that the labels minimize, as in `FilterPredictor.predict`.

    Raises:
        ValueError: `path` has another suffix, or a keyword argument is set and `model` is not a filter predictor.
    """
    has_targets = coverage is not None or risk is not None or per_class
    rule = {"optimize": optimize, "min_recall": min_recall, "costs": costs}
    if isinstance(model, FilterPredictor):
        criterion = model.parse_criterion(**rule) or model.task.criterion
        if has_targets or criterion is not None:
            model = PredictionModule(model, coverage, risk, per_class, criterion)
    elif has_targets:
        raise ValueError(f"`coverage` and `risk` need `filters.predictor(model)`, but got {type(model).__name__}.")
    elif names := [name for name, value in rule.items() if value is not None]:
        raise ValueError(f"`{names[0]}` needs `filters.predictor(model)`, but got {type(model).__name__}.")
    export_with_metadata(model, example, path, _find_metadata(model))


def build_metadata(classes: Sequence[str] | None, task: Task) -> dict[str, str]:
    """Return the class names and the decision rule of `task`, as the JSON texts that an exported file holds."""
    return {"classes": json.dumps(classes), "decision_rule": json.dumps(task.describe_decision_rule())}


def _find_metadata(model: nn.Module) -> dict[str, str]:
    """Return the metadata of the filter predictor in `model`, if it has exactly one."""
    predictors = [module for module in model.modules() if isinstance(module, FilterPredictor)]
    if len(predictors) != 1:
        return {}
    task = model.thresholds.task if isinstance(model, PredictionModule) else predictors[0].task
    return build_metadata(predictors[0].classes, task)


def export_with_metadata(model: nn.Module, example: Example, path: files.StrPath, metadata: dict[str, str]) -> None:
    """Export the `forward` of `model` as `export` does, and store the texts in `metadata` in the file."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".onnx", ".pt2"):
        raise ValueError(f"Expected the file to end in .onnx or .pt2, but got {path}.")
    model = make_frozen_copy(model).cpu()
    for module in model.modules():
        if is_ensemble(module):
            module.runs_sequentially = True
    # An Ensemble inspects its members on the first call, which must not happen during tracing.
    args, kwargs = _get_call_arguments(model, example)
    if kwargs:
        _name_arguments(model, list(kwargs))
    try:
        program = _convert(model, args, kwargs, suffix)
    except Exception:
        tta_ensembles = [
            module for module in model.modules() if isinstance(module, StackedEnsemble) and module.transforms
        ]
        if not tta_ensembles:
            raise
        # Not every model can be traced with a data-dependent row count. Running TTA on every row and selecting
        # afterward gives the same output.
        for ensemble in tta_ensembles:
            ensemble.augments_all_rows = True
        program = _convert(model, args, kwargs, suffix)
    if isinstance(program, torch.export.ExportedProgram):
        with files.atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
            torch.export.save(program, file, extra_files=metadata)
    else:
        program.model.metadata_props.update(metadata)
        _save_onnx(program, path)


def _convert(model: nn.Module, args: tuple[object, ...], kwargs: dict[str, object], suffix: str) -> Any:
    """Return an `ExportedProgram` for the suffix ".pt2", and an `ONNXProgram` for ".onnx"."""
    tensors, shapes = find_tensors((args, kwargs)), torch.export.ShapesCollection()
    for tensor in tensors.values():
        shapes[tensor] = _find_dynamic_dims(tensor)
    dynamic_shapes = shapes.dynamic_shapes(model, args, kwargs)
    program = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
    if suffix == ".pt2":
        return program
    import_optional("onnxscript", "export")
    return torch.onnx.export(
        program,
        input_names=_get_input_names([tensor_path[-1] for tensor_path in tensors]),
        output_names=get_output_names(model),
        dynamo=True,
        verbose=False,
    )


def _save_onnx(program: Any, path: files.StrPath) -> None:
    """Save under the final file name, by which the model refers to its external weights. Move the model file last."""
    weights = (value.const_value for value in program.model.graph.initializers.values())
    has_external_data = sum(weight.nbytes for weight in weights if weight is not None) > _MAX_EMBEDDED_WEIGHT_BYTES
    with (
        files.atomic_write(path) as temporary_path,
        tempfile.TemporaryDirectory(prefix=".", dir=temporary_path.parent) as directory,
    ):
        model_file = Path(directory, Path(path).name)
        program.save(model_file, external_data=has_external_data)
        model_file.replace(temporary_path)
        for data_file in list(Path(directory).iterdir()):
            with files.atomic_write(
                files.join_path(files.get_parent_directory(path), data_file.name)
            ) as temporary_data_path:
                shutil.move(data_file, temporary_data_path)


def get_output_names(model: nn.Module) -> list[str]:
    """Return the output names of the exported `model`."""
    has_prediction = any(isinstance(module, PredictionModule) for module in model.modules())
    return list(Prediction._fields) if has_prediction else ["probabilities"]


def _get_input_names(keys: list[str | int]) -> list[str] | None:
    """Return the ONNX input names: the `keys` if all are strings, else "inputs" for a single tensor, else None."""
    if all(isinstance(key, str) for key in keys):
        return list(map(str, keys))
    return ["inputs"] if len(keys) == 1 else None
