"""Compares ensemble training with torchensemble, separate fits, SciPy and cleanlab."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from common import make_quiet_trainer
from scipy.optimize import leastsq
from scipy.special import expit
from timing import DEVICE, Comparison, check_agreement, measure_call, measure_interleaved
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_ensemble import BoundarySetCallback, Ensemble
from lightning_ensemble.data.sources import Gaussians
from lightning_ensemble.functional.evaluation import compute_f1
from lightning_ensemble.functional.labels import add_label_noise
from lightning_ensemble.models import PaperCNN
from lightning_ensemble.papers.common import compute_accuracy
from lightning_ensemble.papers.spectral_paper import SpectralStudy
from lightning_ensemble.utilities.seeding import make_generator


def make_clusters(sample_count: int, shape: tuple[int, ...], class_count: int, signal: float) -> tuple[Tensor, Tensor]:
    labels = torch.randint(class_count, (sample_count,))
    return signal * torch.randn(class_count, *shape)[labels] + torch.randn(sample_count, *shape), labels


def make_mlp(*widths: int) -> nn.Module:
    return nn.Sequential(*[layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())][:-1])


def make_dropout_mlp() -> nn.Module:
    hidden = [layer for input_width in (20, 64) for layer in (nn.Linear(input_width, 64), nn.GELU(), nn.Dropout(0.1))]
    return nn.Sequential(*hidden, nn.Linear(64, 2))


def compare_with_torchensemble(
    workload: str,
    make_member: Callable[[], nn.Module],
    member_count: int,
    data: tuple[Tensor, Tensor],
    batch_size: int,
    epochs: int,
) -> Comparison:
    from torchensemble import VotingClassifier

    loader = DataLoader(TensorDataset(*data), batch_size, shuffle=True)

    def fit_ensemble() -> nn.Module:
        ensemble = Ensemble(make_member, member_count)
        make_quiet_trainer(max_epochs=epochs).fit(ensemble, loader)
        return ensemble

    def fit_torchensemble(job_count: int) -> nn.Module:
        factory = type(
            "Member", (nn.Sequential,), {"__init__": lambda self: nn.Sequential.__init__(self, *make_member())}
        )
        voting = VotingClassifier(estimator=factory, n_estimators=member_count, cuda=DEVICE == "cuda", n_jobs=job_count)
        voting.set_optimizer("Adam", lr=1e-3, fused=True)
        voting.fit(loader, epochs, log_interval=10**9, save_model=False)
        return voting.cpu()

    (ours,) = measure_interleaved(fit_ensemble, repeats=2)
    runs = [measure_call(partial(fit_torchensemble, job_count)) for job_count in (1, torch.get_num_threads())]
    theirs = min(runs, key=lambda run: run.seconds)
    with torch.no_grad():
        scores = [compute_accuracy(run.result.eval()(data[0][:2000]), data[1][:2000]) for run in (ours, theirs)]
    return Comparison(
        workload, "torchensemble voting", ours, theirs, check_agreement(scores[0], scores[1], 0.03, "accuracy")
    )


def compare_voting_ensembles() -> Iterator[Comparison]:
    yield compare_with_torchensemble(
        "Train 50 MLPs 20-64-64-2", lambda: make_mlp(20, 64, 64, 2), 50, make_clusters(12_800, (20,), 2, 0.4), 128, 4
    )
    yield compare_with_torchensemble(
        "Train 32 MLPs 20-64-64-2 with dropout and GELU",
        make_dropout_mlp,
        32,
        make_clusters(12_800, (20,), 2, 0.4),
        64,
        3,
    )
    yield compare_with_torchensemble(
        "Train 10 MLPs 784-128-10", lambda: make_mlp(784, 128, 10), 10, make_clusters(20_000, (784,), 10, 0.1), 100, 3
    )
    yield compare_with_torchensemble(
        "Train 5 of the paper's CNN", lambda: PaperCNN().net, 5, make_clusters(5_000, (3, 32, 32), 10, 0.5), 100, 2
    )


class MLPClassifier(L.LightningModule):
    def __init__(self, *widths: int) -> None:
        super().__init__()
        self.net = make_mlp(*widths)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.net(inputs)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters())


def compare_lightning_members() -> Iterator[Comparison]:
    inputs, labels = make_clusters(12_800, (20,), 2, 0.4)

    def fit_model(model: Any) -> Any:
        make_quiet_trainer(max_epochs=2).fit(model, DataLoader(TensorDataset(inputs, labels), 128, shuffle=True))
        return model

    ours, theirs = measure_interleaved(
        lambda: fit_model(Ensemble(lambda: MLPClassifier(20, 64, 2), 10)),
        lambda: Ensemble.from_members([fit_model(MLPClassifier(20, 64, 2)) for _ in range(10)]),
        repeats=2,
    )
    agreement = check_agreement(
        compute_accuracy(ours.result(inputs), labels), compute_accuracy(theirs.result(inputs), labels), 0.02, "accuracy"
    )
    yield Comparison("Train 10 of a user's LightningModule", "ten separate fits", ours, theirs, agreement)


def fit_with_scipy(inputs: Any, target: Any) -> float:
    """Fit a 2-3-1 MLP with SciPy's Levenberg-Marquardt, and return its mean squared error."""

    def run_network(weights: Any) -> tuple[Any, Any]:
        hidden = np.tanh(inputs @ weights[:9].reshape(3, 3).T)
        return hidden, expit(hidden @ weights[9:12] + weights[12])

    def compute_jacobian(weights: Any) -> Any:
        hidden, outputs = run_network(weights)
        first_layer_gradients = ((1 - hidden**2) * weights[9:12])[:, :, None] * inputs[:, None]
        return (
            np.hstack([first_layer_gradients.reshape(-1, 9), hidden, inputs[:, 2:]])
            * (outputs * (1 - outputs))[:, None]
        )

    solution = leastsq(
        lambda weights: run_network(weights)[1] - target,
        np.random.uniform(-0.7, 0.7, 13),
        Dfun=compute_jacobian,
        maxfev=50,
        full_output=True,
    )
    return float(np.mean(solution[2]["fvec"] ** 2))


