"""Columns that label rows by task, environment, episode or step."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dingen.errors import UserError
from dingen.utils.memory import check_fits


def read_label(value: Any, rows: int, name: str, place: object) -> np.ndarray | None:
    """Return [N] numbers or names. A key that has no entry for each row is a note on the file: None."""
    try:
        shape = value.shape if hasattr(value, "shape") else np.shape(value)
    except ValueError:
        return None
    if shape not in ((rows,), (rows, 1)):
        return None
    check_fits(f"{name} in {place}", 8 * rows)
    labels = np.asarray(value[:]).reshape(rows)
    if labels.dtype.kind == "f" and len(bad := np.flatnonzero(~np.isfinite(labels))):
        raise UserError(f"{place}, row {bad[0]} (counted from 0): NaN in {name}. Fill it in.")
    if labels.dtype.kind in "OS":
        return np.array([x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in labels])
    return labels


def task_ids(labels: np.ndarray) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return each row's task. Whole numbers are ids; other labels are numbered in sorted order, and named."""
    values, numbers = np.unique(labels, return_inverse=True)
    if values.dtype.kind != "U" and all(
        0 <= value < 2**31 and value == int(value) for value in values.tolist()
    ):
        return labels.astype(np.int64), ()
    return numbers, tuple(map(str, values.tolist()))


def group_rows(labels: Mapping[str, np.ndarray], ends: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
    """Bring rows with equal labels together, in the order in which each group first appears.

    Returns the new order, or None if it is the old one, and a mask of each group's last row in it.
    `ends` [N] marks the rows with an end flag.
    """
    rows = len(ends)
    is_last = np.zeros(rows, dtype=bool)
    is_last[-1] = True
    keys = [column for role, column in labels.items() if role != "step"]
    changes = is_last.copy()
    for column in keys:
        changes[:-1] |= column[1:] != column[:-1]
    if "episode" not in labels and not (changes & ~ends)[:-1].any():
        return None, changes
    groups = np.zeros(rows, dtype=np.int64)
    for column in keys:
        values, numbers = np.unique(column, return_inverse=True)
        _, firsts, groups = np.unique(groups * len(values) + numbers, return_index=True, return_inverse=True)
    groups = firsts[groups]
    order = np.argsort(groups, kind="stable")
    is_last[:-1] = np.diff(groups[order]) != 0
    if "episode" in labels and "step" in labels:
        by_step = np.lexsort((labels["step"], groups))
        # A step that comes twice means that an episode's number was used again.
        if ((np.diff(labels["step"][by_step]) != 0) | is_last[:-1]).all():
            order = by_step
    return (None if (np.diff(order) == 1).all() else order), is_last
