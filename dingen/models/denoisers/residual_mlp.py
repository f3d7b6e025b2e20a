"""The `residual_mlp` denoiser."""

import math

from pydantic import Field
from torch import Tensor, nn

from dingen.models.denoisers.base import Conditioning, Denoiser
from dingen.models.layers import Linear
from dingen.registry import MODEL_REGISTRY


@MODEL_REGISTRY.register("residual_mlp")
class ResidualMLP(Denoiser):
    """A denoiser of residual MLP blocks over the flattened sample. It is the quickest on a CPU."""

    class Config(Denoiser.Config):
        """Settings of `residual_mlp`."""

        width: int = Field(256, ge=4)
        """The size of the residual stream."""
        layers: int = Field(3, ge=1)
        """The number of blocks."""

    def __init__(self, config: Config, shape: tuple[int, ...], condition_size: int) -> None:
        super().__init__()
        width, size = config.width, math.prod(shape)
        self.conditioning = Conditioning(condition_size, width // 4, width // 4)
        self.input = Linear(size, width)
        self.condition_input = Linear(self.conditioning.size, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), Linear(width, width), nn.SiLU(), Linear(width, width))
            for _ in range(config.layers)
        )
        self.output = Linear(width, size)

    def forward(self, noised: Tensor, times: Tensor, condition: Tensor, conditioned: Tensor) -> Tensor:
        """Map noised [B, *shape] to a prediction of that shape."""
        embedding = self.conditioning(times, condition, conditioned)
        stream = self.input(noised.flatten(1)) + self.condition_input(embedding)
        for block in self.blocks:
            stream = stream + block(stream)
        return self.output(stream).view(noised.shape)
