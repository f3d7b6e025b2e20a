"""Training and sampling, for any process, sampler and denoiser."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from dingen.config.base import ComponentConfig, Section, config_error, part
from dingen.diffusion.guidance import Fixed, Guide, pinned
from dingen.diffusion.processes import Level, Process
from dingen.diffusion.samplers import DiffusionSampler, StepWeights
from dingen.registry import PROCESS_REGISTRY, SAMPLER_REGISTRY
from dingen.utils.densities import gaussian_log_density

# (noised [B, ...], times [B], condition [B, ...], whether to use it [B]) -> prediction [B, ...]
Denoise: TypeAlias = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_DEFAULT_FLOW_STEPS = 10


class DiffusionConfig(Section):
    """A generative process, and how it is sampled."""

    process: ComponentConfig = part(PROCESS_REGISTRY, "gaussian")
    """How data is noised."""
    sampler: ComponentConfig | None = part(SAMPLER_REGISTRY, None, optional=True)
    """The rule for a denoising step (`dingen -q sampler`). By default ddpm for gaussian, euler for flow."""
    sampling_steps: int | None = Field(None, ge=1)
    """Denoising steps for one sample. By default every step of a gaussian process, or 10 of a flow."""
    temperature: float = Field(1.0, ge=0)
    """Multiplies the starting noise and the standard deviation of every step."""
    condition_dropout: float = Field(0.0, ge=0, lt=1)
    """The chance that a training sample loses its condition, which teaches the unconditional model."""
    guidance_weight: float = Field(1.0, ge=0)
    """Classifier-free guidance scale: 1 is the conditional model, 0 the unconditional, more exaggerates."""
    clip: float | None = Field(None, gt=0)
    """If set, each clean estimate is clipped to this size."""

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        process: Process = PROCESS_REGISTRY.build(self.process)
        if self.sampler and not isinstance(process, SAMPLER_REGISTRY.get(self.sampler.type).fits):
            fitting = [
                n for n in SAMPLER_REGISTRY.names() if isinstance(process, SAMPLER_REGISTRY.get(n).fits)
            ]
            raise config_error(
                "sampler.type",
                f"'{self.sampler.type}' does not fit the process '{self.process.type}'. "
                f"Use {' or '.join(fitting)}.",
            )
        if process.most_steps and (self.sampling_steps or 0) > process.most_steps:
            raise config_error(
                "sampling_steps",
                f"is {self.sampling_steps}, but the process has {process.most_steps}. Lower it.",
            )
        if self.guidance_weight != 1 and not self.condition_dropout:
            raise config_error(
                "guidance_weight",
                "needs an unconditional model. Set condition_dropout above 0, or leave it at 1.",
            )
        return self


@dataclass(frozen=True)
class Request:
    """What to generate, for each of B samples."""

    condition: Tensor
    """[B, ...]"""
    conditioned: Tensor | None = None
    """[B], false where the condition is to be ignored. By default it counts everywhere."""
    fixed: Fixed | None = None
    guide: Guide | None = None
    bounds: Tensor | None = None
    """The largest size of each entry, where that is not 1. It multiplies `clip`."""


class Transition(NamedTuple):
    """The Gaussian that one denoising step draws from."""

    mean: Tensor
    std: Tensor
    """It broadcasts against the mean, and is 0 on fixed entries and on a deterministic step."""

    def floored(self, least_std: float) -> "Transition":
        """Return it with at least this standard deviation, and the same mean."""
        return Transition(self.mean, self.std.clamp(min=least_std))

    def log_prob(self, following: Tensor) -> Tensor:
        """Return the log-density of each entry. One that was not drawn, its std being 0, counts as 0."""
        drawn = self.std > 0
        std = torch.where(drawn, self.std, 1.0)
        log_density = gaussian_log_density((following.detach() - self.mean) / std, std.log())
        return torch.where(drawn, log_density, 0.0)


class Step(NamedTuple):
    """One denoising step that was taken."""

    before: Tensor
    transition: Transition
    after: Tensor


class Diffusion(nn.Module):
    """A process with its sampler. It has no weights: the denoiser is passed in."""

    times: Tensor

    def __init__(self, config: DiffusionConfig) -> None:
        super().__init__()
        self.config = config
        self.process: Process = PROCESS_REGISTRY.build(config.process)
        default = SAMPLER_REGISTRY.get(self.process.default_sampler).Config(type=self.process.default_sampler)
        self.sampler: DiffusionSampler = SAMPLER_REGISTRY.build(config.sampler or default)
        self.sampling_steps = config.sampling_steps or self.process.most_steps or _DEFAULT_FLOW_STEPS
        self.register_buffer("times", self.process.grid(self.sampling_steps), persistent=False)

    def stochastic(self) -> "Diffusion":
        """Return the same process with the form of its sampler that adds noise, as policy gradients need."""
        return Diffusion(self.config.model_copy(update={"sampler": self.sampler.stochastic()}))

    def noisy_steps(self) -> list[int]:
        """Return the numbers of the steps that add noise."""
        return self._schedule(self.times[:-1], self.times[1:])[1].std.nonzero()[:, 0].tolist()

    def squared_errors(
        self, denoise: Denoise, clean: Tensor, condition: Tensor, given: Tensor | None = None
    ) -> Tensor:
        """Return the denoising loss of each entry of `clean` [B, ...], at a random time for each sample.

        With the noise as the target, it is DDPM's L_simple (Ho et al., 2020, eq. 14).
        Entries that the mask `given` marks reach the denoiser clean, and have no loss.
        """
        times, epsilon = self.process.draw_times(len(clean), clean.device), torch.randn_like(clean)
        level = self.process.level(_per_sample(times, clean))
        fixed = None if given is None else Fixed(given, clean)
        noised = pinned(level.signal * clean + level.noise * epsilon, fixed)
        conditioned = torch.rand_like(times) >= self.config.condition_dropout
        errors = denoise(noised, times, condition, conditioned) - self.process.target(clean, epsilon, level)
        return (errors if given is None else errors.masked_fill(given, 0.0)).square()

    def sample(self, denoise: Denoise | Sequence[Denoise], noise: Tensor, request: Request) -> Tensor:
        """Return samples [B, ...]. `noise` [sampling_steps + 1, B, ...] is all the randomness used.

        `denoise` may list a network for each step.
        """
        for step in self.chain(denoise, noise, request):
            last = step.after
        return last

    def chain(
        self, denoise: Denoise | Sequence[Denoise], noise: Tensor, request: Request, least_std: float = 0.0
    ) -> Iterator[Step]:
        """Yield each step of `sample`, the noisiest first.

        Each is drawn with a standard deviation of `least_std` or more, which its `transition` does not show.
        """
        denoisers = [denoise] * self.sampling_steps if callable(denoise) else denoise
        level, weights = self._schedule(self.times[:-1], self.times[1:])
        current = pinned(self.config.temperature * noise[0], request.fixed)
        each = zip(denoisers, zip(*level, strict=True), zip(*weights, strict=True), noise[1:], strict=True)
        for network, step_level, step_weights, fresh in each:
            now = Level(*step_level)
            transition = self._transition(network, current, now, StepWeights(*step_weights), request)
            if least_std:
                after = pinned(torch.addcmul(*transition.floored(least_std), fresh), request.fixed)
            else:
                after = torch.addcmul(*transition, fresh)
            yield Step(current, transition, after)
            current = after

    def transition(self, denoise: Denoise, noised: Tensor, index: Tensor, request: Request) -> Transition:
        """Return what `chain` draws from at step number `index` [B], to score a stored step again."""
        now, then = (_per_sample(self.times[place], noised) for place in (index, index + 1))
        return self._transition(denoise, noised, *self._schedule(now, then), request)

    def _schedule(self, now: Tensor, then: Tensor) -> tuple[Level, StepWeights]:
        level = self.process.level(now)
        weights = self.sampler.weights(level, self.process.level(then))
        return level, weights._replace(std=weights.std * self.config.temperature)

    def _transition(
        self, denoise: Denoise, noised: Tensor, level: Level, weights: StepWeights, request: Request
    ) -> Transition:
        prediction = self._predict(denoise, noised, level.time.reshape(-1).expand(noised.shape[0]), request)
        clean = self.process.clean_from(prediction, noised, level)
        if request.guide:
            clean = request.guide.steer(pinned(clean, request.fixed), level, request.fixed)
        if self.config.clip:
            limit: Any = self.config.clip if request.bounds is None else self.config.clip * request.bounds
            clean = clean.clamp(-limit, limit)
        mean = pinned(torch.addcmul(weights.of_noised * noised, weights.of_clean, clean), request.fixed)
        return Transition(mean, weights.std if request.fixed is None else weights.std * ~request.fixed.mask)

    def _predict(self, denoise: Denoise, noised: Tensor, times: Tensor, request: Request) -> Tensor:
        conditioned = (
            torch.ones_like(times, dtype=torch.bool) if request.conditioned is None else request.conditioned
        )
        if self.config.guidance_weight == 1:
            return denoise(noised, times, request.condition, conditioned)
        doubled = (torch.cat([rows, rows]) for rows in (noised, times, request.condition))
        both = denoise(*doubled, torch.cat([conditioned, torch.zeros_like(conditioned)]))  # type: ignore[call-arg]
        with_condition, without = both.chunk(2)
        return without.lerp(with_condition, self.config.guidance_weight)


def _per_sample(values: Tensor, data: Tensor) -> Tensor:
    return values.view(-1, *[1] * (data.dim() - 1))
