"""Behaviour cloning with a diffusion model over chunks of actions (Chi et al., 2023)."""

from pydantic import Field

from dingen.data.training import TrainingData
from dingen.data.windows import Batch, Sampler, Windows
from dingen.diffusion.diffusion import Diffusion
from dingen.envs.spec import Spec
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

        learn: AveragedLearnConfig = Field(default_factory=AveragedLearnConfig)
        """How it is optimised."""

    config: Config
    learns_from_rewards = False
    settings_of_weights = CHUNK_SETTINGS_OF_WEIGHTS

    def __init__(self, config: Config, spec: Spec) -> None:
        super().__init__(config, spec)
        self.diffusion, self.denoiser = Diffusion(config.diffusion), chunk_denoiser(config, spec)
        denoisers = [self.denoiser] * self.diffusion.sampling_steps
        self.chunks = ChunkSampler(self, config, self.diffusion, denoisers)

    def sampler(self, data: TrainingData) -> Sampler:
        """Draw an observation with the chunk that follows it, which never crosses an episode's end."""
        windows = Windows(data.episodes, self.config.chunk_length, self.device, starts="whole", pad="right")

        def draw(size: int) -> Batch:
            window = windows.draw(windows.even_tasks(size))
            first = window["observations"][:, 0]
            return {"observations": first, "actions": window["actions"], "mask": window["mask"]}

        return draw

    def loss(self, batch: Batch) -> Loss:
        """Return the denoising error of the real actions. Only an episode shorter than a chunk has others."""
        chunks, states = self.action_scaler(batch["actions"]), self.states(batch["observations"])
        return Loss.mean(self.diffusion.squared_errors(self.denoiser, chunks, states).mean(-1), batch["mask"])

    def actor(self, briefing: Briefing) -> Actor:
        """Execute a chunk, then generate the next."""
        return self.chunks.actor(briefing)

    def portable(self) -> Portable:
        """Return the actions of one chunk."""
        return self.chunks.portable()
