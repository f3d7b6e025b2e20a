"""From a dict of arrays with a row for each step to a store."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dingen.data.flat.clocks import clock_readings
from dingen.data.flat.columns import Column, joined
from dingen.data.flat.cutting import Cuts, Log, find_episodes, repeats_at_ends
from dingen.data.flat.labels import read_label, task_ids
from dingen.data.flat.ordering import Clock, Rows, arrange, clock_warnings, episode_numberings
from dingen.data.flat.roles import END_FLAGS, FLAGS, VECTORS, plain_name
from dingen.data.store import EpisodeStore, Provenance, no_rewards, offsets_of
from dingen.data.terminals import terminated_by
from dingen.envs.camera_rows import CameraRows
from dingen.errors import UserError
from dingen.utils.system.memory import row_chunks, take_rows


def store_from_steps(
    arrays: Mapping[Any, Any],
    keys: Mapping[str, list[Any]],
    provenance: Provenance,
    horizon: int | None,
    exact: bool = False,
) -> EpisodeStore:
    """Find the episodes. `keys` says which arrays play each role; `exact` vouches for the flags."""
    place = provenance.origin
    columns = {
        role: joined(arrays, keys[role], place) for role in (*VECTORS, "rewards", *FLAGS) if role in keys
    }
    rows = _check_lengths(columns, place)
    flags = {role: columns[role].flags() for role in FLAGS if role in columns}
    labels = {
        role: label
        for role in ("episode", "task", "env", "part")
        if role in keys
        and (label := read_label(arrays[keys[role][0]], rows, keys[role][0], place)) is not None
    }
    names = {role: "+".join(map(str, keys[role])) for role in (*columns, *labels)}
    (clock, warnings), parts = _clock(arrays, keys, rows, place), labels.pop("part", None)
    observations, following = _observations(columns, flags, labels, rows, place)
    steps = {"actions": columns["actions"].read()}
    if "rewards" in columns:
        steps["rewards"] = columns["rewards"].read().reshape(rows)
    if "is_prompt" in flags:
        labels["is_prompt"] = flags.pop("is_prompt")
    are_equal = partial(_are_equal, [observations, *steps.values()])
    marks = Rows(place, labels, names, _flagged_ends(flags, rows), are_equal, following is not None)
    if parts is not None and "episode" in labels:
        labels["part"] = episode_numberings(marks, clock, parts)
        if labels["part"].any():
            warnings.append(
                f"The files use the same values of {names['episode']} again. They count as other episodes."
            )
        else:
            del labels["part"]
    arranged = arrange(marks, clock)
    if (order := arranged.order) is not None:
        observations = take_rows(observations, order)
        following = following and Column(take_rows(following.observations(), order), following.name, place)
        flags, labels = (
            {role: column[order] for role, column in by_role.items()} for by_role in (flags, labels)
        )
        steps = {name: take_rows(column, order) for name, column in steps.items()}
    steps.setdefault("rewards", no_rewards(len(arranged.group_ends)))
    names.setdefault("next_observations", names["observations"])
    log = Log(
        place,
        observations,
        steps["rewards"],
        following,
        flags,
        names,
        arranged.group_ends,
        arranged.clock,
        exact,
    )
    warnings += [*arranged.warnings, *columns["observations"].warnings, *columns["actions"].warnings]
    provenance = replace(
        provenance,
        discrete=provenance.discrete or columns["actions"].is_whole_number,
        observation_parts=provenance.observation_parts or columns["observations"].parts,
        warnings=(*provenance.warnings, *warnings),
    )
    return _cut_store(log, steps, labels, find_episodes(log, horizon), provenance)


def _clock(
    arrays: Mapping[Any, Any], keys: Mapping[str, list[Any]], rows: int, place: str
) -> tuple[Clock | None, list[str]]:
    """Read `step`, or else `time`, which is only a hint and so is never the cause of a refusal."""
    if not (key := (keys.get("step") or keys.get("time") or [None])[0]):
        return None, []
    try:
        if (labels := read_label(arrays[key], rows, key, place)) is None:
            return None, []
        readings = clock_readings(labels, key, place)
    except UserError as error:
        if "step" in keys:
            raise
        return None, [f"The rows are not ordered by {key}. {error}"]
    if readings is None:
        return None, [
            f"The order of values such as '{labels[0]}' in {key} is not known, so the file's order is "
            "kept. To sort by them, write numbers, or times such as 2024-05-31T14:00:00."
        ]
    is_time = "time" in keys or (plain_name(key) in ("t", "ts") and labels.dtype.kind not in "iuf")
    return Clock(str(key), readings, labels, not is_time), []


def _are_equal(columns: Sequence[np.ndarray], first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The narrowest column goes first, so that few observations are read."""
    is_equal = np.ones(len(first), dtype=bool)
    for column in reversed(columns):
        pairs = np.flatnonzero(is_equal)
        for chunk in row_chunks((len(pairs), *column.shape[1:])):
            block = pairs[chunk]
            is_equal[block] = (column[first[block]] == column[second[block]]).reshape(len(block), -1).all(1)
    return is_equal


