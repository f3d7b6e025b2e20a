"""The `on_policy` collector: rollouts of the present policy, with their advantages."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from dingen.cluster.world import World
from dingen.data.windows import Batch
from dingen.envs.endless import Endless, EndlessEnvs
from dingen.envs.family import EnvFamily
from dingen.errors import TrainingError, UserError
from dingen.policies.on_policy import OnPolicy
from dingen.registry import COLLECTOR_REGISTRY
from dingen.rl.advantages import standardised
from dingen.sources.env_workers import WorkerEnvs
from dingen.sources.player import Player
from dingen.sources.rollouts import Played, RolloutCollector
from dingen.utils.seeds import derive_seed

_LARGEST_SCALED_REWARD = 10.0
_FOR_ADVANTAGES_ONLY = ("rewards", "discounted_so_far", "terminated", "ended", "next_values")


@COLLECTOR_REGISTRY.register("on_policy")
class OnPolicyCollector(RolloutCollector):
    """Plays a rollout in a vector of environments each iteration, and goes over it for a few epochs."""

    class Config(RolloutCollector.Config):
        """Settings of `on_policy`."""

        env_num: int = Field(16, ge=1)
        """Environments stepped together, over all ranks. Each episode is on a task drawn at random."""
        rollout_length: int = Field(128, ge=1)
        """Decisions in each environment in one iteration. A chunk of actions is one decision, and counts as
        all its steps even where an episode's end cuts it short."""
        epochs: int = Field(4, ge=1)
        """Passes over each rollout, in minibatches of policy.learn.batch_size."""
        workers: int = Field(0, ge=0)
        """Subprocesses that share the environments. With 0 they are stepped in this process. The steps are
        the same either way."""
        worker_timeout: float = Field(120.0, gt=0)
        """Seconds that a worker may take over one decision's steps before it counts as hung."""

    config: Config
    policy: OnPolicy

    def __init__(
        self, config: Config, family: EnvFamily, tasks: Sequence[int], policy: OnPolicy, seed: int
    ) -> None:
        super().__init__(config, family, tasks, policy, seed)
        self.steps_per_rollout = config.env_num * config.rollout_length * policy.actions_per_decision
        self._envs: Endless | None = None
        self._player: Player | None = None
        self._rollout: Batch = {}

    def join(self, world: World) -> None:
        """Take a share of the environments."""
        if self.config.env_num < world.size:
            raise UserError(
                f"collector.env_num is {self.config.env_num}, "
                f"which leaves some of the {world.size} processes "
                f"no environment. It counts those of all together, so raise it to {world.size} or more."
            )
        super().join(world)

    def play(self, done: int) -> Played:
        """Each environment has seeds and noise of its own, so no step depends on how they are divided."""
        config, env_ids = self.config, range(self.config.env_num)[self.world.share(self.config.env_num)]
        if self._player is None:
            seeds = [derive_seed(self.seed, "env", done, index) for index in env_ids]
            if config.workers:
                self._envs = WorkerEnvs(self.family, self.tasks, seeds, config.workers, config.worker_timeout)
            else:
                self._envs = EndlessEnvs(self.family, self.tasks, seeds)
            self._player = Player(self._envs, self.policy)
        generators = (
            np.random.default_rng(derive_seed(self.seed, "noise", done, index)) for index in env_ids
        )
        noise = np.stack(
            [self.policy.rollout_noise(generator, config.rollout_length) for generator in generators]
        )
        return self._player.play(torch.from_numpy(noise).to(self.policy.device))

    def minibatches(self, rollout: Batch, done: int, is_stale: bool) -> Iterator[Batch]:
        """Work out the advantages, and return the shuffled minibatches of every epoch."""
        for name in ("observations", "rewards"):
            if not rollout[name].isfinite().all():
                raise TrainingError(
                    f"The env '{self.family.config.type}' gave {name} that are NaN or infinite in iteration "
                    f"{done + 1}. Nothing was learned from them. Correct the env, then add --resume."
                )
        self._rollout = rollout = rollout | (self._rescored(rollout) if is_stale else {})
        values = rollout["values"]
        rewards, terminated, ended = (
            _for_each_agent(column, values)
            for column in (self._scaled_rewards(rollout), rollout["terminated"], rollout["ended"])
        )
        advantages = self.policy.advantage(rewards, values, rollout["next_values"], terminated, ended)
        rows = self._rows(rollout | {"advantages": advantages, "returns": advantages + values})
        return self._shuffled(
            rows, torch.Generator().manual_seed(derive_seed(self.seed, "minibatches", done))
        )

    def _scaled_rewards(self, rollout: Batch) -> Tensor:
        if not self.policy.config.scale_rewards:
            return rollout["rewards"]
        moments = self.policy.return_moments
        moments.add(rollout["discounted_so_far"].flatten())
        return (rollout["rewards"] / moments.std()).clamp(-_LARGEST_SCALED_REWARD, _LARGEST_SCALED_REWARD)

    def _rows(self, rollout: Batch) -> Batch:
        """Return what minibatches are drawn from: decisions, or with a memory whole sequences."""
        rows = {name: column for name, column in rollout.items() if name not in _FOR_ADVANTAGES_ONLY}
        if self.policy.memory_size:
            return rows
        return {name: rows[name].flatten(0, 1) for name in rows if name not in ("memory", "starts")}

    def _sizes(self, rows: Batch) -> tuple[int, int]:
        """Return the number of rows that minibatches are drawn from, and of minibatches in an epoch."""
        policy, config = self.policy, self.config
        count = len(rows["values"]) * policy.samples_per_decision
        samples = config.env_num * config.rollout_length * policy.samples_per_decision
        # Every rank needs a row of each minibatch, and with a memory a row is a whole sequence.
        return count, max(min(samples // policy.config.learn.batch_size, count // self.world.size), 1)

    @torch.no_grad()
    def _rescored(self, rollout: Batch) -> Batch:
        """Return the columns that change under the present weights.

        Clipping around older log-probabilities would undo the updates since, and older values would lose
        what the critic has learned in them.
        """
        policy, rows = self.policy, self._rows(rollout)
        count, parts = self._sizes(rows)
        size = min(-(-count // parts), policy.config.learn.micro_batch_on(policy.device) or count)
        pieces = [
            policy.rescore(policy.minibatch(rows, chosen))
            for chosen in torch.arange(count, device=policy.device).split(size)
        ]
        found = {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}
        changed = {}
        if "log_probs" in found:
            changed["behaviour_log_probs"] = rollout["log_probs"]
            changed["log_probs"] = found["log_probs"].view_as(rollout["log_probs"])
        if "values" in found:
            values = found["values"][:: policy.samples_per_decision].reshape(rollout["values"].shape)
            shifts = values - rollout["values"]
            # A successor that the rollout does not hold moves as far as the state before it.
            following = torch.cat([shifts[:, 1:], shifts[:, -1:]], dim=1)
            following = torch.where(_for_each_agent(rollout["ended"], values), shifts, following)
            changed |= {"values": values, "next_values": rollout["next_values"] + following}
        return changed

    def _shuffled(self, rows: Batch, generator: torch.Generator) -> Iterator[Batch]:
        policy, config, (count, parts) = self.policy, self.config, self._sizes(rows)
        for _ in range(config.epochs):
            for chosen in torch.randperm(count, generator=generator).to(policy.device).tensor_split(parts):
                batch = policy.minibatch(rows, chosen)
                if policy.config.standardise_advantages:
                    batch["advantages"] = standardised(batch["advantages"])
                yield batch

    def after_updates(self) -> None:
        """Let the policy's statistics follow the rollout."""
        self.policy.fit_rollout(self._rollout)
        self._rollout = {}

    def close(self) -> None:
        """Close the environments."""
        if self._envs is not None:
            self._envs.close()


def _for_each_agent(column: Tensor, values: Tensor) -> Tensor:
    """Let a team's column [N, T] broadcast against its agents' values [N, T, ...]."""
    return column.view(*column.shape, *[1] * (values.dim() - 2))
