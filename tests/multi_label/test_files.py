import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from lightning_ensemble import UnsupportedSetupError
from lightning_ensemble.cli.main import main
from lightning_ensemble.data.sources import Images, Table
from tests import marks
from tests.cli.helpers import read_metrics
from tests.models.hub import save_tiny_image_model
from tests.multilabel_helpers import make_multilabel_samples

NAMES = ["anger", "fear", "joy", "love", "pride"]
INPUTS, TARGETS = make_multilabel_samples(400, noise=0)
LABEL_LISTS = [[name for name, is_present in zip(NAMES, row, strict=True) if is_present] for row in TARGETS]


def make_table(**labels):
    return pd.DataFrame(INPUTS.double().numpy().round(3), columns=list("uvwxyz")).assign(**labels)


def load_data(data):
    data.setup("fit")
    return data


@pytest.mark.parametrize(
    "join", ["|".join, "; ".join, ", ".join, "\n".join, str, json.dumps, lambda names: ",;"[len(names) % 2].join(names)]
)
def test_delimited_labels_are_detected(join):
    cells = [join([name.upper() if row % 9 == 0 else name for name in names]) for row, names in enumerate(LABEL_LISTS)]
    make_table(labels=cells).to_csv("table.csv", index=False)
    data = load_data(Table("table.csv"))
    assert data.classes == NAMES and torch.equal(data.labels.float(), TARGETS)


def test_columns_and_parquet_lists_give_the_same_split():
    marked_columns = {f"is_{name}": np.where(TARGETS[:, index] == 1, "x", "") for index, name in enumerate(NAMES)}
    make_table(**marked_columns | {"is_joy": TARGETS[:, 2].bool(), "is_fear": 2 * TARGETS[:, 1] - 1}).to_excel(
        "table.xlsx", index=False
    )
    make_table(labels=LABEL_LISTS).to_parquet("table.parquet")
    columns, lists = load_data(Table("table.xlsx", target="is_*")), load_data(Table("table.parquet"))
    assert torch.equal(columns.labels.float(), TARGETS) and torch.equal(lists.labels, columns.labels)
    assert torch.equal(columns.test.rows, lists.test.rows)


def test_binary_column_treats_empty_cells_as_unknown_and_rejects_numbers():
    make_table(a=TARGETS[:, 0].masked_fill(TARGETS[:, 3] == 1, torch.nan), b=TARGETS[:, 1]).to_csv(
        "table.csv", index=False
    )
    assert torch.equal(load_data(Table("table.csv", target=["a", "b"])).labels[:, 0] < 0, TARGETS[:, 3] == 1)
    with pytest.raises(UnsupportedSetupError, match=r"Line 2 .* column 'z'"):
        load_data(Table("table.csv", target=["a", "z"]))


@pytest.mark.parametrize(
    "classes",
    [
        ["Shoes, men", "Shoes, women", "Hats, men", "Hats, women"],
        ["Yes", "Yes, always", "No", "No, never"],
        ["Home|Knives", "Home|Pots|Small", "Garden|Pots|Large", "Garden"],
        ["1", "1,5", "5", "5,1"],
    ],
)
def test_classes_with_a_separator_in_their_name_stay_classes(classes):
    make_table(label=classes * 100).to_csv("table.csv", index=False)
    assert sorted(load_data(Table("table.csv")).classes) == sorted(classes)


def test_multilabel_table_is_audited_corrected_and_predicted():
    noisy_labels = [list(names) for names in LABEL_LISTS]
    row = int(INPUTS.norm(dim=1).masked_fill(TARGETS.sum(1) > 0, 0).argmax())
    noisy_labels[row] = ["pride"]
    make_table(labels=list(map("|".join, noisy_labels))).to_csv("table.csv", index=False)
    main(["audit", "table.csv"])
    audited = pd.read_csv("runs/audit/samples.csv", keep_default_na=False)
    assert audited.score.argmin() == row and audited.tag[row] == "pride" and not audited.tag_is_missing[row]
    audited.loc[row, "label"] = ""
    audited.to_csv("corrected.csv", index=False)
    assert torch.equal(load_data(Table("table.csv", corrections="corrected.csv")).labels.float(), TARGETS)
    main(["run", "table", "data.path=table.csv", "data.corrections=corrected.csv", "trainer.max_epochs=20"])
    assert read_metrics("runs/table")["ensemble/test_average_precision"] > 0.85
    assert "Per-label metrics" in Path("runs/table/report.html").read_text()
    main(["predict", "runs/table", "table.csv", "--output", "out.csv", "--coverage", "0.9", "--risk", "0.2"])
    predicted = pd.read_csv("out.csv", keep_default_na=False)
    assert (predicted.prediction == list(map("|".join, LABEL_LISTS))).mean() > 0.6


@pytest.fixture
def photos():
    """Each image's color channels are its labels."""
    Path("photos/all").mkdir(parents=True)
    generator, colors = np.random.default_rng(0), ["red", "green", "blue"]
    for index, target in enumerate(TARGETS[:90, :3].numpy()):
        pixels = generator.integers(50, size=(16, 16, 3)) + 200 * target
        Image.fromarray(pixels.astype(np.uint8)).save(f"photos/all/IMG_{index}.png")
    joined = [
        "|".join(name for name, is_present in zip(colors, row, strict=True) if is_present) for row in TARGETS[:90, :3]
    ]
    return pd.DataFrame({"file": [f"IMG_{index}.png" for index in range(90)], "colors": joined})


def test_image_table_resolves_paths_and_reads_both_label_formats(photos):
    photos.to_csv("photos/labels.csv")
    multilabel_data = load_data(Images("photos/labels.csv"))
    assert multilabel_data.classes == ["blue", "green", "red"]
    assert torch.equal(multilabel_data.labels.flip(1).float(), TARGETS[:90, :3])
    windows_paths = "C:\\Users\\me\\all\\" + photos.file.str.lower().str.removesuffix(".png")
    pd.DataFrame({"kind": np.where(TARGETS[:90, 0], "red", "other"), "path": windows_paths}).to_excel(
        "one.xlsx", index=False
    )
    multiclass_data = load_data(Images("one.xlsx", folder="photos"))
    assert multiclass_data.classes == ["other", "red"] and multiclass_data.names == multilabel_data.names
    assert torch.equal(multiclass_data.labels.float(), TARGETS[:90, 0])
    photos.loc[3, "file"] = "gone.png"
    photos.to_csv("photos/labels.csv")
    with pytest.raises(UnsupportedSetupError, match=r"Line 5 .* 'gone.png'"):
        load_data(Images("photos/labels.csv"))


@marks.small_validation_set
def test_images_recipe_learns_multilabel_targets(photos):
    photos.to_csv("photos/labels.csv", index=False)
    main(["run", "images", "data.path=photos/labels.csv", f"model.name={save_tiny_image_model('model')}"])
    assert read_metrics("runs/images")["ensemble/test_average_precision"] > 0.9
    photos[["file"]][:5].to_csv("new.csv", index=False)
    main(["predict", "runs/images", "new.csv", "data.folder=photos", "--output", "out.csv"])
    assert [Path(name).name for name in pd.read_csv("out.csv").file] == list(photos.file[:5])
