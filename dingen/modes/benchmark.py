"""The `benchmark` mode: a grid of runs, each in a process of its own."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dingen.config.load import load_config
from dingen.config.overrides import apply_overrides
from dingen.config.validate import validate_settings
from dingen.errors import UserError
from dingen.modes.grids.cells import Cell, cells_of, folder_name
from dingen.modes.grids.pool import Ending, Pool
from dingen.modes.grids.settings import GridConfig
from dingen.modes.grids.sweep import Sweep
from dingen.registry import PIPELINE_REGISTRY
from dingen.report.comparison import Comparison
from dingen.report.runs import read_runs
from dingen.report.write import write_comparison
from dingen.run.folder import DEFAULT_ROOT, RunFolder
from dingen.utils.figures import figure
from dingen.utils.text import printable

RESULTS = ("results.html", "results.csv", "results.md", "results.tex")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """How a benchmark ended."""

    root: Path
    comparison: Comparison | None
    """None if no cell finished."""
    failures: list[str]
    cells: int
    sweep: str = ""
    """The budget and the winners, if settings were tuned."""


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
        self._sweep = Sweep(grid.sweep, self.cells, shared) if grid.sweep else None
        self._failures: list[str] = []
        self._ended = 0

    def run(self) -> Outcome:
        """Tune if there is a sweep, run or resume each unfinished cell, and write the comparison."""
        sweep, waiting = self._sweep, self._unfinished()
        with Pool(self.grid) as pool:
            if waiting:
                pool.connect()
            pool.enter_context(RunFolder(self.root).claimed())
            for cell in {cell.folder.parent: cell for cell in self.cells}.values():
                cell.write_labels(self.grid.seeds)
            if sweep:
                waiting = [cell for cell in sweep.run(pool, self.root) if not cell.has_finished()]
            self._ended = len(self.cells) - len(waiting)
            _log.info(
                "%d cells in %s. %d have finished before, and are skipped.",
                len(self.cells),
                self.root,
                self._ended,
            )
            for cell in (cell for cell in waiting if cell.mistake):
                self._report(Ending(cell, None, cell.mistake))
            pool.run((cell for cell in waiting if not cell.mistake), self._report)
            runs = read_runs(cell.folder for cell in self.cells)
            comparison = Comparison(runs) if any(run.result for run in runs) else None
            if comparison:
                for name in RESULTS:
                    write_comparison(comparison, self.root / name)
        return Outcome(
            self.root, comparison, self._failures, len(self.cells), sweep.summary() if sweep else ""
        )

    def _unfinished(self) -> list[Cell]:
        """Raise UserError, before anything is written, if the folder holds work with other settings."""
        cells = self._sweep.load() if self._sweep else self.cells
        return [cell for cell in cells if not cell.has_finished()]

    def _report(self, ending: Ending) -> None:
        cell, result, failure = ending
        self._ended += 1
        if result and result.score is not None and not failure:
            news = f"{cell.title}: {figure(result.score)} in {result.wall_seconds:.0f} s"
        else:
            news = f"{cell.title} failed: {failure}"
            self._failures.append(printable(news))
        _log.info("[%d/%d] %s", self._ended, len(self.cells), printable(news))
