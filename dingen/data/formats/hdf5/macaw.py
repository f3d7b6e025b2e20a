"""MACAW's replay buffers, in which each episode is written backwards."""

from pathlib import Path

import numpy as np

from dingen.data.flat.arrays import store_from_arrays
from dingen.data.flat.columns import Column
from dingen.data.formats.base import ReadOptions
from dingen.data.formats.hdf5.files import Hdf5Layout, open_hdf5
from dingen.data.store import EpisodeStore, Provenance
from dingen.errors import UserError
from dingen.registry import FORMAT_REGISTRY
from dingen.utils.system.memory import take_rows

_STEP_KEYS = ("obs", "next_obs", "actions", "rewards", "terminals")


@FORMAT_REGISTRY.register("macaw")
class Macaw(Hdf5Layout):
    """A MACAW buffer: an HDF5 ring of steps, each episode's last step first."""

    rank = 20
    keys = ("terminal_discounts", "discount_factor")

    def read(self, path: Path, options: ReadOptions) -> EpisodeStore:
        """Cut where an episode's last step lies, and turn each episode round."""
        with open_hdf5(path) as file:
            if missing := [key for key in _STEP_KEYS if key not in file]:
                raise UserError(f"{path} is a MACAW buffer with no '{missing[0]}'. Save it again.")
            arrays = {key: Column(file[key], key, path).read() for key in (*_STEP_KEYS, "terminal_discounts")}
            discount = np.float32(file.scalar("discount_factor"))
        lengths = {len(array) for array in arrays.values()}
        if len(lengths) > 1 or lengths == {0} or arrays["obs"].shape != arrays["next_obs"].shape:
            found = ", ".join(f"{key} {array.shape}" for key, array in arrays.items())
            raise UserError(f"{path} holds no steps, or arrays of different lengths: {found}. Save it again.")
        rows = lengths.pop()
        observations, following = (arrays[key].reshape(rows, -1) for key in ("obs", "next_obs"))
        is_marked = arrays.pop("terminal_discounts").reshape(rows) == discount
        is_last = ~(following == np.roll(observations, 1, axis=0)).all(1)
        # With no discount every row looks marked.
        is_last |= is_marked if discount < 1 else arrays["terminals"].reshape(rows) != 0
        is_last[0] |= not is_last.any()
        # The ring may have wrapped inside an episode, so the rows before the first cut go to the end.
        ring = np.roll(np.arange(rows), -int(is_last.argmax()))
        order = ring[np.lexsort((-np.arange(rows), np.cumsum(is_last[ring])))]
        steps = {key: take_rows(array, order) for key, array in arrays.items()} | {"is_last": is_last[order]}
        store = store_from_arrays(steps, Provenance(str(path)), {}, None, exact=True)
        if remains := int((is_last & ~is_marked).sum()):
            store = store.warned(
                f"{remains} episodes lost their end when the buffer wrapped. They count as truncated."
            )
        return store.described(split_by="terminal_discounts, each episode reversed")
