"""A task family: related environments, and which of them are held out."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, TypeAlias

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from dingen.config.base import Component
from dingen.envs.multi_agent import MultiAgentEnv
from dingen.envs.nested import categories_of, flat_observation, parts_of
from dingen.envs.spec import Spec
from dingen.errors import UserError
from dingen.utils.text import listed

Quality: TypeAlias = Literal["expert", "medium", "random"]
# A family is never asked for "mixed" episodes, which are made from its other qualities.
DataQuality: TypeAlias = Literal[Quality, "mixed"]
SplitName: TypeAlias = Literal["test", "validation", "train"]
# What a policy generates. Its env and its evaluator must be for the same.
Medium: TypeAlias = Literal["episodes", "text", "images"]
# (observations [N, ...], task parameters [N, P], generator) -> actions [N, A]
Behaviour: TypeAlias = Callable[[np.ndarray, np.ndarray, np.random.Generator], np.ndarray]

_MOST_VALIDATION_TASKS = 5
_MOST_LISTED = 20
_NUMBERED = r"(?:(?:task|goal|env|id|t|{})[-_ #=:]*)?(\d+)"


@dataclass(frozen=True)
class Split:
    """The tasks that a run learns from, and those that it is scored on."""

    train: tuple[int, ...]
    evaluation: tuple[int, ...]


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


class TaskFamily(Component):
    """Environments with the same spaces, one for each entry of `tasks`.

    A subclass sets `tasks`, `test_tasks` and `episode_length`, and writes `make_env`.
    """

    kind = "env"

    class Config(Component.Config):
        """Settings of every task family."""

        test_tasks: list[int | str] | None = None
        """Ids or names of the held-out tasks. By default, the family's own."""
        train_tasks: list[int | str] | None = None
        """Ids or names of the training tasks. By default, all the others."""
        validation_tasks: list[int | str] | None = None
        """Training tasks that evaluator.split=validation sets aside. By default up to five, evenly spaced."""
        out_of_range: bool = False
        """Use the family's second split, whose held-out tasks lie beyond the range of its training tasks."""

    tasks: Sequence[Any]
    """Each task's parameters, in whatever form `make_env` takes. A task's id is its position."""
    test_tasks: Sequence[int]
    episode_length: int
    task_names: Sequence[str] = ()
    """A name for each task, which logs and configs may use in place of its id."""
    logged_names: Mapping[int, str] = {}
    """What the dataset calls its tasks, by id. The run sets it."""
    in_range_tasks: Sequence[int] = ()
    """The training tasks of the second split, if there is one."""
    out_of_range_tasks: Sequence[int] = ()
    """Its held-out tasks."""
    tests_on_training_tasks: ClassVar[bool] = False
    """Whether a task may be in both splits. Scores then say "seen tasks"."""
    gauge: ClassVar[Gauge | None] = None
    success_key: ClassVar[str | None] = None
    """An `info` entry that is true while the task is solved. An episode succeeds if it ever is."""
    medium: ClassVar[Medium] = "episodes"
    default_evaluator: ClassVar[str] = "meta"
    default_dataset: ClassVar[str] = "meta_traj"
    run_defaults: ClassVar[Mapping[str, Any]] = {}
    """Dotted keys of other sections, with the values that suit this family where a config gives none."""
    reward_keys: ClassVar[tuple[str, ...]] = ()
    """Where tasks differ in reward alone: the `info` entries that `reward` needs."""

    def __init__(self, config: Config) -> None:
        self.config = config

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

    @property
    def task_ids(self) -> Sequence[int]:
        """The id of every task."""
        return range(len(self.tasks))

    def names(self) -> dict[int, str]:
        """Return the name of each task that has one. Tasks that are text are their own names."""
        own = self.task_names or [task for task in getattr(self, "tasks", ()) if isinstance(task, str)]
        if self.task_names and len(set(own)) != len(self.task_ids):
            raise UserError(
                f"The env '{self.config.type}' has {len(self.task_ids)} tasks, but {len(set(own))} different "
                "task_names. Give each task one."
            )
        return dict(enumerate(own if len(own) == len(self.task_ids) else ())) | dict(self.logged_names)

    def task_named(self, name: str) -> int | None:
        """Return the id that a name stands for: a task's own name, its id, or a form such as task_3."""
        ids = {str(own): task for task, own in (*enumerate(self.task_names), *self.names().items())}
        numbered = re.fullmatch(_NUMBERED.format(re.escape(self.config.type or "task")), name, re.IGNORECASE)
        return ids.get(name, int(numbered[1]) if numbered else None)

    def own_parameters(self, task: int) -> Any:
        """Return a task's parameters, with arrays copied, since an environment may change them."""
        return _with_new_arrays(self.tasks[task])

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
        env = self.make_env(self.own_parameters(0))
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
            low, high = actions.low.tolist(), actions.high.tolist()
        else:
            raise UserError(
                f"The env '{name}' acts in {actions}. Give it a bounded Box with one axis, or a Discrete."
            )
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
            whole_actions=isinstance(actions, Box) and np.issubdtype(actions.dtype, np.integer),
            categories=() if agents else categories_of(observations),
        )

    def split(self, name: SplitName) -> Split:
        """Return the tasks to train on and those to score on."""
        beyond = self.config.out_of_range
        if beyond and not self.out_of_range_tasks:
            raise UserError(
                f"env.out_of_range is set, but the env '{self.config.type}' has no such split. "
                "Choose the tasks with env.train_tasks and env.test_tasks."
            )
        test = self._chosen("test_tasks", self.out_of_range_tasks if beyond else self.test_tasks)
        offered = self.in_range_tasks if beyond else self.task_ids
        train = self._chosen(
            "train_tasks", [t for t in offered if self.tests_on_training_tasks or t not in test]
        )
        if (both := sorted(set(train) & set(test))) and not self.tests_on_training_tasks:
            raise UserError(
                f"Tasks {both} are in both env.train_tasks and env.test_tasks, so the score would not be "
                "a held-out one. Take them out of one list."
            )
        if name != "validation":
            return Split(train, test if name == "test" else train)
        count = min(_MOST_VALIDATION_TASKS, max(1, len(train) // 4))
        aside = self._chosen("validation_tasks", evenly_spaced(train, count))
        if not set(aside) < set(train):
            raise UserError(
                f"env.validation_tasks is {list(aside)}. Choose some, but not all, of the training "
                f"tasks {list(train)}."
            )
        return Split(tuple(task for task in train if task not in aside), aside)

    def _chosen(self, key: str, default: Sequence[int]) -> tuple[int, ...]:
        given = getattr(self.config, key)
        ids = list(default) if given is None else [self.task_named(str(task)) for task in given]
        known = self.task_ids
        if not ids or not set(ids) <= set(known):
            choice = f"from 0 to {len(known) - 1}" if isinstance(known, range) else f"of {list(known)}"
            if names := list(self.names().values()):
                choice += f", or the names {listed(names, _MOST_LISTED)}"
            raise UserError(f"env.{key} is {given or ids}. Give one or more ids {choice}.")
        return tuple(sorted({task for task in ids if task is not None}))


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


def evenly_spaced(tasks: Sequence[int], count: int) -> list[int]:
    """Cut `tasks` into `count` equal runs, and return the middle one of each."""
    return [tasks[(2 * index + 1) * len(tasks) // (2 * count)] for index in range(count)]
