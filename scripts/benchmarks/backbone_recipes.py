"""Compares the `images` and `text` recipes with tuned logistic regression on the same backbone.

    python scripts/benchmarks/backbone_recipes.py --data DIRECTORY --cache FILE [all | few | risk | text ...]

The directory is that of well_trained.py. The baseline trains on every sample outside the test split. The backbone
runs once on each photo, and `--cache` keeps the features for all draws.
"""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
import transformers
from common import format_mean_and_error, print_header, print_row
from recipe_runs import Run, run_recipe, score_probabilities
from sklearn.linear_model import LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from lightning_ensemble.cli.backbones import RunBackbone
from lightning_ensemble.cli.saved_run import SavedRun
from lightning_ensemble.data.sources import Images
from lightning_ensemble.models.backbones.loading import DEFAULT_BACKBONES, load_backbone

RISK = 0.05


def score_logistic_regression(train: Tensor, train_labels: np.ndarray, test: Tensor, labels: np.ndarray) -> list[float]:
    """Return the test accuracy with the penalty tuned for accuracy, and the log loss with it tuned for log loss."""
    scores = []
    for index, scoring in enumerate(("accuracy", "neg_log_loss")):
        regression = LogisticRegressionCV(Cs=np.logspace(-3, 1, 5), max_iter=300, scoring=scoring)
        model = make_pipeline(StandardScaler(), regression).fit(train.numpy(), train_labels)
        scores.append(score_probabilities(model.predict_proba(test.numpy()), labels)[index])
    return scores


class Photos:
    """The clothing photos, with the recipe's features. A photo's index is its position in `paths`."""

    def __init__(self, root: Path, cache_path: Path) -> None:
        data = Images(str(root))
        data.setup("fit")
        if not cache_path.exists():
            backbone = load_backbone(DEFAULT_BACKBONES["images"], image_size=data.inputs.shape[-1])
            torch.save(RunBackbone(backbone, {}, is_cached=True)._extract_features(data, True).clone(), cache_path)
        self.features: Tensor = torch.load(cache_path)
        self.paths, self.labels = [root.resolve() / name for name in data.all_names()], data.labels.numpy()

    @contextmanager
    def run_on_subsets(self, seed: int, **subsets: Sequence[int]) -> Iterator[Run]:
        """Run the recipe on the photos at `train` and any `test` indices. Each file is named by its index."""

        def look_up_features(backbone: RunBackbone, data: Images, show_progress: bool) -> Tensor:
            return self.features[[int(Path(name).stem) for name in data.all_names()]]

        with tempfile.TemporaryDirectory() as root, patch.object(RunBackbone, "_extract_features", look_up_features):
            for split, indices in subsets.items():
                for index in indices:
                    link = Path(root, split, self.paths[index].parent.name, f"{index}{self.paths[index].suffix}")
                    link.parent.mkdir(parents=True, exist_ok=True)
                    link.symlink_to(self.paths[index])
            path = root if "test" in subsets else Path(root, "train")
            with run_recipe("images", [f"data.path={path}", f"seed={seed}", "boundary.enabled=false"]) as run:
                yield run

    def compare_with_baseline(self, run: Run) -> list[float]:
        """Return the recipe's accuracy and log loss, and then the baseline's on the same split."""
        splits = pd.read_csv(run.directory / "splits.csv")
        indices = splits["sample"].map(lambda name: int(Path(name).stem)).to_numpy()
        train, test = indices[splits.split.isin(["train", "val"])], indices[splits.split == "test"]
        arrays = self.features[train], self.labels[train], self.features[test], self.labels[test]
        return [*run.scores, *score_logistic_regression(*arrays)]


def print_comparison(title: str, results: Sequence[Sequence[float]]) -> None:
    ours, theirs = np.split(np.array(results), 2, 1)
    differences = [format_mean_and_error(column.tolist(), 3) for column in (ours - theirs).T]
    print_row([title, *("{:.2f}, {:.3f}".format(*scores.mean(0)) for scores in (ours, theirs)), *differences])


