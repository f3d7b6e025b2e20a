"""The base class of policies that draw images for prompts."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from pydantic import Field
from torch import Tensor

from dingen.config.base import ComponentConfig, part
from dingen.config.validate import validate_settings
from dingen.diffusion.diffusion import Denoise, Diffusion, DiffusionConfig, Request
from dingen.errors import TrainingError
from dingen.models.images.autoencoders import Autoencoder
from dingen.models.images.denoisers import ImageDenoiser
from dingen.models.images.embedders import Embedded, Embedder
from dingen.policies.algorithm import Algorithm
from dingen.prompts import ImageSpec, Prompt, plain_text
from dingen.registry import EMBEDDER_REGISTRY, MODEL_REGISTRY, PROCESS_REGISTRY
from dingen.utils.pictures import as_image
from dingen.utils.seeds import derive_seed

_DRAWN_AT_ONCE = 16


class ImageDiffusionConfig(DiffusionConfig):
    """How images are noised and sampled."""

    process: ComponentConfig = part(PROCESS_REGISTRY, "flow")
    """How data is noised: flow or gaussian."""
    condition_dropout: float = Field(0.1, ge=0, lt=1)
    """The chance that a training image gets the null condition, which classifier-free guidance needs."""


class ImagePolicy(Algorithm):
    """A denoiser, conditioned through an embedder, in the space of an autoencoder."""

    class Config(Algorithm.Config):
        """Settings of every policy that draws images."""

        model: ComponentConfig = part(MODEL_REGISTRY, "dit", ImageDenoiser)
        """The denoiser: dit, ddt or mmdit."""
        embedder: ComponentConfig = part(EMBEDDER_REGISTRY, "label")
        """What turns a prompt into the condition (`dingen -q embedder`)."""
        autoencoder: ComponentConfig = part(MODEL_REGISTRY, "pixels", Autoencoder)
        """The space that is denoised: pixels or rae."""
        diffusion: ImageDiffusionConfig = Field(default_factory=ImageDiffusionConfig)
        """The process, the sampler and the guidance."""
        shift_base: int | None = Field(4096, ge=1)
        """A latent of n numbers, if that is more than this, multiplies the process's shift by the square root
        of n / shift_base. None turns that off."""

    config: Config
    spec_type = ImageSpec
    spec: ImageSpec
    null_tokens: Tensor
    null_mask: Tensor
    null_pooled: Tensor

    def __init__(self, config: Config, spec: ImageSpec) -> None:
        super().__init__(config, spec)
        self.autoencoder: Autoencoder = MODEL_REGISTRY.build(config.autoencoder, spec.observation_shape)
        self.embedder: Embedder = EMBEDDER_REGISTRY.build(config.embedder, spec.classes)
        null = self.embed([""])
        for name, tensor in null._asdict().items():
            self.register_buffer(f"null_{name}", tensor, persistent=False)
        self.denoiser: ImageDenoiser = MODEL_REGISTRY.build(config.model, self.autoencoder.shape, null)
        self.diffusion = self.diffusion_with()

    def diffusion_with(self, **changes: Any) -> Diffusion:
        """Return its process, shifted for the latent's size, with these settings changed."""
        settings, size = self.config.diffusion.model_dump() | changes, math.prod(self.autoencoder.shape)
        settings["process"]["shift"] *= math.sqrt(max(size / (self.config.shift_base or size), 1.0))
        return Diffusion(validate_settings(ImageDiffusionConfig, settings)).to(self.device)

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Refuse a prompt that the embedder cannot take."""
        self.embedder.check([plain_text(prompt.text) for prompt in prompts])

    @torch.no_grad()
    def embed(self, texts: Sequence[str]) -> Embedded:
        """Embed the prompts, each distinct one once."""
        places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
        distinct = Embedded(*(rows.to(self.device) for rows in self.embedder([*map(plain_text, places)])))
        return distinct.rows(torch.tensor([places[text] for text in texts], device=self.device))

    def conditioned(self, network: ImageDenoiser, embedded: Embedded) -> Denoise:
        """Return the network as the diffusion core calls it. Its condition numbers the rows of `embedded`."""
        null = Embedded(self.null_tokens, self.null_mask, self.null_pooled)
        return lambda noised, times, rows, kept: network(
            noised, times, embedded.rows(rows).or_else(kept, null)
        )

    def noise(self, seeds: Sequence[int], *shape: int) -> Tensor:
        """Return standard normal latents [len(seeds), *shape, ...], the same on every device."""
        generators = (torch.Generator().manual_seed(seed) for seed in seeds)
        noise = [torch.randn(*shape, *self.autoencoder.shape, generator=rng) for rng in generators]
        return torch.stack(noise).to(self.device)

    def images_of(self, latents: Tensor) -> Tensor:
        """Decode what the denoiser has made into images in [0, 1]."""
        images = self.autoencoder.decode(self.autoencoder.raw(latents))
        if not images.isfinite().all():
            raise TrainingError("The samples are not finite. Lower the learning rate or the guidance weight.")
        return images.clamp(0, 1)

    @torch.no_grad()
    def draw(
        self,
        texts: Sequence[str],
        seeds: Sequence[int],
        diffusion: Diffusion | None = None,
        network: ImageDenoiser | None = None,
    ) -> Tensor:
        """Return an image [N, C, H, W] in [0, 1] for each prompt, from its seed."""
        diffusion = diffusion or self.diffusion
        request = Request(torch.arange(len(texts), device=self.device))
        # A sampler that adds no noise needs only the start, which matters for large latents.
        steps, is_noisy = diffusion.sampling_steps + 1, bool(diffusion.noisy_steps())
        noise = self.noise(seeds, steps if is_noisy else 1).transpose(0, 1).expand(steps, -1, -1, -1, -1)
        denoise = self.conditioned(network or self.denoiser, self.embed(texts))
        return self.images_of(diffusion.sample(denoise, noise, request))

    def sample(
        self,
        prompt: str = "",
        count: int = 1,
        *,
        seed: int = 0,
        guidance_weight: float | None = None,
        sampling_steps: int | None = None,
    ) -> list[Image.Image]:
        """Return Pillow images for a caption or a class's name. By default it samples as it was scored."""
        changes = {"guidance_weight": guidance_weight, "sampling_steps": sampling_steps}
        diffusion = self.diffusion_with(**{key: value for key, value in changes.items() if value is not None})
        self.eval()
        seeds = [derive_seed(seed, "sample", plain_text(prompt), index) for index in range(count)]
        chunks = (seeds[start : start + _DRAWN_AT_ONCE] for start in range(0, count, _DRAWN_AT_ONCE))
        drawn = (self.draw([prompt] * len(chunk), chunk, diffusion) for chunk in chunks)
        return [as_image(image) for images in drawn for image in images]
