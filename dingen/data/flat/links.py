"""What next observations reveal: where a log breaks, and which later row takes each break up."""

import math
from bisect import bisect_right
from collections import defaultdict
from typing import Any

import numpy as np

from dingen.utils.system.memory import GrowingArray, row_chunks, take_rows

# A writer may round the two copies of an observation apart.
_ABSOLUTE_ROUNDING, _RELATIVE_ROUNDING = 1e-6, 1e-5
_SHARE_OF_RANGE = 1e-3


def are_alike(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Tell [N] which rows of two arrays [N, ...] differ by rounding at most, whatever a column's unit."""
    first, second = (side.reshape(len(side), math.prod(side.shape[1:])) for side in (first, second))
    is_same = (first == second).all(1)
    if not is_same.all():
        value_range = np.maximum(first.max(0), second.max(0)) - np.minimum(first.min(0), second.min(0))
        first, second = first[~is_same], second[~is_same]
        rounding = _ABSOLUTE_ROUNDING + _RELATIVE_ROUNDING * np.abs(second)
        allowed = np.minimum(rounding, _SHARE_OF_RANGE * value_range) + np.spacing(np.abs(second))
        is_same[~is_same] = (np.abs(first - second) <= allowed).all(1)
    return is_same


class Successors:
    """Compares each row's next observation with the following row, and keeps it only where needed."""

    def __init__(self, observations: np.ndarray, following: Any, ends: np.ndarray) -> None:
        """`following` is a `Column`. `ends` [N] marks the rows that are known to end an episode."""
        self.continues = np.zeros(len(observations), dtype=bool)
        """[N], true where the following row begins with this row's next observation."""
        kept = GrowingArray(observations.shape[1:])
        for rows in row_chunks(observations.shape):
            values, later = following.finite(rows), observations[rows.start + 1 : rows.stop + 1]
            same = are_alike(values[: len(later)], later)
            self.continues[rows.start : rows.start + len(same)] = same
            kept.append(values[~self.continues[rows] | ends[rows]])
        self._observations = observations
        self._rows = np.flatnonzero(~self.continues | ends)
        self._values = kept.finish()

    def after(self, rows: np.ndarray) -> np.ndarray:
        """Return the next observations of these rows."""
        slots = np.searchsorted(self._rows, rows)
        is_kept = self._rows[slots] == rows
        if is_kept.all():
            return take_rows(self._values, slots)
        values = self._values[slots]
        values[~is_kept] = self._observations[rows[~is_kept] + 1]
        return values


def match_breaks(
    observations: np.ndarray, successors: Successors, ends: np.ndarray, flagged: np.ndarray
) -> tuple[np.ndarray, np.ndarray, int]:
    """Cut the log into runs at every break and end, and find the run that each unflagged one goes on in.

    Returns each run's last row, the number of the run that follows it or -1, and how many links had
    several runs to choose from. Those take the nearest later one.
    """
    lasts = np.flatnonzero(~successors.continues | ends)
    firsts = np.concatenate([[0], lasts[:-1] + 1])
    broken = np.flatnonzero(~flagged[lasts])
    offered, wanted = _hashes(take_rows(observations, firsts)), _hashes(successors.after(lasts[broken]))
    by_hash = np.argsort(offered, kind="stable")
    low, high = (np.searchsorted(offered[by_hash], wanted, side) for side in ("left", "right"))
    _, which, rivals = np.unique(wanted, return_inverse=True, return_counts=True)
    is_sure = (high - low == 1) & (rivals[which] == 1)
    following = np.full(len(lasts), -1)
    following[broken[is_sure]] = by_hash[low[is_sure]]
    following[following == np.arange(len(lasts))] = -1
    unsure = np.flatnonzero(~is_sure & (high > low))
    free_from: dict[int, int] = defaultdict(int)
    for run, start, stop in zip(
        broken[unsure].tolist(), low[unsure].tolist(), high[unsure].tolist(), strict=True
    ):
        place = max(bisect_right(by_hash, run, start, stop), free_from[start])
        if place < stop:
            following[run], free_from[start] = by_hash[place], place + 1
    return lasts, following, int((following[broken[unsure]] >= 0).sum())


def chain_order(lasts: np.ndarray, following: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Lay linked runs end to end. Returns the rows in their new order, and a mask of each chain's last."""
    is_head = np.ones(len(lasts), dtype=bool)
    is_head[following[following >= 0]] = False
    links, seen, runs, chain_ends = following.tolist(), [False] * len(lasts), [], []
    # Runs that no head leads to form loops, which are cut at their earliest.
    for run in (*np.flatnonzero(is_head).tolist(), *range(len(lasts))):
        if not seen[run]:
            while run >= 0 and not seen[run]:
                seen[run] = True
                runs.append(run)
                run = links[run]
            chain_ends.append(len(runs) - 1)
    lengths = np.diff(lasts, prepend=-1)[runs]
    new_lasts = np.cumsum(lengths) - 1
    order = np.arange(lasts[-1] + 1) + np.repeat(lasts[runs] - new_lasts, lengths)
    is_last = np.zeros(len(order), dtype=bool)
    is_last[new_lasts[chain_ends]] = True
    return order, is_last


def _hashes(rows: np.ndarray) -> np.ndarray:
    if not len(rows):
        return np.zeros(0, dtype=np.uint64)
    flat = rows.reshape(len(rows), -1)
    weights = np.random.default_rng(0).integers(2**64, size=flat.shape[1], dtype=np.uint64) | np.uint64(1)
    # Adding zero turns -0.0 into 0.0.
    pieces = [(flat[chunk] + np.float32(0)).view(np.uint32) @ weights for chunk in row_chunks(flat.shape)]
    return np.concatenate(pieces)
