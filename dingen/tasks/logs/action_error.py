"""The `action_error` evaluator: how far a policy's actions lie from logged ones. It needs no simulator."""

from collections.abc import Sequence

import numpy as np
import torch
from pydantic import Field

from dingen.data.store import EpisodeStore
from dingen.envs.episode import Episode
from dingen.envs.spec import Spec
from dingen.errors import UserError
from dingen.policies.actor import Actor, Briefing
from dingen.policies.base import Policy
from dingen.policies.offline.logged import check_units, given_to_env
from dingen.registry import EVALUATOR_REGISTRY
from dingen.run.evaluation import Chart, Evaluation, Series
from dingen.tasks.evaluator import Evaluator
from dingen.utils.seeds import derive_seed

_ERROR = "action error"


@EVALUATOR_REGISTRY.register("action_error")
class ActionErrorEvaluator(Evaluator):
    """Minus the mean squared error of the policy's actions along logged episodes, or their error rate."""

    class Config(Evaluator.Config):
        """Settings of `action_error`."""

        episodes_per_task: int = Field(10, ge=1)
        """The most episodes of one task that are scored, counted from its first."""

    config: Config
    data: EpisodeStore
    needs_episodes = scores_logs = True

    def check(self, policy: Policy) -> None:
        """Refuse a task that has no episode to score beside its demonstration."""
        if self.config.context == "own":
            raise UserError("evaluator.context is 'own', but action_error plays no episode. Leave it out.")
        self.require_episodes("Add some, or change env.test_tasks.")
        check_units(policy, self.data.actions)
        if lone := [task for task in self.tasks if not self._shown_and_scored(task)[1]]:
            raise UserError(
                f"{self.data.provenance.origin} has only one episode of the tasks {lone}. One is the "
                "demonstration, so add another to score, or change env.test_tasks."
            )

    def evaluate(self, policy: Policy, seed: int) -> Evaluation:
        """Replay each task's episodes. No demonstration is among them."""
        discrete = self.family.spec.discrete
        usual_name, measure = (
            ("commonest", "share of wrong actions") if discrete else ("mean", "mean squared error")
        )
        measured = self.world.map(lambda task: self._errors(policy, task, seed), self.tasks)
        steps, errors, references = map(list, zip(*measured, strict=True))
        rows: list[dict[str, float | int | str]] = [
            {"task": task, "steps": count, _ERROR: error, f"error of the {usual_name} action": reference}
            for task, count, error, reference in zip(self.tasks, steps, errors, references, strict=True)
        ]
        names = [str(task) for task in self.tasks]
        if len(rows) == 1 and getattr(self.family, "holds_out_episodes", False):
            # Its id would only number a fifth of the episodes.
            del rows[0]["task"]
            names = ["held-out episodes"]
        series = [
            Series("policy", names, errors, "bars"),
            Series(f"the demonstrations' {usual_name} action", names, references, "bars"),
        ]
        return Evaluation(
            -float(np.mean(errors)),
            {task: -error for task, error in zip(self.tasks, errors, strict=True)},
            rows,
            [Chart("Action error by task", "task", measure, series)],
        )

    def _errors(self, policy: Policy, task: int, seed: int) -> tuple[int, float, float]:
        """Return a task's scored steps, the policy's error, and that of its demonstrations' usual action."""
        shown, scored = self._shown_and_scored(task)
        tasks, discrete = [task] * len(scored), self.family.spec.discrete
        briefing = Briefing(
            tasks,
            [derive_seed(seed, task, number) for number in range(len(scored))],
            EpisodeStore.from_episodes(shown) if policy.needs_demonstrations else None,
            self.family.parameters[tasks] if policy.needs_task_parameters else None,
        )
        logged, usual = _actions(policy, scored), _usual_action(_actions(policy, shown), discrete)
        chosen = replay(policy.actor(briefing), scored, self.family.spec)
        return len(logged), _error(chosen, logged, discrete), _error(usual, logged, discrete)

    def _shown_and_scored(self, task: int) -> tuple[list[Episode], list[Episode]]:
        """Part a task's prompt episodes from its others. If it has one kind only, the first is shown."""
        episodes = list(self.data.select(self.data.task_ids == task))
        shown = [episode for episode in episodes if episode.is_prompt]
        scored = [episode for episode in episodes if not episode.is_prompt]
        if not (shown and scored):
            shown, scored = episodes[:1], episodes[1:]
        return shown, scored[: self.config.episodes_per_task]


def _actions(policy: Policy, episodes: Sequence[Episode]) -> np.ndarray:
    """Return the episodes' actions end to end, in the units that the policy acts in."""
    logged = torch.as_tensor(np.concatenate([episode.actions for episode in episodes]), device=policy.device)
    return given_to_env(policy, logged).cpu().double().numpy()


def _usual_action(actions: np.ndarray, discrete: bool) -> np.ndarray:
    if not discrete:
        return actions.mean(0)
    values, counts = np.unique(actions, return_counts=True)
    return values[counts.argmax()]


def _error(actions: np.ndarray, logged: np.ndarray, discrete: bool) -> float:
    return float((actions != logged if discrete else np.square(actions - logged)).mean())


def replay(actor: Actor, episodes: Sequence[Episode], spec: Spec) -> np.ndarray:
    """Return what the actor would do at each logged step, given the logged past: [all steps, A]."""
    store = EpisodeStore.from_episodes(episodes)
    chosen, rewards = np.zeros_like(store.actions), np.zeros(len(store))
    for step in range(store.lengths.max()):
        # An episode that has ended repeats its last row, and the answer is dropped.
        running, rows = step < store.lengths, store.offsets[:-1] + np.minimum(step, store.lengths - 1)
        chosen[rows[running]] = spec.checked(actor(store.observations[rows], rewards), len(store))[running]
        actor.overrule(torch.as_tensor(store.actions[rows], device=actor.device))
        rewards = store.rewards[rows]
    return chosen
