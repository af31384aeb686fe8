"""Migrations of saved state. Each converts one kind of state from one format version to the next.

They work on stored keys alone, so they do not change when a class or a field is renamed.
"""

from collections.abc import Callable
from typing import Any

import torch

type State = dict[str, Any]

# Increment this whenever a stored key or its meaning changes. Older releases then refuse the file.
FORMAT_VERSION = 4

# Format 1 read a two-digit year as the nearest to the day of the run.
_FORMAT_1_FIRST_YEAR = 1977
# Format 2 read a column within this magnitude as fractions, and any other as percentage points.
_FORMAT_2_MAX_FRACTION = 2


def _omit_keys(state: State, *keys: str) -> State:
    return {key: value for key, value in state.items() if key not in keys}


def _map_classifiers(state: State, migrate: Callable[[State], State]) -> State:
    return state | {"fitted": {key: list(map(migrate, classifiers)) for key, classifiers in state["fitted"].items()}}


def _migrate_filters_1(state: State) -> State:
    """Format 1 had only the head's probes, and saved which call of the head to read."""

    def migrate_classifier(classifier: State) -> State:
        layout = {"branches": (), "is_resized": False, "layers": (), "is_multi_label": False}
        optional_keys = ("layered", "second_look", "training_summary", "kept_classes", "tag_scaling", "calibration")
        return classifier | {
            **dict.fromkeys(optional_keys),
            "layout": _omit_keys(classifier["layout"], "call") | layout,
            "settings": classifier["settings"] | {"layers": "auto", "views": "auto", "cautious": False},
            "route": {"steps": [], "operations": (), "uses_labels": False, "one_against_rest": False},
            "weighted_by": (),
            "needs_datamodule": False,
            "stages": {},
            "notes": (),
        }

    return _map_classifiers(state, migrate_classifier)


def _migrate_filters_2(state: State) -> State:
    """Format 2 had no per-label thresholds, cross-fitted results or signatures of non-persistent buffers."""

    def migrate_classifier(classifier: State) -> State:
        calibration = classifier["calibration"] and classifier["calibration"] | {"thresholds": None}
        return classifier | {"calibration": calibration, "cross_fitted": None}

    return _map_classifiers(state, migrate_classifier) | {"buffer_signatures": {key: {} for key in state["fitted"]}}


def _migrate_sources_3(classifier: State) -> tuple[list[State], State]:
    """Return the sources and their stacking weights. Format 3 stored the head and the inner layers differently."""
    settings, groups, layered = classifier["settings"], classifier["groups"], classifier["layered"]
    is_default = (settings["start"], settings["form"], settings["rule"]) == ("fresh", "tied", "maximum")
    head_kind = "probes" if is_default and not (settings["partition"] or settings["reaugment"]) else "paper probes"
    layers = {"<head input>": _omit_keys(groups, "summary")} | (layered["layers"] if layered else {})
    sources: list[State] = []
    for index, (name, layer) in enumerate(layers.items()):
        tensors = {f"{group}.{key}": tensor for group in layer for key, tensor in layer[group].items()}
        sources.append({"kind": "probes" if index else head_kind, "name": name, "tensors": tensors})
    if "history" in groups["summary"]:
        sources[0]["tensors"]["history"] = groups["summary"]["history"]
    head_weights = layered["head"] if layered else groups["summary"]["blend"]
    weights = [head_weights[:1], head_weights[1:], *(layered["weights"] if layered else ())]
    by_name = dict(zip(["<base model>", *layers], weights, strict=True))
    return sources, {name: values for name, values in by_name.items() if values.any() or name == "<base model>"}


def _migrate_validation_3(scores: State, stages: State) -> State:
    """Format 3 stored all metrics in one dict, and had other names for the stages."""
    names = {"head": "head", "layers": "sources", "tags": "scaling", "views": "tta"}
    base = {key.removeprefix("base_"): value for key, value in scores.items() if key.startswith("base_")}
    return {
        "base": base,
        "stages": {names[stage]: stages[stage] for stage in stages} or {"head": {key: scores[key] for key in base}},
        "accuracy_by_probe_count": [value for key, value in scores.items() if key.startswith("accuracy_at_")],
    }


def _migrate_samples_3(classifier: State) -> State | None:
    """Format 3 stored only the out-of-fold probabilities, and no label matrix for a multi-label model."""
    if classifier["cross_fitted"] is None or classifier["layout"]["is_multi_label"]:
        return None
    probabilities = classifier["cross_fitted"]["probabilities"]
    return {
        "probabilities": probabilities[None],
        "labels": classifier["calibration"]["labels"][: len(probabilities)],
        "class_weights": classifier["groups"]["summary"].get("class_weights"),
        "kept_classes": classifier["kept_classes"],
    }


