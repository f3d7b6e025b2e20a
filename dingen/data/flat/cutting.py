"""Finding the episodes in a flat log."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dingen.data.flat.links import Successors, chain_order, match_breaks
from dingen.data.flat.ordering import Clock
from dingen.data.flat.roles import how_to_map
from dingen.errors import UserError
from dingen.utils.system.memory import take_rows

HORIZON = "--horizon N (dataset.horizon in a config)"
# With no next observations to go by, flags count as doubled if this share of their runs is.
_DOUBLED_SHARE = 0.75
_PAID_SHARE = 0.9


@dataclass
class Log:
    """N rows in the order that their labels give, with whatever marks they have."""

    place: str
    observations: np.ndarray
    rewards: np.ndarray
    following: Any
    """The next observations as a `Column`, or None."""
    flags: dict[str, np.ndarray]
    """[N] booleans by role."""
    names: dict[str, str]
    """What the file calls each role."""
    group_ends: np.ndarray
    """[N], true on the last row of each task, environment or labelled episode, and of the file."""
    clock: Clock | None = None
    exact: bool = False
    """Whether the writer is known to flag each end once, and nothing else."""


@dataclass
class Cuts:
    """Where the episodes are, once the rows are in `order`."""

    order: np.ndarray | None = None
    lasts: np.ndarray = field(default_factory=lambda: np.zeros(0, dtype=np.int64))
    """Each episode's last row."""
    kept: np.ndarray = field(default_factory=lambda: np.zeros(0, dtype=bool))
    """False for an unfinished episode, which is left out."""
    successors: Successors | None = None
    rules: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def find_episodes(log: Log, horizon: int | None) -> Cuts:
    """Apply the rules in turn: labels, flags, breaks in the next observations, and the horizon."""
    cuts, is_labelled = Cuts(), "episode" in log.names
    flagged, sources = _end_flags(log)
    if log.following is not None:
        cuts.successors = Successors(log.observations, log.following, flagged | log.group_ends)
    if not log.exact and not {"episode_ends", "episode_starts"} & set(log.flags):
        flagged = _without_doubles(flagged, log, cuts)
    closed, stream_ends = flagged, log.group_ends
    if is_labelled and cuts.successors and _is_shuffled(log, cuts.successors):
        cuts.rules.append(log.names["episode"])
        closed = stream_ends = np.logical_or(*_follow_next_observations(log, flagged, cuts))
    elif is_labelled:
        cuts.rules.append(log.names["episode"])
        _check_labelled(log, flagged, sources, cuts)
        closed = _with_restarts(log, flagged | stream_ends, cuts)
    else:
        cuts.rules += sources
        if cuts.successors:
            closed, stream_ends = _follow_next_observations(log, flagged, cuts)
        elif not horizon or (log.clock and log.clock.is_trusted):
            closed = _with_restarts(log, flagged, cuts)
        if horizon:
            closed = _with_horizon(closed, stream_ends, horizon, cuts, log.place)
    cuts.lasts = np.flatnonzero(closed | stream_ends)
    if not cuts.rules:
        _without_ends(log, cuts)
    _leave_out_unfinished(closed, stream_ends, cuts)
    return cuts


def _is_shuffled(log: Log, successors: Successors) -> bool:
    """Tell whether labelled episodes with no clock break in most rows, and go on in other rows."""
    inner = ~log.group_ends
    if log.clock or 2 * (inner & ~successors.continues).sum() <= inner.sum():
        return False
    following = match_breaks(log.observations, successors, log.group_ends, np.zeros_like(inner))[1]
    return bool((following >= 0).mean() > 0.5)


def _with_restarts(log: Log, closed: np.ndarray, cuts: Cuts) -> np.ndarray:
    """End an episode wherever the clock goes back."""
    if log.clock is None:
        return closed
    restarts = np.append(np.diff(log.clock.readings) < 0, False)
    # A time also goes back when it wraps or is set, so it must have restarted at every known end.
    if cuts.rules and not log.clock.is_trusted and set(restarts[:-1][closed[:-1]].tolist()) != {True}:
        return closed
    if not (count := int((restarts & ~closed & ~log.group_ends).sum())):
        return closed | restarts
    if cuts.rules:
        cuts.warnings.append(
            f"{count:,} episodes end with no flag or new label, where {log.clock.name} goes back. They count "
            "as truncated."
        )
    cuts.rules.append(f"restarts of {log.clock.name}")
    return closed | restarts | log.group_ends


