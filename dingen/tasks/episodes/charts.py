"""The charts of a meta-RL evaluation."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from dingen.data.store import EpisodeStore
from dingen.envs.episode import Episode
from dingen.envs.family import Gauge
from dingen.policies.base import Policy
from dingen.run.evaluation import Chart, Series, Style
from dingen.tasks.base import Split

_MOST_TRACES = 10
_MOST_PLANNED_EPISODES = 3
_PLAN_COLOUR = _MOST_PLANNED_EPISODES
_PLANNED_STEPS = 48
_CONTEXTS_PER_TASK = 4
_MOST_SHADED_PARAMETERS = 2
_FIRST_COMPONENT = "first principal component"


def gauge_charts(gauge: Gauge, traces: Mapping[int, np.ndarray], targets: Mapping[int, float]) -> list[Chart]:
    """Chart the gauge's mean against its target, if it has one, and its course through an episode."""
    axis, tasks = f"{gauge.name} ({gauge.unit})", list(traces)
    over_time = []
    for colour, task in enumerate(tasks[:: -(-len(tasks) // _MOST_TRACES)]):
        over_time.append(_course(f"task {task}", 0, traces[task], "line", colour))
        if targets:
            over_time.append(
                Series("", [0.0, len(traces[task]) - 1.0], [targets[task]] * 2, "dashed", colour)
            )
    title = f"{gauge.name.capitalize()} through an episode" + (", with targets dashed" if targets else "")
    charts = [Chart(title, "step", axis, over_time)]
    if targets:
        ends = [min(targets.values()), max(targets.values())]
        achieved = [float(trace.mean()) for trace in traces.values()]
        series = [
            Series("policy", list(targets.values()), achieved, "points"),
            Series("ideal", ends, ends, "dashed"),
        ]
        charts.insert(
            0, Chart(f"Achieved against target {gauge.name}", f"target {axis}", f"mean {axis}", series)
        )
    return charts


def plan_chart(
    gauge: Gauge | None, episodes: Sequence[Episode], plans: Sequence[Mapping[int, np.ndarray]]
) -> Chart:
    """Chart one column of a few episodes' observations, with the plans [H, ...] made at some steps."""
    if gauge and gauge.column is not None:
        column, axis = gauge.column, f"{gauge.name} ({gauge.unit})"
    else:
        seen = np.concatenate([episode.observations for episode in episodes])
        column = int(seen.reshape(len(seen), -1).std(0).argmax())
        axis = f"observation column {column}"
    series = []
    shown = np.unique(np.linspace(0, len(episodes) - 1, _MOST_PLANNED_EPISODES).round().astype(int))
    for colour, index in enumerate(shown.tolist()):
        executed = episodes[index].observations[:_PLANNED_STEPS]
        label = f"task {episodes[index].task}"
        series.append(_course(label, 0, executed.reshape(len(executed), -1)[:, column], "line", colour))
        free_from = 0
        for step, plan in plans[index].items():
            if free_from <= step < len(executed):
                series.append(
                    _course("", step, plan.reshape(len(plan), -1)[:, column], "dashed", _PLAN_COLOUR)
                )
                free_from = step + len(plan)
    return Chart("Planned (dashed) against executed", "step", axis, series)


def context_charts(policy: Policy, family: Any, store: EpisodeStore, split: Split) -> list[Chart]:
    """Chart the vectors that the policy infers for training and for scored tasks, if it infers any."""
    scored = [task for task in split.evaluation if task in store.tasks]
    others = [task for task in split.train if task in store.tasks and task not in scored]
    tasks = np.repeat([*others, *scored], _CONTEXTS_PER_TASK)
    vectors = policy.task_vectors(store.demonstrations(*tasks), tasks.tolist(), range(len(tasks)))
    if vectors is None:
        return []
    centred = torch.nn.functional.pad(vectors - vectors.mean(0), (0, 1)).cpu()
    first, second = (centred @ torch.linalg.svd(centred, full_matrices=False).Vh[:2].T).T.numpy()
    is_scored, axes = np.isin(tasks, scored), (_FIRST_COMPONENT, "second component")
    kind = "seen tasks" if set(split.train) & set(split.evaluation) else "held-out tasks"
    groups: list[tuple[str, np.ndarray, Style]] = [
        ("training tasks", ~is_scored, "dots"),
        (kind, is_scored, "points"),
    ]

    def shaded(x: np.ndarray, y: np.ndarray, shades: np.ndarray) -> list[Series]:
        return [
            Series(label, x[rows].tolist(), y[rows].tolist(), style, shades=shades[rows].tolist())
            for label, rows, style in groups
            if rows.any()
        ]

    if not 0 < family.spec.task_size <= _MOST_SHADED_PARAMETERS:
        return [
            Chart(
                "Context vectors by task, the scored ones large",
                *axes,
                _by_task(tasks, scored, first, second),
            )
        ]
    parameters = dict(zip(_parameter_names(family), family.parameters[tasks].T, strict=True))
    charts = [
        Chart("Context vectors", *axes, shaded(first, second, values), name)
        for name, values in parameters.items()
    ]
    if len(parameters) == 1:
        ((name, values),) = parameters.items()
        charts.append(
            Chart("Context against task", name, _FIRST_COMPONENT, shaded(values, first, values), name)
        )
    return charts


def _parameter_names(family: Any) -> list[str]:
    size, first = family.spec.task_size, family.tasks[0]
    if isinstance(first, Mapping) and len(first) == size:
        return [str(key) for key in first]
    return ["task parameter"] if size == 1 else [f"task parameter {index + 1}" for index in range(size)]


def _by_task(tasks: np.ndarray, scored: Sequence[int], x: np.ndarray, y: np.ndarray) -> list[Series]:
    """Give each task a colour. The legend names the scored ones, if it can tell them apart."""
    others = [task for task in dict.fromkeys(tasks.tolist()) if task not in scored]
    colours = {task: colour for colour, task in enumerate([*scored, *others])}
    return [
        Series(
            f"task {task}" if task in scored and len(scored) <= _MOST_TRACES else "",
            x[tasks == task].tolist(),
            y[tasks == task].tolist(),
            "points" if task in scored else "dots",
            colours[task],
        )
        for task in (*others, *scored)
    ]


def _course(label: str, start: int, values: np.ndarray, style: Style, colour: int) -> Series:
    steps = [float(step) for step in range(start, start + len(values))]
    return Series(label, steps, values.astype(float).round(4).tolist(), style, colour)
