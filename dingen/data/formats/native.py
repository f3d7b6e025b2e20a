"""dingen's own format: a folder with a JSON manifest and one memory-mappable .npy file a column."""

import errno
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from dingen.data.formats.base import Format, ReadOptions
from dingen.data.formats.notes import environment_in, notes_of, with_notes
from dingen.data.store import EPISODE_COLUMNS, STEP_COLUMNS, EpisodeStore, Provenance
from dingen.envs.camera_rows import CameraRows
from dingen.envs.cameras import Layout, height_axis
from dingen.envs.nested import as_parts
from dingen.errors import UserError
from dingen.registry import FORMAT_REGISTRY
from dingen.utils.files import new_folder, read_manifest, write_rows
from dingen.utils.system.memory import row_chunks, stays_in_memory

FORMAT_VERSION = 2
# Data with no cameras is still written as this one, so that an earlier dingen opens it.
PLAIN_VERSION = 1
MANIFEST = "dataset.json"
_DTYPES = {
    "observations": "float32",
    "actions": "float32",
    "rewards": "float32",
    "offsets": "int64",
    "task_ids": "int64",
    "terminated": "bool",
    "is_prompt": "bool",
    "final_observations": "float32",
    "lacks_final": "bool",
}
_VECTORS = ".vectors"
_OPTIONAL = ("final_observations", "lacks_final")


@FORMAT_REGISTRY.register("dingen")
class Native(Format):
    """dingen's own format: a folder of arrays that are mapped into memory, so that any size opens at once."""

    rank = 10

    def recognises(self, path: Path) -> bool:
        """Look for its manifest."""
        return (path / MANIFEST).is_file()

    def read(self, path: Path, options: ReadOptions) -> EpisodeStore:
        """Map it."""
        return read(path)

    def write(self, store: EpisodeStore, path: Path) -> None:
        """Write it."""
        write(store, path)

    def environment(self, path: Path) -> dict[str, Any]:
        """Return what the manifest has noted."""
        return environment_in(read_manifest(path / MANIFEST, "dataset", FORMAT_VERSION))


def write(store: EpisodeStore, path: Path) -> None:
    """Write the store to a folder that is absent or empty. It appears whole or not at all."""
    columns = {name: getattr(store, name) for name in _DTYPES if getattr(store, name) is not None}
    with_images = {name: rows for name, rows in columns.items() if isinstance(rows, CameraRows)}
    # Under a name of their own, so that no program takes them for the whole observations.
    files = {name: f"{name}{_VECTORS * (name in with_images)}.npy" for name in columns}
    columns |= {name: rows.vectors for name, rows in with_images.items()}
    manifest = {
        "format_version": FORMAT_VERSION if with_images else PLAIN_VERSION,
        **notes_of(store),
        "shapes": {name: list(column.shape) for name, column in columns.items()},
    }
    if with_images:
        manifest["layout"] = asdict(with_images["observations"].layout)
    with new_folder(path) as folder:
        for name, column in columns.items():
            np.save(folder / files[name], column.astype(_DTYPES[name], copy=False))
        for name, rows in with_images.items():
            for number, camera in enumerate(rows.layout.cameras):
                pieces = (rows[chunk].images(camera) for chunk in row_chunks(rows.shape))
                write_rows(folder / f"{_camera_column(name, number)}.npy", len(rows), pieces)
        (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")


def read(path: Path) -> EpisodeStore:
    """Map the columns into memory. Rows are read from the disk when they are used."""
    try:
        manifest = read_manifest(path / MANIFEST, "dataset", FORMAT_VERSION)
        shapes = manifest["shapes"]
        names = [name for name in _DTYPES if name in shapes or name not in _OPTIONAL]
        with_images = {"observations", "final_observations"} & set(names) if "layout" in manifest else set()
        columns: dict[str, Any] = {
            name: _map_column(path, name + _VECTORS * (name in with_images), shapes[name], _DTYPES[name])
            for name in names
        }
        _check_layout(columns)
        columns |= {name: _with_images(path, name, columns[name], manifest["layout"]) for name in with_images}
        provenance = Provenance(str(path), "dingen", "stored offsets")
        return with_notes(EpisodeStore(**columns, provenance=provenance), manifest)
    except (ValueError, KeyError, TypeError) as error:
        cause = error if isinstance(error, ValueError) else f"{MANIFEST} is incomplete"
        raise UserError(f"The dataset {path} is damaged: {cause}. Copy or collect it again.") from error


def _camera_column(name: str, number: int) -> str:
    """A camera's own name is the user's text, and may be no file's."""
    return f"{name}.camera{number}"


def _with_images(path: Path, name: str, vectors: np.ndarray, stored: dict[str, Any]) -> CameraRows:
    layout = Layout(as_parts(stored["parts"]), tuple(stored["cameras"]))
    shapes = [layout.shapes[camera] for camera in layout.cameras]
    if None in map(height_axis, shapes) or vectors.shape[1:] != layout.vector_columns.shape:
        raise ValueError(f"the layout in {MANIFEST} does not fit {name}.npy")
    frames = {
        camera: _map_column(path, _camera_column(name, number), [len(vectors), *shapes[number]], "uint8")
        for number, camera in enumerate(layout.cameras)
    }
    return CameraRows(layout, vectors, frames)


def _map_column(path: Path, name: str, shape: list[int], dtype: str) -> np.ndarray:
    try:
        # The file never changes. Copy-on-write lets users edit the array, but counts as their own memory.
        is_small = stays_in_memory((path / f"{name}.npy").stat().st_size)
        column = np.load(path / f"{name}.npy", mmap_mode="c" if is_small else "r", allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        if getattr(error, "errno", None) == errno.ENOMEM:
            raise UserError(f"{path} cannot be mapped into the address space. Lift `ulimit -v`.") from error
        raise ValueError(f"{name}.npy is missing, cut off or not an array") from error
    if column.dtype != dtype or list(column.shape) != shape:
        raise ValueError(f"{name}.npy should be {dtype} of shape {shape}")
    return np.asarray(column)


def _check_layout(columns: dict[str, np.ndarray]) -> None:
    offsets = columns["offsets"]
    if len(offsets) < 2 or offsets[0] != 0 or (np.diff(offsets) <= 0).any():
        raise ValueError("offsets.npy does not rise from 0")
    for names, rows in ((STEP_COLUMNS, offsets[-1]), (EPISODE_COLUMNS, len(offsets) - 1)):
        for name in names:
            if name in columns and len(columns[name]) != rows:
                raise ValueError(f"{name}.npy has {len(columns[name])} rows where offsets.npy implies {rows}")
