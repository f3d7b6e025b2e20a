"""The base classes of sources."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from dingen.cluster.world import ALONE, World
from dingen.config.base import Component
from dingen.data.windows import Batch, Sampler


class Source(Component):
    """Gives the loop the batches of each training iteration. Most give one, and write `next_batch`."""

    kind = "collector"
    world: World = ALONE
    is_online = True
    """Whether the policy acts to make its batches."""
    reads_logs = False
    """Whether it draws from the task's data. The task then sets `logged`, before the first batch."""
    logged: Sampler
    env_step = 0
    """Environment steps taken for training so far."""

    def __init__(self, config: Any, family: Any, tasks: Sequence[int], policy: Any, seed: int) -> None:
        self.config = config
        self.family = family
        self.tasks = list(tasks)
        self.policy = policy
        self.seed = seed

    def join(self, world: World) -> None:
        """Become one rank's source, before the first batch. All ranks must give the same batches."""
        self.world = world

    def open(self, done: int, total: int) -> None:
        """Run once before a run's iterations, of which `done` of `total` lie behind it."""

    def gather(self, done: int) -> None:
        """Do any long wait for the next batches. A signal may cut it short, so it changes nothing saved."""

    def next_batch(self, done: int) -> Batch:
        """Return the batch that follows `done` iterations."""
        raise NotImplementedError

    def batches(self, done: int) -> Iterable[Batch]:
        """Return all batches of that iteration. Whatever may fail must happen before this returns."""
        return (self.next_batch(done),)

    def after_updates(self) -> None:
        """Run once the learner is done with those batches."""

    def iterations_for(self, env_step: int) -> int:
        """Return the number of iterations by which that many environment steps have been taken."""
        raise self.not_written("iterations_for")

    def take_metrics(self) -> list[tuple[str, float]]:
        """Return the values to log that have come up since the last call."""
        return []

    def state_dict(self) -> dict[str, Tensor]:
        """Return what a checkpoint must keep."""
        return {}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Undo `state_dict`."""

    def close(self) -> None:
        """Release environments and processes."""


class Collector(Source):
    """A source that gathers its batches from live environments of the training tasks."""

    class Config(Source.Config):
        """Settings of every collector."""

        all_tasks: bool = False
        """Collect from held-out tasks too, as a behaviour policy must. The score then says "seen tasks"."""
