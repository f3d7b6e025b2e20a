"""Transformers that denoise images or their latents: DiT, DDT and MMDiT."""

from typing import Any, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn import functional

from dingen.config.base import config_error
from dingen.models.base import Model
from dingen.models.denoisers.base import TimeEmbedding
from dingen.models.images.embedders import Embedded
from dingen.models.images.patches import Patches, grid_positions
from dingen.models.layers import Activation, Linear
from dingen.models.transformer import Modulation, TransformerConfig, modulated
from dingen.registry import MODEL_REGISTRY

_USUAL_GRID_SIDE = 8
_MOST_COLOURS = 3


class ImageDenoiser(Model):
    """It is built as `cls(config, shape, null)`, where the null condition shows the embedder's sizes."""

    def forward(self, noised: Tensor, times: Tensor, condition: Embedded) -> Tensor:
        """Map noised [B, C, H, W] at `times` [B] to a prediction of that shape."""
        raise self.not_written("forward")


def _zero_linear(inputs: int, outputs: int) -> Linear:
    layer = Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class _Stream(nn.Module):
    """Blocks under adaLN-Zero. A signal [B, 1 or T, D] shifts, scales and gates each, at first by 0."""

    def __init__(self, config: TransformerConfig, signal_width: int) -> None:
        super().__init__()
        self.blocks: Any = config.blocks()
        self.modulations = nn.ModuleList(_zero_linear(signal_width, 6 * config.width) for _ in self.blocks)

    def modulation(self, index: int, signal: Tensor) -> Modulation:
        return Modulation(*self.modulations[index](signal).chunk(6, dim=-1))

    def forward(self, tokens: Tensor, signal: Tensor) -> Tensor:
        for index, block in enumerate(self.blocks):
            tokens, _ = block(tokens, modulation=self.modulation(index, signal))
        return tokens


class _Output(nn.Module):
    def __init__(self, width: int, signal_width: int, size: int) -> None:
        super().__init__()
        self.modulation, self.linear = _zero_linear(signal_width, 2 * width), _zero_linear(width, size)

    def forward(self, tokens: Tensor, signal: Tensor) -> Tensor:
        normed = functional.layer_norm(tokens, tokens.shape[-1:])
        return self.linear(modulated(normed, *self.modulation(signal).chunk(2, dim=-1)))


@MODEL_REGISTRY.register("dit")
class DiT(ImageDenoiser):
    """A diffusion transformer (Peebles and Xie, 2023). It sees the pooled vector, or the mean token."""

    class Config(TransformerConfig):
        """Settings of `dit`."""

        patch: int | None = Field(None, ge=1)
        """The side of the square that one token covers. By default 1 for an encoder's latents. For pixels it
        is what gives 8 by 8 tokens, from 2 up, halved until a patch has no more numbers than the width."""
        width: int = Field(128, ge=1)
        """The size of a token. To predict a velocity or the noise, it must be at least that of a patch."""
        layers: int = Field(4, ge=1)
        """The number of blocks."""
        heads: int = Field(4, ge=1)
        """Attention heads in each block. They must divide the width."""
        activation: Activation = "gelu"
        """The MLP's activation: relu, gelu, silu, mish or tanh."""

    def __init__(self, config: Config, shape: tuple[int, ...], null: Embedded) -> None:
        super().__init__()
        self.patches, width = Patches(shape, config.patch or _usual_patch(shape, config.width)), config.width
        self.input = Linear(self.patches.size, width)
        self.positions = grid_positions(self.patches.grid, width)
        self.time = TimeEmbedding(width, width)
        size = null.pooled.shape[1] or null.tokens.shape[2]
        self.summary = nn.Sequential(Linear(size, width), nn.SiLU(), Linear(width, width))
        self.trunk = _Stream(config, width)
        self.output = _Output(width, width, self.patches.size)

    def forward(self, noised: Tensor, times: Tensor, condition: Embedded) -> Tensor:
        """Map noised [B, C, H, W] to a prediction of that shape."""
        patches, time = self.patches.cut(noised), self.time(times)[:, None]
        signal = functional.silu(time + self.summary(_summary(condition))[:, None])
        tokens = self.through_trunk(self.input(patches) + self.positions, signal, condition)
        return self.patches.join(self.through_head(tokens, signal, patches, time))

    @property
    def is_narrow(self) -> bool:
        """Whether a patch has more numbers than the tokens that it is predicted from."""
        return self.output.linear.in_features < self.patches.size

    def through_trunk(self, tokens: Tensor, signal: Tensor, condition: Embedded) -> Tensor:
        """Run the blocks."""
        return self.trunk(tokens, signal)

    def through_head(self, tokens: Tensor, signal: Tensor, patches: Tensor, time: Tensor) -> Tensor:
        """Turn the trunk's tokens into patches."""
        return self.output(tokens, signal)


