"""Finding the files in a folder that are pieces of one log."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from dingen.data.flat.cells import as_numbers
from dingen.data.flat.clocks import clock_readings
from dingen.data.flat.roles import END_FLAGS
from dingen.data.flat.table import Table
from dingen.data.formats.base import unpacked
from dingen.errors import UserError

# As Spark, Dask, Hugging Face and people name them. Spark adds an id of the job.
_PART = re.compile(r"(?<![a-z])(part|shard|chunk)[-_ .]?\d+(-[0-9a-f-]{36}.*)?|\d+-of-\d+(-[0-9a-f]+)?", re.I)
_NAMES_A_TASK = re.compile(r"(?<![a-z])(?:task|goal|env)[-_ ]?\d+|(?<!\d)-\d+(?:-prompt)?-[a-z_]+\.", re.I)


def without_part(name: str) -> str:
    """Return a file's name less its number as a piece, so that it cannot be taken for a task's."""
    return _PART.sub("", name)


def by_name(paths: Sequence[Path]) -> list[list[Path]]:
    """Group the files whose names differ only in their number as a piece."""
    groups: dict[str, list[Path]] = {}
    for path in paths:
        groups.setdefault(without_part(unpacked(path).name), []).append(path)
    return list(groups.values())


def by_content(groups: Sequence[list[Path]], table_of: Callable[[Path], Table | None]) -> list[list[Path]]:
    """Also join tables where one stops within an episode, and the next goes on with it."""
    joined: list[list[Path]] = []
    for group in groups:
        if joined and _goes_on(joined[-1][-1], group[0], table_of):
            joined[-1] += group
        else:
            joined.append(list(group))
    return joined


def _goes_on(first: Path, second: Path, table_of: Callable[[Path], Table | None]) -> bool:
    """Ask for two signs among names that differ only in numbers, an episode's label, and its next row."""
    is_same_task = _NAMES_A_TASK.findall(first.name) == _NAMES_A_TASK.findall(second.name)
    if not (is_same_task and (earlier := table_of(first)) and (later := table_of(second))):
        return False
    are_numbered = re.sub(r"\d+", "", unpacked(first).stem) == re.sub(r"\d+", "", unpacked(second).stem)
    before, after = earlier.arrays, later.arrays
    if earlier.names != later.names or not (earlier.rows and later.rows):
        return False
    if any(before[role][-1] for role in {*END_FLAGS, "episode_ends"} & set(before)):
        return False
    rows = earlier.rows
    labels = {
        role: np.concatenate([before[role], after[role]]).reshape(-1)
        for role in {"task", "episode", "step", "time"} & set(before)
    }
    labels = {role: as_numbers(cells) if cells.dtype.kind == "U" else cells for role, cells in labels.items()}
    if any(labels[role][rows - 1] != labels[role][rows] for role in {"task", "episode"} & set(labels)):
        return False
    old, new = (set(side.tolist()) for side in np.split(labels.get("episode", np.zeros(0)), [rows]))
    if len(old & new) > 1 and "task" not in labels:
        return False
    # A label that never changes is in every file that holds one episode.
    shares_label = len(old | new) > 1
    if isinstance(following := before.get("next_observations"), np.ndarray):
        return (shares_label or are_numbered) and np.array_equal(following[-1], after["observations"][0])
    for role in {"step", "time"} & set(labels):
        with suppress(UserError):
            if (readings := clock_readings(labels[role][max(rows - 2, 0) : rows + 1], role, "")) is not None:
                return shares_label and 0 < np.diff(readings)[-1] <= 1.5 * np.diff(readings)[0]
    return are_numbered and len(old) > 1
