"""MetaDiffuser (Ni et al., 2023): infer the task, generate a plan for it, and act on that."""

from collections.abc import Sequence

import torch
from pydantic import Field
from torch import Tensor

from dingen.config.base import ComponentConfig, part
from dingen.data.dataset import TrainingData
from dingen.data.store import EpisodeStore
from dingen.data.windows import Batch, Sampler, Windows
from dingen.diffusion.diffusion import Request
from dingen.diffusion.guidance import Guide
from dingen.envs.spec import Spec
from dingen.models.scalers import Standardizer
from dingen.models.task_context import TaskContext
from dingen.policies.actor import Actor, Briefing
from dingen.policies.planner import DiffusionPlanner, GuideSteps
from dingen.policies.updates import Loss, Stage, Update
from dingen.registry import MODEL_REGISTRY, POLICY_REGISTRY
from dingen.utils.seeds import derive_seed

_CONTEXT = "context_"
_PROBE = "probe_"


class GuideConfig(GuideSteps):
    """The dual guide, which raises reward_weight * J - dynamics_weight * zeta in each denoising step."""

    reward_weight: float = Field(0.0, ge=0)
    """The weight of J, the plan's predicted reward in standard units. 0 turns it off."""
    dynamics_weight: float = Field(0.0, ge=0)
    """The weight of zeta, the plan's squared disagreement with the dynamics model. 0 turns it off."""


