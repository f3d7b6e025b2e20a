"""From a network's features to actions in [-1, 1], or to the scores of discrete ones."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from dingen.utils.densities import gaussian_log_density, tanh_log_slope

_LIKELIHOOD_WEIGHT = 0.05


class SquaredErrorHead(nn.Module):
    """One action for each input, trained by mean squared error."""

    def __init__(self, features: int, actions: int) -> None:
        super().__init__()
        self.linear = nn.Linear(features, actions)

    def act(self, features: Tensor) -> Tensor:
        """Map [..., F] to actions [..., A]."""
        return self.linear(features).tanh()

    def loss(self, features: Tensor, actions: Tensor) -> Tensor:
        """Return the squared error [...], averaged over the action's entries."""
        return (self.act(features) - actions).square().mean(-1)


class CategoricalHead(nn.Module):
    """A score for each discrete action, trained by cross-entropy."""

    def __init__(self, features: int, actions: int) -> None:
        super().__init__()
        self.linear = nn.Linear(features, actions)

    def act(self, features: Tensor) -> Tensor:
        """Map [..., F] to logits [..., A]."""
        return self.linear(features)

    def loss(self, features: Tensor, actions: Tensor) -> Tensor:
        """Return the negative log-likelihood [...] of one-hot actions."""
        return -(self.act(features).log_softmax(-1) * actions).sum(-1)


class MixtureHead(nn.Module):
    """A mixture of diagonal Gaussians, trained by likelihood.

    Where demonstrators solve alike situations in different ways, a squared error averages them.
    This head keeps them apart, and acts by the mean of the likeliest.
    """

    def __init__(self, features: int, actions: int, components: int, min_std: float) -> None:
        super().__init__()
        self.linear = nn.Linear(features, components * (1 + 2 * actions))
        self._sizes = [1, actions, actions]
        self._min_std = min_std

    def mixture(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return log-weights [..., C], means [..., C, A] and standard deviations [..., C, A]."""
        outputs = self.linear(features).unflatten(-1, (-1, sum(self._sizes)))
        logits, means, raw_stds = outputs.split(self._sizes, -1)
        # Elementwise functions are several times slower on strided views.
        stds = functional.softplus(raw_stds.contiguous()) + self._min_std
        return logits.squeeze(-1).log_softmax(-1), means.contiguous().tanh(), stds

    def act(self, features: Tensor) -> Tensor:
        """Map [..., F] to the mean [..., A] of the component with the most weight."""
        log_weights, means, _ = self.mixture(features)
        likeliest = log_weights.argmax(-1)[..., None, None].expand_as(means[..., :1, :])
        return means.gather(-2, likeliest).squeeze(-2)

    def loss(self, features: Tensor, actions: Tensor) -> Tensor:
        """Return the negative log-likelihood [...], divided by the action's length."""
        return _mixture_loss(*self.mixture(features), actions)


class MixtureMeanHead(MixtureHead):
    """A mixture that acts by its mean, and is trained on that mean's squared error too.

    Likelihood fits a gait more closely than a squared error does. But alone it neglects the few steps that
    are hard to predict, such as an episode's first, by giving them a large standard deviation.
    """

    def act(self, features: Tensor) -> Tensor:
        """Map [..., F] to the mixture's mean [..., A]."""
        log_weights, means, _ = self.mixture(features)
        return (log_weights.exp()[..., None] * means).sum(-2)

    def loss(self, features: Tensor, actions: Tensor) -> Tensor:
        """Return the mean's squared error [...], plus a little of the negative log-likelihood."""
        log_weights, means, stds = self.mixture(features)
        errors = (log_weights.exp()[..., None] * means).sum(-2) - actions
        nll = _mixture_loss(log_weights, means, stds, actions)
        return errors.square().mean(-1) + _LIKELIHOOD_WEIGHT * nll


def _mixture_loss(log_weights: Tensor, means: Tensor, stds: Tensor, actions: Tensor) -> Tensor:
    log_density = gaussian_log_density((actions.unsqueeze(-2) - means) / stds, stds.log()).sum(-1)
    return -(log_weights + log_density).logsumexp(-1) / actions.shape[-1]


def squashed_gaussian(outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Return tanh(mean + std * noise) [..., A] and its log-density [...].

    `outputs` [..., 2A] holds the means and then the log standard deviations.
    """
    mean, log_std = outputs.chunk(2, dim=-1)
    log_std = log_std.clamp(-5.0, 2.0)
    unsquashed = torch.addcmul(mean, log_std.exp(), noise)
    return unsquashed.tanh(), (gaussian_log_density(noise, log_std) - tanh_log_slope(unsquashed)).sum(-1)
