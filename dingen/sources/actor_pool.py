"""Sebulba's source: actor processes play rollouts while the learner trains (Hessel et al., 2021).

The learner orders rollout n when it begins iteration n - max_lag, and puts its weights into the slot that
the rollout will come back in. So staleness and memory are bounded without dropping anything, no lock can
die with its holder, and a seed gives the same run whatever the timing.
"""

import copy
import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch
from torch import Tensor

from dingen.cluster.child import LEAST_STARTING_SECONDS, Child, close_all
from dingen.cluster.world import World
from dingen.data.windows import Batch
from dingen.errors import TrainingError
from dingen.policies.algorithm import Algorithm
from dingen.sources.base import Source
from dingen.sources.rollouts import Played, RolloutCollector
from dingen.utils.seeds import derive_seed
from dingen.utils.system.allocator import reuse_freed_memory
from dingen.utils.system.devices import seed_torch
from dingen.utils.system.shared_tensors import Layout, Slot, layout_of

_log = logging.getLogger(__name__)


class _Order(NamedTuple):
    """It is small, so that sending one never waits for a busy actor."""

    number: int
    version: int
    """The iterations that the weights have been through."""


class _Delivery(NamedTuple):
    version: int
    columns: Layout
    metrics: list[tuple[str, float]]


class ActorPool(Source):
    """Lets one copy of `collector` on each of `devices` play in turn. The original does the rest."""

    def __init__(
        self,
        collector: RolloutCollector,
        devices: Sequence[torch.device],
        max_lag: int,
        timeout: float,
        restarts: int,
    ) -> None:
        self._collector, self._devices = collector, devices
        self._max_lag, self._timeout, self._restarts_left = max_lag, timeout, restarts
        self._actors: list[Child] = []
        self._has_delivered: set[int] = set()
        self._slots: list[Slot] = []
        self._next_order = self._total = 0

    @property
    def env_step(self) -> int:  # type: ignore[override]
        """The steps of the rollouts that have been learned from."""
        return self._collector.env_step

    def open(self, done: int, total: int) -> None:
        """Start the actors, and order the first rollouts."""
        self._next_order, self._total = done, total
        if done < total:
            self._slots = [Slot() for _ in range(self._max_lag + 1)]
            for index in range(len(self._devices)):
                self._actors.append(self._start(index))
            for actor in self._actors:
                actor.begin()
            self._order_ahead(done)

    def gather(self, done: int) -> None:
        """Order a further rollout with the newest weights, and wait for this iteration's."""
        self._order_ahead(done)
        began = time.perf_counter()
        delivery = self._receive(done)
        waited = time.perf_counter() - began
        waits = [("policy_lag", done - delivery.version), ("seconds/learner_wait", waited)]
        columns = self._slot(done).read(delivery.columns)
        self._collector.played = Played(columns, [*delivery.metrics, *waits], delivery.version < done)

    def _order_ahead(self, done: int) -> None:
        while self._next_order < min(done + self._max_lag + 1, self._total):
            self._order(self._next_order, done)
            self._next_order += 1

    def _order(self, number: int, version: int) -> None:
        self._slot(number).write(_moving_weights(self._collector.policy))
        self._actors[number % len(self._actors)].send(_Order(number, version))

    def _slot(self, number: int) -> Slot:
        return self._slots[number % len(self._slots)]

    def _receive(self, done: int) -> _Delivery:
        index = done % len(self._actors)
        while True:
            timeout = self._timeout + LEAST_STARTING_SECONDS * (index not in self._has_delivered)
            try:
                delivery = self._actors[index].receive(timeout, "pipeline.sebulba.actor_timeout")
            except TrainingError as error:
                if not self._restarts_left:
                    raise
                self._restart(index, done, error)
            else:
                self._has_delivered.add(index)
                return delivery

    def _restart(self, index: int, done: int, error: TrainingError) -> None:
        self._restarts_left -= 1
        _log.warning("%s It is restarted with fresh episodes (%d restarts left).", error, self._restarts_left)
        self._actors[index].close(deadline=0.0)
        self._actors[index] = self._start(index)
        self._actors[index].begin()
        self._has_delivered.discard(index)
        for number in range(done, self._next_order, len(self._actors)):
            self._order(number, done)

    def _start(self, index: int) -> Child:
        world, collector = self._collector.world, copy.copy(self._collector)
        collector.policy = copy.deepcopy(collector.policy).cpu()
        collector.world = World(world.rank, world.size)
        name = f"Actor {index}" + (f" of learner {world.rank}" if world.size > 1 else "")
        descriptors = [slot.descriptor for slot in self._slots]
        return Child(name, _act, collector, self._devices[index], descriptors, descriptors=descriptors)

    def batches(self, done: int) -> Iterable[Batch]:
        """Return the collector's minibatches of the gathered rollout."""
        return self._collector.batches(done)

    def after_updates(self) -> None:
        """Tell the collector."""
        self._collector.after_updates()

    def iterations_for(self, env_step: int) -> int:
        """Ask the collector."""
        return self._collector.iterations_for(env_step)

    def take_metrics(self) -> list[tuple[str, float]]:
        """Return the collector's metrics, with the lag and the waits."""
        return self._collector.take_metrics()

    def state_dict(self) -> dict[str, Tensor]:
        """Return the collector's state. Rollouts on their way are not kept."""
        return self._collector.state_dict()

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Undo `state_dict`."""
        self._collector.load_state_dict(state)

    def close(self) -> None:
        """End the actors, and free the shared memory."""
        close_all(self._actors)
        self._collector.close()
        while self._slots:
            self._slots.pop().close()


def _moving_weights(policy: Algorithm) -> dict[str, Tensor]:
    frozen = {name for name, parameter in policy.named_parameters() if not parameter.requires_grad}
    return {name: tensor for name, tensor in policy.state_dict().items() if name not in frozen}


def _act(
    connection: Connection, collector: RolloutCollector, device: torch.device, descriptors: list[int]
) -> None:
    """Be an actor: play each rollout that is ordered, until the learner hangs up."""
    torch.set_num_threads(1)
    reuse_freed_memory()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    policy, slots = collector.policy.to(device).eval(), [Slot(descriptor) for descriptor in descriptors]
    policy.uses_cuda_graphs &= device.type == "cuda"
    layout = layout_of(_moving_weights(policy))
    with closing(collector):
        while True:
            began = time.perf_counter()
            order: _Order = connection.recv()
            waited, slot = time.perf_counter() - began, slots[order.number % len(slots)]
            policy.load_state_dict(slot.read(layout), strict=False)
            seed_torch(derive_seed(collector.seed, "actor", collector.world.rank, order.number), device)
            columns, metrics, _ = collector.play(order.number)
            connection.send(
                _Delivery(order.version, slot.write(columns), [*metrics, ("seconds/actor_wait", waited)])
            )
