"""The half-cheetah families of Prompt-DT and MetaDiffuser, laid out as their published files are."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import gymnasium
import numpy as np
from gymnasium.envs.mujoco.half_cheetah_v5 import HalfCheetahEnv
from gymnasium.spaces import Box
from gymnasium.wrappers import TimeLimit
from pydantic import Field

from dingen import ENV_REGISTRY, Gauge
from dizoo.actors import ShippedActorFamily

_CONTROL_COST = 0.05
_SPEED_COLUMN = 8
_PITCH = 2
_FLIPPED_PITCH = 1.0
# (speed, the task's parameter) -> reward before the cost of control, on numbers or arrays
SpeedReward: TypeAlias = Callable[[Any, Any], Any]


class CheetahTaskEnv(HalfCheetahEnv):
    """HalfCheetah-v5, paid by a function of its speed, with the torso's position as three more columns."""

    def __init__(
        self, speed_reward: SpeedReward, goal: float, flip_cost: float = 0.0, **options: Any
    ) -> None:
        super().__init__(ctrl_cost_weight=_CONTROL_COST, **options)
        gymnasium.utils.EzPickle.__init__(self, speed_reward, goal, flip_cost, **options)
        self.goal = goal
        self._flip_cost = flip_cost
        self._speed_reward = speed_reward
        self._torso_position = self.data.body("torso").xpos
        self.observation_space = Box(-np.inf, np.inf, (20,), np.float32)

    def _get_obs(self) -> np.ndarray:
        return np.concatenate([self.data.qpos[1:], self.data.qvel, self._torso_position], dtype=np.float32)

    def _get_rew(self, x_velocity: float, action: np.ndarray) -> tuple[float, dict[str, float]]:
        cost = _CONTROL_COST * float(np.dot(action, action))
        if abs(self.data.qpos[_PITCH]) > _FLIPPED_PITCH:
            cost += self._flip_cost
        return float(self._speed_reward(x_velocity, self.goal)) - cost, {"cost": cost}


class CheetahFamily(ShippedActorFamily):
    """Half-cheetah tasks that differ in how speed is paid."""

    class Config(ShippedActorFamily.Config):
        """Settings of both cheetah families."""

        flip_cost: float = Field(0.0, ge=0)
        """A cost for each step with the torso pitched beyond 1 radian. The published tasks have none. It
        is for training a behaviour policy, which may otherwise learn to shuffle along on its back."""

    config: Config
    episode_length = 200
    reward_keys = ("x_velocity", "cost")
    actor_folder = Path(__file__).with_name("actors")

    @staticmethod
    def speed_reward(speed: Any, goal: Any) -> Any:
        """Return the reward before the cost of control."""
        raise NotImplementedError

    def make_env(self, parameters: float, **options: Any) -> gymnasium.Env:
        """Return the environment with this goal. `options`, such as `render_mode`, go to gymnasium."""
        env = CheetahTaskEnv(self.speed_reward, parameters, self.config.flip_cost, **options)
        return TimeLimit(env, self.episode_length)

    def switch_env(self, env: gymnasium.Env, parameters: float) -> gymnasium.Env:
        """Change the goal, and keep the simulator."""
        env.set_wrapper_attr("goal", parameters)
        return env

    def reward(self, info: Mapping[str, np.ndarray], parameters: np.ndarray) -> np.ndarray:
        """Return the rewards of logged steps under other goals."""
        return self.speed_reward(info["x_velocity"], parameters[:, 0]) - info["cost"]


@ENV_REGISTRY.register("cheetah_vel")
class CheetahVel(CheetahFamily):
    """Run at a target speed: 40 goals from 0.075 to 3 m/s, of which 5 are held out."""

    tasks = tuple(0.075 * (task + 1) for task in range(40))
    test_tasks = (2, 7, 15, 23, 26)
    in_range_tasks = range(6, 30)
    out_of_range_tasks = (1, 3, 32, 35, 39)
    gauge = Gauge("x_velocity", "speed", "m/s", target=float, column=_SPEED_COLUMN)
    actor_name = "cheetah_vel"

    @staticmethod
    def speed_reward(speed: Any, goal: Any) -> Any:
        """Return minus the distance from the target speed."""
        return -abs(speed - goal)


@ENV_REGISTRY.register("cheetah_dir")
class CheetahDir(CheetahFamily):
    """Run forwards (task 0) or backwards (task 1). Both tasks serve for training and for testing."""

    tasks = (1.0, -1.0)
    task_names = ("forward", "backward")
    test_tasks = (0, 1)
    tests_on_training_tasks = True
    gauge = Gauge("x_velocity", "speed", "m/s", column=_SPEED_COLUMN)
    actor_name = "cheetah_dir"

    @staticmethod
    def speed_reward(speed: Any, goal: Any) -> Any:
        """Return the speed in the task's direction."""
        return goal * speed
