"""Compares the speed of this package with baselines, on the same workloads and thread count.

    python scripts/benchmarks/speed.py [GROUP ...]

It runs on CUDA where that exists. The group `scaling` times the main steps alone, at other sizes. The group `growth`
takes both callbacks to 200,000 rows and 5,000 classes, and runs only if you name it.
"""

import argparse

import lightning as L
import speed_callbacks
import speed_functional
import speed_pipeline
import speed_serving
import speed_training
from common import make_quiet_trainer, print_header, print_row
from timing import DEVICE, measure_call
from torch.utils.data import DataLoader, TensorDataset

from lightning_ensemble import Ensemble, FilterTrainingCallback, functional

GROUPS = {
    "torchensemble": speed_training.compare_voting_ensembles,
    "members": speed_training.compare_lightning_members,
    "levenberg-marquardt": speed_training.compare_levenberg_marquardt,
    "labels": speed_training.compare_label_issues,
    "pairs": speed_functional.compare_pair_sums,
    "partition": speed_functional.compare_partition,
    "evaluator": speed_functional.compare_evaluator,
    "paper-filters": speed_functional.compare_paper_filters,
    "extraction": speed_pipeline.compare_feature_extraction,
    "callbacks": speed_callbacks.compare_callbacks,
    "functions": speed_callbacks.compare_functions,
    "predict": speed_serving.compare_prediction,
    "command": speed_serving.compare_predict_command,
    "recipes": speed_pipeline.compare_recipes,
}


def measure_scaling_row(sample_count: int, class_count: int) -> list[str]:
    model = speed_training.make_mlp(128, 256, class_count).to(DEVICE)
    loader = DataLoader(TensorDataset(*speed_training.make_clusters(sample_count, (128,), class_count, 0.3)), 256)
    votes = speed_functional.make_random_votes(sample_count, 40, class_count)
    probabilities = speed_functional.make_random_probabilities(sample_count, 10, class_count)
    measurements = [
        measure_call(lambda: speed_pipeline.run_feature_extraction(model, loader)),
        measure_call(lambda: FilterTrainingCallback().fit(model, loader, show_progress=False)),
        measure_call(lambda: functional.spectral_partition(*votes)),
        measure_call(lambda: speed_functional.run_evaluator(*probabilities)),
    ]
    return [
        f"{sample_count:,}",
        f"{class_count:,}",
        *(f"{run.seconds:.2g} s, {run.megabytes:.0f} MB" for run in measurements),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", default=[*GROUPS, "scaling"], help=", ".join(GROUPS))
    groups = parser.parse_args().groups
    # The first fit of a process imports parts of PyTorch.
    make_quiet_trainer(max_steps=1).fit(
        Ensemble(lambda: speed_training.make_mlp(2, 2), 2),
        DataLoader(TensorDataset(*speed_training.make_clusters(4, (2,), 2, 1))),
    )
    print_header("Work", "Against", "Ours", "Theirs", "Their time over ours", "Ours over theirs", "Agreement")
    for group in (group for group in groups if group not in ("scaling", "growth")):
        L.seed_everything(0, verbose=False)
        for comparison in GROUPS[group]():
            print_row(comparison.format_cells())
    if "growth" in groups:
        speed_callbacks.benchmark_growth()
    if "scaling" in groups:
        print_header(
            "Samples", "Classes", "Feature extraction", "Filters", "Partition, 40 voters", "Evaluator, 10 members"
        )
        for sample_count, class_count in (
            (2_000, 10),
            (20_000, 10),
            (200_000, 10),
            (20_000, 2),
            (20_000, 100),
            (20_000, 1000),
        ):
            print_row(measure_scaling_row(sample_count, class_count))


if __name__ == "__main__":
    main()
