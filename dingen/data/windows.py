"""Cutting whole batches of windows out of a store with one gather a column."""

from collections.abc import Callable
from typing import Literal, TypeAlias

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from dingen.config.base import Section
from dingen.data.store import EpisodeStore
from dingen.rl.returns import returns_to_go

Batch: TypeAlias = dict[str, Tensor]
# Batch size -> batch. It draws from torch's global generator, which the loop seeds at each step.
Sampler: TypeAlias = Callable[[int], Batch]
Starts: TypeAlias = Literal["any", "whole", "tail"]

_TICKETS = 1 << 62


class OpeningsConfig(Section):
    """Extra weight on the first steps of episodes.

    They are few, yet they decide a meta-RL episode: until the task shows in the state, only the
    demonstration can tell what to do.
    """

    share: float = Field(0.0, ge=0, le=1)
    """The share of training windows that are made to start in an episode's opening steps."""
    steps: int = Field(20, ge=1)
    """How many steps count as the opening."""

    def limits(self, tasks: Tensor) -> Tensor | None:
        """Return `before` for `Windows.draw`."""
        if not self.share:
            return None
        return torch.where(torch.rand(tasks.shape, device=tasks.device) < self.share, self.steps, _TICKETS)


class Windows:
    """Windows of `length` steps that never cross the end of an episode.

    `starts` says where one may begin: at "any" step, only where it fits "whole", or only at the
    episode's "tail". A window that is cut short is padded on the left.
    """

    def __init__(
        self, store: EpisodeStore, length: int, device: torch.device, starts: Starts = "any"
    ) -> None:
        self.device = device
        self.length = length
        rewards, offsets = torch.from_numpy(store.rewards), torch.from_numpy(store.offsets)
        self._columns = {
            "observations": torch.from_numpy(store.observations).to(device),
            "actions": torch.from_numpy(store.actions).to(device),
            "rewards": rewards.to(device),
            "returns_to_go": returns_to_go(rewards, offsets).to(device),
        }
        # Every allowed start gets a number, task by task, so that a task's starts are one range.
        order = np.argsort(store.task_ids, kind="stable")
        lengths = store.lengths[order]
        last_whole = np.maximum(lengths - length, 0)
        first = last_whole if starts == "tail" else np.zeros_like(lengths)
        counts = lengths if starts == "any" else last_whole - first + 1
        bounds = np.concatenate([[0], np.cumsum(counts)])
        tasks, first_episodes = np.unique(store.task_ids[order], return_index=True)
        self.tasks = torch.as_tensor(tasks, device=device)
        self._task_bounds = torch.as_tensor(bounds[[*first_episodes, len(store)]], device=device)
        self._episode_bounds = torch.as_tensor(bounds[1:], device=device)
        self._start_of_number = torch.as_tensor(first - bounds[:-1], device=device)
        self._first_rows = torch.as_tensor(store.offsets[order], device=device)
        self._lengths = torch.as_tensor(lengths, device=device)

    def even_tasks(self, count: int) -> Tensor:
        """Return `count` task ids, with every task as often as any other, give or take one."""
        shuffled = self.tasks[torch.randperm(len(self.tasks), device=self.device)]
        return shuffled[torch.arange(count, device=self.device) % len(shuffled)]

    def draw(self, tasks: Tensor, tickets: Tensor | None = None, before: Tensor | None = None) -> Batch:
        """Return a window for each id in `tasks` [B], every allowed start of the task being as likely.

        `tickets` [B] are large whole numbers that decide the draw; by default they are random.
        `before` [B] folds each start into that many opening steps of its episode.
        The batch has `observations` [B, K, ...], `actions` [B, K, A], and, all [B, K], `rewards`,
        `returns_to_go`, `timesteps` and `mask`, which is true on real steps.
        """
        if tickets is None:
            tickets = torch.randint(_TICKETS, tasks.shape, device=self.device)
        slots = torch.searchsorted(self.tasks, tasks)
        low, high = self._task_bounds[slots], self._task_bounds[slots + 1]
        numbers = low + tickets % (high - low)
        episodes = torch.searchsorted(self._episode_bounds, numbers, right=True)
        starts = (numbers + self._start_of_number[episodes])[:, None]
        if before is not None:
            starts = starts % before[:, None]
        ends = torch.minimum(starts + self.length, self._lengths[episodes, None])
        timesteps = ends - self.length + torch.arange(self.length, device=self.device)
        mask = timesteps >= starts
        # Padding repeats the first real step.
        timesteps = torch.maximum(timesteps, starts)
        rows = (self._first_rows[episodes, None] + timesteps).flatten()
        batch = {
            name: column.index_select(0, rows).unflatten(0, mask.shape)
            for name, column in self._columns.items()
        }
        return {**batch, "timesteps": timesteps, "mask": mask}
