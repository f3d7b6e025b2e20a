"""Opening a dataset in whichever format it has."""

import os
from pathlib import Path
from typing import Any

from dingen.data.formats import episode_pickles, native
from dingen.data.store import EpisodeStore
from dingen.errors import UserError


def load_dataset(path: str | os.PathLike[str], quality: str | None = None) -> EpisodeStore:
    """Read a dataset's file or folder. `quality` chooses among files whose names give one."""
    path = Path(path).expanduser()
    if not path.exists():
        raise UserError(f"The dataset {path} does not exist. Check the path, or make one with `-m collect`.")
    if native.recognises(path):
        return native.read(path)
    if episode_pickles.recognises(path):
        return episode_pickles.read(path, quality)
    if path.is_dir():
        inner = sorted(child for child in path.iterdir() if child.is_dir() and _holds_data(child))
        if inner:
            raise UserError(f"{path} holds no episodes itself. Name a folder inside it, such as {inner[0]}.")
    problem = "is empty" if path.is_dir() and not any(path.iterdir()) else "holds no data that dingen reads"
    raise UserError(
        f"The dataset {path} {problem}. Use a folder that `-m collect` wrote, or one of pickles named "
        f"{episode_pickles.NAMING}."
    )


def describe(store: EpisodeStore) -> dict[str, Any]:
    """Return what `dingen data info` prints."""
    return {
        "format": store.provenance.format,
        "tasks": len(store.tasks),
        "episodes": len(store),
        "steps": len(store.rewards),
        "obs_shape": list(store.observations.shape[1:]),
        "action_shape": list(store.actions.shape[1:]),
        "mean_return": float(store.returns.mean()),
        "split_by": store.provenance.split_by,
        "warnings": list(store.provenance.warnings),
    }


def _holds_data(folder: Path) -> bool:
    return os.access(folder, os.R_OK) and (native.recognises(folder) or episode_pickles.recognises(folder))
