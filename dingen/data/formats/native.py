"""dingen's own format: a folder with a JSON manifest and one memory-mappable .npy file a column."""

import json
from pathlib import Path

import numpy as np

from dingen.data.store import EPISODE_COLUMNS, STEP_COLUMNS, EpisodeStore, Provenance
from dingen.errors import UserError
from dingen.utils.files import new_folder, read_manifest

FORMAT_VERSION = 1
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
}


def recognises(path: Path) -> bool:
    """Tell whether `path` is a folder in this format."""
    return (path / MANIFEST).is_file()


def write(store: EpisodeStore, path: Path) -> None:
    """Write the store to a folder that is absent or empty. It appears whole or not at all."""
    columns = {name: getattr(store, name) for name in _DTYPES if getattr(store, name) is not None}
    manifest = {
        "format_version": FORMAT_VERSION,
        "family": store.provenance.family,
        "shapes": {name: list(column.shape) for name, column in columns.items()},
    }
    with new_folder(path) as folder:
        for name, column in columns.items():
            np.save(folder / f"{name}.npy", column.astype(_DTYPES[name], copy=False))
        (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")


def read(path: Path) -> EpisodeStore:
    """Map the columns into memory. Rows are read from the disk when they are used."""
    try:
        manifest = read_manifest(path / MANIFEST, "dataset", FORMAT_VERSION)
        shapes = manifest["shapes"]
        names = [name for name in _DTYPES if name in shapes or name != "final_observations"]
        columns = {name: _map_column(path, name, shapes[name]) for name in names}
        _check_layout(columns)
    except (ValueError, KeyError, TypeError) as error:
        cause = error if isinstance(error, ValueError) else f"{MANIFEST} is incomplete"
        raise UserError(f"The dataset {path} is damaged: {cause}. Copy or collect it again.") from error
    provenance = Provenance(str(path), "dingen", "stored offsets", manifest.get("family"))
    return EpisodeStore(**columns, provenance=provenance)


def _map_column(path: Path, name: str, shape: list[int]) -> np.ndarray:
    try:
        # Copy-on-write, because torch wants writable arrays and the file must never change.
        column = np.load(path / f"{name}.npy", mmap_mode="c", allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise ValueError(f"{name}.npy is missing, cut off or not an array") from error
    if column.dtype != _DTYPES[name] or list(column.shape) != shape:
        raise ValueError(f"{name}.npy should be {_DTYPES[name]} of shape {shape}")
    return np.asarray(column)


def _check_layout(columns: dict[str, np.ndarray]) -> None:
    offsets = columns["offsets"]
    if len(offsets) < 2 or offsets[0] != 0 or (np.diff(offsets) <= 0).any():
        raise ValueError("offsets.npy does not rise from 0")
    for names, rows in ((STEP_COLUMNS, offsets[-1]), (EPISODE_COLUMNS, len(offsets) - 1)):
        for name in names:
            if name in columns and len(columns[name]) != rows:
                raise ValueError(f"{name}.npy has {len(columns[name])} rows where offsets.npy implies {rows}")
