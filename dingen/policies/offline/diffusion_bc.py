"""Behaviour cloning with a diffusion model over chunks of actions (Chi et al., 2023)."""

from collections.abc import Callable
from typing import Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from dingen.config.base import ComponentConfig, config_error, part
from dingen.tasks.episodes.dataset import TrainingData
from dingen.data.windows import Batch, Sampler, Windows
from dingen.diffusion.diffusion import Denoise, Diffusion, DiffusionConfig, Request
from dingen.envs.spec import Spec
from dingen.models.denoisers.base import Denoiser
from dingen.policies.actor import Actor, Briefing, Portable
from dingen.policies.base import Policy
from dingen.policies.planning import PlanningActor
from dingen.policies.updates import LearnConfig, Loss
from dingen.registry import MODEL_REGISTRY, POLICY_REGISTRY
from dingen.utils.system.graphs import Graphed


class ActionDiffusionConfig(DiffusionConfig):
    """How chunks of actions are noised and sampled."""

    clip: float | None = Field(1.0, gt=0)
    """If set, each clean estimate is clipped to this size. The bounds of an action are 1."""


class DiffusionPolicy(Policy):
    """Acts by denoising a chunk of actions, given the present observation."""

    class Config(Policy.Config):
        """Settings of every diffusion policy."""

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
                raise config_error(
                    "replan_every",
                    f"is {self.replan_every}, but a chunk has {self.chunk_length} actions. Lower it.",
                )
            return self

    config: Config
    settings_of_weights = ("chunk_length", "diffusion.process", "model")

    def __init__(self, config: Config, spec: Spec) -> None:
        super().__init__(config, spec)
        self.diffusion = Diffusion(config.diffusion)
        self.actions_per_decision = config.replan_every or config.chunk_length
        chunk_shape = config.chunk_length, spec.action_size
        self.noise_shape: tuple[int, ...] = self.diffusion.sampling_steps + 1, *chunk_shape
        self.denoiser = MODEL_REGISTRY.build(config.model, chunk_shape, spec.observation_size)

    def denoisers(self) -> list[Denoise]:
        """List the network of each denoising step, the noisiest first."""
        return [self.denoiser] * self.diffusion.sampling_steps

    def executed(self, chunks: Tensor) -> Tensor:
        """Return the raw actions [N, E, A] to execute, of denoised chunks [N, H, A]."""
        return self.action_scaler.restore(chunks[:, : self.actions_per_decision])

    def generate(self, observations: Tensor, noise: Tensor) -> Tensor:
        """Return raw actions [N, E, A] for raw observations and standard normal noise [N, *noise_shape]."""
        request = Request(self.states(observations))
        return self.executed(self.diffusion.sample(self.denoisers(), noise.transpose(0, 1), request))

    def actor(self, briefing: Briefing) -> Actor:
        """Execute a chunk, then generate the next."""
        return self.chunk_actor(self.generate, briefing)

    def chunk_actor(self, generate: Callable[[Tensor, Tensor], Tensor], briefing: Briefing) -> Actor:
        """Return an actor that executes the chunks of a function like `generate`."""
        generate = Graphed(generate, "Denoising") if self.uses_cuda_graphs else generate
        return PlanningActor(
            self.device,
            lambda observations, _, noise: (generate(observations, noise), None),
            briefing.seeds,
            self.noise_shape,
            self.actions_per_decision,
        )

    def portable(self) -> Portable:
        """Return the actions of one chunk. The noise is an input."""
        shapes = {"observations": self.spec.observation_shape, "noise": self.noise_shape}
        return Portable(self.generate, {name: torch.zeros(2, *shape) for name, shape in shapes.items()})


class AveragedLearnConfig(LearnConfig):
    """How the learner optimises a policy whose averaged weights act."""

    ema_decay: float | None = Field(0.995, gt=0, lt=1)
    """A moving average of the weights with this decay is what is evaluated and saved for acting."""
    ema_warmup_iter: int = Field(500, ge=0)
    """Iterations in which that average is a plain copy, so that it keeps nothing of the random start."""


@POLICY_REGISTRY.register("diffusion_bc")
class DiffusionBC(DiffusionPolicy):
    """Behaviour cloning with a diffusion model over chunks of actions. `dppo` starts from it."""

    class Config(DiffusionPolicy.Config):
        """Settings of `diffusion_bc`."""

        learn: AveragedLearnConfig = Field(default_factory=AveragedLearnConfig)
        """How it is optimised."""

    config: Config

    def sampler(self, data: TrainingData) -> Sampler:
        """Draw an observation with the chunk that follows it, which never crosses an episode's end."""
        windows = Windows(data.episodes, self.config.chunk_length, self.device, starts="whole", pad="right")

        def draw(size: int) -> Batch:
            window = windows.draw(windows.even_tasks(size))
            return {"observations": window["observations"][:, 0]} | {
                key: window[key] for key in ("actions", "mask")
            }

        return draw

    def loss(self, batch: Batch) -> Loss:
        """Return the denoising error of the real actions. Only an episode shorter than a chunk has others."""
        chunks, states = self.action_scaler(batch["actions"]), self.states(batch["observations"])
        return Loss.mean(self.diffusion.squared_errors(self.denoiser, chunks, states).mean(-1), batch["mask"])
