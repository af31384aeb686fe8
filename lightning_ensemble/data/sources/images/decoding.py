"""Decoding of image files to square uint8 tensors, and their storage."""

import statistics
import struct
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_ensemble.data.sources.summary import format_path
from lightning_ensemble.serialization.schemas import define_schema, serialize
from lightning_ensemble.utilities.errors import UnsupportedSetupError, import_optional

if TYPE_CHECKING:
    from PIL.Image import Image

# torchvision's networks shrink an image 32 times, and are pretrained at 224.
_SIZE_RANGE = (32, 224)
# Enough to amortize the cost of submitting a task to a thread.
_FILES_PER_TASK = 64
_HIGH_DEPTH_SUFFIXES = (".png", ".tif", ".tiff", ".pgm", ".pnm", ".jp2")
# Common full-scale values: of floats from 0 to 1, and of sensors with 8 to 16 bits.
_FULL_SCALES = (1, 255, 1023, 4095, 16383, 65535)
# JPEG decoding is much faster with downscaling. Down to this size, the later resize hides the difference.
_MIN_DRAFT_SIZE, _DRAFT_FACTOR = 512, 4
# A drawing with a mean brightness above this, out of 255, is barely visible on white.
_MAX_BRIGHTNESS_ON_WHITE = 200
# 64 MiB, which is about 450 images at 224 pixels.
_MAX_BYTES_IN_MEMORY = 2**26
_EXIF_ORIENTATION_TAG = 0x0112
# The member of `PIL.Image.Transpose` that undoes each orientation.
_TRANSPOSITIONS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, struct.error)


def scale_pixels(stored: Any) -> Any:
    """Scale uint8 images to the range 0 to 1. Return any other batch as is."""
    return stored / 255 if isinstance(stored, Tensor) and stored.dtype == torch.uint8 else stored


@contextmanager
def _open_image(path: Path) -> Iterator["Image"]:
    pillow = import_optional("PIL.Image", "recipes")
    try:
        try:
            image = pillow.open(path)
        except pillow.UnidentifiedImageError:
            # Phones save HEIC, also with other file extensions.
            import_optional("pillow_heif", "recipes").register_heif_opener()
            image = pillow.open(path)
        with image:
            yield image
    except (*_DECODING_ERRORS, pillow.DecompressionBombError) as error:
        raise UnsupportedSetupError(f"The image {format_path(path)} cannot be read: {error}") from error


def _apply_orientation(image: "Image") -> "Image":
    """Rotate `image` upright. `ImageOps.exif_transpose` also rewrites the other tags, and fails on a mistyped one."""
    # Loading a TIFF applies and removes its orientation.
    image.load()
    method = None
    # An EXIF block without a valid header has no orientation. Pillow ignores it in a JPEG, and raises in other formats.
    with suppress(SyntaxError):
        method = _TRANSPOSITIONS.get(image.getexif().get(_EXIF_ORIENTATION_TAG, 1))
    return image if method is None else image.transpose(import_optional("PIL.Image", "recipes").Transpose[method])


def _get_high_depth_kind(image: "Image") -> str | None:
    return "float" if image.mode == "F" else "integer" if image.mode.startswith("I") else None


def _compute_range(pixels: NDArray[np.number]) -> tuple[float, float]:
    """Return the pixel values that map to black and white."""
    finite = pixels[np.isfinite(pixels)]
    darkest, brightest = float(finite.min(initial=0)), float(finite.max(initial=0))
    full_scale = next((scale for scale in _FULL_SCALES if brightest <= scale), brightest)
    return darkest, brightest if darkest < 0 else full_scale


