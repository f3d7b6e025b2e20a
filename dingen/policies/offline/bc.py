"""Behaviour cloning."""

from typing import Literal

from torch import Tensor
from torch.nn import functional

from dingen.config.base import ComponentConfig, part
from dingen.data.training import TrainingData
from dingen.data.transitions import Steps
from dingen.data.windows import Batch, Sampler
from dingen.envs.spec import Spec
from dingen.models.base import VectorModel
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

    config: Config
    takes_discrete_actions = True
    learns_from_rewards = False

    def __init__(self, config: Config, spec: Spec) -> None:
        super().__init__(config, spec)
        self.network = MODEL_REGISTRY.build(config.model, spec.observation_size, spec.action_size)

    def sampler(self, data: TrainingData) -> Sampler:
        """Draw single steps."""
        return self.in_env_units(Steps(data.episodes, self.device))

    def loss(self, batch: Batch) -> Loss:
        """Return the error of continuous actions, or the cross-entropy of discrete ones."""
        outputs = self.network(self.states(batch["observations"]))
        actions = self.action_scaler(batch["actions"])
        if self.spec.discrete:
            return Loss.mean(functional.cross_entropy(outputs, actions, reduction="none"))
        errors = outputs.tanh() - actions
        return Loss.mean(errors.square() if self.config.error == "squared" else errors.abs())

    def decide(self, observations: Tensor) -> Tensor:
        """Return the predicted action, or the likeliest."""
        outputs = self.network(self.states(observations))
        return self.action_scaler.restore(outputs if self.spec.discrete else outputs.tanh())
