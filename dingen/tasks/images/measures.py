"""Figures of image quality."""

from itertools import pairwise

import torch
from torch import Tensor

# Identical images would have an infinite PSNR.
_LEAST_ERROR = 1e-10


def frechet_distance(first: Tensor, second: Tensor) -> float:
    """Return the squared Fréchet distance between the Gaussians that fit two sets of features [N, D]."""
    first, second = first.double(), second.double()
    one, other = (
        (features - features.mean(0)) / max(len(features) - 1, 1) ** 0.5 for features in (first, second)
    )
    # With covariances R'R and S'S, the trace of the root of their product is the nuclear norm of RS'.
    roots = [torch.linalg.qr(centred, mode="r").R for centred in (one, other)]
    traces = one.square().sum() + other.square().sum() - 2 * torch.linalg.svdvals(roots[0] @ roots[1].T).sum()
    return max(float((first.mean(0) - second.mean(0)).square().sum() + traces), 0.0)


def psnr(images: Tensor, originals: Tensor) -> Tensor:
    """Return each image's peak signal-to-noise ratio [N] in decibels, for values in [0, 1]."""
    return -10 * (images - originals).square().flatten(1).mean(1).clamp(min=_LEAST_ERROR).log10()


def pair_distances(images: Tensor, texts: list[str]) -> Tensor:
    """Return the root mean squared difference of each image from the next, where both have one prompt."""
    alike = torch.tensor([one == other for one, other in pairwise(texts)], dtype=torch.bool)
    return images.diff(dim=0).square().flatten(1).mean(1).sqrt().cpu()[alike]
