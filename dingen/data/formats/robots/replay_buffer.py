"""Diffusion Policy's replay buffer: a zarr store of flat arrays, as a folder or zipped. zarr is an extra."""

import json
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from dingen.data.flat.arrays import store_from_arrays
from dingen.data.flat.roles import find_keys
from dingen.data.formats.base import Format, ReadOptions, first_bytes
from dingen.data.formats.robots.features import (
    Observed,
    Recorded,
    image_size_for,
    usually_named,
    with_observations_found,
)
from dingen.data.store import EpisodeStore, Provenance
from dingen.envs.camera_rows import frames_of
from dingen.envs.cameras import shrunk_shape
from dingen.errors import UserError
from dingen.registry import FORMAT_REGISTRY
from dingen.utils.extras import import_extra
from dingen.utils.system.memory import check_fits
from dingen.utils.text import listed

_Folder: TypeAlias = Path | zipfile.Path

_ENDS = "meta/episode_ends"
# An array's description, in versions 2 and 3 of zarr's format.
_DESCRIPTIONS = ".zarray", "zarr.json"
# numcodecs has others that build objects as they decode, and `pickle` runs code.
_NUMBER_CODECS = {
    *("blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd"),
    *("astype", "bitround", "delta", "fixedscaleoffset", "packbits", "quantize", "shuffle"),
    *("adler32", "crc32", "crc32c", "fletcher32"),
}


@FORMAT_REGISTRY.register("zarr")
class ReplayBuffer(Format):
    """Diffusion Policy's zarr store, with arrays in data/ and the ends of episodes in meta/episode_ends."""

    rank = 15

    def recognises(self, path: Path) -> bool:
        """Look for the ends of episodes."""
        if first_bytes(path, 4) != b"PK\x03\x04":
            return path.is_dir() and _description(path / _ENDS) is not None
        with zipfile.ZipFile(path) as archive:
            return bool(_roots(archive))

    def read(self, path: Path, options: ReadOptions) -> EpisodeStore:
        """Decode only the arrays that play a part."""
        zarr = import_extra("zarr", "zarr", f"Reading {path}")
        with ExitStack() as stack:
            if path.is_dir():
                return _read(
                    _Arrays(zarr, zarr.storage.LocalStore(path, read_only=True), path, path), options
                )
            archive = stack.enter_context(zipfile.ZipFile(path))
            if len(roots := _roots(archive)) > 1:
                raise UserError(f"{path} holds several stores: {listed(roots)}. Unpack it, and name one.")
            store = stack.enter_context(zarr.storage.ZipStore(path, mode="r"))
            return _read(_Arrays(zarr, store, zipfile.Path(archive, roots[0]), path, roots[0]), options)


class _Arrays:
    """A store's arrays. Each is checked by its description before zarr opens it."""

    def __init__(self, zarr: Any, store: Any, root: _Folder, path: Path, prefix: str = "") -> None:
        self._zarr, self._store, self._root, self._prefix = zarr, store, root, prefix
        self.path = path
        self.kinds = dict(_kinds(root / "data")) if (root / "data").exists() else {}
        self.warnings: list[str] = []

    def read(self, key: str) -> np.ndarray:
        array = self.open(key)
        check_fits(f"{key} in {self.path}", array.nbytes)
        return array[...]

    def frames(self, key: str, size: int) -> np.ndarray:
        array = self.open(key)
        check_fits(f"One chunk of {key} in {self.path}", array.nbytes // array.shape[0] * array.chunks[0])
        return frames_of(array, shrunk_shape(array.shape[1:], size), f"{self.path}: {key}", array.chunks[0])

    def open(self, key: str) -> Any:
        description = _description(self._root / key) or {}
        codecs = [description.get("compressor"), *(description.get("filters") or ())]
        if odd := [codec["id"] for codec in codecs if codec and codec["id"] not in _NUMBER_CODECS]:
            raise UserError(
                f"{self.path}: {key} is encoded with {odd[0]}, which is not a plain compressor, so it was "
                "refused and nothing in it was run. Save it as numbers, with Blosc or Zstandard."
            )
        array = self._zarr.open_array(self._store, path=self._prefix + key, mode="r")
        if missing := array.nchunks - array.nchunks_initialized:
            self.warnings.append(
                f"{missing:,} of the {array.nchunks:,} chunks of {key} are not there, and count as all "
                f"{array.fill_value}. zarr leaves such chunks out, but so does a copy that was cut short."
            )
        return array


def _read(arrays: _Arrays, options: ReadOptions) -> EpisodeStore:
    path, recorded = arrays.path, Recorded.of(arrays.kinds)
    vectors, observed = (
        recorded.vectors,
        Observed.among(recorded, usually_named(recorded.vectors), options, path),
    )
    options = with_observations_found(options)
    others = [key for key in vectors if key not in observed.keys]
    roles = find_keys(["observations", *others], options.columns, path)
    del roles["observations"]
    steps = {key: arrays.frames(f"data/{key}", image_size_for(options)) for key in observed.cameras}
    wanted = [key for keys in (observed.keys, *roles.values()) for key in keys if key not in steps]
    steps |= {key: arrays.read(f"data/{key}") for key in wanted}
    if (unused := [key for key in vectors if key not in steps]) and not observed.is_listed:
        arrays.warnings.append(f"These arrays are not used: {listed(unused)}.")
    ends, rows = arrays.read(_ENDS), len(steps[roles["actions"][0]])
    lengths = np.diff(ends, prepend=0)
    if not len(ends) or ends[-1] != rows or (lengths < 1).any():
        raise UserError(f"{path}: {_ENDS} does not rise to the number of steps, {rows:,}. Correct it.")
    steps |= {"observations": observed.taken_from(steps), "traj_lengths": lengths}
    store = store_from_arrays(steps, Provenance(str(path)), options.columns, options.horizon)
    return observed.noted_in(store.described(split_by=_ENDS).warned(*arrays.warnings))


def _roots(archive: zipfile.ZipFile) -> list[str]:
    """Return the folders of an archive that hold a store. People zip the store's content, or its folder."""
    marks = [f"{_ENDS}/{name}" for name in _DESCRIPTIONS]
    return sorted({n.removesuffix(mark) for n in archive.namelist() for mark in marks if n.endswith(mark)})


def _description(folder: _Folder) -> dict[str, Any] | None:
    """Return what describes the array in this folder, or None if it is no array."""
    for file in (folder / name for name in _DESCRIPTIONS):
        if file.is_file() and "shape" in (description := json.loads(file.read_bytes())):
            return description
    return None


def _kinds(group: _Folder, prefix: str = "") -> Iterator[tuple[str, tuple[list[int], Any]]]:
    """Yield each array's name, with the shape of one step and its type if that is uint8."""
    for name in sorted(member.name for member in group.iterdir() if member.is_dir()):
        if description := _description(group / name):
            is_bytes = description.get("dtype", description.get("data_type")) in ("|u1", "<u1", "uint8")
            yield prefix + name, (description["shape"][1:], np.uint8 if is_bytes else None)
        else:
            yield from _kinds(group / name, f"{prefix}{name}/")
