"""The clipped objectives of PPO (Schulman et al., 2017), which every policy gradient here uses."""

from typing import NamedTuple

import torch
from torch import Tensor

_LARGEST_WEIGHT = 2.0


class Surrogate(NamedTuple):
    """A loss for each action, and how far the policy has moved from the one that took them."""

    terms: Tensor
    kl: Tensor
    """For each action, ratio - 1 - log ratio. Its mean estimates the divergence, and has no gradient."""
    clipped: Tensor
    """For each action, 1 if its ratio is outside the clip range."""

    def means(self) -> dict[str, Tensor]:
        """Return the two measures as metrics."""
        return {"kl": self.kl.mean(), "clip_fraction": self.clipped.mean()}


def divergence_terms(log_ratios: Tensor) -> Tensor:
    """Return e^x - x - 1 for x = log q - log p. Its mean under p is the k3 estimate of KL(p ‖ q)."""
    return log_ratios.expm1() - log_ratios


def clipped_surrogate(
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    clip: Tensor | float,
    behaviour_log_probs: Tensor | None = None,
    upper_clip: float | None = None,
) -> Surrogate:
    """Return -L_CLIP (eq. 7): -min(ratio * A, clip(ratio, 1 - ε, 1 + ε) * A). The arguments broadcast.

    `clip` is the clip range ε. `upper_clip` replaces the second ε, as in DAPO.

    Where a policy staler than the old one took the actions, pass its `behaviour_log_probs`. That gives
    the decoupled objective (Hilton et al., 2022): each term is weighted by old / behaviour, up to 2.
    """
    if behaviour_log_probs is not None:
        advantages = advantages * (old_log_probs - behaviour_log_probs).exp().clamp(max=_LARGEST_WEIGHT)
    log_ratio = log_probs - old_log_probs
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - clip, 1 + (clip if upper_clip is None else upper_clip))  # type: ignore[arg-type]
    terms = -torch.minimum(ratio * advantages, clipped * advantages)
    return Surrogate(terms, divergence_terms(log_ratio.detach()), (clipped != ratio).float())


def value_errors(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    """Return half the squared errors. With `clip`, nothing is gained that far from `old_values`."""
    errors = (values - returns).square()
    if clip is not None:
        errors = errors.maximum((old_values + (values - old_values).clamp(-clip, clip) - returns).square())
    return errors / 2