def _end_flags(log: Log) -> tuple[np.ndarray, list[str]]:
    flags = log.flags
    if "episode_ends" in flags and flags["episode_ends"].any():
        return flags["episode_ends"], [log.names["episode_ends"]]
    if "episode_starts" in flags and flags["episode_starts"].any():
        return np.append(flags["episode_starts"][1:], True) | log.group_ends, [log.names["episode_starts"]]
    roles = [role for role in ("terminated", "done", "truncated") if role in flags and flags[role].any()]
    flagged = np.zeros(len(log.observations), dtype=bool)
    for role in roles:
        flagged |= flags[role]
    return flagged, list(dict.fromkeys(log.names[role] for role in roles))


def _without_doubles(flagged: np.ndarray, log: Log, cuts: Cuts) -> np.ndarray:
    """Let flags on several rows running end one episode, at the last of them."""
    early = np.append(flagged[:-1] & flagged[1:], False) & ~log.group_ends
    if cuts.successors:
        early &= cuts.successors.continues
    if not early.any() or flagged.all():
        return flagged
    run_lasts = np.flatnonzero(flagged & ~early)
    is_long = early[run_lasts - 1]
    if _mark_a_goal(log, flagged, early):
        cuts.warnings.append(
            f"{early.sum():,} terminals follow another at once, as where every step near a goal is flagged. "
            "Each is kept as an episode of one step, so the mean return is not that of whole attempts."
        )
        return flagged
    # Time limits are flagged once even where terminals are doubled.
    judged = is_long | ~log.flags["truncated"][run_lasts] if "truncated" in log.flags else is_long | True
    is_habit = is_long.sum() > 1 and is_long[judged].mean() >= _DOUBLED_SHARE
    if cuts.successors or is_habit or "episode" in log.names:
        cuts.warnings.append(
            f"{is_long.sum():,} episodes have an end flag on two or more rows running. Each such run ends "
            "one episode, at its last row."
        )
        return flagged & ~early
    cuts.warnings.append(f"{early.sum():,} end flags follow another at once, and make episodes of one step.")
    return flagged


def _mark_a_goal(log: Log, flagged: np.ndarray, early: np.ndarray) -> bool:
    """Tell flags that each pay for a success from a flag that is written twice, or that marks padding."""
    in_runs = early | np.roll(early, 1)
    if (log.rewards[in_runs] > np.quantile(log.rewards[~flagged], _PAID_SHARE)).mean() >= _PAID_SHARE:
        return bool(np.ptp(log.rewards[in_runs]) == 0 or (early[1:] & early[:-1]).any())
    return False


def _check_labelled(log: Log, flagged: np.ndarray, sources: list[str], cuts: Cuts) -> None:
    if inner := int((flagged & ~log.group_ends).sum()):
        cuts.rules += sources
        cuts.warnings.append(
            f"{inner:,} end flags lie inside rows with one value of {log.names['episode']}. They end an "
            "episode too."
        )
    flags_every_end = flagged.any() and {"truncated", "done"} & set(log.flags)
    if flags_every_end and (unflagged := int((log.group_ends & ~flagged).sum())):
        cuts.warnings.append(
            f"{unflagged:,} episodes have no end flag, unlike the others. They count as truncated. Check "
            "that the file is whole, and that no label is misspelt."
        )
    if cuts.successors and (odd := int((~cuts.successors.continues & ~flagged & ~log.group_ends).sum())):
        cuts.warnings.append(
            f"In {odd:,} rows, {log.names['next_observations']} is not the observation of the episode's "
            "following row. The following row is used. Check for missing or disordered rows."
        )


