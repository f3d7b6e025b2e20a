"""Writing a dataset in another format."""

import os
from pathlib import Path

from dingen.data.formats.base import Format
from dingen.data.store import EpisodeStore
from dingen.errors import UserError, suggest, writing
from dingen.registry import FORMAT_REGISTRY


def check_destination(path: Path, name: str) -> None:
    """Raise UserError unless the format can be written, and writing to `path` would lose nothing."""
    if name not in FORMAT_REGISTRY.names() or FORMAT_REGISTRY.get(name).write is Format.write:
        writable = [n for n in FORMAT_REGISTRY.names() if FORMAT_REGISTRY.get(n).write is not Format.write]
        raise UserError(f"dingen does not write the format '{name}'. {suggest(name, writable)}")
    if os.path.lexists(path) and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} already exists and is not an empty folder. Choose a new place.")


def save_dataset(store: EpisodeStore, path: str | os.PathLike[str], format: str = "dingen") -> None:
    """Write the episodes as "dingen", "d4rl", "minari" or a plugin's format. Nothing is overwritten."""
    place = Path(os.path.abspath(os.path.expanduser(path)))
    check_destination(place, format)
    store.check_finite()
    with writing(path):
        place.parent.mkdir(parents=True, exist_ok=True)
        FORMAT_REGISTRY.get(format)().write(store, place)
