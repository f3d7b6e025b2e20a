"""Soft Actor-Critic (Haarnoja et al., 2018, arXiv 1812.05905), conditioned on the task's parameters."""

import math

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn

from dingen.config.base import ComponentConfig, part
from dingen.data.training import TrainingData
from dingen.data.transitions import Transitions
from dingen.data.windows import Batch, Sampler
from dingen.envs.spec import Spec
from dingen.models.base import VectorModel
from dingen.models.critics import TwinCritics, frozen_copy
from dingen.models.heads import squashed_gaussian
from dingen.models.observations import ObservationEncoder, shown_columns
from dingen.models.scalers import Standardizer
from dingen.policies.actor import Actor, Briefing, Portable, StatelessActor, example_inputs
from dingen.policies.base import Policy
from dingen.policies.updates import Loss, Target, Update
from dingen.registry import MODEL_REGISTRY, POLICY_REGISTRY
from dingen.rl.returns import td_target


class TaskActorNetwork(nn.Module):
    """SAC's actor, apart from the rest so that it can be stored and run alone."""

    columns: Tensor

    def __init__(self, config: "SAC.Config", spec: Spec) -> None:
        super().__init__()
        self.register_buffer("columns", shown_columns(spec, config.ignore_columns))
        # It is never fitted, since `scaler` standardises its features together with the task's parameters.
        self.encoder = ObservationEncoder(spec, persistent=False)
        self.input_size = len(self.columns) + spec.task_size
        self.scaler = Standardizer((self.input_size,))
        self.network = MODEL_REGISTRY.build(config.model, self.input_size, 2 * spec.action_size)

    def inputs(self, observations: Tensor, task_parameters: Tensor) -> Tensor:
        """Join the observed columns of [B, ...] with the task's parameters [B, P], and standardise them."""
        observed = self.encoder.features(observations).index_select(1, self.columns)
        return self.scaler(torch.cat([observed, task_parameters], dim=1))

    def forward(self, inputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return actions [B, A] in [-1, 1] and their log-densities [B]. Zero noise gives the mean action."""
        return squashed_gaussian(self.network(inputs), noise)


@POLICY_REGISTRY.register("sac")
class SAC(Policy):
    """Soft Actor-Critic that is told the task, so that one agent serves a whole family."""

    class Config(Policy.Config):
        """Settings of `sac`."""

        model: ComponentConfig = part(MODEL_REGISTRY, "mlp", VectorModel)
        """The network of the actor and of each critic."""
        critic_model: ComponentConfig | None = part(MODEL_REGISTRY, "mlp", VectorModel, optional=True)
        """The network of each critic, where it is not `model`."""
        critic_learning_rate: float | None = Field(None, gt=0)
        """The critics' learning rate, where it is not `learn.learning_rate`."""
        discount: float = Field(0.98, ge=0, le=1)
        """Discount γ. Higher looks further ahead."""
        target_rate: float = Field(0.02, gt=0, le=1)
        """Polyak rate τ of the target critics. Higher follows the critics sooner, and less stably."""
        initial_temperature: float = Field(0.2, gt=0)
        """The initial temperature α, which weighs the entropy. It is then learned."""
        learn_temperature: bool = True
        """False keeps α at `initial_temperature`."""
        temperature_learning_rate: float | None = Field(None, gt=0)
        """The learning rate of log α, where it is not `learn.learning_rate`."""
        entropy_per_action: float = -1.0
        """The target entropy, for each entry of the action. Higher explores more."""
        task_scale: float = Field(1.0, gt=0)
        """The standard deviation that the task's parameters are scaled to, beside 1 for observations. Many
        parameters at full scale drown the observation, and the tasks then share little of what is learned."""
        ignore_columns: list[NonNegativeInt] = Field(default_factory=list)
        """Columns of the observation to hide, such as a position that grows without bound."""

    config: Config
    sources = ("replay", "mixed")
    needs_task_parameters = True

    def __init__(self, config: Config, spec: Spec) -> None:
        super().__init__(config, spec)
        self.actor_network = TaskActorNetwork(config, spec)
        self.critics = TwinCritics.build(
            config.critic_model or config.model, self.actor_network.input_size, spec.action_size
        )
        self.target_critics = frozen_copy(self.critics)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(config.initial_temperature)))
        self.log_temperature.requires_grad_(config.learn_temperature)

    def sampler(self, data: TrainingData) -> Sampler:
        """Draw logged transitions with their `tasks`, for the `mixed` collector."""
        transitions = Transitions(data.episodes, self.device)
        return lambda size: transitions.draw(tasks := transitions.even_tasks(size)) | {"tasks": tasks}

    def fit_first_steps(self, steps: Batch) -> None:
        """Standardise the networks' inputs by the statistics of random play, or of the logs."""
        inputs = self.actor_network.inputs(steps["observations"], steps["task_parameters"])
        self.actor_network.scaler.fit(inputs.cpu().numpy())
        self.actor_network.scaler.std[len(self.actor_network.columns) :] /= self.config.task_scale

    def updates(self) -> list[Update]:
        """Train the critics, then the actor and the temperature against them."""
        target = Target(self.target_critics, self.critics, self.config.target_rate)
        critic_rate, temperature_rate = (
            self.config.critic_learning_rate,
            self.config.temperature_learning_rate,
        )
        critics, actor = self.critics.parameters(), list(self.actor_network.parameters())
        critic = Update("critic", self.critic_loss, critics, learning_rate=critic_rate, targets=[target])
        temperature = [self.log_temperature] * self.config.learn_temperature
        if not (temperature and temperature_rate):
            return [critic, Update("actor", self.actor_loss, actor + temperature)]
        return [
            critic,
            Update("actor", self.actor_loss, actor),
            Update("temperature", self.temperature_loss_alone, temperature, learning_rate=temperature_rate),
        ]

    def critic_loss(self, batch: Batch) -> Loss:
        """Return J_Q (eq. 5): both critics' squared error to r + γ (min Q'(s', a') - α log π(a'|s'))."""
        with torch.no_grad():
            next_inputs = self.actor_network.inputs(batch["next_observations"], batch["task_parameters"])
            actions, log_density = self.actor_network(next_inputs, torch.randn_like(batch["actions"]))
            values = self.target_critics(next_inputs, actions).amin(0)
            soft_values = values - self.log_temperature.exp() * log_density
            targets = td_target(batch["rewards"], soft_values, batch["terminated"], self.config.discount)
        inputs = self.actor_network.inputs(batch["observations"], batch["task_parameters"])
        values = self.critics(inputs, self.action_scaler(batch["actions"]))
        return Loss.mean((values - targets).square().mean(0), value=values.mean())

    def actor_loss(self, batch: Batch) -> Loss:
        """Return J_π + J(α), which share one draw of actions and no parameter."""
        inputs = self.actor_network.inputs(batch["observations"], batch["task_parameters"])
        actions, log_density = self.actor_network(inputs, torch.randn_like(batch["actions"]))
        terms = self.policy_loss(inputs, actions, log_density) + self.temperature_loss(log_density)
        return Loss.mean(terms, entropy=-log_density.mean(), temperature=self.log_temperature.detach().exp())

    def policy_loss(self, inputs: Tensor, actions: Tensor, log_density: Tensor) -> Tensor:
        """Return J_π [B] (eq. 7): α log π(a|s) - min Q(s, a)."""
        return self.log_temperature.detach().exp() * log_density - self.critics(inputs, actions).amin(0)

    def temperature_loss(self, log_density: Tensor) -> Tensor:
        """Return J(α) [B] (eq. 18), in log α: -log α (log π(a|s) + the target entropy)."""
        target_entropy = self.config.entropy_per_action * self.spec.action_size
        return -self.log_temperature * (log_density.detach() + target_entropy)

    def temperature_loss_alone(self, batch: Batch) -> Loss:
        """Return J(α) from a draw of its own, for a temperature that has its own learning rate."""
        with torch.no_grad():
            inputs = self.actor_network.inputs(batch["observations"], batch["task_parameters"])
            _, log_density = self.actor_network(inputs, torch.randn_like(batch["actions"]))
        return Loss.mean(self.temperature_loss(log_density))

    def actor(self, briefing: Briefing) -> Actor:
        """Act by the mean, or by sampling when exploring."""
        parameters = torch.tensor(briefing.task_parameters, dtype=torch.float32, device=self.device)
        return StatelessActor(self.device, lambda seen: self._act(seen, parameters, briefing.explore))

    def portable(self) -> Portable:
        """Act by the mean. The task's parameters are an input, if there are any."""
        if not self.spec.task_size:
            return Portable(lambda seen: self._act(seen, seen.flatten(1)[:, :0]), example_inputs(self.spec))
        return Portable(self._act, example_inputs(self.spec, task_parameters=(self.spec.task_size,)))

    def _act(self, observations: Tensor, parameters: Tensor, explore: bool = False) -> Tensor:
        noise = observations.new_zeros(observations.shape[0], self.spec.action_size)
        inputs = self.actor_network.inputs(observations, parameters)
        actions, _ = self.actor_network(inputs, noise.normal_() if explore else noise)
        return self.action_scaler.restore(actions)
