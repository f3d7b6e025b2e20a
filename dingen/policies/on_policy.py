"""The base class of policies that learn by policy gradient from their own latest actions."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from dingen.config.base import ComponentConfig, part
from dingen.data.windows import Batch
from dingen.envs.spec import Spec
from dingen.models.base import VectorModel
from dingen.models.scalers import RunningMoments
from dingen.policies.actor import Actor, Briefing, Portable, action_generators, example_inputs
from dingen.policies.base import Policy
from dingen.policies.updates import LearnConfig, Loss, Update
from dingen.registry import ADVANTAGE_REGISTRY, MODEL_REGISTRY
from dingen.rl.advantages import StepAdvantage
from dingen.rl.surrogate import Surrogate, clipped_surrogate, value_errors


class Choice(NamedTuple):
    """One decision in each of N environments."""

    actions: Tensor
    """Raw actions [N, `actions_per_decision`, ...], to be executed in turn."""
    values: Tensor
    """The critic's values [N, ...] of the observations."""
    kept: Batch
    """What the loss will need of this decision, such as its log-probability. Each is [N, ...]."""
    memory: Tensor
    """What is remembered afterwards, [N, `memory_size`]."""


class PolicyGradientLearnConfig(LearnConfig):
    """How the learner optimises a policy on its own rollouts. An iteration is one rollout."""

    batch_size: int = Field(256, ge=1)
    """Decisions in one minibatch. If that does not divide the rollout, the minibatches share the rest."""
    learning_rate: float = Field(3e-4, gt=0)
    """The actor's learning rate at the end of the warm-up."""


