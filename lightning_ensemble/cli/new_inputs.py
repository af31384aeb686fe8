"""Reads new input files for a saved run, and describes the inputs of its exported model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_ensemble.data.sources.images.decoding import Decoder, scale_pixels
from lightning_ensemble.data.sources.images.image_table import read_image_table
from lightning_ensemble.data.sources.images.scanning import ImageScanner
from lightning_ensemble.data.sources.summary import format_path
from lightning_ensemble.data.sources.table import cells
from lightning_ensemble.data.sources.table.features import UNKNOWN_CATEGORY, TableEncoder, encode_new_categories
from lightning_ensemble.data.sources.table.parsed_table import ParsedTable, ReadOptions
from lightning_ensemble.data.sources.table.schema import Schema
from lightning_ensemble.models.backbones.base import Backbone
from lightning_ensemble.models.backbones.text import TextBackbone, find_unencodable_texts
from lightning_ensemble.serialization import files
from lightning_ensemble.serialization.schemas import deserialize
from lightning_ensemble.utilities.errors import UnsupportedSetupError, emit_warning

# A batch holds at most 4 MiB of single-precision inputs. Narrow rows are also limited in count, since the
# model's activations may be far wider than they are.
_ELEMENTS_PER_BATCH = 2**20
_MAX_ROWS_PER_BATCH = 1024
_TEXTS_PER_BATCH = 32
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xls", ".ods", ".parquet")


class NewRows[Inputs](NamedTuple):
    """The rows to predict on. For a table, they run from the row below its header to its last row of data.

    Attributes:
        inputs: The model's inputs, for the rows in `has_input` only.
        copied_columns: The columns that are copied to the output, with a cell for every row.
        has_input: For every row, whether it has anything to predict from.
    """

    inputs: Inputs
    copied_columns: dict[str, list[str]]
    has_input: list[bool]


def _align_column(table: ParsedTable, column: Sequence[object] | np.ndarray, fill_value: object = "") -> list:
    """Return `column`, which has one entry per row of `table`, with `fill_value` in the rows that `table` skipped."""
    aligned = np.full(table.row_indices[-1] + 1, fill_value, object)
    aligned[table.row_indices] = np.array(column, object)
    return aligned.tolist()


def _align_rows[Inputs](
    table: ParsedTable, inputs: Inputs, copied_columns: dict[str, list[str]], has_input: list[bool]
) -> NewRows[Inputs]:
    if not any(has_input):
        raise UnsupportedSetupError(f"{table.path} has no row with a value to predict from.")
    columns = {name: _align_column(table, column) for name, column in copied_columns.items()}
    return NewRows(inputs, columns, _align_column(table, has_input, False))


def _read_identifiers(table: ParsedTable, schema: Schema) -> dict[str, list[str]]:
    """Return the identifier columns of `table`, and emit the warnings from parsing it."""
    for message in table.messages:
        emit_warning(message)
    copied_columns: dict[str, list[str]] = {}
    for training_index, name in schema.identifiers.items():
        if (column_index := schema.find_column(table, name, training_index)) is not None:
            if not schema.has_header:
                name = f"id_{training_index}" if copied_columns else "id"
            copied_columns[name] = cells.as_text(table.columns[column_index]).to_pylist()
    return copied_columns


def read_new_rows(path: Path, schema: Schema, options: ReadOptions) -> NewRows[Tensor]:
    """Read the `(rows, columns)` values of a table. A row has no input if all its values are missing."""
    table = schema.read_table(path, options)
    file_indices = schema.find_inputs(table, options.ignore)
    reader = schema.make_reader(table, options, file_indices)
    values = np.empty((len(table), len(file_indices)), np.float64 if schema.is_double else np.float32)
    has_input = np.zeros(len(table), bool)
    # A value beyond this type would become infinite, and the encoder clamps it anyway.
    max_value = float(np.finfo(values.dtype).max) / 4
    for index, (column, file_index) in enumerate(zip(schema.columns, file_indices, strict=True)):
        if file_index is None:
            values[:, index] = UNKNOWN_CATEGORY if column.kind == "category" else np.nan
        elif column.kind == "category":
            values[:, index], has_value = encode_new_categories(reader, column, file_index)
            has_input |= has_value
        else:
            values[:, index] = reader.read_values(column, file_index).clip(-max_value, max_value)
            has_input |= ~np.isnan(values[:, index])
    inputs = torch.from_numpy(values if has_input.all() else values[has_input])
    return _align_rows(table, inputs, _read_identifiers(table, schema), has_input.tolist())


def _split_into_batches(inputs: Tensor) -> Iterable[Tensor]:
    return inputs.split(min(max(1, _ELEMENTS_PER_BATCH // inputs[0].numel()), _MAX_ROWS_PER_BATCH))


def _parse_table_options(paths: Sequence[Path], options: Mapping[str, Any]) -> ReadOptions:
    if len(paths) > 1:
        raise UnsupportedSetupError(f"Expected one table, but got {len(paths)} files.")
    valid_keys = [option.name for option in fields(ReadOptions)]
    if unknown_keys := options.keys() - set(valid_keys):
        raise ValueError(
            f"`predict` has no key `data.{min(unknown_keys)}`. It takes data.{', data.'.join(valid_keys)}."
        )
    return ReadOptions(**options)


class TensorInputs:
    """The inputs of a user-defined DataModule, and the base class of the other input types."""

    encoder: nn.Module | None = None

    def __init__(self, preprocessing: dict[str, Any], backbone: Backbone | None) -> None:
        self.preprocessing = preprocessing
        self.backbone = backbone

    def read_batches(self, paths: Sequence[Path], options: Mapping[str, Any]) -> NewRows[Iterable[Tensor]]:
        raise UnsupportedSetupError(
            "`predict` cannot read files for a user-defined DataModule. Use `export`, and pass tensors to the model."
        )

    def make_example(self) -> Tensor:
        return self.preprocessing.get("empty", torch.empty(0)).new_zeros(1, *self.preprocessing["shape"])

    def describe_inputs(self, export_path: Path) -> dict[str, Any]:
        """Describe how to build the inputs of the model at `export_path`, and write any required files next to it."""
        return {"shape": self.preprocessing["shape"]}


class ImageInputs(TensorInputs):
    def read_batches(self, paths: Sequence[Path], options: Mapping[str, Any]) -> NewRows[Iterable[Tensor]]:
        if unknown_keys := options.keys() - {"folder", "file", "header"}:
            raise ValueError(f"`data.{min(unknown_keys)}` is for tables, and this run takes images.")
        images: list[Path] = []
        names: list[str] = []
        for path in paths:
            if path.suffix.lower() in _TABLE_SUFFIXES:
                table, listed_paths = read_image_table(path, **options)
                listed_names = ["" if image is None else format_path(image) for image in listed_paths]
                rows = _align_rows(table, listed_paths, {"file": listed_names}, list(map(bool, listed_names)))
                images += filter(None, rows.inputs)
                names += rows.copied_columns["file"]
                continue
            scanner = ImageScanner(path)
            image_paths = scanner.scan_images(path) if path.is_dir() else [path]
            images += image_paths
            names += map(format_path, image_paths)
            for message in scanner.describe_skipped_files():
                emit_warning(message)
        if not images:
            raise UnsupportedSetupError(f"Found no images in {paths[0]}.")
        decoded = deserialize(Decoder, self.preprocessing).iterate_batches(images)
        batches = (scale_pixels(batch) for pixels in decoded for batch in _split_into_batches(pixels))
        return NewRows(batches, {"file": names}, list(map(bool, names)))

    def describe_inputs(self, export_path: Path) -> dict[str, Any]:
        return deserialize(Decoder, self.preprocessing).describe_steps()


class TableInputs(TensorInputs):
    def __init__(self, preprocessing: dict[str, Any], backbone: Backbone | None) -> None:
        self.schema = deserialize(Schema, preprocessing)
        self.encoder = TableEncoder(self.schema.encoder)

    def read_batches(self, paths: Sequence[Path], options: Mapping[str, Any]) -> NewRows[Iterable[Tensor]]:
        values, copied_columns, has_input = read_new_rows(paths[0], self.schema, _parse_table_options(paths, options))
        return NewRows(_split_into_batches(values), copied_columns, has_input)

    def make_example(self) -> Tensor:
        return torch.zeros(1, len(self.schema.columns), dtype=torch.float64 if self.schema.is_double else torch.float32)

    def describe_inputs(self, export_path: Path) -> dict[str, Any]:
        columns = [
            {"name": column.name, "kind": column.kind, "categories": column.categories, "unit": column.unit}
            for column in self.schema.columns
        ]
        values = "A number or NaN; a date in days since 1970, in UTC; a time in hours; a category's position, or -1."
        encoding = "To find a category, normalise the cell (NFKC), fold its case and collapse its spaces. "
        encoding += "Write a cell that is a number in its shortest form, so that 01067 and 2.50 are 1067 and 2.5."
        return {
            "columns": columns,
            "values": values,
            "categories": encoding,
            "dtype": "float64" if self.schema.is_double else "float32",
        }


class TextInputs(TensorInputs):
    @property
    def _backbone(self) -> TextBackbone:
        if not isinstance(self.backbone, TextBackbone):
            raise UnsupportedSetupError("The run has no text backbone to tokenize texts with.")
        return self.backbone

    def read_batches(self, paths: Sequence[Path], options: Mapping[str, Any]) -> NewRows[Iterable[Tensor]]:
        # `table.text` imports Lightning, which a table's predictions do not need.
        from lightning_ensemble.data.sources.table.features import read_texts

        schema = deserialize(Schema, self.preprocessing)
        read_options = _parse_table_options(paths, options)
        table = schema.read_table(paths[0], read_options)
        all_texts = read_texts(table, schema.find_inputs(table, read_options.ignore))
        copied_columns = _read_identifiers(table, schema) | {"text": all_texts}
        texts = list(filter(None, all_texts))
        if unencodable_texts := find_unencodable_texts(self._backbone.tokenizer, texts):
            emit_warning(
                f"The model's tokenizer cannot encode {len(unencodable_texts):,} of {len(texts):,} texts, such as "
                f"{unencodable_texts[0][:40]!r}. Their predictions are unreliable."
            )
        starts = range(0, len(texts), _TEXTS_PER_BATCH)
        batches = (self._backbone.prepare(texts[start : start + _TEXTS_PER_BATCH]) for start in starts)
        return _align_rows(table, batches, copied_columns, list(map(bool, all_texts)))

    def make_example(self) -> Tensor:
        return self._backbone.make_example()

    def describe_inputs(self, export_path: Path) -> dict[str, Any]:
        tokenizer_path = export_path.with_name(f"{export_path.name}.tokenizer.json")
        files.write_text(tokenizer_path, self._backbone.serialize_tokenizer())
        prompt = self._backbone.settings.prompt
        code = [
            "import numpy",
            "from tokenizers import Tokenizer",
            f"tokenizer = Tokenizer.from_file({tokenizer_path.name!r})",
            f"encodings = tokenizer.encode_batch([{prompt!r} + text or ' ' for text in texts])",
            "inputs = numpy.array([encoding.ids for encoding in encodings], 'int64')",
        ]
        return {
            "columns": [column["name"] for column in self.preprocessing["columns"]],
            "values": "Token ids of `prompt` and the text, padded on the right. Join several columns with line breaks.",
            "prompt": prompt,
            "tokenizer": tokenizer_path.name,
            "python": code,
        }


# The keys are the `kind` in the result of a DataModule's `preprocessing()`.
INPUT_TYPES = {"table": TableInputs, "text": TextInputs, "images": ImageInputs, "tensors": TensorInputs}
