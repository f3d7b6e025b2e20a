"""Reading text as people save it, and writing so that a crash leaves nothing half done."""

import codecs
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs

from dingen.errors import UserError, cause_of

PARTIAL_PREFIX = ".partial-"
# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UNMARKED = ["cp1252", "gb18030", "cp932", "cp949", "cp1251", "utf_16_le", "utf_16_be", "latin_1"]


def cache_folder() -> Path:
    """Return where generated and downloaded data is kept."""
    return Path(os.environ.get("DINGEN_CACHE") or platformdirs.user_cache_dir("dingen")).expanduser()


def read_text(path: Path) -> str:
    """Decode a file in any common encoding, with any line ends."""
    try:
        return as_text(path.read_bytes(), path)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {cause_of(error)}. Check the path.") from error


def as_text(raw: bytes | bytearray, path: Path) -> str:
    """Decode the bytes of the file at `path`, or raise UserError."""
    if (text := decoded(raw)) is None:
        raise UserError(f"{path} is not a text file. Save it as UTF-8.")
    return text


def decoded(raw: bytes | bytearray) -> str | None:
    """Return the text that these bytes hold, or None if they hold none."""
    marked = [encoding for mark, encoding in _MARKS if raw.startswith(mark)]
    try:
        text = raw.decode(marked[0] if marked else "utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text and not marked:
        from charset_normalizer import from_bytes  # It is slow to import, and most files never get here.

        matches = from_bytes(raw, cp_isolation=_UNMARKED, threshold=1.0)
        # Too few letters tell the single-byte encodings apart, so Windows's Western one wins a tie.
        best = min(matches, key=_rank, default=None)
        text = text if best is None else str(best)
    return None if "\0" in text else text.replace("\r\n", "\n").replace("\r", "\n")


def _rank(match: Any) -> tuple[bool, float, int]:
    order = min(_UNMARKED.index(name) for name in match.could_be_from_charset)
    return "\0" in str(match), round(match.chaos, 1), order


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
