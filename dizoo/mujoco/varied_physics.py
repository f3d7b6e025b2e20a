"""The hopper-param and walker-param families: one reward, and a body that differs by task."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, SupportsFloat

import gymnasium
import mujoco
import numpy as np
from gymnasium.envs.mujoco.hopper_v5 import HopperEnv
from gymnasium.envs.mujoco.walker2d_v5 import Walker2dEnv
from gymnasium.spaces import Box
from gymnasium.wrappers import TimeLimit

from dingen import ENV_REGISTRY, Gauge
from dizoo.actors import ShippedActorFamily

# Each array of the model, the first of its rows that varies, and the base of the multiplier.
# Body 0 is the world, and the first three joints are the undamped root.
_VARIED = (
    ("body_mass", 1, 1.5),
    ("body_inertia", 1, 1.5),
    ("dof_damping", 3, 1.3),
    ("geom_friction", 0, 1.5),
)
_LARGEST_EXPONENT = 3.0
_TASKS = 50
_CONTROL_COST = 0.001
_ALIVE_BONUS = 1.0


class VariedPhysics(gymnasium.Wrapper):
    """Scales a planar robot's masses, inertias, damping and friction, and pays it for running forwards."""

    def __init__(self, env: HopperEnv | Walker2dEnv, exponents: Sequence[float]) -> None:
        super().__init__(env)
        self._model = env.model
        self._nominal = {name: getattr(env.model, name).copy() for name, _, _ in _VARIED}
        self.observation_space = Box(-np.inf, np.inf, env.observation_space.shape, np.float32)
        self.set_physics(exponents)

    def set_physics(self, exponents: Sequence[float]) -> None:
        """Multiply each nominal row by its base to the power of its exponent."""
        left = np.asarray(exponents)
        for name, first, base in _VARIED:
            rows = self._nominal[name][first:]
            powers, left = np.split(left, [len(rows)])
            getattr(self._model, name)[first:] = (rows.T * base**powers).T
        # MuJoCo derives constants from the masses, and works on scratch data to do so.
        mujoco.mj_setConst(self._model, mujoco.MjData(self._model))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Begin an episode."""
        observation, info = self.env.reset(seed=seed, options=options)
        return observation.astype(np.float32), info

    def step(self, action: np.ndarray) -> tuple[np.ndarray, SupportsFloat, bool, bool, dict[str, Any]]:
        """Pay the bonus on every step, the last included, as the papers' versions do."""
        observation, _, terminated, truncated, info = self.env.step(action)
        reward = info["x_velocity"] + _ALIVE_BONUS - _CONTROL_COST * np.dot(action, action)
        return observation.astype(np.float32), float(reward), bool(terminated), truncated, info


def _draw_exponents(bodies: int, seed: int) -> tuple[tuple[float, ...], ...]:
    """Draw one for each mass, each inertia, each joint between bodies, and each geom with the floor's."""
    size = 2 * bodies + (bodies - 1) + (bodies + 1)
    # Unlike NumPy's newer generators, RandomState promises the same numbers in every version.
    exponents = np.random.RandomState(seed).uniform(-_LARGEST_EXPONENT, _LARGEST_EXPONENT, (_TASKS, size))
    return tuple(map(tuple, exponents.tolist()))


class VariedPhysicsFamily(ShippedActorFamily):
    """Tasks that differ in the robot's body. A task's parameters are the exponents of its multipliers."""

    robot: ClassVar[type[HopperEnv | Walker2dEnv]]
    test_tasks = (45, 46, 47, 48, 49)
    episode_length = 200
    actor_folder = Path(__file__).with_name("actors")

    def make_env(self, parameters: Sequence[float], **options: Any) -> gymnasium.Env:
        """Return the environment with this body. `options`, such as `render_mode`, go to gymnasium."""
        return TimeLimit(VariedPhysics(self.robot(**options), parameters), self.episode_length)

    def switch_env(self, env: gymnasium.Env, parameters: Sequence[float]) -> gymnasium.Env:
        """Change the body, and keep the simulator."""
        env.get_wrapper_attr("set_physics")(parameters)
        return env


@ENV_REGISTRY.register("hopper_param")
class HopperParam(VariedPhysicsFamily):
    """Hop forwards with one of 50 bodies, of which 5 are held out."""

    robot = HopperEnv
    tasks = _draw_exponents(bodies=4, seed=0)
    gauge = Gauge("x_velocity", "speed", "m/s", column=5)
    actor_name = "hopper_param"


@ENV_REGISTRY.register("walker_param")
class WalkerParam(VariedPhysicsFamily):
    """Walk forwards with one of 50 bodies, of which 5 are held out."""

    robot = Walker2dEnv
    tasks = _draw_exponents(bodies=7, seed=0)
    gauge = Gauge("x_velocity", "speed", "m/s", column=8)
    actor_name = "walker_param"
