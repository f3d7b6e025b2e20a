"""Putting a log's rows in their true order, by their labels and their clock."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from dingen.data.flat.roles import how_to_map, plain_name
from dingen.errors import UserError

_REGULAR_SHARE = 0.75
_DATE = re.compile(r"(?<![\d.])\d{4}\b|\d+[./-]\w+[./-]\d+")
_LEAST_UNIX_TIME = 1e9
_HOUR = 3600


@dataclass
class Clock:
    """The column that orders the rows."""

    name: str
    readings: np.ndarray
    """[N] numbers that rise with time."""
    labels: np.ndarray
    """[N], as the file has them."""
    is_trusted: bool
    """Whether it overrules the file's order, as a step counter does. A time may wrap or be set back."""

    @property
    def has_dates(self) -> bool:
        """Whether it tells the date, and so is neither a duration nor a countdown."""
        first, kind = self.labels[0], self.labels.dtype.kind
        return bool(
            _DATE.search(first) if kind == "U" else first > _LEAST_UNIX_TIME if kind in "iuf" else kind == "M"
        )

    def at(self, rows: np.ndarray) -> "Clock":
        """Return the clock of these rows."""
        return replace(self, readings=self.readings[rows], labels=self.labels[rows])


@dataclass
class Arrangement:
    """The rows to keep, in their true order."""

    order: np.ndarray | None
    """None if every row is kept where it is."""
    group_ends: np.ndarray
    """In that order, true on the last row of each task, environment or labelled episode."""
    clock: Clock | None = None
    """In that order, if it can be trusted."""
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Rows:
    """What a log's N rows say of their order."""

    place: str
    labels: Mapping[str, np.ndarray]
    """By role: task, env, episode and is_prompt."""
    names: Mapping[str, str]
    ends: np.ndarray
    """[N], true where an end flag is set."""
    are_equal: Callable[[np.ndarray, np.ndarray], np.ndarray]
    """Tells for pairs of row numbers whether their steps are the same."""
    has_successors: bool


def arrange(rows: Rows, clock: Clock | None) -> Arrangement:
    """Bring rows with equal labels together, as the groups first appear, and order each by the clock."""
    groups, warnings = _groups(rows), []
    is_interleaved = (groups[1:] < groups[:-1]).any()
    if not (clock or is_interleaved):
        # Sorting would take several integers a row, for which a very large file has no room.
        return Arrangement(None, np.append(groups[1:] != groups[:-1], True))
    order = np.argsort(groups, kind="stable")
    fix = f"name the column that orders them with {how_to_map('step')}"
    if is_interleaved:
        kept = "" if clock else f" Within each, the file's order is kept: to change it, {fix}."
        names = " and ".join(rows.names[role] for role in rows.labels)
        warnings.append(f"The rows are interleaved. Episodes were rebuilt from {names}.{kept}")
    if clock and (doubt := _doubt(rows, clock, order, groups)):
        warnings.append(f"{clock.name} {doubt}, so the rows are not ordered by it. If that is wrong, {fix}.")
        clock = None
    if clock:
        order = _by_clock(rows, clock, order, groups, warnings)
    group_ends = np.append(np.diff(groups[order]) != 0, True)
    is_changed = len(order) < len(groups) or (np.diff(order) != 1).any()
    return Arrangement(order if is_changed else None, group_ends, clock and clock.at(order), warnings)


def episode_numberings(rows: Rows, clock: Clock | None, parts: np.ndarray) -> np.ndarray:
    """Count for each row how often the files of a log, `parts` [N], have begun to number episodes anew."""
    groups, numberings = _groups(rows), np.zeros_like(parts)
    if clock:
        # Rows that were dealt out among the files still fit together by their clock.
        by_time = np.lexsort((clock.readings, groups))
        advances = _advances(clock, by_time, groups)
        crosses = (np.diff(parts[by_time]) != 0) & ~np.isnan(advances)
        if _irregular(advances)[crosses].sum() <= (1 - _REGULAR_SHARE) * crosses.sum():
            return numberings
    seen, last, starts = set[int](), -1, np.flatnonzero(np.diff(parts, prepend=-1))
    for start, part in zip(starts, np.split(groups, starts[1:]), strict=True):
        episodes = part[np.diff(part, prepend=-1) != 0].tolist()
        if len(set(episodes)) < len(episodes):
            return np.zeros_like(parts)  # Interleaved episodes may all go on in the next file.
        if seen.intersection(episodes[episodes[0] == last :]):
            seen, numberings[start] = set(), 1
        seen.update(episodes)
        last = episodes[-1]
    return np.cumsum(numberings)


