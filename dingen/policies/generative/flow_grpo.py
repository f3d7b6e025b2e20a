"""Flow-GRPO (Liu et al., 2025): denoising steps are actions, and images are compared in groups."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from dingen.data.windows import Batch
from dingen.diffusion.diffusion import Request, Transition
from dingen.errors import UserError
from dingen.models.critics import frozen_copy
from dingen.models.images.denoisers import ImageDenoiser
from dingen.models.images.embedders import Embedded
from dingen.policies.generative.group_policy import (
    Generated,
    GroupLearnConfig,
    GroupSettings,
    group_surrogate,
)
from dingen.policies.generative.image_policy import ImagePolicy
from dingen.policies.updates import Loss, Update
from dingen.prompts import ImageSpec, Prompt, Responses
from dingen.registry import ADVANTAGE_REGISTRY, POLICY_REGISTRY
from dingen.rl.group_advantages import GroupAdvantage


class FlowLearnConfig(GroupLearnConfig):
    """How the learner optimises a generator on groups. A sample is a prompt with all its images."""

    learning_rate: float = Field(1e-4, gt=0)
    """The learning rate at the end of the warm-up."""


@POLICY_REGISTRY.register("flow_grpo")
class FlowGRPO(ImagePolicy):
    """Steers a trained image generator, flow or Gaussian, toward rewards. `advantage` makes it MAPO."""

    class Config(GroupSettings, ImagePolicy.Config):
        """Settings of `flow_grpo`."""

        rollout_steps: int = Field(10, ge=2)
        """Denoising steps of the images that it learns from. Evaluation has diffusion.sampling_steps."""
        noise_level: float = Field(0.7, gt=0)
        """How much a flow's rollouts explore: Euler-Maruyama's a. A Gaussian model's take its own sampler,
        with an eta of 1 in place of 0."""
        step_fraction: float = Field(0.6, gt=0, le=1)
        """The share of a rollout's steps that are trained on. They are drawn afresh for each group."""
        share_start: bool = True
        """Whether a group starts from one noise, so that its images differ only by the steps taken."""
        clip: float = Field(1e-2, gt=0)
        """Clip range ε of a step's probability ratio. Log-probabilities are averaged over a latent's
        numbers, so a large latent needs less, such as 1e-4."""
        advantage_clip: float = Field(5.0, gt=0)
        """The largest size of an advantage."""
        kl_weight: float = Field(0.01, ge=0)
        """KL coefficient β, on each step's divergence from the pre-trained model. Higher stays nearer it."""
        learn: FlowLearnConfig = Field(default_factory=FlowLearnConfig)
        """How it is optimised."""

    config: Config
    sources = ("groups",)
    starts_from = ("image_generator",)
    needs_pretraining = True
    settings_of_weights = (
        "model",
        "embedder",
        "autoencoder",
        "shift_base",
        "diffusion.process",
        "diffusion.condition_dropout",
    )

    def __init__(self, config: Config, spec: ImageSpec) -> None:
        super().__init__(config, spec)
        self.advantage: GroupAdvantage = ADVANTAGE_REGISTRY.build(config.advantage)
        self.autoencoder.requires_grad_(False)
        self.reference = frozen_copy(self.denoiser)
        sampler = self.diffusion.sampler.stochastic().model_dump()
        sampler |= {"noise_level": config.noise_level} if "noise_level" in sampler else {}
        steps = min(config.rollout_steps, self.diffusion.process.most_steps or config.rollout_steps)
        self.exploration = self.diffusion_with(sampler=sampler, sampling_steps=steps)
        # A step that adds no noise, as a Gaussian model's last, has no density.
        self._noisy_steps = self.exploration.noisy_steps()
        if not self._noisy_steps:
            raise UserError(
                "No denoising step adds noise, so nothing explores. Raise policy.diffusion.temperature."
            )

    def inherit(self, pretrained: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Start the denoiser and its reference from the pre-trained one."""
        kept = {name: value for name, value in pretrained.items() if not name.startswith("decoder_losses.")}
        copied = (name for name in kept if name.startswith("denoiser."))
        return kept | {name.replace("denoiser", "reference", 1): kept[name] for name in copied}

    def updates(self) -> list[Update]:
        """Train the denoiser alone."""
        return [Update("policy", self.loss, list(self.denoiser.parameters()))]

    @torch.no_grad()
    def generate(
        self, prompts: Sequence[Prompt], seeds: Sequence[int], count: int, greedy: int = 0
    ) -> Generated:
        """Roll out, and keep some `steps` [P, K] with the latents `before` and `after` [P, G, K, ...]."""
        noise = self.noise(seeds, count, self.exploration.sampling_steps + 1)
        if self.config.share_start:
            noise[:, :, 0] = noise[:, :1, 0].clone()
        noise[:, :greedy, 1:] = 0.0
        embedded = self.embed([prompt.text for prompt in prompts])
        groups = torch.arange(len(prompts), device=self.device)
        denoise, request = self.conditioned(self.denoiser, embedded), Request(groups.repeat_interleave(count))
        chain = list(self.exploration.chain(denoise, noise.flatten(0, 1).transpose(0, 1), request))
        size = max(round(self.config.step_fraction * len(self._noisy_steps)), 1)
        chosen = [
            np.random.default_rng(seed).choice(self._noisy_steps, size, replace=False) for seed in seeds
        ]
        steps = torch.from_numpy(np.stack(chosen)).to(self.device)

        def of_chosen(each_step: list[Tensor]) -> Tensor:
            table = torch.stack(each_step, dim=1).unflatten(0, (-1, count))
            return table[groups[:, None], :, steps].transpose(1, 2).contiguous()

        kept = {
            "steps": steps,
            "before": of_chosen([step.before for step in chain]),
            "after": of_chosen([step.after for step in chain]),
            "log_probs": of_chosen([_mean(step.transition.log_prob(step.after)) for step in chain]),
        }
        each_prompt = [prompt for prompt in prompts for _ in range(count)]
        responses = Responses(each_prompt, list(self.images_of(chain[-1].after)), group_size=count)
        return Generated(responses, kept | embedded._asdict())

    def _transition(self, batch: Batch, network: ImageDenoiser) -> Transition:
        """Return the Gaussians of all kept steps, as [B * G * K, ...]."""
        shape = batch["before"].shape[:3]
        groups = torch.arange(shape[0], device=self.device)[:, None, None].expand(shape).flatten()
        denoise = self.conditioned(network, Embedded(batch["tokens"], batch["mask"], batch["pooled"]))
        steps = batch["steps"][:, None].expand(shape).flatten()
        return self.exploration.transition(denoise, batch["before"].flatten(0, 2), steps, Request(groups))

    def log_probs(self, batch: Batch, transition: Transition | None = None) -> Tensor:
        """Score the kept steps [B, G, K]."""
        transition = transition or self._transition(batch, self.denoiser)
        return _mean(transition.log_prob(batch["after"].flatten(0, 2))).view(batch["after"].shape[:3])

    def loss(self, batch: Batch) -> Loss:
        """Return -min(r A, clip(r, 1 ± ε) A) + β KL on each kept step, with its image's advantage A."""
        config, transition = self.config, self._transition(batch, self.denoiser)
        advantages = batch["advantages"].clamp(-config.advantage_clip, config.advantage_clip)
        surrogate = group_surrogate(batch, self.log_probs(batch, transition), advantages, config.clip)
        terms, metrics = surrogate.terms, surrogate.means()
        if config.kl_weight:
            with torch.no_grad():
                reference = self._transition(batch, self.reference)
            # Two Gaussians with one σ have a KL of (μ - μ_ref)² / 2σ².
            kl = _mean(((transition.mean - reference.mean) / transition.std).square() / 2).view_as(terms)
            terms, metrics["reference_kl"] = terms + config.kl_weight * kl, kl.mean()
        return Loss.mean(terms, batch["counted"][:, None, None].expand_as(terms), **metrics)


def _mean(values: Tensor) -> Tensor:
    return values.flatten(1).mean(1)
