"""The `cnn` image encoder."""

import math

from pydantic import Field, PositiveInt
from torch import Tensor, nn

from dingen.models.encoders.base import ImageEncoder, KeypointHead
from dingen.registry import ENCODER_REGISTRY

_KERNEL, _GROUPS = 3, 4
# The keypoints need a map that still tells places apart.
_SMALLEST_MAP = 8


@ENCODER_REGISTRY.register("cnn")
class SmallCNN(ImageEncoder):
    """A few convolutions and a spatial softmax, trained with the policy. It is small enough for a CPU."""

    class Config(ImageEncoder.Config):
        """Settings of `cnn`."""

        channels: list[PositiveInt] = Field(default_factory=lambda: [16, 32, 32], min_length=1)
        """The channels of each 3x3 convolution. Each halves the map, as long as 8 rows and columns remain."""
        keypoints: int = Field(32, ge=1)
        """Points that the spatial softmax locates."""

    def __init__(self, config: Config, shape: tuple[int, int, int]) -> None:
        super().__init__(config, shape)
        (inputs, *sides), layers = shape, list[nn.Module]()
        for outputs in config.channels:
            stride = 2 if min(sides) >= 2 * _SMALLEST_MAP else 1
            # Batch norm would tie a sample to its batch, and its statistics would not follow an EMA.
            norm = nn.GroupNorm(math.gcd(outputs, _GROUPS), outputs)
            layers += [nn.Conv2d(inputs, outputs, _KERNEL, stride, _KERNEL // 2), norm, nn.ReLU()]
            sides = [math.ceil(side / stride) for side in sides]
            self.multiplications += math.prod(sides) * inputs * outputs * _KERNEL**2
            inputs = outputs
        self.convolutions = nn.Sequential(*layers)
        self.head = KeypointHead(inputs, config.keypoints, config.features)

    def forward(self, images: Tensor) -> Tensor:
        """Return the features."""
        return self.head(self.convolutions(images))
