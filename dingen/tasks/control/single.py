"""The `gym` env: one gymnasium environment, as a family of a single task."""

from functools import cached_property
from typing import Any, Self

import gymnasium
from pydantic import Field, model_validator

from dingen.config.base import config_error
from dingen.envs.family import TaskFamily
from dingen.errors import UserError
from dingen.registry import ENV_REGISTRY


@ENV_REGISTRY.register("gym")
class SingleTask(TaskFamily):
    """Any registered gymnasium environment. It is one task, scored on fresh episodes."""

    class Config(TaskFamily.Config):
        """Settings of `gym`."""

        id: str | None = None
        """The name for `gymnasium.make`, such as Hopper-v5. A D4RL or Minari dataset gives its own."""
        options: dict[str, Any] = Field(default_factory=dict)
        """Further arguments of `gymnasium.make`."""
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

    def make_env(self, parameters: Any = (), **options: Any) -> gymnasium.Env:
        """Return a new environment. `options`, such as `render_mode`, go to gymnasium."""
        config = self.config
        if config.id is None:
            raise UserError(
                "env.id is missing, and the dataset names no environment. Set it to a gymnasium id such as "
                "Hopper-v5. A D4RL maze or kitchen needs env.type=d4rl. With no simulator, set env.type=logs."
            )
        try:
            return gymnasium.make(config.id, config.episode_length, True, **config.options | options)
        except (gymnasium.error.Error, ImportError) as error:
            raise UserError(
                f"env.id is '{config.id}': {error} If a package registers it, install that and list it in "
                "env.import_names."
            ) from error
        except TypeError as error:
            cause = str(error).partition(" was raised from")[0]
            raise UserError(f"env.options do not suit {config.id}: {cause}. Correct them.") from error

    def __getstate__(self) -> tuple[dict[str, Any], Any]:
        """Take gymnasium's entry along to a child process, which lacks one that a script has registered."""
        return vars(self), gymnasium.registry.get(self.config.id or "")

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
