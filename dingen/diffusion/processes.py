"""How data is noised: x_t = signal(t) * clean + noise(t) * epsilon, with t from 0 (clean) to 1."""

import math
from typing import ClassVar, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from dingen.config.base import Component
from dingen.registry import PROCESS_REGISTRY

_LARGEST_BETA = 0.999


class Level(NamedTuple):
    """A time and its two weights. All three broadcast against the data."""

    time: Tensor
    signal: Tensor
    noise: Tensor


class Process(nn.Module, Component):
    """A way of noising data, and what the network is asked to predict."""

    kind = "process"

    class Config(Component.Config):
        """Settings of every process."""

        prediction: Literal["noise", "sample", "velocity"] = "sample"
        """What the network gives: the noise, the clean sample, or the velocity."""
        shift: float = Field(1.0, gt=0)
        """Multiplies the ratio of noise to signal at every time. Above 1, training and sampling both spend
        more of their steps at high noise."""

    default_sampler: ClassVar[str]
    most_steps: int | None = None
    """How many different times it has, if they are finitely many."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config

    def draw_times(self, count: int, device: torch.device) -> Tensor:
        """Return times [count] to train at."""
        raise self.not_written("draw_times")

    def grid(self, steps: int) -> Tensor:
        """Return the `steps` + 1 times that a sampler visits, from 1 down to 0."""
        raise self.not_written("grid")

    def level(self, time: Tensor) -> Level:
        """Return the weights at `time`."""
        raise self.not_written("level")

    def velocity_weights(self, level: Level) -> tuple[Tensor | float, Tensor | float]:
        """Return (p, q) such that the velocity is p * clean + q * epsilon."""
        raise self.not_written("velocity_weights")

    def target(self, clean: Tensor, epsilon: Tensor, level: Level) -> Tensor:
        """Return what the network should predict."""
        if self.config.prediction != "velocity":
            return clean if self.config.prediction == "sample" else epsilon
        of_clean, of_epsilon = self.velocity_weights(level)
        return of_clean * clean + of_epsilon * epsilon

    def clean_from(self, prediction: Tensor, noised: Tensor, level: Level) -> Tensor:
        """Return the clean sample that a prediction implies."""
        if self.config.prediction == "sample":
            return prediction
        p, q = self.velocity_weights(level) if self.config.prediction == "velocity" else (0.0, 1.0)
        return (q * noised - level.noise * prediction) / (level.signal * q - level.noise * p)


@PROCESS_REGISTRY.register("gaussian")
class GaussianDiffusion(Process):
    """Gaussian diffusion (Ho et al., 2020) over N steps. Step k is at time k / N."""

    class Config(Process.Config):
        """Settings of `gaussian`."""

        steps: int = Field(20, ge=1)
        """Noise levels in training (N)."""
        schedule: Literal["cosine", "linear"] = "cosine"
        """The noise schedule. Linear betas run from 1e-4 to 0.02 at 1000 steps, and scale with 1000 / N."""

    config: Config
    default_sampler = "ddpm"
    weights: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.most_steps = steps = config.steps
        if config.schedule == "cosine":
            curve = ((torch.arange(steps + 1).double() / steps + 0.008) / 1.008 * math.pi / 2).cos().square()
            betas = 1 - curve[1:] / curve[:-1]
        else:
            betas = torch.linspace(0.02, 1e-4, steps, dtype=torch.float64).flip(0) * 1000 / steps
        alpha_bar = nn.functional.pad((1 - betas.clamp(max=_LARGEST_BETA)).cumprod(0), (1, 0), value=1.0)
        alpha_bar = alpha_bar / (alpha_bar + config.shift**2 * (1 - alpha_bar))
        weights = torch.stack([alpha_bar, 1 - alpha_bar]).sqrt().float()
        self.register_buffer("weights", weights, persistent=False)

    def draw_times(self, count: int, device: torch.device) -> Tensor:
        """Draw steps uniformly from 1 to N."""
        return torch.randint(1, self.config.steps + 1, (count,), device=device) / self.config.steps

    def grid(self, steps: int) -> Tensor:
        """Space the visits evenly over the training steps."""
        return torch.linspace(self.config.steps, 0, steps + 1).round() / self.config.steps

    def level(self, time: Tensor) -> Level:
        """Return the square roots of ᾱ and of 1 - ᾱ."""
        signal, noise = self.weights[:, (time * self.config.steps).round().long()]
        return Level(time, signal, noise)

    def velocity_weights(self, level: Level) -> tuple[Tensor, Tensor]:
        """The velocity of Salimans and Ho (2022)."""
        return -level.noise, level.signal


@PROCESS_REGISTRY.register("flow")
class FlowMatching(Process):
    """Flow matching along straight lines: x_t = (1 - t) * clean + t * epsilon."""

    class Config(Process.Config):
        """Settings of `flow`."""

        prediction: Literal["sample", "velocity"] = "velocity"
        """What the network gives. The noise is not offered, since at t = 1 it says nothing of the sample."""
        times: Literal["uniform", "logit_normal"] = "uniform"
        """How training times are drawn."""

    config: Config
    default_sampler = "euler"

    def draw_times(self, count: int, device: torch.device) -> Tensor:
        """Draw times and shift them."""
        if self.config.times == "uniform":
            return self._shifted(torch.rand(count, device=device))
        return self._shifted(torch.randn(count, device=device).sigmoid())

    def grid(self, steps: int) -> Tensor:
        """Return even steps, shifted."""
        return self._shifted(torch.linspace(1, 0, steps + 1))

    def level(self, time: Tensor) -> Level:
        """Return 1 - t and t."""
        return Level(time, 1 - time, time)

    def velocity_weights(self, level: Level) -> tuple[float, float]:
        """The velocity is dx/dt, which is epsilon - clean."""
        return -1.0, 1.0

    def _shifted(self, time: Tensor) -> Tensor:
        # In this form 0 and 1 map to themselves exactly.
        return self.config.shift * time / (self.config.shift * time + (1 - time))