def _follow_next_observations(log: Log, flagged: np.ndarray, cuts: Cuts) -> tuple[np.ndarray, np.ndarray]:
    """Return the finished episodes' last rows and the streams' last rows, both in `cuts.order`."""
    assert cuts.successors is not None
    name, ends = log.names["next_observations"], flagged | log.group_ends
    breaks = ~cuts.successors.continues & ~ends
    if not (count := int(breaks.sum())):
        return flagged, log.group_ends
    lasts, following, unsure = match_breaks(log.observations, cuts.successors, ends, flagged)
    groups = np.searchsorted(np.flatnonzero(log.group_ends), lasts)
    following[groups[following] != groups] = -1
    if 2 * (links := int((following >= 0).sum())) > count:
        cuts.order, chain_ends = chain_order(lasts, following)
        cuts.rules = [f"following {name}"]
        cuts.warnings.append(
            f"The rows are interleaved, as parallel environments write them. Episodes were rebuilt by "
            f"matching {name} to the observation of another row, in {links:,} places."
            + (f" In {unsure:,} several rows matched, and the nearest was taken." if unsure else "")
        )
        return flagged[cuts.order], chain_ends
    if 2 * count > len(breaks):
        cuts.warnings.append(
            f"In {count:,} of {len(breaks):,} rows, {name} is not the following row's observation, so the "
            "rows count as separate transitions, and returns mean little. If they are in order, ignore "
            f"that key with {how_to_map('next_observations', '')}."
        )
    elif cuts.rules:
        cuts.warnings.append(
            f"{count:,} episodes end with no flag, where {name} breaks. They count as truncated."
        )
    cuts.rules.append(f"breaks in {name}")
    # Where ends go unflagged, the one at the end of the file does too.
    return ends | breaks, log.group_ends


def _with_horizon(
    closed: np.ndarray, stream_ends: np.ndarray, horizon: int, cuts: Cuts, place: str
) -> np.ndarray:
    lasts = np.flatnonzero(closed | stream_ends)
    lengths, limited = np.diff(lasts, prepend=-1), closed.copy()
    for last, length in zip(
        lasts[lengths >= horizon].tolist(), lengths[lengths >= horizon].tolist(), strict=True
    ):
        limited[last - length + horizon : last + 1 : horizon] = True
    if (limited != closed).any():
        cuts.rules.append(f"a horizon of {horizon}")
    elif not cuts.rules and cuts.successors is None:
        raise UserError(
            f"{place}: the horizon is {horizon}, but the file has no end flag and at most {lengths.max()} "
            "rows in a run. Give the length of an episode."
        )
    return limited


def _without_ends(log: Log, cuts: Cuts) -> None:
    if cuts.successors is None:
        raise UserError(
            f"{log.place} does not say where episodes end: it has no end flag that is set, no episode "
            "numbers and no next observations. Name the column that numbers them with "
            f"{how_to_map('episode')}, or give their length with {HORIZON}."
        )
    cuts.rules.append(f"breaks in {log.names['next_observations']}")
    cuts.warnings.append(
        f"No end flag is set and {log.names['next_observations']} never breaks, so the rows count as one "
        f"episode for each task. If they are several, give their length with {HORIZON}."
    )


def _leave_out_unfinished(closed: np.ndarray, stream_ends: np.ndarray, cuts: Cuts) -> None:
    finished, lengths = closed[cuts.lasts], np.diff(cuts.lasts, prepend=-1)
    cuts.kept = np.ones_like(finished)
    if finished.all() or not finished.any():
        return
    if cuts.order is None:
        # A task or an environment with no flag at all is not a remainder of anything.
        dropped = ~finished & ~np.append(True, stream_ends[cuts.lasts[:-1]])
    else:
        dropped = ~finished & (lengths < lengths[finished].max()) & (finished.mean() >= 0.5)
    cuts.kept = ~dropped
    if dropped.any():
        cuts.warnings.append(
            f"{lengths[dropped].sum():,} trailing rows follow the last end of an episode. They are "
            "unfinished, and were left out."
        )
    if unflagged := int((~finished & ~dropped).sum()):
        cuts.warnings.append(f"{unflagged:,} episodes have no end flag. They count as truncated.")


def repeats_at_ends(observations: np.ndarray, lasts: np.ndarray) -> bool:
    """Tell whether each episode begins where the one before it stood, so that nothing was ever reset."""
    inner = lasts[:-1][np.diff(lasts, prepend=-1)[:-1] > 1]
    if len(inner) < 3:
        return False
    before, at, after = (
        take_rows(observations, inner + shift).reshape(len(inner), -1) for shift in (-1, 0, 1)
    )
    return bool((at == after).all() and (at == before).all(1).mean() < 0.5 and (at != at[0]).any())
