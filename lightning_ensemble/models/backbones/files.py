"""Reading of a pretrained model's configuration and weights, from a local path or the Hugging Face hub."""

import json
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn

from lightning_ensemble.serialization import formats
from lightning_ensemble.utilities.errors import import_optional
from lightning_ensemble.utilities.internals import is_instance_by_name

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"


class UnavailableBackboneError(OSError):
    """A backbone is not cached and cannot be downloaded. `offline_advice` depends on the calling interface."""

    def __init__(self, name: str, cause: str, offline_advice: str) -> None:
        super().__init__(
            f"The backbone {name!r} cannot be downloaded: {cause}. Check its name and the connection, and try again. "
            f"With no network, {offline_advice}."
        )
        self.cause = cause


def is_local(name: str) -> bool:
    return name.startswith((".", "~")) or Path(name).is_absolute() or (Path(name) / CONFIG_FILE).is_file()


def summarize_error(error: Exception) -> str:
    """Return the first line of the message of `error`, or its type if the message is empty."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def _is_transfer_error(error: Exception) -> bool:
    """Return whether `error` is an I/O or download error. httpx and the Xet client do not raise `OSError`."""
    if isinstance(error, OSError | import_optional("huggingface_hub.utils", "recipes").httpx.HTTPError):
        return True
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__))
    return isinstance(error, RuntimeError) and "huggingface_hub.file_download" in modules


@contextmanager
def translate_file_errors(name: str) -> Iterator[None]:
    """Raise an `OSError` that names the backbone if one of its files is unavailable or corrupt."""
    try:
        yield
    except (json.JSONDecodeError, import_optional("safetensors", "recipes").SafetensorError) as error:
        advice = "Copy it again" if is_local(name) else "Delete it from the Hugging Face cache to download it again"
        raise OSError(f"A file of the backbone {name} is corrupt: {summarize_error(error)}. {advice}.") from error
    except Exception as error:
        if not _is_transfer_error(error):
            raise
        cause = summarize_error(error)
        if is_local(name):
            raise OSError(f"The backbone in {name} cannot be read: {cause}.") from error
        raise UnavailableBackboneError(name, cause, "give as `name` a directory that holds a copy of it") from error


@dataclass(frozen=True)
class ModelFiles:
    """A model in a local `directory`, or in a snapshot of a hub `repository`, whose files are fetched on demand."""

    directory: Path
    repository: str | None = None

    @classmethod
    def from_path(cls, name: str) -> Self:
        """Locate a local model. `name` is its directory, its configuration file or its weights file."""
        path = Path(name).expanduser()
        directory = path.parent if path.is_file() and path.name in (CONFIG_FILE, WEIGHTS_FILE) else path
        if not (directory / CONFIG_FILE).is_file():
            raise FileNotFoundError(
                f"it is not a model directory with a {CONFIG_FILE}. For a weights file alone, give the "
                "network's `name` and the file as `weights`."
            )
        return cls(directory)

    @classmethod
    def from_hub(cls, repository: str, revision: str | None, filename: str = CONFIG_FILE) -> Self:
        """Download `filename`, which resolves `revision` to a commit."""
        path = import_optional("huggingface_hub", "recipes").hf_hub_download(repository, filename, revision=revision)
        return cls(Path(path).parent, repository)

    @property
    def commit(self) -> str | None:
        """The commit hash, which is the name of the snapshot directory in the hub's cache."""
        return None if self.repository is None else self.directory.name

    def fetch_file(self, filename: str) -> Path:
        """Return the path of a required file, after downloading it if necessary."""
        if self.repository is not None:
            import_optional("huggingface_hub", "recipes").hf_hub_download(
                self.repository, filename, revision=self.commit
            )
        return self.directory / filename

    def _has_file(self, filename: str) -> bool:
        """Return whether `filename` exists. Raises if the hub is unreachable, except in offline mode."""
        hub = import_optional("huggingface_hub", "recipes")
        is_online = self.repository is not None and not hub.is_offline_mode()
        if is_online and hub.try_to_load_from_cache(self.repository, filename, revision=self.commit) is None:
            try:
                self.fetch_file(filename)
            except OSError as error:
                # A mirror's 404 arrives as the cause of a cache miss.
                responses = (getattr(link, "response", None) for link in (error, error.__cause__))
                if HTTPStatus.NOT_FOUND not in (getattr(response, "status_code", None) for response in responses):
                    raise
        return (self.directory / filename).is_file()

    def read_json(self, filename: str) -> Any:
        """Return the content of `filename`, or None if the model has no such file."""
        return json.loads((self.directory / filename).read_text("utf-8")) if self._has_file(filename) else None


