"""MetaDiffuser (Ni et al., 2023): infer the task, generate a plan for it, and act on that."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from pydantic import Field, NonNegativeInt, model_validator
from torch import Tensor

from dingen.config.base import ComponentConfig, Section, config_error, part
from dingen.data.dataset import TrainingData
from dingen.data.store import EpisodeStore
from dingen.data.windows import Batch, Sampler, Windows
from dingen.diffusion.diffusion import Diffusion, DiffusionConfig, Request
from dingen.diffusion.guidance import Fixed, Guide
from dingen.envs.spec import Spec
from dingen.errors import UserError
from dingen.models.denoiser import Denoiser
from dingen.models.scalers import Standardizer, shown_columns
from dingen.models.task_context import TaskContext
from dingen.policies.actor import Actor, Briefing
from dingen.policies.base import Policy
from dingen.policies.planning import PlanningActor
from dingen.policies.updates import Loss, Stage, Update
from dingen.registry import MODEL_REGISTRY, POLICY_REGISTRY
from dingen.utils.seeds import derive_seed

_CONTEXT = "context_"
_PROBE = "probe_"


class GuideConfig(Section):
    """The dual guide, which raises reward_weight * J - dynamics_weight * zeta in each denoising step."""

    reward_weight: float = Field(0.0, ge=0)
    """The weight of J, the plan's predicted reward in standard units. 0 turns it off."""
    dynamics_weight: float = Field(0.0, ge=0)
    """The weight of zeta, the plan's squared disagreement with the dynamics model. 0 turns it off."""
    steps: int = Field(1, ge=1)
    """Gradient steps in each denoising step."""
    clip: float | None = Field(0.5, gt=0)
    """The most that one gradient step may move an entry of the scaled plan."""


class _Steps(NamedTuple):
    states: Tensor
    actions: Tensor
    rewards: Tensor
    mask: Tensor


