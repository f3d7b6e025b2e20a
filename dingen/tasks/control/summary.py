"""From each task's episodes to a score, with its table and its charts."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from dingen.data.selection import BEST_SHARE
from dingen.data.store import EpisodeStore
from dingen.envs.rollout import Rollout
from dingen.run.evaluation import Chart, Evaluation, Series
from dingen.tasks.control.family import TaskFamily
from dingen.tasks.episodes.charts import gauge_charts
from dingen.utils.statistics import bootstrap_interval

# Each keeps its colour, whichever others a chart has.
REFERENCE_COLOURS = {"logs": 7, "best of logs": 1, "optimum": 2, "demonstrations": 4, "first episode": 9}


def reference_returns(
    family: TaskFamily, tasks: Sequence[int], data: EpisodeStore | None
) -> dict[str, list[float]]:
    """Return what each task's score is set beside, by label. One that some task lacks is left out."""
    references: dict[str, list[float]] = {}
    if data and data.has_rewards and data.tasks == list(tasks):
        logs = data.training_episodes(tasks)
        takes_all = isinstance(logs.best_episodes, float) and logs.best_episodes == 1
        best = logs.best(BEST_SHARE if takes_all else logs.best_episodes)
        for label, store in (("logs", logs), ("best of logs", best)):
            references[label] = mean_returns(store)
    optima = [optimum for task in tasks if (optimum := family.best_return(task)) is not None]
    return references | ({"optimum": optima} if len(optima) == len(tasks) else {})


def mean_returns(store: EpisodeStore) -> list[float]:
    """Return the mean return of each of a store's tasks."""
    returns = store.returns
    return [float(returns[store.task_ids == task].mean()) for task in store.tasks]


def summarise_tasks(
    family: TaskFamily, rollouts: Mapping[int, list[Rollout]], references: Mapping[str, list[float]]
) -> Evaluation:
    """Return the mean over tasks of their mean returns, with a row for each and `references` beside it."""
    returns = {task: np.array([r.episode.rewards.sum() for r in played]) for task, played in rollouts.items()}
    per_task = {task: float(task_returns.mean()) for task, task_returns in returns.items()}
    rows: dict[int, dict[str, float | int | str]] = {
        task: {"task": task, "return": per_task[task], "std": float(task_returns.std())}
        for task, task_returns in returns.items()
    }
    if family.success_key:
        for task, played in rollouts.items():
            rows[task]["success"] = float(np.mean([bool(rollout.succeeded) for rollout in played]))
    names = [str(task) for task in rollouts]
    series = [Series("policy", names, list(per_task.values()), "bars", band=_intervals(returns.values()))]
    for label, values in references.items():
        series.append(Series(label, names, values, "bars", REFERENCE_COLOURS.get(label)))
        for row, value in zip(rows.values(), values, strict=True):
            row[label] = value
    charts = [Chart("Return by task", "task", "return", series)]
    if gauge := family.gauge:
        traces = {task: _mean_trace(played) for task, played in rollouts.items()}
        targets = {task: float(gauge.target(family.tasks[task])) for task in traces if gauge.target}
        for task, trace in traces.items():
            rows[task] |= {f"target {gauge.name}": targets[task]} if targets else {}
            rows[task][gauge.name] = float(trace.mean())
        charts += gauge_charts(gauge, traces, targets)
    return Evaluation(float(np.mean(list(per_task.values()))), per_task, list(rows.values()), charts)


def _intervals(returns: Collection[np.ndarray]) -> tuple[list[float], list[float]] | None:
    """Return the ends of a 95% interval of each task's mean, unless some task has a single episode."""
    if min(map(len, returns)) < 2:
        return None
    ends = [bootstrap_interval([task_returns], lambda drawn: drawn.mean(-1)) for task_returns in returns]
    return [float(low) for low, _ in ends], [float(high) for _, high in ends]


def _mean_trace(rollouts: list[Rollout]) -> np.ndarray:
    """Average the gauge at each step over the episodes that lasted that long."""
    readings = [rollout.readings for rollout in rollouts if rollout.readings is not None]
    longest = max(map(len, readings))
    padded = [np.pad(reading, (0, longest - len(reading))) for reading in readings]
    return np.sum(padded, axis=0) / np.sum(
        [np.arange(longest) < len(reading) for reading in readings], axis=0
    )
