"""Distributions over actions, given a network's outputs [..., A].

A draw takes standard normal noise [..., A], and with zeros it is the likeliest action.
"""

import math

import torch
from torch import Tensor, nn

from dingen.utils.densities import gaussian_log_density, tanh_log_slope

_EPSILON = 1e-7
_LEAST_STD = 1e-3


class Categorical(nn.Module):
    """The outputs are logits, and a draw is one-hot."""

    def draw(self, outputs: Tensor, noise: Tensor) -> Tensor:
        """Sample by the Gumbel-max trick."""
        uniform = (0.5 + 0.5 * (noise / math.sqrt(2)).erf()).clamp(_EPSILON, 1 - _EPSILON)
        gumbel = -(-uniform.log()).log()
        places = torch.arange(outputs.shape[-1], device=outputs.device)
        return ((outputs + gumbel).argmax(-1, keepdim=True) == places).float()

    def log_prob(self, outputs: Tensor, drawn: Tensor) -> Tensor:
        """Return the log-probability [...] of draws."""
        return (outputs.log_softmax(-1) * drawn).sum(-1)

    def entropy(self, outputs: Tensor) -> Tensor:
        """Return the entropy [...]."""
        log_probs = outputs.log_softmax(-1)
        return -(log_probs.exp() * log_probs).sum(-1)


class Gaussian(nn.Module):
    """The mean is tanh of the outputs, as in `bc`, and the log std is learned. Draws may leave [-1, 1]."""

    def __init__(self, size: int, initial_std: float) -> None:
        super().__init__()
        self.log_std = nn.Parameter(torch.full((size,), math.log(initial_std)))

    def draw(self, outputs: Tensor, noise: Tensor) -> Tensor:
        """Sample."""
        return torch.addcmul(outputs.tanh(), self.log_std.exp(), noise)

    def log_prob(self, outputs: Tensor, drawn: Tensor) -> Tensor:
        """Return the log-density [...] of draws."""
        return gaussian_log_density((drawn - outputs.tanh()) / self.log_std.exp(), self.log_std).sum(-1)

    def entropy(self, outputs: Tensor) -> Tensor:
        """Return the entropy [...]."""
        return -gaussian_log_density(torch.ones_like(outputs), self.log_std).sum(-1)


class SquashedGaussian(nn.Module):
    """The action is tanh of a draw around the outputs. The draw is what is kept, so no atanh is needed."""

    def __init__(self, size: int) -> None:
        super().__init__()
        # The standard deviation before its softplus. Checkpoints fix the name.
        self.spread = nn.Parameter(torch.zeros(size))

    def std(self) -> Tensor:
        """Return the standard deviation of the draws."""
        return nn.functional.softplus(self.spread) + _LEAST_STD

    def draw(self, outputs: Tensor, noise: Tensor) -> Tensor:
        """Sample."""
        return torch.addcmul(outputs, self.std(), noise)

    def log_prob(self, outputs: Tensor, drawn: Tensor) -> Tensor:
        """Return the log-density [...] of the draws' actions."""
        std = self.std()
        return (gaussian_log_density((drawn - outputs) / std, std.log()) - tanh_log_slope(drawn)).sum(-1)

    def entropy(self, outputs: Tensor) -> Tensor:
        """Estimate the actions' entropy [...] from one fresh draw."""
        unsquashed = -gaussian_log_density(torch.ones_like(outputs), self.std().log())
        return (unsquashed + tanh_log_slope(self.draw(outputs, torch.randn_like(outputs)))).sum(-1)
