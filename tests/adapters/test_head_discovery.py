import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_ensemble import BoundarySetCallback, FilterSettings, FilterTrainingCallback
from lightning_ensemble.adapters.runtime import Runtime
from lightning_ensemble.data.sequential import make_sequential_loader
from lightning_ensemble.features.extraction import map_batches_sharded
from lightning_ensemble.models import TorchvisionClassifier
from lightning_ensemble.utilities.errors import UnsupportedSetupError
from lightning_ensemble.utilities.layers import compute_fingerprint
from tests.helpers import FEATURE_COUNT, Net, make_blobs, make_fast_filters, make_loader, make_mlp, make_trainer

TINY = FilterSettings(2, width=8, steps=3)
TINY_SWIN = {"img_size": 32, "embed_dim": 12, "depths": (1, 1), "num_heads": (1, 1), "window_size": 4}


def make_timm_model(name, **settings):
    return timm.create_model(name, num_classes=3, **settings)


@pytest.mark.parametrize(
    ("make_model", "head", "feature_layer"),
    [
        (lambda: TorchvisionClassifier("resnet18", 3), "net.1.fc", "net.1.fc"),
        (lambda: TorchvisionClassifier("mobilenet_v3_small", 3), "net.1.classifier.3", "net.1.classifier.0"),
        (lambda: TorchvisionClassifier("squeezenet1_1", 3), "net.1.classifier.2", "net.1.classifier.1"),
        (lambda: Net(make_timm_model("convnext_atto")), "net.head.fc", "net.head.fc"),
        (lambda: Net(make_timm_model("test_vit", img_size=32)), "net.head", "net.head"),
        (lambda: Net(make_timm_model("swin_tiny_patch4_window7_224", **TINY_SWIN)), "net.head.fc", "net.head.fc"),
    ],
)
@pytest.mark.slow
def test_head_is_found_in_image_classifiers(make_model, head, feature_layer):
    model, filters = make_model(), FilterTrainingCallback(TINY)
    inputs, labels = torch.rand(8, 3, 32, 32), torch.arange(8) % 3
    trainer = make_trainer(filters, BoundarySetCallback(), max_epochs=1)
    trainer.fit(model, make_loader(inputs, labels))
    spec = filters.fitted(model)[0].spec
    assert (spec.head, spec.feature_layer) == (head, feature_layer)
    expected = F.nll_loss(filters.predictor(model)(inputs).log(), labels)
    assert trainer.test(model, make_loader(inputs, labels), verbose=False)[0]["test_loss"] == pytest.approx(
        float(expected), abs=1e-4
    )


@pytest.mark.parametrize(("family", "feature_layer"), [("Bert", "bert.pooler.dense"), ("Roberta", "classifier.dense")])
def test_head_is_found_in_transformers_classifiers(family, feature_layer):
    config = getattr(transformers, f"{family}Config")(
        vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8, num_labels=3
    )
    net = getattr(transformers, f"{family}ForSequenceClassification")(config)
    rows = [
        {"input_ids": torch.randint(2, 20, (5,)), "attention_mask": torch.ones(5).long(), "labels": row % 3}
        for row in range(12)
    ]

    class Text(Net):
        def step(self, stage, batch):
            self.log(f"{stage}_loss", loss := self.net(**batch).loss)
            return loss

    model, filters, boundary = Text(net), FilterTrainingCallback(TINY), BoundarySetCallback()
    trainer = make_trainer(filters, boundary, max_epochs=1)
    trainer.fit(model, DataLoader(rows, 6))
    scores = trainer.test(model, DataLoader(rows, 6), verbose=False)[0]
    assert scores["test_loss"] == pytest.approx(scores["ensemble/test_nll"], abs=1e-5)
    assert (
        filters.fitted(model)[0].spec.feature_layer == f"net.{feature_layer}"
        and boundary.samples.label.tolist() == [0, 1, 2] * 4
    )
    plain_module_filters = FilterTrainingCallback(TINY).fit(net, DataLoader(rows, 6))
    assert plain_module_filters.predictor(net)(input_ids=rows[0]["input_ids"][None]).shape == (1, 3)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.inner = nn.Linear(FEATURE_COUNT, 3), nn.Linear(FEATURE_COUNT, FEATURE_COUNT)

    def forward(self, inputs):
        return self.head(inputs + self.inner(inputs).relu())


