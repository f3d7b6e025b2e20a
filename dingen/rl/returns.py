"""Returns and bootstrapped targets."""

import torch
from torch import Tensor


def returns_to_go(rewards: Tensor, offsets: Tensor) -> Tensor:
    """Return each step's undiscounted sum of rewards up to the end of its episode.

    `rewards` [N] holds episodes end to end, and episode e is rows `offsets[e]:offsets[e + 1]`.
    """
    # One running sum serves all episodes, so it needs double precision.
    before = torch.nn.functional.pad(rewards.double().cumsum(0), (1, 0))
    at_episode_end = before[offsets[1:]].repeat_interleave(offsets.diff())
    return (at_episode_end - before[:-1]).to(rewards.dtype)


def discounted_returns(rewards: Tensor, offsets: Tensor, discount: float, end_values: Tensor) -> Tensor:
    """Return each step's discounted return. `end_values` [E] is what follows each episode's last step."""
    lasts = offsets[1:] - 1
    returns = rewards.double().index_add(0, lasts, discount * end_values.double())
    decays = torch.full_like(returns, discount).index_fill(0, lasts, 0.0)
    # Each pass doubles the number of later rewards that a step has summed.
    reach, longest = 1, int(offsets.diff().max())
    while reach < longest:
        returns[:-reach] += decays[:-reach] * returns[reach:]
        decays[:-reach] = decays[:-reach] * decays[reach:]
        reach *= 2
    return returns.to(rewards.dtype)


def td_target(rewards: Tensor, next_values: Tensor, terminated: Tensor, discount: float) -> Tensor:
    """Return r + γ V(s'). Only a true terminal stops the bootstrap; a time limit does not."""
    return rewards + discount * next_values.masked_fill(terminated, 0.0)
