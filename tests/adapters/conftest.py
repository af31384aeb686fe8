import sys

import pytest

import lightning_ensemble.callbacks.boundary_set  # noqa: F401


@pytest.fixture(autouse=True, scope="module")
def shorten_default_training():
    """Train the networks that score labels for few steps. These tests check how a model is read, not that training."""
    with pytest.MonkeyPatch.context() as patch:
        for name, module in list(sys.modules.items()):
            if name.startswith("lightning_ensemble.") and "get_default_step_count" in vars(module):
                patch.setattr(module, "get_default_step_count", lambda sample_count: 15)
        yield