def benchmark_all_photos(photos: Photos, draw_count: int) -> None:
    results = []
    for seed in range(draw_count):
        with photos.run_on_subsets(seed, train=range(len(photos.paths))) as run:
            results.append(photos.compare_with_baseline(run))
    print_comparison("All photos", results)


def benchmark_few_photos(photos: Photos, draw_count: int) -> None:
    """Draw from the published training split, and test on its validation and test splits."""
    results, is_training = [], np.array([path.parent.parent.name == "train" for path in photos.paths])
    for seed in range(draw_count):
        order = np.random.default_rng(seed).permutation(np.flatnonzero(is_training))
        train = np.concatenate([order[photos.labels[order] == label][:20] for label in np.unique(photos.labels)])
        with photos.run_on_subsets(seed, train=train, test=np.flatnonzero(~is_training)) as run:
            results.append(photos.compare_with_baseline(run))
    print_comparison("20 photos a class", results)


def benchmark_risk(photos: Photos, draw_count: int) -> None:
    """Run on 1,000 photos, and apply the selective prediction to all the others."""
    results = []
    for seed in range(draw_count):
        drawn, others = np.split(np.random.default_rng(seed).permutation(len(photos.paths)), [1000])
        with photos.run_on_subsets(seed, train=drawn) as run:
            prediction = SavedRun(run.directory).model.predict(photos.features[others], risk=RISK)
        is_incorrect, is_accepted = prediction.label.numpy() != photos.labels[others], prediction.accepted.numpy()
        results.append([100 * is_accepted.mean(), 100 * is_incorrect[is_accepted].mean()])
    accepted, errors = (format_mean_and_error(column.tolist(), 1) for column in np.transpose(results))
    print(f"At a risk of {RISK:.0%}, {accepted}% of new photos are accepted, and {errors}% of those are incorrect.")


@torch.inference_mode()
def extract_text_features(texts: list[str]) -> Tensor:
    """Return the last layer's mean over the non-padding tokens."""
    name = DEFAULT_BACKBONES["text"]
    net = transformers.AutoModel.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    order = np.argsort(list(map(len, texts)))
    features = []
    for start in range(0, len(texts), 64):
        batch = tokenizer([texts[row] for row in order[start : start + 64]], padding=True, return_tensors="pt")
        token_mask = batch.attention_mask[:, :, None]
        features.append((net(**batch).last_hidden_state * token_mask).sum(1) / token_mask.sum(1))
    return torch.cat(features)[order.argsort()]


def benchmark_text(data_directory: Path) -> None:
    paths = [data_directory / f"text/clinc150-{split}.csv" for split in ("train", "test")]
    arrays = []
    for rows in map(pd.read_csv, paths):
        arrays += [extract_text_features(list(rows.text)), np.unique(rows.intent, return_inverse=True)[1]]
    with run_recipe("text", [f"data.path={paths[0]}", f"data.test_path={paths[1]}"]) as run:
        print_comparison("CLINC150", [[*run.scores, *score_logistic_regression(*arrays)]])


if __name__ == "__main__":
    photo_benchmarks = {"all": benchmark_all_photos, "few": benchmark_few_photos, "risk": benchmark_risk}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmarks", nargs="+", choices=[*photo_benchmarks, "text"])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--cache", type=Path, default=Path("clothing-features.pt"))
    parser.add_argument("--draws", type=int, default=10)
    arguments = parser.parse_args()
    print_header("Accuracy, log loss", "Recipe", "Logistic regression", "Gain in accuracy", "Change in log loss")
    for benchmark_name in arguments.benchmarks:
        if benchmark_name == "text":
            benchmark_text(arguments.data)
        else:
            photo_benchmarks[benchmark_name](Photos(arguments.data / "clothing", arguments.cache), arguments.draws)
