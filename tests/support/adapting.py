"""Small runs of the policies that adapt, and a family whose tasks differ in dynamics alone."""

import numpy as np

import dingen
from tests.support.toy import Toy, ToyEnv

SMALL = {
    "belief": {"model": {"hidden_sizes": [32]}, "task_model": {"width": 32}, "learn": {"batch_size": 64}},
    "metadiffuser": {
        "model": {"width": 32, "layers": 1},
        "context_model": {"width": 32},
        "horizon": 2,
        "context_length": 4,
        "learn": {"batch_size": 64},
    },
    "prompt_dt": {"model": {"width": 32, "layers": 1}, "context_length": 3, "learn": {"batch_size": 16}},
    **{
        name: {"model": {"hidden_sizes": [32]}, "encoder": {"hidden_sizes": [32]}, "context_length": 12}
        for name in ("focal", "csro", "unicorn")
    },
    "meta_dt": {
        "model": {"width": 32, "layers": 1},
        "world_model": {"width": 16, "steps": 2},
        "context_length": 3,
        "learn": {"batch_size": 16},
    },
    "ad": {"model": {"width": 32, "layers": 1}, "context_episodes": 3},
}


class GearedEnv(ToyEnv):
    """An action moves the point by a hidden gear, which may be negative."""

    def __init__(self, gear):
        super().__init__(goal=1.0)
        self.gear = gear

    def step(self, action):
        return super().step(self.gear * np.asarray(action))


@dingen.ENV_REGISTRY.register("geared")
class Geared(Toy):
    """Ten gears, half of them reversed, and one goal."""

    tasks = (-1.2, -1.1, -1.0, -0.9, -0.8, 0.8, 0.9, 1.0, 1.1, 1.2)
    gauge = None

    def make_env(self, parameters):
        return GearedEnv(parameters)

    def behaviour(self, quality):
        if quality == "random":
            return super().behaviour(quality)
        return lambda seen, gears, rng: 4 * (1 - seen[:, :1]) / gears + rng.normal(0, 0.1, gears.shape)


def adapting_config(name, quality="mixed", env="toy", **settings):
    return {
        "env": {"type": env, "import_names": [__name__]},
        "dataset": {"quality": quality},
        "policy": {"type": name, **SMALL.get(name, {}), **settings},
        "evaluator": {"type": "adaptation", "trials_per_task": 3, "episodes": 3},
        "pipeline": {"train_iter": 12, "eval_freq": 0, "device": "cpu", "threads": 1},
    }
