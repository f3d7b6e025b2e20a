"""Diffusion Policy Policy Optimisation (Ren et al., 2024).

Each decision holds a chain of Gaussian denoising steps. The last F are fine-tuned, and the chain
index j counts them from 0, the noisiest, to F - 1, which gives the actions.
"""

import copy
from collections.abc import Mapping
from typing import Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from dingen.config.base import config_error
from dingen.data.windows import Batch
from dingen.diffusion.diffusion import Diffusion, Transition
from dingen.envs.spec import Spec
from dingen.models.relative_actions import relative_actions
from dingen.policies.actor import Actor, Briefing, Portable
from dingen.policies.chunks import CHUNK_SETTINGS_OF_WEIGHTS, ChunkSampler, ChunkSettings, chunk_denoiser
from dingen.policies.on_policy import ActorCritic, Choice
from dingen.policies.updates import Loss
from dingen.registry import POLICY_REGISTRY

_LARGEST_NOISE = 3.0
_LOG_DENSITY_RANGE = -5.0, 2.0


def clip_ranges(steps: int, first: float, last: float, growth: float) -> Tensor:
    """Return the clip range of each chain index, which grows exponentially. A single step gets `last`."""
    places = torch.linspace(1, 0, steps, dtype=torch.float64).flip(0)
    shares = (growth * places).expm1()
    return (first + (last - first) * shares / shares[-1]).float()


