"""Images are decoded upright, whatever their other EXIF tags contain."""

import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from lightning_ensemble.data.sources.images.decoding import Decoder

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 8, 3)).astype("uint8")


def decode_image(path):
    return next(Decoder.from_shape([3, 8, 8]).iterate_batches([Path(path)]))[0].permute(1, 2, 0).numpy()


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_every_orientation_matches_pillow(suffix):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        Image.fromarray(PIXELS).save(f"photo.{suffix}", exif=exif)
        with Image.open(f"photo.{suffix}") as image:
            np.testing.assert_array_equal(decode_image(f"photo.{suffix}"), ImageOps.exif_transpose(image))


@pytest.mark.parametrize("tag", [0x011A, 0x0128], ids=["XResolution", "ResolutionUnit"])
def test_a_mistyped_tag_does_not_affect_the_orientation(tag):
    orientation_entry, text_entry = struct.pack("<HHII", 0x0112, 3, 1, 6), struct.pack("<HHI4s", tag, 2, 4, b"abc")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation_entry + text_entry + bytes(4)
    Image.fromarray(PIXELS).save("photo.jpg", exif=exif)
    with Image.open("photo.jpg") as image:
        np.testing.assert_array_equal(decode_image("photo.jpg"), np.rot90(np.asarray(image), -1))


@pytest.mark.parametrize("suffix", ["png", "webp"])
def test_an_exif_block_without_a_header_is_ignored(suffix):
    Image.fromarray(PIXELS).save(f"photo.{suffix}", exif=b"Exif\0\0" + b"\xff" * 40, lossless=True)
    np.testing.assert_array_equal(decode_image(f"photo.{suffix}"), PIXELS)
