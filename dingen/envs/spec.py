"""The shapes and bounds that a policy is built for."""

import math
from dataclasses import dataclass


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

    @property
    def observation_size(self) -> int:
        """The length of a flattened observation."""
        return math.prod(self.observation_shape)

    @property
    def action_size(self) -> int:
        """The length of an action."""
        return len(self.action_low)
