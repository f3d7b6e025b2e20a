"""The `sable_network` model: a retention encoder over observations, and a decoder over actions.

Tokens are [B, T * N, E]. How they see each other is passed in as `retain`, so that acting and training
run the same layers.
"""

import math
from collections.abc import Callable
from typing import Self, TypeAlias

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn import functional

from dingen.config.base import config_error
from dingen.models.base import Model
from dingen.models.layers import Linear
from dingen.models.sequence.retention import head_decays
from dingen.registry import MODEL_REGISTRY

# (the layer's number, queries, keys, values, all [B, H, tokens, d]) -> [B, H, tokens, d]
Retain: TypeAlias = Callable[[int, Tensor, Tensor, Tensor], Tensor]

_EPSILON = 1e-6


def _linear(inputs: int, outputs: int, bias: bool = True, gain: float = math.sqrt(2)) -> Linear:
    layer = Linear(inputs, outputs, bias)
    nn.init.orthogonal_(layer.weight, gain)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def _norm(width: int) -> nn.Module:
    return nn.RMSNorm(width, eps=_EPSILON)


def _head(width: int, outputs: int) -> nn.Module:
    return nn.Sequential(_linear(width, width), nn.GELU(), _norm(width), _linear(width, outputs, gain=0.01))


class MultiScaleRetention(nn.Module):
    """Gated retention with several heads. `number` tells `retain` whose state to use."""

    def __init__(self, width: int, heads: int, number: int) -> None:
        super().__init__()
        self.heads, self.number = heads, number
        self.query, self.output = Linear(width, width, bias=False), Linear(width, width, bias=False)
        self.key_value_gate = Linear(width, 3 * width, bias=False)
        for layer in (self.query, self.key_value_gate, self.output):
            nn.init.normal_(layer.weight, std=1 / width)
        self.scale, self.shift = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, target: Tensor, source: Tensor, positions: Tensor | None, retain: Retain) -> Tensor:
        """Take queries from `target`, and keys, values and the gate from `source`."""
        if positions is not None:
            target, source = target + positions, source + positions
        keys, values, gate = self.key_value_gate(source).chunk(3, dim=-1)
        projections = self.query(target), keys, values
        by_head = (tokens.unflatten(-1, (self.heads, -1)).transpose(1, 2) for tokens in projections)
        retained = retain(self.number, *by_head).transpose(1, 2)
        # Each token's head is normalised alone. A GroupNorm would pool over tokens, and so see later agents.
        normalised = functional.layer_norm(retained, retained.shape[-1:], eps=_EPSILON).flatten(2)
        return self.output(functional.silu(gate) * torch.addcmul(self.shift, self.scale, normalised))