def _usual_patch(shape: tuple[int, ...], width: int) -> int:
    if shape[0] > _MOST_COLOURS:
        return 1
    side = max(-(-max(shape[1:]) // _USUAL_GRID_SIDE), 2)
    while side > 1 and shape[0] * side**2 > width:
        side //= 2
    return side


def _summary(condition: Embedded) -> Tensor:
    """Return the pooled vector or the mean token, at one scale whatever the embedder."""
    tokens, mask, pooled = condition
    vector = pooled if pooled.shape[1] else tokens.masked_fill(~mask[..., None], 0.0).sum(1)
    return _unit_scale(vector)


def _unit_scale(vectors: Tensor) -> Tensor:
    return functional.normalize(vectors, dim=-1) * vectors.shape[-1] ** 0.5


@MODEL_REGISTRY.register("ddt")
class DDT(DiT):
    """A DiT whose tokens modulate a shallow, wide head, so that the trunk may be narrower than a latent."""

    class Config(DiT.Config):
        """Settings of `ddt`."""

        width: int = Field(128, ge=1)
        """The size of the trunk's tokens."""
        head_width: int | None = Field(None, ge=1)
        """The size of the head's tokens. By default that of a patch, or the trunk's if that is larger."""
        head_layers: int = Field(1, ge=0)
        """Blocks in the head. With none it is a modulated linear map."""

        @model_validator(mode="after")
        def _heads_divide_head_width(self) -> Self:
            if (self.head_width or 0) % self.heads:
                raise config_error("heads", f"{self.heads} does not divide head_width. Change one.")
            return self

    def __init__(self, config: Config, shape: tuple[int, ...], null: Embedded) -> None:
        super().__init__(config, shape, null)
        width = config.head_width or max(-(-self.patches.size // config.heads) * config.heads, config.width)
        self.head_input = Linear(self.patches.size, width)
        # A random square matrix all but loses some directions, whose noise the head could then not remove.
        nn.init.orthogonal_(self.head_input.weight)
        self.head = _Stream(
            config.model_copy(update={"width": width, "layers": config.head_layers}), config.width
        )
        self.output = _Output(width, config.width, self.patches.size)

    def through_head(self, tokens: Tensor, signal: Tensor, patches: Tensor, time: Tensor) -> Tensor:
        """Embed the noised patches afresh, and modulate each by its own token of the trunk."""
        signal = functional.silu(tokens + time)
        return self.output(self.head(self.head_input(patches), signal), signal)


@MODEL_REGISTRY.register("mmdit")
class MMDiT(DiT):
    """Text and image tokens with weights of their own, in one attention (Esser et al., 2024)."""

    def __init__(self, config: DiT.Config, shape: tuple[int, ...], null: Embedded) -> None:
        super().__init__(config, shape, null)
        width = config.width
        self.text_input = Linear(null.tokens.shape[2], width)
        self.text = _Stream(config.model_copy(update={"layers": config.layers - 1}), width)
        # Nothing reads the text after the last attention, so there it only gives keys and values.
        self.last_text = nn.Sequential(nn.LayerNorm(width), Linear(width, 2 * width))

    def through_trunk(self, tokens: Tensor, signal: Tensor, condition: Embedded) -> Tensor:
        """Each stream's queries see both streams' keys, apart from the text's padding."""
        text = self.text_input(_unit_scale(condition.tokens.masked_fill(~condition.mask[..., None], 0.0)))
        is_real = functional.pad(condition.mask, (0, tokens.shape[1]), value=True)
        bias = torch.where(is_real, 0.0, -torch.inf)[:, None, None]
        for index, block in enumerate(self.trunk.blocks):
            modulation = self.trunk.modulation(index, signal)
            normed, image_kv = block.project(tokens, modulation)
            if index < len(self.text.blocks):
                text_block, text_modulation = self.text.blocks[index], self.text.modulation(index, signal)
                text_normed, text_kv = text_block.project(text, text_modulation)
                both = torch.cat([text_kv, image_kv], dim=1)
                text = text_block.finish(text, text_normed, both, bias, text_modulation)
            else:
                both = torch.cat([self.last_text(text), image_kv], dim=1)
            tokens = block.finish(tokens, normed, both, bias, modulation)
        return tokens
