"""Drawing single steps of a store, with what followed them."""

import numpy as np
import torch
from torch import Tensor

from dingen.data.cameras.gather import on_device
from dingen.data.store import EpisodeStore
from dingen.data.windows import Batch, evenly, random_integers
from dingen.errors import UserError
from dingen.utils.system.devices import as_tensor
from dingen.utils.system.memory import take_rows


class Steps:
    """Draws `observations` and `actions`, every step of every task being as likely."""

    def __init__(self, store: EpisodeStore, device: torch.device) -> None:
        self._observations = on_device(store.observations, device)
        self._actions = as_tensor(store.actions, device)

    def __call__(self, size: int) -> Batch:
        """Return a batch of that size."""
        return self._at(torch.randint(len(self._actions), (size,), device=self._actions.device))

    def _at(self, rows: Tensor) -> Batch:
        return {
            "observations": self._observations.index_select(0, rows),
            "actions": self._actions.index_select(0, rows),
        }


class Transitions(Steps):
    """Draws single steps with their `rewards`, `next_observations`, `terminated` and `truncated`.

    At a time limit only `truncated` is true. The last step of a truncated episode is drawn only if its
    final observation is known. At an episode's last step, `next_actions` repeats the action.
    """

    def __init__(self, store: EpisodeStore, device: torch.device, with_next_actions: bool = False) -> None:
        super().__init__(store, device)
        self._with_next_actions = with_next_actions
        finals = store.final_observations
        # Every step that can be drawn gets a number, task by task, so that a task's steps are one range.
        order = np.argsort(store.task_ids, kind="stable")
        counts = transition_counts(store)[order]
        bounds = np.cumsum(counts)
        self._count = int(bounds[-1])
        if not self._count:
            raise UserError(
                f"{store.provenance.origin} has only truncated episodes of one step, so no step's next "
                "observation is known. Add next_observations, or check how the episodes are cut."
            )
        tasks, firsts = np.unique(store.task_ids[order][counts > 0], return_index=True)
        self.tasks = as_tensor(tasks, device)
        """The ids of the tasks that have a step to draw."""
        self._task_bounds = as_tensor(np.append((bounds - counts)[counts > 0][firsts], bounds[-1]), device)
        self._order = as_tensor(order, device)
        self._rewards = as_tensor(store.rewards, device)
        self._bounds = as_tensor(bounds, device)
        self._row_of_number = as_tensor(store.offsets[order] - (bounds - counts), device)
        self._last_rows = as_tensor(store.offsets[1:][order] - 1, device)
        self._terminated = as_tensor(store.terminated[order], device)
        self._finals = None if finals is None else on_device(take_rows(finals, order), device)

    def __call__(self, size: int) -> Batch:
        """Return a batch of that size, every step of every task being as likely."""
        return self._numbered(torch.randint(self._count, (size,), device=self._bounds.device))

    def once_each(self, most: int) -> Batch:
        """Return every step, or `most` at random, with the place in the store of each one's `episodes`."""
        numbers = torch.randperm(self._count, device=self._bounds.device)[:most]
        places = torch.searchsorted(self._bounds, numbers, right=True)
        return self._numbered(numbers) | {"episodes": self._order[places]}

    def even_tasks(self, count: int) -> Tensor:
        """Return `count` task ids, with every task as often as any other, give or take one."""
        return evenly(self.tasks, count)

    def draw(self, tasks: Tensor, length: int | None = None) -> Batch:
        """Return a step of each id in `tasks` [B], or with `length` a window of them, as [B, K, ...].

        A window runs on through the task's episodes in their logged order, and its end flags tell where
        one gives way to the next. Its `mask` [B, K] is false only where the task has fewer than K steps.
        """
        slots = torch.searchsorted(self.tasks, tasks)
        low, high = self._task_bounds[slots], self._task_bounds[slots + 1]
        starts = low + random_integers(tasks) % (high - low - (length or 1) + 1).clamp(min=1)
        if length is None:
            return self._numbered(starts)
        numbers = starts[:, None] + torch.arange(length, device=starts.device)
        return self._windows(numbers.minimum(high[:, None] - 1), numbers < high[:, None])

    def spread(self, tasks: Tensor, most: int) -> Batch:
        """Return the steps of each id in `tasks` [B] in order, or `most` evenly spaced ones, as [B, K, ...].

        It draws no random number. The `mask` is false past a task's steps, and for a task that has none.
        """
        slots = torch.searchsorted(self.tasks, tasks).clamp(max=len(self.tasks) - 1)
        low, high = self._task_bounds[slots, None], self._task_bounds[slots + 1, None]
        counts = (high - low).clamp(max=most)
        places = torch.arange(int(counts.max()), device=tasks.device)
        numbers = (low + places * (high - low) // counts).minimum(high - 1)
        return self._windows(numbers, (places < counts) & (self.tasks[slots] == tasks)[:, None])

    def _windows(self, numbers: Tensor, mask: Tensor) -> Batch:
        steps = self._numbered(numbers.flatten())
        return {key: rows.unflatten(0, numbers.shape) for key, rows in steps.items()} | {"mask": mask}

    def _numbered(self, numbers: Tensor) -> Batch:
        episodes = torch.searchsorted(self._bounds, numbers, right=True)
        rows = numbers + self._row_of_number[episodes]
        is_last, terminates = rows == self._last_rows[episodes], self._terminated[episodes]
        following = self._observations.index_select(0, rows + ~is_last)
        if self._finals is not None:
            ended = is_last.view(-1, *[1] * (following.dim() - 1))
            following = torch.where(ended, self._finals.index_select(0, episodes), following)
        steps = self._at(rows)
        if self._with_next_actions:
            steps["next_actions"] = self._actions.index_select(0, rows + ~is_last)
        return steps | {
            "rewards": self._rewards[rows],
            "next_observations": following,
            "terminated": is_last & terminates,
            "truncated": is_last & ~terminates,
        }


def transition_counts(store: EpisodeStore) -> np.ndarray:
    """Return how many steps of each episode `Transitions` can draw."""
    return store.lengths - (~store.terminated & ~store.has_final)
