"""Overlapping classes, duplicates and small classes are not reported as label errors."""

import torch

from lightning_ensemble import audit_features
from lightning_ensemble.functional.feature_space import FeatureSpace
from lightning_ensemble.functional.label_noise import LabelOdds, NeighborSearch, discount_overlap
from lightning_ensemble.functional.labels import add_label_noise
from lightning_ensemble.tasks import Multiclass
from lightning_ensemble.utilities.distributed import SINGLE_PROCESS
from lightning_ensemble.utilities.seeding import make_generator


def make_clusters(row_count, class_count):
    generator, labels = make_generator(0), torch.arange(row_count) % class_count
    return torch.randn(row_count, 12, generator=generator) + 6 * torch.eye(12)[labels], labels


def test_duplicates_do_not_make_overlapping_grades_suspects():
    generator = make_generator(0)
    features = torch.randn(600, 11, generator=generator)
    scores = features[:, :4].sum(1) / 2 + torch.randn(600, generator=generator)
    grades, rows = torch.bucketize(scores, torch.tensor([-2, -0.7, 0.7, 2])), torch.arange(1100) % 600
    result = audit_features((features[rows], grades[rows]))
    assert not result.train.suspect.any() and "too weak" in result.cautions[0]


def test_duplicates_share_a_fold_unless_their_group_is_large():
    features, labels = make_clusters(80, 2)
    groups = torch.cat([torch.arange(40) % 20, torch.full((20,), 20), torch.full((20,), -1)])
    check = Multiclass(2).label_scorer.create_check(labels, groups, SINGLE_PROCESS)
    folds = check.train_networks(FeatureSpace(features, 1.0), check.is_labeled, is_preliminary=True).__self__.folds
    assert torch.equal(folds[:20], folds[20:40]) and len(folds[40:60].unique()) == 4
    assert check.class_sizes.tolist() == [30, 30]


def test_overlap_clears_its_suspects_and_keeps_errors_between_separated_classes():
    features, true_labels = make_clusters(300, 3)
    # Classes 0 and 1 have the same distribution. Rows 2, 5 and 8 of class 2 have the label 0.
    features[true_labels == 1] += 6 * (torch.eye(12)[0] - torch.eye(12)[1])
    labels = true_labels.index_fill(0, torch.tensor([2, 5, 8]), 0)
    features[[2, 5, 8], 2:5] += torch.tensor([[0, 3, 0], [0, -3, 0], [0, 0, 3]])
    indices = torch.arange(300)
    is_flagged = (labels != true_labels) | ((true_labels < 2) & (indices < 100))
    suggested = torch.where(labels != true_labels, true_labels, (1 - true_labels).abs())
    odds = LabelOdds(torch.where(is_flagged, -2.0, 2.0), suggested, False, torch.full((300,), 0.1), 0.8)
    result = discount_overlap(odds, indices, [NeighborSearch(features, labels, indices)], 3)
    assert (result.log_odds < 0).nonzero()[:, 0].tolist() == [2, 5, 8] and result.is_low_signal
    assert result.log_odds[is_flagged].max() < result.log_odds[~is_flagged].min()


def test_heavy_noise_towards_the_next_class_is_not_overlap():
    features, true_labels = make_clusters(1000, 5)
    labels = add_label_noise(true_labels, 5, 0.35, make_generator(1), to_next=True)
    result = audit_features((features, labels))
    assert (result.train.suspect == (labels != true_labels)).float().mean() > 0.85 and not result.cautions


def test_two_sample_class_gives_a_warning_and_no_suspects():
    features, labels = make_clusters(300, 3)
    labels[:2], labels[2:12] = 3, (labels[2:12] + 1) % 3
    result = audit_features((features, labels), classes=["cat", "dog", "bird", "dgo"])
    assert result.train.suspect.nonzero()[:, 0].tolist() == list(range(2, 12))
    assert len(result.cautions) == 1 and "'dgo'" in result.cautions[0]
