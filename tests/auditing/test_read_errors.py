"""An error while features are read never produces results from fewer layers or splits."""

from unittest import mock

import pytest

from lightning_ensemble import BoundarySetCallback, audit
from lightning_ensemble.utilities.errors import LightningEnsembleWarning
from tests.helpers import Net, make_loaders, make_trainer


@pytest.mark.parametrize("function_name", ["find_layers", "extract_features"])
def test_a_read_error_gives_no_results(function_name):
    model, boundary, (train_loader, val_loader, _) = Net(), BoundarySetCallback(), make_loaders()
    with mock.patch(f"lightning_ensemble.auditing.splits.{function_name}", side_effect=OSError("injected")):
        with pytest.warns(LightningEnsembleWarning, match="injected"):
            make_trainer(boundary, max_epochs=1).fit(model, train_loader, val_loader)
        with pytest.raises(OSError, match="injected"):
            audit(model, train_loader, show_progress=False)
    with pytest.raises(RuntimeError, match="injected"):
        _ = boundary.samples
