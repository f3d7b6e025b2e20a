"""The `pettingzoo` env: any PettingZoo parallel environment, with its agents as one team."""

import sys
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from pydantic import Field

from dingen.envs.multi_agent import MultiAgentEnv, TeamStep
from dingen.errors import UserError
from dingen.registry import ENV_REGISTRY
from dingen.tasks.control.family import TaskFamily
from dingen.utils.extras import import_extra

_MASK = "action_mask"


class ParallelEnvAdapter(MultiAgentEnv):
    """The team's reward is the sum of the agents'. The episode lasts until all have left it.

    Agents may differ. Shorter observations are padded with zeros, discrete actions that an agent lacks
    are masked, and continuous ones run from -1 to 1 over each agent's own bounds. An agent that is
    not in play observes zeros, and its action is dropped.
    """

    def __init__(self, env: Any) -> None:
        self._env, self._names = env, list(env.possible_agents)
        self._observed_spaces = {name: _without_mask(env.observation_space(name)) for name in self._names}
        self._action_spaces = {name: env.action_space(name) for name in self._names}
        self._size = max(map(gymnasium.spaces.flatdim, self._observed_spaces.values()))
        super().__init__(len(self._names), self._size, _common_actions(list(self._action_spaces.values())))
        self._masks: dict[Any, Any] = {}

    def begin(self, seed: int | None) -> np.ndarray:
        """Reset the environment."""
        return self._rows(*self._env.reset(seed=seed))

    def advance(self, actions: np.ndarray) -> TeamStep:
        """Step the agents that are in play."""
        by_name = dict(zip(self._names, actions, strict=True))
        given = {name: _own_action(self._action_spaces[name], by_name[name]) for name in self._env.agents}
        observations, rewards, terminations, truncations, infos = self._env.step(given)
        is_over = not self._env.agents
        truncated = is_over and any(truncations[name] and not terminations[name] for name in truncations)
        return TeamStep(
            self._rows(observations, infos), sum(rewards.values()), is_over and not truncated, truncated
        )

    def legal_actions(self) -> np.ndarray:
        """Return the masks that came with the observations or the infos."""
        assert isinstance(self.agent_actions, Discrete)
        legal, playing = np.zeros((self.agents, self.agent_actions.n), dtype=bool), set(self._env.agents)
        for row, name in zip(legal, self._names, strict=True):
            if name in playing:
                row[: self._action_spaces[name].n] = self._masks.get(name, True)
            else:
                row[0] = True
        return legal

    def _rows(self, observations: Mapping[Any, Any], infos: Mapping[Any, Any]) -> np.ndarray:
        rows, self._masks = np.zeros((self.agents, self._size), np.float32), {}
        for row, name in zip(rows, self._names, strict=True):
            if name in observations:
                vector = np.asarray(gymnasium.spaces.flatten(self._observed_spaces[name], observations[name]))
                row[: len(vector)] = vector
                for holder in (infos.get(name), observations[name]):
                    if isinstance(holder, Mapping) and _MASK in holder:
                        self._masks[name] = holder[_MASK]
        return rows

    def render(self) -> Any:
        """Return the environment's own picture. PettingZoo's environments look at their mode only here."""
        self._env.unwrapped.render_mode = self.render_mode
        return self._env.render()

    def close(self) -> None:
        """Close the environment."""
        self._env.close()


def _without_mask(space: gymnasium.Space) -> gymnasium.Space:
    return (
        Dict({key: inner for key, inner in space.items() if key != _MASK})
        if isinstance(space, Dict)
        else space
    )


def _common_actions(spaces: list[Any]) -> Discrete | Box:
    if all(isinstance(space, Discrete) for space in spaces):
        return Discrete(max(space.n for space in spaces))
    if all(isinstance(space, Box) and space.is_bounded() for space in spaces):
        return Box(-1.0, 1.0, (max(space.low.size for space in spaces),))
    raise UserError(
        f"The agents act in {', '.join(dict.fromkeys(map(str, spaces)))}. Wrap the env so that all have a "
        "Discrete, or all a bounded Box."
    )


def _own_action(space: Discrete | Box, action: np.ndarray) -> Any:
    if isinstance(space, Discrete):
        return int(space.start + action)
    shares = (action[: space.low.size].reshape(space.shape) + 1) / 2
    return np.clip(space.low + shares * (space.high - space.low), space.low, space.high).astype(space.dtype)


@ENV_REGISTRY.register("pettingzoo")
class PettingZooTask(TaskFamily):
    """Any PettingZoo parallel environment. Its agents are one team, paid the sum of their rewards."""

    class Config(TaskFamily.Config):
        """Settings of `pettingzoo`."""

        id: str | None = None
        """A name in PettingZoo's registry, such as mpe/simple_spread-v4, or a module that has `parallel_env`
        and is listed in import_names."""
        options: dict[str, Any] = Field(default_factory=dict)
        """The environment's arguments."""
        episode_length: int | None = Field(None, ge=1)
        """The time limit. By default, the environment's max_cycles."""

    config: Config
    tasks = ((),)
    test_tasks = (0,)
    tests_on_training_tasks = True
    default_evaluator = "episodes"

    def make_parallel_env(self) -> Any:
        """Return a new parallel environment. Override this for one that has no id."""
        name, options = self.config.id, self.config.options
        pettingzoo = import_extra("pettingzoo", "multiagent", "The env 'pettingzoo'")
        if name is None:
            raise UserError("env.id is missing. Set it to a PettingZoo id such as mpe/simple_spread-v4.")
        if name.startswith("mpe/"):
            import_extra("mpe2", "multiagent", f"The env {name}")
        try:
            # A module is only looked up, so that a stored config imports nothing.
            if hasattr(sys.modules.get(name), "parallel_env"):
                return sys.modules[name].parallel_env(**options)
            return pettingzoo.make("parallel", name, **options)
        except pettingzoo.env_registry.exceptions.PettingZooRegistryError as error:
            raise UserError(
                f"env.id is '{name}': {str(error).rstrip('.')}. If a module registers it or has its "
                "`parallel_env`, list that in env.import_names."
            ) from error
        except TypeError as error:
            raise UserError(f"env.options do not suit {name}: {error}. Correct them.") from error

    def make_env(self, parameters: Any = ()) -> gymnasium.Env:
        """Return a new environment."""
        return ParallelEnvAdapter(self.make_parallel_env())

    @cached_property
    def episode_length(self) -> int:  # type: ignore[override]
        """The time limit."""
        if self.config.episode_length:
            return self.config.episode_length
        env = self.make_parallel_env()
        limit = getattr(env.unwrapped, "max_cycles", None)
        env.close()
        if not limit:
            raise UserError(
                f"{self.config.id or type(env).__name__} has no max_cycles. Set env.episode_length."
            )
        return int(limit)
