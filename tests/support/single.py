"""A single task with dict observations, and continuous or discrete actions."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

import dingen
from dingen.tasks.control.single import SingleTask


class ReachEnv(gymnasium.Env):
    """A point on a line is paid for being near a goal that it observes."""

    observation_space = Dict(position=Box(-9, 9, (1,)), goal=Dict(x=Box(-1, 1, ())))

    def __init__(self, discrete=False):
        self.action_space = Discrete(3, start=-1) if discrete else Box(-1, 1, (1,))

    def observe(self):
        return {"position": np.array([self.x]), "goal": {"x": self.goal}}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.goal = self.np_random.uniform(-1, 1, 2)
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.x += 0.3 * float(np.sum(action))
        return self.observe(), -abs(self.x - self.goal), False, False, {}


gymnasium.register("Reach-v0", ReachEnv, max_episode_steps=10)


@dingen.ENV_REGISTRY.register("reach")
class Reach(SingleTask):
    """Its medium data heads for the goal in every other episode, and away from it in the rest."""

    def behaviour(self, quality):
        if quality == "random":
            return super().behaviour(quality)

        def act(seen, _, rng):
            signs = np.where(np.arange(len(seen)) % 2 & (quality == "medium"), -1, 1)[:, None]
            actions = np.clip(signs * (seen[:, :1] - seen[:, 1:]) / 0.3, -1, 1)
            return actions.round() if self.spec.discrete else actions

        return act


def reach_config(quality, name, settings, discrete=False):
    return {
        "env": {
            "type": "reach",
            "id": "Reach-v0",
            "options": {"discrete": discrete},
            "import_names": [__name__],
        },
        "dataset": {"quality": quality, "episodes_per_task": 300, "prompt_episodes_per_task": 0},
        "policy": {"type": name, "learn": {"learning_rate": 3e-3, "schedule": "cosine"}, **settings},
        "evaluator": {"episodes_per_task": 30},
        "pipeline": {"eval_freq": 0, "device": "cpu"},
    }