def test_a_residual_branch_is_not_retrained():
    model = Residual().requires_grad_(False)
    spec = make_fast_filters().fit(model, make_loader(*make_blobs(40))).fitted(model)[0].spec
    assert (spec.head, spec.feature_layer) == ("head", "head")


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.color, self.shape = nn.Linear(FEATURE_COUNT, 3), nn.Linear(FEATURE_COUNT, 4)

    def forward(self, inputs):
        return self.color(inputs), self.shape(inputs)


def test_ambiguity_error_lists_candidates_and_argument():
    model, (inputs, labels) = TwoHeads(), make_blobs(40)
    data = make_loader(inputs, labels, labels.flip(0))
    with pytest.raises(UnsupportedSetupError, match=r"'color'.*'shape'.*head="):
        make_fast_filters().fit(model, data)
    with pytest.raises(UnsupportedSetupError, match=r"batch\[1\], batch\[2\].*read_batch="):
        make_fast_filters(head="shape").fit(model, data)
    with pytest.raises(UnsupportedSetupError, match=r"closest.*shape"):
        make_fast_filters(head="shap").fit(model, data)
    filters = make_fast_filters(head="shape", read_batch=lambda batch: (batch[0], batch[2])).fit(model, data)
    assert filters.predictor(model)(inputs).shape == (40, 4)


class WithLoss(Net):
    def __init__(self, net, loss):
        super().__init__(net)
        self.loss = loss

    def step(self, stage, batch):
        return self.loss(self(batch[0]), batch[1])


@pytest.mark.parametrize("make_callback", [make_fast_filters, BoundarySetCallback])
@pytest.mark.parametrize(
    ("net", "loss", "data", "message"),
    [
        (make_mlp(1), F.mse_loss, (torch.randn(9, FEATURE_COUNT), torch.randn(9, 1)), "regression"),
        (make_mlp(1), F.mse_loss, (torch.randn(9, FEATURE_COUNT), torch.arange(9.0)[:, None]), "regression"),
        (make_mlp(3), F.cross_entropy, (torch.randn(9, FEATURE_COUNT), torch.ones(9, 3).tril()), "multi-label"),
        (nn.Conv2d(1, 3, 1), F.cross_entropy, (torch.randn(9, 1, 4, 4), torch.randint(3, (9, 4, 4))), "(?i)per-pixel"),
        (make_mlp(3), F.cross_entropy, (torch.randn(9, FEATURE_COUNT), torch.arange(9)), "from 0 to 2"),
    ],
)
def test_unsupported_tasks_raise_before_training(make_callback, net, loss, data, message):
    trainer = make_trainer(make_callback())
    with pytest.raises(UnsupportedSetupError, match=message):
        trainer.fit(WithLoss(net, loss), make_loader(*data))
    assert trainer.global_step == 0


class Augmented(TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0][index] + torch.rand(())


@pytest.mark.slow
def test_augmentation_depends_only_on_the_seed_and_the_index():
    def draw_samples(seed=0, **settings):
        data = make_sequential_loader(DataLoader(Augmented(torch.zeros(20)), **settings))
        return map_batches_sharded(Runtime(make_mlp(), False), data, lambda batch: (batch,), "", seed)[0].local

    first = draw_samples(batch_size=3)
    assert torch.equal(first, draw_samples(batch_size=7, shuffle=True, num_workers=2))
    assert len(first.unique()) == 20 and not torch.equal(first, draw_samples(seed=1, batch_size=3))


def test_fingerprint_depends_on_values_and_not_wrappers():
    model = make_mlp().bfloat16()
    before = compute_fingerprint(model)
    assert compute_fingerprint(torch.compile(model.float())) == before
    model[0].bias.data[0] += 1e-6
    assert compute_fingerprint(model) != before
