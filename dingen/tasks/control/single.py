"""The `gym` env: one gymnasium environment, as a family of a single task."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium.envs.registration import parse_env_id
from pydantic import Field, model_validator

from dingen.config.base import config_error
from dingen.data.finding.d4rl_ids import FROM_OLD_MUJOCO
from dingen.data.store import EpisodeStore
from dingen.errors import UserError
from dingen.registry import ENV_REGISTRY
from dingen.tasks.control.family import TaskFamily

_log = logging.getLogger(__name__)


@ENV_REGISTRY.register("gym")
class SingleTask(TaskFamily):
    """Any registered gymnasium environment. It is one task, scored on fresh episodes."""

    class Config(TaskFamily.Config):
        """Settings of `gym`."""

        id: str | None = None
        """The name for `gymnasium.make`, such as Hopper-v5. A D4RL or Minari dataset gives its own."""
        options: dict[str, Any] = Field(default_factory=dict)
        """Further arguments of `gymnasium.make`."""
        old_capsule_inertia: bool = False
        """Give a MuJoCo robot the masses and inertias that it had when D4RL was recorded."""
        episode_length: int | None = Field(None, ge=1)
        """The time limit. By default, the one that the environment is registered with."""
        reference_scores: tuple[float, float] | None = None
        """The returns that count as 0 and as 100 in the normalised score. A D4RL or Minari dataset gives
        its own."""

        @model_validator(mode="after")
        def _is_usable(self) -> Self:
            if self.id is not None and ":" in self.id:
                # gymnasium would import that module, also when a stored config names it.
                raise config_error("id", "names a module. List the module in env.import_names instead.")
            if self.reference_scores and self.reference_scores[0] >= self.reference_scores[1]:
                raise config_error("reference_scores", "should be [worst, best]. Put the lower first.")
            return self

    config: Config
    tasks = ((),)
    test_tasks = (0,)
    tests_on_training_tasks = True
    default_evaluator = "episodes"

    @property
    def has_old_inertia(self) -> bool:
        """Whether its robot is the one that D4RL's data was recorded with."""
        return self.config.old_capsule_inertia

    def make_env(self, parameters: Any = (), **options: Any) -> gymnasium.Env:
        """Return a new environment. `options`, such as `render_mode`, go to gymnasium."""
        config = self.config
        if config.id is None:
            raise UserError(
                "env.id is missing, and the dataset names no environment. Set it to a gymnasium id such as "
                "Hopper-v5. A D4RL maze or kitchen needs env.type=d4rl. With no simulator, set env.type=logs."
            )
        try:
            env = gymnasium.make(config.id, config.episode_length, True, **config.options | options)
        except (gymnasium.error.Error, ImportError) as error:
            raise UserError(
                f"env.id is '{config.id}': {error} If a package registers it, install that and list it in "
                "env.import_names."
            ) from error
        except TypeError as error:
            cause = str(error).partition(" was raised from")[0]
            raise UserError(f"env.options do not suit {config.id}: {cause}. Correct them.") from error
        if config.old_capsule_inertia:
            from dingen.tasks.control.old_inertia import use_old_capsule_inertia  # It imports MuJoCo.

            use_old_capsule_inertia(env)
        return env

    @classmethod
    def settings_from_data(
        cls, env: Mapping[str, Any], path: str, recorded: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Take the recorded environment, unless the config names another."""
        if cls is SingleTask and env.get("id") in (None, recorded.get("id")):
            return dict(recorded)
        return super().settings_from_data(env, path, recorded)

    def _pooled_episodes(self, store: EpisodeStore) -> EpisodeStore:
        return _as_one_task(store, self)

    def __getstate__(self) -> tuple[dict[str, Any], Any]:
        """Take gymnasium's entry along to a child process, which lacks one that a script has registered."""
        return super().__getstate__(), gymnasium.registry.get(self.config.id or "")

    def __setstate__(self, state: tuple[dict[str, Any], Any]) -> None:
        attributes, entry = state
        vars(self).update(attributes)
        if entry is not None:
            gymnasium.registry.setdefault(entry.id, entry)

    @cached_property
    def episode_length(self) -> int:  # type: ignore[override]
        """The time limit."""
        with self.make_env() as env:
            limit = self.config.episode_length or (env.spec and env.spec.max_episode_steps)
        if not limit:
            raise UserError(f"{self.config.id} has no time limit. Set env.episode_length.")
        return limit


def _as_one_task(store: EpisodeStore, family: SingleTask) -> EpisodeStore:
    origin, logged_in, scored = store.provenance.origin, store.provenance.env_id, family.config.id
    # HalfCheetah and Walker2d have the same shapes, so only the name tells them apart.
    if logged_in and scored and logged_in != scored:
        if (
            parse_env_id(logged_in)[1] != parse_env_id(scored)[1]
            and "id" not in family.config.model_fields_set
        ):
            raise UserError(
                f"{origin} is from {logged_in}, but the env '{family.config.type}' is {scored}. Use a config "
                "for that environment, or set env.id if this is meant."
            )
        _log.warning("%s is from %s, and the policy is scored in %s.", origin, logged_in, scored)
    if len(store.tasks) > 1:
        _log.warning("%s has %d tasks. The env has one, so they are pooled.", origin, len(store.tasks))
    _warn_of_other_settings(store, family)
    store = replace(store, task_ids=np.zeros_like(store.task_ids)).described(task_names=())
    return store.described(family=None) if logged_in else store


def _warn_of_other_settings(store: EpisodeStore, family: SingleTask) -> None:
    recorded, options = store.provenance, family.config.options
    changes = [
        f"env.options.{key}={value}"
        for key, value in recorded.env_options.items()
        if options.get(key) != value
    ]
    if recorded.time_limit not in (None, family.episode_length):
        changes.append(f"env.episode_length={recorded.time_limit}")
    is_from_old_mujoco = Path(recorded.origin).name in FROM_OLD_MUJOCO
    if is_from_old_mujoco and recorded.env_id in (None, family.config.id) and not family.has_old_inertia:
        changes.append("env.old_capsule_inertia=true")
    if changes:
        _log.warning(
            "%s was recorded with other settings than the policy is scored with. To match it, set %s.",
            recorded.origin,
            ", ".join(changes),
        )
