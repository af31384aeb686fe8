"""`audit` and `audit_features`, and the behavior that `BoundarySetCallback` shares with them."""

import csv
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import f1_score
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset

from lightning_ensemble import BoundarySetCallback, Ensemble, UnsupportedSetupError, audit, audit_features
from lightning_ensemble.functional import label_noise
from lightning_ensemble.functional.out_of_fold import HeldOutLogits
from tests.helpers import (
    BlobsDataModule,
    Net,
    has_hooks,
    make_blobs,
    make_loader,
    make_loaders,
    make_mlp,
    make_noisy_blobs,
    make_trainer,
)


def make_digits():
    """Return a training and a test split. In each, the first 30 labels are wrong, and the last 5 samples are noise."""
    inputs, true_labels = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(true_labels))
    splits = []
    for rows in (order[:1200], order[1200:]):
        pixels, labels = inputs[rows].float() / 16, true_labels[rows].clone()
        labels[:30] = (labels[:30] + torch.randint(1, 10, (30,))) % 10
        pixels[-5:] = torch.rand(5, 64)
        splits.append((pixels, labels))
    (train_pixels, train_labels), (test_pixels, test_labels) = splits
    test_pixels[100:110] = train_pixels[100:110] + 0.004 * torch.randn(10, 64)
    test_labels[100:110] = train_labels[100:110]
    return splits


def test_audit_features_finds_label_issues_outliers_and_leaks():
    train, test = make_digits()
    result = audit_features(train=train, test=[item.numpy() for item in test])
    for table in (result.train, result.test):
        assert table.suspect[:30].sum() >= 27 and table.suspect[30:-5].sum() <= 6
        assert table.outlier[-5:].all() and table.outlier[:-5].sum() <= 3
    assert result.val is None and not result.train.leaked.any() and not result.cautions
    assert result.test.leaked[100:110].all() and result.test.leaked.sum() <= 12
    assert torch.equal(result.test.duplicate_group[100:110], result.train.duplicate_group[100:110])
    result.to_csv("samples.csv")
    rows = list(csv.DictReader(Path("samples.csv").read_text().splitlines()))
    assert [row["leaked"] == "True" for row in rows if row["split"] == "test"] == result.test.leaked.tolist()
    result.report("audit.html")
    page = Path("audit.html").read_text()
    assert all(
        item in page
        for item in ("Without the 1", "leaked</h3>", "Outliers</h2>", "Most frequent label issues", "next lowest")
    )


def test_string_sparse_and_missing_labels_are_accepted():
    inputs, labels, true_labels = make_noisy_blobs()
    names = np.array(["=cat", "dog", "<bird>"], object)[labels]
    names[-3:] = None, float("nan"), None
    named_result, sparse_result = (
        audit_features((inputs.double(), list(names))),
        audit_features((inputs, 5000 * labels)),
    )
    assert named_result.classes == ["<bird>", "=cat", "dog"] and (named_result.train.label[-3:] == -100).all()
    for table in (named_result.train, sparse_result.train):
        assert table.suspect[:30].sum() >= 27 and not table.suspect[30:].any()
    assert torch.equal(
        sparse_result.train.suggested[sparse_result.train.suspect], 5000 * true_labels[sparse_result.train.suspect]
    )
    named_result.to_csv("samples.csv")
    named_result.report("audit.html")
    assert ",'=cat," in Path("samples.csv").read_text() and "<bird>" not in Path("audit.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"train": (torch.zeros(9, 2), torch.zeros(8))}, "one label for each of the 9 train samples"),
        ({"train": (torch.eye(9).log(), torch.zeros(9))}, "Row 0 of the train features has NaN"),
        ({"train": (torch.eye(9), torch.full((9,), 0.5))}, "whole numbers from 0, but got 0.5"),
        ({"train": torch.eye(9)}, r"train=\(features, labels\)"),
        ({"train": make_blobs(9), "val": (torch.eye(9), torch.zeros(9))}, "equal widths"),
        ({"train": make_blobs(3)}, "at least 4 labeled samples"),
    ],
)
def test_invalid_arrays_raise(arguments, message):
    with pytest.raises(UnsupportedSetupError, match=message):
        audit_features(**arguments)


