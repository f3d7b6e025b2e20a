"""Behaviour cloning with a diffusion model over chunks of actions (Chi et al., 2023)."""

from pydantic import Field

from dingen.data.training import TrainingData
from dingen.data.windows import Batch, Sampler, Starts, Windows
from dingen.diffusion.diffusion import Diffusion
from dingen.envs.spec import Spec
from dingen.models.relative_actions import relative_actions
from dingen.policies.actor import Actor, Briefing, Portable
from dingen.policies.base import Policy
from dingen.policies.chunks import CHUNK_SETTINGS_OF_WEIGHTS, ChunkSampler, ChunkSettings, chunk_denoiser
from dingen.policies.updates import LearnConfig, Loss
from dingen.registry import POLICY_REGISTRY


class AveragedLearnConfig(LearnConfig):
    """How the learner optimises a policy whose averaged weights act."""

    ema_decay: float | None = Field(0.995, gt=0, lt=1)
    """An exponential moving average (EMA) of the weights with this decay is evaluated and acts."""
    ema_warmup_iter: int = Field(500, ge=0)
    """Iterations in which the EMA is a plain copy, so that it keeps nothing of the random start."""


@POLICY_REGISTRY.register("diffusion_bc")
class DiffusionBC(Policy):
    """Behaviour cloning with a diffusion model over chunks of actions. `dppo` starts from it."""

    class Config(ChunkSettings, Policy.Config):
        """Settings of `diffusion_bc`."""

        observation_steps: int = Field(1, ge=1)
        """How many of the latest observations it sees. Before an episode's start, the first is repeated.
        `dppo` starts only from a policy that sees one."""
        pad_chunks: bool = False
        """Whether it also learns from chunks that run past an episode's end, filled with the last action.
        Without them it never trains on an episode's last observations."""
        learn: AveragedLearnConfig = Field(default_factory=AveragedLearnConfig)
        """How it is optimised."""

    config: Config
    learns_from_rewards, sees_images = False, True
    settings_of_weights = (*CHUNK_SETTINGS_OF_WEIGHTS, "observation_steps")

    def __init__(self, config: Config, spec: Spec) -> None:
        super().__init__(config, spec)
        steps, self.relative = config.observation_steps, relative_actions(spec, config.relative_to)
        self.diffusion, self.denoiser = Diffusion(config.diffusion), chunk_denoiser(config, spec, steps)
        denoisers = [self.denoiser] * self.diffusion.sampling_steps
        self.chunks = ChunkSampler(self, config, self.diffusion, denoisers, self.relative, steps)

    def fit_statistics(self, data: TrainingData) -> None:
        """Find the range of relative actions."""
        if self.relative:
            self.relative.fit(data.episodes, self.config.chunk_length)

    def sampler(self, data: TrainingData) -> Sampler:
        """Draw the latest observations with the chunk that follows them, all of one episode."""
        config, steps = self.config, self.config.observation_steps
        starts: Starts = "any" if config.pad_chunks else "whole"
        windows = Windows(data.episodes, config.chunk_length, self.device, starts, pad="right", history=steps)

        def draw(size: int) -> Batch:
            window = windows.draw(windows.even_tasks(size))
            seen = window["history"] if steps > 1 else window["history"][:, 0]
            mask = window["mask"] | config.pad_chunks
            return {"observations": seen, "actions": window["actions"], "mask": mask}

        return draw

    def loss(self, batch: Batch) -> Loss:
        """Return the denoising error of the actions that `mask` marks."""
        seen = batch["observations"]
        chunks, states = self.chunks.scaled(batch["actions"], seen), self.chunks.condition(seen)
        return Loss.mean(self.diffusion.squared_errors(self.denoiser, chunks, states).mean(-1), batch["mask"])

    def actor(self, briefing: Briefing) -> Actor:
        """Execute a chunk, then generate the next."""
        return self.chunks.actor(briefing)

    def portable(self) -> Portable:
        """Return the actions of one chunk."""
        return self.chunks.portable()
