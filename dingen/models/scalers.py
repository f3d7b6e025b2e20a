"""Between raw values and the ranges that networks work in. Being modules, they are saved with a policy."""

import numpy as np
import torch
from torch import Tensor, nn

from dingen.envs.spec import Spec

_ROWS_AT_ONCE = 1 << 16
# Summing equal numbers in float64 leaves a standard deviation of about this, as a share of their size.
_SUMMING_ERROR = 1e-11
# Logged actions that cover less of their bounds than this are scaled by their own range, with a margin.
_LEAST_COVERAGE, _MARGIN = 0.05, 1.25
WIDE_BOUND = 1e4


class Standardizer(nn.Module):
    """Gives each column zero mean and unit standard deviation. Until `fit`, it changes nothing."""

    mean: Tensor
    std: Tensor

    def __init__(self, shape: tuple[int, ...], persistent: bool = True) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape), persistent)
        self.register_buffer("std", torch.ones(shape), persistent)

    def fit(self, rows: np.ndarray) -> None:
        """Take the statistics of `rows` [N, ...]. A constant column is centred but not scaled."""
        mean = rows.mean(axis=0, dtype=np.float64)
        chunks = (rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE))
        std = np.sqrt(sum(np.square(chunk - mean).sum(axis=0) for chunk in chunks) / len(rows))
        self.mean.copy_(torch.as_tensor(mean))
        self.std.copy_(_scale(torch.as_tensor(mean), torch.as_tensor(std)))

    def hide(self, columns: list[int]) -> None:
        """Make these columns of the flattened rows read as zero, by an infinite standard deviation."""
        self.std.view(-1)[columns] = torch.inf

    def forward(self, raw: Tensor) -> Tensor:
        """Standardise raw values."""
        return (raw - self.mean) / self.std

    def restore(self, standard: Tensor) -> Tensor:
        """Undo `forward`. A hidden column gets its mean."""
        return standard * self.std.nan_to_num(posinf=0.0) + self.mean


class RunningMoments(nn.Module):
    """The mean and the variance of all rows so far."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        for name, size in (("count", ()), ("mean", shape), ("variance", shape)):
            self.register_buffer(name, torch.zeros(size, dtype=torch.float64))

    def add(self, rows: Tensor) -> None:
        """Take in `rows` [N, ...]."""
        variance, mean = torch.var_mean(rows.double(), dim=0, correction=0)
        self.count += len(rows)
        share, shift = len(rows) / self.count, mean - self.mean
        self.mean += share * shift
        self.variance.copy_(self.variance.lerp(variance, share) + share * (1 - share) * shift.square())

    def std(self) -> Tensor:
        """Return the standard deviation, or 1 where the rows have been constant."""
        return _scale(self.mean, self.variance.sqrt()).float()


def _scale(mean: Tensor, std: Tensor) -> Tensor:
    rounding = (_SUMMING_ERROR * mean.abs()).clamp(min=torch.finfo(torch.float32).tiny)
    return std.masked_fill(std <= rounding, 1.0)


class ActionScaler(nn.Module):
    """Maps the environment's action bounds to [-1, 1], or the logs' range where that is far narrower."""

    centre: Tensor
    radius: Tensor

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self._low, self._high = np.array([spec.action_low, spec.action_high], dtype=np.float64)
        self._is_whole = spec.whole_actions
        self.register_buffer("centre", torch.zeros(len(self._low)))
        self.register_buffer("radius", torch.ones(len(self._low)))
        self.span(self._low, self._high)

    def span(self, low: np.ndarray, high: np.ndarray) -> None:
        """Map this range to [-1, 1]."""
        self.centre.copy_(torch.tensor((high + low) / 2))
        self.radius.copy_(torch.tensor((high - low) / 2).clamp(min=torch.finfo(torch.float32).tiny))

    def fit(self, actions: np.ndarray) -> None:
        """Narrow each entry whose logged `actions` [N, A] would be lost in its bounds."""
        least, most = self._range(actions)
        half_bounds, half_range = (self._high - self._low) / 2, (most - least) / 2
        is_narrow = np.where(
            half_range > 0, half_range < _LEAST_COVERAGE * half_bounds, half_bounds > WIDE_BOUND
        )
        centre, radius = (most + least) / 2, np.where(half_range > 0, _MARGIN * half_range, 1.0)
        self.span(
            np.where(is_narrow, np.maximum(centre - radius, self._low), self._low),
            np.where(is_narrow, np.minimum(centre + radius, self._high), self._high),
        )

    def covers(self, actions: np.ndarray) -> bool:
        """Tell whether it can give all of these actions [N, A] that lie within the bounds."""
        centre, radius = (tensor.double().cpu().numpy() for tensor in (self.centre, self.radius))
        slack = 1e-4 * radius + 1e-6 * np.abs(centre)
        return all((np.abs(end - centre) <= radius + slack).all() for end in self._range(actions))

    def _range(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.clip(actions.min(0), self._low, self._high), np.clip(actions.max(0), self._low, self._high)

    def forward(self, raw: Tensor) -> Tensor:
        """Scale raw actions, clipping those out of bounds as the environment would."""
        return ((raw - self.centre) / self.radius).clamp(-1, 1)

    def restore(self, unit: Tensor) -> Tensor:
        """Return actions within the environment's bounds."""
        raw = unit.clamp(-1, 1) * self.radius + self.centre
        return raw.round() if self._is_whole else raw


class OneHotActions(nn.Module):
    """What `ActionScaler` is to continuous actions: a raw [..., A] becomes [..., choices].

    An action of several entries is one choice among all of their combinations.
    """

    choices: Tensor

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        bounds = zip(spec.action_low, spec.action_high, strict=True)
        entries = (torch.arange(low, high + 1, dtype=torch.float32) for low, high in bounds)
        self.register_buffer("choices", torch.cartesian_prod(*entries))

    def forward(self, raw: Tensor) -> Tensor:
        """Return 1 at the action taken, and 0 at the others."""
        return (raw[..., None, :] == self._rows()).all(-1).to(raw.dtype)

    def restore(self, scores: Tensor) -> Tensor:
        """Return the action with the highest score."""
        return self._rows()[scores.argmax(-1)]

    def _rows(self) -> Tensor:
        return self.choices.view(len(self.choices), -1)
