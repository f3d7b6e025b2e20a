"""The `task_encoder` model: a task model, with an encoder from any set of transitions to a task vector."""

import torch
from pydantic import Field
from torch import Tensor

from dingen.envs.spec import Spec
from dingen.models.context.task_model import Scaled, TaskModel
from dingen.models.mlp import mlp
from dingen.registry import MODEL_REGISTRY

_LARGEST_LOG_WEIGHT = 3.0


@MODEL_REGISTRY.register("task_encoder")
class TaskEncoder(TaskModel):
    """MetaDiffuser's context model. Its encoder keeps a running sum, so it can be updated at every step."""

    class Config(TaskModel.Config):
        """Settings of `task_encoder`."""

        encoder_layers: int = Field(2, ge=1)
        """Hidden layers that each transition passes, before the codes of all are averaged."""

    headroom: Tensor

    def __init__(self, config: Config, spec: Spec) -> None:
        super().__init__(config, spec)
        self.sum_size = config.width + 1
        # The log of how much a reward changes with its action.
        self.log_leverage = torch.nn.Parameter(torch.tensor(-2.0))
        # How far the best logged episodes lie above the rest.
        self.register_buffer("headroom", torch.tensor(1.0))
        inputs = config.reward_features + 1 + 2 * config.size
        of_each = mlp(config.activation, [config.width] * config.encoder_layers, inputs, self.sum_size)
        of_all = mlp(config.activation, [2 * config.width], config.width, config.size)
        self.encoder = torch.nn.ModuleDict({"each": of_each, "all": of_all})

    def evidence(self, steps: Scaled) -> Tensor:
        """Return what the encoder reads of each transition: only what the task model finds to depend on z."""
        _, change_errors, shares = self.errors()
        usual, slopes = self.dynamics(steps.states, steps.actions)
        unexplained = (self.change_scaler(steps.next_states - steps.states) - usual) / change_errors
        slopes = slopes / change_errors[:, None]
        # The gradient and the curvature in z of the dynamics' likelihood, squashed against outliers.
        of_dynamics = torch.cat([slopes * unexplained[..., None], slopes.square()], dim=-1)
        features = self.step_features(steps.states, steps.actions, steps.next_states)
        task_rewards = steps.rewards[..., None] - self.action_cost(steps.actions)
        return torch.cat([features, task_rewards, (of_dynamics * shares[:, None]).sum(-2).asinh()], dim=-1)

    def summed(self, evidence: Tensor, mask: Tensor) -> Tensor:
        """Return the sum [B, sum_size] of weighted codes, and of their weights, over `evidence` [B, K, E]."""
        outputs = self.encoder["each"](torch.where(mask[..., None], evidence, 0.0).flatten(0, 1))
        codes, logits = outputs.unflatten(0, mask.shape).split([self.sum_size - 1, 1], dim=-1)
        weights = (_LARGEST_LOG_WEIGHT * logits.tanh()).exp() * mask[..., None]
        return torch.cat([(weights * codes).sum(1), weights.sum(1)], dim=-1)

    def context(self, sums: Tensor) -> Tensor:
        """Return z [B, Z] from what `summed` gives, added up over any number of calls."""
        return self.encoder["all"](sums[:, :-1] / sums[:, -1:].clamp(min=1e-6))
