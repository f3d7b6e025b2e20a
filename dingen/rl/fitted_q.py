"""Fitted Q evaluation (Le et al., 2019): a fixed policy's discounted return, from logged transitions."""

import copy
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from dingen.rl.returns import td_target

MEMBERS = 5
_WIDTH, _BATCH_SIZE, _LEARNING_RATE = 64, 256, 1e-2
# The spread of the first layer's frequencies. Higher makes what is learned at one input more local.
_FREQUENCY = 2.0
# The target follows so fast that the fit lasts this many horizons of 1 / (1 - γ) backups.
_HORIZONS = 8
# Possible returns map to outputs of this size. The limit is wider, since clipping noise would bias a return
# that is the greatest possible.
_LARGEST_OUTPUT, _LIMIT = 12.0, 13.2


class Backups(NamedTuple):
    """Logged steps, with what the policy would do next. An input is a state joined to an action."""

    inputs: Tensor
    rewards: Tensor
    next_inputs: Tensor
    terminated: Tensor
    episodes: Tensor
    """The number of each step's episode."""


class _Critics(nn.Module):
    """`MEMBERS` MLPs, computed together.

    The first layer is of learned Fourier features (Li and Pathak, 2021). One of ReLUs carries a slope past
    the edge of the logs, where backups feed on it until they diverge.
    """

    def __init__(self, inputs: int) -> None:
        super().__init__()
        sizes, gains = list(pairwise((inputs, _WIDTH, _WIDTH, 1))), (_FREQUENCY, 1.0, 1.0)
        self.weights = nn.ParameterList(
            torch.randn(MEMBERS, *size) * size[0] ** -0.5 * gain
            for size, gain in zip(sizes, gains, strict=True)
        )
        self.biases = nn.ParameterList(torch.randn(MEMBERS, 1, size) * 0.3 for _, size in sizes)

    def forward(self, inputs: Tensor) -> Tensor:
        """Map [B, inputs] to [MEMBERS, B]."""
        features = self._layer(0, inputs.expand(MEMBERS, -1, -1)).sin()
        hidden = functional.layer_norm(self._layer(1, features), (_WIDTH,)).relu()
        return self._layer(2, hidden).squeeze(2)

    def _layer(self, index: int, inputs: Tensor) -> Tensor:
        return torch.baddbmm(self.biases[index], inputs, self.weights[index])


def fitted_values(
    backups: Backups, weights: Tensor, queries: Tensor, discount: float, updates: int
) -> Tensor:
    """Return Q [MEMBERS, N] at the inputs `queries`. A member weighs episodes by its row of `weights`."""
    rewards = backups.rewards
    # A return is a weighted mean of rewards that last for ever and of one that ends the episode. Holding
    # targets near the range of those keeps a fit from diverging.
    least, most = torch.where(backups.terminated, rewards, rewards / (1 - discount)).aminmax()
    centre, scale = (most + least) / 2, (most - least) / 2 / _LARGEST_OUTPUT
    critics = _Critics(queries.shape[1]).to(queries.device)
    targets = copy.deepcopy(critics).requires_grad_(False)
    optimiser = torch.optim.Adam(critics.parameters(), _LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, updates)
    target_rate = min(1.0, _HORIZONS / (1 - discount) / updates)

    def values(network: _Critics, inputs: Tensor) -> Tensor:
        return centre + scale * network(inputs).clamp(-_LIMIT, _LIMIT)

    for _ in range(updates if scale else 0):
        rows = torch.randint(len(rewards), (_BATCH_SIZE,), device=rewards.device)
        batch = Backups(*(column[rows] for column in backups))
        wanted = td_target(batch.rewards, values(targets, batch.next_inputs), batch.terminated, discount)
        with torch.enable_grad():
            errors = critics(batch.inputs) - (wanted - centre) / scale
            optimiser.zero_grad()
            (weights[:, batch.episodes] * errors.square()).mean().backward()
        optimiser.step()
        schedule.step()
        for follower, leader in zip(targets.parameters(), critics.parameters(), strict=True):
            follower.lerp_(leader.detach(), target_rate)
    with torch.no_grad():
        return values(critics, queries)
