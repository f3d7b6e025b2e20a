"""DI-engine's two HDF5 layouts."""

from pathlib import Path
from typing import ClassVar

from dingen.data.flat.arrays import store_from_arrays
from dingen.data.formats.base import ReadOptions
from dingen.data.formats.hdf5.files import Hdf5Layout, open_hdf5
from dingen.data.store import EpisodeStore, Provenance
from dingen.registry import FORMAT_REGISTRY


@FORMAT_REGISTRY.register("di-engine")
class DIEngine(Hdf5Layout):
    """DI-engine's `hdf5` demonstrations: flat obs, next_obs, action, reward and done, often interleaved."""

    rank = 22
    keys: ClassVar[tuple[str, ...]] = ("obs", "action", "reward", "done")

    def read(self, path: Path, options: ReadOptions) -> EpisodeStore:
        """Read the arrays, and find the episodes."""
        with open_hdf5(path) as file:
            return store_from_arrays(file, Provenance(str(path)), options.columns, options.horizon)


@FORMAT_REGISTRY.register("meta_traj")
class MetaTraj(DIEngine):
    """DI-engine's `meta_traj` files: arrays of episodes by steps, with a mask of the real steps."""

    rank = 21
    keys = ("obs", "actions", "rewards", "mask")