def _check_lengths(columns: Mapping[str, Column], place: str) -> int:
    if not any(len(column) for column in columns.values()):
        raise UserError(
            f"{place} holds no steps: its arrays are empty. Use a file with at least one episode."
        )
    rows = len(columns["rewards"].require_scalars() if "rewards" in columns else columns["actions"])
    may_be_longer = () if "next_observations" in columns else ("observations",)
    if not rows or any(
        len(c) < rows if role in may_be_longer else len(c) != rows for role, c in columns.items()
    ):
        raise _unequal(columns, place)
    if "next_observations" in columns and columns["next_observations"].shape != columns["observations"].shape:
        raise UserError(f"{place}: the next observations differ in shape from the observations. Match them.")
    return rows


def _unequal(columns: Mapping[str, Column], place: str) -> UserError:
    found = ", ".join(f"{len(column):,} {column.name}" for column in columns.values())
    return UserError(f"{place} has arrays of different lengths: {found}. Give each a row for every step.")


def _observations(
    columns: Mapping[str, Column],
    flags: Mapping[str, np.ndarray],
    labels: Mapping[str, np.ndarray],
    rows: int,
    place: str,
) -> tuple[np.ndarray, Column | None]:
    """Return N observations and their next ones, also where the file or each episode has one more."""
    column = columns["observations"]
    if len(column) == rows:
        return column.observations(), columns.get("next_observations")
    ends = _flagged_ends(flags, rows)
    if "episode" in labels:
        ends[:-1] |= labels["episode"][1:] != labels["episode"][:-1]
    step_rows = np.arange(rows) + np.cumsum(ends) - ends
    if len(column) == step_rows[-1] + 2:
        every = column.observations()
        return take_rows(every, step_rows), Column(take_rows(every, step_rows + 1), column.name, place)
    if len(column) != rows + 1:
        raise _unequal(columns, place)
    # Only the last episode's final observation is there, which says nothing of the others.
    return column.observations()[:-1], None


def _flagged_ends(flags: Mapping[str, np.ndarray], rows: int) -> np.ndarray:
    ends = np.zeros(rows, dtype=bool)
    is_marked = "episode_ends" in flags and flags["episode_ends"].any()
    for role in ["episode_ends"] if is_marked else flags.keys() & END_FLAGS:
        ends |= flags[role]
    if "episode_starts" in flags:
        ends[:-1] |= flags["episode_starts"][1:]
    return ends


def _cut_store(
    log: Log,
    steps: dict[str, np.ndarray],
    labels: Mapping[str, np.ndarray],
    cuts: Cuts,
    provenance: Provenance,
) -> EpisodeStore:
    all_lengths = np.diff(cuts.lasts, prepend=-1)
    lengths = all_lengths[cuts.kept]
    lasts = (cuts.lasts if cuts.order is None else cuts.order[cuts.lasts])[cuts.kept]
    flags = {role: column[lasts] for role, column in log.flags.items()}
    if "terminated" in flags and "episode_ends" not in flags:
        # In a run of flags, the terminal may be the first.
        ordered = log.flags["terminated"] if cuts.order is None else log.flags["terminated"][cuts.order]
        flags["terminated"] = np.logical_or.reduceat(ordered, cuts.lasts + 1 - all_lengths)[cuts.kept]
    terminated, end_flags, warnings = terminated_by(flags, lengths, log.exact)
    if log.clock:
        warnings += clock_warnings(log.clock if cuts.order is None else log.clock.at(cuts.order), cuts.lasts)
    finals = cuts.successors.after(lasts) if cuts.successors else None
    if not log.exact and cuts.order is None:
        if terminated.any() and repeats_at_ends(log.observations, cuts.lasts):
            terminated = np.zeros_like(terminated)
            warnings.append(
                "After each end flag the next row repeats the observation, so the flags mark no reset. "
                "The episodes count as truncated."
            )
        if cuts.successors and _are_resets(log, cuts.successors.continues, lasts[:-1][~terminated[:-1]]):
            finals = None
            warnings.append(
                f"At each end, {log.names['next_observations']} holds the first observation of the next "
                "episode, as after an automatic reset. It is not used as the final one."
            )
    if finals is not None and isinstance(log.observations, CameraRows):
        finals = CameraRows.of(finals, log.observations.layout, log.names["next_observations"])
    tasks, task_names = task_ids(labels["task"][lasts]) if "task" in labels else (np.zeros_like(lasts), ())
    columns: dict[str, Any] = {"observations": log.observations, **steps}
    if cuts.order is None and cuts.kept[:-1].all():
        columns = {name: column[: lengths.sum()] for name, column in columns.items()}
    else:
        is_kept = np.repeat(cuts.kept, all_lengths)
        rows = np.flatnonzero(is_kept) if cuts.order is None else cuts.order[is_kept]
        columns = {name: take_rows(column, rows) for name, column in columns.items()}
    return EpisodeStore(
        **columns,
        offsets=offsets_of(lengths),
        task_ids=tasks,
        terminated=terminated,
        is_prompt=labels["is_prompt"][lasts] if "is_prompt" in labels else np.zeros_like(terminated),
        final_observations=finals,
        provenance=replace(
            provenance,
            split_by=" and ".join(cuts.rules),
            warnings=(*provenance.warnings, *cuts.warnings, *warnings),
            end_flags=end_flags,
            task_names=task_names,
        ),
    )


def _are_resets(log: Log, continues: np.ndarray, truncated_lasts: np.ndarray) -> bool:
    is_flagged = [flag[truncated_lasts].all() for flag in log.flags.values()]
    return len(truncated_lasts) > 1 and any(is_flagged) and bool(continues[truncated_lasts].all())
