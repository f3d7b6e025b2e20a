"""Deciding whether a run encodes the images in its observations."""

import logging
from collections.abc import Sequence

from dingen.envs.family import Viewing
from dingen.errors import UserError
from dingen.registry import POLICY_REGISTRY
from dingen.tasks.base import RunRequest
from dingen.utils.text import listed

_SEEING = "bc, dt, prompt_dt, iql, fql, td3bc, rebrac, diffusion_bc or ppo"

_log = logging.getLogger(__name__)


def viewing_of(request: RunRequest) -> Viewing | None:
    """Return how the run's policy takes images. A checkpoint's sees them as it did in training."""
    config, trained_for = request.config.policy, request.trained_for
    encoder = getattr(config, "image_encoder", None)
    if trained_for and trained_for.cameras and encoder is None:
        raise UserError("policy.image_encoder is null, but the checkpoint has one. Leave the key out.")
    if not getattr(POLICY_REGISTRY.get(config.type), "sees_images", False) or encoder is None:
        return None
    if trained_for is None:
        return Viewing(encoder.image_size, encoder.features)
    return Viewing(trained_for.layout.image_size, encoder.features) if trained_for.cameras else None


def announce_cameras(request: RunRequest, cameras: Sequence[str]) -> None:
    """Say what becomes of these images in a new policy, or raise UserError if it is a planner."""
    config = request.config.policy
    if not cameras or request.trained_for or (encoder := getattr(config, "image_encoder", None)) is None:
        return
    policy, names = POLICY_REGISTRY.get(config.type), listed([name or "the observation" for name in cameras])
    if policy.sees_images:
        _log.info("Images are encoded by %s (policy.image_encoder): %s.", encoder.type, names)
    elif policy.plans_observations:
        raise UserError(
            f"The policy '{config.type}' plans observations, and cannot plan images ({names}). Choose "
            f"{_SEEING}, or set policy.image_encoder=null to plan each pixel as a plain number."
        )
    else:
        _log.warning(
            "The policy '%s' has no image encoder, so it takes each pixel of %s as a plain number, which is "
            "slow and learns little. Choose %s, or set `sees_images` in your own.",
            config.type,
            names,
            _SEEING,
        )
