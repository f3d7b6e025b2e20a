"""A task that only a camera can solve: point at a bright bar, which jumps at every step."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

import dingen


def drawn(place, side):
    image, width = np.zeros((side, side, 3), np.uint8), side // 8
    image[:, place * width : (place + 1) * width] = 250, 120, 0
    return image


class SpotEnv(gymnasium.Env):
    action_space = Box(-1.0, 1.0, (1,))

    def __init__(self, side, has_parts):
        self.side, self.has_parts, camera = side, has_parts, Box(0, 255, (side, side, 3), np.uint8)
        parts = {"arm": Box(-9, 9, (1,)), "eye": camera, "mode": Discrete(3)}
        self.observation_space = Dict(parts) if has_parts else camera

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.jump(), {}

    def jump(self):
        self.place = int(self.np_random.integers(8))
        image = drawn(self.place, self.side)
        arm, mode = self.np_random.uniform(4, 6, 1).astype(np.float32), int(self.np_random.integers(3))
        return {"arm": arm, "eye": image, "mode": mode} if self.has_parts else image

    def step(self, action):
        reward = -abs(float(action[0]) - (self.place - 3.5) / 5)
        return self.jump(), reward, False, False, {}


@dingen.ENV_REGISTRY.register("spot")
class Spot(dingen.TaskFamily):
    """A blind policy earns -1.6 at best, and a perfect one 0."""

    class Config(dingen.TaskFamily.Config):
        side: int = 16
        """The image's height and width."""
        has_parts: bool = False
        """Whether the image comes beside a vector and a discrete value."""

    tasks, test_tasks, episode_length = (0, 0, 0), (2,), 4

    def make_env(self, parameters):
        return SpotEnv(self.config.side, self.config.has_parts)

    def behaviour(self, quality):
        side, first = self.config.side, int(self.config.has_parts)

        def act(seen, _, rng):
            top_row = seen.reshape(len(seen), -1)[:, first : first + 3 * side : 3]
            return (top_row.argmax(1, keepdims=True) * 8 / side - 3.5) / 5 + rng.normal(
                0, 0.02, (len(seen), 1)
            )

        return act if quality != "random" else super().behaviour(quality)


def spot_config(policy, train_iter=2, **env):
    encoder = {"channels": [8], "keypoints": 4, "features": 8}
    return {
        "env": {"type": "spot", "import_names": ["tests.support.spot"], **env},
        "dataset": {"episodes_per_task": 20, "prompt_episodes_per_task": 2},
        "policy": {
            "type": policy,
            "image_encoder": encoder,
            "learn": {"batch_size": 32, "learning_rate": 5e-3},
        },
        "evaluator": {"type": "meta", "episodes_per_task": 10},
        "pipeline": {"train_iter": train_iter, "eval_freq": 0, "precision": "fp32"},
    }
