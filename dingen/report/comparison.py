"""Runs grouped by dataset and method, on a scale that lets datasets be pooled."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from dingen.errors import UserError
from dingen.report.datasets import Run
from dingen.run.result import Result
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


class Comparison:
    """The finished runs of each dataset and method, with notes on what was left out."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.notes: list[str] = []
        self.groups: dict[tuple[str, str], list[Run]] = {}
        if unfinished := [str(run.folder.path) for run in runs if run.result is None]:
            if len(unfinished) == len(runs):
                raise UserError(f"No run has finished: {listed(unfinished)}. Resume them, or name others.")
            self.notes.append(f"Left out, since they failed or have not finished: {listed(unfinished)}.")
        newest = {(run.dataset, run.method, run.result.seed): run for run in _by_age(runs) if run.result}
        repeats = []
        for run in (run for run in runs if run.result):
            if newest[run.dataset, run.method, _result(run).seed] is run:
                self.groups.setdefault((run.dataset, run.method), []).append(run)
            else:
                repeats.append(str(run.folder.path))
        if repeats:
            self.notes.append(
                f"Left out, since a later run has the same settings and seed: {listed(repeats)}."
            )
        self.datasets = list(dict.fromkeys(dataset for dataset, _ in self.groups))
        self.methods = list(dict.fromkeys(method for _, method in self.groups))
        self.pooled = [d for d in self.datasets if not self._is_validation(d)] or self.datasets
        """The datasets that the pooled scores cover."""
        if self.pooled != self.datasets:
            self.notes.append("Validation scores are shown, but are not pooled with the others.")
        self.complete_methods = [m for m in self.methods if all((d, m) in self.groups for d in self.pooled)]
        if partial := [method for method in self.methods if method not in self.complete_methods]:
            self.notes.append(f"Not pooled, since they lack runs on some dataset: {listed(partial)}.")
        if any(len({len(self.groups[d, m]) for d in self.pooled}) > 1 for m in self.complete_methods):
            self.notes.append(
                "Some datasets have more seeds than others, and so weigh more in the pooled IQM."
            )
        self.unreferenced = [
            dataset
            for dataset in self.datasets
            if any(r.normalised_score is None for r in self._results(dataset))
        ]
        """The datasets whose env has no reference scores."""

    def scores(self, dataset: str, method: str) -> np.ndarray:
        """Return each seed's final score."""
        return np.array([_result(run).score for run in self.groups[dataset, method]], dtype=float)

    def normalised(self, dataset: str, method: str) -> np.ndarray:
        """Return each seed's normalised score. With no references, 0 is untrained and 100 the best method."""
        if dataset not in self.unreferenced:
            return np.array(
                [_result(run).normalised_score for run in self.groups[dataset, method]], dtype=float
            )
        means = [self.scores(*names).mean() for names in self.groups if names[0] == dataset]
        untrained = [r.initial_score for r in self._results(dataset) if r.initial_score is not None]
        worst = min(float(np.mean(untrained or means)), *means)
        return 100 * (self.scores(dataset, method) - worst) / (max(means) - worst or 1.0)

    def strata(self, method: str) -> list[np.ndarray]:
        """Return a complete method's normalised scores on each dataset."""
        return [self.normalised(dataset, method) for dataset in self.pooled]

    def scale_note(self) -> str:
        """Say what the normalised scores are relative to."""
        if not self.unreferenced:
            return "Normalised scores run from 0 to 100 between each dataset's reference scores."
        return (
            f"There are no reference scores for {listed(self.unreferenced)}. There, 0 is the untrained "
            "policies' mean (or the worst method's, if lower) and 100 the best method's, so they compare "
            "within this report only."
        )

    def _is_validation(self, dataset: str) -> bool:
        return self._results(dataset)[0].scored_on.startswith("validation")

    def _results(self, dataset: str) -> list[Result]:
        return [_result(run) for names, runs in self.groups.items() if names[0] == dataset for run in runs]


def _result(run: Run) -> Result:
    assert run.result is not None
    return run.result


def _by_age(runs: Sequence[Run]) -> list[Run]:
    return sorted((run for run in runs if run.result), key=lambda run: run.folder.result.stat().st_mtime_ns)
