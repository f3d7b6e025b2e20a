"""The base class of denoisers, and their embedding of time and condition."""

import math

import torch
from torch import Tensor, nn

from dingen.models.base import Model
from dingen.models.layers import Linear

_TIME_FEATURES = 32
_FASTEST_FREQUENCY = 100.0


class Denoiser(Model):
    """Predicts from noised data. It is built as `cls(config, shape, condition_size)`."""

    def forward(self, noised: Tensor, times: Tensor, condition: Tensor, conditioned: Tensor) -> Tensor:
        """Map noised [B, *shape] to a prediction of that shape.

        `times` [B] lie in [0, 1]. `condition` [B, C] must have no effect where `conditioned` [B] is false.
        """
        raise self.not_written("forward")


class TimeEmbedding(nn.Sequential):
    """A sinusoidal embedding of the time, through an MLP."""

    frequencies: Tensor

    def __init__(self, hidden: int, size: int) -> None:
        super().__init__(Linear(_TIME_FEATURES, hidden), nn.SiLU(), Linear(hidden, size))
        frequencies = torch.logspace(0, math.log10(_FASTEST_FREQUENCY), _TIME_FEATURES // 2)
        self.register_buffer("frequencies", frequencies, persistent=False)

    def forward(self, times: Tensor) -> Tensor:
        """Map [B] to [B, size]."""
        angles = times[:, None] * self.frequencies
        return super().forward(torch.cat([angles.sin(), angles.cos()], dim=1))


class Conditioning(nn.Module):
    """Time and condition each pass an MLP, and are joined. A dropped condition's embedding is zero."""

    def __init__(self, condition_size: int, hidden: int, each: int) -> None:
        super().__init__()
        self.size = 2 * each
        self.time = TimeEmbedding(hidden, each)
        self.condition = nn.Sequential(Linear(condition_size, hidden), nn.SiLU(), Linear(hidden, each))

    def forward(self, times: Tensor, condition: Tensor, conditioned: Tensor) -> Tensor:
        """Return [B, size]."""
        embedding = torch.where(conditioned[:, None], self.condition(condition), 0.0)
        return torch.cat([self.time(times), embedding], dim=1)
