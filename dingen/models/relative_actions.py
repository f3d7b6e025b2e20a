"""Actions as offsets from a part of the observation, such as a target pose from the present one."""

import logging
import math
from typing import Annotated, TypeAlias

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from dingen.data.store import EpisodeStore
from dingen.envs.camera_rows import columns_of
from dingen.envs.spec import Spec
from dingen.errors import UserError, suggest

_Column: TypeAlias = Annotated[int, Field(ge=0)]
Origin: TypeAlias = _Column | str | list[_Column | None]

_log = logging.getLogger(__name__)


class RelativeActions(nn.Module):
    """Maps an action's offset from its origin into [-1, 1], where 0 is the mean of the logged offsets.

    So a network that has learned nothing, or is held back by weight decay, gives the best constant offset.
    Actions are [N, ..., A], and each row has the origin of its observation [N, *shape].
    """

    centre: Tensor
    radius: Tensor
    gain: Tensor
    """What gives scaled offsets a standard deviation of 1. Most are far smaller than the largest, and would
    drown in a diffusion's noise without it."""
    columns: Tensor
    is_relative: Tensor
    bounds: Tensor

    def __init__(self, spec: Spec, origin: Origin) -> None:
        super().__init__()
        columns, self._is_whole = _columns(spec, origin), spec.whole_actions
        self.register_buffer("centre", torch.zeros(len(columns)))
        self.register_buffer("radius", torch.ones(len(columns)))
        self.register_buffer("gain", torch.ones(len(columns)))
        for name, values in (
            ("columns", [column or 0 for column in columns]),
            ("is_relative", [column is not None for column in columns]),
            ("bounds", [spec.action_low, spec.action_high]),
        ):
            self.register_buffer(name, torch.tensor(values), persistent=False)

    def fit(self, store: EpisodeStore, horizon: int) -> None:
        """Measure the offsets from each logged observation to the next `horizon` actions."""
        columns, is_relative, bounds = (
            t.cpu().numpy() for t in (self.columns, self.is_relative, self.bounds)
        )
        origins = columns_of(store.observations, columns) * is_relative
        rows, lasts = np.arange(len(origins)), np.repeat(store.offsets[1:] - 1, store.lengths)
        actions, least, most, means, variances = store.actions.clip(*bounds), np.inf, -np.inf, [], []
        for ahead in range(horizon):
            offsets = actions[np.minimum(rows + ahead, lasts)] - origins
            least, most = np.minimum(least, offsets.min(0)), np.maximum(most, offsets.max(0))
            means.append(offsets.mean(0, dtype=np.float64))
            variances.append(offsets.var(0, dtype=np.float64))
        if (actions - origins).var(0).sum() > actions.var(0).sum():
            _log.warning(
                "The actions vary more as offsets from the columns %s than as they are. Check that "
                "policy.relative_to names the positions that the actions are targets for.",
                columns[is_relative].tolist(),
            )
        mean, std = np.mean(means, 0), np.sqrt(np.mean(variances, 0) + np.var(means, 0))
        radius = np.maximum(most - mean, mean - least)
        self.gain.copy_(
            torch.as_tensor(np.divide(radius, std, out=np.ones_like(std), where=radius * std > 0))
        )
        self.centre.copy_(torch.as_tensor(mean))
        self.radius.copy_(torch.as_tensor(radius).clamp(min=torch.finfo(torch.float32).tiny))

    def forward(self, raw: Tensor, observations: Tensor) -> Tensor:
        """Scale raw actions, clipping those out of bounds as the environment would."""
        offsets = self._bounded(raw) - self._origins(observations, raw)
        return ((offsets - self.centre) / self.radius).clamp(-1, 1)

    def restore(self, unit: Tensor, observations: Tensor) -> Tensor:
        """Return actions within the environment's bounds."""
        raw = self._bounded(unit.clamp(-1, 1) * self.radius + self.centre + self._origins(observations, unit))
        return raw.round() if self._is_whole else raw

    def _bounded(self, raw: Tensor) -> Tensor:
        return raw.clamp(self.bounds[0], self.bounds[1])

    def _origins(self, observations: Tensor, actions: Tensor) -> Tensor:
        origins = observations.flatten(1)[:, self.columns] * self.is_relative
        return origins[:, None] if actions.dim() == 3 else origins


def relative_actions(spec: Spec, origin: Origin | None) -> RelativeActions | None:
    """Build what `policy.relative_to` asks for, if it is set."""
    return None if origin is None else RelativeActions(spec, origin)


def _columns(spec: Spec, origin: Origin) -> list[int | None]:
    """Return the observation's column for each entry of the action."""
    setting, size = f"policy.relative_to is {origin!r}", spec.action_size
    if spec.discrete:
        raise UserError(f"{setting}, but the actions are discrete. Leave it out.")
    if isinstance(origin, str):
        if origin not in (parts := dict(spec.observation_parts)):
            fix = suggest(origin, parts) if parts else "Give the number of the first column, such as 0."
            raise UserError(f"{setting}, which is no part of the observation. {fix}")
        columns = spec.layout.columns[origin]
        origin = list(range(columns.start, columns.stop))
    elif isinstance(origin, int):
        origin = list(range(origin, origin + size))
    if len(origin) != size:
        raise UserError(
            f"{setting}, which is {len(origin)} columns, but an action has {size} entries. List a column for "
            "each, or null for one that stays absolute."
        )
    if max(column or 0 for column in origin) >= (width := math.prod(spec.observation_shape)):
        raise UserError(
            f"{setting}, but an action has {size} entries, and the observation has only the columns 0 to "
            f"{width - 1}. Choose among those."
        )
    return origin
