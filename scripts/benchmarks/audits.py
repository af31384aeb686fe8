"""Compares audits with cleanlab's Datalab and CleanVision.

    python scripts/benchmarks/audits.py --data DIRECTORY --weights DIRECTORY [BENCHMARK ...]

The directories are those of well_trained.py. `--data` also holds `cifar10-people/labels.csv` (CIFAR-10N, with the
columns file, clean, aggregate, random and worst), `cifar10-people/duplicates.csv` (ciFAIR, with the column test_file)
and `tables/`. Run `million` by itself, since it reports the process's peak memory.
"""

import argparse
import contextlib
import csv
import io
import resource
from collections.abc import Callable
from pathlib import Path

import lightning as L
import numpy as np
import torch
from cleanlab import Datalab
from common import make_quiet_trainer, print_header, print_row, time_call
from PIL import Image
from sklearn.metrics import average_precision_score
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from well_trained_models import PROJECTS, ImageDataset

from lightning_ensemble import BoundarySetCallback, Ensemble, IndexedDataModule, audit, audit_features
from lightning_ensemble.data.sources import Table
from lightning_ensemble.functional.evaluation import compute_f1
from lightning_ensemble.models import Classifier
from lightning_ensemble.models.backbones.loading import DEFAULT_BACKBONES, load_backbone

LABEL_SETS = ("clean", "aggregate", "random", "worst")


def run_datalab(features: Tensor, labels: Tensor, *issue_types: str) -> dict[str, Tensor]:
    """Return Datalab's flags and scores, from its own cross-validation. Without `issue_types`, run all checks."""
    lab = Datalab({"label": labels.numpy()}, label_name="label", verbosity=0)
    with contextlib.redirect_stdout(io.StringIO()):
        lab.find_issues(features=features.numpy(), issue_types={issue_type: {} for issue_type in issue_types} or None)
    return {name: torch.tensor(column.to_numpy()) for name, column in lab.get_issues().items()}


def read_csv_rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_pixels(paths: list[Path]) -> Tensor:
    pixels = np.stack([np.asarray(Image.open(path).convert("RGB")) for path in paths])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2)


def load_cifar10n(arguments: argparse.Namespace) -> tuple[Tensor, dict[str, Tensor]]:
    """Return frozen DINOv2 features of the first 10,000 images, cached in `--weights`, and each label set."""
    rows = read_csv_rows(arguments.data / "cifar10-people/labels.csv")[:10_000]
    cache_path = arguments.weights / f"people-{arguments.side}.pt"
    if not cache_path.exists():
        backbone = load_backbone(DEFAULT_BACKBONES["images"], side=arguments.side)
        pixels = read_pixels([arguments.data / "cifar10-jpeg" / row["file"] for row in rows])
        backbone.settings = backbone.settings._replace(is_bicubic=False)
        torch.save(backbone.embed_batches(batch / 255 for batch in pixels.split(50)), cache_path)
    classes = sorted({row["clean"] for row in rows})
    label_sets = {name: torch.tensor([classes.index(row[name]) for row in rows]) for name in LABEL_SETS}
    return torch.load(cache_path), label_sets


def fit_with_callback(features: Tensor, labels: Tensor) -> BoundarySetCallback:
    boundary = BoundarySetCallback()
    model = Classifier(nn.Linear(features.shape[1], 10))
    loader = DataLoader(TensorDataset(features, labels), 100, shuffle=True)
    make_quiet_trainer(max_epochs=10, callbacks=[boundary]).fit(model, loader)
    return boundary


