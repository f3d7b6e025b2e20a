"""UNICORN (Li et al., 2024): FOCAL, with a z from which rewards and next states can be predicted."""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from dingen.envs.spec import Spec
from dingen.policies.meta.contrastive.focal import FOCAL, context_mean
from dingen.policies.updates import Update
from dingen.registry import MODEL_REGISTRY, POLICY_REGISTRY
from dingen.utils.densities import gaussian_log_density

_LEAST_STD = 0.05


def reconstruction_loss(outcomes: Tensor, means: Tensor, stds: Tensor) -> Tensor:
    """Return the Gaussian negative log-likelihood [...] of r, plus the mean of those of s' - s."""
    terms = -gaussian_log_density((outcomes - means) / stds, stds.log())
    return terms[..., 0] + terms[..., 1:].mean(-1)


@POLICY_REGISTRY.register("unicorn")
class UNICORN(FOCAL):
    """UNICORN: trains z to reconstruct its context's rewards and dynamics, beside FOCAL's metric loss."""

    class Config(FOCAL.Config):
        """Settings of `unicorn`."""

        metric_weight: float = Field(0.15, ge=0)
        """The weight of the metric loss beside the reconstruction, α / (1 - α) in the paper."""

    config: Config

    def __init__(self, config: Config, spec: Spec) -> None:
        super().__init__(config, spec)
        inputs = spec.observation_size + spec.action_size + config.latent_size
        self.decoder = MODEL_REGISTRY.build(config.encoder, inputs, 2 * (1 + spec.observation_size))

    def encoder_updates(self) -> list[Update]:
        """Train the encoder and the decoder together."""
        trained = [*self.encoder.parameters(), *self.decoder.parameters()]
        return [Update("encoder", self.encoder_loss, trained, whole_batch=True)]

    def with_further_loss(
        self, metric: Tensor, causes: Tensor, outcomes: Tensor, codes: Tensor, mask: Tensor
    ) -> Tensor:
        """Weigh the metric loss, and add that of decoding the context's own transitions under its z."""
        vectors = context_mean(codes, mask)[:, None].expand_as(codes)
        means, raw_stds = self.decoder(torch.cat([causes, vectors], 2)).chunk(2, 2)
        terms = reconstruction_loss(outcomes, means, functional.softplus(raw_stds) + _LEAST_STD)
        return self.config.metric_weight * metric + context_mean(terms[..., None], mask).mean()
