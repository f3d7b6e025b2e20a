"""Masks of one agent's legal actions, which are columns of its observation."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from dingen.data.store import EpisodeStore
from dingen.envs.camera_rows import columns_of
from dingen.envs.spec import Spec
from dingen.errors import UserError
from dingen.models.scalers import OneHotActions
from dingen.models.team import masked

_PART = "action_mask"


class ActionMask(nn.Module):
    """Rules out illegal choices. With no `columns`, they are those of a part named `action_mask`, if any."""

    columns: Tensor

    def __init__(self, spec: Spec, columns: Sequence[int] | None) -> None:
        super().__init__()
        self._spec, width = spec, math.prod(spec.observation_shape)
        if columns and not spec.discrete:
            raise UserError("policy.mask_columns is set, but the actions are continuous. Remove it.")
        source = f"The observation's {_PART}" if columns is None else "policy.mask_columns"
        self._columns = list(_columns_of_part(spec) if columns is None else columns)
        fits = len(self._columns) == spec.action_size and max(self._columns) < width
        if self._columns and not fits:
            raise UserError(
                f"{source} has the columns {self._columns}, but there are {spec.action_size} actions, from "
                f"{spec.action_low[0]:g} to {spec.action_high[0]:g}. With no simulator, that is the logged "
                f"range. In policy.mask_columns, list a column from 0 to {width - 1} for each, or [] for no "
                "mask."
            )
        self.register_buffer("columns", torch.tensor(self._columns, dtype=torch.int64), persistent=False)

    def forward(self, logits: Tensor, observations: Tensor) -> Tensor:
        """Return logits [B, A] under which no action is taken that raw observations [B, ...] forbid."""
        return masked(logits, observations.flatten(1)[:, self.columns] > 0 if self._columns else None)

    def check(self, store: EpisodeStore) -> None:
        """Raise UserError if a logged action is illegal, which is how a wrong or inverted mask shows."""
        if not self._columns:
            return
        taken = OneHotActions(self._spec)(torch.tensor(store.actions)).numpy() > 0
        legal = columns_of(store.observations, self._columns) > 0
        if len(rows := np.flatnonzero((taken & ~legal).any(1))):
            episode = int(np.searchsorted(store.offsets, rows[0], side="right")) - 1
            raise UserError(
                f"{store.provenance.origin} has {len(rows)} actions that their mask forbids, the first at "
                f"step {rows[0] - store.offsets[episode]} of training episode {episode}. A mask is above 0 "
                "where an action is legal. Correct the logs, or set policy.mask_columns to other columns or "
                "to []."
            )


def _columns_of_part(spec: Spec) -> range:
    columns = spec.layout.columns.get(_PART) if spec.discrete else None
    return range(columns.start, columns.stop) if columns else range(0)
