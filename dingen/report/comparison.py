"""Runs grouped by dataset and method, on a scale that lets datasets be pooled."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from dingen.errors import UserError
from dingen.report.datasets import Run
from dingen.report.references import EXPERT, RANDOM, References
from dingen.utils.figures import figure
from dingen.utils.statistics import bootstrap_interval, interquartile_mean
from dingen.utils.text import listed


@dataclass(frozen=True)
class Summary:
    """The scores of some runs. One run has no standard deviation and no interval."""

    runs: int
    mean: float
    std: float | None
    iqm: float
    iqm_low: float | None
    iqm_high: float | None

    @classmethod
    def of(cls, strata: Sequence[np.ndarray]) -> Self:
        """Summarise the scores on one dataset or several, which then weigh alike."""
        pooled = np.concatenate(strata)
        mean, iqm = float(np.mean([stratum.mean() for stratum in strata])), float(interquartile_mean(pooled))
        if min(map(len, strata)) < 2:
            return cls(len(pooled), mean, None, iqm, None, None)
        # It is the standard deviation of the mean over datasets, with one seed on each.
        std = float(np.sqrt(sum(stratum.var(ddof=1) for stratum in strata)) / len(strata))
        low, high = bootstrap_interval(strata, interquartile_mean)
        return cls(len(pooled), mean, std, iqm, float(low), float(high))


@dataclass(frozen=True)
class Pool:
    """The datasets whose scores are of one kind, and so may be pooled."""

    kind: str
    datasets: list[str]
    methods: list[str]
    complete_methods: list[str]
    """Those that ran on all of the datasets."""


class Comparison:
    """The scores of each dataset and method, with notes on what was left out."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.notes: list[str] = []
        self.groups: dict[tuple[str, str], list[Run]] = {}
        if not any(run.result for run in runs):
            raise UserError(f"No run has finished: {listed(_places(runs))}. Resume them, or name others.")
        self._leave_out("they failed or have not finished", [run for run in runs if not run.result])
        counted = self._counted([run for run in runs if run.result])
        for run in counted:
            self.groups.setdefault((run.dataset, run.method), []).append(run)
        self.methods = list(dict.fromkeys(run.method for run in counted))
        self.pools = [self._pool(kind, counted) for kind in dict.fromkeys(run.kind for run in counted)]
        self.datasets = [dataset for pool in self.pools for dataset in pool.datasets]
        references = References(counted)
        self.references = {dataset: references.of(self.runs_on(dataset)) for dataset in self.datasets}
        """For each dataset, the returns of its logs, its expert and the random policy, where known."""
        self.notes += [
            *self._notes_on_pools(),
            *self._notes_on_trials(),
            *self._notes_on_warnings(),
            *references.notes,
        ]
        self.unreferenced = [
            dataset for dataset in self.datasets if not (self._has_own_scale(dataset) or self._span(dataset))
        ]
        """The datasets with nothing to stand for 0 and 100."""

    def runs_on(self, dataset: str) -> list[Run]:
        """Return the runs of every method on a dataset."""
        return [run for names, runs in self.groups.items() if names[0] == dataset for run in runs]

    def methods_on(self, dataset: str) -> list[str]:
        """Return the methods that have a score on a dataset."""
        return [method for method in self.methods if (dataset, method) in self.groups]

    def scores(self, dataset: str, method: str) -> np.ndarray:
        """Return each seed's final score."""
        return np.array([run.scored.score for run in self.groups[dataset, method]], dtype=float)

    def normalised(self, dataset: str, method: str) -> np.ndarray:
        """Return each seed's normalised score. With no references, 0 is untrained and 100 the best method."""
        if self._has_own_scale(dataset):
            return np.array([run.scored.normalised_score for run in self.groups[dataset, method]], float)
        worst, best = self._span(dataset) or self._span_of_methods(dataset)
        return 100 * (self.scores(dataset, method) - worst) / (best - worst or 1.0)

    def strata(self, pool: Pool, method: str) -> list[np.ndarray]:
        """Return a complete method's normalised scores on each of a pool's datasets."""
        return [self.normalised(dataset, method) for dataset in pool.datasets]

    def scale_note(self) -> str:
        """Say what the normalised scores are relative to."""
        usual = "A normalised score is 0 for the random policy and 100 for the expert."
        if not self.unreferenced:
            return usual
        return (f"{usual} " if self.unreferenced != self.datasets else "") + (
            f"There are no reference scores for {listed(self.unreferenced)}. There, 0 is the untrained "
            "policies' mean (or the worst method's, if lower) and 100 the best method's, so they compare "
            "within this report only."
        )

    def _counted(self, runs: Sequence[Run]) -> list[Run]:
        """Keep one score for each dataset, method and seed: the newest run's, of its final weights."""
        lengths = {run.folder.path: run.scored.train_iter for run in runs if not run.later}
        stale = [run for run in runs if run.scored.train_iter != lengths[run.folder.path]]
        self._leave_out("the run was trained on after them", stale)
        runs = [run for run in runs if run.scored.train_iter == lengths[run.folder.path]]
        kept = {(run.dataset, run.method, run.scored.seed): run for run in sorted(runs, key=_precedence)}
        pairs = [(run, kept[run.dataset, run.method, run.scored.seed]) for run in runs]
        self._leave_out(
            "a later run has the same settings and seed",
            [run for run, other in pairs if run.folder.path != other.folder.path],
        )
        self._leave_out(
            "the run has another score with the same settings",
            [
                run
                for run, other in pairs
                if run.folder.path == other.folder.path
                and figure(run.scored.score or 0.0) != figure(other.scored.score or 0.0)
            ],
        )
        return [run for run, other in pairs if run is other]

    def _leave_out(self, reason: str, runs: Sequence[Run]) -> None:
        if runs:
            self.notes.append(f"Left out, since {reason}: {listed(_places(runs))}.")

    def _pool(self, kind: str, runs: Sequence[Run]) -> Pool:
        # Every kind has its columns in one order, whichever was scored first on a dataset.
        columns = list(dict.fromkeys(run.column for run in runs))
        of_kind = sorted((run for run in runs if run.kind == kind), key=lambda run: columns.index(run.column))
        datasets = list(dict.fromkeys(run.dataset for run in of_kind))
        ran = {method: [(d, method) in self.groups for d in datasets] for method in self.methods}
        return Pool(kind, datasets, [m for m in ran if any(ran[m])], [m for m in ran if all(ran[m])])

    def _notes_on_pools(self) -> Iterator[str]:
        if len(self.pools) > 1:
            yield "Scores that were measured in one way are not pooled with the others."
        for pool in self.pools:
            if partial := [method for method in pool.methods if method not in pool.complete_methods]:
                where = f" ({pool.kind})" if len(self.pools) > 1 else ""
                yield f"Not pooled{where}, since they lack runs on some dataset: {listed(partial)}."
        if any(
            len({len(self.groups[dataset, method]) for dataset in pool.datasets}) > 1
            for pool in self.pools
            for method in pool.complete_methods
        ):
            yield "Some datasets have more seeds than others, and so weigh more in the pooled IQM."

    def _notes_on_warnings(self) -> Iterator[str]:
        for (dataset, method), runs in self.groups.items():
            if warned := [run.scored.warnings[0] for run in runs if run.scored.warnings]:
                yield f"{method} on {dataset} has a warning in {len(warned)} of {len(runs)} runs. {warned[0]}"

    def _notes_on_trials(self) -> Iterator[str]:
        columns: dict[int, dict[str, None]] = {}
        for first, *_ in self.groups.values():
            if first.scored.by_episode:
                columns.setdefault(len(first.scored.by_episode), {})[first.column] = None
        if columns:
            ends = (f"{n} on {listed(list(c))}" if len(columns) > 1 else str(n) for n, c in columns.items())
            yield f"With no demonstration, the score is the return of episode {'; '.join(ends)}."

    def _has_own_scale(self, dataset: str) -> bool:
        return all(run.scored.normalised_score is not None for run in self.runs_on(dataset))

    def _span(self, dataset: str) -> tuple[float, float] | None:
        worst, best = (self.references[dataset].get(row) for row in (RANDOM, EXPERT))
        return (worst, best) if worst is not None and best is not None and worst < best else None

    def _span_of_methods(self, dataset: str) -> tuple[float, float]:
        means = [self.scores(dataset, method).mean() for method in self.methods_on(dataset)]
        starts = [run.scored.initial_score for run in self.runs_on(dataset)]
        return min(float(np.mean([s for s in starts if s is not None] or means)), *means), max(means)


def _places(runs: Sequence[Run]) -> list[str]:
    return [
        f"line {run.later.number} of {run.folder.later_evaluations}" if run.later else str(run.folder.path)
        for run in runs
    ]


def _precedence(run: Run) -> tuple[int, bool, int]:
    """The newest run comes last. Within one, its own score goes over the newest evaluation's."""
    return run.folder.result.stat().st_mtime_ns, run.later is None, run.later.number if run.later else 0
