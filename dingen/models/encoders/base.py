"""The base class of image encoders, and the spatial softmax that the built-in ones end in."""

from collections.abc import Mapping
from types import MappingProxyType

import torch
from pydantic import Field
from torch import Tensor, nn

from dingen.config.base import Component
from dingen.envs.cameras import SMALLEST_SIDE, USUAL_IMAGE_SIZE


class ImageEncoder(nn.Module, Component):
    """Maps one camera's images [B, C, H, W], from 0 to 1, to [B, `config.features`].

    It is built as `cls(config, (C, H, W))`. Stacked frames count as further channels.
    """

    kind = "image_encoder"

    class Config(Component.Config):
        """Settings of every image encoder."""

        features: int = Field(64, ge=1)
        """The length of the vector that each camera adds to the observation."""
        image_size: int = Field(USUAL_IMAGE_SIZE, ge=SMALLEST_SIDE)
        """A larger image is shrunk until this is its longer side: once for logs, and at each step in envs."""
        random_shift: float = Field(0.04, ge=0, lt=0.5)
        """In training on logs, each sample's images move by up to this share of their shorter side, as in
        DrQ (Kostrikov et al., 2021). Set 0 if a pixel's exact place matters, and nothing fixed is in view."""

    config: Config
    multiplications = 0
    """About how many it takes for one image. A run chooses its threads and its precision by them."""
    exemptions: Mapping[str, str] = MappingProxyType({})
    """As an algorithm's."""

    def __init__(self, config: Config, shape: tuple[int, int, int]) -> None:
        super().__init__()
        self.config = config

    def forward(self, images: Tensor) -> Tensor:
        """Return the features."""
        raise self.not_written("forward")


def spatial_softmax(maps: Tensor) -> Tensor:
    """Return where each map of [B, K, H, W] peaks (Levine et al., 2016): K x's, then K y's, from -1 to 1."""
    weights = maps.float().flatten(2).softmax(-1).view(maps.shape)
    ys, xs = (torch.linspace(-1, 1, length, device=maps.device) for length in maps.shape[2:])
    return torch.cat([(weights.sum(2) * xs).sum(-1), (weights.sum(3) * ys).sum(-1)], 1)


class KeypointHead(nn.Module):
    """Turns a feature map into a vector, by where things are in it and by how much of each there is."""

    def __init__(self, channels: int, keypoints: int, features: int) -> None:
        super().__init__()
        self.keypoints = nn.Conv2d(channels, keypoints, 1)
        self.projection = nn.Linear(2 * keypoints + channels, features)
        self.norm = nn.LayerNorm(features)

    def forward(self, maps: Tensor) -> Tensor:
        """Return [B, features] for maps [B, channels, H, W]."""
        found = torch.cat([spatial_softmax(self.keypoints(maps)), maps.float().mean((2, 3))], 1)
        return self.norm(self.projection(found))
