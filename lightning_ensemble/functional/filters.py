"""The paper's filters: full softmax heads trained on shuffled labels, and the decision rules over their outputs.

Row c of a response matrix is the softmax of class c's filter.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import repeat

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_ensemble.functional.labels import shuffle_other_labels
from lightning_ensemble.functional.probes import Layer, iterate_epoch_batches

# The number of steps between two records of the training curves. A record costs extra computation.
HISTORY_INTERVAL = 25
# Batches are prepared for this many steps at once, which amortizes the Python overhead.
_STEPS_PER_BLOCK = 100

# `(probes, batch)` sample indices, and each filter's labels for them, `(probes, classes, batch)`.
FilterBatches = Iterator[tuple[Tensor, Tensor]]
Weights = dict[str, Tensor]


def make_tied_response_matrix(responses: Tensor) -> Tensor:
    """Return the `(..., classes, classes)` response matrix of tied filters, whose off-class outputs are all equal."""
    num_classes = responses.shape[-1]
    is_diagonal = torch.eye(num_classes, dtype=torch.bool, device=responses.device)
    return torch.where(is_diagonal, responses[..., None], (1 - responses[..., None]) / (num_classes - 1))


def maximum_response(matrix: Tensor) -> Tensor:
    """Score each class by its filter's output for that class. The prediction is the argmax.

    Args:
        matrix: `(..., classes, classes)`. Row c is the softmax of class c's filter.

    Returns:
        `(..., classes)` scores, which are the matrix's diagonal.
    """
    return matrix.diagonal(dim1=-2, dim2=-1)


def compute_indications(matrix: Tensor) -> Tensor:
    """Return a `(..., classes)` mask of the filters whose argmax is their own class."""
    return matrix.argmax(-1) == torch.arange(matrix.shape[-1], device=matrix.device)


def positive_indication(matrix: Tensor) -> Tensor:
    """Score classes so that those whose filter indicates them outrank the rest, as in the paper's equations 1 to 3.

    A filter indicates its class if its argmax is that class.

    Args:
        matrix: `(..., classes, classes)`. Row c is the softmax of class c's filter.

    Returns:
        `(..., classes)` scores, whose argmax is the prediction.

    Example:
        >>> dilemma = torch.tensor([[0.42, 0.50, 0.08], [0.30, 0.40, 0.30], [0.4, 0.4, 0.2]])
        >>> maximum_response(dilemma).argmax(), positive_indication(dilemma).argmax()
        (tensor(0), tensor(1))
    """
    indicated, response = compute_indications(matrix), maximum_response(matrix) / matrix.shape[-1]
    return indicated + indicated * response + response


def expert_scores(matrix: Tensor, duels: Tensor) -> Tensor:
    """Score the indicated classes by pairwise experts, falling back to the maximum response if none is indicated.

    Args:
        matrix: `(..., classes, classes)`. Row c is the softmax of class c's filter.
        duels: `(..., classes, classes)`. `duels[..., a, b]` is the probability of class a from the expert that was
            trained on only a and b.

    Returns:
        `(..., classes)` scores, whose argmax is the prediction.
    """
    indicated = compute_indications(matrix)
    mean_win_probability = (duels * indicated[..., None, :]).sum(-1) / indicated.sum(-1, keepdim=True).clamp_min(1)
    return torch.where(indicated, 1 + mean_win_probability, maximum_response(matrix) / matrix.shape[-1])


def multiple_check(scores: Tensor) -> Tensor:
    """Average the filter scores of several probes, which the paper calls versions.

    Args:
        scores: `(batch, probes, classes)`, from a rule such as `positive_indication`.

    Returns:
        `(batch, classes)` scores.
    """
    return scores.mean(-2)


def _iterate_epoch_labels(
    labels: Tensor, rows: Tensor, num_classes: int, preparation: int, generator: torch.Generator
) -> Iterator[Tensor]:
    """Yield a `(rows, 1 + classes)` table for each epoch: a sample index, then its label for each filter."""
    while True:
        shuffled = [shuffle_other_labels(labels[rows], label, generator) for label in range(num_classes)]
        table = torch.stack([rows, *shuffled], 1)
        yield from [table] if preparation == 2 else repeat(table)


def iterate_filter_batches(
    labels: Tensor,
    rows: Sequence[Tensor],
    generators: Sequence[torch.Generator],
    num_classes: int,
    preparation: int,
    size: int,
) -> FilterBatches:
    """Yield batches of each probe's `rows` indefinitely. `preparation` 1 shuffles labels once, and 2 every epoch."""
    streams = []
    for probe_rows, generator in zip(rows, generators, strict=True):
        epochs = _iterate_epoch_labels(labels, probe_rows, num_classes, preparation, generator)
        streams.append(iterate_epoch_batches(epochs, size * _STEPS_PER_BLOCK, generator))
    for blocks in zip(*streams, strict=True):
        for step in torch.stack(blocks).unflatten(1, (_STEPS_PER_BLOCK, size)).permute(1, 0, 3, 2).contiguous():
            yield step[:, 0], step[:, 1:]


