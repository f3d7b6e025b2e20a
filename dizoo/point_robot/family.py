"""The point-robot family of MetaDiffuser."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.wrappers import TimeLimit

from dingen import ENV_REGISTRY, Gauge, TaskFamily
from dingen.envs.family import Behaviour, Quality
from dizoo.point_robot.drawing import draw_plane

_LONGEST_STEP = 0.1
_PATHS_DRAWN = 5
# The share of the gap that each behaviour policy tries to close in a step, and the σ of its noise.
_SKILL = {"expert": (1.0, 0.01), "medium": (0.07, 0.06)}


class PointRobotEnv(gymnasium.Env):
    """A point in the plane starts at the origin, and is charged its distance from a goal."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, goal: Sequence[float]) -> None:
        self.observation_space = Box(-np.inf, np.inf, (2,), np.float32)
        self.action_space = Box(-_LONGEST_STEP, _LONGEST_STEP, (2,), np.float32)
        self.goal = np.asarray(goal)
        self._position = np.zeros(2)
        self._paths: deque[list[np.ndarray]] = deque([[]], _PATHS_DRAWN)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Go back to the origin."""
        super().reset(seed=seed)
        self._position = np.zeros(2)
        self._paths.append([self._position])
        return self._position.astype(np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Move by the clipped action."""
        self._position = self._position + np.clip(action, -_LONGEST_STEP, _LONGEST_STEP)
        self._paths[-1].append(self._position)
        distance = float(np.hypot(*(self._position - self.goal)))
        info = {"x": self._position[0], "y": self._position[1], "distance": distance}
        return self._position.astype(np.float32), -distance, False, False, info

    def render(self) -> Any:
        """Draw the goal, the robot's path, and more faintly those of its last few episodes."""
        return draw_plane(self.goal, self._position, self._paths)


@ENV_REGISTRY.register("point_robot")
class PointRobot(TaskFamily):
    """Reach a point in the plane: 50 goals in the square from -1 to 1, of which 5 are held out."""

    tasks = tuple(map(tuple, np.random.RandomState(0).uniform(-1, 1, (50, 2)).tolist()))
    test_tasks = (45, 46, 47, 48, 49)
    episode_length = 20
    reward_keys = ("x", "y")
    gauge = Gauge("distance", "distance to the goal", "m")

    def make_env(self, parameters: Sequence[float]) -> gymnasium.Env:
        """Return the environment with this goal."""
        return TimeLimit(PointRobotEnv(parameters), self.episode_length)

    def reward(self, info: Mapping[str, np.ndarray], parameters: np.ndarray) -> np.ndarray:
        """Return the rewards of logged steps under other goals."""
        return -np.hypot(info["x"] - parameters[:, 0], info["y"] - parameters[:, 1])

    def behaviour(self, quality: Quality) -> Behaviour:
        """Return a noisy controller that closes the gap on each axis."""
        if quality == "random":
            return super().behaviour(quality)
        share, noise = _SKILL[quality]

        def act(positions: np.ndarray, goals: np.ndarray, rng: np.random.Generator) -> np.ndarray:
            return share * (goals - positions) + rng.normal(0, noise, goals.shape)

        return act

    def data_version(self, quality: Quality) -> str:
        """Name the controller's settings."""
        return str(_SKILL.get(quality))

    def best_return(self, task: int) -> float:
        """Return what no policy can beat: each axis closes its gap at full speed, and then stays."""
        reach = _LONGEST_STEP * np.arange(1, self.episode_length + 1)[:, None]
        gaps = np.maximum(np.abs(self.parameters[task]) - reach, 0)
        return -float(np.hypot(*gaps.T).sum())
