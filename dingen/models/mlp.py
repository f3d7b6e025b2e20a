"""The `mlp` model."""

from itertools import pairwise

from pydantic import Field, PositiveInt
from torch import Tensor, nn

from dingen.models.base import VectorModel
from dingen.models.layers import ACTIVATIONS, Activation, Linear
from dingen.registry import MODEL_REGISTRY


@MODEL_REGISTRY.register("mlp")
class MLP(VectorModel):
    """A multi-layer perceptron."""

    class Config(VectorModel.Config):
        """Settings of `mlp`."""

        hidden_sizes: list[PositiveInt] = Field(default_factory=lambda: [128, 128])
        """The width of each hidden layer."""
        activation: Activation = "relu"
        """What follows each hidden layer: relu, gelu, silu, mish or tanh."""
        layer_norm: bool = False
        """Whether layer norm follows each activation. It keeps a critic's values bounded outside the data."""

    def __init__(self, config: Config, inputs: int, outputs: int) -> None:
        super().__init__()
        sizes = [inputs, *config.hidden_sizes]
        self.layers = nn.Sequential()
        for size_in, size_out in pairwise(sizes):
            self.layers.extend([Linear(size_in, size_out), ACTIVATIONS[config.activation]()])
            if config.layer_norm:
                self.layers.append(nn.LayerNorm(size_out))
        self.layers.append(Linear(sizes[-1], outputs))

    def forward(self, inputs: Tensor) -> Tensor:
        """Map [..., inputs] to [..., outputs]."""
        return self.layers(inputs)


def mlp(activation: Activation, hidden_sizes: list[int], inputs: int, outputs: int) -> MLP:
    """Return an MLP that is a part of another model."""
    return MLP(MLP.Config(hidden_sizes=hidden_sizes, activation=activation), inputs, outputs)
