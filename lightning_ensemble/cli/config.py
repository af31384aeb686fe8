"""Locates a recipe, and merges it with its `key=value` overrides into one plain dict."""

import difflib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_ensemble.utilities.errors import import_optional

Config = dict[str, Any]

_PACKAGE_ROOT = Path(__file__).parent.parent
# A wheel has the recipes inside the package, and a checkout has them next to it.
_RECIPE_DIRECTORY = (_PACKAGE_ROOT if (_PACKAGE_ROOT / "recipes").is_dir() else _PACKAGE_ROOT.parent) / "recipes"
_SECTIONS = ("wandb", "data", "model", "ensemble", "filters", "boundary", "decision", "trainer", "study")
_DEFAULTS: Config = {
    "experiment": "classify",
    "seed": 0,
    "output_dir": None,
    "logger": "csv",
    **{section: {} for section in _SECTIONS},
}
# YAML would parse a column named `no` as False, and a directory named `010` as 8.
_STRING_KEYS = (
    *("output_dir", "wandb.name", "data.path", "data.test_path", "data.corrections", "data.sheet"),
    *("data.id", "data.time", "data.separator", "data.decimal", "data.tag_separator", "data.file", "data.folder"),
)
# These keys take one string, or a bracketed list of strings.
_STRING_LIST_KEYS = (
    *("data.target", "data.text", "data.ignore", "data.categorical"),
    *("data.numeric", "data.missing", "data.group"),
)
_CLASS_WEIGHT_KEY = "model.class_weight"
# These keys may map class names to numbers.
_CLASS_MAPPING_KEYS = (_CLASS_WEIGHT_KEY, "decision.min_recall")
_REQUIRED = "???"


def get_builtin_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_RECIPE_DIRECTORY.glob("*.yaml"))}


def _format_suggestion(unknown_name: str, choices: list[str]) -> str:
    matches = difflib.get_close_matches(unknown_name, choices, 1)
    return f"Did you mean {matches[0]!r}?" if matches else f"The choices are {', '.join(choices[:25])}."


def find_recipe(recipe: str) -> Path:
    """Return the path of `recipe`, which is the name of a built-in recipe or a file path."""
    recipes = get_builtin_recipes()
    if recipe in recipes:
        return recipes[recipe]
    if not Path(recipe).is_file():
        raise ValueError(f"{recipe!r} is neither a recipe nor a file. {_format_suggestion(recipe, list(recipes))}")
    return Path(recipe)


def _merge_configs(base: Config, overrides: Config) -> Config:
    """Merge `overrides` into `base` recursively. A section with a different `_target_` is replaced entirely."""
    result = dict(base)
    for key, value in overrides.items():
        base_value = base.get(key)
        if isinstance(base_value, dict) and isinstance(value, dict):
            base_target = base_value.get("_target_")
            if value.get("_target_", base_target) == base_target:
                value = _merge_configs(base_value, value)
        result[key] = value
    return result


def _restore_literal_text(value: Any, text: Any) -> Any:
    """Return the YAML-parsed `value`, or its source `text` if parsing changed the spelling."""
    if isinstance(value, list) and isinstance(text, list):
        return [
            literal if item is None else _restore_literal_text(item, literal)
            for item, literal in zip(value, text, strict=True)
        ]
    return value if value is None or isinstance(value, str) or str(value) == text else text


def _parse_string_list(value: str) -> list[str] | str:
    """Parse `[a, "b, c"]` as a list. Return any other `value`, such as the pattern `[a-z]+`, unchanged."""
    if not (value.startswith("[") and value.endswith("]")):
        return value
    items = re.findall(r"""\s*(?:"([^"]*)"|'([^']*)'|([^,]*[^,\s]))\s*(?:,|$)""", value[1:-1])
    return ["".join(item) for item in items]


def _quote_class_names(node: Any) -> str:
    """Serialize a YAML mapping `node` so that keys such as `no` and `010` parse as strings. Plain integers stay."""
    for key, _ in node.value:
        if key.id == "scalar" and not re.fullmatch(r"0|-?[1-9]\d*", key.value):
            key.tag = "tag:yaml.org,2002:str"
    return import_optional("yaml", "recipes").serialize(node)


def _find_mapping_node(text: str, keys: Sequence[str] = ()) -> Any:
    """Return the node at the nested `keys` of the YAML `text` if it is a mapping, and otherwise None."""
    yaml = import_optional("yaml", "recipes")
    node = yaml.compose(text, yaml.SafeLoader)
    for key in keys:
        entries = node.value if isinstance(node, yaml.MappingNode) else ()
        node = next((value for name, value in entries if name.value == key), None)
    return node if isinstance(node, yaml.MappingNode) else None


def _load_config_file(path: Path) -> Config:
    omega_conf = import_optional("omegaconf", "recipes").OmegaConf
    content = omega_conf.to_container(omega_conf.load(path))
    if not isinstance(content, dict):
        raise ValueError(f"Expected {path} to contain `key: value` lines, as `lightning-ensemble copy` writes them.")
    yaml = import_optional("yaml", "recipes")
    text = path.read_text("utf-8")
    literal_data = yaml.load(text, yaml.BaseLoader).get("data")
    for key in literal_data if isinstance(literal_data, dict) else ():
        if f"data.{key}" in (*_STRING_KEYS, *_STRING_LIST_KEYS) and key in content["data"]:
            content["data"][key] = _restore_literal_text(content["data"][key], literal_data[key])
    for section, name in (key.split(".") for key in _CLASS_MAPPING_KEYS):
        if node := _find_mapping_node(text, (section, name)):
            content[section][name] = omega_conf.to_container(omega_conf.create(_quote_class_names(node)))
    parent = content.pop("extends", None)
    return content if parent is None else _merge_configs(_load_config_file(find_recipe(parent)), content)