def test_overlapping_classes_are_ranked_but_not_flagged():
    inputs, labels = make_blobs(1000, spread=5.0)
    result = audit_features((inputs, labels))
    assert not result.train.suspect.any() and (result.train.score > 0).all() and str(result).startswith("The held-out")
    centers = torch.stack([inputs[labels == label].mean(0) for label in range(3)])
    is_nearest = torch.cdist(inputs, centers).argmin(1) == labels
    assert is_nearest[result.train.score.argsort()[:100]].float().mean() < 0.1


def test_only_mislabeled_samples_of_a_rare_class_are_flagged():
    true_labels = (torch.arange(3000) < 80).long()
    inputs, labels = torch.randn(3000, 8) + 1.8 * true_labels[:, None], true_labels.clone()
    labels[:12] = 0
    table = audit_features((inputs, labels)).train
    assert table.suspect[:12].sum() >= 6 and table.suspect[12:80].sum() <= 2 and table.suspect[80:].sum() <= 5
    assert not table.outlier[12:80].any()


def test_instance_dependent_noise_model_improves_f1(monkeypatch):
    # The classes lie in a row, so that neighbors resemble each other.
    logits = -6 * (10 * torch.rand(20_000, 1) - 0.5 - torch.arange(10)).abs()
    true_labels, annotation = ((logits * scale).softmax(1).multinomial(1)[:, 0] for scale in (1, 0.3))
    labels = torch.where(torch.rand(20_000) < 0.3, annotation, true_labels)
    labels = torch.where(torch.rand(20_000) < 0.06, torch.randint(10, (20_000,)), labels)
    classes = (labels[:, None] + torch.arange(10)) % 10
    held_out, scores = HeldOutLogits(classes, logits.gather(1, classes)), []
    for noise_ratio in (label_noise._INSTANCE_NOISE_RATIO, 0):
        monkeypatch.setattr(label_noise, "_INSTANCE_NOISE_RATIO", noise_ratio)
        scores.append(
            f1_score(
                labels != true_labels, label_noise.compute_label_log_odds(held_out, labels.bincount()).log_odds < 0
            )
        )
    assert scores[0] > scores[1] + 0.03


class AugmentedDigits(Dataset):
    """Has a transform and class names, like a torchvision dataset."""

    classes = tuple(f"digit {number}" for number in range(10))

    def __init__(self, pixels, labels, transform=None):
        self.images, self.labels, self.transform = pixels.view(-1, 1, 8, 8), labels, transform

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return (self.transform or torch.clone)(self.images[index]), self.labels[index]


def make_augmented_loaders():
    train, test = make_digits()
    augmented = AugmentedDigits(*train, lambda image: image + 0.15 * torch.randn_like(image))
    return DataLoader(Subset(augmented, range(1200)), 50, shuffle=True), DataLoader(AugmentedDigits(*test), 50)


def make_cnn():
    return Net(nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(72, 10)))


@pytest.mark.slow
def test_callback_and_audit_find_the_same_label_issues():
    (train, held_out), model, boundary = make_augmented_loaders(), make_cnn(), BoundarySetCallback()
    make_trainer(boundary, max_epochs=8, check_val_every_n_epoch=8).fit(model, train, held_out)
    result = audit(model, train, test_loader=held_out, show_progress=False)
    for table in (boundary.samples, boundary.val_samples, result.train, result.test):
        assert table.suspect[:30].sum() >= 25 and table.suspect[30:-5].sum() <= 12
    assert result.test.leaked[100:110].all() and not result.cautions and not has_hooks(model)
    assert train.dataset.dataset.transform is not None
    result.report("audit.html")
    boundary.report("labels.html")
    images, labels = held_out.dataset.images, held_out.dataset.labels
    is_correct = (model(images).argmax(1) == labels).float()
    assert f"it is <b>{is_correct[~result.test.leaked].mean():.1%}</b>" in Path("audit.html").read_text()
    assert all(item in Path("labels.html").read_text() for item in ("Given <b>digit ", "validation labels have issues"))
    small_loader = DataLoader(Subset(train.dataset, range(50)), 50)
    assert "does not augment" in audit(model, small_loader, show_progress=False).cautions[-1]


