from itertools import combinations

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import entropy
from sklearn.metrics import cohen_kappa_score, log_loss
from torch import nn
from torchmetrics import MetricCollection
from torchmetrics.functional.classification import multiclass_calibration_error

from lightning_ensemble import EnsembleEvaluator


def make_batch(rows=300, members=4, classes=3):
    labels = torch.randint(classes, (rows,))
    noise = torch.randn(rows, members, classes) + torch.randn(rows, 1, classes)
    return (noise + F.one_hot(labels, classes)[:, None]).softmax(2), labels


def compute_reference(probabilities, labels):
    members, classes = probabilities.shape[1:]
    ece = float(multiclass_calibration_error(probabilities.mean(1), labels, classes))
    probabilities, labels = probabilities.double().numpy(), labels.numpy()
    mean, votes = probabilities.mean(1), probabilities.argmax(2)
    is_correct, pairs = votes == labels[:, None], []
    for i, j in combinations(range(members), 2):
        a, b, c, d = (
            np.mean((is_correct[:, i] == first) & (is_correct[:, j] == second)) for first in (1, 0) for second in (1, 0)
        )
        pairs.append(
            {
                "disagreement": b + c,
                "double_fault": d,
                "q_statistic": (a * d - b * c) / (a * d + b * c),
                "kappa": cohen_kappa_score(votes[:, i], votes[:, j]),
                "vote_disagreement": np.mean(votes[:, i] != votes[:, j]),
            }
        )
    return {
        "accuracy": np.mean(mean.argmax(1) == labels),
        "nll": log_loss(labels, mean / mean.sum(1, keepdims=True)),
        "brier": ((mean - np.eye(classes)[labels]) ** 2).sum(1).mean(),
        "ece": ece,
        "member_accuracy": is_correct.mean(),
        "best_member_accuracy": is_correct.mean(0).max(),
        "oracle_accuracy": is_correct.any(1).mean(),
        **{name: np.mean([pair[name] for pair in pairs]) for name in pairs[0]},
        "mutual_information": (entropy(mean, axis=1) - entropy(probabilities, axis=2).mean(1)).mean(),
        **{
            f"accuracy_at_{size}": np.mean(probabilities[:, :size].mean(1).argmax(1) == labels)
            for size in range(1, members + 1)
        },
    }


def compute_floats(evaluator):
    return {name: float(value) for name, value in evaluator.compute().items()}


@pytest.mark.parametrize(("members", "classes"), [(2, 2), (4, 3), (7, 10), (3, 50)])
def test_every_value_matches_its_reference_over_uneven_batches(members, classes):
    probabilities, labels = make_batch(1500, members, classes)
    evaluator = EnsembleEvaluator(members, classes)
    for rows in torch.arange(1500).split([1, 0, 499, 1000]):
        evaluator.update(probabilities[rows], labels[rows])
    assert compute_floats(evaluator) == pytest.approx(compute_reference(probabilities, labels), abs=2e-5)


def test_ignored_rows_are_excluded():
    probabilities, labels = make_batch()
    evaluator = EnsembleEvaluator(4, 3)
    evaluator.update(probabilities, labels.masked_fill(torch.arange(300) >= 200, -100))
    assert compute_floats(evaluator) == pytest.approx(compute_reference(probabilities[:200], labels[:200]), abs=2e-5)


@pytest.mark.parametrize("case", ["perfect", "identical", "always wrong", "one member"])
def test_degenerate_members_give_defined_values(case):
    probabilities, labels = make_batch(members=1)
    probabilities = {"perfect": F.one_hot(labels), "always wrong": F.one_hot((labels + 1) % 3)}.get(
        case, probabilities[:, 0]
    )
    members = 1 if case == "one member" else 3
    values = EnsembleEvaluator(members, 3)(probabilities.float()[:, None].expand(-1, members, -1), labels)
    assert all(value.isfinite() and value.ndim == 0 for value in values.values())
    assert [
        float(values[name]) for name in ("disagreement", "q_statistic", "kappa", "mutual_information")
    ] == pytest.approx([0, 1, 1, 0], abs=1e-6)


def test_state_survives_a_cast_and_a_reset_in_inference_mode():
    probabilities, labels = make_batch()
    parent = nn.ModuleDict({"evaluator": EnsembleEvaluator(4, 3)})
    with torch.inference_mode():
        parent["evaluator"].reset()
    parent["evaluator"].update(probabilities, labels)
    assert compute_floats(parent.to(torch.bfloat16)["evaluator"]) == pytest.approx(
        compute_reference(probabilities, labels), abs=2e-5
    )


def test_a_collection_separates_different_bin_counts():
    collection = MetricCollection({"fine": EnsembleEvaluator(4, 3), "coarse": EnsembleEvaluator(4, 3, num_bins=2)})
    for _ in range(2):
        collection.update(*make_batch())
    assert collection["fine"].compute()["ece"] != collection["coarse"].compute()["ece"]


def test_invalid_input_raises():
    probabilities, labels = make_batch()
    for arguments, message in [
        ((probabilities.log(), labels), "softmax"),
        ((probabilities.mT, labels), "batch, members, classes"),
        ((probabilities, labels + 1), "from 0 to 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            EnsembleEvaluator(4, 3).update(*arguments)


def test_plot_draws_accuracy_by_size():
    evaluator = EnsembleEvaluator(4, 3)
    values = evaluator(*make_batch())
    assert list(evaluator.plot()[1].lines[0].get_ydata()) == [
        float(values[f"accuracy_at_{size}"]) for size in (1, 2, 3, 4)
    ]


@pytest.mark.parametrize("call", ["update", "forward"])
def test_a_collection_separates_different_ignore_indices(call):
    def make_evaluators():
        return {str(index): EnsembleEvaluator(4, 3, ignore_index=index) for index in (-100, 2)}

    collection, separate = MetricCollection(make_evaluators()), make_evaluators()
    probabilities, labels = make_batch()
    # Nothing is ignored in the first batch, after which the collection chooses its groups.
    collection.update(probabilities, labels % 2)
    getattr(collection, call)(probabilities, labels)
    for name, evaluator in separate.items():
        evaluator.update(probabilities.repeat(2, 1, 1), torch.cat([labels % 2, labels]))
        assert float(collection.compute()[f"{name}_nll"]) == pytest.approx(float(evaluator.compute()["nll"]))


@pytest.mark.parametrize(
    ("change", "groups"),
    [({}, 1), ({"ignore_index": 10**9 + 1}, 2), ({"validate_args": False}, 2), ({"num_bins": 5}, 2)],
)
def test_a_collection_merges_only_evaluators_with_equal_settings(change, groups):
    settings = {"num_members": 4, "num_classes": 3, "ignore_index": 10**9}
    collection = MetricCollection({"a": EnsembleEvaluator(**settings), "b": EnsembleEvaluator(**settings | change)})
    collection.update(*make_batch())
    assert len(collection.compute_groups) == groups


def test_a_saved_state_needs_only_the_sums():
    saved, loaded = EnsembleEvaluator(4, 3), EnsembleEvaluator(4, 3)
    saved.persistent(True)
    loaded.persistent(True)
    saved.update(*make_batch())
    loaded.load_state_dict({name: value for name, value in saved.state_dict().items() if name != "settings_digest"})
    torch.testing.assert_close(loaded.metric_state, saved.metric_state)
