"""What TD3+BC and ReBRAC take from TD3 (Fujimoto et al., 2018): a target actor, and delayed updates."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from dingen.data.windows import Batch
from dingen.envs.spec import Spec
from dingen.models.critics import frozen_copy
from dingen.policies.offline.offline_q import OfflineActorCritic
from dingen.policies.updates import Loss, Target, Update


class TD3(OfflineActorCritic):
    """A deterministic actor with a target network. A subclass writes `actor_loss`."""

    class Config(OfflineActorCritic.Config):
        """Settings of every policy that is built on TD3."""

        target_noise: float = Field(0.2, ge=0)
        """The standard deviation σ of target policy smoothing, with actions in [-1, 1]."""
        target_noise_clip: float = Field(0.5, ge=0)
        """The bound c that this noise is clipped to."""
        actor_every: int = Field(2, ge=1)
        """Policy delay d: updates of the critics for each one of the actor and of the target networks."""

    config: Config
    run_defaults: ClassVar = {"collector.action_noise": 0.1}

    def __init__(self, config: Config, spec: Spec) -> None:
        super().__init__(config, spec)
        self.target_actor = frozen_copy(self.actor_network)

    def updates(self) -> list[Update]:
        """Train the critics, and less often the actor, after which the targets follow."""
        rate, every, actor = self.config.target_rate, self.config.actor_every, self.actor_network
        targets = [Target(self.target_critics, self.critics, rate), Target(self.target_actor, actor, rate)]
        critic_rate = self.config.critic_learning_rate
        return [
            Update("critic", self.critic_loss, self.critics.parameters(), learning_rate=critic_rate),
            # The actor's loss divides by the batch's mean |Q|.
            Update("actor", self.actor_loss, actor.parameters(), every, targets=targets, whole_batch=True),
        ]

    def critic_loss(self, batch: Batch) -> Loss:
        """Return both critics' squared error to r + γ V(s'), where a' = π'(s') + clip(noise, -c, c)."""
        with torch.no_grad():
            next_states, limit = self.states(batch["next_observations"]), self.config.target_noise_clip
            noise = (torch.randn_like(batch["actions"]) * self.config.target_noise).clamp(-limit, limit)
            actions = (self.target_actor(next_states).tanh() + noise).clamp(-1, 1)
            targets = self.critic_targets(batch, self.next_values(batch, next_states, actions))
        values = self.critics(self.states(batch["observations"]), self.action_scaler(batch["actions"]))
        return Loss.mean((values - targets).square().sum(0), value=values.detach().mean())

    def next_values(self, batch: Batch, next_states: Tensor, next_actions: Tensor) -> Tensor:
        """Return V(s') = min Q'(s', a') [B]."""
        return self.target_critics(next_states, next_actions).amin(0)

    def actor_loss(self, batch: Batch) -> Loss:
        """Return the actor's loss."""
        raise self.not_written("actor_loss")
