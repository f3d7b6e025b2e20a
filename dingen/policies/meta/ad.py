"""Algorithm Distillation (Laskin et al., 2023): cloning a learner's history, and so its way of improving."""

from typing import ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from dingen.config.base import ComponentConfig, part
from dingen.data.histories import Histories
from dingen.data.selection import task_marks
from dingen.data.training import TrainingData
from dingen.data.windows import Batch, Sampler
from dingen.envs.spec import Spec
from dingen.models.heads import CategoricalHead, MixtureHead
from dingen.models.scalers import Standardizer
from dingen.models.sequence.history_transformer import HistoryTransformer
from dingen.models.transformer import causal_bias
from dingen.policies.actor import Actor, Briefing, action_generators
from dingen.policies.base import Policy
from dingen.policies.meta.from_logs import AnnealedLearning, MarkSettings, length_for
from dingen.policies.updates import Loss
from dingen.registry import MODEL_REGISTRY, POLICY_REGISTRY

_USUAL_LENGTH = 5000
_COMPONENTS, _LEAST_STD = 4, 0.05


class HistoryLearning(AnnealedLearning):
    """How the learner optimises a policy. The optimiser is AdamW."""

    batch_size: int = Field(16, ge=1)
    """Histories in one training iteration."""
    weight_decay: float = Field(0.1, ge=0)
    """AdamW's decoupled weight decay."""
    max_grad_norm: float | None = Field(1.0, gt=0)
    """Gradient clipping: longer gradients are scaled down to this norm."""


