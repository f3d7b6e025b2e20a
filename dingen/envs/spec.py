"""The shapes and bounds that a policy is built for."""

import math
from dataclasses import dataclass

import numpy as np

from dingen.envs.nested import Parts
from dingen.errors import UserError


@dataclass(frozen=True)
class Spec:
    """Taken from the environment and stored in checkpoints. Users never write it."""

    observation_shape: tuple[int, ...]
    action_low: tuple[float, ...]
    action_high: tuple[float, ...]
    episode_length: int
    """The most steps that an episode can have."""
    task_size: int = 0
    """How many numbers describe a task."""
    discrete: bool = False
    """Whether an action is one whole number, from `action_low[0]` to `action_high[0]`."""
    observation_parts: Parts = ()
    """For dict or tuple observations: what was joined into the vector, in order."""
    agents: int = 0
    """The size of a multi-agent env's team, and otherwise 0. The bounds are those of one agent's action."""
    classes: tuple[str, ...] = ()
    """For an image generator, whose `observation_shape` is that of an image: the names of any classes."""

    @property
    def feature_shape(self) -> tuple[int, ...]:
        """The shape of what one agent observes."""
        return dict(self.observation_parts)["observations"][1:] if self.agents else self.observation_shape

    @property
    def observation_size(self) -> int:
        """The length of a flattened observation."""
        return math.prod(self.observation_shape)

    @property
    def action_shape(self) -> tuple[int, ...]:
        """The shape of a raw action in stores and batches. A discrete one is a row of one number."""
        return (self.agents, len(self.action_low)) if self.agents else (len(self.action_low),)

    @property
    def action_size(self) -> int:
        """The length of an action as networks see it. A discrete one is one-hot."""
        return round(self.action_high[0] - self.action_low[0]) + 1 if self.discrete else len(self.action_low)

    def checked(self, actions: np.ndarray, count: int) -> np.ndarray:
        """Return the actions if they are those of `count` environments. Another shape might broadcast."""
        if (shape := np.shape(actions)) != (count, *self.action_shape):
            raise UserError(
                f"The policy gave actions of shape {list(shape)}, but {count} environments take "
                f"{[count, *self.action_shape]}. Return a row for each from its `decide` or its actor."
            )
        return actions