@POLICY_REGISTRY.register("metadiffuser")
class MetaDiffuser(DiffusionPlanner):
    """MetaDiffuser: plans by diffusion for a task that it infers from a few transitions."""

    class Config(DiffusionPlanner.Config):
        """Settings of `metadiffuser`."""

        context_model: ComponentConfig = part(MODEL_REGISTRY, "task_context", TaskContext)
        """The context encoder, with its reward and dynamics models."""
        guide: GuideConfig = Field(default_factory=GuideConfig)
        """The dual guide."""
        context_length: int = Field(10, ge=1)
        """Consecutive transitions that the task is inferred from (h)."""
        context_share: float = Field(0.25, gt=0, lt=1)
        """The share of the run that trains the context model. The rest trains the denoiser."""

    config: Config
    needs_demonstrations = True

    def __init__(self, config: Config, spec: Spec) -> None:
        super().__init__(config, spec)
        self.reward_scaler = Standardizer(())
        self.context_model: TaskContext = MODEL_REGISTRY.build(config.context_model, spec)
        self.denoiser = MODEL_REGISTRY.build(config.model, self.plan_shape, self.context_model.size)

    def fit_statistics(self, data: TrainingData) -> None:
        """Set the statistics of rewards."""
        self.reward_scaler.fit(data.episodes.rewards)

    def sampler(self, data: TrainingData) -> Sampler:
        """Draw a plan's steps and, apart from them, a context and a probe from the task's demonstrations."""
        plans = self.plan_windows(data.episodes)
        sources = {
            "": plans,
            _CONTEXT: self._context_windows(data.demonstrations),
            _PROBE: Windows(data.demonstrations, 2, self.device, "whole", pad="right"),
        }

        def sample(size: int) -> Batch:
            tasks = plans.even_tasks(size)
            drawn = {prefix: windows.draw(tasks) for prefix, windows in sources.items()}
            return {prefix + key: rows for prefix, steps in drawn.items() for key, rows in steps.items()}

        return sample

    def stages(self) -> list[Stage]:
        """Train the context model, then freeze it and train the denoiser."""
        context = Update("context", self.context_loss, list(self.context_model.parameters()))
        denoiser = Update("denoiser", self.denoiser_loss, list(self.denoiser.parameters()))
        share = self.config.context_share
        return [Stage("context", [context], share), Stage("denoiser", [denoiser], 1 - share)]

    def context_loss(self, batch: Batch) -> Loss:
        """Return the squared errors of reward and next state, given z, on the plan's steps and the probe's.

        An expert's state often gives the reward away with no help from z. The probe is a transition
        from the demonstrations, which may be of any quality, and there z has to carry the task.
        """
        context = self._encode(batch, _CONTEXT)
        errors = [self._head_errors(batch, prefix, context) for prefix in ("", _PROBE)]
        reward_terms, state_terms = torch.stack(errors).mean(0)
        return Loss.mean(
            reward_terms + state_terms, reward_error=reward_terms.mean(), dynamics_error=state_terms.mean()
        )

    def _head_errors(self, batch: Batch, prefix: str, context: Tensor) -> Tensor:
        """Return each window's mean error of reward and of next state, [2, B]."""
        (states, actions, mask), rewards = self.scaled(batch, prefix), self._rewards(batch, prefix)
        predicted_rewards, predicted_states = self.context_model.predict(states, actions, context)
        reward_errors = (predicted_rewards - rewards).square() * mask
        state_errors = (predicted_states[:, :-1] - states[:, 1:]).square().mean(-1) * mask[:, 1:]
        # A window's last step has a reward but no next state, so each part takes its own mean.
        reward_terms = reward_errors.sum(1) / mask.sum(1)
        return torch.stack([reward_terms, state_errors.sum(1) / mask[:, 1:].sum(1).clamp(min=1)])

    def denoiser_loss(self, batch: Batch) -> Loss:
        """Return the denoising error, given the frozen context."""
        with torch.no_grad():
            context = self._encode(batch, _CONTEXT)
        return self.plan_loss(self.scaled(batch), context)

    def task_vectors(
        self, demonstrations: EpisodeStore, tasks: Sequence[int], seeds: Sequence[int]
    ) -> Tensor:
        """Return z [N, Z] from one window of each task's demonstrations, which its seed chooses."""
        ids = torch.tensor(tasks, device=self.device)
        tickets = torch.tensor([derive_seed(seed, "context") for seed in seeds], device=self.device)
        return self._encode(self._context_windows(demonstrations).draw(ids, tickets))

    def plan_terms(self, plans: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """Return J and zeta [B]: scaled plans' predicted reward, and their error under the dynamics."""
        actions, states = plans.split([self.spec.action_size, self.spec.observation_size], dim=-1)
        rewards, following = self.context_model.predict(states, actions, context)
        return rewards.sum(1), (states[:, 1:] - following[:, :-1]).square().sum((1, 2))

    def objective(self, plans: Tensor, context: Tensor) -> Tensor:
        """Return what the guide raises and candidates are ranked by [B]. With the guide off it is J."""
        guide, (reward, disagreement) = self.config.guide, self.plan_terms(plans, context)
        return (
            guide.reward_weight * reward - guide.dynamics_weight * disagreement if self._is_guided else reward
        )

    def plan(self, observations: Tensor, context: Tensor | None, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return raw actions [N, H, A] and observations [N, H, ...] that start from `observations` [N, ...].

        `noise` is [sampling steps + 1, N, candidates, H, A + S]. With no `context` [N, Z] the model is
        unconditional, and nothing guides or ranks its plans.
        """
        known, settings = context is not None, self.config.guide
        tiled = (
            observations.new_zeros(len(observations), self.context_model.size) if context is None else context
        )
        tiled = tiled.repeat_interleave(self.config.candidates, dim=0)
        guide = Guide(lambda plans: self.objective(plans, tiled), settings.steps, settings.clip)
        conditioned = torch.full((len(tiled),), known, device=self.device)
        request = Request(
            tiled, conditioned, self.first_states(observations), guide if known and self._is_guided else None
        )
        return self.best_plans(noise, request, guide.objective if known else None)

    def actor(self, briefing: Briefing) -> Actor:
        """Infer each environment's task once, then plan with a receding horizon."""
        context = None
        if briefing.demonstrations is not None:
            with torch.no_grad():
                context = self.task_vectors(briefing.demonstrations, briefing.tasks, briefing.seeds)

        def plan(observations: Tensor, which: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
            return self.plan(observations, None if context is None else context[which], noise)

        return self.planning_actor(plan, briefing.seeds)

    @property
    def _is_guided(self) -> bool:
        return bool(self.config.guide.reward_weight or self.config.guide.dynamics_weight)

    def _context_windows(self, demonstrations: EpisodeStore) -> Windows:
        return Windows(demonstrations, self.config.context_length + 1, self.device, "whole")

    def _encode(self, batch: Batch, prefix: str = "") -> Tensor:
        states, actions, mask = self.scaled(batch, prefix)
        return self.context_model.encode(states, actions, self._rewards(batch, prefix), mask)

    def _rewards(self, batch: Batch, prefix: str) -> Tensor:
        return torch.where(batch[prefix + "mask"], self.reward_scaler(batch[prefix + "rewards"]), 0.0)
