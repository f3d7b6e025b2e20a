"""Dicts of arrays, as HDF5 files, archives and pickles hold them: flat, or with an axis of episodes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from dingen.data.flat.columns import Column, as_array
from dingen.data.flat.roles import FLAGS, VECTORS, ColumnMap, find_keys, plain_name
from dingen.data.flat.steps import store_from_steps
from dingen.data.store import EpisodeStore, Provenance
from dingen.envs.nested import is_nested, leaves
from dingen.errors import UserError
from dingen.utils.memory import check_fits

_LENGTHS = ("traj_lengths", "trajectory_lengths", "episode_lengths", "path_lengths", "lengths")
_BLOCK = "the first axis"


def store_from_arrays(
    arrays: Mapping[Any, Any],
    provenance: Provenance,
    columns: ColumnMap,
    horizon: int | None,
    exact: bool = False,
) -> EpisodeStore:
    """Find the episodes in a dict of arrays, whatever its keys are called."""
    place = provenance.origin
    keys = find_keys(arrays, columns, place)
    others = {plain_name(key): key for key in arrays}
    used = {key: arrays[key] for own in keys.values() for key in own}
    lengths = next((arrays[others[name]] for name in _LENGTHS if name in others), None)
    rewards = as_array(used[keys["rewards"][0]], "rewards", place)
    warnings: list[str] = []
    if _has_episode_axis(used, keys, rewards.shape, place):
        mask = next((arrays[others[name]] for name in ("mask", "attention_mask") if name in others), None)
        used, keys, warnings = _flattened(used, keys, rewards.shape[:2], mask, lengths, place)
    else:
        if lengths is not None and not {"episode", "episode_ends"} & set(keys):
            name = next(others[name] for name in _LENGTHS if name in others)
            used[name], keys["episode_ends"] = _ends_of(lengths, rewards.shape[0], name, place), [name]
        if "masks" in others:
            _apply_bootstrap_masks(used, keys, arrays[others["masks"]], rewards.shape[0], place)
    store = store_from_steps(used, keys, provenance, horizon, exact).warned(*warnings)
    if "episode_returns" in others:
        store = _cross_checked(store, Column(arrays[others["episode_returns"]], "episode_returns", place))
    return store


def _has_episode_axis(
    arrays: Mapping[Any, Any], keys: Mapping[str, list[Any]], rewards: Any, place: str
) -> bool:
    if len(rewards) < 2 or rewards[1] == 1:
        return False
    first = next((leaf for _, leaf in leaves(arrays[keys["observations"][0]])), None)
    shape = as_array(first, "observations", place).shape
    return len(shape) > 2 and shape[0] == rewards[0] and shape[1] - rewards[1] in (0, 1)


def _flattened(
    arrays: Mapping[Any, Any],
    keys: Mapping[str, list[Any]],
    shape: tuple[int, int],
    mask: Any,
    lengths: Any,
    place: str,
) -> tuple[dict[Any, Any], dict[str, list[Any]], list[str]]:
    """Lay [E, T, ...] arrays end to end without their padding."""
    keys = {role: own for role, own in keys.items() if role in (*VECTORS, "rewards", *FLAGS)}
    keys.pop("is_prompt", None)
    grids = {key: _grid(arrays[key], str(key), shape, place) for own in keys.values() for key in own}
    seen = keys["observations"][0]
    if next(leaves(grids[seen]))[1].shape[1] > shape[1]:
        keys["next_observations"] = ["the following observation"]
        grids["the following observation"] = _mapped(grids[seen], lambda grid: grid[:, 1:])
        grids[seen] = _mapped(grids[seen], lambda grid: grid[:, :-1])
    warnings, is_padded = [], mask is not None or lengths is not None
    real = np.ones(shape, dtype=bool)
    if mask is not None:
        real = _grid(mask, "mask", shape, place)[:, : shape[1]].reshape(shape) != 0
    elif lengths is not None:
        real = np.arange(shape[1]) < Column(lengths, "lengths", place).require_scalars().read()
    elif _is_time_major(grids, keys):
        grids, real = {key: _mapped(grid, lambda g: g.swapaxes(0, 1)) for key, grid in grids.items()}, real.T
        warnings.append("The first axis is time and the second is parallel environments, which were parted.")
    else:
        warnings.append(
            f"The arrays begin with the axes {shape}, which are taken as {shape[0]} runs of {shape[1]} steps."
        )
    flat = {
        key: _mapped(grid, lambda g: g[: real.shape[0], : real.shape[1]][real]) for key, grid in grids.items()
    }
    flat[_BLOCK] = np.nonzero(real)[0]
    has_flags = any(np.any(flat[keys[role][0]]) for role in FLAGS if role in keys)
    return flat, keys | {"env" if has_flags and not is_padded else "episode": [_BLOCK]}, warnings


def _grid(value: Any, name: str, shape: tuple[int, int], place: str) -> Any:
    def loaded(leaf: Any) -> np.ndarray:
        array = as_array(leaf, name, place)
        if array.shape[:2] not in (shape, (shape[0], shape[1] + 1)):
            raise UserError(
                f"{place} has arrays of different lengths: {name} has the shape {array.shape}, where the "
                f"rewards begin with {shape}. Give each the same episodes and steps."
            )
        check_fits(f"{name} in {place}", 3 * math.prod(array.shape) * array.dtype.itemsize)
        return array[:]

    return _mapped(value, loaded)


def _mapped(value: Any, change: Any) -> Any:
    return {name: change(leaf) for name, leaf in leaves(value)} if is_nested(value) else change(value)


def _is_time_major(grids: Mapping[Any, Any], keys: Mapping[str, list[Any]]) -> bool:
    if "next_observations" not in keys:
        return False
    now, then = (next(leaves(grids[keys[role][0]]))[1] for role in ("observations", "next_observations"))
    return now.shape == then.shape and (then[:-1] == now[1:]).sum() > (then[:, :-1] == now[:, 1:]).sum()


def _ends_of(lengths: Any, rows: int, name: str, place: str) -> np.ndarray:
    counts = Column(lengths, name, place).require_scalars().read().reshape(-1).astype(np.int64)
    if counts.sum() != rows or (counts < 1).any():
        raise UserError(
            f"{place}: {name} adds up to {counts.sum():,}, but there are {rows:,} steps. Correct it."
        )
    ends = np.zeros(rows, dtype=bool)
    ends[np.cumsum(counts) - 1] = True
    return ends


def _apply_bootstrap_masks(
    arrays: dict[Any, Any], keys: dict[str, list[Any]], masks: Any, rows: int, place: str
) -> None:
    """`masks` is false at a true terminal alone, so any other end flag then means "done"."""
    column = Column(masks, "masks", place)
    if column.shape != (rows, 1) or "truncated" in keys:
        return
    if "terminated" in keys:
        keys.setdefault("done", keys["terminated"])
    arrays["masks"], keys["terminated"] = ~column.flags(), ["masks"]


def _cross_checked(store: EpisodeStore, stated: Column) -> EpisodeStore:
    if stated.shape == (len(store), 1) and np.allclose(stated[:][:, 0], store.returns, rtol=1e-3, atol=1e-3):
        return store
    return store.warned(
        f"The file's {len(stated):,} episode_returns are not the sums of the rewards in the {len(store):,} "
        "episodes that were found."
    )