def compare_levenberg_marquardt() -> Iterator[Comparison]:
    data = Gaussians(test_size=2, val_fraction=0)
    study = SpectralStudy()
    data.setup("fit")
    inputs, target = data.train.inputs[data.train.rows], data.train.targets
    ensemble = study.build_ensemble(data, 50)
    ensemble.within_runs.rule = "mean"
    ours = measure_call(lambda: study.fit(ensemble, data, 1))
    theirs = measure_call(
        lambda: np.mean(
            [fit_with_scipy(F.pad(inputs, (0, 1), value=1.0).double().numpy(), target.numpy()) for _ in range(250)]
        )
    )
    theirs.seconds *= 10
    error = float((ensemble.member_probabilities(inputs)[..., 1] - target[:, None]).square().mean())
    yield Comparison(
        "Levenberg-Marquardt, 2,500 MLPs",
        "SciPy (250, times ten)",
        ours,
        theirs,
        check_agreement(error, theirs.result, 0.005, "squared error"),
    )


def compare_label_issues() -> Iterator[Comparison]:
    from cleanlab.filter import find_label_issues

    inputs, true_labels = make_clusters(6000, (100,), 10, 0.4)
    labels = add_label_noise(true_labels, 10, 0.2, make_generator(0))

    def fit_model(selection: Tensor, *callbacks: Any) -> nn.Module:
        model = MLPClassifier(100, 192, 10)
        make_quiet_trainer(max_epochs=40, callbacks=list(callbacks)).fit(
            model, DataLoader(TensorDataset(inputs[selection], labels[selection]), 200, True)
        )
        return model

    def find_with_callback() -> Tensor:
        fit_model(torch.arange(6000), boundary := BoundarySetCallback())
        return boundary.samples.suspect

    def find_with_cleanlab() -> Tensor:
        probabilities, fold = torch.zeros(6000, 10), torch.arange(6000) % 5
        for fold_index in range(5):
            probabilities[fold == fold_index] = (
                fit_model(fold != fold_index)(inputs[fold == fold_index]).detach().softmax(1)
            )
        return torch.from_numpy(find_label_issues(labels.numpy(), probabilities.numpy(), n_jobs=1))

    ours, theirs = measure_interleaved(find_with_callback, find_with_cleanlab, repeats=2)
    scores = [compute_f1(run.result, labels != true_labels) for run in (ours, theirs)]
    yield Comparison(
        "Find label issues with the callback",
        "cleanlab, 5 folds",
        ours,
        theirs,
        check_agreement(scores[0], scores[1], 0.3, "F1"),
    )
