"""Migrations give exactly the keys that the current code writes, and schemas separate keys from field names."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from lightning_ensemble.callbacks.boundary_state import BoundaryState
from lightning_ensemble.data.sources.images.decoding import Decoder
from lightning_ensemble.data.sources.table.schema import Schema
from lightning_ensemble.filters.store import FilterStore
from lightning_ensemble.serialization import formats
from lightning_ensemble.serialization.migrations import FORMAT_VERSION
from lightning_ensemble.serialization.schemas import define_schema, deserialize, serialize


def load_fixture_states(kind, version):
    contents = map(torch.load, sorted(Path(__file__).with_name(f"format_{version}").rglob("*.*pt")))
    states = [state for content in contents for state in (content, *content.get("callbacks", {}).values())]
    states = [
        formats.validate_and_migrate(kind, state, "") for state in states if formats.has_format_header(state, kind)
    ]
    assert states
    return states


def convert_tensors_to_lists(state):
    if isinstance(state, dict):
        return {key: convert_tensors_to_lists(value) for key, value in state.items()}
    if isinstance(state, list | tuple):
        return list(map(convert_tensors_to_lists, state))
    return (state.dtype, state.nan_to_num().tolist()) if isinstance(state, torch.Tensor) else state


def assert_states_equal(actual, expected):
    assert convert_tensors_to_lists(actual) == convert_tensors_to_lists(expected)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_migrated_state_is_written_back_unchanged(version):
    for state in load_fixture_states("filters", version):
        cache = FilterStore()
        cache.merge(state)
        assert_states_equal(cache.serialize(), state)
    for state in load_fixture_states("votes", version):
        assert_states_equal(BoundaryState.from_state_dict(state).state_dict(), state)
    for state in load_fixture_states("run", version):
        preprocessing = state["preprocessing"]
        record = deserialize(Decoder if preprocessing["kind"] == "images" else Schema, preprocessing)
        assert_states_equal(serialize(record) | {"kind": preprocessing["kind"]}, preprocessing)


def test_renamed_fields_keep_their_stored_keys():
    @define_schema(center="centre")
    class Point(NamedTuple):
        center: float

    @define_schema("name", points="places")
    @dataclass
    class Curve:
        name: str
        points: tuple[Point, ...] | None

    state = {"name": "a", "places": [{"centre": 0.5}]}
    assert serialize(Curve("a", (Point(0.5),))) == state and deserialize(Curve, state) == Curve("a", (Point(0.5),))


def test_a_record_needs_a_complete_schema():
    @dataclass
    class Point:
        center: float

    with pytest.raises(TypeError, match="Expected Point to have a schema"):
        serialize(Point(0.5))
    with pytest.raises(TypeError, match=r"differ in \['center', 'centre'\]"):
        define_schema("centre")(Point)
