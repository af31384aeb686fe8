"""Compares label issue detection, and training without those samples, with cleanlab.

python scripts/benchmarks/noisy_labels.py --mnist DIRECTORY        # 6,000 digits, ten MLPs, three seeds
python scripts/benchmarks/noisy_labels.py --cifar DIRECTORY        # the paper's CNN, detection only
"""

import argparse
from collections import defaultdict
from statistics import mean
from typing import Any

import lightning as L
import torch
from cleanlab.filter import find_label_issues
from common import BenchmarkImages, make_quiet_trainer, print_header, print_row, time_call, time_hooks
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import MNIST

from lightning_ensemble import BoundarySetCallback, Ensemble, IndexedDataModule
from lightning_ensemble.functional.evaluation import compute_f1
from lightning_ensemble.functional.labels import add_label_noise
from lightning_ensemble.models import Classifier, PaperCNN
from lightning_ensemble.utilities.seeding import make_generator

NOISE_SETTINGS = {
    "none": (0.0, False),
    "20% uniform": (0.2, False),
    "40% uniform": (0.4, False),
    "30% to the next class": (0.3, True),
}
EPOCHS = 40
MEMBER_COUNT = 10


def make_member() -> nn.Module:
    return nn.Sequential(nn.Linear(100, 192), nn.ReLU(), nn.Linear(192, 10))


def make_ensemble(member_count: int = MEMBER_COUNT) -> Ensemble:
    return Ensemble(
        make_member, member_count, optimizer=lambda parameters: torch.optim.Adam(parameters, 3e-3, fused=True)
    )


def make_loader(inputs: Tensor, labels: Tensor, shuffle: bool = True) -> DataLoader[Any]:
    return DataLoader(TensorDataset(inputs, labels), 200, shuffle)


class SnapshotRecorder(L.Callback):
    """Records the members' probabilities for `inputs` after each of `epochs`."""

    def __init__(self, inputs: Tensor, *epochs: int) -> None:
        self.inputs = inputs
        self.epochs = epochs
        self.outputs: list[Tensor] = []

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: Any) -> None:
        if trainer.current_epoch + 1 in self.epochs:
            with torch.no_grad():
                self.outputs.append(pl_module.member_probabilities(self.inputs))


def train_ensemble(
    inputs: Tensor, labels: Tensor, *callbacks: L.Callback, member_count: int = MEMBER_COUNT
) -> Ensemble:
    model = make_ensemble(member_count)
    make_quiet_trainer(max_epochs=EPOCHS, callbacks=list(callbacks)).fit(
        model, IndexedDataModule(make_loader(inputs, labels))
    )
    return model


def find_issues_with_cleanlab(inputs: Tensor, labels: Tensor, member_count: int) -> list[Tensor]:
    """Return cleanlab's flags from the same MLPs' 5-fold probabilities, after epoch 6 and after the last epoch."""
    probabilities = torch.zeros(2, len(labels), 10)
    for train, held_out in StratifiedKFold(5, shuffle=True, random_state=0).split(inputs, labels):
        snapshots = SnapshotRecorder(inputs[held_out], 6, EPOCHS)
        train_ensemble(inputs[train], labels[train], snapshots, member_count=member_count)
        probabilities[:, held_out] = torch.stack(snapshots.outputs).mean(2)
    return [
        torch.from_numpy(find_label_issues(labels.numpy(), snapshot.numpy(), n_jobs=1)) for snapshot in probabilities
    ]


def score_flags(is_flagged: Tensor, is_wrong: Tensor) -> float:
    """Return the F1 score or, if no label is wrong, the flagged fraction."""
    return compute_f1(is_flagged, is_wrong) if is_wrong.any() else float(is_flagged.float().mean())


