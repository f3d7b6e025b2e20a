"""TD3+BC (Fujimoto and Gu, 2021): TD3, with the actor also drawn toward the logged action."""

from pydantic import Field

from dingen.data.windows import Batch
from dingen.policies.offline.offline_q import mean_size
from dingen.policies.offline.td3 import TD3
from dingen.policies.updates import Loss
from dingen.registry import POLICY_REGISTRY


@POLICY_REGISTRY.register("td3bc")
class TD3BC(TD3):
    """TD3+BC: raises the critic's value while staying near the logged actions."""

    class Config(TD3.Config):
        """Settings of `td3bc`."""

        alpha: float = Field(2.5, ge=0)
        """α in the actor's weight λ = α / mean |Q|. 0 is behaviour cloning, and higher trusts Q more."""

    config: Config

    def actor_loss(self, batch: Batch) -> Loss:
        """Return -λ Q(s, π(s)) + (π(s) - a)², where λ = α / mean |Q|."""
        states = self.states(batch["observations"])
        actions = self.actor_network(states).tanh()
        # An image encoder must not raise Q by changing what the critic sees.
        values = self.critics.first(states.detach(), actions)
        weight = self.config.alpha / mean_size(values)
        errors = (actions - self.action_scaler(batch["actions"])).square().mean(1)
        return Loss.mean(-weight * values + errors, cloning_error=errors.detach().mean())