def _migrate_filters_3(state: State) -> State:
    """Format 3 had a multi-label flag instead of a task's name, and no logit sources or class names."""

    def migrate_classifier(classifier: State) -> State:
        layout, calibration, scaling = classifier["layout"], classifier["calibration"], classifier["tag_scaling"]
        name = "binary" if layout["num_logits"] == 1 else "multilabel" if layout["is_multi_label"] else "multiclass"
        task = {"name": name, "num_outputs": layout["num_logits"], "thresholds": None}
        if calibration is not None:
            calibration_task = task | {"thresholds": calibration["thresholds"]}
            calibration = _omit_keys(calibration, "num_classes", "is_multi_label", "thresholds") | {
                "task": calibration_task,
                "samples": _migrate_samples_3(classifier),
            }
        spec = _omit_keys(layout, "num_logits", "is_multi_label")
        sources, weights = _migrate_sources_3(classifier)
        scores = classifier["validation"]
        return {
            "spec": spec | {"task": task, "transform": classifier["route"], "is_traced": True},
            "settings": classifier["settings"],
            "sources": sources,
            "class_weights": classifier["groups"]["summary"].get("class_weights"),
            "kept_classes": classifier["kept_classes"],
            "weights": weights,
            "scaling": scaling and torch.stack([scaling["scale"], scaling["bias"]]),
            "tta": classifier["second_look"],
            "ood": classifier["training_summary"],
            "results": {
                "weight_origins": classifier["weighted_by"],
                "needs_datamodule": classifier["needs_datamodule"],
                "messages": list(classifier["notes"]),
                "arguments": {},
                "validation": _migrate_validation_3(scores, classifier["stages"]) if scores else None,
                "calibration": calibration,
                "cross_fitted": classifier["cross_fitted"],
                "classes": None,
            },
        }

    return _map_classifiers(state, migrate_classifier)


def _migrate_votes_1(state: State) -> State:
    """Format 1 kept the entries of the rounds beside the others, with two flags for the phase."""
    votes, round_keys = state["state"], ("history", "best_round", "best_weights")
    phase = "finished" if votes["is_finished"] else "between rounds" if votes["is_between"] else "training"
    rounds = {key: votes[key] for key in round_keys} | {"phase": phase}
    added = {"rounds": rounds, "needs_datamodule": False, "val_samples": None, "weak": []}
    return state | {"state": _omit_keys(votes, "is_between", "is_finished", *round_keys) | added}


def _migrate_table_1(table: State) -> State:
    """Format 1 had one decimal mark and one date order for the whole file, and did not save the separator."""
    spelling = {"decimal": table["decimal"], "day_first": table["day_first"], "first_year": _FORMAT_1_FIRST_YEAR}
    return _omit_keys(table, *spelling) | {
        "columns": [column | spelling | {"unit": "", "markers": [], "extent": None} for column in table["columns"]],
        "identifiers": {entry["position"]: entry["name"] for entry in table["identifiers"]},
        "separator": None,
        "is_double": False,
        "more_targets": [],
    }


def _migrate_run_1(state: State) -> State:
    """Format 1 had no backbones, and decoded all images with fixed settings."""
    preprocessing = state["preprocessing"]
    if preprocessing["kind"] == "table":
        preprocessing = _migrate_table_1(preprocessing)
    elif preprocessing["kind"] == "images":
        ranges = {"integer": (0, 65535), "float": (0, 255)}
        settings = {"draft_size": preprocessing["shape"][-1], "ranges": ranges, "has_dark_background": False}
        preprocessing = preprocessing | settings
    return state | {"preprocessing": preprocessing, "backbone": None}


def _migrate_column_2(column: State) -> State:
    """Format 2 resolved ambiguous cells by fixed rules, which become the column's options."""
    percent = "points"
    if column["extent"] is not None:
        has_fractions = max(map(abs, column["extent"])) <= _FORMAT_2_MAX_FRACTION
        if column["unit"] == "%" and not has_fractions:
            percent = "by_range"
        elif column["unit"] != "%" and has_fractions:
            percent = "fraction"
    return column | {"options": {"percent": percent, "below_limit": 0.5, "utc_offset": {"ist": 5.5, "cst": -6}}}


def _migrate_run_2(state: State) -> State:
    """Format 2 had no column options and no checksums of the backbone's files."""
    preprocessing = state["preprocessing"]
    if preprocessing["kind"] in ("table", "text"):
        preprocessing = preprocessing | {"columns": list(map(_migrate_column_2, preprocessing["columns"]))}
    return state | {"preprocessing": preprocessing, "backbone_checksums": {}}


# By the kind of state and the version that the migration reads. A kind that did not change has no entry.
_MIGRATIONS: dict[tuple[str, int], Callable[[State], State]] = {
    ("filters", 1): _migrate_filters_1,
    ("filters", 2): _migrate_filters_2,
    ("filters", 3): _migrate_filters_3,
    ("votes", 1): _migrate_votes_1,
    ("run", 1): _migrate_run_1,
    ("run", 2): _migrate_run_2,
}


def migrate_state(kind: str, state: State) -> State:
    """Return `state`, which has a format header, in the current format. The argument is not modified."""
    for version in range(state["format_version"], FORMAT_VERSION):
        if (kind, version) in _MIGRATIONS:
            state = _MIGRATIONS[kind, version](state)
    return state | {"format_version": FORMAT_VERSION}
