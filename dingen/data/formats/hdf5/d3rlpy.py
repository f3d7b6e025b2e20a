"""d3rlpy's .h5 files, of version 1 (flat arrays) and version 2 (arrays for each episode)."""

from collections.abc import Iterator
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from dingen.data.flat.arrays import store_from_arrays
from dingen.data.formats.base import ReadOptions
from dingen.data.formats.episode_lists import store_from_entries
from dingen.data.formats.hdf5.files import Group, Hdf5Layout, open_hdf5
from dingen.data.store import EpisodeStore, Provenance
from dingen.errors import UserError
from dingen.registry import FORMAT_REGISTRY


@FORMAT_REGISTRY.register("d3rlpy")
class D3rlpy(Hdf5Layout):
    """A dataset that d3rlpy 1 or 2 has dumped."""

    rank = 20

    def recognises(self, path: Path) -> bool:
        """Look for the keys that only d3rlpy writes."""
        if not super().recognises(path):
            return False
        with open_hdf5(path) as file:
            return _is_second_version(file) or "discrete_action" in file or "episode_terminals" in file

    def read(self, path: Path, options: ReadOptions) -> EpisodeStore:
        """Read either version. Neither has next observations."""
        with open_hdf5(path) as file:
            if _is_second_version(file):
                store = store_from_entries(_episodes(file, path), Provenance(str(path)), ReadOptions())
                # The file has no marker, and d3rlpy too goes by the values.
                is_whole = store.actions.shape[1:] == (1,) and bool((store.actions % 1 == 0).all())
                return store.described(split_by="numbered arrays", discrete=is_whole)
            provenance = Provenance(str(path), discrete=bool(file.scalar("discrete_action")))
            store = store_from_arrays(file, provenance, options.columns, options.horizon)
            if "version" in file:
                return store
        return store.warned(
            "The file has no version, so it may be from before d3rlpy 1.0, when a reward was stored a row "
            "after its action. The rewards are read as they lie."
        )


def _is_second_version(file: Group) -> bool:
    return "num_episodes" in file and "columns" in file


def _episodes(file: Group, path: Path) -> Iterator[dict[str, Any]]:
    for number in range(int(file.scalar("num_episodes"))):
        entry: dict[str, Any] = {}
        for name in ("observations", "actions", "rewards"):
            key = f"{name}_{number}"
            members = tuple(map(file.get, takewhile(file.__contains__, (f"{key}_{i}" for i in count()))))
            if key not in file and not members:
                raise UserError(
                    f"{path} counts more episodes than it holds: {key} is missing. Dump it again."
                )
            entry[name] = members or file[key]
        terminated = bool(file.scalar(f"terminated_{number}"))
        yield entry | {"terminated": terminated, "truncated": not terminated}
