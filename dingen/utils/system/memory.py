"""How much memory data may take, and arrays that move to the disk when they outgrow it."""

import math
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from functools import cache
from typing import IO, Any

import numpy as np

from dingen.errors import UserError, cause_of
from dingen.utils.cache import cache_folder
from dingen.utils.system.cgroups import limits_in

LIMIT_VARIABLE = "DINGEN_MEMORY_LIMIT"
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_ASSUMED_MEMORY = 8 * _UNITS["g"]
_CHUNK_BYTES = 1 << 22
# A dataset has several columns, and rearranging one needs a second copy.
_COLUMNS_IN_LIMIT = 4


def memory_limit() -> int:
    """Return the most bytes that a file may take when loaded: by default half of what the process may use."""
    text = os.environ.get(LIMIT_VARIABLE, "").strip()
    if not text:
        return machine_memory() // 2
    match = re.fullmatch(r"(\d+\.?\d*(?:e\d{1,2})?) *([kmgt]?)i?b?", text.lower())
    if not match or float(match[1]) == 0:
        raise UserError(f"{LIMIT_VARIABLE} is '{text}'. Set it to a size such as 500MB or 16GB.")
    return int(float(match[1]) * _UNITS[match[2]])


def check_fits(what: object, size: float) -> None:
    """Raise UserError if `what`, which must be held whole, is past the limit."""
    if size > (limit := memory_limit()):
        raise UserError(
            f"{what} would take {size_text(size)} of memory, and the limit is {size_text(limit)}. Raise it "
            f"with {LIMIT_VARIABLE}, as in {LIMIT_VARIABLE}=32GB, or split the data into smaller files."
        )


def stays_in_memory(size: int) -> bool:
    """Tell whether one column of this many bytes is small enough not to be left on the disk."""
    return size <= memory_limit() // _COLUMNS_IN_LIMIT


def size_text(size: float) -> str:
    """Write a number of bytes for people."""
    unit = max((unit for unit in _UNITS if _UNITS[unit] <= max(size, 1)), key=_UNITS.__getitem__)
    return f"{size / _UNITS[unit]:,.1f} {unit.upper()}B"


def rows_at_once(shape: tuple[int, ...]) -> int:
    """Return how many rows of a float32 array of this shape make a few megabytes."""
    return max(1, _CHUNK_BYTES // (4 * max(1, math.prod(shape[1:]))))


def row_chunks(shape: tuple[int, ...]) -> Iterator[slice]:
    """Cut an array of this shape into runs of rows of a few megabytes."""
    step = rows_at_once(shape)
    return (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))


class GrowingArray:
    """Rows of one type, appended in runs. Too many for memory go to a nameless file in the cache."""

    def __init__(
        self,
        row_shape: tuple[int, ...],
        expected_rows: int = 0,
        dtype: type[np.generic] = np.float32,
        most_in_memory: float = math.inf,
    ) -> None:
        self.row_shape, self._dtype = tuple(row_shape), np.dtype(dtype)
        self._rows = 0
        self._bytes = bytearray()
        self._file: IO[bytes] | None = None
        self._most_in_memory = min(memory_limit() // _COLUMNS_IN_LIMIT, most_in_memory)
        if (expected := self._dtype.itemsize * expected_rows * math.prod(row_shape)) > self._most_in_memory:
            self._move_to_disk(expected)

    def append(self, rows: Any) -> None:
        """Add rows [N, *row_shape]. A number beyond float32 becomes infinite."""
        for chunk in row_chunks(rows.shape):
            with np.errstate(over="ignore", invalid="ignore"):
                data = np.ascontiguousarray(rows[chunk], dtype=self._dtype).reshape(-1).view(np.uint8).data
            if self._file is None and len(self._bytes) + len(data) > self._most_in_memory:
                self._move_to_disk(len(self._bytes) + len(data))
            if self._file is None:
                self._bytes += data
            else:
                self._write(data)
        self._rows += rows.shape[0]

    def finish(self) -> np.ndarray:
        """Return the array. One on the disk is mapped read-only, and its file ends with it."""
        shape = self._rows, *self.row_shape
        if self._file is None or not self._rows:
            return np.frombuffer(self._bytes, self._dtype).reshape(shape)
        with self._file:
            return np.asarray(np.memmap(self._file, self._dtype, "r", shape=shape))

    def _move_to_disk(self, size: int) -> None:
        try:
            cache_folder().mkdir(parents=True, exist_ok=True)
            if (free := shutil.disk_usage(cache_folder()).free) < size:
                raise OSError(0, f"it takes {size_text(size)}, and {size_text(free)} are free")
            self._file = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
        except OSError as error:
            raise _no_room(error) from error
        self._write(self._bytes)
        self._bytes = bytearray()

    def _write(self, data: Any) -> None:
        assert self._file is not None
        try:
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise _no_room(error) from error


def take_rows(array: Any, rows: np.ndarray) -> np.ndarray:
    """Return `array[rows]` for row numbers [M], on the disk if it is too large for memory.

    A column that has a `take_rows` of its own is asked, since it may need no copy.
    """
    if hasattr(array, "take_rows"):
        return array.take_rows(rows)
    taken = GrowingArray(array.shape[1:], len(rows))
    for chunk in row_chunks((len(rows), *array.shape[1:])):
        taken.append(array[rows[chunk]])
    return taken.finish()


def _no_room(error: OSError) -> UserError:
    return UserError(
        f"The data is past the memory limit, and cannot be kept in {cache_folder()}: {cause_of(error)}. "
        f"Set DINGEN_CACHE to a folder with room, or raise {LIMIT_VARIABLE}."
    )


@cache
def machine_memory() -> int:
    """Return the bytes that the machine, its cgroup and `ulimit` allow this process."""
    if sys.platform == "win32":
        return _ASSUMED_MEMORY
    import resource

    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    groups = [*limits_in("memory.max"), *limits_in("memory.limit_in_bytes", controller="memory")]
    limits += [limit for numbers in groups for limit in numbers]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS)]
    return min(limit for limit in limits if limit > 0)


def peak_memory() -> int:
    """Return the most bytes that this process has held. It needs Linux or macOS."""
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
