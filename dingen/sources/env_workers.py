"""Stepping environments in subprocesses."""

from collections.abc import Sequence
from contextlib import closing
from multiprocessing.connection import Connection

import numpy as np

from dingen.cluster.child import LEAST_STARTING_SECONDS, Child, close_all
from dingen.envs.endless import EndlessEnvs, Outcome
from dingen.envs.family import EnvFamily

_SETTING = "collector.worker_timeout"


class WorkerEnvs:
    """`EndlessEnvs`, divided among worker processes. They give the same steps as one process would."""

    def __init__(
        self, family: EnvFamily, tasks: Sequence[int], seeds: Sequence[int], workers: int, timeout: float
    ) -> None:
        self._timeout = timeout
        self._shares = np.array_split(np.arange(len(seeds)), min(workers, len(seeds)))
        self._workers = [
            Child(f"Env worker {number}", _work, family, tasks, [seeds[index] for index in share])
            for number, share in enumerate(self._shares)
        ]

    def start(self) -> np.ndarray:
        """Begin the first episodes, and return their observations."""
        for worker in self._workers:
            worker.begin()
        timeout = max(self._timeout, LEAST_STARTING_SECONDS)
        return np.concatenate([worker.receive(timeout, _SETTING) for worker in self._workers])

    def step(self, chunks: np.ndarray) -> Outcome:
        """Execute the actions [N, E, ...] in turn, in all workers at once."""
        for worker, share in zip(self._workers, self._shares, strict=True):
            worker.send(chunks[share])
        outcomes = [worker.receive(self._timeout, _SETTING) for worker in self._workers]
        return Outcome(*map(np.concatenate, zip(*outcomes, strict=True)))

    def close(self) -> None:
        """End the workers."""
        close_all(self._workers)


def _work(connection: Connection, family: EnvFamily, tasks: Sequence[int], seeds: Sequence[int]) -> None:
    with closing(EndlessEnvs(family, tasks, seeds)) as envs:
        connection.send(envs.start())
        while True:
            connection.send(envs.step(connection.recv()))
