"""Measures the accuracy gain and the cost of the default FilterTrainingCallback.

    python scripts/benchmarks/filters.py --cifar DIRECTORY --mnist DIRECTORY [BENCHMARK ...]

`--cifar` is CIFAR-10 as `train/CLASS/` and `test/CLASS/` image directories, and `--mnist` is torchvision's MNIST root.
"""

import argparse
import resource
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import lightning as L
import torch
from common import BenchmarkImages, make_quiet_trainer, print_header, print_row, time_call, time_hooks
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_ensemble import FilterTrainingCallback
from lightning_ensemble.data.sources import MNIST
from lightning_ensemble.data.sources.in_memory import InMemoryData
from lightning_ensemble.models import PaperCNN
from lightning_ensemble.papers.common import compute_temperature_scaled_nll


def benchmark_model(
    name: str, model: Any, data: InMemoryData, epochs: int, checkpoint_directory: Path | None = None
) -> None:
    data.setup("fit")
    filters = FilterTrainingCallback()
    hook_seconds = time_hooks(filters, "on_train_start", "on_fit_end")
    # Validation during the fit is disabled, so that the callback is compared with training alone.
    trainer = make_quiet_trainer(max_epochs=epochs, callbacks=[filters], check_val_every_n_epoch=epochs + 1)
    seconds, _ = time_call(lambda: trainer.fit(model, data))
    scores = {
        key.removeprefix("ensemble/test_"): value for key, value in trainer.test(model, data, verbose=False)[0].items()
    }
    base_accuracy = 100 * scores["base_accuracy"]
    ensemble_accuracy = 100 * scores["accuracy"]
    losses = f"{scores['base_nll']:.3f}", f"{compute_temperature_scaled_nll(model, data):.3f}", f"{scores['nll']:.3f}"
    cost = f"{sum(hook_seconds):.1f} s, {sum(hook_seconds) / (seconds - sum(hook_seconds)):.1%}"
    print_row(
        [
            name,
            f"{base_accuracy:.2f}",
            f"{ensemble_accuracy:.2f}",
            f"{ensemble_accuracy - base_accuracy:+.2f}",
            *losses,
            cost,
        ]
    )
    if checkpoint_directory is not None:
        trainer.save_checkpoint(checkpoint_directory / f"{name}.ckpt", weights_only=True)


def format_peak_memory() -> str:
    return f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB with the data"


def benchmark_many_classes(_: argparse.Namespace) -> None:
    """Fit filters for 1,000 classes. Run this alone, since it reports the process's peak memory."""
    centers = torch.randn(1000, 2048) * 0.1

    def make_loader(count: int) -> DataLoader[tuple[Tensor, ...]]:
        labels = torch.arange(count) % 1000
        inputs = torch.randn(count, 2048)
        inputs.view(-1, 1000, 2048).add_(centers)
        return DataLoader(TensorDataset(inputs, labels), 500)

    head, train, validation = nn.Linear(2048, 1000), make_loader(50_000), make_loader(5_000)
    head.weight.detach().copy_(centers)
    seconds, _ = time_call(lambda: FilterTrainingCallback().fit(head, train, validation, show_progress=False))
    print(f"1,000 classes, 50,000 x 2,048 features: {seconds:.0f} s, {format_peak_memory()}")


def benchmark_many_images(arguments: argparse.Namespace) -> None:
    """Fit filters on 50,000 images. Run this alone, since it reports the process's peak memory."""
    import timm

    data = BenchmarkImages(arguments.cifar)
    data.setup("fit")
    model = nn.Sequential(nn.Upsample(64), timm.create_model("resnet50.a1_in1k", pretrained=True, num_classes=10))
    rows = torch.cat([data.train.rows, data.val.rows])
    targets = torch.cat([data.train.targets, data.val.targets])
    train = data.loader(replace(data.train, rows=rows, targets=targets))
    validation = data.loader(replace(data.test, rows=data.test.rows[::5], targets=data.test.targets[::5]))
    seconds, _ = time_call(lambda: FilterTrainingCallback().fit(model, train, validation))
    print(f"50,000 images through a ResNet-50: {seconds:.0f} s, {format_peak_memory()}")


def benchmark_cifar(arguments: argparse.Namespace) -> None:
    benchmark_model("cnn", PaperCNN(lr=5e-4), BenchmarkImages(arguments.cifar), 25, arguments.checkpoint_directory)


def benchmark_mnist(arguments: argparse.Namespace) -> None:
    benchmark_model("mnist", PaperCNN(10, 1, 28, lr=5e-4), MNIST(arguments.mnist), 10, arguments.checkpoint_directory)


BENCHMARKS: dict[str, Callable[[argparse.Namespace], None]] = {
    "cnn": benchmark_cifar,
    "mnist": benchmark_mnist,
    "many-classes": benchmark_many_classes,
    "many-images": benchmark_many_images,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmarks", nargs="*", default=list(BENCHMARKS)[:-2], help=", ".join(BENCHMARKS))
    parser.add_argument("--cifar")
    parser.add_argument("--mnist", default="datasets")
    parser.add_argument("--checkpoint-directory", type=Path, help="where to save the base models' checkpoints")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    print_header(
        "Model", "Base, %", "Ensemble, %", "Gain", "Base log loss", "With temperature", "Ensemble log loss", "Cost"
    )
    for benchmark_name in arguments.benchmarks:
        L.seed_everything(arguments.seed, verbose=False)
        BENCHMARKS[benchmark_name](arguments)
