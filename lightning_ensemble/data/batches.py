"""Access to the tensors of a batch, for any container type."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from lightning_ensemble.utilities.errors import UnsupportedSetupError

LABEL_NAMES = ("label", "labels", "target", "targets", "y", "class", "classes", "label_ids")

# An item of a user's loader: a tensor, a tuple, a dict, or any object with attributes.
type Batch = Any
KeyPath = tuple[str | int, ...]
# The inputs of a model's `forward`, in one of the forms that `call_model` accepts.
type Inputs = Any
ReadBatch = Callable[[Batch], tuple[Inputs, Tensor]]
SelectInputs = Callable[[Batch], Inputs]
# A loader's `collate_fn`. It receives a list of samples, or a whole batch if the dataset accepts lists of indices.
Collate = Callable[[Any], Batch]

# Sufficient for a dict of lists of records. A limit is needed, since an object's attributes may form a cycle.
_MAX_DEPTH = 4


def get_fields(container: object) -> dict[Any, Any]:
    """Return the fields of a tuple, a list, a mapping or an object with attributes, by index or name."""
    # A class or a Python module that a batch references contains no sample data.
    if isinstance(container, type | ModuleType):
        return {}
    if isinstance(container, Mapping):
        return dict(container)
    if isinstance(container, tuple | list):
        return dict(enumerate(container))
    if dataclasses.is_dataclass(container):
        return {field.name: getattr(container, field.name) for field in dataclasses.fields(container)}
    names = getattr(container, "__dict__", None) or getattr(container, "__slots__", ())
    return {name: getattr(container, name, None) for name in names}


def find_tensors(container: object, path: KeyPath = ()) -> dict[KeyPath, Tensor]:
    """Return every tensor in `container` by its path of keys, prefixed with `path`."""
    if isinstance(container, Tensor):
        return {path: container}
    if len(path) == _MAX_DEPTH:
        return {}
    tensors: dict[KeyPath, Tensor] = {}
    for key, value in get_fields(container).items():
        tensors |= find_tensors(value, (*path, key))
    return tensors


def iterate_leaves(value: object) -> Iterator[object]:
    """Yield the leaves of nested tuples, lists and dicts."""
    if isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iterate_leaves(item)
    else:
        yield value


def map_leaves(function: Callable[[object], object], value: Any) -> Any:
    """Return a copy of nested built-in tuples, lists and dicts, with `function` applied to each leaf."""
    if type(value) in (tuple, list):
        return type(value)(map_leaves(function, item) for item in value)
    if type(value) is dict:
        return {key: map_leaves(function, item) for key, item in value.items()}
    return function(value)


def find_first_tensor(*containers: object) -> Tensor | None:
    return next(iter(find_tensors(containers).values()), None)


def get_by_path(batch: Batch, path: KeyPath) -> Any:
    for key in path:
        batch = batch[key] if isinstance(batch, Mapping) or isinstance(key, int) else getattr(batch, key)
    return batch


def _replace_fields(container: Batch, replacements: dict[Any, Any]) -> Batch:
    """Return a shallow copy of `container` with the fields in `replacements` replaced."""
    if isinstance(container, tuple | list):
        items = [replacements.get(index, item) for index, item in enumerate(container)]
        return type(container)(*items) if hasattr(container, "_fields") else type(container)(items)
    result = copy.copy(container)
    if isinstance(result, Mapping) and not isinstance(result, MutableMapping):
        return {**result, **replacements}
    for key, value in replacements.items():
        if isinstance(result, MutableMapping):
            result[key] = value
        else:
            object.__setattr__(result, key, value)
    return result


def replace_tensor(batch: Batch, path: KeyPath, tensor: Tensor) -> Batch:
    """Return a copy of `batch` with `tensor` at `path`. The original is not modified."""
    if not path:
        return tensor
    return _replace_fields(batch, {path[0]: replace_tensor(get_fields(batch)[path[0]], path[1:], tensor)})


def clone_batch(batch: Batch, depth: int = _MAX_DEPTH) -> Batch:
    """Clone the tensors of `batch` and their containers, so that a step can modify the copy in place."""
    if isinstance(batch, Tensor):
        return batch.clone()
    if depth == 0 or not find_tensors(batch):
        return batch
    clones = {key: clone_batch(value, depth - 1) for key, value in get_fields(batch).items() if find_tensors(value)}
    return _replace_fields(batch, clones)


def copy_containers(batch: Batch) -> Batch:
    """Return a shallow copy of a mapping or list, so that a step can pop items. Return other batches unchanged."""
    return copy.copy(batch) if isinstance(batch, Mapping | list) else batch


def take_rows(batch: Batch, rows: Tensor, size: int) -> Batch:
    """Select the indices `rows` from each field of `batch` that has one entry for each of its `size` samples."""
    if isinstance(batch, Tensor):
        return batch[rows] if batch.shape[:1] == (size,) else batch
    is_text = isinstance(batch, tuple | list) and batch and all(isinstance(item, str) for item in batch)
    # Compare the length last, since an export would record a guard that it differs from the batch size.
    if is_text and len(batch) == size:
        return type(batch)(batch[row] for row in rows.tolist())
    # A torch_geometric batch has one row per node, so its own methods must select whole graphs.
    if hasattr(type(batch), "from_data_list"):
        return batch.from_data_list(batch.index_select(rows))
    selected_fields = {
        key: take_rows(value, rows, size)
        for key, value in get_fields(batch).items()
        if find_tensors(value) or isinstance(value, tuple | list)
    }
    return _replace_fields(batch, selected_fields)


def format_path(path: KeyPath) -> str:
    """Format `path` for a message, such as `batch['label']`."""
    return "batch" + "".join(f"[{key!r}]" for key in path)


@dataclasses.dataclass
class Arguments:
    """The positional and keyword arguments of one call of a model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def call_model(model: Callable[..., Any], inputs: Inputs) -> Any:
    """Call `model`, unpacking `Arguments`, a mapping, a tuple or a list. Any other `inputs` is one argument."""
    if isinstance(inputs, Arguments):
        return model(*inputs.args, **inputs.kwargs)
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)


