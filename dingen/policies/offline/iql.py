"""Implicit Q-Learning (Kostrikov et al., 2022). It never asks the critic about an action outside the data."""

import math
from functools import partial

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn

from dingen.data.training import TrainingData
from dingen.data.windows import Batch
from dingen.envs.spec import Spec
from dingen.models.masks import ActionMask
from dingen.policies.actor import Actor, Briefing, Portable, SamplingActor, example_inputs
from dingen.policies.offline.offline_q import OfflineActorCritic
from dingen.policies.updates import Loss, Schedule, Target, Update
from dingen.registry import MODEL_REGISTRY, POLICY_REGISTRY
from dingen.utils.densities import gaussian_log_density

_LOG_STD_RANGE = -5.0, 2.0


def expectile_error(differences: Tensor, expectile: float) -> Tensor:
    """Return the asymmetric squared error L₂^τ(u) = |τ - 1(u < 0)| u²."""
    return torch.where(differences > 0, expectile, 1 - expectile) * differences.square()


@POLICY_REGISTRY.register("iql")
class IQL(OfflineActorCritic):
    """Implicit Q-Learning: expectile regression of V, then advantage-weighted behaviour cloning."""

    class Config(OfflineActorCritic.Config):
        """Settings of `iql`."""

        expectile: float = Field(0.7, gt=0, lt=1)
        """Expectile τ of the value loss (eq. 5). 0.5 is the mean of Q, and near 1 approaches its maximum."""
        inverse_temperature: float = Field(3.0, ge=0)
        """Inverse temperature β of the actor loss (eq. 7), per unit of scaled reward. 0 is behaviour
        cloning, and higher favours actions with a high advantage."""
        max_weight: float = Field(100.0, ge=1)
        """The cap on an action's weight exp(β A)."""
        critic_schedule: Schedule | None = None
        """The schedule of Q's and V's learning rate, where it is not `learn.schedule`. The paper lowers only
        the actor's rate."""
        mask_columns: list[NonNegativeInt] | None = None
        """For discrete actions: the observation's column for each one, which is above 0 where it is legal.
        By default they are a dict observation's `action_mask`, if it has one. With [] there is no mask."""

    config: Config
    takes_discrete_actions, joins_choices = True, False

    def __init__(self, config: Config, spec: Spec) -> None:
        super().__init__(config, spec)
        self.value_network = MODEL_REGISTRY.build(
            config.critic_model or config.model, spec.observation_size, 1
        )
        self.action_mask = ActionMask(spec, config.mask_columns)
        if not spec.discrete:
            self.log_std = nn.Parameter(torch.zeros(spec.action_size))

    def prepare(self, data: TrainingData) -> None:
        """Refuse logs that break their own masks."""
        self.action_mask.check(data.episodes)

    def updates(self) -> list[Update]:
        """Train all in one update, where they share their passes, unless the critics have their own rate."""
        # `stages` adds an image encoder to each update.
        encoder = set(map(id, self.observation_scaler.parameters()))
        trained = [p for p in self.parameters() if p.requires_grad and id(p) not in encoder]
        target = Target(self.target_critics, self.critics, self.config.target_rate)
        rate, schedule = self.config.critic_learning_rate, self.config.critic_schedule
        if rate is None and schedule is None:
            return [Update("policy", self.loss, trained, targets=[target])]
        spread = () if self.spec.discrete else (self.log_std,)
        acting = {id(parameter) for parameter in (*self.actor_network.parameters(), *spread)}
        critics = [parameter for parameter in trained if id(parameter) not in acting]
        actor = [parameter for parameter in trained if id(parameter) in acting]
        return [
            Update("actor", partial(self._loss, of_critics=False), actor),
            Update(
                "critic", partial(self._loss, of_actor=False), critics, 1, rate, [target], schedule=schedule
            ),
        ]

    def loss(self, batch: Batch) -> Loss:
        """Return L_V + L_Q + L_π."""
        return self._loss(batch)

    def _loss(self, batch: Batch, of_actor: bool = True, of_critics: bool = True) -> Loss:
        states, actions = self.states(batch["observations"]), self.action_scaler(batch["actions"])
        with torch.no_grad():
            action_values = self.target_critics(states, actions).amin(0)
        advantages = action_values - self.value_network(states).squeeze(1)
        terms = {}
        if of_critics:
            terms["value_loss"] = self.value_loss(advantages)
            terms["critic_loss"] = self.critic_loss(states, actions, batch)
        if of_actor:
            terms["actor_loss"] = self.actor_loss(states, actions, advantages.detach(), batch)
        stacked = torch.stack(list(terms.values()))
        means = dict(zip(terms, stacked.detach().mean(1), strict=True))
        return Loss.mean(stacked.sum(0), value=action_values.mean(), **means)

    def value_loss(self, advantages: Tensor) -> Tensor:
        """Return L_V [B] (eq. 5): L₂^τ(A), where A = min Q'(s, a) - V(s)."""
        return expectile_error(advantages, self.config.expectile)

    def critic_loss(self, states: Tensor, actions: Tensor, batch: Batch) -> Tensor:
        """Return L_Q [B] (eq. 6): (r + γ V(s') - Q(s, a))², summed over both critics."""
        with torch.no_grad():
            next_values = self.value_network(self.states(batch["next_observations"])).squeeze(1)
        return (self.critic_targets(batch, next_values) - self.critics(states, actions)).square().sum(0)

    def actor_loss(self, states: Tensor, actions: Tensor, advantages: Tensor, batch: Batch) -> Tensor:
        """Return -L_π [B] (eq. 7): -exp(β A) log π(a|s)."""
        config, outputs = self.config, self.actor_network(states)
        weights = (config.inverse_temperature * advantages).clamp(max=math.log(config.max_weight)).exp()
        if self.spec.discrete:
            logits = self.action_mask(outputs, batch["observations"])
            return -weights * (actions * logits.log_softmax(1)).sum(1)
        log_std = self.log_std.clamp(*_LOG_STD_RANGE)
        return -weights * gaussian_log_density((actions - outputs.tanh()) / log_std.exp(), log_std).sum(1)

    def decide(self, observations: Tensor) -> Tensor:
        """Return the mean action, or the likeliest that is legal."""
        if self.spec.discrete:
            return self.action_scaler.restore(self._logits(observations))
        return super().decide(observations)

    def _logits(self, observations: Tensor) -> Tensor:
        return self.action_mask(self.actor_network(self.states(observations)), observations)

    def actor(self, briefing: Briefing) -> Actor:
        """Act by the mean, or when exploring by a draw from the distribution that was fitted."""
        if not briefing.explore:
            return super().actor(briefing)
        return SamplingActor(self.device, self._sample, briefing.seeds, self.spec.action_size)

    def _sample(self, observations: Tensor, noise: Tensor) -> Tensor:
        if self.spec.discrete:
            # The Gumbel-max trick, with Gumbel noise made from the normal.
            gumbel = -(-torch.special.log_ndtr(noise)).log()
            return self.action_scaler.restore(self._logits(observations) + gumbel)
        offsets = self.log_std.clamp(*_LOG_STD_RANGE).exp() * noise
        return self.action_scaler.restore(self.action_scaler(self.decide(observations)) + offsets)

    def portable(self) -> Portable:
        """Act by the mean, unless a subclass has an actor of its own."""
        if type(self).actor is not IQL.actor:
            return super().portable()
        return Portable(self.decide, example_inputs(self.spec))
