"""The `replay` collector: off-policy batches from a buffer that live environments fill."""

from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from dingen.config.base import config_error
from dingen.sources.buffer import ReplayBuffer
from dingen.data.windows import Batch
from dingen.envs.family import TaskFamily
from dingen.envs.vector import TaskEnvs
from dingen.errors import UserError
from dingen.models.team import Team
from dingen.policies.actor import Actor, Briefing
from dingen.policies.base import Policy
from dingen.registry import COLLECTOR_REGISTRY
from dingen.sources.base import Collector
from dingen.utils.seeds import derive_seed

_INFO = "info/"
# Fewer steps hold little but the starts of episodes, whose spread is far too small to scale by.
_LEAST_STEPS_FOR_STATISTICS = 1000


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

    def __init__(
        self, config: Config, family: TaskFamily, tasks: Sequence[int], policy: Policy, seed: int
    ) -> None:
        super().__init__(config, family, tasks, policy, seed)
        if config.relabel and not family.reward_keys:
            raise UserError(
                f"collector.relabel is {config.relabel}, but the env '{family.config.type}' cannot work out "
                "another task's reward. Set it to 0."
            )
        self.buffer = ReplayBuffer(config.capacity)
        self._envs = TaskEnvs(family, config.env_num)
        self._actor: Actor | None = None
        self._rewards = np.zeros(config.env_num)
        self._returns = np.zeros(config.env_num)
        self._finished_returns: list[float] = []

    def next_batch(self, done: int) -> Batch:
        """Catch up on environment steps, then draw from the buffer."""
        config = self.config
        rng = np.random.default_rng(derive_seed(self.seed, "replay", done))
        is_scaled = done > 0 and self.env_step >= _LEAST_STEPS_FOR_STATISTICS
        while self.env_step < config.random_steps + (done // config.iters_per_step + 1) * config.env_num:
            self._step(rng)
        if not (is_scaled or self.policy.config.init_from):
            self._fit_observation_scaler()
        if done == 0 and config.random_steps and not self.policy.config.init_from:
            self.policy.fit_first_steps(self._as_batch(self.buffer.oldest_first(), rng))
        return self._as_batch(self.buffer.sample(self.policy.config.learn.batch_size, rng), rng)

    def _fit_observation_scaler(self) -> None:
        observations = torch.from_numpy(self.buffer.oldest_first()["observations"])
        self.policy.observation_scaler.fit(
            Team(self.policy.spec).features(observations).flatten(0, 1).numpy()
        )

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
        for index in np.flatnonzero(~envs.running).tolist():
            envs.reset(
                index, int(rng.choice(self.tasks)), derive_seed(self.seed, "episode", self.env_step, index)
            )
            self._returns[index] = self._rewards[index] = 0.0
            self._actor = None
        observations = envs.observations.copy()
        actions = self._act(observations, rng).astype(np.float32)
        held = [envs.step(actions) for _ in range(self.config.action_repeat)]
        rewards = np.sum([steps.rewards for steps in held], axis=0)
        rows = {
            "observations": observations,
            "actions": actions,
            "rewards": rewards.astype(np.float32),
            "next_observations": envs.observations,
            "terminated": np.any([steps.terminated for steps in held], axis=0),
            "tasks": envs.tasks,
        }
        for key in self.family.reward_keys:
            rows[_INFO + key] = np.array([info[key] for info in held[0].infos], dtype=np.float32)
        self.buffer.add(rows)
        self.env_step += len(actions)
        self._rewards = rewards
        self._returns += rewards
        self._finished_returns += self._returns[~envs.running].tolist()

    def _act(self, observations: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        tasks = self._envs.tasks.tolist()
        parameters = self.family.parameters[tasks]
        if self.env_step < self.config.random_steps:
            return TaskFamily.behaviour(self.family, "random")(observations, parameters, rng)
        if self._actor is None:
            seeds = [derive_seed(self.seed, "actor", self.env_step, index) for index in range(len(tasks))]
            told = parameters if self.policy.needs_task_parameters else None
            self._actor = self.policy.actor(Briefing(tasks, seeds, task_parameters=told, explore=True))
        self.policy.eval()
        return self._actor(observations, self._rewards)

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
