"""MetaDiffuser (Ni et al., 2023): infer the task, generate a plan for it, and act on that."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from dingen.config.base import ComponentConfig, config_error, part
from dingen.data.selection import good_episodes, task_marks
from dingen.data.store import EpisodeStore
from dingen.data.training import TrainingData
from dingen.data.windows import Batch, Sampler
from dingen.diffusion.diffusion import DiffusionConfig, Request
from dingen.diffusion.guidance import Guide
from dingen.envs.spec import Spec
from dingen.models.base import ContextModel
from dingen.models.context.task_context import TaskContext
from dingen.models.context.task_encoder import TaskEncoder
from dingen.models.denoisers.base import Denoiser
from dingen.models.scalers import Standardizer
from dingen.policies.actor import Actor, Briefing
from dingen.policies.meta.from_logs import AnnealedLearning, LogSettings, length_for
from dingen.policies.meta.running_context import RunningContext
from dingen.policies.meta.window_context import WindowContext
from dingen.policies.planner import DiffusionPlanner, GuideSteps
from dingen.policies.updates import Loss, Stage, Update
from dingen.registry import MODEL_REGISTRY, POLICY_REGISTRY, PROCESS_REGISTRY

_USUAL_LENGTH = 8000
_USUAL_WIDTH = 128
_WEIGHT_IN_STANDARD_UNITS = 0.1
_USUAL_SAMPLING_STEPS = 5


class GuideConfig(GuideSteps):
    """The dual guide, which raises reward_weight * J - dynamics_weight * ζ in each denoising step."""

    reward_weight: float = Field(1.2, ge=0)
    """The weight of J, the plan's predicted reward. Its unit is set from the data under task_encoder, and is
    the rewards' standard deviation under task_context, where the default is 0.1. 0 turns it off."""
    dynamics_weight: float = Field(0.05, ge=0)
    """The weight of ζ, the plan's squared disagreement with the dynamics model. 0 turns it off."""


class PlanDiffusion(DiffusionConfig):
    """A generative process, and how it is sampled."""

    sampling_steps: int | None = Field(None, ge=1)
    """Denoising steps for one plan: 5 if left out. With null, all of a gaussian process or 10 of a flow."""
    temperature: float = Field(0.3, ge=0)
    """Multiplies the starting noise and the standard deviation of every step."""
    condition_dropout: float = Field(0.1, ge=0, lt=1)
    """The chance that a training sample loses its condition, which teaches the unconditional model."""

    @model_validator(mode="after")
    def _few_steps(self) -> Self:
        if "sampling_steps" not in self.model_fields_set:
            most = PROCESS_REGISTRY.build(self.process).most_steps
            self.sampling_steps = min(_USUAL_SAMPLING_STEPS, most or _USUAL_SAMPLING_STEPS)
        return self


class PlanLearning(AnnealedLearning):
    """How the learner optimises a policy. The optimiser is AdamW."""

    batch_size: int = Field(128, ge=1)
    """Samples in one training iteration."""


