"""Running cells side by side, each in a process of its own."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

from dingen.cluster.workers import RayCluster, Work, start_process
from dingen.errors import Interrupted
from dingen.modes.grids.cells import Cell
from dingen.modes.grids.settings import GridConfig
from dingen.run.folder import RunFolder
from dingen.run.result import Result
from dingen.utils.system.cores import usable_cores
from dingen.utils.system.signals import StopSignals

_POLL_SECONDS = 0.1
# The cells of a grid that was killed take a moment to save and stop.
_SAVING_SECONDS = 30.0


class Ending(NamedTuple):
    """How a cell's process ended."""

    cell: Cell
    result: Result | None
    """What it left in its folder, also if it failed."""
    failure: str
    """Why it has no score. It is empty if it has one."""


class Pool(ExitStack):
    """A grid's workers: local processes, or a Ray cluster."""

    def __init__(self, grid: GridConfig) -> None:
        super().__init__()
        self._grid = grid
        self._cluster: RayCluster | None = None

    def connect(self) -> None:
        """Join the grid's cluster, if it has one."""
        grid = self._grid
        if grid.ray and not self._cluster:
            self._cluster = self.enter_context(closing(RayCluster(grid.ray, grid.threads, grid.gpus)))

    def run(self, cells: Iterable[Cell], on_end: Callable[[Ending], Iterable[Cell] | None]) -> None:
        """Run or resume these cells, and any that `on_end` returns."""
        grid, waiting, running = self._grid, list(cells), dict[int, tuple[Cell, Work]]()
        local_room = len(grid.devices) or max(1, usable_cores() // grid.threads)
        room = grid.workers or (float("inf") if self._cluster else local_room)
        with StopSignals() as signals:
            try:
                while (waiting or running) and signals.received is None:
                    while waiting and len(running) < room:
                        slot, cell = min({*range(len(running) + 1)} - running.keys()), waiting.pop(0)
                        running[slot] = cell, self._start(cell, slot)
                    time.sleep(_POLL_SECONDS)
                    for slot, (cell, work) in list(running.items()):
                        if (status := work.poll()) is not None and signals.received is None:
                            del running[slot]
                            waiting += on_end(_ending(cell, status)) or ()
            finally:
                _stop([work for _, work in running.values()])
        if signals.received is not None:
            raise Interrupted(
                "Stopped, and each cell is saved. Run the same command to continue.", signals.received
            )

    def _start(self, cell: Cell, slot: int) -> Work:
        grid = self._grid
        RunFolder(cell.folder).wait_until_unclaimed(_SAVING_SECONDS)
        further: dict[str, Any] = {"pipeline.threads": grid.threads}
        if self._cluster:
            return self._cluster.start(cell.command(further), cell.log)
        if grid.devices:
            further["pipeline.device"] = grid.devices[slot % len(grid.devices)]
        return start_process(cell.command(further), cell.log, grid.threads)


def _ending(cell: Cell, status: int) -> Ending:
    result = Result.read(RunFolder(cell.folder))
    if status:
        return Ending(cell, result, _last_words(cell, status))
    is_scored = result and result.score is not None
    return Ending(cell, result, "" if is_scored else "It left no result here. Give Ray a shared file system.")


def _last_words(cell: Cell, status: int) -> str:
    lines = cell.log.read_text("utf-8", "replace").strip().splitlines() if cell.log.exists() else []
    last = "".join(lines[-1:]).removeprefix("Error: ")
    cause = f"It was ended by signal {-status}." if status < 0 else last
    return f"{cause} (see {os.fspath(cell.log)})"


def _stop(started: Sequence[Work]) -> None:
    for work in started:
        work.terminate()
    while any(work.poll() is None for work in started):
        time.sleep(_POLL_SECONDS)
