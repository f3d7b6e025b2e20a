"""Acting by denoising a chunk of actions, given the present observation."""

from collections.abc import Callable, Sequence
from typing import Self

from pydantic import Field, model_validator
from torch import Tensor

from dingen.config.base import ComponentConfig, Section, config_error, part
from dingen.diffusion.diffusion import Denoise, Diffusion, DiffusionConfig, Request
from dingen.envs.spec import Spec
from dingen.models.denoisers.base import Denoiser
from dingen.policies.actor import Actor, Briefing, Portable, example_inputs
from dingen.policies.base import Policy
from dingen.policies.planning import PlanningActor
from dingen.registry import MODEL_REGISTRY
from dingen.utils.system.graphs import graphed_for


class ActionDiffusionConfig(DiffusionConfig):
    """How chunks of actions are noised and sampled."""

    clip: float | None = Field(1.0, gt=0)
    """If set, each clean estimate is clipped to this size. The bounds of an action are 1."""


class ChunkSettings(Section):
    """The settings of every diffusion policy."""

    model: ComponentConfig = part(MODEL_REGISTRY, "residual_mlp", Denoiser)
    """The denoiser."""
    diffusion: ActionDiffusionConfig = Field(default_factory=ActionDiffusionConfig)
    """The generative process and its sampler."""
    chunk_length: int = Field(4, ge=1)
    """Actions that are generated together."""
    replan_every: int | None = Field(None, ge=1)
    """How many of them are executed before the next chunk is generated. By default, all."""

    @model_validator(mode="after")
    def _chunk_lasts(self) -> Self:
        if (self.replan_every or 0) > self.chunk_length:
            message = f"is {self.replan_every}, but a chunk has {self.chunk_length} actions. Lower it."
            raise config_error("replan_every", message)
        return self


CHUNK_SETTINGS_OF_WEIGHTS = "chunk_length", "diffusion.process", "model"


class ChunkSampler:
    """Generates chunks for a policy, with one of its `denoisers` for each step, the noisiest first."""

    def __init__(
        self, policy: Policy, settings: ChunkSettings, diffusion: Diffusion, denoisers: Sequence[Denoise]
    ) -> None:
        self._policy, self._diffusion, self.denoisers = policy, diffusion, denoisers
        self.executed_length = settings.replan_every or settings.chunk_length
        self.noise_shape = diffusion.sampling_steps + 1, settings.chunk_length, policy.spec.action_size

    def executed(self, chunks: Tensor) -> Tensor:
        """Return the raw actions [N, E, A] to execute, of denoised chunks [N, H, A]."""
        return self._policy.action_scaler.restore(chunks[:, : self.executed_length])

    def generate(self, observations: Tensor, noise: Tensor) -> Tensor:
        """Return raw actions [N, E, A] for raw observations and standard normal noise [N, *noise_shape]."""
        request = Request(self._policy.states(observations))
        return self.executed(self._diffusion.sample(self.denoisers, noise.transpose(0, 1), request))

    def actor(self, briefing: Briefing, generate: Callable[[Tensor, Tensor], Tensor] | None = None) -> Actor:
        """Return an actor that executes a chunk, then asks `generate` for the next."""
        generate = graphed_for(self._policy, generate or self.generate, "Denoising")
        return PlanningActor(
            self._policy.device,
            lambda observations, _, noise: (generate(observations, noise), None),
            briefing.seeds,
            self.noise_shape,
            self.executed_length,
        )

    def portable(self) -> Portable:
        """Return the actions of one chunk. The noise is an input."""
        return Portable(self.generate, example_inputs(self._policy.spec, noise=self.noise_shape))


def chunk_denoiser(settings: ChunkSettings, spec: Spec) -> Denoiser:
    """Build the network that denoises a chunk."""
    shape = settings.chunk_length, spec.action_size
    return MODEL_REGISTRY.build(settings.model, shape, spec.observation_size)
