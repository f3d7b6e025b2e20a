"""The `temporal_unet` denoiser of Diffuser and MetaDiffuser."""

import math
from itertools import pairwise

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from dingen.models.denoisers.base import Conditioning, Denoiser
from dingen.registry import MODEL_REGISTRY

_GROUPS = 8


def _convolution(inputs: int, outputs: int, kernel: int) -> nn.Sequential:
    # A group of one channel would be normalised to nothing where time has shrunk to one step.
    groups = math.gcd(_GROUPS, outputs // 2) if outputs % 2 == 0 else 1
    return nn.Sequential(
        nn.Conv1d(inputs, outputs, kernel, padding=kernel // 2), nn.GroupNorm(groups, outputs), nn.Mish()
    )


class _ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, embedding: int, kernel: int) -> None:
        super().__init__()
        self.first = _convolution(inputs, outputs, kernel)
        self.second = _convolution(outputs, outputs, kernel)
        self.embedding = nn.Sequential(nn.Mish(), nn.Linear(embedding, outputs))
        self.skip = nn.Conv1d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, features: Tensor, embedding: Tensor) -> Tensor:
        return self.second(self.first(features) + self.embedding(embedding)[..., None]) + self.skip(features)


@MODEL_REGISTRY.register("temporal_unet")
class TemporalUNet(Denoiser):
    """A U-Net of convolutions along a sample's first axis. A length that it cannot halve is padded."""

    class Config(Denoiser.Config):
        """Settings of `temporal_unet`."""

        width: int = Field(64, ge=4)
        """Channels at a multiplier of 1, and the size of the time's and the condition's embeddings."""
        multipliers: list[PositiveInt] = Field(default_factory=lambda: [1, 2, 4], min_length=1)
        """Each level's channels over the width. Each level adds two residual blocks."""
        kernel_radius: int = Field(2, ge=0)
        """Steps on either side that a convolution sees."""

    def __init__(self, config: Config, shape: tuple[int, ...], condition_size: int) -> None:
        super().__init__()
        columns, kernel = math.prod(shape[1:]), 2 * config.kernel_radius + 1
        widths = [config.width * multiplier for multiplier in config.multipliers]
        self.conditioning = Conditioning(condition_size, 4 * config.width, config.width)
        size = self.conditioning.size
        self.down = nn.ModuleList(
            _ResidualBlock(*pair, size, kernel) for pair in pairwise([columns, *widths])
        )
        self.halve = nn.ModuleList(nn.Conv1d(width, width, 3, stride=2, padding=1) for width in widths[:-1])
        self.middle = _ResidualBlock(widths[-1], widths[-1], size, kernel)
        rising = list(pairwise(reversed(widths)))
        self.double_up = nn.ModuleList(
            nn.ConvTranspose1d(wide, narrow, 4, stride=2, padding=1) for wide, narrow in rising
        )
        self.up = nn.ModuleList(_ResidualBlock(2 * narrow, narrow, size, kernel) for _, narrow in rising)
        self.output = nn.Conv1d(widths[0], columns, 1)

    def forward(self, noised: Tensor, times: Tensor, condition: Tensor, conditioned: Tensor) -> Tensor:
        """Map noised [B, H, ...] to a prediction of that shape."""
        embedding, length = self.conditioning(times, condition, conditioned), noised.shape[1]
        features = noised.reshape(len(noised), length, -1).mT
        features = nn.functional.pad(features, (0, -length % 2 ** len(self.halve)))
        skips = []
        for level, halve in enumerate(self.halve):
            skips.append(self.down[level](features, embedding))
            features = halve(skips[-1])
        features = self.middle(self.down[-1](features, embedding), embedding)
        for block, double in zip(self.up, self.double_up, strict=True):
            features = block(torch.cat([double(features), skips.pop()], dim=1), embedding)
        return self.output(features)[..., :length].mT.reshape(noised.shape)
