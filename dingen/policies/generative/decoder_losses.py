"""The losses that train an RAE's decoder: on pixels, on features, and against a discriminator."""

import torch
from pydantic import Field
from torch import Tensor, nn

from dingen.config.base import Section
from dingen.models.images.autoencoders import RAE
from dingen.models.images.convolutions import convolutions
from dingen.models.images.vision import FrozenVision
from dingen.models.pretrained import HubName, Pretrained
from dingen.policies.updates import Loss

_MAX_ADAPTIVE_WEIGHT = 1e4


class DecoderConfig(Section):
    """How an RAE's decoder is trained, before the generator."""

    share: float = Field(0.4, ge=0, le=1)
    """Its share of the iterations. 0 keeps the decoder of init_from, and 1 trains nothing else."""
    learning_rate: float | None = Field(None, gt=0)
    """The decoder's learning rate. By default, policy.learn's."""
    absolute_weight: float = Field(1.0, ge=0)
    """The weight of the L1 loss on pixels."""
    squared_weight: float = Field(0.0, ge=0)
    """The weight of the L2 loss on pixels, which is what PSNR measures."""
    perceptual_weight: float = Field(0.0, ge=0)
    """The weight of the perceptual loss: the distance between a frozen network's features of both images."""
    perceptual_model: HubName | None = None
    """That network, such as microsoft/resnet-50. By default, the encoder."""
    adversarial_weight: float = Field(0.0, ge=0)
    """The weight of the adversarial (GAN) loss. Above 0, a discriminator trains too. The loss's gradient at
    the decoder's last layer is scaled to this many times that of the others. The paper has 0.75."""
    adversarial_share: float = Field(0.5, gt=0, lt=1)
    """The last part of the decoder's iterations, in which the adversarial loss counts."""


class DecoderLosses(nn.Module):
    """Holds the networks that only these losses need. Each takes the RAE, raw latents and their images."""

    def __init__(self, config: DecoderConfig, image_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.config = config
        self.perceptual = self.discriminator = None
        if config.perceptual_weight and config.perceptual_model:
            source = Pretrained(config.perceptual_model, "policy.decoder.perceptual_model", "vision model")
            self.perceptual = FrozenVision(source)
        if config.adversarial_weight:
            layers, channels = convolutions(image_shape)
            self.discriminator = nn.Sequential(layers, nn.Conv2d(channels, 1, 1))

    def decoder_loss(self, rae: RAE, latents: Tensor, images: Tensor, is_adversarial: bool) -> Loss:
        """Return each image's weighted sum of L1, L2, perceptual and λ times the adversarial loss."""
        config, decoded = self.config, rae.decode(latents)
        errors = (decoded - images).flatten(1)
        l1, l2 = errors.abs().mean(1), errors.square().mean(1)
        parts = {"absolute_error": l1, "squared_error": l2}
        terms = config.absolute_weight * l1 + config.squared_weight * l2
        if config.perceptual_weight:
            parts["perceptual"] = (self.perceptual or rae.encoder).feature_distances(decoded, images)
            terms = terms + config.perceptual_weight * parts["perceptual"]
        if is_adversarial:
            adversarial = parts["adversarial"] = -self._logits(decoded.clamp(0, 1)).flatten(1).float().mean(1)
            other_norm, adversarial_norm = (
                torch.autograd.grad(loss.mean(), rae.output.weight, retain_graph=True)[0].norm()
                for loss in (terms, adversarial)
            )
            adaptive_weight = (other_norm / (adversarial_norm + 1e-6)).clamp(max=_MAX_ADAPTIVE_WEIGHT)
            terms = terms + config.adversarial_weight * adaptive_weight * adversarial
        return Loss.mean(terms, None, **{name: values.mean() for name, values in parts.items()})

    def discriminator_loss(self, rae: RAE, latents: Tensor, images: Tensor) -> Loss:
        """Return the hinge loss max(0, 1 - D(real)) + max(0, 1 + D(decoded)), on each patch."""
        with torch.no_grad():
            decoded = rae.decode(latents).clamp(0, 1)
        return Loss.mean(((1 - self._logits(images)).relu() + (1 + self._logits(decoded)).relu()).float())

    def _logits(self, images: Tensor) -> Tensor:
        assert self.discriminator is not None
        return self.discriminator(2 * images - 1)
