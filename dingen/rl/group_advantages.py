"""Advantages with no critic: each of G samples of a prompt is compared with the rest of its group.

Rewards are [P, G]. A group whose rewards are all equal gets exactly 0 from every estimator.
"""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from dingen.errors import UserError
from dingen.registry import ADVANTAGE_REGISTRY
from dingen.rl.advantages import Advantage


def carries_signal(rewards: Tensor) -> Tensor:
    """Tell for each group [P] whether its rewards differ."""
    return rewards.amax(-1) > rewards.amin(-1)


def centred(rewards: Tensor) -> Tensor:
    """Return r - mean, which is Dr. GRPO's advantage (Liu et al., 2025)."""
    if rewards.shape[-1] < 2:
        raise UserError("A group of one sample has nothing to be compared with. Make groups of 2 or more.")
    # The mean of equal rewards can be off by a rounding, which dividing by their std would blow up.
    return (rewards - rewards.mean(-1, keepdim=True)) * carries_signal(rewards)[..., None]


def z_scores(rewards: Tensor, epsilon: float = 1e-6, correction: int = 1) -> Tensor:
    """Return (r - mean) / (std + epsilon), which is GRPO's advantage (Shao et al., 2024)."""
    return centred(rewards) / (rewards.std(-1, correction=correction, keepdim=True) + epsilon)


class GroupAdvantage(Advantage):
    """Estimates each sample's advantage from the rewards of its group."""

    def __call__(self, rewards: Tensor, successes: Tensor) -> Tensor:
        """Return advantages [P, G], given the rewards and whether each sample succeeded."""
        raise self.not_written("__call__")


@ADVANTAGE_REGISTRY.register("dr_grpo")
class DrGRPO(GroupAdvantage):
    """The reward less its group's mean."""

    def __call__(self, rewards: Tensor, successes: Tensor) -> Tensor:
        """Return advantages [P, G]."""
        return centred(rewards)


@ADVANTAGE_REGISTRY.register("leave_one_out")
class LeaveOneOut(GroupAdvantage):
    """RLOO (Kool et al., 2019): the reward less the mean of the others in its group."""

    def __call__(self, rewards: Tensor, successes: Tensor) -> Tensor:
        """Return advantages [P, G]."""
        return centred(rewards) * rewards.shape[-1] / (rewards.shape[-1] - 1)


@ADVANTAGE_REGISTRY.register("grpo")
class GroupZScore(GroupAdvantage):
    """The reward's z-score in its group."""

    class Config(GroupAdvantage.Config):
        """Settings of `grpo`."""

        epsilon: float = Field(1e-6, gt=0)
        """Added to each divisor."""
        correction: Literal[0, 1] = 1
        """Bessel's correction: the variance divides by the group's size less this."""

    config: Config

    def __call__(self, rewards: Tensor, successes: Tensor) -> Tensor:
        """Return advantages [P, G]."""
        return z_scores(rewards, self.config.epsilon, self.config.correction)


@ADVANTAGE_REGISTRY.register("mapo")
class MAPO(GroupAdvantage):
    """MAPO (Huang et al., 2025): the z-score, mixed with more percent deviation the surer a group is."""

    class Config(GroupZScore.Config):
        """Settings of `mapo`."""

        reward_floor: float = 0.0
        """The least reward that there can be. It is subtracted first, and a lower one is refused."""

    config: Config

    def __call__(self, rewards: Tensor, successes: Tensor) -> Tensor:
        """Return (1 - w) z + w (r - mean) / mean (eq. 6), with w = 1 - 4p(1 - p) at the success rate p."""
        config = self.config
        if (rewards < config.reward_floor).any():
            raise UserError(
                f"A reward is {rewards.min():g}, but MAPO divides by a group's mean, and needs rewards of "
                f"{config.reward_floor:g} or more. Set policy.advantage.reward_floor to the least there "
                "can be."
            )
        rewards, rate = rewards - config.reward_floor, successes.to(rewards.dtype).mean(-1, keepdim=True)
        percent_deviations = centred(rewards) / (rewards.mean(-1, keepdim=True) + config.epsilon)
        scores = z_scores(rewards, config.epsilon, config.correction)
        return torch.lerp(scores, percent_deviations, 1 - 4 * rate * (1 - rate))