def list_input_selectors(model: nn.Module, batch: Batch) -> list[SelectInputs]:
    """Return the candidate functions that select the inputs of `model.forward` from a batch, likeliest first."""
    parameters = inspect.signature(getattr(model, "_orig_mod", model).forward).parameters
    required_count = sum(
        parameter.default is parameter.empty and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        for parameter in parameters.values()
    )
    selectors: list[SelectInputs] = []
    if isinstance(batch, tuple | list):
        # Optional arguments, such as a mask, take the fields between the required ones and the last field.
        counts = range(max(min(len(parameters), len(batch) - 1), required_count, 1), max(required_count, 1) - 1, -1)
        selectors += [lambda batch, count=count: tuple(batch[:count]) for count in counts]  # type: ignore[misc]
        selectors += [lambda batch: batch[0], lambda batch: tuple(batch[:-1]), lambda batch: tuple(batch[1:])]
    else:
        inputs = {key: value for key, value in get_fields(batch).items() if str(key).lower() not in LABEL_NAMES}
        if named_keys := [key for key in inputs if key in parameters]:
            selectors.append(lambda batch: {key: get_by_path(batch, (key,)) for key in named_keys})
        tensor_keys = [key for key, value in inputs.items() if isinstance(value, Tensor) and value.ndim > 1]
        if len(tensor_keys) == max(required_count, 1):
            selectors.append(lambda batch: tuple(get_by_path(batch, (key,)) for key in tensor_keys))
    return [*selectors, lambda batch: (batch,)]


def read_by_convention(model: nn.Module, batch: Batch) -> ReadBatch:
    """Return a `ReadBatch` that selects the likeliest inputs, and the labels by name or as the next element."""
    select = list_input_selectors(model, batch)[0]
    names = list(get_fields(batch))
    if isinstance(batch, tuple | list):
        label_keys = names[len(select(batch)) :][:1]
    else:
        label_keys = [name for name in names if str(name).lower() in LABEL_NAMES]
    if len(label_keys) != 1:
        raise UnsupportedSetupError(
            f"Could not tell which of the batch's fields {names} holds the labels. "
            "Pass `read_batch=lambda batch: (inputs, labels)`."
        )
    return lambda batch: (select(batch), get_by_path(batch, (label_keys[0],)))


def find_logits(output: object) -> Tensor:
    """Return the logits in `output`: the tensor itself, its `logits` field, or its first non-scalar tensor."""
    if isinstance(output, Tensor):
        return output
    tensors = find_tensors(output)
    for tensor in (tensors.get(("logits",)), *tensors.values()):
        if tensor is not None and tensor.ndim > 0:
            return tensor
    raise UnsupportedSetupError(f"Expected the model to return class scores, but it returned {type(output).__name__}.")
