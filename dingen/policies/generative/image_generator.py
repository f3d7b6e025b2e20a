"""A flow or diffusion model of images, in pixels or in an RAE's latent space (Zheng et al., 2025)."""

import logging
from typing import Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from dingen.config.base import config_error
from dingen.data.windows import Batch
from dingen.models.images.autoencoders import RAE
from dingen.models.images.embedders import Embedded
from dingen.policies.generative.decoder_losses import DecoderConfig, DecoderLosses
from dingen.policies.generative.image_policy import ImagePolicy
from dingen.policies.updates import Loss, Stage, Update
from dingen.prompts import ImageSpec
from dingen.registry import POLICY_REGISTRY

_log = logging.getLogger(__name__)


@POLICY_REGISTRY.register("image_generator")
class ImageGenerator(ImagePolicy):
    """Learns to draw images like the dataset's, for a class or a caption.

    A batch has `pixels` as bytes, the prompts' `tokens`, `mask` and `pooled`, and any cached `latents`.
    """

    class Config(ImagePolicy.Config):
        """Settings of `image_generator`."""

        decoder: DecoderConfig = Field(default_factory=DecoderConfig)
        """How the decoder is trained, if the autoencoder is an RAE."""
        cache: bool = True
        """Whether latents and text embeddings are computed once and kept on disk, or for each batch."""

        @model_validator(mode="after")
        def _has_a_decoder(self) -> Self:
            decoder = self.decoder
            if not (decoder.share or self.init_from) and isinstance(self.autoencoder, RAE.Config):
                raise config_error(
                    "decoder.share", "is 0, so the decoder would stay untrained. Set init_from."
                )
            if not (decoder.absolute_weight or decoder.squared_weight or decoder.perceptual_weight):
                raise config_error("decoder.absolute_weight", "is 0, as are the other weights. Raise one.")
            return self

    config: Config
    settings_of_weights = ("model.type", "model.heads", "autoencoder.type", "diffusion.process.type")

    def __init__(self, config: Config, spec: ImageSpec) -> None:
        super().__init__(config, spec)
        predicts_sample = self.diffusion.process.config.prediction == "sample"
        if getattr(self.denoiser, "is_narrow", False) and not predicts_sample:
            _log.warning(
                "policy.model is narrower than a token of its input, so it cannot remove all of the noise. "
                "Set its type to ddt with no head_width, or raise its width."
            )
        if isinstance(self.autoencoder, RAE):
            self.decoder_losses = DecoderLosses(config.decoder, spec.observation_shape)
            if not config.decoder.share:
                self.autoencoder.requires_grad_(False)
                self.decoder_losses.requires_grad_(False)
            self.denoiser.requires_grad_(config.decoder.share < 1)
            if config.decoder.adversarial_weight:
                self.exemptions = {"fullgraph": "It weighs the adversarial loss by its gradient."}

    def encode(self, pixels: Tensor) -> Tensor:
        """Return the raw latents of images given as bytes. An encoder's have the cache's half precision."""
        latents = self.autoencoder.encode(pixels / 255)
        return latents.half() if isinstance(self.autoencoder, RAE) else latents

    def _latents(self, batch: Batch) -> Tensor:
        return (batch["latents"] if "latents" in batch else self.encode(batch["pixels"])).float()

    def stages(self) -> list[Stage]:
        """Train any decoder, without the adversarial loss and then with it, and then the denoiser."""
        generator = [Update("generator", self.loss, list(self.denoiser.parameters()))]
        if not isinstance(self.autoencoder, RAE):
            return [Stage("generator", generator)]
        share, late = self.config.decoder.share, self.config.decoder.adversarial_share
        late = late if self.config.decoder.adversarial_weight else 0.0
        stages = [
            Stage("decoder", self._decoder_updates(self.autoencoder, False), share * (1 - late)),
            Stage("adversarial decoder", self._decoder_updates(self.autoencoder, True), share * late),
            Stage("generator", generator, 1 - share),
        ]
        return [stage for stage in stages if stage.share]

    def _decoder_updates(self, rae: RAE, is_adversarial: bool) -> list[Update]:
        losses, rate = self.decoder_losses, self.config.decoder.learning_rate

        def decoder_loss(batch: Batch) -> Loss:
            return losses.decoder_loss(rae, self._latents(batch), batch["pixels"] / 255, is_adversarial)

        def discriminator_loss(batch: Batch) -> Loss:
            return losses.discriminator_loss(rae, self._latents(batch), batch["pixels"] / 255)

        updates = [Update("decoder", decoder_loss, rae.parameters(), 1, rate)]
        if (network := losses.discriminator) is not None:
            updates.append(Update("discriminator", discriminator_loss, network.parameters(), 1, rate))
        return updates

    def loss(self, batch: Batch) -> Loss:
        """Return the denoising loss, which for a flow is the flow-matching loss ‖v(x_t, t) - (ε - x_0)‖²."""
        clean = self.autoencoder.normalised(self._latents(batch))
        denoise = self.conditioned(self.denoiser, Embedded(batch["tokens"], batch["mask"], batch["pooled"]))
        rows = torch.arange(len(clean), device=clean.device)
        return Loss.mean(self.diffusion.squared_errors(denoise, clean, rows))
