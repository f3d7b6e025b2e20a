"""Meta-World's ML1 families. This module imports without the package, so that configs can be checked."""

import importlib
import pickle
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from types import ModuleType
from typing import Any, ClassVar, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from dingen import ENV_REGISTRY, Gauge, TaskFamily, UserError
from dingen.envs.family import Behaviour, Quality

# The object's starting position, then the goal.
_LOWEST = (-0.1, 0.6, 0.02, -0.1, 0.8, 0.05)
_HIGHEST = (0.1, 0.7, 0.02, 0.1, 0.9, 0.3)
_LEAST_DISTANCE = 0.15
_GOAL = slice(-3, None)
_CAMERA = {"lookat": np.array([0.0, 0.7, 0.15]), "distance": 1.1, "azimuth": 205.0, "elevation": -20.0}


def _draw_tasks(count: int) -> tuple[tuple[float, ...], ...]:
    """Return the first of `ML1(name, seed=1).train_tasks`, which the package takes seconds to draw."""
    rng = np.random.RandomState(1)
    drawn: list[tuple[float, ...]] = []
    while len(drawn) < 2 * count:
        task = rng.uniform(_LOWEST, _HIGHEST)
        if np.linalg.norm(task[:2] - task[3:5]) >= _LEAST_DISTANCE:
            drawn.append(tuple(task.tolist()))
    # Each of its resets draws twice, and keeps the second.
    return tuple(drawn[1::2])


def _metaworld(module: str) -> ModuleType:
    try:
        return importlib.import_module(f"metaworld.{module}")
    except ImportError as error:
        raise UserError(
            f"The ML1 families need Meta-World ({error}). Run: pip install 'dingen[metaworld]'"
        ) from error


class ML1Env(gymnasium.Wrapper):
    """A Meta-World environment on one task, with the goal hidden."""

    def __init__(self, name: str, task: Sequence[float], **options: Any) -> None:
        super().__init__(_metaworld("env_dict").ALL_V3_ENVIRONMENTS[name](**options))
        self._name = name
        if options.get("render_mode"):
            # From the default camera, the arm hides the goal.
            self.env.get_wrapper_attr("mujoco_renderer").default_cam_config = _CAMERA
        self.observation_space = Box(-np.inf, np.inf, self.env.observation_space.shape, np.float32)
        self.place(task)

    def place(self, task: Sequence[float]) -> None:
        """Set where the object starts and where the goal is, from the next episode on."""
        settings = {"rand_vec": np.array(task), "env_cls": type(self.env), "partially_observable": True}
        self.env.get_wrapper_attr("set_task")(_metaworld("types").Task(self._name, pickle.dumps(settings)))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Begin an episode. Every one of a task begins alike."""
        # Meta-World's own reset drops the seed.
        gymnasium.Env.reset(self.env, seed=seed)
        observation, info = self.env.reset()
        return observation.astype(np.float32), info

    def step(self, action: np.ndarray) -> tuple[np.ndarray, SupportsFloat, bool, bool, dict[str, Any]]:
        """Move the hand and the gripper."""
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation.astype(np.float32), float(reward), terminated, truncated, info


class ML1Family(TaskFamily):
    """Tasks that differ in where the object starts and where the goal is."""

    env_name: ClassVar[str]
    skill: ClassVar[dict[str, tuple[float, float]]]
    """For each quality, the share of the script's motion that is made, and the noise added to its action."""
    episode_length = 500
    gauge = Gauge("obj_to_target", "distance to the goal", "m")
    is_self_contained = True
    success_key = "success"
    # Its episodes are long and slow, and those of a task all begin alike.
    run_defaults: ClassVar = {
        "dataset.episodes_per_task": 6,
        "dataset.prompt_episodes_per_task": 1,
        "evaluator.episodes_per_task": 2,
        "evaluator.trials_per_task": 2,
        "pipeline.eval_freq": 0,
    }

    def make_env(self, parameters: Sequence[float], **options: Any) -> gymnasium.Env:
        """Return the environment of this task. `options`, such as `render_mode`, go to Meta-World."""
        return ML1Env(self.env_name, parameters, **options)

    def switch_env(self, env: gymnasium.Env, parameters: Sequence[float]) -> gymnasium.Env:
        """Move the object and the goal, and keep the simulator."""
        env.get_wrapper_attr("place")(parameters)
        return env

    def behaviour(self, quality: Quality) -> Behaviour:
        """Return Meta-World's scripted policy, which is shown the goal, with noise."""
        if quality == "random":
            return super().behaviour(quality)
        script = _metaworld("policies").ENV_POLICY_MAP[self.env_name]()
        share, noise = self.skill[quality]

        def act(observations: np.ndarray, tasks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
            shown = observations.astype(np.float64)
            shown[:, _GOAL] = tasks[:, _GOAL]
            with warnings.catch_warnings():
                # It warns of each action that will be clipped.
                warnings.simplefilter("ignore", UserWarning)
                actions = np.clip([script.get_action(row) for row in shown], -1, 1)
            return actions * [share, share, share, 1] + rng.normal(0, noise, actions.shape)

        return act

    def data_version(self, quality: Quality) -> str:
        """Name the versions of the simulator and the scripts, and the noise."""
        return f"{version('mujoco')} {version('metaworld')} {self.skill.get(quality)}"


@ENV_REGISTRY.register("ml1_reach")
class Reach(ML1Family):
    """Move a robot's hand to a hidden goal: 20 goals, of which 5 are held out. Needs the metaworld extra."""

    env_name = "reach-v3"
    tasks = _draw_tasks(20)
    test_tasks = (15, 16, 17, 18, 19)
    skill: ClassVar = {"expert": (1.0, 0.1), "medium": (0.12, 0.3)}


@ENV_REGISTRY.register("ml1_pick_place")
class PickPlace(ML1Family):
    """Carry a puck to a hidden goal: 50 tasks, of which 5 are held out. Needs the metaworld extra."""

    env_name = "pick-place-v3"
    tasks = _draw_tasks(50)
    test_tasks = (11, 17, 25, 36, 41)
    run_defaults: ClassVar = ML1Family.run_defaults | {"dataset.episodes_per_task": 3}
    skill: ClassVar = {"expert": (1.0, 0.1), "medium": (0.25, 0.1)}
