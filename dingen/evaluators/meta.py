"""The `meta` evaluator: mean return on each task, with all episodes played in one batch."""

from dataclasses import replace

import numpy as np
from pydantic import Field

from dingen.data.store import EpisodeStore
from dingen.envs.rollout import Rollout, roll_out
from dingen.envs.vector import TaskEnvs
from dingen.errors import UserError
from dingen.evaluators.base import Evaluator
from dingen.evaluators.charts import gauge_charts, plan_chart
from dingen.evaluators.evaluation import Chart, Evaluation, Series
from dingen.policies.actor import Actor, Briefing
from dingen.policies.base import Policy
from dingen.registry import EVALUATOR_REGISTRY
from dingen.utils.seeds import derive_seed

_STEPS_WITH_KEPT_PLANS = 64


@EVALUATOR_REGISTRY.register("meta")
class MetaEvaluator(Evaluator):
    """Mean return on each task, with every task and episode stepped in one batch."""

    class Config(Evaluator.Config):
        """Settings of `meta`."""

        episodes_per_task: int = Field(5, ge=1)
        """Whole episodes played on each task, each with its own start and its own prompt or context."""
        wrong_task: bool = False
        """Show each task another scored task's context. It is a control: the score should collapse."""

    config: Config

    def check(self, policy: Policy) -> None:
        """Refuse a context that cannot be given, or that the policy would not look at."""
        config = self.config
        if not policy.needs_demonstrations:
            if config.context != "dataset" or config.wrong_task:
                raise UserError(
                    "evaluator.context or evaluator.wrong_task is set, but this policy is shown no "
                    "demonstration. Leave them out."
                )
            return
        if config.wrong_task and len(self.tasks) < 2:
            raise UserError("evaluator.wrong_task needs two or more scored tasks. Add one to env.test_tasks.")
        if config.context != "own" and (
            absent := sorted(set(self.tasks) - set(self.data.tasks if self.data else ()))
        ):
            origin = "The dataset" if self.data is None else self.data.provenance.origin
            raise UserError(
                f"{origin} has no episodes of the tasks {absent}, which are to be scored and need a "
                "demonstration. Add some, change env.test_tasks, or set evaluator.context=own."
            )

    def evaluate(self, policy: Policy, seed: int) -> Evaluation:
        """Play the episodes. Each one's seed depends only on `seed`, its task and its number."""
        count = self.config.episodes_per_task
        tasks = [task for task in self.tasks for _ in range(count)]
        seeds = [derive_seed(seed, task, number) for task in self.tasks for number in range(count)]
        briefing = Briefing(tasks, seeds)
        if policy.needs_task_parameters:
            briefing = replace(briefing, task_parameters=self.family.parameters[tasks])
        with TaskEnvs(self.family, len(tasks)) as envs:
            if policy.needs_demonstrations:
                briefing = self._with_context(briefing, policy, envs)
            actor = _PlanKeeper(policy.actor(briefing))
            rollouts = roll_out(envs, tasks, seeds, actor)
        by_task = {
            task: rollouts[index * count : (index + 1) * count] for index, task in enumerate(self.tasks)
        }
        evaluation = self._summarise(by_task, briefing.demonstrations)
        if actor.plans:
            firsts = range(0, len(tasks), count)
            plans = [{step: planned[index] for step, planned in actor.plans.items()} for index in firsts]
            evaluation.charts.append(
                plan_chart(self.family.gauge, [rollouts[i].episode for i in firsts], plans)
            )
        return evaluation

    def _with_context(self, briefing: Briefing, policy: Policy, envs: TaskEnvs) -> Briefing:
        if self.config.context == "own":
            seeds = [derive_seed(seed, "first episode") for seed in briefing.seeds]
            first = roll_out(envs, briefing.tasks, seeds, policy.actor(replace(briefing, seeds=seeds)))
            # Each environment is shown only its own episode, so that is filed under its index.
            ids = list(range(len(first)))
            store = EpisodeStore.from_episodes(
                replace(r.episode, task=i) for i, r in zip(ids, first, strict=True)
            )
        else:
            assert self.data is not None
            ids, store = list(briefing.tasks), self.data.demonstrations(*self.tasks)
        if self.config.wrong_task:
            ids = np.roll(ids, len(self.tasks) // 2 * self.config.episodes_per_task).tolist()
        return replace(briefing, tasks=ids, demonstrations=store)

    def _summarise(self, rollouts: dict[int, list[Rollout]], shown: EpisodeStore | None) -> Evaluation:
        returns = {task: np.array([r.episode.rewards.sum() for r in own]) for task, own in rollouts.items()}
        per_task = {task: float(own.mean()) for task, own in returns.items()}
        rows: dict[int, dict[str, float | int | str]] = {
            task: {"task": task, "return": per_task[task], "std": float(own.std())}
            for task, own in returns.items()
        }
        names = [str(task) for task in self.tasks]
        series = [Series("policy", names, list(per_task.values()), "bars")]
        if references := self._reference_returns(shown):
            label = "first episode" if self.config.context == "own" else "demonstrations"
            series.append(Series(label, names, references, "bars"))
            for task, value in zip(self.tasks, references, strict=True):
                rows[task][label] = value
        charts = [Chart("Return by task", "task", "return", series)]
        if gauge := self.family.gauge:
            traces = {task: _mean_trace(own) for task, own in rollouts.items()}
            targets = {task: float(gauge.target(self.family.tasks[task])) for task in traces if gauge.target}
            for task, trace in traces.items():
                rows[task] |= {f"target {gauge.name}": targets[task]} if targets else {}
                rows[task][gauge.name] = float(trace.mean())
            charts += gauge_charts(gauge, traces, targets)
        return Evaluation(float(np.mean(list(per_task.values()))), per_task, list(rows.values()), charts)

    def _reference_returns(self, shown: EpisodeStore | None) -> list[float]:
        """Return the mean return of each task's own demonstrations, or first episodes, if all have some."""
        if self.config.context == "own" and shown:
            return shown.returns.reshape(len(self.tasks), -1).mean(1).tolist()
        if self.data and self.data.tasks == self.tasks:
            return [float(self.data.demonstrations(task).returns.mean()) for task in self.tasks]
        return []


class _PlanKeeper:
    """Acts through an actor, and keeps the plans of the first steps for the report."""

    def __init__(self, actor: Actor) -> None:
        self.plans: dict[int, np.ndarray] = {}
        self._actor = actor
        self._step = 0

    def __call__(self, observations: np.ndarray, rewards: np.ndarray) -> np.ndarray:
        actions = self._actor(observations, rewards)
        if self._step < _STEPS_WITH_KEPT_PLANS and (planned := self._actor.new_plans()) is not None:
            self.plans[self._step] = planned.cpu().numpy()
        self._step += 1
        return actions


def _mean_trace(rollouts: list[Rollout]) -> np.ndarray:
    """Average the gauge at each step over the episodes that lasted that long."""
    readings = [rollout.readings for rollout in rollouts if rollout.readings is not None]
    longest = max(map(len, readings))
    padded = [np.pad(reading, (0, longest - len(reading))) for reading in readings]
    return np.sum(padded, axis=0) / np.sum(
        [np.arange(longest) < len(reading) for reading in readings], axis=0
    )
