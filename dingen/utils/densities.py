"""Log-densities."""

import math

from torch import Tensor

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


def gaussian_log_density(z: Tensor, log_std: Tensor) -> Tensor:
    """Return the log-density of a value that lies `z` standard deviations from the mean."""
    return -0.5 * z.square() - log_std - _HALF_LOG_TWO_PI
