"""Keeping torch's threads from spinning on cores that another process wants.

GNU OpenMP's threads spin for milliseconds after each operation, which is quickest on a quiet machine. Beside
a busy process they spin while the thread that they wait for has no core, and a step takes many times longer.
The library reads OMP_WAIT_POLICY only as it loads, which may be before dingen is imported. But it also stops
spinning whenever it has more threads than cores. So while cores are scarce, a watcher holds a team of idle
threads. No result changes, since torch's own threads stay the same.
"""

import ctypes
import functools
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_INTERVAL = 0.25
# Seconds that the main thread waits for a core, for each that it runs.
_CROWDED, _CLEAR = 0.1, 0.03
_CALM_INTERVALS = 8


def yield_cores_when_crowded() -> None:
    """Start this process's watcher, unless the user has set how threads wait. It needs Linux and libgomp."""
    if _openmp():
        _start_watcher(os.getpid())


@contextmanager
def without_spinning() -> Iterator[None]:
    """Stop the spinning for a while, as when this run's own helpers want the cores."""
    release = threading.Event()
    if openmp := _openmp():
        threading.Thread(target=_hold_idle_team, args=(openmp, release), daemon=True).start()
    try:
        yield
    finally:
        release.set()


def _openmp() -> ctypes.CDLL | None:
    if sys.platform != "linux" or {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys():
        return None
    try:
        return ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    except OSError:
        return None


@functools.cache
def _start_watcher(process: int) -> None:
    statistics = Path(f"/proc/{process}/task/{threading.get_native_id()}/schedstat")
    if statistics.exists():
        threading.Thread(
            target=_watch, args=(statistics, _openmp()), name="dingen-cores", daemon=True
        ).start()


class Crowding:
    """Decides from the scheduler's totals whether cores are scarce. It is slow to call them free again."""

    def __init__(self, running: int, waiting: int) -> None:
        self._totals = running, waiting
        self._calm = _CALM_INTERVALS

    def update(self, running: int, waiting: int) -> bool:
        """Take the nanoseconds that a thread has run, and waited for a core, and return the verdict."""
        ran, waited = running - self._totals[0], waiting - self._totals[1]
        self._totals = running, waiting
        is_crowded = self._calm < _CALM_INTERVALS
        self._calm = 0 if waited > (_CLEAR if is_crowded else _CROWDED) * ran else self._calm + 1
        return self._calm < _CALM_INTERVALS


def _watch(statistics: Path, openmp: ctypes.CDLL) -> None:
    def totals() -> list[int]:
        return [int(word) for word in statistics.read_text().split()[:2]]

    release: threading.Event | None = None
    try:
        crowding = Crowding(*totals())
        while True:
            time.sleep(_INTERVAL)
            is_crowded = crowding.update(*totals())
            if is_crowded and release is None:
                release = threading.Event()
                threading.Thread(target=_hold_idle_team, args=(openmp, release), daemon=True).start()
            elif release and not is_crowded:
                release.set()
                release = None
    except OSError:
        # The watched thread has ended. The next run starts a watcher for its own.
        _start_watcher.cache_clear()
        if release:
            release.set()


def _hold_idle_team(openmp: ctypes.CDLL, release: threading.Event) -> None:
    """A team's threads sleep until the thread that made them ends."""
    harmless = ctypes.cast(openmp.omp_get_thread_num, ctypes.c_void_p)
    openmp.GOMP_parallel(harmless, None, len(os.sched_getaffinity(0)) + 1, 0)
    release.wait()
