"""Running commands side by side: in local processes, or on a Ray cluster."""

import logging
import os
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from dingen.errors import UserError
from dingen.utils.extras import import_extra

# A Ray worker has the variables of whoever ran `ray start`. These say where a cell finds its inputs.
_PASSED_ON = (
    "D4RL_DATASET_DIR",
    "MINARI_DATASETS_PATH",
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_HUB_OFFLINE",
    "PYTHONPATH",
)
ENDS_WITH_STDIN = "_DINGEN_ENDS_WITH_STDIN"

_log = logging.getLogger(__name__)


class Work(Protocol):
    """A command under way, as `subprocess.Popen` is."""

    def poll(self) -> int | None:
        """Return its exit status, or None while it runs."""

    def terminate(self) -> None:
        """Ask it to save and stop."""


def start_process(
    command: Sequence[str],
    log: Path,
    threads: int,
    folder: str | None = None,
    variables: Mapping[str, str] | None = None,
) -> subprocess.Popen[bytes]:
    """Start a dingen command, adding its output to `log`. It stops if this process dies."""
    with log.open("ab") as file:
        env = {**os.environ, **(variables or {}), "OMP_NUM_THREADS": str(threads), ENDS_WITH_STDIN: "1"}
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=file, stderr=file, env=env, cwd=folder)


class RayCluster:
    """Starts commands on a cluster whose nodes share this one's file system and Python environment."""

    def __init__(self, address: str, threads: int, gpus: float) -> None:
        if gpus > 1 and gpus % 1:
            raise UserError(
                f"gpus is {gpus:g}, but Ray shares out only one GPU. Above 1, give a whole number."
            )
        self._ray = ray = import_extra("ray", "ray", "A benchmark with `ray` set")
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError, RuntimeError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise UserError(
                f"Cannot reach a Ray cluster at '{address}': {cause} Start one with `ray start --head`."
            ) from error
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        if not any(node.get("CPU", 0) >= threads and node.get("GPU", 0) >= gpus for node in nodes):
            _log.warning(
                "No node has %d cores and %g GPUs, so the cells wait until one joins.", threads, gpus
            )
        self._run: Callable[..., Any] = ray.remote(num_cpus=threads, num_gpus=gpus)(_run_to_the_end).remote
        self._threads = threads
        # Ray shows every GPU to a task that has reserved none.
        self._hidden = {} if gpus else {"CUDA_VISIBLE_DEVICES": ""}

    def start(self, command: Sequence[str], log: Path) -> Work:
        """Queue a command. Ray starts it when a node has room."""
        variables = self._hidden | {
            name: value
            for name, value in os.environ.items()
            if name in _PASSED_ON or name.startswith("DINGEN_")
        }
        reference = self._run(command, os.path.abspath(log), self._threads, os.getcwd(), variables)
        return _RayTask(self._ray, reference, log)

    def close(self) -> None:
        """Leave the cluster."""
        self._ray.shutdown()


class _RayTask:
    def __init__(self, ray: Any, reference: Any, log: Path) -> None:
        self._ray, self._reference, self._log = ray, reference, log

    def poll(self) -> int | None:
        if not self._ray.wait([self._reference], timeout=0)[0]:
            return None
        try:
            return self._ray.get(self._reference)
        except self._ray.exceptions.RayError as error:
            with suppress(OSError), self._log.open("a", encoding="utf-8") as file:
                file.write(f"{error}\nRay could not finish this cell: {type(error).__name__}.\n")
            return 1

    def terminate(self) -> None:
        self._ray.cancel(self._reference)


def _run_to_the_end(
    command: Sequence[str], log: str, threads: int, folder: str, variables: Mapping[str, str]
) -> int:
    process = start_process(command, Path(log), threads, folder, variables)
    try:
        while True:
            # Ray's cancellation arrives only between Python's instructions, not within one long wait.
            with suppress(subprocess.TimeoutExpired):
                return process.wait(timeout=1)
    finally:
        process.terminate()
        process.wait()