def benchmark_human_labels(arguments: argparse.Namespace) -> None:
    """Compare label issue detection on the human annotations of CIFAR-10N."""
    features, label_sets = load_cifar10n(arguments)
    print_header("Labels", "Wrong", "Method", "Flagged", "F1", "Average precision", "Wrong at 50%", "Wrong at 90%")
    for name, labels in label_sets.items():
        is_wrong = labels != label_sets["clean"]
        datalab_result = run_datalab(features, labels, "label")
        sample_tables = {
            "audit_features": audit_features((features, labels)).train,
            "Callback": fit_with_callback(features, labels).samples,
        }
        results = {method: (table.suspect, -table.score) for method, table in sample_tables.items()}
        results["Datalab"] = datalab_result["is_label_issue"], -datalab_result["label_score"]
        for method, (flags, error_scores) in results.items():
            cells = [""] * 4
            if is_wrong.any():
                cells[:2] = (
                    f"{compute_f1(flags, is_wrong):.3f}",
                    f"{average_precision_score(is_wrong, error_scores):.3f}",
                )
            if is_wrong.any() and method in sample_tables:
                cells[2:] = (
                    f"{is_wrong[(error_scores.sigmoid() - level).abs() < 0.05].float().mean():.0%}"
                    for level in (0.5, 0.9)
                )
            print_row([name, f"{is_wrong.float().mean():.0%}", method, f"{flags.float().mean():.1%}", *cells])


def benchmark_rounds(arguments: argparse.Namespace) -> None:
    """Train three MLPs on 8,000 samples of CIFAR-10N, and test them on the true labels of the rest."""
    features, label_sets = load_cifar10n(arguments)
    print_header("Labels", "Plain ensemble, %", "Rounds, %")
    for name, labels in label_sets.items():
        accuracies = []
        for round_count in (1, 2):
            model = Ensemble(lambda: nn.Sequential(nn.Linear(features.shape[1], 128), nn.ReLU(), nn.Linear(128, 10)), 3)
            data = IndexedDataModule(DataLoader(TensorDataset(features[:8000], labels[:8000]), 100, True))
            callbacks = [BoundarySetCallback(round_count)] if round_count > 1 else []
            make_quiet_trainer(max_epochs=10 * round_count, callbacks=callbacks).fit(model, data)
            is_correct = model(features[8000:]).argmax(1) == label_sets["clean"][8000:]
            accuracies.append(f"{100 * is_correct.float().mean():.1f}")
        print_row([name, *accuracies])


def benchmark_tables(arguments: argparse.Namespace) -> None:
    print_header("Table", "Rows", "Suspects", "Low signal", "Datalab suspects")
    for name in ("pima-indians-diabetes", "german", "telco-churn"):
        data = Table(str(arguments.data / f"tables/{name}.csv"))
        data.is_audited = True
        data.setup("fit")
        features, labels = data.train.__getitems__(range(len(data.train)))
        audit_result = audit_features((features, labels))
        datalab_result = run_datalab(features, labels, "label")
        suspect_count = int(audit_result.train.suspect.sum())
        datalab_count = int(datalab_result["is_label_issue"].sum())
        print_row([name, len(labels), suspect_count, bool(audit_result.cautions), datalab_count])


def find_leaks_with_cleanvision(root: Path, test_files: list[Path]) -> Tensor:
    """Return a mask of the `test_files` that CleanVision groups with a training image."""
    from cleanvision import Imagelab

    with contextlib.redirect_stdout(io.StringIO()):
        lab = Imagelab(str(root), verbose=False)
        lab.find_issues({"exact_duplicates": {}, "near_duplicates": {}}, n_jobs=1, verbose=False)
    groups = [
        [Path(name) for name in group]
        for match_type in ("exact", "near")
        for group in lab.info[f"{match_type}_duplicates"]["sets"]
    ]
    leaked = {path for group in groups if any(path.parts[-3] == "train" for path in group) for path in group}
    return torch.tensor([path.resolve() in leaked for path in test_files])