@POLICY_REGISTRY.register("ad")
class AlgorithmDistillation(Policy):
    """AD: predicts the actions of ever better episodes from the ones before, and so improves in context."""

    class Config(MarkSettings, Policy.Config):
        """Settings of `ad`."""

        learn: HistoryLearning = Field(default_factory=HistoryLearning)
        """How it is optimised."""
        model: ComponentConfig = part(MODEL_REGISTRY, "history_transformer", HistoryTransformer)
        """The network."""
        context_episodes: int = Field(4, ge=2)
        """Episodes in its window, the present one included."""
        steps_per_episode: int = Field(20, ge=1)
        """The most steps that the window keeps of an episode. Those of a longer one are evenly spaced."""
        order: Literal["return", "logged"] = "return"
        """What makes a task's episodes a learning history: sorting them by return, or their logged order."""
        temperature: float = Field(1.0, ge=0)
        """Actions are sampled, and this multiplies their noise. 0 takes the likeliest, and never explores."""

    config: Config
    default_evaluator = "adaptation"
    run_defaults: ClassVar = {"pipeline.eval_freq": 0, "pipeline.save_freq": 2000, "evaluator.episodes": 20}
    takes_discrete_actions = True
    needs_demonstrations = needs_rewards = adapts = True

    def __init__(self, config: Config, spec: Spec) -> None:
        super().__init__(config, spec)
        self.stride = -(-spec.episode_length // config.steps_per_episode)
        self.length = -(-spec.episode_length // self.stride)
        self.step_size = spec.observation_size + spec.action_size + 2
        self.reward_scaler = Standardizer(())
        self.model: HistoryTransformer = MODEL_REGISTRY.build(
            config.model, self.step_size, config.context_episodes
        )
        self.head = (
            CategoricalHead(self.model.width, spec.action_size)
            if spec.discrete
            else MixtureHead(self.model.width, spec.action_size, _COMPONENTS, _LEAST_STD)
        )

    def fit_statistics(self, data: TrainingData) -> None:
        """Set the statistics of rewards, and hide the columns that mark tasks."""
        if self.config.hide_task_marks:
            self.observation_scaler.hide(task_marks(data.episodes))
        self.reward_scaler.fit(data.episodes.rewards)

    def usual_length(self, data: TrainingData) -> int:
        """Train longer on more data."""
        return length_for(data.episodes, _USUAL_LENGTH)

    def sampler(self, data: TrainingData) -> Sampler:
        """Draw histories [B, E, L, ...] of E improving episodes."""
        config = self.config
        histories = Histories(data.episodes, self.length, self.stride, self.device, config.order == "return")
        return lambda size: histories.draw(size, config.context_episodes)

    def tokens(self, steps: Batch) -> Tensor:
        """Return each state with the action and the reward that led to it, and its time [..., F]."""
        timesteps = steps["timesteps"][..., None]
        last = self.action_scaler(steps["last_actions"]), self.reward_scaler(steps["last_rewards"])[..., None]
        time = (timesteps / self.spec.episode_length).clamp(max=1)
        earlier = torch.where(timesteps > 0, torch.cat(last, -1), 0.0)
        return torch.cat([self.states(steps["observations"]), earlier, 2 * time - 1], -1)

    def read(self, tokens: Tensor, mask: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Run the network over whole windows [B, E, L, F], laid end to end."""
        real = mask.flatten(1)
        episodes = torch.arange(mask.shape[1], device=mask.device).repeat_interleave(mask.shape[2])
        return self.model(tokens.flatten(1, 2), episodes[None], causal_bias(real, real.shape[1]))

    def loss(self, batch: Batch) -> Loss:
        """Return -log π(a_t | h_(t-1), s_t), or for continuous actions the head's loss."""
        outputs, _ = self.read(self.tokens(batch), batch["mask"])
        terms = self.head.loss(outputs, self.action_scaler(batch["actions"]).flatten(1, 2))
        return Loss.mean(terms, batch["mask"].flatten(1))

    def actor(self, briefing: Briefing) -> Actor:
        """Return an actor whose window begins empty, or with the best demonstrations."""
        return WindowActor(self, briefing)


class WindowActor(Actor):
    """Keeps each environment's last episodes, and their keys and values, so that a step costs one token."""

    def __init__(self, policy: AlgorithmDistillation, briefing: Briefing) -> None:
        super().__init__(policy.device)
        self._policy, count = policy, len(briefing.tasks)
        shape = count, policy.config.context_episodes, policy.length
        self._generators = action_generators(briefing.seeds)
        self._first_tokens = torch.zeros(*shape, policy.step_size, device=self.device)
        self._first_mask = torch.zeros(shape, dtype=torch.bool, device=self.device)
        if briefing.demonstrations is not None:
            histories = Histories(briefing.demonstrations, policy.length, policy.stride, self.device)
            shown = histories.last(torch.tensor(briefing.tasks, device=self.device), shape[1] - 1)
            self._first_tokens[:, :-1], self._first_mask[:, :-1] = policy.tokens(shown), shown["mask"]
        self._tokens, self._mask = self._first_tokens.clone(), self._first_mask.clone()
        self._envs = torch.arange(count, device=self.device)
        self._episodes, self._timesteps = self._mask.any(2).sum(1), torch.zeros_like(self._envs)
        self._actions = torch.zeros(count, *policy.spec.action_shape, device=self.device)
        self._past: list[Tensor] = []

    def act(self, observations: Tensor, rewards: Tensor) -> Tensor:
        """Read the present step after the window, and keep it there if it is one of the spaced ones."""
        policy, envs, episodes = self._policy, self._envs, self._episodes
        self._past = self._past or policy.read(self._tokens, self._mask)[1]
        step = {"observations": observations, "last_actions": self._actions, "last_rewards": rewards}
        token = policy.tokens(step | {"timesteps": self._timesteps})
        real = torch.cat([self._mask.flatten(1), self._mask.new_ones(len(envs), 1)], 1)
        outputs, cached = policy.model(token[:, None], episodes[:, None], causal_bias(real, 1), self._past)
        place = (self._timesteps // policy.stride).clamp(max=policy.length - 1)
        is_kept = ~self._mask[envs, episodes, place, None]
        for store, new in zip((self._tokens, *self._past), (token[:, None], *cached), strict=True):
            rows = store.view(*self._mask.shape, -1)
            rows[envs, episodes, place] = torch.where(is_kept, new[:, 0], rows[envs, episodes, place])
        self._mask[envs, episodes, place] = True
        self._timesteps = self._timesteps + 1
        self._actions = policy.action_scaler.restore(self._sampled(outputs[:, 0]))
        return self._actions

    def _sampled(self, features: Tensor) -> Tensor:
        head, temperature = self._policy.head, self._policy.config.temperature

        def noise(kind: str, like: Tensor) -> Tensor:
            draws = [getattr(rng, kind)(size=like.shape[1]) for rng in self._generators]
            return temperature * like.new_tensor(np.stack(draws))

        if isinstance(head, CategoricalHead):
            logits = head.act(features)
            return logits + noise("gumbel", logits)
        log_weights, means, stds = head.mixture(features)
        chosen = self._envs, (log_weights + noise("gumbel", log_weights)).argmax(1)
        return means[chosen] + stds[chosen] * noise("normal", means[chosen])

    def overrule(self, actions: Tensor) -> None:
        """Show the next step those actions."""
        self._actions = actions

    def end_episode(self, which: Tensor, observations: Tensor, rewards: Tensor) -> None:
        """Move those environments to the window's next place. A full one drops its oldest episode."""
        is_full = which & (self._episodes == self._mask.shape[1] - 1)
        self._tokens[is_full], self._mask[is_full] = (
            r[is_full].roll(-1, 1) for r in (self._tokens, self._mask)
        )
        self._mask[is_full, -1] = False
        self._episodes = self._episodes + (which & ~is_full)
        self._timesteps, self._past = self._timesteps * ~which, []

    def reset(self, which: Tensor) -> None:
        """Go back to knowing only the demonstrations."""
        self._tokens[which], self._mask[which] = self._first_tokens[which], self._first_mask[which]
        self._episodes = torch.where(which, self._first_mask.any(2).sum(1), self._episodes)
        self._timesteps, self._past = self._timesteps * ~which, []