class OnPolicy(Policy):
    """A policy that the `on_policy` collector feeds. A subclass writes `explore`, `values` and its losses.

    A minibatch has `observations`, `values`, `advantages`, `returns`, and what `explore` kept. Rows are
    decisions, [B, ...]. With a memory they are whole sequences, [B, T, ...], and come with the
    `memory` [B, M] that they began with and `starts` [B, T], which is true at an episode's first step.
    """

    class Config(Policy.Config):
        """Settings of every on-policy algorithm."""

        advantage: ComponentConfig = part(ADVANTAGE_REGISTRY, "gae", StepAdvantage)
        """The advantage estimator, which holds the discount γ and GAE λ."""
        standardise_advantages: bool = True
        """Whether each minibatch's advantages get zero mean and unit standard deviation."""
        scale_rewards: bool = True
        """Whether rewards are divided by the running standard deviation of the discounted return, and
        clipped to 10. Reported returns are never scaled."""
        track_observations: bool = True
        """Whether observations are standardised by their running statistics. A run with init_from keeps the
        statistics that it starts with."""
        value_clip: float | None = Field(None, gt=0)
        """If set, the clip range of the value loss: how far a value gains by leaving the rollout's."""
        target_kl: float | None = Field(None, gt=0)
        """If set, an iteration's updates end after the first minibatch whose KL estimate is above it."""
        learn: PolicyGradientLearnConfig = Field(default_factory=PolicyGradientLearnConfig)
        """How it is optimised."""

    config: Config
    sources = ("on_policy",)
    actions_per_decision = 1
    noise_shape: tuple[int, ...]
    """The shape of the standard normal noise that one decision takes."""
    memory_size = 0
    """The length of what it remembers of an episode. The collector zeroes that when the episode ends."""
    samples_per_decision = 1
    """How many rows of a minibatch each decision can give."""

    def __init__(self, config: Config, spec: Spec) -> None:
        super().__init__(config, spec)
        self.advantage: StepAdvantage = ADVANTAGE_REGISTRY.build(config.advantage)
        self.return_moments = RunningMoments(())
        self.observation_moments = RunningMoments(spec.feature_shape)
        self.team = self.observation_scaler.team
        agents = spec.agents
        self.state_size = math.prod(spec.feature_shape) + agents if agents else spec.observation_size
        """The length of what `states` gives."""

    def states(self, observations: Tensor) -> Tensor:
        """Return [..., S], or for a team [..., N, S], in which each agent's row ends in its one-hot id."""
        states = super().states(observations)
        if not self.spec.agents:
            return states
        ids = torch.eye(self.spec.agents, device=states.device).expand(*states.shape[:-1], -1)
        return torch.cat([states, ids], dim=-1)

    def rollout_noise(self, generator: np.random.Generator, length: int) -> np.ndarray:
        """Return the noise [length, *noise_shape] of one environment's decisions in a rollout."""
        return generator.standard_normal((length, *self.noise_shape), np.float32)

    def explore(self, observations: Tensor, memory: Tensor, noise: Tensor) -> Choice:
        """Sample a decision for raw observations [N, ...]. `noise` [N, *noise_shape] decides it.

        Zeros should give the likeliest decision, which is what evaluation takes.
        """
        raise self.not_written("explore")

    def explore_once(self, observations: Tensor, memory: Tensor, noise: Tensor) -> Choice:
        """Run `explore` with one pass over any images, however many networks see them."""
        with self.observation_scaler.encoding_once():
            return self.explore(observations, memory, noise)

    def values(self, observations: Tensor, memory: Tensor) -> Tensor:
        """Return the critic's values [N, ...] of raw observations."""
        raise self.not_written("values")

    def rescore(self, batch: Batch) -> Batch:
        """Return a minibatch's `log_probs` and `values` under the present weights, or those that it can.

        They replace those of a stale rollout, whose own log-probabilities become `behaviour_log_probs`.
        """
        return {}

    def surrogate(
        self, batch: Batch, log_probs: Tensor, advantages: Tensor, clip: Tensor | float
    ) -> Surrogate:
        """Return the clipped surrogate of a minibatch, which is decoupled if its rollout was stale."""
        return clipped_surrogate(
            log_probs, batch["log_probs"], advantages, clip, batch.get("behaviour_log_probs")
        )

    def minibatch(self, rollout: Batch, samples: Tensor) -> Batch:
        """Return the rows with these numbers, which run up to decisions * `samples_per_decision`."""
        return {name: column.index_select(0, samples) for name, column in rollout.items()}

    def fit_rollout(self, rollout: Batch) -> None:
        """Move any running statistics. It follows the rollout's updates, whose first ratio must be 1."""
        if (
            self.config.track_observations
            and not self.config.init_from
            and self.observation_scaler.mean.numel()
        ):
            measured = self.observation_scaler.measured(rollout["observations"])
            self.observation_moments.add(measured.flatten(0, 2))
            self.observation_scaler.mean.copy_(self.observation_moments.mean)
            self.observation_scaler.std.copy_(self.observation_moments.std())

    def actor(self, briefing: Briefing) -> Actor:
        """Act through `explore`, with zeros for noise unless the briefing asks for exploration."""
        return _ExploringActor(self, briefing)

    def portable(self) -> Portable:
        """Act with zeros for noise. Any memory passes in and out, and is zeros at an episode's start."""

        def step(observations: Tensor, memory: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
            noise = observations.new_zeros(observations.shape[0], *self.noise_shape)
            given = observations.new_zeros(observations.shape[0], 0) if memory is None else memory
            choice = self.explore(observations, given, noise)
            return choice.actions[:, 0] if memory is None else (choice.actions[:, 0], choice.memory)

        if not self.memory_size:
            return Portable(step, example_inputs(self.spec))
        inputs = example_inputs(self.spec, memory=(self.memory_size,))
        return Portable(step, inputs, ("actions", "next_memory"))

    @property
    def limits(self) -> dict[str, float]:
        """The `limits` of the update that logs `kl`."""
        return {} if self.config.target_kl is None else {"kl": self.config.target_kl}


class _ExploringActor(Actor):
    def __init__(self, policy: OnPolicy, briefing: Briefing) -> None:
        super().__init__(policy.device)
        self._policy, self.has_memory = policy, policy.memory_size > 0
        self._memory = torch.zeros(len(briefing.seeds), policy.memory_size, device=self.device)
        self._noise = np.zeros((len(briefing.seeds), *policy.noise_shape), np.float32)
        seeds = briefing.seeds if briefing.explore else ()
        self._generators = action_generators(seeds)

    def act(self, observations: Tensor, rewards: Tensor) -> Tensor:
        for index, generator in enumerate(self._generators):
            generator.standard_normal(dtype=np.float32, out=self._noise[index])
        noise = torch.tensor(self._noise, device=self.device)
        choice = self._policy.explore_once(observations, self._memory, noise)
        self._memory = choice.memory
        return choice.actions[:, 0]

    def reset(self, which: Tensor) -> None:
        self._memory = self._memory.masked_fill(which[:, None], 0.0)


class ActorCritic(OnPolicy):
    """An on-policy algorithm with a critic of its own. A subclass writes `explore` and `actor_loss`."""

    class Config(OnPolicy.Config):
        """Settings of every algorithm with a separate critic."""

        critic_model: ComponentConfig = part(MODEL_REGISTRY, "mlp", VectorModel)
        """The critic's network."""
        critic_learning_rate: float = Field(1e-3, gt=0)
        """The critic's learning rate."""
        critic_warmup_iter: int = Field(0, ge=0)
        """Iterations in which only the critic learns, so that a pre-trained actor meets sound advantages."""

    config: Config

    def __init__(self, config: Config, spec: Spec) -> None:
        super().__init__(config, spec)
        self.critic = MODEL_REGISTRY.build(config.critic_model, self.state_size, 1)

    def inherit(self, pretrained: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Take the pre-trained weights by name."""
        weights = super().inherit(pretrained)
        # A policy of absolute actions cannot be read as one of offsets, and so must not fit.
        return {name: each for name, each in weights.items() if name in pretrained or "relative." not in name}

    def values(self, observations: Tensor, memory: Tensor | None = None) -> Tensor:
        """Return the critic's values."""
        return self.critic(self.states(observations)).squeeze(-1)

    def log_probs(self, batch: Batch) -> Tensor | None:
        """Return what the present weights give for a minibatch's `log_probs`, if the policy can say."""
        return None

    def rescore(self, batch: Batch) -> Batch:
        """Ask the critic, and `log_probs`."""
        found = {"values": self.values(batch["observations"]), "log_probs": self.log_probs(batch)}
        return {name: column for name, column in found.items() if column is not None}

    def actor_parameters(self) -> Iterable[nn.Parameter]:
        """Return what `actor_loss` trains: by default all that takes a gradient, except the critic."""
        named = self.named_parameters()
        return (p for name, p in named if p.requires_grad and not name.startswith("critic."))

    def updates(self) -> list[Update]:
        """Train the actor, once the critic has warmed up, and the critic."""
        warmup, rate = self.config.critic_warmup_iter, self.config.critic_learning_rate
        return [
            Update("actor", self.actor_loss, self.actor_parameters(), start=warmup, limits=self.limits),
            Update("critic", self.critic_loss, self.critic.parameters(), learning_rate=rate),
        ]

    def actor_loss(self, batch: Batch) -> Loss:
        """Return the policy-gradient loss, with `kl` among its metrics."""
        raise self.not_written("actor_loss")

    def critic_loss(self, batch: Batch) -> Loss:
        """Return the value loss ½ (V(s) - R)², where R is the rollout's value plus its advantage."""
        values = self.values(batch["observations"])
        return Loss.mean(value_errors(values, batch["values"], batch["returns"], self.config.value_clip))
