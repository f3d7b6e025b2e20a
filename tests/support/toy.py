"""A task family that needs no simulator, and small builders on it."""

import gymnasium
import numpy as np

import dingen
from dingen.config.validate import validate_section


class ToyEnv(gymnasium.Env):
    """A point on a line is paid for being near a goal. Column 1 is constant, and actions span -2 to 2."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gymnasium.spaces.Box(-2.0, 2.0, (1,))

    def __init__(self, goal, wall=np.inf):
        self.goal, self.wall = goal, wall

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-0.1, 0.1)
        return np.array([self.x, 0.0], dtype=np.float32), {}

    def step(self, action):
        self.x += 0.2 * float(action[0])
        observation = np.array([self.x, 0.0], dtype=np.float32)
        return observation, -abs(self.x - self.goal), bool(self.x > self.wall), False, {"x": self.x}


@dingen.ENV_REGISTRY.register("toy")
class Toy(dingen.TaskFamily):
    """Ten goals on a line."""

    class Config(dingen.TaskFamily.Config):
        wall: float = 1e9
        """Passing it terminates the episode."""

    tasks = tuple(np.linspace(-1, 1, 10))
    test_tasks = (2, 7)
    episode_length = 12
    is_self_contained = True
    reward_keys = ("x",)
    gauge = dingen.Gauge("x", "position", "m", target=float)

    def make_env(self, parameters):
        return ToyEnv(parameters, self.config.wall)

    def reward(self, info, parameters):
        return -np.abs(info["x"] - parameters[:, 0])

    def behaviour(self, quality):
        if quality == "random":
            return super().behaviour(quality)
        gain = 4.0 if quality == "expert" else 1.0
        return lambda seen, goals, rng: gain * (goals - seen[:, :1]) + rng.normal(0, 0.1, goals.shape)


def toy_config():
    return {
        "exp_name": "toy",
        "env": {"type": "toy", "import_names": ["tests.support.toy"]},
        "dataset": {"episodes_per_task": 6, "prompt_episodes_per_task": 2},
        "policy": {
            "type": "prompt_dt",
            "context_length": 3,
            "prompt_length": 2,
            "model": {"width": 16, "layers": 2},
            "learn": {"batch_size": 16, "learning_rate": 3e-3},
        },
        "evaluator": {"episodes_per_task": 2},
        "pipeline": {"train_iter": 12, "log_freq": 4, "eval_freq": 0, "save_freq": 6, "device": "cpu"},
    }


def toy_family(**settings):
    return Toy(Toy.Config(type="toy", **settings))


def build_policy(name, spec=None, **settings):
    return dingen.POLICY_REGISTRY.build(
        validate_section("policy", {"type": name, **settings}), spec or toy_family().spec
    )


def marked_episode(task, number, length=12, is_prompt=False):
    """Column 0 names the task and the episode, column 1 the step, and the reward is the step plus 1."""
    steps = np.arange(length)
    observations = np.stack([np.full(length, 100 * task + number + 50 * is_prompt), steps], axis=1)
    return dingen.Episode(observations, np.sin(steps + task)[:, None], steps + 1.0, task, is_prompt=is_prompt)


def marked_store(tasks=range(10), lengths=(12, 12), prompts=2):
    episodes = [
        marked_episode(task, number, length) for task in tasks for number, length in enumerate(lengths)
    ]
    episodes += [marked_episode(task, number, is_prompt=True) for task in tasks for number in range(prompts)]
    return dingen.EpisodeStore.from_episodes(episodes)
