"""Steering a sample: entries that are known, and gradients of an objective."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dingen.diffusion.processes import Level


class Fixed(NamedTuple):
    """Entries that are given and not generated (inpainting). Both broadcast against the data."""

    mask: Tensor
    values: Tensor


def pinned(sample: Tensor, fixed: Fixed | None) -> Tensor:
    """Return `sample` with the fixed entries written in."""
    return sample if fixed is None else torch.where(fixed.mask, fixed.values, sample)


@dataclass(frozen=True)
class Guide:
    """Tilts sampling toward p(x) * exp(objective(x)).

    The objective is asked about the clean estimate, so it need never have seen noised data. The
    estimate moves by the gradient times its own variance, noise^2 / (signal^2 + noise^2), which is
    exact for standard normal data and a linear objective. Unlike a gradient added to the predicted
    noise, this stays bounded where the signal vanishes, and is the same for every kind of prediction.
    """

    objective: Callable[[Tensor], Tensor]
    """From clean samples [B, ...] to a value for each [B]."""
    steps: int = 1
    """Gradient steps at each denoising step."""
    clip: float | None = None
    """The most that one of them may move an entry."""

    def gradient(self, clean: Tensor) -> Tensor:
        """Return each sample's gradient. No parameter of the objective gets one."""
        with torch.enable_grad():
            point = clean.detach().requires_grad_()
            return torch.autograd.grad(self.objective(point).sum(), point)[0]

    def steer(self, clean: Tensor, level: Level, fixed: Fixed | None) -> Tensor:
        """Return the clean estimate after the gradient steps."""
        variance = level.noise.square() / (level.signal.square() + level.noise.square())
        for _ in range(self.steps):
            move = variance * self.gradient(clean)
            clean = pinned(clean + (move if self.clip is None else move.clamp(-self.clip, self.clip)), fixed)
        return clean
