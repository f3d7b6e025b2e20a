"""Fitted Q evaluation (Le et al., 2019): a fixed policy's discounted return, from logged transitions."""

import copy
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from dingen.rl.returns import td_target

MEMBERS = 5
_WIDTH, _BATCH_SIZE, _LEARNING_RATE = 64, 256, 3e-3
# The target follows so fast that the fit lasts this many horizons of 1 / (1 - γ) backups.
_HORIZONS = 8
# Possible returns map to outputs of this size. The limit is wider, since clipping noise would bias a return
# that is the greatest possible.
_LARGEST_OUTPUT, _LIMIT = 4.0, 4.4


class Backups(NamedTuple):
    """Logged steps, with what the policy would do next. An input is a state joined to an action."""

    inputs: Tensor
    rewards: Tensor
    next_inputs: Tensor
    terminated: Tensor
    episodes: Tensor
    """The number of each step's episode."""


class _Critics(nn.Module):
    """`MEMBERS` MLPs with layer norm, computed together."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        sizes = list(pairwise((inputs, _WIDTH, _WIDTH, 1)))
        self.weights = nn.ParameterList(torch.randn(MEMBERS, *size) * size[0] ** -0.5 for size in sizes)
        self.biases = nn.ParameterList(torch.randn(MEMBERS, 1, size) * 0.3 for _, size in sizes)

    def forward(self, inputs: Tensor) -> Tensor:
        """Map [B, inputs] to [MEMBERS, B]."""
        *hidden, last = zip(self.weights, self.biases, strict=True)
        stream = inputs.expand(MEMBERS, -1, -1)
        for weight, bias in hidden:
            stream = functional.layer_norm(torch.baddbmm(bias, stream, weight), (_WIDTH,)).relu()
        return torch.baddbmm(last[1], stream, last[0]).squeeze(2)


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
