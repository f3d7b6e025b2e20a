"""The `pretrained` image encoder."""

import math
from types import MappingProxyType
from typing import Self

import torch
from pydantic import Field
from torch import Tensor

from dingen.errors import UserError
from dingen.models.encoders.base import ImageEncoder, KeypointHead
from dingen.models.images.vision import FrozenVision
from dingen.models.pretrained import HubName, Pretrained
from dingen.registry import ENCODER_REGISTRY

_REASON = "its image encoder runs a model from transformers."


@ENCODER_REGISTRY.register("pretrained")
class PretrainedEncoder(ImageEncoder):
    """A vision model from transformers, such as a ResNet, ViT, DINOv2 or CLIP, under a spatial softmax."""

    class Config(ImageEncoder.Config):
        """Settings of `pretrained`. It needs the images extra."""

        name: HubName = "facebook/dinov2-small"
        """The model's name on Hugging Face's hub, or its folder."""
        revision: str | None = None
        """The branch, tag or commit on the hub."""
        input_size: int | None = Field(None, ge=16)
        """The side of the square that the model is shown. By default, its own. A smaller one is quicker."""
        fine_tune: bool = False
        """Whether the model is trained too, and so is stored in checkpoints. Lower the learning rate then."""
        keypoints: int = Field(32, ge=1)
        """Points that the spatial softmax locates."""

    exemptions = MappingProxyType({"meta": _REASON, "fullgraph": _REASON})

    def __init__(self, config: Config, shape: tuple[int, int, int]) -> None:
        super().__init__(config, shape)
        if shape[0] not in (1, 3):
            raise UserError(
                f"The images have {shape[0]} channels, and a pretrained model takes 1 or 3. Set "
                "policy.image_encoder.type=cnn."
            )
        source = Pretrained(
            config.name, "policy.image_encoder.name", "vision model", revision=config.revision
        )
        self.vision = FrozenVision(source, size=config.input_size)
        with source.loading(), torch.no_grad():
            _, channels, *sides = self._maps(torch.zeros(1, *shape)).shape
        self.multiplications = sum(p.numel() for p in self.vision.network.parameters()) * math.prod(sides)
        self.head = KeypointHead(channels, config.keypoints, config.features)
        # As a submodule it is trained and saved.
        self.tuned = self.vision.network.requires_grad_(True) if config.fine_tune else None

    def train(self, mode: bool = True) -> Self:
        """Leave the model's batch statistics as they were published."""
        super().train(mode)
        self.vision.network.eval()
        return self

    def forward(self, images: Tensor) -> Tensor:
        """Return the features."""
        return self.head(self._maps(images))

    def _maps(self, images: Tensor) -> Tensor:
        states = self.vision.outputs(images).last_hidden_state
        if states.dim() == 4:
            return states
        # A transformer's patches come last, after any class and register tokens.
        side = math.isqrt(states.shape[1])
        if isinstance(patch := getattr(self.vision.network.config, "patch_size", None), int):
            side = min(side, self.vision.size // patch)
        return states[:, -(side**2) :].mT.unflatten(2, (side, side))
