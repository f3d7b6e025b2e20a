"""D4RL's layout: one HDF5 file of flat arrays. It is also how any other HDF5 file of steps is read."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dingen.data.flat.arrays import store_from_arrays, store_from_parts
from dingen.data.formats.base import ReadOptions, name_of_parts
from dingen.data.formats.hdf5.files import Hdf5Layout, open_hdf5
from dingen.data.formats.notes import environment_in, notes_of, with_notes
from dingen.data.store import EpisodeStore, Provenance
from dingen.registry import FORMAT_REGISTRY
from dingen.utils.files import new_file

_NOTES = "dingen"

_log = logging.getLogger(__name__)


@FORMAT_REGISTRY.register("d4rl")
class D4RL(Hdf5Layout):
    """An HDF5 file with a row for each step in observations, actions, rewards, terminals and timeouts."""

    rank = 30

    def read(self, path: Path, options: ReadOptions) -> EpisodeStore:
        """Read it a few megabytes at a time."""
        with open_hdf5(path) as file:
            notes = file.attributes.get(_NOTES)
            provenance = Provenance(str(path))
            store = store_from_arrays(file, provenance, options.columns, options.horizon, exact=bool(notes))
        return with_notes(store, json.loads(notes)) if notes else store

    def read_parts(self, paths: Sequence[Path], options: ReadOptions) -> EpisodeStore | None:
        """Join the files' arrays, unless dingen wrote them, and so kept each episode whole."""
        with ExitStack() as stack:
            files = [stack.enter_context(open_hdf5(path)) for path in paths]
            if any(_NOTES in file.attributes for file in files):
                return None
            return store_from_parts(files, Provenance(name_of_parts(paths)), options.columns, options.horizon)

    def write(self, store: EpisodeStore, path: Path) -> None:
        """Write the usual arrays, with `tasks` and `is_prompt` where they say anything."""
        if store.has_final.any() and not store.has_final.all():
            _log.warning("Some episodes lack their final observation, so no next_observations are written.")
        with new_file(path) as partial, h5py.File(partial, "w") as file:
            file.attrs[_NOTES] = json.dumps(notes_of(store))
            for episodes, rows in store.chunks():
                for name, values in _columns(store, episodes, rows):
                    if name not in file:
                        file.create_dataset(name, (len(store.rewards), *values.shape[1:]), values.dtype)
                    file[name][rows] = values

    def environment(self, path: Path) -> dict[str, Any]:
        """Return what a conversion has noted."""
        with open_hdf5(path) as file:
            return environment_in(json.loads(file.attributes.get(_NOTES, "{}")))


def _columns(store: EpisodeStore, episodes: slice, rows: slice) -> Iterator[tuple[str, np.ndarray]]:
    offsets = store.offsets[episodes.start : episodes.stop + 1] - rows.start
    lengths, lasts = np.diff(offsets), offsets[1:] - 1
    yield "observations", store.observations[rows]
    actions = store.actions[rows]
    yield "actions", actions[:, 0].astype(np.int64) if store.provenance.discrete else actions
    if store.has_rewards:
        yield "rewards", store.rewards[rows]
    for name, ended in (("terminals", store.terminated[episodes]), ("timeouts", ~store.terminated[episodes])):
        flags = np.zeros(offsets[-1], dtype=bool)
        flags[lasts] = ended
        yield name, flags
    if store.final_observations is not None and store.has_final.all():
        following = np.roll(store.observations[rows], -1, axis=0)
        following[lasts] = store.final_observations[episodes]
        yield "next_observations", following
    if store.task_ids.any():
        yield "tasks", np.repeat(store.task_ids[episodes], lengths)
    if store.is_prompt.any():
        yield "is_prompt", np.repeat(store.is_prompt[episodes], lengths)
