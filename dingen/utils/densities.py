"""Log-densities."""

import math

from torch import Tensor
from torch.nn import functional

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


def gaussian_log_density(z: Tensor, log_std: Tensor) -> Tensor:
    """Return the log-density of a value that lies `z` standard deviations from the mean."""
    return -0.5 * z.square() - log_std - _HALF_LOG_TWO_PI


def tanh_log_slope(unsquashed: Tensor) -> Tensor:
    """Return log(1 - tanh(u)^2), in a form that stays finite where tanh saturates."""
    return 2 * (math.log(2) - unsquashed - functional.softplus(-2 * unsquashed))


def size_tracking(log_size: Tensor, values: Tensor) -> Tensor:
    """Return zeros to add to a loss, whose gradient moves exp(`log_size`) to the mean absolute value.

    It is the gradient of a Laplace likelihood. Unlike a running mean, it is right across ranks and
    micro-batches with no more work.
    """
    terms = log_size + values.detach().abs() * (-log_size).exp()
    return terms - terms.detach()
