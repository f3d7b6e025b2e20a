"""Frozen vision models from transformers, fed images with values from 0 to 1."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dingen.errors import UserError
from dingen.models.pretrained import Frozen, Pretrained


class FrozenVision(Frozen):
    """A frozen network, with the size and the statistics that it expects of pixels."""

    mean: Tensor
    std: Tensor

    def __init__(self, source: Pretrained, class_name: str = "AutoModel", size: int | None = None) -> None:
        network = source.network(class_name, unused=("pooler.",))
        if class_name == "AutoModel":
            # Of a model for images and text, only the first tower is wanted.
            network = getattr(network, "vision_model", network)
            # In early releases of transformers 5, CLIP's tower is a plain module that names no input.
            if getattr(network, "main_input_name", "pixel_values") != "pixel_values":
                raise UserError(f"{source.name} takes no images. Set {source.key} to a vision model.")
        super().__init__(network, source)
        self.settings = settings = source.image_settings()
        self.size = size or _side(settings.get("crop_size") or settings.get("size") or 224)
        for name, usual in (("mean", 0.0), ("std", 1.0)):
            values = settings.get(f"image_{name}", usual) if settings.get("do_normalize", True) else usual
            self.register_buffer(name, torch.tensor(values).view(-1, 1, 1), persistent=False)

    def prepared(self, images: Tensor) -> Tensor:
        """Return images [B, 1 or 3, H, W] as the network takes them."""
        if images.shape[-2:] != (self.size, self.size):
            shrinks = max(images.shape[-2:]) > self.size
            images = functional.interpolate(images, self.size, mode="bicubic", antialias=shrinks)
        return (images.expand(-1, 3, -1, -1) - self.mean) / self.std

    def outputs(self, images: Tensor, **options: Any) -> Any:
        """Run the network."""
        native_size = getattr(self.network.config, "image_size", self.size)
        # DINOv2 fits its position embeddings to any size unasked.
        if native_size != self.size and not self.network.config.model_type.startswith("dino"):
            options["interpolate_pos_encoding"] = True
        return self.network(pixel_values=self.prepared(images), **options)

    def features(self, images: Tensor) -> Tensor:
        """Return a vector [B, D] for each image: the mean of the last states over their places."""
        return channels_last(self.outputs(images).last_hidden_state).mean(1)

    def feature_distances(self, first: Tensor, second: Tensor) -> Tensor:
        """Return LPIPS's distance [B] without its learned weights, from unit vectors at up to four depths."""
        layers = [self.outputs(x, output_hidden_states=True).hidden_states[1:] for x in (first, second)]
        pairs = list(zip(*layers, strict=True))[:: -max(len(layers[0]) // 4, 1)][:4]
        units = [[functional.normalize(channels_last(states), dim=-1) for states in pair] for pair in pairs]
        return torch.stack([(one - other).square().sum(-1).mean(1) for one, other in units]).mean(0)


def channels_last(states: Tensor) -> Tensor:
    """Return a transformer's tokens or a convolution's map as [B, places, D]."""
    return states.flatten(2).mT if states.dim() == 4 else states


def _side(size: int | dict[str, int] | Sequence[int]) -> int:
    if isinstance(size, int):
        return size
    return min(filter(None, size.values() if isinstance(size, dict) else size))
