"""The `d4rl` env: the `d4rl` package's own environments, where that package imports."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from dingen.errors import UserError
from dingen.registry import ENV_REGISTRY
from dingen.tasks.control.single import SingleTask
from dingen.utils.extras import import_extra


class OldGymEnv(gymnasium.Env):
    """An environment of gym before 0.26, which seeds apart from `reset` and has one flag for both ends."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self.observation_space, self.action_space = (
            gymnasium.spaces.Box(space.low, space.high, dtype=space.dtype)
            for space in (env.observation_space, env.action_space)
        )
        self.spec = EnvSpec(env.spec.id, "", max_episode_steps=env.spec.max_episode_steps)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        """Begin an episode."""
        if seed is None:
            return self._env.reset(), {}
        # AntMaze's wrapper drops the seed, and its goal is drawn from NumPy's global generator.
        getattr(self._env, "wrapped_env", self._env).seed(seed % 2**32)
        outer_state = np.random.get_state()
        np.random.seed(seed % 2**32)
        try:
            return self._env.reset(), {}
        finally:
            np.random.set_state(outer_state)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Take a step, and tell the time limit from a true end."""
        observation, reward, done, info = self._env.step(action)
        truncated = bool(info.get("TimeLimit.truncated"))
        return observation, float(reward), bool(done) and not truncated, truncated, info

    def close(self) -> None:
        """Close it."""
        self._env.close()


@ENV_REGISTRY.register("d4rl")
class D4RLTask(SingleTask):
    """The environment that the `d4rl` package has for a dataset id. It needs old gym and mujoco-py."""

    has_old_inertia = True

    @classmethod
    def settings_from_data(
        cls, env: Mapping[str, Any], path: str, recorded: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The package names an environment by its dataset's id."""
        return super().settings_from_data(env, path, recorded) | {"id": path}

    def make_env(self, parameters: Any = (), **options: Any) -> gymnasium.Env:
        """Return the environment `env.id`, which by default is the dataset's id."""
        purpose = "The env 'd4rl' (unlike env.type=gym, which uses gymnasium's environments)"
        import_extra("d4rl", "d4rl", purpose)
        gym = import_extra("gym", "d4rl", purpose)
        try:
            return OldGymEnv(gym.make(self.config.id or "", **self.config.options | options))
        except gym.error.Error as error:
            raise UserError(
                f"d4rl cannot make env.id '{self.config.id}': {error} Give a D4RL id, and check that "
                "mujoco-py imports."
            ) from error
