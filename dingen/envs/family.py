"""Related environments with the same spaces, one for each task."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, Self, TypeAlias

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from dingen.envs.cameras import cameras_of, shrunk_space
from dingen.envs.multi_agent import MultiAgentEnv
from dingen.envs.nested import categories_of, flat_observation, parts_of
from dingen.envs.spec import Spec
from dingen.errors import UserError

Quality: TypeAlias = Literal["expert", "medium", "random"]
# A family is never asked for "mixed" episodes, which are made from its other qualities.
DataQuality: TypeAlias = Literal[Quality, "mixed"]
# (observations [N, ...], task parameters [N, P], generator) -> actions [N, A]
Behaviour: TypeAlias = Callable[[np.ndarray, np.ndarray, np.random.Generator], np.ndarray]


@dataclass(frozen=True)
class Gauge:
    """A number in the environment's `info` that shows whether a task is being solved."""

    info_key: str
    name: str
    unit: str
    target: Callable[[Any], float] | None = None
    """From a task's parameters to the value that it asks for, if it asks for one."""
    column: int | None = None
    """The column of the observation that shows the same quantity, if one does. Plans are charted by it."""


@dataclass(frozen=True)
class Viewing:
    """How a run treats the images in observations. With no viewing, pixels are plain numbers."""

    image_size: int | None = None
    """The longest side that an image keeps."""
    features: int = 0
    """How many features a policy's encoder gives for each."""


