"""The recipes' logit sources, against scikit-learn."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import ensemble
from sklearn.covariance import ShrunkCovariance
from sklearn.kernel_ridge import KernelRidge as ReferenceKernelRidge
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from lightning_ensemble.adapters.base import ModelOutput
from lightning_ensemble.filters import closed_form
from lightning_ensemble.filters.trees import BoostedTrees, ExtraTrees
from lightning_ensemble.models.networks import COLUMNS_LAYER, create_column_values
from lightning_ensemble.tasks import Multiclass


@pytest.mark.parametrize(("class_count", "present"), [(2, [0, 1]), (3, [0, 1, 2]), (4, [1, 3]), (5, [0, 2, 4])])
@pytest.mark.parametrize(
    ("source_class", "reference_name", "smoothing"),
    [(BoostedTrees, "HistGradientBoostingClassifier", 0), (ExtraTrees, "ExtraTreesClassifier", 0.02)],
)
def test_trees_match_scikit_learn(monkeypatch, source_class, reference_name, smoothing, class_count, present):
    models, reference_class = [], getattr(ensemble, reference_name)
    fit = reference_class.fit
    monkeypatch.setattr(reference_class, "fit", lambda model, *data: models.append(model) or fit(model, *data))
    generator = np.random.default_rng(class_count)
    inputs = generator.integers(-4, 5, (160, 4)).astype(np.float32)
    labels = np.array(present)[(inputs[:, 0] // 3 + (inputs[:, 1] > 0)).astype(int) % len(present)]
    tensors = source_class.fit_tensors(inputs[:80], labels[:80], class_count, seed=0)

    source = source_class("trees", Multiclass(class_count), tensors)
    output = ModelOutput({COLUMNS_LAYER: torch.from_numpy(inputs)}, torch.zeros(160, class_count), None)
    expected = models[0].predict_proba(inputs) @ np.eye(class_count)[present]
    expected = (expected + smoothing * np.bincount(labels[:80], minlength=class_count) / 80) / (1 + smoothing)
    is_close = np.isclose(source(output).logits[:, 0].softmax(1), expected, atol=2e-3).all(1)
    # A random threshold may fall within the margin below a value.
    assert is_close.mean() > 0.97


def test_column_values_sum_only_the_bins_of_numeric_columns():
    columns = create_column_values([2, 2, 2, 0, 0, 1, 1, 0], numeric_features=5, multi_label=False)
    assert columns(torch.arange(8.0)[None]).tolist() == [[3, 7, 5, 6, 7]]


def test_kernel_ridge_matches_scikit_learn_in_and_out_of_sample():
    directions, targets, new = F.normalize(torch.randn(40, 8)), torch.randn(40, 3), F.normalize(torch.randn(10, 8))
    coefficients, held_out = closed_form._fit_ridge(directions, directions, targets)
    # Between unit vectors, exp(cosine - 1) is exp(-squared distance / 2).
    reference = ReferenceKernelRidge(alpha=0.1, kernel="rbf", gamma=0.5)
    expected = reference.fit(directions.numpy(), targets.numpy()).predict(new.numpy())
    np.testing.assert_allclose(closed_form._compute_kernel(new, directions) @ coefficients, expected, atol=0.02)
    expected = cross_val_predict(reference, directions.numpy(), targets.numpy(), cv=LeaveOneOut())
    np.testing.assert_allclose(held_out, expected, atol=0.02)


def test_discriminant_matches_gaussians_with_a_shrunk_covariance():
    labels = torch.arange(60) % 3
    features = torch.randn(60, 8) @ torch.randn(8, 8) + labels[:, None]
    weight, bias = closed_form._fit_discriminant(features, labels, 3)
    means = torch.stack([features[labels == label].mean(0) for label in range(3)])
    covariance = ShrunkCovariance(shrinkage=10.4 / 70.4, assume_centered=True).fit(features - means[labels])
    distances = torch.tensor(np.stack([covariance.mahalanobis(features - mean) for mean in means], 1)).float()
    torch.testing.assert_close((features @ weight + bias).softmax(1), (-distances / 2).softmax(1), atol=5e-3, rtol=0)
