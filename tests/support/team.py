"""A small cooperative game, and a PettingZoo module with agents that differ."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from pettingzoo import ParallelEnv

import dingen
from dingen.config.validate import validate_section


class RelayEnv(dingen.MultiAgentEnv):
    """Agent 0 alone sees a sign, and all are paid for showing it. Action 2 is legal at odd steps only.

    With `once`, the sign is seen at the first step alone.
    """

    def __init__(self, config):
        super().__init__(config.agents, 2, Box(-1, 1, (2,)) if config.continuous else Discrete(3))
        self.config = config

    def observe(self):
        is_shown = not (self.config.once and self.step_count)
        if is_shown:
            self.sign = self.np_random.choice([-1, 1])
        seen = self.np_random.normal(0, 0.1, (self.agents, 2))
        seen[0, 0] += self.sign * is_shown
        return seen

    def begin(self, seed):
        return self.observe()

    def legal_actions(self):
        return [[1, 1, self.step_count % 2 == 1]] * self.agents

    def advance(self, actions):
        assert self.action_space.contains(actions)
        assert self.config.continuous or self.step_count % 2 == 0 or 2 not in actions
        shown = actions[:, 0] if self.config.continuous else np.array([-1, 1, 0])[actions]
        reward = np.mean(shown * self.sign)
        return dingen.TeamStep(
            self.observe(), reward, terminated=self.np_random.random() < self.config.hazard
        )


@dingen.ENV_REGISTRY.register("relay")
class Relay(dingen.TaskFamily):
    """The best return is 4."""

    class Config(dingen.TaskFamily.Config):
        agents: int = 3
        """The team's size."""
        continuous: bool = False
        """Whether actions are real numbers."""
        once: bool = False
        """Whether the sign must be remembered."""
        hazard: float = 0.0
        """The chance that a step ends the episode."""

    tasks, test_tasks, episode_length = ((),), (0,), 4
    tests_on_training_tasks, default_evaluator = True, "episodes"

    def make_env(self, parameters):
        return RelayEnv(self.config)


def relay_family(**settings):
    return dingen.ENV_REGISTRY.build(validate_section("env", {"type": "relay", **settings}))


def relay_config(policy=None, **env):
    return {
        "env": {"type": "relay", "import_names": [__name__], **env},
        "policy": {
            "type": "sable",
            "model": {"width": 16},
            "advantage": {"discount": 0.5},
            "learn": {"batch_size": 64, "learning_rate": 5e-3},
            **(policy or {}),
        },
        "collector": {"env_num": 16, "rollout_length": 8, "epochs": 2},
        "evaluator": {"episodes_per_task": 30},
        "pipeline": {"train_iter": 4, "log_freq": 1, "eval_freq": 0, "device": "cpu", "threads": 1},
    }


class Unlike(ParallelEnv):
    """`short` is done after one step and `long` after three. Each pays its action, or the sum of it."""

    possible_agents = ("short", "long")
    max_cycles = 9

    def __init__(self, continuous=False, terminates=False):
        self.continuous, self.terminates = continuous, terminates

    def observation_space(self, agent):
        masked = Dict(observation=Box(0, 9, (3,)), action_mask=Box(0, 1, (4,), np.int8))
        return masked if agent == "long" else Discrete(2)

    def action_space(self, agent):
        if self.continuous:
            return Box(0, 10, (2, 2)) if agent == "long" else Box(-4, 4, (1,))
        return Discrete(4) if agent == "long" else Discrete(2, start=5)

    def observe(self):
        seen = {
            "short": 1,
            "long": {"observation": np.full(3, self.t), "action_mask": np.array([1, 0, 1, 1])},
        }
        return {name: seen[name] for name in self.agents}

    def reset(self, seed=None, options=None):
        self.agents, self.t = list(self.possible_agents), 0
        return self.observe(), {"short": {"action_mask": np.array([0, 1])}, "long": {}}

    def step(self, actions):
        assert list(actions) == self.agents
        assert all(self.action_space(name).contains(action) for name, action in actions.items())
        self.t += 1
        terminations = {name: name == "short" or (self.terminates and self.t == 3) for name in self.agents}
        truncations, seen = dict.fromkeys(self.agents, self.t == 3), self.observe()
        self.agents = [name for name in self.agents if not (terminations[name] or truncations[name])]
        return seen, {name: np.sum(own) for name, own in actions.items()}, terminations, truncations, {}


parallel_env = Unlike
