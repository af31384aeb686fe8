"""Out-of-distribution (OOD) scoring from filter responses and class distances. A low inlier score indicates OOD."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn

from lightning_ensemble.adapters.spec import HEAD_INPUT
from lightning_ensemble.serialization.schemas import define_schema, deserialize, serialize

SignalKind = Literal["logit", "response", "nearness", "relative nearness", "remoteness"]
# A signal's kind and the name of its layer.
SignalName = tuple[SignalKind, str]

# "nearness" is the negative Mahalanobis distance to the nearest class, and "relative nearness" its relative variant.
# The weight of each standardized signal for the head, and its total weight over all inner layers. They were tuned on
# held-out training images and intents. "relative nearness" detects near-OOD samples best, and misses far-OOD samples.
_WEIGHTS: dict[SignalKind, tuple[float, float]] = {
    "logit": (1.5, 0.0),
    "response": (0.5, 0.75),
    "nearness": (0.75, 0.25),
    "relative nearness": (1.5, 1.0),
    "remoteness": (2.0, 1.0),
}
# "remoteness" is the "nearness" signal, but contributes only beyond this many standard deviations below its mean.
_REMOTENESS_MARGIN = 2.0
# The minimum standard deviation, so that a nearly constant validation signal cannot dominate the score.
_MIN_STD = 0.01
# This fraction of the mean variance is added in every direction, to regularize small datasets and constant features.
_RIDGE = 0.03
# The state dict keys of the fields of `ClassGaussians`, without the layer index.
_BUFFER_NAMES = ("centre", "basis", "prototypes", "precision")


@define_schema("basis", "prototypes", "precision", center="centre")
class ClassGaussians(NamedTuple):
    """A whitened coordinate system in which the within-class covariance is the identity.

    Attributes:
        center: `(width,)`: the mean of all samples.
        basis: `(width, width)`: maps centered features to the coordinates.
        prototypes: `(classes, width)`: the mean of each class that has samples, in the coordinates.
        precision: `(width,)`: the inverse of each coordinate's variance over all samples.
    """

    center: Tensor
    basis: Tensor
    prototypes: Tensor
    precision: Tensor

    def compute_squared_distances(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return squared Mahalanobis distances of `(batch, width)` `features` to the nearest class and to all data."""
        coordinates = (features - self.center) @ self.basis
        squares = coordinates.square()
        prototype_terms = torch.addmm(self.prototypes.square().sum(1), coordinates, self.prototypes.T, alpha=-2)
        return (squares.sum(1) + prototype_terms.amin(1)).clamp_min(0), (squares * self.precision).sum(1)


def fit_gaussians(chunks: Iterable[tuple[Tensor, Tensor]], num_classes: int) -> ClassGaussians:
    """Fit the Gaussians on the CPU, from `chunks` of roughly centered `(rows, width)` features and `(rows,)` labels."""
    counts, sums, second_moment = torch.zeros(num_classes, 1), torch.zeros(()), torch.zeros((), dtype=torch.float64)
    for features, labels in chunks:
        counts += labels.bincount(minlength=num_classes)[:, None]
        # On the CPU, since `index_add` is nondeterministic on CUDA.
        sums = sums.expand(num_classes, features.shape[1]).index_add(0, labels, features.cpu())
        second_moment = second_moment + (features.T @ features).cpu().double()
    sums, counts = sums[counts[:, 0] > 0].double(), counts[counts[:, 0] > 0].double()
    means, center = sums / counts, sums.sum(0) / counts.sum()
    variances, axes = torch.linalg.eigh((second_moment - sums.T @ means) / counts.sum())
    whitening = axes * (variances.clamp_min(0) + _RIDGE * variances.mean().clamp_min(1e-3)).rsqrt()
    # The total variance is the within-class variance, which is now 1, plus the between-class variance.
    offsets = (means - center) @ whitening
    between_variances, axes = torch.linalg.eigh(offsets.T @ (offsets * counts) / counts.sum())
    fields = center, whitening @ axes, offsets @ axes, 1 / (1 + between_variances.clamp_min(0))
    return ClassGaussians(*(tensor.float().contiguous() for tensor in fields))


class OODInputs(NamedTuple):
    """The outputs of a model and its filters for one batch, from which the OOD signals are computed.

    Attributes:
        logits: The base model's `(batch, classes)` logits.
        log_responses: For each layer, the logarithms of its filters' `(batch, classes)` responses.
        projected: For each layer that has a projection, its `(batch, rank)` features.
    """

    logits: Tensor
    log_responses: dict[str, Tensor]
    projected: dict[str, Tensor]


