"""The base class of collectors whose every iteration learns from one fresh rollout."""

import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from dingen.data.windows import Batch
from dingen.sources.base import Collector


class Played(NamedTuple):
    """A rollout, and the values to log that came up in it."""

    columns: Batch
    """The first axis of each counts environments. All rollouts of a collector have the same shapes."""
    metrics: list[tuple[str, float]]
    is_stale: bool = False
    """Whether the weights have moved since it was played."""


class RolloutCollector(Collector):
    """Plays a rollout, and cuts it into minibatches.

    Of several ranks, each plays its share of the environments, and all then learn from the whole.
    """

    steps_per_rollout: int
    """The environment steps of one iteration, over all ranks."""
    played: Played | None = None
    """This rank's share of the rollout that is next to be learned from."""
    _metrics: tuple[tuple[str, float], ...] = ()
    _learning_since = 0.0

    def play(self, done: int) -> Played:
        """Act in this rank's environments. `done`, the iterations so far, seeds the rollout."""
        raise self.not_written("play")

    def minibatches(self, rollout: Batch, done: int, is_stale: bool) -> Iterable[Batch]:
        """Return what to learn from, in order. It must be the same on every rank."""
        raise self.not_written("minibatches")

    def gather(self, done: int) -> None:
        """Play the rollout."""
        self.played = self.play(done)

    def batches(self, done: int) -> Iterable[Batch]:
        """Join all ranks' rollouts, and return the minibatches."""
        played, self.played = self.played or self.play(done), None
        if self.world.size > 1:
            on_cpu = played._replace(columns={name: column.cpu() for name, column in played.columns.items()})
            shares = self.world.share_out(range(self.world.size), lambda _: on_cpu)
            columns = {name: torch.cat([share.columns[name] for share in shares]) for name in on_cpu.columns}
            metrics = [metric for share in shares for metric in share.metrics]
            played = Played(columns, metrics, any(share.is_stale for share in shares))
        self._metrics, self._learning_since = tuple(played.metrics), time.perf_counter()
        rollout = {name: column.to(self.policy.device) for name, column in played.columns.items()}
        minibatches = self.minibatches(rollout, done, played.is_stale)
        self.env_step += self.steps_per_rollout
        return minibatches

    def iterations_for(self, env_step: int) -> int:
        """Return the number of rollouts that hold that many steps."""
        return -(-env_step // self.steps_per_rollout)

    def take_metrics(self) -> list[tuple[str, float]]:
        """Return the last rollout's metrics, and the time that its updates took."""
        return [*self._metrics, ("seconds/update", time.perf_counter() - self._learning_since)]

    def state_dict(self) -> dict[str, Tensor]:
        """Return the step count. Episodes under way are not kept."""
        return {"env_step": torch.tensor(self.env_step)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Undo `state_dict`."""
        self.env_step = int(state["env_step"])
