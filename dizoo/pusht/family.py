"""The Push-T env. This module imports without gym-pusht, so that configs can be checked."""

import math
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict

from dingen import ENV_REGISTRY, EpisodeStore, Gauge, TaskFamily, UserError
from dingen.data.cameras.fitting import layout_of
from dingen.envs.camera_rows import CameraRows
from dingen.envs.cameras import Layout
from dingen.envs.family import Behaviour, Quality
from dingen.tasks.episodes.dataset import Dataset
from dingen.utils.cache import cached_rows
from dingen.utils.extras import import_extra

_DATA = (
    "Download https://diffusion-policy.cs.columbia.edu/data/training/pusht.zip, unzip it, and add "
    "-o dataset.path=pusht/pusht_cchi_v7_replay.zarr"
)
# A state is the agent's x and y, and the block's x, y and angle.
_STATE_SHAPE, _FEATURE_SHAPE = (5,), (12,)
_STEP_COST = 0.2
_PICTURED = Layout((("agent_pos", (2,)), ("pixels", (96, 96, 3))), ("pixels",))


def features(states: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    """Return the observations [..., 12] of states [..., 5], given those of a step before.

    They are both positions, the angle's sine and cosine, the agent's last move, and its offset from the block
    in the world's frame and in the block's.
    """
    agent, block, angle = states[..., :2], states[..., 2:4], states[..., 4:]
    sine, cosine, offset = np.sin(angle), np.cos(angle), agent - block
    x, y = offset[..., :1], offset[..., 1:]
    turned = cosine * x + sine * y, cosine * y - sine * x
    parts = agent, block, sine, cosine, agent - earlier[..., :2], offset, *turned
    return np.concatenate(parts, -1, dtype=np.float32)


def starting_state(seed: int) -> np.ndarray:
    """Return the start that Diffusion Policy's own env draws for this seed. gym-pusht draws others."""
    rng = np.random.RandomState(seed % 2**32)
    return np.array([*rng.randint(50, 450, 2), *rng.randint(100, 400, 2), np.pi * (2 * rng.randn() - 1)])


class PushTEnv(gymnasium.Wrapper):
    """gym-pusht, with `features` or a picture for observations, and a reward that favours success.

    Its own reward is the coverage at every step, and success ends the episode, so it pays most for stopping
    just short. Here that is `info["score"]`, and every step costs until the block is in place.
    """

    def __init__(self, pixels: bool = False, **options: Any) -> None:
        super().__init__(import_extra("gym_pusht.envs", "pusht", "The env 'pusht'").PushTEnv(**options))
        self.observation_space = Box(-np.inf, np.inf, _FEATURE_SHAPE, np.float32)
        if pixels:
            image = Box(0, 255, _PICTURED.shapes["pixels"], np.uint8)
            self.observation_space = Dict(agent_pos=Box(-np.inf, np.inf, (2,), np.float32), pixels=image)
        self._state, self._pixels = np.zeros(_STATE_SHAPE), pixels

    def picture_of(self, state: np.ndarray) -> np.ndarray:
        """Put the agent and the block in a logged state, and draw them."""
        simulator: Any = self.env
        # The block turns about its centre of mass, which moves its origin, so the angle goes first.
        simulator.block.angle = float(state[4])
        simulator.agent.position, simulator.block.position = state[:2].tolist(), state[2:4].tolist()
        for body in (simulator.agent, simulator.block):
            simulator.space.reindex_shapes_for_body(body)
        return simulator._render()

    def _observation(self, earlier: np.ndarray) -> Any:
        if not self._pixels:
            return features(self._state, earlier)
        simulator: Any = self.env
        return {"agent_pos": self._state[:2].astype(np.float32), "pixels": simulator._render()}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Begin an episode."""
        start = {} if seed is None else {"reset_to_state": starting_state(seed)}
        self._state, info = self.env.reset(seed=seed, options=start | (options or {}))
        return self._observation(self._state), info

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Move the agent towards a point."""
        state, covered, solved, truncated, info = self.env.step(action)
        earlier, self._state = self._state, state
        # The root makes the last few pixels count.
        reward = 0.0 if solved else -_STEP_COST - math.sqrt(1 - float(covered))
        return self._observation(earlier), reward, bool(solved), truncated, info | {"score": float(covered)}


@ENV_REGISTRY.register("pusht")
class PushT(TaskFamily):
    """Push a T-shaped block onto its outline. Needs the pusht extra."""

    class Config(TaskFamily.Config):
        """Settings of `pusht`."""

        pixels: bool = False
        """Whether it observes a picture of 96x96 pixels and the agent's position, and not the block's."""

    config: Config
    tasks = ((),)
    test_tasks = (0,)
    tests_on_training_tasks = True
    episode_length = 300
    gauge = Gauge("score", "coverage", "of 95%")
    success_key = "is_success"
    is_self_contained = True
    default_evaluator = "pusht"

    def make_env(self, parameters: Any = (), **options: Any) -> gymnasium.Env:
        """Return a new environment. `options`, such as `render_mode`, go to gym-pusht."""
        return PushTEnv(self.config.pixels, **options)

    def behaviour(self, quality: Quality) -> Behaviour:
        """Say where the demonstrations are, since only random episodes can be made."""
        if quality != "random":
            raise UserError(f"Push-T learns from human demonstrations, which dingen does not ship. {_DATA}")
        return super().behaviour(quality)

    def behaviour_returns(self, tasks: Sequence[int]) -> dict[Quality, float]:
        """Give none, since its score is no return."""
        return {}

    def fitted_episodes(self, store: EpisodeStore, dataset: Dataset, quality: Quality | None) -> EpisodeStore:
        """Turn logged states into the env's observations."""
        if (layout := layout_of(store)) and layout.vector_parts == (("state", _STATE_SHAPE),):
            # The published store's own pictures come from another renderer than the env's.
            states = store.observations.vectors  # type: ignore[attr-defined]
            store = replace(store, observations=states, final_observations=None)
        if (shape := store.observations.shape[1:]) == _STATE_SHAPE:
            store = _with_pictures(store) if self.config.pixels else _with_features(store)
        elif shape != self.with_whole_images().spec.observation_shape and not layout:
            raise UserError(
                f"{store.provenance.origin} has observations of shape {shape}, and Push-T needs the agent's "
                f"x and y and the block's x, y and angle. {_DATA}"
            )
        return super().fitted_episodes(store, dataset, quality)


def _with_pictures(store: EpisodeStore) -> EpisodeStore:
    states = store.observations
    with PushTEnv() as env:
        env.reset(seed=0)
        key = [states, version("gym-pusht")]
        frames = cached_rows(
            "pictures", key, len(states), lambda rows: np.stack([*map(env.picture_of, states[rows])])
        )
    seen: Any = CameraRows(_PICTURED, states[:, :2].copy(), {"pixels": np.asarray(frames)})
    return replace(store, observations=seen, final_observations=None).described(
        observation_parts=_PICTURED.parts
    )


def _with_features(store: EpisodeStore) -> EpisodeStore:
    states, finals = store.observations, store.final_observations
    firsts = np.repeat(store.offsets[:-1], store.lengths)
    return replace(
        store,
        observations=features(states, states[np.maximum(np.arange(len(states)) - 1, firsts)]),
        final_observations=None if finals is None else features(finals, states[store.offsets[1:] - 1]),
    ).described(observation_parts=())
