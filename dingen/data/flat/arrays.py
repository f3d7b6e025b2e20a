"""Dicts of arrays, as HDF5 files, archives and pickles hold them: flat, or with an axis of episodes."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from dingen.data.flat.columns import Column, as_array, joined
from dingen.data.flat.labels import read_label
from dingen.data.flat.roles import FLAGS, PART_KEY, STEP_FLAGS, VECTORS, ColumnMap, find_keys, plain_name
from dingen.data.flat.steps import store_from_steps
from dingen.data.store import EpisodeStore, Provenance
from dingen.envs.nested import is_nested, leaves
from dingen.errors import UserError
from dingen.utils.system.memory import check_fits, memory_limit

_LENGTHS = ("traj_lengths", "trajectory_lengths", "episode_lengths", "path_lengths", "lengths")
_SAMPLED = 256
_SMOOTHER = 1.5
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
    time, keys = keys.pop("time", None), keys | ({"part": [PART_KEY]} if PART_KEY in arrays else {})
    used = {key: arrays[key] for role_keys in keys.values() for key in role_keys}
    # Times that cannot be read, such as pickled dates, are no reason to refuse the steps.
    with suppress(UserError):
        if time:
            used[time[0]], keys["time"] = arrays[time[0]], time
    lengths = next((arrays[others[name]] for name in _LENGTHS if name in others), None)
    axes = _axes_of_steps(used, keys, lengths, place)
    warnings: list[str] = []
    if _has_one_env(used, keys, axes):
        used = {key: _mapped(value, _without_env_axis) for key, value in used.items()}
    if _has_episode_axis(used, keys, axes, place):
        mask = next((arrays[others[name]] for name in ("mask", "attention_mask") if name in others), None)
        used, keys, warnings = _flattened(used, keys, (axes[0], axes[1]), mask, lengths, place)
    else:
        if lengths is not None and not {"episode", "episode_ends"} & set(keys):
            name = next(others[name] for name in _LENGTHS if name in others)
            used[name], keys["episode_ends"] = _ends_of(lengths, axes[0], name, place), [name]
        if "masks" in others:
            _apply_bootstrap_masks(used, keys, arrays[others["masks"]], axes[0], place)
    store = store_from_steps(used, keys, provenance, horizon, exact).warned(*warnings)
    if "episode_returns" in others and store.has_rewards:
        store = _cross_checked(store, Column(arrays[others["episode_returns"]], "episode_returns", place))
    return store


def store_from_parts(
    parts: Sequence[Mapping[Any, Any]], provenance: Provenance, columns: ColumnMap, horizon: int | None
) -> EpisodeStore | None:
    """Find the episodes in dicts of flat arrays laid end to end. Returns None if they cannot be joined."""
    keys = find_keys(parts[0], columns, provenance.origin)
    names = [key for role_keys in keys.values() for key in role_keys]
    has_side_arrays = {*_LENGTHS, "masks"} & set(map(plain_name, parts[0]))
    if has_side_arrays or any(set(part) != set(parts[0]) for part in parts):
        return None
    pieces, size = {name: [part[name] for part in parts] for name in names}, 0
    actions = pieces[keys["actions"][0]]
    if not all(getattr(piece, "shape", ()) for piece in actions):
        return None
    for chunks in pieces.values():
        shapes = [getattr(piece, "shape", ()) for piece in chunks]
        if [shape[:1] for shape in shapes] != [piece.shape[:1] for piece in actions]:
            return None
        if len({shape[1:] for shape in shapes}) > 1:
            return None
        if (size := size + sum(piece.nbytes for piece in chunks)) > memory_limit():
            return None
    whole = {name: np.concatenate([piece[:] for piece in chunks]) for name, chunks in pieces.items()}
    whole[PART_KEY] = np.repeat(np.arange(len(parts)), [len(piece) for piece in actions])
    return store_from_arrays(whole, provenance, columns, horizon)


def _axes_of_steps(
    arrays: Mapping[Any, Any], keys: Mapping[str, list[Any]], lengths: Any, place: str
) -> tuple[int, ...]:
    """Return the shape of an array with one value for each step, whether or not the file has one."""
    for role in ("rewards", *STEP_FLAGS):
        if role in keys:
            return as_array(arrays[keys[role][0]], role, place).shape
    seen, actions = (joined(arrays, keys[role], place) for role in ("observations", "actions"))
    labels = read_label(arrays[keys["episode"][0]], len(actions), "", place) if "episode" in keys else None
    has_repeated_label = labels is not None and len(np.unique(labels)) < len(labels)
    # One image may have as many channels as its action has entries.
    is_image = len(seen.shape) > 3 and len(actions.shape) == 2 and actions.exact(slice(1)).dtype.kind == "f"
    is_flat = has_repeated_label or is_image or (lengths is not None and np.sum(lengths) == len(actions))
    return actions.shape[: 1 if is_flat else 2]


def _has_one_env(arrays: Mapping[Any, Any], keys: Mapping[str, list[Any]], axes: Any) -> bool:
    """Tell whether the arrays are [T, 1, ...], as a vector env of one environment gives them."""
    if axes[1:2] != (1,):
        return False
    seen, taken = (
        getattr(next(leaves(arrays[keys[role][0]]), ("", None))[1], "shape", ())
        for role in ("observations", "actions")
    )
    return len(seen) > 2 and len(taken) > 2 and seen[1:2] == taken[1:2] == (1,)


def _without_env_axis(array: Any) -> Any:
    return array[:, 0] if getattr(array, "shape", ())[1:2] == (1,) else array


def _has_episode_axis(
    arrays: Mapping[Any, Any], keys: Mapping[str, list[Any]], axes: Any, place: str
) -> bool:
    if len(axes) < 2 or axes[1] == 1:
        return False
    first = next((leaf for _, leaf in leaves(arrays[keys["observations"][0]])), None)
    shape = as_array(first, "observations", place).shape
    return len(shape) > 2 and shape[0] == axes[0] and shape[1] - axes[1] in (0, 1)


def _flattened(
    arrays: Mapping[Any, Any],
    keys: Mapping[str, list[Any]],
    shape: tuple[int, int],
    mask: Any,
    lengths: Any,
    place: str,
) -> tuple[dict[Any, Any], dict[str, list[Any]], list[str]]:
    """Lay [E, T, ...] arrays end to end without their padding."""
    labels = {role: keys[role] for role in ("task", "is_prompt") if role in keys}
    keys = {role: role_keys for role, role_keys in keys.items() if role in (*VECTORS, "rewards", *FLAGS)}
    keys.pop("is_prompt", None)
    grids = {
        key: _grid(arrays[key], str(key), shape, place) for role_keys in keys.values() for key in role_keys
    }
    seen = keys["observations"][0]
    if next(leaves(grids[seen]))[1].shape[1] > shape[1]:
        keys["next_observations"] = ["the following observation"]
        grids["the following observation"] = _mapped(grids[seen], lambda grid: grid[:, 1:])
        grids[seen] = _mapped(grids[seen], lambda grid: grid[:, :-1])
    warnings, is_padded = [], mask is not None or lengths is not None
    real, is_turned = np.ones(shape, dtype=bool), False
    if mask is not None:
        real = _grid(mask, "mask", shape, place)[:, : shape[1]].reshape(shape) != 0
    elif lengths is not None:
        real = np.arange(shape[1]) < Column(lengths, "lengths", place).require_scalars().read()
    elif is_turned := _is_time_major(grids, keys):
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
    for role, (key,) in labels.items():
        label = np.asarray(arrays[key][...] if hasattr(arrays[key], "shape") else arrays[key])
        if label.shape[:2] == shape and label.size == real.size:
            grid = label.reshape(shape)
            flat[key], keys[role] = (grid.T if is_turned else grid)[real], [key]
        elif label.size == len(real):
            flat[key], keys[role] = label.reshape(-1)[flat[_BLOCK]], [key]
    return flat, keys | {"env" if has_flags and not is_padded else "episode": [_BLOCK]}, warnings


def _grid(value: Any, name: str, shape: tuple[int, int], place: str) -> Any:
    def loaded(leaf: Any) -> np.ndarray:
        array = as_array(leaf, name, place)
        if array.shape[:2] not in (shape, (shape[0], shape[1] + 1)):
            raise UserError(
                f"{place} has arrays of different lengths: {name} has the shape {array.shape}, where the "
                f"others begin with {shape}. Give each the same episodes and steps."
            )
        check_fits(f"{name} in {place}", 3 * math.prod(array.shape) * array.dtype.itemsize)
        return array[:]

    return _mapped(value, loaded)


def _mapped(value: Any, change: Any) -> Any:
    return {name: change(leaf) for name, leaf in leaves(value)} if is_nested(value) else change(value)


def _is_time_major(grids: Mapping[Any, Any], keys: Mapping[str, list[Any]]) -> bool:
    """Take the surest sign that there is: next observations, flags that fill a line, or smooth motion."""
    first = {role: next(leaves(grids[role_keys[0]]))[1] for role, role_keys in keys.items()}
    now = first["observations"]
    if "next_observations" in first and now.shape == (then := first["next_observations"]).shape:
        return bool((then[:-1] == now[1:]).sum() > (then[:, :-1] == now[:, 1:]).sum())
    flags = [first[role].reshape(first[role].shape[:2]) != 0 for role in FLAGS if role in first]
    flagged = np.any(flags, axis=0) if flags else np.zeros((1, 1), dtype=bool)
    for role, line in (("episode_starts", 0), ("done", -1), ("terminated", -1), ("truncated", -1)):
        if role in first and flagged[line].all() != flagged[:, line].all():
            return bool(flagged[line].all())
    if len(now) == 1:
        return False
    sample = now[:_SAMPLED, :_SAMPLED].astype(np.float64)
    down, across = (np.abs(np.diff(sample, axis=axis)).mean() for axis in (0, 1))
    if max(down, across) > _SMOOTHER * min(down, across):
        return bool(down < across)
    return bool(flagged.any()) and now.shape[0] > now.shape[1] and not flagged[:, -1].all()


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