class SignalScale(NamedTuple):
    """The affine map from one signal to its term in the inlier score.

    The signal is clamped at `cap`. A network's confidence grows with the magnitude of its input, so values above the
    validation range are uninformative.
    """

    cap: float
    center: float
    weight: float

    def __call__(self, signal: Tensor) -> Tensor:
        return (signal.clamp_max(self.cap) - self.center) * self.weight


def _compute_inlier_score(signals: Mapping[SignalName, Tensor], scales: Mapping[SignalName, SignalScale]) -> Tensor:
    return torch.stack([scales[name](signal) for name, signal in signals.items()]).sum(0)


def fit_scales(signals: Mapping[SignalName, Tensor]) -> dict[SignalName, SignalScale]:
    """Fit scales on the `(samples,)` validation `signals`, so the inlier score has a standard deviation of about 1."""
    layer_count = len({layer for _, layer in signals})
    scales = {}
    for (kind, layer), signal in signals.items():
        weight = _WEIGHTS[kind][0] if layer == HEAD_INPUT else _WEIGHTS[kind][1] / (layer_count - 1)
        mean, std = float(signal.mean()), max(float(signal.std(correction=0)), _MIN_STD)
        cap = mean - _REMOTENESS_MARGIN * std if kind == "remoteness" else float(signal.max())
        scales[kind, layer] = SignalScale(cap, min(cap, mean), weight / std)
    std = max(float(_compute_inlier_score(signals, scales).std(correction=0)), 1.0)
    return {name: scale._replace(weight=scale.weight / std) for name, scale in scales.items()}


class OODScorer(nn.Module):
    """Maps `OODInputs` to the `(batch,)` inlier score: about 0 in distribution, and lower for an OOD input.

    Its statistics contain no samples, and do not grow with the training set. `gaussians` has an entry for each layer
    that has a projection.
    """

    def __init__(self, gaussians: Mapping[str, ClassGaussians], scales: dict[SignalName, SignalScale]) -> None:
        super().__init__()
        self.scales, self.layer_names = scales, list(gaussians)
        for index, layer_gaussians in enumerate(gaussians.values()):
            for name, tensor in zip(_BUFFER_NAMES, layer_gaussians, strict=True):
                self.register_buffer(f"{name}_{index}", tensor)

    @property
    def gaussians(self) -> dict[str, ClassGaussians]:
        return {
            layer: ClassGaussians(*(getattr(self, f"{name}_{index}") for name in _BUFFER_NAMES))
            for index, layer in enumerate(self.layer_names)
        }

    def compute_signals(self, inputs: OODInputs) -> dict[SignalName, Tensor]:
        """Return the `(batch,)` signals by kind and layer. Each is low for an OOD input."""
        signals: dict[SignalName, Tensor] = {("logit", HEAD_INPUT): inputs.logits.amax(1) - inputs.logits.mean(1)}
        for layer, log_responses in inputs.log_responses.items():
            signals["response", layer] = log_responses.amax(1).exp()
        for layer, gaussians in self.gaussians.items():
            class_distance, global_distance = gaussians.compute_squared_distances(inputs.projected[layer])
            signals["nearness", layer] = signals["remoteness", layer] = -class_distance.sqrt()
            signals["relative nearness", layer] = global_distance - class_distance
        return signals

    def combine_signals(self, signals: Mapping[SignalName, Tensor]) -> Tensor:
        """Return the `(batch,)` inlier score of a result of `compute_signals`."""
        return _compute_inlier_score(signals, self.scales)

    def forward(self, inputs: OODInputs) -> Tensor:
        return self.combine_signals(self.compute_signals(inputs))

    def serialize(self) -> dict[str, Any]:
        """Return the state as primitive values and tensors."""
        gaussians = {layer: serialize(layer_gaussians) for layer, layer_gaussians in self.gaussians.items()}
        return {"gaussians": gaussians, "scales": [(*name, *scale) for name, scale in self.scales.items()]}

    @classmethod
    def deserialize(cls, state: Mapping[str, Any]) -> Self:
        """Rebuild the scorer from a result of `serialize`."""
        gaussians = {layer: deserialize(ClassGaussians, tensors) for layer, tensors in state["gaussians"].items()}
        return cls(gaussians, {(kind, layer): SignalScale(*scale) for kind, layer, *scale in state["scales"]})


def average_inlier_scores(scores: Sequence[Tensor]) -> Tensor:
    """Return the `(batch,)` inlier score of an `Ensemble`, the mean of its members' `scores`."""
    return torch.stack(list(scores)).mean(0)
