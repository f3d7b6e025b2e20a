"""The protocol of environments in which a team of agents acts at once, for one reward."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from dingen.errors import UserError


class TeamStep(NamedTuple):
    """What the agents' actions led to."""

    observations: Sequence[np.ndarray] | np.ndarray
    """A vector for each agent, [N, O]."""
    reward: float
    """The team's."""
    terminated: bool = False
    truncated: bool = False


class MultiAgentEnv(gymnasium.Env):
    """A subclass writes `begin` and `advance`, and `legal_actions` if some are not.

    It is a gymnasium env whose observation is a dict of `observations` [N, O], `step_count`, and for
    discrete actions `action_mask` [N, A]. Its action is [N] whole numbers, or [N, A] real ones.
    """

    def __init__(self, agents: int, observation_size: int, agent_actions: Discrete | Box) -> None:
        self.agents, self.agent_actions = agents, agent_actions
        self.step_count = 0
        """Steps taken in this episode."""
        parts: dict[str, gymnasium.Space] = {
            "observations": Box(-np.inf, np.inf, (agents, observation_size)),
            "step_count": Box(0, np.inf, ()),
        }
        if isinstance(agent_actions, Discrete):
            count, start = int(agent_actions.n), int(agent_actions.start)
            self.action_space = MultiDiscrete([count] * agents, start=[start] * agents)
            parts["action_mask"] = MultiBinary((agents, count))
        else:
            low, high = (np.stack([bound] * agents) for bound in (agent_actions.low, agent_actions.high))
            self.action_space = Box(low, high)
        self.observation_space = Dict(parts)
        self._shapes = {name: space.shape for name, space in parts.items()}

    def begin(self, seed: int | None) -> Sequence[np.ndarray] | np.ndarray:
        """Start an episode, and return the observations [N, O]. `self.np_random` has been seeded."""
        raise UserError(f"The env {type(self).__name__} has no `begin` method. Write one.")

    def advance(self, actions: np.ndarray) -> TeamStep:
        """Let every agent act. `self.step_count` already counts this step."""
        raise UserError(f"The env {type(self).__name__} has no `advance` method. Write one.")

    def legal_actions(self) -> np.ndarray | None:
        """Return a mask [N, A] of the discrete actions that may be taken now, or None if all may."""
        return None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        """Start an episode."""
        super().reset(seed=seed)
        self.step_count = 0
        return self._observed(self.begin(seed), is_over=False), {}

    def step(self, action: Any) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        """Let every agent act."""
        self.step_count += 1
        observations, reward, terminated, truncated = self.advance(np.asarray(action))
        return self._observed(observations, terminated or truncated), float(reward), terminated, truncated, {}

    def _observed(self, observations: Sequence[np.ndarray] | np.ndarray, is_over: bool) -> dict[str, Any]:
        observed = {
            "observations": np.asarray(observations, np.float32),
            "step_count": np.array(self.step_count, np.float32),
        }
        if shape := self._shapes.get("action_mask"):
            legal = self.legal_actions()
            observed["action_mask"] = (
                np.ones(shape, np.int8) if legal is None else (np.asarray(legal) != 0).astype(np.int8)
            )
        for name, part in observed.items():
            if part.shape != self._shapes[name]:
                raise UserError(
                    f"{type(self).__name__} gave {name} of shape {part.shape}, and not {self._shapes[name]}. "
                    "Give one row for each agent, of the size passed to MultiAgentEnv.__init__."
                )
        if shape and not is_over and not (can_act := observed["action_mask"].any(1)).all():
            raise UserError(
                f"{type(self).__name__} leaves agent {can_act.argmin()} no legal action at step "
                f"{self.step_count}. Let an agent that cannot act have one action that does nothing."
            )
        return observed
