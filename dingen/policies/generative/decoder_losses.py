"""The losses that train an RAE's decoder: on pixels, on features, and against a discriminator."""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from dingen.config.base import Section
from dingen.models.images.autoencoders import RAE
from dingen.models.images.convolutions import convolutions
from dingen.models.images.vision import FrozenVision
from dingen.models.pretrained import HubName, Pretrained
from dingen.policies.updates import Loss

_LARGEST_BALANCE = 1e4


class DecoderConfig(Section):
    """How an RAE's decoder is trained, before the generator."""

    share: float = Field(0.4, ge=0, le=1)
    """Its share of the iterations. 0 keeps the decoder of init_from, and 1 trains nothing else."""
    learning_rate: float | None = Field(None, gt=0)
    """By default, policy.learn's."""
    absolute_weight: float = Field(1.0, ge=0)
    """The weight of the pixels' absolute error."""
    squared_weight: float = Field(0.0, ge=0)
    """The weight of their squared error, which is what PSNR measures."""
    perceptual_weight: float = Field(0.0, ge=0)
    """The weight of the distance between a frozen network's features of the two images."""
    perceptual_model: HubName | None = None
    """That network, such as microsoft/resnet-50. By default, the encoder."""
    adversarial_weight: float = Field(0.0, ge=0)
    """Above 0, a discriminator trains too. Its gradient at the decoder's last layer is scaled to this many
    times that of the other losses. The paper has 0.75."""
    adversarial_share: float = Field(0.5, gt=0, lt=1)
    """The last part of the decoder's iterations, in which the discriminator counts."""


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

    def of_decoder(self, rae: RAE, latents: Tensor, images: Tensor, is_adversarial: bool) -> Loss:
        """Return the weighted sum, for each image."""
        config, decoded = self.config, rae.decode(latents)
        errors = (decoded - images).flatten(1)
        parts = {"absolute_error": errors.abs().mean(1), "squared_error": errors.square().mean(1)}
        terms = (
            config.absolute_weight * parts["absolute_error"] + config.squared_weight * parts["squared_error"]
        )
        if config.perceptual_weight:
            parts["perceptual"] = (self.perceptual or rae.encoder).feature_distances(decoded, images)
            terms = terms + config.perceptual_weight * parts["perceptual"]
        if is_adversarial:
            parts["adversarial"] = -self._realness(decoded)
            own, other = (
                torch.autograd.grad(loss.mean(), rae.output.weight, retain_graph=True)[0].norm()
                for loss in (terms, parts["adversarial"])
            )
            balance = (own / (other + 1e-6)).clamp(max=_LARGEST_BALANCE)
            terms = terms + config.adversarial_weight * balance * parts["adversarial"]
        return Loss(terms.sum(), len(terms), {name: own.mean() for name, own in parts.items()})

    def of_discriminator(self, rae: RAE, latents: Tensor, images: Tensor) -> Loss:
        """Return the hinge loss, on each patch."""
        assert self.discriminator is not None
        with torch.no_grad():
            decoded = rae.decode(latents).clamp(0, 1)
        real, fake = self.discriminator(2 * images - 1), self.discriminator(2 * decoded - 1)
        return Loss.mean((functional.relu(1 - real) + functional.relu(1 + fake)).float())

    def _realness(self, decoded: Tensor) -> Tensor:
        assert self.discriminator is not None
        return self.discriminator(2 * decoded.clamp(0, 1) - 1).flatten(1).float().mean(1)
