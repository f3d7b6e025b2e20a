"""Which settings a sweep tries next. That depends on the earlier rounds alone, and never on timing."""

import math
import random
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, islice, product
from statistics import fmean
from typing import Any

from dingen.errors import UserError
from dingen.modes.grids.settings import SweepConfig
from dingen.modes.grids.space import Axis, Space, listed_values, value_at
from dingen.utils.extras import import_extra
from dingen.utils.seeds import derive_seed

# TPE needs some scores to model. This is Optuna's own default.
_MOST_RANDOM_TRIALS = 10
_MOST_DRAWS = 100_000


@dataclass
class Trial:
    """One choice of settings, and what its runs have scored so far."""

    values: dict[str, Any]
    scores: dict[str, float] = field(default_factory=dict)
    """By seed."""
    failures: dict[str, str] = field(default_factory=dict)
    """Why a seed has no score."""
    wall_seconds: float = 0.0

    @property
    def score(self) -> float | None:
        """The mean over its seeds. If one failed it has none, since the others would flatter it."""
        return fmean(self.scores.values()) if self.scores and not self.failures else None


def import_optuna() -> Any:
    """Return the module, or raise UserError with the line that installs it."""
    return import_extra("optuna", "optuna", "A sweep with `search: optuna`")


def next_round(space: Space, sweep: SweepConfig, budget: int, ended: Sequence[Trial]) -> list[Trial]:
    """Return the trials that follow those that have `ended`. No settings are tried twice."""
    if sweep.search == "grid":
        every = product(*(listed_values(axis) or () for axis in space.values()))
        return [Trial(dict(zip(space, values, strict=True))) for values in islice(every, len(ended), budget)]
    is_guided = sweep.search == "optuna" and len(ended) > 0
    first = min(_MOST_RANDOM_TRIALS, math.ceil(budget / 2)) if sweep.search == "optuna" else budget
    trials = list(ended)
    for number in range(len(ended), min(budget, len(ended) + (sweep.round_size if is_guided else first))):
        seed, tried = derive_seed(sweep.search_seed, "trial", number), [trial.values for trial in trials]
        values = _by_tpe(space, ended, trials[len(ended) :], seed) if is_guided else None
        if values is None or values in tried:
            values = next(
                (drawn for drawn in islice(draws(space, seed), _MOST_DRAWS) if drawn not in tried), None
            )
        if values is None:
            raise UserError(f"The sweep finds only {number} different settings to try. Lower sweep.trials.")
        trials.append(Trial(values))
    return trials[len(ended) :]


def draws(space: Space, seed: int) -> Iterator[dict[str, Any]]:
    """Yield random settings. Each key has its own stream, so configs that share a key try the same values."""
    for attempt in count():
        yield {
            key: value_at(axis, random.Random(derive_seed(seed, key, attempt)).random())
            for key, axis in space.items()
        }


def _by_tpe(space: Space, ended: Sequence[Trial], running: Sequence[Trial], seed: int) -> dict[str, Any]:
    """The study is built anew each time, so Optuna has no state for a crash to lose."""
    optuna = import_optuna()
    distributions = {key: _distribution(optuna.distributions, axis) for key, axis in space.items()}
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        sampler = optuna.samplers.TPESampler(n_startup_trials=1, multivariate=True, seed=seed % 2**32)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    optuna.logging.set_verbosity(verbosity)
    # Failed trials and those of this round count as the worst, which steers the search away from both.
    for trial in (*ended, *running):
        params = {
            key: axis.index(trial.values[key]) if isinstance(axis, list) else trial.values[key]
            for key, axis in space.items()
        }
        score = -math.inf if trial.score is None else trial.score
        study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=score))
    chosen = study.ask(distributions).params
    return {
        key: axis[chosen[key]] if isinstance(axis, list) else axis.rounded(chosen[key])
        for key, axis in space.items()
    }


def _distribution(kinds: Any, axis: Axis) -> Any:
    if isinstance(axis, list):
        # By place, since Optuna takes no list or section as a value.
        return kinds.CategoricalDistribution(range(len(axis)))
    if axis.integer:
        return kinds.IntDistribution(int(axis.low), int(axis.high), log=axis.log)
    return kinds.FloatDistribution(axis.low, axis.high, log=axis.log)