@define_schema("shape", "draft_size", "ranges", "has_dark_background")
@dataclass
class Decoder:
    """Converts image files to model inputs. It is saved with the model.

    Attributes:
        shape: Channels, height and width.
        draft_size: A JPEG is halved by its decoder while both sides stay at least this long.
        ranges: For "integer" and "float" images of more than 8 bits, the values that map to black and white. All
            images share one range, which preserves their relative brightness.
        has_dark_background: Whether a light image with transparency is composited on black. Others use white.
    """

    shape: list[int]
    draft_size: int
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    has_dark_background: bool = True

    @classmethod
    def from_shape(cls, shape: Sequence[int]) -> Self:
        return cls(list(shape), max(_MIN_DRAFT_SIZE, _DRAFT_FACTOR * shape[-1]))

    @classmethod
    def from_files(cls, paths: Sequence[Path], size: int | None = None) -> Self:
        if size is None:
            sizes = []
            for path in paths[:: -(-len(paths) // 50)]:
                with _open_image(path) as image:
                    # A square of the shorter side would lose detail along the longer one.
                    sizes.append(max(image.size))
            size = int(min(max(statistics.median(sizes), _SIZE_RANGE[0]), _SIZE_RANGE[1]))
        decoder = cls.from_shape([3, size, size])
        high_depth_candidates = [path for path in paths if path.suffix.lower() in _HIGH_DEPTH_SUFFIXES]
        for path in high_depth_candidates:
            with _open_image(path) as image:
                if kind := _get_high_depth_kind(image):
                    pixels = np.asarray(image).ravel()
                    decoder.ranges[kind] = _compute_range(np.append(pixels, decoder.ranges.get(kind, ())))
        return decoder

    def state_dict(self) -> dict[str, Any]:
        return {"kind": "images", **serialize(self)}

    def _convert_to_8_bit(self, image: "Image", kind: str) -> "Image":
        pixels = np.nan_to_num(np.asarray(image, np.float64))
        black, white = self.ranges.get(kind) or _compute_range(pixels)
        # 256 bins of equal width, where an integer value spans one unit of the range.
        span = white - black + (white - black >= 255) or 1
        steps = ((pixels - black) * 256 / span).clip(0, 255).astype(np.uint8)
        return import_optional("PIL.Image", "recipes").fromarray(steps)

    def _remove_alpha(self, image: "Image") -> "Image":
        pillow = import_optional("PIL.Image", "recipes")
        image = image.convert("RGBA")
        opacity = np.asarray(image.getchannel("A"), np.float32)
        is_light = (np.asarray(image.convert("L")) * opacity).sum() > _MAX_BRIGHTNESS_ON_WHITE * opacity.sum()
        background = "black" if is_light and self.has_dark_background else "white"
        return pillow.alpha_composite(pillow.new("RGBA", image.size, background), image)

    def _decode_file(self, path: Path) -> NDArray[np.uint8]:
        channels, _, size = self.shape
        with _open_image(path) as image:
            image.draft(None, (self.draft_size, self.draft_size))
            image = _apply_orientation(image)
            if kind := _get_high_depth_kind(image):
                image = self._convert_to_8_bit(image, kind)
            if image.has_transparency_data:
                image = self._remove_alpha(image)
            image = image.convert("RGB" if channels == 3 else "L")
            resized = image.resize((size, size), import_optional("PIL.Image", "recipes").Resampling.BILINEAR)
            return np.atleast_3d(np.asarray(resized))

    def _decode_batch(self, paths: Sequence[Path]) -> Tensor:
        return torch.from_numpy(np.stack([self._decode_file(path) for path in paths])).permute(0, 3, 1, 2)

    def iterate_batches(self, paths: Sequence[Path]) -> Iterator[Tensor]:
        """Yield `(batch, channels, size, size)` uint8 tensors in order, with only a few in memory at a time."""
        tasks = [paths[start : start + _FILES_PER_TASK] for start in range(0, len(paths), _FILES_PER_TASK)]
        # Python overhead dominates for small images, so more threads only contend for the GIL.
        threads = torch.get_num_threads() if self.shape[-1] > 64 else 1
        with ThreadPoolExecutor(threads) as pool:
            for start in range(0, len(tasks), threads):
                yield from pool.map(self._decode_batch, tasks[start : start + threads])

    def describe_steps(self) -> dict[str, Any]:
        """Return the preprocessing steps for an exported model, and code that applies them to an 8-bit image."""
        channels, _, size = self.shape
        mode = "RGB" if channels == 3 else "L"
        background = "white"
        if self.has_dark_background:
            background += f", or on black if its mean gray, weighted by opacity, is above {_MAX_BRIGHTNESS_ON_WHITE}"
        steps = [
            f"Have the JPEG decoder halve the image while both sides stay at least {self.draft_size} pixels.",
            "Turn the image upright by its EXIF orientation.",
            *(
                f"Map {kind} pixels of more than 8 bits from {low:g} to {high:g} onto 0 to 255."
                for kind, (low, high) in self.ranges.items()
            ),
            f"Map any other such pixels onto 0 to 255, with white as the first of {_FULL_SCALES} that holds them.",
            f"Put an image with transparency on {background}.",
            f"Convert it to {'RGB' if channels == 3 else 'gray'}.",
            f"Resize all of it to {size} x {size}, with no crop or padding, by Pillow's antialiased bilinear filter.",
            "Divide by 255, put the channels first, and stack the images. Subtract no mean.",
        ]
        code = [
            "import numpy",
            "from PIL import Image, ImageOps",
            "image = Image.open(path)",
            f"image.draft(None, ({self.draft_size}, {self.draft_size}))",
            "image = ImageOps.exif_transpose(image)",
            "if image.has_transparency_data:",
            "    image = Image.alpha_composite(Image.new('RGBA', image.size, 'white'), image.convert('RGBA'))",
            f"image = image.convert({mode!r})",
            f"image = image.resize(({size}, {size}), Image.Resampling.BILINEAR)",
            "inputs = numpy.atleast_3d(image).transpose(2, 0, 1)[None].astype('float32') / 255",
        ]
        return {"shape": self.shape, "values": "From 0 to 1.", "steps": steps, "python": code}


class ImageStore:
    """Stores uint8 images of one `(channels, height, width)` in memory, or in a temporary file if they are large.

    The file is read and not memory-mapped, so only the requested batch counts toward the process's memory.
    """

    def __init__(self, image_shape: Sequence[int]) -> None:
        self.shape = torch.Size([0, *image_shape])
        self._file = tempfile.SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY)  # noqa: SIM115

    def append(self, images: Tensor) -> None:
        """Append `(batch, channels, height, width)` uint8 `images`. All writes must precede the first read."""
        self._file.write(images.contiguous().numpy().data)
        self.shape = torch.Size([self.shape[0] + len(images), *self.shape[1:]])

    def __getitem__(self, rows: Tensor) -> Tensor:
        size = self.shape[1:].numel()
        content = bytearray()
        for row in rows.tolist():
            self._file.seek(row * size)
            content += self._file.read(size)
        return torch.frombuffer(content, dtype=torch.uint8).view(-1, *self.shape[1:])
