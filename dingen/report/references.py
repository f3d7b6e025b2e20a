"""What a dataset's scores are set beside: its logs, the expert and the random policy."""

import json
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from dingen.config.validate import validate_section, without_imports
from dingen.errors import UserError
from dingen.registry import ENV_REGISTRY
from dingen.report.datasets import Run
from dingen.report.scorings import evaluator_of, is_return
from dingen.run.result import Result
from dingen.utils.figures import figure

LOGS, EXPERT, RANDOM = "Logs", "Expert", "Random policy"
ROWS = LOGS, EXPERT, RANDOM
_COLUMNS_OF_LOGS = "logs", "mean of the data"


class References:
    """Finds the reference returns of datasets, and notes what a reader must know of them.

    The expert and the random policy are played here and not in each run, which they would slow down.
    """

    def __init__(self, runs: Sequence[Run]) -> None:
        self.notes: dict[str, None] = {}
        self._runs = runs
        self._played: dict[str, dict[str, float]] = {}

    def of(self, runs: Sequence[Run]) -> dict[str, float]:
        """Return those of `ROWS` that are known for the runs of one dataset."""
        found: dict[str, list[float]] = {row: [] for row in ROWS}
        for run in (run for run in runs if is_return(run.config)):
            for row, value in (self._logs(run) | self._policies(run.config["env"], run.scored)).items():
                found[row].append(value)
        for row, values in found.items():
            if values and (low := figure(min(values))) != (high := figure(max(values))):
                self.notes[
                    f"The runs on {runs[0].column} differ in their data or env, so that '{row}' is the mean "
                    f"of values from {low} to {high}."
                ] = None
        return {row: statistics.fmean(set(values)) for row, values in found.items() if values}

    def _logs(self, run: Run) -> dict[str, float]:
        """An evaluation that read no logs takes them from another on the same data and tasks."""
        data = run.data, run.config.get("dataset"), set(run.scored.per_task)
        alike = (r for r in self._runs if (r.data, r.config.get("dataset"), set(r.scored.per_task)) == data)
        for source in (run, *alike):
            rows = source.scored.table
            # With another context, the evaluator's data is not the logs.
            if rows and evaluator_of(source.config).get("context", "dataset") in ("dataset", "own"):
                for column in _COLUMNS_OF_LOGS:
                    if all(isinstance(row.get(column), int | float) for row in rows):
                        return {LOGS: statistics.fmean(row[column] for row in rows)}
        return {}

    def _policies(self, env: Mapping[str, Any], result: Result) -> dict[str, float]:
        if given := env.get("reference_scores"):
            self.notes[
                "Where an env has reference scores, they stand for the random policy and the expert."
            ] = None
            return {RANDOM: given[0], EXPERT: given[1]}
        tasks = sorted(result.per_task)
        if (key := json.dumps([env, tasks], sort_keys=True)) not in self._played:
            self._played[key] = self._play(env, tasks) if tasks else {}
        return self._played[key]

    def _play(self, env: Mapping[str, Any], tasks: list[int]) -> dict[str, float]:
        if env["type"] not in ENV_REGISTRY.names():
            problem = "Its code is not installed: give the config that defines it with -c"
        else:
            try:
                family = ENV_REGISTRY.build(validate_section("env", without_imports(dict(env))))
                played = family.behaviour_returns(tasks) if hasattr(family, "behaviour_returns") else {}
                return {{"expert": EXPERT, "random": RANDOM}[quality]: played[quality] for quality in played}
            except Exception as error:
                # The runs' own scores need no simulator, so a report must not end for want of one.
                problem = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        self.notes[
            f"No expert or random policy was played in the env '{env['type']}'. {problem.rstrip('.')}."
        ] = None
        return {}
