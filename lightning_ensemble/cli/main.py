"""Parses the command line and runs a subcommand. Handlers import lazily, since importing torch takes seconds."""

import argparse
import csv
import io
import os
import re
import shlex
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lightning_ensemble.cli import console
from lightning_ensemble.cli.config import (
    check_runnable,
    find_recipe,
    format_yaml,
    get_builtin_recipes,
    load_config,
    parse_data_overrides,
)
from lightning_ensemble.cli.output_directory import is_run_file
from lightning_ensemble.utilities.errors import MissingExtraError, MissingFiltersError

_USER_ERRORS = (ValueError, OSError, MissingExtraError, MissingFiltersError)


def _list_recipes(arguments: argparse.Namespace) -> None:
    """List the recipes."""
    for name, path in get_builtin_recipes().items():
        # The first comment line of a recipe is its command, and the second is its description.
        description = path.read_text("utf-8").splitlines()[1].removeprefix("# ")
        sys.stdout.write(f"{name:<14}{description}\n")


def _show_recipe(arguments: argparse.Namespace) -> None:
    """Print a recipe's configuration, with any overrides."""
    sys.stdout.write(format_yaml(load_config(arguments.recipe, arguments.overrides)))


def _copy_recipe(arguments: argparse.Namespace) -> None:
    """Copy a recipe to a file that you can edit."""
    recipe = find_recipe(arguments.recipe)
    target = Path(arguments.file or recipe.name)
    if target.is_dir():
        target /= recipe.name
    if target.exists():
        raise FileExistsError(f"{target} already exists. Choose another FILE.")
    target.parent.mkdir(parents=True, exist_ok=True)
    command = f"lightning-ensemble run {shlex.quote(str(target))}"
    target.write_text(recipe.read_text("utf-8").replace(f"lightning-ensemble run {recipe.stem}", command, 1), "utf-8")
    console.print_message(f"Edit {target}, and then: {command}")


def _audit_data(arguments: argparse.Namespace) -> None:
    """Find label issues, duplicates and outliers in a table, texts or a directory of images."""
    path = Path(arguments.path).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if invalid := [override for override in arguments.overrides if not override.startswith(("data.", "output_dir="))]:
        raise ValueError(f"Expected `data.KEY=value` or `output_dir=DIR`, but got {invalid[0]!r}.")
    keys = {override.partition("=")[0] for override in arguments.overrides}
    recipe = "text" if "data.text" in keys else "table"
    if path.is_dir() or keys & {"data.file", "data.folder"}:
        recipe = "images"
    if arguments.backbone is not None and recipe == "table":
        raise ValueError(f"`--backbone {arguments.backbone}` requires images, or a text column set with `data.text`.")
    config = load_config(recipe, [f"data.path={path}", *arguments.overrides])

    from lightning_ensemble.cli.audit import run_audit

    run_audit(config, arguments.backbone)


def _run_recipe(arguments: argparse.Namespace) -> None:
    """Run a recipe, or resume an interrupted run of it."""
    config = load_config(arguments.recipe, arguments.overrides)
    check_runnable(config)

    from lightning_ensemble.cli.experiments import run_experiment

    run_experiment(config, Path(arguments.recipe).stem)


def _check_output_path(output: Path, input_paths: list[Path]) -> None:
    if output.resolve() in [path.resolve() for path in input_paths]:
        raise ValueError(f"`--output {output}` would overwrite an input. Choose another file.")
    if is_run_file(output):
        raise ValueError(f"`--output {output}` belongs to a run or an audit. Choose another file.")
    if output.is_dir():
        raise ValueError(f"Expected `--output` to be a file, but {output} is a directory.")
    if output.suffix.lower() not in ("", ".csv", ".txt"):
        raise ValueError(f"The predictions are CSV, so expected `--output` to end in .csv, but got {output.name!r}.")


def _get_decision_section(arguments: argparse.Namespace) -> dict[str, Any]:
    return {"optimize": arguments.optimize, "min_recall": arguments.min_recall, "costs": arguments.costs}


def _predict_files(arguments: argparse.Namespace) -> None:
    """Predict on a new table, or on images, with a finished run."""
    from lightning_ensemble.cli.saved_run import ConformalTargets, SavedRun
    from lightning_ensemble.serialization import files

    overrides = [text for text in arguments.inputs if re.match(r"data\.\w+=", text) and not Path(text).exists()]
    paths = [Path(text) for text in arguments.inputs if text not in overrides]
    if not paths:
        raise ValueError(f"Expected a file to predict on, but INPUT has only the overrides {overrides}.")
    if keys := [str(path) for path in paths if re.match(r"decision\.\w+=", str(path)) and not path.exists()]:
        raise ValueError(f"`predict` has no key `{keys[0]}`. Pass `--optimize`, `--min-recall` or `--costs`.")
    if arguments.output is not None:
        _check_output_path(arguments.output, [*paths, *filter(None, [arguments.costs])])
    options = parse_data_overrides(overrides) if overrides else {}
    targets = ConformalTargets(arguments.coverage, arguments.risk, arguments.per_class)
    run, buffer = SavedRun(arguments.run, _get_decision_section(arguments)), io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(run.predict_rows(paths, options, targets))
    if arguments.output is not None:
        files.write_text(arguments.output, buffer.getvalue())
        return
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8")
    sys.stdout.write(buffer.getvalue())


