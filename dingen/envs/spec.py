"""The shapes and bounds that a policy is built for."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self, TypeAlias

import numpy as np

from dingen.envs.cameras import Layout
from dingen.envs.nested import Parts, flat_observation
from dingen.errors import TrainingError, UserError

# For each discrete column of a flat observation: its index, its least value and its number of values.
Categories: TypeAlias = tuple[tuple[int, int, int], ...]

# A layout works out its columns once, and a spec is asked for it at every step.
_shared_layout = cache(Layout)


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
    """Whether an action is a choice: a whole number within the bounds, or in logs one for each entry."""
    observation_parts: Parts = ()
    """For dict or tuple observations: what was joined into the vector, in order."""
    agents: int = 0
    """The size of a multi-agent env's team, and otherwise 0. The bounds are those of one agent's action."""
    classes: tuple[str, ...] = ()
    """Empty for control. An image generator's `ImageSpec` has the names of its classes here."""
    whole_actions: bool = False
    """Whether continuous actions are rounded to whole numbers."""
    categories: Categories = ()
    """The columns of the observation that hold a discrete value. Networks see each as one-hot."""
    cameras: tuple[str, ...] = ()
    """The parts that are encoded as images. The name is empty if the whole observation is one."""
    image_features: int = 0
    """How many features networks see of each camera."""

    @property
    def layout(self) -> Layout:
        """Where each part lies in a flat observation."""
        return _shared_layout(self.observation_parts or (("", self.observation_shape),), self.cameras)

    @property
    def feature_shape(self) -> tuple[int, ...]:
        """The shape of what one agent observes, apart from images."""
        if self.cameras:
            return self.layout.vector_columns.shape
        return dict(self.observation_parts)["observations"][1:] if self.agents else self.observation_shape

    @property
    def observation_size(self) -> int:
        """The length of a flattened observation as networks see it, with any one-hot columns and then any
        cameras' features at its end."""
        plain = math.prod(self.feature_shape if self.cameras else self.observation_shape)
        return plain + sum(count for _, _, count in self.categories) + len(self.cameras) * self.image_features

    @property
    def action_shape(self) -> tuple[int, ...]:
        """The shape of a raw action in stores and batches. A discrete one is a row of one number."""
        return (self.agents, len(self.action_low)) if self.agents else (len(self.action_low),)

    @property
    def action_size(self) -> int:
        """The length of an action as networks see it. A discrete one is one-hot."""
        if not self.discrete:
            return len(self.action_low)
        return math.prod(
            round(high - low) + 1 for low, high in zip(self.action_low, self.action_high, strict=True)
        )

    def without_images(self) -> Self:
        """Return the spec of the other parts alone."""
        kept = self.layout.vector_columns.tolist()
        return replace(
            self,
            observation_shape=self.feature_shape,
            observation_parts=self.layout.vector_parts,
            categories=tuple((kept.index(column), *values) for column, *values in self.categories),  # type: ignore[misc]
            cameras=(),
        )

    def flattened(self, observation: Any) -> np.ndarray:
        """Return one of an env's observations as stores and policies have it."""
        return flat_observation(self.layout.with_images_fitted(observation) if self.cameras else observation)

    def checked(self, actions: np.ndarray, count: int) -> np.ndarray:
        """Return a copy of `count` environments' actions, made legal. Another shape might broadcast."""
        if (shape := np.shape(actions)) != (count, *self.action_shape):
            raise UserError(
                f"The policy gave actions of shape {list(shape)}, but {count} environments take "
                f"{[count, *self.action_shape]}. Return a row for each from its `decide` or its actor."
            )
        if np.isnan(actions).any():
            raise TrainingError(
                "The policy gave an action that is NaN. Check the observations and rewards for NaN, or lower "
                "policy.learn.learning_rate."
            )
        whole = np.round(actions) if self.discrete or self.whole_actions else actions
        return np.clip(whole, self.action_low, self.action_high).astype(np.float32)
