"""Columns that label rows by task, environment, episode or step."""

import re
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from dingen.data.flat.cells import exact_numbers
from dingen.errors import UserError
from dingen.utils.system.memory import check_fits

_SUFFIXES = re.compile(
    r"(\.(csv|tsv|tab|txt|jsonl|ndjson|parquet|h5|hdf5?|pkl|pickle|np[yz]|gz|bz2|xz))+$", re.I
)


def read_label(value: Any, rows: int, name: str, place: object) -> np.ndarray | None:
    """Return [N] numbers or names. A key that has no entry for each row is a note on the file: None."""
    try:
        shape = value.shape if hasattr(value, "shape") else np.shape(value)
    except ValueError:
        return None
    if shape not in ((rows,), (rows, 1)):
        return None
    check_fits(f"{name} in {place}", 8 * rows)
    labels = (exact_array(value) if isinstance(value, list) else np.asarray(value[:])).reshape(rows)
    if labels.dtype.kind == "f" and len(bad := np.flatnonzero(~np.isfinite(labels))):
        raise UserError(f"{place}, row {bad[0]} (counted from 0): NaN in {name}. Fill it in.")
    return labels if labels.dtype.kind not in "OS" else exact_array(labels.tolist())


def exact_array(labels: list[Any]) -> np.ndarray:
    """Return labels as numbers where an array keeps every digit, and otherwise as text."""
    labels = [label.decode(errors="replace") if isinstance(label, bytes) else label for label in labels]
    array = np.array(labels)
    is_rounded = array.dtype.kind == "f" and np.abs(array).max() >= 2**53
    return np.array(list(map(str, labels))) if is_rounded or array.dtype.kind == "O" else array


def task_ids(labels: np.ndarray) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return each row's task. Whole numbers are ids; other labels are numbered in sorted order, and named."""
    values, numbers = np.unique(labels, return_inverse=True)
    if values.dtype.kind in "biuf" and all(
        0 <= value < 2**31 and value == int(value) for value in values.tolist()
    ):
        return labels.astype(np.int64), ()
    return numbers, tuple(map(str, values.tolist()))


def match_names(names: Collection[str], known: Collection[str]) -> dict[str, str]:
    """Pair task names with known ones: as they are written, or else but for file suffixes, or as numbers."""

    def stem(name: str) -> str:
        return _SUFFIXES.sub("", name)

    def number(name: str) -> object:
        numbers = exact_numbers([stem(name)])
        return numbers[0] if numbers else name

    matches: dict[str, str] = {}
    keys: list[Callable[[str], object]] = [str, stem, number]
    for key in keys:
        free = {key(name): name for name in sorted(set(known) - set(matches.values()))}
        matches |= {name: free.pop(key(name)) for name in names if name not in matches and key(name) in free}
    return matches
