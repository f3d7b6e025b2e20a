"""The `replay` collector: off-policy batches from a buffer that live environments fill."""

import math
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from dingen.config.base import config_error
from dingen.data.windows import Batch
from dingen.envs.family import EnvFamily
from dingen.envs.vector import TaskEnvs
from dingen.errors import UserError
from dingen.policies.actor import Actor, Briefing
from dingen.policies.base import Policy
from dingen.registry import COLLECTOR_REGISTRY
from dingen.sources.base import Collector
from dingen.utils.seeds import derive_seed
from dingen.utils.system.memory import machine_memory, size_text

_INFO = "info/"
# Fewer steps hold little but the starts of episodes, whose variance is far too small to scale by.
_LEAST_STEPS_FOR_STATISTICS = 1000


class ReplayBuffer:
    """Keeps the newest `capacity` rows of named columns."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.added = 0
        self._columns: dict[str, np.ndarray] = {}

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(self, rows: Mapping[str, np.ndarray]) -> None:
        """Append the same number of rows to every column."""
        count = len(next(iter(rows.values())))
        places = (self.added + np.arange(count)) % self.capacity
        for name, values in rows.items():
            if name not in self._columns:
                self._columns[name] = np.zeros((self.capacity, *values.shape[1:]), values.dtype)
            self._columns[name][places] = values
        self.added += count

    def sample(self, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Draw rows uniformly, with replacement."""
        rows = rng.integers(len(self), size=count)
        return {name: column[rows] for name, column in self._columns.items()}

    def oldest_first(self) -> dict[str, np.ndarray]:
        """Return all rows in the order that `add` would need to rebuild this buffer."""
        rows = np.arange(self.added - len(self), self.added) % self.capacity
        return {name: column[rows] for name, column in self._columns.items()}


