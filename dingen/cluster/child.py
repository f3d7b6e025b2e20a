"""A helper process that knows what its parent has registered, passes its errors on, and never outlives it.

`torch.multiprocessing` either forks, which is unsafe once torch has threads or CUDA, or runs the user's
script again, which trains twice where that has no `__main__` guard. Nor can it send a class that a config
file defines.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

import cloudpickle

from dingen.config.load import executed_files, load_config
from dingen.errors import TrainingError, UserError
from dingen.registry.plugins import import_modules, imported_by_name

_CLOSING_SECONDS = 2.0
# Importing torch and building environments can take long on a busy or networked disk.
LEAST_STARTING_SECONDS = 120.0


@dataclass(frozen=True)
class _Failure:
    message: str
    trace: str
    is_users: bool


class ChildTracebackError(Exception):
    """Carries a child's traceback, for --debug."""


class Child:
    """Runs `work(connection, *arguments)` in a new Python, with one thread for arithmetic.

    `name` begins its error messages. `descriptors` are open files that it inherits under the same numbers.
    `variables` join its environment. What a child that `is_quiet` prints is dropped.
    """

    def __init__(
        self,
        name: str,
        work: Callable[..., None],
        *arguments: Any,
        descriptors: Sequence[int] = (),
        variables: Mapping[str, str] | None = None,
        is_quiet: bool = False,
    ) -> None:
        if os.name != "posix":
            raise UserError(f"{name} is a subprocess, which needs Linux or macOS. Run it in this process.")
        try:
            self._task: bytes | None = cloudpickle.dumps((work, arguments))
        except Exception as error:
            raise UserError(
                f"{name} cannot be sent its components ({error}). Open files, locks and connections in "
                "`make_env`, and not in the family's or the policy's `__init__`."
            ) from error
        self.name = name
        self.connection, theirs = Pipe()
        variables = {**(variables or {}), "OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
        output = subprocess.DEVNULL if is_quiet else None
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as child; child.serve({theirs.fileno()})"],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno(), *descriptors],
                env={**os.environ, **variables},
                # Ctrl-C is for the parent, which ends its children once it has saved.
                start_new_session=True,
            )

    def begin(self) -> None:
        """Hand over the work. It is apart from `__init__`, so that several children start side by side."""
        self.send((list(imported_by_name), list(executed_files), self._task))
        self._task = None

    def send(self, message: Any) -> None:
        """Send a message. If the child has died, `receive` tells why."""
        with suppress(OSError):
            self.connection.send(message)

    def receive(self, timeout: float | None = None, setting: str = "its time limit") -> Any:
        """Return the next message. Raises the child's error, or names the `setting` of the timeout."""
        if not wait([self.connection], timeout):
            raise TrainingError(
                f"{self.name} (pid {self._process.pid}) has not answered for {timeout:g} s. If it is only "
                f"slow, raise {setting}."
            )
        try:
            message = self.connection.recv()
        except (EOFError, OSError):
            raise TrainingError(f"{self.name} {self._manner_of_death()}.") from None
        if isinstance(message, _Failure):
            kind = UserError if message.is_users else TrainingError
            raise kind(f"{self.name} failed: {message.message.rstrip('.')}.") from ChildTracebackError(
                message.trace
            )
        return message

    def pass_signal(self, number: int) -> None:
        """Send it a signal that this process has had."""
        self._process.send_signal(number)

    def _manner_of_death(self) -> str:
        try:
            status = self._process.wait(_CLOSING_SECONDS)
        except subprocess.TimeoutExpired:
            return "has closed its connection"
        return (
            f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        )

    def close(self, deadline: float) -> None:
        """Wait for it to end until `deadline` on the monotonic clock, then kill it and its own children."""
        self.connection.close()
        try:
            self._process.wait(max(deadline - time.monotonic(), 0.0))
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()


def close_all(children: Sequence[Child]) -> None:
    """Let the children close their environments side by side, and end any that does not."""
    for child in children:
        child.connection.close()
    deadline = time.monotonic() + _CLOSING_SECONDS
    for child in children:
        child.close(deadline)


def _exit_with_parent() -> None:
    """The parent holds the other end of stdin, so this returns when it dies, even by SIGKILL."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def serve(descriptor: int) -> None:
    """Be the child, at the other end of its connection."""
    connection = Connection(descriptor)
    # A scheduler signals every process of a job, and the parent needs this one until it has saved.
    # A handler, unlike SIG_IGN, is not inherited by a simulator that an env starts.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        modules, files, task = connection.recv()
        for file in filter(os.path.exists, files):
            load_config(file)
        import_modules(modules, "import_names")
        work, arguments = pickle.loads(task)
        work(connection, *arguments)
    except BaseException as error:
        message = str(error)
        if not isinstance(error, UserError | TrainingError):
            place = traceback.extract_tb(error.__traceback__)[-1]
            message = f"{type(error).__name__}: {error} ({place.filename}, line {place.lineno})"
        # This fails when the error only says that the parent has hung up.
        with suppress(OSError):
            connection.send(_Failure(message, traceback.format_exc(), isinstance(error, UserError)))
