"""Between raw values and the ranges that networks work in. Being modules, they are saved with a policy."""

import numpy as np
import torch
from torch import Tensor, nn

from dingen.envs.spec import Spec
from dingen.errors import UserError

_ROWS_AT_ONCE = 1 << 16
_CONSTANT_BELOW = 1e-6


class Standardizer(nn.Module):
    """Gives each column zero mean and unit spread. Until `fit`, it changes nothing."""

    mean: Tensor
    std: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("std", torch.ones(shape))

    def fit(self, rows: np.ndarray) -> None:
        """Take the statistics of `rows` [N, ...]. A constant column is centred but not scaled."""
        mean = rows.mean(axis=0, dtype=np.float64)
        chunks = (rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE))
        std = np.sqrt(sum(np.square(chunk - mean).sum(axis=0) for chunk in chunks) / len(rows))
        self.mean.copy_(torch.as_tensor(mean))
        self.std.copy_(_scale(torch.as_tensor(mean), torch.as_tensor(std)))

    def hide(self, columns: list[int]) -> None:
        """Make these columns of the flattened rows read as zero, by giving them an infinite spread."""
        self.std.view(-1)[columns] = torch.inf

    def forward(self, raw: Tensor) -> Tensor:
        """Standardise raw values."""
        return (raw - self.mean) / self.std

    def restore(self, standard: Tensor) -> Tensor:
        """Undo `forward`. A hidden column gets its mean."""
        return standard * self.std.nan_to_num(posinf=0.0) + self.mean


class RunningMoments(nn.Module):
    """The mean and the spread of all rows so far."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        for name, own_shape in (("count", ()), ("mean", shape), ("variance", shape)):
            self.register_buffer(name, torch.zeros(own_shape, dtype=torch.float64))

    def add(self, rows: Tensor) -> None:
        """Take in `rows` [N, ...]."""
        variance, mean = torch.var_mean(rows.double(), dim=0, correction=0)
        self.count += len(rows)
        share, shift = len(rows) / self.count, mean - self.mean
        self.mean += share * shift
        self.variance.copy_(self.variance.lerp(variance, share) + share * (1 - share) * shift.square())

    def std(self) -> Tensor:
        """Return the spread, or 1 where the rows have been constant."""
        return _scale(self.mean, self.variance.sqrt()).float()


def _scale(mean: Tensor, std: Tensor) -> Tensor:
    return std.masked_fill(std < _CONSTANT_BELOW * mean.abs().clamp(min=1.0), 1.0)


class ActionScaler(nn.Module):
    """Maps the environment's action bounds to [-1, 1]."""

    centre: Tensor
    radius: Tensor

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        low, high = torch.tensor(spec.action_low), torch.tensor(spec.action_high)
        self.register_buffer("centre", (high + low) / 2)
        self.register_buffer("radius", ((high - low) / 2).clamp(min=torch.finfo(torch.float32).tiny))

    def forward(self, raw: Tensor) -> Tensor:
        """Scale raw actions, clipping those out of bounds as the environment would."""
        return ((raw - self.centre) / self.radius).clamp(-1, 1)

    def restore(self, unit: Tensor) -> Tensor:
        """Return actions within the environment's bounds."""
        return unit.clamp(-1, 1) * self.radius + self.centre


class OneHotActions(nn.Module):
    """What `ActionScaler` is to continuous actions: a raw [..., 1] becomes [..., choices]."""

    choices: Tensor

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.register_buffer(
            "choices", spec.action_low[0] + torch.arange(spec.action_size, dtype=torch.float32)
        )

    def forward(self, raw: Tensor) -> Tensor:
        """Return 1 at the action taken, and 0 at the others."""
        return (raw == self.choices).to(raw.dtype)

    def restore(self, scores: Tensor) -> Tensor:
        """Return the action with the highest score."""
        return self.choices[scores.argmax(-1, keepdim=True)]


def shown_columns(spec: Spec, ignored: list[int]) -> Tensor:
    """Return the indices of the flattened observation that `policy.ignore_columns` leaves."""
    size = spec.observation_size
    if max(ignored, default=-1) >= size or len(set(ignored)) == size:
        raise UserError(
            f"policy.ignore_columns is {ignored}. Choose some, not all, of the columns 0 to {size - 1}."
        )
    return torch.tensor([column for column in range(size) if column not in ignored])
