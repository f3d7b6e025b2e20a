"""What Diffuser and MetaDiffuser share: plans of actions and states, made by a denoiser."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, model_validator
from torch import Tensor

from dingen.config.base import ComponentConfig, Section, config_error, part
from dingen.data.store import EpisodeStore
from dingen.data.windows import Batch, Windows
from dingen.diffusion.diffusion import Diffusion, DiffusionConfig, Request
from dingen.diffusion.guidance import Fixed
from dingen.envs.spec import Spec
from dingen.errors import UserError
from dingen.models.denoisers.base import Denoiser
from dingen.models.observations import shown_columns
from dingen.policies.actor import Actor
from dingen.policies.base import Policy
from dingen.policies.planning import Planner, PlanningActor
from dingen.policies.updates import Loss
from dingen.registry import MODEL_REGISTRY
from dingen.utils.system.compiled import Compiled
from dingen.utils.system.graphs import graphed_for

_log = logging.getLogger(__name__)


class GuideSteps(Section):
    """How a guide's gradient is followed."""

    steps: int = Field(1, ge=1)
    """Gradient steps in each denoising step."""
    clip: float | None = Field(0.5, gt=0)
    """The most that one gradient step may move an entry of the scaled plan."""


class ScaledSteps(NamedTuple):
    """Windows of scaled steps, with zeros where `mask` [B, K] is false."""

    states: Tensor
    actions: Tensor
    mask: Tensor

    def plans(self) -> Tensor:
        """Return [B, K, A + S]: each step's action, then the state in which it is taken."""
        return torch.cat([self.actions, self.states], dim=-1)


