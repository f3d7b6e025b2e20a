"""The `groups` collector: several responses to each of a few prompts, with their rewards."""

import logging
import time
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from pydantic import Field, model_validator

from dingen.config.base import config_error
from dingen.data.windows import Batch
from dingen.errors import UserError
from dingen.policies.generative.group_policy import GroupPolicy
from dingen.prompts import Prompt
from dingen.registry import COLLECTOR_REGISTRY
from dingen.rl.group_advantages import carries_signal
from dingen.sources.rollouts import Played, RolloutCollector
from dingen.tasks.prompted.task import PromptTask
from dingen.utils.seeds import derive_seed

_log = logging.getLogger(__name__)

# Fewer may lack a signal by chance, in a run that goes on to learn.
_GROUPS_BEFORE_WARNING = 32


@COLLECTOR_REGISTRY.register("groups")
class GroupCollector(RolloutCollector):
    """Samples a group of responses for each of a few prompts, and compares them within it.

    A response counts as one environment step.
    """

    class Config(RolloutCollector.Config):
        """Settings of `groups`."""

        group_size: int = Field(8, ge=2)
        """Responses to each prompt. One alone could be compared with nothing."""
        batches: int = Field(1, ge=1)
        """How many batches of policy.learn.batch_size prompts an iteration samples before it learns."""
        epochs: int = Field(1, ge=1)
        """Passes over them. Only with more than one update an iteration does the clip range matter."""
        drop_groups_without_signal: bool = True
        """Whether groups whose rewards are all equal are left out of the updates, which saves their time."""

        @model_validator(mode="after")
        def _holds_prompts_out(self) -> Self:
            if self.all_tasks:
                raise config_error(
                    "all_tasks",
                    "is for a family of tasks, and held-out prompts are never trained on. Remove it.",
                )
            return self

    config: Config
    family: PromptTask
    policy: GroupPolicy

    def __init__(
        self, config: Config, family: PromptTask, tasks: Sequence[int], policy: GroupPolicy, seed: int
    ) -> None:
        super().__init__(config, family, tasks, policy, seed)
        if not family.rewards:
            raise UserError(
                "env.rewards is empty, so there is nothing to learn from. `dingen -q reward` lists some."
            )
        self._prompt_count = config.batches * policy.config.learn.batch_size
        self.steps_per_rollout = self._prompt_count * config.group_size
        self._flat_rewards: list[float] | None = []
        """The one reward of each group so far. None once a group has had a signal, or the user a warning."""

    def prompts_of(self, done: int) -> list[Prompt]:
        """Return an iteration's prompts. Each pass over all of them has an order of its own."""
        prompts = self.family.training_prompts
        places = [
            divmod(done * self._prompt_count + index, len(prompts)) for index in range(self._prompt_count)
        ]
        orders = {
            epoch: np.random.default_rng(derive_seed(self.seed, "prompts", epoch)).permutation(len(prompts))
            for epoch in {epoch for epoch, _ in places}
        }
        return [prompts[orders[epoch][place]] for epoch, place in places]

    def play(self, done: int) -> Played:
        """Generate and judge this rank's share. No response depends on how the prompts are divided."""
        share, size, began = self.world.share(self._prompt_count), self.config.group_size, time.perf_counter()
        seeds = [derive_seed(self.seed, "responses", done, index) for index in range(self._prompt_count)]
        in_bf16 = self.family.medium == "text" and getattr(self.policy, "uses_bf16", False)
        # Autocast keeps each rounded weight until it ends, which would put a sharded model together again.
        is_whole = not any(hasattr(weight, "placements") for weight in self.policy.parameters())  # type: ignore[attr-defined]
        rounding = torch.autocast(self.policy.device.type, torch.bfloat16, in_bf16, cache_enabled=is_whole)
        with rounding:
            responses, kept = self.policy.generate(self.prompts_of(done)[share], seeds[share], size)
        metrics = [("seconds/sampling", (sampled := time.perf_counter()) - began)]
        judgement = self.family.judge(responses)
        rewards, successes = (torch.from_numpy(values).view(-1, size) for values in judgement[:2])
        by_response: dict[str, Any] = {"reward": judgement.rewards, "accuracy": judgement.successes}
        by_response |= {"length": responses.lengths} if responses.lengths else {}
        by_response |= {
            f"reward/{name}": values for name, values in judgement.parts.items() if len(judgement.parts) > 1
        }
        for name, values in by_response.items():
            metrics += [(name, mean) for mean in np.asarray(values).reshape(-1, size).mean(1).tolist()]
        metrics += [
            ("groups_without_signal", share) for share in (~carries_signal(rewards)).double().tolist()
        ]
        metrics.append(("seconds/rewards", time.perf_counter() - sampled))
        return Played(kept | {"rewards": rewards, "successes": successes}, metrics)

    def minibatches(self, rollout: Batch, done: int, is_stale: bool) -> Iterator[Batch]:
        """Work out the advantages. If no group carries a signal there is no update, on any rank."""
        config, rows = self.config, dict(rollout)
        rewards, successes = rows.pop("rewards"), rows.pop("successes")
        self._watch_for_signal(rewards)
        rows["advantages"] = self.policy.advantage(rewards, successes).float()
        rows["counted"] = carries_signal(rewards) | (not config.drop_groups_without_signal)
        rows = {name: column[rows["counted"]] for name, column in rows.items()}
        if not (count := len(rows["counted"])):
            return iter(())
        parts = -(-count // self.policy.config.learn.batch_size)
        if is_stale:
            rows["behaviour_log_probs"] = rows.pop("log_probs")
            if parts * config.epochs > 1:
                rows["log_probs"] = self._rescored(rows)
        generator = torch.Generator().manual_seed(derive_seed(self.seed, "minibatches", done))
        orders = [torch.randperm(count, generator=generator) for _ in range(config.epochs)]
        return (self._minibatch(rows, chosen) for order in orders for chosen in order.tensor_split(parts))

    def _watch_for_signal(self, rewards: torch.Tensor) -> None:
        if self._flat_rewards is None or carries_signal(rewards).any():
            self._flat_rewards = None
            return
        self._flat_rewards += rewards[:, 0].tolist()
        if len(self._flat_rewards) >= _GROUPS_BEFORE_WARNING:
            self._warn_of_no_signal()

    def _warn_of_no_signal(self) -> None:
        rewards, self._flat_rewards = self._flat_rewards, None
        if rewards and self.world.rank == 0:
            low, high = min(rewards), max(rewards)
            _log.warning(
                "No group has had any signal to learn from: within each of the last %d, all responses got "
                "the same reward (%s). Check that env.rewards (%s) can tell them apart, and that the prompts "
                "are neither too hard nor too easy.",
                len(rewards),
                f"{low:g}" if low == high else f"from {low:g} to {high:g}",
                ", ".join(self.family.rewards),
            )

    def close(self) -> None:
        """Warn of a run without any signal that was too short to be warned of earlier."""
        self._warn_of_no_signal()

    @torch.no_grad()
    def _rescored(self, rows: Batch) -> torch.Tensor:
        learn = self.policy.config.learn
        size = learn.micro_batch_on(self.policy.device) or learn.batch_size
        pieces = torch.arange(len(rows["counted"])).split(size)
        return torch.cat(
            [self.policy.log_probs({name: rows[name][piece] for name in rows}) for piece in pieces]
        )

    def _minibatch(self, rows: Batch, chosen: torch.Tensor) -> Batch:
        """Give a rank that would have no row one that does not count, so that it joins in the sum."""
        padded = torch.cat([chosen, chosen[:1].repeat(max(self.world.size - len(chosen), 0))])
        batch = {name: column[padded] for name, column in rows.items()}
        batch["counted"][len(chosen) :] = False
        return batch
