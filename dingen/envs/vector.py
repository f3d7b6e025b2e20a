"""Several environments of a family, stepped together."""

from dataclasses import dataclass
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from dingen.envs.family import TaskFamily
from dingen.envs.nested import flat_observation
from dingen.errors import UserError
from dingen.utils.limits import MOST_ENVS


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
        if count > MOST_ENVS:
            raise UserError(
                f"{count:,} environments would run at once, and the limit is {MOST_ENVS:,}. Lower the "
                "episodes or trials for each task."
            )
        self.family = family
        self.observations = np.zeros((count, *family.spec.observation_shape), dtype=np.float32)
        self.tasks = np.full(count, -1)
        self.running = np.zeros(count, dtype=bool)
        self._elapsed = np.zeros(count, dtype=int)
        self._envs: dict[int, gymnasium.Env] = {}
        self._spaces: dict[int, gymnasium.Space] = {}

    def reset(self, index: int, task: int, seed: int) -> None:
        """Begin an episode of `task` in one environment."""
        if index not in self._envs:
            self._envs[index] = self.family.make_env(self.family.own_parameters(task))
        elif task != self.tasks[index]:
            self._envs[index] = self.family.switch_env(self._envs[index], self.family.own_parameters(task))
        self._spaces[index] = self._envs[index].action_space
        self.observations[index] = flat_observation(self._envs[index].reset(seed=seed)[0])
        self.tasks[index], self.running[index], self._elapsed[index] = task, True, 0

    def step(self, actions: np.ndarray) -> Steps:
        """Step the running environments, and update `observations` and `running` in place."""
        count = len(self.running)
        steps = Steps(np.zeros(count), np.zeros(count, dtype=bool), [{}] * count)
        spec = self.family.spec
        legal = spec.checked(actions, count)
        given = legal[..., 0].astype(int).tolist() if spec.discrete else legal
        for index in np.flatnonzero(self.running).tolist():
            action = _within(self._spaces[index], given[index])
            observation, reward, terminated, truncated, info = self._envs[index].step(action)
            self.observations[index] = (
                flat_observation(observation) if spec.observation_parts else observation
            )
            steps.rewards[index], steps.terminated[index], steps.infos[index] = reward, terminated, dict(info)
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


def _within(space: gymnasium.Space, action: Any) -> Any:
    """Give an action its space's type and exact bounds, which may differ by task and lie between floats."""
    if not isinstance(space, Box):
        return action
    return np.minimum(np.maximum(action, space.low), space.high).astype(space.dtype, copy=False)