class DiffusionPlanner(Policy):
    """A policy that generates the next H steps from the present state, and executes their start.

    A subclass builds `denoiser` for `plan_shape`, and writes `plan`, a function of tensors alone.
    """

    class Config(Policy.Config):
        """Settings of every diffusion planner."""

        model: ComponentConfig = part(MODEL_REGISTRY, "residual_mlp", Denoiser)
        """The denoiser of plans."""
        diffusion: DiffusionConfig = Field(default_factory=DiffusionConfig)
        """The process, and how plans are sampled."""
        horizon: int = Field(4, ge=2)
        """The planning horizon H: steps in a plan."""
        first_action_weight: float = Field(10.0, gt=0)
        """How much more than any other entry the action that will be executed counts in the loss."""
        ignore_columns: list[NonNegativeInt] = Field(default_factory=list)
        """Columns of the observation to leave out of plans, such as an unbounded position."""
        replan_every: int = Field(1, ge=1)
        """Actions of a plan that are executed before the next plan is made."""
        candidates: int = Field(1, ge=1)
        """Plans sampled for one decision. The one that the guide values most is taken."""

        @model_validator(mode="after")
        def _plan_lasts(self) -> Self:
            if self.replan_every > self.horizon:
                raise config_error("replan_every", f"is longer than the horizon of {self.horizon}. Lower it.")
            return self

    config: Config
    plans_observations = True
    denoiser: Denoiser
    plan: Callable[..., tuple[Tensor, Tensor]]
    is_shown: Tensor
    loss_weights: Tensor
    is_first_state: Tensor

    def __init__(self, config: Config, spec: Spec) -> None:
        super().__init__(config, spec)
        self.plan_shape = config.horizon, spec.action_size + spec.observation_size
        self.diffusion = Diffusion(config.diffusion)
        is_first_state, weights = torch.zeros(self.plan_shape, dtype=torch.bool), torch.ones(self.plan_shape)
        is_first_state[0, spec.action_size :] = True
        weights[0, : spec.action_size] = config.first_action_weight
        is_shown = torch.isin(torch.arange(spec.observation_size), shown_columns(spec, config.ignore_columns))
        self.register_buffer("is_shown", is_shown, persistent=False)
        self.register_buffer("is_first_state", is_first_state, persistent=False)
        self.register_buffer("loss_weights", weights, persistent=False)

    def compile(self) -> None:
        """Make plans by compiled code from the next `reset` on. For one environment it is far quicker.

        It needs a CPU and a C++ compiler, and the next plan takes about a minute. If that fails, or gives
        another plan than plain code, a warning says so and plans are made as before.
        """
        if self.device.type != "cpu":
            raise UserError("policy.compile() is for a CPU. Load the policy with device='cpu'.")
        if not isinstance(self.plan, Compiled):
            warn = partial(_log.warning, "Planning goes on without compilation (%s).")
            self.plan = Compiled(self.plan, warn, self.config)

    def plan_windows(self, episodes: EpisodeStore, returns: np.ndarray | None = None) -> Windows:
        """Return the windows that plans are learned from."""
        if (longest := episodes.lengths.max()) < self.config.horizon:
            raise UserError(
                f"policy.horizon is {self.config.horizon}, but the longest training episode has {longest} "
                "steps, so the end of a plan would never be learned. Lower it."
            )
        return Windows(episodes, self.config.horizon, self.device, "whole", pad="right", returns=returns)

    def scaled(self, batch: Batch, prefix: str = "") -> ScaledSteps:
        """Scale raw steps and zero their padding. Training and acting both pass through here."""
        mask = batch[prefix + "mask"]
        return ScaledSteps(
            torch.where(mask[..., None] & self.is_shown, self.states(batch[prefix + "observations"]), 0.0),
            torch.where(mask[..., None], self.action_scaler(batch[prefix + "actions"]), 0.0),
            mask,
        )

    def plan_loss(self, steps: ScaledSteps, condition: Tensor) -> Loss:
        """Return the weighted denoising loss over a plan's real steps, its first state being inpainted."""
        errors = self.diffusion.squared_errors(self.denoiser, steps.plans(), condition, self.is_first_state)
        return Loss.mean(errors * self.loss_weights, steps.mask[..., None] & ~self.is_first_state)

    def first_states(self, observations: Tensor) -> Fixed:
        """Pin raw observations [N, ...] as the start of each of their candidates."""
        first = torch.nn.functional.pad(self.states(observations) * self.is_shown, (self.spec.action_size, 0))
        return Fixed(self.is_first_state, first.repeat_interleave(self.config.candidates, dim=0)[:, None])

    def best_plans(
        self, noise: Tensor, request: Request, rank: Callable[[Tensor], Tensor] | None
    ) -> tuple[Tensor, Tensor]:
        """Return the raw actions [N, H, A] and observations [N, H, ...] of the candidates that rank highest.

        `noise` is [sampling steps + 1, N, candidates, H, A + S].
        """
        count, candidates = noise.shape[1:3]
        plans = self.diffusion.sample(self.denoiser, noise.flatten(1, 2), request)
        chosen = torch.arange(count, device=self.device) * candidates
        if rank and candidates > 1:
            chosen = chosen + rank(plans).view(count, candidates).argmax(1)
        actions, states = plans[chosen].split([self.spec.action_size, self.spec.observation_size], dim=-1)
        states = states if self.spec.categories else states.unflatten(-1, self.spec.observation_shape)
        return self.action_scaler.restore(actions), self.observation_scaler.restore(states)

    def planning_actor(self, plan: Planner, seeds: Sequence[int]) -> Actor:
        """Return an actor with a receding horizon. `plan` gets noise as `best_plans` takes it."""
        noise_shape = self.diffusion.sampling_steps + 1, self.config.candidates, *self.plan_shape

        def planner(observations: Tensor, which: Tensor, noise: Tensor) -> tuple[Tensor, Tensor | None]:
            return plan(observations, which, noise.transpose(0, 1))

        replayed = graphed_for(self, planner, "Planning")
        return PlanningActor(self.device, replayed, seeds, noise_shape, self.config.replan_every)
