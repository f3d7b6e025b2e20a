"""The one path from a raw observation to the features that networks see."""

import math
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor

from dingen.envs.spec import Spec
from dingen.errors import UserError
from dingen.models.scalers import Standardizer
from dingen.models.team import Team


class ObservationEncoder(Standardizer):
    """Standardises what one agent observes, and moves each discrete column to a one-hot block at the end."""

    sources: Tensor
    values: Tensor
    is_discrete: Tensor
    stays_raw = False

    def __init__(self, spec: Spec, persistent: bool = True) -> None:
        super().__init__(spec.feature_shape, persistent)
        self.team = Team(spec)
        self._categories, self._is_team = spec.categories, bool(spec.agents)
        if spec.categories:
            sources = raw_columns(spec)[self.mean.numel() :]
            values = torch.cat([torch.arange(least, least + count) for _, least, count in spec.categories])
            is_discrete = torch.isin(torch.arange(self.mean.numel()), sources)
            for name, tensor in (("sources", sources), ("values", values), ("is_discrete", is_discrete)):
                self.register_buffer(name, tensor, persistent=False)

    def fit(self, rows: np.ndarray) -> None:
        """Take the statistics of `rows`, unless observations are to stay raw."""
        if not self.stays_raw:
            super().fit(rows)

    def measured(self, observations: Tensor) -> Tensor:
        """Return what of raw observations the statistics are about, as [..., agents, *feature_shape]."""
        return self.team.features(observations)

    def encoding_once(self) -> AbstractContextManager[None]:
        """Return a context for one decision, in which no image is encoded twice."""
        return nullcontext()

    def features(self, observations: Tensor) -> Tensor:
        """Return [..., S] for raw observations [..., *shape], or for a team of N agents [..., N, S]."""
        scaled = self(self.team.features(observations) if self._is_team else observations)
        return scaled if self._categories else scaled.flatten(-self.mean.dim())

    def forward(self, raw: Tensor) -> Tensor:
        """Standardise. A discrete column reads as zero in its own place, so that the others keep theirs."""
        standard, first = super().forward(raw), -self.mean.dim()
        if not self._categories:
            return standard
        is_shown = self.std.flatten()[self.sources].isfinite()
        one_hot = (raw.flatten(first)[..., self.sources] == self.values) & is_shown
        return torch.cat([standard.flatten(first) * ~self.is_discrete, one_hot.to(raw.dtype)], -1)

    def restore(self, standard: Tensor) -> Tensor:
        """Undo `forward`, with the likeliest value for each discrete column."""
        if not self._categories:
            return super().restore(standard)
        kept, *blocks = standard.split([self.mean.numel(), *(count for _, _, count in self._categories)], -1)
        raw = super().restore(kept.unflatten(-1, self.mean.shape)).flatten(-self.mean.dim())
        for (column, least, _), block in zip(self._categories, blocks, strict=True):
            raw[..., column] = least + block.argmax(-1)
        return raw.unflatten(-1, self.mean.shape)


def raw_columns(spec: Spec) -> Tensor:
    """Return, for each column that networks see, the column of the raw observation that it comes from.

    A camera's features come from its first column.
    """
    one_hot = [column for column, _, count in spec.categories for _ in range(count)]
    encoded = [spec.layout.columns[name].start for name in spec.cameras for _ in range(spec.image_features)]
    plain = spec.layout.vector_columns.tolist() if spec.cameras else range(math.prod(spec.observation_shape))
    return torch.tensor([*plain, *one_hot, *encoded])


def shown_columns(spec: Spec, ignored: list[int]) -> Tensor:
    """Return the indices of the flattened observation that `policy.ignore_columns` leaves."""
    size = math.prod(spec.observation_shape)
    if max(ignored, default=-1) >= size or len(set(ignored)) == size:
        raise UserError(
            f"policy.ignore_columns is {ignored}. Choose some, not all, of the columns 0 to {size - 1}."
        )
    return (~torch.isin(raw_columns(spec), torch.tensor(ignored, dtype=torch.int64))).nonzero().flatten()
