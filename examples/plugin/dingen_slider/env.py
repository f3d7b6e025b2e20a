"""A task family: push a slider to a mark that it cannot see."""

from typing import Any

import gymnasium
import numpy as np

import dingen

STRIDE = 0.2


class SliderEnv(gymnasium.Env):
    """The observation is the slider's position, and the reward is minus its distance from the mark."""

    def __init__(self, mark: float) -> None:
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))
        self.action_space = gymnasium.spaces.Box(-1.0, 1.0, (1,))
        self.mark = mark

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        """Start anywhere on the track."""
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.position, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Move by up to one stride."""
        self.position = (self.position + STRIDE * np.clip(action, -1, 1)).astype(np.float32)
        return self.position, -abs(float(self.position[0]) - self.mark), False, False, {}


@dingen.ENV_REGISTRY.register("slider")
class Slider(dingen.TaskFamily):
    """Eleven marks along a track, of which two are held out."""

    tasks = tuple(np.linspace(-1, 1, 11))
    test_tasks = (2, 7)
    episode_length = 15

    def make_env(self, parameters: float) -> gymnasium.Env:
        """Return the slider with this mark."""
        return SliderEnv(parameters)
