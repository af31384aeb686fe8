import pytest
import torch

from lightning_ensemble.functional.levenberg_marquardt import run_levenberg_marquardt_step


def compute_residuals(weights, inputs, target):
    first = weights[:9].view(3, 3)
    return (torch.tanh(inputs @ first[:, :2].T + first[:, 2]) @ weights[9:12] + weights[12]).sigmoid() - target


@pytest.mark.parametrize("penalty", [0.0, 0.1])
def test_each_member_matches_a_reference_implementation_with_separate_damping(penalty):
    inputs = torch.randn(60, 2, dtype=torch.float64)
    target, counts = (inputs.norm(dim=1) > 1).double(), torch.randint(3, (5, 60))
    weights, damping = torch.randn(5, 13, dtype=torch.float64), torch.full((5,), 1e-3, dtype=torch.float64)
    expected, expected_damping = weights.clone(), damping.tolist()
    history = set()
    for iteration in range(4):
        run_levenberg_marquardt_step(weights, damping, inputs, target, counts, penalty)
        history |= {(iteration, round(value)) for value in damping.log10().tolist()}
        for member in range(5):
            rows = torch.repeat_interleave(counts[member])

            def compute_errors(member_weights, rows=rows):
                return torch.cat(
                    [compute_residuals(member_weights, inputs[rows], target[rows]), penalty**0.5 * member_weights]
                )

            member_weights = expected[member]
            jacobian = torch.func.jacfwd(compute_errors)(member_weights)
            for _ in range(4):
                trial = member_weights - torch.linalg.solve(
                    jacobian.T @ jacobian + expected_damping[member] * torch.eye(13),
                    jacobian.T @ compute_errors(member_weights),
                )
                is_better = compute_errors(trial).norm() < compute_errors(member_weights).norm()
                expected_damping[member] *= 0.1 if is_better else 10
                if is_better:
                    expected[member] = trial
                    break
    assert torch.allclose(weights, expected, atol=1e-4)
    assert damping.tolist() == pytest.approx(expected_damping, rel=1e-4)
    assert len(history) > 4
