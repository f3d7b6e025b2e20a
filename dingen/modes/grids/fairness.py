"""What a sweep is refused for before any work: a choice that would be unfair, or values that cannot run."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from dingen.config.overrides import flatten
from dingen.config.schema import RunConfig
from dingen.errors import UserError
from dingen.modes.grids.cells import Cell
from dingen.modes.grids.search import draws
from dingen.modes.grids.settings import MOST_TRIALS, SweepConfig
from dingen.modes.grids.space import Range, Space, combinations, listed_values
from dingen.registry import ENV_REGISTRY, EVALUATOR_REGISTRY
from dingen.tasks.base import SplitName

# With any of these changed, a trial would answer another question than the table's row asks.
_FIXED = (
    "seed",
    "exp_name",
    "evaluator.split",
    "evaluator.type",
    *(
        f"env.{key}"
        for key in ("type", "id", "test_tasks", "train_tasks", "validation_tasks", "out_of_range")
    ),
    *(f"dataset.{key}" for key in ("type", "path", "quality", "test_path", "test_size", "task_ids")),
)
_PARTNERS = 20

_log = logging.getLogger(__name__)


def tuning_split(config: RunConfig) -> SplitName:
    """Return what trials are scored on. Where no task is held out, it is the test's, on other seeds."""
    if config.evaluator.split != "test":
        raise UserError(
            f"evaluator.split is '{config.evaluator.split}', but a sweep sets it for its trials, and scores "
            "the winner on the test tasks. Leave it out."
        )
    if not getattr(ENV_REGISTRY.get(config.env.type), "tests_on_training_tasks", False):
        return "validation"
    task = ENV_REGISTRY.build(config.env)
    test = task.split("test")
    if set(test.evaluation) <= set(test.train) and config.env.validation_tasks is None:
        if EVALUATOR_REGISTRY.get(config.evaluator.type).scores_logs:
            raise UserError(
                f"The evaluator '{config.evaluator.type}' would score the very episodes that are trained on, "
                "which leaves a sweep nothing to choose by. Set env.type=logs, which holds some out."
            )
        return "test"
    if both := sorted(set(task.split("validation").evaluation) & set(test.evaluation)):
        raise UserError(
            f"The tasks {both} would both choose the winner and score it. Set env.validation_tasks to "
            "training tasks that are not in env.test_tasks."
        )
    return "validation"


def check_keys(space: Space, sweep: SweepConfig, overridden: Mapping[str, Any]) -> None:
    """Refuse to tune what defines the experiment, or a key that is also given one value."""
    tuned = _keys_set_by(space)
    for key in flatten(sweep.overrides):
        if _overlapping(key, _FIXED):
            raise UserError(
                f"sweep.overrides sets {key}, but trials and winners must agree on the task and the data, "
                "and the sweep sets the seed and the split. Remove it, or move it to `overrides`."
            )
    for key in tuned:
        if _overlapping(key, _FIXED):
            raise UserError(
                f"A sweep cannot tune {key}, since its trials' scores would not compare. Remove it. To "
                "compare its values, list them under `datasets`, `overrides` or `seeds`."
            )
        # An override of the section around it only starts that afresh.
        given = [other for other in flatten({**overridden, **sweep.overrides}) if other.startswith(key)]
        if other := _overlapping(key, given):
            raise UserError(f"The sweep tunes {key}, but an override or a flag sets {other}. Remove one.")


def warn_of_yardsticks(spaces: Iterable[Space]) -> None:
    """Some of these keys are a method's own, such as a fine-tuning rate, so they are not refused."""
    for key in dict.fromkeys(key for space in spaces for key in _keys_set_by(space)):
        if key.startswith(("env.", "evaluator.")):
            _log.warning("%s changes how trials are scored, so the easiest value may win.", key)


def _keys_set_by(space: Space) -> list[str]:
    values = (
        (key, value) for key, axis in space.items() for value in (axis if isinstance(axis, list) else [0])
    )
    return list(dict.fromkeys(inner for key, value in values for inner in flatten({key: value})))


def _overlapping(key: str, others: Iterable[str]) -> str | None:
    """Return one that is the key itself, a section around it, or a key within it."""
    return next((o for o in others if f"{key}.".startswith(f"{o}.") or o.startswith(f"{key}.")), None)


def check_values(cell: Cell, space: Space) -> None:
    """Refuse a value that fits with none of the others. One that only clashes with some costs its trials."""
    for key, axis in space.items():
        # The inner value is one that no range puts on a whole number.
        values = axis if isinstance(axis, list) else [axis.at(0), axis.at(1), axis.at(1 / math.e)]
        for value in values:
            if not (mistake := cell.with_overrides({key: value}).mistake):
                continue
            partners = islice(draws(space, 0), _PARTNERS * (len(space) > 1))
            if any(not cell.with_overrides(others | {key: value}).mistake for others in partners):
                continue
            is_count = isinstance(axis, Range) and not axis.integer and "integer" in mistake
            fix = "Add `integer: true` to its range." if is_count else "Correct the sweep's space."
            raise UserError(f"The sweep would give {cell.method} {key}={value}. {mistake} {fix}")


def common_budget(sweep: SweepConfig, spaces: Sequence[tuple[str, Space]]) -> int:
    """Return how many trials each method gets, or raise UserError if they cannot all get the same."""
    for method, space in spaces:
        if not space:
            raise UserError(
                f"The sweep has nothing to tune in {method}, which would then not get the others' budget. "
                "Add keys under sweep.space or sweep.by_config, or run it in a grid with no sweep."
            )
    sizes = {method: combinations(space) for method, space in spaces}
    smallest, largest = min(sizes, key=sizes.__getitem__), max(sizes, key=sizes.__getitem__)
    if sweep.search != "grid":
        assert sweep.trials is not None
        if sizes[smallest] < sweep.trials:
            raise UserError(
                f"sweep.trials is {sweep.trials}, but {smallest} has only {sizes[smallest]:.0f} different "
                "settings to try. Lower it, or add values."
            )
        return sweep.trials
    sample = "set sweep.search to random or optuna, with sweep.trials"
    for key, axis in chain.from_iterable(space.items() for _, space in spaces):
        if listed_values(axis) is None:
            raise UserError(f"A grid search cannot try all of {key}. Give its range `points`, or {sample}.")
    if sizes[smallest] != sizes[largest]:
        raise UserError(
            f"{largest} would get {sizes[largest]:,.0f} trials and {smallest} {sizes[smallest]:,.0f}, but "
            f"all must have the same budget. Give them as many combinations, or {sample}."
        )
    if sweep.trials not in (None, sizes[largest]) or sizes[largest] > MOST_TRIALS:
        limit = f"sweep.trials is {sweep.trials}" if sweep.trials else f"the limit is {MOST_TRIALS:,}"
        raise UserError(
            f"A grid search tries all {sizes[largest]:,.0f} combinations, but {limit}. Change the values, or "
            f"{sample}."
        )
    return int(sizes[largest])