def compute_batch_metrics(logits: Tensor, labels: Tensor, kept: Tensor | None = None) -> Tensor:
    """Return the `(probes, 3)` kept-class accuracy, other-class accuracy and misassignment rate, over all filters.

    `logits` is `(probes, filters, classes, batch)`, and `labels` holds the true labels, `(probes, batch)`. `kept`
    is each filter's class, which defaults to the filter's index.
    """
    predicted, labels = logits.max(2).indices, labels[:, None]
    kept = (torch.arange(logits.shape[1], device=logits.device) if kept is None else kept)[:, None]
    is_kept, is_correct = labels == kept, predicted == labels
    events = ((is_correct, is_kept), (is_correct, ~is_kept), (predicted == kept, ~is_kept))
    rates = [(event & condition).sum((1, 2)) / condition.sum((1, 2)).clamp_min(1) for event, condition in events]
    return torch.stack(rates, 1)


def train_head_filters(
    features: Tensor, labels: Tensor, start: Layer, batches: FilterBatches, lr: float, steps: Iterable[int]
) -> tuple[Layer, Tensor]:
    """Retrain a copy of each probe's output layer `start` for each class.

    Return the filters, with `classes * classes` outputs, and the history of `compute_batch_metrics`, which
    is `(probes, records, 3)`.
    """
    num_probes, classes, _ = start.weight.shape
    # The bias is an extra weight column, so a step is two matmuls. An explicit gradient avoids autograd overhead.
    features = F.pad(features, (0, 1), value=1.0)
    weight = torch.cat(tuple(start), 2).repeat(1, classes, 1)
    weight.grad = torch.empty_like(weight)
    optimizer = torch.optim.Adam([weight], lr, fused=True)
    history = []
    for step, (rows, targets) in zip(steps, batches, strict=False):
        inputs = features.index_select(0, rows.flatten()).view(num_probes, rows.shape[1], -1)
        logits = torch.bmm(weight, inputs.mT).view(num_probes, classes, classes, -1)
        if step % HISTORY_INTERVAL == 0:
            history.append(compute_batch_metrics(logits, labels[rows]))
        logit_gradients = logits.softmax(2).scatter_(2, targets[:, :, None], -1.0, reduce="add")
        weight.grad.baddbmm_(logit_gradients.flatten(1, 2), inputs, beta=0, alpha=1 / rows.shape[1])
        optimizer.step()
    return Layer(weight[:, :, :-1].clone(), weight[:, :, -1:].clone()), torch.stack(history, 1)


def train_copies(
    network: Callable[[Weights, Tensor], Tensor],
    weights: Weights,
    features: Tensor,
    batches: FilterBatches,
    lr: float,
    steps: Iterable[int],
    labels: Tensor | None = None,
) -> Tensor:
    """Train `(probes, copies, ...)` `weights` in place. `network` returns `(probes, copies, batch, classes)`.

    Return the history of `compute_batch_metrics` if the true `labels` are passed, and otherwise an empty tensor.
    """
    optimizer = torch.optim.Adam([weight.requires_grad_() for weight in weights.values()], lr, fused=True)
    history = []
    for step, (rows, targets) in zip(steps, batches, strict=False):
        inputs = features.index_select(0, rows.flatten().to(features.device)).unflatten(0, rows.shape)
        logits = network(weights, inputs.to(rows.device, torch.float32)).mT
        if labels is not None and step % HISTORY_INTERVAL == 0:
            history.append(compute_batch_metrics(logits.detach(), labels[rows]))
        # The built-in reduction of this loss is nondeterministic on CUDA for three-dimensional inputs.
        losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(0, 1), reduction="none")
        (losses.sum() / rows.shape[1]).backward()
        optimizer.step()
        optimizer.zero_grad()
    for weight in weights.values():
        weight.requires_grad_(False)
    return torch.stack(history, 1) if history else torch.empty(0)
