"""Advantage estimators: how much better an action did than was expected."""

import torch
from pydantic import Field
from torch import Tensor

from dingen.config.base import Component
from dingen.registry import ADVANTAGE_REGISTRY
from dingen.rl.returns import td_target

_EPSILON = 1e-8


def generalised_advantages(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    ended: Tensor,
    discount: float,
    trace_decay: float,
) -> Tensor:
    """Return GAE (Schulman et al., 2016) for N sequences of T steps. All tensors broadcast to [N, T, ...].

    `next_values` are those of the true successors, before any reset. A step that is `terminated` does
    not bootstrap. One that has `ended` its episode, in either way, takes nothing from later steps.
    """
    errors = td_target(rewards, next_values, terminated, discount) - values
    carried = discount * trace_decay * ~ended
    advantages = [errors[:, -1]]
    for step in reversed(range(errors.shape[1] - 1)):
        advantages.append(torch.addcmul(errors[:, step], carried[:, step], advantages[-1]))
    return torch.stack(advantages[::-1], dim=1)


def standardised(advantages: Tensor) -> Tensor:
    """Give advantages zero mean and unit spread. A single one has no spread, and stays as it is."""
    if advantages.numel() < 2:
        return advantages
    spread, mean = torch.std_mean(advantages)
    return (advantages - mean) / (spread + _EPSILON)


class Advantage(Component):
    """A registered estimator. A policy says which kind it needs."""

    kind = "advantage"


class StepAdvantage(Advantage):
    """Estimates each step's advantage from rewards and a critic's values."""

    class Config(Advantage.Config):
        """Settings of every estimator for steps."""

        discount: float = Field(0.99, ge=0, le=1)
        """How much a reward one decision later is worth. A chunk of actions is one decision."""

    def __init__(self, config: Config) -> None:
        self.config = config

    def __call__(
        self, rewards: Tensor, values: Tensor, next_values: Tensor, terminated: Tensor, ended: Tensor
    ) -> Tensor:
        """Return advantages [N, T, ...]. The arguments are as for `generalised_advantages`."""
        raise self.not_written("__call__")


@ADVANTAGE_REGISTRY.register("gae")
class GAE(StepAdvantage):
    """Generalised advantage estimation. It bootstraps at a time limit, and not at a true end."""

    class Config(StepAdvantage.Config):
        """Settings of `gae`."""

        trace_decay: float = Field(0.95, ge=0, le=1)
        """Lambda. At 0 an advantage rests on the critic's next value, and at 1 on the rewards alone."""

    config: Config

    def __call__(
        self, rewards: Tensor, values: Tensor, next_values: Tensor, terminated: Tensor, ended: Tensor
    ) -> Tensor:
        """Return advantages [N, T, ...]."""
        return generalised_advantages(
            rewards, values, next_values, terminated, ended, self.config.discount, self.config.trace_decay
        )
