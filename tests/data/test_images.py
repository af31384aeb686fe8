import os
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image

from lightning_ensemble.data.sources import Images
from lightning_ensemble.data.sources.images.decoding import Decoder
from lightning_ensemble.data.sources.splits import Part
from lightning_ensemble.serialization.schemas import deserialize
from lightning_ensemble.utilities.errors import UnsupportedSetupError

MODES_AND_SUFFIXES = [("RGB", "jpg"), ("L", "PNG"), ("RGBA", "png"), ("P", "gif"), ("CMYK", "JPEG"), ("I;16", "png")]


def write_images(root, classes=("dark", "light"), count=12):
    for level, name in zip((40, 200), classes, strict=True):
        (root / name).mkdir(parents=True)
        (root / name / "notes.txt").write_text("not an image")
        (root / name / "._0.jpg").write_text("not an image")
        for number in range(count):
            mode, suffix = MODES_AND_SUFFIXES[number % len(MODES_AND_SUFFIXES)]
            size = (30 + number, 40)
            image = (
                Image.new(mode, size, level * 257)
                if mode == "I;16"
                else Image.new("RGB", size, (level,) * 3).convert(mode)
            )
            # One pixel makes each image unique, since duplicates stay in one split.
            image.putpixel((number, number), 0)
            image.save(root / name / f"{number}.{suffix}")


def load_images(path, **settings):
    data = Images(path, **settings)
    data.setup("fit")
    return data


def test_mixed_sizes_and_modes_load_and_other_files_are_skipped(tmp_path):
    write_images(tmp_path)
    data = load_images(tmp_path)
    assert data.classes == ["dark", "light"] and data.train.inputs.shape == (24, 3, 40, 40)
    assert data.inputs[torch.arange(24)].float().mean((1, 2, 3)).tolist() == pytest.approx(
        [40] * 12 + [200] * 12, abs=3
    )


def write_random_images(*directories, count=10, suffix="png"):
    for directory in directories:
        Path("photos", directory).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            pixels = np.random.default_rng([number, *directory.encode()]).integers(0, 255, (8, 8, 3), np.uint8)
            Image.fromarray(pixels).save(f"photos/{directory}/{number}.{suffix}")


def get_splits_by_name(data):
    return dict(zip(data.names, data.parts.tolist(), strict=True))


@pytest.mark.parametrize(
    ("directories", "classes", "test_directory"),
    [
        ("Train/cat Train/dog TEST/Cat TEST/dog", "cat dog", "TEST"),
        ("training_set/cat training_set/dog test_set/cat test_set/dog", "cat dog", "test_set"),
        (
            "seg_train/seg_train/cat seg_train/seg_train/dog seg_test/seg_test/cat seg_pred/seg_pred",
            "cat dog",
            "seg_test",
        ),
        ("data/train/cat data/train/dog data/eval/cat data/eval/dog", "cat dog", "data/eval"),
        (f"train/café train/tea test/{unicodedata.normalize('NFD', 'café')}", "café tea", "test"),
        ("train/cat train/dog test", "cat dog", None),
        ("bus car train/steam train/diesel", "bus car train", None),
        ("A a B", "A a B", None),
    ],
)
def test_directory_layouts_define_classes_and_splits(directories, classes, test_directory):
    write_random_images(*directories.split())
    data = load_images("photos")
    assert data.classes == classes.split()
    for name, split in get_splits_by_name(data).items():
        assert test_directory is None or (split == Part.TEST) == name.startswith(test_directory)


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        ("train test", "no directory per class"),
        ("train/cat train/dog extra/cat", "which split"),
        ("train/a train/b test/c", "'c'"),
    ],
)
def test_invalid_directory_layout_raises(directories, message):
    write_random_images(*directories.split())
    with pytest.raises(UnsupportedSetupError, match=message):
        load_images("photos")


def test_heic_symlinks_and_non_utf8_names_are_handled():
    pillow_heif.register_heif_opener()
    write_random_images("cat/2024", "dog")
    write_random_images("fox", suffix="heic")
    for link, target in (("cat/latest", "2024"), ("cat/up", ".."), ("dog/self", "."), ("all", ".")):
        os.symlink(target, f"photos/{link}")
    os.rename("photos/dog/0.png", b"photos/dog/caf\xe9.png")
    data = load_images("photos")
    assert data.classes == ["cat", "dog", "fox"] and data.labels.bincount().tolist() == [10, 10, 10]
    assert "dog/caf\\xe9.png" in data.names and "not followed: 3" in str(data.summary)


GRADIENT = np.tile(np.linspace(0, 1, 32), (32, 1))


