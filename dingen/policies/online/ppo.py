"""Proximal Policy Optimisation (Schulman et al., 2017)."""

from typing import Self

from pydantic import Field, model_validator
from torch import Tensor

from dingen.config.base import ComponentConfig, config_error, part
from dingen.data.windows import Batch
from dingen.envs.spec import Spec
from dingen.models.base import VectorModel
from dingen.models.distributions import Categorical, Gaussian
from dingen.models.relative_actions import Origin, relative_actions
from dingen.models.team import masked
from dingen.policies.on_policy import ActorCritic, Choice
from dingen.policies.updates import Loss
from dingen.registry import MODEL_REGISTRY, POLICY_REGISTRY


@POLICY_REGISTRY.register("ppo")
class PPO(ActorCritic):
    """PPO, Gaussian or categorical, from scratch or a `bc` run. A team's agents share it, each on its own."""

    class Config(ActorCritic.Config):
        """Settings of `ppo`."""

        model: ComponentConfig = part(MODEL_REGISTRY, "mlp", VectorModel)
        """The actor's network."""
        clip: float = Field(0.2, gt=0)
        """Clip range ε: how far the probability ratio may leave 1. Higher allows larger policy steps."""
        entropy_weight: float = Field(0.0, ge=0)
        """The entropy coefficient. Higher explores for longer."""
        initial_std: float = Field(0.5, gt=0)
        """The initial standard deviation of continuous actions, whose bounds are 1. It is then learned."""
        relative_to: Origin | None = None
        """As for `bc`, whose run then gives the range of the offsets."""

        @model_validator(mode="after")
        def _knows_the_offsets(self) -> Self:
            if self.relative_to is not None and self.init_from is None:
                raise config_error(
                    "relative_to", "takes the offsets' range from a bc run. Set policy.init_from."
                )
            return self

    config: Config
    takes_discrete_actions = takes_agents = sees_images = True
    starts_from = ("bc",)
    settings_of_weights = ("model", "relative_to", "image_encoder")

    def __init__(self, config: Config, spec: Spec) -> None:
        super().__init__(config, spec)
        self.network = MODEL_REGISTRY.build(config.model, self.state_size, spec.action_size)
        self.distribution = Categorical() if spec.discrete else Gaussian(spec.action_size, config.initial_std)
        self.noise_shape = *spec.action_shape[:-1], spec.action_size
        self.relative = relative_actions(spec, config.relative_to)

    def outputs(self, observations: Tensor) -> Tensor:
        """Return the logits, or what gives the means."""
        return masked(self.network(self.states(observations)), self.team.legal(observations))

    def explore(self, observations: Tensor, memory: Tensor, noise: Tensor) -> Choice:
        """Sample an action, and keep it with its log-probability."""
        outputs = self.outputs(observations)
        drawn = self.distribution.draw(outputs, noise)
        kept = {"drawn": drawn, "log_probs": self.distribution.log_prob(outputs, drawn)}
        relative = self.relative
        actions = relative.restore(drawn, observations) if relative else self.action_scaler.restore(drawn)
        return Choice(actions[:, None], self.values(observations), kept, memory)

    def log_probs(self, batch: Batch) -> Tensor:
        """Score the kept actions."""
        return self.distribution.log_prob(self.outputs(batch["observations"]), batch["drawn"])

    def actor_loss(self, batch: Batch) -> Loss:
        """Return -L_CLIP (eq. 7), less the entropy bonus of eq. 9."""
        outputs = self.outputs(batch["observations"])
        log_probs = self.distribution.log_prob(outputs, batch["drawn"])
        surrogate = self.surrogate(batch, log_probs, batch["advantages"], self.config.clip)
        entropy = self.distribution.entropy(outputs)
        terms = surrogate.terms - self.config.entropy_weight * entropy
        return Loss.mean(terms, None, entropy=entropy.mean(), **surrogate.means())
