"""Turning image files, as cameras and editors save them, into arrays of one size."""

import statistics
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import PIL
from PIL import Image, ImageOps

from dingen.errors import UserError, cause_of
from dingen.utils.cache import cached_rows, digest_of
from dingen.utils.files import checksum

SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".pgm", ".ppm")
# Pillow knows further formats, some of which start other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F")
_MOST_PIXELS = 80_000_000
_LARGEST_KEPT_SIDE = 128
_USUAL_SIDE = 64
_ORIENTATION, _QUARTER_TURNS = 0x0112, (5, 6, 7, 8)

Shape = tuple[int, int, int]


def decode_all(files: Sequence[Path], size: int | None, channels: int | None) -> tuple[np.ndarray, str]:
    """Return the files' pixels [N, C, H, W], and a checksum. The cache goes by the files' bytes."""
    with ThreadPoolExecutor() as threads, warnings.catch_warnings():
        # Pillow warns of odd metadata, and of sizes that are refused here anyway.
        warnings.simplefilter("ignore")
        key = digest_of(list(threads.map(_checksum, files)), size, channels, PIL.__version__)

        @cache
        def shape() -> Shape:
            return common_shape(list(threads.map(_own_shape, files)), size, channels)

        def decode(rows: slice) -> np.ndarray:
            return np.stack(list(threads.map(_decoded, files[rows], [shape()] * len(files[rows]))))

        return cached_rows("images", [key], len(files), decode), key


def common_shape(shapes: Sequence[Shape], size: int | None, channels: int | None) -> Shape:
    """Return the shape [C, H, W] that images of these shapes are brought to."""
    channels = channels or max(shape[0] for shape in shapes)
    sizes = {shape[1:] for shape in shapes}
    if size is None and len(sizes) == 1 and max(shapes[0][1:]) <= _LARGEST_KEPT_SIDE:
        return channels, *shapes[0][1:]
    size = size or min(statistics.median_low(min(shape[1:]) for shape in shapes), _USUAL_SIDE)
    return channels, size, size


def fitted(image: Image.Image, shape: Shape) -> np.ndarray:
    """Return the image as bytes [C, H, W]: on white where transparent, scaled, and cut to its middle."""
    channels, height, width = shape
    if image.mode.startswith("I") or image.mode == "F":
        full_scale = 1.0 if image.mode == "F" else 65535.0
        image = Image.fromarray(
            (np.asarray(image) * (255 / full_scale)).round().clip(0, 255).astype(np.uint8)
        )
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


def _checksum(path: Path) -> str:
    try:
        return checksum(path)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {cause_of(error)}. Repair or remove it.") from error


def _own_shape(path: Path) -> Shape:
    with _opened(path) as image:
        width, height = image.size
        # Pillow has already turned a TIFF's size.
        if image.format != "TIFF" and image.getexif().get(_ORIENTATION) in _QUARTER_TURNS:
            width, height = height, width
        return 1 if image.mode in _GREY_MODES else 3, height, width


def _decoded(path: Path, shape: Shape) -> np.ndarray:
    with _opened(path) as image:
        # A JPEG decodes far sooner at a fraction of its size.
        image.draft(None, (2 * max(shape[1:]),) * 2)
        return fitted(ImageOps.exif_transpose(image), shape)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        # Given a name, Pillow maps a plain TIFF into memory, and scrambles one that is to be turned.
        with path.open("rb") as file, Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > _MOST_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise UserError(
            f"The image {path} has over {_MOST_PIXELS // 10**6} million pixels. Scale it down, or remove it."
        ) from error
    except Exception as error:
        cause = "it is in no known format" if isinstance(error, PIL.UnidentifiedImageError) else error
        raise UserError(f"The image {path} is damaged ({cause}). Replace or remove it.") from error
