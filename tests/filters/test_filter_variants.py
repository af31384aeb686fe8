import copy
from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_ensemble import FilterSettings, FilterTrainingCallback, functional
from lightning_ensemble.functional.filters import iterate_filter_batches
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.seeding import make_generator
from tests.helpers import FEATURE_COUNT, make_blobs, make_loader


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.hidden, self.head = nn.Conv1d(1, 4, 3), nn.Linear(4 * (FEATURE_COUNT - 2), 12), nn.Linear(12, 3)

    def forward(self, inputs):
        return self.head(F.relu(self.hidden(self.conv(inputs[:, None]).tanh().flatten(1))))


def make_paper_settings(**overrides):
    return FilterSettings.paper(**{"versions": 2, "steps": 100, "filter_steps": 100, "lr": 0.02} | overrides)


@pytest.mark.parametrize(
    "settings",
    [
        make_paper_settings(),
        make_paper_settings(start="base", preparation=2, rule="positive"),
        make_paper_settings(partition=True, rule="experts"),
        make_paper_settings(form="tied", blend=True),
        make_paper_settings(start="fresh", width=16),
        make_paper_settings(depth="hidden"),
        make_paper_settings(depth="all", start="base"),
        FilterSettings(2, width=16, rule="experts", blend=False),
        FilterSettings(2, width=16, rule="positive", reaugment=True, partition=True),
    ],
    ids=range(9),
)
def test_every_variant_learns_and_reloads(settings):
    model, (inputs, labels) = Convolutional(), make_blobs(200, seed=2)
    filters = FilterTrainingCallback(settings).fit(
        model, make_loader(*make_blobs(200)), make_loader(*make_blobs(60, seed=1))
    )
    filters.save("filters.pt")
    predictor = FilterTrainingCallback.load("filters.pt").predictor(model)
    assert torch.equal(predictor(inputs), filters.predictor(model)(inputs))
    assert (predictor(inputs).argmax(1) == labels).float().mean() > 0.9
    probe_probabilities = predictor.member_probabilities(inputs)
    if settings.start == "base":
        assert torch.allclose(probe_probabilities, model(inputs).softmax(1)[:, None], atol=1e-5)
    else:
        assert (probe_probabilities.mean(1).argmax(1) == labels).float().mean() > 0.9
    matrix = predictor.responses(inputs)
    assert matrix.shape == (200, 2, 3, 3) and torch.allclose(matrix.sum(3), torch.ones(200, 2, 3), atol=1e-5)
    if not settings.blend and settings.rule != "experts":
        rule = functional.maximum_response if settings.rule == "maximum" else functional.positive_indication
        assert torch.equal(predictor(inputs).argmax(1), functional.multiple_check(rule(matrix)).argmax(1))


@pytest.mark.parametrize(
    ("depth", "trained_layers"),
    [("head", ["head"]), ("hidden", ["hidden", "head"]), ("all", ["conv", "hidden", "head"])],
)
def test_filters_at_any_depth_match_separately_trained_model_copies(depth, trained_layers):
    model, (inputs, labels) = Convolutional(), make_blobs(80)
    settings = make_paper_settings(versions=1, start="base", depth=depth, filter_steps=8, batch_size=20, lr=0.003)
    responses = (
        FilterTrainingCallback(settings).fit(model, make_loader(inputs, labels)).predictor(model).responses(inputs)
    )
    batches = list(islice(iterate_filter_batches(labels, [torch.arange(80)], [make_generator(0, 0)], 3, 1, 20), 8))
    for kept_class in range(3):
        reference_model = copy.deepcopy(model)
        optimizer = torch.optim.Adam(
            [weight for name in trained_layers for weight in getattr(reference_model, name).parameters()], 0.003
        )
        for rows, targets in batches:
            optimizer.zero_grad()
            F.cross_entropy(reference_model(inputs[rows[0]]), targets[0, kept_class]).backward()
            optimizer.step()
        assert torch.allclose(responses[:, 0, kept_class], reference_model(inputs).softmax(1), atol=1e-4)


def test_each_probe_gets_its_own_augmentation():
    shifts = []

    class Augmented(TensorDataset):
        def __getitem__(self, index):
            shift = torch.rand(())
            shifts.extend([float(shift)] * (index == 39))
            return self.tensors[0][index] + shift, self.tensors[1][index]

    FilterTrainingCallback(FilterSettings(3, width=8, steps=2, reaugment=True)).fit(
        Convolutional(), DataLoader(Augmented(*make_blobs(40)), 8)
    )
    assert len(set(shifts)) == 3


def test_layers_bypassed_by_a_skip_connection_raise():
    class SkipConnection(Convolutional):
        def forward(self, inputs):
            return self.head(self.hidden(self.conv(inputs[:, None]).flatten(1)) + inputs.repeat(1, 2))

    with pytest.raises(UnsupportedSetupError, match="branch goes around"):
        FilterTrainingCallback(make_paper_settings(depth="hidden")).fit(SkipConnection(), make_loader(*make_blobs(40)))


@pytest.mark.parametrize("invalid_arguments", [{"rule": "max"}, {"versions": 0}, {"depth": "all"}])
def test_invalid_settings_raise_with_the_parameter_name(invalid_arguments):
    with pytest.raises(ValueError, match=next(iter(invalid_arguments))):
        FilterSettings(**invalid_arguments)
