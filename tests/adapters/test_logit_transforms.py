"""Projects whose logits are not their head's output. Their own metrics are the reference."""

from itertools import product

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

from lightning_ensemble import BoundarySetCallback, Ensemble, FilterTrainingCallback, export
from lightning_ensemble.utilities.errors import MissingFiltersError, UnsupportedSetupError
from tests.helpers import (
    FEATURE_COUNT,
    Net,
    make_blobs,
    make_fast_filters,
    make_loader,
    make_loaders,
    make_mlp,
    make_trainer,
)
from tests.marks import mark_slow

CLASSES = 4
PRIOR = torch.tensor([-2.0, 0.0, 1.0, 2.5])


class CosineHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(CLASSES, 16))

    def forward(self, features):
        return F.linear(F.normalize(features), F.normalize(self.weight))


def mask_in_place(model, scores, inputs, labels, allowed):
    scores[~allowed] = -torch.inf
    return scores


def apply_arcface(model, cosines, inputs, labels, allowed):
    angles = cosines.clamp(-0.999, 0.999).acos()
    return 16 * (angles + 0.3 * F.one_hot(labels, CLASSES) if model.training else angles).cos()


LOGIT_TRANSFORMS = {
    "temperature": lambda model, scores, *_: scores / 0.1,
    "learned scale": lambda model, scores, *_: scores * model.scale.exp(),
    "cosine": lambda model, scores, *_: 30 * scores,
    "cosine with a margin": apply_arcface,
    "negated": lambda model, scores, *_: -scores,
    "prior": lambda model, scores, *_: scores + PRIOR,
    "normalized": lambda model, scores, *_: 8 * F.normalize(scores),
    "capped": lambda model, scores, *_: 5 * scores.tanh(),
    "relu": lambda model, scores, *_: (scores + 2).relu(),
    "log-softmax": lambda model, scores, *_: (3 * scores).log_softmax(1),
    "two branches": lambda model, scores, inputs, *_: scores + model.wide(inputs),
    "gated branches": lambda model, scores, inputs, *_: 0.7 * scores - 0.3 * model.wide(inputs),
    "mask": lambda model, scores, inputs, labels, allowed: scores.masked_fill(~allowed, -1e4),
    "added mask": lambda model, scores, inputs, labels, allowed: 2 * scores + allowed.float().log(),
    "mask in place": mask_in_place,
}


