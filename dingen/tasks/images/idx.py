"""The IDX files of MNIST and its relatives."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from dingen.errors import UserError

_OF_IMAGES = re.compile(r"images[-._]idx([34])[-._]ubyte(\.gz)?$", re.IGNORECASE)
_OF_LABELS = r"labels[-._]idx1[-._]ubyte(\.gz)?$"
_UNSIGNED_BYTES = b"\0\0\x08"


def image_files(path: Path) -> list[Path]:
    """Return the IDX files of images that `path` is or holds. One that is there unpacked too counts once."""
    files = sorted(path.iterdir(), reverse=True) if path.is_dir() else [path]
    found = {
        _OF_IMAGES.sub("", file.name): file
        for file in files
        if _OF_IMAGES.search(file.name) and file.is_file() and not file.name.startswith(".")
    }
    return sorted(found.values())


def read_labelled(file: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """Return a file's images [N, C, H, W], and their labels [N] if a file of those lies beside it."""
    pixels = _read(file)
    pixels = pixels[..., None] if pixels.ndim == 3 else pixels
    if pixels.ndim != 4:
        raise UserError(f"{file} holds an array of shape {pixels.shape}, and no images. Replace it.")
    pattern = re.compile(re.escape(_OF_IMAGES.sub("", file.name)) + _OF_LABELS, re.IGNORECASE)
    beside = next((other for other in sorted(file.parent.iterdir()) if pattern.match(other.name)), None)
    labels = None if beside is None else _read(beside)
    if labels is not None and labels.shape != pixels.shape[:1]:
        raise UserError(
            f"{file} has {len(pixels)} images, but {beside} has {labels.size} labels. Replace one."
        )
    return pixels.transpose(0, 3, 1, 2), labels


def _read(path: Path) -> np.ndarray:
    try:
        raw = path.read_bytes()
        # Browsers unpack a download and may leave its name as it was.
        raw = gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
        if len(raw) < 4 or not raw.startswith(_UNSIGNED_BYTES):
            raise ValueError("it is no IDX file of bytes")
        shape, start = struct.unpack_from(f">{raw[3]}I", raw, 4), 4 + 4 * raw[3]
        if len(raw) - start != math.prod(shape):
            raise ValueError(f"it has {len(raw) - start} values for the shape {shape}")
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {error}. Download it again.") from error
    return np.frombuffer(raw, np.uint8, offset=start).reshape(shape)
