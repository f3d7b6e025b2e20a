"""The `meta` evaluator: mean return on each task, with all episodes played in one batch."""

import numpy as np
from pydantic import Field

from dingen.envs.family import Gauge
from dingen.envs.rollout import Rollout, roll_out
from dingen.envs.vector import TaskEnvs
from dingen.errors import UserError
from dingen.evaluators.base import Evaluator
from dingen.evaluators.evaluation import Chart, Evaluation, Series
from dingen.policies.actor import Briefing
from dingen.policies.base import Policy
from dingen.registry import EVALUATOR_REGISTRY
from dingen.utils.seeds import derive_seed

_MOST_TRACES = 10


@EVALUATOR_REGISTRY.register("meta")
class MetaEvaluator(Evaluator):
    """Mean return on each task, with every task and episode stepped in one batch."""

    class Config(Evaluator.Config):
        """Settings of `meta`."""

        episodes_per_task: int = Field(5, ge=1)
        """Whole episodes played on each task, each with its own start and its own prompt."""

    config: Config

    def check(self, policy: Policy) -> None:
        """Refuse a policy that needs demonstrations of a task that has none."""
        absent = sorted(set(self.tasks) - set(self.data.tasks if self.data else ()))
        if policy.needs_demonstrations and absent:
            origin = "The dataset" if self.data is None else self.data.provenance.origin
            raise UserError(
                f"{origin} has no episodes of the tasks {absent}, which are to be scored and need a "
                "demonstration. Add episodes of them, or choose other tasks with env.test_tasks."
            )

    def evaluate(self, policy: Policy, seed: int) -> Evaluation:
        """Play the episodes. Each one's seed depends only on `seed`, its task and its number."""
        count = self.config.episodes_per_task
        tasks = [task for task in self.tasks for _ in range(count)]
        seeds = [derive_seed(seed, task, number) for task in self.tasks for number in range(count)]
        briefing = Briefing(
            tasks,
            seeds,
            self.data.demonstrations(*self.tasks) if self.data and policy.needs_demonstrations else None,
            self.family.parameters[tasks] if policy.needs_task_parameters else None,
        )
        with TaskEnvs(self.family, len(tasks)) as envs:
            rollouts = roll_out(envs, tasks, seeds, policy.actor(briefing))
        return self._summarise({task: [r for r in rollouts if r.episode.task == task] for task in self.tasks})

    def _summarise(self, rollouts: dict[int, list[Rollout]]) -> Evaluation:
        returns = {task: np.array([r.episode.rewards.sum() for r in own]) for task, own in rollouts.items()}
        per_task = {task: float(own.mean()) for task, own in returns.items()}
        rows: dict[int, dict[str, float | int | str]] = {
            task: {"task": task, "return": per_task[task], "std": float(own.std())}
            for task, own in returns.items()
        }
        names = [str(task) for task in self.tasks]
        series = [Series("policy", names, list(per_task.values()), "bars")]
        if self.data and self.data.tasks == self.tasks:
            logged = [float(self.data.demonstrations(task).returns.mean()) for task in self.tasks]
            series.append(Series("demonstrations", names, logged, "bars"))
            for task, value in zip(self.tasks, logged, strict=True):
                rows[task]["demonstrations"] = value
        charts = [Chart("Return by task", "task", "return", series)]
        if gauge := self.family.gauge:
            traces = {task: _mean_trace(own) for task, own in rollouts.items()}
            for task, trace in traces.items():
                if gauge.target:
                    rows[task][f"target {gauge.name}"] = float(gauge.target(self.family.tasks[task]))
                rows[task][gauge.name] = float(trace.mean())
            charts += self._gauge_charts(gauge, traces)
        return Evaluation(float(np.mean(list(per_task.values()))), per_task, list(rows.values()), charts)

    def _gauge_charts(self, gauge: Gauge, traces: dict[int, np.ndarray]) -> list[Chart]:
        axis = f"{gauge.name} ({gauge.unit})"
        targets = (
            {task: float(gauge.target(self.family.tasks[task])) for task in traces} if gauge.target else {}
        )
        over_time = []
        for colour, task in enumerate(self.tasks[:: -(-len(self.tasks) // _MOST_TRACES)]):
            steps = [float(step) for step in range(len(traces[task]))]
            over_time.append(Series(f"task {task}", steps, traces[task].round(4).tolist(), "line", colour))
            if targets:
                over_time.append(Series("", [0.0, steps[-1]], [targets[task]] * 2, "dashed", colour))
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


def _mean_trace(rollouts: list[Rollout]) -> np.ndarray:
    """Average the gauge at each step over the episodes that lasted that long."""
    readings = [rollout.readings for rollout in rollouts if rollout.readings is not None]
    longest = max(map(len, readings))
    padded = [np.pad(reading, (0, longest - len(reading))) for reading in readings]
    return np.sum(padded, axis=0) / np.sum(
        [np.arange(longest) < len(reading) for reading in readings], axis=0
    )
