"""Pickles: a list of episodes, as Decision Transformer and Prompt-DT have, or a dict of flat arrays."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from dingen.data.flat.arrays import store_from_arrays, store_from_parts
from dingen.data.flat.roles import NoStepsError, find_keys
from dingen.data.formats.base import Format, ReadOptions, first_bytes, name_of_parts
from dingen.data.formats.episode_lists import is_scalar, store_from_entries
from dingen.data.formats.npz import array_header
from dingen.data.formats.safe_pickle import load_data_pickle
from dingen.data.formats.unrewarded import are_episodes
from dingen.data.store import EpisodeStore, Provenance
from dingen.errors import UserError
from dingen.registry import FORMAT_REGISTRY

# Protocols 2 to 5 announce themselves. Those before begin with a list, a dict or a class.
_START = re.compile(rb"\x80[\x02-\x05]|\([ld]p\d+\n|[\]}]q[\x00\x01]|c[\w.]+\n\w+\n[pq(]")


@FORMAT_REGISTRY.register("pickle")
class Pickle(Format):
    """A pickled list of episodes or of steps, or a dict of arrays. Nothing in it is ever run."""

    rank = 40

    def recognises(self, path: Path) -> bool:
        """Look at its first instructions."""
        return bool(_START.match(first_bytes(path, 80)))

    def content(self, path: Path) -> Any:
        """Return what was pickled."""
        return load_data_pickle(path)

    def read_parts(self, paths: Sequence[Path], options: ReadOptions) -> EpisodeStore | None:
        """Join dicts of flat arrays. Lists of episodes need no joining."""
        parts = []
        for path in paths:
            parts.append(content := self.content(path))
            if not isinstance(content, dict) or any(isinstance(key, int) for key in content):
                return None
        return store_from_parts(parts, Provenance(name_of_parts(paths)), options.columns, options.horizon)

    def read(self, path: Path, options: ReadOptions) -> EpisodeStore:
        """Load it whole, and tell the layouts apart by their shapes."""
        content, provenance = self.content(path), Provenance(str(path))
        if isinstance(content, dict) and content and all(isinstance(key, int) for key in content):
            content = [content[key] for key in sorted(content)]
        if isinstance(content, dict):
            if (entries := _by_episode(content, options, path)) is None:
                return store_from_arrays(content, provenance, options.columns, options.horizon)
            content = entries
        if not isinstance(content, list) or not all(isinstance(entry, dict) for entry in content):
            raise NoStepsError(
                f"{path} is not a list of episodes. Save a list with a dict for each episode, or one dict of "
                "arrays, with the keys observations, actions and rewards."
            )
        if not content:
            raise UserError(f"{path} holds no episodes. Fill it or remove it.")
        keys = find_keys(content[0], options.columns, f"{path}, episode 0")
        if "rewards" not in keys and "rewards" in find_keys(set().union(*content), options.columns, path):
            raise UserError(f"{path}, entry 0 has no 'rewards', unlike later ones. Give them to all.")
        if not _are_steps(content, keys, options):
            return store_from_entries(content, provenance, options)
        arrays = {key: [step.get(key) for step in content] for key in content[0]}
        return store_from_arrays(arrays, provenance, options.columns, options.horizon)


@FORMAT_REGISTRY.register("npy")
class SavedObject(Pickle):
    """A dict of arrays or a list of episodes that `numpy.save` has pickled. Nothing in it is ever run."""

    def recognises(self, path: Path) -> bool:
        """Tell whether it is a .npy file of objects."""
        return _pickle_start(path) is not None

    def content(self, path: Path) -> Any:
        """Return the one object, or the list of them."""
        objects = load_data_pickle(path, _pickle_start(path) or 0)
        return objects[0] if len(objects) == 1 else objects


def _pickle_start(path: Path) -> int | None:
    if not first_bytes(path).startswith(npy.MAGIC_PREFIX):
        return None
    with path.open("rb") as file:
        holds_objects = array_header(file)[2] == np.dtype(object)
        return file.tell() if holds_objects else None


def _are_steps(entries: list[dict[Any, Any]], keys: Mapping[str, list[Any]], options: ReadOptions) -> bool:
    """A step has one reward, and an observation with no axis for time."""
    if "rewards" not in keys:
        return not are_episodes(entries, options)
    reward, observation = (entries[0][keys[role][0]] for role in ("rewards", "observations"))
    if is_scalar(reward):
        return True
    shapes = {getattr(entry.get(keys["rewards"][0]), "shape", None) for entry in entries}
    return shapes == {(1,)} and getattr(observation, "ndim", 0) == 1


def _by_episode(content: dict[Any, Any], options: ReadOptions, path: Path) -> list[dict[Any, Any]] | None:
    """Turn a dict that lists an array for each episode into a dict for each episode."""
    keys = find_keys(content, options.columns, path)
    column = content[keys.get("rewards", keys["actions"])[0]]
    if not isinstance(column, list) or max(map(_length, column), default=0) < 2:
        return None
    listed = {
        key: rows for key, rows in content.items() if isinstance(rows, list) and len(rows) == len(column)
    }
    entries = [{key: rows[number] for key, rows in listed.items()} for number in range(len(column))]
    return entries if "rewards" in keys or are_episodes(entries, options) else None


def _length(value: Any) -> int:
    return len(value) if isinstance(value, list) or getattr(value, "ndim", 0) > 0 else 0
