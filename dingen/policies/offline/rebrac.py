"""ReBRAC (Tarasov et al., 2023): TD3+BC, with a penalty in the critics' target too."""

from pydantic import Field
from torch import Tensor

from dingen.data.training import TrainingData
from dingen.data.transitions import Transitions
from dingen.data.windows import Batch, Sampler
from dingen.policies.offline.offline_q import mean_size
from dingen.policies.offline.td3 import TD3
from dingen.policies.updates import Loss
from dingen.registry import POLICY_REGISTRY


@POLICY_REGISTRY.register("rebrac")
class ReBRAC(TD3):
    """ReBRAC: TD3 with layer norm in its critics, and penalties on leaving the logged actions."""

    class Config(TD3.Config):
        """Settings of `rebrac`."""

        actor_penalty: float = Field(0.1, ge=0)
        """β₁, the weight of the actor's squared distance from the logged action. Lower trusts Q more."""
        critic_penalty: float = Field(0.01, ge=0)
        """β₂, the weight of the next action's squared distance from the logged one, in the critics' target.
        It is in units of scaled reward, and is left out of batches that hold live steps."""

    config: Config
    normalises_critics = True

    def sampler(self, data: TrainingData) -> Sampler:
        """Draw transitions, with the action that was logged next."""
        return self.in_env_units(Transitions(data.episodes, self.device, with_next_actions=True))

    def next_values(self, batch: Batch, next_states: Tensor, next_actions: Tensor) -> Tensor:
        """Return min Q'(s', a') - β₂ ‖a' - â'‖² [B]. After an episode's last step no â' was logged."""
        values = super().next_values(batch, next_states, next_actions)
        if "next_actions" not in batch:
            return values
        distances = (next_actions - self.action_scaler(batch["next_actions"])).square().sum(1)
        return values - self.config.critic_penalty * distances.masked_fill(batch["truncated"], 0.0)

    def actor_loss(self, batch: Batch) -> Loss:
        """Return β₁ ‖π(s) - a‖² - min Q(s, π(s)) / mean |Q|."""
        states = self.states(batch["observations"])
        actions = self.actor_network(states).tanh()
        # An image encoder must not raise Q by changing what the critic sees.
        values = self.critics(states.detach(), actions).amin(0)
        distances = (actions - self.action_scaler(batch["actions"])).square().sum(1)
        terms = self.config.actor_penalty * distances - values / mean_size(values)
        return Loss.mean(terms, cloning_error=distances.detach().mean())
