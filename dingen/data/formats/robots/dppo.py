"""DPPO's archives, whose states and actions were scaled by ranges that lie in a file beside them."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from dingen.errors import UserError

_RANGES = {"states": "obs", "actions": "action"}
# DPPO adds it to each range before it divides.
_EPSILON = 1e-6
_LARGEST_SCALED = 1.001


def ranges_file(path: Path, arrays: Mapping[str, np.ndarray]) -> Path | None:
    """Return the `normalization.npz` of an archive in DPPO's layout. Their names may share a prefix."""
    if not {*_RANGES, "traj_lengths"} <= set(arrays):
        return None
    prefix = re.sub(r"(train|val)$", "", path.stem)
    candidates = (path.with_name(f"{start}normalization.npz") for start in (prefix, ""))
    return next((file for file in candidates if file.is_file()), None)


def unscaled(
    arrays: Mapping[str, np.ndarray], ranges: Mapping[str, np.ndarray], file: Path
) -> tuple[dict[str, np.ndarray], str]:
    """Return the states and actions in the env's own units, unless they are so already, and a warning."""
    scaled, restored = {key: arrays[key] for key in _RANGES}, {}
    if any(np.abs(values).max(initial=0) > _LARGEST_SCALED for values in scaled.values()):
        return {}, f"The states or actions go beyond ±1, so they are not scaled, and {file.name} is not used."
    for key, name in _RANGES.items():
        low, high = (ranges.get(f"{name}_{end}") for end in ("min", "max"))
        if low is None or high is None or not low.shape == high.shape == scaled[key].shape[1:]:
            raise UserError(
                f"{file} has no {name}_min and {name}_max of the shape of the {key} beside it, "
                f"{scaled[key].shape[1:]}. Use the one that was made with them, or move it away."
            )
        restored[key] = (scaled[key].astype(np.float64) + 1) / 2 * (high - low + _EPSILON) + low
    return restored, f"The states and actions are scaled back to the env's units by {file.name}."
