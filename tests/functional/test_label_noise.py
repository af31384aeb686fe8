import pytest
import torch

from lightning_ensemble.functional.label_noise import compute_label_log_odds, rerank_scores
from lightning_ensemble.functional.labels import add_label_noise
from lightning_ensemble.functional.out_of_fold import HeldOutLogits, select_trusted_samples
from lightning_ensemble.utilities.seeding import make_generator


@pytest.mark.parametrize(("noise_rate", "to_next"), [(0.0, False), (0.2, False), (0.3, True)])
def test_fitted_noise_model_matches_the_true_posterior(noise_rate, to_next):
    logits, eye = 4 * torch.randn(8000, 4), torch.eye(4)
    labels = add_label_noise(torch.multinomial(logits.softmax(1), 1)[:, 0], 4, noise_rate, make_generator(0), to_next)
    noise = (1 - noise_rate) * eye + noise_rate * (eye.roll(1, 1) if to_next else (1 - eye) / 3)
    posterior = logits.softmax(1) * noise[:, labels].T
    expected = posterior.gather(1, labels[:, None])[:, 0] / posterior.sum(1) < 0.5
    classes = (labels[:, None] + torch.arange(4)) % 4
    odds, alternative, *_ = compute_label_log_odds(
        HeldOutLogits(classes, logits.gather(1, classes) / 2), labels.bincount()
    )
    assert ((odds < 0) == expected).float().mean() > 0.985
    assert (alternative != labels).all()


def test_top_half_of_a_never_predicted_class_is_trusted():
    margins, labels = torch.tensor([0.5, -0.2, 0.4, -0.9, -0.1, -0.3, -0.8]), torch.tensor([0, 0, 0, 1, 1, 1, 1])
    assert select_trusted_samples(margins, labels).tolist() == [True, False, True, False, True, True, False]


def test_reranking_uses_the_support_and_preserves_signs():
    scores = rerank_scores(torch.tensor([-2.0, -1.9, 3.0, 3.1]), torch.tensor([0.999, 0.01, 0.9, 0.001]))
    assert scores.tolist() == pytest.approx([-1.9, -2.0, 3.1, 3.0])
