"""Compares the spectral paper's recursion with its controls, over ten training sets.

    python scripts/benchmarks/spectral.py gaussians [key=value ...]
    python scripts/benchmarks/spectral.py diabetes [key=value ...]

The overrides are the recipe's, such as `study.penalty=0`. The sets' seeds start at `seed`.
"""

import argparse
from collections import defaultdict
from typing import Any

import lightning as L
import torch
from common import format_mean_and_error, print_header, print_row
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from lightning_ensemble.cli import building
from lightning_ensemble.cli.config import load_config
from lightning_ensemble.cli.main import add_recipe_arguments
from lightning_ensemble.functional import spectral_partition
from lightning_ensemble.functional.leave_outs import draw_random_leave_outs
from lightning_ensemble.functional.spectral import CONSISTENT
from lightning_ensemble.papers.spectral_paper import FirstRoundRecorder, SpectralStudy, compute_run_errors
from lightning_ensemble.utilities.seeding import make_generator

CONTROL_RUNS = 5


def draw_control_leave_outs(
    study: SpectralStudy, first_round: FirstRoundRecorder, labels: Tensor, seed: int
) -> dict[str, Tensor]:
    """Return the leave-out masks of a random control, and of alternative interpretations of the paper."""
    generator = make_generator(seed)
    member_count = CONTROL_RUNS * study.members
    default_thresholds = torch.full((member_count,), float(torch.tensor(study.threshold).mean()))
    subsets = torch.stack([spectral_partition(votes, labels) for votes in first_round.votes.unbind(1)], 1)
    variants = {
        "a random set of the same size": (
            first_round.confidence[torch.randperm(len(labels), generator=generator)],
            default_thresholds,
            study.fraction,
        ),
        "suspects counted as boundary": ((subsets != CONSISTENT).float().mean(1), default_thresholds, study.fraction),
        "the whole boundary set left out": (first_round.confidence, default_thresholds, 1.0),
        "threshold on 1 - confidence": (first_round.confidence, 1 - default_thresholds, study.fraction),
        "threshold varied over the runs": (
            first_round.confidence,
            torch.linspace(0.1, 0.9, CONTROL_RUNS).repeat_interleave(study.members),
            study.fraction,
        ),
    }
    return {name: draw_random_leave_outs(*variant, generator) for name, variant in variants.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_recipe_arguments(parser)
    parser.add_argument(
        "--readings", action="store_true", help="add the random control and the alternative interpretations"
    )
    arguments = parser.parse_args()
    config = load_config(arguments.recipe, arguments.overrides)
    study = SpectralStudy(**config["study"])
    table = defaultdict(list)
    logistic_errors = []
    for seed in range(config["seed"], config["seed"] + 10):
        L.seed_everything(seed, verbose=False)
        data: Any = building.build_data(config | {"seed": seed})
        first_round, ensemble = study.run_recursion(data)
        table["No recursion"].append(first_round.errors)
        table["One recursion"].append(compute_run_errors(ensemble, data))
        if arguments.readings:
            for name, left_out in draw_control_leave_outs(study, first_round, data.train.targets, seed).items():
                table[f"With {name}"].append(compute_run_errors(study.fit_with_mask(data, left_out), data))
        train, test = ((split.inputs[split.rows], split.targets) for split in (data.train, data.test))
        logistic_errors.append(100 * (1 - LogisticRegression().fit(*train).score(*test)))
    print_header(
        "Test error, %", "Member", "Majority", "Spectral", "Level 2, spectral", "Spectral, change from no recursion"
    )
    for name, errors_by_seed in table.items():
        columns = [
            [float(errors[key].mean()) for errors in errors_by_seed]
            for key in ("member", "majority", "spectral", "level_2_spectral")
        ]
        change = [
            after - float(before["spectral"].mean())
            for after, before in zip(columns[2], table["No recursion"], strict=True)
        ]
        print_row([name, *map(format_mean_and_error, [*columns, change])])
    print(f"Logistic regression: {format_mean_and_error(logistic_errors)}")


if __name__ == "__main__":
    main()
