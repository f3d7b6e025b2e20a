"""Results that are computed once and kept, under a name that changes with all that they depend on."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import platformdirs
from filelock import FileLock
from safetensors import SafetensorError
from tqdm import tqdm

from dingen.errors import UserError, cause_of
from dingen.utils.files import new_file, to_json, write_rows
from dingen.utils.progress import progress_bar

Value = TypeVar("Value")

_LEAST_PIECES_FOR_A_BAR = 20

_log = logging.getLogger(__name__)


def digest_of(*facts: Any) -> str:
    """Return a checksum of arrays, JSON values, and objects that give their own `checksum()`."""
    digest = hashlib.sha256()
    for fact in facts:
        if isinstance(fact, np.ndarray):
            digest.update(f"{fact.dtype}{fact.shape}".encode())
            digest.update(np.ascontiguousarray(fact).data)
        elif hasattr(fact, "checksum"):
            digest.update(fact.checksum().encode())
        else:
            digest.update(to_json(fact).encode(errors="surrogatepass"))
    return digest.hexdigest()


def cached_at(
    path: Path,
    what: str,
    write: Callable[[Path], object],
    read: Callable[[Path], Value | None],
    fix: str = "Set DINGEN_CACHE to a writable folder with room.",
) -> Value:
    """Return what `read` finds at `path`. If that is absent, unfinished (None) or damaged, `write` it first.

    Of several processes that come together, one writes and the others wait for it.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            try:
                if path.exists() and (found := read(path)) is not None:
                    return found
            except (ValueError, EOFError, SafetensorError, UserError):
                _log.warning("The cached copy of the %s in %s is damaged, and is made again.", what, path)
            write(path)
            return cast(Value, read(path))
    except OSError as error:
        raise UserError(f"Cannot cache the {what} in {path.parent}: {cause_of(error)}. {fix}") from error


def cached(
    kind: str, key: Sequence[Any], write: Callable[[Path], None], read: Callable[[Path], Value]
) -> Value:
    """Do so for one file, which is named by its `key` and appears whole or not at all."""

    def write_whole(path: Path) -> None:
        with new_file(path) as partial:
            write(partial)

    return cached_at(cache_folder() / kind / digest_of(version("dingen"), *key)[:32], kind, write_whole, read)


def cached_rows(
    kind: str, key: Sequence[Any], count: int, compute: Callable[[slice], np.ndarray], step: int = 256
) -> np.ndarray:
    """Return a memory-mapped array of `count` rows, which `compute` gives a few at a time."""

    def write(path: Path) -> None:
        starts = range(0, count, step)
        is_long = len(starts) >= _LEAST_PIECES_FOR_A_BAR
        bar = progress_bar(f"Caching {kind}", count) if is_long else tqdm(disable=True)

        def pieces() -> Iterator[np.ndarray]:
            for start in starts:
                yield (rows := compute(slice(start, min(start + step, count))))
                bar.update(len(rows))

        with bar:
            write_rows(path, count, pieces())

    return cached(kind, key, write, lambda path: np.load(path, mmap_mode="r"))


def cache_folder() -> Path:
    """Return where generated and downloaded data is kept."""
    return Path(os.environ.get("DINGEN_CACHE") or platformdirs.user_cache_dir("dingen")).expanduser()