def run_trial(data: dict[str, tuple[Tensor, Tensor]], noise: tuple[float, bool], seed: int) -> dict[str, float]:
    L.seed_everything(seed, verbose=False)
    inputs, true_labels = data["train"]
    val_inputs, true_val_labels = data["validation"]
    test_inputs, test_labels = data["test"]
    noise_rate, is_next_class = noise
    labels = add_label_noise(true_labels, 10, noise_rate, make_generator(seed, len(true_labels)), is_next_class)
    val_labels = add_label_noise(
        true_val_labels, 10, noise_rate, make_generator(seed, len(true_val_labels)), is_next_class
    )
    is_wrong = labels != true_labels

    def compute_test_accuracy(model: Ensemble) -> float:
        return 100 * float((model(test_inputs).argmax(1) == test_labels).float().mean())

    # The validation labels are as noisy as the training labels.
    model, boundary = make_ensemble(), BoundarySetCallback()
    trainer = make_quiet_trainer(max_epochs=2 * EPOCHS, callbacks=[boundary], check_val_every_n_epoch=EPOCHS)
    datamodule = IndexedDataModule(make_loader(inputs, labels), make_loader(val_inputs, val_labels, shuffle=False))
    seconds, _ = time_call(lambda: trainer.fit(model, datamodule))
    single_model, single_callback = Classifier(make_member(), lr=3e-3), BoundarySetCallback()
    make_quiet_trainer(max_epochs=EPOCHS, callbacks=[single_callback]).fit(single_model, make_loader(inputs, labels))
    recorder = SnapshotRecorder(inputs, 3, 6, 11, 21)
    plain_ensemble = train_ensemble(inputs, labels, recorder)
    plurality = torch.cat(recorder.outputs, 1).argmax(2).mode(1).values
    cleanlab_seconds, flags = time_call(lambda: find_issues_with_cleanlab(inputs, labels, MEMBER_COUNT))
    retrained = [time_call(lambda mask=mask: train_ensemble(inputs[~mask], labels[~mask])) for mask in flags]
    return {
        "F1: rounds": score_flags(boundary.samples.suspect, is_wrong),
        "F1: callback on one model": score_flags(single_callback.samples.suspect, is_wrong),
        "F1: plurality": score_flags(plurality != labels, is_wrong),
        "F1: cleanlab, early": score_flags(flags[0], is_wrong),
        "F1: cleanlab, last": score_flags(flags[1], is_wrong),
        "Accuracy: plain ensemble": compute_test_accuracy(plain_ensemble),
        "Accuracy: rounds": compute_test_accuracy(model),
        "Accuracy: after cleanlab, early": compute_test_accuracy(retrained[0][1]),
        "Accuracy: after cleanlab, last": compute_test_accuracy(retrained[1][1]),
        "Seconds: rounds": seconds,
        "Seconds: cleanlab and retraining": cleanlab_seconds + retrained[0][0],
    }


def load_digits(root: str) -> dict[str, tuple[Tensor, Tensor]]:
    """Return 6,000 training digits, the next 1,000 for validation, and the test set, as 100 principal components."""
    train, test = MNIST(root, train=True), MNIST(root, train=False)
    pixels = train.data[:6000].flatten(1) / 255
    basis = torch.linalg.svd(pixels - pixels.mean(0), full_matrices=False).Vh[:100].T
    splits = {"train": (train, slice(6000)), "validation": (train, slice(6000, 7000)), "test": (test, slice(None))}
    return {
        name: ((dataset.data[rows].flatten(1) / 255 - pixels.mean(0)) @ basis, dataset.targets[rows])
        for name, (dataset, rows) in splits.items()
    }


def benchmark_mnist(root: str, seed_count: int) -> None:
    data, table = load_digits(root), defaultdict(list)
    for noise in NOISE_SETTINGS.values():
        runs = [run_trial(data, noise, seed) for seed in range(seed_count)]
        for name in runs[0]:
            table[name].append(f"{mean(run[name] for run in runs):.{3 if name.startswith('F1') else 2}f}")
    print_header("Wrong labels", *NOISE_SETTINGS)
    for name, cells in table.items():
        print_row([name, *cells])


def benchmark_cifar(directory: str) -> None:
    L.seed_everything(0, verbose=False)
    data, boundary = BenchmarkImages(directory, label_noise=0.2), BoundarySetCallback()
    data.setup("fit")
    hook_seconds = time_hooks(boundary, "on_train_start", "on_train_batch_end", "on_train_end")
    trainer = make_quiet_trainer(max_epochs=25, callbacks=[boundary], limit_val_batches=0)
    seconds, _ = time_call(lambda: trainer.fit(PaperCNN(lr=5e-4), data))
    is_wrong = data.true_train_labels != boundary.samples.label
    auroc = roc_auc_score(is_wrong, -boundary.samples.score)
    print(f"AUROC {auroc:.3f}, F1 {score_flags(boundary.samples.suspect, is_wrong):.3f}")
    callback_seconds = sum(hook_seconds)
    overhead = callback_seconds / (seconds - callback_seconds)
    print(f"The callback took {callback_seconds:.0f} s, {overhead:.1%} of the training time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mnist")
    parser.add_argument("--cifar")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.mnist:
        benchmark_mnist(arguments.mnist, arguments.seeds)
    if arguments.cifar:
        benchmark_cifar(arguments.cifar)
