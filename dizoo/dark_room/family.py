"""Dark Room, as in Algorithm Distillation (Laskin et al., 2023)."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import TimeLimit

from dingen import ENV_REGISTRY, TaskFamily
from dingen.envs.family import Behaviour, Quality

_SIZE = 9
_START = (_SIZE // 2, _SIZE // 2)
# Stay, right, left, up and down.
_MOVES = np.array([(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)])
# The share of each behaviour policy's actions that are random.
_NOISE = {"expert": 0.0, "medium": 0.5}
_CELL_PIXELS = 16
_FLOOR, _GOAL, _AGENT = (30, 30, 40), (60, 170, 90), (240, 200, 60)
_GOALS = [cell for cell in product(range(_SIZE), repeat=2) if cell != _START]


class DarkRoomEnv(gymnasium.Env):
    """An agent starts in the centre and sees only its cell. A step that ends on the goal earns 1."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}  # noqa: RUF012

    def __init__(self, goal: Sequence[int]) -> None:
        self.observation_space = Box(0, _SIZE - 1, (2,), np.float32)
        self.action_space = Discrete(len(_MOVES))
        self.render_mode = "rgb_array"
        self.goal = np.asarray(goal, dtype=int)
        self._cell = np.array(_START)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Go back to the centre."""
        super().reset(seed=seed)
        self._cell = np.array(_START)
        return self._cell.astype(np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Move by one cell, unless a wall is in the way."""
        self._cell = np.clip(self._cell + _MOVES[action], 0, _SIZE - 1)
        is_found = bool((self._cell == self.goal).all())
        info = {"x": self._cell[0], "y": self._cell[1], "found": is_found}
        return self._cell.astype(np.float32), float(is_found), False, False, info

    def render(self) -> Any:
        """Return a picture of the room, in which the goal is green and the agent yellow."""
        cells = np.full((_SIZE, _SIZE, _CELL_PIXELS, _CELL_PIXELS, 3), _FLOOR, np.uint8)
        cells[*self.goal] = _GOAL
        cells[*self._cell, 4:-4, 4:-4] = _AGENT
        cells[:, :, 0] = cells[:, :, :, 0] = 0
        return cells.transpose(1, 3, 0, 2, 4).reshape(_SIZE * _CELL_PIXELS, -1, 3)[::-1].copy()


@ENV_REGISTRY.register("dark_room")
class DarkRoom(TaskFamily):
    """Find a hidden cell of a 9 by 9 room, and stay on it: 80 goals, of which 16 are held out."""

    tasks = tuple(_GOALS[index] for index in np.random.RandomState(0).permutation(len(_GOALS)))
    test_tasks = tuple(range(64, 80))
    episode_length = 20
    reward_keys = ("x", "y")
    success_key = "found"
    run_defaults: ClassVar = {"evaluator.episodes": 20}

    def make_env(self, parameters: Sequence[int]) -> gymnasium.Env:
        """Return the room with this goal."""
        return TimeLimit(DarkRoomEnv(parameters), self.episode_length)

    def reward(self, info: Mapping[str, np.ndarray], parameters: np.ndarray) -> np.ndarray:
        """Return the rewards of logged steps under other goals."""
        return ((info["x"] == parameters[:, 0]) & (info["y"] == parameters[:, 1])).astype(float)

    def behaviour(self, quality: Quality) -> Behaviour:
        """Return a policy that takes any shortest path, but for a share of random actions."""
        if quality == "random":
            return super().behaviour(quality)

        def act(cells: np.ndarray, goals: np.ndarray, rng: np.random.Generator) -> np.ndarray:
            distances = np.abs((goals - cells)[:, None] - _MOVES).sum(2)
            distances[rng.random(len(cells)) < _NOISE[quality]] = 0
            return (distances + rng.random(distances.shape)).argmin(1)[:, None]

        return act

    def data_version(self, quality: Quality) -> str:
        """Name the policy's noise."""
        return str(_NOISE.get(quality))

    def best_return(self, task: int) -> float:
        """Return what a shortest path earns. The step that arrives is paid too."""
        return float(self.episode_length + 1 - np.abs(self.parameters[task] - _START).sum())
