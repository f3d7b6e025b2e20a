"""Timing the parts of an iteration."""

import time


class Stopwatch:
    """Runs from when it is made."""

    def __init__(self) -> None:
        self._since = time.perf_counter()

    def lap(self) -> float:
        """Return the seconds since the last lap, or since the start."""
        before, self._since = self._since, time.perf_counter()
        return self._since - before