def _parse_overrides(overrides: Sequence[str]) -> Config:
    omega_conf = import_optional("omegaconf", "recipes").OmegaConf
    config = omega_conf.create()
    for override in overrides:
        key, separator, value = override.partition("=")
        if not separator:
            raise ValueError(f"Expected `key=value`, but got {override!r}.")
        if key in _STRING_KEYS and value != "null":
            omega_conf.update(config, key, _escape_interpolations("\t" if value == "\\t" else value))
        elif key in _STRING_LIST_KEYS and value != "null":
            omega_conf.update(config, key, _escape_interpolations(_parse_string_list(value)))
        elif key in _CLASS_MAPPING_KEYS and (node := _find_mapping_node(value)):
            config.merge_with_dotlist([f"{key}={_quote_class_names(node)}"])
        elif key.startswith(tuple(f"{parent}." for parent in _CLASS_MAPPING_KEYS)):
            # A class name may contain dots and equals signs, as in `<=0.5`.
            path, _, number = override.rpartition("=")
            section, name, class_name = path.split(".", 2)
            parsed_number = omega_conf.to_container(omega_conf.from_dotlist([f"number={number}"]))["number"]
            config.merge_with({section: {name: {class_name: parsed_number}}})
        else:
            config.merge_with_dotlist([override])
    return omega_conf.to_container(config)


def parse_data_overrides(overrides: Sequence[str]) -> Config:
    """Return the `data` section that the `data.KEY=value` strings in `overrides` define."""
    omega_conf = import_optional("omegaconf", "recipes").OmegaConf
    return omega_conf.to_container(omega_conf.create(_parse_overrides(overrides)), resolve=True)["data"]


def _escape_interpolations(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_escape_interpolations, value))
    if isinstance(value, dict):
        return {key: _escape_interpolations(item) for key, item in value.items()}
    return value.replace("${", "\\${") if isinstance(value, str) else value


def _check_keys(config: Config, recipe: Config) -> None:
    """Raise on a key that is neither in `recipe` nor a parameter of its section's class. The latter imports torch."""
    for section, values in config.items():
        if section not in _DEFAULTS:
            nested_keys = [
                f"{name}.{key}" for name, entries in recipe.items() if isinstance(entries, dict) for key in entries
            ]
            matches = [key for key in nested_keys if key.endswith(f".{section}")]
            suggestion = _format_suggestion(matches[0] if matches else section, matches or list(_DEFAULTS))
            raise ValueError(f"Unknown key {section!r}. {suggestion}")
        if isinstance(_DEFAULTS[section], dict) and not isinstance(values, dict):
            raise ValueError(f"{section!r} is a section. Set one of its keys, as in `{section}.KEY=value`.")
    for section, values in config.items():
        if isinstance(values, dict) and (extra_keys := values.keys() - recipe.get(section, {}).keys()):
            from lightning_ensemble.cli.experiments import get_accepted_keys

            valid_keys = get_accepted_keys(config, section)
            if valid_keys is not None and (invalid_keys := extra_keys - set(valid_keys)):
                key = f"{section}.{min(invalid_keys)}"
                choices = [f"{section}.{name}" for name in valid_keys]
                raise ValueError(f"Unknown key {key!r}. {_format_suggestion(key, choices)}")


def _check_study_class_weight(config: Config) -> None:
    """Raise if a paper's study has class weights, unless they are an argument of a user-defined model."""
    model = config["model"]
    if config["experiment"] == "classify" or not isinstance(model, dict) or model.get("class_weight") is None:
        return
    if str(model.get("_target_", "lightning_ensemble.")).startswith("lightning_ensemble."):
        raise ValueError(
            f"`{_CLASS_WEIGHT_KEY}={model['class_weight']}` needs `experiment=classify`, but this recipe has "
            f"`experiment={config['experiment']}`, which reproduces a paper without class weights."
        )


def load_config(recipe: str, overrides: Sequence[str]) -> Config:
    """Return the configuration of `recipe`, a built-in name or a file path, with the `key=value` `overrides`."""
    omegaconf = import_optional("omegaconf", "recipes")
    path = find_recipe(recipe)
    try:
        recipe_config = _merge_configs(_DEFAULTS, _load_config_file(path))
        merged = omegaconf.OmegaConf.create(_merge_configs(recipe_config, _parse_overrides(overrides)))
        config = omegaconf.OmegaConf.to_container(merged, resolve=True)
    except (omegaconf.errors.OmegaConfBaseException, import_optional("yaml", "recipes").YAMLError) as error:
        raise ValueError(f"The configuration cannot be read: {error}") from error
    _check_study_class_weight(config)
    _check_keys(config, _DEFAULTS if path == Path(recipe) else recipe_config)
    return config


def get_seeds(config: Config) -> list[int]:
    return config["seed"] if isinstance(config["seed"], list) else [config["seed"]]


def check_runnable(config: Config) -> None:
    """Raise if a required key has no value, or if `seed` is invalid."""
    for section, values in config.items():
        for key, value in values.items() if isinstance(values, dict) else ():
            if value == _REQUIRED:
                raise ValueError(f"This recipe needs `{section}.{key}=...`.")
    seeds = get_seeds(config)
    if not seeds or not all(isinstance(seed, int) and seed >= 0 for seed in seeds) or len(set(seeds)) < len(seeds):
        raise ValueError(
            f"Expected `seed` to be an integer >= 0, or distinct ones as in `seed=[0,1,2]`, but got {config['seed']!r}."
        )


def format_yaml(config: Config) -> str:
    nonempty_entries = {key: value for key, value in config.items() if value != {}}
    return import_optional("omegaconf", "recipes").OmegaConf.to_yaml(_escape_interpolations(nonempty_entries))
