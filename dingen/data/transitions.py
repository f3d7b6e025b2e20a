"""Drawing single steps of a store, with what followed them."""

import numpy as np
import torch

from dingen.data.store import EpisodeStore
from dingen.data.windows import Batch
from dingen.errors import UserError
from dingen.utils.devices import as_tensor


class Steps:
    """Draws `observations` and `actions`, every step of every task being as likely."""

    def __init__(self, store: EpisodeStore, device: torch.device) -> None:
        self._observations = as_tensor(store.observations, device)
        self._actions = as_tensor(store.actions, device)

    def __call__(self, size: int) -> Batch:
        """Return a batch of that size."""
        return self._at(torch.randint(len(self._actions), (size,), device=self._actions.device))

    def _at(self, rows: torch.Tensor) -> Batch:
        return {
            "observations": self._observations.index_select(0, rows),
            "actions": self._actions.index_select(0, rows),
        }


class Transitions(Steps):
    """Draws single steps with their `rewards`, `next_observations` and `terminated`.

    `terminated` is false at a time limit. The last step of a truncated episode is drawn only if its final
    observation is known.
    """

    def __init__(self, store: EpisodeStore, device: torch.device) -> None:
        super().__init__(store, device)
        finals = store.final_observations
        counts = store.lengths - (~store.terminated & (finals is None))
        bounds = np.cumsum(counts)
        self._count = int(bounds[-1])
        if not self._count:
            raise UserError(
                f"{store.provenance.origin} has only truncated episodes of one step, so no step's next "
                "observation is known. Add next_observations, or check how the episodes are cut."
            )
        self._rewards = as_tensor(store.rewards, device)
        self._bounds = as_tensor(bounds, device)
        self._row_of_number = as_tensor(store.offsets[:-1] - (bounds - counts), device)
        self._last_rows = as_tensor(store.offsets[1:] - 1, device)
        self._terminated = as_tensor(store.terminated, device)
        self._finals = None if finals is None else as_tensor(finals, device)

    def __call__(self, size: int) -> Batch:
        """Return a batch of that size."""
        numbers = torch.randint(self._count, (size,), device=self._bounds.device)
        episodes = torch.searchsorted(self._bounds, numbers, right=True)
        rows = numbers + self._row_of_number[episodes]
        is_last = rows == self._last_rows[episodes]
        following = self._observations.index_select(0, rows + ~is_last)
        if self._finals is not None:
            ended = is_last.view(-1, *[1] * (following.dim() - 1))
            following = torch.where(ended, self._finals.index_select(0, episodes), following)
        return self._at(rows) | {
            "rewards": self._rewards[rows],
            "next_observations": following,
            "terminated": is_last & self._terminated[episodes],
        }
