"""Finding the files in a folder that are pieces of one log."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from dingen.data.flat.cells import as_labels
from dingen.data.flat.clocks import clock_readings
from dingen.data.flat.table import Table

# As Spark, Dask, Hugging Face and people name them. Spark adds an id of the job.
_PART = re.compile(r"(?<![a-z])(part|shard|chunk)[-_ .]?\d+(-[0-9a-f-]{36}.*)?|\d+-of-\d+(-[0-9a-f]+)?", re.I)


def without_part(name: str) -> str:
    """Return a file's name less its number as a piece, so that it cannot be taken for a task's."""
    return _PART.sub("", name)


def by_name(paths: Sequence[Path]) -> list[list[Path]]:
    """Group the files whose names differ only in their number as a piece."""
    groups: dict[str, list[Path]] = {}
    for path in paths:
        groups.setdefault(without_part(path.name), []).append(path)
    return list(groups.values())


def by_content(groups: Sequence[list[Path]], table_of: Callable[[Path], Table | None]) -> list[list[Path]]:
    """Also join tables where one stops within an episode, and the next goes on with it."""
    joined: list[list[Path]] = []
    for group in groups:
        earlier = table_of(joined[-1][-1]) if joined else None
        if earlier and (later := table_of(group[0])) and _goes_on(earlier, later):
            joined[-1] += group
        else:
            joined.append(list(group))
    return joined


def _goes_on(earlier: Table, later: Table) -> bool:
    before, after = earlier.arrays, later.arrays
    if earlier.names != later.names or not (len(before["rewards"]) and len(after["rewards"])):
        return False
    if any(before[role][-1] for role in {"terminated", "truncated", "done", "episode_ends"} & set(before)):
        return False

    def boundary(role: str) -> np.ndarray:
        labels = np.concatenate([before[role][-2:], after[role][:1]]).reshape(-1)
        return as_labels(labels, role, later.place) if labels.dtype.kind == "U" else labels

    if any(len(set(boundary(role)[-2:])) > 1 for role in {"task", "episode"} & set(before)):
        return False
    if isinstance(following := before.get("next_observations"), np.ndarray):
        return np.array_equal(following[-1], after["observations"][0])
    if "step" in before and (readings := clock_readings(boundary("step"), "step", later.place)) is not None:
        return "episode" in before and 0 < np.diff(readings)[-1] <= 1.5 * np.diff(readings)[0]
    return "episode" in before and len(np.unique(before["episode"])) > 1