def read_weights(path: Path) -> dict[str, Tensor]:
    """Return the state dict in a safetensors file, or in a file that `torch.save` wrote."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    if path.suffix.lower() != ".safetensors":
        state = formats.read_tensors(path)
    else:
        try:
            state = import_optional("safetensors.torch", "recipes").load_file(path)
        except import_optional("safetensors", "recipes").SafetensorError:
            state = None
    if not isinstance(state, dict):
        raise ValueError(f"{path} is damaged, or holds more than a state dict. Save `net.state_dict()` alone.")
    return {key: value for key, value in state.items() if isinstance(value, Tensor)}


def describe_missing_keys(keys: Sequence[str]) -> str:
    remainder = f" and {len(keys) - 3} more" if keys[3:] else ""
    return f"Missing or of another shape: {', '.join(keys[:3])}{remainder}."


def _find_surplus_block(net: nn.Module, state: Mapping[str, Tensor]) -> str | None:
    """Return a key of a block beyond the end of one of the stacks in `net`, as ResNet-34 has for ResNet-18."""
    stacks = {name: module for name, module in net.named_modules() if isinstance(module, nn.Sequential | nn.ModuleList)}
    for key in state:
        names = key.split(".")
        for depth, name in enumerate(names[:-2]):
            stack = stacks.get(".".join(names[:depth]))
            if stack is not None and name.isdigit() and name not in stack._modules:
                return key
    return None


def load_matching_weights(net: nn.Module, state: Mapping[str, Tensor], mismatch_message: str) -> list[str]:
    """Load the tensors of `state` that match `net` in key and shape. Return the floating-point keys that remain."""
    if surplus_key := _find_surplus_block(net, state):
        raise ValueError(f"{mismatch_message} The weights are those of a deeper network, with {surplus_key}.")
    tensors = net.state_dict(keep_vars=True)
    matching = {key: value for key, value in state.items() if key in tensors and tensors[key].shape == value.shape}
    # A file stores tied weights under one of their keys.
    loaded_ids = {id(tensors[key]) for key in matching}
    net.load_state_dict(matching, strict=False)
    return [key for key, tensor in tensors.items() if id(tensor) not in loaded_ids and tensor.is_floating_point()]


def convert_transformers_keys(model: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `state` with the keys of the installed transformers release, which renames some models' parameters."""
    converted = dict(state)
    for name, module in model.named_modules():
        if not is_instance_by_name(module, "PreTrainedModel", package="transformers."):
            continue
        saved = {key.removeprefix(f"{name}."): value for key, value in converted.items() if key.startswith(f"{name}.")}
        if saved.keys() == module.state_dict().keys():
            continue
        model_class: Any = type(module)
        loaded, info = model_class.from_pretrained(
            None, config=module.config, state_dict=saved, output_loading_info=True
        )
        if info["missing_keys"]:
            raise ValueError(f"The saved weights of {name!r} lack the keys {sorted(info['missing_keys'])}.")
        converted = {key: value for key, value in converted.items() if not key.startswith(f"{name}.")}
        converted |= loaded.state_dict(prefix=f"{name}.")
    return converted
