"""Results that are computed once and kept, under a name that changes with all that they depend on."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from filelock import FileLock
from safetensors import SafetensorError

from dingen.errors import UserError, cause_of
from dingen.utils.files import cache_folder, new_file, to_json
from dingen.utils.progress import progress_bar

Value = TypeVar("Value")

_LEAST_PIECES_FOR_A_BAR = 20

_log = logging.getLogger(__name__)


def digest_of(*facts: Any) -> str:
    """Return a checksum of arrays and JSON values."""
    digest = hashlib.sha256()
    for fact in facts:
        if isinstance(fact, np.ndarray):
            digest.update(f"{fact.dtype}{fact.shape}".encode())
            digest.update(np.ascontiguousarray(fact).data)
        else:
            digest.update(to_json(fact).encode(errors="surrogatepass"))
    return digest.hexdigest()


def cached(
    kind: str, key: Sequence[Any], write: Callable[[Path], None], read: Callable[[Path], Value]
) -> Value:
    """Read the file for `key`, after writing it if it is absent or damaged. Other processes wait for that."""
    path = cache_folder() / kind / digest_of(version("dingen"), *key)[:32]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if path.exists():
                try:
                    return read(path)
                except (ValueError, EOFError, SafetensorError):
                    _log.warning("The cached %s are damaged, and are computed again.", kind)
            with new_file(path) as partial:
                write(partial)
            return read(path)
    except OSError as error:
        raise UserError(
            f"Cannot cache the {kind} in {path.parent}: {cause_of(error)}. Set DINGEN_CACHE to a writable "
            "folder with room."
        ) from error


def cached_rows(
    kind: str, key: Sequence[Any], count: int, compute: Callable[[slice], np.ndarray], step: int = 256
) -> np.ndarray:
    """Return a memory-mapped array of `count` rows, which `compute` gives a few at a time."""

    def write(path: Path) -> None:
        starts = range(0, count, step)
        bar = progress_bar(f"Caching {kind}", count) if len(starts) >= _LEAST_PIECES_FOR_A_BAR else None
        try:
            # A full disk fails a write with an error, where it would kill a process that wrote to a map.
            with path.open("wb") as file:
                for start in starts:
                    rows = np.ascontiguousarray(compute(slice(start, min(start + step, count))))
                    if not start:
                        header = np.lib.format.header_data_from_array_1_0(rows)
                        np.lib.format.write_array_header_1_0(
                            file, header | {"shape": (count, *rows.shape[1:])}
                        )
                    file.write(rows.tobytes())
                    if bar is not None:
                        bar.update(len(rows))
        finally:
            if bar is not None:
                bar.close()

    return cached(kind, key, write, lambda path: np.load(path, mmap_mode="r"))
