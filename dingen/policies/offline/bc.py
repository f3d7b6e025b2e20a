"""Behaviour cloning."""

from typing import Literal, Self

from pydantic import model_validator
from torch import Tensor
from torch.nn import functional

from dingen.config.base import ComponentConfig, config_error, part
from dingen.data.training import TrainingData
from dingen.data.transitions import Steps
from dingen.data.windows import Batch, Sampler
from dingen.envs.spec import Spec
from dingen.models.base import VectorModel
from dingen.models.relative_actions import Origin, relative_actions
from dingen.policies.offline.logged import StepLearner
from dingen.policies.updates import Loss
from dingen.registry import MODEL_REGISTRY, POLICY_REGISTRY


@POLICY_REGISTRY.register("bc")
class BehaviourCloning(StepLearner):
    """Behaviour cloning: predicts the logged action from the observation, and ignores rewards."""

    class Config(StepLearner.Config):
        """Settings of `bc`."""

        model: ComponentConfig = part(MODEL_REGISTRY, "mlp", VectorModel)
        """The network."""
        error: Literal["squared", "absolute"] = "squared"
        """The loss on continuous actions. The squared error learns their mean, the absolute their median."""
        relative_to: Origin | None = None
        """Where in the observation an action's origin is, if its offset from there is to be learned: a part's
        name, the first of consecutive columns, or a column for each entry (null if it is absolute)."""

        @model_validator(mode="after")
        def _shares_units(self) -> Self:
            if self.unit_actions and self.relative_to is not None:
                raise config_error("relative_to", "needs actions in the env's units. Leave unit_actions out.")
            return self

    config: Config
    takes_discrete_actions = sees_images = True
    learns_from_rewards = False
    settings_of_weights = ("relative_to",)

    def __init__(self, config: Config, spec: Spec) -> None:
        super().__init__(config, spec)
        self.network = MODEL_REGISTRY.build(config.model, spec.observation_size, spec.action_size)
        self.relative = relative_actions(spec, config.relative_to)

    def fit_statistics(self, data: TrainingData) -> None:
        """Find the range of relative actions."""
        if self.relative:
            self.relative.fit(data.episodes, 1)

    def sampler(self, data: TrainingData) -> Sampler:
        """Draw single steps."""
        return self.in_env_units(Steps(data.episodes, self.device))

    def loss(self, batch: Batch) -> Loss:
        """Return the error of continuous actions, or the cross-entropy of discrete ones."""
        observations, logged = batch["observations"], batch["actions"]
        outputs = self.network(self.states(observations))
        actions = self.relative(logged, observations) if self.relative else self.action_scaler(logged)
        if self.spec.discrete:
            return Loss.mean(functional.cross_entropy(outputs, actions, reduction="none"))
        errors = outputs.tanh() - actions
        return Loss.mean(errors.square() if self.config.error == "squared" else errors.abs())

    def decide(self, observations: Tensor) -> Tensor:
        """Return the predicted action, or the likeliest."""
        outputs = self.network(self.states(observations))
        if self.relative:
            return self.relative.restore(outputs.tanh(), observations)
        return self.action_scaler.restore(outputs if self.spec.discrete else outputs.tanh())
