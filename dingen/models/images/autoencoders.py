"""The spaces that an image generator can work in: pixels, or a frozen vision encoder's tokens."""

from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from dingen.errors import UserError
from dingen.models.base import Model
from dingen.models.images.patches import Patches, grid_positions
from dingen.models.images.vision import FrozenVision
from dingen.models.layers import Activation, Linear
from dingen.models.pretrained import HubName, Pretrained
from dingen.models.transformer import TransformerConfig
from dingen.registry import MODEL_REGISTRY

_VARIANCE_FLOOR = 1e-5
_LAST_NORMS = ("layernorm", "post_layernorm", "norm")


class Autoencoder(Model):
    """Maps images [B, C, H, W] in [0, 1] to latents and back. It is built as `cls(config, image_shape)`."""

    shape: tuple[int, ...]
    """That of one latent: channels, rows, columns."""

    def encode(self, images: Tensor) -> Tensor:
        """Return the raw latents."""
        raise self.not_written("encode")

    def decode(self, latents: Tensor) -> Tensor:
        """Return the images of raw latents. Their values may stray beyond [0, 1]."""
        raise self.not_written("decode")

    def normalised(self, latents: Tensor) -> Tensor:
        """Return raw latents as the generator sees them."""
        return latents

    def raw(self, normalised: Tensor) -> Tensor:
        """Undo `normalised`."""
        return normalised


@MODEL_REGISTRY.register("pixels")
class Pixels(Autoencoder):
    """No autoencoder: the generator works on the pixels, from -1 to 1."""

    def __init__(self, config: Autoencoder.Config, image_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = image_shape

    def encode(self, images: Tensor) -> Tensor:
        """Map [0, 1] to [-1, 1]."""
        return 2 * images - 1

    def decode(self, latents: Tensor) -> Tensor:
        """Map [-1, 1] to [0, 1]."""
        return (latents + 1) / 2


@MODEL_REGISTRY.register("rae")
class RAE(Autoencoder):
    """A representation autoencoder (Zheng et al., 2025): a frozen vision encoder and a trained decoder."""

    class Config(TransformerConfig):
        """Settings of `rae`. The sizes are the decoder's."""

        encoder: HubName = "facebook/dinov2-small"
        """A vision transformer's name on the Hugging Face hub, or its folder."""
        revision: str | None = None
        """The hub's branch, tag or commit."""
        encoder_size: int | None = Field(None, ge=1)
        """The side that images are scaled to for the encoder. Each of its patches is a token of the latent.
        By default, twice the images' side in whole patches, up to the encoder's own."""
        noise: float = Field(0.8, ge=0)
        """τ of noise-augmented decoding: the decoder trains on noised latents, so that it bears a
        generator's errors. It scales the noise's standard deviation σ, which is drawn for each image."""
        noise_draw: Literal["uniform", "half_normal"] = "uniform"
        """How σ is drawn."""
        width: int = Field(128, ge=1)
        """The size of a token."""
        layers: int = Field(3, ge=1)
        """The number of blocks."""
        heads: int = Field(4, ge=1)
        """Attention heads in each block. They must divide the width."""
        activation: Activation = "gelu"
        """The MLP's activation: relu, gelu, silu, mish or tanh."""

    config: Config
    mean: Tensor
    std: Tensor

    def __init__(self, config: Config, image_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.config, self._image_shape = config, image_shape
        source = Pretrained(
            config.encoder, "policy.autoencoder.encoder", "vision model", revision=config.revision
        )
        self.encoder = FrozenVision(source, size=config.encoder_size)
        side = self._fit_encoder(max(image_shape[1:]))
        self.shape = (self.encoder.network.config.hidden_size, side, side)
        patch = -(-max(image_shape[1:]) // side)
        self.patches = Patches((image_shape[0], side * patch, side * patch), patch)
        self.input = Linear(self.shape[0], config.width)
        self.positions = grid_positions(self.shape[1:], config.width)
        self.blocks = config.blocks()
        self.norm = nn.LayerNorm(config.width)
        self.output = Linear(config.width, self.patches.size)
        nn.init.zeros_(self.output.weight)
        nn.init.constant_(self.output.bias, 0.5)
        self.register_buffer("mean", torch.zeros(self.shape))
        self.register_buffer("std", torch.ones(self.shape))

    def _fit_encoder(self, image_side: int) -> int:
        """Settle the encoder's size, strip its last norm of scale and bias, and return its grid's side."""
        encoder, given = self.encoder, self.config.encoder_size
        patch = getattr(encoder.network.config, "patch_size", None)
        if not isinstance(patch, int) or hasattr(encoder.network.config, "depths"):
            raise UserError(
                f"{self.config.encoder} is no plain vision transformer. Set policy.autoencoder.encoder to "
                "one such as DINOv2, SigLIP or ViT."
            )
        if given and given % patch:
            raise UserError(
                f"policy.autoencoder.encoder_size is {given}, but the encoder's patches have {patch} pixels. "
                "Use a multiple of that."
            )
        encoder.size = given or min(-(-2 * image_side // patch), encoder.size // patch) * patch
        for norm in (getattr(encoder.network, name, None) for name in _LAST_NORMS):
            if isinstance(norm, nn.LayerNorm):
                norm.weight.fill_(1.0)
                norm.bias.zero_()
        return encoder.size // patch

    @property
    def cache_key(self) -> list[Any]:
        """All that the latent of an image depends on."""
        return [self.encoder.digest, self.encoder.size, self.encoder.settings]

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        """Return the patches' tokens. Class and register tokens come before them, and are dropped."""
        tokens = self.encoder.outputs(images).last_hidden_state[:, -self.shape[1] * self.shape[2] :]
        return tokens.mT.unflatten(2, self.shape[1:])

    def fit(self, latents: Tensor) -> None:
        """Take the mean and the standard deviation of each channel at each place."""
        variance, mean = torch.var_mean(latents.float(), dim=0, correction=0)
        self.mean.copy_(mean)
        self.std.copy_((variance + _VARIANCE_FLOOR).sqrt())

    def normalised(self, latents: Tensor) -> Tensor:
        """Standardise by the training images' statistics."""
        return (latents - self.mean) / self.std

    def raw(self, normalised: Tensor) -> Tensor:
        """Undo `normalised`."""
        return normalised * self.std + self.mean

    def decode(self, latents: Tensor) -> Tensor:
        """Turn each token into a patch. In training, noise is added first."""
        if self.training and self.config.noise:
            draw = torch.rand if self.config.noise_draw == "uniform" else torch.randn
            std = self.config.noise * draw(len(latents), 1, 1, 1, device=latents.device).abs()
            latents = latents + std * torch.randn(latents.shape, device=latents.device)
        tokens = self.input(self.normalised(latents).flatten(2).mT) + self.positions
        for block in self.blocks:
            tokens, _ = block(tokens)
        images, size = self.patches.join(self.output(self.norm(tokens))), self._image_shape[1:]
        return images if images.shape[2:] == size else functional.interpolate(images, size, mode="bilinear")