class SwiGLU(nn.Module):
    """A gated feed-forward layer. Only its last matrix starts at zero, or none would get a gradient."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate, self.value = (_linear(width, width, bias=False, gain=1.0) for _ in range(2))
        self.output = _linear(width, width, bias=False, gain=0.0)

    def forward(self, tokens: Tensor) -> Tensor:
        """Map [..., E] to [..., E]."""
        return self.output(functional.silu(self.gate(tokens)) * self.value(tokens))


class _EncoderBlock(nn.Module):
    def __init__(self, width: int, heads: int, number: int) -> None:
        super().__init__()
        self.retention, self.feed_forward = MultiScaleRetention(width, heads, number), SwiGLU(width)
        self.norms = nn.ModuleList(_norm(width) for _ in range(2))

    def forward(self, tokens: Tensor, positions: Tensor | None, retain: Retain) -> Tensor:
        tokens = self.norms[0](tokens + self.retention(tokens, tokens, positions, retain))
        return self.norms[1](tokens + self.feed_forward(tokens))


class _DecoderBlock(nn.Module):
    def __init__(self, width: int, heads: int, number: int) -> None:
        super().__init__()
        self.of_actions = MultiScaleRetention(width, heads, number)
        self.of_observations = MultiScaleRetention(width, heads, number + 1)
        self.feed_forward = SwiGLU(width)
        self.norms = nn.ModuleList(_norm(width) for _ in range(3))

    def forward(self, tokens: Tensor, encoded: Tensor, positions: Tensor | None, retain: Retain) -> Tensor:
        tokens = self.norms[0](tokens + self.of_actions(tokens, tokens, positions, retain))
        tokens = self.norms[1](encoded + self.of_observations(encoded, tokens, positions, retain))
        return self.norms[2](tokens + self.feed_forward(tokens))


@MODEL_REGISTRY.register("sable_network")
class SableNetwork(Model):
    """Sable's encoder and decoder. It is built as `cls(config, agents, features, action_size)`."""

    class Config(Model.Config):
        """Settings of `sable_network`."""

        width: int = Field(64, ge=2, multiple_of=2)
        """The size of a token."""
        heads: int = Field(1, ge=1)
        """Heads of each retention layer. Each has its own decay."""
        layers: int = Field(1, ge=1)
        """Blocks of the encoder, and of the decoder."""
        decay_scale: float = Field(0.8, gt=0, le=1)
        """Multiplies every head's decay κ. With memory, lower forgets earlier steps sooner."""
        agent_ids: bool = True
        """Whether each agent has an embedding of its own, which lets agents that see the same act apart."""

        @model_validator(mode="after")
        def _heads_divide(self) -> Self:
            if self.width % self.heads:
                raise config_error("heads", f"{self.heads} does not divide width {self.width}. Change one.")
            return self

    decays: Tensor
    frequencies: Tensor

    def __init__(self, config: Config, agents: int, features: int, action_size: int) -> None:
        super().__init__()
        width, heads, layers = config.width, config.heads, config.layers
        self.state_shape = 3 * layers, heads, width // heads, width // heads
        """The states of all retention layers, the encoder's first."""
        self.register_buffer("decays", head_decays(heads, config.decay_scale), persistent=False)
        self.register_buffer("frequencies", 10_000 ** -(torch.arange(0, width, 2) / width), persistent=False)
        self.observation_input = _linear(features, width)
        # A one-hot id in the input would do the same, in memory that grows with the square of the agents.
        self.agent_ids = nn.Parameter(0.5 * torch.randn(agents, width)) if config.agent_ids else None
        self.block_input_norm = _norm(width)
        self.encoder = nn.ModuleList(_EncoderBlock(width, heads, layer) for layer in range(layers))
        self.action_input = nn.Sequential(
            _linear(action_size + 1, width, bias=False), nn.GELU(), _norm(width)
        )
        self.decoder = nn.ModuleList(
            _DecoderBlock(width, heads, layers + 2 * layer) for layer in range(layers)
        )
        self.value_head, self.action_head = _head(width, 1), _head(width, action_size)

    def positions(self, step_counts: Tensor) -> Tensor:
        """Return the sinusoidal code [..., E] of steps [...]."""
        angles = step_counts[..., None] * self.frequencies
        return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)

    def encode(self, features: Tensor, positions: Tensor | None, retain: Retain) -> tuple[Tensor, Tensor]:
        """Map the agents' features [B, T, N, O] to tokens [B, T * N, E] and values [B, T * N]."""
        tokens = self.observation_input(features)
        tokens = functional.gelu(tokens if self.agent_ids is None else tokens + self.agent_ids).flatten(1, 2)
        for block in self.encoder:
            tokens = block(self.block_input_norm(tokens), positions, retain)
        return tokens, self.value_head(tokens).squeeze(-1)

    def decode(self, previous: Tensor, encoded: Tensor, positions: Tensor | None, retain: Retain) -> Tensor:
        """Return logits or means [B, tokens, A]. `previous` [B, tokens, 1 + A] holds the action of the agent
        before, or for a step's first agent a 1 in front of zeros."""
        tokens = self.action_input(previous)
        for block in self.decoder:
            tokens = block(tokens, encoded, positions, retain)
        return self.action_head(tokens)
