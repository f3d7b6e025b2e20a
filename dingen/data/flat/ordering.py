"""Putting a log's rows in their true order, by their labels and their clock."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from dingen.data.flat.roles import how_to_map, plain_name
from dingen.errors import UserError

# A column of such a name may hold how long each step took, so it must show that it is a clock.
_DOUBTFUL_NAMES = ("time", "times")
_REGULAR_SHARE = 0.75


@dataclass
class Clock:
    """The column that orders the rows."""

    name: str
    readings: np.ndarray
    """[N] numbers that rise with time."""
    labels: np.ndarray
    """[N], as the file has them."""

    def at(self, rows: np.ndarray) -> "Clock":
        """Return the clock of these rows."""
        return Clock(self.name, self.readings[rows], self.labels[rows])


@dataclass
class Arrangement:
    """The rows to keep, in their true order."""

    order: np.ndarray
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

    def by_labels(self) -> str:
        """Name the columns that group the rows."""
        return " and ".join(self.names[role] for role in self.labels)


def arrange(rows: Rows, clock: Clock | None) -> Arrangement:
    """Bring rows with equal labels together, as the groups first appear, and order each by the clock."""
    groups = _groups(rows)
    order = np.argsort(groups, kind="stable")
    warnings = []
    if (np.diff(order) != 1).any():
        kept = "" if clock else f" Within each, the file's order is kept: to change it, {_name_a_clock()}."
        warnings.append(f"The rows are interleaved. Episodes were rebuilt from {rows.by_labels()}.{kept}")
    if clock and (doubt := _doubt(clock, order, groups, rows.ends)):
        warnings.append(f"{clock.name} {doubt}, so the rows are not ordered by it.")
        clock = None
    if clock:
        order = _by_clock(rows, clock, order, groups, warnings)
    group_ends = np.append(np.diff(groups[order]) != 0, True)
    return Arrangement(order, group_ends, clock and clock.at(order), warnings)


def _name_a_clock() -> str:
    return f"name the column that orders them with {how_to_map('step')}"


def _groups(rows: Rows) -> np.ndarray:
    """Return for each row the number of the first row of its group."""
    groups, changes = np.zeros(len(rows.ends), dtype=np.int64), np.zeros(len(rows.ends) - 1, dtype=bool)
    for column in rows.labels.values():
        changes |= column[1:] != column[:-1]
    if "episode" not in rows.labels and not (changes & ~rows.ends[:-1]).any():
        return np.append(0, np.cumsum(changes))
    for column in rows.labels.values():
        values, numbers = np.unique(column, return_inverse=True)
        _, firsts, groups = np.unique(groups * len(values) + numbers, return_index=True, return_inverse=True)
    return firsts[groups]


def _advances(clock: Clock, order: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return how far the clock moves from each row to the next, with NaN from one group to another."""
    return np.where(np.diff(groups[order]) == 0, np.diff(clock.readings[order]), np.nan)


def _doubt(clock: Clock, order: np.ndarray, groups: np.ndarray, ends: np.ndarray) -> str | None:
    advances = _advances(clock, order, groups)
    falls, rises = (advances < 0).sum(), (advances > 0).sum()
    if not falls + rises and (advances == 0).any():
        return "never changes within an episode"
    is_number = clock.labels.dtype.kind in "iuf"
    if plain_name(clock.name) in _DOUBTFUL_NAMES and is_number and 3 * min(falls, rises) > falls + rises:
        return "rises and falls, as a duration does"
    runs_on = np.append(advances <= 0, False)
    if falls > 2 * rises and ends[order][~runs_on].sum() > ends[order][~np.roll(runs_on, 1)].sum():
        return "counts down to the end flags"
    return None


def _by_clock(
    rows: Rows, clock: Clock, order: np.ndarray, groups: np.ndarray, warnings: list[str]
) -> np.ndarray:
    advances = _advances(clock, order, groups)
    falls, rises = (advances < 0).sum(), (advances > 0).sum()
    if not (falls or (advances == 0).any()):
        return order
    # Turning the file round first also puts rows with equal times, and whole episodes, in their order.
    if is_reversed := falls > rises:
        order = np.lexsort((-np.arange(len(groups)), groups))
    by_time = order[np.lexsort((clock.readings[order], groups[order]))]
    repeats = np.flatnonzero(_advances(clock, by_time, groups) == 0) + 1
    if _are_copies(rows, by_time, repeats).all():
        warnings += _copies_warning(clock, by_time[repeats])
        ordered = np.delete(by_time, repeats)
    else:
        repeats = np.flatnonzero(_advances(clock, order, groups) == 0) + 1
        copies = repeats[_are_copies(rows, order, repeats) & ~rows.ends[order[repeats]]]
        warnings += _copies_warning(clock, order[copies])
        ordered = np.delete(order, copies)
        _require_runs(rows, clock, ordered, groups)
    if (np.diff(ordered)[np.diff(groups[ordered]) == 0] < 0).any():
        state = "newest first" if is_reversed and 3 * rises < falls else "out of order"
        warnings.append(f"The rows are {state}. They were put in the order of {clock.name}.")
    return ordered


def _are_copies(rows: Rows, order: np.ndarray, places: np.ndarray) -> np.ndarray:
    return rows.are_equal(order[places], order[places - 1]) if len(places) else np.ones(0, dtype=bool)


def _copies_warning(clock: Clock, copies: np.ndarray) -> list[str]:
    if not len(copies):
        return []
    first = f"{clock.name} {clock.labels[copies[0]]}"
    return [f"{len(copies):,} rows are duplicates of others, the first at {first}. They were left out."]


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
    by_time = order[np.lexsort((clock.readings[order], groups[order]))]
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
