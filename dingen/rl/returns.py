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


def td_target(rewards: Tensor, next_values: Tensor, terminated: Tensor, discount: float) -> Tensor:
    """Return r + discount * V(s'). Only a true terminal stops the bootstrap; a time limit does not."""
    return rewards + discount * next_values.masked_fill(terminated, 0.0)
