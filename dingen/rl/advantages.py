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
    """Return GAE, Σ (γλ)^l δ_(t+l) (Schulman et al., 2016, eq. 16). All tensors broadcast to [N, T, ...].

    `next_values` are those of the true successors, before any reset. A step that is `terminated` does
    not bootstrap. One that has `ended` its episode, in either way, takes nothing from later steps.
    """
    td_errors = td_target(rewards, next_values, terminated, discount) - values
    decays = discount * trace_decay * ~ended
    advantages = [td_errors[:, -1]]
    for step in reversed(range(td_errors.shape[1] - 1)):
        advantages.append(torch.addcmul(td_errors[:, step], decays[:, step], advantages[-1]))
    return torch.stack(advantages[::-1], dim=1)


def standardised(advantages: Tensor) -> Tensor:
    """Give advantages zero mean and unit standard deviation. A single one stays as it is."""
    if advantages.numel() < 2:
        return advantages
    std, mean = torch.std_mean(advantages)
    return (advantages - mean) / (std + _EPSILON)


class Advantage(Component):
    """A registered estimator. A policy says which kind it needs."""

    kind = "advantage"

    def __init__(self, config: Component.Config) -> None:
        self.config = config


class StepAdvantage(Advantage):
    """Estimates each step's advantage from rewards and a critic's values."""

    class Config(Advantage.Config):
        """Settings of every estimator for steps."""

        discount: float = Field(0.99, ge=0, le=1)
        """Discount γ for each decision. Higher looks further ahead. A chunk of actions is one decision."""

    config: Config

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
        """GAE λ. 0 is the one-step TD error, and 1 the Monte Carlo return: less bias, and more variance."""

    config: Config

    def __call__(
        self, rewards: Tensor, values: Tensor, next_values: Tensor, terminated: Tensor, ended: Tensor
    ) -> Tensor:
        """Return advantages [N, T, ...]."""
        discount, gae_lambda = self.config.discount, self.config.trace_decay
        return generalised_advantages(rewards, values, next_values, terminated, ended, discount, gae_lambda)
