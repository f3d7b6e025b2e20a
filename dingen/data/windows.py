"""Cutting whole batches of windows out of a store with one gather a column."""

import math
from collections.abc import Callable
from typing import Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from dingen.data.cameras.gather import on_device
from dingen.data.store import STEP_COLUMNS, EpisodeStore
from dingen.rl.returns import returns_to_go

Batch: TypeAlias = dict[str, Tensor]
# Batch size -> batch. It draws from torch's global generator, which the loop seeds at each step.
Sampler: TypeAlias = Callable[[int], Batch]
Starts: TypeAlias = Literal["any", "whole", "tail", "best"]

_RANDOM_RANGE = 1 << 62
_BEST_STARTS = 0.05


def evenly(tasks: Tensor, count: int) -> Tensor:
    """Return `count` of these ids in a random order, with each as often as any other, give or take one."""
    shuffled = tasks[torch.randperm(len(tasks), device=tasks.device)]
    return shuffled[torch.arange(count, device=tasks.device) % len(shuffled)]


def random_integers(tasks: Tensor) -> Tensor:
    """Return a large random whole number for each id."""
    return torch.randint(_RANDOM_RANGE, tasks.shape, device=tasks.device)


class Windows:
    """Windows of `length` steps that never cross the end of an episode.

    `starts` says where one may begin: at "any" step, only where it fits "whole", only at the
    episode's "tail", or where it is among the episode's "best" twentieth by reward. A window that is cut
    short is padded on the side that `pad` names. With `lookahead`, each step also brings that many of the
    observations that follow it. `returns` [N] replaces the undiscounted returns to go. With `history`, a
    window brings that many observations up to its first, repeating the episode's first if there are too few.
    """

    def __init__(
        self,
        store: EpisodeStore,
        length: int,
        device: torch.device,
        starts: Starts = "any",
        lookahead: int = 0,
        pad: Literal["left", "right"] = "left",
        returns: np.ndarray | None = None,
        history: int = 0,
    ) -> None:
        self.device = device
        self.length = length
        self._lookahead = lookahead
        self._history = history
        self._pad = pad
        columns = {name: getattr(store, name) for name in STEP_COLUMNS}
        columns["returns_to_go"] = _returns_to_go(store) if returns is None else returns
        self._columns = {name: on_device(column, device) for name, column in columns.items()}
        # Every allowed start gets a number, task by task, so that a task's starts are one range.
        order = np.argsort(store.task_ids, kind="stable")
        lengths = store.lengths[order]
        last_whole = np.maximum(lengths - length, 0)
        first = last_whole if starts == "tail" else np.zeros_like(lengths)
        counts = lengths if starts == "any" else last_whole - first + 1
        self._best_starts = None
        if starts == "best":
            ranked = [
                _best_starts(store.rewards[store.offsets[e] : store.offsets[e + 1]], length) for e in order
            ]
            counts = np.array([len(ranking) for ranking in ranked])
            self._best_starts = torch.as_tensor(np.concatenate(ranked), device=device)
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
        return evenly(self.tasks, count)

    def draw(self, tasks: Tensor, tickets: Tensor | None = None) -> Batch:
        """Return a window for each id in `tasks` [B], every allowed start of the task being as likely.

        Each id must be one of the store's.
        `tickets` [B] are large whole numbers that decide the draw; by default they are random.
        The batch has `observations` [B, K, ...], `actions` [B, K, A], and, all [B, K], `rewards`,
        `returns_to_go`, `timesteps` and `mask`, which is true on real steps. With a lookahead of F it
        also has `future_observations` [B, K, F, ...] and `future_mask` [B, K, F], and with a history of P
        it has `history` [B, P, ...].
        """
        if tickets is None:
            tickets = random_integers(tasks)
        slots = torch.searchsorted(self.tasks, tasks)
        low, high = self._task_bounds[slots], self._task_bounds[slots + 1]
        numbers = low + tickets % (high - low)
        episodes = torch.searchsorted(self._episode_bounds, numbers, right=True)
        ranked = self._best_starts
        starts = (numbers + self._start_of_number[episodes] if ranked is None else ranked[numbers])[:, None]
        ends = torch.minimum(starts + self.length, self._lengths[episodes, None])
        timesteps = (ends - self.length if self._pad == "left" else starts) + torch.arange(
            self.length, device=self.device
        )
        mask = (timesteps >= starts) & (timesteps < ends)
        # Padding repeats the nearest real step.
        timesteps = timesteps.clamp(starts, ends - 1)
        rows = (self._first_rows[episodes, None] + timesteps).flatten()
        batch = {
            name: column.index_select(0, rows).unflatten(0, mask.shape)
            for name, column in self._columns.items()
        }
        if self._lookahead:
            ahead = timesteps[..., None] + torch.arange(1, self._lookahead + 1, device=self.device)
            lengths = self._lengths[episodes, None, None]
            rows = (self._first_rows[episodes, None, None] + torch.minimum(ahead, lengths - 1)).flatten()
            batch["future_observations"] = (
                self._columns["observations"].index_select(0, rows).unflatten(0, ahead.shape)
            )
            batch["future_mask"] = mask[..., None] & (ahead < lengths)
        if self._history:
            earlier = (starts + torch.arange(1 - self._history, 1, device=self.device)).clamp(min=0)
            batch["history"] = self._columns["observations"][self._first_rows[episodes, None] + earlier]
        return {**batch, "timesteps": timesteps, "mask": mask}


def _best_starts(rewards: np.ndarray, length: int) -> np.ndarray:
    """Return where an episode's best whole windows begin, the best first, and of equals the earlier."""
    sums = np.convolve(rewards.astype(np.float64), np.ones(min(length, len(rewards))), "valid")
    return np.argsort(-sums, kind="stable")[: math.ceil(_BEST_STARTS * len(sums))]


def _returns_to_go(store: EpisodeStore) -> np.ndarray:
    returns = np.empty(len(store.rewards), dtype=np.float32)
    for episodes, rows in store.chunks():
        offsets = store.offsets[episodes.start : episodes.stop + 1] - rows.start
        returns[rows] = returns_to_go(torch.tensor(store.rewards[rows]), torch.from_numpy(offsets)).numpy()
    return returns
