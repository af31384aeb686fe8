"""Checks that the fake accelerator enforces CUDA's restrictions. Like the scenarios, they run in `job.py`."""

import pytest
import torch
import torch.nn.functional as F


def assert_violations(message, operations):
    from tests.devices.fake_accelerator import violations

    for operation in operations:
        with pytest.raises(RuntimeError, match=message):
            operation()
        assert message in violations.pop()


def the_fake_accelerator_refuses_mixed_devices(config):
    host = torch.arange(3)
    on_device = host.to(config.device)
    mixed_device_operations = [
        lambda: on_device + host,
        lambda: torch.cat([host, on_device]),
        lambda: host[on_device],
        lambda: on_device.index_select(0, host),
        lambda: torch.tensor(0).add_(on_device.sum()),
    ]
    assert_violations("same device", mixed_device_operations)
    assert_violations("a generator on", [lambda: torch.randn(3, device=config.device, generator=torch.Generator())])
    with pytest.raises((RuntimeError, TypeError)):
        on_device.numpy()
    # CUDA allows these.
    assert (on_device[host] * torch.tensor(2)).tolist() == [0, 2, 4]
    assert torch.zeros(3).copy_(on_device).tolist() == [0, 1, 2]


def the_fake_accelerator_refuses_what_is_not_deterministic(config):
    labels, logits = torch.tensor([[0, 1, 1]], device=config.device), torch.zeros(1, 2, 3, device=config.device)
    operations = [
        lambda: labels[0].bincount(logits[0, 0]),
        lambda: F.cross_entropy(logits, labels),
        lambda: logits.median(2),
        lambda: F.adaptive_avg_pool2d(logits.clone().requires_grad_(), 2).sum().backward(),
    ]
    torch.use_deterministic_algorithms(True)
    assert_violations("deterministic implementation", operations)
    with torch.inference_mode():
        assert_violations("deterministic implementation", operations[:3])
    assert labels[0].bincount().tolist() == [1, 2]
    assert F.cross_entropy(logits, labels, reduction="none").shape == (1, 3)
    torch.use_deterministic_algorithms(False)
    assert operations[0]().tolist() == [0, 0]


def the_fake_accelerator_has_its_own_generator(config):
    generator = torch.get_device_module(config.device)
    torch.manual_seed(1)
    cpu_state, state = torch.get_rng_state(), generator.get_rng_state()
    first, second = (torch.rand(4, device=config.device).tolist() for _ in range(2))
    assert first != second and torch.equal(torch.get_rng_state(), cpu_state)
    assert torch.rand(4).tolist() != first
    generator.set_rng_state(state)
    assert torch.rand(4, device=config.device).tolist() == first
    torch.manual_seed(1)
    assert torch.rand(4, device=config.device).tolist() == first


CHECKS = [
    the_fake_accelerator_refuses_mixed_devices,
    the_fake_accelerator_refuses_what_is_not_deterministic,
    the_fake_accelerator_has_its_own_generator,
]