def benchmark_duplicates(arguments: argparse.Namespace) -> None:
    root = arguments.data / "cifar10-jpeg"
    files = {split: sorted(root.glob(f"{split}/*/*")) for split in ("train", "test")}
    classes = sorted({path.parent.name for path in files["test"]})
    labels = {
        split: torch.tensor([classes.index(path.parent.name) for path in paths]) for split, paths in files.items()
    }
    train, test = (DataLoader(ImageDataset(read_pixels(files[split]), labels[split], 32), 250) for split in files)
    duplicate_paths = {
        root / row["test_file"] for row in read_csv_rows(arguments.data / "cifar10-people/duplicates.csv")
    }
    is_duplicate = torch.tensor([path in duplicate_paths for path in files["test"]])
    model = PROJECTS["resnet9"].load_or_train_model(arguments.data, arguments.weights / "resnet9-0.pt", 0)
    print_header("Method", "Of the 286, among the first 500", "Flagged", "F1")

    def print_result(method: str, flags: Tensor, distance: Tensor | None = None) -> None:
        top_500_count = "" if distance is None else int(is_duplicate[distance.argsort()[:500]].sum())
        print_row([method, top_500_count, int(flags.sum()), f"{compute_f1(flags, is_duplicate):.3f}"])

    audit_result = audit(model, train, test_loader=test, show_progress=False).test
    print_result("audit", audit_result.leaked, audit_result.copy_distance)
    middle_layers = nn.Sequential(model.net[:4], nn.AdaptiveAvgPool2d(4), nn.Flatten())
    for name, layers in (("the last layer", model.net[:-1]), ("a middle layer", middle_layers)):
        with torch.no_grad():
            features = torch.cat([layers(images) for loader in (train, test) for images, _ in loader])
        datalab_result = run_datalab(features, torch.cat(list(labels.values())), "near_duplicate")
        print_result(
            f"Datalab, on {name}",
            datalab_result["is_near_duplicate_issue"][50_000:],
            datalab_result["near_duplicate_score"][50_000:],
        )
    print_result("CleanVision", find_leaks_with_cleanvision(root.resolve(), files["test"]))


def make_embeddings(count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return 384 features of approximate rank 32, labels of 20 classes with 5% noise, and the true labels."""
    true_labels, basis = torch.arange(count) % 20, torch.randn(32, 384) / 32**0.5
    features = torch.randn(count, 384).mul_(0.2)
    features.addmm_(torch.randn(20, 32)[true_labels] * 0.7 + torch.randn(count, 32), basis)
    is_wrong = torch.rand(count) < 0.05
    labels = torch.where(is_wrong, (true_labels + torch.randint(1, 20, (count,))) % 20, true_labels)
    return features, labels, true_labels


def benchmark_speed(_: argparse.Namespace) -> None:
    features, labels, true_labels = make_embeddings(100_000)
    our_seconds, audit_result = time_call(lambda: audit_features((features, labels)))
    our_f1 = compute_f1(audit_result.train.suspect, labels != true_labels)
    print(f"audit_features: {our_seconds:.0f} s, F1 {our_f1:.3f}", flush=True)
    their_seconds, datalab_result = time_call(
        lambda: run_datalab(features, labels, "label", "near_duplicate", "outlier")
    )
    their_f1 = compute_f1(datalab_result["is_label_issue"], labels != true_labels)
    print(f"Datalab: {their_seconds:.0f} s, F1 {their_f1:.3f}. Ratio {their_seconds / our_seconds:.1f}x")


def benchmark_million_rows(_: argparse.Namespace) -> None:
    features, labels, true_labels = make_embeddings(1_000_000)
    seconds, audit_result = time_call(lambda: audit_features((features, labels)))
    peak_gibibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"{seconds:.0f} s, F1 {compute_f1(audit_result.train.suspect, labels != true_labels):.3f}, "
        f"peak memory {peak_gibibytes:.1f} GiB with the data"
    )


BENCHMARKS: dict[str, Callable[[argparse.Namespace], None]] = {
    "people": benchmark_human_labels,
    "rounds": benchmark_rounds,
    "tables": benchmark_tables,
    "duplicates": benchmark_duplicates,
    "speed": benchmark_speed,
    "million": benchmark_million_rows,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmarks", nargs="*", default=list(BENCHMARKS)[:-1], help=", ".join(BENCHMARKS))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--weights", type=Path, required=True)
    parser.add_argument("--side", type=int, default=98, help="DINOv2's input size in pixels")
    arguments = parser.parse_args()
    for benchmark_name in arguments.benchmarks:
        L.seed_everything(0, verbose=False)
        BENCHMARKS[benchmark_name](arguments)