def _export_model(arguments: argparse.Namespace) -> None:
    """Export a finished run's model, for inference without this package."""
    from lightning_ensemble.cli.saved_run import ConformalTargets, SavedRun

    targets = ConformalTargets(arguments.coverage, arguments.risk, arguments.per_class)
    path = arguments.file or arguments.run / "model.onnx"
    description_path = SavedRun(arguments.run, _get_decision_section(arguments)).export(path, targets)
    console.print_message(f"Wrote {path}. Its inputs and classes are described in {description_path}.")


def add_recipe_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE_OR_FILE")
    parser.add_argument("overrides", nargs="*", metavar="key=value")


def _add_saved_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN_DIR")
    parser.add_argument("--coverage", type=float, metavar="FRACTION", help="of label sets with the true class (0.95)")
    parser.add_argument("--risk", type=float, metavar="FRACTION", help="of errors among accepted predictions (0.01)")
    parser.add_argument("--per-class", action="store_true", help="guarantee the coverage for each class")
    parser.add_argument("--optimize", metavar="METRIC", help="maximize f1, balanced_accuracy or accuracy")
    parser.add_argument(
        "--min-recall",
        action="append",
        metavar="[CLASS=]FRACTION",
        help="guarantee this recall for the positive one of two classes, for every class, or for each named CLASS",
    )
    parser.add_argument(
        "--costs", type=Path, metavar="FILE", help="minimize the cost in a table of true (rows) by predicted classes"
    )


def _parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "lightning-ensemble", description="Improve predictions and find label issues, from recipes."
    )
    parser.add_argument("--debug", action="store_true", help="show the traceback of an error")
    subparsers = parser.add_subparsers(required=True, metavar="VERB")

    def add_command(name: str, handler: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(name, help=handler.__doc__, description=handler.__doc__)
        subparser.set_defaults(command=name, handler=handler)
        return subparser

    add_command("list", _list_recipes)
    add_recipe_arguments(add_command("show", _show_recipe))

    copy = add_command("copy", _copy_recipe)
    copy.add_argument("recipe", metavar="RECIPE")
    copy.add_argument("file", nargs="?", metavar="FILE", help="the default is RECIPE.yaml")

    audit = add_command("audit", _audit_data)
    audit.add_argument("path", metavar="PATH", help="a table, or an image directory with one subdirectory per class")
    audit.add_argument("overrides", nargs="*", metavar="key=value", help="any `data.KEY=value`, or `output_dir=DIR`")
    audit.add_argument("--backbone", metavar="NAME", help="a timm or Hugging Face model or, for images, `pixels`")

    add_recipe_arguments(add_command("run", _run_recipe))

    predict = add_command("predict", _predict_files)
    predict.add_argument("--output", type=Path, metavar="FILE", help="the default is standard output")
    _add_saved_run_arguments(predict)
    predict.add_argument(
        "inputs", nargs="+", metavar="INPUT", help="a table and any `data.KEY=value`, or images and image directories"
    )

    export = add_command("export", _export_model)
    _add_saved_run_arguments(export)
    export.add_argument(
        "file", type=Path, nargs="?", metavar="FILE", help="ends in .onnx or .pt2; the default is RUN_DIR/model.onnx"
    )

    # Options between positional arguments need `parse_intermixed_args`, which does not support subparsers.
    parsed = parser.parse_known_args(argv)[0]
    command_argv = argv[argv.index(parsed.command) + 1 :]
    return subparsers.choices[parsed.command].parse_intermixed_args(
        command_argv, argparse.Namespace(debug=parsed.debug)
    )


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the subcommand in `arguments` (default: `sys.argv[1:]`). A user error prints one line and exits with 1."""
    parsed = _parse_arguments(list(sys.argv[1:] if arguments is None else arguments))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        with console.use_single_line_warnings():
            parsed.handler(parsed)
    except BrokenPipeError:
        # The consumer of stdout, such as `head`, has closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except _USER_ERRORS as error:
        if parsed.debug:
            raise
        console.print_error(error)
        sys.exit(1)
    except SystemExit as system_exit:
        # On SIGTERM, Lightning exits with status 0, which a job scheduler interprets as success.
        if type(system_exit).__name__ != "SIGTERMException":
            raise
        console.print_error("The run was stopped by SIGTERM. Run the same command again to resume.")
        sys.exit(128 + signal.SIGTERM)
