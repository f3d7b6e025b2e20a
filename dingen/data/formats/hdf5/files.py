"""Opening HDF5 files as nested dicts whose arrays are read only when they are sliced."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import h5py

from dingen.data.formats.base import Format
from dingen.errors import UserError
from dingen.utils.system.memory import check_fits, size_text

_DEEPEST_GROUP = 16
# Unwritten chunks read as zeros. A flag column may be like that, but not a large array.
_MOST_UNWRITTEN_BYTES = 1 << 28


class Group(Mapping[str, Any]):
    """An HDF5 group that refuses what lies outside its file, and arrays that are only declared."""

    def __init__(self, group: h5py.Group, path: Path, depth: int = 0) -> None:
        self.attributes = group.attrs
        self._group, self._path, self._depth = group, path, depth

    def __iter__(self) -> Iterator[str]:
        return iter(self._group)

    def __len__(self) -> int:
        return len(self._group)

    def __contains__(self, key: object) -> bool:
        return self._group.get(key, getlink=True) is not None

    def __getitem__(self, key: str) -> Any:
        place = f"{self._path}: {self._group.name.strip('/')}/{key}".replace(": /", ": ")
        item = self._group[key] if isinstance(self._group.get(key, getlink=True), _OWN_LINKS) else None
        is_array = isinstance(item, h5py.Dataset)
        if item is None or item.file != self._group.file or (is_array and (item.external or item.is_virtual)):
            raise UserError(
                f"{place} points to another file, which is not opened. Store the data itself there."
            )
        if is_array:
            _check_declared_size(item, place)
            return item
        if not isinstance(item, h5py.Group) or self._depth >= _DEEPEST_GROUP:
            raise UserError(f"{place} is not an array, nor a group of arrays. Store an array there.")
        return Group(item, self._path, self._depth + 1)

    def scalar(self, key: str, default: Any = None) -> Any:
        """Return a single stored value, or `default` if there is none of that name."""
        if key not in self or getattr(self[key], "shape", None) not in ((), (1,)):
            return default
        value = self[key][...].item()
        return value.decode() if isinstance(value, bytes) else value


_OWN_LINKS = h5py.HardLink, h5py.SoftLink, type(None)


def _check_declared_size(array: h5py.Dataset, place: str) -> None:
    declared = math.prod(array.shape or ()) * array.dtype.itemsize
    if array.chunks:
        check_fits(f"One chunk of {place}", math.prod(array.chunks) * array.dtype.itemsize)
    if declared > _MOST_UNWRITTEN_BYTES:
        written = array.id.get_storage_size()
        if array.chunks:
            written = array.id.get_num_chunks() * math.prod(array.chunks) * array.dtype.itemsize
        if declared - written > _MOST_UNWRITTEN_BYTES:
            check_fits(place, declared)
            raise UserError(
                f"{place} declares {size_text(declared)}, but only {size_text(written)} were ever written. "
                "Resize it to the rows that it holds."
            )


@contextmanager
def open_hdf5(path: Path) -> Iterator[Group]:
    """Open a file to read, also on a file system that has no locks."""
    with h5py.File(path, "r", locking="best-effort") as file:
        yield Group(file, path)


class Hdf5Layout(Format):
    """A format that is an HDF5 file with certain keys."""

    keys: ClassVar[tuple[str, ...]] = ()

    def recognises(self, path: Path) -> bool:
        """Tell whether the file is HDF5 and has every one of `keys`."""
        if not (path.is_file() and h5py.is_hdf5(path)):
            return False
        with open_hdf5(path) as file:
            return all(key in file for key in self.keys)
