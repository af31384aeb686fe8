"""Loads a finished run for `predict` and `export`. The recipes' default models load without importing Lightning."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from lightning_ensemble.adapters.buffers import describe_changed_buffers
from lightning_ensemble.cli import outputs
from lightning_ensemble.cli.decisions import parse_decision_options, resolve_positive_class
from lightning_ensemble.cli.new_inputs import INPUT_TYPES
from lightning_ensemble.cli.output_directory import BACKBONE_DIRECTORY, FILTERS_FILE, MODEL_FILE
from lightning_ensemble.ensemble.classifiers import MemberList, get_classifiers, is_ensemble
from lightning_ensemble.filters import store as cache
from lightning_ensemble.filters.export import build_metadata, export_with_metadata, get_output_names
from lightning_ensemble.filters.predictor import FilterPredictor, PredictionModule
from lightning_ensemble.functional.conformal import DEFAULT_COVERAGE, DEFAULT_RISK
from lightning_ensemble.models.backbones.base import Backbone, read_feature_version
from lightning_ensemble.models.backbones.files import convert_transformers_keys
from lightning_ensemble.models.backbones.loading import load_backbone
from lightning_ensemble.models.networks import create_plain_network
from lightning_ensemble.serialization import files, formats
from lightning_ensemble.tasks import Task
from lightning_ensemble.utilities.errors import MissingFiltersError, emit_warning
from lightning_ensemble.utilities.isolation import keep_freed_blocks
from lightning_ensemble.utilities.layers import compute_fingerprint
from lightning_ensemble.utilities.text import escape_formula, get_class_name

KIND = "run"


class ConformalTargets(NamedTuple):
    """The requested coverage of label sets and risk of accepted predictions, as in `FilterPredictor.predict`."""

    coverage: float | None = None
    risk: float | None = None
    per_class: bool = False

    @property
    def is_specified(self) -> bool:
        return self != ConformalTargets()


def compute_backbone_checksums(directory: Path) -> dict[str, str]:
    """Return the SHA-256 of each weights file in a run's copy of its backbone, since safetensors has no checksum."""
    checksums = {}
    for path in (directory / BACKBONE_DIRECTORY).glob("*.safetensors"):
        with path.open("rb") as file:
            checksums[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return checksums


def _use_saved_backbone(arguments: Mapping[str, Any], directory: Path) -> dict[str, Any]:
    """Return `arguments`, changed to load the copy of the backbone in the run's `directory`."""
    backbone_directory = (directory / BACKBONE_DIRECTORY).absolute()
    if not backbone_directory.is_dir():
        raise FileNotFoundError(f"{directory} has no subdirectory {BACKBONE_DIRECTORY!r}. Copy the entire run.")
    overrides = {"name": str(backbone_directory), "weights": None, "revision": None}
    return {**arguments, **overrides, "feature_version": read_feature_version(backbone_directory)}


def _create_plain_model(saved: Mapping[str, Any]) -> nn.Module | None:
    """Return the trained model as a plain module, or None if it needs its Lightning class."""
    section, settings, weights = saved["model"], saved["ensemble"], saved["weights"]
    if settings is None:
        return create_plain_network(section, weights)
    if settings.keys() != {"members"} or not saved["has_filters"]:
        return None
    members = []
    for prefix in (f"members.{index}." for index in range(settings["members"])):
        member_weights = {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}
        if (member := create_plain_network(section, member_weights)) is None:
            return None
        members.append(member)
    return MemberList(members)


def _rebuild_model(saved: Mapping[str, Any], directory: Path) -> tuple[nn.Module, Backbone | None]:
    """Return the trained model and its backbone, if any. The run contains all weights, so nothing is downloaded."""
    section = dict(saved["model"])
    backbone_metadata = saved["backbone"]
    if section["_target_"].endswith(".TorchvisionClassifier"):
        section["weights"] = None
    is_backbone_in_model = backbone_metadata is not None and not backbone_metadata["is_cached"]
    if (model := _create_plain_model(saved)) is None:
        from lightning_ensemble.cli.building import build_model

        if is_backbone_in_model:
            section = _use_saved_backbone(section, directory)
        model = build_model(section, saved["ensemble"])
        model.load_state_dict(convert_transformers_keys(model, saved["weights"]))
    model.eval()
    if is_backbone_in_model:
        return model, cast(Backbone, get_classifiers(model)[0].backbone)
    return model, backbone_metadata and load_backbone(**_use_saved_backbone(backbone_metadata["arguments"], directory))


def _load_filter_predictor(model: nn.Module, saved_weights: Mapping[str, Tensor], path: Path) -> FilterPredictor:
    filters = cache.FilterStore()
    filters.merge(formats.load(cache.KIND, path))
    model_fingerprint = compute_fingerprint(model, saved_weights)
    if (fitted := filters.fitted.get(model_fingerprint)) is None:
        raise MissingFiltersError(f"There are no filters for this model's weights in {path}. It is from another run.")
    if cause := describe_changed_buffers(model, fitted.buffer_signatures):
        raise MissingFiltersError(f"{cause}, so those in {path} cannot be used.")
    return FilterPredictor(model, fitted.ensembles)


class SavedRun:
    """The finished run in `directory`. Its modules take images in [0, 1], token ids, or a table's values.

    A rule in `decision_section`, which `parse_decision_options` describes, replaces any that the run has stored.
    """

    def __init__(self, directory: files.StrPath, decision_section: Mapping[str, Any] | None = None) -> None:
        directory = Path(directory)
        if not (directory / MODEL_FILE).is_file():
            seed_models = sorted(directory.glob(f"seed-*/{MODEL_FILE}"))
            hint = f"Pass one seed, such as {seed_models[0].parent}." if seed_models else "Pass a run's `output_dir`."
            raise FileNotFoundError(f"{directory} has no {MODEL_FILE}. {hint}")
        saved = formats.load(KIND, directory / MODEL_FILE)
        expected_checksums = saved["backbone_checksums"]
        for name, checksum in compute_backbone_checksums(directory).items():
            if checksum != expected_checksums.get(name, checksum):
                raise ValueError(f"{directory / BACKBONE_DIRECTORY / name} is damaged, or is from another run.")
        model, backbone = _rebuild_model(saved, directory)
        self.classes = saved["classes"]
        self.inputs = INPUT_TYPES[saved["preprocessing"]["kind"]](saved["preprocessing"], backbone)
        self.encoder = backbone if backbone is not None and saved["backbone"]["is_cached"] else self.inputs.encoder
        if saved["has_filters"]:
            model = _load_filter_predictor(model, saved["weights"], directory / FILTERS_FILE)
        elif not is_ensemble(model):
            from lightning_ensemble.ensemble.module import Ensemble

            model = Ensemble.from_members([model], multi_label=saved["model"].get("multi_label"))
        self.model = model
        self.task: Task = model.get_task(len(self.classes)) if is_ensemble(model) else cast(FilterPredictor, model).task
        if isinstance(model, FilterPredictor) and self.classes is not None:
            model.classes = [get_class_name(index, self.classes) for index in range(self.task.num_classes)]
        if decision := parse_decision_options(decision_section, self.classes, self.task) or saved.get("decision"):
            self._set_decision_rule(decision)

    def _set_decision_rule(self, decision: Mapping[str, Any]) -> None:
        if not isinstance(self.model, FilterPredictor):
            raise MissingFiltersError(
                f"`{next(iter(decision))}` needs filters. Make a run with `filters.enabled=true`."
            )
        arguments = resolve_positive_class(decision, self.model.calibration, self.model.classes)
        self.task = self.model.set_default_rule(**arguments).task

    def _prepend_encoder(self, module: nn.Module) -> nn.Module:
        return module if self.encoder is None else nn.Sequential(self.encoder, module)

    def _make_prediction_module(self, targets: ConformalTargets) -> nn.Module:
        """Return a module that maps inputs to the fields of a `Prediction`."""
        if not isinstance(self.model, FilterPredictor):
            raise MissingFiltersError("Label sets and acceptance need filters. Make a run with `filters.enabled=true`.")
        return self._prepend_encoder(PredictionModule(self.model, *targets))

    def predict_rows(
        self, paths: Sequence[Path], options: Mapping[str, Any], targets: ConformalTargets
    ) -> Iterator[Sequence[str]]:
        """Yield a header, and then one row per input row in `paths`. A row with no input has empty predictions.

        `options` are the `data.*` keys for reading a table, and `targets` determine the conformal columns.
        """
        try:
            module = self._make_prediction_module(targets)
        except MissingFiltersError as error:
            if targets.is_specified:
                raise
            emit_warning(f"The columns {', '.join(outputs.CONFORMAL_COLUMNS)} are empty. {error}")
            module = self._prepend_encoder(self.model)
        batches, copied_columns, has_input = self.inputs.read_batches(paths, options)
        predictions = self._predict_cells(module, batches)
        header = next(predictions)
        yield [*map(escape_formula, copied_columns), *header]
        for is_predicted, *identifiers in zip(has_input, *copied_columns.values(), strict=True):
            yield [*map(escape_formula, identifiers), *(next(predictions) if is_predicted else [""] * len(header))]

    def _predict_cells(self, module: nn.Module, batches: Iterable[Tensor]) -> Iterator[list[str]]:
        """Yield the names of the prediction columns, and then each sample's cells."""
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        module = module.to(device)
        keep_freed_blocks()
        for index, batch in enumerate(batches):
            with torch.no_grad():
                output = module(batch.to(device))
            fields = {"probabilities": output} if isinstance(output, Tensor) else output
            class_names = [get_class_name(label, self.classes) for label in range(fields["probabilities"].shape[1])]
            if index == 0:
                yield outputs.get_prediction_columns(class_names)
            yield from outputs.format_prediction_cells(self.task, fields, class_names)

    def export(self, path: Path, targets: ConformalTargets) -> Path:
        """Export the predictor to `path`. Write a JSON description of its inputs and outputs, and return its path."""
        has_prediction = targets.is_specified or self.task.criterion is not None
        module = self._make_prediction_module(targets) if has_prediction else self._prepend_encoder(self.model)
        export_with_metadata(module, self.inputs.make_example(), path, build_metadata(self.classes, self.task))
        input_description = self.inputs.describe_inputs(path)
        content = {"inputs": input_description, "classes": self.classes, "outputs": get_output_names(module)}
        content |= self.task.describe_decision_rule()
        if has_prediction:
            content |= {
                "coverage": targets.coverage or DEFAULT_COVERAGE,
                "risk": targets.risk or DEFAULT_RISK,
                "per_class": targets.per_class,
            }
        description_path = path.with_name(f"{path.name}.json")
        files.write_text(description_path, json.dumps(content, indent=2, ensure_ascii=False))
        return description_path
