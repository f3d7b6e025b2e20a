"""Several environments of a family, stepped together."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeAlias

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from dingen.envs.family import EnvFamily
from dingen.errors import UserError
from dingen.utils.limits import MOST_ENVS

# From an idle environment's index to the task and the seed of its next episode, or to None if it has none.
NextEpisode: TypeAlias = Callable[[int], tuple[int, int] | None]


class Steps(NamedTuple):
    """What a chunk of actions gave in each of N environments. Those that were not running give zeros."""

    rewards: np.ndarray
    """The sum over the actions that were executed. A chunk stops where its episode ends."""
    terminated: np.ndarray
    ended: np.ndarray
    """Whether an episode has just ended, by a true end or by truncation."""
    infos: list[dict[str, Any]]
    """Those of the last action that was executed."""


class TaskEnvs:
    """N environments, each on a task of its own. Evaluators, collectors and making data all step these.

    gymnasium's vector envs cannot serve: they begin a new episode in every environment whose last has ended,
    keep each on one task for good, and take one action at a time. Here an environment waits for `begin`.
    """

    def __init__(self, family: EnvFamily, count: int) -> None:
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

    def make_env(self, parameters: Any) -> gymnasium.Env:
        """Return a new environment of the family."""
        return self.family.make_env(parameters)

    def begin(self, next_episode: NextEpisode) -> None:
        """Begin an episode in each idle environment that has a next one."""
        for index in np.flatnonzero(~self.running).tolist():
            if (episode := next_episode(index)) is None:
                continue
            task, seed = episode
            if index not in self._envs:
                self._envs[index] = self.make_env(self.family.parameters_of(task))
            elif task != self.tasks[index]:
                self._envs[index] = self.family.switch_env(self._envs[index], self.family.parameters_of(task))
            self._spaces[index] = self._envs[index].action_space
            self.observations[index] = self.family.spec.flattened(self._envs[index].reset(seed=seed)[0])
            self.tasks[index], self.running[index], self._elapsed[index] = task, True, 0

    def step(self, *chunk: np.ndarray) -> Steps:
        """Execute these actions, each [N, ...], and update `observations` and `running` in place."""
        spec, count, was_running = self.family.spec, len(self.running), self.running.copy()
        rewards, terminated = np.zeros(count), np.zeros(count, dtype=bool)
        infos: list[dict[str, Any]] = [{}] * count
        for actions in chunk:
            legal = spec.checked(actions, count)
            given = legal[..., 0].astype(int).tolist() if spec.discrete else legal
            paid = np.zeros(count)
            for index in np.flatnonzero(self.running).tolist():
                action = _within(self._spaces[index], given[index])
                observation, paid[index], terminated[index], truncated, info = self._envs[index].step(action)
                self.observations[index] = (
                    spec.flattened(observation) if spec.observation_parts or spec.cameras else observation
                )
                self.running[index], infos[index] = not (terminated[index] or truncated), dict(info)
            rewards += paid
            self._elapsed += 1
            self.running &= self._elapsed < self.family.episode_length
        return Steps(rewards, terminated, was_running & ~self.running, infos)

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