@POLICY_REGISTRY.register("metadiffuser")
class MetaDiffuser(Policy):
    """MetaDiffuser: plans by diffusion for a task that it infers from a few transitions."""

    class Config(Policy.Config):
        """Settings of `metadiffuser`."""

        model: ComponentConfig = part(MODEL_REGISTRY, "residual_mlp", Denoiser)
        """The denoiser of plans."""
        context_model: ComponentConfig = part(MODEL_REGISTRY, "task_context", TaskContext)
        """The context encoder, with its reward and dynamics models."""
        diffusion: DiffusionConfig = Field(default_factory=DiffusionConfig)
        """The process, and how plans are sampled."""
        guide: GuideConfig = Field(default_factory=GuideConfig)
        """The dual guide."""
        horizon: int = Field(4, ge=2)
        """Steps in a plan (H)."""
        context_length: int = Field(10, ge=1)
        """Consecutive transitions that the task is inferred from (h)."""
        context_share: float = Field(0.25, gt=0, lt=1)
        """The share of the run that trains the context model. The rest trains the denoiser."""
        first_action_weight: float = Field(10.0, gt=0)
        """How much more than any other entry the action that will be executed counts in the loss."""
        ignore_columns: list[NonNegativeInt] = Field(default_factory=list)
        """Columns of the observation to leave out of contexts and plans, such as an unbounded position."""
        replan_every: int = Field(1, ge=1)
        """Actions of a plan that are executed before the next plan is made."""
        candidates: int = Field(1, ge=1)
        """Plans sampled for one decision. The best by the guide's objective, or else by reward, is taken."""

        @model_validator(mode="after")
        def _plan_lasts(self) -> Self:
            if self.replan_every > self.horizon:
                raise config_error("replan_every", f"is longer than the horizon of {self.horizon}. Lower it.")
            return self

    config: Config
    needs_demonstrations = True
    is_shown: Tensor
    loss_weights: Tensor
    is_first_state: Tensor

    def __init__(self, config: Config, spec: Spec) -> None:
        super().__init__(config, spec)
        # A plan is [H, A + S]: each step's action, then the state in which it is taken.
        self.plan_shape = config.horizon, spec.action_size + spec.observation_size
        self.reward_scaler = Standardizer(())
        self.context_model: TaskContext = MODEL_REGISTRY.build(config.context_model, spec)
        self.denoiser: Denoiser = MODEL_REGISTRY.build(config.model, self.plan_shape, self.context_model.size)
        self.diffusion = Diffusion(config.diffusion)
        is_first_state, weights = torch.zeros(self.plan_shape, dtype=torch.bool), torch.ones(self.plan_shape)
        is_first_state[0, spec.action_size :] = True
        weights[0, : spec.action_size] = config.first_action_weight
        is_shown = torch.isin(torch.arange(spec.observation_size), shown_columns(spec, config.ignore_columns))
        self.register_buffer("is_shown", is_shown, persistent=False)
        self.register_buffer("is_first_state", is_first_state, persistent=False)
        self.register_buffer("loss_weights", weights, persistent=False)

    def fit_statistics(self, data: TrainingData) -> None:
        """Set the statistics of observations and rewards."""
        super().fit_statistics(data)
        self.reward_scaler.fit(data.episodes.rewards)

    def sampler(self, data: TrainingData) -> Sampler:
        """Draw a plan's steps and, apart from them, a context and a probe from the task's demonstrations."""
        if (longest := data.episodes.lengths.max()) < self.config.horizon:
            raise UserError(
                f"policy.horizon is {self.config.horizon}, but the longest training episode has {longest} "
                "steps, so the end of a plan would never be learned. Lower it."
            )
        plans = Windows(data.episodes, self.config.horizon, self.device, "whole", pad="right")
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
        context = self.context_model.encode(*self._scaled(batch, _CONTEXT))
        errors = [self._head_errors(self._scaled(batch, prefix), context) for prefix in ("", _PROBE)]
        reward_terms, state_terms = torch.stack(errors).mean(0)
        return Loss.mean(
            reward_terms + state_terms, reward_error=reward_terms.mean(), dynamics_error=state_terms.mean()
        )

    def _head_errors(self, steps: _Steps, context: Tensor) -> Tensor:
        """Return each window's mean error of reward and of next state, [2, B]."""
        states, actions, rewards, mask = steps
        predicted_rewards, predicted_states = self.context_model.predict(states, actions, context)
        reward_errors = (predicted_rewards - rewards).square() * mask
        state_errors = (predicted_states[:, :-1] - states[:, 1:]).square().mean(-1) * mask[:, 1:]
        # A window's last step has a reward but no next state, so each part takes its own mean.
        reward_terms = reward_errors.sum(1) / mask.sum(1)
        return torch.stack([reward_terms, state_errors.sum(1) / mask[:, 1:].sum(1).clamp(min=1)])

    def denoiser_loss(self, batch: Batch) -> Loss:
        """Return the weighted denoising error over a plan's real steps, its first state being given."""
        states, actions, _, mask = self._scaled(batch)
        with torch.no_grad():
            context = self.context_model.encode(*self._scaled(batch, _CONTEXT))
        plans = torch.cat([actions, states], dim=-1)
        errors = self.diffusion.squared_errors(self.denoiser, plans, context, self.is_first_state)
        return Loss.mean(errors * self.loss_weights, mask[..., None] & ~self.is_first_state)

    def task_vectors(
        self, demonstrations: EpisodeStore, tasks: Sequence[int], seeds: Sequence[int]
    ) -> Tensor:
        """Return z [N, Z] from one window of each task's demonstrations, which its seed chooses."""
        ids = torch.tensor(tasks, device=self.device)
        tickets = torch.tensor([derive_seed(seed, "context") for seed in seeds], device=self.device)
        return self.context_model.encode(
            *self._scaled(self._context_windows(demonstrations).draw(ids, tickets))
        )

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
        count, candidates, settings = len(observations), self.config.candidates, self.config.guide
        first = torch.nn.functional.pad(
            self.observation_scaler(observations).flatten(1) * self.is_shown, (self.spec.action_size, 0)
        )
        fixed = Fixed(self.is_first_state, first.repeat_interleave(candidates, dim=0)[:, None])
        known = context is not None
        tiled = first.new_zeros(count, self.context_model.size) if context is None else context
        tiled = tiled.repeat_interleave(candidates, dim=0)
        guide = Guide(lambda plans: self.objective(plans, tiled), settings.steps, settings.clip)
        conditioned = torch.full((len(tiled),), known, device=self.device)
        request = Request(tiled, conditioned, fixed, guide if known and self._is_guided else None)
        plans = self.diffusion.sample(self.denoiser, noise.flatten(1, 2), request)
        chosen = torch.arange(count, device=self.device) * candidates
        if known and candidates > 1:
            chosen = chosen + self.objective(plans, tiled).view(count, candidates).argmax(1)
        actions, states = plans[chosen].split([self.spec.action_size, self.spec.observation_size], dim=-1)
        states = self.observation_scaler.restore(states.unflatten(-1, self.spec.observation_shape))
        return self.action_scaler.restore(actions), states

    def actor(self, briefing: Briefing) -> Actor:
        """Infer each environment's task once, then plan with a receding horizon."""
        context = None
        if briefing.demonstrations is not None:
            with torch.no_grad():
                context = self.task_vectors(briefing.demonstrations, briefing.tasks, briefing.seeds)

        def plan(observations: Tensor, which: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
            return self.plan(observations, None if context is None else context[which], noise.transpose(0, 1))

        noise_shape = self.diffusion.sampling_steps + 1, self.config.candidates, *self.plan_shape
        return PlanningActor(self.device, plan, briefing.seeds, noise_shape, self.config.replan_every)

    @property
    def _is_guided(self) -> bool:
        return bool(self.config.guide.reward_weight or self.config.guide.dynamics_weight)

    def _context_windows(self, demonstrations: EpisodeStore) -> Windows:
        return Windows(demonstrations, self.config.context_length + 1, self.device, "whole")

    def _scaled(self, batch: Batch, prefix: str = "") -> _Steps:
        """Scale raw steps and zero their padding. Training and acting both pass through here."""
        mask = batch[prefix + "mask"]
        states = self.observation_scaler(batch[prefix + "observations"]).flatten(2)
        return _Steps(
            torch.where(mask[..., None] & self.is_shown, states, 0.0),
            torch.where(mask[..., None], self.action_scaler(batch[prefix + "actions"]), 0.0),
            torch.where(mask, self.reward_scaler(batch[prefix + "rewards"]), 0.0),
            mask,
        )
