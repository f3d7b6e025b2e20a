"""NumPy's .npz archives."""

import math
import zipfile
from collections import ChainMap
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy
from numpy.lib.npyio import NpzFile

from dingen.data.flat.arrays import store_from_arrays, store_from_parts
from dingen.data.formats.base import Format, ReadOptions, first_bytes, name_of_parts
from dingen.data.formats.robots.dppo import unscaled
from dingen.data.store import EpisodeStore, Provenance
from dingen.errors import UserError
from dingen.registry import FORMAT_REGISTRY
from dingen.utils.system.memory import check_fits


@FORMAT_REGISTRY.register("npz")
class Npz(Format):
    """An archive of arrays from `numpy.savez`, such as stable-baselines' expert data."""

    rank = 40

    def recognises(self, path: Path) -> bool:
        """Tell whether it is a zip archive of .npy files."""
        if not first_bytes(path).startswith(b"PK\x03\x04"):
            return False
        with zipfile.ZipFile(path) as archive:
            return all(name.endswith(".npy") for name in archive.namelist())

    def read(self, path: Path, options: ReadOptions) -> EpisodeStore:
        """Load the arrays that are needed, once their headers show that they fit in memory."""
        with _Arrays(path) as arrays:
            restored, warnings = unscaled(path, arrays, _Arrays)
            provenance = Provenance(str(path), warnings=warnings)
            return store_from_arrays(ChainMap(restored, arrays), provenance, options.columns, options.horizon)  # type: ignore[arg-type]

    def read_parts(self, paths: Sequence[Path], options: ReadOptions) -> EpisodeStore | None:
        """Join the archives' arrays."""
        with ExitStack() as stack:
            parts = [stack.enter_context(_Arrays(path)) for path in paths]
            return store_from_parts(parts, Provenance(name_of_parts(paths)), options.columns, options.horizon)


def array_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Read a .npy file's shape, whether it is in Fortran's order, and its type."""
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    return read(file)


class _Arrays(NpzFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path.open("rb"), own_fid=True)
        assert self.zip is not None
        self._path, self._dtypes, size = path, {}, 0
        for key in self.files:
            with self.zip.open(f"{key}.npy") as file:
                shape, _, self._dtypes[key] = array_header(file)
            size += abs(math.prod(shape)) * self._dtypes[key].itemsize
        check_fits(path, size)

    def __getitem__(self, key: str) -> np.ndarray:
        if self._dtypes[key].hasobject:
            raise UserError(
                f"{self._path}: {key} holds pickled objects, which are not plain data, so it was refused and "
                "nothing in it was run. Save it as one array of numbers."
            )
        return super().__getitem__(key)
