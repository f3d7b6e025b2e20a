"""A grid's sweep: a study for each method on each dataset, and the account of them that a paper needs."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate

from dingen.config.overrides import flatten
from dingen.errors import UserError, suggest
from dingen.modes.grids.cells import Cell
from dingen.modes.grids.fairness import check_keys, check_values, common_budget, warn_of_yardsticks
from dingen.modes.grids.pool import Pool
from dingen.modes.grids.search import import_optuna
from dingen.modes.grids.settings import SweepConfig
from dingen.modes.grids.space import Space, as_text, parse_space
from dingen.modes.grids.study import Study, described
from dingen.utils.figures import figure
from dingen.utils.files import write_text
from dingen.utils.text import for_markdown, printable

ACCOUNT = "sweep.md"
_SEARCHES = {"grid": "a grid search", "random": "a random search", "optuna": "Optuna's TPE"}
_NOTHING_HELD_OUT = (
    "Where no task is held out, trials were scored in the same env as the winner, on the episodes of other "
    "seeds. That is tuning with the simulator."
)

_log = logging.getLogger(__name__)


class Sweep:
    """Chooses the settings of a grid's cells."""

    def __init__(self, config: SweepConfig, cells: Sequence[Cell], shared: Mapping[str, Any]) -> None:
        """Raise UserError for whatever can be known to be wrong before a trial runs."""
        if config.search == "optuna":
            import_optuna()
        self.config, self._invalid = config, [cell for cell in cells if cell.mistake]
        groups: dict[Path, list[Cell]] = defaultdict(list)
        for cell in cells:
            if not cell.mistake:
                groups[cell.folder.parent].append(cell)
        names = {name for cell in cells for name in cell.names}
        for name in config.by_config:
            if name not in names:
                raise UserError(
                    f"sweep.by_config has '{name}', which `configs` lacks. {suggest(name, names)}"
                )
        spaces = [(group, self._space_of(group[0])) for group in groups.values()]
        for group, space in spaces:
            check_keys(space, config, group[0].overrides)
        self.budget = common_budget(config, [(group[0].method, space) for group, space in spaces])
        self.studies = [Study(group, space, config, self.budget, shared) for group, space in spaces]
        for study in self.studies:
            check_values(study.base, study.space)
        warn_of_yardsticks(space for _, space in spaces)

    def _space_of(self, cell: Cell) -> Space:
        space = parse_space(self.config.space, "sweep.space")
        # A config's own name is more specific than its method's, so it comes last.
        for name in dict.fromkeys(reversed(cell.names)):
            space |= parse_space(self.config.by_config.get(name, {}), f"sweep.by_config.{name}")
        return space

    def load(self) -> list[Cell]:
        """Read what earlier commands have searched, and return the cells with the winners known so far."""
        cells: list[Cell] = []
        for study in self.studies:
            study.load()
            cells += study.cells if study.winner is None else study.final_cells()
        return cells

    def run(self, pool: Pool, root: Path) -> list[Cell]:
        """Finish every search, and only then return the grid's cells, with their winners' settings."""
        # Another command may have held the folder until just now.
        self.load()
        _log.info(
            "Tuning in %s, with %d trials a search. %d of %d searches have ended before.",
            root,
            self.budget,
            sum(study.has_ended for study in self.studies),
            len(self.studies),
        )
        for title, mistake in {cell.method: cell.mistake for cell in self._invalid}.items():
            _log.warning("%s", printable(f"{title} is not tuned: {mistake}"))
        owners = {study.folder: study for study in self.studies}
        cells = [cell for study in self.studies for cell in study.start()]
        pool.run(cells, lambda ending: owners[ending.cell.folder.parents[2]].tell(ending))
        write_text(root / ACCOUNT, self._account())
        return [*self._invalid, *(cell for study in self.studies for cell in study.final_cells())]

    def summary(self) -> str:
        """Return the budget and the winners, for a terminal."""
        return (
            f"{self._budget(printable)}\n\n{self._winners('simple', printable)}\nEvery trial is in {ACCOUNT}."
        )

    def _account(self) -> str:
        parts = ["# Sweep", self._budget(for_markdown), self._winners("github", for_markdown)]
        for study in self.studies:
            space = (f"- {for_markdown(f'{key}: {values}')}" for key, values in as_text(study.space).items())
            rows = [
                [
                    str(number),
                    "failed" if trial.score is None else figure(trial.score),
                    described(trial.values),
                    "winner" if number == study.winner else next(iter(trial.failures.values()), ""),
                ]
                for number, trial in enumerate(study.trials)
            ]
            trials = _table(rows, ["trial", "score", "settings", "note"], "github", for_markdown)
            parts += [f"## {for_markdown(study.title)}", "\n".join(space), trials]
        return "\n\n".join(parts) + "\n"

    def _budget(self, escape: Callable[[str], str]) -> str:
        config, seeds = self.config, ", ".join(map(str, self.config.seeds))
        sentences = [
            f"On each dataset, each method had {self.budget} trial{'s' * (self.budget > 1)} of "
            f"{_SEARCHES[config.search]}, each on seed{'s' * (len(config.seeds) > 1)} {seeds}.",
            "The best was trained again on other seeds. These scores chose it, so they are biased upwards.",
        ]
        if config.overrides:
            given = {
                key: self.studies[0].base.overrides[key] for key in flatten(config.overrides, keep_empty=True)
            }
            sentences.insert(1, f"Trials had {escape(described(given))}.")
        if any(study.split == "test" for study in self.studies):
            sentences.append(_NOTHING_HELD_OUT)
        return "\n".join(sentences)

    def _winners(self, style: str, escape: Callable[[str], str]) -> str:
        rows = []
        for study in self.studies:
            winner = None if study.winner is None else study.trials[study.winner]
            rows.append(
                [
                    study.base.dataset,
                    study.base.method,
                    str(sum(trial.score is None for trial in study.trials)),
                    f"{sum(trial.wall_seconds for trial in study.trials):.0f}",
                    study.scored_on if study.split == "validation" else "other seeds' episodes",
                    figure(winner.score) if winner and winner.score is not None else "",
                    described(winner.values) if winner else "none",
                ]
            )
        headers = ["dataset", "method", "failed trials", "seconds", "chosen on", "score", "winner"]
        return _table(rows, headers, style, escape)


def _table(rows: list[list[str]], headers: list[str], style: str, escape: Callable[[str], str]) -> str:
    return tabulate([list(map(escape, row)) for row in rows], headers, style, disable_numparse=True)
