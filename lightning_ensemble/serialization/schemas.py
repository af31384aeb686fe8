"""Conversion between records and the plain dicts that files hold.

A record is a dataclass or a named tuple. Its schema lists the stored key of every field, so renaming a field does not
change the format.
"""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any, get_args

import cattrs
from cattrs.cols import namedtuple_dict_structure_factory, namedtuple_dict_unstructure_factory
from cattrs.gen import make_dict_structure_fn, make_dict_unstructure_fn


def _contains_record(annotation: Any) -> bool:
    is_enum = isinstance(annotation, type) and issubclass(annotation, Enum)
    is_record = is_dataclass(annotation) or hasattr(annotation, "_fields")
    return is_enum or is_record or any(map(_contains_record, get_args(annotation)))


def _raise_missing_schema(record_type: type) -> Any:
    raise TypeError(f"Expected {record_type.__name__} to have a schema, since it is saved. Add `define_schema`.")


_converter = cattrs.Converter(detailed_validation=False)
for _register in (_converter.register_structure_hook_factory, _converter.register_unstructure_hook_factory):
    _register(lambda annotation: is_dataclass(annotation) or hasattr(annotation, "_fields"), _raise_missing_schema)
# Tensors and plain values are stored as they are.
_converter.register_structure_hook_func(lambda annotation: not _contains_record(annotation), lambda value, _: value)
_converter.register_unstructure_hook_func(lambda annotation: not _contains_record(annotation), lambda value: value)


def define_codec(record_type: type, encode: Callable[[Any], Any], decode: Callable[[Any, Any], Any]) -> None:
    """Store `record_type` and its subclasses as `encode(record)`, and load them with `decode(state, annotation)`."""
    _converter.register_unstructure_hook(record_type, encode)
    _converter.register_structure_hook(record_type, decode)


def define_schema[Record: type](*keys: str, **renamed_keys: str) -> Callable[[Record], Record]:
    """Return a class decorator that declares how a record is stored.

    Args:
        *keys: The stored keys that equal their field's name.
        **renamed_keys: The stored key of each other field, as `field_name="stored_key"`.

    Example:
        >>> from dataclasses import dataclass
        >>> @define_schema("scale", center="centre")
        ... @dataclass
        ... class Scaler:
        ...     scale: float
        ...     center: float
        >>> serialize(Scaler(2.0, 0.5))
        {'scale': 2.0, 'centre': 0.5}
    """
    overrides: dict[str, Any] = {name: cattrs.override(rename=key) for name, key in renamed_keys.items()}

    def register_schema(record_type: Any) -> Any:
        factories: Any
        if is_dataclass(record_type):
            names = [entry.name for entry in fields(record_type)]
            factories = make_dict_unstructure_fn, make_dict_structure_fn
        else:
            names = record_type._fields
            factories = namedtuple_dict_unstructure_factory, namedtuple_dict_structure_factory
        if mismatches := {*keys, *renamed_keys} ^ set(names):
            raise TypeError(f"The schema and the fields of {record_type} differ in {sorted(mismatches)}.")
        make_encoder, make_decoder = factories
        encode = make_encoder(record_type, _converter, **overrides)
        define_codec(record_type, encode, make_decoder(record_type, _converter, **overrides))
        return record_type

    return register_schema


def serialize(record: object) -> Any:
    """Return `record` as plain values and tensors, which load with `weights_only=True`. None stays None."""
    return _converter.unstructure(record)


def deserialize[Record](record_type: type[Record], state: object) -> Record:
    """Return the record for which `serialize` gave `state`."""
    return _converter.structure(state, record_type)
