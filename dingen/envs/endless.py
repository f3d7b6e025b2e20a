"""Environments that take chunks of actions, and begin a new episode as soon as one ends."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from dingen.envs.family import EnvFamily
from dingen.envs.vector import TaskEnvs
from dingen.utils.seeds import derive_seed


class Outcome(NamedTuple):
    """What one chunk of actions gave in each of N environments. The first three are as in `Steps`."""

    rewards: np.ndarray
    terminated: np.ndarray
    ended: np.ndarray
    successors: np.ndarray
    """The observations that truly followed, before any reset."""
    observations: np.ndarray
    """What to act on next, which is a new episode's first observation where one has ended."""


class Endless(Protocol):
    """N such environments, in this process or in others."""

    def start(self) -> np.ndarray:
        """Begin the first episodes, and return their observations."""

    def step(self, chunks: np.ndarray) -> Outcome:
        """Execute the actions [N, E, ...] in turn."""

    def close(self) -> None:
        """Close every environment."""


class EndlessEnvs:
    """One environment for each of `seeds`, which decides the task and the start of each of its episodes.

    A reset happens within the step that ends an episode. So no step is spent on it, as it is with
    gymnasium's next-step autoreset, and no transition leads from one episode into another.
    """

    def __init__(self, family: EnvFamily, tasks: Sequence[int], seeds: Sequence[int]) -> None:
        self._envs = TaskEnvs(family, len(seeds))
        self._tasks, self._seeds = tasks, seeds
        self._episodes = [0] * len(seeds)

    def start(self) -> np.ndarray:
        """Begin an episode wherever none is running, and return every observation."""
        self._envs.begin(self._next_episode)
        return self._envs.observations.copy()

    def _next_episode(self, index: int) -> tuple[int, int]:
        seed = derive_seed(self._seeds[index], self._episodes[index])
        self._episodes[index] += 1
        return self._tasks[derive_seed(seed, "task") % len(self._tasks)], seed

    def step(self, chunks: np.ndarray) -> Outcome:
        """Execute the actions [N, E, ...] in turn."""
        rewards, terminated, ended, _ = self._envs.step(*chunks.swapaxes(0, 1))
        return Outcome(rewards, terminated, ended, self._envs.observations.copy(), self.start())

    def close(self) -> None:
        """Close every environment."""
        self._envs.close()
