import torch
import torch.nn.functional as F

from lightning_ensemble import FilterSettings, FilterTrainingCallback
from lightning_ensemble.models import TableEnsemble
from tests.helpers import FEATURE_COUNT, make_loaders, make_trainer


def test_each_member_is_a_plain_mlp_with_its_own_loss():
    settings = {"dropout": 0.0, "input_dropout": 0.0, "column_dropout": 0.0, "mixup": 0.0}
    model, inputs, labels = TableEnsemble(6, 3, members=4, **settings), torch.randn(9, 6), torch.arange(9) % 3
    model.log = lambda *_: None
    members = []
    for index, head in enumerate(model.net.head.weight.chunk(4, 1)):
        hidden = inputs
        for layer in model.net.layers:
            hidden = F.linear(hidden, layer.weight[index], layer.bias[index, :, 0]).relu()
        members.append(F.linear(hidden, head, model.net.head.bias))
    losses = sum(F.cross_entropy(logits, labels) for logits in members)
    torch.testing.assert_close(model.training_step((inputs, labels), 0), losses)
    torch.testing.assert_close(model.eval()(inputs), torch.stack(members).mean(0))


def test_input_dropout_preserves_the_mean_and_decreases_with_table_size():
    small, large = (TableEnsemble(4, 2, [0, 0, 1, 2], rows, members=3) for rows in (500, 500_000))
    outputs = small._drop_inputs(torch.ones(3, 20_000, 4))
    torch.testing.assert_close(outputs.mean((1, 2)), torch.ones(3), atol=0.03, rtol=0)
    assert ((outputs == 0).float().mean((1, 2)).diff() < 0).all()
    assert (large._drop_inputs(torch.ones(3, 1000, 4)) == 0).float().mean() < 0.01


def test_cautious_filters_match_the_model_without_validation_data():
    (train, val, _), model = make_loaders(), TableEnsemble(FEATURE_COUNT, 4, members=2)
    filters = FilterTrainingCallback(FilterSettings(cautious=True, width=16, steps=10))
    make_trainer(filters).fit(model, train)
    inputs = val.dataset.tensors[0]
    torch.testing.assert_close(filters.predictor(model)(inputs), model.eval()(inputs).softmax(1))
    assert filters.fitted(model)[0].class_weights is None