class Project(L.LightningModule):
    """The step transforms the logits, and `forward` returns only the head's output."""

    def __init__(self, name):
        super().__init__()
        self.name = name
        self.body = nn.Sequential(nn.Linear(FEATURE_COUNT, 16), nn.Tanh())
        self.head = CosineHead() if "cosine" in name else nn.Linear(16, CLASSES)
        self.wide = nn.Linear(FEATURE_COUNT, CLASSES) if "branches" in name else None
        self.scale = nn.Parameter(torch.tensor(1.5)) if "learned" in name else None

    def forward(self, inputs):
        return self.head(self.body(inputs))

    def logits(self, batch):
        return LOGIT_TRANSFORMS[self.name](self, self(batch[0]), *batch)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.logits(batch), batch[1])

    def test_step(self, batch, batch_idx):
        logits, labels = self.logits(batch), batch[1]
        self.log_dict({"nll": F.cross_entropy(logits, labels), "accuracy": (logits.argmax(1) == labels).float().mean()})

    validation_step = test_step

    def predict_step(self, batch, batch_idx):
        return self.logits(batch).softmax(1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


def make_masked_data(row_count, seed):
    inputs, labels = make_blobs(row_count, CLASSES, seed, spread=1.3)
    allowed = torch.rand(row_count, CLASSES, generator=torch.Generator().manual_seed(seed)) < 0.6
    return inputs, labels, allowed | F.one_hot(labels, CLASSES).bool()


def fit_model(model, *callbacks):
    filters = make_fast_filters()
    trainer = make_trainer(filters, *callbacks, max_epochs=3)
    trainer.fit(
        model,
        make_loader(*make_masked_data(300, 0), shuffle=True),
        make_loader(*make_masked_data(150, 1), batch_size=80),
    )
    return trainer, filters


def assert_logs_match_user_metrics(trainer, model, test):
    logged, unfiltered = trainer.test(model, test, verbose=False)[0], make_trainer().test(model, test, verbose=False)[0]
    for name in ("nll", "accuracy"):
        assert logged[f"ensemble/test_base_{name}"] == pytest.approx(unfiltered[name], abs=1e-4)
        assert logged[f"ensemble/test_{name}"] == pytest.approx(logged[name], abs=1e-4)
    assert logged["nll"] != unfiltered["nll"]
    assert logged["nll"] < unfiltered["nll"] + 0.03 and logged["accuracy"] > unfiltered["accuracy"] - 0.03


@pytest.mark.parametrize("name", LOGIT_TRANSFORMS)
def test_logits_are_the_loss_input(name):
    model, boundary, (inputs, labels, allowed) = Project(name), BoundarySetCallback(), make_masked_data(200, 2)
    trainer, filters = fit_model(model, boundary)
    test = make_loader(inputs, labels, allowed, batch_size=128)
    assert_logs_match_user_metrics(trainer, model, test)
    predicted = torch.cat(trainer.predict(model, test))
    assert boundary.samples.suspect.float().mean() < 0.15
    if "mask" in name:
        assert predicted[~allowed].max() < 1e-12
    elif "branches" not in name:
        filters.save("filters.pt")
        predictor = FilterTrainingCallback.load("filters.pt").predictor(model)
        assert torch.allclose(predictor(inputs), predicted, atol=1e-4)


class TransformsInForward(Project):
    def forward(self, inputs, allowed=None):
        return LOGIT_TRANSFORMS[self.name](self, super().forward(inputs), inputs, None, allowed)

    def logits(self, batch):
        return self(batch[0], batch[2])


@pytest.mark.parametrize("name", ["mask", *mark_slow("cosine", "negated", "two branches")])
def test_the_predictor_and_its_export_follow_forward(name):
    model, (inputs, labels, allowed) = TransformsInForward(name), make_masked_data(50, 2)
    trainer, filters = fit_model(model)
    predicted, predictor = (
        torch.cat(trainer.predict(model, make_loader(inputs, labels, allowed))),
        filters.predictor(model),
    )
    assert torch.allclose(predictor(inputs, allowed), predicted, atol=1e-5)
    export(predictor, (inputs, allowed), "model.pt2")
    assert torch.allclose(torch.export.load("model.pt2").module()(inputs, allowed), predicted, atol=1e-5)


def test_ensemble_members_use_the_logit_transform():
    ensemble, (inputs, labels, allowed) = Ensemble(lambda: TransformsInForward("negated"), 2), make_masked_data(200, 2)
    trainer, filters = fit_model(ensemble)
    logged = trainer.test(ensemble, make_loader(inputs, labels, allowed), verbose=False)[0]
    for prefix, model in (("base_", ensemble), ("", filters.predictor(ensemble))):
        assert logged[f"ensemble/test_{prefix}nll"] == pytest.approx(
            F.nll_loss(model(inputs).log(), labels).item(), abs=1e-4
        )


def test_a_class_that_only_the_test_step_masks_stays_masked():
    class MasksInTest(Project):
        def logits(self, batch):
            return self(batch[0]).masked_fill(~batch[2], -1e9) if self.trainer.testing else self(batch[0])

    model = MasksInTest("")
    assert_logs_match_user_metrics(fit_model(model)[0], model, make_loader(*make_masked_data(200, 2), batch_size=128))


def test_summed_tta_logits_stay_calibrated():
    class SumsTwoCopies(Project):
        def logits(self, batch):
            return self(batch[0]) + self(batch[0] + 0.01) if self.trainer.testing else self(batch[0])

    model = SumsTwoCopies("")
    assert_logs_match_user_metrics(fit_model(model)[0], model, make_loader(*make_masked_data(200, 2), batch_size=128))


def test_validation_margin_does_not_leak_labels():
    class AlwaysMargin(Project):
        def logits(self, batch):
            return 16 * (self(batch[0]) - 0.3 * F.one_hot(batch[1], CLASSES))

    model, (inputs, labels, allowed) = AlwaysMargin("cosine"), make_masked_data(200, 2)
    trainer, filters = fit_model(model)
    correct, shifted = (
        torch.cat(trainer.predict(model, make_loader(inputs, y, allowed))) for y in (labels, labels.roll(1))
    )
    assert torch.allclose(correct, shifted, atol=1e-5)
    assert torch.allclose(correct, filters.predictor(model)(inputs), atol=1e-4)
    assert (correct.argmax(1) == labels).sum() >= (model(inputs).argmax(1) == labels).sum() - 5


def test_one_vs_rest_losses_receive_log_odds():
    class OneVsRest(Project):
        def training_step(self, batch, batch_idx):
            columns = enumerate(self(batch[0]).unbind(1))
            return sum(
                F.binary_cross_entropy_with_logits(column, (batch[1] == label).float()) for label, column in columns
            )

        validation_step = test_step = training_step

        def predict_step(self, batch, batch_idx):
            return self(batch[0]).sigmoid()

    model, test = OneVsRest(""), make_masked_data(50, 2)
    trainer, filters = fit_model(model)
    assert torch.allclose(
        torch.cat(trainer.predict(model, make_loader(*test, batch_size=128))),
        filters.predictor(model)(test[0]),
        atol=1e-5,
    )


def test_untraceable_logits_raise_before_training():
    class ThroughNumpy(Net):
        def validation_step(self, batch, batch_idx):
            scores = torch.from_numpy(np.tanh(self(batch[0]).numpy()))
            self.log("val_loss", F.cross_entropy(scores, batch[1]))

    trainer = make_trainer(make_fast_filters())
    with pytest.raises(UnsupportedSetupError, match="NumPy"):
        trainer.fit(ThroughNumpy(), *make_loaders()[:2])
    assert trainer.global_step == 0


class WithAveragedNetwork(Net):
    def __init__(self):
        super().__init__()
        self.average = make_mlp().requires_grad_(False)

    def on_train_epoch_end(self):
        self.average.load_state_dict(self.net.state_dict())

    def test_step(self, batch, batch_idx):
        self.log("nll", F.cross_entropy(self.average(batch[0]), batch[1]))


def test_test_step_with_another_network_requires_head():
    (train, val, test), model, trainer = make_loaders(), WithAveragedNetwork(), make_trainer(make_fast_filters())
    with pytest.raises(UnsupportedSetupError, match=r"head='average\.2'"):
        trainer.fit(model, train, val)
    assert trainer.global_step == 0
    trainer = make_trainer(make_fast_filters(head="average.2"))
    trainer.fit(model, train, val)
    logged = trainer.test(model, test, verbose=False)[0]
    assert logged["nll"] == pytest.approx(logged["ensemble/test_nll"]) != logged["ensemble/test_base_nll"]
    with pytest.raises(MissingFiltersError, match="another copy of the network"):
        make_trainer(make_fast_filters().fit(model, train, val)).test(model, test)


EMBEDDING_TRANSFORMS = {
    "class centers": lambda model, embeddings: 16 * F.linear(F.normalize(embeddings), F.normalize(model.centers)),
    "text embeddings": lambda model, embeddings: 20 * F.normalize(embeddings) @ F.normalize(model.centers.detach()).T,
    "distances": lambda model, embeddings: -torch.cdist(embeddings, model.centers),
    "extra outputs": lambda model, embeddings: embeddings[:, :CLASSES],
}


class EmbeddingProject(Project):
    """No module gives the logits, and `forward` ends at the embedding."""

    def __init__(self, name, validation):
        super().__init__("")
        self.name, self.validation = name, validation
        self.head, self.centers = nn.Linear(16, 9), nn.Parameter(torch.randn(CLASSES, 9))
        self.accuracy = MulticlassAccuracy(CLASSES)

    def logits(self, batch):
        return EMBEDDING_TRANSFORMS[self.name](self, self(batch[0]))

    def validation_step(self, batch, batch_idx):
        if self.validation == "loss":
            self.test_step(batch, batch_idx)
        elif self.validation == "metric":
            self.accuracy(self.logits(batch), batch[1])
        return self.logits(batch)


@pytest.mark.parametrize(
    ("name", "validation"),
    [*product(EMBEDDING_TRANSFORMS, ("loss", "metric")), ("class centers", "stored"), ("text embeddings", "stored")],
)
def test_logits_computed_from_an_embedding_are_replaced(name, validation):
    model, boundary, test = EmbeddingProject(name, validation), BoundarySetCallback(), make_masked_data(200, 2)
    trainer, filters = fit_model(model, boundary)
    assert_logs_match_user_metrics(trainer, model, make_loader(*test, batch_size=128))
    predicted, predictor = (
        torch.cat(trainer.predict(model, make_loader(*test, batch_size=128))),
        filters.predictor(model),
    )
    assert torch.allclose(predictor(test[0]), predicted, atol=1e-4) and boundary.samples.suggested.max() < CLASSES
    if (name, validation) == ("class centers", "metric"):
        export(predictor, test[0], "model.pt2")
        assert torch.allclose(torch.export.load("model.pt2").module()(test[0]), predicted, atol=1e-4)


MEAN_PROBABILITIES = {
    "added": lambda model, copies: (model(copies[0]).softmax(1) + model(copies[1]).softmax(1)) / 2,
    "stacked": lambda model, copies: torch.stack([model(copy).softmax(1) for copy in copies]).mean(0),
    "in one batch": lambda model, copies: model(torch.cat(copies)).softmax(1).view(2, -1, CLASSES).mean(0),
}


@pytest.mark.parametrize("has_loss", [True, False])
@pytest.mark.parametrize("name", MEAN_PROBABILITIES)
def test_metrics_match_when_the_step_averages_tta_probabilities(name, has_loss):
    class AveragesProbabilities(Project):
        def logits(self, batch):
            return self(batch[0])

        def test_step(self, batch, batch_idx):
            inputs, labels = batch[:2]
            mean = MEAN_PROBABILITIES[name](self, [inputs, inputs + 0.4])
            loss = F.nll_loss(mean.log(), labels) if has_loss else -mean.gather(1, labels[:, None]).log().mean()
            self.log_dict({"nll": loss, "accuracy": (mean.argmax(1) == labels).float().mean()})

    model = AveragesProbabilities("")
    assert_logs_match_user_metrics(fit_model(model)[0], model, make_loader(*make_masked_data(200, 2), batch_size=128))


def test_metrics_match_when_outputs_are_scaled_at_epoch_end():
    class StoresOutputs(Project):
        def on_test_epoch_start(self):
            self.outputs = []

        def test_step(self, batch, batch_idx):
            self.outputs.append((self(batch[0]), batch[1]))

        def on_test_epoch_end(self):
            cosines, labels = map(torch.cat, zip(*self.outputs, strict=True))
            accuracy = (cosines.argmax(1) == labels).float().mean()
            self.log_dict({"nll": F.cross_entropy(30 * cosines, labels), "accuracy": accuracy})

    model = StoresOutputs("cosine")
    assert_logs_match_user_metrics(fit_model(model)[0], model, make_loader(*make_masked_data(200, 2), batch_size=128))


def test_metrics_match_when_two_heads_are_averaged():
    class Mixture(Project):
        def forward(self, inputs):
            return (super().forward(inputs).softmax(1) + self.wide(inputs).softmax(1)) / 2

        def logits(self, batch):
            return (self(batch[0]) + 1e-9).log()

        def predict_step(self, batch, batch_idx):
            return self(batch[0])

    model, test = Mixture("two branches"), make_masked_data(200, 2)
    trainer, filters = fit_model(model)
    assert_logs_match_user_metrics(trainer, model, make_loader(*test, batch_size=128))
    assert torch.allclose(
        torch.cat(trainer.predict(model, make_loader(*test, batch_size=128))),
        filters.predictor(model)(test[0]),
        atol=1e-5,
    )
