"""An evaluator: the share of episodes that end on the mark."""

import numpy as np
from pydantic import Field

import dingen


@dingen.EVALUATOR_REGISTRY.register("slider_success")
class SliderSuccess(dingen.Evaluator):
    """The share of episodes that end close to the mark."""

    class Config(dingen.Evaluator.Config):
        """Settings of `slider_success`."""

        episodes_per_task: int = Field(10, ge=1)
        """Episodes to play on each task."""
        tolerance: float = Field(0.05, gt=0)
        """The distance from the mark that counts as a success."""

    config: Config

    def evaluate(self, policy: dingen.Policy, seed: int) -> dingen.Evaluation:
        """Play the episodes one by one."""
        seeds = range(seed, seed + self.config.episodes_per_task)
        per_task = {
            task: float(np.mean([self._succeeds(policy, task, s) for s in seeds])) for task in self.tasks
        }
        return dingen.Evaluation(float(np.mean(list(per_task.values()))), per_task)

    def _succeeds(self, policy: dingen.Policy, task: int, seed: int) -> bool:
        env = self.family.make_env(self.family.tasks[task])
        policy.reset(self.data.demonstrations(task) if self.data else None, seed=seed)
        observation, reward = env.reset(seed=seed)[0], 0.0
        for _step in range(self.family.episode_length):
            observation, earned, *_ = env.step(policy.act(observation, reward))
            reward = float(earned)
        return -reward < self.config.tolerance
