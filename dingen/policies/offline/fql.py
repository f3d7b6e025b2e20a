"""Flow Q-Learning (Park et al., 2025): a flow clones the data, and a one-step policy improves on it."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from dingen.data.windows import Batch
from dingen.diffusion.diffusion import Diffusion, DiffusionConfig, Request
from dingen.diffusion.processes import FlowMatching
from dingen.envs.spec import Spec
from dingen.policies.actor import Actor, Briefing, Portable, SamplingActor, example_inputs
from dingen.policies.offline.offline_q import OfflineActorCritic, mean_size
from dingen.policies.updates import Loss, Target, Update
from dingen.registry import MODEL_REGISTRY, POLICY_REGISTRY


@POLICY_REGISTRY.register("fql")
class FQL(OfflineActorCritic):
    """Flow Q-Learning: a generative policy that raises the critics' value, and acts in one pass."""

    class Config(OfflineActorCritic.Config):
        """Settings of `fql`."""

        alpha: float = Field(1.0, ge=0)
        """α, the weight of the distance from the flow's action. Lower trusts Q more. Try 0.03 to 10."""
        normalise_q: bool = True
        """Whether the actor's Q is divided by its mean size, so that α does not depend on the rewards' scale.
        The paper's own values of α are for false."""
        flow_steps: int = Field(10, ge=1)
        """Euler steps from noise to the flow's action. Only training takes them."""
        target_value: Literal["mean", "min"] = "mean"
        """How the two target critics are joined. The minimum is more cautious."""

    config: Config
    normalises_critics = actor_takes_noise = True

    def __init__(self, config: Config, spec: Spec) -> None:
        super().__init__(config, spec)
        inputs = spec.observation_size + spec.action_size + 1
        self.velocity_network = MODEL_REGISTRY.build(config.model, inputs, spec.action_size)
        process = FlowMatching.Config(type="flow")
        self.flow = Diffusion(DiffusionConfig(process=process, sampling_steps=config.flow_steps))

    def updates(self) -> list[Update]:
        """Train the critics, the flow and the one-step policy, which share only an image encoder."""
        config, target = self.config, Target(self.target_critics, self.critics, self.config.target_rate)
        return [
            Update(
                "critic",
                self.critic_loss,
                self.critics.parameters(),
                1,
                config.critic_learning_rate,
                [target],
            ),
            Update("flow", self.flow_loss, self.velocity_network.parameters()),
            Update("actor", self.actor_loss, self.actor_network.parameters(), whole_batch=config.normalise_q),
        ]

    def critic_loss(self, batch: Batch) -> Loss:
        """Return the critics' mean squared error to r + γ Q'(s', μ(s', z))."""
        with torch.no_grad():
            next_states = self.states(batch["next_observations"])
            actions = self._one_step(next_states, torch.randn_like(batch["actions"])).clamp(-1, 1)
            both = self.target_critics(next_states, actions)
            targets = self.critic_targets(
                batch, both.amin(0) if self.config.target_value == "min" else both.mean(0)
            )
        values = self.critics(self.states(batch["observations"]), self.action_scaler(batch["actions"]))
        return Loss.mean((values - targets).square().mean(0), value=values.detach().mean())

    def flow_loss(self, batch: Batch) -> Loss:
        """Return the flow-matching error on the logged actions."""
        states, actions = self.states(batch["observations"]), self.action_scaler(batch["actions"])
        return Loss.mean(self.flow.squared_errors(self._velocity, actions, states).mean(1))

    def actor_loss(self, batch: Batch) -> Loss:
        """Return α (μ(s, z) - the flow's action from the same z)² - Q(s, μ(s, z))."""
        states, noise = self.states(batch["observations"]), torch.randn_like(batch["actions"])
        with torch.no_grad():
            # Euler steps add no noise, so only the first row counts.
            rows = noise.expand(self.config.flow_steps + 1, -1, -1)
            cloned = self.flow.sample(self._velocity, rows, Request(states)).clamp(-1, 1)
        actions = self._one_step(states, noise)
        errors = (actions - cloned).square().mean(1)
        # An image encoder must not raise Q by changing what the critic sees.
        values = self.critics(states.detach(), actions.clamp(-1, 1)).mean(0)
        values = values / mean_size(values) if self.config.normalise_q else values
        return Loss.mean(self.config.alpha * errors - values, cloning_error=errors.detach().mean())

    def generate(self, observations: Tensor, noise: Tensor) -> Tensor:
        """Return raw actions [N, A] for raw observations and standard normal noise [N, A]."""
        return self.action_scaler.restore(self._one_step(self.states(observations), noise))

    def decide(self, observations: Tensor) -> Tensor:
        """Return the action for a noise of zero. `actor` draws the noise."""
        return self.generate(observations, observations.new_zeros(len(observations), self.spec.action_size))

    def actor(self, briefing: Briefing) -> Actor:
        """Draw fresh noise for every action, in evaluation too."""
        return SamplingActor(self.device, self.generate, briefing.seeds, self.spec.action_size)

    def portable(self) -> Portable:
        """Take the noise as an input."""
        return Portable(self.generate, example_inputs(self.spec, noise=(self.spec.action_size,)))

    def _one_step(self, states: Tensor, noise: Tensor) -> Tensor:
        return self.actor_network(torch.cat([states, noise], dim=1))

    def _velocity(self, noised: Tensor, times: Tensor, states: Tensor, _: Tensor) -> Tensor:
        return self.velocity_network(torch.cat([states, times[:, None], noised], dim=1))
