"""Playing a fixed number of decisions in environments whose episodes go on from rollout to rollout."""

import time

import numpy as np
import torch
from torch import Tensor

from dingen.envs.endless import Endless, Outcome
from dingen.policies.on_policy import Choice, OnPolicy
from dingen.sources.rollouts import Played
from dingen.utils.system.graphs import graphed_for


class Player:
    """Holds what outlasts a rollout: the observations, the policy's memory, and the returns so far."""

    def __init__(self, envs: Endless, policy: OnPolicy) -> None:
        self._envs, self._policy = envs, policy
        self._explore = graphed_for(policy, policy.explore_once, "Acting")
        self._observations = self._tensor(envs.start())
        count = len(self._observations)
        self._memory = torch.zeros(count, policy.memory_size, device=policy.device)
        self._starts = np.ones(count, dtype=bool)
        self._returns, self._discounted = np.zeros(count), np.zeros(count)

    @torch.no_grad()
    def play(self, noise: Tensor) -> Played:
        """Take a decision for each of the T entries of `noise` [N, T, ...]. Columns are [N, T, ...]."""
        began, env_seconds, first_memory = time.perf_counter(), 0.0, self._memory
        decisions, results, finished = [], [], []
        bootstraps: dict[int, Tensor] = {}
        for step, step_noise in enumerate(noise.unbind(1)):
            choice: Choice = self._explore(self._observations, self._memory, step_noise)
            chunks, before = choice.actions.cpu().numpy(), time.perf_counter()
            outcome = self._envs.step(chunks)
            env_seconds += time.perf_counter() - before
            decisions.append({"observations": self._observations, "values": choice.values, **choice.kept})
            if step == noise.shape[1] - 1 or (outcome.ended & ~outcome.terminated).any():
                bootstraps[step] = self._policy.values(self._tensor(outcome.successors), choice.memory)
            results.append(self._results(outcome))
            finished += self._returns[outcome.ended].tolist()
            self._advance(outcome, choice.memory)
        columns = {name: torch.stack([row[name] for row in decisions], dim=1) for name in decisions[0]}
        columns |= {name: self._tensor(np.stack([row[name] for row in results], 1)) for name in results[0]}
        columns["next_values"] = _next_values(columns["values"], columns["ended"], bootstraps)
        seconds = [
            ("seconds/env", env_seconds),
            ("seconds/sampling", time.perf_counter() - began - env_seconds),
        ]
        return Played(
            columns | {"memory": first_memory}, [*(("train_return", value) for value in finished), *seconds]
        )

    def _results(self, outcome: Outcome) -> dict[str, np.ndarray]:
        self._returns += outcome.rewards
        self._discounted = self._policy.advantage.config.discount * self._discounted + outcome.rewards
        return {
            "rewards": outcome.rewards.astype(np.float32),
            "discounted_so_far": self._discounted.astype(np.float32),
            "terminated": outcome.terminated,
            "ended": outcome.ended,
            "starts": self._starts,
        }

    def _advance(self, outcome: Outcome, memory: Tensor) -> None:
        self._observations, self._starts = self._tensor(outcome.observations), outcome.ended
        self._returns[outcome.ended] = self._discounted[outcome.ended] = 0.0
        if self._policy.memory_size:
            self._memory = memory.masked_fill(self._tensor(outcome.ended)[:, None], 0.0)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._policy.device)


def _next_values(values: Tensor, ended: Tensor, bootstraps: dict[int, Tensor]) -> Tensor:
    """Return the value of each step's true successor. After a true end it is unused, and arbitrary."""
    following = torch.cat([values[:, 1:], bootstraps[values.shape[1] - 1][:, None]], dim=1)
    for step, final_values in bootstraps.items():
        following[ended[:, step], step] = final_values[ended[:, step]]
    return following
