"""A run keeps near-duplicate images in one split."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from lightning_ensemble.cli.main import main
from tests.models.hub import save_tiny_image_model


@pytest.mark.parametrize("is_frozen", [True, False])
def test_recompressed_and_resized_duplicate_is_in_the_same_split(is_frozen):
    generator = np.random.default_rng(0)
    for index in range(60):
        (directory := Path("photos", "ab"[index % 2])).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(generator.integers(256, size=(4, 4, 3), dtype=np.uint8)).resize((32, 32))
        image.save(directory / f"{index}-original.png")
        if index < 20:
            image.resize((40, 40)).save(directory / f"{index}-copy.jpg", quality=80)
    model = [f"model.name={save_tiny_image_model('tiny')}", f"model.frozen={is_frozen}"]
    main(
        [
            "run",
            "images",
            "data.path=photos",
            *model,
            "trainer.max_epochs=1",
            "filters.enabled=false",
            "boundary.enabled=false",
        ]
    )
    splits = pd.read_csv("runs/images/splits.csv")
    assert splits.groupby(splits["sample"].str.partition("-")[0]).split.nunique().max() == 1
    assert set(splits.split) == {"train", "val", "test"} and 8 < (splits.split == "test").sum() < 28
