"""A model. As a `VectorModel`, it can stand in for `mlp` in any policy."""

from pydantic import Field
from torch import Tensor, nn

import dingen


@dingen.MODEL_REGISTRY.register("gated_mlp")
class GatedMLP(dingen.VectorModel):
    """One hidden layer of gated linear units."""

    class Config(dingen.VectorModel.Config):
        """Settings of `gated_mlp`."""

        width: int = Field(32, ge=1)
        """The number of hidden units."""

    def __init__(self, config: Config, inputs: int, outputs: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(inputs, 2 * config.width), nn.GLU(), nn.Linear(config.width, outputs)
        )

    def forward(self, inputs: Tensor) -> Tensor:
        """Map [..., inputs] to [..., outputs]."""
        return self.layers(inputs)
