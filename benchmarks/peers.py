"""Racing another library, which runs in a process and an environment of its own."""

import os
import subprocess
import time
import venv
from pathlib import Path
from typing import ClassVar

import click
import torch

import dingen
from dingen.utils.cache import cache_folder

BLOCKS = 10


def block_of(training: dingen.Training) -> int:
    """Return the number of updates in one turn."""
    return max(training.total_iter // BLOCKS, 1)


@dingen.HOOK_REGISTRY.register("take_turns")
class TakeTurns(dingen.Hook):
    """After each block of our updates, lets the peer do as many, and records both times."""

    only_watches = True
    peer: ClassVar["subprocess.Popen[str]"]
    seconds: ClassVar[list[tuple[float, float]]] = []
    first_seconds: ClassVar[float] = 0.0
    _started = 0.0

    def on_start(self, training: dingen.Training) -> None:
        """Start the clock."""
        self._started = time.perf_counter()

    def after_step_every(self, training: dingen.Training) -> int:
        """Return the length of a turn."""
        return block_of(training)

    def after_step(self, training: dingen.Training) -> None:
        """Hand over. The first block warms both up, and is kept apart."""
        if training.train_iter % block_of(training) == 0:
            ours, theirs = time.perf_counter() - self._started, ask(self.peer)
            if training.train_iter > block_of(training):
                self.seconds.append((ours, theirs))
            else:
                TakeTurns.first_seconds = ours
            self._started = time.perf_counter()


def ask(peer: "subprocess.Popen[str]") -> float:
    """Let the peer take its turn, and return the number that it answers with."""
    assert peer.stdin and peer.stdout
    print(file=peer.stdin, flush=True)
    for line in peer.stdout:
        if line.startswith("answer "):
            return float(line.split()[1])
    raise click.ClickException("The peer ended early. Its error is above.")


def peer_python(*packages: str, with_torch: bool = True) -> Path:
    """Return a Python that has these packages and our version of torch, installing them if need be."""
    name = "-".join([*packages, *["torch", torch.__version__] * with_torch]).replace("==", "-")
    folder = cache_folder() / "peers" / name
    python, done = folder / ("Scripts" if os.name == "nt" else "bin") / "python", folder / "installed"
    if not done.exists():
        click.echo(f"Installing {packages[0]} in {folder}", err=True)
        venv.create(folder, clear=True, with_pip=True)
        wanted = [f"torch=={torch.__version__.partition('+')[0]}"] * with_torch + list(packages)
        if subprocess.run([python, "-m", "pip", "install", "--quiet", *wanted], check=False).returncode:
            raise click.ClickException(
                f"pip could not install {packages[0]}. Name a Python that has it with --peer."
            )
        done.touch()
    return python
