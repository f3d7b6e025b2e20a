"""What the offline actor-critics share: an actor, twin critics with targets, and logged transitions."""

from typing import ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from dingen.config.base import ComponentConfig, part
from dingen.data.training import TrainingData
from dingen.data.transitions import Transitions
from dingen.data.windows import Batch, Sampler
from dingen.envs.spec import Spec
from dingen.errors import UserError
from dingen.models.base import VectorModel
from dingen.models.critics import TwinCritics, frozen_copy
from dingen.models.mlp import MLP
from dingen.policies.offline.logged import StepLearner
from dingen.registry import MODEL_REGISTRY
from dingen.rl.returns import td_target


def mean_size(values: Tensor) -> Tensor:
    """Return mean |Q| as a constant. Dividing by it frees an actor's loss from the rewards' scale."""
    return values.detach().abs().mean().clamp(min=1e-6)


class OfflineActorCritic(StepLearner):
    """A policy that learns action values from logged transitions, and acts by its actor's mean."""

    class Config(StepLearner.Config):
        """Settings of every offline actor-critic."""

        model: ComponentConfig = part(MODEL_REGISTRY, "mlp", VectorModel)
        """The network of the actor and of each critic."""
        critic_model: ComponentConfig | None = part(MODEL_REGISTRY, "mlp", VectorModel, optional=True)
        """The network of each critic, where it is not `model`. `rebrac` and `fql` add layer norm to `model`,
        but not to this."""
        critic_learning_rate: float | None = Field(None, gt=0)
        """The critics' learning rate, where it is not `learn.learning_rate`."""
        raw_observations: bool = False
        """Whether observations go unstandardised, as in the papers of IQL, ReBRAC and FQL."""
        discount: float = Field(0.99, ge=0, le=1)
        """Discount γ. Higher looks further ahead."""
        target_rate: float = Field(0.005, gt=0, le=1)
        """Polyak rate τ of the target networks. Higher follows their sources sooner, and less stably."""
        return_range: float | None = Field(None, gt=0)
        """If set, rewards are first scaled so that the returns of the best and the worst logged episodes
        differ by this much. IQL's paper takes 1000 for locomotion."""
        reward_scale: float = Field(1.0, gt=0)
        """Multiplies the rewards. Values of the order of 10 to 100 are learned soonest."""
        reward_shift: float = 0.0
        """Added to the scaled rewards. With -1, a sparse task pays for reaching its goal early."""

    config: Config
    sources = ("dataset", "mixed", "replay")
    sees_images = True
    normalises_critics: ClassVar[bool] = False
    """Whether critics that follow an `mlp` in `model` get layer norm."""
    actor_takes_noise: ClassVar[bool] = False
    """Whether the actor's input ends with noise of an action's size."""
    range_scale: Tensor

    def __init__(self, config: Config, spec: Spec) -> None:
        super().__init__(config, spec)
        self.observation_scaler.stays_raw = config.raw_observations
        inputs = spec.observation_size + spec.action_size * self.actor_takes_noise
        self.actor_network = MODEL_REGISTRY.build(config.model, inputs, spec.action_size)
        critic = config.critic_model or config.model
        if self.normalises_critics and not config.critic_model and isinstance(critic, MLP.Config):
            critic = critic.model_copy(update={"layer_norm": True})
        self.critics = TwinCritics.build(critic, spec.observation_size, spec.action_size)
        self.target_critics = frozen_copy(self.critics)
        if config.return_range:
            self.register_buffer("range_scale", torch.ones(()))

    def fit_to_logs(self, data: TrainingData, is_new: bool) -> None:
        """Also find the factor that `return_range` asks for."""
        super().fit_to_logs(data, is_new)
        if is_new and self.config.return_range:
            if not (logged_range := float(np.ptp(data.episodes.returns))):
                raise UserError(
                    "policy.return_range is set, but all logged returns are equal. Set it to null."
                )
            self.range_scale.fill_(self.config.return_range / logged_range)

    def sampler(self, data: TrainingData) -> Sampler:
        """Draw transitions."""
        return self.in_env_units(Transitions(data.episodes, self.device))

    def critic_targets(self, batch: Batch, next_values: Tensor) -> Tensor:
        """Return the TD target r + γ V(s') [B], with the reward scaled and shifted."""
        rewards = batch["rewards"] * self.range_scale if self.config.return_range else batch["rewards"]
        rewards = rewards * self.config.reward_scale + self.config.reward_shift
        return td_target(rewards, next_values, batch["terminated"], self.config.discount)

    def decide(self, observations: Tensor) -> Tensor:
        """Return the actor's action."""
        return self.action_scaler.restore(self.actor_network(self.states(observations)).tanh())
