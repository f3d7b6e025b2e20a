"""Training several seeds side by side on a CPU, each in a process of its own."""

import io
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr
from multiprocessing.connection import Connection, wait

import click
import torch

from dingen.cli.messages import errors_as_messages, notices
from dingen.cluster.child import Child, close_all
from dingen.errors import TrainingError, UserError
from dingen.modes.base import Job
from dingen.registry import PIPELINE_REGISTRY
from dingen.run.result import Result
from dingen.utils.system.devices import choose_device
from dingen.utils.system.memory import memory_limit, peak_memory
from dingen.utils.system.signals import SIGNALLED, StopSignals
from dingen.utils.system.threads import cores_for

# A shorter run is over before another process has started.
_LEAST_ITERATIONS = 500
# What training takes, over what its process held once the data and the model were loaded.
_GROWTH = 2
_POLL_SECONDS = 0.1


def seeds_at_once(seeds: int, cores: int, threads: int) -> int:
    """Return how many to run together. A few too many share the cores, or the last would run alone."""
    room = max(cores // threads, 1)
    return seeds if seeds < 2 * room else room


def gains_from_processes(jobs: Sequence[Job]) -> bool:
    """Tell whether these serial runs are long, on a CPU, and have the cores to run side by side."""
    settings = jobs[0].config.pipeline
    return (
        os.name == "posix"
        and (settings.train_iter or _LEAST_ITERATIONS) >= _LEAST_ITERATIONS
        and seeds_at_once(len(jobs), cores_for(None), settings.threads or 1) > 1
        and choose_device(settings.device, "pipeline.device").type == "cpu"
    )


class SideBySide:
    """The first seed loads alone, and so fills the cache and shows how much memory a run takes."""

    def __init__(self, jobs: Sequence[Job], debug: bool) -> None:
        self.results: dict[int, Result] = {}
        """By seed."""
        self.status = 0
        """What the command should exit with."""
        self._jobs, self._waiting, self._debug = jobs, list(jobs), debug
        self._running: dict[Child, int] = {}
        self._room: int | None = None
        self._signal = 0

    def run(self) -> None:
        """Train them. If the first cannot load, all are left to this process, which can tell why."""
        with StopSignals() as signals:
            try:
                while self._running or self._waiting:
                    if signals.received and not self._signal:
                        self._signal = signals.received
                        self._end_with(SIGNALLED + signals.received)
                        for child in self._running:
                            child.pass_signal(signals.received)
                    if self._waiting and len(self._running) < (self._room or 1):
                        self._start(self._waiting.pop(0))
                    ready = wait([child.connection for child in self._running], _POLL_SECONDS)
                    for child in [child for child in self._running if child.connection in ready]:
                        self._listen(child)
            finally:
                close_all(list(self._running))

    def _start(self, job: Job) -> None:
        name = f"The process of seed {job.config.seed}"
        try:
            child = Child(name, _train, job, cores_for(None), self._room is None, self._debug)
        except UserError:
            self._end_with(0)
            return
        self._running[child] = job.config.seed
        child.begin()

    def _listen(self, child: Child) -> None:
        seed = self._running[child]
        try:
            kind, content = child.receive()
        except (TrainingError, UserError) as error:
            kind, content = "status", 1
            if error.__cause__ and self._room:
                # What no message explains keeps its traceback, as it does in one process.
                click.echo(str(error.__cause__), err=True, nl=False)
            elif self._room and not self._signal:
                fix = "Add --resume to continue. If memory ran out, train one seed at a time."
                click.echo(f"Error: {error} {fix}", err=True)
        if kind == "line":
            click.echo(f"Seed {seed}: {content}" if self._room else content, err=True)
        elif kind == "loaded" and self._signal:
            # It was still starting, and so deaf to the signal.
            child.pass_signal(self._signal)
        elif kind == "loaded":
            child.send(self._threads_after_loading(content))
        else:
            close_all([child])
            del self._running[child]
            if kind == "result":
                self.results[seed] = content
            else:
                self._end_with(content if self._room or content > SIGNALLED else 0)

    def _threads_after_loading(self, size: int) -> int:
        cores, threads = cores_for(None), self._jobs[0].config.pipeline.threads
        if self._room is None:
            fitting = max(memory_limit() // (_GROWTH * size), 1)
            self._room = min(seeds_at_once(len(self._jobs), cores, threads or 1), fitting)
            click.echo(f"Training {len(self._jobs)} seeds, {self._room} at a time.", err=True)
        return threads or max(cores // self._room, 1)

    def _end_with(self, status: int) -> None:
        self.status = max(self.status, status)
        self._waiting.clear()


class _Lines(io.TextIOBase):
    """A standard error that the parent prints, in whole lines."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._unfinished = connection, ""

    def write(self, text: str) -> int:
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        for line in lines:
            self._connection.send(("line", line))
        return len(text)


def _train(connection: Connection, job: Job, cores: int, is_first: bool, debug: bool) -> None:
    pipeline, has_loaded = PIPELINE_REGISTRY.build(job.config.pipeline), False

    def on_loaded() -> int:
        nonlocal has_loaded
        has_loaded = True
        connection.send(("loaded", peak_memory()))
        share = connection.recv()
        return job.config.pipeline.threads or min(share, torch.get_num_threads())

    # Unlike a helper, this is a run: it chooses its threads, and a signal stops it.
    del os.environ["OMP_NUM_THREADS"]
    torch.set_num_threads(cores)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    pipeline._on_loaded = on_loaded
    try:
        with redirect_stderr(_Lines(connection)), notices(), errors_as_messages(debug):
            try:
                connection.send(("result", pipeline.run(job)))
            except Exception:
                if is_first and not has_loaded:
                    sys.exit(1)
                raise
    except SystemExit as end:
        connection.send(("status", end.code))
