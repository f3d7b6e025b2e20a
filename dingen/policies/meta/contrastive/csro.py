"""CSRO (Gao et al., 2023): FOCAL, with codes that say as little as they can about who chose the actions."""

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from dingen.data.windows import Batch
from dingen.envs.spec import Spec
from dingen.policies.actor import Actor, Briefing, action_generators
from dingen.policies.meta.contrastive.focal import CONTEXT, FOCAL, MeanCodeActor, context_mean
from dingen.policies.updates import Loss, Update
from dingen.registry import MODEL_REGISTRY, POLICY_REGISTRY

_LEAST_VARIANCE = 1e-2


def club_bound(codes: Tensor, means: Tensor, variances: Tensor, mask: Tensor) -> Tensor:
    """Return mean_ij (z_j - μ_i)² / v_i - mean_i (z_i - μ_i)² / v_i [B], summed over z's entries.

    It is twice CLUB's upper bound on the mutual information of z and (s, a), within each context [B, K, Z].
    """
    centre = context_mean(codes, mask)[:, None]
    # The mean over j is the codes' variance plus the squared distance from their centre.
    unpaired = context_mean((codes - centre).square(), mask)[:, None] + (centre - means).square()
    return context_mean((unpaired - (codes - means).square()) / variances, mask).sum(1)


@POLICY_REGISTRY.register("csro")
class CSRO(FOCAL):
    """CSRO: FOCAL with a penalty on what z says of the behaviour, and random actions to explore a task."""

    class Config(FOCAL.Config):
        """Settings of `csro`."""

        club_weight: float = Field(0.01, ge=0)
        """λ, the weight of the CLUB bound beside the metric loss. 0 gives FOCAL's encoder."""
        random_steps: int | None = Field(None, ge=0)
        """With no demonstration, a trial begins with this many uniformly random actions. By default, its
        whole first episode."""

    config: Config

    def __init__(self, config: Config, spec: Spec) -> None:
        super().__init__(config, spec)
        inputs = spec.observation_size + spec.action_size
        self.code_model = MODEL_REGISTRY.build(config.encoder, inputs, 2 * config.latent_size)

    def encoder_updates(self) -> list[Update]:
        """Fit q(z | s, a) to the codes, and then train the encoder against it."""
        fitting = Update("code_model", self.code_model_loss, self.code_model.parameters())
        return [fitting, *super().encoder_updates()]

    def predicted_codes(self, causes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean μ and the variance v [..., Z] of q(z | s, a)."""
        means, raw_variances = self.code_model(causes).chunk(2, -1)
        return means, functional.softplus(raw_variances) + _LEAST_VARIANCE

    def code_model_loss(self, batch: Batch) -> Loss:
        """Return (z - μ)² / v + log v, which is twice the negative log-likelihood less a constant."""
        causes, outcomes = self.scaled(batch)
        with torch.no_grad():
            codes = self.codes(causes, outcomes)
        means, variances = self.predicted_codes(causes)
        return Loss.mean(
            ((codes - means).square() / variances + variances.log()).sum(2), batch[CONTEXT + "mask"]
        )

    def with_further_loss(
        self, metric: Tensor, causes: Tensor, outcomes: Tensor, codes: Tensor, mask: Tensor
    ) -> Tensor:
        """Add λ times the CLUB bound."""
        with torch.no_grad():
            means, variances = self.predicted_codes(causes)
        return metric + self.config.club_weight * club_bound(codes, means, variances, mask).mean()

    def actor(self, briefing: Briefing) -> Actor:
        """Return an actor that explores at random first, unless it is shown its task."""
        if briefing.demonstrations is not None:
            return super().actor(briefing)
        return ExploringActor(self, briefing, self.config.random_steps)


class ExploringActor(MeanCodeActor):
    """Acts uniformly at random until it has seen enough, so that its context owes nothing to a prior z."""

    def __init__(self, policy: CSRO, briefing: Briefing, random_steps: int | None) -> None:
        super().__init__(policy, briefing)
        self._random_steps = random_steps
        self._is_first_episode = torch.ones_like(self.counts, dtype=torch.bool)
        self._generators = action_generators(briefing.seeds)

    def decide(self, observations: Tensor) -> Tensor:
        """Return a random action or the agent's."""
        chosen = super().decide(observations)
        uniform = np.stack([rng.uniform(-1, 1, chosen.shape[1]) for rng in self._generators])
        random = self._policy.action_scaler.restore(chosen.new_tensor(uniform))
        explores = self._is_first_episode if self._random_steps is None else self.counts < self._random_steps
        return torch.where(explores, random, chosen)

    def end_episode(self, which: Tensor, observations: Tensor, rewards: Tensor) -> None:
        """Also note that those first episodes are over, however short they were."""
        super().end_episode(which, observations, rewards)
        self._is_first_episode &= ~which[:, None]

    def forget(self, which: Tensor) -> None:
        """Explore again."""
        super().forget(which)
        self._is_first_episode |= which[:, None]
