"""The ant-dir family of Prompt-DT and MetaDiffuser."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.mujoco.ant_v5 import AntEnv
from gymnasium.spaces import Box
from gymnasium.wrappers import TimeLimit

from dingen import ENV_REGISTRY, Gauge
from dizoo.actors import ShippedActorFamily

# Prompt-DT's directions in radians, by task id.
ANGLES = (
    *(1.203, 0.427, 4.945, 4.124, 4.006, 3.617, 0.245, 2.248, 5.942, 0.377),
    *(5.429, 5.512, 0.322, 4.099, 3.467, 3.754, 3.038, 1.778, 1.871, 3.528),
    *(2.488, 4.956, 2.629, 0.904, 0.948, 0.347, 4.512, 1.837, 1.249, 5.224),
    *(3.569, 0.517, 3.424, 0.999, 4.252, 0.744, 2.796, 5.579, 5.009, 0.427),
    *(6.037, 4.142, 4.516, 4.672, 5.578, 0.842, 4.882, 5.265, 5.211, 0.183),
)
_CONTROL_COST = 0.5
_ALIVE_BONUS = 1.0


class AntTaskEnv(AntEnv):
    """Ant-v5 without contact forces, paid for its speed along a unit vector."""

    def __init__(self, direction: Sequence[float], **options: Any) -> None:
        super().__init__(include_cfrc_ext_in_observation=False, contact_cost_weight=0.0, **options)
        gymnasium.utils.EzPickle.__init__(self, direction, **options)
        self.direction = direction
        self.observation_space = Box(-np.inf, np.inf, (27,), np.float32)

    def _get_obs(self) -> np.ndarray:
        return np.concatenate([self.data.qpos[2:], self.data.qvel], dtype=np.float32)

    def _get_rew(self, x_velocity: float, action: np.ndarray) -> tuple[float, dict[str, float]]:
        upkeep = _ALIVE_BONUS - _CONTROL_COST * float(np.dot(action, action))
        return upkeep, {"upkeep": upkeep}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, Any, bool, bool, dict[str, Any]]:
        """Add the speed to the reward here, since `_get_rew` is not told the velocity along y."""
        observation, upkeep, terminated, truncated, info = super().step(action)
        info["speed"] = info["x_velocity"] * self.direction[0] + info["y_velocity"] * self.direction[1]
        return observation, float(info["speed"] + upkeep), terminated, truncated, info


@ENV_REGISTRY.register("ant_dir")
class AntDir(ShippedActorFamily):
    """Walk in a direction: 50 unit vectors, of which 5 are held out."""

    tasks = tuple((math.cos(angle), math.sin(angle)) for angle in ANGLES)
    test_tasks = (6, 17, 23, 30, 41)
    in_range_tasks = tuple(task for task, angle in enumerate(ANGLES) if 1.2 <= angle <= 5.1)
    out_of_range_tasks = (1, 10, 24, 35, 44)
    episode_length = 200
    reward_keys = ("x_velocity", "y_velocity", "upkeep")
    gauge = Gauge("speed", "speed toward the goal", "m/s")
    actor_folder = Path(__file__).with_name("actors")
    actor_name = "ant_dir"

    def make_env(self, parameters: Sequence[float], **options: Any) -> gymnasium.Env:
        """Return the environment with this direction. `options`, such as `render_mode`, go to gymnasium."""
        return TimeLimit(AntTaskEnv(parameters, **options), self.episode_length)

    def switch_env(self, env: gymnasium.Env, parameters: Sequence[float]) -> gymnasium.Env:
        """Change the direction, and keep the simulator."""
        env.set_wrapper_attr("direction", parameters)
        return env

    def reward(self, info: Mapping[str, np.ndarray], parameters: np.ndarray) -> np.ndarray:
        """Return the rewards of logged steps under other directions."""
        return info["x_velocity"] * parameters[:, 0] + info["y_velocity"] * parameters[:, 1] + info["upkeep"]
