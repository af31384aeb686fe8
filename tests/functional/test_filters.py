from itertools import islice

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from torch import nn

from lightning_ensemble import functional
from lightning_ensemble.functional import stacking
from lightning_ensemble.functional.filters import iterate_filter_batches, make_tied_response_matrix, train_head_filters
from lightning_ensemble.functional.labels import enlarge_labels, make_stratified_partitions
from lightning_ensemble.functional.probes import Layer
from lightning_ensemble.functional.projection import compress_features
from lightning_ensemble.tasks import Multiclass
from lightning_ensemble.utilities.distributed import Shard
from lightning_ensemble.utilities.seeding import make_generator
from tests.helpers import make_blobs


def test_tied_loss_equals_softmax_loss_on_enlarged_labels():
    classes, logits, labels = 5, torch.randn(1, 5, 30), torch.randint(5, (1, 30))
    matrix, total = make_tied_response_matrix(logits[0].T.sigmoid()), 0
    for kept in range(classes):
        enlarged = enlarge_labels(labels[0], kept, classes)
        total -= matrix[:, kept].log().gather(1, enlarged).mean(1).sum()
    constant = 30 * (classes - 1) * np.log(classes - 1)
    identity = Layer(torch.eye(classes)[None], torch.zeros(1, classes, 1))
    loss = Multiclass(classes).calibrator.probe_losses.compute_filter_loss(identity, logits, labels)
    assert float(loss) == pytest.approx(float(total) - constant, rel=1e-5)


@pytest.mark.parametrize("preparation", [1, 2])
def test_batched_filters_equal_filters_trained_one_at_a_time(preparation):
    features, labels = make_blobs(50)
    start = Layer(torch.randn(2, 3, 6), torch.randn(2, 3, 1))
    generators = [make_generator(0), make_generator(1)]
    batches = list(islice(iterate_filter_batches(labels, [torch.arange(50)] * 2, generators, 3, preparation, 20), 30))
    filters, _ = train_head_filters(features, labels, start, iter(batches), 0.01, range(30))
    for probe in range(2):
        for kept in range(3):
            head = nn.Linear(6, 3)
            head.load_state_dict({"weight": start.weight[probe], "bias": start.bias[probe, :, 0]})
            optimizer = torch.optim.Adam(head.parameters(), 0.01)
            for rows, targets in batches:
                optimizer.zero_grad()
                F.cross_entropy(head(features[rows[probe]]), targets[probe, kept]).backward()
                optimizer.step()
            assert torch.allclose(filters.weight[probe, 3 * kept : 3 * kept + 3], head.weight, atol=1e-5)
            assert torch.allclose(filters.bias[probe, 3 * kept : 3 * kept + 3, 0], head.bias, atol=1e-5)


@pytest.mark.parametrize("preparation", [1, 2])
def test_filter_batches_keep_one_class_and_shuffle_the_rest(preparation):
    labels = torch.arange(60) % 4
    epochs = []
    for rows, targets in islice(
        iterate_filter_batches(labels, [torch.arange(60)], [make_generator(0)], 4, preparation, 60), 2
    ):
        epochs.append(targets[0][:, rows[0].argsort()])
        for kept, filter_labels in enumerate(epochs[-1]):
            assert torch.equal(filter_labels == kept, labels == kept)
            assert torch.equal(filter_labels.bincount(), labels.bincount())
            assert not torch.equal(filter_labels, labels)
    assert torch.equal(*epochs) == (preparation == 1)


def test_positive_indication_on_the_dilemma_pattern():
    dilemma = torch.tensor([[0.42, 0.50, 0.08], [0.30, 0.40, 0.30], [0.4, 0.4, 0.2]])
    assert functional.positive_indication(dilemma).tolist() == pytest.approx([0.42 / 3, 1 + 2 * 0.4 / 3, 0.2 / 3])
    assert functional.maximum_response(dilemma).argmax() == 0


def test_the_rules_differ_only_where_the_strongest_filter_does_not_indicate():
    matrix = torch.randn(2000, 4, 4).softmax(2)
    strongest = functional.maximum_response(matrix).argmax(1)
    indicates = matrix.argmax(2) == torch.arange(4)
    is_dilemma = ~indicates[torch.arange(2000), strongest] & indicates.any(1)
    assert torch.equal(functional.positive_indication(matrix).argmax(1) != strongest, is_dilemma)
    assert is_dilemma.any()


def test_experts_decide_only_between_indicated_classes():
    win_probabilities = torch.tensor([[0.5, 0.2, 0.1], [0.8, 0.5, 0.1], [0.9, 0.9, 0.5]])
    disputed = torch.tensor([[0.9, 0.05, 0.05], [0.2, 0.6, 0.2], [0.5, 0.4, 0.1]])
    assert functional.expert_scores(disputed, win_probabilities).argmax() == 1
    disputed[1] = torch.tensor([0.6, 0.2, 0.2])
    assert functional.expert_scores(disputed, win_probabilities).argmax() == 0


def test_stacking_weights_match_scipy():
    labels = torch.randint(4, (300,))
    inputs = torch.randn(300, 3, 4) + F.one_hot(labels)[:, None] * torch.tensor([2.0, 1, 0.3])[:, None]
    start = torch.tensor([0.3, 0.7, 0.1])

    def objective(change):
        logits = np.einsum("nsc,s->nc", inputs.numpy(), start.numpy() * np.exp(change))
        return (np.logaddexp.reduce(logits, 1) - logits[np.arange(300), labels]).sum() + change @ change / 2

    assert stacking.fit_weights(inputs, labels, start).numpy() == pytest.approx(
        start.numpy() * np.exp(minimize(objective, np.zeros(3)).x), rel=0.02
    )


def test_a_perfectly_classified_validation_set_keeps_the_temperature_finite():
    labels = torch.arange(20) % 2
    assert 1 < stacking.fit_weights(F.one_hot(labels).float()[:, None], labels, torch.ones(1)) < 10


def test_projection_preserves_norms_of_low_rank_features():
    features = torch.randn(300, 5) @ torch.randn(5, 100) + 0.1
    projection, projected, _ = compress_features(Shard.from_tensor(features), 8, make_generator(0))
    assert projected.shape == (300, 8)
    scaled = (features - projection.center) * projection.scale
    assert torch.allclose(projected.norm(dim=1), scaled.norm(dim=1), rtol=1e-3)


def test_partitions_are_disjoint_stratified_and_skip_ignored_labels():
    labels = torch.cat([torch.arange(90) % 3, torch.full((5,), -100)])
    partitions = make_stratified_partitions(labels, 5, make_generator(0))
    assert sorted(torch.cat(partitions).tolist()) == list(range(90))
    assert all(labels[partition].bincount().tolist() == [6, 6, 6] for partition in partitions)
