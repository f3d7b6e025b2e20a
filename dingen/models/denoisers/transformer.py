"""The `denoising_transformer` denoiser."""

import math

import torch
from torch import Tensor, nn

from dingen.models.denoisers.base import Conditioning, Denoiser
from dingen.models.layers import Linear
from dingen.models.transformer import TransformerConfig
from dingen.registry import MODEL_REGISTRY


@MODEL_REGISTRY.register("denoising_transformer")
class DenoisingTransformer(Denoiser):
    """A small transformer with a token for each row of a sample, every one seeing all the others."""

    class Config(TransformerConfig):
        """Settings of `denoising_transformer`."""

    def __init__(self, config: Config, shape: tuple[int, ...], condition_size: int) -> None:
        super().__init__()
        width, columns = config.width, math.prod(shape[1:])
        self.conditioning = Conditioning(condition_size, width, width)
        self.condition_input = Linear(self.conditioning.size, width)
        self.input = Linear(columns, width)
        self.positions = nn.Parameter(0.2 * torch.randn(shape[0], width))
        self.blocks = config.blocks()
        self.output = Linear(width, columns)

    def forward(self, noised: Tensor, times: Tensor, condition: Tensor, conditioned: Tensor) -> Tensor:
        """Map noised [B, H, ...] to a prediction of that shape."""
        embedding = self.condition_input(self.conditioning(times, condition, conditioned))
        tokens = self.input(noised.reshape(*noised.shape[:2], -1)) + self.positions + embedding[:, None]
        for block in self.blocks:
            tokens, _ = block(tokens)
        return self.output(tokens).view(noised.shape)
