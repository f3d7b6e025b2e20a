"""The `benchmark` mode: a grid of runs, each in a process of its own."""

import logging
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dingen.cluster.workers import RayCluster, Work, start_process, usable_cores
from dingen.config.load import load_config
from dingen.config.overrides import apply_overrides
from dingen.config.validate import validate_settings
from dingen.errors import Interrupted, UserError
from dingen.modes.grid import Cell, GridConfig, cells_of, folder_name
from dingen.modes.launch import resolve
from dingen.policies.base import Policy
from dingen.registry import PIPELINE_REGISTRY, POLICY_REGISTRY
from dingen.report.comparison import Comparison
from dingen.report.runs import LABELS, read_runs
from dingen.report.write import write_comparison
from dingen.run.folder import DEFAULT_ROOT, RunFolder
from dingen.run.restore import differences
from dingen.run.result import Result
from dingen.utils.figures import figure
from dingen.utils.files import write_json
from dingen.utils.system.signals import StopSignals
from dingen.utils.text import printable

RESULTS = ("results.html", "results.csv", "results.md", "results.tex")
_POLL_SECONDS = 0.1
# The cells of a grid that was killed take a moment to save and stop.
_SAVING_SECONDS = 30.0
_MAY_CHANGE = "seed", "exp_name", "pipeline.device", "pipeline.threads"

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """How a benchmark ended."""

    root: Path
    comparison: Comparison | None
    """None if no cell finished."""
    failures: list[str]
    cells: int


