"""robomimic's HDF5 files, as MimicGen and LIBERO also write them: a group for each demonstration."""

import re
from pathlib import Path
from typing import Any

from dingen.data.formats.base import ReadOptions
from dingen.data.formats.episode_lists import store_from_entries
from dingen.data.formats.hdf5.files import Group, Hdf5Layout, open_hdf5
from dingen.data.formats.robots.features import Observed, Recorded, image_size_for, with_observations_found
from dingen.data.store import EpisodeStore, Provenance
from dingen.envs.camera_rows import frames_of
from dingen.envs.cameras import shrunk_shape
from dingen.envs.nested import leaves
from dingen.errors import UserError
from dingen.registry import FORMAT_REGISTRY

_DEMONSTRATION = re.compile(r"demo_(\d+)")
# The simulator's own state, which no policy sees unless the user asks for it.
_SIMULATOR_STATE = "states"


@FORMAT_REGISTRY.register("robomimic")
class Robomimic(Hdf5Layout):
    """An HDF5 file of robomimic, MimicGen or LIBERO, with the groups data/demo_0, data/demo_1 and so on."""

    rank = 20
    keys = ("data",)

    def recognises(self, path: Path) -> bool:
        """Look for a demonstration's group."""
        if not super().recognises(path):
            return False
        with open_hdf5(path) as file:
            return isinstance(data := file["data"], Group) and any(map(_DEMONSTRATION.fullmatch, data))

    def read(self, path: Path, options: ReadOptions) -> EpisodeStore:
        """Read every demonstration, in the order of their numbers. The splits in `mask` are not used."""
        with open_hdf5(path) as file:
            data = file["data"]
            numbers = {name: int(match[1]) for name in data if (match := _DEMONSTRATION.fullmatch(name))}
            names = sorted(numbers, key=numbers.__getitem__)
            arrays = _observables(data[names[0]])
            recorded = Recorded.of({key: (array.shape[1:], array.dtype) for key, array in arrays.items()})
            usual = [key for key in recorded.vectors if key != _SIMULATOR_STATE]
            observed, size = Observed.among(recorded, usual, options, path), image_size_for(options)
            entries = (_entry(data[name], observed, size, f"{path}: data/{name}") for name in names)
            provenance = Provenance(str(path), split_by="episode groups")
            return observed.noted_in(
                store_from_entries(entries, provenance, with_observations_found(options))
            )


def _observables(demonstration: Group) -> dict[str, Any]:
    arrays = dict(leaves(demonstration.get("obs", {})))
    if _SIMULATOR_STATE in demonstration:
        arrays.setdefault(_SIMULATOR_STATE, demonstration[_SIMULATOR_STATE])
    return arrays


def _entry(demonstration: Group, observed: Observed, size: int, place: str) -> dict[str, Any]:
    arrays, following = _observables(demonstration), dict(leaves(demonstration.get("next_obs", {})))
    if absent := [key for key in observed.keys if key not in arrays]:
        raise UserError(f"{place} has no obs/{absent[0]}, unlike the first. Add it, or choose other keys.")
    for group in (arrays, following):
        for key in group.keys() & set(observed.cameras):
            group[key] = frames_of(group[key], shrunk_shape(group[key].shape[1:], size), f"{place}: {key}")
    entry = {key: demonstration[key] for key in demonstration if key not in ("obs", "next_obs")}
    entry["observations"] = observed.taken_from(arrays)
    if following.keys() >= set(observed.keys):
        entry["next_observations"] = observed.taken_from(following)
    # The flag stays set from a success on, while the recording goes on.
    if len(entry.get("dones", ())):
        entry["dones"] = bool(entry["dones"][-1])
    return entry
