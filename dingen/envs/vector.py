"""Several environments of a family, stepped together."""

from dataclasses import dataclass
from typing import Any, Self

import gymnasium
import numpy as np

from dingen.envs.family import TaskFamily
from dingen.envs.nested import flat_observation


@dataclass(frozen=True)
class Steps:
    """What one step gave in each of N environments. Those that were not running give zeros."""

    rewards: np.ndarray
    terminated: np.ndarray
    infos: list[dict[str, Any]]


class TaskEnvs:
    """N environments, each on a task of its own.

    Unlike gymnasium's vector envs, one whose episode has ended waits for `reset`. So its last
    observation is the true one, a task can change between episodes, and no extra episode is begun.
    """

    def __init__(self, family: TaskFamily, count: int) -> None:
        self.family = family
        self.observations = np.zeros((count, *family.spec.observation_shape), dtype=np.float32)
        self.tasks = np.full(count, -1)
        self.running = np.zeros(count, dtype=bool)
        self._elapsed = np.zeros(count, dtype=int)
        self._envs: dict[int, gymnasium.Env] = {}

    def reset(self, index: int, task: int, seed: int) -> None:
        """Begin an episode of `task` in one environment."""
        parameters = self.family.tasks[task]
        if index not in self._envs:
            self._envs[index] = self.family.make_env(parameters)
        elif task != self.tasks[index]:
            self._envs[index] = self.family.switch_env(self._envs[index], parameters)
        self.observations[index] = flat_observation(self._envs[index].reset(seed=seed)[0])
        self.tasks[index], self.running[index], self._elapsed[index] = task, True, 0

    def step(self, actions: np.ndarray) -> Steps:
        """Step the running environments, and update `observations` and `running` in place."""
        count = len(self.running)
        steps = Steps(np.zeros(count), np.zeros(count, dtype=bool), [{}] * count)
        spec = self.family.spec
        given = actions[..., 0].astype(int).tolist() if spec.discrete else actions
        for index in np.flatnonzero(self.running).tolist():
            observation, reward, terminated, truncated, info = self._envs[index].step(given[index])
            self.observations[index] = (
                flat_observation(observation) if spec.observation_parts else observation
            )
            steps.rewards[index], steps.terminated[index], steps.infos[index] = reward, terminated, info
            self.running[index] = not (terminated or truncated)
        self._elapsed += 1
        self.running &= self._elapsed < self.family.episode_length
        return steps

    def close(self) -> None:
        """Close every environment."""
        while self._envs:
            self._envs.popitem()[1].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
