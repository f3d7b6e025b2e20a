"""What the offline actor-critics share: an actor, twin critics with targets, and logged transitions."""

from pydantic import Field
from torch import Tensor

from dingen.config.base import ComponentConfig, part
from dingen.data.training import TrainingData
from dingen.data.transitions import Transitions
from dingen.data.windows import Batch, Sampler
from dingen.envs.spec import Spec
from dingen.models.base import VectorModel
from dingen.models.critics import TwinCritics, frozen_copy
from dingen.policies.base import Policy
from dingen.registry import MODEL_REGISTRY
from dingen.rl.returns import td_target


class OfflineActorCritic(Policy):
    """A policy that learns action values from logged transitions, and acts by its actor's mean."""

    class Config(Policy.Config):
        """Settings of every offline actor-critic."""

        model: ComponentConfig = part(MODEL_REGISTRY, "mlp", VectorModel)
        """The network of the actor and of each critic."""
        discount: float = Field(0.99, ge=0, le=1)
        """Discount γ. Higher looks further ahead."""
        target_rate: float = Field(0.005, gt=0, le=1)
        """Polyak rate τ of the target networks. Higher follows their sources sooner, and less stably."""
        reward_scale: float = Field(1.0, gt=0)
        """Multiplies the rewards. Values of the order of 10 to 100 are learned soonest."""
        reward_shift: float = 0.0
        """Added to the scaled rewards. With -1, a sparse task pays for reaching its goal early."""

    config: Config
    sources = ("dataset", "mixed", "replay")

    def __init__(self, config: Config, spec: Spec) -> None:
        super().__init__(config, spec)
        self.actor_network = MODEL_REGISTRY.build(config.model, spec.observation_size, spec.action_size)
        self.critics = TwinCritics.build(config.model, spec.observation_size, spec.action_size)
        self.target_critics = frozen_copy(self.critics)

    def sampler(self, data: TrainingData) -> Sampler:
        """Draw transitions."""
        return Transitions(data.episodes, self.device)

    def critic_targets(self, batch: Batch, next_values: Tensor) -> Tensor:
        """Return the TD target r + γ V(s') [B], with the reward scaled and shifted."""
        rewards = batch["rewards"] * self.config.reward_scale + self.config.reward_shift
        return td_target(rewards, next_values, batch["terminated"], self.config.discount)

    def decide(self, observations: Tensor) -> Tensor:
        """Return the actor's action."""
        return self.action_scaler.restore(self.actor_network(self.states(observations)).tanh())
