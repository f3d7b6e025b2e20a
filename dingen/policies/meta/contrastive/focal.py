"""FOCAL (Li et al., 2021): a context encoder trained by distance metric learning, and offline RL given z."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from dingen.config.base import ComponentConfig, part
from dingen.data.selection import task_marks
from dingen.data.store import EpisodeStore
from dingen.data.training import TrainingData
from dingen.data.transitions import Transitions
from dingen.data.windows import Batch, Sampler
from dingen.envs.spec import Spec
from dingen.models.base import VectorModel
from dingen.models.scalers import Standardizer
from dingen.policies.actor import Actor, Briefing
from dingen.policies.base import Policy
from dingen.policies.context_actor import ContextActor, demonstrated_steps
from dingen.policies.meta.from_logs import AnnealedLearning, MarkSettings, length_for
from dingen.policies.offline.iql import IQL
from dingen.policies.updates import Loss, Stage, Update
from dingen.registry import MODEL_REGISTRY, POLICY_REGISTRY

CONTEXT = "context_"
_OBSERVED = "observations", "next_observations"
_USUAL_LENGTH = 8000
_ENCODER_SHARE = 0.25
_STEPS_FOR_STATISTICS, _STEPS_FOR_A_CHART = 50_000, 24
# The ε of the metric loss's two terms.
_SAME_TASK_EPSILON, _OTHER_TASK_EPSILON = 1e-3, 0.1


def metric_loss(vectors: Tensor, tasks: Tensor) -> Tensor:
    """Return the mean of √(d + ε) over pairs of one task, plus that of 1 / (d + ε) over the other pairs.

    d is the mean squared difference of two of the `vectors` [B, Z], whose tasks' ids are `tasks` [B].
    """
    distances = (vectors[:, None] - vectors).square().mean(2)
    is_other = tasks[:, None] != tasks
    is_same = ~is_other & ~torch.eye(len(tasks), dtype=torch.bool, device=tasks.device)
    pull = ((distances + _SAME_TASK_EPSILON).sqrt() * is_same).sum() / is_same.sum().clamp(min=1)
    push = (is_other / (distances + _OTHER_TASK_EPSILON)).sum() / is_other.sum().clamp(min=1)
    return pull + push


def context_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Average `values` [B, K, D] over the steps that `mask` [B, K] marks. With none, that is zero."""
    return torch.where(mask[..., None], values, 0.0).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


class FocalLearning(AnnealedLearning):
    """How the learner optimises a policy. The optimiser is AdamW."""

    batch_size: int = Field(32, ge=2)
    """Contexts in one training iteration, two from each task that is drawn."""
    learning_rate: float = Field(2e-3, gt=0)
    """The learning rate at the end of the warm-up."""