class EnvFamily:
    """The simulator of a `TaskFamily`, which is all that stepping environments and making data need."""

    config: Any
    not_written: Callable[[str], UserError]
    tasks: Sequence[Any]
    """Each task's parameters, in whatever form `make_env` takes. A task's id is its position."""
    episode_length: int
    gauge: ClassVar[Gauge | None] = None
    success_key: ClassVar[str | None] = None
    """An `info` entry that is true while the task is solved. An episode succeeds if it ever is."""
    reward_keys: ClassVar[tuple[str, ...]] = ()
    """Where tasks differ in reward alone: the `info` entries that `reward` needs."""

    is_self_contained: ClassVar[bool] = False
    """Whether an episode depends only on the family's attributes, its task, its seed and the actions, and
    on no global that a script has set. Data is then made, and long evaluations are played, on every core."""
    viewing: Viewing | None = None

    def make_env(self, parameters: Any) -> gymnasium.Env:
        """Return a new environment for the task with these parameters."""
        raise self.not_written("make_env")

    def switch_env(self, env: gymnasium.Env, parameters: Any) -> gymnasium.Env:
        """Return an environment for another task. Override this to reuse `env`."""
        env.close()
        return self.make_env(parameters)

    def reward(self, info: Mapping[str, np.ndarray], parameters: np.ndarray) -> np.ndarray:
        """Return what N steps would have paid under other tasks, whose parameters are [N, P]."""
        raise self.not_written("reward")

    def behaviour(self, quality: Quality) -> Behaviour:
        """Return the policy that makes this family's own data. Every family has "random"."""
        if quality != "random":
            raise UserError(
                f"The env '{self.config.type}' has no {quality} policy to make data with. "
                "Set dataset.path to logged episodes, or dataset.quality=random."
            )
        low, high = self.spec.action_low, self.spec.action_high
        if self.spec.discrete:
            return lambda seen, _, rng: rng.integers(int(low[0]), int(high[0]) + 1, (len(seen), 1))
        return lambda observations, _, rng: rng.uniform(low, high, (len(observations), len(low)))

    def best_return(self, task: int) -> float | None:
        """Return the most that any policy can earn in an episode of this task, if that is known."""
        return None

    def data_version(self, quality: Quality) -> str:
        """Return text that changes whenever the generated data would, so that no stale cache is used."""
        return ""

    def parameters_of(self, task: int) -> Any:
        """Return a task's parameters, with arrays copied, since an environment may change them."""
        return _with_new_arrays(self.tasks[task])

    def view_images(self, viewing: Viewing | None) -> None:
        """Let `spec`, and so every observation from now on, treat images in this way."""
        if self._camera_names and viewing != self.viewing:
            vars(self).pop("spec", None)
            self.viewing = viewing

    def with_whole_images(self) -> Self:
        """Return the family as its behaviour policies know it, with no image shrunk."""
        if not self._camera_names:
            return self
        family = copy.copy(self)
        family.view_images(Viewing())
        return family

    @property
    def _camera_names(self) -> tuple[str, ...]:
        # Reading the spec finds them, unless a subclass gives a spec of its own.
        return vars(self).get("_found_cameras", ()) if self.spec else ()

    @cached_property
    def parameters(self) -> np.ndarray:
        """Every task's parameters as numbers, [tasks, P]. P is 0 if they cannot be read as numbers."""
        first = self.tasks[0]
        try:
            rows = (
                [[task[key] for key in first] for task in self.tasks]
                if isinstance(first, Mapping)
                else self.tasks
            )
            return np.asarray(rows, dtype=np.float64).reshape(len(self.tasks), -1)
        except (KeyError, TypeError, ValueError):
            return np.zeros((len(self.tasks), 0))

    @cached_property
    def spec(self) -> Spec:
        """The family's shapes and bounds, read from its first environment."""
        name = self.config.type
        for attribute in ("tasks", "test_tasks", "episode_length"):
            if not hasattr(self, attribute):
                raise UserError(f"The env '{name}' has no `{attribute}`. Set it in {type(self).__name__}.")
        if not len(self.tasks):
            raise UserError(f"The env '{name}' has an empty `tasks`. List each task's parameters there.")
        env = self.make_env(self.parameters_of(0))
        if not isinstance(env, gymnasium.Env):
            raise UserError(f"`make_env` of the env '{name}' returned {env!r}. Return a gymnasium.Env.")
        with env:
            observations, actions = env.observation_space, env.action_space
        agents = 0
        if isinstance(team := env.unwrapped, MultiAgentEnv):
            agents, actions = team.agents, team.agent_actions
        elif isinstance(actions, Tuple):
            raise UserError(
                f"The env '{name}' acts in {actions}. If those are several agents, set env.type to lbf, "
                "rware or pettingzoo, or write a dingen.MultiAgentEnv."
            )
        if not _is_numeric(observations):
            raise UserError(
                f"The env '{name}' observes {observations}. Wrap it in gymnasium's FlattenObservation."
            )
        if isinstance(actions, Discrete):
            low, high = [float(actions.start)], [float(actions.start + actions.n - 1)]
        elif isinstance(actions, Box) and len(actions.shape) == 1 and actions.is_bounded():
            low, high = actions.low.astype(float).tolist(), actions.high.astype(float).tolist()
        else:
            raise UserError(
                f"The env '{name}' acts in {actions}. Give it a bounded Box with one axis, or a Discrete."
            )
        self._found_cameras = () if agents else cameras_of(observations)
        if self.viewing:
            observations = shrunk_space(observations, self.viewing.image_size)
        example = observations.sample()
        return Spec(
            flat_observation(example).shape,
            tuple(low),
            tuple(high),
            self.episode_length,
            self.parameters.shape[1],
            discrete=isinstance(actions, Discrete),
            observation_parts=parts_of(example),
            agents=agents,
            whole_actions=isinstance(actions, Box) and not np.issubdtype(actions.dtype, np.floating),
            categories=() if agents else categories_of(observations),
            cameras=self._found_cameras if self.viewing else (),
            image_features=self.viewing.features if self.viewing else 0,
        )


def simulator_of(family: Any, consequence: str) -> EnvFamily:
    """Return the family if it has environments, or else raise UserError that ends in `consequence`."""
    if not isinstance(family, EnvFamily):
        raise UserError(f"The env '{family.config.type}' has no simulator, so {consequence}")
    return family


def _with_new_arrays(value: Any) -> Any:
    if type(value) is dict:
        return {key: _with_new_arrays(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_with_new_arrays, value))
    return value.copy() if isinstance(value, np.ndarray) else value


def _is_numeric(space: gymnasium.Space) -> bool:
    if isinstance(space, Dict | Tuple):
        return all(map(_is_numeric, space.values() if isinstance(space, Dict) else space))
    return isinstance(space, Box | Discrete | MultiBinary | MultiDiscrete)