def _groups(rows: Rows) -> np.ndarray:
    """Return for each row the number of the first row of its group."""
    begins = np.zeros(len(rows.ends), dtype=bool)
    for column in rows.labels.values():
        begins[1:] |= column[1:] != column[:-1]
    if "episode" not in rows.labels and not (begins[1:] & ~rows.ends[:-1]).any():
        groups = begins.astype(np.int64)
        return np.cumsum(groups, out=groups)
    groups = np.zeros(len(begins), dtype=np.int64)
    for column in rows.labels.values():
        values, numbers = np.unique(column, return_inverse=True)
        _, firsts, groups = np.unique(groups * len(values) + numbers, return_index=True, return_inverse=True)
    return firsts[groups]


def _advances(clock: Clock, order: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return how far the clock moves from each row to the next, with NaN from one group to another."""
    return np.where(np.diff(groups[order]) == 0, np.diff(clock.readings[order]), np.nan)


def _sorted(clock: Clock, order: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return order[np.lexsort((clock.readings[order], groups[order]))]


def _irregular(advances: np.ndarray) -> np.ndarray:
    """Mark the advances that are more than a quarter away from the median."""
    median = np.quantile(forward, 0.5, method="lower") if len(forward := advances[advances > 0]) else -1
    return np.abs(advances - median) >= median / 4


def _doubt(rows: Rows, clock: Clock, order: np.ndarray, groups: np.ndarray) -> str | None:
    advances, ends = _advances(clock, order, groups), rows.ends[order]
    falls, rises = (advances < 0).sum(), (advances > 0).sum()
    if not falls + rises and (advances == 0).any():
        return "never changes within an episode"
    if _only_restarts(rows, clock, order, advances):
        return None
    is_sure = clock.is_trusted or clock.has_dates
    if falls > 2 * rises:
        runs_on = np.append(advances <= 0, False)
        at_lasts, at_firsts = ends[~runs_on].sum(), ends[~np.roll(runs_on, 1)].sum()
        if at_lasts > at_firsts:
            return "counts down to the end flags"
        episodes = rows.labels.get("episode", groups)
        episodes_fall = (episodes[1:] < episodes[:-1]).sum() > (episodes[1:] > episodes[:-1]).sum()
        return None if is_sure or at_firsts > at_lasts or episodes_fall else "falls, as a countdown does"
    may_be_duration = (
        not is_sure and plain_name(clock.name) in ("time", "times") and clock.labels.dtype.kind != "U"
    )
    wanders = 3 * min(falls, rises) >= falls + rises
    if may_be_duration and wanders and not _sorting_mends(rows, clock, order, groups):
        return "rises and falls, as a duration does"
    return None


def _only_restarts(rows: Rows, clock: Clock, order: np.ndarray, advances: np.ndarray) -> bool:
    """Tell whether each fall begins an episode: after an end flag, or with no labels at the first reading."""
    falls = np.flatnonzero(advances < 0)
    is_at_start = (clock.readings[order[falls + 1]] == clock.readings[order[0]]) & (
        "episode" not in rows.labels
    )
    return bool((rows.ends[order[falls]] | is_at_start).all())


def _sorting_mends(rows: Rows, clock: Clock, order: np.ndarray, groups: np.ndarray) -> bool:
    """Tell whether the clock ticks evenly once sorted, and the disorder is not that of a clock that wraps."""
    advances, by_time = _advances(clock, order, groups), _sorted(clock, order, groups)
    before = _irregular(advances)
    # Misplaced rows also make it jump ahead. One that only falls has wrapped, or left summer time.
    is_sure = clock.is_trusted or (clock.has_dates and (advances < -_HOUR).any())
    if not (is_sure or (before & (advances > 0)).any()):
        return False
    by_time = np.delete(by_time, _repeats(rows, clock, by_time, groups)[0])
    after = _irregular(_advances(clock, by_time, groups))
    return bool(2 * after.sum() < before.sum() and after.mean() <= 1 - _REGULAR_SHARE)


def _repeats(rows: Rows, clock: Clock, order: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return the places in `order` that copy the row before, and whether the clock repeats nowhere else."""
    places = np.flatnonzero(_advances(clock, order, groups) == 0) + 1
    is_copy = rows.are_equal(order[places], order[places - 1])
    return places[is_copy], bool(is_copy.all())


def _by_clock(
    rows: Rows, clock: Clock, order: np.ndarray, groups: np.ndarray, warnings: list[str]
) -> np.ndarray:
    advances = _advances(clock, order, groups)
    falls, rises = (advances < 0).sum(), (advances > 0).sum()
    if not (falls or (advances == 0).any()):
        return order
    # Turning the file round first also puts rows with equal times, and whole episodes, in their order.
    if is_reversed := falls > rises and not _only_restarts(rows, clock, order, advances):
        order = np.lexsort((-np.arange(len(groups)), groups))
    # Under a clock that is slower than the steps, equal rows are steps on which nothing moved.
    copies, are_all_copies = _repeats(rows, clock, order, groups)
    counts_steps = clock.is_trusted and re.search("step", clock.name, re.IGNORECASE)
    is_coarse = not counts_steps and not (are_all_copies and 4 * len(copies) <= len(order))
    is_disordered = (clock.is_trusted and "episode" in rows.labels) or (
        not _only_restarts(rows, clock, order, _advances(clock, order, groups))
        and (3 * min(falls, rises) > falls + rises or _sorting_mends(rows, clock, order, groups))
    )
    by_time = _sorted(clock, order, groups)
    sorted_copies, can_sort = _repeats(rows, clock, by_time, groups)
    if is_disordered and can_sort:
        order, copies = by_time, sorted_copies
    elif not can_sort:
        copies = copies[~rows.ends[order[copies]]]
    if len(copies) and not is_coarse:
        first = f"{clock.name} {clock.labels[order[copies[0]]]}"
        warnings.append(
            f"{len(copies):,} rows are duplicates of others, the first at {first}. They were left out."
        )
        order = np.delete(order, copies)
    if not can_sort and (clock.is_trusted or (is_disordered and clock.has_dates)):
        _require_runs(rows, clock, order, groups)
    if (np.diff(order)[np.diff(groups[order]) == 0] < 0).any():
        state = "newest first" if is_reversed and 3 * rises < falls else "out of order"
        warnings.append(f"The rows are {state}. They were put in the order of {clock.name}.")
    return order


def _require_runs(rows: Rows, clock: Clock, order: np.ndarray, groups: np.ndarray) -> None:
    """A clock that repeats cannot sort, so it may fall only where it starts a new episode."""
    falls = np.flatnonzero(_advances(clock, order, groups) < 0)
    odd = falls[clock.readings[order[falls + 1]] > clock.readings.min()]
    if is_labelled := "episode" in rows.labels:
        is_shuffled = not rows.ends[order[odd]].all()
    else:
        # A few such falls are pieces of episodes, and next observations can still rebuild any order.
        is_shuffled = 4 * len(falls) > len(order) and 4 * len(odd) > len(falls) and not rows.has_successors
    if not is_shuffled:
        return
    by_time = _sorted(clock, order, groups)
    row = by_time[np.argmax(_advances(clock, by_time, groups) == 0)]
    where = "".join(f" of {rows.names[role]} {column[row]}" for role, column in rows.labels.items())
    fix = "Remove the wrong rows, or give each episode a label of its own"
    raise UserError(
        f"{rows.place}: the rows are out of order, and rows that differ share {clock.name} "
        f"{clock.labels[row]}{where}, so their order cannot be told. "
        f"{fix if is_labelled else 'Name the column of episodes with ' + how_to_map('episode')}."
    )


def clock_warnings(clock: Clock, lasts: np.ndarray) -> list[str]:
    """Name the gaps and repeats within the episodes that end at the rows `lasts`."""
    advances = np.diff(clock.readings).astype(np.float64)
    advances[lasts[:-1]] = np.nan
    faults = {"repeats or goes back": advances <= 0}
    if len(forward := advances[advances > 0]):
        usual = np.quantile(forward, 0.5, method="lower")
        counts = clock.labels.dtype.kind in "iu" and usual == 1
        if counts or (np.abs(forward - usual) < usual / 4).mean() >= _REGULAR_SHARE:
            faults["has a gap"] = advances > 1.5 * usual
    return [
        f"{clock.name} {fault} in {len(places):,} places, first from {clock.labels[places[0]]} to "
        f"{clock.labels[places[0] + 1]}. The rows on either side still count as consecutive steps."
        for fault, marks in faults.items()
        if len(places := np.flatnonzero(marks))
    ]
