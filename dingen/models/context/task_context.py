"""The `task_context` model: infers a task from transitions, and predicts its rewards and dynamics."""

import torch
from pydantic import Field
from torch import Tensor

from dingen.envs.spec import Spec
from dingen.models.base import ContextModel, Model
from dingen.models.layers import Activation
from dingen.models.mlp import mlp
from dingen.registry import MODEL_REGISTRY


@MODEL_REGISTRY.register("task_context")
class TaskContext(ContextModel):
    """The MetaDiffuser paper's context encoder, with the reward and dynamics models that train it."""

    class Config(Model.Config):
        """Settings of `task_context`."""

        size: int = Field(16, ge=1)
        """The length of the context vector z."""
        width: int = Field(128, ge=1)
        """The width of every hidden layer."""
        encoder_layers: int = Field(2, ge=1)
        """Hidden layers of the encoder."""
        head_layers: int = Field(2, ge=1)
        """Hidden layers of the reward model and of the dynamics model."""
        activation: Activation = "silu"
        """What follows each hidden layer: relu, gelu, silu, mish or tanh."""

    def __init__(self, config: Config, spec: Spec) -> None:
        super().__init__()
        self.size = config.size
        states, step = spec.observation_size, spec.observation_size + spec.action_size
        activation, hidden = config.activation, [config.width]
        self.encoder = mlp(activation, hidden * config.encoder_layers, step + 1 + states, config.size)
        self.reward_model = mlp(activation, hidden * config.head_layers, step + config.size, 1)
        self.dynamics_model = mlp(activation, hidden * config.head_layers, step + config.size, states)

    def encode(self, states: Tensor, actions: Tensor, rewards: Tensor, mask: Tensor) -> Tensor:
        """Return z [B, Z]: the mean code of the transitions (s, a, r, s') in h + 1 consecutive steps.

        `states` is [B, h + 1, S], `actions` [B, h + 1, A], and `rewards` and `mask` [B, h + 1].
        """
        real = (mask[:, :-1] & mask[:, 1:])[..., None]
        transitions = [states[:, :-1], actions[:, :-1], rewards[:, :-1, None], states[:, 1:]]
        codes = self.encoder(torch.where(real, torch.cat(transitions, dim=-1), 0.0))
        return (codes * real).sum(1) / real.sum(1).clamp(min=1)

    def predict(self, states: Tensor, actions: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """Return rewards [B, T] and next states [B, T, S] for T steps of each task `context` [B, Z]."""
        inputs = torch.cat([states, actions, context[:, None].expand(-1, states.shape[1], -1)], dim=-1)
        return self.reward_model(inputs).squeeze(-1), states + self.dynamics_model(inputs)
