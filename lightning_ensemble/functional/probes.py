"""Training of probes and their tied filters on cached features, with batched matmuls."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adamw import adamw

from lightning_ensemble.functional.numerics import has_cpu_bfloat16
from lightning_ensemble.serialization.schemas import define_schema

Progress = Callable[[range, str], Iterable[int]]
# Maps `(batch, classes, ...)` logits and `(batch, ...)` labels to `(batch, ...)` per-sample losses.
SampleLoss = Callable[[Tensor, Tensor], Tensor]

# Large enough that the matmuls, and not Python overhead, take most of a step.
BATCH_SIZE = 256
# The peak learning rate. It is well above Adam's default of 0.001, because training lasts only a few epochs.
_LEARNING_RATE = 0.008
# PyTorch's defaults, except for the fused update and a stronger weight decay: a probe can memorize a small dataset.
_ADAMW: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": 1e-8,
    "weight_decay": 0.2,
    "amsgrad": False,
    "maximize": False,
    "fused": True,
}
# The fraction of steps for learning rate warmup, while Adam's moment estimates stabilize. It then decays to zero.
_WARMUP_FRACTION = 0.1
# The size of the noise pool in batches: large enough that its windows rarely repeat, and still fast to generate.
_NOISE_POOL_BATCHES = 8
# Training with fewer multiplications than this takes under 0.2 seconds.
_MIN_BFLOAT16_MULTIPLICATIONS = 2**32
# Above `_MAX_UNSAMPLED_CLASSES`, a step scores a quarter of the classes, and at least `_MIN_SAMPLED_CLASSES`.
_MAX_UNSAMPLED_CLASSES, _MIN_SAMPLED_CLASSES = 768, 384


@define_schema("weight", "bias")
class Layer(NamedTuple):
    """One linear layer per probe: a `(probes, outputs, inputs)` weight and a `(probes, outputs, 1)` bias."""

    weight: Tensor
    bias: Tensor

    def __call__(self, columns: Tensor) -> Tensor:
        """Apply the layers to `columns`. Samples are last, so that a softmax over few classes vectorizes over them."""
        weight, bias = self
        is_per_probe = columns.ndim == 3 and columns.shape[0] == weight.shape[0]
        return torch.baddbmm(bias, weight, columns if is_per_probe else columns.expand(weight.shape[0], -1, -1))

    def select_probe(self, index: int) -> "Layer":
        """Return the layer of the probe at `index`, with a leading dimension of 1."""
        return Layer(self.weight[index, None], self.bias[index, None])


def get_default_step_count(samples: int) -> int:
    """Return the step count for `samples` samples: about four epochs on a large dataset, and more on a small one."""
    return round(max(100, 4 * math.sqrt(samples), 4 * samples / BATCH_SIZE))


def iterate_epoch_batches(epochs: Iterable[Tensor], size: int, generator: torch.Generator) -> Iterator[Tensor]:
    """Shuffle the rows of each of `epochs`, and yield full batches of `size` rows, which may span epochs."""
    queue = None
    for rows in epochs:
        shuffled = rows.index_select(0, torch.randperm(len(rows), generator=generator).to(rows.device))
        queue = shuffled if queue is None else torch.cat([queue, shuffled])
        while len(queue) >= size:
            yield queue[:size]
            queue = queue[size:]


def iterate_shuffled_batches(rows: Tensor, size: int, generator: torch.Generator) -> Iterator[Tensor]:
    """Yield full batches of `size` entries of `rows` indefinitely, reshuffled each epoch."""
    return iterate_epoch_batches(repeat(rows), size, generator)


@dataclass
class NoisyBatches:
    """An infinite iterable of per-probe batches with Gaussian noise. Each probe's randomness comes from its generator.

    Iterating gives `(probes, features, size)` inputs and `(probes, size, ...)` labels.

    Attributes:
        inputs: `(samples, features)`.
        labels: `(samples, ...)`.
        rows: The indices of the samples that each probe trains on.
        noise_levels: The standard deviation of each probe's noise.
    """

    inputs: Tensor
    labels: Tensor
    rows: Sequence[Tensor]
    noise_levels: Sequence[float]
    generators: Sequence[torch.Generator]
    size: int

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        size, width = self.size, self.inputs.shape[1]
        index_iterators = [
            iterate_shuffled_batches(rows, size, generator)
            for rows, generator in zip(self.rows, self.generators, strict=True)
        ]
        # Generating new noise would cost as much as the step, so each batch uses a random window of a pool.
        pools = [
            (torch.randn(_NOISE_POOL_BATCHES * size * width, generator=generator) * level).to(self.inputs.device)
            for generator, level in zip(self.generators, self.noise_levels, strict=True)
        ]
        while True:
            indices = torch.cat([next(index_iterator) for index_iterator in index_iterators])
            batch = self.inputs.index_select(0, indices).view(len(pools), -1)
            for probe_batch, pool, generator in zip(batch, pools, self.generators, strict=True):
                start = int(torch.randint(len(pool) - len(probe_batch), (), generator=generator))
                probe_batch += pool[start : start + len(probe_batch)]
            labels = self.labels.index_select(0, indices).unflatten(0, (len(pools), size))
            yield batch.view(len(pools), size, width).mT, labels


def _should_use_bfloat16(layers: Sequence[Layer], batches: NoisyBatches, steps: int) -> bool:
    """Return whether the training is large and runs on a CPU whose bfloat16 matmuls are over twice as fast.

    The weights, the loss and the optimizer stay in float32.
    """
    multiplication_count = steps * batches.size * sum(layer.weight[0].numel() for layer in layers)
    return batches.inputs.is_cpu and multiplication_count >= _MIN_BFLOAT16_MULTIPLICATIONS and has_cpu_bfloat16()


def _optimize_weights(
    layers: Sequence[Layer],
    loss: Callable[[Tensor, Tensor], Tensor],
    batches: NoisyBatches,
    steps: int,
    step_indices: Iterable[int],
    use_bfloat16: bool = False,
) -> None:
    weights = [tensor.requires_grad_() for layer in layers for tensor in layer]
    exp_avgs, exp_avg_sqs = ([torch.zeros_like(weight) for weight in weights] for _ in range(2))
    step_counts = [weight.new_zeros(()) for weight in weights]
    for step, (inputs, labels) in zip(step_indices, batches, strict=False):
        progress = (step + 0.5) / steps
        learning_rate = _LEARNING_RATE * min(progress / _WARMUP_FRACTION, (1 - progress) / (1 - _WARMUP_FRACTION))
        with torch.autocast("cpu", torch.bfloat16, enabled=use_bfloat16, cache_enabled=False):
            loss_sum = loss(inputs, labels)
        gradients = [gradient.contiguous() for gradient in torch.autograd.grad(loss_sum / labels.shape[1], weights)]
        # The functional API, since the optimizer class's overhead costs as much as its update here.
        with torch.no_grad():
            adamw(weights, gradients, exp_avgs, exp_avg_sqs, [], step_counts, lr=learning_rate, **_ADAMW)
    for tensor in weights:
        tensor.requires_grad_(False)


def _initialize_layer(inputs: int, outputs: int, batches: NoisyBatches) -> Layer:
    weight = torch.stack([torch.randn(outputs, inputs, generator=generator) for generator in batches.generators])
    weight = (weight * (0.3 / inputs) ** 0.5).to(batches.inputs.device)
    return Layer(weight, weight.new_zeros(len(weight), outputs, 1))


def _compute_sampled_logits(
    output: Layer, units: Tensor, labels: Tensor, generators: Sequence[torch.Generator]
) -> tuple[Tensor, Tensor]:
    """Return sampled softmax logits for the batch's classes and random others, and the indices of `labels` among them.

    The other classes' logits are increased to represent all unsampled classes, so the softmax denominator is unbiased.
    """
    num_probes, classes, width = output.weight.shape
    size = max(_MIN_SAMPLED_CLASSES, classes // 4)
    priority = torch.stack([torch.rand(classes, generator=generator) for generator in generators]).to(labels.device)
    priority, class_indices = priority.scatter_(1, labels, 2.0).topk(size, sorted=False)
    is_label = priority == 2
    count = is_label.sum(1, keepdim=True)
    log_correction = ((classes - count) / (size - count)).log() * ~is_label
    rows = (class_indices + classes * torch.arange(num_probes, device=labels.device)[:, None]).flatten()
    weight = output.weight.view(-1, width).index_select(0, rows).view(num_probes, -1, width)
    bias = output.bias.view(-1).index_select(0, rows).view(num_probes, -1) + log_correction
    column_indices = torch.arange(size, device=labels.device).expand_as(class_indices)
    label_indices = labels.new_zeros(num_probes, classes).scatter_(1, class_indices, column_indices).gather(1, labels)
    return Layer(weight, bias[:, :, None])(units).float(), label_indices


@dataclass(frozen=True)
class ProbeLosses:
    """The summed training losses of probes and filters, for exclusive classes. A task may substitute a subclass.

    In the methods, `units` is `(probes, width, rows)` and `labels` is `(probes, rows, ...)`.
    """

    sample_loss: SampleLoss

    def compute_probe_loss(
        self, output: Layer, units: Tensor, labels: Tensor, generators: Sequence[torch.Generator] | None = None
    ) -> Tensor:
        """Return the loss of the `output` layers. With `generators`, a softmax over many classes is sampled."""
        if generators is not None and output.weight.shape[1] > _MAX_UNSAMPLED_CLASSES:
            return self.sample_loss(*_compute_sampled_logits(output, units, labels, generators)).sum()
        # The built-in reduction of this loss is nondeterministic on CUDA for three-dimensional inputs.
        return self.sample_loss(output(units).float(), labels).sum()

    def compute_filter_loss(self, filters: Layer, units: Tensor, labels: Tensor) -> Tensor:
        """Return the loss of all tied `filters`.

        Shuffling the other classes' labels makes their target uniform. With their logits tied together, a filter's
        cross-entropy is then this one-vs-rest logistic loss, plus a constant.
        """
        logits = filters(units)
        return F.softplus(logits).sum() - logits.gather(1, labels[:, None]).sum()

    def initialize_filters(self, output: Layer, units: Tensor) -> Layer:
        """Return a copy of the `output` layers, from which the filters are trained."""
        # Subtracting the mean of the top two logits initializes each filter's threshold near its class boundary.
        logit_offset = output(units).topk(2, dim=1).values.mean((1, 2), keepdim=True)
        return Layer(output.weight.clone(), output.bias - logit_offset)


class MultilabelProbeLosses(ProbeLosses):
    """Trains probes and filters with the binary cross-entropy of the known labels."""

    def compute_probe_loss(
        self, output: Layer, units: Tensor, labels: Tensor, generators: Sequence[torch.Generator] | None = None
    ) -> Tensor:
        """Return a surrogate with the gradient of the binary cross-entropy, whose value is slow to compute."""
        logits = torch.baddbmm(output.bias.mT, units.mT, output.weight.mT)
        residuals = logits.detach().float().sigmoid().sub_(labels.clamp_min(0)).mul_((labels + 1).clamp_(0, 1))
        return (logits * residuals.to(logits.dtype)).sum()

    def compute_filter_loss(self, filters: Layer, units: Tensor, labels: Tensor) -> Tensor:
        return self.compute_probe_loss(filters, units, labels)

    def initialize_filters(self, output: Layer, units: Tensor) -> Layer:
        return Layer(output.weight.clone(), output.bias.clone())


def train_probes(
    batches: NoisyBatches,
    num_classes: int,
    width: int,
    steps: int,
    progress: Progress,
    losses: ProbeLosses,
    prior: Tensor | None = None,
    approximate: bool = False,
) -> tuple[Layer, Layer]:
    """Train a hidden layer of `width` ReLU units and an output layer for each probe.

    The output bias is initialized to `prior`, the logits of the class frequencies, which a short training would not
    fully learn. `approximate` allows bfloat16 for a long training, and a sampled softmax for many classes. They cost up
    to half a point of accuracy, which matters for prediction but not for label error detection.
    """
    hidden = _initialize_layer(batches.inputs.shape[1], width, batches)
    output = _initialize_layer(width, num_classes, batches)
    if prior is not None:
        output.bias.copy_(prior[:, None])
    generators = batches.generators if approximate else None

    def compute_loss(inputs: Tensor, labels: Tensor) -> Tensor:
        return losses.compute_probe_loss(output, hidden(inputs).relu_(), labels, generators)

    use_bfloat16 = approximate and _should_use_bfloat16([hidden, output], batches, steps)
    step_indices = progress(range(steps), "Training probes")
    _optimize_weights([hidden, output], compute_loss, batches, steps, step_indices, use_bfloat16)
    return hidden, output


def train_tied_filters(
    batches: NoisyBatches,
    hidden: Callable[[Tensor], Tensor],
    output: Layer,
    steps: int,
    progress: Progress,
    losses: ProbeLosses,
) -> Layer:
    """Retrain a copy of each probe's `output` layer as one tied filter per class."""
    first_inputs, _ = next(iter(batches))
    filters = losses.initialize_filters(output, hidden(first_inputs))

    def compute_loss(inputs: Tensor, labels: Tensor) -> Tensor:
        return losses.compute_filter_loss(filters, hidden(inputs), labels)

    _optimize_weights([filters], compute_loss, batches, steps, progress(range(steps), "Training filters"))
    return filters


def train_experts(batches: NoisyBatches, output: Layer, steps: int, progress: Progress) -> Layer:
    """Train one logistic unit for each pair of classes, on the samples of only those two classes.

    With the outputs as a `(classes, classes)` matrix L, the logit of class a against class b is L[a, b] - L[b, a].
    """
    classes = output.weight.shape[1]
    experts = Layer(*(tensor.repeat_interleave(classes, 1) for tensor in output))

    def compute_loss(inputs: Tensor, labels: Tensor) -> Tensor:
        logits = experts(inputs).unflatten(1, (classes, classes))
        pairwise_logits = (logits - logits.transpose(1, 2)).take_along_dim(labels[:, None, None], 1)
        return F.softplus(-pairwise_logits).sum()

    _optimize_weights([experts], compute_loss, batches, steps, progress(range(steps), "Training experts"))
    return experts
