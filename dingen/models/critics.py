"""Action-value networks."""

import copy
from typing import Self, TypeVar

import torch
from torch import Tensor, nn

from dingen.config.base import ComponentConfig
from dingen.registry import MODEL_REGISTRY

Network = TypeVar("Network", bound=nn.Module)


class TwinCritics(nn.ModuleList):
    """Two critics with their own weights. Their minimum (clipped double Q) curbs overestimation."""

    @classmethod
    def build(cls, model: ComponentConfig, state_size: int, action_size: int) -> Self:
        """Return two networks of this kind."""
        return cls(MODEL_REGISTRY.build(model, state_size + action_size, 1) for _ in range(2))

    def forward(self, states: Tensor, actions: Tensor) -> Tensor:
        """Map states [B, S] and actions [B, A] to both values, [2, B]."""
        joined = torch.cat([states, actions], dim=1)
        return torch.stack([critic(joined).squeeze(1) for critic in self])

    def first(self, states: Tensor, actions: Tensor) -> Tensor:
        """Return the first critic's values [B] alone."""
        return self[0](torch.cat([states, actions], dim=1)).squeeze(1)


def frozen_copy(network: Network) -> Network:
    """Return a copy that takes no gradient, as a target network or a reference model."""
    return copy.deepcopy(network).requires_grad_(False)
