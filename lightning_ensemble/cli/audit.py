"""Audits a table, texts or a directory of images without a user model."""

from dataclasses import replace
from itertools import chain
from pathlib import Path

import torch
from torch import nn

from lightning_ensemble.adapters.factory import AdapterOptions
from lightning_ensemble.adapters.runtime import Runtime
from lightning_ensemble.auditing.checks import audit_splits
from lightning_ensemble.auditing.display import SampleViewer
from lightning_ensemble.auditing.sample_table import write_columns
from lightning_ensemble.auditing.splits import Split, SplitExtractor, SplitName
from lightning_ensemble.audits import Audit
from lightning_ensemble.cli.backbones import AUTO, THUMBNAIL_SIZE, get_modality, select_backbone
from lightning_ensemble.cli.building import make_factory
from lightning_ensemble.cli.config import Config
from lightning_ensemble.cli.console import print_message
from lightning_ensemble.cli.output_directory import REPORT_FILE, SAMPLES_FILE, acquire_output_directory
from lightning_ensemble.data.sequential import make_sequential_loader
from lightning_ensemble.data.sources.corrections import DROP_COLUMN, KEY_COLUMN
from lightning_ensemble.data.sources.in_memory import InMemoryData, Samples
from lightning_ensemble.models.backbones.base import Backbone
from lightning_ensemble.tasks import infer_task
from lightning_ensemble.utilities.text import escape_formula

# Enough characters to review a label. The limit of a spreadsheet cell is 32,767.
_MAX_TEXT_LENGTH = 2000
_SAMPLES_PER_BATCH = 32
_ROWS_PER_BATCH = 4096
_OFFLINE_ALTERNATIVES = {
    "images": "`--backbone ./DIRECTORY` for a local model, or `--backbone pixels`, which only finds duplicates",
    "text": "`--backbone ./DIRECTORY` for a local Hugging Face model",
}


def load_feature_extractor(data: InMemoryData, name: str | None) -> nn.Module | None:
    """Return the backbone `name` (None selects the default) as a feature extractor for `data`, or None for a table."""
    if (modality := get_modality(data)) is None:
        return None
    if modality == "images" and name == "pixels":
        return nn.Sequential(nn.AdaptiveAvgPool2d(THUMBNAIL_SIZE), nn.Flatten())
    arguments = {"name": name or AUTO, "image_size": data.model_arguments().get("image_size")}
    backbone, _ = select_backbone(arguments, data, "--backbone {}", _OFFLINE_ALTERNATIVES[modality])
    if modality == "text":
        data.encode_with(backbone.prepare)
    return backbone


def _get_nonempty_splits(data: InMemoryData) -> dict[SplitName, Samples]:
    splits: dict[SplitName, Samples] = {"train": replace(data.train, augment=None), "val": data.val, "test": data.test}
    return {name: samples for name, samples in splits.items() if len(samples)}


def _audit_splits(data: InMemoryData, feature_extractor: nn.Module | None) -> Audit:
    """Audit the splits of `data` on the output of the frozen `feature_extractor`, or on the inputs if it is None."""
    splits = _get_nonempty_splits(data)
    batch_size = _ROWS_PER_BATCH if feature_extractor is None else _SAMPLES_PER_BATCH
    loaders = {
        name: make_sequential_loader(data.loader(samples, batch_size=batch_size)) for name, samples in splits.items()
    }
    encoder = nn.Identity() if feature_extractor is None else feature_extractor
    # Features are extracted at the input of a head. This head is never trained, and its output is not used.
    model = nn.Sequential(encoder, nn.Linear(encoder(splits["train"][0][0][None]).shape[1], len(data.classes)))
    runtime = Runtime(model.to("cuda" if torch.cuda.is_available() else "cpu"))
    extractor = SplitExtractor(
        runtime, model, loaders, AdapterOptions("1", task=infer_task(data.labels, len(data.classes)).name)
    )
    layers = extractor.find_inner_layers() if isinstance(feature_extractor, Backbone) else ()
    split_features = {
        name: replace(Split.from_features(extractor.extract_split(name, layers)), is_correct=None) for name in loaders
    }
    viewers = {name: SampleViewer(loader, [data]) for name, loader in loaders.items()}
    return Audit(audit_splits(split_features, False, runtime.ranks), data.classes, viewers)


def _write_samples(audit: Audit, data: InMemoryData, path: Path) -> None:
    """Write the sample table, with the editable columns first."""
    column_groups = []
    for name, samples in _get_nonempty_splits(data).items():
        columns = audit.format_columns(name)
        leading_columns = {column: columns.pop(column) for column in ("sample", "split", "label")}
        if get_modality(data) == "text":
            leading_columns["text"] = [
                escape_formula(" ".join(text.split())[:_MAX_TEXT_LENGTH]) for text in data.inputs[samples.rows]
            ]
        keys = [data.keys[row] for row in samples.rows.tolist()]
        column_groups.append(leading_columns | {DROP_COLUMN: [""] * len(keys)} | columns | {KEY_COLUMN: keys})
    # Samples dropped by `data.corrections` are listed too, so that this file can replace that one.
    dropped_count = len(data.dropped_keys)
    empty_columns = dict.fromkeys(column_groups[0], [""] * dropped_count)
    column_groups.append(empty_columns | {DROP_COLUMN: ["x"] * dropped_count, KEY_COLUMN: data.dropped_keys})
    # Without a byte order mark, Excel decodes non-ASCII texts and labels incorrectly.
    user_strings = chain(data.classes, *(map(str, group.get("text", ())) for group in column_groups))
    encoding = "utf-8" if all(map(str.isascii, user_strings)) else "utf-8-sig"
    write_columns(path, column_groups, encoding)


def run_audit(config: Config, backbone_name: str | None) -> None:
    """Audit the `data` section of `config`, write the sample table and the report, and print a summary."""
    data = make_factory(config["data"], "data")()
    data.is_audited = True
    with acquire_output_directory(config["output_dir"], "audit") as directory:
        data.setup("fit")
        print_message(data.summary)
        audit = _audit_splits(data, load_feature_extractor(data, backbone_name))
        _write_samples(audit, data, directory / SAMPLES_FILE)
        audit.report(directory / REPORT_FILE, data.summary)
    print_message(
        audit,
        f"The report is {directory / REPORT_FILE}. To correct the data, edit the columns `label` and `drop` of",
        f"{directory / SAMPLES_FILE}, and pass that file to a run as `data.corrections=FILE`.",
    )
