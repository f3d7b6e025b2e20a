"""Drawing a few of a task's episodes in the order of their quality, as a learner might have played them."""

import numpy as np
import torch
from torch import Tensor

from dingen.data.cameras.gather import on_device
from dingen.data.store import EpisodeStore
from dingen.data.windows import Batch, evenly
from dingen.utils.system.devices import as_tensor


class Histories:
    """Every `stride`-th step of whole episodes, up to `length` steps of each.

    A task's episodes are ranked from the worst return to the best, or with `by_return` false as logged.
    """

    def __init__(
        self, store: EpisodeStore, length: int, stride: int, device: torch.device, by_return: bool = True
    ) -> None:
        order = np.lexsort((store.comparable_returns * by_return, store.task_ids))
        tasks, firsts = np.unique(store.task_ids[order], return_index=True)
        self.tasks = as_tensor(tasks, device)
        self._bounds = as_tensor(np.append(firsts, len(order)), device)
        self._first_rows = as_tensor(store.offsets[order], device)
        self._lengths = as_tensor(store.lengths[order], device)
        self._observations, self._actions, self._rewards = (
            on_device(column, device) for column in (store.observations, store.actions, store.rewards)
        )
        self._stride, self._steps = stride, stride * torch.arange(length, device=device)

    def draw(self, size: int, episodes: int) -> Batch:
        """Return `size` histories of that many episodes, in rising rank and evenly from all tasks.

        Half are drawn from all of a task's episodes. The others lie above a random rank, as the late
        episodes of a trial do.
        """
        slots = torch.searchsorted(self.tasks, evenly(self.tasks, size))
        low, high = self._bounds[slots, None], self._bounds[slots + 1, None]
        floors = (2 * torch.rand(size, 1, device=slots.device) - 1).clamp(min=0)
        quantiles = floors + (1 - floors) * torch.rand(size, episodes, device=slots.device).sort(1).values
        ranks = (low + (quantiles * (high - low)).long()).minimum(high - 1)
        return self._episodes(ranks, torch.randint(self._stride, ranks.shape, device=slots.device))

    def last(self, tasks: Tensor, episodes: int) -> Batch:
        """Return each task's highest episodes, then padding if it has too few. It draws no random number."""
        slots = torch.searchsorted(self.tasks, tasks)
        low, high = self._bounds[slots, None], self._bounds[slots + 1, None]
        ranks = (high - episodes).maximum(low) + torch.arange(episodes, device=slots.device)
        batch = self._episodes(ranks.minimum(high - 1), torch.zeros_like(ranks))
        return batch | {"mask": batch["mask"] & (ranks < high)[..., None]}

    def _episodes(self, ranks: Tensor, offsets: Tensor) -> Batch:
        """Return steps [B, E, L, ...], with the action and the reward before each, where `timesteps` > 0."""
        lengths = self._lengths[ranks, None]
        timesteps = offsets[..., None] % lengths + self._steps
        rows = self._first_rows[ranks, None] + timesteps.minimum(lengths - 1)
        earlier = rows - (timesteps > 0).long()
        return {
            "observations": self._observations[rows],
            "actions": self._actions[rows],
            "last_actions": self._actions[earlier],
            "last_rewards": self._rewards[earlier],
            "timesteps": timesteps,
            "mask": timesteps < lengths,
        }
