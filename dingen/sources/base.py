"""The base classes of sources, and the source of logged data."""

import copy
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from dingen.cluster.world import ALONE, World
from dingen.config.base import Component
from dingen.tasks.episodes.dataset import TrainingData
from dingen.data.windows import Batch, Sampler
from dingen.envs.family import TaskFamily
from dingen.errors import UserError
from dingen.policies.base import Policy


class Source:
    """Gives the loop the batches of each training iteration. Most give one, and write `next_batch`."""

    env_step = 0
    """Environment steps taken for training so far."""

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
        raise NotImplementedError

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


class OfflineSource(Source):
    """Gives batches of data that is already there."""

    def iterations_for(self, env_step: int) -> int:
        """Refuse, since no environment is stepped."""
        raise UserError(
            "--env-step (pipeline.env_step) is set, but this policy learns from logged data and takes no "
            "environment steps. Use --train-iter."
        )


class DatasetSource(OfflineSource):
    """Batches of logged data. It has no state: a batch depends only on the seed and the iteration."""

    def __init__(self, policy: Policy, data: TrainingData, on_device: bool = True) -> None:
        self._sample = policy.sampler(data) if on_device else _sent_ahead(policy, data)
        self._batch_size = policy.config.learn.batch_size

    def next_batch(self, done: int) -> Batch:
        """Draw a batch with the policy's sampler."""
        return self._sample(self._batch_size)


def _sent_ahead(policy: Policy, data: TrainingData) -> Sampler:
    """Draw on the CPU, and copy from pinned memory on a second stream while the GPU is at the step before."""
    # A sampler works where its policy is, so a copy on the CPU makes one that leaves the data there.
    sample, device = copy.deepcopy(policy).cpu().sampler(data), policy.device
    copying = torch.cuda.Stream(device)

    def send(size: int) -> Batch:
        with torch.cuda.stream(copying):
            batch = {
                key: rows.pin_memory().to(device, non_blocking=True) for key, rows in sample(size).items()
            }
        computing = torch.cuda.current_stream(device)
        computing.wait_stream(copying)
        for rows in batch.values():
            rows.record_stream(computing)
        return batch

    return send


class Collector(Source, Component):
    """A source that gathers its batches from live environments of the training tasks."""

    kind = "collector"
    world: World = ALONE

    class Config(Component.Config):
        """Settings of every collector."""

        all_tasks: bool = False
        """Collect from held-out tasks too, as a behaviour policy must. The score then says "seen tasks"."""

    def __init__(
        self, config: Config, family: TaskFamily, tasks: Sequence[int], policy: Policy, seed: int
    ) -> None:
        self.config = config
        self.family = family
        self.tasks = list(tasks)
        self.policy = policy
        self.seed = seed

    def join(self, world: World) -> None:
        """Become one rank's collector, before the first batch. All ranks must give the same batches."""
        self.world = world