@POLICY_REGISTRY.register("dppo")
class DPPO(ActorCritic):
    """Fine-tunes the last denoising steps of a `diffusion_bc` policy by policy gradient."""

    class Config(ChunkSettings, ActorCritic.Config):
        """Settings of `dppo`."""

        tuned_steps: int = Field(5, ge=1)
        """How many of the last denoising steps are fine-tuned. The earlier keep the pre-trained network."""
        loss_form: Literal["chain_sum", "pairs"] = "chain_sum"
        """chain_sum draws decisions and sums over all their tuned steps. pairs draws pairs of a decision and
        a step, and learn.batch_size then counts pairs."""
        sampling_std_floor: float = Field(0.1, gt=0)
        """The least standard deviation of a denoising step in a rollout. Higher explores more. Evaluation
        has no floor."""
        log_prob_std_floor: float = Field(0.1, gt=0)
        """The least standard deviation with which a step's log-probability is computed."""
        denoising_discount: float = Field(0.99, gt=0, le=1)
        """Denoising discount γ_denoise: each earlier step gets this share of the next one's advantage."""
        clip: float = Field(0.01, gt=0)
        """Clip range ε of the last step. It is small because the ratio is a mean over coordinates."""
        first_clip: float | None = Field(None, gt=0)
        """Clip range ε of the noisiest tuned step. By default, `clip`."""
        clip_growth: float = Field(3.0, gt=0, le=100)
        """The exponent with which the range grows between the two. Higher keeps it tight for longer."""

        @model_validator(mode="after")
        def _has_the_steps(self) -> Self:
            if self.tuned_steps > (steps := Diffusion(self.diffusion).sampling_steps):
                raise config_error(
                    "tuned_steps", f"is {self.tuned_steps}, but a chunk is denoised in {steps}. Lower it."
                )
            return self

    config: Config
    starts_from = ("diffusion_bc",)
    needs_pretraining = sees_images = True
    settings_of_weights = (*CHUNK_SETTINGS_OF_WEIGHTS, "image_encoder")
    step_discounts: Tensor
    step_clips: Tensor

    def __init__(self, config: Config, spec: Spec) -> None:
        super().__init__(config, spec)
        steps = config.tuned_steps
        self.diffusion, self.denoiser = Diffusion(config.diffusion), chunk_denoiser(config, spec)
        self.tuned_denoiser = copy.deepcopy(self.denoiser)
        self.denoiser.requires_grad_(False)
        # The frozen steps read any image encoder too, and no ratio would see them change.
        self.observation_scaler.requires_grad_(False)
        self.exploration = self.diffusion.stochastic()
        self.frozen_steps = self.diffusion.sampling_steps - steps
        denoisers = [self.denoiser] * self.frozen_steps + [self.tuned_denoiser] * steps
        self.relative = relative_actions(spec, config.relative_to)
        self.chunks = ChunkSampler(self, config, self.diffusion, denoisers, self.relative)
        self.noise_shape, self.actions_per_decision = self.chunks.noise_shape, self.chunks.executed_length
        self.samples_per_decision = steps if config.loss_form == "pairs" else 1
        clips = clip_ranges(steps, config.first_clip or config.clip, config.clip, config.clip_growth)
        discounts = config.denoising_discount ** torch.arange(steps - 1, -1, -1)
        self.register_buffer("step_clips", clips, persistent=False)
        self.register_buffer("step_discounts", discounts, persistent=False)

    def inherit(self, pretrained: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Start both denoisers from the pre-trained one."""
        copies = {f"tuned_{name}": pretrained[name] for name in pretrained if name.startswith("denoiser.")}
        return super().inherit({**pretrained, **copies})

    def explore(self, observations: Tensor, memory: Tensor, noise: Tensor) -> Choice:
        """Denoise with the floor, and keep the `latents` [N, F + 1, H, A] and their `log_probs` [N, F]."""
        noise = torch.cat([noise[:, :1], noise[:, 1:].clamp(-_LARGEST_NOISE, _LARGEST_NOISE)], dim=1)
        request, floor = self.chunks.request(self.states(observations)), self.config.sampling_std_floor
        chain = self.exploration.chain(self.chunks.denoisers, noise.transpose(0, 1), request, floor)
        tuned = list(chain)[self.frozen_steps :]
        latents = torch.stack([tuned[0].before, *(step.after for step in tuned)], dim=1)
        means = torch.stack([step.transition.mean for step in tuned], dim=1)
        stds = torch.stack([step.transition.std for step in tuned])[:, None, None]
        kept = {"latents": latents, "log_probs": self.step_log_probs(Transition(means, stds), latents[:, 1:])}
        actions = self.chunks.executed(latents[:, -1], observations)
        return Choice(actions, self.values(observations), kept, memory)

    def actor(self, briefing: Briefing) -> Actor:
        """Denoise as `diffusion_bc` does, or when exploring as in a rollout."""
        if not briefing.explore:
            return self.chunks.actor(briefing)
        return self.chunks.actor(
            briefing, lambda seen, noise: self.explore_once(seen, seen[:, :0], noise).actions
        )

    def portable(self) -> Portable:
        """Return the actions of one chunk."""
        return self.chunks.portable()

    def step_log_probs(self, transition: Transition, following: Tensor) -> Tensor:
        """Return the mean log-density [...] of the executed coordinates of `following` [..., H, A]."""
        densities = transition.floored(self.config.log_prob_std_floor).log_prob(following)
        return densities.clamp(*_LOG_DENSITY_RANGE)[..., : self.actions_per_decision, :].mean((-2, -1))

    def minibatch(self, rollout: Batch, samples: Tensor) -> Batch:
        """Give each row its chain indices `steps` [B, J], and the latents `before` and `after` each.

        J is F for chain_sum, and 1 for pairs.
        """
        tuned_steps = self.config.tuned_steps
        if self.config.loss_form == "pairs":
            decisions, steps = samples // tuned_steps, samples[:, None] % tuned_steps
        else:
            decisions, steps = samples, torch.arange(tuned_steps).to(samples).expand(len(samples), -1)
        by_step = [name for name in rollout if name.endswith("log_probs")]
        whole = {name: column for name, column in rollout.items() if name not in ("latents", *by_step)}
        return super().minibatch(whole, decisions) | {
            "steps": steps.contiguous(),
            "before": rollout["latents"][decisions[:, None], steps],
            "after": rollout["latents"][decisions[:, None], steps + 1],
            **{name: rollout[name][decisions[:, None], steps] for name in by_step},
        }

    def log_probs(self, batch: Batch) -> Tensor:
        """Score all kept steps [B, J] in one pass."""
        steps = batch["steps"]
        # Only the network sees flat rows, in which row b * J + j is step j of decision b.
        states = self.states(batch["observations"]).repeat_interleave(steps.shape[1], dim=0)
        before, indices = batch["before"].flatten(0, 1), self.frozen_steps + steps.flatten()
        transition = self.exploration.transition(
            self.tuned_denoiser, before, indices, self.chunks.request(states)
        )
        return self.step_log_probs(transition, batch["after"].flatten(0, 1)).view_as(steps)

    def actor_loss(self, batch: Batch) -> Loss:
        """Return PPO's -min(r A, clip(r, 1 ± ε_j) A) with A = γ_denoise^(F - 1 - j) A_t, summed over j."""
        steps = batch["steps"]
        advantages = self.step_discounts[steps] * batch["advantages"][:, None]
        surrogate = self.surrogate(batch, self.log_probs(batch), advantages, self.step_clips[steps])
        return Loss.mean(surrogate.terms.sum(1), None, **surrogate.means())
