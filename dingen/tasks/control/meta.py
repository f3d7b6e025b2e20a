"""The `meta` evaluator: mean return on each task, with all episodes played in one batch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from pydantic import Field

from dingen.data.store import EpisodeStore
from dingen.envs.rollout import Rollout, roll_out
from dingen.envs.vector import TaskEnvs
from dingen.errors import UserError
from dingen.policies.actor import Actor, Briefing
from dingen.policies.base import Policy
from dingen.registry import EVALUATOR_REGISTRY
from dingen.run.evaluation import Evaluation
from dingen.tasks.control.summary import mean_returns, reference_returns, summarise_tasks
from dingen.tasks.control.video import FilmedEvaluator
from dingen.tasks.episodes.charts import plan_chart
from dingen.utils.seeds import derive_seed

_STEPS_WITH_KEPT_PLANS = 64


class Played(NamedTuple):
    """Each task's episodes, the returns of unscored ones, and the plans by step of each task's first."""

    rollouts: dict[int, list[Rollout]]
    first_returns: np.ndarray | None
    plans: list[dict[int, np.ndarray]]


@EVALUATOR_REGISTRY.register("meta")
class MetaEvaluator(FilmedEvaluator):
    """Mean return on each task, with every task and episode stepped in one batch."""

    class Config(FilmedEvaluator.Config):
        """Settings of `meta`."""

        episodes_per_task: int = Field(5, ge=1)
        """Whole episodes played on each task, each with its own start and its own prompt or context."""
        wrong_task: bool = False
        """Show each task another scored task's context. It is a control: the score should collapse."""
        explore: bool = False
        """Let sac, iql, ppo, dppo or sable sample its actions, as when collecting. Others act as usual."""

    config: Config

    def check(self, policy: Policy) -> None:
        """Refuse a context that cannot be given, or that the policy would not look at."""
        config = self.config
        super().check(policy)
        if not (policy.needs_demonstrations or self.needs_episodes):
            if config.context != "dataset" or config.wrong_task:
                raise UserError(
                    "evaluator.context or evaluator.wrong_task is set, but this policy is shown no "
                    "demonstration. Leave them out."
                )
            return
        if config.wrong_task and len(self.tasks) < 2:
            raise UserError("evaluator.wrong_task needs two or more scored tasks. Add one to env.test_tasks.")
        if config.context != "own":
            self.require_episodes("Add some, change env.test_tasks, or set evaluator.context=own.")

    def evaluate(self, policy: Policy, seed: int) -> Evaluation:
        """Play all tasks at once, or each rank's share of them."""
        if self.config.context == "own" and self.config.wrong_task:
            # Each task is shown another's first episode, which must be played in the same batch.
            shares = [self.play(policy, self.tasks, seed)]
        else:
            shares = self.world.share_out(self.tasks, lambda tasks: self.play(policy, tasks, seed))
        rollouts = {
            task: episodes_of_task for played in shares for task, episodes_of_task in played.rollouts.items()
        }
        self.shown_episodes = {task: played[:1] for task, played in rollouts.items()}
        firsts = [played.first_returns for played in shares if played.first_returns is not None]
        evaluation = self.summarise(rollouts, np.concatenate(firsts) if firsts else None)
        if any(plans := [by_step for played in shares for by_step in played.plans]):
            episodes = [episodes_of_task[0].episode for episodes_of_task in rollouts.values()]
            evaluation.charts.append(plan_chart(self.family.gauge, episodes, plans))
        return evaluation

    def play(self, policy: Policy, scored: Sequence[int], seed: int) -> Played:
        """Play these tasks' episodes. Each one's seed depends only on `seed`, its task and its number."""
        count = self.config.episodes_per_task
        tasks = [task for task in scored for _ in range(count)]
        seeds = [derive_seed(seed, task, number) for task in scored for number in range(count)]
        briefing = Briefing(tasks, seeds, explore=self.config.explore)
        if policy.needs_task_parameters:
            briefing = replace(briefing, task_parameters=self.family.parameters[tasks])
        with self._simulators.opened(tasks) as envs:
            if policy.needs_demonstrations:
                briefing = self._with_context(briefing, policy, envs)
            actor = _PlanKeeper(policy.actor(briefing))
            rollouts = roll_out(envs, tasks, self._seeds_of_starts(seeds), actor)
        firsts, shown = range(0, len(tasks), count), briefing.demonstrations
        return Played(
            {tasks[first]: rollouts[first : first + count] for first in firsts},
            shown.returns if shown and self.config.context == "own" else None,
            [{step: planned[first] for step, planned in actor.plans.items()} for first in firsts],
        )

    def shown_task(self, task: int) -> int:
        """Return whose context `task` gets: its own, or with `wrong_task` that of one half the list away."""
        return self.tasks[self.tasks.index(task) - self.config.wrong_task * (len(self.tasks) // 2)]

    def _seeds_of_starts(self, seeds: Sequence[int]) -> Sequence[int]:
        """A protocol may fix these. The policy's noise still follows the run's seed."""
        return seeds

    def _with_context(self, briefing: Briefing, policy: Policy, envs: TaskEnvs) -> Briefing:
        shown = [self.shown_task(task) for task in briefing.tasks]
        if self.config.context != "own":
            assert self.data is not None
            return replace(briefing, tasks=shown, demonstrations=self.data.demonstrations(*shown))
        seeds = [derive_seed(seed, "first episode") for seed in briefing.seeds]
        first = roll_out(envs, briefing.tasks, seeds, policy.actor(replace(briefing, seeds=seeds)))
        # Each environment is shown a single first episode, so those are filed under their indices.
        store = EpisodeStore.from_episodes(replace(r.episode, task=index) for index, r in enumerate(first))
        count = self.config.episodes_per_task
        ids = [briefing.tasks.index(task) + index % count for index, task in enumerate(shown)]
        return replace(briefing, tasks=ids, demonstrations=store)

    def summarise(self, rollouts: dict[int, list[Rollout]], first_returns: np.ndarray | None) -> Evaluation:
        """Turn each task's episodes into the score, its table and its charts."""
        references = reference_returns(self.family, self.tasks, self.data)
        if self.config.context not in ("dataset", "own"):
            # The data is then another set of demonstrations, and not the logs.
            references = reference_returns(self.family, self.tasks, None)
        if first_returns is not None:
            references = {
                "first episode": first_returns.reshape(len(self.tasks), -1).mean(1).tolist()
            } | references
        elif self.data and self.data.has_rewards and self.data.tasks == self.tasks:
            shown = mean_returns(self.data.demonstrations(*self.tasks))
            references = {"demonstrations": shown} | {
                label: values for label, values in references.items() if values != shown or label == "logs"
            }
        return summarise_tasks(self.family, rollouts, references)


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