def test_audit_accepts_a_datamodule_and_an_ensemble():
    ensemble, data = Ensemble(make_mlp, 2), BlobsDataModule()
    result = audit(ensemble, data, show_progress=False)
    assert [len(table) for table in (result.train, result.val, result.test)] == [203, 101, 97]
    inputs, labels = data.test.dataset.tensors
    result.report("audit.html")
    accuracy = (ensemble(inputs).argmax(1) == labels).float().mean()
    assert f"test accuracy of the model is <b>{accuracy:.1%}" in Path("audit.html").read_text()


def test_val_loader_overrides_the_datamodule():
    data = BlobsDataModule()
    assert len(audit(make_mlp(), data, val_loader=make_loaders()[2], show_progress=False).val) == 97


class FakeTokenizer:
    def batch_decode(self, tokens, skip_special_tokens):
        return [" ".join(f"word{token}" for token in row) for row in tokens.tolist()]


class TicketData(L.LightningDataModule):
    class_names = ("billing", "returns", "praise")

    def __init__(self, keeps_text):
        super().__init__()
        _, labels, true_labels = make_noisy_blobs()
        tokens = 5 * true_labels[:, None] + torch.randint(5, (300, 4))
        self.tokenizer = FakeTokenizer()
        self.rows = [{"input_ids": row, "label": label} for row, label in zip(tokens, labels, strict=True)]
        for number, row in enumerate(self.rows if keeps_text else ()):
            row["text"] = f"<i>ticket {number}"

    def train_dataloader(self):
        return DataLoader(self.rows, 20)


class TextClassifier(Net):
    def compute_logits_and_labels(self, batch):
        return self(batch["input_ids"]), batch["label"]


@pytest.mark.parametrize(("keeps_text", "expected"), [(True, "&lt;i&gt;ticket 7<"), (False, "<td>word")])
def test_suspects_show_their_text_and_class_names(keeps_text, expected):
    boundary = BoundarySetCallback()
    make_trainer(boundary, max_epochs=5).fit(
        TextClassifier(nn.Sequential(nn.EmbeddingBag(15, 8), nn.Linear(8, 3)), 0.05), TicketData(keeps_text)
    )
    boundary.report("labels.html")
    assert expected in Path("labels.html").read_text() and "<b>billing</b>" in Path("labels.html").read_text()


def test_state_dict_restores_val_samples():
    boundary, loaded, (inputs, labels) = BoundarySetCallback(), BoundarySetCallback(), make_blobs(200, seed=1)
    labels[:10] = (labels[:10] + 1) % 3
    trainer = make_trainer(boundary, max_epochs=8)
    trainer.fit(Net(), make_loader(*make_noisy_blobs()[:2]), make_loader(inputs, labels))
    loaded.load_state_dict(boundary.state_dict())
    assert loaded.val_samples.suspect.nonzero()[:, 0].tolist() == list(range(10))


@pytest.mark.parametrize("seed", range(3))
def test_random_features_give_no_suspects(seed):
    torch.manual_seed(seed)
    result = audit_features((torch.randn(150, 384), torch.randint(3, (150,))))
    assert not result.train.suspect.any() and "too weak" in result.cautions[0]


def test_duplicate_cluster_larger_than_the_neighborhood_is_one_group():
    features, labels = torch.randn(400, 12), torch.arange(400) % 2
    features[:40] = features[0] + 0.03 * torch.randn(40, 12)
    result = audit_features((features[10:], labels[10:]), test=(features[:10], labels[:10]))
    assert result.test.leaked.all() and (result.train.duplicate_group == 0).nonzero()[:, 0].tolist() == list(range(30))


def test_wrong_labels_do_not_make_outliers_of_a_rare_class():
    true_labels = torch.cat([torch.arange(900) % 2, torch.full((15,), 2)])
    features = torch.randn(915, 16) * (1 + (true_labels == 2))[:, None] + 12 * torch.eye(16)[true_labels]
    labels = true_labels.index_fill(0, torch.arange(24), 2)
    assert audit_features((features, labels)).train.outlier[true_labels == 2].sum() <= 1


def test_mixed_label_types_and_bare_datasets_raise():
    features, numbers = torch.randn(40, 4), torch.arange(40) % 2
    with pytest.raises(ValueError, match="both names or both numbers"):
        audit_features((features, ["cat", "dog"] * 20), test=(features, numbers))
    with pytest.raises(ValueError, match="Put it in a DataLoader"):
        audit(make_mlp(), make_loaders()[0].dataset)
