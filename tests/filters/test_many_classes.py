import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_ensemble import FilterSettings, FilterTrainingCallback, export
from lightning_ensemble.features import extraction
from lightning_ensemble.functional import probes
from lightning_ensemble.functional.labels import ClassMerger
from lightning_ensemble.functional.probes import ProbeLosses
from lightning_ensemble.tasks import create_task
from lightning_ensemble.utilities.seeding import make_generator
from tests import marks
from tests.helpers import Net, make_blobs, make_fast_filters, make_loader, make_mlp, make_trainer

PRESENT_CLASSES = torch.tensor([3, 70, 41])


def test_merging_and_splitting_classes_restores_the_softmax():
    logits, merger = 5 * torch.randn(20, 100), ClassMerger.from_kept_classes(PRESENT_CLASSES.sort().values, 100)
    torch.testing.assert_close(
        merger.split_merged_class(merger.merge_logits(logits).log_softmax(1), logits), logits.log_softmax(1)
    )


@marks.small_validation_set
def test_absent_classes_are_not_trained_and_class_indices_are_preserved(tmp_path):
    class WeightedNet(Net):
        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self(batch[0]), batch[1], torch.ones(100).index_fill(0, PRESENT_CLASSES[:1], 3))

    torch.manual_seed(0)
    (inputs, labels), *fit_splits = [
        make_blobs(sample_count, seed=seed, spread=1.2) for seed, sample_count in enumerate((500, 300, 300))
    ]
    model, filters = WeightedNet(make_mlp(100)), make_fast_filters()
    trainer = make_trainer(filters)
    trainer.fit(model, *(make_loader(rows, PRESENT_CLASSES[split_labels]) for rows, split_labels in fit_splits))
    filters.save(tmp_path / "filters.pt")
    loaded = FilterTrainingCallback.load(tmp_path / "filters.pt")
    (fitted,), predictor = loaded.fitted(model), loaded.predictor(model)
    assert fitted.head.get_layer("output").weight.shape[1] == 4
    assert fitted.class_weights[3] / fitted.class_weights[70] == pytest.approx(3, rel=1e-3)
    prediction = predictor.predict(inputs, coverage=0.9, risk=0.2, per_class=True)
    assert (prediction.label == PRESENT_CLASSES[labels]).float().mean() > 0.8
    assert 0.88 < prediction.label_set[torch.arange(500), PRESENT_CLASSES[labels]].float().mean() < 0.97
    logged = trainer.test(model, make_loader(inputs, PRESENT_CLASSES[labels]), verbose=False)[0]["test_loss"]
    assert logged == pytest.approx(F.nll_loss(prediction.probabilities.log(), PRESENT_CLASSES[labels]).item(), abs=1e-4)
    assert predictor.member_probabilities(inputs).shape == predictor.scores(inputs).shape == (500, 4, 100)
    export(predictor, inputs, tmp_path / "model.pt2")
    torch.testing.assert_close(torch.export.load(tmp_path / "model.pt2").module()(inputs), prediction.probabilities)


def test_subsampling_training_logits_gives_similar_filters(monkeypatch):
    torch.manual_seed(0)
    (inputs, labels), model = make_blobs(2500, spread=1.5), make_mlp()

    def fit_and_predict():
        filters = FilterTrainingCallback(FilterSettings(1, width=8, steps=20))
        return filters.fit(model, make_loader(inputs, labels), show_progress=False).predictor(model)(inputs)

    with_all_logits = fit_and_predict()
    monkeypatch.setattr(extraction, "_MAX_LOGITS", 1)
    assert 0 < (fit_and_predict() - with_all_logits).abs().max() < 0.02


def test_sampled_softmax_denominator_is_unbiased():
    torch.manual_seed(0)
    output, units = probes.Layer(torch.randn(1, 2000, 4) / 2, torch.randn(1, 2000, 1)), torch.rand(1, 4, 50)
    labels, full_logits = torch.randint(2000, (1, 50)), output(units)
    draws = [probes._compute_sampled_logits(output, units, labels, [make_generator(draw)]) for draw in range(100)]
    denominators = torch.stack([logits.exp().sum(1) for logits, _ in draws]).mean(0)
    torch.testing.assert_close(denominators, full_logits.exp().sum(1), rtol=0.05, atol=0)
    torch.testing.assert_close(draws[0][0].gather(1, draws[0][1][:, None]), full_logits.gather(1, labels[:, None]))


def test_approximate_training_in_bfloat16_is_close_to_float32(monkeypatch):
    inputs, labels = make_blobs(500, spread=1.5)

    def train_and_predict(use_bfloat16):
        monkeypatch.setattr(probes, "_should_use_bfloat16", lambda *_: use_bfloat16)
        batches = probes.NoisyBatches(inputs, labels, [torch.arange(500)], [0.5], [make_generator(0)], 64)
        loss = create_task("multiclass", 3).compute_losses
        hidden, output = probes.train_probes(
            batches, 3, 16, 60, lambda steps, _: steps, ProbeLosses(loss), approximate=True
        )
        return output(hidden(inputs.T).relu()).softmax(1)

    assert 0 < (train_and_predict(True) - train_and_predict(False)).abs().max() < 0.03


class MasksOnRequest(nn.Sequential):
    def forward(self, inputs, banned=None):
        logits = super().forward(inputs)
        if banned is not None:
            logits[:, banned] = -torch.inf
        return logits


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_fast_prediction_path_compiles_and_respects_a_mask(mode):
    (inputs, labels), model = make_blobs(200), MasksOnRequest(*make_mlp())
    predictor = make_fast_filters().fit(model, make_loader(inputs, labels), show_progress=False).predictor(model)
    with mode():
        expected = predictor(inputs)
        torch.testing.assert_close(torch.compile(predictor, backend="eager", fullgraph=True)(inputs), expected)
        assert predictor(inputs, banned=1)[:, 1].max() < 1e-12
        torch.testing.assert_close(predictor(inputs), expected)


def test_batch_size_is_increased_only_if_the_model_accepts_it():
    class BatchSizeLimitedNet(nn.Sequential):
        def forward(self, inputs):
            sizes.append(len(inputs))
            return super().forward(inputs * torch.ones(self.max_batch_size, 1)[: len(inputs)])

    for max_batch_size, expected in ((1000, 50), (8, 8)):
        sizes, BatchSizeLimitedNet.max_batch_size = [], max_batch_size
        make_fast_filters().fit(
            BatchSizeLimitedNet(*make_mlp()), make_loader(*make_blobs(800), batch_size=8), show_progress=False
        )
        assert max(set(sizes), key=sizes.count) == expected
