"""Reading text as people save it, and writing so that a crash leaves nothing half done."""

import hashlib
import io
import json
import logging
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import chardet

from dingen.errors import UserError, cause_of

if TYPE_CHECKING:
    import numpy

PARTIAL_PREFIX = ".partial-"
_UNICODE = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
# With a second single-byte code page, Western words are often taken for Cyrillic ones.
_CODE_PAGES = ["cp1252", "gb18030", "cp932", "cp949"]

_log = logging.getLogger(__name__)


def read_text(path: Path) -> str:
    """Decode a file in any common encoding, with any line ends."""
    try:
        return as_text(path.read_bytes(), path)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {cause_of(error)}. Check the path.") from error


def checksum(path: Path) -> str:
    """Return the SHA-256 of a file's bytes, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def encoding_of(raw: bytes | bytearray) -> str | None:
    """Return the encoding of these bytes, or None if they are not text."""
    return chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=_UNICODE + _CODE_PAGES)["encoding"]


def as_text(raw: bytes | bytearray, path: Path) -> str:
    """Decode the bytes of the file at `path`, or raise UserError."""
    try:
        text = io.TextIOWrapper(io.BytesIO(raw), encoding := encoding_of(raw) or "utf-8").read()
    except UnicodeError as error:
        raise UserError(f"{path} is not a text file. Save it as UTF-8.") from error
    if "\0" in text:
        # A crash can leave a block of zeros, which would join the rows on either side of it.
        raise UserError(f"{path} holds zero bytes, so it is damaged or not a text file. Save it again.")
    if encoding.lower() not in _UNICODE:
        _log.warning("%s is read as %s. If its letters come out wrong, save it as UTF-8.", path, encoding)
    return text


def read_manifest(path: Path, kind: str, newest_version: int) -> dict[str, Any]:
    """Read the JSON that describes a stored dataset or checkpoint.

    Raises ValueError when it is damaged, and UserError when a later dingen wrote it.
    """
    try:
        manifest = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"{path.name} is missing or is not JSON") from error
    if not isinstance(manifest, dict) or not isinstance(manifest.get("format_version"), int):
        raise ValueError(f"{path.name} has no format_version")
    if manifest["format_version"] > newest_version:
        raise UserError(
            f"{path.parent} is a {kind} of format version {manifest['format_version']}, and this dingen "
            f"reads up to version {newest_version}. Upgrade dingen."
        )
    return manifest


def write_rows(path: Path, count: int, pieces: Iterable["numpy.ndarray"]) -> None:
    """Write an .npy file of `count` rows, which come a few at a time."""
    import numpy as np

    # A full disk fails a write with an error, where it would kill a process that wrote to a map.
    with path.open("wb") as file:
        for rows in map(np.ascontiguousarray, pieces):
            if not file.tell():
                header = np.lib.format.header_data_from_array_1_0(rows)
                np.lib.format.write_array_header_1_0(file, header | {"shape": (count, *rows.shape[1:])})
            file.write(rows.tobytes())


def write_text(path: Path, text: str) -> None:
    """Replace `path` in one step, so that a reader sees the old text or the new."""
    with new_file(path) as partial:
        partial.write_text(text, encoding="utf-8")


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yield a temporary name to write to, then sync that file and rename it to `path`."""
    partial = _partial_beside(path)
    try:
        yield partial
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def to_json(content: Any, indent: int | None = None) -> str:
    """Return JSON text. NumPy's and torch's numbers, which plugins tend to return, count as plain ones."""
    return json.dumps(content, indent=indent, ensure_ascii=False, default=_plain_number)


def _plain_number(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"A {type(value).__name__} cannot be stored as JSON")
    return value.tolist()


def write_json(path: Path, content: Any) -> None:
    """Replace `path` in one step with `content` as indented JSON."""
    write_text(path, to_json(content, indent=2) + "\n")


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a temporary folder, then sync it and rename it to `path`, which must be absent or empty."""
    partial = _partial_beside(path)
    partial.mkdir(parents=True)
    try:
        yield partial
        for file in partial.rglob("*"):
            sync(file)
        sync(partial)
        if path.is_dir():
            path.rmdir()
        partial.rename(path)
        sync(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _partial_beside(path: Path) -> Path:
    return path.with_name(PARTIAL_PREFIX + uuid.uuid4().hex)


def sync(path: Path) -> None:
    """Wait until a file or a folder is on the disk."""
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder.
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