@pytest.mark.parametrize(
    "pixels",
    [
        *(
            (GRADIENT * maximum).astype(dtype)
            for maximum, dtype in ((4095, "uint16"), (65535, "uint16"), (255, "int32"), (1, "float32"))
        ),
        (GRADIENT * 2000 - 1000).astype("float32"),
        np.dstack([GRADIENT * 0 + 255] * 3 + [GRADIENT * 255]).astype("uint8"),
        np.dstack([GRADIENT * 0] * 3 + [255 - GRADIENT * 255]).astype("uint8"),
    ],
    ids=["12 bits", "16 bits", "32 bits", "floats", "signed", "white on transparent", "black on transparent"],
)
def test_high_depth_and_transparent_images_decode_correctly(pixels):
    Image.fromarray(pixels).save(path := Path("gradient.tif"))
    assert np.abs(next(Decoder.from_files([path]).iterate_batches([path]))[0, 0].numpy() - GRADIENT * 255).max() < 2


def test_high_depth_images_share_one_range():
    paths = [Path("bright.tif"), Path("dim.tif")]
    for path, maximum in zip(paths, (4095, 1000), strict=True):
        Image.fromarray((GRADIENT * maximum).astype("uint16")).save(path)
    decoder = deserialize(Decoder, Decoder.from_files(paths).state_dict())
    assert [int(next(decoder.iterate_batches([path])).max()) for path in paths] == [255, 62]


def test_splits_are_stable_under_relabeling_and_new_files():
    write_random_images("cat", "dog", count=100)
    before = get_splits_by_name(load_images("photos"))
    for number in range(9):
        os.rename(f"photos/cat/{number}.png", f"photos/dog/relabeled-{number}.png")
    write_random_images("dog/new")
    after = get_splits_by_name(load_images("photos", image_size=16))
    assert all(
        after.get(name, after.get(name.replace("cat/", "dog/relabeled-"))) == split for name, split in before.items()
    )


def test_duplicates_and_groups_stay_in_one_split():
    write_random_images(*(f"{label}/patient{number}" for number in range(10) for label in ("cat", "dog")), count=3)
    for path in sorted(Path("photos").glob("*/*/*.png")):
        Image.open(path).save(path.with_suffix(".bmp"))
    splits = get_splits_by_name(load_images("photos", group=[]))
    assert all(splits[name[:-3] + "png"] == split for name, split in splits.items())
    for group in (r"patient\d+", None):
        grouped = get_splits_by_name(load_images("photos", group=group))
        assert len({(name.split("/")[1], split) for name, split in grouped.items()}) == 10


def test_one_photo_in_two_formats_stays_in_one_split_and_masks_are_skipped():
    write_random_images("cat/images", "dog/images", "cat/masks", count=30)
    write_random_images("cat/images", "dog/images", count=30, suffix="jpg")
    splits = get_splits_by_name(load_images("photos"))
    assert len(splits) == 120 and all(splits[name[:-3] + "png"] == split for name, split in splits.items())


def test_training_duplicate_of_a_test_image_is_excluded():
    write_random_images("all/cat", "all/dog", "later/cat", "later/dog")
    shutil.copy("photos/later/cat/0.png", "photos/all/cat/copy.png")
    data = load_images("photos/all", test_path="photos/later")
    assert get_splits_by_name(data)["cat/copy.png"] == Part.LEFT_OUT and len(data.test) == 20


def test_an_unreadable_image_is_named(tmp_path):
    write_images(tmp_path)
    (tmp_path / "dark" / "broken.png").write_bytes((tmp_path / "dark" / "1.PNG").read_bytes()[:50])
    with pytest.raises(UnsupportedSetupError, match=r"broken\.png"):
        load_images(tmp_path)


def test_few_numbered_directories_are_groups_or_raise():
    write_random_images(*(f"{label}/patient{number}" for number in range(2) for label in ("cat", "dog")), count=4)
    with pytest.raises(UnsupportedSetupError, match=r"data.group=\[\]"):
        load_images("photos")
    write_random_images(*(f"{label}/patient{number}" for number in range(2, 5) for label in ("cat", "dog")), count=4)
    splits = get_splits_by_name(load_images("photos"))
    assert len({(name.split("/")[1], split) for name, split in splits.items()}) == 5 and len(set(splits.values())) == 3


def test_many_small_named_directories_are_groups():
    write_random_images(*(f"{label}/{label[0]}{name}" for name in "abcdef" for label in ("cat", "dog")), count=4)
    splits = get_splits_by_name(load_images("photos"))
    assert len({(name.split("/")[1], split) for name, split in splits.items()}) == 12


def test_a_patient_in_the_file_name_is_a_group():
    write_random_images("ill", "well", count=40)
    for path in list(Path("photos").glob("*/*.png")):
        path.rename(path.with_stem(f"Patient{int(path.stem) // 2:02}_view{path.stem}"))
    splits = get_splits_by_name(load_images("photos"))
    assert len({(name.split("/")[1].split("_")[0], split) for name, split in splits.items()}) == 20
