"""The `recurrent_context` model: Meta-DT's world model."""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from dingen.models.base import Model
from dingen.models.mlp import mlp
from dingen.registry import MODEL_REGISTRY


@MODEL_REGISTRY.register("recurrent_context")
class RecurrentContext(Model):
    """A GRU from the last few steps to a task vector z, and a decoder of the next reward and state."""

    class Config(Model.Config):
        """Settings of `recurrent_context`."""

        size: int = Field(16, ge=1)
        """The length of z."""
        width: int = Field(64, ge=1)
        """The width of the GRU and of the decoder's hidden layers."""
        steps: int = Field(4, ge=1)
        """Context horizon h: the earlier steps that z is read from."""

    def __init__(self, config: Config, state_size: int, action_size: int) -> None:
        super().__init__()
        self.size, self.steps = config.size, config.steps
        self.cell = nn.GRUCell(state_size + action_size + 1, config.width)
        self.output = nn.Linear(config.width, config.size)
        self.decoder = mlp("relu", [config.width] * 2, state_size + action_size + self.size, 1 + state_size)

    def forward(self, states: Tensor, actions: Tensor, rewards: Tensor, mask: Tensor) -> Tensor:
        """Return z [B, K, Z] at each step of a window, from the h before it. Absent ones read as zeros."""
        steps = torch.where(mask[..., None], torch.cat([states, actions, rewards[..., None]], 2), 0.0)
        padded, hidden = functional.pad(steps, (0, 0, self.steps, 0)), None
        for first in range(self.steps):
            hidden = self.cell(padded[:, first : first + mask.shape[1]].flatten(0, 1), hidden)
        return self.output(hidden).unflatten(0, mask.shape)

    def errors(self, states: Tensor, actions: Tensor, rewards: Tensor, mask: Tensor) -> Tensor:
        """Return the squared error of r plus the mean one of s' - s, at all but the last step [B, K - 1]."""
        vectors = self(states, actions, rewards, mask)
        predicted = self.decoder(torch.cat([states, actions, vectors], 2)[:, :-1])
        errors = (predicted - torch.cat([rewards[:, :-1, None], states.diff(dim=1)], 2)).square()
        return torch.where(mask[:, :-1] & mask[:, 1:], errors[..., 0] + errors[..., 1:].mean(2), 0.0)
