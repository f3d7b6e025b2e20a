"""Level-Based Foraging and the multi-robot warehouse, from their own packages."""

from functools import cached_property
from typing import Any, ClassVar, Literal

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete, flatdim

from dingen import ENV_REGISTRY, MultiAgentEnv, TeamStep, UserError
from dingen.tasks.control.single import SingleTask
from dingen.utils.extras import import_extra


class _GridEnv(MultiAgentEnv):
    """Adapts an env with a tuple of observations and a list of rewards, whose sum the team gets."""

    def __init__(self, env: Any, time_limit: int) -> None:
        if not isinstance(env.action_space[0], Discrete):
            raise UserError(
                f"The agents act in {env.action_space[0]}. Leave out env.options that add messages."
            )
        super().__init__(len(env.action_space), flatdim(env.observation_space[0]), env.action_space[0])
        self._env, self.time_limit = env, time_limit

    def begin(self, seed: int | None) -> np.ndarray:
        return np.reshape(self._env.reset(seed=seed)[0], (self.agents, -1))

    def advance(self, actions: np.ndarray) -> TeamStep:
        observations, rewards, is_over, *_ = self._env.step(actions.tolist())
        # Both packages report their time limit as a termination.
        truncated = bool(is_over) and self.step_count >= self.time_limit and not self.is_solved()
        return TeamStep(
            np.reshape(observations, (self.agents, -1)),
            sum(rewards),
            bool(is_over) and not truncated,
            truncated,
        )

    def is_solved(self) -> bool:
        return False

    def render(self) -> np.ndarray:
        return self._env.render("rgb_array")

    def close(self) -> None:
        self._env.close()


class _ForagingEnv(_GridEnv):
    def is_solved(self) -> bool:
        return not self._env.field.any()


class _GridTask(SingleTask):
    class Config(SingleTask.Config):
        """Settings of every grid world."""

        old_capsule_inertia: Literal[False] = False
        """Always false, since MuJoCo does not simulate it."""

    package: ClassVar[str]
    limit_option: ClassVar[str]
    adapter: ClassVar[type[_GridEnv]] = _GridEnv

    def make_env(self, parameters: Any = (), **options: Any) -> _GridEnv:
        """Return a new environment."""
        import_extra(self.package, "multiagent", f"The env '{self.config.type}'")
        try:
            entry = gymnasium.spec(self.config.id or "")
        except gymnasium.error.Error as error:
            raise UserError(f"env.id is '{self.config.id}': {error}") from error
        if not str(entry.entry_point).startswith(self.package):
            raise UserError(f"env.id is '{entry.id}', which is not of {self.package}. Change it or env.type.")
        # gymnasium.make would take the time limit for its own wrapper, and leave the env's as it is.
        arguments = entry.kwargs | self.config.options | options
        arguments[self.limit_option] = self.config.episode_length or arguments[self.limit_option]
        try:
            env = gymnasium.envs.registration.load_env_creator(str(entry.entry_point))(**arguments)
        except TypeError as error:
            raise UserError(f"env.options do not suit {entry.id}: {error}. Correct them.") from error
        return self.adapter(env, arguments[self.limit_option])

    @cached_property
    def episode_length(self) -> int:  # type: ignore[override]
        """The time limit."""
        env = self.make_env()
        env.close()
        return env.time_limit


@ENV_REGISTRY.register("lbf")
class Foraging(_GridTask):
    """Level-Based Foraging: agents load food together. The team's return is 1 if they load all of it."""

    class Config(_GridTask.Config):
        """Settings of `lbf`."""

        id: str | None = "Foraging-5x5-2p-1f-coop-v3"
        """One of the lbforaging package's names."""

    package, limit_option, adapter = "lbforaging", "max_episode_steps", _ForagingEnv


@ENV_REGISTRY.register("rware")
class Warehouse(_GridTask):
    """The multi-robot warehouse: robots bring requested shelves. The team's return counts deliveries."""

    class Config(_GridTask.Config):
        """Settings of `rware`."""

        id: str | None = "rware-tiny-2ag-v2"
        """One of the rware package's names."""

    package, limit_option = "rware", "max_steps"
