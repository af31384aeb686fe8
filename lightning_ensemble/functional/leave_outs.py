"""Selection of the samples that each member excludes from training in the next round."""

import torch
from torch import Tensor


def draw_random_leave_outs(
    confidence: Tensor, thresholds: Tensor, fraction: float, generator: torch.Generator
) -> Tensor:
    """Return a `(samples, members)` mask of the samples that each member leaves out.

    A member's boundary set is the samples whose `confidence` is strictly above its entry in `thresholds`, and it
    leaves out a random `fraction` of them, drawn separately for each member.

    Example:
        >>> confidence = torch.tensor([0.0, 0.7, 0.8, 1.0])
        >>> left_out = draw_random_leave_outs(confidence, torch.full((3,), 0.7), 0.5, torch.Generator())
        >>> left_out.sum(0), left_out[:2].any()
        (tensor([1, 1, 1]), tensor(False))
    """
    left_out = torch.zeros(len(confidence), len(thresholds), dtype=torch.bool)
    for member, threshold in enumerate(thresholds):
        boundary_indices = (confidence > threshold).nonzero()[:, 0]
        selected = torch.randperm(len(boundary_indices), generator=generator)[: round(fraction * len(boundary_indices))]
        left_out[boundary_indices[selected], member] = True
    return left_out