@COLLECTOR_REGISTRY.register("replay")
class ReplayCollector(Collector):
    """Steps a vector of environments into a replay buffer, and draws transitions from it.

    A batch has `observations`, `actions`, `rewards`, `next_observations`, `terminated` and
    `task_parameters`. It serves policies with no memory.
    """

    class Config(Collector.Config):
        """Settings of `replay`."""

        env_num: int = Field(8, ge=1)
        """Environments stepped together. Each episode is on a task drawn at random."""
        iters_per_step: int = Field(2, ge=1)
        """Training iterations after each step of all environments."""
        action_repeat: int = Field(1, ge=1)
        """Steps for which each action is held. They count as one, with their rewards summed. Where a step
        is too short for one action to matter, this speeds learning. Evaluation holds no action."""
        random_steps: int = Field(4000, ge=0)
        """Environment steps with uniform actions before training starts."""
        action_noise: float = Field(0.0, ge=0)
        """The standard deviation of Gaussian noise on continuous actions, where their range is [-1, 1]. It is
        0.1 for td3bc and rebrac, which do not explore by themselves."""
        capacity: int = Field(500_000, ge=1)
        """Transitions kept in the buffer. Checkpoints hold them too."""
        relabel: float = Field(0.0, ge=0, le=1)
        """The chance that a drawn transition gets another task and that task's reward. The family must
        define `reward`."""

        @model_validator(mode="after")
        def _relabels_single_steps(self) -> Self:
            if self.relabel and self.action_repeat > 1:
                raise config_error("relabel", "cannot be combined with action_repeat above 1. Set it to 0.")
            return self

    config: Config
    family: EnvFamily
    policy: Policy

    def __init__(
        self, config: Config, family: EnvFamily, tasks: Sequence[int], policy: Policy, seed: int
    ) -> None:
        super().__init__(config, family, tasks, policy, seed)
        if config.relabel and not family.reward_keys:
            raise UserError(
                f"collector.relabel is {config.relabel}, but the env '{family.config.type}' cannot work out "
                "another task's reward. Set it to 0."
            )
        if config.action_noise and family.spec.discrete:
            raise UserError("collector.action_noise is set, but the env's actions are discrete. Remove it.")
        if (
            family.spec.cameras
            and (size := 8 * config.capacity * math.prod(family.spec.observation_shape)) > machine_memory()
        ):
            raise UserError(
                f"A replay buffer of these images would take {size_text(size)}, more than the memory. "
                "Lower collector.capacity, or policy.image_encoder.image_size."
            )
        self.buffer = ReplayBuffer(config.capacity)
        self._envs = TaskEnvs(family, config.env_num)
        self._actor: Actor | None = None
        self._rewards = np.zeros(config.env_num)
        self._returns = np.zeros(config.env_num)
        self._finished_returns: list[float] = []

    def next_batch(self, done: int) -> Batch:
        """Catch up on environment steps, then draw from the buffer."""
        is_scaled = done > 0 and self.env_step >= _LEAST_STEPS_FOR_STATISTICS
        rng, policy = self._catch_up(done), self.policy
        if not (is_scaled or policy.config.init_from):
            observations = torch.from_numpy(self.buffer.oldest_first()["observations"])
            encoder = policy.observation_scaler
            encoder.fit(encoder.measured(observations).flatten(0, 1).numpy())
        if done == 0 and self.config.random_steps and not policy.config.init_from:
            policy.fit_first_steps(self._as_batch(self.buffer.oldest_first(), rng))
        return self._as_batch(self.buffer.sample(policy.config.learn.batch_size, rng), rng)

    def _catch_up(self, done: int) -> np.random.Generator:
        """Take the steps that are due after `done` iterations, and return that iteration's generator."""
        config, rng = self.config, np.random.default_rng(derive_seed(self.seed, "replay", done))
        while self.env_step < config.random_steps + (done // config.iters_per_step + 1) * config.env_num:
            self._step(rng)
        return rng

    def _as_batch(self, rows: dict[str, np.ndarray], rng: np.random.Generator) -> Batch:
        config = self.config
        tasks = rows.pop("tasks")
        info = {key: rows.pop(_INFO + key) for key in self.family.reward_keys}
        if config.relabel:
            tasks = np.where(
                rng.random(len(tasks)) < config.relabel, rng.choice(self.tasks, len(tasks)), tasks
            )
            rows["rewards"] = self.family.reward(info, self.family.parameters[tasks]).astype(np.float32)
        rows["task_parameters"] = self.family.parameters[tasks].astype(np.float32)
        return {name: torch.from_numpy(column).to(self.policy.device) for name, column in rows.items()}

    def _step(self, rng: np.random.Generator) -> None:
        envs = self._envs
        if (idle := ~envs.running).any():
            self._returns[idle], self._rewards[idle], self._actor = 0.0, 0.0, None
        envs.begin(
            lambda index: (
                int(rng.choice(self.tasks)),
                derive_seed(self.seed, "episode", self.env_step, index),
            )
        )
        observations = envs.observations.copy()
        actions = self._act(observations, rng).astype(np.float32)
        self._rewards, terminated, ended, infos = envs.step(*[actions] * self.config.action_repeat)
        rows = {
            "observations": observations,
            "actions": actions,
            "rewards": self._rewards.astype(np.float32),
            "next_observations": envs.observations,
            "terminated": terminated,
            "tasks": envs.tasks,
        }
        for key in self.family.reward_keys:
            rows[_INFO + key] = np.array([info[key] for info in infos], dtype=np.float32)
        self.buffer.add(rows)
        self.env_step += len(actions)
        self._returns += self._rewards
        self._finished_returns += self._returns[ended].tolist()

    def _act(self, observations: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        tasks = self._envs.tasks.tolist()
        parameters = self.family.parameters[tasks]
        if self.env_step < self.config.random_steps:
            return EnvFamily.behaviour(self.family, "random")(observations, parameters, rng)
        if self._actor is None:
            seeds = [derive_seed(self.seed, "actor", self.env_step, index) for index in range(len(tasks))]
            told = parameters if self.policy.needs_task_parameters else None
            self._actor = self.policy.actor(Briefing(tasks, seeds, task_parameters=told, explore=True))
        self.policy.eval()
        actions, spec = self._actor(observations, self._rewards), self.family.spec
        if not self.config.action_noise:
            return actions
        std = self.config.action_noise * self.policy.action_scaler.get_buffer("radius").cpu().numpy()
        return spec.checked(actions + rng.normal(0.0, std, actions.shape), len(actions))

    def iterations_for(self, env_step: int) -> int:
        """Return the number of iterations by which that many environment steps have been taken."""
        config = self.config
        if env_step <= config.random_steps:
            raise UserError(
                f"--env-step (pipeline.env_step) is {env_step}, so the run would end within the "
                f"{config.random_steps} steps of collector.random_steps. Raise the one or lower the other."
            )
        return -(-(env_step - config.random_steps) // config.env_num) * config.iters_per_step

    def take_metrics(self) -> list[tuple[str, float]]:
        """Return the returns of the episodes that have just ended."""
        finished, self._finished_returns = self._finished_returns, []
        return [("train_return", value) for value in finished]

    def state_dict(self) -> dict[str, Tensor]:
        """Return the buffer and the step count. Episodes under way are not kept."""
        columns = {name: torch.from_numpy(column) for name, column in self.buffer.oldest_first().items()}
        return {**columns, "env_step": torch.tensor(self.env_step)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Refill the buffer."""
        self.env_step = int(state["env_step"])
        if self.env_step:
            self.buffer.add({name: column.numpy() for name, column in state.items() if name != "env_step"})

    def close(self) -> None:
        """Close the environments."""
        self._envs.close()
