"""DPPO's archives, whose states and actions were scaled by ranges that lie in a file beside them."""

import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TypeAlias

import numpy as np

from dingen.errors import UserError

_Arrays: TypeAlias = Mapping[str, np.ndarray]

_RANGES = {"states": "obs", "next_states": "obs", "actions": "action"}
# DPPO adds it to each range before it divides.
_EPSILON = 1e-6
_LARGEST_SCALED = 1.001


def unscaled(
    path: Path, arrays: _Arrays, opened: Callable[[Path], AbstractContextManager[_Arrays]]
) -> tuple[dict[str, np.ndarray], tuple[str, ...]]:
    """Return the arrays that are to replace scaled ones, and a warning. Another layout gives neither."""
    if not {"states", "actions", "traj_lengths"} <= set(arrays) or not arrays["traj_lengths"].size:
        return {}, ()
    scaled, file = {key: arrays[key] for key in _RANGES if key in arrays}, _ranges_file(path)
    if any(np.abs(scaled[key]).max(initial=0) > _LARGEST_SCALED for key in ("states", "actions")):
        unused = "The states or actions go beyond ±1, so they are not scaled, and {} is not used."
        return {}, (unused.format(file.name),) if file else ()
    if file is None:
        return {}, (
            "All states and actions lie in ±1. If DPPO scaled them, put normalization.npz beside it.",
        )
    with opened(file) as ranges:
        restored = {key: _restored(key, values, ranges, file) for key, values in scaled.items()}
    return restored, (f"The states and actions are scaled back to the env's units by {file.name}.",)


def _ranges_file(path: Path) -> Path | None:
    """The two names may share a prefix."""
    prefix = re.sub(r"(train|val)$", "", path.stem)
    candidates = (path.with_name(f"{start}normalization.npz") for start in (prefix, ""))
    return next((file for file in candidates if file.is_file()), None)


def _restored(key: str, scaled: np.ndarray, ranges: _Arrays, file: Path) -> np.ndarray:
    low, high = (ranges.get(f"{_RANGES[key]}_{end}") for end in ("min", "max"))
    if low is None or high is None or not low.shape == high.shape == scaled.shape[1:]:
        raise UserError(
            f"{file} has no {_RANGES[key]}_min and {_RANGES[key]}_max of the shape of the {key} beside it, "
            f"{scaled.shape[1:]}. Use the one that was made with them, or move it away."
        )
    return (scaled.astype(np.float64) + 1) / 2 * (high - low + _EPSILON) + low
