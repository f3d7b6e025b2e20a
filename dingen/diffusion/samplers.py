"""Samplers. Each takes a Gaussian step whose mean is linear in the present and the clean sample."""

from typing import ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from dingen.config.base import Component
from dingen.diffusion.processes import FlowMatching, GaussianDiffusion, Level, Process
from dingen.registry import SAMPLER_REGISTRY


class StepWeights(NamedTuple):
    """The next sample is `of_noised` * x + `of_clean` * the clean estimate + `std` * fresh noise."""

    of_noised: Tensor
    of_clean: Tensor
    std: Tensor


class DiffusionSampler(Component):
    """A rule for stepping from one noise level to a lower one."""

    kind = "sampler"
    fits: ClassVar[type[Process]]
    """The kind of process that the rule is derived for."""

    def __init__(self, config: Component.Config) -> None:
        self.config = config

    def weights(self, now: Level, then: Level) -> StepWeights:
        """Return the step from `now` to `then`, elementwise."""
        raise self.not_written("weights")

    def stochastic(self) -> Component.Config:
        """Return the settings of this rule's form that adds noise. By default, its own."""
        return self.config


@SAMPLER_REGISTRY.register("ddpm")
class DDPM(DiffusionSampler):
    """Draws from the posterior of the earlier step given the clean estimate (Ho et al., 2020)."""

    fits = GaussianDiffusion

    def weights(self, now: Level, then: Level) -> StepWeights:
        """Return the mean and standard deviation of q(x_(t-1) | x_t, x_0) (eq. 7)."""
        sqrt_alpha, beta = _between(now, then)
        ratio = then.noise / now.noise
        return StepWeights(
            sqrt_alpha * ratio.square(), then.signal * beta / now.noise.square(), ratio * beta.sqrt()
        )


@SAMPLER_REGISTRY.register("ddim")
class DDIM(DiffusionSampler):
    """Keeps the predicted noise from step to step, and so needs fewer steps (Song et al., 2021)."""

    class Config(DiffusionSampler.Config):
        """Settings of `ddim`."""

        eta: float = Field(0.0, ge=0, le=1)
        """η, which scales a step's fresh noise: none at 0, and as much as DDPM at 1."""

    config: Config
    fits = GaussianDiffusion

    def weights(self, now: Level, then: Level) -> StepWeights:
        """Return signal' * clean + sqrt(noise'^2 - std^2) * epsilon, with epsilon written out (eq. 12)."""
        sqrt_alpha, beta = _between(now, then)
        ratio, eta = then.noise / now.noise, self.config.eta
        # noise'^2 - std^2, rearranged so that nothing cancels where the signal is tiny.
        spare = (1 - eta**2) * now.noise.square() + (eta * sqrt_alpha * then.noise).square()
        of_noised = ratio * spare.sqrt() / now.noise
        return StepWeights(of_noised, then.signal - of_noised * now.signal, eta * ratio * beta.sqrt())

    def stochastic(self) -> Component.Config:
        """Take an eta of 1 in place of 0."""
        return self.config.model_copy(update={"eta": self.config.eta or 1.0})


def _between(now: Level, then: Level) -> tuple[Tensor, Tensor]:
    """Return sqrt(alpha) and beta of the jump, which may span several training steps."""
    beta = (now.noise.square() - then.noise.square()) / then.signal.square()
    sqrt_alpha = now.signal / then.signal
    # Each form of beta loses its precision at one end of time.
    return sqrt_alpha, torch.where(now.noise < now.signal, beta, 1 - sqrt_alpha.square())


@SAMPLER_REGISTRY.register("euler")
class Euler(DiffusionSampler):
    """Follows the flow's velocity, with no noise."""

    fits = FlowMatching

    def weights(self, now: Level, then: Level) -> StepWeights:
        """Return x - h * v, where v = (x - clean) / t."""
        share = (now.time - then.time) / now.time
        return StepWeights(1 - share, share, torch.zeros_like(share))

    def stochastic(self) -> Component.Config:
        """Take Euler-Maruyama."""
        return EulerMaruyama.Config(type="euler_maruyama")


@SAMPLER_REGISTRY.register("euler_maruyama")
class EulerMaruyama(DiffusionSampler):
    """Follows the SDE that has the flow's marginals, so that each step has a density."""

    class Config(DiffusionSampler.Config):
        """Settings of `euler_maruyama`."""

        noise_level: float = Field(0.7, ge=0)
        """Noise level a in σ(t) = a √(t / (1 - t)). At 0 this is Euler."""

    config: Config
    fits = FlowMatching

    def weights(self, now: Level, then: Level) -> StepWeights:
        """Return x - h * (v + sigma^2 / (2t) * epsilon), with v and epsilon written out."""
        time, step = now.time, now.time - then.time
        # Sigma is infinite at t = 1, so there the next time stands in the denominator.
        variance = self.config.noise_level**2 * time / (1 - torch.where(time < 1, time, then.time))
        share, pull = step / time, step * variance / (2 * time.square())
        return StepWeights(1 - share - pull, share + pull * now.signal, (variance * step).sqrt())
