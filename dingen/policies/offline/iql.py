"""Implicit Q-Learning (Kostrikov et al., 2022). It never asks the critic about an action outside the data."""

import math

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from dingen.data.windows import Batch
from dingen.envs.spec import Spec
from dingen.policies.actor import Actor, Briefing, Portable, StatelessActor
from dingen.policies.offline.offline_q import OfflineActorCritic
from dingen.policies.updates import Loss, Target, Update
from dingen.registry import MODEL_REGISTRY, POLICY_REGISTRY
from dingen.utils.densities import gaussian_log_density
from dingen.utils.seeds import derive_seed

_LOG_STD_RANGE = -5.0, 2.0


def expectile_error(differences: Tensor, expectile: float) -> Tensor:
    """Return squares, weighted by `expectile` where the difference is positive and by the rest elsewhere."""
    return torch.where(differences > 0, expectile, 1 - expectile) * differences.square()


@POLICY_REGISTRY.register("iql")
class IQL(OfflineActorCritic):
    """Implicit Q-Learning: clones the logged actions, weighted by how much better than usual they are."""

    class Config(OfflineActorCritic.Config):
        """Settings of `iql`."""

        expectile: float = Field(0.7, gt=0, lt=1)
        """Which expectile of Q a state is worth. At 0.5 it is the data's value, and near 1 the best
        action's."""
        inverse_temperature: float = Field(3.0, ge=0)
        """How sharply cloning favours high advantages, in units of scaled reward. At 0 it is plain
        cloning."""
        max_weight: float = Field(100.0, ge=1)
        """The most that one sample may weigh."""

    config: Config

    def __init__(self, config: Config, spec: Spec) -> None:
        super().__init__(config, spec)
        self.value_network = MODEL_REGISTRY.build(config.model, spec.observation_size, 1)
        self.log_std = nn.Parameter(torch.zeros(spec.action_size))

    def updates(self) -> list[Update]:
        """Train all in one update. No network is in two losses, and so they can share their passes."""
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        target = Target(self.target_critics, self.critics, self.config.target_rate)
        return [Update("policy", self.loss, trained, targets=[target])]

    def loss(self, batch: Batch) -> Loss:
        """Return the sum of the value's expectile loss, the critics' errors and the weighted cloning loss."""
        config = self.config
        states, actions = self.states(batch["observations"]), self.action_scaler(batch["actions"])
        with torch.no_grad():
            action_values = self.target_critics(states, actions).amin(0)
            next_values = self.value_network(self.states(batch["next_observations"])).squeeze(1)
        advantages = action_values - self.value_network(states).squeeze(1)
        exponents = (config.inverse_temperature * advantages.detach()).clamp(max=math.log(config.max_weight))
        log_std = self.log_std.clamp(*_LOG_STD_RANGE)
        distances = (actions - self.actor_network(states).tanh()) / log_std.exp()
        errors = self.critics(states, actions) - self.critic_targets(batch, next_values)
        terms = {
            "value_loss": expectile_error(advantages, config.expectile),
            "critic_loss": errors.square().sum(0),
            "actor_loss": -exponents.exp() * gaussian_log_density(distances, log_std).sum(1),
        }
        stacked = torch.stack(list(terms.values()))
        means = dict(zip(terms, stacked.detach().mean(1), strict=True))
        return Loss.mean(stacked.sum(0), value=action_values.mean(), **means)

    def actor(self, briefing: Briefing) -> Actor:
        """Act by the mean, or when exploring by a draw from the Gaussian that was fitted."""
        if not briefing.explore:
            return super().actor(briefing)
        generators = [np.random.default_rng(derive_seed(seed, "actions")) for seed in briefing.seeds]

        def sample(observations: Tensor) -> Tensor:
            noise = np.stack([own.standard_normal(self.spec.action_size, np.float32) for own in generators])
            offsets = self.log_std.clamp(*_LOG_STD_RANGE).exp() * torch.from_numpy(noise).to(self.device)
            return self.action_scaler.restore(self.action_scaler(self.decide(observations)) + offsets)

        return StatelessActor(self.device, sample)

    def portable(self) -> Portable:
        """Act by the mean, unless a subclass has an actor of its own."""
        if type(self).actor is not IQL.actor:
            return super().portable()
        return Portable(self.decide, {"observations": torch.zeros(2, *self.spec.observation_shape)})