@POLICY_REGISTRY.register("focal")
class FOCAL(Policy):
    """FOCAL: encodes logged transitions to a task vector z by a metric loss, and learns by IQL given z."""

    class Config(MarkSettings, IQL.Config):
        """Settings of `focal`."""

        learn: FocalLearning = Field(default_factory=FocalLearning)
        """How it is optimised."""
        encoder: ComponentConfig = part(MODEL_REGISTRY, "mlp", VectorModel)
        """The network from one transition to its code. z is the mean of a context's codes."""
        latent_size: int = Field(5, ge=1)
        """The length of z."""
        context_length: int = Field(32, ge=2)
        """Transitions in a context, in training."""
        consecutive_context: bool = False
        """Whether those follow one another in the logs, or are each drawn from anywhere in the task's."""
        steps_per_context: int = Field(8, ge=1)
        """Transitions that IQL learns from under each context's z."""
        discount: float = Field(0.9, ge=0, le=1)
        """Discount γ. Higher looks further ahead."""
        target_rate: float = Field(0.05, gt=0, le=1)
        """Polyak rate τ of the target networks. Higher follows their sources sooner, and less stably."""
        reward_scale: float = Field(0.4, gt=0)
        """Multiplies the rewards, once they are divided by their standard deviation."""
        inverse_temperature: float = Field(30.0, ge=0)
        """Inverse temperature β of IQL's actor loss, per unit of scaled reward. 0 is behaviour cloning."""
        return_range: None = None
        """IQL's, which has no use here: rewards are standardised."""
        unit_actions: Literal[False] = False
        """IQL's, which has no use here."""
        mask_columns: None = None
        """IQL's, which has no use here."""
        epochs: None = None
        """IQL's, which has no use here: set `pipeline.train_iter`."""

    config: Config
    reward_offset: Tensor
    run_defaults: ClassVar = {"pipeline.eval_freq": 0, "pipeline.save_freq": 2000}
    needs_demonstrations = needs_rewards = adapts = True

    def __init__(self, config: Config, spec: Spec) -> None:
        super().__init__(config, spec)
        states, actions = spec.observation_size, spec.action_size
        self.reward_scaler, self.change_scaler = Standardizer(()), Standardizer((states,))
        self.register_buffer("reward_offset", torch.tensor(0.0))
        self.encoder = MODEL_REGISTRY.build(config.encoder, 2 * states + actions + 1, config.latent_size)
        # The agent observes scaled states joined to z, so its own scalers are left as the identity.
        scaled = Spec(
            (states + config.latent_size,), (-1.0,) * actions, (1.0,) * actions, spec.episode_length
        )
        self.agent = IQL(config, scaled)

    def fit_statistics(self, data: TrainingData) -> None:
        """Set the statistics of rewards and of changes of state, and hide the columns that mark tasks."""
        episodes = data.episodes
        if self.config.hide_task_marks:
            self.observation_scaler.hide(task_marks(episodes))
        self.reward_scaler.fit(episodes.rewards)
        if episodes.terminated.any():
            # Centred rewards would change what it is worth to end an episode.
            self.reward_offset -= self.reward_scaler(torch.zeros_like(self.reward_offset))
        logged = Transitions(episodes, self.device)
        drawn = logged.spread(logged.tasks, _STEPS_FOR_STATISTICS // len(logged.tasks) + 1)
        changes = self.states(drawn["next_observations"]) - self.states(drawn["observations"])
        self.change_scaler.fit(changes[drawn["mask"]].cpu().numpy())

    def usual_length(self, data: TrainingData) -> int:
        """Train longer on more data."""
        return length_for(data.episodes, _USUAL_LENGTH)

    def sampler(self, data: TrainingData) -> Sampler:
        """Draw each task twice. A sample is a context [K, ...], and other transitions of its task."""
        logged, config = Transitions(data.episodes, self.device), self.config

        def scattered(tasks: Tensor, count: int) -> Batch:
            steps = logged.draw(tasks.repeat_interleave(count))
            steps["mask"] = torch.ones_like(steps["terminated"])
            return {key: rows.unflatten(0, (-1, count)) for key, rows in steps.items()}

        def sample(size: int) -> Batch:
            tasks = logged.even_tasks(-(-size // 2)).repeat_interleave(2)[:size]
            context = (logged.draw if config.consecutive_context else scattered)(tasks, config.context_length)
            steps = scattered(tasks, config.steps_per_context)
            return steps | {CONTEXT + key: rows for key, rows in context.items()} | {"tasks": tasks}

        return sample

    def stages(self) -> list[Stage]:
        """Train the encoder, and then the agent. No gradient of RL reaches z, so nothing is lost by that."""
        acting = [replace(u, loss=partial(self.agent_loss, u)) for u in self.agent.updates()]
        return [
            Stage("encoder", self.encoder_updates(), _ENCODER_SHARE),
            Stage("policy", acting, 1 - _ENCODER_SHARE),
        ]

    def encoder_updates(self) -> list[Update]:
        """List the updates of the first stage."""
        return [Update("encoder", self.encoder_loss, self.encoder.parameters(), whole_batch=True)]

    def scaled(self, steps: Batch, prefix: str = CONTEXT) -> tuple[Tensor, Tensor]:
        """Return (s, a) [..., S + A] and what came of them, (r, s' - s) [..., 1 + S], for raw transitions."""
        states = self.states(steps[prefix + "observations"])
        changes = self.change_scaler(self.states(steps[prefix + "next_observations"]) - states)
        return (
            torch.cat([states, self.action_scaler(steps[prefix + "actions"])], -1),
            torch.cat([self.reward_scaler(steps[prefix + "rewards"])[..., None], changes], -1),
        )

    def codes(self, causes: Tensor, outcomes: Tensor) -> Tensor:
        """Return each transition's code [..., Z], in [-1, 1]."""
        return self.encoder(torch.cat([causes, outcomes], -1)).tanh()

    def encoder_loss(self, batch: Batch) -> Loss:
        """Return the loss of the encoder. It is one number for the whole batch."""
        causes, outcomes = self.scaled(batch)
        mask = batch[CONTEXT + "mask"]
        codes = self.codes(causes, outcomes)
        metric = metric_loss(context_mean(codes, mask), batch["tasks"])
        total = self.with_further_loss(metric, causes, outcomes, codes, mask)
        return Loss(total * len(mask), len(mask), {"metric_loss": metric.detach()})

    def with_further_loss(
        self, metric: Tensor, causes: Tensor, outcomes: Tensor, codes: Tensor, mask: Tensor
    ) -> Tensor:
        """Return the encoder's whole loss, given the metric loss and the contexts [B, K, ...]."""
        return metric

    def agent_loss(self, update: Update, batch: Batch) -> Loss:
        """Return one of IQL's losses, on transitions whose states are joined to their context's z."""
        with torch.no_grad():
            vectors = context_mean(self.codes(*self.scaled(batch)), batch[CONTEXT + "mask"])
        vectors = vectors[:, None].expand(-1, batch["rewards"].shape[1], -1)
        steps = {
            **{key: torch.cat([self.states(batch[key]), vectors], 2) for key in _OBSERVED},
            "actions": self.action_scaler(batch["actions"]),
            "rewards": self.reward_scaler(batch["rewards"]) + self.reward_offset,
            "terminated": batch["terminated"],
        }
        return update.loss({key: rows.flatten(0, 1) for key, rows in steps.items()})

    def actor(self, briefing: Briefing) -> Actor:
        """Return an actor whose z is the mean code of all that it has been shown and has seen."""
        return MeanCodeActor(self, briefing)

    def task_vectors(
        self, demonstrations: EpisodeStore, tasks: Sequence[int], seeds: Sequence[int]
    ) -> Tensor | None:
        """Return the z [N, Z] of a few steps of these tasks' demonstrations."""
        steps = demonstrated_steps(demonstrations, tasks, self.device, _STEPS_FOR_A_CHART)
        return context_mean(self.codes(*self.scaled(steps, "")), steps["mask"]) if steps else None


class MeanCodeActor(ContextActor):
    """Keeps the sum and the number of each environment's codes. With none, z is zero."""

    def __init__(self, policy: FOCAL, briefing: Briefing) -> None:
        super().__init__(policy.device, briefing)
        self._policy = policy
        self._sums = torch.zeros(len(briefing.tasks), policy.config.latent_size, device=self.device)
        self.counts = torch.zeros(len(briefing.tasks), 1, device=self.device)

    def observe(self, steps: Batch) -> None:
        """Add these transitions' codes."""
        codes = self._policy.codes(*self._policy.scaled(steps, ""))
        self._sums += torch.where(steps["mask"][..., None], codes, 0.0).sum(1)
        self.counts += steps["mask"].sum(1, keepdim=True)

    def forget(self, which: Tensor) -> None:
        """Drop those environments' codes."""
        self._sums[which], self.counts[which] = 0.0, 0.0

    def decide(self, observations: Tensor) -> Tensor:
        """Act by the agent's mean."""
        policy = self._policy
        joined = torch.cat([policy.states(observations), self._sums / self.counts.clamp(min=1)], 1)
        return policy.action_scaler.restore(policy.agent.decide(joined))
