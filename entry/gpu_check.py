"""Try dingen on this machine's GPU, the main job first, and print a block to paste into a bug report.

It installs nothing and downloads nothing. Each step is a process of its own, and all end within the time.
"""

import importlib.metadata
import importlib.util
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click
import torch

_ROOT = Path(__file__).resolve().parent.parent
# Some way below what one seed of either gets on a CPU.
_LEAST_SCORE = -35.0


class Step(NamedTuple):
    """Arguments for Python, and how to read what they print: whether it passed, and its figures."""

    name: str
    arguments: Sequence[str]
    read: Callable[[str], tuple[bool, str]]
    seconds: float
    needs: str = "torch"


def steps(folder: Path, train_iter: int | None) -> list[Step]:
    """Return the steps, the most important first."""
    length = [f"--train-iter={train_iter}"] if train_iter else []
    jobs = [
        Step(
            name,
            ["-m", "dingen", "-m", "serial_pipeline", "-c", name, f"--run-dir={folder / name}", *length],
            partial(_score, folder / name),
            seconds=150,
        )
        for name in ("cheetah_vel_prompt_dt", "cheetah_vel_metadiffuser")
    ]
    prompt_dt, metadiffuser = (
        [str(_ROOT / "benchmarks" / f"{name}.py"), "--json", "--rounds=3"]
        for name in ("prompt_dt", "metadiffuser")
    )
    tests = ["-m", "pytest", "-q", "-m", "gpu and not slow", str(_ROOT / "tests" / "train" / "test_gpu.py")]
    return [
        *jobs,
        Step("Prompt-DT speed-ups", prompt_dt, _speed_ups, 90, needs="transformers"),
        Step("MetaDiffuser speed-ups", [*metadiffuser, "--no-compile"], _speed_ups, 90),
        Step("Each setting, on each policy", tests, lambda output: (True, _last_line(output)), 300, "pytest"),
    ]


def _score(run: Path, _output: str) -> tuple[bool, str]:
    score = json.loads((run / "result.json").read_bytes())["score"]
    return score >= _LEAST_SCORE, f"score {score:.1f}, where {_LEAST_SCORE:.0f} passes"


def _speed_ups(output: str) -> tuple[bool, str]:
    return True, ", ".join(f"{name} {ratio:.1f}x" for name, ratio in json.loads(_last_line(output)).items())


def _last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2]


def take(step: Step, folder: Path, seconds: float) -> tuple[str, list[str]]:
    """Run a step for so long at most. Returns its verdict, and its figures followed by its warnings."""
    if importlib.util.find_spec(step.needs) is None:
        return "skipped", [f"needs {step.needs}"]
    path = os.pathsep.join(filter(None, [str(_ROOT), str(folder), os.environ.get("PYTHONPATH")]))
    try:
        done = subprocess.run(
            [sys.executable, *step.arguments],
            env=os.environ | {"PYTHONPATH": path},
            cwd=folder,
            capture_output=True,
            text=True,
            timeout=max(seconds, 0),
            check=False,
        )
    except subprocess.TimeoutExpired:
        return "FAILED", ["out of time"]
    if done.returncode:
        tails = (line for text in (done.stdout, done.stderr) for line in text.strip().splitlines()[-8:])
        return "FAILED", [f"exit status {done.returncode}", *tails]
    passed, figures = step.read(done.stdout)
    warnings = [line for line in done.stderr.splitlines() if " without " in line]
    return "ok" if passed else "FAILED", [figures, *warnings]


def _announce_the_zoo(folder: Path) -> None:
    """The zoo is a plugin, and a checkout that is not installed has no metadata to say so."""
    if not importlib.metadata.entry_points(group="dingen.plugins", name="dizoo"):
        (metadata := folder / "dingen-0.dist-info").mkdir()
        (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: dingen\nVersion: 0\n")
        (metadata / "entry_points.txt").write_text("[dingen.plugins]\ndizoo = dizoo.plugin\n")


@click.command(help=__doc__)
@click.option("--minutes", type=click.FloatRange(0, min_open=True), default=7.5, help="The time for all.")
@click.option("--train-iter", type=click.IntRange(3), help="Shorten the main job, to try the script.")
@click.option("--cpu", is_flag=True, help="Go on although there is no GPU.")
def main(minutes: float, train_iter: int | None, cpu: bool) -> None:
    """Take each step, and end with status 1 if any fails."""
    deadline, verdicts = time.monotonic() + 60 * minutes, []
    if not (cpu or torch.cuda.is_available()):
        raise click.ClickException(
            f"torch {torch.__version__} finds no GPU. Install a CUDA build of it, or name a Python that has "
            "one: make test-gpu GPU_PYTHON=python3."
        )
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    click.echo(f"```text\n{', '.join(gpus) or 'No GPU'}; CUDA {torch.version.cuda}")
    click.echo(f"torch {torch.__version__}; Python {platform.python_version()}; {platform.platform()}")
    with tempfile.TemporaryDirectory() as name:
        _announce_the_zoo(folder := Path(name))
        for step in steps(folder, train_iter):
            started = time.monotonic()
            verdict, lines = take(step, folder, min(step.seconds, deadline - started))
            verdicts.append(verdict)
            click.echo(f"{verdict:8}{step.name:30}{time.monotonic() - started:4.0f} s  {lines[0]}")
            click.echo("".join(f"{'':8}{line}\n" for line in lines[1:]), nl=False)
    click.echo("```")
    sys.exit("FAILED" in verdicts)


if __name__ == "__main__":
    main()
