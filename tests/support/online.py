"""Small on-policy runs, and an environment that can go wrong."""

import os
import signal
import time

import gymnasium
import numpy as np

import dingen
from dingen.config.validate import validate_section
from tests.support.toy import toy_family

SMALL_DIFFUSION = {"model": {"width": 16, "layers": 1}, "diffusion": {"process": {"steps": 5}}}


class CountingEnv(gymnasium.Env):
    """It observes its step and a number drawn for the episode. Step t pays t, whatever the action."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gymnasium.spaces.Box(-1.0, 1.0, (1,))

    def __init__(self, terminates_at=None, mishap=None, after=0, marker=None):
        self.terminates_at, self.mishap, self.left, self.marker = terminates_at, mishap, after, marker

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.mark = 0, self.np_random.random()
        return np.array([0, self.mark], np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.t, self.left = self.t + 1, self.left - 1
        reward = self.go_wrong() if self.mishap and self.left < 0 else self.t
        return np.array([self.t, self.mark], np.float32), reward, self.t == self.terminates_at, False, {}

    def go_wrong(self):
        """With a marker, only the first environment to get here goes wrong."""
        try:
            if self.marker:
                os.mkdir(self.marker)
        except FileExistsError:
            return self.t
        if self.mishap == "raise":
            raise RuntimeError("the simulator broke")
        if self.mishap == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.mishap == "hang":
            time.sleep(600)
        return float("nan")


gymnasium.register("Counting-v0", CountingEnv, max_episode_steps=5)


def counting_family(**options):
    return dingen.ENV_REGISTRY.build(
        validate_section("env", {"type": "gym", "id": "Counting-v0", "options": options})
    )


def counting_config(**options):
    """An iteration takes 8 steps in each environment, and an evaluation 5."""
    return {
        "env": {"type": "gym", "id": "Counting-v0", "options": options, "import_names": [__name__]},
        "policy": {"type": "ppo", "model": {"hidden_sizes": [8]}, "learn": {"batch_size": 8}},
        "collector": {"env_num": 2, "rollout_length": 8, "epochs": 1},
        "evaluator": {"episodes_per_task": 1},
        "pipeline": {"train_iter": 5, "log_freq": 1, "device": "cpu", "threads": 1},
    }


def collector_for(policy, family=None, **settings):
    config, family = validate_section("collector", {"type": "on_policy", **settings}), family or toy_family()
    return dingen.COLLECTOR_REGISTRY.build(config, family, list(family.task_ids)[:2], policy, 0)