@POLICY_REGISTRY.register("metadiffuser")
class MetaDiffuser(DiffusionPlanner):
    """MetaDiffuser: plans by diffusion for a task that it infers from a few transitions."""

    class Config(LogSettings, DiffusionPlanner.Config):
        """Settings of `metadiffuser`."""

        learn: PlanLearning = Field(default_factory=PlanLearning)
        """How it is optimised."""
        diffusion: PlanDiffusion = Field(default_factory=PlanDiffusion)
        """The process, and how plans are sampled."""
        model: ComponentConfig = part(MODEL_REGISTRY, "residual_mlp", Denoiser)
        """The denoiser of plans. Here a residual_mlp's width is 128 by default."""
        horizon: int = Field(2, ge=2)
        """The planning horizon H: steps in a plan. If it is left out, it is at least `replan_every`."""
        first_action_weight: float = Field(30.0, gt=0)
        """How much more than any other entry the action that will be executed counts in the loss."""
        context_model: ComponentConfig = part(MODEL_REGISTRY, "task_encoder", ContextModel)
        """The context encoder, with its reward and dynamics models. task_encoder infers the task from every
        step so far. task_context is the paper's, and reads one window of a demonstration."""
        guide: GuideConfig = Field(default_factory=GuideConfig)
        """The dual guide."""
        context_length: int = Field(10, ge=1)
        """Transitions in each context that the encoder trains on (h). task_context also acts on so many."""
        context_share: float = Field(0.25, gt=0, lt=1)
        """The share of the run that trains the context model. The rest trains the denoiser."""

        @model_validator(mode="before")
        @classmethod
        def _dependent_defaults(cls, values: Any) -> Any:
            if not isinstance(values, Mapping):
                return values
            model, every = values.get("model", {}), values.get("replan_every")
            if isinstance(model, Mapping) and model.get("type") in (None, "residual_mlp"):
                values = {**values, "model": {"width": _USUAL_WIDTH, **model}}
            context, guide = values.get("context_model"), values.get("guide", {})
            is_window = isinstance(context, Mapping) and context.get("type") == "task_context"
            if is_window and isinstance(guide, Mapping):
                values = {**values, "guide": {"reward_weight": _WEIGHT_IN_STANDARD_UNITS, **guide}}
            return {"horizon": max(every, 2), **values} if isinstance(every, int) else values

        @model_validator(mode="after")
        def _has_an_encoder(self) -> Self:
            if not issubclass(MODEL_REGISTRY.get(self.context_model.type), TaskEncoder | TaskContext):
                raise config_error(
                    "context_model.type", "has no encoder. Choose task_encoder or task_context."
                )
            return self

    config: Config
    needs_demonstrations = True
    run_defaults: ClassVar = {"pipeline.eval_freq": 0, "pipeline.save_freq": 2000}

    def __init__(self, config: Config, spec: Spec) -> None:
        super().__init__(config, spec)
        self.reward_scaler = Standardizer(())
        model = MODEL_REGISTRY.build(config.context_model, spec)
        self.context_model: ContextModel = model
        self.denoiser = MODEL_REGISTRY.build(config.model, self.plan_shape, model.size)
        self.adapts = isinstance(model, TaskEncoder)
        context_class = RunningContext if self.adapts else WindowContext
        self.contexts = context_class(self, model, self.reward_scaler, config.context_length)

    def fit_statistics(self, data: TrainingData) -> None:
        """Set the statistics of rewards, and hide the columns that mark tasks."""
        self.reward_scaler.fit(data.episodes.rewards)
        if self.config.hide_task_marks:
            self.observation_scaler.hide(task_marks(data.episodes))
        self.contexts.fit_statistics(data.episodes)

    def prepare(self, data: TrainingData) -> None:
        """Let the context get ready for these tasks."""
        self.contexts.prepare(data.episodes)

    def usual_length(self, data: TrainingData) -> int:
        """Train longer on more data."""
        return length_for(data.episodes, _USUAL_LENGTH)

    def sampler(self, data: TrainingData) -> Sampler:
        """Draw a plan's steps from a task's good episodes and, apart from them, what trains its context."""
        good = data.episodes.select(good_episodes(data.episodes, self.config.return_margin))
        plans, contexts = self.plan_windows(good), self.contexts.sampler(data)

        def sample(size: int) -> Batch:
            tasks = plans.even_tasks(size)
            return plans.draw(tasks) | contexts(tasks)

        return sample

    def stages(self) -> list[Stage]:
        """Train the context model, then freeze it and train the denoiser."""
        denoiser = Update("denoiser", self.denoiser_loss, list(self.denoiser.parameters()))
        (context, beside), share = self.contexts.updates(), self.config.context_share
        return [Stage("context", [context], share), Stage("denoiser", [denoiser, *beside], 1 - share)]

    def denoiser_loss(self, batch: Batch) -> Loss:
        """Return the denoising error, given the frozen context."""
        with torch.no_grad():
            context = self.contexts.of_batch(batch)
        return self.plan_loss(self.scaled(batch), context)

    def task_vectors(
        self, demonstrations: EpisodeStore, tasks: Sequence[int], seeds: Sequence[int]
    ) -> Tensor:
        """Return z [N, Z] from each task's demonstrations."""
        return self.contexts.of_demonstrations(demonstrations, tasks, seeds)

    def plan_terms(self, plans: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """Return J and ζ [B]: scaled plans' predicted reward, and their error under the dynamics."""
        actions, states = plans.split([self.spec.action_size, self.spec.observation_size], dim=-1)
        rewards, next_states = self.context_model.predict(states, actions, context)
        dynamics_error = (states[:, 1:] - next_states[:, :-1]).square().sum((1, 2))
        return rewards.sum(1) / self.contexts.reward_unit(), dynamics_error

    def objective(self, plans: Tensor, context: Tensor) -> Tensor:
        """Return what the guide raises and candidates are ranked by [B]. With the guide off it is J."""
        guide, (reward, error) = self.config.guide, self.plan_terms(plans, context)
        return guide.reward_weight * reward - guide.dynamics_weight * error if self._is_guided else reward

    def plan(
        self, observations: Tensor, context: Tensor | None, noise: Tensor, is_known: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return raw actions [N, H, A] and observations [N, H, ...] that start from `observations` [N, ...].

        `noise` is [sampling steps + 1, N, candidates, H, A + S]. With no `context` [N, Z], and where
        `is_known` [N] is false, the model is unconditional and nothing guides or ranks its plans.
        """
        has_context, settings, count = context is not None, self.config.guide, len(observations)
        if context is None:
            context = observations.new_zeros(count, self.context_model.size)
        if is_known is None:
            is_known = torch.full((count,), has_context, device=self.device)
        tiled, known = (rows.repeat_interleave(self.config.candidates, dim=0) for rows in (context, is_known))
        guide = Guide(lambda plans: self.objective(plans, tiled) * known, settings.steps, settings.clip)
        steering = guide if has_context and self._is_guided else None
        request = Request(tiled, known, self.first_states(observations), steering)
        return self.best_plans(noise, request, guide.objective if has_context else None)

    def actor(self, briefing: Briefing) -> Actor:
        """Return an actor that infers each environment's task, and plans with a receding horizon."""
        return self.contexts.actor(briefing, self.plan)

    @property
    def _is_guided(self) -> bool:
        return bool(self.config.guide.reward_weight or self.config.guide.dynamics_weight)
