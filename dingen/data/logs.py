"""The `logs` env: tasks that are known only from their logged episodes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np

from dingen.data.store import EpisodeStore
from dingen.envs.family import Behaviour, Quality, SplitName, TaskFamily, evenly_spaced
from dingen.envs.spec import Spec
from dingen.errors import UserError
from dingen.registry import ENV_REGISTRY

_TASKS_PER_TEST_TASK = 5


@ENV_REGISTRY.register("logs")
class LoggedTasks(TaskFamily):
    """Stands in for a simulator. The dataset gives the tasks and shapes, and every fifth task is held out."""

    class Config(TaskFamily.Config):
        """Settings of `logs`."""

        action_low: float | list[float] | None = None
        """The least action, for all entries or for each. By default, the least in the training tasks."""
        action_high: float | list[float] | None = None
        """The greatest action, likewise."""

    config: Config
    default_evaluator = "action_error"
    holds_out_episodes = False
    """Whether the tasks are only parts of one task's episodes."""
    _ids: Sequence[int] = ()

    def read(self, store: EpisodeStore, split: SplitName, trained_for: Spec | None) -> EpisodeStore:
        """Take the tasks from `store`, and the spec from its training tasks unless a checkpoint has one.

        Returns the store. If it has a single task, its episodes are dealt into five that stand in for tasks.
        """
        if len(store.tasks) == 1:
            if len(store) < 2 * _TASKS_PER_TEST_TASK:
                raise UserError(
                    f"{store.provenance.origin} has only task {store.tasks[0]}, with {len(store)} episodes, "
                    f"so none can be held out. Add episodes, up to {2 * _TASKS_PER_TEST_TASK} or more, or "
                    "other tasks."
                )
            store = replace(store, task_ids=np.arange(len(store)) % _TASKS_PER_TEST_TASK)
            self.holds_out_episodes = True
        self._ids = store.tasks
        self.test_tasks = evenly_spaced(self._ids, max(1, len(self._ids) // _TASKS_PER_TEST_TASK))
        self.spec = trained_for or self._spec_of(store, np.isin(store.task_ids, self.split(split).train))
        self.episode_length = self.spec.episode_length
        return store

    @property
    def task_ids(self) -> Sequence[int]:
        """The ids that the dataset has. They may have gaps."""
        return self._ids

    def make_env(self, parameters: Any) -> gymnasium.Env:
        """Refuse."""
        raise self.no_simulator("no episode can be played. Name a task family in env.type.")

    def behaviour(self, quality: Quality) -> Behaviour:
        """Refuse."""
        raise self.no_simulator(f"it cannot make {quality} data. Set dataset.path to such episodes.")

    def no_simulator(self, consequence: str) -> UserError:
        """Return the error for something that needs an environment."""
        return UserError(f"The env '{self.config.type}' has no simulator, so {consequence}")

    def _spec_of(self, store: EpisodeStore, training: np.ndarray) -> Spec:
        actions = store.actions[np.repeat(training, store.lengths)]
        if actions.ndim != 2:
            raise UserError(
                f"{store.provenance.origin} has actions of shape {actions.shape[1:]}. Flatten them."
            )
        low, high = self._bound("action_low", actions.min(0)), self._bound("action_high", actions.max(0))
        if any(least > greatest for least, greatest in zip(low, high, strict=True)):
            raise UserError(f"env.action_low is {list(low)}, above env.action_high, {list(high)}. Lower it.")
        # Whole numbers between bounds that the user has given are still a quantity.
        is_discrete = (
            store.provenance.discrete and self.config.action_low is None and self.config.action_high is None
        )
        if is_discrete:
            low, high = (float(store.actions.min()),), (float(store.actions.max()),)
        longest, parts = int(store.lengths[training].max()), store.provenance.observation_parts
        return Spec(store.observations.shape[1:], low, high, longest, 0, is_discrete, parts)

    def _bound(self, key: str, logged: np.ndarray) -> tuple[float, ...]:
        given = getattr(self.config, key)
        if isinstance(given, list) and len(given) != len(logged):
            raise UserError(
                f"env.{key} has {len(given)} entries, but the logged actions have {len(logged)}. "
                "Give one number, or one for each."
            )
        return tuple(np.broadcast_to(logged if given is None else given, logged.shape).tolist())
