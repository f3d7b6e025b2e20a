"""Diffuser (Janner et al., 2022): plans by diffusion, steered and ranked by a learned value."""

import math

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from dingen.config.base import ComponentConfig, part
from dingen.data.returns import logged_returns
from dingen.data.store import EpisodeStore
from dingen.data.training import TrainingData
from dingen.data.windows import Batch, Sampler
from dingen.diffusion.diffusion import Request
from dingen.diffusion.guidance import Guide
from dingen.envs.spec import Spec
from dingen.models.base import VectorModel
from dingen.models.scalers import Standardizer
from dingen.policies.actor import Actor, Briefing
from dingen.policies.offline.logged import CountsEpochs
from dingen.policies.planner import DiffusionPlanner, GuideSteps
from dingen.policies.updates import Loss, Update
from dingen.registry import MODEL_REGISTRY, POLICY_REGISTRY


class ValueGuideConfig(GuideSteps):
    """The guide, which raises a plan's value in each denoising step."""

    weight: float = Field(0.1, ge=0)
    """Guidance scale α of the value, in standard deviations. With 0 it only ranks the candidates."""
    standardised: bool = True
    """False makes `weight` multiply the value in the rewards' own units, as in the paper."""


@POLICY_REGISTRY.register("diffuser")
class Diffuser(DiffusionPlanner, CountsEpochs):
    """Diffuser: generates plans like the data's, and steers them toward a high return."""

    class Config(DiffusionPlanner.Config, CountsEpochs.Config):
        """Settings of `diffuser`."""

        value_model: ComponentConfig = part(MODEL_REGISTRY, "mlp", VectorModel)
        """The network that values a plan."""
        guide: ValueGuideConfig = Field(default_factory=ValueGuideConfig)
        """The value guide."""
        discount: float = Field(0.99, ge=0, lt=1)
        """Discount γ of the return that the value learns. Higher looks further past the plan."""
        termination_value: float = 0.0
        """What follows a true terminal. A negative value makes a fall cost more than the rewards it loses."""
        value_noise: float = Field(0.1, ge=0)
        """The standard deviation of the noise on the value's training plans. Higher smooths its gradient."""

    config: Config

    def __init__(self, config: Config, spec: Spec) -> None:
        super().__init__(config, spec)
        self.denoiser = MODEL_REGISTRY.build(config.model, self.plan_shape, 1)
        self.value_network = MODEL_REGISTRY.build(config.value_model, math.prod(self.plan_shape), 1)
        self.value_scaler = Standardizer(())

    def returns(self, store: EpisodeStore) -> np.ndarray:
        """Return each step's discounted return [N]. A truncated episode goes on at its mean reward."""
        return logged_returns(store, self.config.discount, self.config.termination_value)

    def fit_statistics(self, data: TrainingData) -> None:
        """Set the statistics of returns."""
        self.value_scaler.fit(self.returns(data.episodes))

    def sampler(self, data: TrainingData) -> Sampler:
        """Draw a plan's steps, with their discounted returns."""
        plans = self.plan_windows(data.episodes, self.returns(data.episodes))
        return lambda size: plans.draw(plans.even_tasks(size))

    def updates(self) -> list[Update]:
        """Train the denoiser and the value side by side."""
        return [
            Update("denoiser", self.denoiser_loss, list(self.denoiser.parameters())),
            Update("value", self.value_loss, list(self.value_network.parameters())),
        ]

    def denoiser_loss(self, batch: Batch) -> Loss:
        """Return the denoising error. There is no condition but the first state."""
        return self.plan_loss(self.scaled(batch), torch.zeros_like(batch["rewards"][:, :1]))

    def value_loss(self, batch: Batch) -> Loss:
        """Return the squared error of a plan's value J to the discounted return Σ γ^t r_t."""
        plans = self.scaled(batch).plans()
        values = self.value(plans + self.config.value_noise * torch.randn_like(plans))
        return Loss.mean((values - self.value_scaler(batch["returns_to_go"][:, 0])).square())

    def value(self, plans: Tensor) -> Tensor:
        """Return the standardised values [B] of scaled plans [B, H, A + S]."""
        return self.value_network(plans.flatten(1)).squeeze(1)

    def plan(self, observations: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return what `best_plans` does, starting from raw observations [N, ...]."""
        settings, fixed = self.config.guide, self.first_states(observations)
        weight = settings.weight if settings.standardised else settings.weight * self.value_scaler.std
        guide = Guide(lambda plans: weight * self.value(plans), settings.steps, settings.clip)
        no_condition = noise.new_zeros(len(fixed.values), 1)
        request = Request(no_condition, None, fixed, guide if settings.weight else None)
        return self.best_plans(noise, request, self.value)

    def actor(self, briefing: Briefing) -> Actor:
        """Plan with a receding horizon."""
        return self.planning_actor(lambda seen, _, noise: self.plan(seen, noise), briefing.seeds)
