"""The `adaptation` evaluator: several episodes in a row on a task of which the policy is told nothing."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from pydantic import Field

from dingen.envs.rollout import Rollout, roll_out_trials
from dingen.errors import UserError
from dingen.policies.actor import Actor, Briefing
from dingen.policies.base import Policy
from dingen.registry import EVALUATOR_REGISTRY
from dingen.run.evaluation import Chart, Evaluation, Series
from dingen.tasks.control.summary import REFERENCE_COLOURS, reference_returns, summarise_tasks
from dingen.tasks.control.video import FilmedEvaluator
from dingen.utils.seeds import derive_seed
from dingen.utils.statistics import mean_interval

_log = logging.getLogger(__name__)


@EVALUATOR_REGISTRY.register("adaptation")
class AdaptationEvaluator(FilmedEvaluator):
    """Mean return of each episode of a trial that starts with no demonstration. The score is the last's."""

    class Config(FilmedEvaluator.Config):
        """Settings of `adaptation`."""

        episodes: int = Field(3, ge=1)
        """Episodes in a trial. The policy keeps all that it has seen in the earlier ones."""
        trials_per_task: int = Field(5, ge=1)
        """Trials on each task, each with its own starts and with nothing known."""
        shuffle_rewards: bool = False
        """Show each trial the rewards of a trial on another task. It is a control: where tasks differ in
        reward, the score should collapse."""

    config: Config
    shows_demonstrations = False

    def check(self, policy: Policy) -> None:
        """Refuse whatever would tell the policy its task, and warn of a policy that cannot adapt."""
        config, name = self.config, policy.config.type
        super().check(policy)
        if config.context != "dataset":
            raise UserError(
                f"evaluator.context is '{config.context}', but 'adaptation' shows no demonstration. Leave it "
                "out, or set evaluator.type=meta."
            )
        if policy.needs_task_parameters and self.family.spec.task_size:
            raise UserError(
                f"The policy '{name}' is told its task, so it has nothing to adapt to. Set "
                "evaluator.type=meta."
            )
        if config.shuffle_rewards and len(self.tasks) < 2:
            raise UserError(
                "evaluator.shuffle_rewards needs two or more scored tasks. Add one to env.test_tasks."
            )
        if not policy.adapts:
            _log.warning(
                "The policy '%s', as it is set up, cannot adapt: it begins each episode knowing nothing, so "
                "its curve will be flat. By default belief, metadiffuser and prompt_dt can.",
                name,
            )

    def evaluate(self, policy: Policy, seed: int) -> Evaluation:
        """Play all trials at once, or each rank's share of them."""
        if self.config.shuffle_rewards:
            shares = [self._play(policy, self.tasks, seed)]
        else:
            shares = self.world.share_out(self.tasks, lambda tasks: self._play(policy, tasks, seed))
        trials = {task: task_trials for share in shares for task, task_trials in share.items()}
        self.shown_episodes = {task: task_trials[0] for task, task_trials in trials.items()}
        returns = np.array(
            [
                [[r.episode.rewards.sum() for r in trial] for trial in task_trials]
                for task_trials in trials.values()
            ]
        )
        earlier = {f"episode {n + 1}": returns[..., n].mean(1).tolist() for n in range(returns.shape[2] - 1)}
        references = reference_returns(self.family, self.tasks, self.data)
        last = {task: [trial[-1] for trial in task_trials] for task, task_trials in trials.items()}
        evaluation = summarise_tasks(self.family, last, references)
        evaluation.table = [
            {"task": row["task"], **{name: means[index] for name, means in earlier.items()}, **row}
            for index, row in enumerate(evaluation.table)
        ]
        evaluation.by_episode = [*returns.mean((0, 1))[:-1].tolist(), evaluation.score]
        evaluation.charts.insert(0, _curve(returns, references, policy.adapts))
        return evaluation

    def _play(self, policy: Policy, scored: Sequence[int], seed: int) -> dict[int, list[list[Rollout]]]:
        """Play these tasks' trials. Each one's seeds depend only on `seed`, its task and its number."""
        count = self.config.trials_per_task
        tasks = [task for task in scored for _ in range(count)]
        seeds = [derive_seed(seed, task, number) for task in scored for number in range(count)]
        starts = [
            [derive_seed(trial_seed, episode) for episode in range(self.config.episodes)]
            for trial_seed in seeds
        ]
        # The ids are places in the batch, so that not even a task's number reaches the policy.
        briefing = Briefing(range(len(tasks)), seeds)
        if policy.needs_task_parameters:
            briefing = replace(briefing, task_parameters=self.family.parameters[tasks])
        shift = count * (len(scored) // 2) if self.config.shuffle_rewards else 0
        player = _Player(policy.actor(briefing), shift)
        with self._simulators.opened(tasks, self.config.episodes) as envs:
            trials = roll_out_trials(envs, tasks, starts, player.act, player.end_episode)
        return {tasks[first]: trials[first : first + count] for first in range(0, len(tasks), count)}


class _Player:
    """Acts through an actor, and shows it the rewards of the environments that are `shift` places away."""

    def __init__(self, actor: Actor, shift: int) -> None:
        self._actor = actor
        self._shift = shift

    def act(self, observations: np.ndarray, rewards: np.ndarray) -> np.ndarray:
        return self._actor(observations, np.roll(rewards, self._shift))

    @torch.no_grad()
    def end_episode(self, which: np.ndarray, observations: np.ndarray, rewards: np.ndarray) -> None:
        device = self._actor.device
        self._actor.end_episode(
            torch.tensor(which, device=device),
            torch.tensor(observations, device=device),
            torch.tensor(np.roll(rewards, self._shift), dtype=torch.float32, device=device),
        )


def _curve(returns: np.ndarray, references: dict[str, list[float]], adapts: bool) -> Chart:
    """Chart `returns` [tasks, trials, episodes]. Tasks are what is resampled, or one task's trials."""
    units = returns.mean(1) if len(returns) > 1 else returns[0]
    low, high = mean_interval(units)
    numbers = [float(number + 1) for number in range(units.shape[1])]
    series = [Series("policy", numbers, units.mean(0).tolist(), band=(low.tolist(), high.tolist()))]
    for label, values in references.items():
        level = [float(np.mean(values))] * 2
        series.append(Series(label, [numbers[0], numbers[-1]], level, "dashed", REFERENCE_COLOURS.get(label)))
    title = "Return by episode, with its 95% interval" + ("" if adapts else ". This policy cannot adapt")
    return Chart(title, "episode of the trial", "return", series)
