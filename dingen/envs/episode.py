"""One episode, as environments produce it and readers find it."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Episode:
    """T steps of one task. Row t holds an observation, the action taken there and its reward."""

    observations: np.ndarray
    """[T, ...]"""
    actions: np.ndarray
    """[T, ...]"""
    rewards: np.ndarray
    """[T]. All are NaN if none were logged."""
    task: int = 0
    terminated: bool = False
    """Whether it reached a true end. Otherwise it was truncated, as by a time limit."""
    final_observation: np.ndarray | None = None
    """What followed the last action, if that is known."""
    is_prompt: bool = False
    """Whether it belongs to the task's separate set of demonstrations."""
