"""The transformer block."""

from typing import NamedTuple, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn import functional

from dingen.config.base import config_error
from dingen.models.base import Model
from dingen.models.layers import ACTIVATIONS, Activation, Dropout, Linear

EVERY_TOKEN = slice(None)


class TransformerConfig(Model.Config):
    """Settings of a model that is a stack of blocks."""

    width: int = Field(64, ge=1)
    """The size of a token."""
    layers: int = Field(2, ge=1)
    """The number of blocks."""
    heads: int = Field(1, ge=1)
    """Attention heads in each block. They must divide the width."""
    mlp_ratio: int = Field(4, ge=1)
    """How many times wider than a token each block's MLP is."""
    activation: Activation = "relu"
    """The MLP's activation: relu, gelu, silu, mish or tanh."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """The dropout rate on attention weights, on both residual branches, and on Prompt-DT's embeddings."""

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise config_error("heads", f"{self.heads} does not divide the width {self.width}. Change one.")
        return self

    def blocks(self) -> nn.ModuleList:
        """Build the stack."""
        sizes = self.width, self.heads, self.mlp_ratio * self.width
        return nn.ModuleList(Block(*sizes, self.activation, self.dropout) for _ in range(self.layers))


class Modulation(NamedTuple):
    """Adaptive layer norm's inputs to a block. Each is [B, 1, D], or [B, T, D] to differ by token."""

    attention_shift: Tensor
    attention_scale: Tensor
    attention_gate: Tensor
    mlp_shift: Tensor
    mlp_scale: Tensor
    mlp_gate: Tensor


def modulated(normed: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """Return normed * (1 + scale) + shift."""
    return torch.addcmul(shift, normed, 1 + scale)


class Block(nn.Module):
    """A pre-norm block as in GPT-2, which can skip the tokens whose output nobody reads."""

    def __init__(
        self, width: int, heads: int, mlp_width: int, activation: Activation, dropout: float
    ) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.query = Linear(width, width)
        self.key_value = Linear(width, 2 * width)
        self.attention_out = Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            Linear(width, mlp_width), ACTIVATIONS[activation](), Linear(mlp_width, width)
        )
        self.dropout = Dropout(dropout)

    def forward(
        self,
        tokens: Tensor,
        bias: Tensor | None = None,
        past: Tensor | None = None,
        keep: slice = EVERY_TOKEN,
        modulation: Modulation | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the outputs of the kept tokens [B, Q, D], and all tokens' keys and values [B, T, 2D].

        `past` [B, P, 2D] holds keys and values of earlier tokens. `bias` [B, 1, T, P + T] is added
        to the attention scores; see `causal_bias`.
        """
        normed, keys_values = self.project(tokens, modulation)
        seen = keys_values if past is None else torch.cat([past, keys_values], dim=1)
        bias = None if bias is None else bias[:, :, keep]
        return self.finish(tokens[:, keep], normed[:, keep], seen, bias, modulation), keys_values

    def project(self, tokens: Tensor, modulation: Modulation | None) -> tuple[Tensor, Tensor]:
        """Do the first half of `forward`: return the normed tokens, and their keys and values."""
        normed = self.attention_norm(tokens)
        if modulation is not None:
            normed = modulated(normed, modulation.attention_shift, modulation.attention_scale)
        return normed, self.key_value(normed)

    def finish(
        self, tokens: Tensor, normed: Tensor, seen: Tensor, bias: Tensor | None, modulation: Modulation | None
    ) -> Tensor:
        """Do the second half: attend to the keys and values `seen`, and pass the MLP."""
        keys, values = seen.chunk(2, dim=-1)
        mixed = self.dropout(self.attention_out(self._attend(self.query(normed), keys, values, bias)))
        if modulation is None:
            tokens = tokens + mixed
            return tokens + self.dropout(self.mlp(self.mlp_norm(tokens)))
        tokens = tokens + modulation.attention_gate * mixed
        normed = modulated(self.mlp_norm(tokens), modulation.mlp_shift, modulation.mlp_scale)
        return tokens + modulation.mlp_gate * self.dropout(self.mlp(normed))

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
        queries, keys, values = (
            x.unflatten(-1, (self.heads, -1)).transpose(1, 2) for x in (queries, keys, values)
        )
        rate = self.dropout.rate if self.training else 0.0
        if self.training and queries.device.type == "cpu":
            # torch's fused kernel has no dropout on the CPU, and its fallback is slower than this.
            scores = (queries * queries.shape[-1] ** -0.5) @ keys.mT
            mixed = self.dropout((scores if bias is None else scores.add_(bias)).softmax(-1)) @ values
        else:
            mixed = functional.scaled_dot_product_attention(queries, keys, values, bias, rate)
        return mixed.transpose(1, 2).flatten(2)


def causal_bias(real: Tensor, queries: int) -> Tensor:
    """Return scores [B, 1, queries, T] that let each of the last `queries` tokens see earlier real ones.

    `real` [B, T] is false on padding. Padding sees itself, so that no row is empty.
    """
    positions = torch.arange(real.shape[1], device=real.device)
    query_at = positions[-queries:, None]
    visible = (real[:, None, None] & (positions < query_at)) | (positions == query_at)
    return torch.where(visible, 0.0, -torch.inf)
