"""The beacon envs. A picture shows all that the state does, so the two can be set side by side."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from dingen import ENV_REGISTRY, Gauge, TaskFamily
from dingen.envs.family import Behaviour, Quality

_LONGEST_STEP, _REWARDED_DISTANCE = 0.1, 0.5
_BEACON_RANGE, _OFFSET_RANGE = 0.5, 0.4
_SIDE, _HALF_WIDTH, _DISC_RADIUS = 32, 1.2, 2.0
_PIXEL = 2 * _HALF_WIDTH / _SIDE
_CENTRES = _PIXEL * (np.arange(_SIDE) + 0.5) - _HALF_WIDTH
# The share of the gap that each behaviour policy tries to close in a step, and the σ of its noise.
_SKILL = {"expert": (1.0, 0.02), "medium": (0.1, 0.08)}


def picture(state: np.ndarray) -> np.ndarray:
    """Draw the robot as a red disc and the beacon as a green one. Their soft edges show parts of a pixel."""
    xs, ys = state.reshape(2, 2).T
    distances = np.hypot(_CENTRES[:, None, None] - ys, _CENTRES[None, :, None] - xs) / _PIXEL
    image = np.zeros((_SIDE, _SIDE, 3), np.uint8)
    image[..., :2] = (255 * (_DISC_RADIUS + 0.5 - distances).clip(0, 1)).round()
    return image


def states_in(pictures: np.ndarray) -> np.ndarray:
    """Undo `picture` for [N, 32, 32, 3], by the centre of each disc."""
    discs = pictures[..., :2] / pictures[..., :2].sum((1, 2), keepdims=True)
    xs, ys = np.einsum("nyxd,x->nd", discs, _CENTRES), np.einsum("nyxd,y->nd", discs, _CENTRES)
    return np.stack([xs, ys], -1).reshape(len(pictures), 4)


def _reward(distance: Any) -> np.ndarray:
    return np.maximum(1 - distance / _REWARDED_DISTANCE, 0.0)


class BeaconEnv(gymnasium.Env):
    """A robot and a beacon start anywhere. The robot is paid for staying at an offset from the beacon."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, offset: Sequence[float], pixels: bool) -> None:
        self.observation_space = Box(0, 255, (_SIDE, _SIDE, 3), np.uint8) if pixels else Box(-1, 1, (4,))
        self.action_space = Box(-_LONGEST_STEP, _LONGEST_STEP, (2,), np.float32)
        self._offset, self._pixels = np.asarray(offset), pixels
        self._state = np.zeros(4)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Place both."""
        super().reset(seed=seed)
        self._state = self.np_random.uniform(-1, 1, 4) * [1, 1, _BEACON_RANGE, _BEACON_RANGE]
        return self._observation(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Move. A step earns 1 at the goal, and less with distance, down to nothing at 0.5."""
        self._state[:2] = np.clip(self._state[:2] + np.clip(action, -_LONGEST_STEP, _LONGEST_STEP), -1, 1)
        distance = float(np.hypot(*(self._state[2:] + self._offset - self._state[:2])))
        x, y = self._state[:2] - self._state[2:]
        return (
            self._observation(),
            float(_reward(distance)),
            False,
            False,
            {"distance": distance, "x": x, "y": y},
        )

    def render(self) -> Any:
        """Return the picture."""
        return picture(self._state)

    def _observation(self) -> np.ndarray:
        return picture(self._state) if self._pixels else self._state.astype(np.float32)


@ENV_REGISTRY.register("beacon_offset")
class BeaconOffset(TaskFamily):
    """Stop at an unseen offset from a beacon: 50 offsets, of which 5 are held out."""

    class Config(TaskFamily.Config):
        """Settings of the beacon envs."""

        pixels: bool = False
        """Whether the observation is a picture of 32x32 pixels, in place of the two positions."""

    config: Config
    tasks = tuple(
        map(tuple, np.random.RandomState(0).uniform(-_OFFSET_RANGE, _OFFSET_RANGE, (50, 2)).tolist())
    )
    test_tasks: Sequence[int] = (45, 46, 47, 48, 49)
    episode_length = 20
    reward_keys = ("x", "y")
    gauge = Gauge("distance", "distance to the goal", "m")

    def make_env(self, parameters: Sequence[float]) -> gymnasium.Env:
        """Return the environment with this offset."""
        return BeaconEnv(parameters, self.config.pixels)

    def reward(self, info: Mapping[str, np.ndarray], parameters: np.ndarray) -> np.ndarray:
        """Return the rewards of logged steps under other offsets."""
        return _reward(np.hypot(info["x"] - parameters[:, 0], info["y"] - parameters[:, 1]))

    def behaviour(self, quality: Quality) -> Behaviour:
        """Return a noisy controller that closes the gap on each axis."""
        if quality == "random":
            return super().behaviour(quality)
        share, noise = _SKILL[quality]

        def act(observations: np.ndarray, offsets: np.ndarray, rng: np.random.Generator) -> np.ndarray:
            states = states_in(observations) if self.config.pixels else observations
            return share * (states[:, 2:] + offsets - states[:, :2]) + rng.normal(0, noise, offsets.shape)

        return act

    def data_version(self, quality: Quality) -> str:
        """Name the controller's settings."""
        return str(_SKILL.get(quality))


@ENV_REGISTRY.register("beacon")
class Beacon(BeaconOffset):
    """Go to a beacon. It is one task, scored on fresh episodes."""

    tasks = ((0.0, 0.0),)
    test_tasks = (0,)
    tests_on_training_tasks = True
    default_evaluator = "episodes"
