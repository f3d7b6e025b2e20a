"""The `replay` collector: off-policy batches from a buffer that live environments fill."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from dingen.data.replay import ReplayBuffer
from dingen.data.windows import Batch
from dingen.envs.family import TaskFamily
from dingen.envs.vector import TaskEnvs
from dingen.errors import UserError
from dingen.pipelines.sources import Collector
from dingen.policies.actor import Actor, Briefing
from dingen.policies.base import Policy
from dingen.registry import COLLECTOR_REGISTRY
from dingen.utils.seeds import derive_seed

_INFO = "info/"


@COLLECTOR_REGISTRY.register("replay")
class ReplayCollector(Collector):
    """Steps a vector of environments into a replay buffer, and draws transitions from it.

    A batch has `observations`, `actions`, `next_observations`, `terminated` and `task_parameters`. Each
    transition spans `steps` [B] steps, at most the policy's n `transition_steps`, and `rewards` [B, n]
    is zero after those. It serves policies with no memory.
    """

    class Config(Collector.Config):
        """Settings of `replay`."""

        env_num: int = Field(8, ge=1)
        """Environments stepped together. Each episode is on a task drawn at random."""
        iters_per_step: int = Field(2, ge=1)
        """Training iterations after each step of all environments."""
        random_steps: int = Field(4000, ge=0)
        """Environment steps with uniform actions before training starts."""
        capacity: int = Field(500_000, ge=1)
        """Transitions kept in the buffer. Checkpoints hold them too."""
        relabel: float = Field(0.0, ge=0, le=1)
        """The chance that a drawn transition gets another task and that task's reward. The family must
        define `reward`."""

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
        while self.env_step < config.random_steps + (done // config.iters_per_step + 1) * config.env_num:
            self._step(rng)
        if done == 0 and config.random_steps and not self.policy.config.init_from:
            rows = {name: column[:, None] for name, column in self.buffer.oldest_first().items()}
            self.policy.fit_first_steps(self._as_batch(rows, np.ones_like(rows["ended"]), rng))
        size, span = self.policy.config.learn.batch_size, self.policy.transition_steps
        return self._as_batch(*self.buffer.sample(size, rng, span, config.env_num), rng)

    def _as_batch(self, rows: dict[str, np.ndarray], exists: np.ndarray, rng: np.random.Generator) -> Batch:
        """Join runs of steps [B, n, ...] into transitions, each cut short at its episode's end."""
        real = exists & (rows["ended"].cumsum(1) == rows["ended"])
        steps, tasks, rewards = real.sum(1), rows["tasks"][:, 0], rows["rewards"]
        if relabel := self.config.relabel:
            tasks = np.where(rng.random(len(tasks)) < relabel, rng.choice(self.tasks, len(tasks)), tasks)
            info = {key: np.concatenate(rows[_INFO + key]) for key in self.family.reward_keys}
            paid = self.family.reward(info, self.family.parameters[tasks.repeat(real.shape[1])])
            rewards = paid.astype(np.float32).reshape(real.shape)
        last = np.arange(len(steps)), steps - 1
        batch = {
            "observations": rows["observations"][:, 0],
            "actions": rows["actions"][:, 0],
            "rewards": rewards * real,
            "steps": steps,
            "next_observations": rows["next_observations"][last],
            "terminated": rows["terminated"][last],
            "task_parameters": self.family.parameters[tasks].astype(np.float32),
        }
        return {name: torch.from_numpy(column).to(self.policy.device) for name, column in batch.items()}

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
        steps = envs.step(actions)
        rows = {
            "observations": observations,
            "actions": actions,
            "rewards": steps.rewards.astype(np.float32),
            "next_observations": envs.observations,
            "terminated": steps.terminated,
            "ended": ~envs.running,
            "tasks": envs.tasks,
        }
        for key in self.family.reward_keys:
            rows[_INFO + key] = np.array([info[key] for info in steps.infos], dtype=np.float32)
        self.buffer.add(rows)
        self.env_step += len(actions)
        self._rewards = steps.rewards
        self._returns += steps.rewards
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
        """Refill the buffer. The episodes that were under way end where it does."""
        self.env_step = int(state["env_step"])
        if self.env_step:
            rows = {name: column.numpy().copy() for name, column in state.items() if name != "env_step"}
            rows["ended"][-self.config.env_num :] = True
            self.buffer.add(rows)

    def close(self) -> None:
        """Close the environments."""
        self._envs.close()
