"""Acting by denoising a chunk of actions, given the latest observations."""

from collections.abc import Callable, Sequence
from typing import Self

from pydantic import Field, model_validator
from torch import Tensor

from dingen.config.base import ComponentConfig, Section, config_error, part
from dingen.diffusion.diffusion import Denoise, Diffusion, DiffusionConfig, Request
from dingen.envs.spec import Spec
from dingen.models.denoisers.base import Denoiser
from dingen.models.relative_actions import Origin, RelativeActions
from dingen.policies.actor import Actor, Briefing, HistoryActor, Portable, example_inputs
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
    relative_to: Origin | None = None
    """Where in the present observation a chunk's origin is, if its offsets from there are to be generated: a
    part's name, the first of consecutive columns, or a column for each entry (null if it is absolute)."""

    @model_validator(mode="after")
    def _chunk_lasts(self) -> Self:
        if (self.replan_every or 0) > self.chunk_length:
            message = f"is {self.replan_every}, but a chunk has {self.chunk_length} actions. Lower it."
            raise config_error("replan_every", message)
        return self


CHUNK_SETTINGS_OF_WEIGHTS = "chunk_length", "diffusion.process", "model", "relative_to"


class ChunkSampler:
    """Generates chunks for a policy, with one of its `denoisers` for each step, the noisiest first.

    Observations are raw, [N, ...]. With several `observation_steps` they are [N, steps, ...], oldest first.
    """

    def __init__(
        self,
        policy: Policy,
        settings: ChunkSettings,
        diffusion: Diffusion,
        denoisers: Sequence[Denoise],
        relative: RelativeActions | None,
        observation_steps: int = 1,
    ) -> None:
        self._relative, self._observation_steps = relative, observation_steps
        self._policy, self._diffusion, self.denoisers = policy, diffusion, denoisers
        self.executed_length = settings.replan_every or settings.chunk_length
        self.noise_shape = diffusion.sampling_steps + 1, settings.chunk_length, policy.spec.action_size

    def condition(self, observations: Tensor) -> Tensor:
        """Return what the denoiser sees, [N, steps * S]."""
        return self._policy.states(observations).flatten(1)

    def request(self, condition: Tensor) -> Request:
        """Ask for a chunk for each row of a `condition`."""
        return Request(condition, bounds=self._relative.gain if self._relative else None)

    def scaled(self, actions: Tensor, observations: Tensor) -> Tensor:
        """Return the clean chunks [N, H, A] that stand for these raw actions."""
        if self._relative:
            return self._relative(actions, self._present(observations)) * self._relative.gain
        return self._policy.action_scaler(actions)

    def executed(self, chunks: Tensor, observations: Tensor) -> Tensor:
        """Return the raw actions [N, E, A] to execute, of denoised chunks [N, H, A]."""
        if self._relative:
            units = chunks[:, : self.executed_length] / self._relative.gain
            return self._relative.restore(units, self._present(observations))
        return self._policy.action_scaler.restore(chunks[:, : self.executed_length])

    def generate(self, observations: Tensor, noise: Tensor) -> Tensor:
        """Return raw actions [N, E, A] for raw observations and standard normal noise [N, *noise_shape]."""
        request = self.request(self.condition(observations))
        chunks = self._diffusion.sample(self.denoisers, noise.transpose(0, 1), request)
        return self.executed(chunks, observations)

    def actor(self, briefing: Briefing, generate: Callable[[Tensor, Tensor], Tensor] | None = None) -> Actor:
        """Return an actor that executes a chunk, then asks `generate` for the next."""
        generate = graphed_for(self._policy, generate or self.generate, "Denoising")
        actor = PlanningActor(
            self._policy.device,
            lambda observations, _, noise: (generate(observations, noise), None),
            briefing.seeds,
            self.noise_shape,
            self.executed_length,
        )
        return HistoryActor(actor, self._observation_steps) if self._observation_steps > 1 else actor

    def portable(self) -> Portable:
        """Return the actions of one chunk. The noise is an input."""
        spec, steps = self._policy.spec, self._observation_steps
        seen = (steps, *spec.observation_shape) if steps > 1 else spec.observation_shape
        return Portable(self.generate, example_inputs(spec, observations=seen, noise=self.noise_shape))

    def _present(self, observations: Tensor) -> Tensor:
        return observations[:, -1] if self._observation_steps > 1 else observations


def chunk_denoiser(settings: ChunkSettings, spec: Spec, observation_steps: int = 1) -> Denoiser:
    """Build the network that denoises a chunk."""
    shape = settings.chunk_length, spec.action_size
    return MODEL_REGISTRY.build(settings.model, shape, observation_steps * spec.observation_size)
