"""Showing scores to people."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

_LEAST_DECIMALS = 2
_MOST_DECIMALS = 10


def figure(value: float) -> str:
    """Write a number with two decimals, or with more where that would hide a small one."""
    return f"{value:.{_decimals([value])}f}"


def figures(values: Sequence[float]) -> list[str]:
    """Write numbers that stand together, such as a mean and its deviation, with the same decimals."""
    return [f"{value:.{_decimals(values)}f}" for value in values]


def column_formats(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return a format for each column of a table, chosen likewise by the column's largest number."""
    keys = dict.fromkeys(key for row in rows for key in row)
    return [f".{_decimals([row.get(key) for row in rows])}f" for key in keys]


def _decimals(values: Sequence[Any]) -> int:
    largest = max((abs(value) for value in values if isinstance(value, float)), default=0.0)
    if not 0 < largest < 0.1:
        return _LEAST_DECIMALS
    return min(2 - math.floor(math.log10(largest)), _MOST_DECIMALS)
