import logging
import multiprocessing
import os

import lightning  # noqa: F401
import pytest
import pytorch_lightning  # noqa: F401
import torch

torch.set_num_threads(1)
# DataLoader workers start from a fork server, and would otherwise each spend seconds on these imports.
multiprocessing.set_forkserver_preload(["lightning", "pytorch_lightning"])
for name in ("lightning.pytorch.utilities.rank_zero", "pytorch_lightning.utilities.rank_zero"):
    logging.getLogger(name).setLevel(logging.ERROR)


@pytest.fixture(autouse=True)
def _isolate_test(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    environment = dict(os.environ)
    yield
    # Lightning's launchers and `seed_everything` set environment variables and do not restore them.
    os.environ.clear()
    os.environ.update(environment)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