@PIPELINE_REGISTRY.register("benchmark")
class Benchmark:
    """Runs a grid of configs, datasets, overrides and seeds in parallel, and compares the results."""

    kind = "pipeline"
    Config = GridConfig

    def __init__(
        self, source: str | None, seeds: Sequence[int], overrides: Mapping[str, Any], root: str | None
    ) -> None:
        """An override of one of the grid's own keys changes the grid. Any other goes to every cell."""
        if source is None:
            raise UserError(
                "No benchmark was given. Add -c FILE; `dingen -q pipeline benchmark` lists its keys."
            )
        values = load_config(source)
        if "configs" not in values and "policy" in values:
            raise UserError(
                f"{source} is the config of one run. List it under `configs` in a benchmark's file."
            )
        grid_overrides = {
            key: value for key, value in overrides.items() if key.partition(".")[0] in GridConfig.model_fields
        }
        apply_overrides(values, grid_overrides | ({"seeds": list(seeds)} if seeds else {}))
        self.grid = grid = validate_settings(GridConfig, values)
        self.root = DEFAULT_ROOT / folder_name(grid.exp_name) if root is None else Path(root).expanduser()
        RunFolder(self.root).check_no_run()
        shared = {key: value for key, value in overrides.items() if key not in grid_overrides}
        self.cells = cells_of(grid, shared, self.root, Path(source).expanduser().parent)
        if all(cell.mistake for cell in self.cells):
            raise UserError(f"{self.cells[0].title}: {self.cells[0].mistake}")
        self._failures: list[str] = []
        self._ended = 0

    def run(self) -> Outcome:
        """Run or resume each cell that has not finished, then write the comparison of all that have."""
        waiting = [cell for cell in self.cells if not _has_finished(cell)]
        self._ended = len(self.cells) - len(waiting)
        with ExitStack() as stack:
            grid, cluster = self.grid, None
            if grid.ray and waiting:
                cluster = stack.enter_context(closing(RayCluster(grid.ray, grid.threads, grid.gpus)))
            stack.enter_context(RunFolder(self.root).claimed())
            self._write_labels()
            _log.info(
                "%d cells in %s. %d have finished before, and are skipped.",
                len(self.cells),
                self.root,
                self._ended,
            )
            for cell in (cell for cell in waiting if cell.mistake):
                self._report(cell, cell.mistake)
            self._run_cells([cell for cell in waiting if not cell.mistake], cluster)
            runs = read_runs(cell.folder for cell in self.cells)
            comparison = Comparison(runs) if any(run.result for run in runs) else None
            if comparison:
                for name in RESULTS:
                    write_comparison(comparison, self.root / name)
        return Outcome(self.root, comparison, self._failures, len(self.cells))

    def _write_labels(self) -> None:
        for cell in {cell.folder.parent: cell for cell in self.cells}.values():
            cell.folder.parent.mkdir(parents=True, exist_ok=True)
            labels = {"method": cell.method, "dataset": cell.dataset, "seeds": self.grid.seeds}
            write_json(cell.folder.with_name(LABELS), labels)

    def _run_cells(self, waiting: list[Cell], cluster: RayCluster | None) -> None:
        grid = self.grid
        room = len(waiting) if cluster else len(grid.devices) or max(1, usable_cores() // grid.threads)
        free, running = list(reversed(range(grid.workers or room))), dict[int, tuple[Cell, Work]]()
        with StopSignals() as signals:
            try:
                while (waiting or running) and signals.received is None:
                    while waiting and free:
                        slot, cell = free.pop(), waiting.pop(0)
                        running[slot] = cell, self._start(cell, slot, cluster)
                    time.sleep(_POLL_SECONDS)
                    for slot, (cell, task) in list(running.items()):
                        if (status := task.poll()) is not None and signals.received is None:
                            self._report(cell, None if status == 0 else _last_words(cell, status))
                            del running[slot]
                            free.append(slot)
            finally:
                _stop([task for _, task in running.values()])
        if signals.received is not None:
            raise Interrupted(
                "Stopped, and each cell is saved. Run the same command to continue.", signals.received
            )

    def _start(self, cell: Cell, slot: int, cluster: RayCluster | None) -> Work:
        grid = self.grid
        RunFolder(cell.folder).wait_until_unclaimed(_SAVING_SECONDS)
        further: dict[str, Any] = {"pipeline.threads": grid.threads}
        if cluster:
            return cluster.start(cell.command(further), cell.log)
        if grid.devices:
            further["pipeline.device"] = grid.devices[slot % len(grid.devices)]
        return start_process(cell.command(further), cell.log, grid.threads)

    def _report(self, cell: Cell, failure: str | None) -> None:
        self._ended += 1
        result = None if failure else Result.read(RunFolder(cell.folder))
        if result and result.score is not None:
            news = f"{cell.title}: {figure(result.score)} in {result.wall_seconds:.0f} s"
        else:
            news = (
                f"{cell.title} failed: {failure or 'It left no result here. Give Ray a shared file system.'}"
            )
            self._failures.append(printable(news))
        _log.info("[%d/%d] %s", self._ended, len(self.cells), printable(news))


def _has_finished(cell: Cell) -> bool:
    folder = RunFolder(cell.folder)
    result = Result.read(folder)
    if not (result and result.status == "finished" and cell.config):
        return False
    algorithm = POLICY_REGISTRY.get(cell.config.policy.type)
    derives_length = issubclass(algorithm, Policy) and algorithm.chooses_length()
    is_open = cell.config.pipeline.has_default_length and derives_length
    ignored = (*_MAY_CHANGE, *["pipeline.train_iter"] * is_open)
    config = resolve(load_config(cell.source), {**cell.overrides, "seed": cell.seed}, cell.folder)
    if changed := differences(folder.read_config(), config.to_dict(), ignore=ignored):
        raise UserError(
            f"{cell.folder} has finished with other settings: {'; '.join(changed)}. Choose another "
            "--run-dir, or delete that folder to run it again."
        )
    return True


def _last_words(cell: Cell, status: int) -> str:
    lines = cell.log.read_text("utf-8", "replace").strip().splitlines() if cell.log.exists() else []
    last = "".join(lines[-1:]).removeprefix("Error: ")
    cause = f"It was ended by signal {-status}." if status < 0 else last
    return f"{cause} (see {os.fspath(cell.log)})"


def _stop(tasks: Sequence[Work]) -> None:
    for task in tasks:
        task.terminate()
    while any(task.poll() is None for task in tasks):
        time.sleep(_POLL_SECONDS)
