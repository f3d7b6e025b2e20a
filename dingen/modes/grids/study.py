"""The search for one method's settings on one dataset, and its record on disk."""

import json
import logging
import math
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from dingen.config.overrides import flatten
from dingen.errors import TrainingError, UserError
from dingen.modes.grids.cells import MAY_CHANGE, Cell
from dingen.modes.grids.fairness import tuning_split
from dingen.modes.grids.pool import Ending
from dingen.modes.grids.search import Trial, next_round
from dingen.modes.grids.settings import SweepConfig
from dingen.modes.grids.space import Space, as_text
from dingen.registry import EVALUATOR_REGISTRY
from dingen.run.folder import RunFolder
from dingen.run.restore import differences
from dingen.run.result import Result
from dingen.utils.figures import figure
from dingen.utils.files import write_json
from dingen.utils.text import printable

_FORMAT_VERSION = 1

_log = logging.getLogger(__name__)


class Study:
    """Hands out the cells of its trials, round by round, and is told how each ends."""

    def __init__(
        self, cells: Sequence[Cell], space: Space, sweep: SweepConfig, budget: int, shared: Mapping[str, Any]
    ) -> None:
        """`cells` are the grid's own, one for each seed. `shared` is what the command line overrides."""
        self.cells, self.space, self.sweep, self.budget = cells, space, sweep, budget
        first = cells[0]
        assert first.config is not None
        self.title = f"{first.method} on {first.dataset}"
        self.folder = first.folder.parent
        self.split = tuning_split(first.config)
        self._name = first.config.exp_name
        scoring, own = first.config.evaluator, flatten(sweep.overrides, keep_empty=True)
        settings = EVALUATOR_REGISTRY.get(scoring.type).settings_of_trials(scoring)
        apart = {f"evaluator.{key}": own.get(f"evaluator.{key}", settings[key]) for key in settings}
        self.base = first.with_overrides({**own, **shared, **apart, "evaluator.split": self.split})
        """A trial's cell, before it is given its values."""
        if self.base.config is None:
            raise UserError(f"sweep.overrides do not suit {first.method}: {self.base.mistake}")
        self._plan = {
            "sweep": sweep.model_dump(exclude={"space", "by_config", "overrides"}) | {"trials": budget},
            # As one text, since `differences` would pass over a key that is added or dropped.
            "sweep.space": "; ".join(f"{key}: {values}" for key, values in as_text(space).items()),
            **self.base.config.to_dict(),
        }
        self._record, self._trials_folder = self.folder / "sweep.json", self.folder / "trials"
        self._tried_again: set[Path] = set()
        self.trials: list[Trial] = []
        self.scored_on = ""

    @property
    def has_ended(self) -> bool:
        """Whether its budget is spent."""
        return len(self.trials) == self.budget and not self._open_runs()

    @property
    def winner(self) -> int | None:
        """The number of the best trial, once all have ended. Of equals, it is the first."""
        scores = {n: trial.score for n, trial in enumerate(self.trials) if trial.score is not None}
        return max(scores, key=scores.__getitem__) if scores and self.has_ended else None

    def final_cells(self) -> list[Cell]:
        """Return the grid's cells with the winner's values, or with the reason that there is none."""
        if self.winner is not None:
            return [cell.with_overrides(self.trials[self.winner].values) for cell in self.cells]
        mistake = f"Every trial failed. The first: {next(iter(self.trials[0].failures.values()))}"
        return [replace(cell, config=None, mistake=mistake) for cell in self.cells]

    def load(self) -> None:
        """Take up the record, if there is one. Raise UserError if it is of another search."""
        fix = f"Choose another --run-dir, or delete {self.folder} to search again."
        if self._record.exists():
            try:
                record = json.loads(self._record.read_bytes())
                if record["format_version"] > _FORMAT_VERSION:
                    raise UserError(f"{self._record} was written by a later dingen. Upgrade dingen.")
                self.trials = [Trial(**trial) for trial in record["trials"]]
                self.scored_on, has_failed = record["scored_on"], record["has_failed"]
                changed = differences(record["plan"], self._plan, MAY_CHANGE)
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise UserError(f"{self._record} is damaged. {fix}") from error
            if has_failed:
                # Nothing was chosen, and the cause may have been put right since.
                self.trials = []
            elif changed:
                raise UserError(
                    f"{self.folder} was searched with other settings: {'; '.join(changed)}. {fix}"
                )
        if self.winner is None and RunFolder(self.folder).seed_folders():
            raise UserError(f"{self.folder} holds runs that this sweep did not choose. {fix}")

    def start(self) -> list[Cell]:
        """Return the cells to run first."""
        if not self.trials and self._record.exists():
            shutil.rmtree(self._trials_folder, ignore_errors=True)
        for number, trial in enumerate(self.trials):
            for seed in trial.scores | trial.failures:
                _retire(self._folder_of(number, int(seed)))
        return [self._cell(*run) for run in self._open_runs()] or self._advance()

    def tell(self, ending: Ending) -> list[Cell]:
        """Record how a cell has ended, and return those that can start now."""
        cell, result, failure = ending
        if failure and not _has_diverged(result) and cell.folder not in self._tried_again:
            # A process that was killed from outside says nothing about its settings.
            self._tried_again.add(cell.folder)
            _log.info("%s", printable(f"{cell.title} failed, and is tried once more: {failure}"))
            return [cell]
        number = int(cell.folder.parent.name)
        trial = self.trials[number]
        if result and not failure and result.score is not None and math.isfinite(result.score):
            self._check_set_aside(result)
            trial.scores[str(cell.seed)], self.scored_on = result.score, result.scored_on
            news = f"{cell.title}: {figure(result.score)} with {described(trial.values)}"
            runs = self.budget * len(self.sweep.seeds)
            ended = sum(len(trial.scores) + len(trial.failures) for trial in self.trials)
            _log.info("[%d/%d] %s", ended, runs, printable(news))
        else:
            self._fail(number, cell.seed, failure or "Its score is not a number.")
        trial.wall_seconds += result.wall_seconds if result else 0.0
        self._save()
        _retire(cell.folder)
        return [] if self._open_runs() else self._advance()

    def _advance(self) -> list[Cell]:
        """Begin the next round that has anything to run. It is recorded first, for a resumed sweep."""
        while len(self.trials) < self.budget and not self._open_runs():
            earlier = len(self.trials)
            self.trials += next_round(self.space, self.sweep, self.budget, self.trials)
            for number in range(earlier, len(self.trials)):
                if mistake := self.base.with_overrides(self.trials[number].values).mistake:
                    for seed in self.sweep.seeds:
                        self._fail(number, seed, mistake)
            self._save()
        return [self._cell(*run) for run in self._open_runs()]

    def _open_runs(self) -> list[tuple[int, int]]:
        return [
            (number, seed)
            for number, trial in enumerate(self.trials)
            for seed in self.sweep.seeds
            if str(seed) not in trial.scores and str(seed) not in trial.failures
        ]

    def _folder_of(self, number: int, seed: int) -> Path:
        return self._trials_folder / str(number) / f"seed{seed}"

    def _cell(self, number: int, seed: int) -> Cell:
        # A name of its own keeps it out of the winner's group in a tracker.
        values = {**self.trials[number].values, "exp_name": f"{self._name}_trial{number}"}
        cell = replace(
            self.base,
            method=f"trial {number} of {self.base.method}",
            seed=seed,
            overrides={**self.base.overrides, **values},
            folder=self._folder_of(number, seed),
        )
        replace(cell, dataset=f"{cell.dataset} (tuning)").write_labels(())
        return cell

    def _fail(self, number: int, seed: int, failure: str) -> None:
        trial = self.trials[number]
        trial.failures[str(seed)] = failure
        news = f"Trial {number} of {self.title} ({described(trial.values)}) failed on seed {seed}: {failure}"
        _log.warning("%s", printable(news))

    def _check_set_aside(self, result: Result) -> None:
        if self.split == "validation" and result.scored_on.startswith(("seen", "held-out")):
            raise UserError(
                f"A trial of {self.title} was scored on {result.scored_on}, and a sweep chooses only by what "
                "is set aside for validation. Leave out collector.all_tasks, and give policy.init_from a zoo "
                f"config or a run that had evaluator.split=validation. Then delete {self.folder}."
            )

    def _save(self) -> None:
        record = {
            "format_version": _FORMAT_VERSION,
            "winner": self.winner,
            "has_failed": self.has_ended and self.winner is None,
            "scored_on": self.scored_on,
            "trials": [asdict(trial) for trial in self.trials],
            "plan": self._plan,
        }
        write_json(self._record, record)


def described(values: Mapping[str, Any]) -> str:
    """Write settings as `-o` takes them."""
    return ", ".join(
        f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in values.items()
    )


def _has_diverged(result: Result | None) -> bool:
    return bool(result and (result.reason or "").startswith(f"{TrainingError.__name__}:"))


def _retire(folder: Path) -> None:
    """Reports know a run by its config.json, so a trial without one enters no table."""
    with suppress(FileNotFoundError):
        RunFolder(folder).config.replace(folder / "trial.json")
