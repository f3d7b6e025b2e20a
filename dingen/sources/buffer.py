"""A ring buffer of transitions."""

from collections.abc import Mapping

import numpy as np


class ReplayBuffer:
    """Keeps the newest `capacity` rows of named columns."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.added = 0
        self._columns: dict[str, np.ndarray] = {}

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(self, rows: Mapping[str, np.ndarray]) -> None:
        """Append the same number of rows to every column."""
        count = len(next(iter(rows.values())))
        places = (self.added + np.arange(count)) % self.capacity
        for name, values in rows.items():
            if name not in self._columns:
                self._columns[name] = np.zeros((self.capacity, *values.shape[1:]), values.dtype)
            self._columns[name][places] = values
        self.added += count

    def sample(self, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Draw rows uniformly, with replacement."""
        rows = rng.integers(len(self), size=count)
        return {name: column[rows] for name, column in self._columns.items()}

    def oldest_first(self) -> dict[str, np.ndarray]:
        """Return all rows in the order that `add` would need to rebuild this buffer."""
        rows = np.arange(self.added - len(self), self.added) % self.capacity
        return {name: column[rows] for name, column in self._columns.items()}
